"""Variables, and the functions that close over them."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from inspect import Parameter
from types import FunctionType
from typing import Any

from pir.capture.objects import DEAD, UNBOUND, Cell, Consumer, Made
from pir.capture.source import Definition
from pir.errors import Place

RUNNING = "running"


@dataclass(frozen=True)
class Home:
    """Where code stands: the real function around it, which has its globals and its closure, and that one's file."""

    function: FunctionType
    lines: list[str]

    def place(self, node: ast.stmt | ast.expr) -> Place:
        text = self.lines[node.lineno - 1].rstrip("\n")
        column = len(text.encode()[: node.col_offset].decode()) + 1
        return Place(self.function.__code__.co_filename, node.lineno, column, text=text)


class Frame:
    """The variables of one call, or of a comprehension."""

    def __init__(self, home: Home, parent: Frame | None, names: Iterable[str]) -> None:
        self.home, self.parent = home, parent
        self.variables = {name: Cell(UNBOUND) for name in sorted(names)}
        self.globals: frozenset[str] = frozenset()
        self.shared: frozenset[str] = frozenset()
        """The variables that an inner function may read after this one has returned."""
        self.live: dict[ast.stmt, frozenset[str]] = {}
        self.consumer: Consumer | None = None
        """What takes the items, if this is a generator's frame."""
        self.returns: ast.expr | None = None
        """The annotation of the function's result."""
        self.state = Cell(RUNNING)
        """Or else "break", "continue" or "return", while the statements that those skip are passed."""
        self.result = Cell(DEAD)
        self.first: Cell | None = None
        """The first parameter, where `super()` may ask for it."""
        self.filled: Cell | None = None
        """What a comprehension adds its items to."""

    def find(self, name: str) -> Cell | None:
        if name in self.variables or name in self.globals or self.parent is None:
            return self.variables.get(name)
        return self.parent.find(name)


class Function(Made):
    """A function, with its syntax tree. pir's own functions may call it with values."""

    def __init__(
        self,
        on_values: Callable[[Function, tuple[Any, ...], dict[str, Any]], Any],
        node: Definition,
        home: Home,
        parent: Frame | None,
        defaults: Sequence[Any],
        keyword_defaults: dict[str, Any],
    ) -> None:
        super().__init__()
        self._on_values, self.node, self.home, self.parent = on_values, node, home, parent
        self.__name__ = getattr(node, "name", "<lambda>")
        args = node.args
        positional = [arg.arg for arg in (*args.posonlyargs, *args.args)]
        given = dict(zip(positional[::-1], defaults[::-1], strict=False)) | keyword_defaults
        kinds: list[tuple[Sequence[ast.arg | None], Any]] = [
            (args.posonlyargs, Parameter.POSITIONAL_ONLY),
            (args.args, Parameter.POSITIONAL_OR_KEYWORD),
            ([args.vararg], Parameter.VAR_POSITIONAL),
            (args.kwonlyargs, Parameter.KEYWORD_ONLY),
            ([args.kwarg], Parameter.VAR_KEYWORD),
        ]
        self.__signature__ = inspect.Signature(
            [
                Parameter(arg.arg, kind, default=given.get(arg.arg, Parameter.empty))
                for group, kind in kinds
                for arg in group
                if arg
            ]
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._on_values(self, args, kwargs)
