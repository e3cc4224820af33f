"""A native call, and how values pass through one.

A function takes the context, the literals, the frame, the address for its results, and then its arguments. It returns
an `Outcome`. A single element or a tensor array is one number. A tensor is its address, its header, the sizes that
its type leaves open, and its strides unless it is row-major. Each passes with a reference.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from pir.dialects.base import Op
from pir.dialects.sizes import dense_strides
from pir.dialects.types import I64, DType, tensor_type
from pir.executor.abi import WORD, Fault, Outcome
from pir.executor.artifact import TOO_DEEP
from pir.executor.compile.cpu.emit.tensor import Operand, Tensor
from pir.executor.compile.cpu.kernels import moves
from pir.executor.compile.cpu.llvm.code import PTR, Function, Val
from pir.executor.compile.cpu.ops.values import ValueEmitter, in_register, is_array
from pir.executor.compile.cpu.support import run
from pir.executor.compile.instructions import CallInstruction, FunctionPlan, OpInstruction


def packed(e: ValueEmitter, x: Operand, value: SSAValue, function: FunctionPlan) -> list[Val]:
    """The numbers for a parameter or a result of `function`. They take over the reference of `x`."""
    x = e.conformed(x, value)
    if isinstance(x, Val):
        return [x]
    if value not in function.strided:
        x = moves.row_major(e, x, value)
    sizes = [size for size, static in zip(x.shape, tensor_type(value).shape, strict=True) if static is None]
    strides = x.strides if value in function.strided else ()
    return [x.data, e.owner_of(x), *map(e.f.value, (*sizes, *strides))]


def unpacked(value: SSAValue, function: FunctionPlan, take: Callable[[DType], Val]) -> Operand:
    """Undoes `packed`. `take` gives the next number."""
    if is_array(value):
        return take(PTR)
    type_ = tensor_type(value)
    if in_register(value):
        return take(type_.dtype)
    data, owner = take(PTR), take(PTR)
    shape = tuple(take(I64) if size is None else size for size in type_.shape)
    strides = tuple(take(I64) for _ in shape) if value in function.strided else dense_strides(shape)
    return Tensor(data, shape, strides, type_.dtype, owner)


def references(e: ValueEmitter, instruction: OpInstruction) -> list[Operand]:
    """One to each argument. Those that die here give up their own."""
    inputs = instruction.inputs
    return [e.reference(x, () if x in inputs[i + 1 :] else instruction.releases) for i, x in enumerate(inputs)]


def result_words(function: FunctionPlan) -> int:
    return max(sum(1 if is_array(x) else 2 + 2 * len(tensor_type(x).shape) for x in function.results), 1)


def room_for_results(e: ValueEmitter, function: FunctionPlan) -> Val:
    return e.cell("results of a call", WORD * result_words(function))


def results_at(f: Function, function: FunctionPlan, results: Val) -> list[Operand]:
    words = itertools.count()
    return [unpacked(x, function, lambda dtype: f.load(results.at(next(words)), dtype)) for x in function.results]


def invoke(e: ValueEmitter, function: FunctionPlan, results: Val, arguments: Sequence[Val]) -> None:
    f = e.f
    run.make_room_for_calls(f, e.context)
    outcome = f.call(function.symbol, I64, *f.arguments[:3], results, *arguments)
    with f.when(outcome != Outcome.FINISHED, rare=True):
        with f.when(e.state.fault == Fault.STACK):  # the callee itself did not fit
            e.state.fault = Fault.CHECK
            e.fail_if(True, TOO_DEEP)
        f.leave(Outcome.FAILED)


def call(e: ValueEmitter, op: Op, instruction: OpInstruction) -> list[Operand]:
    assert isinstance(instruction, CallInstruction)
    function = instruction.function
    given = zip(references(e, instruction), function.parameters, strict=True)
    arguments = [n for x, value in given for n in packed(e, x, value, function)]
    invoke(e, function, results := room_for_results(e, function), arguments)
    e.allocates_dynamically |= not all(map(in_register, (*instruction.inputs, *instruction.outputs)))
    return results_at(e.f, function, results)
