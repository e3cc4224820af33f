"""The layout in which the CPU's products read an encoded weight. It has the encoding's own bytes, in another order.

A *cell* is one block of each of `width` neighbouring rows. The block is cut into pieces: a word of four bytes of codes,
a float16, or one byte of any other field. The cell has the first piece of every row, then the second, and so on. A
vector load therefore gives each lane the same piece of a different row, and no sum has to cross lanes.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pir.weights.encodings import Encoding, Half, Plane, encoding_named, spread_at
from pir.weights.layout import Excerpt, Layout, aligned_empty
from pir.weights.paging import release

WORD = 4
PIECE_BYTES = 256 << 10
"""About how much is packed at a time."""


class Section(NamedTuple):
    """Some bytes of a block, which are cut into pieces of `piece` bytes."""

    start: int
    stop: int
    piece: int
    planes: tuple[Plane, Plane] | None = None
    """If their bits move: the plane of codes that they hold, as the encoding has it and as the cell has it."""


def _section_of(plane: Plane, count: int) -> Section | None:
    """In a cell, four neighbouring codes lie in the four bytes of a word, so that a shift and a mask give them all."""
    positions = plane.at(np.arange(count))
    start, stop = int(positions.min()) // 8, int(positions.max()) // 8 + 1
    if count % WORD or (stop - start) % WORD or 8 * (stop - start) != count * plane.width:
        return None
    fours = positions.reshape(-1, WORD) - 8 * start
    if (fours - fours[:, :1] == 8 * np.arange(WORD)).all() and (fours[:, 0] % (8 * WORD) < 8).all():
        return Section(start, stop, WORD)
    return Section(start, stop, WORD, (plane, spread_at(start, plane.width, WORD)))


def can_interleave(encoding: Encoding) -> bool:
    """Whether each plane of its codes fills some whole words."""
    return all(_section_of(plane, encoding.block) for plane in encoding.codes.planes)


def planes_in_cells(encoding: Encoding) -> tuple[Plane, ...]:
    """Where the codes' bits are in one row's pieces."""
    found = ((plane, _section_of(plane, encoding.block)) for plane in encoding.codes.planes)
    return tuple(section.planes[1] if section and section.planes else plane for plane, section in found)


@functools.cache
def sections(encoding: Encoding) -> list[Section]:
    found = [section for plane in encoding.codes.planes if (section := _section_of(plane, encoding.block))]
    found += [Section(x.offset, x.offset + 2, 2) for x in encoding.fields.values() if isinstance(x, Half)]
    edges = [0, *sorted(edge for section in found for edge in section[:2]), encoding.size]
    return found + [
        Section(start, stop, 1) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop
    ]


@functools.cache
def moves(source: Plane, target: Plane, start: int, stop: int) -> np.ndarray:
    """For each byte of a section and each of its values, the words that have those bits in their new places."""
    numbers, values = np.arange(8 * (stop - start) // source.width), np.arange(256)
    table = np.zeros((stop - start, 256, stop - start), np.uint8)
    for old, new in zip(source.at(numbers) - 8 * start, target.at(numbers) - 8 * start, strict=True):
        table[old // 8, :, new // 8] |= ((values >> old % 8 & (1 << source.width) - 1) << new % 8).astype(np.uint8)
    return table.view(np.uint32)


def _moved(section: Section, raw: np.ndarray, backwards: bool) -> np.ndarray:
    """The section's bytes, on the last axis, with their bits in the cell's order or back in the encoding's."""
    if section.planes is None:
        return raw
    old, new = reversed(section.planes) if backwards else section.planes
    parts = (np.take(table, raw[..., i], 0) for i, table in enumerate(moves(old, new, section.start, section.stop)))
    words: np.ndarray = functools.reduce(np.bitwise_or, parts)
    return words.view(np.uint8)


@dataclass(frozen=True)
class Interleaved(Layout):
    """The bytes of an encoded weight, of the shape [*batch, row, byte], stored as [*batch, panel, block, byte of the cell].

    A panel has `width` rows. Rows of zeros fill the last one.
    """

    kind = "interleaved"

    encoding: str
    width: int

    @property
    def shape(self) -> tuple[int, ...]:
        (*batch, rows, nbytes), size = self.excerpt.shape, encoding_named(self.encoding).size
        return (*batch, -(-rows // self.width), nbytes // size, size * self.width)

    def _parts(self, packed: np.ndarray, whole: np.ndarray) -> Iterator[tuple[Section, np.ndarray, np.ndarray]]:
        """Views of a section of a few panels: pieces as [panel, row, block, piece], and bytes as [panel, row, block, byte]."""
        encoding, width, matrices = encoding_named(self.encoding), self.width, self.excerpt.on(whole)
        *batch, rows, nbytes = matrices.shape
        full, step = rows // width, max(1, PIECE_BYTES // max(1, width * nbytes))
        spans = [(first, min(step, full - first), width) for first in range(0, full, step)]
        if rows % width:
            spans.append((full, 1, rows % width))
        for index, (first, panels, height) in itertools.product(np.ndindex(*batch), spans):
            cells = packed[index][first : first + panels]
            blocks = matrices[index][first * width :][: panels * height]
            blocks = blocks.reshape(panels, height, nbytes // encoding.size, encoding.size)
            for section in sections(encoding):
                start, stop, piece, _ = section
                pieces = cells[..., start * width : stop * width].view(f"u{piece}")
                pieces = pieces.reshape(*cells.shape[:2], (stop - start) // piece, width)
                yield section, pieces.transpose(0, 3, 1, 2)[:, :height], blocks[..., start:stop]
            release(blocks)

    def pack(self, whole: np.ndarray) -> np.ndarray:
        packed = aligned_empty(self.shape, whole.dtype)
        if self.excerpt.shape[-2] % self.width:
            packed[..., -1, :, :] = 0
        for section, pieces, raw in self._parts(packed, whole):
            raw = _moved(section, raw, False)
            pieces[...] = (raw if raw.strides[-1] == 1 else np.ascontiguousarray(raw)).view(pieces.dtype)
        return packed

    def unpack(self, packed: np.ndarray, whole: np.ndarray) -> None:
        for section, pieces, raw in self._parts(packed, whole):
            raw[...] = _moved(section, np.ascontiguousarray(pieces).view(np.uint8), True)

    def has_rows(self, table: Excerpt) -> bool:
        return table == self.excerpt and len(table.shape) == 2
