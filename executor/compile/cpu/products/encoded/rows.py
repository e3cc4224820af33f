"""Moves single rows of an encoded weight: into cells, and out of them as float32."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pir.dialects.quantised import U8
from pir.dialects.sizes import Spec, is_
from pir.dialects.types import I32, I64
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Operand, Tensor
from pir.executor.compile.cpu.kernels.decoding import meaning
from pir.executor.compile.cpu.kernels.indexing import bad_index_report, checked_index, fail_on_bad_index
from pir.executor.compile.cpu.kernels.loops import Stream, ceil_div, each_index
from pir.executor.compile.cpu.kernels.nests import stream_of
from pir.executor.compile.cpu.kernels.scalar import Lanes
from pir.executor.compile.cpu.llvm.code import Function, Int, Val
from pir.executor.compile.cpu.products.byte_dots import as_lanes
from pir.executor.compile.cpu.products.encoded.cells import EncodedCells, encoded_cells
from pir.executor.compile.cpu.products.panels import Scratch
from pir.weights.encodings import Encoding
from pir.weights.interleaved import WORD, Interleaved, Section, moves, sections


def _adjacent(scratch: Scratch, x: Tensor) -> Tensor:
    return x if is_(x.strides[-1], 1) else scratch.padded(x, x.shape)


def _interleave_block(cells: EncodedCells, block: Val, cell: Val, column: Int) -> None:
    """Copies one block, as the file has it, into a column of a cell."""
    f = block.f

    def piece(section: Section, offset: Int) -> Val:
        if section.planes is None:
            return as_lanes(f.load(block.at(offset, 1), U8, section.piece), np.dtype(f"i{section.piece}"))
        table, size = (
            f.data(moves(*section.planes, section.start, section.stop).tobytes()),
            section.stop - section.start,
        )
        bytes_ = (f.coerced(f.load(block.at(section.start + i, 1), U8), I64) + 256 * i for i in range(size))
        parts = (f.load(table.at(byte * size + offset - section.start, 1), I32) for byte in bytes_)
        return functools.reduce(lambda x, y: x | y, parts)

    def move(section: Section, offset: Int) -> None:
        f.store(cell.at(offset * cells.width + column * section.piece, 1), piece(section, offset))

    for section in sections(cells.encoding):
        f.loop(section.start, section.stop, functools.partial(move, section), step=section.piece)


def interleaved(scratch: Scratch, encoding: Encoding, matrix: Tensor) -> Tensor:
    """A copy in cells. The last row also fills the rest of the last panel."""
    e, cells, matrix = scratch.e, encoded_cells(encoding), _adjacent(scratch, matrix)
    panels, count = ceil_div(matrix.shape[0], cells.width), matrix.shape[1] // encoding.size
    out = scratch.own(e.allocate(Spec((panels, count, cells.nbytes), U8), None))

    def kernel(f: Function, arguments: Sequence[Val], first: Val, end: Val) -> None:
        source, out, rows, stride, count = arguments

        def one_row(row: Val) -> None:
            line, panel = (
                source.at(f.min(row, rows - 1) * stride, 1),
                out.at(row // cells.width * count * cells.nbytes, 1),
            )

            def one_block(i: Val) -> None:
                _interleave_block(
                    cells, line.at(i * encoding.size, 1), panel.at(i * cells.nbytes, 1), row % cells.width
                )

            f.loop(0, count, one_block)

        f.loop(f.value(first * cells.width), f.value(end * cells.width), one_row)

    arguments = [matrix.data, out.data, *map(e.f.value, (matrix.shape[0], matrix.strides[0], count))]
    e.launch(("interleave", cells), arguments, kernel, panels, panels * count * (cells.nbytes // 2))
    return out


def _decode_block(cells: EncodedCells, cell: Val, column: Int, out: Val) -> None:
    """With the very operations of `Encoding.rule`, and so with its bits."""
    f, s = cell.f, Lanes(cell.f, WORD)
    word_at = functools.cache(lambda word: cells.word(cell, 0, word, column, 1))
    for run in range(cells.terms // cells.run):
        scale, _, least = cells.scaling(None, cell, 0, run, column, 1)
        for step in range(run * cells.run_steps, (run + 1) * cells.run_steps):
            stored = s.cast(as_lanes(cells.codes.stored(step, word_at), U8), I32)
            x = s.op("mul", scale, meaning(cells.encoding.codes, stored))
            f.store(out.at(WORD * step, 4), x if least is None else s.op("sub", x, least))


class _Lookup(NamedTuple):
    table: Val
    rows: Val
    stride: Val
    """From one row to the next, if the table is not in cells."""
    blocks: Val
    ids: Stream
    sizes: Sequence[Val]
    out: Val
    report: Val


def look_up(e: Emitter, encoding: Encoding, table: Tensor, ids: Operand, out: Tensor) -> None:
    """Decodes the rows that `ids` picks into the row-major `out`."""
    cells, (rows, nbytes), shape = encoded_cells(encoding), table.shape, out.shape[:-1]
    layout = next((x for x in table.layouts if isinstance(x, Interleaved) and x.encoding == encoding.name), None)

    def kernel(f: Function, given: _Lookup, first: Val, end: Val) -> None:
        own = f.alloca(cells.nbytes)

        def one_row(index: list[Int], flat: Int) -> None:
            row = checked_index(given.ids.moved(index).load(), given.rows, given.report)

            def one_block(i: Val) -> None:
                target = given.out.at((flat * given.blocks + i) * encoding.block, 4)
                if layout:
                    cell = given.table.at((row // cells.width * given.blocks + i) * cells.nbytes, 1)
                    _decode_block(cells, cell, row % cells.width, target)
                else:
                    _interleave_block(cells, given.table.at(row * given.stride + i * encoding.size, 1), own, 0)
                    _decode_block(cells, own, 0, target)

            f.loop(0, given.blocks, one_block)

        each_index(f, first, end, given.sizes, one_row)

    with Scratch(e) as scratch:
        table = e.packed(table, layout) if layout else _adjacent(scratch, table)
        numbers = map(e.f.value, (rows, table.strides[0], nbytes // encoding.size))
        picks, sizes, report = stream_of(e, ids, shape).general(-1), [*map(e.f.value, shape)], bad_index_report(e)
        arguments = _Lookup._make((table.data, *numbers, picks, sizes, out.data, report))
        count = e.product(shape)
        e.launch(("encoded rows", cells, layout is None), arguments, kernel, count, count * (out.shape[-1] + 8))
        fail_on_bad_index(e, report)
