"""Reading and writing at tensors of indices; embeddings."""

from __future__ import annotations

from typing import Any

from pir.base.dtypes import kind_of
from pir.compose.indexing import put_along, take_along
from pir.compose.searching import search_sorted
from pir.compose.sizes import Size, along
from pir.dialects.building.value import Value
from pir.dialects.reduce import extreme
from pir.dialects.types import BOOL, I64
from pir.formats.torch.aliases import detached
from pir.formats.torch.rules import Call, Scalar, one_of, rule, scaled

_MODES = {"sum": "add", "add": "add", "mean": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def _raised(x: Value) -> Value:
    """PyTorch indexes a scalar as it would a vector of one element."""
    return x if x.rank else x[None]


def _unsigned(n: Call, index: Value) -> Value:
    """For the ops that do not count from the end."""
    if index.const is not None and (index.const >= 0).all():
        return index
    return n.b.check(index, index.min() >= 0, "an index is negative")


def _key(indices: list[Value | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if i is None else i.astype(BOOL) if i.dtype == "uint8" else i for i in indices)


rule("index _unsafe_index", wide=False)(lambda n, x, indices, /: x[_key(indices)])
rule("take", wide=False)(lambda n, x, index, /: n.b.gather(x.reshape(-1), [index]))
rule("masked_select", wide=False)(lambda n, x, mask, /: _selected(*n.numpy("broadcast_arrays", x, mask)))
rule("nonzero_numpy")(lambda n, x, /: n.b.nonzero(_raised(x)))


def _selected(x: Value, mask: Value) -> Value:
    return x.reshape(-1)[mask.reshape(-1)]


@rule("nonzero argwhere")
def nonzero(n: Call, x: Value, /) -> Value:
    return n.b.stack(n.b.nonzero(_raised(x)), 1)[:, : x.rank]


@rule("index_put _unsafe_index_put", wide=False)
def index_put(n: Call, x: Value, indices: list[Value | None], values: Value, /, accumulate: bool = False) -> Value:
    b, key, values = n.b, _key(indices), values.astype(x.dtype)
    masks = [(axis, i) for axis, i in enumerate(key) if isinstance(i, Value)]
    if len(masks) == 1 and masks[0][1].dtype == BOOL and values.size == 1:  # no need to find the positions
        (axis, mask), value = masks[0], values.reshape(())
        mask = b.unsqueeze(mask, range(mask.rank, x.rank - axis))
        return b.where(b.broadcast_to(mask, b.dims(x)), x + value if accumulate else value, x)
    if not accumulate:
        spare = values.rank - x[key].rank
        return b.update(x, key, b.squeeze(values, range(spare)) if spare > 0 else values)
    positions = b.arange(b.count(x)).reshape(b.dims(x))[key]
    return b.scatter(x.reshape(-1), [positions], values, mode="add").reshape(b.dims(x))


@rule("index_select", wide=False)
def index_select(n: Call, x: Value, dim: int, index: Value, /) -> Value:
    picked = n.b.gather(_raised(x), [_unsigned(n, _raised(index))], dim)
    return picked if x.rank else picked.reshape(())


@rule("gather", wide=False)
def gather(n: Call, x: Value, dim: int, index: Value, /) -> Value:
    if index.size == 0:
        return n.b.zeros(n.b.dims(index), x.dtype)
    picked = take_along(n.b, _raised(x), _unsigned(n, _raised(index)), dim)
    return picked if index.rank else picked[0]


@rule("take_along_dim", wide=False)
def take_along_dim(n: Call, x: Value, index: Value, /, dim: int | None = None) -> Value:
    return n.numpy("take_along_axis", x, index.reshape(-1) if dim is None else index, dim)


@rule("masked_scatter", wide=False)
def masked_scatter(n: Call, x: Value, mask: Value, source: Value, /) -> Value:
    x, mask = n.numpy("broadcast_arrays", x, mask)
    (positions,) = n.b.nonzero(mask.reshape(-1))
    taken = n.b.gather(source.reshape(-1), [n.b.arange(n.b.dims(positions)[0])])
    return n.b.scatter(x.reshape(-1), [positions], taken).reshape(n.b.dims(x))


def _combined(n: Call, x: Value, put: Any, source: Value, reduce: str | None, include_self: bool) -> Value:
    """`put(x, source, mode)` is a scatter. Without `include_self`, an element that is met starts afresh."""
    b, whole = n.b, _raised(x)
    mode = "set" if reduce is None else one_of(_MODES, reduce, "reduce")
    if not include_self:
        neutral = {"add": 0, "mul": 1}[mode] if mode in ("add", "mul") else extreme(x.dtype, mode == "min")
        whole = put(whole, b.constant(neutral, x.dtype), "set")
    result = put(whole, source.astype(x.dtype), mode)
    if reduce == "mean":
        counts = b.maximum(put(b.full(b.dims(whole), int(include_self), I64), b.constant(1), "add"), 1).astype(x.dtype)
        result = result / counts if kind_of(x.dtype) == "f" else result // counts
    return result if x.rank else result[0]


@rule("scatter scatter_reduce")
def scatter(
    n: Call, x: Value, dim: int, index: Value, source: Scalar, /, reduce: str | None = None, include_self: bool = True
) -> Value:
    if index.size == 0:
        return x
    index, source = _unsigned(n, _raised(index)), n.b.value(source)
    if source.rank:
        source = source[tuple(slice(size) for size in n.b.dims(index))]
    return _combined(n, x, lambda y, new, mode: put_along(n.b, y, index, new, dim, mode), source, reduce, include_self)


rule("scatter_add")(lambda n, x, dim, index, source, /: scatter(n, x, dim, index, source, "sum"))


@rule("index_reduce")
def index_reduce(
    n: Call, x: Value, dim: int, index: Value, source: Value, reduce: str | None, /, include_self: bool = True
) -> Value:
    index = _unsigned(n, _raised(index))
    return _combined(n, x, lambda y, new, mode: n.b.scatter(y, [index], new, dim, mode), source, reduce, include_self)


rule("index_copy", wide=False)(lambda n, x, dim, index, source, /: index_reduce(n, x, dim, index, source, None))


@rule("index_fill", wide=False)
def index_fill(n: Call, x: Value, dim: int, index: Value, value: Scalar, /) -> Value:
    """By a mask, so that a position that is named twice counts once in the gradient."""
    b = n.b
    chosen = b.scatter(b.zeros([b.dims(_raised(x))[dim]], BOOL), [index], True)
    return b.where(along(b, chosen, dim, x.rank) if x.rank else chosen[0], n.cast(value, x.dtype), x)


@rule("put", wide=False)
def put(n: Call, x: Value, index: Value, source: Value, /, accumulate: bool = False) -> Value:
    flat = n.b.scatter(x.reshape(-1), [index.reshape(-1)], source.reshape(-1), mode="add" if accumulate else "set")
    return flat.reshape(n.b.dims(x))


@rule("index_add")
def index_add(n: Call, x: Value, dim: int, index: Value, source: Value, /, alpha: Scalar = 1) -> Value:
    return index_reduce(n, x, dim, index, scaled(source, alpha), "sum")


@rule("searchsorted")
def searchsorted(
    n: Call, table: Value, x: Scalar, /, right: bool = False, side: str | None = None, sorter: Value | None = None
) -> Value:
    table, x = n.common(table if sorter is None else take_along(n.b, table, sorter, -1), x)
    return search_sorted(n.b, table, x, right or side == "right")


rule("bucketize")(lambda n, x, table, /, right=False: searchsorted(n, table, x, right))


@rule("isin")
def isin(n: Call, x: Scalar, table: Scalar, /, assume_unique: bool = False, invert: bool = False) -> Value:
    return n.numpy("isin", *n.common(x, table), invert=invert)


# Embeddings


def _weighted_gradient(n: Call, x: Value, factor: Value) -> Value:
    """`x`, with its gradient multiplied by `factor`."""
    held = detached(n.b, x)
    return held + (x - held) * factor.astype(x.dtype)[..., None]


def _occurrences(n: Call, indices: Value, rows: Size) -> Value:
    return n.b.scatter(n.b.zeros([rows], I64), [indices], 1, mode="add")[indices]


@rule("embedding", wide=False)
def embedding(
    n: Call, table: Value, indices: Value, /, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: Any = 0
) -> Value:
    b = n.b
    rows = b.gather(table, [_unsigned(n, indices)])
    if scale_grad_by_freq:
        rows = _weighted_gradient(n, rows, 1 / _occurrences(n, indices, b.dims(table)[0]))
    return rows if padding_idx < 0 else b.where((indices == padding_idx)[..., None], detached(b, rows), rows)


@rule("embedding_dense_backward")
def embedding_backward(n: Call, g: Value, indices: Value, rows: Size, padding: int, by_frequency: bool, /) -> Value:
    if by_frequency:
        g = g / _occurrences(n, indices, rows).astype(g.dtype)[..., None]
    g = n.b.where((indices == padding)[..., None], 0, g)
    return n.b.scatter(n.b.zeros([rows, n.b.dims(g)[-1]], g.dtype), [indices], g, mode="add")


@rule("embedding_renorm")
def embedding_renorm(n: Call, table: Value, indices: Value, max_norm: float, p: float, /) -> Value:
    rows = table[indices.reshape(-1)]
    norms = n.numpy("linalg.norm", rows, p, 1, True)
    return n.b.scatter(
        table, [indices.reshape(-1)], n.b.where(norms > max_norm, rows * max_norm / (norms + 1e-7), rows)
    )


@rule("embedding_bag _embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    n: Call,
    table: Value,
    indices: Value,
    offsets: Value,
    /,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Any, ...]:
    """The modes are sum, mean and max. Padding goes to one more bag, which is dropped."""
    b, indices, how = n.b, indices.reshape(-1), one_of({0: "sum", 1: "mean", 2: "amax"}, mode, "mode")
    count = b.dims(offsets)[0] - int(include_last_offset)
    bags = search_sorted(b, offsets.astype(I64), b.arange(b.dims(indices)[0]), right=True) - 1
    if padding_idx is not None and (padding_idx >= 0 or n.node.op == "embedding_bag"):
        bags = b.where(indices == padding_idx % b.dims(table)[0], count, bags)
    rows = embedding(n, table, indices, scale_grad_by_freq=scale_grad_by_freq)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(-1, 1)
    zeros = b.zeros([count + 1, b.dims(table)[1]], table.dtype)
    result = _combined(n, zeros, lambda y, new, mode: b.scatter(y, [bags], new, 0, mode), rows, how, how == "sum")
    return result[:count], None, None, None
