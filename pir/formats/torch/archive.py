"""The zip archive that `torch.export.save` writes. Its pickles are never opened."""

from __future__ import annotations

import json
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np

from pir.base.files import check_readable, reading
from pir.errors import LoadError, Place
from pir.formats.torch.document import OLDEST, Declared, Document, declared, parsing, read_document
from pir.formats.torch.places import Extent, Stored
from pir.weights.layout import aligned_empty

_CHUNK = 1 << 22
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError, OverflowError)
_ADVICE = "write it with torch.export.save(torch.export.export(model, example_inputs), path)"
_TOO_OLD = f"a PyTorch older than {OLDEST} wrote this, and pickled its weights: export it again with {OLDEST} or later"


@contextmanager
def opened(path: Path) -> Iterator[Archive]:
    check_readable(path)
    with reading(path):
        try:
            file = zipfile.ZipFile(path)
        except _DAMAGE as error:
            problem = f"this is not a .pt2 archive, or it is damaged or cut short ({error})"
            raise LoadError(problem, Place(str(path))) from None
        with file:
            yield Archive(file, Place(str(path)))


class Archive:
    def __init__(self, file: zipfile.ZipFile, place: Place) -> None:
        self._file, self._place = file, place
        self._entries = {info.filename.partition("/")[2]: info for info in file.infolist()}
        self._model = self._model_name()
        if "byteorder" in self._entries and self._read("byteorder").tobytes() != b"little":
            raise LoadError("its entry 'byteorder' does not say little-endian", place)

    def _model_name(self) -> str:
        models = [name[7:-5] for name in self._entries if name.startswith("models/") and name.endswith(".json")]
        if "model" in models or len(models) == 1:
            return "model" if "model" in models else models[0]
        if models:
            problem = f"the archive holds several models, {', '.join(map(repr, models))}: save one alone"
        elif "data.pkl" in self._entries:
            problem = f"this is a pickle ('data.pkl') from torch.save or torch.jit.save, and no export: {_ADVICE}"
        elif any(name.startswith("serialized_state_dict.") for name in self._file.namelist()):
            problem = _TOO_OLD
        else:
            problem = f"the archive has no entry 'models/model.json': {_ADVICE}"
        raise LoadError(problem, self._place)

    def _read(self, name: str) -> np.ndarray:
        """An entry's bytes, checked against its CRC. They are not mapped, since saving again overwrites the file."""
        if (info := self._entries.get(name)) is None:
            raise LoadError(f"the archive has no entry {name!r}", self._place)
        try:
            data, done = aligned_empty([info.file_size], np.dtype(np.uint8)), 0
            with self._file.open(info) as entry:
                while chunk := entry.read(_CHUNK):
                    data[done : (done := done + len(chunk))] = np.frombuffer(chunk, np.uint8)
            if done != data.size:
                raise EOFError("it is cut short")
        except _DAMAGE as error:
            raise LoadError(f"the entry {name!r} is damaged ({error or 'it is cut short'})", self._place) from None
        return data

    def document(self) -> Document:
        name = f"models/{self._model}.json"
        return read_document(self._read(name).tobytes(), f"the entry {name!r}", self._place)

    def listing(self) -> dict[str, tuple[str, Declared]]:
        """Each stored tensor's entry, and its place there."""
        listed: dict[str, tuple[str, Declared]] = {}
        for kind in ("weights", "constants"):
            if f"data/{kind}/{self._model}.pt" in self._entries:
                raise LoadError(_TOO_OLD, self._place)
            name = f"data/{kind}/{self._model}_{kind}_config.json"
            with parsing(f"the entry {name!r}", self._place):
                config = json.loads(self._read(name).tobytes())["config"]
                if pickled := [f"{k!r} (data/{kind}/{v['path_name']})" for k, v in config.items() if v["use_pickle"]]:
                    problem = "pir unpickles nothing, and these tensor subclasses or objects are pickled"
                    raise LoadError(f"{problem}: {', '.join(pickled)}")
                for key, item in config.items():
                    meta = declared(item["tensor_meta"])
                    if not all(isinstance(n, int) and n >= 0 for n in (*meta.sizes, *meta.strides, meta.offset)):
                        raise ValueError(f"{key!r} has no fixed place")
                    listed[key] = f"data/{kind}/{item['path_name']}", meta
        return listed

    def tensors(self, listing: dict[str, tuple[str, Declared]]) -> dict[str, Stored]:
        storages: dict[str, np.ndarray] = {}
        distinct: dict[Any, np.ndarray] = {}
        tensors = {}
        for key, (entry, meta) in listing.items():
            if entry not in storages:
                storages[entry] = self._read(entry)
            identity = (entry, meta) if math.prod(cast(Any, meta.sizes)) else key
            if identity not in distinct:
                distinct[identity] = self._tensor(storages[entry], meta, key, entry)
            width = meta.held_dtype.itemsize * (1 + meta.is_complex)
            extent = Extent(entry, width, *cast(Any, (meta.offset, meta.sizes, meta.strides)))
            tensors[key] = Stored(distinct[identity], extent)
        return tensors

    def _tensor(self, storage: np.ndarray, meta: Any, key: str, entry: str) -> np.ndarray:
        size = meta.held_dtype.itemsize * (1 + meta.is_complex)
        strides = [n * size for n in meta.strides] + [meta.held_dtype.itemsize] * meta.is_complex
        try:
            if 0 in meta.sizes:
                return np.empty(meta.held, meta.held_dtype)
            if not storage.size:
                raise ValueError
            view = np.ndarray(meta.held, meta.held_dtype, storage, meta.offset * size, strides)
        except (TypeError, ValueError, OverflowError):
            problem = f"the entry {entry!r} has {storage.size} bytes, too few for {key!r} of shape {list(meta.sizes)}"
            raise LoadError(problem, self._place) from None
        return view if view.flags.c_contiguous else view.copy()
