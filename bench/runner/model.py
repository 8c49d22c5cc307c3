"""What a suite is made of. The suites themselves are in suites.py."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from .mpi import IntelMpi, OpenMpi
from .programs import FABRIC, Program


class Role(Enum):
    SUBJECT = auto()
    PEER = auto()
    # Shown for scale, and never the one to beat.
    FLOOR = auto()
    # Of interest, but neither judged nor the one to beat.
    BYSTANDER = auto()


@dataclass(frozen=True)
class Contender:
    name: str
    role: Role
    program: Program = FABRIC
    environment: Mapping[str, str] = field(default_factory=dict)
    # Without these files the contender is skipped.
    needs: tuple[Path, ...] = ()
    # The path on which rsfab's stats lines must account for every message.
    stats_path: str | None = None
    # What starts the program, unless it starts its own processes.
    mpi: OpenMpi | IntelMpi | None = None


@dataclass(frozen=True)
class Unit:
    symbol: str
    more_is_better: bool

    def advantage(self, ours: float, theirs: float) -> float:
        """How many times better `ours` is."""
        return ours / theirs if self.more_is_better else theirs / ours


@dataclass(frozen=True)
class Ratio:
    """A target: at least this many times better than the best peer."""

    least: float


@dataclass(frozen=True)
class Ceiling:
    """A target: below this figure, whatever the peers do."""

    limit: float


@dataclass(frozen=True)
class Growth:
    """A target: at most this many times the subject's own figure in another column."""

    base: "Column"
    most: float


@dataclass(frozen=True)
class Column:
    name: str
    title: str
    unit: Unit
    arguments: str
    target: Ratio | Ceiling | Growth | None = None
    # Of the packets between two hosts. None keeps both processes on one.
    loss_percent: float | None = None
    # Only MPI runs more than two.
    ranks: int = 2
    # In bytes, for a column that is one step of a sweep.
    size: int | None = None


@dataclass(frozen=True)
class Suite:
    # Like a path: any leading part of it selects the suite too.
    name: str
    title: str
    contenders: tuple[Contender, ...]
    columns: tuple[Column, ...]
    rounds: int = 9
    by_default: bool = True
    # Multiplies the time that each run is given.
    time_factor: float = 1
    # Whether one launch takes all of a contender's columns, where start-up would outlast the measurements.
    together: bool = False

    @property
    def selectors(self) -> list[str]:
        parts = self.name.split("/")
        return ["/".join(parts[: count + 1]) for count in range(len(parts))]

    @property
    def is_sweep(self) -> bool:
        return all(column.size for column in self.columns)
