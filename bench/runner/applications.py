"""Runs Debian's GROMACS or HPC Challenge on two ranks of its Open MPI, and prints figures as bench/c does.

MPI_TRANSPORT chooses the recipe, as for scripts/mpi. Each application's own check of its results must pass.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from .places import REPOSITORY, SCRIPTS

MPI = "openmpi4"
GROMACS = Path("/usr/bin/gmx_mpi")
HPCC = Path("/usr/bin/hpcc")
_WATER = REPOSITORY / "conformance" / "inputs" / "water"
_WATER_CELL = "/usr/share/gromacs/top/spc216.gro"
_GROMACS_STEPS = 2000
_HPCC_EXAMPLE = Path("/usr/share/doc/hpcc/examples/_hpccinf.txt")
# All of HPC Challenge's sizes follow from the order of this matrix.
_HPCC_ORDER = 2500
# Each figure has this name in the summary, and this unit.
_HPCC_FIGURES = {
    "fft": ("MPIFFT_Gflops", "Gflop/s"),
    "ptrans": ("PTRANS_GBs", "GB/s"),
    "random-access": ("MPIRandomAccess_GUPs", "GUP/s"),
}

Figures = dict[str, tuple[float, str]]


def _run(command: list[str], folder: Path) -> None:
    """Passes on only rsfab's stats lines, unless the command fails."""
    done = subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        sys.exit(f"{command[0]} ended with status {done.returncode}: {done.stderr}")
    sys.stderr.writelines(line for line in done.stderr.splitlines(keepends=True) if "rsfab: " in line)


def _launch(command: list[str], folder: Path) -> None:
    # The launcher ends its ranks on the signal of timeout(1), even if the runner has killed this process.
    _run(["timeout", "60", str(SCRIPTS / "mpi"), "run", MPI, "2", *command], folder)


def _gromacs(folder: Path) -> Figures:
    _run(["gmx", "genconf", "-f", _WATER_CELL, "-nbox", "2", "2", "2", "-o", "conf.gro"], folder)
    _run(["gmx", "grompp", "-f", f"{_WATER}.mdp", "-p", f"{_WATER}.top"], folder)
    fixed_work = ["-ntomp", "1", "-dlb", "no", "-notunepme", "-nsteps", str(_GROMACS_STEPS)]
    _launch([str(GROMACS), "mdrun", *fixed_work, "-resethway", "-noconfout"], folder)
    [speed] = re.findall(r"^Performance: +(\S+)", (folder / "md.log").read_text(), re.MULTILINE)
    return {"gromacs": (float(speed), "ns/day")}


def _hpcc(folder: Path) -> Figures:
    settings = re.sub(r"\d+(?=\s+Ps)", "1", _HPCC_EXAMPLE.read_text())
    (folder / "hpccinf.txt").write_text(re.sub(r"\d+(?=\s+Ns)", str(_HPCC_ORDER), settings))
    _launch([str(HPCC)], folder)
    summary = dict(re.findall(r"^(\w+)=(\S+)$", (folder / "hpccoutf.txt").read_text(), re.MULTILINE))
    if summary["Success"] != "1" or summary["MPIRandomAccess_Errors"] != "0":
        sys.exit("HPC Challenge has found wrong results")
    return {name: (float(summary[key]), unit) for name, (key, unit) in _HPCC_FIGURES.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", nargs="+", choices=["gromacs", *_HPCC_FIGURES, "+"])
    parser.add_argument("--seconds", help="is ignored, since the work is fixed")
    parser.add_argument("--cpus", help="is ignored, since the launcher pins the ranks")
    figures: Figures = {}
    for name in (name for name in parser.parse_args().figures if name != "+"):
        if name not in figures:
            with tempfile.TemporaryDirectory() as folder:
                figures |= (_gromacs if name == "gromacs" else _hpcc)(Path(folder))
        value, unit = figures[name]
        print(
            f"messages=1 value={value} unit={unit} provider={MPI}/{os.environ.get('MPI_TRANSPORT', 'rsfab')}"
        )
    return 0
