"""Ops that draw random numbers. A seed other than 0 gives the same ones each time that the op runs."""

from __future__ import annotations

from pir.base.dtypes import kind_of
from pir.compose import indexing, random
from pir.compose.searching import search_sorted
from pir.compose.sizes import require
from pir.dialects.building.value import Value
from pir.dialects.reduce import wide_dtype
from pir.dialects.types import F32, F64, I64, DType
from pir.errors import LoadError
from pir.formats.paddle.rules import Node, Scalar, Size, Sizes, rule


def _key(n: Node, seed: int = 0) -> Value:
    return random.derive(n.b, n.b.constant(seed), 0) if seed else n.draft.fresh_key()


def _wide(dtype: DType) -> DType:
    if kind_of(dtype) != "f":
        raise LoadError(f"it cannot draw numbers of dtype {dtype}")
    return wide_dtype(dtype)


@rule("uniform", draws=True)
def uniform(n: Node, shape: Sizes, min_: Scalar, max_: Scalar, *, dtype: DType = F32, seed: int = 0) -> Value:
    low, high = (n.like(bound, _wide(dtype)) for bound in (min_, max_))
    x = (low + (high - low) * random.uniform(n.b, _key(n, seed), shape, low.dtype)).astype(dtype)
    return n.b.where(x == high.astype(dtype), low.astype(dtype), x)  # rounding can reach the open end


@rule("uniform_random_batch_size_like", draws=True)
def uniform_batch_size_like(
    n: Node,
    x: Value,
    shape: Sizes,
    min_: Scalar,
    max_: Scalar,
    *,
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    dtype: DType = F32,
    seed: int = 0,
) -> Value:
    shape[output_dim_idx] = n.b.dims(x)[input_dim_idx]
    return uniform(n, shape, min_, max_, dtype=dtype, seed=seed)


@rule("gaussian", draws=True)
def gaussian(n: Node, shape: Sizes, *, mean: float = 0.0, std: float = 1.0, seed: int = 0, dtype: DType = F32) -> Value:
    return (mean + std * random.normal(n.b, _key(n, seed), shape, _wide(dtype))).astype(dtype)


@rule("randint", draws=True)
def randint(n: Node, shape: Sizes, *, low: int, high: int, dtype: DType = I64) -> Value:
    if low >= high:
        raise LoadError(f"there is no integer from {low} up to {high}")
    return (low + (random.uniform(n.b, _key(n), shape, F64) * float(high - low)).astype(I64)).astype(dtype)


@rule("randperm", draws=True)
def randperm(n: Node, n_: Size, *, dtype: DType = I64) -> Value:
    return random.uniform(n.b, _key(n), [n_], F64).argsort().astype(dtype)


@rule("bernoulli", draws=True)
def bernoulli(n: Node, x: Value) -> Value:
    x = require(n.b, x, (x >= 0) & (x <= 1), "a probability is not between 0 and 1")
    return (random.uniform(n.b, _key(n), n.b.dims(x), _wide(x.dtype)) < x).astype(x.dtype)


@rule("multinomial", draws=True)
def multinomial(n: Node, x: Value, num_samples: Size, *, replacement: bool = False) -> Value:
    """The last axis has a weight for each category. They need not add up to 1."""
    b, weights = n.b, x.astype(F64)
    weights = require(b, weights, (weights >= 0) & (weights < float("inf")), "a weight is negative, or not finite")
    weights = require(b, weights, b.value(num_samples) > 0, "the number of samples must be positive")
    possible = (weights > 0).sum(-1)
    weights = require(b, weights, possible > 0, "all the weights of a row are 0")
    if replacement:
        totals = weights.cumsum(-1)
        points = random.uniform(b, _key(n), [*b.dims(x)[:-1], num_samples], F64) * totals[..., -1:]
        return search_sorted(b, totals, points, right=True)
    weights = require(b, weights, possible >= num_samples, "there are more samples than categories with a weight")
    # Each category waits for an exponential time, at its weight as the rate. They are drawn as they arrive.
    waits = abs(b.log1p(-random.uniform(b, _key(n), b.dims(x), F64)))
    return indexing.top_k(b, b.where(weights > 0, weights / waits, -1), num_samples)[1]
