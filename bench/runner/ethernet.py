"""Lists the suites for Ethernet as it is found: slow, distant, reordered, shared and crowded."""

from collections.abc import Iterator
from dataclasses import replace

from . import contenders as who
from .contenders import Lineup, Rsfab
from .hosts import VETH_PAIR, Network
from .model import BANDWIDTH, GOODPUT, MICROSECONDS, PER_CENT, SHARE, Band, Column, Gain, Ratio, Suite
from .programs import ETHERNET

_EQUAL = Ratio(1)
_LIMITED_PORT = "--no-offload --rate 500"


def _bulk_columns(prefix: str, network: Network, *, touched: bool) -> tuple[Column, ...]:
    suffix, remark, flag = ("-touched", ", touched", " --touch") if touched else ("", "", "")
    return tuple(
        Column(
            f"{prefix}-{size.lower()}-{ways.replace(' ', '-')}{suffix}",
            f"{size_title} {ways}{remark}",
            BANDWIDTH,
            f"{measurement} --size {size}{flag}",
            Ratio(1.1),
            network,
        )
        for ways, measurement in (("one way", "bandwidth"), ("both ways", "bandwidth --both-ways"))
        for size, size_title in (("64K", "64 KiB"), ("1M", "1 MiB"))
    )


def _bulk_suites(rsfab: Rsfab) -> Iterator[Suite]:
    lineup = (rsfab.under_open_mpi("udp"), who.OPEN_MPI_TCP, who.UCX_TCP, who.OPEN_MPI_LIBFABRIC_TCP)
    columns = _bulk_columns("bulk", VETH_PAIR, touched=False) + _bulk_columns("bulk", VETH_PAIR, touched=True)
    title = "Bulk under Open MPI, two hosts"
    yield Suite("ethernet/bulk", title, lineup, columns, rounds=5, together=True)
    for cutter, option in (("sender", "--no-offload"), ("bridge", "--segment")):
        columns = _bulk_columns(f"segmented-{cutter}", Network(option), touched=False)
        title = f"Bulk under Open MPI, cut into packets by the {cutter}"
        yield Suite(f"ethernet/segmented/{cutter}", title, lineup, columns, rounds=3, together=True)
    columns = _bulk_columns("segmented-udp", Network("--tcp-offload"), touched=False)
    title = "Bulk under Open MPI, with cards that segment only TCP"
    yield Suite("ethernet/segmented/udp", title, lineup, columns, rounds=3, together=True)


def _stream(name: str, title: str, options: str, target: Ratio | Gain | None = None) -> Column:
    return Column(name, title, GOODPUT, "stream", target, Network(options))


def _distance_suite(lineup: Lineup) -> Suite:
    near = "--no-offload --round-trip 2"
    in_order = _stream("distance-2ms", "2 ms round trip", near)
    columns = (
        in_order,
        _stream(
            "distance-late",
            "2 ms round trip, 1% of packets 200 µs late",
            f"{near} --late 1:200",
            Gain(in_order, 0.8),
        ),
        _stream("distance-20ms", "20 ms round trip", "--round-trip 20", _EQUAL),
    )
    return Suite("ethernet/distance", "A stream over a distance", lineup, columns, rounds=3, time_factor=15)


def _links_suite(lineup: Lineup) -> Suite:
    one = _stream("links-1", "One link of 2 Gbit/s", "--rate 2000")
    two = _stream("links-2", "Two links of 2 Gbit/s", "--rate 2000 --links 2", Gain(one, 1.7))
    slow = _stream("links-slow", "200 Mbit/s with a queue of 30 KB", "--rate 200 --queue 30")
    # A message of 1 MiB would be a twentieth of what the slow link carries in a run.
    columns = (one, two, replace(slow, arguments="stream --size 256K"))
    return Suite("ethernet/links", "A stream over limited links", lineup, columns, rounds=3, time_factor=10)


def _incast_suite(lineup: Lineup) -> Suite:
    # The 16 senders come with their receiver, and with a host for the ping-pong.
    network = Network(f"{_LIMITED_PORT} --queue 512", count=18)
    columns = tuple(
        Column(f"incast-{figure}", title, unit, "incast", target, network, figure)
        for figure, title, unit, target in (
            ("goodput", "Goodput", GOODPUT, Ratio(0.85)),
            ("dropped", "Packets dropped at the port", PER_CENT, _EQUAL),
            ("mean", "Round trip beside it, mean", MICROSECONDS, _EQUAL),
            ("p99", "Round trip beside it, 99th percentile", MICROSECONDS, _EQUAL),
            ("quiet-mean", "Round trip when quiet, mean", MICROSECONDS, None),
            ("quiet-p99", "Round trip when quiet, 99th percentile", MICROSECONDS, None),
        )
    )
    title = "16 hosts stream to one, through a port of 500 Mbit/s"
    return Suite("ethernet/incast", title, lineup, columns, rounds=3, time_factor=20, together=True)


def _sharing_suite(lineup: Lineup) -> Suite:
    columns = tuple(
        Column(
            f"sharing-{control}-{depth}",
            f"Beside {control}, with a queue of {kilobytes:,} KB",
            SHARE,
            f"sharing --congestion {control}",
            Band(20, 80),
            Network(f"{_LIMITED_PORT} --queue {kilobytes}", count=3),
            figure="share",
        )
        for control in ("cubic", "bbr")
        for depth, kilobytes in (("deep", 1000), ("shallow", 64))
    )
    title = "A stream's share of a port of 500 Mbit/s, beside one TCP flow"
    return Suite("ethernet/sharing", title, lineup, columns, rounds=3, time_factor=20)


def _alltoall_suites(rsfab: Rsfab, bare: Lineup) -> Iterator[Suite]:
    column = Column(
        "spread-alltoall", "Alltoall 8 B", MICROSECONDS, "alltoall", _EQUAL, Network(count=8), ranks=32
    )
    where = "32 ranks on 8 hosts and 2 CPUs"
    yield Suite(
        "ethernet/alltoall/libfabric", f"libfabric, {where}", bare, (column,), rounds=3, time_factor=10
    )
    lineup = (rsfab.under_open_mpi("udp"), who.OPEN_MPI_TCP, who.OPEN_MPI_LIBFABRIC_TCP)
    column = replace(column, name="spread-mpi-alltoall")
    yield Suite("ethernet/alltoall/mpi", f"Open MPI, {where}", lineup, (column,), rounds=3, time_factor=5)


def ethernet_suites(rsfab: Rsfab) -> Iterator[Suite]:
    bare = tuple(replace(each, program=ETHERNET) for each in (rsfab.alone("udp"), who.TCP))
    yield from _bulk_suites(rsfab)
    yield _distance_suite(bare)
    yield _links_suite(bare)
    yield _incast_suite(bare)
    # A greater share is not a better one, so there is no rival.
    yield _sharing_suite(bare[:1])
    yield from _alltoall_suites(rsfab, bare)
