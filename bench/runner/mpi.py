"""Starts an MPI job over any transport, where scripts/mpi knows only rsfab."""

import json
import os
import shlex
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .hosts import Network
from .places import PLUGIN_FOLDER, SCRIPTS, TOOLS

# Each rank pins itself to one of this many.
CPUS = 2


@cache
def all_traffic_recipe(plugin_folder: Path, mpi: str, *options: str) -> Mapping[str, str]:
    """Returns the variables with which `rsfab env` gives all of an MPI's traffic to the plugins in a folder."""
    command = plugin_folder / "rsfab"
    if not command.exists():
        command = PLUGIN_FOLDER / "rsfab"
    # The recipe would otherwise extend whatever lists of plugins the shell has.
    environment = {
        "PATH": f"{TOOLS / mpi / 'bin'}:{os.environ['PATH']}",
        "HOME": str(Path.home()),
        "FI_PROVIDER_PATH": str(plugin_folder),
        "UCX_PLUGIN_PATH": str(plugin_folder),
    }
    arguments = [str(command), "env", mpi, "--json", "--all-traffic", *options]
    printed = subprocess.run(arguments, env=environment, stdout=subprocess.PIPE, check=True).stdout
    variables: dict[str, str] = json.loads(printed)["variables"]
    # That one serves only `rsfab env --undo`.
    variables.pop("RSFAB_ENV_UNDO", None)
    return {"FI_PROVIDER_PATH": str(plugin_folder), **variables}


@dataclass(frozen=True)
class OpenMpi:
    """`transport` holds the launcher's flags that choose one. It is empty if the environment does."""

    transport: str

    def launcher(self, ranks: int, *, network: Network | None, exported: Iterable[str]) -> list[str]:
        command = [str(TOOLS / "openmpi5" / "bin" / "mpiexec"), "-n", str(ranks)]
        command += ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        command += ["--mca", "mpi_yield_when_idle", str(int(ranks > CPUS)), *shlex.split(self.transport)]
        if network:
            command += ["-H", ",".join(f"{name}:{ranks // network.count}" for name in network.names)]
            command += ["--prtemca", "plm_ssh_agent", str(SCRIPTS / "on-host")]
            # A setting tried from the shell must reach the other hosts too.
            inherited = [name for name in os.environ if name.startswith("FI_RSFAB_")]
            command += [word for name in dict.fromkeys([*exported, *inherited]) for word in ("-x", name)]
        return command


@dataclass(frozen=True)
class Hydra:
    """The launcher of Intel MPI and MPICH, whose transport is chosen in the environment."""

    program: Path

    def launcher(self, ranks: int, *, network: Network | None, exported: Iterable[str]) -> list[str]:
        if network:
            raise NotImplementedError("no suite runs Hydra on two hosts")
        local = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
        return [str(self.program), *local, "-n", str(ranks)]
