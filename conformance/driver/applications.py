"""Debian's hpcc and GROMACS, which are built for its Open MPI."""

import re
import tempfile
from functools import partial
from pathlib import Path

from .model import Entries, Route
from .mpi import launch
from .places import HERE, installed, program
from .process import run
from .traffic import require_traffic

MPI = "openmpi4"
INPUTS = HERE / "inputs"
WATER_CELL = Path("/usr/share/gromacs/top/spc216.gro")
# Its grid of 2 x 2 ranks is cut to 1 x 2.
HPCC_EXAMPLE = Path("/usr/share/doc/hpcc/examples/_hpccinf.txt")


def hpcc(route: Route) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        example = installed(HPCC_EXAMPLE).read_text()
        (folder / "hpccinf.txt").write_text(re.sub(r"\d+(?=\s+Ps)", "1", example))
        job = launch(MPI, route, [program("hpcc")], folder).success()
        require_traffic(job, route)
        summary = (folder / "hpccoutf.txt").read_text().splitlines()
        for line in (
            "Success=1",
            "CommWorldProcs=2",
            "MPIRandomAccess_Errors=0",
            "MPIRandomAccess_LCG_Errors=0",
        ):
            job.require(line in summary, f"its summary lacks {line}")


def prepare_water_box(folder: Path) -> None:
    gmx = program("gmx")
    run(
        [gmx, "genconf", "-f", installed(WATER_CELL), "-nbox", "2", "2", "2", "-o", "conf.gro"], {}, folder
    ).success()
    run([gmx, "grompp", "-f", INPUTS / "water.mdp", "-p", INPUTS / "water.top"], {}, folder).success()


def gromacs(route: Route) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        prepare_water_box(folder)
        simulate = (program("gmx_mpi"), "mdrun", "-ntomp", "1", "-reprod", "-dlb", "no", "-notunepme", "-c")
        native = launch(MPI, Route.SHM, [*simulate, "native.gro"], folder, "native").success()
        native.require("rsfab: stats" not in native.output, "the control ran over rsfab")
        job = launch(MPI, route, [*simulate, "rsfab.gro"], folder).success()
        require_traffic(job, route)
        same = (folder / "native.gro").read_bytes() == (folder / "rsfab.gro").read_bytes()
        job.require(same, "the final coordinates differ from the native transport's")


def entries(route: Route) -> Entries:
    found = {"gromacs": partial(gromacs, route)}
    if route is not Route.LOSSY:
        found["hpcc"] = partial(hpcc, route)
    return found
