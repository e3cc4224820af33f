"""Reductions, running totals, softmax and top-k."""

from __future__ import annotations

import math
from collections.abc import Callable

from pir.compose import indexing, reductions
from pir.compose.sizes import all_static, flip, positions
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.formats.onnx.axes import dropped, marks, switch
from pir.formats.onnx.node import Node
from pir.formats.onnx.rules import Ints, rule

Fold = Callable[[Value, str], Value]
"""Reduces a tensor by "sum", "prod", "max", "min" or "mean"."""

_REDUCTIONS: dict[str, Callable[[Builder, Value, Fold], Value]] = {
    "ReduceSum": lambda b, x, fold: fold(x, "sum"),
    "ReduceProd": lambda b, x, fold: fold(x, "prod"),
    "ReduceMax": lambda b, x, fold: fold(x, "max"),
    "ReduceMin": lambda b, x, fold: fold(x, "min"),
    "ReduceMean": lambda b, x, fold: fold(x, "mean"),
    "ReduceL1": lambda b, x, fold: fold(abs(x), "sum"),
    "ReduceL2": lambda b, x, fold: reductions.p_norm_by(b, x, 2, fold),
    "ReduceSumSquare": lambda b, x, fold: fold(x * x, "sum"),
    "ReduceLogSum": lambda b, x, fold: b.log(fold(x, "sum")),
    "ReduceLogSumExp": reductions.log_sum_exp_by,
}


def _folded(b: Builder, x: Value, how: str, axes: list[int], keep: bool) -> Value:
    if how == "mean" and not all(x.shape[axis] for axis in axes):  # the mean of nothing is 0
        x = x.floating()
        return x.sum(axes, keep) / b.maximum(b.count(x, axes), 1).astype(x.dtype)
    return getattr(x, how)(axes, keep)


@rule(*_REDUCTIONS)
def reduce(
    n: Node, x: Value, which: Value | None = None, *, axes: Ints = (), keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    b = n.b
    listed = n.sizes(which, axes) or ([] if noop_with_empty_axes else list(range(x.rank)))
    if all_static(listed):
        listed = sorted(set(b.axes(listed, x.rank)))
        keep = bool(keepdims) or n.op == "ReduceLogSumExp"
        result = _REDUCTIONS[n.op](b, x, lambda y, how: _folded(b, y, how, listed, keep)).astype(x.dtype)
        return b.squeeze(result, listed) if keep and not keepdims else result
    marked = marks(b, listed, x.rank)

    def fold_axis(y: Value, how: str, axis: int) -> Value:
        return b.branch(marked[axis], lambda: [_folded(b, y, how, [axis], True)], lambda: [y])[0]

    def fold(y: Value, how: str) -> Value:
        y = y.floating() if how == "mean" else y
        for axis in range(x.rank):
            y = fold_axis(y, how, axis)
        return y

    result = _REDUCTIONS[n.op](b, x, fold).astype(x.dtype)
    return result if keepdims else b.reshape(result, dropped(b, b.dims(x), marked, len(listed)))


@rule("ArgMax", "ArgMin")
def arg_extreme(n: Node, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    b, find = n.b, Value.argmax if n.op == "ArgMax" else Value.argmin
    found = b.dim(x, axis) - 1 - find(flip(b, x, axis), axis) if select_last_index else find(x, axis)
    return b.unsqueeze(found, b.axis(axis, x.rank)) if keepdims else found


@rule("CumSum", "CumProd")
def cumulative(n: Node, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    how = "sum" if n.op == "CumSum" else "prod"
    return switch(
        n.b, n.size(axis), x.rank, lambda i: reductions.running(n.b, x, i, how, bool(exclusive), bool(reverse))
    )


@rule("Softmax", "LogSoftmax", "Hardmax")
def softmax(n: Node, x: Value, *, axis: int | None = None) -> Value:
    """Before opset 13 they work on all axes from `axis` on, taken as one."""
    b = n.b
    first = b.axis((1 if n.opset < 13 else -1) if axis is None else axis, x.rank)
    axes = range(first, x.rank if n.opset < 13 else first + 1)
    if n.op != "Hardmax":
        return b.softmax(x, axes) if n.op == "Softmax" else b.log_softmax(x, axes)
    dims = b.dims(x)
    rows = x if len(axes) == 1 else x.reshape(*dims[:first], math.prod(dims[first:]))
    hot = b.unsqueeze(rows.argmax(first), first) == positions(b, b.dim(rows, first), first, rows.rank)
    return hot.astype(x.dtype).reshape(dims)


@rule("TopK")
def top_k(
    n: Node,
    x: Value,
    count: Value | None = None,
    *,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,
    k: int | None = None,
) -> tuple[Value, Value]:
    """The results are always sorted."""
    return indexing.top_k(n.b, x, k if count is None else n.size(count), axis, bool(largest))
