"""The entries of an installed runfabtests.sh, started the way it starts them.

The script itself is only read: it needs ssh for a second host, and kills every process named fi_*.
"""

import errno
import os
import re
import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .model import Entries, Failed, NotRun, Route, Unusable
from .places import HERE, TOOLS
from .process import OVER_RSFAB, Child, Finished
from .traffic import require_traffic

CURRENT, OLD = "FABTESTS", "FABTESTS_1_17"
PROVIDER = ("-p", "rsfab")
MULTINODE_RANKS = 3
# Up to 64 threads poll without yielding, so on a small machine each round trip costs many time slices.
FEW_ROUNDS = "-I 10 -w 1"
SECONDS = 120
LONG_SECONDS = 900
LONG_ARRAYS = ("standard", "threaded")
# How long the rest of a job may outlive a process that failed.
GRACE_SECONDS = 2
# runfabtests.sh has no entry with device memory. These are the programs that its pytest suite runs so.
WITH_DEVICE_MEMORY = (
    "fi_rdm_pingpong -v -I 5",
    "fi_rdm_tagged_pingpong -v -I 5",
    "fi_rdm_tagged_pingpong -v -I 5 -U",
    "fi_rdm_tagged_bw -v -I 5",
    "fi_rma_bw -e rdm -o write -I 5",
    "fi_rma_bw -e rdm -o writedata -v -I 5",
    "fi_rma_bw -e rdm -o read -v -I 5",
    "fi_unexpected_msg -e rdm -v -I 5",
)
DECLINED = ({errno.ENODATA}, {errno.ENOSYS})


@dataclass(frozen=True)
class Host:
    address: str
    entry: tuple[str, ...] = ()


def hosts(route: Route) -> tuple[Host, Host]:
    """The server's and the client's."""
    if route is Route.SHM:
        return Host("127.0.0.1"), Host("127.0.0.1")
    if route is Route.VERBS:
        return Host("192.0.2.1"), Host("192.0.2.2")
    enter = ("ip", "netns", "exec")
    return Host("198.18.0.1", (*enter, "host-a")), Host("198.18.0.2", (*enter, "host-b"))


def await_listening(server: Child, seconds: float) -> None:
    """Returns once the server has a port, has ended, or has had `seconds` to start."""
    deadline = time.monotonic() + seconds
    proc = Path(f"/proc/{server.process.pid}")
    while server.process.poll() is None and time.monotonic() < deadline:
        time.sleep(seconds / 50)
        try:
            owned = {os.readlink(descriptor) for descriptor in (proc / "fd").iterdir()}
            rows = [row.split() for table in ("tcp", "udp") for row in (proc / "net" / table).open()]
        except OSError:
            continue
        if any(f"socket:[{row[9]}]" in owned for row in rows):
            time.sleep(seconds / 20)
            return


def finish_together(children: Sequence[Child], seconds: float) -> list[Finished]:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        statuses = [child.process.poll() for child in children]
        if None not in statuses:
            break
        if any(statuses):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        time.sleep(0.02)
    return [child.finish(deadline) for child in children]


def require_success(jobs: Sequence[Finished]) -> None:
    statuses = {job.status for job in jobs}
    if statuses != {0}:
        raise (NotRun if statuses in DECLINED else Failed)("\n".join(map(str, jobs)))


class Fabtests:
    """One installation, on one path."""

    def __init__(self, variable: str, route: Route, lengthy: bool) -> None:
        self.seconds = LONG_SECONDS if lengthy else SECONDS
        self.programs = Path(os.environ[variable]) / "bin"
        self.route = route
        self.server, self.client = hosts(route)
        self.env = dict(OVER_RSFAB)
        # The old tests find the system's libfabric.
        self.env["LD_LIBRARY_PATH"] = str(TOOLS / "libfabric/lib") if variable == CURRENT else ""
        if route is not Route.SHM:
            self.env["FI_RSFAB_PATHS"] = route.counted_as
        if route is Route.VERBS:
            self.env["FI_RSFAB_DEVICE"] = "rxe0,rxe1"

    def listed(self, array: str) -> list[str]:
        script = self.programs / "runfabtests.sh"
        found = re.search(rf"^{array}_tests=\((.*?)^\)", script.read_text(), re.MULTILINE | re.DOTALL)
        if found is None:
            raise Unusable(f"{script} lists no {array} tests")
        return shlex.split(found[1], comments=True)

    def start(self, host: Host, entry: str, *arguments: str) -> Child:
        name, *words = entry.split()
        words = [self.server.address if word in ("SERVER_ADDR", "GOOD_ADDR") else word for word in words]
        return Child([*host.entry, self.programs / name, *words, *arguments], self.env)

    def serve(self, entry: str, *arguments: str) -> Child:
        server = self.start(self.server, entry, *arguments)
        await_listening(server, 10 if self.route is Route.VERBS else 1)
        return server

    def judge(self, children: Sequence[Child]) -> list[Finished]:
        jobs = finish_together(children, self.seconds)
        require_success(jobs)
        for job in jobs:
            require_traffic(job, self.route)
        return jobs

    def unit(self, entry: str) -> None:
        jobs = finish_together([self.start(self.server, entry, *PROVIDER)], self.seconds)
        require_success(jobs)

    def negative(self, entry: str) -> None:
        (job,) = finish_together([self.start(self.server, entry, *PROVIDER)], self.seconds)
        job.require(job.status == errno.ENODATA, "a host that does not exist must give FI_ENODATA")

    def pair(self, entry: str) -> None:
        server = self.serve(entry, *PROVIDER, "-s", self.server.address)
        client = self.start(self.client, entry, *PROVIDER, "-s", self.client.address, self.server.address)
        self.judge([server, client])

    def brief_pair(self, entry: str) -> None:
        self.pair(f"{entry} {FEW_ROUNDS}")

    def multinode(self, entry: str) -> None:
        arguments = ["-n", str(MULTINODE_RANKS), *PROVIDER, "-s", self.server.address]
        # Ranks that share a core spend a time slice on every barrier.
        if len(os.sched_getaffinity(0)) < MULTINODE_RANKS:
            arguments += ["-I", "20"]
        server = self.serve(entry, *arguments)
        self.judge(
            [server, *(self.start(self.client, entry, *arguments) for _ in range(MULTINODE_RANKS - 1))]
        )

    def ubertest(self, configuration: Path) -> None:
        server = self.serve("fi_ubertest", "-x")
        client = self.start(self.client, "fi_ubertest", "-u", str(configuration), self.server.address)
        _, job = self.judge([server, client])
        totals = dict(re.findall(r"^(Success|ENODATA|ENOSYS|EIO|ERROR)\s*: (\d+)", job.output, re.MULTILINE))
        passed = int(totals.pop("Success", 0))
        job.require(passed > 0 and set(totals.values()) == {"0"}, "some combinations did not pass")


def entries(variable: str, arrays: Sequence[str], route: Route) -> Entries:
    """The entries of the named arrays of runfabtests.sh."""
    tests = Fabtests(variable, route, lengthy=any(array in LONG_ARRAYS for array in arrays))
    starters: dict[str, Callable[[str], None]] = {
        "unit": tests.unit,
        "neg_unit": tests.negative,
        "threaded": tests.brief_pair,
        # The guest is emulated, and would take hours over the usual rounds.
        "standard": tests.brief_pair if route is Route.VERBS else tests.pair,
        "multinode": tests.multinode,
    }
    return {
        entry: partial(starters.get(array, tests.pair), entry)
        for array in arrays
        for entry in tests.listed(array)
    }


def cuda_entries(route: Route) -> Entries:
    tests = Fabtests(CURRENT, route, lengthy=False)
    tests.env["FI_RSFAB_CUDA"] = "1"
    # fabtests loads libcudart by itself.
    tests.env["LD_LIBRARY_PATH"] += f":{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")
    return {
        entry: partial(tests.pair, entry)
        for entry in (f"{command} -D cuda" for command in WITH_DEVICE_MEMORY)
    }


def ubertest_entries(route: Route) -> Entries:
    tests = Fabtests(CURRENT, route, lengthy=True)
    return {file.stem: partial(tests.ubertest, file) for file in sorted((HERE / "ubertest").glob("*.test"))}
