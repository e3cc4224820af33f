"""Calls of the functions that `pir.function` defines."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from xdsl.ir import Block, SSAValue
from xdsl.irdl import irdl_op_definition, traits_def, var_operand_def, var_result_def
from xdsl.traits import MemoryWriteEffect

from pir.base.dtypes import is_inexact, kind_of
from pir.dialects.base import Op, Setting, ops_of
from pir.dialects.constant import constant_of, is_literal
from pir.dialects.control import FunctionOp, captures, has_effects, is_control, walk
from pir.dialects.effects import first_send
from pir.dialects.shape import BroadcastOp
from pir.dialects.types import AnyValue, TensorType, Type, accepts, tensor_type, type_of
from pir.errors import VerifyError, suggestion

if TYPE_CHECKING:
    from pir.dialects.building.value import Value
    from pir.dialects.gradient import Gradients
    from pir.dialects.gradient_builder import GradientBuilder

GRADIENT = "\0gradient"
"""Between a function's key and the numbers of some results, it stands for their gradient until autodiff has made it."""


def is_smooth(value: SSAValue) -> bool:
    return is_inexact(type_of(value).dtype)


def _is_zero(value: SSAValue) -> bool:
    """A result with such a gradient is left out, since zero times an infinite slope would be NaN."""
    elements = constant_of(value.owner.operands[0] if isinstance(value.owner, BroadcastOp) else value)
    return elements is not None and not elements.any()


def gradient_type(argument: SSAValue) -> TensorType:
    """What a function's gradient gives for an argument. A call knows only the rank of its callee's parameter."""
    type_ = tensor_type(argument)
    return TensorType(type_.dtype, [None] * len(type_.shape))


@irdl_op_definition
class CallOp(Op):
    """The results of the function named `callee`. A call of a function that has an effect says so in `effects`."""

    name = "pir.call"
    arguments = var_operand_def(AnyValue)
    res = var_result_def(AnyValue)
    traits = traits_def(MemoryWriteEffect())
    callee: Setting[str] = Setting(str)
    effects: Setting[bool] = Setting(bool, False)
    BARRIER = True

    @property
    def EFFECT(self) -> bool:  # type: ignore[override]
        return self.effects

    @property
    def function(self) -> FunctionOp:
        """Its callee, in a finished program."""
        op = self.get_toplevel_object().regions[0].block.first_op  # type: ignore[union-attr]
        while not (isinstance(op, FunctionOp) and op.key == self.callee):
            assert op is not None
            op = op.next_op
        return op

    def types(self) -> Sequence[Type]:
        """As they are stated. `check_calls` compares them with the function's."""
        return [*map(type_of, self.results)]

    def vjp(self, b: GradientBuilder, *values: Value) -> Gradients:
        """Only a recursion gets here. Other calls are inlined first."""
        if self.effects:
            raise VerifyError("a recursion that has an effect, such as printing, has no gradient", self.place)
        for value in filter(is_smooth, (*self.operands, *self.results)):
            type_ = type_of(value)
            if not (isinstance(type_, TensorType) and type_.ranked and kind_of(type_.dtype) == "f"):
                problem = f"a recursion that takes or gives a {type_} has no gradient"
                raise VerifyError(f"{problem}; pass real tensors, or write it as a loop", self.place)
        pairs = zip(values, self.results, strict=False)
        seeds = {y.index: b.narrowed(g, type_of(y)) for g, y in pairs if is_smooth(y) and not _is_zero(g.ssa)}
        if not seeds:
            return []
        arguments = values[2 * len(self.results) :]
        types = [gradient_type(x.ssa) for x in arguments if is_smooth(x.ssa)]
        found = iter(b.call(self.callee + GRADIENT + " ".join(map(str, seeds)), [*arguments, *seeds.values()], types))
        return [b.narrowed(next(found), x.type) if is_smooth(x.ssa) else None for x in arguments]


def functions_in(block: Block) -> dict[str, FunctionOp]:
    """Those that stand in `block` itself."""
    return {op.key: op for op in ops_of(block) if isinstance(op, FunctionOp)}


def free_key(root: Block, name: str) -> str:
    """A key like `name` that no function under `root` has."""
    taken = {op.key for op in walk(root) if isinstance(op, FunctionOp)}
    return next(key for number in range(len(taken) + 1) if (key := f"{name}{number or ''}") not in taken)


def calls_under(block: Block) -> list[CallOp]:
    return [op for op in walk(block) if isinstance(op, CallOp)]


def is_or_has_call(op: Op) -> bool:
    return isinstance(op, CallOp) or (is_control(op) and any(map(calls_under, op.blocks)))


def calls_by_callee(block: Block) -> defaultdict[str, list[CallOp]]:
    found: defaultdict[str, list[CallOp]] = defaultdict(list)
    for call in calls_under(block):
        found[call.callee].append(call)
    return found


def mark_effects(root: Block) -> None:
    """Sets `effects` on each call that may come to an op with an effect."""
    pending, calls = functions_in(root), calls_by_callee(root)
    while found := [key for key, function in pending.items() if has_effects(function)]:
        for key in found:
            del pending[key]
            for call in calls[key]:
                call.effects = True


def check_calls(root: Block) -> None:
    """Checks what lies between the functions of a program and their calls."""
    functions: dict[str, FunctionOp] = {}
    calls = []
    for op in walk(root):
        if isinstance(op, CallOp):
            calls.append(op)
        elif isinstance(op, FunctionOp):
            if op.parent is not root:
                raise VerifyError(f"{op.name} must stand in the program's own block", op.place)
            if functions.setdefault(op.key, op) is not op:
                raise VerifyError(f"two functions are named {op.key!r}", op.place)
            _check_function(op)
    with_effects = {key for key, function in functions.items() if has_effects(function)}
    for call in calls:
        if call.callee not in functions:
            hint = suggestion(call.callee, functions)
            raise VerifyError(f"{call.name}: there is no function {call.callee!r}{hint}", call.place)
        _check_call(call, functions[call.callee])
        if call.callee in with_effects and not call.effects:
            raise VerifyError(f"{call.name}: {call.callee!r} has an effect; give the call effects = true", call.place)


def _check_function(op: FunctionOp) -> None:
    for value in captures(op.body):
        if not is_literal(value):
            what = f"%{value.name_hint}" if value.name_hint else "a value"
            problem = f"uses {what} from outside, which is neither a constant nor a weight; pass it as an argument"
            raise VerifyError(f"function {op.key!r} {problem}", op.place)
    if send := first_send(op.body):
        raise VerifyError(f"{send.name} cannot stand in a function; return what is to be sent", send.place)
    if any(result.uses for result in op.results):
        raise VerifyError(f"the results of a {op.name} cannot be used; only a call gives them", op.place)


def _check_call(call: CallOp, function: FunctionOp) -> None:
    def error(message: str) -> VerifyError:
        return VerifyError(f"{call.name}: {function.key!r} {message}", call.place)

    parameters = function.body.args
    if len(call.operands) != len(parameters):
        raise error(f"takes {len(parameters)} arguments, but is given {len(call.operands)}")
    for index, (parameter, argument) in enumerate(zip(parameters, call.operands, strict=True)):
        if not accepts(type_of(parameter), type_of(argument)):
            raise error(f"takes a {type_of(parameter)} as argument {index}, but is given a {type_of(argument)}")
    gives, stated = ([*map(type_of, op.results)] for op in (function, call))
    if gives != stated:
        raise error(f"gives ({', '.join(map(str, gives))}), not ({', '.join(map(str, stated))})")
