"""Traces each constant array back to the weight that it is a view of, so that an artifact names it and holds no copy."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from pir.dialects.constant import ConstantOp, WeightOp
from pir.dialects.sizes import dense_strides
from pir.executor.artifact import Literal
from pir.weights.layout import Excerpt
from pir.weights.table import Weight


def _address(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])


class Literals:
    """`arrays` is the module's own table of weights, to which folding adds."""

    def __init__(self, arrays: dict[str, np.ndarray], fixed: Collection[str], flipped: Collection[str]) -> None:
        """The program's weights that are `fixed` never change. Those that are `flipped` are stored as their transpose."""
        self._arrays = arrays
        wholes = {name: arrays[name].T if name in flipped else arrays[name] for name in fixed}
        self._wholes: Mapping[int, tuple[str, np.ndarray]] = {_address(x): (n, x) for n, x in wholes.items() if x.size}
        self._sizes: dict[str | int, int] = {name: array.nbytes for name, array in wholes.items()}
        self._starts = sorted(self._wholes)
        self._made: dict[Any, tuple[int, np.ndarray]] = {}

    def elements(self, op: ConstantOp | WeightOp) -> np.ndarray:
        return op.array if isinstance(op, ConstantOp) else self._arrays[op.key]

    def of(self, op: ConstantOp | WeightOp) -> Literal:
        array = self.elements(op)
        dense = Excerpt(0, array.shape, dense_strides(array.shape))
        if isinstance(op, WeightOp) and op.trainable:
            return Literal(op.key, dense)
        start, size = _address(array), array.itemsize
        if isinstance(op, WeightOp) and array.size and (index := bisect.bisect(self._starts, start)):
            name, whole = self._wholes[first := self._starts[index - 1]]
            low, high = np.lib.array_utils.byte_bounds(array)
            if whole.dtype == array.dtype and first <= low and high <= first + whole.nbytes:
                strides = tuple(stride // size for stride in array.strides)
                return Literal(name, Excerpt((start - first) // size, array.shape, strides))
        key = (op.data if isinstance(op, ConstantOp) else (start, array.strides)), array.shape, array.dtype
        return Literal(self._made.setdefault(key, (len(self._made), array))[0], dense)

    def nbytes(self, source: str | int, fallback: int) -> int:
        """The size of a whole weight; `fallback` for an array that the compiler made."""
        return self._sizes.get(source, fallback)

    def finish(self, used: Collection[str | int]) -> list[Weight]:
        """Gives the arrays that the compiler made, and lets go of all others."""
        made = [Weight.of(array if number in used else np.empty(0)) for number, array in self._made.values()]
        self._arrays.clear()
        self._wholes, self._made = {}, {}
        return made
