"""`pir.jacobian` and `pir.hessian`: a map over the columns in forward mode, or over the rows in reverse mode."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, cast

import numpy as np
from xdsl.ir import Block

from pir.base.dtypes import is_complex, is_inexact
from pir.building.builder import Builder
from pir.building.inlining import inline
from pir.building.tracing import filled, mapped, values_in
from pir.capture.maps import fix_small_sizes
from pir.dialects.base import ops_of
from pir.dialects.building.mapping import stacked
from pir.dialects.building.value import Value
from pir.dialects.calls import is_or_has_call
from pir.dialects.control import FunctionOp, block_of, has_effects, reads
from pir.dialects.program import Module, copied
from pir.dialects.shape import CheckOp
from pir.dialects.types import SIZE, TensorType, tensor_type, type_of
from pir.errors import InputError, VerifyError
from pir.passes.analysis.symbolic import Shapes, Symbol, same_shape
from pir.passes.autodiff.backward import Counting
from pir.passes.autodiff.checks import after_checks, checks_under
from pir.passes.autodiff.forward import push_forward
from pir.passes.autodiff.isolating import set_results
from pir.passes.autodiff.pullback import pull_back
from pir.transforms.positions import ByPosition, Chosen
from pir.transforms.staging import Function, Staged, results_in, staged
from pir.weights.held import HeldWeights

Mode = Literal["forward", "reverse"]
Blocks = Callable[[], list[Value]]
"""Builds the derivative of each output with respect to each variable, output by output."""

ROW_COST = 2
"""About how many columns cost as much as one row."""
FEW_COLUMNS = 8
"""Up to so many are computed without running the function first, to see whether it has fewer rows."""


def jacobian(function: Function, wrt: Chosen = 0, *, mode: Mode | None = None) -> Function:
    """A function with the same parameters, that gives the derivative of the result with respect to the argument `wrt`.

    The result's axes come first, and then the argument's; and so it is with their tuples, lists and dicts. `mode` is
    by default the one that takes fewer passes.
    """
    if mode not in (None, "forward", "reverse"):
        raise InputError(f"mode must be 'forward', 'reverse' or None, not {mode!r}")
    return Jacobian(function, wrt, () if mode is None else (mode,))


def hessian(function: Function, wrt: Chosen = 0) -> Function:
    """The Jacobian of the Jacobian. For a result that is one number, it has the argument's axes twice."""
    return Jacobian(Jacobian(function, wrt, ()), wrt, ("forward", "reverse"))


class Jacobian(ByPosition):
    """It has the first of `modes` that the function allows. Without any, sizes decide."""

    def __init__(self, function: Function, wrt: Chosen, modes: tuple[Mode, ...]) -> None:
        super().__init__(function, wrt, "jacobian")
        self._modes = modes

    def _derived(self, b: Builder, run: Callable[[Any], Any], variables: Any) -> Any:
        given, results = [_tensor(x, "argument") for x in values_in(variables)], list[Any]()
        if any(is_complex(x.dtype) for x in given):
            raise InputError("a complex argument has no one Jacobian; pass its two parts, or use pir.jvp or pir.vjp")

        def forward(*arguments: Value) -> list[Value]:
            results.append(results_in(b, run(filled(variables, arguments))))
            return [_real(b, _tensor(y, "result"), given[0].dtype) for y in values_in(results)]

        _fix_sizes(b, given)
        stage = staged(b, given, forward)
        _fix_sizes(b, stage.arguments)
        blocks = iter(_Matrix(b, stage, len(given)).blocks(self._modes))

        def row(y: Value | None) -> Any:
            return None if y is None else filled(variables, [_restored(b, next(blocks), y) for _ in given])

        return mapped(row, results[0])


def _fix_sizes(b: Builder, values: Sequence[Value]) -> None:
    """Short axes that are known before the run settle the mode, and let small products be written out."""
    if b.interpreter is not None:
        fix_small_sizes(b.interpreter, [x.ssa for x in values])


def _tensor(x: Value, what: str) -> Value:
    if not isinstance(x.type, TensorType):
        raise InputError(
            f"this {what} is a list whose length only the run knows, and has no Jacobian; make it an array"
        )
    return x


def _real(b: Builder, y: Value, dtype: np.dtype[Any]) -> Value:
    if is_complex(y.dtype):
        return b.stack([y.real, y.imag])
    return y if is_inexact(y.dtype) else y.astype(dtype)


def _restored(b: Builder, block: Value, y: Value) -> Value:
    """Undoes `_real`."""
    return b.complex(block[0], block[1]) if is_complex(y.dtype) else block


class _Matrix:
    def __init__(self, b: Builder, stage: Staged, count: int) -> None:
        self.b, self.stage, self.variables = b, stage, stage.arguments[:count]
        outputs = list(stage.module.op.end.operands)
        self.outputs = outputs[: len(outputs) - len(stage.assigned)]
        self._is_checked = self._keep_checks()

    def _keep_checks(self) -> bool:
        """Gives the program an output, after those of the function, that is there only if their checks hold."""
        module, count = self.stage.module, len(self.outputs)
        checks = {check for y in self.outputs for check in checks_under(y)}
        b, outputs = Counting(module), list(module.op.end.operands)
        token = b.constant(1).ssa
        set_results(module, [*outputs[:count], after_checks(b, checks, token) if checks else token, *outputs[count:]])
        return bool(checks)

    def _copy(self) -> Module:
        return Module(copied(self.stage.module.op), HeldWeights(self.stage.module.weights))

    def blocks(self, modes: Sequence[Mode]) -> list[Value]:
        modes = modes or self._cheaper()
        if modes:
            *preferred, last = [self._by_columns if mode == "forward" else self._by_rows for mode in modes]
            for way in preferred:
                if (blocks := _possible(way)) is not None:
                    return blocks()
            return last()()
        if (columns := _possible(self._by_columns)) is None:
            return self._by_rows()()
        if (rows := _possible(self._by_rows)) is None:
            return columns()
        return self.b.branch(self._has_few_columns(), columns, rows)

    # Which mode

    def _cheaper(self) -> Sequence[Mode]:
        """The modes, the better one first; or none if that shows only in a run."""
        columns, rows = _total([x.size for x in self.variables]), _total([tensor_type(y).size for y in self.outputs])
        if rows is not None and rows <= 1:
            return "reverse", "forward"
        if rows is not None and columns is not None:
            return ("forward", "reverse") if columns <= ROW_COST * rows else ("reverse", "forward")
        shapes, inputs = Shapes(self.stage.module.op), self.stage.module.body.args[: len(self.variables)]
        is_square = len(inputs) == len(self.outputs) and all(
            same_shape(shapes[x], shapes[y]) for x, y in zip(inputs, self.outputs, strict=True)
        )
        return ("forward", "reverse") if is_square or (rows is None and (columns or math.inf) <= FEW_COLUMNS) else ()

    def _has_few_columns(self) -> Value:
        b = self.b
        columns = b.value(sum(b.count(x) for x in self.variables))
        if (rows := self._foreseen_rows()) is not None:
            return columns <= ROW_COST * rows

        def measured() -> list[Value]:
            outputs = inline(b, self._copy().program(), self.stage.arguments)[: len(self.outputs)]
            return [columns <= ROW_COST * sum(b.count(y) for y in outputs)]

        return b.branch(columns <= FEW_COLUMNS, lambda: [True], measured)[0]

    def _foreseen_rows(self) -> Value | int | None:
        """About how many there are, if the sizes of the arguments tell."""
        b, shapes = self.b, Shapes(self.stage.module.op)
        inputs = zip(self.stage.module.body.args, self.stage.arguments, strict=True)
        axes = [(size, x, axis) for own, x in inputs if _is_ranked(x) for axis, size in enumerate(shapes[own])]
        total: Any = 0
        for y in self.outputs:
            sizes = []
            for size in shapes[y]:
                if isinstance(size, Symbol):
                    found = [b.dim(x, axis) for n, x, axis in axes if isinstance(n, Symbol) and n.parts <= size.parts]
                    if not found:
                        return None
                    size = functools.reduce(b.maximum, found)
                sizes.append(size)
            total += math.prod(sizes)
        return cast("Value | int", total)

    # The two modes. Each differentiates first, which may fail, and builds nothing until it is asked to.

    def _by_columns(self) -> Blocks:
        b, module, count = self.b, self._copy(), len(self.outputs)
        if self.stage.assigned or any(map(has_effects, ops_of(module.body))):
            problem = "this function has an effect, such as printing or drawing numbers without a key"
            raise VerifyError(f"{problem}, which forward mode would repeat for each column", b.place)
        push_forward(module, range(len(self.variables)), range(count))

        def column(*tangents: Value) -> list[Value]:
            return inline(b, module.program(), [*self.stage.arguments, *tangents])[count:]

        def build() -> list[Value]:
            parts = _along_basis(b, self.variables, column)
            blocks = []
            for stacks in zip(*(part[1:] for part in parts), strict=True):
                for x, stack in zip(self.variables, stacks, strict=True):
                    last = b.transpose(stack, [*range(1, stack.rank), 0])
                    blocks.append(last.reshape([*b.dims(stack)[1:], *b.dims(x)]).astype(x.dtype))
            return self._checked(blocks, lambda: b.concat([part[0] for part in parts]).all())

        return build

    def _by_rows(self) -> Blocks:
        b, module, count = self.b, self._copy(), len(self.outputs)
        own = len(module.op.end.operands)
        backward = pull_back(module, range(len(self.variables)), range(count))

        def build() -> list[Value]:
            outputs = inline(b, module.program(), self.stage.arguments)
            *results, token = self.stage.assign(b, outputs[:own])
            parts = _along_basis(b, results, lambda *seeds: inline(b, backward.program(), [*seeds, *outputs[own:]]))
            blocks = []
            for y, stacks in zip(results, parts, strict=True):
                for x, stack in zip(self.variables, stacks, strict=True):
                    blocks.append(stack.reshape([*b.dims(y), *b.dims(x)]))
            return self._checked(blocks, lambda: token)

        return build

    def _checked(self, blocks: list[Value], token: Callable[[], Value]) -> list[Value]:
        if not self._is_checked:
            return blocks
        holds = token().astype(np.int64)
        return [self.b.emit(CheckOp, block, holds, message="a check on the result failed") for block in blocks]


def _possible(way: Callable[[], Blocks]) -> Blocks | None:
    with contextlib.suppress(VerifyError):
        return way()
    return None


def _total(sizes: Sequence[int | None]) -> int | None:
    return None if None in sizes else sum(filter(None, sizes))


def _is_ranked(x: Value) -> bool:
    return isinstance(x.type, TensorType) and x.ranked


def _along_basis(b: Builder, models: Sequence[Value], linear: Callable[..., list[Value]]) -> list[list[Value]]:
    """Calls `linear` on tensors like `models` that are 1 at one element in all, and 0 at the others.

    For each model, it gives the results for the elements of that one, stacked.
    """
    if [x.size for x in models] == [1]:
        return [[y[None] for y in linear(b.ones(models[0].shape, models[0].dtype))]]
    counts = [b.count(x) if x.size is None else x.size for x in models]
    edges = list(itertools.accumulate(counts, initial=0))
    numbers = [(b.arange(n) + start).reshape(b.dims(x)) for x, n, start in zip(models, counts, edges, strict=False)]

    def lane(i: Value) -> list[Value]:
        return linear(*((number == i).astype(x.dtype) for x, number in zip(models, numbers, strict=True)))

    total = edges[-1]  # with no lane at all, the shapes of the results would not be known
    with b.inlining():
        block = b.region([SIZE], lane)
    _take_out_shared_work(b, block)
    stacks = stacked(b, b.value(max(total, 1)) if isinstance(total, int) else b.maximum(total, 1), block)
    return [[stack[start:stop] for stack in stacks] for start, stop in itertools.pairwise(edges)]


def _take_out_shared_work(b: Builder, block: Block) -> None:
    """Moves ahead of a map what is the same in all its lanes, as the function's own values are outside its loops."""
    for op in ops_of(block)[:-1]:
        is_shared = all(block_of(value) is not block for value in reads(op))
        stays = isinstance(op, FunctionOp) or is_or_has_call(op) or has_effects(op)
        if is_shared and not stays and all(isinstance(type_of(result), TensorType) for result in op.results):
            op.detach()
            b.insert(op)
