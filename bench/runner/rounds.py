"""Interleaved rounds. A machine's speed drifts, so the runs to be compared follow each other closely."""

import sys
from dataclasses import dataclass, field
from statistics import median

from .model import Column, Contender, Suite
from .sample import Failure, Run, Sample, Unsupported


@dataclass
class Cell:
    """One contender in one column."""

    run: Run
    samples: list[Sample] = field(default_factory=list)
    problem: Unsupported | Failure | None = None

    @property
    def median(self) -> float | None:
        return None if self.problem else median(sample.value for sample in self.samples)

    def take_sample(self) -> None:
        outcome = self.run.take()
        if isinstance(outcome, Sample):
            self.samples.append(outcome)
        else:
            self.problem = outcome


@dataclass(frozen=True)
class Results:
    suite: Suite
    cells: list[Cell]

    def column(self, column: Column) -> list[Cell]:
        return [cell for cell in self.cells if cell.run.column is column]

    def row(self, contender: Contender) -> list[Cell]:
        return [cell for cell in self.cells if cell.run.contender is contender]


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)


def run_suite(suite: Suite, seconds: float, cpus: str | None) -> Results:
    runs = [
        Run(contender, column, seconds, cpus) for column in suite.columns for contender in suite.contenders
    ]
    results = Results(suite, [Cell(run) for run in runs])
    for number in range(suite.rounds):
        _show_progress(f"{suite.name}: round {number + 1} of {suite.rounds}")
        for column in suite.columns:
            # A cell that went wrong is not tried again: a hang would cost its timeout in every round.
            cells = [cell for cell in results.column(column) if not cell.problem]
            # The order rotates, so that nobody always goes first.
            for offset in range(len(cells)):
                cells[(number + offset) % len(cells)].take_sample()
    _show_progress("")
    return results
