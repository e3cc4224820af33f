"""The gradient of a function, with respect to parameters or weights that are named."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from pir.building.builder import Builder
from pir.building.inlining import inline
from pir.building.tracing import filled, run_on_values, values_in
from pir.dialects.building.value import Value
from pir.dialects.program import Program
from pir.errors import InputError, suggestion
from pir.passes.autodiff import differentiate
from pir.transforms.staging import Derivative, Function, add_defaults, staged, variables_in


class GradientFunction(Derivative):
    """Takes what `function` takes, and gives a list: with `value` the loss; the gradients; and with `others` the rest
    of the function's results. `names` are parameters, or else weights of `owner`."""

    def __init__(self, function: Function, names: list[str], owner: Program | None, value: bool, others: bool) -> None:
        try:
            signature = inspect.signature(function)
        except (TypeError, ValueError):
            raise InputError(f"the parameters of {function!r} have no names: wrap it in a function") from None
        super().__init__(function, signature, "value_and_grad" if value else "grad")
        self._names, self._owner, self._value, self._others = names, owner, value, others
        for name in names if owner is None else ():
            check_parameter(signature, name)

    def _traced(self, b: Builder, bound: inspect.BoundArguments) -> list[Any]:
        if self._owner is not None:
            variables = b.shared.trained(self._owner, self._names)
        else:
            if any(name not in bound.arguments for name in self._names):
                add_defaults(b, bound)
            variables = {name: variables_in(b, repr(name), bound.arguments[name]) for name in self._names}
        if not list(values_in(variables)):
            raise InputError(f"there is no tensor in {', '.join(map(repr, self._names))}")

        def run(given: dict[str, Any]) -> Any:
            if self._owner is None:
                bound.arguments.update(given)
            return run_on_values(b, self._function, *bound.args, **bound.kwargs)

        loss, gradients, others = gradients_of(b, run, variables, self._value, self._others, self._owner is not None)
        return [*loss, *(gradients[name] for name in self._names), *others]


def check_parameter(signature: inspect.Signature, name: str) -> None:
    known = signature.parameters
    if name not in known:
        hint = suggestion(name, known) or f"; there are: {', '.join(map(repr, known)) or 'none'}"
        raise InputError(f"the function has no parameter {name!r}{hint}")


def gradients_of(
    b: Builder, run: Callable[[Any], Any], variables: Any, value: bool, others: bool, weights: bool = False
) -> tuple[list[Value], Any, list[Any]]:
    """With `value` the loss of `run(variables)`; its gradients, in their form; and with `others` its other results."""
    given, kept = list(values_in(variables)), list[Any]()

    def forward(*arguments: Value) -> list[Any]:
        results = run(filled(variables, arguments))
        loss, *rest = results if isinstance(results, tuple | list) and results else [results]
        if loss is None or isinstance(loss, tuple | list | dict):
            raise InputError(f"the loss is the function's first result, which must be a tensor, not {loss!r}")
        kept.extend(rest if others else ())
        return [loss, *values_in(kept)]

    stage = staged(b, given, forward, weights)
    program = stage.module.op
    program.end.names = ("loss", *program.end.names[1:])
    differentiate(stage.module, program.names[: len(given)], value, others=True)
    outputs = stage.assign(b, inline(b, stage.module.program(), stage.arguments))
    loss, outputs = outputs[:value], outputs[value:]
    return loss, filled(variables, outputs), filled(kept, outputs[len(given) :])
