"""An artifact as bytes, for the cache and for compiled files. Only the build of pir that wrote them reads them."""

from __future__ import annotations

import functools
import io
import pickle
from pathlib import Path
from typing import Any

from pir import errors
from pir.executor import artifact
from pir.executor.store import cache
from pir.weights.kinds import KINDS

_DATA = {
    ("numpy", "dtype"),
    ("ml_dtypes", "bfloat16"),
    ("pir.base.ports", "Port"),
    ("pir.errors", "Place"),
    ("pir.executor.targets", "CpuTarget"),
    ("pir.weights.layout", "Excerpt"),
    *((kind.__module__, kind.__name__) for kind in KINDS),
}


@functools.cache
def build_id() -> str:
    """A digest of pir's own code. The version number would not do: it stays the same from commit to commit."""
    folders = [Path(errors.__file__).parent]
    if Path(artifact.__file__).parent.parent not in folders:  # in a checkout, three subpackages sit beside `pir`
        folders += [folders[0].with_name(name) for name in ("dialects", "passes", "executor")]
    files = [file for folder in folders for file in folder.rglob("*.py*")]
    return cache.key(
        *sorted(file.read_bytes() for file in files if file.parent.name != "__pycache__" and file.is_file())
    )


def dumps(data: Any) -> bytes:
    return pickle.dumps(data, 5)


def loads(data: bytes) -> Any:
    return _Reader(io.BytesIO(data)).load()


class _Reader(pickle.Unpickler):
    """It can make only the records of an artifact."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _DATA or getattr(
            vars(artifact).get(name), "__module__", None
        ) == module == artifact.__name__:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
