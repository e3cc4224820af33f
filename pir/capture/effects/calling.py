"""Adds the op that calls a Python function in the run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from pir.base import callbacks, templates
from pir.base.callbacks import Again, Callback
from pir.base.dtypes import usual
from pir.base.generators import Generators
from pir.capture import users
from pir.capture.effects import returns
from pir.capture.effects.packing import Packing
from pir.capture.effects.returns import Leaf
from pir.capture.flow import Flow
from pir.capture.objects import NUMBERS, Array, Dict, Elements, List, Scalar
from pir.capture.tracer import Tracer
from pir.dialects.building.value import Value
from pir.dialects.python import CallbackOp, CallPythonOp
from pir.dialects.types import DTYPE_NAMES


def emit(
    flow: Flow,
    name: str,
    run: callbacks.Run,
    operands: Sequence[Value],
    expected: Any = None,
    draws: bool = False,
    repeats: bool = False,
    op: type[CallbackOp] = CallPythonOp,
    **settings: Any,
) -> Any:
    """Gives what stands for the result. `run` gives an array for each leaf of `expected`. For `repeats`, see `Again`."""
    leaves = returns.leaves(expected)
    again = Again.REPEATED if repeats else Again.REFUSED if leaves or draws else Again.MUTED
    callback = Callback(name, flow.place, run, draws, again)
    dtypes, ranks = tuple(DTYPE_NAMES[usual(leaf.dtype)] for leaf in leaves), tuple(leaf.rank for leaf in leaves)
    values = iter(flow.b.emit_all(op, *operands, function=callback.key, dtypes=dtypes, ranks=ranks, **settings)[1:])

    def stand_in(leaf: Leaf) -> Any:
        return Array(next(values)) if leaf.cls is np.ndarray else Scalar(next(values), leaf.cls in NUMBERS)

    return returns.mapped(stand_in, expected, _container)


def _container(x: Any) -> Any:
    return Dict(x) if type(x) is dict else List(Elements(x)) if type(x) is list else x


def forward(t: Tracer, function: Any, args: Sequence[Any], kwargs: dict[str, Any], expected: Any = None) -> Any:
    """A call of a function that changes neither its arguments nor anything else that the jit function reads."""
    packing, name, call = Packing(t), name_of(function), caller(t)
    template = "apply", "tuple", packing.add(function), packing.arguments(args, kwargs)

    def run(generators: Generators | None, operands: list[Any]) -> list[np.ndarray]:
        function, arguments = templates.built(template, operands)
        return [*returns.arrays_of(expected, call(function, *arguments), name)]

    return emit(t, name, run, packing.values, expected)


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", None) or getattr(function, "name", None)
    return name if isinstance(name, str) else type(function).__name__


_CALL = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


def caller(t: Tracer) -> Callable[[Any, Sequence[Any], dict[str, Any]], Any]:
    """Makes a call as if from the user's line, which is where warnings, log records and tracebacks then point."""
    homes = [frame.home.function for frame in t.frames if not users.is_prelude(frame.home.function)]
    name, names = (homes[-1].__name__, homes[-1].__globals__) if homes else ("<jit>", {})
    code = _CALL.replace(co_filename=t.place.file, co_firstlineno=t.place.line or 1, co_name=name, co_qualname=name)
    return FunctionType(code, names)
