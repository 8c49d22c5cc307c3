"""Compares rsfab with other libfabric providers and with the MPIs' own transports, in interleaved rounds.

A leading part of a name, such as sweep/udp, selects all its suites. For one measurement at any size, see
target/bench/fabric --help; -v prints the command behind each figure. docs/performance.md has the method.

The exit status is 1 if a run failed or a suite measured nothing, if something was skipped and CI=true, or if
--against marks a figure. A missed target shows only in the table.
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

from . import against, hosts, machine, pages, plots, report
from .model import Suite
from .pages import Pages
from .placement import Wanted
from .places import PLUGIN_FOLDER, PROGRAMS, REPOSITORY
from .regions import PageError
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
        case "usual" | "fast" | "slow":
            return text
        case "any":
            return None
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not usual, fast, slow, any or a time in microseconds")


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
        help="timed in each run (%(default)s); ten times that or more on a bad network, and a fifth in a sweep",
    )
    parser.add_argument("--cpus", metavar="A,B", help="where the two processes run (the first two allowed)")
    parser.add_argument(
        "--placement",
        type=_placement,
        default="usual",
        metavar="usual|fast|slow|any|US",
        help="count the samples whose CPUs were this close: the fastest placement that three in ten of a suite's "
        "samples had, the fastest or slowest that one in ten had, any, or the one where a cache line takes "
        "US microseconds (%(default)s)",
    )
    parser.add_argument("--retakes", type=int, default=6, help="of a sample placed otherwise (%(default)s)")
    parser.add_argument(
        "--plugin-folder", type=Path, default=PLUGIN_FOLDER, help="holds librsfab_fi.so and libuct_rsfab.so.0"
    )
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument(
        "--plot-folder", type=Path, default=PROGRAMS, help="gets an SVG file for each sweep (target/bench)"
    )
    modes.add_argument(
        "--write", action="store_true", help="put the results in docs/performance.md, its plots and README.md"
    )
    modes.add_argument(
        "--against",
        type=Path,
        metavar="DIR",
        help=f"compare with the build of rsfab in DIR instead of with the rivals, in {against.FIRST_ROUNDS} rounds",
    )
    parser.add_argument(
        "--max-rounds", type=int, default=32, help="for a figure that --against finds undecided (%(default)s)"
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="list every sample and command")
    arguments = parser.parse_args()
    if (arguments.rounds is not None and arguments.rounds < 1) or not 0 < arguments.seconds <= 3600:
        parser.error("--rounds must be at least 1, and --seconds above 0 and up to 3600")
    if arguments.retakes < 0:
        parser.error("--retakes must not be negative")
    if arguments.write:
        if arguments.contenders or arguments.columns:
            parser.error("--write replaces whole tables, so it takes neither --contenders nor --columns")
        if settings := [name for name in os.environ if name.startswith("FI_RSFAB_")]:
            parser.error(f"--write records rsfab's defaults, so unset {', '.join(settings)}")
        arguments.plot_folder = REPOSITORY / pages.PLOTS
    if arguments.against and not (arguments.against / "librsfab_fi.so").exists():
        parser.error(f"--against: {arguments.against} holds no librsfab_fi.so; name a build's target/release")
    return arguments


def _select(arguments: argparse.Namespace, plugin_folder: Path) -> list[Suite]:
    """Naming a column is enough to choose its suite."""

    def allows(names: list[str] | None, name: str) -> bool:
        return names is None or name in names

    narrowed = [
        replace(
            suite,
            contenders=tuple(
                each
                for each in suite.contenders
                if allows(arguments.contenders, each.name) and (each.stats_path or not arguments.against)
            ),
            columns=tuple(each for each in suite.columns if allows(arguments.columns, each.name)),
            rounds=arguments.rounds or (against.FIRST_ROUNDS if arguments.against else suite.rounds),
        )
        for suite in all_suites(plugin_folder.resolve())
        if any(allows(arguments.suites, name) for name in suite.selectors)
        and (suite.by_default or arguments.suites or arguments.columns)
    ]
    return [suite for suite in narrowed if suite.contenders and suite.columns]


def _plot(results: Results, folder: Path) -> str:
    """Returns a note for the report."""
    # An earlier run's plot must not pass for this one's if drawing fails.
    with suppress(OSError):
        (folder / plots.file_name(results.suite.name)).unlink()
    if not plots.PYTHON.exists():
        return f"SKIPPED the plot: there is no {plots.PYTHON}"
    try:
        return f"Plot: {plots.draw(results, folder)}"
    except (subprocess.CalledProcessError, OSError) as error:
        return f"FAILED to draw the plot: {error}"


def _prepare(suite: Suite, notes: list[str]) -> Suite:
    """Builds the programs. Returns the suite without the contenders that cannot run, and says why in `notes`."""
    for column in suite.columns:
        if column.network and (obstacle := hosts.obstacle(column.network)):
            notes.append(f"SKIPPED: cannot make the hosts here: {obstacle}")
            return replace(suite, contenders=())
    missing = {each.name: file for each in suite.contenders for file in each.needs if not file.exists()}
    notes += [f"SKIPPED {name}: there is no {file}" for name, file in missing.items()]
    present = tuple(each for each in suite.contenders if each.name not in missing)
    for contender in present:
        contender.program.build()
    return replace(suite, contenders=present)


def _print(suite: Suite, table: str, notes: list[str]) -> None:
    blocks = [f"### {suite.title}", table, "\n".join(f"- {note}" for note in notes)]
    print(*filter(None, blocks), sep="\n\n", end="\n\n", flush=True)


def _are_harmless(notes: list[str]) -> bool:
    fatal = ("FAILED", "SKIPPED") if os.environ.get("CI") == "true" else ("FAILED",)
    return not any(note.startswith(fatal) for note in notes)


def _method(arguments: argparse.Namespace) -> Method:
    return Method(arguments.seconds, arguments.cpus, arguments.placement, arguments.retakes)


def _measure(suite: Suite, arguments: argparse.Namespace, writer: Pages | None) -> list[str]:
    """Runs and prints one suite, and returns its notes."""
    notes: list[str] = []
    prepared = _prepare(suite, notes)
    if not prepared.contenders:
        _print(suite, "", notes)
        return notes
    results = run_suite(prepared, _method(arguments))
    notes += report.notes(results, verbose=arguments.verbose)
    if not any(cell.samples for cell in results.cells):
        notes.append("FAILED: nothing was measured")
    elif writer and prepared.contenders != suite.contenders:
        notes.append("FAILED to write this table, because it would lack a contender")
    else:
        if suite.is_sweep and len(suite.columns) > 1:
            notes.append(_plot(results, arguments.plot_folder))
        if writer:
            writer.add(results)
    _print(suite, report.table(results), notes)
    return notes


def _compare_with_rivals(suites: list[Suite], arguments: argparse.Namespace) -> bool:
    """Returns whether all went well."""
    writer = None
    if arguments.write:
        writer = Pages(
            REPOSITORY,
            machine=machine.description(),
            software=machine.software(arguments.plugin_folder.resolve()),
            shown=[suite for suite in all_suites(arguments.plugin_folder) if suite.by_default],
            chosen=suites,
        )
    return _are_harmless([note for suite in suites for note in _measure(suite, arguments, writer)])


def _compare_builds(suites: list[Suite], arguments: argparse.Namespace) -> bool:
    """Returns whether all went well, and no figure fell."""
    ours = machine.rsfab_version(arguments.plugin_folder.resolve())
    theirs = machine.rsfab_version(arguments.against.resolve())
    print(f"This build is {ours}, and the other is {theirs}.")
    print(f"A ratio above 1 means that this build is better. Intervals are at {against.CONFIDENCE:.0%}.\n")
    all_figures: list[against.Figure] = []
    all_notes: list[str] = []
    for suite, other in zip(suites, _select(arguments, arguments.against), strict=True):
        notes: list[str] = []
        figures = against.compare(_prepare(suite, notes), other, _method(arguments), arguments.max_rounds)
        notes += against.notes(figures)
        _print(suite, against.table(figures) if figures else "", notes)
        all_figures += figures
        all_notes += notes
    print(f"### Summary\n\n{against.summary(all_figures)}")
    marked = any(figure.verdict.is_marked for figure in all_figures)
    return bool(all_figures) and not marked and _are_harmless(all_notes)


def main() -> int:
    arguments = _parse_arguments()
    suites = _select(arguments, arguments.plugin_folder)
    if not suites:
        sys.exit("bench/run: no suite has both those contenders and those columns")
    compare = _compare_builds if arguments.against else _compare_with_rivals
    try:
        return 0 if compare(suites, arguments) else 1
    except PageError as error:
        sys.exit(f"bench/run: {error}")
    except (subprocess.CalledProcessError, FileNotFoundError) as error:
        sys.exit(f"bench/run: cannot build (it needs a C compiler and libfabric's headers): {error}")
    except KeyboardInterrupt:
        return 130
