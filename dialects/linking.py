"""Brings functions into a program's form, and replaces calls by their callees' ops.

A builder may define a function in any region, and its body may use any value around it. A program has its functions in
its own block, and passes such values as arguments:

    if { function "f" (%n) { yield (add %n, %x) };  call %m {callee = "f"} }
becomes
    function "f" (%n, %y) { yield (add %n, %y) };  if { call %m, %x {callee = "f"} }
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import cast

from xdsl.ir import Block, Operation, SSAValue

from pir.dialects.base import LiteralOp, Op, ops_of
from pir.dialects.calls import CallOp, calls_by_callee, calls_under, functions_in, mark_effects
from pir.dialects.constant import ConstantOp, is_literal
from pir.dialects.control import FunctionOp, WhileOp, YieldOp, captures, is_control, walk
from pir.dialects.names import set_name
from pir.dialects.program import copied
from pir.dialects.shape import RefineOp
from pir.dialects.types import BOOL, ArrayType, TensorType, Type, type_of
from pir.dialects.verify import MAX_DEPTH, check_count
from pir.errors import VerifyError

SMALL_FUNCTION = 32
"""A function of up to so many ops is copied to each of its calls."""
SPARE_OPS = 256
"""So is a larger one, if all its copies add no more than this."""


def gather_functions(root: Block) -> None:
    """Moves the functions that are called to the start of `root`, after the literals, and drops the others."""
    functions = {op.key: op for op in walk(root) if isinstance(op, FunctionOp)}
    for function in functions.values():
        function.detach()
    used = _callees_first(calls_under(root), functions)
    for key in functions.keys() - used.keys():
        functions[key].drop_all_references()
    if not used:
        return
    ops = ops_of(root)
    first = next(op for op in ops if not isinstance(op, LiteralOp))
    leading = set(ops[: ops.index(first)])
    captured = (value.owner for function in used.values() for value in captures(function.body))
    for op in dict.fromkeys([*ops[ops.index(first) :], *captured]):
        if isinstance(op, LiteralOp) and op not in leading:
            op.detach()
            root.insert_op_before(op, first)
    root.insert_ops_before([*used.values()], first)
    pass_captures(root, lambda value: not is_literal(value))
    mark_effects(root)


def _callees_first(calls: Sequence[CallOp], functions: Mapping[str, FunctionOp]) -> dict[str, FunctionOp]:
    """The functions that these calls may come to. But for recursion, each stands after those that it calls."""
    found: dict[str, FunctionOp] = {}
    seen: set[str] = set()
    pending = [(call.callee, False) for call in reversed(calls)]
    while pending:
        key, is_done = pending.pop()
        if is_done:
            found[key] = functions[key]
        elif key in functions and key not in seen:
            seen.add(key)
            pending += [(key, True), *((call.callee, False) for call in calls_under(functions[key].body))]
    return found


def pass_captures(root: Block, passes: Callable[[SSAValue], bool]) -> None:
    """Makes parameters of the values from outside that a function, or one that it calls, uses and that `passes` takes."""
    functions = functions_in(root)
    wanted = {key: dict.fromkeys(filter(passes, captures(function.body))) for key, function in functions.items()}
    callees = {key: [call.callee for call in calls_under(function.body)] for key, function in functions.items()}
    grown = any(wanted.values())
    while grown:  # each round passes a value one call further up
        grown = False
        for key, function in functions.items():
            for value in [value for callee in callees[key] for value in wanted.get(callee, ())]:
                if value not in wanted[key] and not function.is_ancestor(value.owner):
                    wanted[key][value], grown = None, True
    if not any(wanted.values()):
        return
    for call in calls_under(root):
        call.operands = [*call.operands, *wanted.get(call.callee, ())]
    for key, function in functions.items():
        inner = {value: function.body.insert_arg(value.type, len(function.body.args)) for value in wanted[key]}
        for value, parameter in inner.items():
            set_name(parameter, value.name_hint)
        for op in walk(function.body):
            if any(value in inner for value in op.operands):
                op.operands = [inner.get(value, value) for value in op.operands]


def drop_parameters(function: FunctionOp, calls: Sequence[CallOp], dropped: Collection[int]) -> None:
    """Nothing may use them but the function's own calls."""
    for call in calls:
        call.operands = [value for index, value in enumerate(call.operands) if index not in dropped]
    for index in sorted(dropped, reverse=True):
        function.body.erase_arg(function.body.args[index], safe_erase=False)


def simplify_calls(root: Block) -> None:
    """Inlines each function that is small or is called once, unless it calls itself. In the others, a parameter that is
    always given one literal becomes that literal, so that a weight stays a constant."""
    if not functions_in(root):
        return
    gather_functions(root)
    calls = calls_by_callee(root)
    for key, function in functions_in(root).items():
        size = sum(not isinstance(op, LiteralOp) for op in walk(function.body))
        sites = [call for call in calls[key] if call.get_toplevel_object() is root.get_toplevel_object()]
        if (size <= SMALL_FUNCTION or size * (len(sites) - 1) <= SPARE_OPS) and _can_inline(function, sites):
            for call in _inline_everywhere(function, sites):
                calls[call.callee].append(call)
    calls = calls_by_callee(root)
    for key, function in reversed(functions_in(root).items()):
        _take_in_literals(function, calls[key])


def inline_all(root: Block) -> None:
    """Leaves only the functions that call themselves."""
    if not any(isinstance(op, FunctionOp) for op in walk(root)):
        return
    gather_functions(root)
    for key, function in functions_in(root).items():
        sites = calls_by_callee(root)[key]
        if _can_inline(function, sites):
            check_count(len(sites) * sum(1 for _ in walk(function.body)), function.place)
            _inline_everywhere(function, sites)


def _can_inline(function: FunctionOp, calls: Sequence[CallOp]) -> bool:
    if any(map(function.is_ancestor, calls)):
        return False
    inner = max(_depth(op) for op in walk(function.body))
    return inner + max(map(_depth, calls), default=0) < MAX_DEPTH


def _depth(op: Operation) -> int:
    depth, parent = 0, op.parent_op()
    while parent is not None and is_control(parent):
        depth, parent = depth + 1, parent.parent_op()
    return depth


def _inline_everywhere(function: FunctionOp, calls: Sequence[CallOp]) -> list[CallOp]:
    """Erases the function. Gives the calls that its copies make."""
    made = [inner for call in calls for inner in inline_call(call, function)]
    function.detach()
    function.drop_all_references()
    return made


def inline_call(call: CallOp, function: FunctionOp) -> list[CallOp]:
    """Replaces a call by a copy of the function's ops. Gives the calls among those."""
    block, copy = cast(Block, call.parent), copied(function)
    made = calls_under(copy.body)
    *ops, end = ops_of(copy.body)
    for op in ops:
        op.detach()
    block.insert_ops_before(ops, call)
    for parameter, argument in zip(copy.body.args, call.operands, strict=True):
        _substitute(parameter, argument)
    for result, value in zip(call.results, end.operands, strict=True):
        _substitute(result, value)
    copy.drop_all_references()
    block.erase_op(call)
    return made


def _take_in_literals(function: FunctionOp, calls: Sequence[CallOp]) -> None:
    dropped = []
    for index, parameter in enumerate(function.body.args):
        given = {call.operands[index] for call in calls} - {parameter}
        if len(given) == 1 and is_literal(value := given.pop()) and value.owner.parent is function.parent:
            _substitute(parameter, value)
            dropped.append(index)
    drop_parameters(function, calls, dropped)


def _substitute(old: SSAValue, new: SSAValue) -> None:
    """Makes each use of `old` one of `new`, whose type may be narrower.

    A tensor array keeps its type, from which an empty one takes its shape. An op that is now sure to fail may be in a
    branch that never runs, so it must not see more of `new` than it saw of `old`.
    """
    type_ = type_of(old)
    for use in list(old.uses):
        user = cast(Op, use.operation)
        user.operands[use.index] = new
        if new.type == old.type and not isinstance(new.owner, ConstantOp):
            continue
        if isinstance(type_, ArrayType) or not _holds(user):
            user.operands[use.index] = _widened(new, type_, user)


def _holds(op: Op) -> bool:
    try:
        op.inferred_types()
    except VerifyError:
        return False
    return True


def _widened(x: SSAValue, type_: Type, user: Op) -> SSAValue:
    """`x` as a value of `type_`, made just before `user`."""
    block, at = cast(Block, user.parent), user.place
    if isinstance(own := type_of(x), TensorType):
        wide: Op = RefineOp.make([x], {"type": own}, at, types=[type_])
    else:  # a loop that takes no trip
        never = ConstantOp.make([], {"type": TensorType(BOOL, ()), "data": b"\0"}, at)
        block.insert_op_before(never, user)
        body = Block(arg_types=[type_.attribute])
        body.add_op(YieldOp.make([never.result, *body.args], at=at))
        wide = WhileOp.make([never.result, x], at=at, blocks=[body])
    block.insert_op_before(wide, user)
    return wide.result
