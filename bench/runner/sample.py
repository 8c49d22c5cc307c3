"""One run of one contender in one column."""

import os
import shlex
import subprocess
from dataclasses import dataclass

from . import hosts
from .model import Column, Contender

# As in support.h.
_STATUS_UNSUPPORTED = 3
_STATUS_STALLED = 4
_STATS_PREFIX = "rsfab: stats "
_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class Sample:
    value: float
    libfabric: str | None
    # Microseconds for a cache line, before and after. Empty where placement does not matter.
    probes: tuple[float, ...]
    stalled: bool


@dataclass(frozen=True)
class Unsupported:
    reason: str


@dataclass(frozen=True)
class Failure:
    reason: str


Outcome = Sample | Unsupported | Failure


def _fields(line: str) -> dict[str, str]:
    return dict(word.split("=", 1) for word in line.split() if "=" in word)


def _unproven(stderr: str, path: str, messages: int) -> str | None:
    """Says how rsfab's own counts fall short of the messages that the program moved, if they do."""
    stats = [_fields(line) for line in stderr.splitlines() if line.startswith(_STATS_PREFIX)]
    for counter in ("sent_messages", "received_messages"):
        counted = sum(int(line[counter]) for line in stats if line["path"] == path)
        if counted < messages:
            return f"the stats lines show {counter}={counted} on path {path}, of {messages} moved"
    return None


@dataclass(frozen=True)
class Run:
    contender: Contender
    column: Column
    seconds: float
    cpus: str | None

    @property
    def _command(self) -> list[str]:
        pinning = ["--cpus", self.cpus] if self.cpus else []
        arguments = shlex.split(self.column.arguments)
        command = [str(self.contender.program.path), *arguments, "--seconds", f"{self.seconds:g}", *pinning]
        loss = self.column.loss_percent
        return command if loss is None else hosts.across(loss, command)

    def as_shell(self) -> str:
        settings = [f"{name}={shlex.quote(value)}" for name, value in self.contender.environment.items()]
        return " ".join([*settings, shlex.join(self._command)])

    def take(self) -> Outcome:
        # An inherited folder could swap a peer for another build of the same name.
        inherited = {name: value for name, value in os.environ.items() if name != "FI_PROVIDER_PATH"}
        timeout = _TIMEOUT_SECONDS + 3 * self.seconds
        try:
            # The timeout kills only the program's first process, but its two children die with it.
            done = subprocess.run(
                self._command,
                env={**inherited, **self.contender.environment},
                capture_output=True,
                text=True,
                errors="replace",
                timeout=timeout,
                check=False,
            )
        except subprocess.TimeoutExpired:
            return Failure(f"still running after {timeout:.0f} s")
        return self._judge(done)

    def _judge(self, done: subprocess.CompletedProcess[str]) -> Outcome:
        stalled = done.returncode == _STATUS_STALLED
        if done.returncode != 0 and not stalled:
            lines = [line for line in done.stderr.splitlines() if not line.startswith(_STATS_PREFIX)]
            reason = "; ".join(dict.fromkeys(lines[-4:])) or f"exit status {done.returncode}"
            return Unsupported(reason) if done.returncode == _STATUS_UNSUPPORTED else Failure(reason)
        result = _fields(done.stdout)
        if (result.get("provider"), result.get("unit")) != (self.contender.name, self.column.unit.symbol):
            return Failure(f"measured something else: {done.stdout.strip()}")
        path = self.contender.stats_path
        if path and stalled:
            return Failure("stalled, so there are no stats lines to prove the path")
        if path and (shortfall := _unproven(done.stderr, path, int(result["messages"]))):
            return Failure(shortfall)
        probes = tuple(float(each) for each in result.get("probes_us", "").split(",") if each)
        return Sample(float(result["value"]), result.get("libfabric"), probes, stalled)
