"""Dropout and random tensors. The numbers are new in each run, and are not those that PyTorch would draw."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pir.compose import activations, indexing, random
from pir.compose.searching import search_sorted
from pir.compose.sizes import Size, is_number
from pir.dialects.building.value import Value
from pir.dialects.types import F32, F64, I64
from pir.formats.torch.aliases import detached
from pir.formats.torch.rules import Call, Scalar, rule, view


def _uniform(n: Call, sizes: Sequence[Size], dtype: Any = F32) -> Value:
    if any(is_number(size, 0) for size in sizes):
        return n.b.zeros(sizes, dtype)
    return random.uniform(n.b, n.draft.fresh_key(), sizes, dtype)


def _normal(n: Call, sizes: Sequence[Size]) -> Value:
    return random.normal(n.b, n.draft.fresh_key(), sizes, n.dtype)


def dropped(n: Call, x: Value, p: float, sizes: Sequence[Size] | None = None) -> tuple[Value, Value]:
    """`x` after dropout, and which elements were kept."""
    sizes = n.b.dims(x) if sizes is None else sizes
    kept = _uniform(n, sizes) >= p if p < 1 else n.b.zeros(sizes, bool)
    return x * n.b.where(kept, n.cast(1 / (1 - p) if p < 1 else 0), 0), kept


@view("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def dropout(n: Call, x: Value, p: float, train: bool, /) -> Value:
    """Outside training it gives its argument itself."""
    n.copies = bool(train and p)
    if not n.copies:
        return x
    sizes = n.b.dims(x)[:2] + [1] * (x.rank - 2) if n.node.op.startswith("feature") else n.b.dims(x)
    result, kept = dropped(n, n.cast(x), p, sizes)
    if "alpha" not in n.node.op or p == 1:
        return result
    floor = -activations.SELU_ALPHA * activations.SELU_SCALE
    return (n.b.where(kept, n.cast(x), floor) - floor * p) / ((floor * floor * p + 1) * (1 - p)) ** 0.5


@rule("native_dropout")
def native_dropout(n: Call, x: Value, p: float, train: bool | None, /) -> tuple[Value, Value]:
    return (x, n.b.ones(n.b.dims(x), bool)) if train is False else dropped(n, x, p)


rule("rand")(lambda n, size, /: _uniform(n, size, n.declared.dtype))
rule("rand_like")(lambda n, x, /: _uniform(n, n.b.dims(x), n.declared.dtype))
rule("randn")(lambda n, size, /: _normal(n, size))
rule("randn_like")(lambda n, x, /: _normal(n, n.b.dims(x)))
rule("randperm")(lambda n, count, /: _uniform(n, [count], F64).argsort())
rule("exponential")(lambda n, x, /, lambd=1.0: -n.b.log1p(-_uniform(n, n.b.dims(x), F64)) / lambd)


@rule("uniform")
def uniform(n: Call, x: Value, /, from_: float = 0.0, to: float = 1.0) -> Value:
    return from_ + (to - from_) * n.cast(_uniform(n, n.b.dims(x), n.declared.dtype))


@rule("normal_ normal_functional")
def normal_like(n: Call, x: Value, /, mean: float = 0.0, std: float = 1.0) -> Value:
    return mean + std * _normal(n, n.b.dims(x))


@rule("normal")
def normal(n: Call, mean: Scalar, /, std: Scalar = 1.0, size: list[Size] | None = None) -> Value:
    mean, std = n.cast(mean), n.cast(std)
    return detached(n.b, mean + std * _normal(n, n.b.dims(mean + std) if size is None else size))


@rule("randint")
def randint(n: Call, first: Size, /, size: list[Size], high: Size = None) -> Value:
    low, high = (0, first) if high is None else (first, high)
    return low + (_uniform(n, size, F64) * (high - low)).astype(I64)


rule("randint_like")(lambda n, x, /, high, low=0: randint(n, low, n.b.dims(x), high))


@rule("bernoulli")
def bernoulli(n: Call, x: Value, /, p: Scalar = None) -> Value:
    chance = (0.5 if n.node.op.endswith("_") else x) if p is None else p
    return _uniform(n, n.b.dims(x), F64) < chance


@rule("multinomial")
def multinomial(n: Call, x: Value, count: Size, /, replacement: bool = False) -> Value:
    b, x = n.b, x.astype(F64)
    x = b.check(x, (x >= 0).all() & (x.sum(-1) > 0).all(), "a chance is negative or NaN, or all of a row's are 0")
    if not replacement:  # a race, in which each class's time is exponential
        return indexing.top_k(b, x / -b.log1p(-_uniform(n, b.dims(x), F64)), count)[1]
    edges = x.cumsum(-1)
    return search_sorted(b, edges, _uniform(n, [*b.dims(x)[:-1], count], F64) * edges[..., -1:], right=True)


@rule("rrelu")
def rrelu(n: Call, x: Value, /, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Value:
    return n.b.where(x > 0, x, x * (uniform(n, x, lower, upper) if training else (lower + upper) / 2))
