"""The weights of an executable, by name."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pir.dialects.kernel import Array
from pir.dialects.program import Port
from pir.errors import InputError, PirError, suggestion
from pir.executor.runtime.boundary import as_array, check_shape
from pir.storage import read_weights, write_weights

if TYPE_CHECKING:
    from pir.executor.executable import Executable


class UnknownWeightError(InputError, KeyError):
    __str__ = PirError.__str__


class Weights(Mapping[str, Array]):
    """Reads and replaces weights. Reading gives an array that must not be written; replacing copies the new one.

    A weight that was named in `wrt` is replaced at once. Any other may have been folded into the compiled
    program, so replacing it compiles again.
    """

    def __init__(self, executable: Executable) -> None:
        self._executable = executable

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._executable._weights if not key.startswith("constant."))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Array:
        if name not in self._executable._weights:
            raise UnknownWeightError(f"there is no weight {name!r}{suggestion(str(name), self)}")
        array = self._executable._weight(name)
        if isinstance(array, np.ndarray):
            array = array.view()
            array.flags.writeable = False
        return array

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, weights: Mapping[str, Any]) -> None:
        """Replaces several weights: all of them, or none if one does not fit."""
        arrays = {}
        for name, value in weights.items():
            old = self[name]
            port = Port(name, old.shape, old.dtype)
            arrays[name] = as_array(value, port, self._executable._compiled.device, "weight")
            check_shape(arrays[name].shape, port, {}, "weight")
        self._executable._replace_weights(arrays)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes all weights to a safetensors file."""
        write_weights(Path(path), self._executable._host_weights())

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replaces the weights that a safetensors file names."""
        self.update(read_weights(Path(path)))
