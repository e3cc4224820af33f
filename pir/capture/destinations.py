"""Calls that say where their result goes: `out=`, `where=`, `ufunc.at` and `np.copyto`.

Each becomes the same call without that, and a write.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pir.base.dtypes import kind_of
from pir.capture import arrays, complexes
from pir.capture.given import Given
from pir.capture.library import definition_for, in_place, masked
from pir.capture.objects import Array, Method, Refusal, View, class_of, is_number, is_numpy, is_tuple
from pir.capture.tracer import Tracer
from pir.capture.views import Flat, Pick, Shape
from pir.dialects.building.value import Value
from pir.numpy.operands import as_value

_OUT_AT = {"dot": 2, "outer": 2, "round": 2, "around": 2, "clip": 3, "cumsum": 3, "cumprod": 3, "take": 3}
"""The position of `out`, where people give it by position."""
_CAST_THEIR_RESULT = frozenset("clip concatenate stack outer".split())
"""Besides ufuncs. Others compute in the dtype of `out`, or insist on their own."""
_MASKED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("sum", "nansum", "any", "add.reduce", "logical_or.reduce"), masked.from_zero),
    **dict.fromkeys(("prod", "nanprod", "all", "multiply.reduce", "logical_and.reduce"), masked.from_one),
    **dict.fromkeys(("max", "amax", "min", "amin", "maximum.reduce", "minimum.reduce"), masked.extreme),
    "mean": masked.mean,
    "var": masked.variance,
    "std": masked.deviation,
}
_SCATTER_MODES = {np.add: "add", np.subtract: "add", np.multiply: "mul", np.maximum: "max", np.minimum: "min"}


def redirected(t: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    """What makes the call, if it is one of these."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc) and function.__name__ == "at" and arrays.is_numpys(owner):
        return functools.partial(_at, t, owner, *args, **kwargs)
    if function is np.copyto:
        return functools.partial(_copy_to, t, *args, **kwargs)
    if function is np.nan_to_num and args and isinstance(args[0], Array) and kwargs.get("copy") is False:
        rest = {key: x for key, x in kwargs.items() if key != "copy"}
        return functools.partial(_into, t, function, "nan_to_num", args, rest | {"out": args[0]})
    if isinstance(function, Method):
        name, first = function.name, 1
    elif arrays.is_numpys(function) or definition_for(function) is not None:
        name, first = getattr(function, "__name__", ""), 0
    else:
        return None
    if isinstance(function, np.ufunc):
        if len(args) > function.nin or kwargs.keys() & {"out", "where", "casting"}:
            return functools.partial(_ufunc, t, function, args[: function.nin], args[function.nin :], **kwargs)
        return None
    name = f"{owner.__name__}.{name}" if isinstance(owner, np.ufunc) else name
    if name in _OUT_AT and first + len(args) == _OUT_AT[name] + 1 and "out" not in kwargs:
        args, kwargs = args[:-1], kwargs | {"out": args[-1]}
    if "out" in kwargs:
        return functools.partial(_into, t, function, name, args, kwargs)
    if "where" in kwargs and name in _MASKED:
        rest = {key: x for key, x in kwargs.items() if key != "where"}
        if isinstance(function, Method):
            function, args = getattr(np, name), (function.owner, *args)
        return lambda: t.call(_MASKED[name], function, kwargs["where"], *args, **rest)
    return None


def _destination(out: Any) -> Array:
    if not isinstance(out, Array):
        raise TypeError(f"the result must go into an array, and not into a {class_of(out).__name__}")
    return out


def _dtype_of(x: Any) -> np.dtype[Any]:
    return x.dtype if isinstance(x, Array) else np.dtype(class_of(x))


def _check_cast(dtype: np.dtype[Any], out: Array, casting: Any) -> None:
    if not np.can_cast(dtype, out.dtype, casting):
        raise TypeError(f"an array of {out.dtype} cannot take a result of {dtype} with the casting rule {casting!r}")


def _deliver(t: Tracer, result: Any, out: Array, where: Any = True) -> None:
    """Broadcasts."""
    result = t.call(np.asarray, result)
    result = result if result.dtype == out.dtype else arrays.call_method(t, result, "astype", (out.dtype,), {})
    if where is not True:
        where = t.call(np.asarray, where)
        if where.dtype != bool:
            raise TypeError(f"`where` must hold bools, not {where.dtype}")
        result = t.call(np.where, where, result, out)
    arrays.store(t, out, ..., result)


def _same_shape(t: Tracer, result: Any, out: Array) -> None:
    message = "ValueError: `out` does not have the shape of the result"
    t.require(getattr(result, "ndim", 0) == out.ndim, message)
    for m, n in zip(t.sizes(t.value(result)), t.sizes(t.read(out)), strict=True):
        t.require(m == n, message)


def _ufunc(
    t: Tracer,
    ufunc: np.ufunc,
    operands: tuple[Any, ...],
    positional: tuple[Any, ...],
    /,
    *,
    out: Any = None,
    where: Any = True,
    casting: Any = "same_kind",
    **kwargs: Any,
) -> Any:
    if positional and out is not None:
        raise TypeError("`out` is given both by position and by name")
    outs = positional or (out if is_tuple(out) else (out,))
    if len(outs) > ufunc.nout:
        raise TypeError(f"np.{ufunc.__name__} has only {ufunc.nout} to put into `out`")
    if casting not in ("same_kind", "unsafe"):
        raise Refusal("in a jit function, a ufunc takes only the casting rules 'same_kind' and 'unsafe'")
    if where is not True:  # what is left out must neither fail nor put NaN into a gradient
        operands = tuple(t.call(np.where, where, x, x.dtype.type(1)) if isinstance(x, Array) else x for x in operands)

    def deliver(result: Any, out: Any) -> Any:
        if out is None:
            return result
        _check_cast(_dtype_of(result), _destination(out), casting)
        if getattr(result, "ndim", 0) > out.ndim:
            raise ValueError("`out` has fewer axes than the result")
        if ufunc.signature is not None:
            _same_shape(t, result, out)
        _deliver(t, result, out, where)
        return out

    results = t.call(ufunc, *operands, **kwargs)
    if ufunc.nout == 1:
        return t.each(deliver, results, outs[0])
    return tuple(t.each(deliver, *pair) for pair in zip(results, (*outs, *[None] * ufunc.nout), strict=False))


def _into(t: Tracer, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    out, rest = kwargs["out"], {key: x for key, x in kwargs.items() if key != "out"}
    out = out[0] if is_tuple(out) and len(out) == 1 else out

    def deliver(result: Any) -> Any:
        if not is_numpy(result):
            raise Refusal(f"`out=` is not supported on {name} in a jit function; assign the result instead")
        if name in _CAST_THEIR_RESULT:
            _check_cast(_dtype_of(result), out, "same_kind")
        elif _dtype_of(result) != out.dtype:
            problem = f"{name} gives {_dtype_of(result)} here, and `out` has {out.dtype}"
            raise Refusal(f"{problem}; give it that dtype, or assign the result instead")
        if name != "clip":
            _same_shape(t, result, out)
        _deliver(t, result, out)
        return out

    if out is None:
        return t.call(function, *args, **rest)
    _destination(out)
    return t.each(deliver, t.call(function, *args, **rest))


def _copy_to(t: Tracer, dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    _destination(dst)
    if is_number(src) and casting != "unsafe":  # it adapts, as beside any array
        dtype = np.result_type(dst.dtype, class_of(src)())
        _check_cast(dtype, dst, casting)
        src = t.call(np.asarray, src, dtype)
    src = t.call(np.asarray, src)
    _check_cast(src.dtype, dst, casting)
    _deliver(t, src, dst, where)


def _at(t: Tracer, ufunc: np.ufunc, a: Any, key: Any, /, *others: Any) -> None:
    if 1 + len(others) != ufunc.nin:
        raise ValueError(f"np.{ufunc.__name__}.at takes {ufunc.nin - 1} operands after the indices")
    _destination(a)
    others = tuple(t.call(np.asarray, x) for x in others)
    if ufunc not in _SCATTER_MODES or not _scatters(_SCATTER_MODES[ufunc], a.dtype, others[0].dtype):
        t.call(in_place.apply_at, ufunc, a, key, *others)
        return
    b, updates = t.b, t.value(others[0]).astype(a.dtype)
    indices = _indices(t, key)
    if indices is None:
        indices, a = [t.value(t.call(in_place.positions, a, key))], arrays.flat(t, a).vector
    if ufunc is np.subtract:
        updates = 0 - updates
    t.change(a, lambda old: b.scatter(t.value(old), indices, updates, 0, _SCATTER_MODES[ufunc]))


def _scatters(mode: str, dtype: np.dtype[Any], other: np.dtype[Any]) -> bool:
    """Whether casting the updates first gives what NumPy gives, which casts each result."""
    if kind_of(dtype) == "b":
        return False
    wide = np.result_type(dtype, other)
    both_integers = kind_of(wide) in "iu" and kind_of(dtype) in "iu"
    return wide == dtype or kind_of(wide) == kind_of(dtype) == "f" or (both_integers and mode in ("add", "mul"))


def _indices(t: Tracer, key: Any) -> list[Value] | None:
    """A key that is only integers and arrays of them."""
    entries = arrays.key_of(t, key)[0]
    if not entries or any(entry is None or entry is ... or isinstance(entry, slice) for entry in entries):
        return None
    indices = [as_value(t.b, entry) for entry in entries]
    return indices if all(kind_of(index.dtype) in "iu" for index in indices) else None


def store_flat(t: Tracer, x: Flat, key: Any, item: Any) -> None:
    t.call(in_place.store_repeated, x.vector, key, item)


def assign_attribute(t: Tracer, x: Array, name: str, item: Any) -> None:
    if name == "shape":
        _reshape_in_place(t, x, item)
    elif name == "flat":
        store_flat(t, arrays.flat(t, x), slice(None), item)
    elif name in complexes.PARTS:
        part = complexes.writable_part(t, x, name)
        t.each(lambda item: arrays.store(t, part, ..., item), item)
    else:
        raise Refusal(f"a jit function cannot assign to the attribute {name!r} of an array")


def _reshape_in_place(t: Tracer, x: Array, shape: Any) -> None:
    """Changes the cell itself, which nothing undoes. Its views go on with one that has the old shape."""
    has_picks = any(isinstance(alias, Pick) for alias in x.aliases)
    if isinstance(x, Given) or x.frozen or x.born < t.began or has_picks:
        raise Refusal(
            "a jit function can assign the shape only of an array that it has made in the same branch or trip; "
            "use reshape"
        )
    new = t.read(arrays.call_method(t, x, "reshape", (shape,), {}))
    views, x.views = x.views, []
    if isinstance(x, View):
        former = View(x.base, x.key, x)
        x.base.views.remove(x)
        x.base, x.key = former, Shape(t.sizes(new))
    else:
        former = View(x, Shape(t.sizes(t.read(x))), x)
        t.set(x, new)
    x.ndim = new.ndim
    former.views = [*views, x] if isinstance(x, View) else views
    for view in views:
        view.base = former
