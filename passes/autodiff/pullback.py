"""Cuts a reverse-mode program in two, so that one forward pass can serve any number of backward passes."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Block

from pir.dialects.base import ops_of
from pir.dialects.constant import ConstantOp
from pir.dialects.control import YieldOp
from pir.dialects.modes import settle_modes
from pir.dialects.program import Module, copied
from pir.dialects.types import BOOL, TensorType
from pir.passes.autodiff.calls import put_back, set_aside
from pir.passes.autodiff.flow import prune
from pir.passes.autodiff.isolating import as_module, close, set_results
from pir.passes.autodiff.maps import ready_maps
from pir.passes.autodiff.preparing import gather_literals, prepare
from pir.passes.autodiff.reverse import Reversal
from pir.passes.autodiff.squares import smooth_squares
from pir.passes.complex import split_complex
from pir.passes.expand import unfuse


def pull_back(module: Module, inputs: Sequence[int], outputs: Sequence[int]) -> Module:
    """Gives a program from the gradients of `outputs`, and then the residuals, to the gradients of `inputs`.

    `module`, which `as_module` made, gives those residuals after its own outputs. It keeps its effects.
    """
    settle_modes(module)
    unfuse(module)
    ready_maps(module)
    split_complex(module)
    functions = set_aside(module)
    gather_literals(module)
    smooth_squares(module)
    prepare(module)
    prune(module.body)

    end = module.op.end
    border = ConstantOp.make([], {"type": TensorType(BOOL, ()), "data": b"\0"}, end.place)
    module.body.insert_op_before(border, end)
    block = Block(arg_types=[end.operands[i].type for i in outputs])
    seeds = [(end.operands[i], g) for i, g in zip(outputs, block.args, strict=True)]
    gradients = Reversal(module, seeds, [module.body.args[i] for i in inputs]).program()
    ops = ops_of(module.body)
    for op in ops[ops.index(border) + 1 : -1]:
        op.detach()
        block.add_op(op)
    block.add_op(YieldOp.make(gradients, at=end.place))
    prune(block)
    residuals = close(block)
    set_results(module, [*end.operands, *residuals])
    prune(module.body)

    backward = as_module(block, module.weights, module.op.place)
    put_back(backward, {key: copied(function) for key, function in functions.items()})
    put_back(module, functions)
    return backward
