"""The CUDA C++ of a program's kernels, as one file. This needs no GPU and no CuPy."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from pir.dialects.base import TensorOp
from pir.dialects.control import walk
from pir.dialects.internal import FusedOp
from pir.dialects.program import Module, Program
from pir.dialects.sizes import Sizes, known
from pir.dialects.slicing import SetSliceOp, SliceOp
from pir.dialects.types import tensor_type
from pir.errors import PirError
from pir.executor.compile.lower import lower
from pir.executor.cuda.calls import CallList, Gemm, Routines
from pir.executor.cuda.device import cuda_target
from pir.executor.cuda.inline import DoesNotFit
from pir.executor.cuda.kernels import has_kernel, recorder
from pir.executor.cuda.layout import ARENA, Layout
from pir.executor.cuda.loop_source import write_loop
from pir.executor.cuda.loops import loop_forms
from pir.executor.cuda.prelude import PRELUDE
from pir.executor.cuda.recording import Recorders
from pir.executor.cuda.sites import Sites
from pir.executor.cuda.source import ENTRY, HEAD
from pir.executor.runtime.memory import HOST
from pir.passes.pipeline import optimise

SIZE = 64
INTRODUCTION = f"""\
// The kernels for row-major operands. A size that only a run knows is taken as {SIZE}, unless a kernel's comment says
// otherwise. Sizes and strides are arguments, but they decide which kernels a product or a running sum needs.
// Left out: copies of strided tensors, transfers, cuBLAS and CuPy's own kernels.
"""


def cuda_source(program: Program, opt_level: int) -> str:
    module = Module.of(program)
    optimise(module, cuda_target(), opt_level)
    plan = lower(module, inplace=opt_level > 0)
    shared = Recorders(HOST, Routines(lambda text: text), functools.cache(recorder), Sites(walk(module.body)).numbers)
    users: dict[str, dict[str, None]] = {}
    notes: dict[str, None] = {}
    for op in walk(module.body):
        if isinstance(op, TensorOp) and has_kernel(op) and op.result in module.on_device:
            name = " ".join(member.name for member in (op.members if isinstance(op, FusedOp) else [op]))
            if (found := _recorded(op, module, shared)) is None:
                notes[f"// {name}: left out, since its shapes are not known until a run\n"] = None
                continue
            calls, size = found
            for call in calls.made:
                if isinstance(call, Gemm):
                    notes[f"// {name}: calls cuBLAS\n"] = None
                else:
                    label = name if size == SIZE else f"{name}, with unknown sizes taken as {size}"
                    users.setdefault(call.function.removeprefix(PRELUDE), {})[label] = None
    for form in loop_forms(plan.body, module.on_device).values() if opt_level == 2 else ():
        arrays = {v: None if v in form.stacks else _example(v) for v in (*form.loop.carried, *form.captures)}
        with contextlib.suppress(DoesNotFit, PirError):
            users[write_loop(form, arrays, module.on_device, shared).text] = {"pir.while, as one kernel": None}
    kernels = [_section(f"kernel{number}", *item) for number, item in enumerate(users.items())]
    return "".join([INTRODUCTION, *notes, "\n", PRELUDE, *kernels])


def _section(name: str, text: str, labels: dict[str, None]) -> str:
    comments = "".join(f"// {label}\n" for label in labels)
    return f"\n{comments}namespace {name}_parts {{\n{text.replace(HEAD, HEAD.replace(ENTRY, name))}}}\n"


def _layout(value: SSAValue, base: int, size: int) -> Layout:
    type_ = tensor_type(value)
    return Layout.dense(base, [size if n is None else n for n in type_.shape], type_.dtype)


def _example(value: SSAValue) -> Any:
    """Stands for an array: the writer of a loop reads the elements only of short integer vectors."""
    x = _layout(value, ARENA, SIZE)
    return np.full(x.shape, SIZE, x.dtype) if x.size <= SIZE else x


def _guesses(op: TensorOp) -> Iterator[int]:
    """An unknown size may have to match a known one."""
    yield SIZE
    yield from dict.fromkeys(n for value in (*op.operands, *op.results) for n in tensor_type(value).shape if n)
    yield 1


def _recorded(op: TensorOp, module: Module, shared: Recorders) -> tuple[CallList, int] | None:
    """The calls for the first guess at the unknown sizes that the op accepts, and that guess."""
    if not all(tensor_type(value).ranked for value in op.operands):
        return None
    count = op.tensor_count
    for size in _guesses(op):
        tensors = [_layout(value, base, size) for base, value in enumerate(op.operands[:count], ARENA + 1)]
        for index, value in enumerate(op.operands[:count]):
            if value not in module.on_device:
                tensors[index] = tensors[index]._replace(strides=(0,) * len(tensors[index].shape), by_value=True)
        given = op.static_operands()[count:]
        defaults = [size] * len(given)
        if isinstance(op, SliceOp | SetSliceOp):
            defaults = [n for step in op.path(given) for n in ([0] if step.is_index else [0, size, 1])]
        sizes = [n if known(n) else default for n, default in zip(given, defaults, strict=True)]
        with contextlib.suppress(PirError):
            specs = op.specs(Sizes(), [x.spec for x in tensors] + sizes)
            outs = [Layout.dense(base, *spec) for base, spec in enumerate(specs, ARENA + 1 + count)]
            shared.kernels(op)(calls := CallList(shared.routines), outs, [*tensors, *sizes])
            return calls, size
    return None
