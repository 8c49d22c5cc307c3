"""Times device memory beside staging by hand, host memory and the bare copy. docs/cuda.md has the method."""

import argparse
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass

from . import hosts, machine
from .markdown import Row, aligned_table, figure, size_name
from .options import parse_options
from .places import TOOLS
from .programs import GPU

_TITLES = {"device": "rsfab", "by-hand": "By hand", "host": "From host memory", "bare": "Bare copy"}
_WANTED_SHARE = 0.9
_WANTED_FROM = 4 << 20
_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class Figures:
    gpus: str
    # These are microseconds for each message, by size, method and pattern.
    times: dict[tuple[int, str, str], float]

    def sizes(self) -> list[int]:
        return sorted({size for size, _, _ in self.times})

    def share(self, size: int, pattern: str, yardstick: str) -> float:
        return self.times[size, yardstick, pattern] / self.times[size, "device", pattern]


def _measure(options: argparse.Namespace, spans_hosts: bool) -> Figures:
    command = [str(GPU.path), str(options.seconds)]
    if spans_hosts:
        command = hosts.VETH_PAIR.around([*command, *hosts.VETH_PAIR.names])
    libraries = [str(TOOLS / "libfabric" / "lib"), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    environment = {
        **os.environ,
        "FI_PROVIDER": "rsfab",
        "FI_PROVIDER_PATH": str(options.plugins),
        "FI_RSFAB_CUDA": "1",
        "FI_RSFAB_PATHS": "udp" if spans_hosts else "shm",
        "LD_LIBRARY_PATH": ":".join(libraries),
    }
    samples: dict[tuple[int, str, str], list[float]] = defaultdict(list)
    for _ in range(options.rounds):
        done = subprocess.run(
            command, env=environment, stdout=subprocess.PIPE, text=True, check=False, timeout=_TIMEOUT_SECONDS
        )
        if done.returncode != 0:
            sys.exit(f"bench/gpu: {GPU.path} ended with status {done.returncode}")
        heading, *lines = done.stdout.splitlines()
        for size, method, pattern, time in map(str.split, lines):
            samples[int(size), method, pattern].append(float(time))
    return Figures(heading.lstrip("# "), {key: statistics.median(times) for key, times in samples.items()})


def _table(figures: Figures, yardstick: str) -> str:
    methods = ("device", "by-hand", yardstick)
    rows: list[Row] = [
        ["Size", *(f"{_TITLES[method]}, {unit}" for unit in ("µs", "GB/s") for method in methods)]
    ]
    for size in figures.sizes():
        latencies = [figures.times[size, method, "ping-pong"] for method in methods]
        bandwidths = [size / figures.times[size, method, "stream"] / 1e3 for method in methods]
        rows.append([size_name(size), *map(figure, latencies + bandwidths)])
    return aligned_table(rows)


def _verdict(figures: Figures, yardstick: str, pattern: str) -> str:
    shares = {
        size: figures.share(size, pattern, yardstick) for size in figures.sizes() if size >= _WANTED_FROM
    }
    listed = ", ".join(f"{share:.0%} at {size_name(size)}" for size, share in shares.items())
    outcome = "met" if min(shares.values()) >= _WANTED_SHARE else "MISSED"
    return f"A {pattern} has {_WANTED_SHARE:.0%} of the speed of '{_TITLES[yardstick]}': {outcome}, with {listed}."


def main() -> int:
    options = parse_options(
        program="bench/gpu",
        description="Times messages of 8 B to 64 MiB in CUDA device memory, on one host and between two pretend "
        "ones. It needs an idle GPU, two idle processors, `make` and `scripts/setup test`.",
        statistic="median",
    )
    GPU.build()
    for where, spans_hosts, yardstick in (("On one host", False, "bare"), ("Between hosts", True, "host")):
        if spans_hosts and (reason := hosts.obstacle(hosts.VETH_PAIR)):
            sys.exit(f"bench/gpu: there are no pretend hosts here: {reason}")
        figures = _measure(options, spans_hosts)
        print(f"{where}, with {figures.gpus}, in {machine.description()}:\n\n{_table(figures, yardstick)}\n")
        verdicts = [_verdict(figures, yardstick, pattern) for pattern in ("stream", "ping-pong")]
        print(*verdicts, "", sep="\n", flush=True)
    return 0
