"""The tables and the texts from which a library's host learns of its program: see `hosts/c_records.py`."""

from __future__ import annotations

import re
import struct
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from ctypes import Structure, sizeof

from pir.base.dtypes import TABLE
from pir.base.ports import Port, show_shape
from pir.errors import RunError, describe
from pir.executor.abi import DETAIL_WORDS, FOREVER, WORD, Program
from pir.executor.artifact import Artifact, ErrorSite, InFrame, filled
from pir.executor.compile.cpu.hosts.c_errors import LISTED
from pir.executor.compile.cpu.hosts.c_records import (
    FILE,
    HOLE,
    Description,
    FeatureRow,
    FileRow,
    SiteRow,
    Status,
    TensorRow,
    WeightRow,
    WeightsHead,
)
from pir.executor.export.signature import Signature
from pir.executor.export.weights import WeightsImage
from pir.executor.options import Options
from pir.executor.port_table import port_table
from pir.executor.runtime.interpreter import located
from pir.executor.runtime.leaks import describe_value
from pir.executor.targets import FEATURES
from pir.weights.layout import Excerpt

NUMBERS_BYTES = 4096
"""Room in a message for its fixed words and its numbers."""
_MARK = uuid.uuid4().hex
"""Passes through Python's own formatting where a number will be. No text of the user's has it."""


def _hole(number: int) -> str:
    return f"{_MARK}{number:03}"


def _encoded(text: str) -> bytes:
    plain = text.replace("\0", "\\x00").encode(errors="backslashreplace")
    return re.sub(rf"{_MARK}(\d{{3}})".encode(), lambda hole: bytes([HOLE, int(hole[1]) + 1]), plain)


class _Writer:
    """Each method adds something, unless it is there already, and gives its distance from the start."""

    def __init__(self, file: str) -> None:
        self.file = file
        self.content = bytearray(sizeof(Description))
        self.longest_text = 0
        self._distances: dict[tuple[bytes, int], int] = {}

    def data(self, data: bytes, alignment: int = WORD) -> int:
        if (data, alignment) not in self._distances:
            self.content += bytes(-len(self.content) % alignment)
            self._distances[data, alignment] = len(self.content)
            self.content += data
        return self._distances[data, alignment]

    def text(self, text: str) -> int:
        data = _encoded(text)
        self.longest_text = max(self.longest_text, len(data))
        return self.data(data + b"\0", 1)

    def placed(self, text: str) -> int:
        """A template that may name the file."""
        data = _encoded(text)
        self.longest_text = max(self.longest_text, len(data))
        if self.file:
            data = data.replace(_encoded(self.file), bytes([FILE]))
        return self.data(data + b"\0", 1)

    def words(self, numbers: Sequence[int]) -> int:
        return self.data(struct.pack(f"<{len(numbers)}q", *numbers))

    def rows(self, rows: Iterable[Structure]) -> int:
        return self.data(b"".join(map(bytes, rows)))


def description(
    artifact: Artifact, signature: Signature, options: Options, weights: WeightsImage, weights_name: str
) -> bytes:
    code = artifact.code
    assert code
    files = Counter(site.label.place.file for site in code.sites)
    writer = _Writer(max(files, key=files.__getitem__, default=""))
    program, ports, sends, values = port_table(artifact)
    program.ports, program.sends = writer.data(ports), writer.data(sends)
    features = {name: FEATURES[name] for name in sorted(code.target.features)}
    head = Description(
        program=program,
        signature=writer.data(signature.json().encode() + b"\0", 1),
        streams=signature.streams,
        inputs=len(signature.inputs),
        outputs=len(signature.outputs),
        item_parts=signature.item_parts,
        tensors=writer.rows(_tensor_rows(writer, signature, values, program)),
        changing=writer.rows(_weight_rows(writer, artifact, weights)),
        literals=writer.words([weights.start_of(literal) if literal else 0 for literal in code.literals]),
        literal_count=len(code.literals),
        sites=writer.rows(_site_rows(writer, code.sites)),
        origins=writer.words([writer.placed(describe_value(origin)) for origin in artifact.origins]),
        file=writer.text(writer.file),
        features=writer.rows(
            FeatureRow(writer.text(name), row.leaf, row.subleaf, row.register, row.bit, row.saved_state)
            for name, row in features.items()
        ),
        feature_count=len(features),
        shape_words=sum(2 * (value.rank or 0) for value in values),
        threads=min(options.threads or 0, FOREVER),
        limit=FOREVER if options.memory_limit is None else min(options.memory_limit, FOREVER),
        checks_leaks=options.check_leaks,
        weights_bytes=0 if weights.is_embedded else weights.nbytes,
        weights_name=writer.data(weights_name.encode(errors="surrogateescape") + b"\0", 1),
        metadata=weights.metadata_start,
        files=writer.rows(
            FileRow(writer.data(name.encode() + b"\0", 1), weights.file_starts[name], size)
            for name, size in signature.files.items()
        ),
        file_count=len(signature.files),
        weights_head=WeightsHead.from_buffer_copy(weights.head),
    )
    head.message_bytes = (LISTED + 2) * writer.longest_text + NUMBERS_BYTES
    writer.content[: sizeof(Description)] = bytes(head)
    return bytes(writer.content)


def _tensor_rows(writer: _Writer, signature: Signature, values: Sequence[InFrame], program: Program) -> list[TensorRow]:
    rows, shape = [], 0
    for value in values:
        rows.append(TensorRow(code=TABLE[value.dtype.name].dlpack, shape=shape))
        shape += 2 * (value.rank or 0)
    first_with: dict[str, Port] = {}
    for row, port in zip(rows, signature.inputs, strict=False):
        clashes = []
        for size in port.shape or ():
            if not isinstance(size, str):
                clashes.append(0)
                continue
            first = first_with.setdefault(size, port)
            clash = f"is {_hole(0)} in input {port.name!r}, but {_hole(1)} in input {first.name!r}"
            clashes.append(writer.text(f"dimension {size!r} {clash}"))
        row.name, row.takes = writer.text(repr(port.name)), writer.text(show_shape(port.shape))
        row.clashes = writer.words(clashes)
    for number, output in signature.written.items():
        rows[program.inputs + output].name = rows[number].name
    number = program.inputs + program.outputs
    for item in signature.items:
        number += len(item.parts)
        for port in item.reply.ports if item.reply else ():
            rows[number].name, rows[number].takes = writer.text(repr(port.name)), writer.text(show_shape(port.shape))
            number += 1
    return rows


def _weight_rows(writer: _Writer, artifact: Artifact, weights: WeightsImage) -> Iterator[WeightRow]:
    assert artifact.code and artifact.code.main
    states: dict[str | int, int] = {name: number for number, name in enumerate(artifact.assigned)}
    for slot, _ in artifact.code.main.weights:
        literal = artifact.literals[slot]
        assert isinstance(literal.layout, Excerpt)
        yield WeightRow(weights.start_of(literal), writer.words(literal.layout.shape), states.get(literal.source, -1))


def _site_rows(writer: _Writer, sites: Sequence[ErrorSite]) -> Iterator[SiteRow]:
    nothing = writer.text("")
    yield SiteRow(nothing, nothing, nothing, Status.RUN_ERROR)
    for site in sites:
        before, after = str(located(RunError(_MARK), site.label)).split(_MARK)
        template = describe(site.message, filled(site.details, map(_hole, range(DETAIL_WORDS))))
        status = Status.MEMORY_ERROR if site.out_of_memory else Status.RUN_ERROR
        yield SiteRow(writer.placed(before), writer.placed(after), writer.text(template), status)
