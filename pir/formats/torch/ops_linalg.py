"""Products, distances and linear systems."""

from __future__ import annotations

import functools
from typing import Any

from pir.compose import linalg
from pir.compose.reductions import p_norm
from pir.dialects.building.experts import in_runs
from pir.dialects.building.value import Value
from pir.dialects.types import I64
from pir.errors import LoadError
from pir.formats.torch.aliases import detached
from pir.formats.torch.ops_quantised import unrounded
from pir.formats.torch.rules import Call, Ints, Scalar, rule, scaled
from pir.numpy.table import RULES as NUMPY_RULES


def _product(n: Call, x: Value, y: Value) -> Value:
    return n.b.matmul(n.cast(unrounded(n.b, x)), n.cast(unrounded(n.b, y)))


def _added(n: Call, x: Value, product: Value, beta: Scalar, alpha: Scalar) -> Value:
    """With a `beta` of 0, not even a NaN in `x` counts."""
    ignored = not isinstance(beta, Value) and beta == 0
    return scaled(product, alpha) if ignored else scaled(product, alpha) + scaled(n.cast(x), beta)


@rule("addmm addmv baddbmm")
def add_product(n: Call, x: Value, left: Value, right: Value, /, beta: Scalar = 1, alpha: Scalar = 1) -> Value:
    return _added(n, x, _product(n, left, right), beta, alpha)


rule("matmul linalg_matmul mm bmm mv dot vdot")(lambda n, x, y, /: _product(n, x, y))
rule("addbmm")(lambda n, x, a, c, /, beta=1, alpha=1: _added(n, x, _product(n, a, c).sum(0), beta, alpha))
rule("addr")(lambda n, x, a, c, /, beta=1, alpha=1: _added(n, x, n.cast(a)[:, None] * n.cast(c), beta, alpha))
rule("outer ger")(lambda n, x, y, /: n.cast(x)[:, None] * n.cast(y))
rule("inner")(lambda n, x, y, /: n.numpy("inner", x, y))
rule("linalg_vecdot")(lambda n, x, y, /, dim=-1: (x * y).sum(dim))
rule("linalg_multi_dot")(lambda n, factors, /: functools.reduce(n.b.matmul, factors))
rule("einsum")(lambda n, equation, operands, /, path=None: linalg.einsum(n.b, equation, [*map(n.cast, operands)]))


@rule("tensordot")
def tensordot(n: Call, x: Value, y: Value, left: Ints, right: Ints, /) -> Value:
    for i, j in zip(left, right, strict=True):  # an axis of size 1 is stretched
        if 1 in (x.shape[i], y.shape[j]):
            x, y = x.sum(i, keepdims=True), y.sum(j, keepdims=True)
    return n.numpy("tensordot", x, y, (left, right))


@rule("linear", wide=False)
def linear(n: Call, x: Value, weight: Value, /, bias: Value | None = None) -> Value:
    product = _product(n, x, weight.T)  # the cast comes last, where a product can take it in
    return product if bias is None else product + n.cast(bias)


@rule("_grouped_mm transformers.grouped_mm_fallback.default", wide=False)
def grouped_product(n: Call, x: Value, stack: Value, /, offs: Value | None = None) -> Value:
    """The rows up to each of `offs` are multiplied by that matrix of the stack, as in a mixture of experts."""
    b = n.b
    if offs is None:
        return _product(n, x, stack)
    if (x.rank, stack.rank, offs.rank) != (2, 3, 1):
        raise LoadError(f"with offsets, it must multiply a matrix by a stack, not a {x.type} by a {stack.type}")
    ends = offs.astype(I64)
    starts = b.pad(ends, [(1, 0)])[:-1]
    fits = (starts <= ends) & (ends <= b.dim(x, 0)) & (b.dim(ends, 0) == b.dim(stack, 0))
    ends = b.check(ends, fits, "the offsets must be one for each matrix, in rising order, and within the rows")
    (used,) = b.nonzero(ends > starts)
    out = b.zeros([b.dims(x)[0], b.dims(stack)[2]], n.dtype)
    return in_runs(b, n.cast(x), ends[used], used, lambda rows, number: rows @ n.cast(stack[number]), out)


@rule("bilinear")
def bilinear(n: Call, x: Value, y: Value, weight: Value, /, bias: Value | None = None) -> Value:
    product = linalg.einsum(n.b, "...i,oij,...j->...o", [x, weight, y])
    return product if bias is None else product + bias


@rule("kron")
def kron(n: Call, x: Value, y: Value, /) -> Value:
    b, rank = n.b, max(x.rank, y.rank)
    x, y = (b.unsqueeze(n.cast(z), range(rank - z.rank)) for z in (x, y))
    product = b.unsqueeze(x, range(1, 2 * rank, 2)) * b.unsqueeze(y, range(0, 2 * rank, 2))
    return product.reshape([i * j for i, j in zip(b.dims(x), b.dims(y), strict=True)])


@rule("linalg_cross cross")
def cross(n: Call, x: Value, y: Value, /, dim: int | None = None) -> Value:
    if dim is None:
        dim = x.shape.index(3) if n.node.op == "cross" else -1
    (x1, y1), (x2, y2) = ([n.b.gather(z, [order], dim) for z in (x, y)] for order in ([1, 2, 0], [2, 0, 1]))
    return x1 * y2 - x2 * y1


# Distances


@rule("cdist _cdist_forward")
def cdist(n: Call, x: Value, y: Value, /, p: float = 2, compute_mode: int | None = None) -> Value:
    return p_norm(n.b, x[..., None, :] - y[..., None, :, :], p, -1)


@rule("pdist _pdist_forward")
def pdist(n: Call, x: Value, /, p: float = 2) -> Value:
    rows = n.b.arange(n.b.dims(x)[0])
    first, second = n.b.nonzero(rows[:, None] < rows)
    return p_norm(n.b, x[first] - x[second], p, -1)


@rule("pairwise_distance")
def pairwise_distance(n: Call, x: Value, y: Value, /, p: float = 2, eps: float = 1e-6, keepdim: bool = False) -> Value:
    return p_norm(n.b, gaps := n.cast(x) - n.cast(y) + eps, p, n.axes(gaps, -1), keepdim)


rule("dist")(lambda n, x, y, /, p=2: p_norm(n.b, x - y, p, None))


@rule("cosine_similarity")
def cosine_similarity(n: Call, x: Value, y: Value, /, dim: int = 1, eps: float = 1e-8) -> Value:
    x, y = (z / n.b.maximum(p_norm(n.b, z, 2, n.axes(z, dim), True), eps) for z in n.numpy("broadcast_arrays", x, y))
    return (x * y).sum(n.axes(x, dim))


# Linear systems


@rule("linalg_det det")
def determinant(n: Call, x: Value, /) -> Value:
    return n.b.ones(n.b.dims(x)[:-2], x.dtype) if x.shape[-1] == 0 else linalg.determinant(n.b, x)


rule("linalg_inv inverse")(lambda n, x, /: n.numpy("linalg.inv", x))
rule("linalg_cholesky cholesky")(lambda n, x, /, upper=False: _cholesky(n, x, upper))


def _cholesky(n: Call, x: Value, upper: bool) -> Value:
    """It reads one triangle, but PyTorch's gradient is that of a symmetric matrix."""
    held = detached(n.b, x)
    change = x - held
    return n.numpy("linalg.cholesky", held + (change + change.mT) / 2, upper=upper)


@rule("linalg_solve")
def solve(n: Call, a: Value, y: Value, /, left: bool = True) -> Value:
    if not left:
        return solve(n, a.mT, y.mT).mT
    vectors = y.rank == 1 or y.shape == a.shape[:-1]
    return n.numpy("linalg.solve", a, y[..., None])[..., 0] if vectors else n.numpy("linalg.solve", a, y)


@rule("linalg_solve_triangular")
def solve_triangular(n: Call, a: Value, y: Value, /, upper: bool, left: bool = True, unitriangular: Any = False) -> Any:
    if not left:
        return solve_triangular(n, a.mT, y.mT, not upper, True, unitriangular).mT
    if unitriangular:
        a = n.b.where(n.numpy("eye", n.b.dims(a)[-1], dtype=bool), 1, a)
    return NUMPY_RULES["pir.functions.solve_triangular"](n.b, a, y, lower=not upper)


@rule("cholesky_solve")
def cholesky_solve(n: Call, y: Value, factor: Value, /, upper: bool = False) -> Value:
    lower = factor.mT if upper else factor
    return solve_triangular(n, lower.mT, solve_triangular(n, lower, y, upper=False), upper=True)
