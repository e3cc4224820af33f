"""The tables that the runtime reads to check a program's inputs and to hand its outputs over. Every host has the same."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import sizeof
from typing import NamedTuple

from pir.executor.abi import ANY_SIZE, WORD, Place, PortRow, Program, SendRow
from pir.executor.artifact import Artifact, InFrame

Size = int | str | None


class PortTable(NamedTuple):
    program: Program
    """With its numbers. The host fills in the addresses."""
    ports: bytes
    sends: bytes
    values: list[InFrame]
    """That of each row."""


class _Row(NamedTuple):
    value: InFrame
    shape: Sequence[Size]
    origin: int


def _of_any_size(value: InFrame, origin: int) -> _Row:
    return _Row(value, [None] * (value.rank or 0), origin)


def port_table(artifact: Artifact) -> PortTable:
    code = artifact.code
    assert code and code.main
    main, end = code.main, code.frame_words

    rows = [
        _Row(x, port.shape or (), origin) for x, (port, _, origin) in zip(main.inputs, artifact.inputs, strict=True)
    ]
    rows += [_of_any_size(x, 0) for _, x in main.weights]
    inputs = len(rows)
    rows += [_of_any_size(x, origin) for x, (_, _, origin) in zip(main.outputs, artifact.outputs, strict=True)]
    sends = []
    for send in code.sends:
        sends.append(bytes(SendRow(len(rows), len(send.parts), send.site, len(send.reply_parts))))
        rows += map(_of_any_size, send.parts, send.origins)
        if send.reply:
            rows += map(_of_any_size, send.reply_parts, send.reply.origins)

    places: dict[int, int] = {}
    for number, output in artifact.written.items():
        places[number] = places[inputs + output] = end
        end += sizeof(Place) // WORD + 2 * len(rows[number].shape)

    names: dict[str, int] = {}

    def encoded(size: Size) -> bytes:
        if isinstance(size, str):
            size = ANY_SIZE - 1 - names.setdefault(size, len(names))
        return (ANY_SIZE if size is None else size).to_bytes(WORD, "little", signed=True)

    table, sizes = list[bytes](), list[bytes]()
    for number, (value, shape, origin) in enumerate(rows):
        to_sizes = (len(rows) - number) * sizeof(PortRow) // WORD + len(sizes)
        row = PortRow(value.descriptor, places.get(number, 0), len(shape), value.dtype.itemsize, origin, to_sizes)
        row.any_strides = number in main.strided
        table.append(bytes(row))
        sizes += map(encoded, shape)

    program = Program(
        frame_words=end + len(names),
        inputs=inputs,
        outputs=len(main.outputs),
        names=end,
        name_count=len(names),
        writes_in_place=bool(places),
    )
    return PortTable(program, b"".join(table + sizes), b"".join(sends), [row.value for row in rows])
