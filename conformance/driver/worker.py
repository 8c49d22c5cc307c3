"""Runs suites where one path exists: in namespaces of their own, or in the RDMA guest.

The driver starts itself again in there, and reads the results from its output.
"""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from .expected import expectations
from .model import Failed, Missing, NotRun, Result, Route, Suite, Unusable, Verdict
from .places import HERE, SCRIPTS, TOOLS
from .process import CONTAINED

MARK = "result: "
GUEST_SECONDS = 3600


def attempt(entry: Callable[[], None]) -> tuple[Verdict, str, bool]:
    """The verdict, its grounds, and whether a tool was missing."""
    try:
        entry()
    except Failed as failure:
        return Verdict.FAIL, str(failure), False
    except (NotRun, Missing) as reason:
        return Verdict.NOT_RUN, str(reason), isinstance(reason, Missing)
    return Verdict.PASS, "", False


def work(route: Route, suites: Sequence[Suite], only: re.Pattern[str]) -> None:
    """The inside."""
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for suite in suites:
        expected = expectations(suite.name, route)
        for name, entry in suite.entries(route).items():
            if not only.search(name):
                continue
            started = time.monotonic()
            if name in expected and expected[name].verdict is Verdict.NOT_RUN:
                verdict, detail, lacking = Verdict.NOT_RUN, expected[name].reason, False
            else:
                verdict, detail, lacking = attempt(entry)
            fields = [suite.name, name, verdict.value, detail, time.monotonic() - started, lacking]
            print(MARK + json.dumps(fields), flush=True)


def enclosure(route: Route, suites: Sequence[Suite]) -> list[str | Path]:
    if route is Route.VERBS:
        prefixes = {f"{name}={os.environ[name]}" for suite in suites if (name := suite.prefix_variable)}
        return ["env", f"GUEST_SECONDS={GUEST_SECONDS}", SCRIPTS / "rdma-guest", "env", *prefixes]
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return [*CONTAINED, *as_root, SCRIPTS / "two-hosts", "--loss", "1" if route is Route.LOSSY else "0"]


def obstacle(route: Route) -> str | None:
    """Why this machine cannot provide the path."""
    if route is Route.VERBS:
        return None if (TOOLS / "rdma-guest/initrd.cpio").exists() else "the RDMA guest is not installed"
    probe = subprocess.run([*enclosure(route, ()), "true"], capture_output=True, text=True, check=False)
    return None if probe.returncode == 0 else f"it needs network namespaces: {probe.stderr.strip()}"


def results(route: Route, suites: Sequence[Suite], only: re.Pattern[str]) -> Iterator[Result]:
    """The outside."""
    selection = [
        "--path",
        route.value,
        f"--only={only.pattern}",
        "--suite",
        *(suite.name for suite in suites),
    ]
    command = [*enclosure(route, suites), sys.executable, HERE / "run", "--inside", *selection]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, errors="replace") as worker:
        for line in worker.stdout or ():
            if line.startswith(MARK):
                suite, entry, verdict, detail, seconds, lacking = json.loads(line.removeprefix(MARK))
                yield Result(suite, route, entry, Verdict(verdict), detail, seconds, lacking)
            else:
                sys.stderr.write(line)
    if worker.returncode != 0:
        raise Unusable(f"the run on {route.value} ended early")
