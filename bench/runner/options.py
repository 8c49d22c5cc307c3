"""Reads the options that bench/gpu and bench/modelled have in common."""

import argparse
from pathlib import Path

from .places import PLUGIN_FOLDER


def parse_options(program: str, description: str, statistic: str) -> argparse.Namespace:
    """`statistic` says which of the rounds' figures is shown, such as the median."""
    parser = argparse.ArgumentParser(prog=program, description=description)
    parser.add_argument("--rounds", type=int, default=3, help=f"take the {statistic} of so many (3)")
    parser.add_argument("--seconds", type=float, default=0.05, help="for each figure in a round (0.05)")
    parser.add_argument("--plugins", type=Path, default=PLUGIN_FOLDER, metavar="FOLDER", help="another build")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options
