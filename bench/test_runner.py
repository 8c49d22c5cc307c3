"""Tests what the runner makes of samples: the pages that it writes, and its comparison of two builds.

The samples are made up, and nothing is measured. Run it with `python3 -B -m unittest discover bench`.
"""

import shutil
import subprocess
import tempfile
import unittest
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from unittest import mock

from runner import against, modelled, pages, records, regions
from runner.against import Verdict
from runner.model import PER_CENT, Role, Suite
from runner.pages import Pages
from runner.places import REPOSITORY
from runner.regions import PageError
from runner.rounds import Method, Results, run_suite
from runner.sample import Run, Sample
from runner.suites import all_suites

SUITES = {suite.name: suite for suite in all_suites(Path("/new")) if suite.by_default}
OLD_SUITES = {suite.name: suite for suite in all_suites(Path("/old"))}
METHOD = Method(seconds=0.1, cpus=None, wanted="usual", retakes=6)
NEAR = 0.06
FAR = 0.25


def sample(value: float, probe: float = NEAR) -> Sample:
    return Sample(value, libfabric=None, probes=(probe, probe), stalled=False)


def launches_giving(outcome: Callable[[Run], Sample]) -> "mock._patch[mock.Mock]":
    """Has each launch return made-up samples instead of starting a program."""
    return mock.patch.object(
        Run, "take", autospec=True, side_effect=lambda run: [outcome(run) for _ in run.columns]
    )


class WritingPages(unittest.TestCase):
    def setUp(self) -> None:
        self.root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for folder in ("bench", "docs"):
            (self.root / folder).mkdir()
        for name in pages.PAGES:
            shutil.copy(REPOSITORY / name, self.root / name)

    def write(self, names: Sequence[str], ours: float, machine: str = "box", software: str = "v1") -> str:
        """rsfab reaches `ours` in every column, and everyone else 100. Returns docs/performance.md."""
        chosen = [replace(SUITES[name], rounds=1) for name in names]
        writer = Pages(self.root, machine=machine, software=software, shown=[*SUITES.values()], chosen=chosen)
        with launches_giving(lambda run: sample(ours if run.contender.role is Role.SUBJECT else 100)):
            for suite in chosen:
                writer.add(run_suite(suite, METHOD))
        return (self.root / "docs/performance.md").read_text()

    def test_a_partial_run_changes_only_its_own_tables_and_says_so(self) -> None:
        self.write(["speed", "network", "loss"], ours=200)
        page = self.write(["network"], ours=400, software="v2")
        self.assertIn("| rsfab | 200 | 200 | 200 | 200 | 200 | 200 |", page)
        self.assertIn("| rsfab | 400 | 400 | 400 | 400 | 400 |", page)
        self.assertRegex(page, r"Measured on box, on .*, with v1.\nExcept `network`: on .*, with v2.")
        readme = (self.root / "README.md").read_text()
        self.assertIn("| libfabric, two hosts | 400 µs, **0.25x** | 400 M/s, 4.00x |", readme)

    def test_machines_are_never_mixed(self) -> None:
        self.write(["speed", "network"], ours=200)
        with self.assertRaisesRegex(PageError, "from box, and this is other"):
            self.write(["speed"], ours=400, machine="other")
        # A full run on another machine may start. If it is cut short, the first machine's figures are gone.
        everything = [*SUITES.values()]
        writer = Pages(self.root, machine="other", software="v1", shown=everything, chosen=everything)
        with launches_giving(lambda run: sample(400)):
            writer.add(run_suite(SUITES["network"], METHOD))
        self.assertNotIn("| rsfab | 200 |", (self.root / "docs/performance.md").read_text())

    def test_losses_are_the_figures_where_a_rival_is_faster(self) -> None:
        page = self.write(["network", "sweep/shm/plain/latency", "sweep/shm/plain/one-way"], ours=200)
        self.assertIn("| libfabric, two hosts | 8 B latency (0.50x), 4 KiB latency (0.50x) |", page)
        self.assertIn("| Latency, one host | 1 B to 64 MiB (down to 0.50x) |", page)
        self.assertNotIn("| Bandwidth one way, one host |", page)

    def test_a_region_without_its_end_is_refused(self) -> None:
        page = "<!-- bench: source -->\nProse.\n<!-- bench: losses -->\n<!-- /bench -->\n"
        with self.assertRaises(PageError):
            regions.fill(page, records.Records("box", {}))

    def test_the_page_shows_every_default_suite(self) -> None:
        shown = regions.selectors_in((REPOSITORY / "docs/performance.md").read_text())
        self.assertEqual([name for name, suite in SUITES.items() if not shown & {*suite.selectors}], [])

    def test_the_pages_agree_with_the_records(self) -> None:
        recorded = records.load(REPOSITORY / pages.RECORDS) or records.Records("", {})
        for name in pages.PAGES:
            page = (REPOSITORY / name).read_text()
            self.assertEqual(page, regions.fill(page, recorded), f"a region of {name} was edited by hand")


class ReadingFigures(unittest.TestCase):
    def test_columns_that_share_a_measurement_pick_their_own_figures(self) -> None:
        incast = SUITES["ethernet/incast"]
        goodput, dropped, *_ = incast.columns
        run = Run(incast.contenders[1], (dropped, goodput), seconds=1, cpus=None)
        printed = "".join(
            f"figure={name} value={value} unit={unit} messages=9 provider=tcp\n"
            for name, value, unit in (("goodput", 60, "MB/s"), ("mean", 5, "us"), ("dropped", 0, "%"))
        )
        done = subprocess.CompletedProcess[str]([], 0, printed, "")
        with mock.patch("runner.sample._execute", return_value=done):
            self.assertEqual(run.take(), [Sample(value, None, (), stalled=False) for value in (0, 60)])
        self.assertIn("/ethernet incast --seconds 1", run.as_shell())

    def test_a_figure_of_zero_can_be_compared(self) -> None:
        advantages = [PER_CENT.advantage(*figures) for figures in ((0, 0), (0, 2), (2, 0))]
        self.assertEqual(advantages, [1, float("inf"), 0])


class ChoosingSamples(unittest.TestCase):
    def measure(self, outcome: Callable[[int], Sample]) -> Results:
        """Runs nine rounds of one cell. `outcome` gives the sample of each launch, by its number."""
        speed = SUITES["speed"]
        suite = replace(speed, contenders=speed.contenders[:1], columns=speed.columns[:1])
        launches = map(outcome, range(100))
        # The clock stands still, so that retakes never run out of time.
        with launches_giving(lambda run: next(launches)), mock.patch("time.monotonic", return_value=0):
            return run_suite(suite, METHOD)

    def test_near_cpus_are_preferred_though_most_samples_are_far(self) -> None:
        results = self.measure(lambda n: sample(3, FAR) if n % 3 else sample(1))
        self.assertEqual(results.cells[0].median, 1)
        self.assertEqual(len(results.cells[0].samples), 5)

    def test_a_rare_placement_is_not_waited_for(self) -> None:
        results = self.measure(lambda n: sample(3, FAR) if n else sample(1))
        self.assertEqual(results.cells[0].median, 3)
        self.assertEqual(sum(map(len, results.attempts)), 9)


class ComparingBuilds(unittest.TestCase):
    def compare(self, ours: Callable[[int], Sample], theirs: Callable[[int], Sample]) -> against.Figure:
        """Each function gives its build's message rate in a round."""

        def narrowed(suite: Suite) -> Suite:
            return replace(suite, contenders=suite.contenders[:1], columns=suite.columns[1:2], rounds=8)

        builds = {"/new": map(ours, range(32)), "/old": map(theirs, range(32))}
        with launches_giving(lambda run: next(builds[run.contender.environment["FI_PROVIDER_PATH"]])):
            (figure,) = against.compare(narrowed(SUITES["speed"]), narrowed(OLD_SUITES["speed"]), METHOD, 32)
        return figure

    def test_the_interval_is_that_of_the_sign_test(self) -> None:
        self.assertEqual(against.estimate(range(1, 6)).high, float("inf"))
        self.assertEqual(against.estimate(range(1, 7)), against.Estimate(3.5, low=1, high=6, count=6))
        self.assertEqual(against.estimate(range(1, 21)), against.Estimate(10.5, low=6, high=15, count=20))

    def test_a_clear_loss_is_found_through_drift_without_further_rounds(self) -> None:
        figure = self.compare(lambda n: sample(0.95 * (10 + n)), lambda n: sample(10 + n))
        self.assertEqual(figure.verdict, Verdict.SLOWER)
        self.assertEqual(len(figure.pairs), 8)

    def test_an_undecided_figure_gets_rounds_until_it_is_decided(self) -> None:
        figure = self.compare(lambda n: sample(5 if n < 2 else 10), lambda n: sample(10))
        self.assertEqual(figure.verdict, Verdict.HOLDS)
        self.assertEqual(len(figure.pairs), 12)

    def test_a_pair_at_two_placements_is_dropped(self) -> None:
        figure = self.compare(lambda n: sample(3, FAR) if n < 8 else sample(10), lambda n: sample(10))
        self.assertEqual(figure.verdict, Verdict.HOLDS)
        self.assertEqual(figure.dropped, 8)

    def test_a_loss_at_one_placement_counts(self) -> None:
        figure = self.compare(
            lambda n: sample(2, FAR) if n % 2 else sample(10),
            lambda n: sample(3, FAR) if n % 2 else sample(10),
        )
        self.assertEqual(figure.verdict, Verdict.SLOWER)


class ModelledVerdicts(unittest.TestCase):
    def test_the_share_is_that_of_the_worst_size_from_64_kib(self) -> None:
        stream = {32768: 100.0, 65536: 2.8, 131072: 5.3}
        self.assertEqual(modelled.judge_share(stream), "yes; the least is 93.6%, at 64 KiB")
        self.assertEqual(modelled.judge_share({**stream, 131072: 6.0}), "NO; the least is 87.4%, at 128 KiB")

    def test_a_size_is_held_against_every_larger_one(self) -> None:
        self.assertEqual(modelled.judge_order({8: 1.04, 64: 1.0, 8192: 3.0}), "no")
        found = modelled.judge_order({8191: 3.0, 8192: 3.0, 8193: 2.0})
        self.assertRegex(found, "^YES: 8 KiB - 1 takes 1.50 times as long as 8 KiB . 1; 8 KiB takes")
