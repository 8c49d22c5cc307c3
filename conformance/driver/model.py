"""What a suite is made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum


class Route(Enum):
    """A path between the processes of a job."""

    SHM = "shm"
    UDP = "udp"
    LOSSY = "lossy"
    VERBS = "verbs"

    @property
    def counted_as(self) -> str:
        """The name on rsfab's stats lines."""
        return "udp" if self is Route.LOSSY else self.value

    @property
    def spans_hosts(self) -> bool:
        return self in (Route.UDP, Route.LOSSY)


class Verdict(Enum):
    PASS = "pass"
    FAIL = "fail"
    NOT_RUN = "not-run"


class Failed(Exception):
    """An entry ran and was wrong."""


class NotRun(Exception):
    """An entry found that the provider lacks what it needs."""


class Missing(Exception):
    """An entry needs something that is not installed."""


class Unusable(Exception):
    """The run cannot go on."""


# An entry passes by returning.
Entries = Mapping[str, Callable[[], None]]


@dataclass(frozen=True)
class Suite:
    name: str
    routes: tuple[Route, ...]
    entries: Callable[[Route], Entries]
    # The variable that names the fabtests it needs.
    prefix_variable: str | None = None
    # Such a suite runs only when it is named.
    needs_a_gpu: bool = False


@dataclass(frozen=True)
class Result:
    suite: str
    route: Route
    entry: str
    verdict: Verdict
    detail: str
    seconds: float
    lacked_a_tool: bool
