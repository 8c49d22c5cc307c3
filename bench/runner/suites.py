"""Who is measured, on what, and against which targets."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from .hosts import INTERFACE
from .model import Ceiling, Column, Contender, Ratio, Role, Suite, Unit
from .places import TOOLS
from .programs import FLOOR

MICROSECONDS = Unit("us", more_is_better=False)
NANOSECONDS = Unit("ns", more_is_better=False)
MESSAGE_RATE = Unit("M/s", more_is_better=True)
BANDWIDTH = Unit("GB/s", more_is_better=True)
GOODPUT = Unit("MB/s", more_is_better=True)
MEMORY = Unit("MiB", more_is_better=False)

_STOCK_CORE = TOOLS / "libfabric" / "lib"
_INTEL_CORE = TOOLS / "impi" / "lib"

_SPEED_COLUMNS = (
    Column("latency", "8 B", MICROSECONDS, "latency", Ratio(1.5)),
    Column("rate", "8 B", MESSAGE_RATE, "rate", Ratio(2)),
    Column("4k", "4 KiB", MICROSECONDS, "latency --size 4K", Ratio(1.1)),
    Column("64k", "64 KiB", BANDWIDTH, "bandwidth --size 64K", Ratio(2.5)),
    Column("1m", "1 MiB", BANDWIDTH, "bandwidth --size 1M", Ratio(1.5)),
    Column("deep", "8 B behind 1,000 receives", MICROSECONDS, "latency --posted 1000", Ratio(1.5)),
)
_NETWORK_TARGETS = {"latency": 1.15, "rate": 3, "4k": 1, "64k": 1, "1m": 1}
_NETWORK_COLUMNS = tuple(
    replace(
        column, name=f"network-{column.name}", target=Ratio(_NETWORK_TARGETS[column.name]), loss_percent=0
    )
    for column in _SPEED_COLUMNS
    if column.name in _NETWORK_TARGETS
)
_VERBS_COLUMNS = tuple(
    replace(column, name=f"verbs-{column.name}", target=None)
    for column in _SPEED_COLUMNS
    if column.name in _NETWORK_TARGETS
)
_LOSS_COLUMNS = (
    Column("loss-latency", "Mean 8 B at 1%", MICROSECONDS, "latency --lossy", Ratio(1.5), loss_percent=1),
    Column("loss-1", "Mixed stream at 1%", GOODPUT, "mixed --lossy", Ratio(2), loss_percent=1),
    Column("loss-5", "Mixed stream at 5%", GOODPUT, "mixed --lossy", Ratio(2), loss_percent=5),
)
_MEMORY_COLUMNS = (Column("resident", "Resident", MEMORY, "memory", Ceiling(4)),)


def _provider(name: str, core: Path, plugin: Path | None = None, **settings: str) -> Contender:
    environment = {"FI_PROVIDER": name, "LD_LIBRARY_PATH": str(core), **settings}
    needs = [core / "libfabric.so.1"]
    if plugin:
        environment["FI_PROVIDER_PATH"] = str(plugin.parent)
        needs.append(plugin)
    return Contender(name, Role.PEER, environment=environment, needs=tuple(needs))


def _rsfab(plugin_folder: Path, path: str, **settings: str) -> Contender:
    plugin = plugin_folder / "librsfab_fi.so"
    provider = _provider("rsfab", _STOCK_CORE, plugin, FI_RSFAB_STATS="1", **settings)
    return replace(provider, role=Role.SUBJECT, stats_path=path)


def _has_rdma_adapter() -> bool:
    """Software devices such as soft-RoCE have no PCI function, and their timings mean nothing."""
    return any(Path("/sys/class/infiniband").glob("*/device/vendor"))


def _touched(columns: Iterable[Column]) -> tuple[Column, ...]:
    return tuple(
        replace(column, name=f"touched-{column.name}", arguments=f"{column.arguments} --touch", target=None)
        for column in columns
    )


def _queue_columns(queue: str) -> tuple[Column, ...]:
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


def all_suites(plugin_folder: Path) -> tuple[Suite, ...]:
    providers = (
        _rsfab(plugin_folder, "shm"),
        _provider("shm", _STOCK_CORE),
        _provider("sm2", _STOCK_CORE),
        _provider("psm3", _INTEL_CORE, _INTEL_CORE / "libpsm3-fi.so", PSM3_DEVICES="self,shm"),
    )
    with_floor = (*providers, Contender("floor", Role.FLOOR, FLOOR))
    networked = (
        _rsfab(plugin_folder, "udp"),
        _provider("tcp", _STOCK_CORE, FI_TCP_IFACE=INTERFACE),
        _provider("udp;ofi_rxd", _STOCK_CORE, FI_UDP_IFACE=INTERFACE),
    )
    over_verbs = (
        _rsfab(plugin_folder, "verbs", FI_RSFAB_PATHS="verbs"),
        _provider("verbs;ofi_rxm", _STOCK_CORE),
        _provider("psm3", _INTEL_CORE, _INTEL_CORE / "libpsm3-fi.so", PSM3_DEVICES="self,nic", PSM3_HAL="verbs"),
    )
    touched = _touched(column for column in _SPEED_COLUMNS if column.name in ("4k", "64k", "1m"))
    return (
        Suite("speed", "One host", with_floor, _SPEED_COLUMNS, by_default=True),
        Suite("memory", "An endpoint with one peer", providers, _MEMORY_COLUMNS, rounds=1, by_default=True),
        Suite("network", "Two hosts: veth, MTU 1500", networked, _NETWORK_COLUMNS, by_default=True),
        Suite(
            "loss", "The same link, with loss", networked, _LOSS_COLUMNS, 5, by_default=True, time_factor=10
        ),
        Suite("verbs", "Through an RDMA adapter", over_verbs, _VERBS_COLUMNS, by_default=_has_rdma_adapter()),
        Suite("touched", "One host, every byte written and read", with_floor, touched),
        *(
            Suite(queue, f"Time per message, by {queue} queue length", providers, _queue_columns(queue), 3)
            for queue in ("posted", "unexpected")
        ),
    )
