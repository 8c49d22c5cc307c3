"""Runs a suite in interleaved rounds. A machine's speed drifts, so the runs to be compared are kept close."""

import math
import sys
import time
from dataclasses import dataclass, field, replace
from statistics import median

from . import placement
from .model import Column, Contender, Suite
from .placement import Placement, Wanted
from .sample import Failure, Run, Sample, Unsupported

# Unless a placement was asked for, a suite's retakes get this share of the time that its rounds took.
_RETAKE_SHARE = 0.5


@dataclass(frozen=True)
class Method:
    """How the samples of a run are taken, and which of them count."""

    seconds: float
    cpus: str | None
    # None counts every sample.
    wanted: Wanted | None
    retakes: int

    def for_suite(self, suite: Suite) -> "Method":
        return replace(self, seconds=self.seconds * suite.time_factor)


@dataclass
class Cell:
    """The samples of one contender in one column."""

    run: Run
    # This holds every sample taken, by round, whatever its placement.
    attempts: dict[int, list[Sample]] = field(default_factory=dict)
    # This holds the sample that counts, for each round that has one.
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
    """All that one run of a suite has measured."""

    suite: Suite
    cells: list[Cell]
    placement: Placement | None = None
    # A run of several columns that fails is kept here, even if each column then succeeds alone.
    failed_runs: list[tuple[Run, Failure]] = field(default_factory=list)

    def column(self, column: Column) -> list[Cell]:
        return [cell for cell in self.cells if cell.column is column]

    def row(self, contender: Contender) -> list[Cell]:
        return [cell for cell in self.cells if cell.run.contender is contender]

    @property
    def attempts(self) -> list[list[Sample]]:
        """Returns a list of samples for each round of each cell."""
        return [attempts for cell in self.cells for attempts in cell.attempts.values()]

    @property
    def probes(self) -> list[float]:
        return [probe for attempts in self.attempts for sample in attempts for probe in sample.probes]

    def count_only(self, where: Placement | None) -> None:
        """Has the samples at that placement count, or every sample if it is None."""
        self.placement = where
        for cell in self.cells:
            cell.choose_samples(where)

    def find_placement(self, wanted: Wanted | None) -> None:
        self.count_only(placement.find(wanted, self.probes) if wanted and self.probes else None)


def show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)


def _attempt_together(results: Results, cells: list[Cell], number: int) -> None:
    """Measures the cells in one run. If that fails, a run for each cell finds the one at fault."""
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


def _fill_round(results: Results, number: int, enough: int) -> None:
    """Measures each cell that has no sample for this round and fewer than `enough` in all."""
    suite = results.suite
    # The order rotates, so that nobody always goes first.
    first = number % max(1, len(suite.contenders))
    for columns in [suite.columns] if suite.together else [(column,) for column in suite.columns]:
        for contender in suite.contenders[first:] + suite.contenders[:first]:
            # A cell that went wrong is not tried again: a hang would cost its timeout in every round.
            cells = [
                cell
                for cell in results.row(contender)
                if cell.column in columns
                and not cell.problem
                and number not in cell.samples
                and len(cell.samples) < enough
            ]
            _attempt_together(results, cells, number)


def enough_samples(suite: Suite) -> int:
    """Retakes stop once most rounds of a cell have a sample, which keeps down the time of a run."""
    return suite.rounds // 2 + 1


def _retake(results: Results, method: Method, deadline: float) -> None:
    """Measures again where samples had another placement. Cells with no sample at all come first."""
    suite = results.suite
    for retake in range(method.retakes):
        show_progress(f"{suite.name}: retake {retake + 1} of at most {method.retakes}")
        results.find_placement(method.wanted)
        for number in range(suite.rounds):
            if time.monotonic() > deadline:
                return
            has_empty_cell = any(
                cell.attempts and not cell.samples and not cell.problem for cell in results.cells
            )
            _fill_round(results, number, enough=1 if has_empty_cell else enough_samples(suite))
            results.count_only(results.placement)


def run_suite(suite: Suite, method: Method) -> Results:
    method = method.for_suite(suite)
    runs = [
        Run(each, (column,), method.seconds, method.cpus)
        for column in suite.columns
        for each in suite.contenders
    ]
    results = Results(suite, [Cell(run) for run in runs])
    start = time.monotonic()
    for number in range(suite.rounds):
        show_progress(f"{suite.name}: round {number + 1} of {suite.rounds}")
        _fill_round(results, number, enough=suite.rounds)
    # Retakes wait until all rounds are done: a placement lasts a while, and only many probes show what is usual.
    end = time.monotonic()
    _retake(
        results,
        method,
        deadline=end + _RETAKE_SHARE * (end - start) if method.wanted == "usual" else math.inf,
    )
    results.find_placement(method.wanted)
    # Unless a placement was asked for, a table of mixed samples is better than one with holes.
    if method.wanted == "usual" and any(cell.attempts and not cell.samples for cell in results.cells):
        results.count_only(None)
    show_progress("")
    return results
