"""Draws the plot that runner/plots.py describes on standard input, into the SVG file that is named."""

import json
import math
import sys

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

# The shapes tell the lines apart without their colours.
_MARKERS = "os^Dv"


def main() -> None:
    plot = json.load(sys.stdin)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for index, line in enumerate(plot["lines"]):
        axes.loglog(
            plot["sizes"],
            [math.nan if value is None else value for value in line["values"]],
            label=line["name"],
            marker=_MARKERS[index % len(_MARKERS)],
            markersize=4,
            linewidth=2.4 if line["stands_out"] else 1.2,
        )
    axes.set(title=plot["title"], xlabel="Message size", ylabel=plot["unit"])
    axes.set_xticks(plot["sizes"], plot["size_titles"], rotation=45)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.grid(linewidth=0.4)
    axes.legend()
    # Text stays text, which keeps the file small. With fixed ids and no date, equal figures give equal files.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "rsfab"}):
        figure.savefig(sys.argv[1], metadata={"Date": None})


if __name__ == "__main__":
    main()
