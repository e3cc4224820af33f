"""Where the time of a run went: what `Executable.profile` gives, and its text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from pir.base.units import format_rate, format_seconds
from pir.errors import Place
from pir.executor.artifact import Label

CONTROL = "scalars and control"


@dataclass(frozen=True)
class OpTime:
    """One kernel, or one loop, with its totals for a run."""

    name: str
    kind: str
    seconds: float
    calls: int
    """For a loop, its trips."""
    operations: int = 0
    """A product's multiplications and additions."""
    nbytes: int = 0
    """The operands and the results; 0 for an op that need not touch all of them."""
    shapes: tuple[tuple[int, ...], ...] = ()
    """In the last call: those of a product's first two operands, or else that of the result."""
    members: tuple[Label, ...] = field(default=(), repr=False)

    @property
    def place(self) -> str:
        return show_places([member.place for member in self.members])

    @property
    def rates(self) -> str:
        amounts = (self.operations, "op"), (self.nbytes, "B")
        return ", ".join(format_rate(n / self.seconds, unit) for n, unit in amounts if n and self.seconds)

    @property
    def sizes(self) -> str:
        return " by ".join("x".join(map(str, shape)) for shape in self.shapes)


@dataclass(frozen=True)
class NotNative:
    """An op that the interpreter runs at level 2."""

    name: str
    reason: str
    members: tuple[Label, ...] = field(default=(), repr=False)

    @property
    def place(self) -> str:
        return show_places([member.place for member in self.members])


@dataclass(frozen=True)
class MapForm:
    """How the lanes of a `vmap`, or the trips of a `prange` loop, run."""

    name: str
    place: str
    form: str
    reasons: tuple[str, ...]
    """Why not in each other way that was tried, as in "threads: it may end early"."""


@dataclass(frozen=True, repr=False)
class Profile:
    """Where the time of a run went. `Executable.profile` gives one, and `print` shows it as a table."""

    ops: list[OpTime]
    """The slowest first. They add up to `seconds`: a loop's entry has only its scalars, views and loop values."""
    loops: list[OpTime]
    """Each with all that is inside it."""
    not_native: list[NotNative]
    maps: Sequence[MapForm] = ()

    @property
    def seconds(self) -> float:
        """The time of all the kernels in one run."""
        return sum(op.seconds for op in self.ops)

    @property
    def kinds(self) -> list[OpTime]:
        """The totals for each kind of op, the slowest first. A fused op is of the kind of its heaviest member."""
        groups: dict[str, list[OpTime]] = {}
        for op in self.ops:
            groups.setdefault(op.kind, []).append(op)
        totals = [
            OpTime(
                kind,
                kind,
                sum(op.seconds for op in ops),
                sum(op.calls for op in ops),
                sum(op.operations for op in ops),
                sum(op.nbytes for op in ops) * all(op.nbytes for op in ops),
            )
            for kind, ops in groups.items()
        ]
        return sorted(totals, key=lambda row: -row.seconds)

    def __repr__(self) -> str:
        return self.table()

    def table(self, rows: int = 10) -> str:
        """As `pir-run --profile` prints it, with at most so many `rows` in each part."""
        return "\n".join(self._lines(rows))

    def _lines(self, most: int) -> Iterator[str]:
        whole = self.seconds or 1

        def line(row: OpTime, *notes: str) -> str:
            figures = f"{row.seconds / whole:6.1%} {format_seconds(row.seconds):>10} {row.calls:>9,}x"
            place = f" at {row.place}" * bool(row.members)
            return f"  {figures}  " + "; ".join(filter(None, (row.name + place, *notes)))

        parts = {
            f"time per kind, of {format_seconds(self.seconds)}": [line(row, row.rates) for row in self.kinds],
            "time per op": [line(row, row.sizes, row.rates) for row in self.ops],
            "loops, with their trips": [line(row) for row in self.loops],
            "maps and parallel loops": [
                f"  {row.name} at {row.place}: {row.form}" + "".join(f"\n    not {why}" for why in row.reasons)
                for row in self.maps
            ],
            "not native code": [f"  {row.name} at {row.place} {row.reason}" for row in self.not_native],
        }
        for index, (title, lines) in enumerate(parts.items()):
            if lines:
                yield "\n" * bool(index) + f"{title}:"
                yield from lines[:most]
            if len(lines) > most:
                yield f"  and {len(lines) - most:,} more"


def show_place(place: Place) -> str:
    if place.node:
        return f"node {place.node}"
    return f"{PurePath(place.file).name}:{place.line}" if place.line else PurePath(place.file).name or "?"


def show_places(places: Sequence[Place]) -> str:
    """The lines or the nodes of the members of a fused op."""
    if len({place.file for place in places}) == 1 and all(place.line and not place.node for place in places):
        first, last = min(places, key=lambda place: place.line), max(place.line for place in places)
        return show_place(first) + f"-{last}" * (last > first.line)
    names = list(dict.fromkeys(map(show_place, places)))
    return "".join(names[:1]) + f" and {len(names) - 1} more" * (len(names) > 1)
