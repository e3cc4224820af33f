"""Reads protobuf's wire format into dataclasses, and leaves large byte strings in the file.

Protobuf's own parser copies every weight into its message, and the `onnx` package takes longer to import than
most models take to load, and adds 21 MiB to the process.
So this reader notes only where a tensor's bytes are, and they are read once, when needed.
"""

from __future__ import annotations

import dataclasses
import functools
import mmap
import struct
import sys
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from pir.errors import LoadError
from pir.formats.onnx.limits import check_nesting
from pir.weights.mapped import WeightsFile

T = TypeVar("T")
VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
OWN_PAGES = 128 << 10


class Source(NamedTuple):
    """The bytes of a message, and the file that they map, if any."""

    data: bytes | mmap.mmap
    file: BinaryIO | None = None

    @property
    def whole(self) -> Span:
        return Span(self, 0, len(self.data))


class Span(NamedTuple):
    """A stretch of a source that has not been read."""

    source: Source
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def read(self) -> bytes:
        return self.source.data[self.start : self.stop]

    def read_into(self, target: np.ndarray) -> None:
        """Fills a vector of bytes. It reads the file itself, as pages read through the map would stay resident."""
        if self.source.file is None:
            target[:] = np.frombuffer(self.source.data, np.uint8, self.size, self.start)
            return
        self.source.file.seek(self.start)
        if self.source.file.readinto(target) != self.size:  # type: ignore[attr-defined]
            raise damaged("the file became shorter while it was read")


def damaged(problem: str) -> LoadError:
    return LoadError(f"this is not an ONNX model, or it is truncated or damaged: {problem}")


def one(number: int, kind: Any, default: Any = None) -> Any:
    """Declares a field. `kind` is int, float, str, Span, or a function that gives a message's class."""
    return dataclasses.field(default=default, metadata={"wire": (number, kind, False)})


def many(number: int, kind: Any) -> Any:
    """Declares a repeated field. Numbers are collected as the `Span`s that hold them, packed or not."""
    return dataclasses.field(default_factory=list, metadata={"wire": (number, kind, True)})


@functools.cache
def _layout(cls: Any) -> dict[int, tuple[str, Any, bool]]:
    entries: list[Any] = [(field.name, *field.metadata["wire"]) for field in dataclasses.fields(cls) if field.metadata]
    return {number: (name, kind if isinstance(kind, type) else kind(), many) for name, number, kind, many in entries}


def _varint(data: bytes | mmap.mmap, at: int, stop: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        if at >= stop:
            break
        byte, at = data[at], at + 1
        number |= (byte & 127) << shift
        if byte < 128:
            return (number + 2**63) % 2**64 - 2**63, at
    raise damaged(f"the number that ends at byte {at} is incomplete")


def decode(cls: Callable[[], T], span: Span) -> T:
    """The message in `span`. Fields that `cls` does not declare are skipped, and a field `spans` gets its bytes.

    Short messages with the same bytes are one object, if their class says that they are `shareable`.
    """
    source, data = span.source, span.source.data
    shared: dict[tuple[type, bytes], Any] = {}

    def read(message: Any, at: int, stop: int, depth: int) -> Any:
        """Adds to `message`, which may have had a first piece."""
        check_nesting(depth // 3 - 2)  # a subgraph is three messages deep: a node, its attribute, and the graph
        layout = _layout(message.__class__)
        if hasattr(message, "spans"):
            message.spans.append(Span(source, at, stop))
        while at < stop:
            tag, start = (data[at], at + 1) if data[at] < 128 else _varint(data, at, stop)
            form = tag & 7
            if tag < 8 or form not in (VARINT, FIXED64, BYTES, FIXED32):
                raise damaged(f"byte {at} does not start a field")
            if form in (FIXED32, FIXED64):
                at = start + (4 if form == FIXED32 else 8)
            else:
                value, at = (
                    (data[start], start + 1) if start < stop and data[start] < 128 else _varint(data, start, stop)
                )
                if form == BYTES:
                    start, at = at, at + value
            if not start <= at <= stop:
                raise damaged(f"the field at byte {start} needs {at - start:,} bytes, and {stop - start:,} are left")
            if (field := layout.get(tag >> 3)) is None:
                continue
            name, kind, repeated = field
            item: Any
            if kind is Span and (repeated or form == BYTES):
                item = Span(source, start, at)
            elif form != (VARINT if kind is int else FIXED32 if kind is float else BYTES):
                raise damaged(f"the field at byte {start} is of the wrong kind")
            elif kind is str:
                item = data[start:at].decode(errors="replace")
            elif kind is int:
                item = value
            elif kind is float:
                (item,) = struct.unpack("<f", data[start:at])
            elif not repeated:
                item = read(getattr(message, name) or kind(), start, at, depth + 1)
            elif at - start > 64 or not hasattr(kind, "shareable"):
                item = read(kind(), start, at, depth + 1)
            elif (item := shared.get(key := (kind, data[start:at]))) is None:
                if (item := read(kind(), start, at, depth + 1)).shareable:
                    shared[key] = item
            if repeated:
                getattr(message, name).append(item)
            else:
                setattr(message, name, item)
        return message

    return read(cls(), span.start, span.stop, 0)


def encoded(number: int, value: int | bytes) -> bytes:
    """One field."""
    if isinstance(value, int):
        return _varint_bytes(number << 3 | VARINT) + _varint_bytes(value)
    return _varint_bytes(number << 3 | BYTES) + _varint_bytes(len(value)) + value


def _varint_bytes(number: int) -> bytes:
    digits = [number >> shift & 127 for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([*(digit | 128 for digit in digits[:-1]), digits[-1]])


def replaced(span: Span, changes: dict[tuple[int, int], bytes]) -> bytes:
    """A message that has been decoded, with other bytes for the messages within it that start and stop as given."""
    data, pending = span.source.data, sorted(changes, reverse=True)

    def rewritten(at: int, stop: int) -> bytes:
        if pending and pending[-1] == (at, stop):
            return changes[pending.pop()]
        parts, copied = [], at
        while pending and pending[-1][1] <= stop:
            field, (tag, start) = at, _varint(data, at, stop)
            if tag & 7 in (FIXED32, FIXED64):
                at = start + (4 if tag & 7 == FIXED32 else 8)
                continue
            size, start = _varint(data, start, stop)
            at = start + size if tag & 7 == BYTES else start
            if pending[-1][1] <= at:
                parts += [data[copied:field], encoded(tag >> 3, rewritten(start, at))]
                copied = at
        return b"".join([*parts, data[copied:stop]])

    return rewritten(span.start, span.stop)


def integers(spans: list[Span]) -> list[int]:
    """The numbers of a repeated integer field."""
    numbers = []
    for source, at, stop in spans:
        while at < stop:
            number, at = _varint(source.data, at, stop)
            numbers.append(number)
    return numbers


def integer_array(spans: list[Span], dtype: Any) -> np.ndarray:
    """The same numbers, cut to the width of `dtype`. Some converters store large float16 weights this way."""
    if len(spans) != 1 or spans[0].size < 256:
        return np.array(integers(spans), np.int64).astype(dtype)
    (source, at, stop), parts = spans[0], []
    while at < stop:
        piece = np.empty(min(stop - at, 1 << 16), np.uint8)
        Span(source, at, at + piece.size).read_into(piece)
        ends = np.flatnonzero(piece < 128) + 1
        lengths = np.diff(ends, prepend=0)
        if not ends.size or lengths.max() > 10:
            raise damaged(f"a number after byte {at} is incomplete")
        shifts = 7 * (np.arange(ends[-1]) - np.repeat(ends - lengths, lengths))
        parts.append(
            np.add.reduceat((piece[: ends[-1]] & 127).astype(np.int64) << shifts, ends - lengths).astype(dtype)
        )
        at += int(ends[-1])
    return np.concatenate(parts)


def fixed(spans: list[Span], dtype: Any) -> np.ndarray:
    """The numbers of a field that stores them at a fixed width: in one aligned array, or where they lie in a large file."""
    dtype, size = np.dtype(dtype), sum(span.size for span in spans)
    if size % dtype.itemsize:
        raise damaged(f"{size} bytes are not a whole number of {dtype} elements")
    if len(spans) > 1:
        return np.frombuffer(b"".join(span.read() for span in spans), dtype)
    if spans and isinstance(mapped := spans[0].source.data, WeightsFile):
        if (view := mapped.large_tensor(spans[0].start, [size // dtype.itemsize], dtype)) is not None:
            return view
    storage = _allocated(size)
    for span in spans:
        span.read_into(storage)
    return storage.view(dtype)


def _allocated(size: int) -> np.ndarray:
    """Bytes that start on a cache line. Many get pages of their own, which go back to the system when they are freed."""
    if size < OWN_PAGES:
        storage = np.empty(size + 64, np.uint8)
        return storage[-storage.ctypes.data % 64 :][:size]
    try:
        if sys.platform == "win32":
            pages = mmap.mmap(-1, size)
        else:  # to fault all pages in at once takes two thirds of the time
            pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0))
    except OSError:
        raise MemoryError from None
    return np.frombuffer(pages, np.uint8)
