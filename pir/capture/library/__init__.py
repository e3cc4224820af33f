"""Functions of NumPy, SciPy and Python's own modules, defined in the Python that pir.jit runs.

A definition is traced like the user's code, so it has a gradient, and its errors are placed at the user's call. It is
never called directly. Its globals are not guarded, so they are numbers, tuples, functions and modules, and not arrays.
"""

from __future__ import annotations

import importlib
import pkgutil

from pir.capture.library.table import definition_for

__all__ = ["definition_for"]

for _module in pkgutil.iter_modules(__path__):  # importing a module enters its definitions
    importlib.import_module(f"{__name__}.{_module.name}")
