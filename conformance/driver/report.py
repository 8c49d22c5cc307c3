"""Counts results, and compares them with the expected ones."""

import re
import textwrap
from collections import Counter
from collections.abc import Sequence

from .expected import expectations
from .model import Result, Route, Suite, Verdict
from .places import IN_CI


class Report:
    def __init__(self, plan: Sequence[tuple[Suite, Route]], only: re.Pattern[str], verbose: bool) -> None:
        self._verbose = verbose
        self._counts = {(suite.name, route): Counter[Verdict]() for suite, route in plan}
        self._awaited = {
            (suite.name, route, entry): expectation.verdict
            for suite, route in plan
            for entry, expectation in expectations(suite.name, route).items()
            if only.search(entry)
        }
        self._changes: list[str] = []

    def add(self, result: Result) -> None:
        self._counts[result.suite, result.route][result.verdict] += 1
        expected = self._awaited.pop((result.suite, result.route, result.entry), None)
        line = f"{result.suite} on {result.route.value}: {result.entry}: {result.verdict.value}"
        if result.lacked_a_tool and not IN_CI:
            print(f"SKIPPED {line}", textwrap.indent(result.detail, "    "), sep="\n", flush=True)
            return
        changed = result.verdict is not expected
        if changed:
            line += f", expected {expected.value}" if expected else ", but it is not listed"
            self._changes.append(line)
        if changed or self._verbose:
            print(f"{line} ({result.seconds:.1f} s)", flush=True)
            if result.detail:
                print(textwrap.indent(result.detail, "    "), flush=True)

    def conclude(self) -> bool:
        """Prints the counts and the changes. True if there are no changes."""
        print(f"{'suite':<14}{'path':<7}" + "".join(f"{verdict.value:>9}" for verdict in Verdict))
        for (suite, route), counts in self._counts.items():
            print(f"{suite:<14}{route.value:<7}" + "".join(f"{counts[verdict]:>9}" for verdict in Verdict))
        absent = [
            f"{suite} on {route.value}: {entry}: listed, but absent" for suite, route, entry in self._awaited
        ]
        changes = self._changes + absent
        print(f"{len(changes)} differ from conformance/expected", *changes, sep="\n    ")
        return not changes
