"""Works out, without running anything, all that a run of instructions does for given shapes and strides.

Views become offsets, results that die on the way get a place in one arena, and kernels become a list of calls. What is
left for each trip is to take a few blocks from the pool, and to make the calls.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from xdsl.ir import SSAValue

from pir.base.ownership import may_grow_into, may_take_over, spare_length
from pir.dialects.base import Op, TensorOp, ViewOp
from pir.dialects.index import IndexedOp
from pir.dialects.internal import FusedOp
from pir.dialects.sizes import Sizes, Spec
from pir.dialects.slicing import ConcatOp
from pir.dialects.types import DTYPES
from pir.errors import MemoryLimitError, PirError, RunError
from pir.executor.compile.instructions import OpInstruction
from pir.executor.cuda.calls import Call, CallList, Routines
from pir.executor.cuda.kernels import Recorder
from pir.executor.cuda.layout import ARENA, Layout
from pir.executor.cuda.moves import copy
from pir.executor.cuda.nests import NestKernel
from pir.executor.runtime.memory import Form, Memory, check_size
from pir.executor.runtime.values import Buffer

_BYTE = DTYPES["ui8"]
SLACK = 64 << 10
"""A recording takes all its blocks at the start, and frees none until the end. It stops short of an instruction with
which it would hold this much more than the same instructions do at their peak when they run one by one."""


class Operand(NamedTuple):
    """A value that is there before the instructions run."""

    array: Any
    by_value: bool
    owner: Buffer | None
    """Its block, if only values that die in these instructions hold that."""
    at_start: bool
    """Whether it lies at the start of that block."""


class Result(NamedTuple):
    """A value that outlives the instructions."""

    value: SSAValue
    layout: Layout
    whole: bool
    """Whether it is just what its base is: an operand's array, or a new block's."""


@dataclass(eq=False)
class Recording:
    """Its bases are `ZERO`, `MAILBOX` and `ARENA`, and then one for each of `sources`."""

    stop: int
    """How many of the instructions it covers."""
    sources: list[tuple[SSAValue, Form | None]]
    """An entry with None, or a value with the form of the block to take for it."""
    arena: Form | None
    calls: list[Call]
    checks: bool
    results: list[Result]
    releases: list[SSAValue]
    op: Op
    """The op to name if memory runs out."""


@dataclass(eq=False)
class Recorders:
    """What all recordings of one program share."""

    memory: Memory
    routines: Routines
    kernels: Callable[[Op], Recorder]
    sites: Mapping[Op, int]


@dataclass(eq=False)
class _Block:
    layout: Layout
    room: int
    at_start: bool = True
    holders: int = 0


def record(
    shared: Recorders, instructions: Sequence[OpInstruction], entries: Callable[[SSAValue], Operand]
) -> Recording:
    """Records the first instruction, and as many more as fit."""
    trial = _Pass(shared, entries, None)
    stop = trial.walk(instructions)
    outliving = {trial.storages[value] for value in trial.made}
    final = _Pass(shared, entries, {number for number, storage in enumerate(trial.new) if storage in outliving})
    final.specs = trial.specs
    final.walk(instructions[:stop])
    calls, layouts = final.calls, final.layouts
    results = [
        Result(v, layouts[v], layouts[v] == final.storages[v].layout and layouts[v].base != ARENA) for v in final.made
    ]
    ops = [instruction.op for instruction in instructions[:stop]]
    return Recording(
        stop,
        final.sources,
        Form((calls.arena,), _BYTE, shared.memory) if calls.arena else None,
        calls.made,
        any(isinstance(op, IndexedOp) for op in ops),
        results,
        final.released,
        next((op for op in reversed(ops) if not isinstance(op, ViewOp)), ops[-1]),
    )


class _Pass:
    """The first pass, without `outliving`, only finds which of the new blocks outlive the instructions."""

    def __init__(
        self, shared: Recorders, entries: Callable[[SSAValue], Operand], outliving: Collection[int] | None
    ) -> None:
        self.shared, self.entries, self.outliving = shared, entries, outliving
        self.calls = CallList(shared.routines)
        self.layouts: dict[SSAValue, Layout] = {}
        self.storages: dict[SSAValue, _Block] = {}
        self.blocks: dict[Buffer, _Block] = {}
        self.specs: dict[Op, list[Spec]] = {}
        self.sources: list[tuple[SSAValue, Form | None]] = []
        self.new: list[_Block] = []
        self.made: dict[SSAValue, None] = {}
        self.released: list[SSAValue] = []
        self.held = self.live = self.peak = 0
        """Bytes beyond those at the start: all that are taken; and what running one by one has now, and had at most."""

    def walk(self, instructions: Sequence[OpInstruction]) -> int:
        for count, instruction in enumerate(instructions):
            try:
                if not self.visit(instruction):
                    return count
            except PirError as error:
                message = error.message if error.place else f"{instruction.op.name}: {error.message}"
                kind = MemoryLimitError if isinstance(error, MemoryLimitError) else RunError
                raise kind(message, error.place or instruction.op.place) from None
        return len(instructions)

    def operand(self, value: SSAValue) -> Layout:
        if value not in self.layouts:
            array, by_value, owner, at_start = self.entries(value)
            strides = (0,) * array.ndim if by_value else array.strides
            layout = Layout(self.base(value, None), 0, array.shape, strides, array.dtype, by_value)
            storage = _Block(layout, 0, False, 1)
            if owner:  # other entries may be views of the same block
                storage = self.blocks.setdefault(owner, _Block(layout, owner.size, at_start, owner.count))
            self.layouts[value], self.storages[value] = layout, storage
        return self.layouts[value]

    def base(self, value: SSAValue, form: Form | None) -> int:
        self.sources.append((value, form))
        return ARENA + len(self.sources)

    def hold(self, value: SSAValue, layout: Layout, storage: _Block) -> None:
        self.layouts[value], self.storages[value] = layout, storage
        storage.holders += 1

    def visit(self, instruction: OpInstruction) -> bool:
        op, inputs = instruction.op, instruction.inputs
        assert isinstance(op, TensorOp)
        tensors = [self.operand(value) for value in inputs[: op.tensor_count]]
        sizes = [self.entries(value).array.item() for value in inputs[op.tensor_count :]]
        if op not in self.specs:
            self.specs[op] = op.specs(Sizes(), [x.spec for x in tensors] + sizes)
        specs = self.specs[op]
        if isinstance(op, ViewOp) and (view := viewed(op, tensors[0], specs[0], sizes)):
            self.hold(op.result, view, self.storages[inputs[0]])
        else:
            if not self.claim_results(instruction, specs):
                return False
            outs = [self.layouts[value] for value in op.results]
            if self.outliving is not None:
                self.fill(op, outs, tensors, sizes)
        self.made.update(dict.fromkeys(op.results))
        for value in instruction.releases:
            if value in self.storages:
                (storage := self.storages[value]).holders -= 1
                self.live -= 0 if storage.holders else storage.room
            if value in self.made:
                del self.made[value]
            else:
                self.released.append(value)
        return True

    def fill(self, op: TensorOp, outs: list[Layout], tensors: list[Layout], sizes: list[int]) -> None:
        calls, top = self.calls, self.calls.top
        if isinstance(op, ViewOp):
            copy(calls, outs[0].reshaped(tensors[0].shape), tensors[0])
        else:
            calls.site = self.shared.sites[op]
            self.shared.kernels(op)(calls, outs, [*tensors, *sizes])
        calls.top = top

    def claim_results(self, instruction: OpInstruction, specs: Sequence[Spec]) -> bool:
        """Finds memory for them; or does nothing, if that would be too much."""
        taken: dict[SSAValue, tuple[Layout, _Block]] = {}
        wanted: list[tuple[SSAValue, Spec, Form]] = []
        for index, (value, spec) in enumerate(zip(instruction.outputs, specs, strict=True)):
            if found := self.extended(instruction, spec) or self.overwritten(instruction, index, spec, taken):
                taken[value] = found
            else:
                wanted.append((value, spec, Form(_allocated(instruction, spec), spec.dtype, self.shared.memory)))
        needed = sum(form.size for _, _, form in wanted)
        peak = max(self.peak, self.live + needed)
        if self.held + needed > peak + SLACK:
            return False
        self.held, self.live, self.peak = self.held + needed, self.live + needed, peak
        for value, spec, form in wanted:
            if self.outliving is None or len(self.new) in self.outliving:
                block = Layout.dense(self.base(value, form), form.shape, form.dtype)
            else:
                block = Layout.dense(ARENA, form.shape, form.dtype, self.calls.scratch((form.size,), _BYTE).offset)
            self.new.append(storage := _Block(block, form.size))
            taken[value] = (_start_of(storage, instruction.op, spec) if instruction.grows else block), storage
        for value, (layout, storage) in taken.items():
            self.hold(value, layout, storage)
        return True

    def overwritten(self, instruction: OpInstruction, index: int, spec: Spec, taken: dict[SSAValue, Any]) -> Any:
        """The layout and storage of a dying operand that can be the result, or None."""
        nbytes = math.prod(spec.shape) * spec.dtype.itemsize
        for source in () if is_row(self.shared.kernels, instruction.op, index) else instruction.reuses[index]:
            found = layout, storage = self.layouts[source], self.storages[source]
            fits = (
                storage.room and may_take_over(storage.room, nbytes) and layout.shape == spec.shape and layout.is_dense
            )
            if fits and storage.holders == 1 and found not in taken.values():
                return found
        return None

    def extended(self, instruction: OpInstruction, spec: Spec) -> Any:
        """The same for a concat that grows, if its first operand is the start of a block with room for the result."""
        if not instruction.grows:
            return None
        first, storage = self.layouts[instruction.inputs[0]], self.storages[instruction.inputs[0]]
        nbytes = math.prod(spec.shape) * spec.dtype.itemsize
        if not (storage.holders == 1 and storage.at_start and first.size and may_grow_into(storage.room, nbytes)):
            return None
        longer = _start_of(storage, instruction.op, spec)
        steps = zip(first.shape, first.strides, longer.strides, strict=True)
        return (
            (longer, storage) if first.offset == longer.offset and all(n == 1 or s == t for n, s, t in steps) else None
        )


def _allocated(instruction: OpInstruction, spec: Spec) -> Sequence[int]:
    if not (instruction.grows and isinstance(op := instruction.op, ConcatOp)):
        return spec.shape
    return (*spec.shape[: op.axis], spare_length(spec.shape[op.axis]), *spec.shape[op.axis + 1 :])


def _start_of(storage: _Block, op: Op, spec: Spec) -> Layout:
    """A concat's result, as the start along its axis of the longest such tensor that the block can hold."""
    assert isinstance(op, ConcatOp)
    before, after = spec.shape[: op.axis], spec.shape[op.axis + 1 :]
    longest = storage.room // max(1, math.prod(before + after) * spec.dtype.itemsize)
    block = Layout.dense(storage.layout.base, (*before, longest, *after), spec.dtype, storage.layout.offset)
    return block.part(op.axis, 0, spec.shape[op.axis])


def viewed(op: ViewOp, x: Layout, out: Spec, sizes: Sequence[int]) -> Layout | None:
    """None where the result has to be a copy."""
    check_size(out.shape, out.dtype.itemsize)
    if not x.size or 0 in out.shape:
        return x.seen_as(out.shape, (0,) * out.rank)
    found = op.restride(Sizes(), x.spec, x.strides, out, *sizes)
    if found is None:
        return x.reshaped(out.shape) if x.is_dense else None
    strides = [0 if n == 1 else stride for n, stride in zip(out.shape, found[1], strict=True)]
    return x.seen_as(out.shape, strides, found[0])


def is_row(kernels: Callable[[Op], Recorder], op: Op, index: int) -> bool:
    """Whether a result is stored by one thread while others may still be reading, so that it needs memory of its own."""
    kernel = kernels(op) if isinstance(op, FusedOp) else None
    return isinstance(kernel, NestKernel) and kernel.nest.outputs[index] in kernel.nest.row_outputs
