"""Formats figures and tables, for the terminal and for the pages."""

from collections.abc import Sequence

Row = Sequence[str]


def figure(value: float) -> str:
    """Gives three significant digits, or every digit of a larger whole number."""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def size_name(size: int) -> str:
    for unit, symbol in ((1 << 20, "MiB"), (1 << 10, "KiB")):
        for offset, suffix in ((0, ""), (-1, " - 1"), (1, " + 1")):
            if size >= unit and (size - offset) % unit == 0:
                return f"{(size - offset) // unit} {symbol}{suffix}"
    return f"{size} B"


def _line(row: Row) -> str:
    return f"| {' | '.join(row)} |"


def aligned_table(rows: Sequence[Row]) -> str:
    """Pads the cells so that the table can be read in a terminal. The first row is the heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    heading, *body = rows
    rule = ["-" * width for width in widths]
    return "\n".join(_line(list(map(str.ljust, row, widths))) for row in (heading, rule, *body))


def compact_table(rows: Sequence[Row]) -> str:
    """Pads nothing, so that a new figure changes one line of a page. Short rows get empty cells."""
    heading, *body = rows
    filled = [[*row, *[""] * (len(heading) - len(row))] for row in body]
    return "\n".join([_line(heading), "|---" * len(heading) + "|", *map(_line, filled)])
