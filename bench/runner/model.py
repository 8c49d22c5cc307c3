"""What a suite is made of. The suites themselves are in suites.py."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from .programs import FABRIC, Program


class Role(Enum):
    SUBJECT = auto()
    PEER = auto()
    # Shown for scale, and never the one to beat.
    FLOOR = auto()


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
class Column:
    name: str
    title: str
    unit: Unit
    arguments: str
    target: Ratio | Ceiling | None = None
    # Of the packets between two hosts. None keeps both processes on one.
    loss_percent: float | None = None


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    contenders: tuple[Contender, ...]
    columns: tuple[Column, ...]
    rounds: int = 9
    by_default: bool = False
    # Multiplies the time that each run is given.
    time_factor: float = 1
