"""NumPy's functions on values, as rules in a table. Users call NumPy itself, so nothing here is public."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Hashable
from typing import Any

import numpy as np

from pir.dialects.building.builder import Builder
from pir.errors import PirError
from pir.numpy import (  # noqa: F401  (importing a module enters its rules)
    complex,
    creation,
    decompositions,
    elementwise,
    fourier,
    indexing,
    layers,
    linalg,
    reductions,
    shapes,
    special,
    ufuncs,
)
from pir.numpy.table import RULES, Rule, shown

_HOMES = ("numpy", "scipy.special", "scipy.linalg", "scipy.fft", "pir.functions")


@functools.cache
def _rules_of(home: str) -> dict[Any, Rule]:
    names = [name for name in RULES if name.startswith(f"{home}.")]
    return {operator.attrgetter(name[len(home) + 1 :])(sys.modules[home]): RULES[name] for name in names}


def rule_for(function: Any) -> Rule | None:
    """What builds a call of `function`, as `rule(builder, *args, **kwargs)`."""
    if not callable(function) or not isinstance(function, Hashable):
        return None
    # SciPy is slow to import, and whoever holds one of its functions has imported it.
    return next(filter(None, (_rules_of(home).get(function) for home in _HOMES if home in sys.modules)), None)


def method_for(name: str) -> Rule | None:
    """What builds a call of a method of NumPy's arrays, as `rule(builder, array, *args, **kwargs)`."""
    return RULES.get(f"numpy.ndarray.{name}")


def refusal(b: Builder, function: Any) -> PirError:
    """The error for a function that has no rule."""
    name = getattr(function, "__name__", repr(function))
    if isinstance(owner := getattr(function, "__self__", None), np.ufunc):
        function, name = owner, f"{owner.__name__}.{name}"
    elif getattr(function, "__objclass__", None) is np.ndarray:
        function, name = np.ndarray, f"ndarray.{name}"
    home = "numpy" if getattr(np, name.split(".")[0], None) is function else getattr(function, "__module__", None)
    name = shown(f"{home}.{name}") if home else name
    advice = "" if getattr(b, "interpreter", None) is None else "; pir.call_python can run it in Python"
    return b.error(f"{name} is not supported on pir's values{advice}")
