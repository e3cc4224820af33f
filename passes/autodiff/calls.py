"""Gradients through calls. A function that does not call itself is inlined. One that does gets a second function:

    function "f" (%x) { ... call "f" ... yield %y }
    function "f_grad" (%x, %gy) { what it needs of the body of "f";  ... call "f_grad" ... yield %gx }

No call keeps anything for the backward pass, which computes each call again once for every call around it.
"""

from __future__ import annotations

from typing import cast

from xdsl.ir import Block, SSAValue

from pir.dialects.base import Op, ops_of
from pir.dialects.calls import GRADIENT, calls_under, functions_in, gradient_type, is_smooth
from pir.dialects.constant import ConstantOp, WeightOp
from pir.dialects.control import FunctionOp, ProgramOp, ReturnOp, YieldOp, captures, terminator, walk
from pir.dialects.linking import inline_all, pass_captures, simplify_calls
from pir.dialects.program import Module, copied
from pir.dialects.types import type_of
from pir.passes.autodiff.backward import Counting
from pir.passes.autodiff.flow import prune, substitute
from pir.passes.autodiff.preparing import prepare
from pir.passes.autodiff.reverse import Reversal
from pir.passes.autodiff.squares import smooth_squares
from pir.passes.complex import split_complex
from pir.passes.rewrite import erase, move_before


def close_functions(module: Module) -> None:
    """Leaves only the functions that call themselves. Each then has its own constants, and is given its weights."""
    inline_all(module.body)
    for function in functions_in(module.body).values():
        for op in walk(function.body):
            if isinstance(op, WeightOp):
                move_before(op, function)
        twins: dict[SSAValue, SSAValue] = {}
        for value in captures(function.body):
            if isinstance(value.owner, ConstantOp):
                function.body.insert_op_before(value.owner.clone(twins), cast(Op, function.body.first_op))
        for op in ops_of(function.body):
            substitute(op, twins)
    pass_captures(module.body, lambda value: True)


def set_aside(module: Module) -> dict[str, FunctionOp]:
    """Takes the functions out, so that a call is an op like any other until `put_back`."""
    close_functions(module)
    functions = functions_in(module.body)
    for function in functions.values():
        function.detach()
    return functions


def put_back(module: Module, functions: dict[str, FunctionOp]) -> None:
    """With the gradient of each function that the backward pass calls for."""
    if not functions:
        return
    gradients: dict[str, FunctionOp] = {}
    pending = calls_under(module.body)
    while pending:
        call = pending.pop()
        if GRADIENT not in call.callee:
            continue
        if call.callee not in gradients:
            callee, _, numbers = call.callee.partition(GRADIENT)
            function = functions[callee]
            key = f"{function.key}_grad"
            while key in functions:
                key += "_"
            functions[key] = gradients[call.callee] = _gradient(module, function, key, [*map(int, numbers.split())])
            pending += calls_under(functions[key].body)
        call.callee = gradients[call.callee].key
    module.body.insert_ops_before([*functions.values()], terminator(module.body))
    simplify_calls(module.body)


def _gradient(module: Module, function: FunctionOp, key: str, seeded: list[int]) -> FunctionOp:
    """It takes the arguments and the gradients of the `seeded` results, and gives those of the smooth arguments."""
    copy, at = copied(function), function.place
    body = copy.regions[0].detach_block(copy.body)
    wrt = [x for x in body.args if is_smooth(x)]
    seeds = [body.insert_arg(function.results[index].type, len(body.args)) for index in seeded]
    outputs = [terminator(body).operands[index] for index in seeded]
    _end(body, ReturnOp.make(outputs, {"names": ("",) * len(outputs)}, at))
    names = tuple(map(str, range(len(body.args))))
    own = Module(ProgramOp.make([], {"names": names, "dims": ((),) * len(names)}, at, [body]), module.weights)
    split_complex(own)
    smooth_squares(own)
    prepare(own)
    prune(body)

    b = Counting(own)
    with b.ahead_of(own.op.end):
        pairs = [(y, b.narrowed(b.of(g), type_of(y)).ssa) for y, g in zip(own.op.end.operands, seeds, strict=True)]
    _end(body, YieldOp.make(Reversal(own, pairs, wrt).program(), at=at))
    prune(body)
    return FunctionOp.make([], {"key": key}, at, [own.op.regions[0].detach_block(body)], [*map(gradient_type, wrt)])


def _end(block: Block, end: Op) -> None:
    erase(terminator(block))
    block.add_op(end)
