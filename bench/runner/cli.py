"""Compares rsfab with other libfabric providers and with the MPIs' own transports, in interleaved rounds.

The exit status is 1 if a run failed or a suite measured nothing, or if something was skipped and CI=true.
A missed target shows only in the table. For one measurement at any size, see target/bench/fabric --help;
-v prints the command behind each figure. A leading part of a name, such as sweep/udp, selects all its suites.
"""

import argparse
import math
import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from . import hosts, plots, report
from .model import Suite
from .placement import Wanted
from .places import PLUGIN_FOLDER, PROGRAMS
from .rounds import Method, Results, run_suite
from .suites import all_suites


def _names_from(known: Iterable[str]) -> Callable[[str], list[str]]:
    choices = set(known)

    def names(text: str) -> list[str]:
        for name in text.split(","):
            if name not in choices:
                raise argparse.ArgumentTypeError(f"{name!r} is not among those that --help lists")
        return text.split(",")

    return names


def _placement(text: str) -> Wanted | None:
    match text:
        case "fast" | "slow":
            return text
        case "any":
            return None
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not fast, slow, any or a time in microseconds")


def _describe(suite: Suite) -> str:
    contenders = " ".join(contender.name for contender in suite.contenders)
    names = [column.name for column in suite.columns]
    columns = " ".join([*names[:2], "...", names[-1]] if suite.is_sweep else names)
    return (
        f"  {suite.name}{' (default)' if suite.by_default else ''}: {suite.title}\n"
        f"    rounds: {suite.rounds}\n    contenders: {contenders}\n    columns: {columns}"
    )


def _parse_arguments() -> argparse.Namespace:
    suites = all_suites(PLUGIN_FOLDER)
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(["suites:", *map(_describe, suites)]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    for short, noun, known in (
        ("-s", "suites", [name for suite in suites for name in suite.selectors]),
        ("-p", "contenders", [each.name for suite in suites for each in suite.contenders]),
        ("-c", "columns", [each.name for suite in suites for each in suite.columns]),
    ):
        parser.add_argument(short, f"--{noun}", type=_names_from(known), metavar="A,B", help="only these")
    parser.add_argument("-r", "--rounds", type=int, help="in place of each suite's own number")
    parser.add_argument(
        "--seconds",
        type=float,
        default=0.1,
        help="timed in each run (%(default)s); ten times that under loss, and a fifth in a sweep",
    )
    parser.add_argument("--cpus", metavar="A,B", help="where the two processes run (the first two allowed)")
    parser.add_argument(
        "--placement",
        type=_placement,
        default="fast",
        metavar="fast|slow|any|US",
        help="count the samples whose CPUs were this close: the fastest or slowest placement that is common "
        "in the run, any, or the one where a cache line takes US microseconds (%(default)s)",
    )
    parser.add_argument("--retakes", type=int, default=6, help="of a sample placed otherwise (%(default)s)")
    parser.add_argument(
        "--plugin-folder", type=Path, default=PLUGIN_FOLDER, help="holds librsfab_fi.so and libuct_rsfab.so.0"
    )
    parser.add_argument(
        "--plot-folder", type=Path, default=PROGRAMS, help="gets an SVG file for each sweep (target/bench)"
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="list every sample and command")
    arguments = parser.parse_args()
    if (arguments.rounds is not None and arguments.rounds < 1) or not 0 < arguments.seconds <= 3600:
        parser.error("--rounds must be at least 1, and --seconds above 0 and up to 3600")
    if arguments.retakes < 0:
        parser.error("--retakes must not be negative")
    return arguments


def _select(arguments: argparse.Namespace) -> list[Suite]:
    """Naming a column is enough to choose its suite."""

    def allows(names: list[str] | None, name: str) -> bool:
        return names is None or name in names

    narrowed = [
        replace(
            suite,
            contenders=tuple(each for each in suite.contenders if allows(arguments.contenders, each.name)),
            columns=tuple(each for each in suite.columns if allows(arguments.columns, each.name)),
            rounds=arguments.rounds or suite.rounds,
        )
        for suite in all_suites(arguments.plugin_folder.resolve())
        if any(allows(arguments.suites, name) for name in suite.selectors)
        and (suite.by_default or arguments.suites or arguments.columns)
    ]
    return [suite for suite in narrowed if suite.contenders and suite.columns]


def _plot(results: Results, folder: Path) -> str:
    """Returns a note on it."""
    if not plots.PYTHON.exists():
        return f"SKIPPED the plot: there is no {plots.PYTHON}"
    try:
        return f"Plot: {plots.draw(results, folder)}"
    except (subprocess.CalledProcessError, OSError) as error:
        return f"FAILED to draw the plot: {error}"


def _run_and_print(suite: Suite, arguments: argparse.Namespace) -> bool:
    """Returns whether all went well."""
    may_skip = os.environ.get("CI") != "true"
    for column in suite.columns:
        if column.loss_percent is not None and (obstacle := hosts.obstacle(column.loss_percent)):
            print(f"### {suite.title}\n\n- SKIPPED: cannot make two hosts here: {obstacle}\n", flush=True)
            return may_skip
    missing = {each.name: file for each in suite.contenders for file in each.needs if not file.exists()}
    present = tuple(each for each in suite.contenders if each.name not in missing)
    for contender in present:
        contender.program.build()
    method = Method(arguments.seconds, arguments.cpus, arguments.placement, arguments.retakes)
    results = run_suite(replace(suite, contenders=present), method)

    notes = [f"SKIPPED {name}: there is no {file}" for name, file in missing.items()]
    notes += report.notes(results, arguments.verbose)
    measured = any(cell.samples for cell in results.cells)
    if measured and suite.is_sweep and len(suite.columns) > 1:
        notes.append(_plot(results, arguments.plot_folder))
    blocks = [f"### {suite.title}", report.table(results), "\n".join(f"- {note}" for note in notes)]
    print(*filter(None, blocks), sep="\n\n", end="\n\n", flush=True)

    fatal = ("FAILED",) if may_skip else ("FAILED", "SKIPPED")
    return measured and not any(note.startswith(fatal) for note in notes)


def main() -> int:
    arguments = _parse_arguments()
    suites = _select(arguments)
    if not suites:
        sys.exit("bench/run: no suite has both those contenders and those columns")
    try:
        went_well = [_run_and_print(suite, arguments) for suite in suites]
    except (subprocess.CalledProcessError, FileNotFoundError) as error:
        sys.exit(f"bench/run: cannot build (it needs a C compiler and libfabric's headers): {error}")
    except KeyboardInterrupt:
        return 130
    return 0 if all(went_well) else 1
