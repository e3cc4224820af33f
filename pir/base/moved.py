"""Lets pickles load whose classes have moved. A pickle names a class by the module that defined it at the time."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "pir.executor.pool": {"Pool": "pir.executor.runtime.pool:Pool"},
    "pir.executor.profile": {
        "Profile": "pir.executor.profiling.profile:Profile",
        "OpTime": "pir.executor.profiling.profile:OpTime",
        "NotNative": "pir.executor.profiling.profile:NotNative",
    },
    "pir.fitting": {"FittedExecutable": "pir.executor.executable:Executable"},
    "pir.gradient_functions": {"GradientFunction": "pir.transforms.gradient_functions:GradientFunction"},
    "pir.layer": {"Layer": "pir.bridges.layer:Layer"},
    "pir.overrides": {"CustomGradient": "pir.transforms.overrides:CustomGradient"},
    "pir.ports": {"Port": "pir.base.ports:Port"},
    "pir.state": {"State": "pir.calls.state:State"},
    "pir.torch_module": {"TorchModule": "pir.bridges.torch_module:TorchModule"},
}
"""For each module that a release's pickles name and that is gone: where each of its classes is today."""


class MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        for old_name, home in MOVED[module.__name__].items():
            module_name, name = home.split(":")
            setattr(module, old_name, getattr(importlib.import_module(module_name), name))
