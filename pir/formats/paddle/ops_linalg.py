"""Products, and the parts of a matrix."""

from __future__ import annotations

from pir.compose import layout, linalg
from pir.compose.inversion import invert
from pir.compose.sizes import at_least, at_most
from pir.dialects.building.value import Value
from pir.formats.paddle.rules import Node, Vector, rule


@rule("matmul", "bmm", "mv")
def matmul(n: Node, x: Value, y: Value, *, transpose_x: bool = False, transpose_y: bool = False) -> Value:
    return (x.mT if transpose_x and x.rank > 1 else x) @ (y.mT if transpose_y and y.rank > 1 else y)


@rule("linear_v2")
def linear(n: Node, x: Value, weight: Value, bias: Value, *, transpose_weight: bool = False) -> Value:
    return matmul(n, x, weight, transpose_y=transpose_weight) + bias


@rule("addmm", "baddbmm", wide=True)
def addmm(n: Node, offset: Value, x: Value, y: Value, *, beta: float = 1.0, alpha: float = 1.0) -> Value:
    """As in BLAS, a term whose factor is 0 is not read, so a NaN in it does not reach the result."""
    product = (x @ y) * n.like(alpha, x.dtype) if alpha else n.b.zeros_like(x @ y)
    return product + offset * n.like(beta, x.dtype) if beta else product


@rule("bilinear", wide=True)
def bilinear(n: Node, x: Value, y: Value, weight: Value, bias: Value | None) -> Value:
    result = linalg.einsum(n.b, "bi,oij,bj->bo", [x, weight, y])
    return result if bias is None else result + bias


@rule("dot", wide=True)
def dot(n: Node, x: Value, y: Value) -> Value:
    return (x * y).sum(-1)


@rule("einsum", wide=True)
def einsum(n: Node, operands: Vector, *, equation: str) -> Value:
    return linalg.einsum(n.b, equation, operands)


@rule("det")
def det(n: Node, x: Value) -> Value:
    return linalg.determinant(n.b, x)


@rule("inverse")
def inverse(n: Node, x: Value) -> Value:
    return invert(n.b, x)


@rule("tril", "triu")
def triangle(n: Node, x: Value, *, diagonal: int = 0) -> Value:
    return layout.triangle(n.b, x, diagonal, upper=n.name == "triu")


@rule("diagonal", "trace", wide=True)
def diagonal(n: Node, x: Value, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    b, pair = n.b, [n.b.axis(axis, x.rank) for axis in (axis1, axis2)]
    x = x.transpose([*(axis for axis in range(x.rank) if axis not in pair), *pair])
    (rows, columns), row, column = b.dims(x)[-2:], max(-offset, 0), max(offset, 0)
    steps = b.arange(at_least(b, at_most(b, rows - row, columns - column), 0))
    result = x[..., steps + row, steps + column]
    return result.sum(-1) if n.name == "trace" else result


@rule("diag")
def diag(n: Node, x: Value, *, offset: int = 0, padding_value: float = 0.0) -> Value:
    if x.rank == 2:
        return diagonal(n, x, offset=offset)
    b, x = n.b, x.reshape(-1)
    steps, size = b.arange(b.dim(x, 0)), b.dims(x)[0] + abs(offset)
    background = b.full([size, size], n.like(padding_value, x.dtype))
    return b.scatter(background, [steps + max(-offset, 0), steps + max(offset, 0)], x)
