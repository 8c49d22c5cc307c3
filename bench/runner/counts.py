"""Runs the counting programs in the RDMA guest, and prints their table."""

import argparse
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .markdown import Row, aligned_table, size_name
from .places import PLUGIN_FOLDER, SCRIPTS, TOOLS
from .programs import COUNT_FABRIC, COUNT_UCP, Program

KIB = 1 << 10
MIB = 1 << 20
# This is by the guest's clock, which runs several times slower than ours.
_SECONDS_FOR_A_PROGRAM = 30
_MARK = "counting: "

# These are the fields that a program prints for one size.
Counts = dict[str, str]


@dataclass(frozen=True)
class Stack:
    name: str
    program: Program
    environment: dict[str, str | Path]
    # Each process gets one of these settings, which chooses its device.
    devices: tuple[str, str]


@dataclass(frozen=True)
class Column:
    operation: str
    size: int

    @property
    def heading(self) -> str:
        return size_name(self.size) + ("" if self.operation == "send" else f" RMA {self.operation}")

    @property
    def messages(self) -> int:
        """Gives an even number that the guest moves in a few seconds."""
        return max(2, min(128, 8 * MIB // self.size))


def _stacks(plugin_folder: Path) -> list[Stack]:
    core = {"LD_LIBRARY_PATH": TOOLS / "libfabric" / "lib"}
    ucx = {"LD_LIBRARY_PATH": TOOLS / "openmpi5" / "lib"}
    rsfab = {"FI_PROVIDER": "rsfab", "FI_PROVIDER_PATH": str(plugin_folder), "FI_RSFAB_PATHS": "verbs"}
    return [
        Stack("rsfab", COUNT_FABRIC, {**core, **rsfab}, ("FI_RSFAB_DEVICE=rxe0", "FI_RSFAB_DEVICE=rxe1")),
        Stack(
            "rsfab under UCX",
            COUNT_UCP,
            {**ucx, "UCX_TLS": "rsfab", "UCX_PLUGIN_PATH": plugin_folder, "FI_RSFAB_PATHS": "verbs"},
            ("UCX_NET_DEVICES=rxe0:1", "UCX_NET_DEVICES=rxe1:1"),
        ),
        Stack(
            "verbs;ofi_rxm",
            COUNT_FABRIC,
            # By default it sizes a queue for more peers than soft-RoCE has room for.
            {**core, "FI_PROVIDER": "verbs;ofi_rxm", "FI_UNIVERSE_SIZE": "2"},
            ("FI_VERBS_IFACE=veth0", "FI_VERBS_IFACE=veth1"),
        ),
        Stack(
            "UCX rc_verbs",
            COUNT_UCP,
            {**ucx, "UCX_TLS": "rc_v"},
            ("UCX_NET_DEVICES=rxe0:1", "UCX_NET_DEVICES=rxe1:1"),
        ),
    ]


def _script(stacks: Sequence[Stack], columns: Sequence[Column]) -> Iterator[str]:
    # Soft-RoCE answers a read with all its packets at once, and the default backlog holds only a thousand.
    yield "echo 100000 >/proc/sys/net/core/netdev_max_backlog"
    for stack in stacks:
        for operation in dict.fromkeys(column.operation for column in columns):
            runs = [
                word for one in columns if one.operation == operation for word in (one.size, one.messages)
            ]
            settings = [f"{name}={value}" for name, value in stack.environment.items()]
            program = [stack.program.path, *stack.devices, operation, *runs]
            yield shlex.join(["echo", f"{_MARK}{stack.name}, {operation}"])
            yield shlex.join(map(str, ["timeout", _SECONDS_FOR_A_PROGRAM, "env", *settings, *program]))


def _run(stacks: Sequence[Stack], columns: Sequence[Column]) -> dict[tuple[str, Column], Counts]:
    """Passes on whatever else the guest prints, which explains a missing count."""
    # By the real clock the guest is so slow that timers would add acknowledgements and probes.
    guest = ["env", "GUEST_CPUS=1", "GUEST_ICOUNT=1", "GUEST_SECONDS=3000", str(SCRIPTS / "rdma-guest")]
    script = "\n".join(_script(stacks, columns))
    found = {}
    name = operation = ""
    with subprocess.Popen([*guest, "bash", "-c", script], stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            if line.startswith("size="):
                counts = dict(field.split("=", 1) for field in line.split())
                found[name, Column(operation, int(counts["size"]))] = counts
                continue
            if line.startswith(_MARK):
                name, operation = line.removeprefix(_MARK).strip().split(", ")
            print(line, end="", file=sys.stderr)
    return found


def _number(value: float) -> str:
    return f"{abs(round(value, 2)):g}" if value > -0.005 else f"{value:.2f}"


def _copies(counts: Counts) -> str:
    """Each end copies once whatever the adapter does not move for it."""
    inline, read, written = (
        float(counts[field]) / int(counts["size"])
        for field in ("inline_bytes", "bytes_from_application", "bytes_to_application")
    )
    copies = _number(max(0, 1 - inline - read) + max(0, 1 - written))
    return f"inline, and {copies}" if inline >= 0.5 else copies


def _requests(counts: Counts) -> str:
    shown = ((_number(float(counts[f"{kind}s"])), kind) for kind in ("send", "write", "read"))
    return ", ".join(f"{count} {kind}{'s' * (count != '1')}" for count, kind in shown if count != "0")


_QUANTITIES: dict[str, Callable[[Counts], str]] = {
    "Registrations": lambda counts: _number(float(counts["registrations"])),
    "Copies, at least": _copies,
    "Control messages": lambda counts: _number(float(counts["control_messages"])),
    "Requests with payload": _requests,
}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="bench/count",
        description="Counts what one message asks of the RDMA adapters at both ends, with its buffers reused, "
        "for both of rsfab's faces, verbs;ofi_rxm and UCX's rc_verbs. It runs on soft-RoCE in "
        "scripts/rdma-guest, and needs `make` and `scripts/setup test`.",
    )
    parser.add_argument("--huge", action="store_true", help="add messages of 64 MiB, which take minutes")
    parser.add_argument(
        "--only", choices=[one.name for one in _stacks(PLUGIN_FOLDER)], help="count just this"
    )
    parser.add_argument("--plugins", type=Path, default=PLUGIN_FOLDER, metavar="FOLDER", help="another build")
    options = parser.parse_args()
    stacks = [stack for stack in _stacks(options.plugins.resolve()) if options.only in (None, stack.name)]
    sizes = [8, 16 * KIB, 64 * KIB, MIB, *[64 * MIB] * options.huge]
    columns = [*(Column("send", size) for size in sizes), Column("write", 64 * KIB), Column("read", 64 * KIB)]
    for stack in stacks:
        stack.program.build()

    found = _run(stacks, columns)
    rows: list[Row] = [["For each message", "", *(column.heading for column in columns)]]
    for title, describe in _QUANTITIES.items():
        for stack in stacks:
            cells = (found.get((stack.name, column)) for column in columns)
            label = title if stack is stacks[0] else ""
            rows.append([label, stack.name, *(describe(counts) if counts else "failed" for counts in cells)])
    print(aligned_table(rows))
    versions = {f"{key} {one[key]}" for one in found.values() for key in ("libfabric", "ucx") if key in one}
    print(f"\nOn soft-RoCE, with {' and '.join(sorted(versions))}.")
    return 0 if len(found) == len(stacks) * len(columns) else 1
