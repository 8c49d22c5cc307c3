"""Where the repository, the plugin and the installed tools are."""

import os
import shutil
from pathlib import Path

from .model import Missing

HERE = Path(__file__).resolve().parents[1]
REPO = HERE.parent
SCRIPTS = REPO / "scripts"
PLUGIN_DIR = Path(os.environ.get("RSFAB_PLUGIN_DIR") or REPO / "target/release").resolve()
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
TOOLS = Path(os.environ.get("RSFAB_TOOLS") or CACHE / "rsfab")
# There, a missing tool is a failure. Elsewhere it is a visible skip.
IN_CI = os.environ.get("CI") == "true"


def installed(path: Path) -> Path:
    if not path.exists():
        raise Missing(f"{path} is missing: run scripts/setup conformance")
    return path


def program(name: str) -> str:
    found = shutil.which(name)
    if found is None:
        raise Missing(f"{name} is missing: run scripts/setup conformance")
    return found
