"""The builder that users write programs with."""

from __future__ import annotations

import inspect
import linecache
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pir.building.draws import Draws
from pir.building.sharing import SharedWeights
from pir.dialects.base import Op
from pir.dialects.building import builder
from pir.dialects.building.value import Value
from pir.dialects.control import TerminatorOp
from pir.dialects.program import Program
from pir.dialects.types import ArrayType, TensorType, as_dtype
from pir.errors import NOWHERE, Place, VerifyError
from pir.numpy import refusal, rule_for
from pir.weights.mapped import is_mapped


def _listed(results: Any) -> list[Any]:
    return [] if results is None else list(results) if isinstance(results, tuple | list) else [results]


class Builder(builder.Builder):
    """Builds a program from NumPy-like calls. Each op remembers the line of Python that made it."""

    def __init__(self) -> None:
        super().__init__()
        self.shared = SharedWeights(self)
        self.draws = Draws(self)
        self.interpreter: Any = None
        """What runs a jit function's code in this builder now. Ops then take its line."""

    @property
    def place(self) -> Place:
        if self.interpreter is not None:
            return self.interpreter.place
        frame = inspect.currentframe()
        while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in ("pir", "contextlib"):
            frame = frame.f_back
        if frame is None:
            return NOWHERE
        file, line = frame.f_code.co_filename, frame.f_lineno
        text = linecache.getline(file, line).rstrip("\n")
        return Place(file, line, len(text) - len(text.lstrip()) + 1, text=text)

    def _check_open(self) -> None:
        if isinstance(self.root.last_op, TerminatorOp):
            raise self.error("this builder has built its program; make a new one")

    def _check_functions(self, method: str, *functions: Any) -> None:
        if not all(map(callable, functions)):
            raise self.error(f"{method} takes two functions, such as lambda: x, and not their results")

    def value(self, x: Any, dtype: Any = None) -> Value:
        self._check_open()
        if isinstance(x, Value):
            if x.builder is not self:
                raise self.error("this value belongs to another builder")
            home = x.ssa.owner.parent if isinstance(x.ssa.owner, Op) else x.ssa.owner
            if home not in self.scopes:
                raise self.error(
                    "this value is used outside the branch or loop body that made it; return it from there"
                )
        return super().value(x, dtype)

    def integer(self, number: Any) -> int:
        if isinstance(number, Value) and self.interpreter is not None:
            raise self.error(
                "this integer must be known before the run, as an axis must, but it depends on the data; "
                "if it is an argument, fix it with a closure or functools.partial"
            )
        return super().integer(number)

    def numpy_call(self, function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if (rule := rule_for(function)) is None:
            raise refusal(self, function)
        return rule(self, *args, **keywords)

    def as_array(self, value: Any, dtype: Any) -> np.ndarray:
        self._check_open()
        array = super().as_array(value, dtype)
        return array if is_mapped(array) else array.copy()  # the caller may go on to change any other

    def input(self, name: str, dtype: Any, shape: Sequence[int | str | None] = (), is_array: bool = False) -> Value:
        """Adds an input. A size is an int, None for any size, or a name that all its uses must agree on.

        With `is_array`, the input is a list of such tensors.
        """
        self._check_open()
        with self.located(self.place):
            if not isinstance(name, str) or not isinstance(shape, tuple | list):
                raise self.error("an input needs a name, a dtype and a list of sizes")
            sizes = [None if size is None or isinstance(size, str) else self.integer(size) for size in shape]
            if any(size is not None and size < 0 for size in sizes):
                raise self.error(f"shape {list(shape)} has a negative size; None stands for any size")
            tensor = TensorType(as_dtype(dtype), sizes)
            if is_array:
                return self.add_input(name, ArrayType(tensor))
            return self.add_input(name, tensor, [size if isinstance(size, str) else "" for size in shape])

    def if_(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """Runs one of two functions of no arguments. Gives a value or a tuple of them, as they do."""
        self._check_functions("if_", then, otherwise)
        shapes = []

        def branch(build: Callable[[], Any]) -> Callable[[], list[Any]]:
            def run() -> list[Any]:
                shapes.append(results := build())
                return _listed(results)

            return run

        results = self.branch(self.value(condition), branch(then), branch(otherwise))
        return tuple(results) if isinstance(shapes[0], tuple | list | None) else results[0]

    def while_(self, condition: Callable[..., Any], body: Callable[..., Any], initial: Any) -> Any:
        """Replaces the loop values by `body(*values)` while `condition(*values)` holds, and gives the last ones.

        `initial` is a value or a tuple of them. If the body changes a shape, it is called again with that size dynamic.
        """
        self._check_functions("while_", condition, body)
        values = [self.value(x) for x in _listed(initial)]

        def trip(*carried: Value) -> list[Any]:
            results = _listed(body(*carried))
            if len(results) != len(carried):
                raise self.error(f"the loop has {len(carried)} values, but its body returns {len(results)}")
            following = [self._like(new, old) for new, old in zip(results, carried, strict=True)]
            for index, (old, new) in enumerate(zip(carried, following, strict=True)):
                change = f"loop value {index} starts as a {old.type}, but the body makes it a {new.type}"
                if new.dtype != old.dtype:
                    raise self.error(f"{change}: start it as {new.dtype}, or cast it in the body")
                if old.ranked and new.ranked and new.rank != old.rank:
                    reshaped.append(f"{change}: start it with its final shape, as in np.zeros_like(x)")
            return [condition(*following), *following]

        reshaped: list[str] = []
        try:
            results = self.loop(self.value(condition(*values)), values, trip)
        except VerifyError:
            if reshaped:  # only a body that needs no rank can do without one
                raise self.error(reshaped[0]) from None
            raise
        return tuple(results) if isinstance(initial, tuple | list) else results[0]

    def _like(self, x: Any, other: Value) -> Value:
        """`x` as a value. A Python number takes the dtype of `other`, if it is of a kind that fits."""
        return self.value(x, np.result_type(other.dtype, x) if type(x) in (bool, int, float, complex) else None)

    def build(self, /, *outputs: Any, **named: Any) -> Program:
        """Ends the program. Outputs given by position are named out0, out1, ..."""
        if self.block is not self.root:
            raise self.error("build cannot be called inside a branch or a loop body")
        module = self.finish([*((f"out{i}", x) for i, x in enumerate(outputs)), *named.items()])
        self.draws.forget_count(module)
        return self.shared.program(module)
