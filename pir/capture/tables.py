"""Sequences of numbers as vectors: one of a known length that the run indexes, and a long list that is an input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pir.capture import boundary, columns
from pir.capture.flow import Flow
from pir.capture.forms import MOST_OPTIONS, kind_of
from pir.capture.leaves import fits_64_bits
from pir.capture.objects import (
    Cell,
    Either,
    Elements,
    Items,
    Scalar,
    class_of,
    is_number,
    is_numpy_scalar,
    is_tuple,
    retuple,
)
from pir.capture.vectors import Vectors
from pir.dialects.building.value import Value
from pir.dialects.types import TensorType

if TYPE_CHECKING:
    from pir.capture.tracer import Tracer

MOST_KNOWN = 4096
"""The length of a longer list from the caller is never known before the run."""


def _is_one_number(x: Any) -> bool:
    return isinstance(x, Scalar) or is_numpy_scalar(x) or (is_number(x) and fits_64_bits(x))


def is_table(items: Sequence[Any]) -> bool:
    """Whether all are numbers, or tuples of one form with numbers in them."""
    first = items[0]
    if not is_tuple(first):
        return all(map(_is_one_number, items)) and len(set(map(kind_of, items))) <= MOST_OPTIONS
    if not all(type(item) is type(first) and len(item) == len(first) for item in items):
        return False
    return all(map(is_table, zip(*items, strict=True)))


def vector_of(flow: Flow, numbers: Sequence[Any]) -> Value:
    """Of numbers that have one dtype."""
    if not any(isinstance(number, Scalar) for number in numbers):
        return flow.value(np.array(numbers, class_of(numbers[0])))
    return flow.b.stack([flow.value(number) for number in numbers])


def picked(flow: Flow, table: Sequence[Any], at: Value) -> Any:
    """`table[at]`, for a position that is in range."""
    if is_tuple(first := table[0]):
        return retuple(type(first), [picked(flow, column, at) for column in zip(*table, strict=True)])
    kinds = list(map(kind_of, table))
    samples = dict(zip(kinds, table, strict=True))

    def of_kind(kind: Any) -> Scalar:
        filler: Any = np.zeros((), class_of(samples[kind]))[()]
        column = [item if own == kind else filler for own, item in zip(kinds, table, strict=True)]
        return Scalar(vector_of(flow, column)[at], is_number(samples[kind]))

    if len(samples) == 1:
        return of_kind(kinds[0])
    return Either(tuple((flow.value(np.array([own == kind for own in kinds]))[at], of_kind(kind)) for kind in samples))


def may_know(flow: Flow, vectors: Vectors) -> bool:
    """Whether this tracing takes the list's items one by one, since an earlier one has failed without them."""
    return len(vectors.columns[0]) <= MOST_KNOWN and flow.allowance.may_read(vectors.columns[0].nbytes)


def from_inputs(t: Tracer, name: str, vectors: Vectors, names: list[str], size: int | None) -> Any:
    """The content of a long list. It has `size` items, or as many as the run finds. `names` are those of the inputs."""
    inputs = []
    for i, column in enumerate(vectors.columns):
        label = name if len(vectors.columns) == 1 else f"{name}.{i}"
        inputs.append(boundary.add_input(t, label, names, TensorType(column.dtype, [size])))
    with t.b.inside(t.b.root):  # every later region must see it
        if size is not None:
            items = Items(vectors.layout, (), Cell(None))
            return Elements(columns.element(items, [vector[i] for vector in inputs]) for i in range(size))
        made = columns.built(t, t.b.dim(inputs[0], 0), lambda i: [vector[i] for vector in inputs])
    t.filled.add(made[0].ssa)
    memory = Cell(None)
    memory.born = -1
    return Items(vectors.layout, tuple(made), memory)
