"""The C programs, and how to build them."""

import os
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

from .places import PROGRAMS, SOURCES

_FLAGS = ("-std=gnu11", "-O3", "-flto", "-g", "-pthread", "-Wall", "-Wextra", "-Werror")
_SHARED_SOURCES = (
    "deadline.c",
    "main.c",
    "options.c",
    "pair.c",
    "probe.c",
    "payload.c",
    "support.c",
    "timing.c",
    "traffic.c",
)


@dataclass(frozen=True)
class Program:
    name: str
    sources: tuple[str, ...]
    libraries: tuple[str, ...] = ()

    @property
    def path(self) -> Path:
        return PROGRAMS / self.name

    def build(self) -> None:
        """Compiles the program unless it is newer than every source."""
        changed = max(file.stat().st_mtime for file in (*SOURCES.iterdir(), Path(__file__)))
        if self.path.exists() and self.path.stat().st_mtime > changed:
            return
        PROGRAMS.mkdir(parents=True, exist_ok=True)
        compiler = shlex.split(os.environ.get("CC") or "cc")
        sources = [str(SOURCES / name) for name in _SHARED_SOURCES + self.sources]
        subprocess.run([*compiler, *_FLAGS, *sources, *self.libraries, "-o", str(self.path)], check=True)


# Linked with no rpath, so that LD_LIBRARY_PATH picks the libfabric core.
FABRIC = Program("fabric", ("link_fabric.c", "endpoint.c"), ("-lfabric",))
FLOOR = Program("floor", ("link_floor.c",))
