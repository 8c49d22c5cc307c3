"""The medians that the pages show. They are kept in a file so that a run can replace only some suites."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from .model import Role, Unit
from .rounds import Cell, Results
from .sample import Failure

# A median, or the word that a table shows in its place.
Value = float | str


@dataclass(frozen=True)
class Figure:
    """What each contender reached in one column of a suite."""

    title: str
    unit: Unit
    values: dict[str, Value]


@dataclass(frozen=True)
class Comparison:
    rival: str
    rivals_value: float
    # It is above 1 where rsfab is better.
    ratio: float


@dataclass(frozen=True)
class Record:
    """The outcome of one suite."""

    title: str
    date: str
    software: str
    # Microseconds for a cache line between the CPUs, or None if every sample counted.
    placement: float | None
    # The contender that is judged, and those that it is judged against.
    subject: str
    rivals: list[str]
    figures: list[Figure]
    is_sweep: bool

    def compare(self, figure: Figure) -> Comparison | None:
        """Compares the subject with the best rival, if both have a figure."""
        ours = figure.values[self.subject]
        comparisons = [
            Comparison(rival, theirs, figure.unit.advantage(ours, theirs))
            for rival in self.rivals
            if not isinstance(theirs := figure.values[rival], str) and not isinstance(ours, str)
        ]
        return min(comparisons, key=lambda each: each.ratio, default=None)


@dataclass
class Records:
    """The latest record of each suite. All come from one machine."""

    machine: str
    by_suite: dict[str, Record]

    def select(self, selectors: list[str]) -> Iterator[tuple[str, Record]]:
        """Yields names and records. A selector is a suite's name, or a leading part of one."""
        for selector in selectors:
            for name, record in self.by_suite.items():
                if f"{name}/".startswith(f"{selector}/"):
                    yield name, record


def _value(cell: Cell) -> Value:
    if cell.median is not None:
        return float(f"{cell.median:.5g}")
    return "failed" if isinstance(cell.problem, Failure) else "n/a"


def record_of(results: Results, *, date: str, software: str) -> Record:
    suite = results.suite
    return Record(
        title=suite.title,
        date=date,
        software=software,
        placement=round(results.placement.microseconds, 3) if results.placement else None,
        subject=next(each.name for each in suite.contenders if each.role is Role.SUBJECT),
        rivals=[each.name for each in suite.contenders if each.role is Role.RIVAL],
        figures=[
            Figure(
                column.title,
                column.unit,
                {cell.run.contender.name: _value(cell) for cell in results.column(column)},
            )
            for column in suite.columns
        ],
        is_sweep=suite.is_sweep,
    )


def _parse_record(fields: dict[str, Any]) -> Record:
    figures = [Figure(each["title"], Unit(**each["unit"]), each["values"]) for each in fields["figures"]]
    return Record(**{**fields, "figures": figures})


def load(file: Path) -> Records | None:
    """Returns None if nothing has been recorded yet."""
    if not file.exists():
        return None
    fields = json.loads(file.read_text())
    return Records(
        fields["machine"], {name: _parse_record(each) for name, each in fields["by_suite"].items()}
    )


def save(records: Records, file: Path) -> None:
    file.write_text(json.dumps(asdict(records), indent=1) + "\n")
