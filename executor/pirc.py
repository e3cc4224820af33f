"""Compiled files. The format is in docs/compiled-files.md.

All that a later release needs, to compile the program again, is in the index or named by it. The artifact is private to
the build of pir that wrote it.
"""

from __future__ import annotations

import io
import json
import mmap
import os
import struct
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from pir.base import forks
from pir.base.dtypes import named, spelling
from pir.base.files import check_readable, reading, write_files
from pir.base.mapping import MappedFile, fingerprint
from pir.base.ownership import ALIGNMENT
from pir.base.variants import Recipe
from pir.errors import CompileWarning, LoadError, Place
from pir.executor import runtime_code
from pir.executor.artifact import Fit
from pir.executor.attachments import Attachments
from pir.executor.compiled import FIRST_FIT, Bundle, Compiled, build, needing_the_compiler
from pir.executor.options import Options
from pir.executor.runtime.cpu.host import host
from pir.executor.source import Source
from pir.executor.store import cache, frozen
from pir.weights.kinds import parse_layout
from pir.weights.layout import Excerpt, Layout
from pir.weights.panels import Panels
from pir.weights.table import Weight, WeightRef, WeightTable

MAGIC, VERSION = b"\x89PIRC\r\n\x1a", 2
HEADER = struct.Struct("<8sQQQ16s16s")
"""The magic, the version, the file's length, where the index starts, the digest of the body, and that of all these."""
CHUNK = 256 << 10


def is_compiled_file(path: str | os.PathLike[str]) -> bool:
    if Path(path).suffix.lower() == ".pirc" or not os.path.isfile(path):
        return Path(path).suffix.lower() == ".pirc"
    with reading(Path(path)), open(path, "rb") as file:
        return file.read(5) == MAGIC[:5]


# Writing


class _Writer:
    def __init__(self, file: BinaryIO) -> None:
        self.file, self.digest = file, xxhash.xxh3_128()
        file.write(bytes(HEADER.size))

    def blob(self, data: Any) -> list[int]:
        """Gives its offset and its length."""
        padding = bytes(-self.file.tell() % ALIGNMENT)
        for part in (padding, data):
            self.digest.update(part)
            self.file.write(part)
        return [self.file.tell() - len(data), len(data)]

    def weight(self, weight: Weight) -> dict[str, Any]:
        forms = [
            [layout and str(layout), self.blob(array.reshape(-1).view(np.uint8).data)]
            for layout, array in weight.forms.items()
        ]
        return {"dtype": spelling(weight.dtype), "shape": weight.shape, "forms": forms}

    def finish(self, index: dict[str, Any]) -> None:
        start, length = self.blob(json.dumps(index).encode())
        fields = HEADER.pack(MAGIC, VERSION, start + length, start, self.digest.digest(), b"")[:-16]
        self.file.seek(0)
        self.file.write(fields + xxhash.xxh3_128_digest(fields))


def save(compiled: Compiled, attachments: Attachments, path: Path) -> None:
    source, bundle = compiled.source, compiled.bundle

    def write(draft: Path) -> None:
        with draft.open("wb") as file, compiled.reading_weights():
            writer, numbers = _Writer(file), {weight: i for i, weight in enumerate(source.weights.distinct())}
            index: dict[str, Any] = {
                "program": writer.blob(source.text),
                "options": compiled.options.public(),
                "fit": compiled.fit,
                "names": {
                    name: [numbers[weight], flipped] for name, (weight, flipped) in source.weights.entries.items()
                },
                "trainable": sorted(source.trainable),
                "anonymous": sorted(source.anonymous),
                "recipe": source.recipe and source.recipe.to_plain(),
                "metadata": writer.blob(attachments.json()),
                "files": {name: writer.blob(content) for name, content in attachments.items()},
                "weights": [*map(writer.weight, numbers)],
            }
            if compiled.options.device == "cpu":
                index["build"], index["made"] = frozen.build_id(), [*map(writer.weight, bundle.made)]
                index["artifact"] = writer.blob(frozen.dumps((bundle.artifact, bundle.stored_ops())))
                index["runtime_key"], index["runtime"] = runtime_code.key(), writer.blob(runtime_code.stored())
            writer.finish(index)
            file.flush()
            os.fsync(file.fileno())

    write_files({path: write})


# Reading


def _verified(path: Path) -> tuple[MappedFile, int]:
    """The file, mapped, and where its index starts."""
    check_readable(path)
    with reading(path), path.open("rb", buffering=0) as file:
        if not path.is_file():
            raise LoadError("a compiled file is mapped, so it cannot be a pipe or a device")
        head, size = file.read(HEADER.size), os.fstat(file.fileno()).st_size
        if not MAGIC.startswith(head[:5]):
            raise LoadError("this is not a compiled file: pir.load reads models, and pir-compile makes one from them")
        if len(head) < HEADER.size:
            raise LoadError(f"the compiled file is cut short: it has only {size} bytes")
        magic, version, length, index, digest, seal = HEADER.unpack(head)
        if magic != MAGIC:
            raise LoadError("the compiled file is damaged: its line ends were changed, as if it were text")
        if version > VERSION:
            raise LoadError(
                f"the compiled file has format version {version}, but this pir reads up to {VERSION}: upgrade it"
                + ", unless the file is damaged" * (seal != xxhash.xxh3_128_digest(head[:-16]))
            )
        if seal != xxhash.xxh3_128_digest(head[:-16]):
            raise LoadError("the compiled file is damaged: its header does not match its checksum")
        if size != length:
            problem = "cut short" if size < length else "damaged, and too long"
            raise LoadError(f"the compiled file is {problem}: it has {size:,} bytes, but was written with {length:,}")
        mapped = MappedFile(path, file, _is_sound)  # first, so that a write during the check shows afterwards
        try:
            _check_body(file, digest)
            mapped.check()
        except LoadError:
            mapped.close()  # Windows would not let whoever handles the error replace the file
            raise
        return mapped, index


def _is_sound(pages: mmap.mmap) -> bool:
    digest = HEADER.unpack_from(pages)[4]
    return bool(xxhash.xxh3_128_digest(memoryview(pages)[HEADER.size :]) == digest)


def _check_body(file: io.FileIO, digest: bytes) -> None:
    """The cache remembers a file that passed, until the system says that it has changed."""
    status, seen = os.fstat(file.fileno()), fingerprint(file.fileno())
    key = cache.key("sound", digest, status.st_dev, status.st_ino, *seen)
    if cache.read(key) is not None:
        return
    settled = seen.is_settled
    # Reading, and not the mapping, so that pages which no run needs do not become part of the process.
    found, chunk = xxhash.xxh3_128(), memoryview(bytearray(CHUNK))
    file.seek(HEADER.size)  # on Windows, mapping a file rewinds it
    while count := file.readinto(chunk):
        found.update(chunk[:count])
    if found.digest() != digest:
        raise LoadError("the compiled file is damaged: its contents do not match its checksum")
    if settled:
        cache.write(key, b"")


def _layout(spelt: str | list[Any]) -> Layout:
    if isinstance(spelt, list):  # version 1 has only panels, as the list of their fields
        (start, shape, strides), *numbers = spelt
        return Panels(Excerpt(start, tuple(shape), tuple(strides)), *numbers)
    try:
        return parse_layout(spelt)
    except ValueError as error:
        raise LoadError(f"{error}: upgrade it") from None


def _weight(memory: mmap.mmap, row: dict[str, Any]) -> Weight:
    dtype = named(row["dtype"])
    forms: dict[Layout | None, np.ndarray] = {}
    for spelt, (offset, _) in row["forms"]:
        if spelt is None:
            forms[None] = np.ndarray(row["shape"], dtype, memory, offset)
        else:
            layout = _layout(spelt)
            forms[layout] = np.ndarray(layout.shape, layout.dtype(dtype), memory, offset)
    return Weight(dtype, row["shape"], forms)


def _attachments(file: MappedFile, index: dict[str, Any]) -> Attachments:
    def part(offset: int, length: int) -> memoryview:
        return memoryview(file.pages)[offset : offset + length]

    if "metadata" not in index:  # version 1
        return Attachments()
    return Attachments(part(*index["metadata"]), {name: part(*where) for name, where in index["files"].items()}, file)


def attachments_of(path: Path) -> Attachments:
    """Those of a compiled file, whose program is neither loaded nor compiled again."""
    try:
        file, start = _verified(path)
    except LoadError as error:
        raise error.at(Place(str(path))) from None
    return _attachments(file, json.loads(file.pages[start:]))


def load(path: Path, quietly: bool = False, **changes: Any) -> Compiled:
    """`changes` replace the options that the file was compiled with."""
    try:
        return _load(path, quietly, changes)
    except LoadError as error:
        raise error.at(Place(str(path))) from None


def _load(path: Path, quietly: bool, changes: dict[str, Any]) -> Compiled:
    file, start = _verified(path)
    memory = file.pages
    index = json.loads(memory[start:])

    def blob(name: str) -> bytes:
        offset, length = index[name]
        return memory[offset : offset + length]

    weights = [_weight(memory, row) for row in index["weights"]]
    table = WeightTable(
        {name: WeightRef(weights[number], flipped) for name, (number, flipped) in index["names"].items()}
    )
    recipe = Recipe.from_plain(index["recipe"]) if index["recipe"] else None
    source = Source(blob("program"), table, frozenset(index["trainable"]), frozenset(index["anonymous"]), recipe, file)
    source = replace(source, attachments=_attachments(file, index))
    options = replace(saved := Options(**index["options"]), **changes)
    spacing, share, shapes = index["fit"]
    fit = Fit(spacing, share, tuple(None if shape is None else tuple(shape) for shape in shapes))

    if options.for_the_compiler != saved.for_the_compiler:
        reason, fit = "it was compiled with other options", FIRST_FIT
    elif "artifact" not in index:
        reason = ""  # the device records its kernels as it runs
    elif index["build"] != frozen.build_id():
        reason = "another release of pir wrote it"
    else:
        artifact, ops = frozen.loads(blob("artifact"))
        if not (reason := artifact.code.target.shortfall(host()) if artifact.code else ""):
            with needing_the_compiler("because this file was compiled with another kind of Python or system"):
                runtime_code.load(blob("runtime") if index["runtime_key"] == runtime_code.key() else None)
            with forks.GATE, needing_the_compiler("for the ops that have no machine code"):
                return Compiled(
                    source, options, fit, Bundle(artifact, [_weight(memory, row) for row in index["made"]], ops)
                )
    with needing_the_compiler(f"to compile this file again, because {reason or 'it is for a GPU'}"):
        compiled = build(source, options, fit)
    if reason and not quietly:
        advice = "Save it again, or use pir-compile, for a quick start."
        warnings.warn(f"{path} is being compiled again, because {reason}. {advice}", CompileWarning, stacklevel=4)
    return compiled
