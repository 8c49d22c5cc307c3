"""Times rsfab on the stand-in's modelled adapter, and judges the figures. docs/standin.md has the model."""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from . import hosts
from .markdown import Row, aligned_table, figure, size_name
from .options import parse_options
from .places import SCRIPTS, TOOLS
from .programs import FABRIC

KIB = 1 << 10
MIB = 1 << 20
_LINK_BYTES_A_MICROSECOND = 200e3 / 8
# rsfab changes its protocol at these.
_STEPS = (8 * KIB, 16 * KIB, 32 * KIB, 256 * KIB)
_ROUND_SIZES = (8, 64, 512, 4 * KIB, 64 * KIB, 128 * KIB, 512 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB)
SIZES = sorted([*_ROUND_SIZES, *(step + offset for step in _STEPS for offset in (-1, 0, 1))])
_RAILS = (1, 2)
# A stream keeps this many messages in flight, as far as they fit in that many bytes.
_WINDOW = 64
_WINDOW_BYTES = 128 * MIB
_WANTED_SHARE = 0.9
_WANTED_FROM = 64 * KIB
# Two runs of one size differ by about this much.
_NOISE = 0.05
_TIMEOUT_SECONDS = 300

# These are microseconds for each message, by size.
Times = dict[int, float]


@dataclass(frozen=True)
class Figures:
    ping_pong: Times
    stream: Times
    first_use: Times


def _launch(options: argparse.Namespace, rails: int, measurements: Sequence[str]) -> list[float]:
    arguments = " + ".join(f"{each} --unchecked" for each in measurements).split()
    standin = [str(SCRIPTS / "standin"), "--modelled", "--adapters", str(max(_RAILS))]
    command = hosts.VETH_PAIR.across(
        [*standin, str(FABRIC.path), *arguments, "--seconds", str(options.seconds)]
    )
    environment = {
        **os.environ,
        # The other builds of libfabric link the real libibverbs.
        "LD_LIBRARY_PATH": str(TOOLS / "impi" / "lib"),
        "FI_PROVIDER": "rsfab",
        "FI_PROVIDER_PATH": str(options.plugins.resolve()),
        "FI_RSFAB_PATHS": "verbs",
        "FI_RSFAB_RAILS": str(rails),
    }
    done = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, text=True, timeout=_TIMEOUT_SECONDS, check=False
    )
    values = [float(word.removeprefix("value=")) for word in done.stdout.split() if word.startswith("value=")]
    if done.returncode != 0 or len(values) != len(measurements):
        sys.exit(f"bench/modelled: this failed: {' '.join(command)}")
    return values


def _best(options: argparse.Namespace, rails: int, measurements: Sequence[str]) -> Times:
    rounds = [_launch(options, rails, measurements) for _ in range(options.rounds)]
    if measurements[0].startswith("bandwidth"):
        rounds = [[size / 1e3 / value for size, value in zip(SIZES, each, strict=True)] for each in rounds]
    return dict(zip(SIZES, map(min, zip(*rounds, strict=True)), strict=True))


def _measure(options: argparse.Namespace, rails: int) -> Figures:
    streams = [f"bandwidth --size {size} --window {min(_WINDOW, _WINDOW_BYTES // size)}" for size in SIZES]
    return Figures(
        ping_pong=_best(options, rails, [f"latency --size {size}" for size in SIZES]),
        stream=_best(options, rails, streams),
        first_use={size: _launch(options, rails, [f"first-use --size {size}"])[0] for size in SIZES},
    )


def _share(size: int, time: float) -> float:
    """This counts the payload alone, against the rate of one link."""
    return size / time / _LINK_BYTES_A_MICROSECOND


def _table(rails: int, figures: Figures) -> str:
    title = f"Modelled, {rails} rail{'s' * (rails > 1)}"
    rows: list[Row] = [[title, "Ping-pong, us", "Stream, us", "Of one link", "First use, us"]]
    for size, stream in figures.stream.items():
        ping_pong, first_use = figure(figures.ping_pong[size]), figure(figures.first_use[size])
        rows.append([size_name(size), ping_pong, figure(stream), f"{_share(size, stream):.1%}", first_use])
    return aligned_table(rows)


def judge_share(stream: Times) -> str:
    share, size = min((_share(size, time), size) for size, time in stream.items() if size >= _WANTED_FROM)
    return f"{'yes' if share >= _WANTED_SHARE else 'NO'}; the least is {share:.1%}, at {size_name(size)}"


def judge_order(times: Times) -> str:
    found = []
    for size, time in times.items():
        best, larger = min((other, each) for each, other in times.items() if each >= size)
        if time > best * (1 + _NOISE):
            found.append(f"{size_name(size)} takes {time / best:.2f} times as long as {size_name(larger)}")
    return f"YES: {'; '.join(found)}" if found else "no"


def _verdicts(by_rails: dict[int, Figures]) -> list[str]:
    one, two = (by_rails[rails].stream for rails in _RAILS)
    lines = [
        f"A stream on one rail has {_WANTED_SHARE:.0%} from {size_name(_WANTED_FROM)}: {judge_share(one)}."
    ]
    for rails, figures in by_rails.items():
        for kind, times in (("ping-pong", figures.ping_pong), ("stream", figures.stream)):
            where = f"in a {kind} on {rails} rail{'s' * (rails > 1)}"
            lines.append(
                f"A size is over {_NOISE:.0%} slower than a larger one {where}: {judge_order(times)}."
            )
    ratios = (
        f"{one[size] / two[size]:.2f} at {size_name(size)}" for size in _ROUND_SIZES if size >= _WANTED_FROM
    )
    return [*lines, f"Two rails stream so many times as fast as one: {', '.join(ratios)}."]


def main() -> int:
    options = parse_options(
        program="bench/modelled",
        description="Times messages of 8 B to 64 MiB on modelled 200 Gbit/s InfiniBand adapters. It needs two "
        "idle processors, `make` and `scripts/setup test`.",
        statistic="best",
    )
    if reason := hosts.obstacle(hosts.VETH_PAIR):
        sys.exit(f"bench/modelled: there are no pretend hosts here: {reason}")
    load = os.getloadavg()[0]
    FABRIC.build()
    by_rails = {rails: _measure(options, rails) for rails in _RAILS}
    for rails, figures in by_rails.items():
        print(_table(rails, figures), end="\n\n")
    print("\n".join(_verdicts(by_rails)))
    print(
        "\nThese figures are modelled: no adapter has run them. The link, the latency and registration take\n"
        "modelled times, and rsfab's own work takes its real time. The payloads of RDMA are timed, not moved.\n"
        "A ping-pong's figure is half a round trip. Buffers are reused, except in a first use."
    )
    if load > len(os.sched_getaffinity(0)) - 1:
        print(f"The machine was busy, with a load of {load:.1f}. Run this again when it is idle.")
    return 0
