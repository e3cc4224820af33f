"""The encodings of weights in blocks. Each is one row of `ENCODINGS`, which says where a block's fields lie.

A row of weights is cut into blocks, and a block into runs that share a scale. Every encoding decodes, in float32, as

    scale(run) * codes[i] - least(run)        where scale = d * scales[run], and least = m * leasts[run]

and leaves out the factors that it lacks. Reading, writing, packing and each device's code all derive from the row.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pir.errors import InputError


@dataclass(frozen=True, eq=False)
class Plane:
    """Some neighbouring bits of each number of a field. They lie within one byte."""

    width: int
    at: Callable[[Any], Any]
    """Where number i has them, in bits from the start of the block. It uses only `+`, `*`, `//` and `%` with constants
    that are not negative, so i may be an int, an array, or an index in generated code."""


@dataclass(frozen=True, eq=False)
class Integers:
    """`count` numbers of up to 8 bits. A stored number n means `table[n]` if there is a table, and else `n - zero`."""

    count: int
    planes: tuple[Plane, ...]
    """From the low bits up."""
    zero: int = 0
    signed: bool = False
    """Whether a stored number is in two's complement."""
    table: tuple[float, ...] | None = None

    @property
    def bits(self) -> int:
        return sum(plane.width for plane in self.planes)

    @cached_property
    def meanings(self) -> np.ndarray:
        """What each stored number means, in float32."""
        stored = np.arange(1 << self.bits)
        if self.signed:
            stored = np.where(stored >> (self.bits - 1), stored - (1 << self.bits), stored)
        meanings = np.array(stored - self.zero if self.table is None else self.table, np.float32)
        meanings.flags.writeable = False
        return meanings

    def places(self, plane: Plane) -> tuple[np.ndarray, np.ndarray]:
        """The byte that has each number's part of the plane, and how far up in it the part lies."""
        positions = plane.at(np.arange(self.count))
        return positions // 8, (positions % 8).astype(np.uint8)

    def read(self, blocks: np.ndarray) -> np.ndarray:
        """The stored numbers of blocks of shape [..., size], as uint8 of shape [..., count]."""
        stored, low = np.zeros((*blocks.shape[:-1], self.count), np.uint8), 0
        for plane in self.planes:
            places, shifts = self.places(plane)
            part = np.take(blocks, places, -1)
            if plane.width < 8:
                part >>= shifts
                part &= (1 << plane.width) - 1
                part *= 1 << low
            stored |= part
            low += plane.width
        return stored

    def write(self, blocks: np.ndarray, stored: np.ndarray) -> None:
        """Sets the field's bits, which must be 0 so far. Negative numbers are written in two's complement."""
        stored, low = np.asarray(stored).astype(np.uint8, copy=False), 0
        for plane in self.planes:
            places, shifts = self.places(plane)
            part = (stored >> low) & ((1 << plane.width) - 1)
            for shift in np.unique(shifts):  # numbers with one shift are in different bytes
                blocks[..., places[shifts == shift]] |= part[..., shifts == shift] << shift
            low += plane.width

    def values(self, blocks: np.ndarray) -> np.ndarray:
        stored = self.read(blocks)
        if self.table is None and (not self.signed or self.bits == 8):
            return np.subtract(stored.view(np.int8) if self.signed else stored, self.zero, dtype=np.float32)
        return np.take(self.meanings, stored)


@dataclass(frozen=True, eq=False)
class Half:
    """One little-endian float16, `offset` bytes into the block."""

    offset: int
    count = 1
    bits = 16

    def read(self, blocks: np.ndarray) -> np.ndarray:
        """The numbers of blocks of shape [..., size], as float16 of shape [..., 1]."""
        return np.take(blocks, [self.offset, self.offset + 1], -1).view("<f2")

    def write(self, blocks: np.ndarray, stored: np.ndarray) -> None:
        halves = np.ascontiguousarray(stored, "<f2").reshape(*blocks.shape[:-1], 1)
        blocks[..., self.offset : self.offset + 2] = halves.view(np.uint8)

    def values(self, blocks: np.ndarray) -> np.ndarray:
        return self.read(blocks).astype(np.float32)


Field = Integers | Half


@dataclass(frozen=True, eq=False, repr=False)
class Encoding:
    name: str
    gguf: int
    """The number of the type in a GGUF file."""
    codes: Integers
    d: Field
    scales: Integers | None = None
    m: Field | None = None
    leasts: Integers | None = None
    adds: bool = False
    """Whether `m` is stored with the other sign, and so is added."""

    def __repr__(self) -> str:
        return f"<encoding {self.name}>"

    @cached_property
    def fields(self) -> Mapping[str, Field]:
        """Those that the encoding has, by name."""
        fields = {"codes": self.codes, "d": self.d, "scales": self.scales, "m": self.m, "leasts": self.leasts}
        return {name: field for name, field in fields.items() if field is not None}

    @property
    def block(self) -> int:
        """How many weights a block has."""
        return self.codes.count

    @cached_property
    def size(self) -> int:
        """How many bytes a block has."""
        return sum(field.count * field.bits for field in self.fields.values()) // 8

    @property
    def runs(self) -> int:
        """How many runs a block has."""
        return 1 if self.scales is None else self.scales.count

    @property
    def run(self) -> int:
        """How many weights a run has."""
        return self.block // self.runs

    def rule(self, value: Callable[[Field], Any]) -> Any:
        """The weights, given the float32 values of each field in any form that has `*`, `+` and `-`."""
        scale = value(self.d) if self.scales is None else value(self.d) * value(self.scales)
        scaled = scale * value(self.codes)
        if self.m is None:
            return scaled
        least = value(self.m) if self.leasts is None else value(self.m) * value(self.leasts)
        return scaled + least if self.adds else scaled - least

    def split(self, raw: np.ndarray) -> np.ndarray:
        """Rows of bytes, as blocks of shape [..., blocks, size]."""
        return raw.reshape(*raw.shape[:-1], raw.shape[-1] // self.size, self.size)

    def read(self, blocks: np.ndarray) -> dict[str, np.ndarray]:
        """What each field stores in blocks of shape [..., size]. Each array has the shape [..., count]."""
        return {name: field.read(blocks) for name, field in self.fields.items()}

    def write(self, **stored: np.ndarray) -> np.ndarray:
        """The blocks that `read` would give these arrays for."""
        blocks = np.zeros((*stored["codes"].shape[:-1], self.size), np.uint8)
        for name, field in self.fields.items():
            field.write(blocks, stored[name])
        return blocks

    def decode(self, raw: np.ndarray) -> np.ndarray:
        """Rows of bytes, as rows of float32 weights."""
        blocks = self.split(raw)

        def by_run(field: Field) -> np.ndarray:
            runs = min(field.count, self.runs)
            return field.values(blocks).reshape(*blocks.shape[:-1], runs, field.count // runs)

        with np.errstate(invalid="ignore", over="ignore"):
            weights: np.ndarray = self.rule(by_run)
        return weights.reshape(*raw.shape[:-1], blocks.shape[-2] * self.block)


def bytes_at(start: int) -> Plane:
    return Plane(8, lambda i: 8 * (start + i))


def spread_at(start: int, width: int, span: int = 32) -> Plane:
    """The lowest `width` bits of `span` bytes, then the bits above them, and so on; then the next `span` bytes."""
    parts = 8 // width
    return Plane(width, lambda i: 8 * (start + i // (parts * span) * span + i % span) + i // span % parts * width)


def nibbles_at(start: int, span: int = 16) -> Plane:
    return spread_at(start, 4, span)


def bits_at(start: int, width: int = 1) -> Plane:
    """One after another, from the low bits of each byte up."""
    return Plane(width, lambda i: 8 * start + width * i)


_K_SCALES = Integers(
    8, (Plane(4, lambda r: 8 * (4 + r + r // 4 * 4)), Plane(2, lambda r: 8 * (4 + r % 4) + 4 + r // 4 * 2))
)
_K_LEASTS = Integers(
    8, (Plane(4, lambda r: 8 * (8 + r) + r // 4 * 4), Plane(2, lambda r: 8 * (8 + r % 4) + 4 + r // 4 * 2))
)
"""Q4_K and Q5_K have sixteen numbers of 6 bits in the 12 bytes after `d` and `m`."""
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

ENCODINGS: dict[str, Encoding] = {
    row.name: row
    for row in (
        Encoding("q8_0", 8, Integers(32, (bytes_at(2),), signed=True), Half(0)),
        Encoding("q4_0", 2, Integers(32, (nibbles_at(2),), zero=8), Half(0)),
        Encoding("q4_1", 3, Integers(32, (nibbles_at(4),)), Half(0), m=Half(2), adds=True),
        Encoding("q5_0", 6, Integers(32, (nibbles_at(6), bits_at(2)), zero=16), Half(0)),
        Encoding("q5_1", 7, Integers(32, (nibbles_at(8), bits_at(4))), Half(0), m=Half(2), adds=True),
        Encoding("q4_k", 12, Integers(256, (nibbles_at(16, 32),)), Half(0), _K_SCALES, Half(2), _K_LEASTS),
        Encoding(
            "q5_k", 13, Integers(256, (nibbles_at(48, 32), spread_at(16, 1))), Half(0), _K_SCALES, Half(2), _K_LEASTS
        ),
        Encoding(
            "q6_k",
            14,
            Integers(256, (nibbles_at(0, 64), spread_at(128, 2)), zero=32),
            Half(208),
            Integers(16, (bytes_at(192),), signed=True),
        ),
        Encoding("iq4_nl", 20, Integers(32, (nibbles_at(2),), table=_NONLINEAR), Half(0)),
    )
}


def encoding_named(name: str) -> Encoding:
    if not isinstance(name, str) or name not in ENCODINGS:
        raise InputError(f"there is no encoding named {name!r}; pir has {', '.join(ENCODINGS)}")
    return ENCODINGS[name]
