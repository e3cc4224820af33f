"""The weights of an executable, by name."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pir.base.kernel import Array
from pir.base.ports import Port
from pir.errors import InputError, PirError, suggestion
from pir.executor.compiled import Compiled
from pir.executor.runtime.boundary import as_array, check_shape
from pir.weights.storage import read_weights, write_weights
from pir.weights.table import WeightRef


class UnknownWeightError(InputError, KeyError):
    __str__ = PirError.__str__


class Weights(Mapping[str, Array]):
    """Reads and replaces weights. Reading gives an array that must not be written; replacing copies the new one.

    A weight that was named in `wrt` is replaced at once. Any other may have been folded into the compiled
    program, so replacing it compiles again.
    """

    def __init__(self, current: Callable[[], Compiled], replace: Callable[[dict[str, Array]], None]) -> None:
        self._current, self._replace = current, replace

    def __iter__(self) -> Iterator[str]:
        compiled = self._current()
        return (name for name in compiled.weight_table if name not in compiled.anonymous)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, name: object) -> bool:
        return name in self._current().weight_table

    def _entry(self, name: str) -> WeightRef:
        if name not in self:
            raise UnknownWeightError(f"there is no weight {name!r}{suggestion(str(name), self)}")
        return self._current().weight_table.entries[name]

    def __getitem__(self, name: str) -> Array:
        self._entry(name)
        array = self._current().weight(name)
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
            old, transposed = self._entry(name)
            port = Port(name, old.shape[:: -1 if transposed else 1], old.dtype)
            arrays[name] = as_array(value, port, self._current().device, "weight")
            check_shape(arrays[name].shape, port, {}, "weight")
        self._replace(arrays)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes all weights to a safetensors file."""
        compiled = self._current()
        with compiled.reading_weights():
            write_weights(Path(path), compiled.source.weights)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replaces the weights that a safetensors file names."""
        self.update(read_weights(Path(path)))
