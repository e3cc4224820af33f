"""What a program does beside giving outputs: it sends items while it runs, and it leaves new values in its weights."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Block, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, result_def, traits_def, var_operand_def
from xdsl.traits import HasParent, MemoryReadEffect, MemoryWriteEffect

from pir.base.items import nester
from pir.dialects.base import Op, Setting
from pir.dialects.constant import WeightOp
from pir.dialects.control import ProgramOp, walk
from pir.dialects.types import AnyTensor, AnyValue, Type, type_of
from pir.errors import VerifyError


@irdl_op_definition
class SendOp(Op):
    """No result. Hands its operands to the caller as one item, nested as `form` says, and waits to be asked for the next."""

    name = "pir.send"
    values = var_operand_def(AnyValue)
    traits = traits_def(MemoryWriteEffect())
    form: Setting[str] = Setting(str, "")
    EFFECT = True

    def types(self) -> Sequence[Type]:
        nester(self.form, len(self.operands))
        return []


def weight_of(value: SSAValue) -> WeightOp:
    if not isinstance(op := value.owner, WeightOp) or op.anonymous:
        raise VerifyError("its first operand must be a named weight itself, and not a value that is computed from one")
    return op


@irdl_op_definition
class AssignOp(Op):
    """No result. `weight` holds `value` once the run has succeeded."""

    name = "pir.assign"
    weight = operand_def(AnyTensor)
    value = operand_def(AnyTensor)
    traits = traits_def(MemoryWriteEffect(), HasParent(ProgramOp))
    EFFECT = True

    def types(self) -> Sequence[Type]:
        weight = weight_of(self.weight)
        if not weight.trainable:
            raise VerifyError(f"weight {weight.key!r} may be folded; give it trainable = true")
        if type_of(self.value) != weight.type:
            raise VerifyError(f"weight {weight.key!r} is a {weight.type}, but is given a {type_of(self.value)}")
        return []


@irdl_op_definition
class CurrentOp(Op):
    """What was last assigned to a weight. Only a builder has it, until `thread_state` takes it out."""

    name = "pir.current"
    weight = operand_def(AnyTensor)
    res = result_def(AnyTensor)
    traits = traits_def(MemoryReadEffect())
    INTERNAL = BARRIER = True

    def types(self) -> Sequence[Type]:
        return [weight_of(self.weight).type]


def first_send(block: Block) -> SendOp | None:
    return next((op for op in walk(block) if isinstance(op, SendOp)), None)
