"""Child processes that end in bounded time."""

import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from .model import Failed
from .places import PLUGIN_DIR

Command = Sequence[str | Path]

# A command ends with its parent, and whatever it leaves behind ends with its PID namespace.
CONTAINED = ("setpriv", "--pdeathsig", "KILL", "unshare", "--pid", "--fork", "--kill-child", "--mount-proc")
OVER_RSFAB = {"FI_PROVIDER_PATH": str(PLUGIN_DIR), "FI_RSFAB_STATS": "1"}
SHOWN_LINES = 40


@dataclass(frozen=True)
class Finished:
    command: str
    # None if it had to be killed.
    status: int | None
    output: str

    def __str__(self) -> str:
        ending = "was killed" if self.status is None else f"exited with {self.status}"
        # The stats lines would crowd out the ones that say what went wrong.
        lines = [line for line in self.output.splitlines() if line and not line.startswith("rsfab: stats ")]
        return "\n".join([f"$ {self.command}", *lines[-SHOWN_LINES:], f"({ending})"])

    def require(self, condition: bool, complaint: str) -> None:
        if not condition:
            raise Failed(f"{complaint}\n{self}")

    def success(self) -> Self:
        self.require(self.status == 0, "it did not succeed")
        return self


class Child:
    def __init__(self, command: Command, env: Mapping[str, str], cwd: Path | None = None) -> None:
        self._command = shlex.join(map(str, command))
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - closed by finish
        self.process = subprocess.Popen(
            command,
            env={**os.environ, **env},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
        )

    def finish(self, deadline: float) -> Finished:
        """Waits until `deadline` on the monotonic clock, then kills."""
        try:
            status = self.process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
            status = None
        with self._output as output:
            output.seek(0)
            return Finished(self._command, status, output.read().decode(errors="replace"))


def run(command: Command, env: Mapping[str, str], cwd: Path | None = None, seconds: float = 300) -> Finished:
    return Child([*CONTAINED, *command], env, cwd).finish(time.monotonic() + seconds)
