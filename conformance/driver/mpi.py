"""Two-rank MPI jobs, by the recipes in scripts/mpi."""

from pathlib import Path

from .model import Route
from .places import SCRIPTS
from .process import OVER_RSFAB, Command, Finished, run


def launch(mpi: str, route: Route, command: Command, folder: Path, transport: str = "rsfab") -> Finished:
    recipes = SCRIPTS / "mpi"
    # Even one host needs a network interface: without it, Open MPI 5 finds no tcp provider for a control.
    on_one_host: Command = ("ip", "netns", "exec", "host-a", recipes, "run", mpi, "2")
    launcher = (recipes, "span", mpi, "1") if route.spans_hosts else on_one_host
    return run([*launcher, *command], {**OVER_RSFAB, "MPI_TRANSPORT": transport}, folder, seconds=900)
