"""Proof, from FI_RSFAB_STATS=1, that a job's messages took the path it is counted under."""

import subprocess

from .model import Route
from .places import SCRIPTS
from .process import Finished


def require_traffic(job: Finished, route: Route) -> None:
    options = ["--ignore-self", "--lossy"] if route is Route.LOSSY else ["--ignore-self"]
    verdict = subprocess.run(
        [SCRIPTS / "traffic", "check", route.counted_as, *options],
        input=job.output,
        capture_output=True,
        text=True,
        check=False,
    )
    job.require(verdict.returncode == 0, verdict.stdout.strip())
