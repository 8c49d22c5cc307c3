"""mpi4py's own tests. One may fail only if it also fails over libfabric's tcp provider."""

import re
import tempfile
from functools import partial
from pathlib import Path

from .model import Entries, Route
from .mpi import launch
from .places import TOOLS, installed
from .process import Finished
from .traffic import require_traffic

# These start new processes, which the launchers here are not set up for.
LEFT_OUT = ("test_spawn", "test_dynproc", "test_util_pool")
# MPICH's MPI_Dist_graph_create probes any source for a length, then receives from any source. Its message to
# itself, which no provider sees, can come in between. It is wrong over tcp too, but not in every run.
RACES = {"mpich": ("testDistgraphcomm",)}
RANKS = 2
FEWEST_TESTS = 2000


def run_tests(mpi: str, route: Route, transport: str, selection: list[str]) -> Finished:
    home = installed(TOOLS / "mpi4py")
    library = installed(TOOLS / mpi / "lib/libmpi.so")
    python = ("env", f"MPI4PY_LIBMPI={library}", home / "bin/python", "-B")
    with tempfile.TemporaryDirectory() as folder:
        job = launch(mpi, route, [*python, home / "test/main.py", "-v", *selection], Path(folder), transport)
    job.require(len(tests_run(job)) == RANKS, f"not every rank finished over {transport}")
    return job


def tests_run(job: Finished) -> list[int]:
    return [int(count) for count in re.findall(r"Ran (\d+) tests? in", job.output)]


def failures(job: Finished) -> set[str]:
    return set(re.findall(r"(?:FAIL|ERROR): \w+ \(([\w.]+)\)", job.output))


def check(mpi: str, route: Route) -> None:
    job = run_tests(mpi, route, "rsfab", [word for module in LEFT_OUT for word in ("-x", module)])
    job.require(min(tests_run(job)) >= FEWEST_TESTS, "too few tests ran")
    require_traffic(job, route)
    if not failures(job):
        job.success()
    failed = {name for name in failures(job) if not name.endswith(RACES.get(mpi, ()))}
    if not failed:
        return
    control = run_tests(mpi, route, "tcp", [word for name in sorted(failed) for word in ("-k", name)])
    ours_alone = sorted(failed - failures(control))
    job.require(not ours_alone, f"these pass over tcp: {' '.join(ours_alone)}")


def entries(route: Route) -> Entries:
    return {mpi: partial(check, mpi, route) for mpi in ("mpich", "openmpi5")}
