"""Lists the contenders: each program with the settings that confine it to one transport."""

from dataclasses import dataclass, replace
from pathlib import Path

from . import applications
from .hosts import INTERFACE
from .model import Contender, Role
from .mpi import Hydra, OpenMpi, all_traffic_recipe
from .places import TOOLS
from .programs import APPLICATION, FLOOR, INTEL_MPI, MPICH, OPEN_MPI, THREADS

Lineup = tuple[Contender, ...]

_STOCK_CORE = TOOLS / "libfabric" / "lib"
_INTEL = TOOLS / "impi"
_OVER_LIBFABRIC = "--mca pml cm --mca mtl ofi --mca btl self"
# Open MPI otherwise refuses UCX on a host with no RDMA adapter.
_OVER_UCX = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any --mca btl self"


def _provider(name: str, core: Path = _STOCK_CORE, **settings: str) -> Contender:
    environment = {"FI_PROVIDER": name, "LD_LIBRARY_PATH": str(core), **settings}
    return Contender(name, Role.RIVAL, environment=environment, needs=(core / "libfabric.so.1",))


def _with_plugin(contender: Contender, plugin: Path, **settings: str) -> Contender:
    return replace(
        contender, environment={**contender.environment, **settings}, needs=(*contender.needs, plugin)
    )


def _psm3(**settings: str) -> Contender:
    core = _INTEL / "lib"
    return _with_plugin(
        _provider("psm3", core, **settings), core / "libpsm3-fi.so", FI_PROVIDER_PATH=str(core)
    )


def _open_mpi(name: str, transport: str, **settings: str) -> Contender:
    needs = (TOOLS / "openmpi5" / "bin" / "mpiexec",)
    return Contender(f"openmpi5/{name}", Role.RIVAL, OPEN_MPI, settings, needs, mpi=OpenMpi(transport))


def _mpich(name: str, **settings: str) -> Contender:
    launcher = TOOLS / "mpich" / "bin" / "mpiexec.hydra"
    return Contender(f"mpich/{name}", Role.RIVAL, MPICH, settings, (launcher,), mpi=Hydra(launcher))


def _intel_mpi(name: str, **settings: str) -> Contender:
    environment = {"I_MPI_ROOT": str(_INTEL), "LD_LIBRARY_PATH": str(_INTEL / "lib"), **settings}
    launcher = _INTEL / "bin" / "mpiexec.hydra"
    return Contender(f"impi/{name}", Role.RIVAL, INTEL_MPI, environment, (launcher,), mpi=Hydra(launcher))


def _applications(transport: str, **settings: str) -> Contender:
    environment = {"MPI_TRANSPORT": transport, **settings}
    needs = (applications.GROMACS, applications.HPCC)
    return Contender(f"{applications.MPI}/{transport}", Role.RIVAL, APPLICATION, environment, needs)


def _subject(contender: Contender, plugin: Path, path: str, **settings: str) -> Contender:
    return replace(
        _with_plugin(contender, plugin, FI_RSFAB_STATS="1", **settings), role=Role.SUBJECT, stats_path=path
    )


def connected(contender: Contender) -> Contender:
    """Has it use FI_EP_MSG. The program then adds the same suffix to the provider's name."""
    return replace(contender, name=f"{contender.name}/msg", arguments=("--connected",))


def threaded(contender: Contender) -> Contender:
    """Only rsfab lets several threads into an FI_THREAD_DOMAIN domain at once."""
    arguments = () if contender.stats_path else ("--thread-completion",)
    return replace(contender, program=THREADS, arguments=arguments)


BARE_HARDWARE = Contender("floor", Role.FLOOR, FLOOR)
SHM = _provider("shm")
PSM3 = _psm3(PSM3_DEVICES="self,shm")
LOCAL_RIVALS = (SHM, _provider("sm2"), PSM3)
TCP = _provider("tcp", FI_TCP_IFACE=INTERFACE)
NETWORK_RIVALS = (TCP, _provider("udp;ofi_rxd", FI_UDP_IFACE=INTERFACE))
VERBS_RIVALS = (_provider("verbs;ofi_rxm"), _psm3(PSM3_DEVICES="self,nic", PSM3_HAL="verbs"))
# It adds atomics to tcp, and is the one stock provider that offers collectives without an adapter.
# Those come from off_coll, which FI_PROVIDER must list too.
_RXM_SETTINGS = {"FI_PROVIDER": "tcp;ofi_rxm,off_coll"}
RXM = _provider("tcp;ofi_rxm", _STOCK_CORE, FI_TCP_IFACE=INTERFACE, **_RXM_SETTINGS)
LOOPBACK_TCP = _provider("tcp", FI_TCP_IFACE="lo")

OPEN_MPI_SM = _open_mpi("sm", "--mca pml ob1 --mca btl self,sm")
OPEN_MPI_TCP = _open_mpi("tcp", f"--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include {INTERFACE}")
OPEN_MPI_LIBFABRIC_TCP = _open_mpi(
    "libfabric-tcp",
    f"{_OVER_LIBFABRIC} --mca opal_common_ofi_provider_include tcp",
    FI_PROVIDER="tcp",
    FI_TCP_IFACE=INTERFACE,
)
UCX_SM = _open_mpi("ucx-sm", _OVER_UCX, UCX_TLS="sm,self")
UCX_TCP = _open_mpi("ucx-tcp", _OVER_UCX, UCX_TLS="tcp,self", UCX_NET_DEVICES=INTERFACE)
INTEL_MPI_SHM = _intel_mpi("shm", I_MPI_FABRICS="shm")
# It would otherwise also try TCP on every interface.
NATIVE_APPLICATIONS = _applications("native", OMPI_MCA_btl="self,vader")
# Open MPI cannot start on libfabric's shm, which reaches no other host.
MPICH_LIBFABRIC_SHM = _mpich(
    "libfabric-shm", FI_PROVIDER="shm", MPIR_CVAR_CH4_NETMOD="ofi", MPIR_CVAR_NOLOCAL="1"
)


@dataclass(frozen=True)
class Rsfab:
    """Makes a contender for each way to run over rsfab. `path` is the path that must carry the traffic."""

    plugin_folder: Path

    def _under(self, contender: Contender, path: str) -> Contender:
        plugin = self.plugin_folder / "librsfab_fi.so"
        return _subject(contender, plugin, path, FI_PROVIDER="rsfab", FI_PROVIDER_PATH=str(plugin.parent))

    def alone(self, path: str, **settings: str) -> Contender:
        return self._under(_provider("rsfab", _STOCK_CORE, **settings), path)

    def _by_recipe(self, contender: Contender, path: str, plugin: str, *choice: str) -> Contender:
        """Takes an MPI through rsfab as `rsfab env` does for users."""
        contender = _subject(contender, self.plugin_folder / plugin, path)
        # Such a contender is skipped, and `rsfab env` would have no recipe for it.
        if not all(file.exists() for file in contender.needs):
            return contender
        recipe = all_traffic_recipe(self.plugin_folder, *choice)
        return replace(contender, environment={**contender.environment, **recipe})

    def under_open_mpi(self, path: str) -> Contender:
        return self._by_recipe(_open_mpi("rsfab", ""), path, "librsfab_fi.so", "openmpi5")

    def under_applications(self) -> Contender:
        plugin = self.plugin_folder / "libuct_rsfab.so.0"
        return _subject(_applications("default"), plugin, "shm", FI_PROVIDER_PATH=str(self.plugin_folder))

    def under_mpich(self, path: str) -> Contender:
        return self._by_recipe(_mpich("rsfab"), path, "librsfab_fi.so", "mpich")

    def under_intel_mpi(self, path: str) -> Contender:
        contender = self._by_recipe(_intel_mpi("rsfab"), path, "librsfab_fi.so", "impi")
        return replace(contender, role=Role.BYSTANDER)

    def under_ucx(self, path: str) -> Contender:
        return self._by_recipe(_open_mpi("ucx-rsfab", ""), path, "libuct_rsfab.so.0", "openmpi5", "--ucx")
