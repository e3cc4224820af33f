"""pir: a compiler and runtime for tensor programs with real control flow.

`pir.jit` compiles a NumPy function with its loops and branches. `pir.grad` differentiates one, and `pir.vmap` batches
one. `pir.load` reads a model, which such a function can call, and `pir.compile` makes an executable of a program.
"""

import importlib
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pir import _checkout  # noqa: F401  (`_checkout` must come before the subpackages)
from pir.base import forks, hooks
from pir.base.moved import MovedModules
from pir.base.ports import Port
from pir.base.version import VERSION
from pir.errors import PirError

if TYPE_CHECKING:
    from pir import functions, random
    from pir.api import compile, from_torch, load, load_executable, to_torch
    from pir.building.builder import Builder
    from pir.building.lanes import prange
    from pir.calls.state import State
    from pir.capture import call_python, jit
    from pir.dialects.building.value import Value
    from pir.dialects.program import Program
    from pir.executor.executable import Executable, MemoryStats
    from pir.executor.profiling.profile import Profile
    from pir.transforms.jacobians import hessian, jacobian
    from pir.transforms.mapping import vmap
    from pir.transforms.overrides import custom_gradient, stop_gradient
    from pir.transforms.products import jvp, vjp
    from pir.transforms.training import grad, value_and_grad
    from pir.weights.loading import load_weights
    from pir.weights.quantising import quantise

sys.meta_path.append(MovedModules())

__version__ = VERSION
__all__ = [
    "Builder",
    "Executable",
    "MemoryStats",
    "PirError",
    "Port",
    "Profile",
    "Program",
    "State",
    "Value",
    "call_python",
    "compile",
    "custom_gradient",
    "functions",
    "from_torch",
    "grad",
    "hessian",
    "jacobian",
    "jit",
    "jvp",
    "load",
    "load_executable",
    "load_weights",
    "prange",
    "quantise",
    "random",
    "stop_gradient",
    "to_torch",
    "value_and_grad",
    "vjp",
    "vmap",
]

_HOMES = {
    "pir.api": ("compile", "from_torch", "load", "load_executable", "to_torch"),
    "pir.building.builder": ("Builder",),
    "pir.capture": ("call_python", "jit"),
    "pir.dialects.program": ("Program",),
    "pir.dialects.building.value": ("Value",),
    "pir.executor.executable": ("Executable", "MemoryStats"),
    "pir.executor.profiling.profile": ("Profile",),
    "pir.transforms.mapping": ("vmap",),
    "pir.building.lanes": ("prange",),
    "pir.transforms.overrides": ("custom_gradient", "stop_gradient"),
    "pir.transforms.jacobians": ("hessian", "jacobian"),
    "pir.transforms.products": ("jvp", "vjp"),
    "pir.calls.state": ("State",),
    "pir.transforms.training": ("grad", "value_and_grad"),
    "pir.weights.loading": ("load_weights",),
    "pir.weights.quantising": ("quantise",),
}


def __getattr__(name: str) -> Any:
    """Each name loads on first use: running a compiled file needs no compiler, and `onnx_backend` needs onnx."""
    home = next((module for module, names in _HOMES.items() if name in names), None)
    if home is None and name not in ("functions", "onnx_backend", "random"):
        raise AttributeError(f"module 'pir' has no attribute {name!r}")
    with forks.GATE:
        module = importlib.import_module(home or f"pir.{name}")
    return globals().setdefault(name, getattr(module, name) if home else module)


def _call_program(program: Any, positional: tuple[Any, ...], inputs: Mapping[str, Any]) -> list[Any]:
    from pir.calls.calling import call

    return call(program, positional, inputs)


hooks.call_program = _call_program


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
