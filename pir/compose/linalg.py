"""Einstein summation and determinants."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from pir.base.dtypes import kind_of
from pir.compose.sizes import for_range, is_number, move_axis, require
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.reduce import wide_dtype

Labelled = tuple[Value, list[str]]
_TERM = re.compile(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*")


def _labels(term: str, hidden: int) -> list[str]:
    """One label for each axis. Those under an ellipsis are numbered from the right, so that they line up."""
    head, dots, tail = term.partition("...")
    return [*head, *(f".{i}" for i in reversed(range(hidden if dots else 0))), *tail]


def einsum(b: Builder, equation: str, operands: Sequence[Value]) -> Value:
    """NumPy's `einsum`, as one matrix product for each operand after the first."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands) or not all(map(_TERM.fullmatch, [*terms, right])):
        raise b.error(f"{equation!r} is not an equation for {len(operands)} operands")
    hidden = [x.rank - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)]
    labels = [_labels(term, count) for term, count in zip(terms, hidden, strict=True)]
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    wanted = _labels(right, max(hidden))
    ranks_fit = all(len(names) == x.rank for names, x in zip(labels, operands, strict=True))
    if not ranks_fit or len(set(wanted)) != len(wanted) or not set(wanted) <= set(sum(labels, [])):
        raise b.error(f"{equation!r} does not suit operands of ranks {[x.rank for x in operands]}")
    total, *rest = (_diagonals(b, x, names) for x, names in zip(operands, labels, strict=True))
    while rest:
        other = rest.pop(0)
        total = _contract(b, total, other, {*wanted, *(name for _, names in rest for name in names)})
    x, names = _sum_all_but(total, set(wanted))
    return _ordered(b, x, names, wanted)


def _ordered(b: Builder, x: Value, names: list[str], wanted: list[str]) -> Value:
    return x if names == wanted else b.transpose(x, [names.index(name) for name in wanted])


def _diagonals(b: Builder, x: Value, names: list[str]) -> Labelled:
    while repeated := [i for i, name in enumerate(names) if name in names[:i]]:
        second = repeated[0]
        first, dims = names.index(names[second]), b.dims(x)
        x = require(b, x, dims[first] == dims[second], f"the axes labelled {names[first]!r} differ in size")
        x = b.gather(move_axis(b, x, second, first), [b.arange(dims[first])] * 2, first)
        names = names[:second] + names[second + 1 :]
    return x, names


def _sum_all_but(operand: Labelled, kept: set[str]) -> Labelled:
    x, names = operand
    if kept.issuperset(names) and kind_of(x.dtype) == "f":
        return operand
    return x.sum([i for i, name in enumerate(names) if name not in kept]), [name for name in names if name in kept]


def _contract(b: Builder, left: Labelled, right: Labelled, needed: set[str]) -> Labelled:
    (x, xs), (y, ys) = _sum_all_but(left, needed | set(right[1])), _sum_all_but(right, needed | set(left[1]))
    batch, inner = ([name for name in xs if name in ys and (name in needed) == kept] for kept in (True, False))
    rows, columns = [name for name in xs if name not in ys], [name for name in ys if name not in xs]
    x_sizes, y_sizes = dict(zip(xs, b.dims(x), strict=True)), dict(zip(ys, b.dims(y), strict=True))
    if stretched := {name for name in inner if is_number(x_sizes[name], 1) != is_number(y_sizes[name], 1)}:
        return _contract(
            b, _sum_all_but((x, xs), set(xs) - stretched), _sum_all_but((y, ys), set(ys) - stretched), needed
        )

    def matrices(z: Value, names: list[str], down: list[str], across: list[str]) -> Value:
        sizes = dict(zip(names, b.dims(z), strict=True))
        z = _ordered(b, z, names, batch + down + across)
        if len(down) == len(across) == 1:
            return z
        return z.reshape([math.prod(sizes[name] for name in group) for group in (*zip(batch), down, across)])

    product = matrices(x, xs, rows, inner) @ matrices(y, ys, inner, columns)
    if len(rows) == len(columns) == 1:
        return product, batch + rows + columns
    shape = [*b.dims(product)[:-2], *(x_sizes[name] for name in rows), *(y_sizes[name] for name in columns)]
    return product.reshape(shape), batch + rows + columns


def determinant(b: Builder, x: Value) -> Value:
    """The determinant of the last two axes, by Gaussian elimination.

    With complete pivoting, a pivot is 0 only if all that is left is, so a singular matrix has the right slopes too.
    """
    *batch, size, columns = b.dims(x)
    x = require(b, x, size == columns, "the matrices are not square")
    count, wide = math.prod(batch), wide_dtype(x.dtype)
    each, row = b.arange(count)[:, None, None], b.arange(size)

    def swapping(k: Value, best: Value) -> Value:
        return b.where(row == k, best[:, None], b.where(row == best[:, None], k, row))

    def eliminate(k: Value, matrices: Value, product: Value) -> list[Value]:
        sizes = b.where((row >= k)[:, None] & (row >= k), abs(matrices), -1)
        down = sizes.max(2).argmax(1)
        across = sizes[b.arange(count), down].argmax(1)
        swapped = b.gather(matrices, [each, swapping(k, down)[:, :, None], swapping(k, across)[:, None, :]])
        pivot = swapped[:, k, k]
        # In place of dividing by 0, the rest is multiplied by it. That is exact for a last 2 by 2 block, and a larger
        # block of zeros has no first or second derivative but 0.
        stuck = (pivot == 0) & (k < size - 1)
        factors = b.where(row > k, swapped[:, :, k], 0) / b.where(pivot == 0, 1, pivot)[:, None]
        rest = swapped * b.where(stuck, pivot, 1)[:, None, None] - factors[:, :, None] * swapped[:, k][:, None, :]
        product = product * b.where(stuck, 1, pivot)
        return [rest, b.where((down == k) == (across == k), product, -product)]

    state = [x.astype(wide).reshape(count, size, size), b.ones([count], wide)]
    return for_range(b, size, state, eliminate)[1].reshape(batch).astype(x.dtype)
