"""Lists what is measured, and the targets that the terminal's report judges it by."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from . import contenders as who
from .contenders import Lineup, Rsfab
from .ethernet import ethernet_suites
from .hosts import VETH_PAIR, Network
from .markdown import size_name
from .model import (
    BANDWIDTH,
    BYTES,
    GOODPUT,
    MEMORY,
    MESSAGE_RATE,
    MICROSECONDS,
    MILLISECONDS,
    NANOSECONDS,
    PER_CENT,
    Ceiling,
    Column,
    Growth,
    Ratio,
    Role,
    Suite,
    Unit,
)

Columns = tuple[Column, ...]

_KIB = 1 << 10
_MIB = 1 << 20
_EQUAL = Ratio(1)

_USUAL_COLUMNS = (
    Column("latency", "8 B latency", MICROSECONDS, "latency", Ratio(1.5)),
    Column("rate", "8 B rate", MESSAGE_RATE, "rate", Ratio(2.5)),
    Column("4k", "4 KiB latency", MICROSECONDS, "latency --size 4K", Ratio(1.1)),
    Column("64k", "64 KiB bandwidth", BANDWIDTH, "bandwidth --size 64K", Ratio(2.5)),
    Column("1m", "1 MiB bandwidth", BANDWIDTH, "bandwidth --size 1M", Ratio(1.5)),
)
_DEEP_COLUMN = Column(
    "deep", "8 B latency behind 1,000 receives", MICROSECONDS, "latency --posted 1000", Ratio(1.5)
)
_NETWORK_TARGETS = {"latency": Ratio(1.15), "rate": Ratio(3)}
_LOSS_COLUMNS = (
    Column(
        "loss-latency",
        "Mean 8 B latency at 1% loss",
        MICROSECONDS,
        "latency --lossy",
        Ratio(1.5),
        Network("--loss 1"),
    ),
    Column("loss-1", "Mixed stream at 1% loss", GOODPUT, "mixed --lossy", Ratio(2), Network("--loss 1")),
    Column("loss-5", "Mixed stream at 5% loss", GOODPUT, "mixed --lossy", Ratio(2), Network("--loss 5")),
)
_MEMORY_COLUMNS = (Column("resident", "Resident memory", MEMORY, "memory", Ceiling(4)),)
_STARTUP_COLUMNS = (Column("startup", "fi_getinfo to the first reply", MILLISECONDS, "startup"),)
_RMA_COLUMNS = (
    Column("write", "Write 8 B", MICROSECONDS, "write-latency", _EQUAL),
    Column("write-64k", "Write 64 KiB", BANDWIDTH, "write-bandwidth --size 64K", _EQUAL),
    Column("write-1m", "Write 1 MiB", BANDWIDTH, "write-bandwidth --size 1M", _EQUAL),
    Column("read", "Read 8 B", MICROSECONDS, "read-latency", _EQUAL),
    Column("read-64k", "Read 64 KiB", BANDWIDTH, "read-bandwidth --size 64K", _EQUAL),
    Column("read-1m", "Read 1 MiB", BANDWIDTH, "read-bandwidth --size 1M", _EQUAL),
)
_ATOMIC_COLUMNS = (
    Column("fetch-add", "Fetch and add", MICROSECONDS, "fetch-add-latency", _EQUAL),
    Column("add", "Add", MESSAGE_RATE, "add-rate", _EQUAL),
)


def _short_size_name(size: int) -> str:
    return size_name(size).replace(" ", "").removesuffix("iB").lower()


def _usual(prefix: str, target: Ratio | None, exceptions: Mapping[str, Ratio] | None = None) -> Columns:
    return tuple(
        replace(each, name=f"{prefix}{each.name}", target=(exceptions or {}).get(each.name, target))
        for each in _USUAL_COLUMNS
    )


def _between_hosts(columns: Iterable[Column]) -> Columns:
    return tuple(replace(each, name=f"network-{each.name}", network=VETH_PAIR) for each in columns)


def _touched(columns: Iterable[Column]) -> Columns:
    return tuple(
        replace(each, name=f"touched-{each.name}", arguments=f"{each.arguments} --touch") for each in columns
    )


def _has_rdma_adapter() -> bool:
    """Software devices such as soft-RoCE have no PCI function, and their timings mean nothing."""
    return any(Path("/sys/class/infiniband").glob("*/device/vendor"))


def _queue_columns(queue: str) -> Columns:
    return tuple(
        Column(
            f"{queue}-{entries}{'-ignore' if ignore else ''}",
            f"{entries:,}{' with ignore bits' if ignore else ''}",
            NANOSECONDS,
            f"matching --{queue} {entries}{' --ignore-bits' if ignore else ''}",
        )
        for ignore in (False, True)
        for entries in (10, 1_000, 100_000)
    )


def _message_suites(rsfab: Rsfab) -> Iterator[Suite]:
    local = (rsfab.alone("shm"), *who.LOCAL_RIVALS)
    with_floor = (*local, who.BARE_HARDWARE)
    networked = (rsfab.alone("udp"), *who.NETWORK_RIVALS)
    over_verbs = (rsfab.alone("verbs", FI_RSFAB_PATHS="verbs"), *who.VERBS_RIVALS)
    network_columns = _between_hosts(_usual("", _EQUAL, _NETWORK_TARGETS))
    touched = _touched(_usual("", None)[2:])
    yield Suite("speed", "libfabric, one host", with_floor, (*_USUAL_COLUMNS, _DEEP_COLUMN))
    yield Suite("memory", "An endpoint with one peer", local, _MEMORY_COLUMNS, rounds=1)
    yield Suite("network", "libfabric, two hosts", networked, network_columns)
    yield Suite(
        "loss", "libfabric, two hosts, lossy link", networked, _LOSS_COLUMNS, rounds=5, time_factor=10
    )
    yield Suite(
        "verbs",
        "libfabric, through an RDMA adapter",
        over_verbs,
        _usual("verbs-", None),
        by_default=_has_rdma_adapter(),
    )
    yield Suite("touched", "One host, every byte written and read", with_floor, touched, by_default=False)
    for queue in ("posted", "unexpected"):
        title = f"Time per message, by {queue} queue length"
        yield Suite(queue, title, local, _queue_columns(queue), rounds=3, by_default=False)


def _connected_suites(rsfab: Rsfab) -> Iterator[Suite]:
    """Every row is untagged, because tcp crashes on a connection when a tagged message finds no receive."""
    columns = _usual("connected-", _EQUAL)
    for path, hosts, tcp in (("shm", "one host", who.LOOPBACK_TCP), ("udp", "two hosts", who.TCP)):
        ours = rsfab.alone(path)
        yield Suite(
            f"connected/{path}",
            f"Connected endpoints, {hosts}",
            (
                who.connected(ours),
                replace(ours, role=Role.BYSTANDER, arguments=("--untagged",)),
                who.connected(tcp),
            ),
            _between_hosts(columns) if path == "udp" else columns,
        )


def _thread_suites(rsfab: Rsfab) -> Iterator[Suite]:
    columns = tuple(
        Column(
            f"threads-{count}",
            f"{count} thread{'s' if count > 1 else ''}",
            MESSAGE_RATE,
            f"--threads {count}",
            _EQUAL,
        )
        for count in sorted({1, 2, len(os.sched_getaffinity(0))})
    )
    lineup = tuple(map(who.threaded, (rsfab.alone("self"), who.SHM, who.PSM3)))
    yield Suite("threads", "8 B rate of all the threads in one domain", lineup, columns)


def _collective_column(operation: str, size: int) -> Column:
    title = f"{operation.capitalize()} {size_name(size)}"
    return Column(f"{operation}-{_short_size_name(size)}", title, MICROSECONDS, f"{operation} --size {size}")


def _on_one_host_and_two(
    name: str, title: str, local: Lineup, networked: Lineup, columns: Columns
) -> Iterator[Suite]:
    yield Suite(f"{name}/shm", f"{title}, one host", local, columns, together=True)
    yield Suite(f"{name}/udp", f"{title}, two hosts", networked, _between_hosts(columns), together=True)


def _operation_suites(rsfab: Rsfab) -> Iterator[Suite]:
    shm = rsfab.alone("shm")
    udp = rsfab.alone("udp")
    collectives = (
        Column("barrier", "Barrier", MICROSECONDS, "barrier"),
        *(_collective_column("allreduce", size) for size in (8, 256, 4 * _KIB)),
    )
    # No stock provider has collectives over shared memory, and TCP would be an unfair rival on one host.
    yield from _on_one_host_and_two(
        "collectives", "Collectives of two members", (shm,), (udp, who.RXM), collectives
    )
    yield from _on_one_host_and_two(
        "rma/copies", "RMA, complete on delivery", (shm, who.SHM), (udp, who.TCP), _RMA_COLUMNS
    )
    yield from _on_one_host_and_two(
        "rma/atomics", "Atomics, complete on delivery", (shm, who.SHM), (udp, who.RXM), _ATOMIC_COLUMNS
    )


def _mpi_suites(rsfab: Rsfab) -> Iterator[Suite]:
    ours = rsfab.under_open_mpi("shm")
    local = (ours, who.OPEN_MPI_SM, who.UCX_SM, who.INTEL_MPI_SHM, rsfab.under_intel_mpi("shm"))
    networked = (rsfab.under_open_mpi("udp"), who.OPEN_MPI_TCP, who.UCX_TCP, who.OPEN_MPI_LIBFABRIC_TCP)
    columns = _usual("mpi-", _EQUAL)
    yield Suite("mpi", "Open MPI through libfabric, one host", local, columns, together=True)
    title = "MPI, one host, every byte written and read"
    yield Suite("mpi-touched", title, local, _touched(columns[2:]), by_default=False, together=True)
    columns = _between_hosts(_usual("mpi-", _EQUAL, _NETWORK_TARGETS))
    yield Suite("mpi-network", "Open MPI through libfabric, two hosts", networked, columns, together=True)

    operations = (("allreduce", 8), ("allreduce", 64 * _KIB), ("alltoall", 8), ("alltoall", 16 * _KIB))
    columns = tuple(
        replace(column, name=f"oversubscribed-{column.name}", target=Ratio(0.9), ranks=8)
        for column in (_collective_column(*each) for each in operations)
    )
    title = "Open MPI through libfabric, 8 ranks on 2 CPUs"
    yield Suite("oversubscribed/libfabric", title, (ours, who.OPEN_MPI_SM), columns, together=True)
    title = "Open MPI through UCX, 8 ranks on 2 CPUs"
    columns = tuple(replace(column, name=f"ucx-{column.name}") for column in columns)
    lineup = (rsfab.under_ucx("shm"), who.OPEN_MPI_SM)
    yield Suite("oversubscribed/ucx", title, lineup, columns, rounds=5, together=True)


def _exchange_column(kind: str, size: int, arguments: str = "") -> Column:
    return Column(
        f"{kind}-{_short_size_name(size)}",
        size_name(size),
        BANDWIDTH,
        f"bandwidth --both-ways --window 1 --size {size} {arguments}".strip(),
        Ratio(1.1),
    )


def _exchange_suites(rsfab: Rsfab) -> Iterator[Suite]:
    """Two ranks swap one message at a time, as neighbours in a simulation do."""
    rivals = (who.OPEN_MPI_SM, who.UCX_SM, who.INTEL_MPI_SHM)
    by_ucx = replace(rsfab.under_ucx("shm"), role=Role.BYSTANDER)
    lineup = (rsfab.under_open_mpi("shm"), *rivals, rsfab.under_intel_mpi("shm"), by_ucx)
    sizes = (16 * _KIB, 64 * _KIB, 128 * _KIB, 512 * _KIB, 2 * _MIB, 8 * _MIB)
    columns = tuple(_exchange_column("exchange", size, "--touch") for size in sizes)
    title = "Both ranks write, exchange and read"
    yield Suite("exchange/touched", title, lineup, columns, rounds=5, together=True)
    columns = (_exchange_column("unchanged", 128 * _KIB),)
    title = "Both ranks exchange a buffer that does not change"
    yield Suite("exchange/unchanged", title, lineup, columns, rounds=5, together=True)


def _full_host_suites(rsfab: Rsfab) -> Iterator[Suite]:
    lineup = (rsfab.under_mpich("shm"), who.MPICH_LIBFABRIC_SHM)
    columns = tuple(
        replace(column, name=f"ranks-{column.name}", target=_EQUAL, ranks=64)
        for column in (_collective_column("alltoall", size) for size in (64 * _KIB, _MIB))
    )
    title = "MPICH through libfabric, 64 ranks on 2 CPUs"
    yield Suite("ranks/64", title, lineup, columns, rounds=3, time_factor=10, together=True)
    first = Column(
        "first-alltoall",
        "The first all-to-all of 8 B",
        MILLISECONDS,
        "first-alltoall",
        Ceiling(3000),
        ranks=256,
    )
    yield Suite(
        "ranks/256",
        "Open MPI through libfabric, 256 ranks on 2 CPUs",
        (rsfab.under_open_mpi("shm"),),
        (first,),
        rounds=1,
    )


def _computing_suites(rsfab: Rsfab) -> Iterator[Suite]:
    columns = (
        Column("overlap", "Receive 1 MiB", MICROSECONDS, "overlap", _EQUAL),
        Column("overlap-write-8b", "Write 8 B", MICROSECONDS, "overlap-write --size 8", _EQUAL),
        Column("overlap-write", "Write 1 MiB", MICROSECONDS, "overlap-write", _EQUAL),
        Column("overlap-read", "Read 1 MiB", MICROSECONDS, "overlap-read", _EQUAL),
    )
    title = "One host, while the other process computes for 20 ms"
    yield Suite("computing/overlap", title, (rsfab.alone("shm"), who.SHM), columns, rounds=3)
    share = Column("helper", "The helper thread's share of the core", PER_CENT, "threads", Ceiling(1))
    title = "Two hosts, which compute for 2 ms between exchanges"
    yield Suite(
        "computing/helper", title, (rsfab.alone("udp"),), _between_hosts([share]), rounds=3, time_factor=10
    )


def _application_suites(rsfab: Rsfab) -> Iterator[Suite]:
    columns = tuple(
        Column(name, title, Unit(unit, more_is_better=True), name, Ratio(0.97))
        for name, title, unit in (
            ("gromacs", "GROMACS, 1,728 waters with PME", "ns/day"),
            ("fft", "HPCC's FFT", "Gflop/s"),
            ("ptrans", "HPCC's PTRANS", "GB/s"),
            ("random-access", "HPCC's RandomAccess", "GUP/s"),
        )
    )
    lineup = (rsfab.under_applications(), who.NATIVE_APPLICATIONS)
    title = "Applications on two ranks of Open MPI 4, under its default recipe"
    # The time factor only gives them longer to finish.
    yield Suite("applications", title, lineup, columns, rounds=5, time_factor=50, together=True)


def _ucx_suites(rsfab: Rsfab) -> Iterator[Suite]:
    local = (rsfab.under_ucx("shm"), who.UCX_SM)
    networked = (rsfab.under_ucx("udp"), who.UCX_TCP)
    columns = _usual("ucx-", _EQUAL, {"64k": Ratio(2), "1m": Ratio(1.8)})
    yield Suite("ucx", "Open MPI through UCX, one host", local, columns, together=True)
    columns = _between_hosts(_usual("ucx-", _EQUAL))
    yield Suite("ucx-network", "Open MPI through UCX, two hosts", networked, columns, together=True)


def _window(size: int) -> int:
    """Up to 1 MiB the window is that of the usual columns. Above, it holds 16 MiB or one message."""
    return 64 if size <= 4 * _KIB else max(1, min(16, 16 * _MIB // size))


def _sweep_columns(kind: str, unit: Unit, arguments: str, target: Ratio) -> Columns:
    return tuple(
        Column(
            f"{kind}-{_short_size_name(size)}",
            size_name(size),
            unit,
            f"{arguments} --size {size}{f' --window {_window(size)}' if unit is BANDWIDTH else ''}",
            target,
            size=size,
        )
        for size in (4**power for power in range(14))
    )


_SWEEPS = (
    ("latency", "Latency", MICROSECONDS, "latency"),
    ("one-way", "Bandwidth one way", BANDWIDTH, "bandwidth"),
    ("both-ways", "Bandwidth both ways", BANDWIDTH, "bandwidth --both-ways"),
)


def _ucx_sweep_suites(rsfab: Rsfab) -> Iterator[Suite]:
    by_libfabric = replace(rsfab.under_open_mpi("shm"), role=Role.RIVAL)
    for path, hosts, rivals, target in (
        ("shm", "one host", (by_libfabric, replace(who.UCX_SM, role=Role.BYSTANDER)), Ratio(0.9)),
        ("udp", "two hosts", (who.UCX_TCP,), _EQUAL),
    ):
        for kind, title, unit, arguments in _SWEEPS:
            columns = _sweep_columns(f"ucx-sweep-{kind}", unit, arguments, target)
            yield Suite(
                f"ucx-sweep/{path}/{kind}",
                f"{title} under Open MPI through UCX, {hosts}",
                (rsfab.under_ucx(path), *rivals),
                _between_hosts(columns) if path == "udp" else columns,
                rounds=5,
                time_factor=0.2,
                together=True,
            )


def _sweep_suites(rsfab: Rsfab) -> Iterator[Suite]:
    for path, hosts, rivals in (
        ("shm", "one host", who.LOCAL_RIVALS),
        ("udp", "two hosts", who.NETWORK_RIVALS),
    ):
        for kind, title, unit, arguments in _SWEEPS:
            plain = _sweep_columns(f"sweep-{kind}", unit, arguments, _EQUAL)
            for variant, remark, columns in (
                ("plain", "", plain),
                ("touched", ", every byte written and read", _touched(plain)),
            ):
                yield Suite(
                    f"sweep/{path}/{variant}/{kind}",
                    f"{title}, {hosts}{remark}",
                    (rsfab.alone(path), *rivals),
                    _between_hosts(columns) if path == "udp" else columns,
                    rounds=3,
                    time_factor=0.2,
                    together=True,
                )


def _address_columns() -> Iterator[Column]:
    few = Column("insert-10000", "Time, among 10,000", NANOSECONDS, "insert-time --addresses 10000")
    yield few
    # Quadratic time would show as ten times; the larger table misses the cache, which may double it.
    yield Column(
        "insert-100000", "Time, among 100,000", NANOSECONDS, "insert-time --addresses 100000", Growth(few, 2)
    )
    for count in (10_000, 100_000):
        title = f"Memory, among {count:,}"
        yield Column(f"resident-{count}", title, BYTES, f"insert-memory --addresses {count}", Ceiling(128))


def _idle_peer_columns() -> Iterator[Column]:
    alone = Column("idle-0", "No idle peer", MICROSECONDS, "latency")
    yield alone
    for count in (30, 300):
        arguments = f"latency --idle-peers {count}"
        yield Column(f"idle-{count}", f"{count} idle peers", MICROSECONDS, arguments, Growth(alone, 1.2))


def _with_siblings(alone: Column) -> tuple[Column, ...]:
    among = replace(
        alone,
        name=f"{alone.name}-63",
        title="63 idle endpoints",
        arguments=f"{alone.arguments} --idle-endpoints 63",
        target=Growth(alone, 1.2),
    )
    return alone, among


def _scale_suites(rsfab: Rsfab) -> Iterator[Suite]:
    shm = rsfab.alone("shm")
    udp = rsfab.alone("udp")
    addresses = tuple(_address_columns())
    idle_peers = tuple(_idle_peer_columns())
    startups = tuple(
        Column(f"startup-{count}", f"With {count} more peers", MILLISECONDS, f"startup --idle-peers {count}")
        for count in (10, 100)
    )
    yield Suite(
        "scale/addresses", "Cost of each inserted address", (shm, who.LOOPBACK_TCP), addresses, rounds=3
    )
    yield Suite("scale/peers", "8 B latency among idle local peers", (shm,), idle_peers, rounds=5)
    title = "8 B latency among idle endpoints of the same domain"
    alone = Column("siblings", "No idle endpoint", MICROSECONDS, "latency")
    yield Suite("scale/endpoints/shm", f"{title}, one host", (shm,), _with_siblings(alone), rounds=5)
    columns = _with_siblings(*_between_hosts([alone]))
    yield Suite("scale/endpoints/udp", f"{title}, two hosts", (udp,), columns, rounds=5)
    yield Suite(
        "scale/startup/shm", "Start-up, one host", (shm, *who.LOCAL_RIVALS), _STARTUP_COLUMNS, rounds=5
    )
    title = "Start-up, while further local peers start one after another and are contacted"
    # The sizes are ones that shm can hold: it stops at 256 peers.
    yield Suite("scale/startup/peers", title, (shm, who.SHM), startups, rounds=3)
    columns = _between_hosts(_STARTUP_COLUMNS)
    yield Suite("scale/startup/udp", "Start-up, two hosts", (udp, *who.NETWORK_RIVALS), columns, rounds=5)


def all_suites(plugin_folder: Path) -> tuple[Suite, ...]:
    makers = (
        _message_suites,
        _connected_suites,
        _thread_suites,
        _operation_suites,
        _mpi_suites,
        _exchange_suites,
        _full_host_suites,
        _computing_suites,
        _application_suites,
        _ucx_suites,
        ethernet_suites,
        _sweep_suites,
        _ucx_sweep_suites,
        _scale_suites,
    )
    return tuple(suite for make in makers for suite in make(Rsfab(plugin_folder)))
