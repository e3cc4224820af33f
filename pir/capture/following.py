"""Where the views lie that NumPy's functions give, for a tracing that follows views.

`reshape` and `ravel` give a view or a copy, as the memory's layout decides. They are followed where it is known to be
row-major. Any view that is not followed only may share its memory, so that a write to one side loses the other.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pir.capture.flow import Flow
from pir.capture.forms import cells_in
from pir.capture.given import Given
from pir.capture.objects import Array, Elements, List, View, is_plain
from pir.capture.views import Axes, Pick, Shape, leaves_no_gaps

_IDENTITIES = frozenset(("asarray", "asanyarray"))
_ADD_OR_DROP_AXES = frozenset("squeeze expand_dims atleast_1d atleast_2d atleast_3d".split())
_TURN = frozenset("transpose permute_dims matrix_transpose swapaxes moveaxis rollaxis flip flipud fliplr rot90".split())
_ROW_MAJOR = frozenset(
    "zeros ones empty full eye identity arange tri flatten ascontiguousarray take repeat outer dot bincount".split()
)
"""Their results are row-major, whatever their operands are."""
_KEEP_ORDER = frozenset(
    "array asarray copy astype zeros_like ones_like empty_like full_like where clip stack concatenate vstack hstack "
    "column_stack tile pad roll sort diff cumsum sum mean max min tril triu".split()
)
"""Their results are row-major if their operands are, and so are those of ufuncs."""


def is_row_major(flow: Flow, x: Array) -> bool:
    """Whether that is certain of the array in the plain function."""
    if isinstance(x, Given):
        x.is_asked_for_its_layout = True
        return x.number is not None and x.layout.row_major
    if isinstance(x, Pick):
        return all(is_row_major(flow, option) for _, option in x.options)
    if not isinstance(x, View):
        return x in flow.row_major
    if isinstance(x.key, Axes):
        return x.key.order == tuple(range(x.ndim)) and is_row_major(flow, x.base)
    return (isinstance(x.key, Shape) or leaves_no_gaps(x.key)) and is_row_major(flow, x.base)


def is_itself(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> bool:
    """Whether NumPy gives its operand, and no new array. Every tracing knows this."""
    if name not in _IDENTITIES or not 0 < len(args) < 3 or kwargs.keys() - {"dtype"}:
        return False
    x = args[0]
    return isinstance(x, Array) and isinstance(result, Array) and x.dtype == result.dtype


def followed(
    flow: Flow, function: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
) -> Any:
    """`result`, as a view of the first operand where it is certain to be one."""
    if name == "asarray" and kwargs.get("order") == "C":
        name, kwargs = "ascontiguousarray", {}
    if kwargs.get("order", "C") != "C" or any(n in ("F", "A", "K") for n in args if isinstance(n, str)):
        return result
    if args and isinstance(x := args[0], Array):
        if isinstance(result, List) and name in ("split", "array_split") and np.ndim(_second(args, kwargs)) == 0:
            return _pieces(flow, x, result, args[2] if len(args) > 2 else kwargs.get("axis", 0))
        if isinstance(result, Array) and (view := _view(flow, function, name, args, kwargs, result)) is not None:
            return view
    if isinstance(result, Array) and _gives_row_major(flow, function, name, (args, tuple(kwargs.values()))):
        flow.row_major.add(result)
    return result


def _second(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x = args[1] if len(args) > 1 else kwargs["indices_or_sections"]
    return x if is_plain(x) else ()


def _view(
    flow: Flow, function: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Array
) -> Array | None:
    x = args[0]
    if result.dtype != x.dtype or "copy" in kwargs:
        return None
    if name in _TURN:
        settings = [tuple(flow.read(n)) if isinstance(n, List) else n for n in (*args[1:], *kwargs.values())]
        if not is_plain(tuple(settings)):
            return None
        named = dict(zip(kwargs, settings[len(args) - 1 :], strict=True))
        return _turned(x, lambda probe: function(probe, *settings[: len(args) - 1], **named))
    if name in _ADD_OR_DROP_AXES or (name == "reshape" and x.ndim <= 1):
        return _reshaped(flow, x, result)
    if name not in ("reshape", "ravel", "ascontiguousarray"):
        return None
    if is_row_major(flow, x):
        return _reshaped(flow, x, result)
    if name != "reshape" and isinstance(x, Given) and x.number is not None and not x.layout.obstacle:
        flow.row_major.add(copy := Array(flow.read(result)))
        return copy
    return None


def _reshaped(flow: Flow, x: Array, result: Array) -> Array:
    return View(x, Shape(flow.sizes(flow.read(result))), result)


def _turned(x: Array, turn: Callable[[np.ndarray], np.ndarray]) -> Array:
    """NumPy shows on a small array which axes it moves, and which it reverses."""
    probe = np.empty((2,) * x.ndim, np.int8)
    strides = turn(probe).strides
    order = tuple(probe.strides.index(abs(stride)) for stride in strides)
    backwards = {axis for axis, stride in zip(order, strides, strict=True) if stride < 0}
    if backwards:
        x = View(x, tuple(slice(None, None, -1 if axis in backwards else None) for axis in range(x.ndim)), x)
    return View(x, Axes(order), x)


def _pieces(flow: Flow, x: Array, result: List, axis: Any) -> List:
    if not is_plain(axis):
        return result
    axis, start, views = axis % x.ndim, 0, []
    for piece in flow.read(result):
        stop = start + flow.sizes(flow.read(piece))[axis]
        views.append(View(x, (*[slice(None)] * axis, slice(start, stop)), piece))
        start = stop
    return List(Elements(views))


def _gives_row_major(flow: Flow, function: Callable[..., Any], name: str, operands: Any) -> bool:
    if name == "linspace":
        return not any(cells_in(flow, operands))
    if name in _ROW_MAJOR or (name == "copy" and function is not np.copy):
        return True
    if name in _KEEP_ORDER or isinstance(getattr(np, name, None), np.ufunc):
        arrays = [cell for cell in cells_in(flow, operands) if isinstance(cell, Array)]
        return all(x.ndim <= 1 or is_row_major(flow, x) for x in arrays)
    return False
