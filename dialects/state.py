"""Changes the form in which a program's state is written.

A builder may assign a weight anywhere. A program has ordinary values in place of that, and assigns only at its top:

    while { %v = current %w;  assign %w, (add %v, %x) }
becomes
    %last = while (%v = %w) { yield (add %v, %x) };  assign %w, %last

To the compiler and to autodiff, the assigned values are only more outputs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from xdsl.ir import Block, SSAValue

from pir.dialects.base import ops_of
from pir.dialects.constant import WeightOp
from pir.dialects.control import ProgramOp, ReturnOp, WhileOp, add_result, is_control, terminator, walk
from pir.dialects.effects import AssignOp, CurrentOp, weight_of


def assigned_in(*blocks: Block) -> dict[str, WeightOp]:
    weights = (weight_of(op.weight) for block in blocks for op in walk(block) if isinstance(op, AssignOp))
    return {weight.key: weight for weight in weights}


def thread_state(block: Block, entering: Mapping[str, SSAValue]) -> dict[str, SSAValue]:
    """Takes each assign and each current out of `block`, and gives what the weights hold at its end, by key.

    `entering` has what they hold at its start. One that it lacks is as the run found it.
    """
    latest = dict(entering)
    for op in ops_of(block):
        if isinstance(op, AssignOp):
            latest[weight_of(op.weight).key] = op.value
            block.erase_op(op)
        elif isinstance(op, CurrentOp):
            op.result.replace_all_uses_with(latest.get(weight_of(op.weight).key, op.weight))
            block.erase_op(op)
        elif is_control(op):
            changed = assigned_in(*op.blocks)
            inside = {key: weight.result for key, weight in changed.items()} | latest
            if isinstance(op, WhileOp):
                op.operands = [*op.operands, *(inside[key] for key in changed)]
                inside |= {key: op.body.insert_arg(inside[key].type, len(op.body.args)) for key in changed}
            ends = [thread_state(inner, inside) for inner in op.blocks]
            latest |= {key: add_result(op, weight.type, [end[key] for end in ends]) for key, weight in changed.items()}
    return latest


def gather_assigns(block: Block) -> None:
    """Brings a builder's finished block into a program's form."""
    places = {weight_of(op.weight).key: op.place for op in walk(block) if isinstance(op, AssignOp)}
    weights = assigned_in(block)
    for op in walk(block):
        if isinstance(op, WeightOp) and op.key in weights:
            op.trainable = True
    for key, value in thread_state(block, {}).items():
        block.insert_op_before(AssignOp.make([weights[key].result, value], at=places[key]), terminator(block))


def assigns_to_outputs(program: ProgramOp) -> list[WeightOp]:
    """Makes a last output of each assigned value, and gives the weights that they are for."""
    weights = assigned_in(program.body)
    if weights:
        values, end = thread_state(program.body, {}), program.end
        _end(program, [*end.operands, *(values[key] for key in weights)], [*end.names, *weights])
    return list(weights.values())


def outputs_to_assigns(program: ProgramOp, weights: Sequence[WeightOp]) -> None:
    """Undoes `assigns_to_outputs`."""
    end = program.end
    count = len(end.operands) - len(weights)
    for weight, value in zip(weights, end.operands[count:], strict=True):
        program.body.insert_op_before(AssignOp.make([weight.result, value], at=end.place), end)
    _end(program, end.operands[:count], end.names[:count])


def _end(program: ProgramOp, outputs: Sequence[SSAValue], names: Sequence[str]) -> None:
    old = program.end
    program.body.add_op(ReturnOp.make(outputs, {"names": tuple(names)}, old.place))
    program.body.erase_op(old)
