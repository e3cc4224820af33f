"""The ONNX importer. Each `ops_*` module holds the rules of one family of ops; `rules.py` says how to write one."""

import importlib
import pkgutil

from pir.formats.onnx.model import load_onnx, parse_onnx, reimport

for _module in pkgutil.iter_modules(__path__):
    if _module.name.startswith("ops_"):
        importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["load_onnx", "parse_onnx", "reimport"]
