"""`import` inside a function. Python imports the module while the function is traced, and each call finds it again."""

from __future__ import annotations

import ast
import importlib.util
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pir.building.tracing import tracing
from pir.capture import members
from pir.capture.guards import Read
from pir.capture.scopes import bound_name
from pir.capture.tracer import Tracer


@dataclass(frozen=True)
class _Missing:
    """What could not be imported. Each call tries again, and has the function traced anew once it can."""

    module: str
    name: str

    @property
    def is_there(self) -> bool:
        try:
            _import(self.module, self.name)
        except ImportError:
            return False
        return True


def _import(module: str, name: str) -> None:
    with tracing(None):  # a module may call jit functions as it loads
        __import__(module, fromlist=[name] if name else [])
    if name and not hasattr(sys.modules[module], name):
        raise ImportError(f"cannot import name {name!r} from {module!r}")


def _module(t: Tracer, module: str, name: str = "") -> Any:
    try:
        _import(module, name)
    except ImportError:
        t.outside.exactly(Read.ATTRIBUTE, _Missing(module, name), "is_there")
        raise
    return t.outside.pinned(t.outside.exactly(Read.ITEM, sys.modules, module))


def imported(t: Tracer, node: ast.Import | ast.ImportFrom, package: str | None) -> Iterator[tuple[str, Any]]:
    """Each name that the statement binds, with its object."""
    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield bound_name(alias), members.attribute(t, _module(t, module, alias.name), alias.name)
        else:
            whole = _module(t, alias.name)
            yield bound_name(alias), whole if alias.asname else _module(t, bound_name(alias))
