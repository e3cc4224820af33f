"""Reverse-mode differentiation. The result is an ordinary program: docs/training.md describes its form."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from xdsl.ir import SSAValue

from pir.base.dtypes import is_inexact, kind_of
from pir.dialects.base import ops_of
from pir.dialects.building.graph import set_hint
from pir.dialects.building.value import Value
from pir.dialects.constant import WeightOp, is_literal
from pir.dialects.control import ReturnOp, walk
from pir.dialects.effects import AssignOp, first_send
from pir.dialects.internal import PauseOp
from pir.dialects.modes import settle_modes
from pir.dialects.program import Module
from pir.dialects.state import assigns_to_outputs, outputs_to_assigns
from pir.dialects.types import ArrayType, type_of
from pir.dialects.verify import verify
from pir.errors import InputError, suggestion
from pir.passes.autodiff.backward import Counting
from pir.passes.autodiff.calls import put_back, set_aside
from pir.passes.autodiff.checks import after_checks, checks_under
from pir.passes.autodiff.flow import prune, reachable, sources, values_under
from pir.passes.autodiff.maps import ready_maps
from pir.passes.autodiff.preparing import gather_literals, prepare
from pir.passes.autodiff.reverse import Reversal
from pir.passes.autodiff.squares import smooth_squares
from pir.passes.complex import split_complex
from pir.passes.expand import unfuse
from pir.passes.rewrite import erase

PREFIX = "grad_"
"""Starts the name of each output that is a gradient."""


def has_gradients(module: Module) -> bool:
    """Whether an output is a gradient, or a value is: one keeps its name in a function or a program that calls for it."""
    names = [*module.op.end.names, *(value.name_hint or "" for value in values_under(module.body))]
    return any(name.startswith(PREFIX) for name in names)


def can_be_fitted(module: Module) -> bool:
    """Whether to meet a memory limit by recomputing. That may take a second run, which must not repeat an effect."""
    repeatable = all(isinstance(op, AssignOp | PauseOp) or not op.EFFECT for op in walk(module.body))
    return repeatable and has_gradients(module)


def differentiate(module: Module, wrt: Sequence[str], value: bool = False, others: bool = False) -> None:
    """The outputs become: with `value` the loss; the gradients; and with `others` the old outputs after the first.

    It assigns its weights as it did, and the gradients are for their values at the start of the run.
    """
    if send := first_send(module.body):
        raise InputError("a stream has no gradient: differentiate the part that computes the loss", send.place)
    settle_modes(module)
    unfuse(module)
    ready_maps(module)
    split_complex(module)
    functions = set_aside(module)
    gather_literals(module)
    assigned = assigns_to_outputs(module.op)
    variables = {name: _variable(module, name) for name in wrt}
    smooth_squares(module)
    prepare(module)
    end = module.op.end
    count = len(end.operands) - len(assigned)
    if not count or kind_of(type_of(end.operands[0]).dtype) != "f":
        found = f"{end.names[0]!r} is a {type_of(end.operands[0])}" if count else "the program has none"
        raise InputError(f"the loss is the sum of the first output, which must be floating-point, but {found}")
    b = Counting(module)
    with b.ahead_of(end):
        loss = _total(b, b.of(end.operands[0])).ssa
    after = list(zip(end.names, end.operands, strict=True))[1 if others else count :]
    set_outputs(module, [("loss", loss), *after])
    prune(module.body)
    _mark_state(loss, [x for _, x in after])

    one = b.constant(1, type_of(loss).dtype).ssa
    checks = set() if value else checks_under(loss)
    gradients = dict(zip(variables, Reversal(module, [(loss, one)], list(variables.values())).program(), strict=True))
    if checks:
        gradients[wrt[0]] = after_checks(b, checks, gradients[wrt[0]])
    for name, gradient in gradients.items():
        if not is_literal(gradient) and gradient.owner is not module.body:
            set_hint(gradient, PREFIX + name)
    outputs = [*[("loss", loss)] * value, *((PREFIX + name, gradients[name]) for name in wrt), *after]
    set_outputs(module, distinct(outputs))
    prune(module.body)
    outputs_to_assigns(module.op, assigned)
    put_back(module, functions)
    used = {op.key for op in walk(module.body) if isinstance(op, WeightOp)}
    module.weights = module.weights.only(used)
    verify(module.op)


def distinct(outputs: Sequence[tuple[str, SSAValue]]) -> list[tuple[str, SSAValue]]:
    """Where a name comes again, it gets the first of the suffixes _1, _2, ... that gives a new one."""
    taken, named = {name for name, _ in outputs}, dict[str, SSAValue]()
    for name, x in outputs:
        if name in named:
            name = next(new for n in itertools.count(1) if (new := f"{name}_{n}") not in taken)
            taken.add(name)
        named[name] = x
    return list(named.items())


def set_outputs(module: Module, outputs: Sequence[tuple[str, SSAValue]]) -> None:
    old = module.op.end
    erase(old)
    module.body.add_op(ReturnOp.make([x for _, x in outputs], {"names": tuple(name for name, _ in outputs)}, old.place))


def _total(b: Counting, x: Value) -> Value:
    if isinstance(x.type, ArrayType):
        return b.repeat(b.length(x), [b.constant(0, x.dtype)], lambda i, total: [total + _total(b, x[i])])[0]
    return (x if x.ranked else x.reshape(-1)).sum()


def _variable(module: Module, name: str) -> SSAValue:
    """The input or weight that `name` names. A weight is made trainable."""
    weights = [op for op in ops_of(module.body) if isinstance(op, WeightOp) and not op.anonymous]
    known: dict[str, SSAValue] = {op.key: op.result for op in weights}
    known.update(zip(module.op.names, module.body.args, strict=True))
    if name not in known:
        listed = ", ".join([*map(repr, list(known)[:8]), *["..."] * (len(known) > 8)]) or "none"
        raise InputError(f"there is no input or weight {name!r}{suggestion(name, known) or f'; there are: {listed}'}")
    if not is_inexact(type_of(value := known[name]).dtype):
        raise InputError(f"{name!r} is a {type_of(value)}, and only floating-point values have gradients")
    return _trainable(value.owner) if isinstance(value.owner, WeightOp) else value


def _trainable(op: WeightOp) -> SSAValue:
    op.trainable = True
    return op.result


def _mark_state(loss: SSAValue, others: Sequence[SSAValue]) -> None:
    """Keeps the weights that only the other outputs read from being folded: a step replaces its running statistics."""
    for value in reachable(others, sources) - reachable([loss], sources):
        if isinstance(op := value.owner, WeightOp) and is_inexact(op.type.dtype) and not op.anonymous:
            _trainable(op)
