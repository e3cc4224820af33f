"""Gradients of programs."""

from __future__ import annotations

from collections.abc import Iterable

from pir.dialects.program import Module, Program
from pir.errors import InputError
from pir.passes.autodiff import differentiate


def grad(program: Program, wrt: str | Iterable[str]) -> Program:
    """A program with the same inputs, whose outputs are the gradients of the loss: one for each name in `wrt`.

    The loss is the sum of the first output, and `wrt` names inputs or weights.
    """
    return _differentiated(program, wrt, value=False, others=False)


def value_and_grad(program: Program, wrt: str | Iterable[str], *, other_outputs: bool = False) -> Program:
    """As `grad`, with the loss before the gradients. With `other_outputs`, the outputs after the first follow them."""
    return _differentiated(program, wrt, value=True, others=other_outputs)


def _differentiated(program: Program, wrt: str | Iterable[str], value: bool, others: bool) -> Program:
    if not isinstance(program, Program):
        raise InputError(f"expected a Program, from pir.load or Builder.build, not a {type(program).__name__}")
    names = [wrt] if isinstance(wrt, str) else list(wrt) if isinstance(wrt, Iterable) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError(f"wrt must name one or more inputs or weights, as in ['w', 'b'], not {wrt!r}")
    module = Module.of(program)
    if module.recipe:
        module.recipe.require_program("differentiate")
    differentiate(module, names, value, others)
    return Program(module.op, module.weights, identities=program._identities)
