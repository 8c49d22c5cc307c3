"""Defines the parts of a suite. The suites themselves are in suites.py and ethernet.py."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from .hosts import Network
from .mpi import Hydra, OpenMpi
from .programs import FABRIC, Program


class Role(Enum):
    """What a contender is in a suite for."""

    # This is rsfab, whose figures are judged.
    SUBJECT = auto()
    # The subject is judged against the best of these.
    RIVAL = auto()
    # This is the hardware with no protocol. It is shown for scale, and nobody is judged against it.
    FLOOR = auto()
    # This is another way to run rsfab. It is shown, but not judged.
    BYSTANDER = auto()


@dataclass(frozen=True)
class Contender:
    """A row of a table: a program, and the settings that confine it to one transport."""

    name: str
    role: Role
    program: Program = FABRIC
    environment: Mapping[str, str] = field(default_factory=dict)
    # Without these files the contender is skipped.
    needs: tuple[Path, ...] = ()
    # rsfab's stats lines must account for every message on this path. It is None for all but rsfab.
    stats_path: str | None = None
    # This MPI launches the program. With None, the program starts its own processes.
    mpi: OpenMpi | Hydra | None = None
    # The program gets these after those of the column.
    arguments: tuple[str, ...] = ()


@dataclass(frozen=True)
class Unit:
    symbol: str
    more_is_better: bool

    def advantage(self, ours: float, theirs: float) -> float:
        """Returns how many times better `ours` is."""
        if ours == theirs:
            return 1
        dividend, divisor = (ours, theirs) if self.more_is_better else (theirs, ours)
        return dividend / divisor if divisor else math.inf


MILLISECONDS = Unit("ms", more_is_better=False)
MICROSECONDS = Unit("us", more_is_better=False)
NANOSECONDS = Unit("ns", more_is_better=False)
MESSAGE_RATE = Unit("M/s", more_is_better=True)
BANDWIDTH = Unit("GB/s", more_is_better=True)
GOODPUT = Unit("MB/s", more_is_better=True)
MEMORY = Unit("MiB", more_is_better=False)
BYTES = Unit("B", more_is_better=False)
PER_CENT = Unit("%", more_is_better=False)
SHARE = Unit("%", more_is_better=True)


@dataclass(frozen=True)
class Ratio:
    """A target: at least this many times better than the best rival."""

    least: float


@dataclass(frozen=True)
class Ceiling:
    """A target: below this figure, whatever the rivals do."""

    limit: float


@dataclass(frozen=True)
class Growth:
    """A target: at most this many times the subject's own figure in another column."""

    base: "Column"
    most: float


@dataclass(frozen=True)
class Gain:
    """A target: at least this many times the subject's own figure in another column."""

    base: "Column"
    least: float


@dataclass(frozen=True)
class Band:
    """A target: between these two figures, whatever the rivals do."""

    low: float
    high: float


@dataclass(frozen=True)
class Column:
    """One measurement, which the benchmark program takes when it is given `arguments`."""

    name: str
    title: str
    unit: Unit
    arguments: str
    target: Ratio | Ceiling | Growth | Gain | Band | None = None
    # None keeps the processes on one host.
    network: Network | None = None
    # Where `arguments` give several figures, this names the column's. Columns that differ only here share a run.
    figure: str | None = None
    # An MPI launches this many.
    ranks: int = 2
    # A column that is one step of a sweep has its message size here, in bytes.
    size: int | None = None


@dataclass(frozen=True)
class Suite:
    """A table: every contender is measured in every column, once in each round."""

    # The name has parts like a file's path, and any leading part selects the suite too.
    name: str
    title: str
    contenders: tuple[Contender, ...]
    columns: tuple[Column, ...]
    rounds: int = 9
    by_default: bool = True
    # This multiplies the time that each run is given.
    time_factor: float = 1
    # If set, one launch takes all of a contender's columns, because start-up would outlast the measurements.
    together: bool = False

    @property
    def selectors(self) -> list[str]:
        parts = self.name.split("/")
        return ["/".join(parts[: count + 1]) for count in range(len(parts))]

    @property
    def is_sweep(self) -> bool:
        return all(column.size for column in self.columns)
