"""Gradients through maps. The forward map keeps nothing: each lane runs again, just before its own backward pass.

    %ys = map (%i, %xs, %w) { yield f(index %xs, %i;  %w) }
becomes
    %gxs, %gw = while %i { %gx, %g = the gradient of f for %gys[%i];  %gxs[%i] = %gx;  %gw += %g }

So a tape lasts for one lane, and threads can share that loop as they do any other with a `pir.lane`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from xdsl.ir import Block, SSAValue

from pir.base.dtypes import is_complex
from pir.dialects.base import ViewOp, ops_of
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.constant import is_literal
from pir.dialects.control import FunctionOp, WhileOp, terminator
from pir.dialects.index import GatherOp
from pir.dialects.linking import inline_all
from pir.dialects.maps import LaneOp, MapOp, maps_under
from pir.dialects.overrides import CustomGradientOp
from pir.dialects.program import Module, copied
from pir.dialects.shape import DimOp
from pir.dialects.slicing import IndexOp
from pir.dialects.types import TensorType, tensor_type, type_of
from pir.passes.autodiff.flow import prune
from pir.passes.autodiff.isolating import as_block, as_module, set_results
from pir.passes.autodiff.preparing import gather_literals, prepare
from pir.passes.autodiff.squares import smooth_squares
from pir.passes.complex import split_complex
from pir.passes.expand import unfuse
from pir.passes.maps import LowerMapsPass
from pir.passes.rewrite import replace

Seeds = Sequence[tuple[SSAValue, SSAValue]]
Reverse = Callable[[Module, Seeds, Sequence[SSAValue]], Sequence[SSAValue]]
"""Adds a backward pass to a program, and gives the gradients."""
SMALL_TABLE = 1024
"""A lane makes a whole gradient for a tensor of up to so many elements, however few of them it reads."""


def ready_maps(module: Module) -> None:
    """Leaves the maps that are differentiated lane by lane. One with no loop becomes a batch, if that pays."""
    for op in maps_under(module.body):
        if not any(isinstance(inner, WhileOp | CustomGradientOp) for inner in op.walk()):
            LowerMapsPass(rewrites=True).rewrite(module, op)
    LowerMapsPass().lower(module, _needs_a_loop)


def _needs_a_loop(op: MapOp) -> bool:
    for type_ in map(type_of, (*op.operands, *op.results)):
        if not (isinstance(type_, TensorType) and type_.ranked) or is_complex(type_.dtype):
            return True
    return any(isinstance(inner, FunctionOp) for inner in op.walk())


def map_gradients(
    b: Builder, op: MapOp, seeds: Mapping[int, Value], wanted: Sequence[int], reverse: Reverse
) -> list[Value | None]:
    """Those of the `wanted` operands. `seeds` has those of the results that have any."""
    copy, operands = copied(op), b.wrap(op.operands)
    body = copy.regions[0].detach_block(copy.body)
    copy.drop_all_references()
    axes = {index: axis for index in wanted if (axis := _mapped_axis(body.args[index], body)) is not None}
    tables = [index for index in wanted if index not in axes and _is_a_table(body.args[index])]
    wrt = [_row(body.args[index], body) if index in axes else body.args[index] for index in wanted]
    # A table's gradient so far goes in as a seed, so that the lane adds only to the elements that it has read.
    outputs = [*(terminator(body).operands[index] for index in seeds), *(body.args[index] for index in tables)]
    given = [body.insert_arg(x.type, len(body.args)) for x in outputs]
    own = as_module(body, b.weights, op.place)
    set_results(own, outputs)
    unfuse(own)
    ready_maps(own)
    split_complex(own)
    inline_all(own.body)
    gather_literals(own)
    smooth_squares(own)
    prepare(own)
    prune(body)
    set_results(own, reverse(own, list(zip(own.op.end.operands, given, strict=True)), wrt))
    prune(body)
    block = as_block(own)

    def trip(counter: Value, *sums: Value) -> list[Value]:
        i, so_far = b.emit(LaneOp, counter, kind="gradient of vmap"), dict(zip(wanted, sums, strict=True))
        rows = [b.index(operands[index], i, axis) for index, axis in axes.items()]
        arguments = [i, *operands[1:], *rows, *(b.index(g, i) for g in seeds.values()), *map(so_far.get, tables)]
        found = dict(zip(wanted, _taken_in(b, block, arguments), strict=True))
        for index, total in so_far.items():
            if index in axes:
                found[index] = b.update(total, (*[slice(None)] * axes[index], i), found[index])
            elif index not in tables:
                found[index] = b.broadcast_to(total + found[index], b.dims(total))
        following = counter + 1
        return [following < operands[0], following, *(b.narrowed(found[k], x.type) for k, x in so_far.items())]

    zeros = [b.narrowed(b.zeros_like(operands[index]), operands[index].type) for index in wanted]
    totals = dict(zip(wanted, b.loop(operands[0] > 0, [b.value(0), *zeros], trip)[1:], strict=True))
    return [totals.get(index) for index in range(len(operands))]


def _mapped_axis(argument: SSAValue, body: Block) -> int | None:
    """The axis along which each lane takes its own row, if it reads nothing else of `argument`."""
    axes = set()
    for user in (use.operation for use in argument.uses):
        if isinstance(user, IndexOp) and user.position is body.args[0] and user.parent is body:
            axes.add(user.axis)
        elif not isinstance(user, DimOp):
            return None
    return axes.pop() if len(axes) == 1 else None


def _row(argument: SSAValue, body: Block) -> SSAValue:
    """Makes a last argument of the lane's row."""
    reads = [use.operation for use in argument.uses if isinstance(use.operation, IndexOp)]
    row = body.insert_arg(reads[0].results[0].type, len(body.args))
    for read in reads:
        replace(read, [row])
    return row


def _is_a_table(value: SSAValue) -> bool:
    """Whether it may be large, and a lane may read it at positions that only the run knows."""
    if (size := tensor_type(value).size) is not None and size <= SMALL_TABLE:
        return False
    for use in value.uses:
        user = use.operation
        if isinstance(user, GatherOp) or (isinstance(user, ViewOp) and user.NARROWS):
            if not all(map(is_literal, user.operands[1:])):
                return True
        if isinstance(user, ViewOp) and _is_a_table(user.result):
            return True
        if isinstance(user, MapOp) and _is_a_table(user.body.args[use.index]):
            return _mapped_axis(user.body.args[use.index], user.body) is None
    return False


def _taken_in(b: Builder, block: Block, arguments: Sequence[Value | None]) -> list[Value]:
    """Moves the ops of `block` to the builder, and gives what it yields."""
    for argument, x in zip(block.args, arguments, strict=True):
        assert x is not None
        argument.replace_all_uses_with(b.narrowed(x, type_of(argument)).ssa)
    *ops, end = ops_of(block)
    for op in ops:
        op.detach()
        b.insert(op)
    results = b.wrap(end.operands)
    block.drop_all_references()
    return results
