"""Ops that draw random numbers. With a seed they draw the same ones in every run, and without one new ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pir.base.dtypes import kind_of
from pir.compose import random, searching
from pir.dialects.building.value import Value
from pir.dialects.reduce import wide_dtype
from pir.dialects.types import F64, DType
from pir.errors import LoadError
from pir.formats.onnx.node import Node
from pir.formats.onnx.rules import RULES, Ints, rule
from pir.formats.onnx.tensors import dtype_of


def _key(n: Node, seed: float | None) -> Value:
    importer = n.importer
    if seed is None:
        return random.derive(n.b, importer.entropy(), importer.converted, *importer.trips)
    return random.derive(n.b, n.b.constant(np.float64(seed).view(np.int64)), 0, *importer.trips)


def _form(n: Node, like: Value | None, shape: Ints | None, dtype: int | None) -> tuple[Sequence[Any], DType]:
    if like is None and shape is None:
        raise LoadError("input 1 is missing" if n.op.endswith("Like") else "the attribute 'shape' is missing")
    kind = like.dtype if like is not None and dtype is None else dtype_of(1 if dtype is None else dtype)
    if kind_of(kind) != "f":
        raise LoadError(f"it cannot draw numbers of dtype {kind}")
    return (shape or []) if like is None else n.b.dims(like), kind


@rule("RandomUniform", "RandomUniformLike", float16="exact")
def uniform(
    n: Node,
    like: Value | None = None,
    *,
    dtype: int | None = None,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
    shape: Ints | None = None,
) -> Value:
    return low + (high - low) * random.uniform(n.b, _key(n, seed), *_form(n, like, shape, dtype))


@rule("RandomNormal", "RandomNormalLike", float16="exact")
def normal(
    n: Node,
    like: Value | None = None,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    shape: Ints | None = None,
) -> Value:
    return mean + scale * random.normal(n.b, _key(n, seed), *_form(n, like, shape, dtype))


@rule("Bernoulli")
def bernoulli(n: Node, x: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    hit = random.uniform(n.b, _key(n, seed), n.b.dims(x), wide_dtype(x.dtype)) < x
    return hit.astype(x.dtype if dtype is None else dtype_of(dtype))


@rule("Multinomial")
def multinomial(n: Node, x: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Value:
    b, (batch, classes) = n.b, n.b.dims(x)
    totals = b.softmax(x.astype(F64)).cumsum(1)
    points = random.uniform(b, _key(n, seed), [batch, sample_size], F64) * totals[:, -1:]
    return b.minimum(searching.search_sorted(b, totals, points, right=True), classes - 1).astype(dtype_of(dtype))


@rule("Dropout")
def dropout(
    n: Node,
    x: Value,
    rate: Value | None = None,
    training: Value | None = None,
    *,
    ratio: float = 0.5,
    seed: int | None = None,
) -> Sequence[Value]:
    b = n.b

    def drop() -> list[Value]:
        share = b.value(ratio if rate is None else n.scalar(rate)).astype(wide_dtype(x.dtype))
        kept = random.uniform(b, _key(n, seed), b.dims(x), share.dtype) >= share
        return [b.where(kept, x / (1 - share), 0).astype(x.dtype), kept]

    def keep() -> list[Value]:
        return [x, b.full(b.dims(x), True)]

    return keep() if training is None else n.branches.branch(n.scalar(training), drop, keep)


RANDOM_OPS = {name for name, entry in RULES.items() if entry.convert.__module__ == __name__}
