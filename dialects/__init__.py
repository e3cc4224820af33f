"""The IR: types, ops, and the builder that makes them."""

import importlib
import pkgutil

# Importing a module enters its ops in `base.OPS`, so a new family of ops needs no line here.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
