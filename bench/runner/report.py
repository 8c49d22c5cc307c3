"""Reports one suite's results in the terminal, with their spread and their targets."""

from collections.abc import Iterator
from statistics import median

from . import markdown
from .model import Band, Ceiling, Column, Contender, Gain, Growth, Ratio, Role, Suite
from .placement import TOLERANCE
from .rounds import Cell, Results, enough_samples
from .sample import Failure


def _cell_text(cell: Cell) -> str:
    if cell.median is not None:
        return markdown.figure(cell.median)
    return "failed" if isinstance(cell.problem, Failure) else "n/a"


def _label(results: Results, contender: Contender) -> str:
    cores = (sample.libfabric for cell in results.row(contender) for sample in cell.samples.values())
    core = next(cores, None)
    return f"{contender.name} (libfabric {core})" if core else contender.name


class _Comparison:
    """Compares the subject with the best rival in one column. A figure that is missing is left blank."""

    def __init__(self, results: Results, column: Column) -> None:
        measured = [(cell.median, cell) for cell in results.column(column) if cell.median is not None]
        subjects = [entry for entry in measured if entry[1].run.contender.role is Role.SUBJECT]
        rivals = [entry for entry in measured if entry[1].run.contender.role is Role.RIVAL]
        self._results = results
        self._target = column.target
        self._ours = subjects[0][0] if subjects else None
        self._ratio: float | None = None
        self.against_best = ""
        self.by_round = ""
        if subjects and rivals:
            pick = max if column.unit.more_is_better else min
            ours, subject = subjects[0]
            theirs, best = pick(rivals, key=lambda entry: entry[0])
            self._ratio = column.unit.advantage(ours, theirs)
            self.against_best = f"{self._ratio:,.2f}x {best.run.contender.name}"
            ratios = [
                column.unit.advantage(subject.samples[number].value, best.samples[number].value)
                for number in subject.samples.keys() & best.samples.keys()
            ]
            if ratios:
                self.by_round = f"{median(ratios):,.2f} ({min(ratios):,.2f} to {max(ratios):,.2f})"

    def _over(self, base: Column) -> float | None:
        """Divides the subject's figure by its own in another column."""
        theirs = _Comparison(self._results, base)._ours
        return self._ours / theirs if self._ours is not None and theirs else None

    @property
    def verdict(self) -> str:
        match self._target:
            case Ratio(least):
                goal = f"{least:g}x"
                met = None if self._ratio is None else self._ratio >= least
            case Ceiling(limit):
                goal = f"under {limit:g}"
                met = None if self._ours is None else self._ours < limit
            case Band(low, high):
                goal = f"{low:g} to {high:g}"
                met = None if self._ours is None else low <= self._ours <= high
            case Gain(base, least):
                gain = self._over(base)
                met = None if gain is None else gain >= least
                goal = f'at least {least:g}x "{base.title}"'
                goal += f" (is {gain:.2f}x)" if gain else ""
            case Growth(base, most):
                growth = self._over(base)
                met = None if growth is None else growth <= most
                goal = f'at most {most:g}x "{base.title}"'
                goal += f" (is {growth:.2f}x)" if growth else ""
            case None:
                return ""
        return f"{goal}: {'not judged' if met is None else 'met' if met else 'MISSED'}"


def _rows(results: Results) -> Iterator[list[str]]:
    suite = results.suite
    heading = f"Median of {suite.rounds} rounds" if suite.rounds > 1 else "One round"
    if suite.is_sweep:
        yield [f"{heading}, {suite.columns[0].unit.symbol}", *(column.title for column in suite.columns)]
    else:
        yield [heading, *(f"{column.title}, {column.unit.symbol}" for column in suite.columns)]
    for contender in suite.contenders:
        yield [_label(results, contender), *map(_cell_text, results.row(contender))]
    comparisons = [_Comparison(results, column) for column in suite.columns]
    summaries = {
        "Times better than the best rival": [each.against_best for each in comparisons],
        "The same, round by round": [each.by_round for each in comparisons if suite.rounds > 1],
        "Target": [each.verdict for each in comparisons],
    }
    yield from ([title, *texts] for title, texts in summaries.items() if any(texts))


def table(results: Results) -> str:
    rows = list(_rows(results))
    if results.suite.is_sweep:
        rows = [list(texts) for texts in zip(*rows, strict=True)]
    return markdown.aligned_table(rows)


def _placement_notes(results: Results) -> Iterator[str]:
    probes = results.probes
    where = results.placement
    if where:
        others = [probe for probe in probes if not where.holds(probe)]
        slower = sum(probe > where.microseconds for probe in others)
        retakes = [len(attempts) - 1 for attempts in results.attempts]
        yield (
            f"Placement: samples count where a cache line took {where.microseconds:.3g} us one way, within "
            f"{TOLERANCE:g}x. Of {len(probes)} probes, {slower} were slower and {len(others) - slower} "
            f"faster. {sum(map(bool, retakes))} of {len(retakes)} samples were retaken, in {sum(retakes)} more runs"
        )
    elif probes:
        yield f"Placement: any. A cache line took {min(probes):.3g} to {max(probes):.3g} us one way"


def _sample_notes(cell: Cell, suite: Suite) -> Iterator[str]:
    rounds = suite.rounds
    if len(cell.samples) < enough_samples(suite):
        yield f"only {len(cell.samples)} of {rounds} samples had the placement"
    if stalls := sum(sample.stalled for sample in cell.samples.values()):
        yield f"{stalls} of {rounds} samples stalled, and were credited with the window in flight"


def notes(results: Results, *, verbose: bool) -> Iterator[str]:
    """Says which samples count and why a cell has no figure. `verbose` adds every sample and command."""
    yield from _placement_notes(results)
    for run, failure in results.failed_runs:
        place = f"{run.contender.name}, in one run of several columns"
        yield f"FAILED {place}: {failure.reason}. To repeat: `{run.as_shell()}`"
    for cell in results.cells:
        place = f"{cell.run.contender.name}, {cell.column.name}"
        command = f"`{cell.run.as_shell()}`"
        if isinstance(cell.problem, Failure):
            yield f"FAILED {place}: {cell.problem.reason}. To repeat: {command}"
        elif cell.problem and cell.run.contender.role is not Role.FLOOR:
            yield f"Not measured: {place}: {cell.problem.reason}"
        elif not cell.problem:
            yield from (f"{place}: {note}" for note in _sample_notes(cell, results.suite))
            if verbose:
                yield f"{place}: {' '.join(markdown.figure(each.value) for each in cell.samples.values())}: {command}"
