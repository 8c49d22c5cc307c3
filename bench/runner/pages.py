"""Writes a run's results into the repository: the records, the pages' regions and the plots."""

import datetime
from collections.abc import Sequence
from pathlib import Path

from . import records, regions
from .model import Suite
from .records import Records
from .regions import PageError
from .rounds import Results

PAGES = ("README.md", "docs/performance.md")
RECORDS = "bench/results.json"
PLOTS = "docs/plots"


class Pages:
    """Create it before measuring, so that a run that may not write fails at once. Then `add` each suite.

    Every `add` rewrites the files, so an interrupted run keeps the suites that it has finished.
    """

    def __init__(
        self, root: Path, *, machine: str, software: str, shown: Sequence[Suite], chosen: Sequence[Suite]
    ) -> None:
        """`shown` are all the suites that the pages show, and `chosen` are those that this run measures."""
        self._root = root
        self._software = software
        self._order = [suite.name for suite in shown]
        chosen_names = {suite.name for suite in chosen}
        if unshown := sorted(chosen_names - set(self._order)):
            raise PageError(f"the pages show only the default suites, and not {', '.join(unshown)}")

        self._records = Records(machine, {})
        former = records.load(root / RECORDS)
        if former and former.machine == machine:
            self._records = former
        elif former and chosen_names != set(self._order):
            raise PageError(
                f"the pages' figures are from {former.machine}, and this is {machine}. "
                "Run every default suite to replace them all, or use bench/run without --write"
            )
        self._filled_pages()

    def _filled_pages(self) -> dict[Path, str]:
        texts = {}
        for name in PAGES:
            try:
                texts[self._root / name] = regions.fill((self._root / name).read_text(), self._records)
            except PageError as error:
                raise PageError(f"{name}: {error}") from None
        return texts

    def add(self, results: Results) -> None:
        today = datetime.datetime.now(datetime.UTC).date().isoformat()
        record = records.record_of(results, date=today, software=self._software)
        known = {**self._records.by_suite, results.suite.name: record}
        # This also drops the record of a suite that no longer exists.
        self._records.by_suite = {name: known[name] for name in self._order if name in known}
        records.save(self._records, self._root / RECORDS)
        for file, text in self._filled_pages().items():
            file.write_text(text)
