"""How much memory one of NumPy's functions would take, if the tracer ran it on known operands."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pir.building.builder import Builder
from pir.building.tracing import mapped, values_in
from pir.capture.allowance import MADE_BYTES, Allowance
from pir.dialects.building.graph import INLINE_ELEMENTS
from pir.dialects.types import TensorType, as_dtype
from pir.errors import MemoryLimitError, PirError
from pir.numpy.table import Rule

_COUNTED = ("repeat", "bincount")
"""The size of their result is in the elements of an operand."""
_MAKERS: dict[str, Callable[[dict[str, Any]], Any]] = {
    **dict.fromkeys(("zeros", "ones", "empty", "full"), lambda given: np.prod(given["shape"], dtype=float)),
    **dict.fromkeys(("linspace", "logspace", "geomspace"), lambda given: given.get("num", 50)),
    **dict.fromkeys(("bartlett", "blackman", "hamming", "hanning", "kaiser"), lambda given: given["M"]),
    **dict.fromkeys(("fftfreq", "rfftfreq"), lambda given: given["n"]),
    **dict.fromkeys(("tril_indices", "triu_indices"), lambda given: given["n"] * (given.get("m") or given["n"])),
    "indices": lambda given: 0 if given.get("sparse") else np.prod(given["dimensions"], dtype=float),
    "kron": lambda given: np.size(given["a"]) * np.size(given["b"]),
    "resize": lambda given: np.prod(given["new_shape"], dtype=float),
    "vander": lambda given: len(given["x"]) * (given.get("N") or len(given["x"])),
}
"""How many elements these make at least, by their arguments. It is for the calls that no rule takes."""


def arrays_in(x: Any) -> Iterator[np.ndarray]:
    if isinstance(x, np.ndarray):
        yield x
    elif isinstance(x, tuple | list):
        for item in x:
            yield from arrays_in(item)


def _largest(operands: Any) -> int:
    return max((x.nbytes for x in arrays_in(operands)), default=0)


def may_compute(allowance: Allowance, rule: Rule, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the result is small, or no larger than an operand that the tracer holds anyway."""
    operands = args, tuple(kwargs.values())
    if isinstance(getattr(np, name, None), np.ufunc) and not any(isinstance(x, list | tuple | range) for x in args):
        if 8 * math.prod(x.size for x in arrays_in(operands)) <= MADE_BYTES:
            return True
    nbytes = _result_bytes(rule, name, args, kwargs)
    return nbytes <= _largest(operands) or allowance.may_make(nbytes)


def _result_bytes(rule: Rule, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """By the types that the rule gives, in a builder that is thrown away."""
    b = Builder()
    b.simplify = True

    def outlined(x: Any) -> Any:
        if isinstance(x, np.ndarray) and x.size > INLINE_ELEMENTS:
            return b.add_input(f"x{len(b.root.args)}", TensorType(as_dtype(x.dtype), x.shape))
        return x

    try:
        made = list(values_in(rule(b, *mapped(outlined, args), **mapped(outlined, kwargs))))
    except (PirError, TypeError, ValueError):  # only NumPy takes these arguments, or it will say what is wrong
        return 0
    if name in _COUNTED and any(x.size is None for x in made):
        operands = [np.asarray(x) for x in (*args, *kwargs.values())]
        count = max((int(x.max()) for x in operands if x.size and x.dtype.kind in "iu"), default=0)
        return 8 * count * (operands[0].size if name == "repeat" else 1)
    return sum((x.size or 0) * x.dtype.itemsize for x in made)


def check_limit_ahead(allowance: Allowance, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Before NumPy runs a function that can make far more than it is given."""
    name = getattr(function, "__name__", "")
    if name not in _MAKERS or allowance.limits.memory == math.inf:
        return
    try:
        count = int(_MAKERS[name](inspect.signature(function).bind(*args, **kwargs).arguments))
    except (KeyError, TypeError, ValueError):  # NumPy will say what is wrong
        return
    if count > max(allowance.limits.memory, MADE_BYTES):
        raise MemoryLimitError(f"the result of {name} has {count:,} elements, which is more than memory_limit holds")


def check_limit(allowance: Allowance, name: str, result: Any, operands: Any) -> None:
    """After it has run, for any other function without a rule."""
    nbytes = sum(x.nbytes for x in arrays_in(result))
    if nbytes > max(allowance.limits.memory, MADE_BYTES, _largest(operands)):
        raise MemoryLimitError(f"the result of {name} has {nbytes:,} bytes, which is more than memory_limit")
