"""Where the repository, the plugin and the installed tools are."""

import os
import shutil
from pathlib import Path

from .model import NotRun

HERE = Path(__file__).resolve().parents[1]
REPO = HERE.parent
SCRIPTS = REPO / "scripts"
PLUGIN_DIR = Path(os.environ.get("RSFAB_PLUGIN_DIR") or REPO / "target/release").resolve()
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
TOOLS = Path(os.environ.get("RSFAB_TOOLS") or CACHE / "rsfab")


def installed(path: Path) -> Path:
    if not path.exists():
        raise NotRun(f"{path} is missing: run scripts/setup conformance")
    return path


def program(name: str) -> str:
    found = shutil.which(name)
    if found is None:
        raise NotRun(f"{name} is missing: run scripts/setup conformance")
    return found
