"""Lists the programs, and builds them."""

import os
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

from .places import PROGRAMS, SCRIPTS, SOURCES

_FLAGS = ("-std=gnu11", "-O3", "-flto=auto", "-g", "-pthread", "-Wall", "-Wextra", "-Werror")
_SHARED_SOURCES = ("backend_defaults.c", "options.c", "pair.c", "process.c", "support.c")
_TIMING = (
    "access.c",
    "collective.c",
    "computing.c",
    "deadline.c",
    "main.c",
    "payload.c",
    "probe.c",
    "timing.c",
    "traffic.c",
)
_COUNTING = ("count.c", "pair_forked.c", "verbs_tap.c")
_ETHERNET = tuple(
    f"ethernet/{name}.c"
    for name in ("alltoall", "crowd", "main", "ping_pong", "port", "settings", "streams", "tcp_flow")
)
_OVER_LIBFABRIC = ("addresses.c", "backend_fabric.c", "connection.c", "endpoint.c", "group.c", "idle.c")


@dataclass(frozen=True)
class Program:
    name: str
    sources: tuple[str, ...]
    libraries: tuple[str, ...] = ()
    # This MPI's compiler builds the program. The name is one that scripts/mpi knows.
    mpi: str | None = None
    # If set, the program puts its processes on the pretend hosts without being told their names.
    finds_hosts: bool = False

    @property
    def path(self) -> Path:
        return PROGRAMS / self.name

    def build(self) -> None:
        """Compiles the program unless it is newer than every source."""
        changed = max(file.stat().st_mtime for file in (*SOURCES.rglob("*"), Path(__file__)))
        if self.path.exists() and self.path.stat().st_mtime > changed:
            return
        PROGRAMS.mkdir(parents=True, exist_ok=True)
        compiler = shlex.split(os.environ.get("CC") or "cc")
        if self.mpi:
            compiler = [str(SCRIPTS / "mpi"), "cc", self.mpi]
        sources = [str(SOURCES / name) for name in _SHARED_SOURCES + self.sources]
        subprocess.run([*compiler, *_FLAGS, *sources, *self.libraries, "-o", str(self.path)], check=True)


@dataclass(frozen=True)
class Script(Program):
    """A program in bench that needs no building."""

    @property
    def path(self) -> Path:
        return SOURCES.parent / self.name

    def build(self) -> None:
        pass


APPLICATION = Script("application", ())
# It is linked with no rpath, so that LD_LIBRARY_PATH picks the libfabric core.
FABRIC = Program("fabric", (*_TIMING, *_OVER_LIBFABRIC, "pair_forked.c"), ("-lfabric",))
ETHERNET = Program(
    "ethernet", (*_ETHERNET, "endpoint.c", "pair_forked.c", "payload.c"), ("-lfabric",), finds_hosts=True
)
THREADS = Program("threads", ("endpoint.c", "pair_forked.c", "payload.c", "threads.c"), ("-lfabric",))
FLOOR = Program("floor", (*_TIMING, "backend_floor.c", "pair_forked.c"))
OPEN_MPI = Program("openmpi5", (*_TIMING, "backend_mpi.c", "pair_mpi.c"), mpi="openmpi5")
MPICH = Program("mpich", OPEN_MPI.sources, mpi="mpich")
INTEL_MPI = Program("impi", OPEN_MPI.sources, mpi="impi")
COUNT_FABRIC = Program("count-fabric", (*_COUNTING, *_OVER_LIBFABRIC), ("-rdynamic", "-lfabric"))
GPU = Program("gpu", ("endpoint.c", "gpu.c", "pair_forked.c"), ("-lfabric",))
COUNT_UCP = Program("count-ucp", (*_COUNTING, "backend_ucp.c"), ("-rdynamic", "-lucp", "-lucs"))
