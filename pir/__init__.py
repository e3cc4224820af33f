"""pir: a compiler and runtime for tensor programs with real control flow."""

import importlib
from types import ModuleType

from pir import _checkout  # noqa: F401  (it must come before the subpackages)
from pir.api import compile, load
from pir.builder import Builder
from pir.dialects.program import Port, Program
from pir.dialects.value import Value
from pir.errors import PirError
from pir.executor.executable import Executable, MemoryStats
from pir.training import grad, value_and_grad

__all__ = [
    "Builder",
    "Executable",
    "MemoryStats",
    "PirError",
    "Port",
    "Program",
    "Value",
    "compile",
    "grad",
    "load",
    "value_and_grad",
]


def __getattr__(name: str) -> ModuleType:
    """`pir.onnx_backend` needs the optional onnx package, so it loads on first use."""
    if name != "onnx_backend":
        raise AttributeError(f"module 'pir' has no attribute {name!r}")
    return importlib.import_module("pir.onnx_backend")
