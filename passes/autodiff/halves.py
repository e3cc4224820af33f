"""A forward and a backward pass as one program, for a caller that makes the loss of the outputs itself.

    %y = f(%x)                       %y = f(%x)
    return %y           becomes      %token, %g = pause %y
                                     return %token, (the backward pass, from %g)

Being one program, it is fused, scheduled and fitted to a memory limit as a whole.
"""

from __future__ import annotations

from collections.abc import Sequence

from pir.dialects.base import Op, ops_of
from pir.dialects.bits import EntropyOp
from pir.dialects.building.graph import set_hint
from pir.dialects.constant import WeightOp
from pir.dialects.control import terminator
from pir.dialects.internal import PauseOp
from pir.dialects.program import Module
from pir.dialects.state import assigns_to_outputs
from pir.dialects.verify import verify
from pir.passes.autodiff import PREFIX, distinct, set_outputs
from pir.passes.autodiff.activity import active_values
from pir.passes.autodiff.calls import close_functions, put_back, set_aside
from pir.passes.autodiff.flow import prune
from pir.passes.autodiff.maps import ready_maps
from pir.passes.autodiff.preparing import gather_literals, prepare
from pir.passes.autodiff.reverse import Reversal
from pir.passes.complex import split_complex
from pir.passes.expand import unfuse
from pir.passes.rewrite import replace


def make_pure(module: Module) -> tuple[list[WeightOp], list[str], bool]:
    """Makes last inputs of the named weights and then of the run's entropy, and last outputs of what is assigned.

    Gives those weights, the keys of the assigned ones, and whether there is entropy.
    """
    unfuse(module)
    ready_maps(module)
    close_functions(module)
    gather_literals(module)
    assigned = [weight.key for weight in assigns_to_outputs(module.op)]
    body, order = module.body, {key: number for number, key in enumerate(module.weights)}
    weights = [op for op in ops_of(body) if isinstance(op, WeightOp) and not op.anonymous]
    weights.sort(key=lambda op: order[op.key])
    draws = [op for op in ops_of(body) if isinstance(op, EntropyOp)]
    inputs = list(zip(module.op.names, body.args, strict=True))
    groups: list[tuple[str, Sequence[Op]]] = [(op.key, [op]) for op in weights]
    for name, ops in [*groups, ("entropy", draws)] if draws else groups:
        inputs.append((name, x := body.insert_arg(ops[0].result.type, len(body.args))))
        set_hint(x, name)
        for op in ops:
            replace(op, [x])
    for op in weights:
        del module.weights[op.key]
    module.op.dims += ((),) * (len(inputs) - len(module.op.names))
    module.op.names = tuple(name for name, _ in distinct(inputs))
    return weights, assigned, bool(draws)


def add_backward(module: Module, wrt: Sequence[int], count: int) -> dict[int, frozenset[int]]:
    """Has the program pause with its outputs, and go on to give the gradients of the inputs at the places `wrt`.

    Of the first `count` outputs, each that has a gradient is given with the inputs that it reaches. The pause wants the
    gradients of those outputs, and the program gives those of these inputs, both in rising order.
    """
    split_complex(module)
    functions = set_aside(module)
    gather_literals(module)
    prepare(module)
    body, outputs = module.body, list(module.op.end.operands)
    inputs, reach = body.args, {}
    for place, output in enumerate(outputs[:count]):
        active = active_values([output], [inputs[i] for i in wrt])
        if found := frozenset(i for i in wrt if inputs[i] in active):
            reach[place] = found
    if not reach:
        put_back(module, functions)
        return {}
    prune(body)
    pause = PauseOp.make(outputs, {"wanted": tuple(reach)}, module.op.end.place)
    body.insert_op_before(pause, terminator(body))
    token, *seeds = pause.results

    reached = sorted(frozenset().union(*reach.values()))
    gradients = Reversal(module, list(zip(pause.models, seeds, strict=True)), [inputs[i] for i in reached]).program()
    named = [(PREFIX + module.op.names[i], g) for i, g in zip(reached, gradients, strict=True)]
    for name, g in named:
        if not g.name_hint:
            set_hint(g, name)
    set_outputs(module, [("token", token), *named])
    prune(body)
    put_back(module, functions)
    verify(module.op)
    return reach
