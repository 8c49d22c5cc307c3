"""The MPI jobs of tests/mpi, including those that `make test` leaves out."""

import json
import os
import re
import subprocess
from functools import partial

from .model import Entries, Missing, Route, Unusable
from .places import REPO
from .process import run

PROGRAM_VARIABLE = "RSFAB_MPI_TESTS"
EVERY_JOB = {"RSFAB_ALL_MPI_JOBS": "1"}
LAYOUT_SUFFIXES = {Route.LOSSY: "_on_two_hosts_with_loss", Route.UDP: "_on_two_hosts", Route.SHM: ""}


def build() -> str:
    """Returns the test program. Cargo may need the network, so this comes before any namespace."""
    # scripts/test has built it already.
    if PROGRAM_VARIABLE in os.environ:
        return os.environ[PROGRAM_VARIABLE]
    command = ["cargo", "test", "-q", "-p", "rsfab-tests", "--test=mpi", "--no-run", "--message-format=json"]
    built = subprocess.run(command, cwd=REPO, stdout=subprocess.PIPE, text=True, check=False)
    if built.returncode != 0:
        raise Unusable("tests/mpi does not build")
    messages = map(json.loads, built.stdout.splitlines())
    return next(
        str(m["executable"]) for m in messages if m.get("executable") and m["target"]["name"] == "mpi"
    )


def run_one(name: str) -> None:
    job = run([os.environ[PROGRAM_VARIABLE], "--exact", name], EVERY_JOB, seconds=600).success()
    if " 1 passed;" not in job.output:
        raise Missing(str(job))


def entries(jobs: str, route: Route) -> Entries:
    """The tests named MPI::JOB, where JOB starts with a match of `jobs`."""
    listing = run([os.environ[PROGRAM_VARIABLE], "--list"], EVERY_JOB).output
    found = {}
    for name in re.findall(rf"^(?:\[alone\] )?(\w+::(?:{jobs})\w*): test$", listing, re.MULTILINE):
        if route is next(its for its, suffix in LAYOUT_SUFFIXES.items() if name.endswith(suffix)):
            found[name.removesuffix(LAYOUT_SUFFIXES[route])] = partial(run_one, name)
    return found
