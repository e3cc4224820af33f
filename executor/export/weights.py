"""A library's weights, one after another, in the layouts that its code reads; and then its metadata and its files."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from ctypes import sizeof
from pathlib import Path
from typing import BinaryIO

import xxhash

from pir.base.ownership import ALIGNMENT
from pir.executor.artifact import Literal
from pir.executor.attachments import Attachments
from pir.executor.compile.cpu.hosts.c_records import WEIGHTS_MAGIC, WeightsHead
from pir.weights.layout import Layout
from pir.weights.paging import row_major_bytes
from pir.weights.table import Weight, WeightTable

MOST_EMBEDDED = 32 << 10
"""Up to this many bytes are in the library itself."""


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


class WeightsImage:
    """`weights` are the program's, and `made` are those that the compiler computed."""

    def __init__(
        self, literals: Iterable[Literal], weights: WeightTable, made: Sequence[Weight], attachments: Attachments
    ) -> None:
        self._weights, self._made, self._attachments = weights, made, attachments
        self._starts: dict[tuple[Weight, Layout | None], int] = {}
        self.nbytes = _aligned(sizeof(WeightsHead))
        for weight, layout in dict.fromkeys(map(self._form, literals)):
            self._starts[weight, layout] = self.nbytes
            nbytes = math.prod(layout.shape) * layout.dtype(weight.dtype).itemsize if layout else weight.nbytes
            self.nbytes += _aligned(nbytes)
        self.metadata_start = self._add_room(len(attachments.json()))
        self.file_starts = {name: self._add_room(size) for name, size in attachments.sizes().items()}
        self.is_embedded = self.nbytes - _aligned(sizeof(WeightsHead)) <= MOST_EMBEDDED
        contents = [(weight.digest, layout) for weight, layout in self._starts]
        attached = [(start, xxhash.xxh3_128_digest(content)) for start, content in self._attached()]
        self.head = WEIGHTS_MAGIC + xxhash.xxh3_128_digest(repr((contents, attached)).encode())

    def _add_room(self, nbytes: int) -> int:
        """For a text or a file, and a zero after it. Gives its start."""
        start, self.nbytes = self.nbytes, self.nbytes + _aligned(nbytes + 1)
        return start

    def _attached(self) -> Iterator[tuple[int, bytes]]:
        yield self.metadata_start, self._attachments.json()
        for name, start in self.file_starts.items():
            yield start, self._attachments[name]

    def _form(self, literal: Literal) -> tuple[Weight, Layout | None]:
        source = literal.source
        weight = self._made[source] if isinstance(source, int) else self._weights.entries[source].weight
        return weight, literal.form

    def start_of(self, literal: Literal) -> int:
        """Where its first element is."""
        weight, layout = form = self._form(literal)
        skipped = 0 if isinstance(literal.layout, Layout) else literal.layout.offset
        return self._starts[form] + skipped * weight.dtype.itemsize

    def _write(self, file: BinaryIO) -> None:
        """One weight at a time, so that only one more is in memory."""
        file.write(self.head)
        for (weight, layout), start in self._starts.items():
            if layout in weight.forms:
                array = weight.forms[layout]
            else:
                array = layout.pack(weight.array()) if layout else weight.array()
            file.write(bytes(start - file.tell()))
            file.writelines(row_major_bytes(array))
        for start, content in self._attached():
            file.write(bytes(start - file.tell()))
            file.write(content)
        file.write(bytes(self.nbytes - file.tell()))

    def contents(self) -> bytes:
        self._write(file := io.BytesIO())
        return file.getvalue()

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            self._write(file)
            file.flush()
            os.fsync(file.fileno())
