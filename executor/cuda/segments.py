"""Runs of instructions that need nothing from the GPU, and the step that replays their recordings."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

from xdsl.ir import SSAValue

from pir.dialects.base import TensorOp, ViewOp
from pir.dialects.complex import PairsOp
from pir.dialects.constant import is_literal
from pir.dialects.slicing import IndexOp, SetSliceOp, SliceOp
from pir.dialects.types import tensor_type
from pir.errors import MemoryLimitError
from pir.executor.compile.instructions import Instruction, InstructionList, NativeInstruction, OpInstruction
from pir.executor.compile.slots import Slots
from pir.executor.cuda.gpu import MOST_QUEUED, Gpu
from pir.executor.cuda.kernels import has_kernel
from pir.executor.cuda.layout import ARENA, MAILBOX
from pir.executor.cuda.recording import Operand, Recorders, Recording, record
from pir.executor.runtime.frame import Frame, Step

LONGEST = 64
"""The most instructions in a segment."""
MOST_RECORDINGS, MOST_GRAPHS = 512, 8
"""How many of each a stage keeps."""
GRAPH_CALLS, GRAPH_SIGHTINGS = 2, 3
"""A recording becomes a graph if it has this many calls, and has lately run this often on the same addresses."""


class Segment(NativeInstruction):
    @property
    def members(self) -> list[OpInstruction]:
        return [instruction for instruction in self.code.instructions if isinstance(instruction, OpInstruction)]


def is_recordable(instruction: Instruction, on_device: Collection[SSAValue]) -> bool:
    if not isinstance(instruction, OpInstruction) or instruction.outputs[0] not in on_device:
        return False
    if isinstance(instruction.op, PairsOp):  # a recording's views keep their dtype
        return False
    return has_kernel(instruction.op) or (isinstance(instruction.op, ViewOp) and not _wanders(instruction))


def _wanders(instruction: Instruction) -> bool:
    """Whether it takes a position that may differ on each trip, and so would need a recording for each."""
    op = instruction.op
    if not isinstance(op, IndexOp | SliceOp | SetSliceOp):
        return False
    return not all(map(is_literal, instruction.inputs[op.tensor_count :]))


def _is_static(instruction: Instruction) -> bool:
    return all(tensor_type(value).size is not None for value in (*instruction.inputs, *instruction.outputs))


def form_segments(region: InstructionList, on_device: Collection[SSAValue]) -> None:
    """Groups instructions. Static shapes are kept apart from dynamic ones, so that a new shape is quick to record."""
    done: list[Instruction] = []
    pending: list[Instruction] = []

    def flush() -> None:
        done.extend([_segment(pending.copy())] if len(pending) > 1 else pending)
        pending.clear()

    for instruction in region.instructions:
        if is_recordable(instruction, on_device) and not _wanders(instruction):
            if len(pending) == LONGEST or (pending and _is_static(pending[-1]) != _is_static(instruction)):
                flush()
            pending.append(instruction)
            continue
        if not _may_overtake(instruction, pending, on_device):
            flush()
        done.append(instruction)
        for inner in () if isinstance(instruction, NativeInstruction) else instruction.regions:
            form_segments(inner, on_device)
    flush()
    region.instructions = done


def _may_overtake(instruction: Instruction, others: Sequence[Instruction], on_device: Collection[SSAValue]) -> bool:
    """Whether it is the host's own work, and may be done before `others`."""
    op = instruction.op
    if not (isinstance(instruction, OpInstruction) and isinstance(op, TensorOp)):
        return False
    if instruction.outputs[0] in on_device and not isinstance(op, ViewOp):
        return False
    reads, frees = set(instruction.inputs), set(instruction.releases)
    return all(reads.isdisjoint(other.outputs) and frees.isdisjoint(other.inputs) for other in others)


def _entering(instructions: Sequence[Instruction]) -> list[SSAValue]:
    made = {value for instruction in instructions for value in instruction.outputs}
    return list(dict.fromkeys(v for instruction in instructions for v in instruction.inputs if v not in made))


def _segment(members: list[Instruction]) -> Segment:
    made = [value for member in members for value in member.outputs]
    released = {value for member in members for value in member.releases}
    op = next((member.op for member in members if not isinstance(member.op, ViewOp)), members[0].op)
    outputs = [value for value in made if value not in released]
    return Segment(op, _entering(members), outputs, [], code=InstructionList([], members))


@dataclasses.dataclass(eq=False)
class GpuProgram:
    """What the segments of one program share."""

    gpu: Gpu
    recorders: Recorders
    on_device: Collection[SSAValue]
    check: Callable[[Any], None]
    """Raises the error that a kernel has left in a mailbox."""


def segment_step(members: Sequence[OpInstruction], slots: Slots, program: GpuProgram) -> Step:
    """Runs stage after stage. How far each gets depends on the sizes, so all but the first are made when needed."""
    for member in members:
        slots.of([*member.inputs, *member.outputs, *member.releases])
    first = _Stage(members, slots, program)
    if len(members) == 1:
        return cast(Step, first.run)
    stages, end = {0: first}, len(members)

    def step(frame: Frame) -> None:
        position = first.run(frame)
        while position < end:
            if position not in stages:
                stages[position] = _Stage(members[position:], slots, program)
            position += stages[position].run(frame)

    return step


class _Replay:
    """A recording, bound to slots."""

    def __init__(self, recording: Recording, slots: Slots, program: GpuProgram) -> None:
        self.stop, self.calls, self.checks = recording.stop, recording.calls, recording.checks
        self.op, self.work = recording.op, sum(call.work for call in recording.calls)
        numbered = list(enumerate(recording.sources, ARENA + 1))
        entries = [(base, slots[value], value in program.on_device) for base, (value, form) in numbered if not form]
        self.pointers = [(base, slot) for base, slot, on_device in entries if on_device]
        self.numbers = [(base, slot) for base, slot, on_device in entries if not on_device]
        self.blocks = [(base, form, slots.origin(value)) for base, (value, form) in numbered if form]
        self.blocks += [(ARENA, recording.arena, slots.origin(recording.op.result))] if recording.arena else []
        self.blank = [0] * (ARENA + 1 + len(numbered))
        sources = {base: slot for base, slot, _ in entries}
        self.results = [
            (slots[value], sources.get(layout.base), layout.base, None if whole else layout)
            for value, layout, whole in recording.results
        ]
        self.releases = slots.of(recording.releases)


def _is_at_start(array: Any, owner: Any) -> bool:
    return owner.count == 1 and array.data.ptr == owner.raw.data.ptr


class _Stage:
    """The instructions from some point of a segment on, with their recordings by shapes and strides."""

    def __init__(self, members: Sequence[OpInstruction], slots: Slots, program: GpuProgram) -> None:
        self.members, self.slots, self.program, self.gpu = members, slots, program, program.gpu
        entering = [value for value in _entering(members) if not is_literal(value)]
        sizes = {v for m in members if isinstance(m.op, TensorOp) for v in m.inputs[m.op.tensor_count :]}
        dying = {value for member in members for value in member.releases}
        self.tensors = slots.of(value for value in entering if value in program.on_device)
        self.sizes = slots.of(value for value in entering if value in sizes)
        self.dying = slots.of(value for value in entering if value in dying and value in program.on_device)
        self.growing = self.dying if any(member.grows for member in members) else ()
        self.replays: dict[tuple[Any, ...], _Replay] = {}
        self.sightings: dict[tuple[Any, ...], int] = {}
        self.graphs: dict[tuple[Any, ...], Callable[[], None]] = {}

    def record(self, frame: Frame, key: tuple[Any, ...]) -> _Replay:
        dying = [frame.owners[slot] for slot in self.dying]

        def entry(value: SSAValue) -> Operand:
            array, owner = frame.arrays[slot := self.slots[value]], frame.owners[slot]
            if slot not in self.dying or owner.count != dying.count(owner):
                return Operand(array, value not in self.program.on_device, None, False)
            return Operand(array, False, owner, slot in self.growing and _is_at_start(array, owner))

        replay = _Replay(record(self.program.recorders, self.members, entry), self.slots, self.program)
        if len(self.replays) >= MOST_RECORDINGS:
            self.replays = {}
        self.replays[key] = replay
        return replay

    def run(self, frame: Frame) -> int:
        """Gives the number of instructions that it has run."""
        arrays, owners, pool, gpu = frame.arrays, frame.owners, frame.pool, self.gpu
        facts: list[Any] = []
        for slot in self.tensors:
            array = arrays[slot]
            facts += (array.shape, array.strides)
        for slot in self.sizes:
            facts.append(arrays[slot].item())
        dying = [owners[slot] for slot in self.dying]
        for owner in dying:
            count = owner.count
            facts.append(owner.size if count == 1 else count == dying.count(owner) and (dying.index(owner), owner.size))
        for slot in self.growing:
            facts.append(_is_at_start(arrays[slot], owners[slot]))
        key = tuple(facts)
        replay = self.replays.get(key) or self.record(frame, key)

        bases, taken = replay.blank.copy(), {}
        for base, slot in replay.pointers:
            bases[base] = arrays[slot].data.ptr
        for base, slot in replay.numbers:
            bases[base] = int.from_bytes(arrays[slot].tobytes(), "little", signed=True)
        if replay.checks:
            bases[MAILBOX] = (mailbox := gpu.mailbox(pool)).address
            self.program.check(mailbox)
        try:
            for base, form, value in replay.blocks:
                buffer = taken[base] = pool.take(form, value)
                bases[base] = buffer.raw.data.ptr
        except MemoryLimitError as error:
            raise MemoryLimitError(f"{replay.op.name}: {error.message}", replay.op.place) from None

        if frame.deadline is None:
            self.issue(replay, bases)
        elif replay.work <= MOST_QUEUED:
            gpu.pace(frame, replay.work)
            self.issue(replay, bases)
        else:
            for call in replay.calls:
                gpu.pace(frame, call.work)
                gpu.issue([call], bases)

        for target, source, base, layout in replay.results:
            owner = owners[target] = taken[base] if source is None else owners[source]
            owner.count += 1
            array = owner.array if source is None else arrays[source]
            arrays[target] = gpu.strided(array, layout.offset, layout.shape, layout.strides) if layout else array
        for buffer in taken.values():
            buffer.release(pool)
        frame.release(replay.releases)
        return replay.stop

    def issue(self, replay: _Replay, bases: list[int]) -> None:
        if len(replay.calls) < GRAPH_CALLS:
            self.gpu.issue(replay.calls, bases)
        elif graph := self.graphs.get(key := (replay, *bases)) or self.graph(key, replay, bases):
            graph()
        else:
            self.gpu.issue(replay.calls, bases)

    def graph(self, key: tuple[Any, ...], replay: _Replay, bases: list[int]) -> Callable[[], None] | None:
        seen = self.sightings[key] = self.sightings.get(key, 0) + 1
        if seen < GRAPH_SIGHTINGS:
            if len(self.sightings) > 2 * MOST_GRAPHS:
                self.sightings = {}
            return None
        if len(self.graphs) >= MOST_GRAPHS:
            self.graphs, self.sightings = {}, {}
        graph = self.graphs[key] = self.gpu.capture(replay.calls, bases)
        return graph
