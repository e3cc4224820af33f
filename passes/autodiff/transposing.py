"""The tangent of an op that has only a `vjp`. That is linear in the gradient it is given, and its own `vjp` is the tangent.

%x = solve %a, %y       has the vjp       %gy = solve %a.mT, %g;  %ga = -%gy @ %x.mT
whose vjp with respect to %g is           %tx = solve %a, (%ty - %ta @ %x)
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from xdsl.ir import SSAValue

from pir.dialects.base import Op, ops_of
from pir.dialects.building.value import Value
from pir.dialects.calls import is_smooth
from pir.dialects.control import walk
from pir.dialects.elementwise import AddOp, SubOp
from pir.dialects.gradient import Part
from pir.dialects.overrides import CustomGradientOp
from pir.dialects.program import Module
from pir.dialects.shape import BarrierOp, MeasureOp
from pir.dialects.sizes import known
from pir.dialects.types import TensorType
from pir.errors import VerifyError
from pir.passes.autodiff.backward import Counting
from pir.passes.autodiff.checks import after_checks, checks_under
from pir.passes.autodiff.flow import is_zero, prune, reachable, sources
from pir.passes.autodiff.isolating import as_module, close, set_results
from pir.passes.autodiff.maps import ready_maps
from pir.passes.autodiff.preparing import prepare
from pir.passes.autodiff.reverse import Reversal
from pir.passes.rewrite import replace

if TYPE_CHECKING:
    from pir.passes.autodiff.tangents import Forward

NOT_LINEAR = (
    "the rule of this custom gradient is not linear in its `g`, so it gives no tangent; use pir.grad or pir.vjp"
)


def transposed(b: Forward, op: Op, given: Mapping[int, Value], wanted: Sequence[int]) -> list[Value]:
    results, operands = b.wrap(op.results), b.wrap(op.operands)
    if isinstance(op, CustomGradientOp):
        given = {place: t for place, t in given.items() if place <= len(op.differentiable)}

    def gradients(*arguments: Value) -> list[Value]:
        seeds = dict(zip(wanted, arguments, strict=False))
        every = [seeds[i] if i in seeds else b.zero_gradient(y) for i, y in enumerate(results)]
        amounts = dict(enumerate(op.vjp(b, *every, *results, *operands)))
        return [_whole(b, amounts.get(place), operands[place]) for place in given]

    models = [*(results[i] for i in wanted), *(operands[place] for place in given)]
    block = b.region([x.type for x in models], gradients)
    closed = b.wrap(close(block))
    own = as_module(block, b.weights, op.place, [_dims(b, x) for x in (*models, *closed)])
    _transpose(own, op, len(wanted))

    # Any gradient will do to stand in for `g`. But a rule may take a zero for a result that is not used.
    stand_ins = [b.narrowed(b.ones(b.dims(y), y.dtype), y.type) for y in models[: len(wanted)]]
    for argument, x in zip(block.args, [*stand_ins, *given.values(), *closed], strict=True):
        argument.replace_all_uses_with(x.ssa)
    *members, end = ops_of(block)
    for member in members:
        member.detach()
        b.insert(member)
    tangents = b.wrap(end.operands)
    end.drop_all_references()
    return tangents


def _whole(b: Forward, g: Value | Part | None, x: Value) -> Value:
    if isinstance(g, Part):
        g = g.add_to(b.zero_gradient(x))
    return b.narrowed(b.zero_gradient(x) if g is None else g, x.type)


def _dims(b: Forward, x: Value) -> tuple[str, ...]:
    """Names that tell which sizes are the same."""
    if not isinstance(x.type, TensorType) or not x.ranked:
        return ()
    return tuple("" if known(size) else f"n{id(size)}" for size in b.sizes(x))


def _transpose(own: Module, op: Op, count: int) -> None:
    """`own` takes `count` gradients, and then a tangent for each of its outputs. Those become the tangents of `op`."""
    ready_maps(own)
    prepare(own)
    prune(own.body)
    gradients, outputs = own.body.args[:count], list(own.op.end.operands)
    checks = {check for output in outputs for check in checks_under(output)}
    is_users = isinstance(op, CustomGradientOp)
    if is_users and _has_a_hidden_term(outputs, gradients):
        raise VerifyError(NOT_LINEAR, op.place)
    tangents = Reversal(own, list(zip(outputs, own.body.args[count:], strict=False)), gradients).program()
    effects = [x for inner in walk(own.body) if inner.EFFECT for x in inner.operands]
    if is_users and _reads([*tangents, *effects], gradients):  # the slopes of a linear rule are the same for every `g`
        raise VerifyError(NOT_LINEAR, op.place)
    if checks:
        tangents[-1] = after_checks(Counting(own), checks, tangents[-1])
    set_results(own, tangents)
    prune(own.body)
    for inner in walk(own.body):
        if isinstance(inner, BarrierOp):
            replace(inner, inner.operands)


def _elements_read(value: SSAValue) -> Sequence[SSAValue]:
    return () if isinstance(value.owner, MeasureOp) else sources(value)


def _reads(values: Sequence[SSAValue], others: Sequence[SSAValue]) -> bool:
    return not reachable(values, _elements_read).isdisjoint(others)


def _has_a_hidden_term(outputs: Sequence[SSAValue], gradients: Sequence[SSAValue]) -> bool:
    """Whether a rule has a part with no slope, as `sign(g)` and the `x` of `g + x` are, which its tangent would lack."""
    terms = list(outputs)
    for value in reachable(outputs, _elements_read):
        op = value.owner
        if isinstance(op, Op) and (op.FLAT or isinstance(op, AddOp | SubOp)) and _reads([value], gradients):
            if op.FLAT:
                return True
            terms += op.operands

    def may_be_zero(term: SSAValue) -> bool:
        return any(is_smooth(x) and is_zero(x) for x in reachable([term], _elements_read))

    return any(not _reads([term], gradients) and not may_be_zero(term) for term in terms)
