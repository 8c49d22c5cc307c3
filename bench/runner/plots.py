"""Has bench/draw_plot.py draw a sweep, in the Python environment that has matplotlib."""

import json
import subprocess
from pathlib import Path

from .model import Role
from .places import REPOSITORY, TOOLS
from .rounds import Results

PYTHON = TOOLS / "plots" / "bin" / "python"


def file_name(suite_name: str) -> str:
    return f"{suite_name.replace('/', '-')}.svg"


def draw(results: Results, folder: Path) -> Path:
    """Returns the file written."""
    suite = results.suite
    where = f"\nCPUs {results.placement.microseconds:.2f} µs apart" if results.placement else ""
    plot = {
        "title": suite.title + where,
        "unit": f"{suite.columns[0].unit.symbol}, "
        f"{'higher' if suite.columns[0].unit.more_is_better else 'lower'} is better",
        "sizes": [column.size for column in suite.columns],
        "size_titles": [column.title for column in suite.columns],
        "lines": [
            {
                "name": each.name,
                "stands_out": each.role is Role.SUBJECT,
                "values": [cell.median for cell in results.row(each)],
            }
            for each in suite.contenders
        ],
    }
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / file_name(suite.name)
    command = [PYTHON, REPOSITORY / "bench" / "draw_plot.py", file]
    subprocess.run(command, input=json.dumps(plot), text=True, check=True)
    return file
