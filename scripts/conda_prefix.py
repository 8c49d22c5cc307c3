"""Install conda-forge packages into a folder, on a machine that has no conda."""

import argparse
import asyncio
import os
from pathlib import Path

from rattler import VirtualPackage, install, solve


async def create(prefix: Path, specs: list[str]) -> None:
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("specs", nargs="+", metavar="spec", help="for example mpich=5.0")
    arguments = parser.parse_args()
    asyncio.run(create(arguments.prefix, arguments.specs))
    # rattler's threads cannot be stopped, and crash if they call into an interpreter that is shutting down.
    os._exit(0)
