"""What the rules for calls and operators need of the interpreter, which stands above them."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FunctionType
from typing import TYPE_CHECKING, Any

from pir.building.builder import Builder
from pir.capture.allowance import Allowance
from pir.capture.flow import Flow
from pir.capture.frames import Frame, Function
from pir.capture.objects import Refusal
from pir.capture.outside import Outside, Route
from pir.capture.recursion import Recursion
from pir.capture.unrolling import Unrolling

if TYPE_CHECKING:
    from pir.capture.ragged import Taken


class Tracer(Flow, ABC):
    unrolling: Unrolling

    def __init__(self, b: Builder, allowance: Allowance, changing: frozenset[Route] | None) -> None:
        super().__init__(b, allowance)
        self.outside = Outside(self, changing)
        self.recursion = Recursion(self)
        self.ragged: dict[str, Taken] = {}
        """The lists of lists among the arguments that are vectors to the run."""
        self.probed: list[Any] = []
        """The functions with a cache that are being traced for the type of their result."""

    def truth_of_other(self, x: Any) -> Any:
        """For what is no number, array or container."""
        raise Refusal(f"a jit function cannot take the truth of a {type(x).__name__}")

    @abstractmethod
    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any: ...

    @abstractmethod
    def binary(self, op: Callable[..., Any], x: Any, y: Any) -> Any: ...

    @abstractmethod
    def drained(self, x: Any) -> Any: ...

    @abstractmethod
    def unpacked(self, x: Any, count: int | None = None) -> list[Any]: ...

    @abstractmethod
    def function_of(self, function: FunctionType) -> Function: ...

    @abstractmethod
    def run(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    @abstractmethod
    def on_values(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    @abstractmethod
    def entered(self, frame: Frame) -> AbstractContextManager[None]: ...

    @abstractmethod
    def assign(self, target: ast.expr, x: Any) -> None: ...

    @abstractmethod
    def hand_over(self, item: Any) -> None: ...

    @abstractmethod
    def iterate(self, node: ast.AST, items: Any, body: Callable[[Any], None]) -> None: ...
