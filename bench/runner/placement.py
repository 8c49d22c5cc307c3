"""Tells samples apart by how close their two CPUs were, so that like is compared with like.

A hypervisor moves a guest's CPUs between cores that share a cache and cores that do not, and now and then
onto one core. Each sample times a bare cache line before and after its timed phase, which shows where it ran.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median, median_low
from typing import Literal

# "usual" is the fastest placement that a good share of the probes saw. A number is a probe's time in microseconds.
Wanted = Literal["usual", "fast", "slow"] | float

TOLERANCE = 1.5
# A placement that fewer probes saw is an accident, such as both CPUs on one core.
_LEAST_SHARE = 0.1
# Samples at a placement that is rarer than this need so many retakes that they multiply the time of a run.
_USUAL_SHARE = 0.3


@dataclass(frozen=True)
class Placement:
    microseconds: float

    def holds(self, *probes: float) -> bool:
        return all(1 / TOLERANCE <= probe / self.microseconds <= TOLERANCE for probe in probes)


def _around(centre: float, probes: Sequence[float]) -> list[float]:
    return list(filter(Placement(centre).holds, probes))


def find(wanted: Wanted, probes: Sequence[float]) -> Placement:
    """Returns the fastest or slowest placement that is common among `probes`, or the one given as a number."""
    if not isinstance(wanted, str):
        return Placement(wanted)
    share = _USUAL_SHARE if wanted == "usual" else _LEAST_SHARE
    common = [each for each in probes if len(_around(each, probes)) >= share * len(probes)]
    centre = (max if wanted == "slow" else min)(common or [median_low(probes)])
    # That is the edge of a cluster. A few steps reach its middle.
    for _ in range(3):
        centre = median(_around(centre, probes))
    return Placement(centre)
