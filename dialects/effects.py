"""What a program does beside giving outputs: it sends items while it runs, and it leaves new values in its weights."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Block, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, result_def, traits_def, var_operand_def, var_result_def
from xdsl.traits import HasParent, MemoryReadEffect, MemoryWriteEffect

from pir.base.items import nester
from pir.base.ports import MAX_RANK
from pir.dialects.base import Ints, Op, Setting
from pir.dialects.constant import WeightOp
from pir.dialects.control import ProgramOp, walk
from pir.dialects.settings import Strings
from pir.dialects.types import BOOL, DTYPES, AnyTensor, AnyValue, TensorType, Type, type_of
from pir.errors import VerifyError


@irdl_op_definition
class SendOp(Op):
    """Hands its operands to the caller as one item, nested as `form` says, and waits to be asked for the next. With
    `dtypes` and `ranks` it takes a reply, nested as `reply` says: the results are whether one was sent, and its tensors."""

    name = "pir.send"
    values = var_operand_def(AnyValue)
    res = var_result_def(AnyTensor)
    traits = traits_def(MemoryWriteEffect())
    form: Setting[str] = Setting(str, "")
    reply: Setting[str] = Setting(str, "")
    dtypes: Setting[Strings] = Setting(Strings, ())
    ranks: Setting[Ints] = Setting(Ints, ())
    EFFECT = True

    def types(self) -> Sequence[Type]:
        nester(self.form, len(self.operands))
        if len(self.dtypes) != len(self.ranks) or not DTYPES.keys() >= set(self.dtypes):
            raise VerifyError("needs a dtype and a rank for each tensor of the reply")
        if not all(0 <= rank <= MAX_RANK for rank in self.ranks):
            raise VerifyError(f"the ranks of a reply must be from 0 to {MAX_RANK}, but are {list(self.ranks)}")
        if not self.dtypes:
            if self.reply:
                raise VerifyError("a reply needs at least one tensor, with its dtype and its rank")
            return []
        nester(self.reply, len(self.dtypes))
        tensors = [TensorType(DTYPES[name], [None] * rank) for name, rank in zip(self.dtypes, self.ranks, strict=True)]
        return [TensorType(BOOL, ()), *tensors]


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
