"""Runs commands on pretend hosts, which are made afresh for each run by scripts/two-hosts."""

import shlex
import string
import subprocess
from dataclasses import dataclass
from functools import cache

from .places import SCRIPTS

INTERFACE = "eth0"


@dataclass(frozen=True)
class Network:
    """Some hosts, and the options of scripts/two-hosts that say what joins them."""

    options: str = ""
    count: int = 2

    @property
    def names(self) -> list[str]:
        return [f"host-{letter}" for letter in string.ascii_lowercase[: self.count]]

    def around(self, command: list[str]) -> list[str]:
        return [str(SCRIPTS / "two-hosts"), "--count", str(self.count), *shlex.split(self.options), *command]

    def across(self, command: list[str]) -> list[str]:
        """Makes a benchmark's command run with one process on each of two hosts."""
        return self.around([*command, "--netns", ",".join(self.names)])

    def on_first(self, command: list[str]) -> list[str]:
        """Makes an MPI launcher run on the first host and under its name, as in a batch job."""
        first = self.names[0]
        renamed = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', first]
        return self.around(["ip", "netns", "exec", first, *renamed, *command])


VETH_PAIR = Network()


@cache
def obstacle(network: Network) -> str | None:
    """Returns why the hosts cannot be made here, if they cannot."""
    done = subprocess.run(network.around(["true"]), capture_output=True, text=True, check=False)
    if done.returncode == 0:
        return None
    return done.stderr.strip().partition("\n")[0] or f"exit status {done.returncode}"
