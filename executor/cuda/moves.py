"""Kernels that move elements, or find their positions: copies, joins, pads, gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pir.dialects.bits import BitCastOp
from pir.dialects.index import GatherOp, IndexedOp, ScatterOp
from pir.dialects.reduce import ArgExtremeOp
from pir.dialects.shape import IotaOp
from pir.dialects.sizes import Sizes
from pir.dialects.slicing import ConcatOp, PadOp, SetSliceOp, located
from pir.dialects.types import F32, F64, I32, I64, DType
from pir.executor.cuda.calls import CallList
from pir.executor.cuda.layout import MAILBOX, Layout, row_major
from pir.executor.cuda.scalars import Term, apply, c_type, from_stored, stored_type, to_stored
from pir.executor.cuda.source import Code, Total


def copy(calls: CallList, out: Layout, x: Layout) -> None:
    """`x` broadcasts. It may be `out` itself, but must not otherwise overlap it."""
    if (x.base, x.offset, x.shape) != (out.base, out.offset, out.shape):
        calls.launch(_write_copy, (), [out.bits(), x.broadcast(out.shape).bits()], out.shape)


def _write_copy(code: Code) -> None:
    code.store(0, code.load(1))


def bitcast(calls: CallList, op: BitCastOp, out: Layout, x: Layout) -> None:
    copy(calls, out, x)


def concat(calls: CallList, op: ConcatOp, out: Layout, *parts: Layout) -> None:
    start = 0
    for part in parts:
        copy(calls, out.part(op.axis, start, part.shape[op.axis]), part)
        start += part.shape[op.axis]


def set_slice(calls: CallList, op: SetSliceOp, out: Layout, x: Layout, update: Layout, *bounds: int) -> None:
    copy(calls, out, x)
    part = located(Sizes(), out.shape, out.strides, op.path(bounds))
    copy(calls, out.seen_as(part.shape, part.strides, part.offset), update)


def padding(shape: Sequence[int], widths: Sequence[int], inputs: Sequence[Layout]) -> tuple[list[Layout], list[int]]:
    """For loops over a padded `shape`: the inputs followed by a coordinate for each axis, and the coordinates' limits."""
    operands, limits, befores = [], [], widths[::2]
    for x in (x.broadcast(shape) for x in inputs):
        operands.append(x.stepping(x.strides, -sum(n * s for n, s in zip(befores, x.strides, strict=True))))
    for axis, size in enumerate(shape):
        padded = bool(widths[2 * axis] or widths[2 * axis + 1])  # the loops over the other axes can then merge
        operands.append(Layout.coordinate(-befores[axis], [int(padded and a == axis) for a in range(len(shape))]))
        limits.append(size if padded else 1)
    return operands, limits


def pad(calls: CallList, op: PadOp, out: Layout, x: Layout, fill: Layout, *widths: int) -> None:
    operands, limits = padding(x.shape, widths, [fill.bits(), x.bits()])
    calls.launch(_write_pad, (), [out.bits(), *operands], out.shape, numbers=limits)


def _write_pad(code: Code) -> None:
    with code.block(f"if ({code.inside(3, code.signature.numbers)})"):
        code.store(0, code.load(2))
    with code.block("else"):
        code.store(0, code.load(1))


def iota(calls: CallList, op: IotaOp, out: Layout, length: int) -> None:
    calls.launch(_write_iota, (), [out], out.shape)


def _write_iota(code: Code) -> None:
    code.store(0, Term("row", I64))


def arg_extreme(calls: CallList, op: ArgExtremeOp, out: Layout, x: Layout) -> None:
    last = x.with_last(op.axis)
    calls.launch(_write_arg_extreme, (op.BEATS,), [out, last], out.shape, last.shape[-1:])


def search(code: Code, beats: str, dtype: DType) -> Total:
    """A total of `{value, index}` pairs, which keeps the first value that nothing `beats`. Its index starts at -1."""

    def combine(a: str, b: str) -> str:
        wins = apply(beats, Term(f"{a}.value", dtype), Term(f"{b}.value", dtype))
        return f"better({a}, {b}, {wins.text}) ? {a} : {b}"

    return code.total(f"Found<{c_type(dtype)}>", "{0, -1}", combine)


def _write_arg_extreme(code: Code, beats: str) -> None:
    best = search(code, beats, code.dtype(1))
    with code.sweep([best]):
        code.accumulate(best, f"{{{code.load(1).text}, {code.position.text}}}")
    with code.once():
        code.store(0, Term(f"{best.name}.index", I64))


def gather(calls: CallList, op: GatherOp, out: Layout, x: Layout, *indices: Layout) -> None:
    _indexed(calls, op, "get", x.bits(), out.bits(), indices)


def scatter(calls: CallList, op: ScatterOp, out: Layout, x: Layout, updates: Layout, *indices: Layout) -> None:
    copy(calls, out, x)
    updates = updates.broadcast(op.picked_shape(Sizes(), x.spec, [index.spec for index in indices]))
    if op.mode == "set":
        out, updates = out.bits(), updates.bits()
    _indexed(calls, op, op.mode, out, updates, indices)


def _indexed(calls: CallList, op: IndexedOp, mode: str, x: Layout, picked: Layout, indices: Sequence[Layout]) -> None:
    """Loops over `picked`, which has the shape of `x[:, ..., i, j, ...]`."""
    start, stop = op.axis, op.axis + len(indices)
    picks = picked.shape[start : len(picked.shape) - len(x.shape) + stop]
    numbers = [calls.site, *x.shape[start:stop], *x.strides[start:stop]]
    mailbox, spread = Layout.dense(MAILBOX, (), I64), [index.broadcast(picks) for index in indices]
    if not picked.size:  # the indices must be in range even so
        calls.launch(_write_indexed, ("check",), [mailbox, *spread], picks, numbers=numbers)
        return
    rest = x.stepping([*x.strides[:start], *[0] * len(picks), *x.strides[stop:]])
    spread = [index.stepping([*[0] * start, *index.strides]) for index in spread]
    operands = [mailbox, *spread, rest, picked]
    if mode == "set" and any(size > 1 and step for size, step in zip(picks, picked.strides[start:], strict=False)):
        # Threads race, so each position first learns the number of the last update that names it.
        top, winners = calls.top, calls.scratch(x.shape[start:stop], I64)
        on_table = [calls.site, *winners.shape, *winners.strides]
        claims = [mailbox, *(index.broadcast(picks) for index in indices), winners.stepping(())]
        for step in ("clear", "claim"):
            calls.launch(_write_indexed, (step,), claims, picks, numbers=on_table)
        operands += [winners.stepping(()), Layout.coordinate(0, [*[0] * start, *row_major(picks, 1)])]
        calls.launch(_write_indexed, ("set last",), operands, picked.shape, numbers=numbers)
        calls.top = top
    else:
        calls.launch(_write_indexed, (mode,), operands, picked.shape, numbers=numbers)


def _write_indexed(code: Code, mode: str) -> None:
    count = code.signature.numbers // 2
    x, picked, winners, turn = range(1 + count, 5 + count)
    code.line("i64 shift = 0, place = 0; bool good = true;")
    for axis in range(count):
        index, size = code.cast(code.load(1 + axis), I64).text, code.number(1 + axis)
        with code.block(f"if ({index} < -{size} || {index} >= {size})"):
            code.line(f"good = false; report(p.word[0], {code.number(0)}, {axis}, {index}, {size});")
        with code.block("else"):
            code.line(f"const i64 position = {index} < 0 ? {index} + {size} : {index};")
            code.line(f"shift += position * {code.number(1 + count + axis)}; place = place * {size} + position;")
    if mode == "check":
        return
    with code.block("if (good)"):
        if mode == "get":
            code.store(picked, code.load(x, "shift"))
        elif mode == "set":
            code.store(x, code.load(picked), "shift")
        elif mode == "set last":
            with code.block(f"if ({code.load(winners, f'place * {I64.itemsize}').text} == {code.at(turn)})"):
                code.store(x, code.load(picked), "shift")
        elif mode == "clear":
            code.store(x, code.constant(0, I64), "shift")
        elif mode == "claim":
            code.line(_atomically("max", f"{code.at(x)} + shift", Term("row", I64)))
        else:
            code.line(_atomically(mode, f"{code.at(x)} + shift", code.load(picked)))
    if mode == "get":  # later kernels run before the host hears of the failure: they must not read stale bytes
        with code.block("else"):
            code.store(picked, code.constant(0, code.dtype(picked)))


_NATIVE_ADDS: dict[Any, str] = {F32: "float", F64: "double", I32: "i32", I64: "u64"}


def _atomically(primitive: str, address: str, update: Term) -> str:
    dtype, stored = update.dtype, stored_type(update.dtype)
    if primitive == "add" and dtype in _NATIVE_ADDS:
        return f"atomicAdd(({_NATIVE_ADDS[dtype]}*)({address}), ({_NATIVE_ADDS[dtype]}){update.text});"
    changed = to_stored(apply(primitive, Term(from_stored("old", dtype), dtype), update))
    word = "u64" if dtype.itemsize == 8 else "u32"
    return f"update<{stored}, {word}>({address}, [=]({stored} old) {{ return {changed}; }});"
