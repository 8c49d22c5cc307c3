"""Compares two builds of rsfab, figure by figure.

A machine's speed drifts by more than the differences that matter. So each round runs the two builds one after
the other and takes the ratio of that pair, and a figure is the median of its pairs' ratios.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from statistics import median

from . import markdown, placement
from .model import Column, Contender, Suite
from .placement import TOLERANCE
from .rounds import Method, show_progress
from .sample import Run, Sample

# A figure whose ratio is below this has fallen.
LEAST_RATIO = 0.97
# With fewer than six pairs there is no interval at this confidence.
CONFIDENCE = 0.95
FIRST_ROUNDS = 8


@dataclass(frozen=True)
class Estimate:
    """The median of some ratios, and its confidence interval. Too few ratios give an infinite one."""

    median: float
    low: float
    high: float
    count: int

    def __str__(self) -> str:
        interval = f"{self.low:.3f} to {self.high:.3f}, " if math.isfinite(self.high) else ""
        return f"{self.median:.3f} ({interval}n={self.count})"


def estimate(ratios: Sequence[float]) -> Estimate:
    """Uses the sign test's interval, which assumes nothing about how the ratios are distributed."""
    ordered = sorted(ratios)
    count = len(ordered)
    low, high = 0.0, math.inf
    chance_of_missing = 0.0
    for index in range(count // 2):
        # The interval misses the true median if at most `index` ratios lie on one side of that.
        chance_of_missing += 2 * math.comb(count, index) / 2**count
        if chance_of_missing > 1 - CONFIDENCE:
            break
        low = ordered[index]
        high = ordered[-1 - index]
    return Estimate(median(ordered), low, high, count)


class Verdict(Enum):
    HOLDS = "ok"
    PROBABLY_HOLDS = "undecided"
    PROBABLY_SLOWER = f"UNDER {LEAST_RATIO}, undecided"
    SLOWER = f"UNDER {LEAST_RATIO}"
    FAILED = "FAILED"

    @property
    def is_undecided(self) -> bool:
        return self in (Verdict.PROBABLY_HOLDS, Verdict.PROBABLY_SLOWER)

    @property
    def is_marked(self) -> bool:
        return self not in (Verdict.HOLDS, Verdict.PROBABLY_HOLDS)


@dataclass(frozen=True)
class Pair:
    ours: Sample
    theirs: Sample

    @property
    def probes(self) -> list[float]:
        return [*self.ours.probes, *self.theirs.probes]

    @property
    def has_one_placement(self) -> bool:
        return not self.probes or max(self.probes) <= TOLERANCE * min(self.probes)


@dataclass
class Figure:
    """One way to run rsfab in one column."""

    contender: Contender
    column: Column
    # The pairs during which the CPUs were moved are counted, but not kept.
    pairs: list[Pair] = field(default_factory=list)
    dropped: int = 0
    problem: str | None = None

    def estimate(self, pairs: Sequence[Pair]) -> Estimate | None:
        ratios = [self.column.unit.advantage(pair.ours.value, pair.theirs.value) for pair in pairs]
        return estimate(ratios) if ratios else None

    def near_and_far(self) -> list[list[Pair]]:
        """Splits the pairs by placement, or returns nothing if all had the same."""
        distances = [median(pair.probes) for pair in self.pairs if pair.probes]
        if not distances:
            return []
        near = placement.find("fast", distances)
        far = placement.find("slow", distances)
        if near.holds(far.microseconds):
            return []
        boundary = math.sqrt(near.microseconds * far.microseconds)
        return [
            [pair for pair in self.pairs if median(pair.probes) < boundary],
            [pair for pair in self.pairs if median(pair.probes) >= boundary],
        ]

    @property
    def verdict(self) -> Verdict:
        """A build can be slower at one placement only, so a clear loss at either one counts."""
        if self.problem:
            return Verdict.FAILED
        whole = self.estimate(self.pairs)
        if whole is None:
            return Verdict.PROBABLY_SLOWER
        parts = [part for pairs in self.near_and_far() if (part := self.estimate(pairs))]
        if any(each.high < LEAST_RATIO for each in (whole, *parts)):
            return Verdict.SLOWER
        if whole.low >= LEAST_RATIO:
            return Verdict.HOLDS
        return Verdict.PROBABLY_HOLDS if whole.median >= LEAST_RATIO else Verdict.PROBABLY_SLOWER


def _take_pairs(figures: list[Figure], other_build: Contender, method: Method, number: int) -> None:
    """Measures the figures with one launch of each build."""
    columns = tuple(figure.column for figure in figures)
    launches = [("this build", figures[0].contender), ("the other build", other_build)]
    # The order alternates, because the second launch may find the machine warmer than the first did.
    if number % 2:
        launches.reverse()
    samples = {}
    for label, contender in launches:
        run = Run(contender, columns, method.seconds, method.cpus)
        outcome = run.take()
        if not isinstance(outcome, list):
            for figure in figures:
                figure.problem = f"{label}: {outcome.reason}. To repeat: `{run.as_shell()}`"
            return
        samples[label] = outcome
    for figure, ours, theirs in zip(figures, samples["this build"], samples["the other build"], strict=True):
        pair = Pair(ours, theirs)
        if pair.has_one_placement or method.wanted is None:
            figure.pairs.append(pair)
        else:
            figure.dropped += 1


def compare(suite: Suite, other: Suite, method: Method, most_rounds: int) -> list[Figure]:
    """Gives every figure the suite's rounds, and an undecided one up to `most_rounds`.

    `other` is the same suite, made for the other build.
    """
    method = method.for_suite(suite)
    other_builds = {each.name: each for each in other.contenders}
    rows = [[Figure(each, column) for column in suite.columns] for each in suite.contenders]
    for number in range(max(suite.rounds, most_rounds)):
        for row in rows:
            due = [
                figure
                for figure in row
                if not figure.problem and (number < suite.rounds or figure.verdict.is_undecided)
            ]
            if not due:
                continue
            show_progress(f"{suite.name}: round {number + 1}, for {len(due)} of {len(row)} figures")
            for figures in [due] if suite.together else [[figure] for figure in due]:
                _take_pairs(figures, other_builds[row[0].contender.name], method, number)
    show_progress("")
    return [figure for row in rows for figure in row]


def _medians(figure: Figure) -> list[str]:
    if not figure.pairs:
        return ["", ""]
    ours = median(pair.ours.value for pair in figure.pairs)
    theirs = median(pair.theirs.value for pair in figure.pairs)
    return [f"{markdown.figure(value)} {figure.column.unit.symbol}" for value in (ours, theirs)]


def table(figures: Sequence[Figure]) -> str:
    heading = ["Column", "Contender", "This build", "The other", "Ratio", "Near CPUs", "Far CPUs", "Verdict"]
    rows = [heading]
    for figure in figures:
        groups = [figure.pairs, *(figure.near_and_far() or [[], []])]
        estimates = [str(figure.estimate(pairs) or "") for pairs in groups]
        rows.append(
            [figure.column.name, figure.contender.name, *_medians(figure), *estimates, figure.verdict.value]
        )
    return markdown.aligned_table(rows)


def notes(figures: Sequence[Figure]) -> Iterator[str]:
    yield from dict.fromkeys(f"FAILED in {figure.problem}" for figure in figures if figure.problem)
    if dropped := sum(figure.dropped for figure in figures):
        yield f"{dropped} pairs were dropped, because the placement changed; --placement any keeps them"


def summary(figures: Sequence[Figure]) -> str:
    marked = [figure for figure in figures if figure.verdict.is_marked]
    undecided = sum(figure.verdict is Verdict.PROBABLY_HOLDS for figure in figures)
    counts = (
        f"Of {len(figures)} figures, {len(figures) - len(marked) - undecided} hold, {undecided} are at least "
        f"{LEAST_RATIO} but undecided, and {len(marked)} are under {LEAST_RATIO} or have no ratio."
    )
    if not marked:
        return counts
    columns = ",".join(dict.fromkeys(figure.column.name for figure in marked))
    return f"{counts}\n\n{table(marked)}\n\nTo measure only those again: -c {columns}"
