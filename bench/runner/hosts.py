"""Runs commands on two pretend hosts, which are made afresh for each run by scripts/two-hosts."""

import subprocess
from functools import cache

from .places import SCRIPTS

INTERFACE = "eth0"
NAMES = ("host-a", "host-b")


def _rig(loss_percent: float) -> list[str]:
    return [str(SCRIPTS / "two-hosts"), "--loss", f"{loss_percent:g}"]


def across(loss_percent: float, command: list[str]) -> list[str]:
    """Makes a benchmark's command run with one process on each host."""
    return [*_rig(loss_percent), *command, "--netns", ",".join(NAMES)]


def on_first(loss_percent: float, command: list[str]) -> list[str]:
    """Makes an MPI launcher run on the first host and under its name, as in a batch job."""
    renamed = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', NAMES[0]]
    return [*_rig(loss_percent), "ip", "netns", "exec", NAMES[0], *renamed, *command]


@cache
def obstacle(loss_percent: float) -> str | None:
    """Returns why the hosts cannot be made here, if they cannot."""
    done = subprocess.run([*_rig(loss_percent), "true"], capture_output=True, text=True, check=False)
    if done.returncode == 0:
        return None
    return done.stderr.strip().partition("\n")[0] or f"exit status {done.returncode}"
