"""Names the machine and the software that a run measures."""

import os
import platform
import subprocess
from pathlib import Path

from .places import TOOLS

# For each rival, a pattern for the file in which its installer recorded NAME-VERSION.
_INSTALLED = {
    "libfabric": "libfabric/conda-meta/libfabric-*.json",
    "Open MPI": "openmpi5/conda-meta/openmpi-*.json",
    "UCX": "openmpi5/conda-meta/ucx-*.json",
    "Intel MPI": "impi/lib/python*/site-packages/impi_rt-*.dist-info",
}


def description() -> str:
    """Two runs count as made on the same machine if they agree in this text."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu = {key.strip(): value.strip() for key, _, value in lines}
    processor = cpu.get("model name", platform.machine())
    # A hypervisor may give every generation of a processor the same name.
    if "cpu family" in cpu:
        processor += f" (family {cpu['cpu family']}, model {cpu['model']})"
    kind = "virtual machine" if "hypervisor" in cpu.get("flags", "").split() else "machine"
    return f"a {kind} with {os.cpu_count()} CPUs, {processor}"


def rsfab_version(plugin_folder: Path) -> str:
    """Asks the command that was built with the plugins, since they need not come from this checkout."""
    try:
        return subprocess.check_output([plugin_folder / "rsfab", "--version"], text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return "an unknown version of rsfab"


def software(plugin_folder: Path) -> str:
    versions = [rsfab_version(plugin_folder)]
    for name, pattern in _INSTALLED.items():
        if file := next(TOOLS.glob(pattern), None):
            versions.append(f"{name} {file.stem.split('-')[1]}")
    return f"{', '.join(versions)} and Linux {platform.release().partition('-')[0]}"
