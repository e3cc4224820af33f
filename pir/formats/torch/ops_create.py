"""Making tensors, and filling or copying them. A tensor that PyTorch leaves uninitialised is zeros."""

from __future__ import annotations

from typing import Any

from pir.base.dtypes import kind_of
from pir.compose.sizes import Size, at_least
from pir.dialects.building.value import Value
from pir.dialects.types import F64, I64
from pir.formats.torch.rules import Call, Scalar, rule


def _full(n: Call, sizes: list[Size], value: Scalar) -> Value:
    return n.b.broadcast_to(n.cast(value, n.declared.dtype), sizes)


def _enter(name: str, number: int) -> None:
    rule(name)(lambda n, size, /: _full(n, size, number))
    rule(f"new_{name}", wide=False)(lambda n, x, size, /: _full(n, size, number))
    rule(f"{name}_like", wide=False)(lambda n, x, /: _full(n, n.b.dims(x), number))


_enter("zeros", 0)
_enter("ones", 1)
_enter("empty", 0)
rule("empty_strided empty_permuted")(lambda n, size, layout, /: _full(n, size, 0))
rule("new_empty_strided", wide=False)(lambda n, x, size, stride, /: _full(n, size, 0))
rule("full")(lambda n, size, value, /: _full(n, size, value))
rule("new_full", wide=False)(lambda n, x, size, value, /: _full(n, size, value))
rule("full_like fill", wide=False)(lambda n, x, value, /: _full(n, n.b.dims(x), value))
rule("zero", wide=False)(lambda n, x, /: _full(n, n.b.dims(x), 0))
rule("scalar_tensor")(lambda n, value, /: _full(n, [], value))
rule("clone _to_copy lift_fresh_copy", wide=False)(lambda n, x, /: x)


@rule("copy", wide=False)
def copy(n: Call, x: Value, source: Scalar, /) -> Value:
    source = n.b.value(source)
    return _full(n, n.b.dims(x), n.b.squeeze(source, range(max(source.rank - x.rank, 0))))


@rule("arange")
def arange(n: Call, first: Scalar, /, end: Scalar = None, step: Scalar = 1) -> Value:
    start, end = (0, first) if end is None else (first, end)
    bounds = [n.b.value(x) for x in (start, end, step)]
    if kind_of(n.dtype) == "f" and any(x.dtype == F64 for x in bounds):
        start, end, step = (x.astype(F64) for x in bounds)
        count = n.declared.shape[0]
        return start + n.b.arange(n.b.ceil((end - start) / step).astype(I64) if count is None else count) * step
    return n.numpy("arange", *(x.astype(I64) for x in bounds))


@rule("linspace")
def linspace(n: Call, start: Scalar, end: Scalar, steps: Size, /) -> Value:
    if kind_of(n.dtype) != "f":
        start, end = n.cast(start), n.cast(end)
    start, end, i = n.cast(start, F64), n.cast(end, F64), n.b.arange(steps)
    step = (end - start) / at_least(n.b, steps - 1, 1)
    return n.b.where((i < steps // 2) | (i == 0), start + step * i, end - step * (steps - 1 - i))


@rule("logspace")
def logspace(n: Call, start: Scalar, end: Scalar, steps: Size, /, base: float = 10.0) -> Value:
    return base ** linspace(n, start, end, steps)


@rule("eye")
def eye(n: Call, rows: Size, /, m: Size = None) -> Value:
    return n.b.arange(rows)[:, None] == n.b.arange(rows if m is None else m)


@rule("one_hot")
def one_hot(n: Call, x: Value, /, num_classes: Size = -1) -> Value:
    count = x.max() + 1 if isinstance(num_classes, int) and num_classes < 0 else num_classes
    return n.b.check(x, (x >= 0) & (x < count), "a class is out of range")[..., None] == n.b.arange(count)


@rule("tril_indices triu_indices")
def triangle_indices(n: Call, rows: Size, columns: Size, /, offset: int = 0) -> Any:
    above = n.b.arange(columns) - n.b.arange(rows)[:, None]
    return n.b.stack(n.b.nonzero(above <= offset if n.node.op == "tril_indices" else above >= offset))
