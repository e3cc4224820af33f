"""One compilation: the passes, lowering and code generation, from a module to an artifact."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from pir.dialects.base import Op
from pir.dialects.constant import ConstantOp, WeightOp
from pir.dialects.control import ProgramOp, walk
from pir.dialects.conv import ConvolutionOp
from pir.dialects.effects import first_send
from pir.dialects.internal import PauseOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.program import Module, port_of
from pir.dialects.state import assigns_to_outputs
from pir.dialects.types import type_of
from pir.executor.artifact import (
    Artifact,
    Body,
    Bound,
    Branch,
    Call,
    Fit,
    Fitted,
    Invoke,
    Loop,
    Move,
    Pause,
    Procedure,
    Record,
    Send,
)
from pir.executor.compile.backend import Backend
from pir.executor.compile.cpu import fallbacks, generate
from pir.executor.compile.cpu.emit.shared import Shared
from pir.executor.compile.cpu.products.packing import pack
from pir.executor.compile.cpu.region.timing import TimerTable
from pir.executor.compile.fit import Fitter
from pir.executor.compile.instructions import (
    CallInstruction,
    FunctionPlan,
    IfInstruction,
    Instruction,
    InstructionList,
    NativeInstruction,
    OpInstruction,
    Plan,
    SendInstruction,
    WhileInstruction,
    YieldInstruction,
)
from pir.executor.compile.literals import Literals
from pir.executor.compile.lower import lower
from pir.executor.compile.overwrites import take_overwrites
from pir.executor.compile.slots import Slots
from pir.executor.compile.written import written_ports
from pir.passes.autodiff import can_be_fitted
from pir.passes.pipeline import announce, optimise
from pir.weights.table import Weight, WeightTable


@dataclass
class Compilation:
    artifact: Artifact
    made: list[Weight]
    """The constants, and what was folded."""
    ops: list[Op]
    """The ops that run on reference kernels."""

    # For tools: what the artifact was made from.
    module: Module
    plan: Plan
    slots: Slots
    instructions: dict[Record, Instruction]
    timers: TimerTable | None


class Lowered:
    """A program after the passes, as an instruction list that is grouped for its device."""

    def __init__(
        self, op: ProgramOp, weights: WeightTable, backend: Backend, fit: Fit, tried: Collection[Fitted] = ()
    ) -> None:
        """Takes `op` over."""
        self.module = module = Module(op, weights)
        self.backend, options = backend, backend.options
        self.streams = first_send(module.body) is not None
        has_fits = can_be_fitted(module)
        inputs, outputs = module.program().inputs, module.program().outputs
        self.written = written_ports(options.written, inputs, outputs, self.streams)
        assigned = {weight.key: port_of(weight.key, weight.type) for weight in assigns_to_outputs(op)}
        trainable = {item.key for item in walk(module.body) if isinstance(item, WeightOp) and item.trainable}
        self.literals = Literals(module.weights, weights, trainable)

        limited = options.memory_limit is not None
        self.fitter = Fitter(module, options, fit, tried) if limited and has_fits else None
        optimise(module, backend.target(), options.opt_level, options.inplace, options.memory_limit, self.fitter)
        if options.opt_level:
            pack(module, self.literals, backend.is_native)
            announce(pack, module)
        # A stream's weights may be read between its items, and a fit may run the program twice.
        journals = assigned and backend.keeps_journal() and not (self.streams or self.fitter)
        self.overwritten = take_overwrites(op, [*assigned]) if journals else {}
        self.assigned = [key for key in assigned if key not in self.overwritten]
        self.ports = inputs, outputs + [assigned[key] for key in self.assigned]
        overwrites = {update for updates in self.overwritten.values() for update in updates}
        self.plan = lower(module, options.inplace and options.opt_level > 0, overwrites)
        backend.group(module, self.plan)
        self.slots = Slots()
        self.timers = TimerTable() if options.timed else None

    def generated(self) -> generate.Generated | None:
        """The LLVM IR of the instructions that the CPU runs natively, if there are any."""
        options = self.backend.options
        # A run that does not fit its limit is made again, on the same inputs.
        lent = [] if self.fitter or not options.inplace else [self.plan.inputs[number] for number in self.written]
        shared = Shared(self.module, self.literals, self.slots, options.pool.poisons, lent)
        strided = {n: output for n, output in self.written.items() if self.ports[0][n].name in options.strided}
        return generate.generate(shared, self.module, self.plan, self.timers, self.backend.may_be_whole(), strided)


def finish(lowered: Lowered, for_linker: bool = False) -> Compilation:
    """With `for_linker`, the object files are in the format of the target's system, and not for pir's own loader."""
    module, plan, slots, generated = lowered.module, lowered.plan, lowered.slots, lowered.generated()
    code = generated.machine_code(for_linker) if generated else None
    writer = _Writer(lowered.backend, slots, generated, plan)
    inputs, outputs = (
        [(port, slots[value], slots.origin(value)) for port, value in zip(ports, values, strict=True)]
        for ports, values in zip(lowered.ports, (plan.inputs, plan.outputs), strict=True)
    )
    body = writer.block(plan.body)
    procedures = [*map(writer.procedure, writer.functions)]
    stored = (op for op in walk(module.body) if isinstance(op, ConstantOp | WeightOp))
    literals = {slots[op.result]: lowered.literals.of(op) for op in stored if op.result in slots}
    artifact = Artifact(
        inputs=inputs,
        outputs=outputs,
        origins=slots.origins,
        written=lowered.written,
        assigned=lowered.assigned,
        overwritten=[*lowered.overwritten],
        body=body,
        procedures=procedures,
        streams=lowered.streams or any(isinstance(record, Pause) for record in body.instructions),
        takes_replies=any(isinstance(item, SendInstruction) and item.outputs for item in plan.body.walk()),
        slots=len(slots),
        on_device=frozenset(slot for value, slot in slots.items() if value in lowered.backend.on_device),
        literals=literals,
        code=code,
        calls_blas=any(isinstance(op, MatMulOp | ConvolutionOp) for op in writer.ops),
        fitted=lowered.fitter.outcome if lowered.fitter else None,
        notes=(generated.notes if generated else []) + fallbacks.notes(plan, lowered.backend.options),
    )
    used = {literal.source for literal in (*literals.values(), *(code.literals if code else ())) if literal}
    made = lowered.literals.finish(used)
    return Compilation(artifact, made, writer.ops, module, plan, slots, writer.instructions, lowered.timers)


class _Writer:
    """Writes instructions as records."""

    def __init__(self, backend: Backend, slots: Slots, generated: generate.Generated | None, plan: Plan) -> None:
        self.backend, self.slots, self.generated = backend, slots, generated
        self.functions = [function for function in plan.functions if not function.is_native]
        self.ops: list[Op] = []
        self.instructions: dict[Record, Instruction] = {}

    def block(self, region: InstructionList) -> Body:
        records = {self.record(instruction): instruction for instruction in region.instructions}
        self.instructions |= records
        return Body(self.slots.of(region.on_entry), list(records))

    def procedure(self, function: FunctionPlan) -> Procedure:
        slots, body = self.slots, self.block(function.body)
        own = dict.fromkeys(function.parameters)
        for item in function.body.walk():
            own |= dict.fromkeys(value for value in item.outputs if value in slots)
        return Procedure(slots.of(function.parameters), slots.of(function.results), slots.of(own), body)

    def record(self, instruction: Instruction) -> Record:
        slots = self.slots
        if step := self.backend.bind(instruction, slots):
            return Bound(*slots.fields(instruction), step)
        if isinstance(instruction, YieldInstruction):
            return Move(*slots.fields(instruction))
        if isinstance(instruction, SendInstruction):
            return Send(*slots.fields(instruction), instruction.form, slots.reply(instruction))
        if isinstance(instruction, IfInstruction):
            then, otherwise = map(self.block, instruction.branches)
            return Branch(*slots.fields(instruction), then, otherwise)
        if isinstance(instruction, WhileInstruction):
            enter, body = Move(*slots.fields(instruction.enter)), self.block(instruction.body)
            return Loop(*slots.fields(instruction), enter, body, self.backend.shortcut(instruction, slots))
        if isinstance(instruction, CallInstruction):
            label, inputs, outputs, releases = slots.fields(instruction)
            unused = tuple(slot for slot in releases if slot in outputs)
            handed = tuple(slot for slot in releases if slot in inputs)
            return Invoke(label, inputs, outputs, unused, self.functions.index(instruction.function), handed)
        if isinstance(instruction, NativeInstruction):
            assert self.generated
            name, in_frame = self.generated.regions[instruction].name, self.generated.shared.in_frame
            arguments, results = tuple(map(in_frame, instruction.inputs)), tuple(map(in_frame, instruction.outputs))
            sends = any(isinstance(item, SendInstruction) for item in instruction.code.walk())
            return Call(*slots.fields(instruction), name, arguments, results, sends)
        assert isinstance(instruction, OpInstruction)
        if isinstance(instruction.op, PauseOp):
            ports = tuple(port_of("gradient", type_of(value)) for value in instruction.outputs)
            return Pause(*slots.fields(instruction), tuple(map(slots.origin, instruction.inputs)), ports)
        self.ops.append(instruction.op)
        return slots.reference(instruction, len(self.ops) - 1)
