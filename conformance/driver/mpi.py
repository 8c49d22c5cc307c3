"""Two-rank MPI jobs, by the recipes in scripts/mpi."""

from collections.abc import Mapping
from pathlib import Path

from .model import Route
from .places import SCRIPTS
from .process import OVER_RSFAB, Command, Finished, run


def launch(
    mpi: str,
    route: Route,
    command: Command,
    folder: Path,
    transport: str = "rsfab",
    env: Mapping[str, str] | None = None,
) -> Finished:
    placement = ("span", mpi, "1") if route.spans_hosts else ("run", mpi, "2")
    settings = {**OVER_RSFAB, "MPI_TRANSPORT": transport, **(env or {})}
    return run([SCRIPTS / "mpi", *placement, *command], settings, folder, seconds=600)
