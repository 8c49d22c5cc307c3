"""Launches one contender for one column or several, and checks what it reports."""

import os
import shlex
import subprocess
from contextlib import suppress
from dataclasses import dataclass

from . import mpi
from .model import Column, Contender
from .places import SCRIPTS

# These two are defined in bench/c/support.h.
_STATUS_UNSUPPORTED = 3
_STATUS_STALLED = 4
_STATS_PREFIX = "rsfab: stats "
_TIMEOUT_SECONDS = 20
# Each further column of a run adds this to its timeout. A slow provider needs it for a few messages of 64 MiB.
_COLUMN_TIMEOUT_SECONDS = 2
# So does each rank, since many take long to start on two CPUs.
_RANK_TIMEOUT_SECONDS = 0.5
_GRACE_SECONDS = 5
# An inherited folder could swap a rival for another build of the same name.
_NOT_INHERITED = ("FI_PROVIDER", "FI_PROVIDER_PATH", "UCX_PLUGIN_PATH")


@dataclass(frozen=True)
class Sample:
    value: float
    libfabric: str | None
    # A cache line took this many microseconds, before and after. It is empty where placement does not matter.
    probes: tuple[float, ...]
    stalled: bool


@dataclass(frozen=True)
class Unsupported:
    reason: str


@dataclass(frozen=True)
class Failure:
    reason: str


Outcome = list[Sample] | Unsupported | Failure


def _fields(line: str) -> dict[str, str]:
    return dict(word.split("=", 1) for word in line.split() if "=" in word)


def _unproven(stderr: str, path: str, messages: int) -> str | None:
    """Says how rsfab's own counts fall short of the messages that the program moved, if they do."""
    for counter in ("sent_messages", "received_messages"):
        command = [str(SCRIPTS / "traffic"), "sum", path, counter]
        answer = subprocess.run(command, input=stderr, capture_output=True, text=True, check=False)
        if answer.returncode != 0:
            return answer.stdout.strip()
        counted = int(answer.stdout)
        if counted < messages:
            return f"the stats lines show {counter}={counted} on path {path}, of {messages} moved"
    return None


def _execute(
    command: list[str], environment: dict[str, str], timeout: float
) -> subprocess.CompletedProcess[str] | None:
    """Returns None if it ran out of time."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=pipe,
        stderr=pipe,
        text=True,
        errors="replace",
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
            return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)
        except subprocess.TimeoutExpired:
            return None
        finally:
            # Killed outright, an MPI launcher would leave its ranks spinning.
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            process.kill()


def _reason(done: subprocess.CompletedProcess[str]) -> str:
    """An MPI launcher adds paragraphs of its own after the line that says what went wrong."""
    lines = [
        line for line in done.stderr.splitlines() if line.strip("- ") and not line.startswith(_STATS_PREFIX)
    ]
    telling = lines if len(lines) <= 4 else lines[:2] + lines[-2:]
    return "; ".join(dict.fromkeys(telling)) or f"exit status {done.returncode}"


def _sample(result: dict[str, str], *, stalled: bool) -> Sample:
    probes = tuple(float(each) for each in result.get("probes_us", "").split(",") if each)
    return Sample(float(result["value"]), result.get("libfabric"), probes, stalled)


@dataclass(frozen=True)
class Run:
    """One launch of a benchmark program. `take` runs it, and `as_shell` gives the command to repeat it."""

    contender: Contender
    # The columns must agree in their hosts and ranks.
    columns: tuple[Column, ...]
    seconds: float
    cpus: str | None

    @property
    def _program(self) -> list[str]:
        arguments = shlex.split(" + ".join(dict.fromkeys(column.arguments for column in self.columns)))
        arguments += self.contender.arguments
        # A launcher may have narrowed a rank's CPUs, so that the program cannot choose as the others do.
        cpus = self.cpus or ",".join(map(str, sorted(os.sched_getaffinity(0))[: mpi.CPUS]))
        pinning = ["--cpus", cpus] if self.cpus or self.contender.mpi else []
        return [str(self.contender.program.path), *arguments, "--seconds", f"{self.seconds:g}", *pinning]

    @property
    def _command(self) -> list[str]:
        network = self.columns[0].network
        if self.contender.mpi:
            ranks = self.columns[0].ranks
            launcher = self.contender.mpi.launcher(
                ranks, network=network, exported=self.contender.environment
            )
            job = [*launcher, *self._program]
            return network.on_first(job) if network else job
        if not network:
            return self._program
        return (network.around if self.contender.program.finds_hosts else network.across)(self._program)

    def as_shell(self) -> str:
        settings = [f"{name}={shlex.quote(value)}" for name, value in self.contender.environment.items()]
        return " ".join([*settings, shlex.join(self._command)])

    def take(self) -> Outcome:
        inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        count = len(self.columns)
        timeout = _TIMEOUT_SECONDS + _COLUMN_TIMEOUT_SECONDS * (count - 1) + 3 * self.seconds * count
        timeout += _RANK_TIMEOUT_SECONDS * self.columns[0].ranks
        done = _execute(self._command, {**inherited, **self.contender.environment}, timeout)
        return self._judge(done) if done else Failure(f"still running after {timeout:.0f} s")

    def _judge(self, done: subprocess.CompletedProcess[str]) -> Outcome:
        stalled = done.returncode == _STATUS_STALLED
        if done.returncode != 0 and not stalled:
            return (Unsupported if done.returncode == _STATUS_UNSUPPORTED else Failure)(_reason(done))
        results = [fields for fields in map(_fields, done.stdout.splitlines()) if "value" in fields]
        is_one_measurement = self.columns[0].figure is not None
        if is_one_measurement:
            results = [
                each for column in self.columns for each in results if each.get("figure") == column.figure
            ]
        provider = "mpi" if self.contender.mpi else self.contender.name
        expected = [(provider, column.unit.symbol) for column in self.columns]
        if [(each.get("provider"), each.get("unit")) for each in results] != expected:
            return Failure(f"measured something else: {done.stdout.strip()}")
        if path := self.contender.stats_path:
            if stalled:
                return Failure("stalled, so there are no stats lines to prove the path")
            counts = [int(each["messages"]) for each in results]
            if shortfall := _unproven(done.stderr, path, counts[0] if is_one_measurement else sum(counts)):
                return Failure(shortfall)
        return [_sample(each, stalled=stalled) for each in results]
