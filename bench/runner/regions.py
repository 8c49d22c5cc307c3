"""Fills the marked regions of a Markdown page from the records.

A region names its kind and its suites, and the text between the two marks is replaced:

    <!-- bench: table speed mpi -->
    <!-- /bench -->
"""

import math
import re
from collections.abc import Callable, Iterator
from itertools import groupby

from . import markdown, plots
from .markdown import Row
from .records import Comparison, Figure, Record, Records, Value

# A smaller difference from a rival is within the noise of a run.
LOSS_BELOW = 0.97

_REGION = re.compile(
    r"(?P<opening><!-- bench: (?P<words>[^\n]*?) -->\n)(?:(?!<!-- bench).)*?(?=<!-- /bench -->)", re.DOTALL
)
_NOT_MEASURED = "Not measured yet: `make bench` writes this."

Selection = dict[str, Record]


class PageError(Exception):
    pass


def _symbol(figure: Figure) -> str:
    return figure.unit.symbol.replace("us", "µs")


def _value(value: Value) -> str:
    return value if isinstance(value, str) else markdown.figure(value)


def _with_unit(value: Value, figure: Figure) -> str:
    return value if isinstance(value, str) else f"{markdown.figure(value)} {_symbol(figure)}"


def _is_loss(comparison: Comparison) -> bool:
    return round(comparison.ratio, 2) < LOSS_BELOW


def _ratio(comparison: Comparison | None) -> str:
    if comparison is None or math.isinf(comparison.ratio):
        return ""
    text = f"{comparison.ratio:,.2f}x"
    return f"**{text}**" if _is_loss(comparison) else text


def _placed_title(record: Record) -> str:
    return f"{record.title} (CPUs {record.placement:.2f} µs apart)" if record.placement else record.title


def _widest(selection: Selection) -> list[Figure]:
    """Suites that share a table start with the same columns, and some have more."""
    return max((record.figures for record in selection.values()), key=len)


def _table(selection: Selection) -> str:
    """Gives each contender a row, in a block for each suite."""
    rows: list[Row] = [["", *(f"{figure.title}, {_symbol(figure)}" for figure in _widest(selection))]]
    for record in selection.values():
        rows.append([f"**{_placed_title(record)}**"])
        for contender in record.figures[0].values:
            rows.append([contender, *(_value(figure.values[contender]) for figure in record.figures)])
        rows.append(
            [
                f"*{record.subject} against the best rival*",
                *(_ratio(record.compare(each)) for each in record.figures),
            ]
        )
    return markdown.compact_table(rows)


def _list(selection: Selection) -> str:
    """Gives each figure a row, which suits suites with different columns."""
    rows: list[Row] = [["", "rsfab", "Best rival", "Ratio"]]
    for record in selection.values():
        rows.append([f"**{_placed_title(record)}**"])
        for figure in record.figures:
            comparison = record.compare(figure)
            best = f"{_with_unit(comparison.rivals_value, figure)}, {comparison.rival}" if comparison else ""
            rows.append(
                [figure.title, _with_unit(figure.values[record.subject], figure), best, _ratio(comparison)]
            )
    return markdown.compact_table(rows)


def _summary(selection: Selection) -> str:
    """Gives each suite a row, with rsfab's figure and its ratio in the columns that all the suites have."""
    shared = min((record.figures for record in selection.values()), key=len)
    rows: list[Row] = [["", *(figure.title for figure in shared)]]
    for record in selection.values():
        cells = [
            [_with_unit(figure.values[record.subject], figure), _ratio(record.compare(figure))]
            for figure in record.figures[: len(shared)]
        ]
        rows.append([record.title, *(", ".join(filter(None, parts)) for parts in cells)])
    return markdown.compact_table(rows)


def _losses_of(record: Record) -> Iterator[str]:
    """Neighbouring sizes of a sweep are joined into a range."""
    compared = [(figure, record.compare(figure)) for figure in record.figures]
    for loses, neighbours in groupby(compared, key=lambda each: each[1] is not None and _is_loss(each[1])):
        if not loses:
            continue
        ratios = [(figure.title, comparison.ratio) for figure, comparison in neighbours if comparison]
        if record.is_sweep and len(ratios) > 1:
            yield f"{ratios[0][0]} to {ratios[-1][0]} (down to {min(ratio for _, ratio in ratios):.2f}x)"
        else:
            yield from (f"{title} ({ratio:.2f}x)" for title, ratio in ratios)


def _losses(selection: Selection) -> str:
    rows: list[Row] = [
        [record.title, losses] for record in selection.values() if (losses := ", ".join(_losses_of(record)))
    ]
    return (
        markdown.compact_table([["Suite", "Where a rival is better"], *rows])
        if rows
        else "No rival was better."
    )


def _plots(selection: Selection) -> str:
    """Puts two plots in each row, since a sweep and its touched variant follow each other."""
    images = [f"![{record.title}](plots/{plots.file_name(name)})" for name, record in selection.items()]
    return markdown.compact_table(
        [["", ""], *(images[start : start + 2] for start in range(0, len(images), 2))]
    )


def _source(selection: Selection, machine: str) -> str:
    """Names the suites of every date and version but the commonest, so that none is mixed in silently."""
    suites_by_origin: dict[str, list[str]] = {}
    for name, record in selection.items():
        suites_by_origin.setdefault(f"on {record.date}, with {record.software}", []).append(f"`{name}`")
    usual, *others = sorted(suites_by_origin, key=lambda origin: -len(suites_by_origin[origin]))
    lines = [f"Measured on {machine}, {usual}."]
    lines += [f"Except {', '.join(suites_by_origin[origin])}: {origin}." for origin in others]
    return "\n".join(lines)


def _text(kind: str, selectors: list[str], records: Records) -> str:
    writers: dict[str, Callable[[Selection], str]] = {
        "table": _table,
        "list": _list,
        "summary": _summary,
        "losses": _losses,
        "plots": _plots,
        "source": lambda selection: _source(selection, records.machine),
    }
    if kind not in writers:
        raise PageError(f"a region's kind is {kind!r}, and must be one of: {', '.join(writers)}")
    selection = dict(records.select(selectors)) if selectors else records.by_suite
    return writers[kind](selection) if selection else _NOT_MEASURED


def selectors_in(page: str) -> set[str]:
    return {word for region in _REGION.finditer(page) for word in region["words"].split()[1:]}


def fill(page: str, records: Records) -> str:
    """Returns the page with every region rewritten. A region that names no suite covers them all."""

    def filled(region: re.Match[str]) -> str:
        kind, *selectors = region["words"].split()
        # A table needs blank lines to separate it from the marks.
        return f"{region['opening']}\n{_text(kind, selectors, records)}\n\n"

    new_page, count = _REGION.subn(filled, page)
    if not count == page.count("<!-- bench") == page.count("<!-- /bench"):
        raise PageError("each <!-- bench: KIND SUITES --> must be followed by a <!-- /bench -->")
    return new_page
