"""Runs other people's tests and applications over rsfab, and fails if a result is not the expected one."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from . import rust_tests, worker
from .model import Route, Suite, Unusable
from .places import IN_CI, PLUGIN_DIR
from .report import Report
from .suites import RUST_SUITES, SUITES


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="FABTESTS and FABTESTS_1_17 name the prefixes of installed fabtests. See docs/conformance.md.",
    )
    paths = [route.value for route in Route]
    usual = [name for name, suite in SUITES.items() if not suite.needs_a_gpu]
    parser.add_argument(
        "--suite", nargs="+", choices=SUITES, default=usual, metavar="NAME", help=", ".join(SUITES)
    )
    parser.add_argument(
        "--path", nargs="+", choices=paths, default=paths, metavar="NAME", help=", ".join(paths)
    )
    parser.add_argument("--only", type=re.compile, default="", metavar="REGEX", help="the entries that match")
    parser.add_argument(
        "--verbose", action="store_true", help="print every entry, with its time or its reason"
    )
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def has_its_fabtests(suite: Suite) -> bool:
    variable = suite.prefix_variable
    if variable is None:
        return True
    if not os.environ.get(variable):
        return False
    prefix = Path(os.environ[variable]).resolve()
    if not (prefix / "bin/runfabtests.sh").exists():
        raise Unusable(f"{variable} is {prefix}, which has no bin/runfabtests.sh")
    os.environ[variable] = str(prefix)
    return True


def is_available(route: Route) -> bool:
    obstacle = worker.obstacle(route)
    if obstacle and IN_CI:
        raise Unusable(f"cannot run on {route.value}: {obstacle}")
    if obstacle:
        print(f"SKIPPED everything on {route.value}: {obstacle}")
    return obstacle is None


def announce_skipped(suites: Sequence[Suite]) -> None:
    for variable in sorted({str(suite.prefix_variable) for suite in suites}):
        names = ", ".join(suite.name for suite in suites if suite.prefix_variable == variable)
        print(f"SKIPPED for want of fabtests: {names}. Set {variable} to the prefix of an installed one.")


def conform(suites: Sequence[Suite], routes: Sequence[Route], only: re.Pattern[str], verbose: bool) -> bool:
    if not (PLUGIN_DIR / "librsfab_fi.so").exists():
        raise Unusable(f"there is no plugin in {PLUGIN_DIR}: run make")
    suites = [suite for suite in suites if set(suite.routes) & set(routes)]
    if not suites:
        raise Unusable("none of these suites runs on any of these paths")
    routes = [route for route in routes if is_available(route)]
    skipped = [suite for suite in suites if not has_its_fabtests(suite)]
    plan = [
        (suite, route)
        for suite in suites
        if suite not in skipped
        for route in suite.routes
        if route in routes
    ]
    if any(suite in RUST_SUITES for suite in suites):
        os.environ[rust_tests.PROGRAM_VARIABLE] = rust_tests.build()

    report = Report(plan, only, verbose)
    for route in routes:
        if here := [suite for suite, its_route in plan if its_route is route]:
            print(f"on {route.value}: {', '.join(suite.name for suite in here)}", flush=True)
            for result in worker.results(route, here, only):
                report.add(result)
    unchanged = report.conclude() if plan else True
    announce_skipped(skipped)
    return unchanged


def main() -> int:
    arguments = parse_arguments()
    suites = [SUITES[name] for name in dict.fromkeys(arguments.suite)]
    routes = [Route(name) for name in dict.fromkeys(arguments.path)]
    try:
        if arguments.inside:
            worker.work(routes[0], suites, arguments.only)
            return 0
        return 0 if conform(suites, routes, arguments.only, arguments.verbose) else 1
    except Unusable as problem:
        print(f"conformance: {problem}", file=sys.stderr)
        return 2
