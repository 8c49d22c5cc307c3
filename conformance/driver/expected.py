"""The committed results, in expected/SUITE.txt.

A heading gives the verdict and the paths of the entries under it, and the reason for anything but a pass:

    [fail on shm udp: the MPI's own fault]
    openmpi4::alltoallw
"""

import re
from dataclasses import dataclass

from .model import Route, Unusable, Verdict
from .places import HERE

HEADING = re.compile(r"\[(pass|fail|not-run) on ([a-z ]+?)(?:: (.+))?\]")


@dataclass(frozen=True)
class Expectation:
    verdict: Verdict
    reason: str


def expectations(suite: str, route: Route) -> dict[str, Expectation]:
    file = HERE / "expected" / f"{suite}.txt"
    found: dict[str, Expectation] = {}
    current: Expectation | None = None
    routes: list[str] = []
    for number, line in enumerate(file.read_text().splitlines(), start=1):
        if not line or line.startswith("#"):
            continue
        if heading := HEADING.fullmatch(line):
            current, routes = Expectation(Verdict(heading[1]), heading[3] or ""), heading[2].split()
            if current.verdict is not Verdict.PASS and not current.reason:
                raise Unusable(f"{file}:{number}: anything but a pass needs its reason")
        elif current is None or line.startswith("["):
            raise Unusable(f"{file}:{number}: expected a heading such as [pass on shm udp]")
        elif route.value in routes:
            if line in found:
                raise Unusable(f"{file}:{number}: listed twice for {route.value}")
            found[line] = current
    return found
