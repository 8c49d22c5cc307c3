"""Says where sources, build products and third-party tools are."""

import os
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
SCRIPTS = REPOSITORY / "scripts"
SOURCES = REPOSITORY / "bench" / "c"
PROGRAMS = REPOSITORY / "target" / "bench"
PLUGIN_FOLDER = REPOSITORY / "target" / "release"

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
TOOLS = Path(os.environ.get("RSFAB_TOOLS") or _CACHE / "rsfab")
