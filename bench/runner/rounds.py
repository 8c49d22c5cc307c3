"""Interleaved rounds. A machine's speed drifts, so the runs to be compared follow each other closely."""

import sys
from dataclasses import dataclass, field, replace
from statistics import median

from . import placement
from .model import Column, Contender, Suite
from .placement import Placement, Wanted
from .sample import Failure, Run, Sample, Unsupported


@dataclass(frozen=True)
class Method:
    seconds: float
    cpus: str | None
    # None counts every sample.
    wanted: Wanted | None
    retakes: int


@dataclass
class Cell:
    """One contender in one column."""

    run: Run
    # Every attempt, by round.
    attempts: dict[int, list[Sample]] = field(default_factory=dict)
    # The attempt that counts, for each round that has one.
    samples: dict[int, Sample] = field(default_factory=dict)
    problem: Unsupported | Failure | None = None

    @property
    def column(self) -> Column:
        return self.run.columns[0]

    @property
    def median(self) -> float | None:
        if self.problem or not self.samples:
            return None
        return median(sample.value for sample in self.samples.values())

    def attempt(self, number: int) -> None:
        outcome = self.run.take()
        if isinstance(outcome, list):
            self.attempts.setdefault(number, []).extend(outcome)
        else:
            self.problem = outcome

    def choose_samples(self, where: Placement | None) -> None:
        self.samples = {
            number: sample
            for number, attempts in self.attempts.items()
            for sample in attempts
            if where is None or where.holds(*sample.probes)
        }


@dataclass
class Results:
    suite: Suite
    cells: list[Cell]
    placement: Placement | None = None
    # Runs of several columns that failed, whether or not any column then failed alone.
    failed_runs: list[tuple[Run, Failure]] = field(default_factory=list)

    def column(self, column: Column) -> list[Cell]:
        return [cell for cell in self.cells if cell.column is column]

    def row(self, contender: Contender) -> list[Cell]:
        return [cell for cell in self.cells if cell.run.contender is contender]

    @property
    def attempts(self) -> list[list[Sample]]:
        """A list for each round of each cell."""
        return [attempts for cell in self.cells for attempts in cell.attempts.values()]

    @property
    def probes(self) -> list[float]:
        return [probe for attempts in self.attempts for sample in attempts for probe in sample.probes]


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)


def _attempt_together(results: Results, cells: list[Cell], number: int) -> None:
    """Falls back on a run for each cell, which finds the one at fault."""
    if len(cells) > 1:
        run = replace(cells[0].run, columns=tuple(cell.column for cell in cells))
        outcome = run.take()
        if isinstance(outcome, list):
            for cell, sample in zip(cells, outcome, strict=True):
                cell.attempts.setdefault(number, []).append(sample)
            return
        if isinstance(outcome, Failure):
            results.failed_runs.append((run, outcome))
    for cell in cells:
        cell.attempt(number)


def _fill_round(results: Results, number: int) -> None:
    suite = results.suite
    # The order rotates, so that nobody always goes first.
    first = number % max(1, len(suite.contenders))
    for columns in [suite.columns] if suite.together else [(column,) for column in suite.columns]:
        for contender in suite.contenders[first:] + suite.contenders[:first]:
            # A cell that went wrong is not tried again: a hang would cost its timeout in every round.
            cells = [
                cell
                for cell in results.row(contender)
                if cell.column in columns and not cell.problem and number not in cell.samples
            ]
            _attempt_together(results, cells, number)


def run_suite(suite: Suite, method: Method) -> Results:
    seconds = method.seconds * suite.time_factor
    runs = [
        Run(each, (column,), seconds, method.cpus) for column in suite.columns for each in suite.contenders
    ]
    results = Results(suite, [Cell(run) for run in runs])
    # Retakes wait for the end of a sweep: a placement lasts a while, and only many probes show what is usual.
    for sweep in range(1 + method.retakes):
        for number in range(suite.rounds):
            _show_progress(
                f"{suite.name}: round {number + 1} of {suite.rounds}{', retakes' if sweep else ''}"
            )
            _fill_round(results, number)
        if method.wanted and results.probes:
            results.placement = placement.find(method.wanted, results.probes)
        for cell in results.cells:
            cell.choose_samples(results.placement)
    _show_progress("")
    return results
