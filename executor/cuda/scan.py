"""Running sums. Each thread takes a short stretch, and starts from the running sum of the stretches before it."""

from __future__ import annotations

from pir.dialects.reduce import CumSumOp, wide_dtype
from pir.executor.cuda.calls import CallList
from pir.executor.cuda.layout import Layout
from pir.executor.cuda.source import Code

STRETCH = 32


def cumsum(calls: CallList, op: CumSumOp, out: Layout, x: Layout) -> None:
    _scan(calls, out.with_last(op.axis), x.with_last(op.axis))


def _scan(calls: CallList, out: Layout, x: Layout) -> None:
    """Along the last axis. `out` may be `x`."""
    *rows, length = x.shape
    shape, numbers = (*rows, -(-length // STRETCH)), (length, out.strides[-1], x.strides[-1])
    operands = [y.stepping((*y.strides[:-1], STRETCH * y.strides[-1])) for y in (out, x)]
    operands.append(Layout.coordinate(0, [*[0] * len(rows), STRETCH]))
    if shape[-1] > 1:
        sums = calls.scratch(shape, wide_dtype(x.dtype))
        calls.launch(_write_scan, (False,), [sums, *operands[1:]], shape, numbers=numbers)
        _scan(calls, sums, sums)
        operands.append(sums.stepping(sums.strides, -sums.dtype.itemsize))
    calls.launch(_write_scan, (True,), operands, shape, numbers=numbers)


def _write_scan(code: Code, running: bool) -> None:
    total, value = code.running("add", -0.0, code.dtype(1))
    if len(code.signature.operands) > 3:
        with code.block(f"if ({code.at(2)} > 0)"):
            code.accumulate(total, code.load(3).text)
    with code.block(f"for (int j = 0; j < {STRETCH} && {code.at(2)} + j < {code.number(0)}; ++j)"):
        code.accumulate(total, code.load(1, f"j * {code.number(2)}").text)
        if running:
            code.store(0, value, f"j * {code.number(1)}")
    if not running:
        code.store(0, value)
