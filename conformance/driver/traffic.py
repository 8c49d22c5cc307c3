"""Proof, from FI_RSFAB_STATS=1, that a job's messages took the path it is counted under."""

import re

from .model import Route
from .process import Finished

STATS_LINE = re.compile(r"rsfab: stats (.*)")


def require_traffic(job: Finished, route: Route) -> None:
    lines = [dict(re.findall(r"(\w+)=(\w+)", line)) for line in STATS_LINE.findall(job.output)]
    busy = [line for line in lines if int(line["sent_messages"]) + int(line["received_messages"]) > 0]
    used = sorted({line["path"] for line in busy} - {"self"})
    job.require(
        used == [route.counted_as], f"rsfab counted traffic on {used}, not on {route.counted_as} alone"
    )
    if route is Route.LOSSY:
        resent = any(int(line.get("resent_packets", 0)) > 0 for line in busy)
        job.require(resent, "nothing was resent, so the link lost nothing")
