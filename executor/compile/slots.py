"""Numbers the values that the interpreter holds, and describes values and ops as plain data."""

from __future__ import annotations

from collections.abc import Iterable

from xdsl.ir import SSAValue

from pir.base.items import part_names
from pir.base.ports import Port
from pir.dialects.base import Op
from pir.dialects.control import terminator
from pir.dialects.internal import FusedOp
from pir.dialects.types import tensor_type, type_of
from pir.executor.artifact import Label, Origin, Reference, Reply, SlotNumbers
from pir.executor.compile.instructions import Instruction, OpInstruction, SendInstruction


def maker(value: SSAValue) -> Op | None:
    """The op of the user's program that made `value`; None for an input."""
    if isinstance(value.owner, FusedOp):
        value = terminator(value.owner.body).operands[value.owner.results.index(value)]
    return value.owner if isinstance(value.owner, Op) else None


def label(op: Op) -> Label:
    return Label(op.name, op.place)


class Slots(dict[SSAValue, int]):
    """Numbers values as they are first asked for."""

    def __init__(self) -> None:
        self.origins: list[Origin | None] = [None]
        self.origin_numbers: dict[SSAValue, int] = {}

    def __missing__(self, value: SSAValue) -> int:
        slot = self[value] = len(self)
        return slot

    def of(self, values: Iterable[SSAValue]) -> SlotNumbers:
        return tuple(self[value] for value in values)

    def origin(self, value: SSAValue) -> int:
        if value not in self.origin_numbers:
            op, self.origin_numbers[value] = maker(value), len(self.origins)
            self.origins.append(Origin(value.name_hint or "", str(type_of(value)), label(op) if op else None))
        return self.origin_numbers[value]

    def fields(self, instruction: Instruction) -> tuple[Label, SlotNumbers, SlotNumbers, SlotNumbers]:
        """What every record starts with."""
        inputs, outputs, releases = map(self.of, (instruction.inputs, instruction.outputs, instruction.releases))
        return label(instruction.op), inputs, outputs, releases

    def reply(self, send: SendInstruction) -> Reply | None:
        if not send.outputs:
            return None
        values = send.outputs[1:]
        named = zip(part_names(send.reply_form, len(values), "reply"), map(tensor_type, values), strict=True)
        ports = tuple(Port(name, (None,) * len(type_.shape), type_.dtype) for name, type_ in named)
        return Reply(send.reply_form, ports, tuple(map(self.origin, values)), send.op.place)

    def reference(self, instruction: OpInstruction, op_number: int = -1) -> Reference:
        origins, reuses = tuple(map(self.origin, instruction.outputs)), tuple(map(self.of, instruction.reuses))
        return Reference(*self.fields(instruction), op_number, origins, reuses, instruction.grows)
