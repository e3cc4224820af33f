"""Tells the user's own code, which is traced, from that of libraries, which needs a rule."""

from __future__ import annotations

import enum
import functools
import io
import sys
from collections.abc import Callable
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from pir.capture import library, prelude
from pir.capture.effects.objects import GENERATORS

_LIBRARIES = frozenset(("pir", "numpy", "scipy", "numba", "ml_dtypes", "torch", *sys.stdlib_module_names))
_VALUES = (tuple, list, dict, set, frozenset, int, float, complex, str, bytes, np.ndarray, np.generic)
CACHED: Any = type(functools.cache(len))
"""The class of a function under `functools.cache` or `functools.lru_cache`."""


class Compiling:
    """A function under pir.jit."""

    __wrapped__: Callable[..., Any]


def module_of(function: Any) -> str:
    if isinstance(function, FunctionType):
        return function.__globals__.get("__name__", "")
    named = isinstance(function, type | BuiltinMethodType)
    return getattr(function if named else type(function), "__module__", None) or ""


def _in_library(x: Any) -> bool:
    return module_of(x).partition(".")[0] in _LIBRARIES


def is_own_class(x: Any) -> bool:
    return isinstance(x, type) and not _in_library(x)


def is_prelude(function: FunctionType) -> bool:
    """Whether `function` is one of pir's own that are traced."""
    if function.__globals__ is vars(library.table):
        return False
    return function.__globals__ is vars(prelude) or module_of(function).startswith(f"{library.__name__}.")


def is_traced(function: Any) -> bool:
    """Whether a call of `function` runs a syntax tree."""
    if isinstance(function, FunctionType):
        return not _in_library(function) or is_prelude(function)
    return isinstance(function, Compiling)


def is_known_by_parts(x: Any) -> bool:
    """Whether the tracer can use `x` only by reading its attributes, so that another with equal ones would do."""
    cls = type(x)
    if cls is FunctionType:
        return not _in_library(x)
    if cls is MethodType:
        return is_traced(x.__func__)
    if cls in GENERATORS or issubclass(cls, io.IOBase):  # a run is lent these
        return True
    if cls is functools.partial or cls is SimpleNamespace:
        return True
    return not _in_library(cls) and not issubclass(cls, (*_VALUES, type, enum.Enum, ModuleType))


def is_extensible(x: Any) -> bool:
    """Whether Python itself works on `x`, though its class may have methods of the user's: an enum or a named tuple."""
    return isinstance(x, tuple | type | enum.Enum) and type(x) not in (tuple, type)


def is_override(member: Any) -> bool:
    """Whether a class's special method is anything but that of Python or a library."""
    if isinstance(member, staticmethod | classmethod):
        member = member.__func__
    if isinstance(member, FunctionType):
        return not _in_library(member)
    return hasattr(type(member), "__get__") and not hasattr(member, "__objclass__")
