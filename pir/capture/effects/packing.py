"""Turns what stands for objects into an op's operands, and a template that makes the objects of them in the run."""

from __future__ import annotations

import ast
import copy
import functools
import io
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from pir.base import callbacks
from pir.base.templates import Template
from pir.capture import boundary, results, scopes, users
from pir.capture.effects.objects import Bound, Dice, Seed, Text, Thrown
from pir.capture.frames import Function
from pir.capture.objects import (
    DEAD,
    UNBOUND,
    Array,
    Dict,
    Either,
    Elements,
    Items,
    List,
    Lost,
    Made,
    Method,
    Partial,
    Refusal,
    Scalar,
    class_of,
    is_numpy_scalar,
    is_plain,
    is_tuple,
    retuple,
)
from pir.capture.tracer import Tracer
from pir.dialects.building.value import Value


class Packing:
    """With `lends`, Python gets the very lists and dicts that are from outside the function, and not copies."""

    def __init__(self, t: Tracer, lends: bool = False) -> None:
        self.t, self.lends = t, lends
        self.values: list[Value] = []
        self.real: list[Template] = []
        """The parts that are objects of the caller's."""
        self._functions: list[Function] = []

    def operand(self, kind: str, value: Value) -> Template:
        self.values.append(value)
        return kind, len(self.values) - 1

    def applied(self, function: str | Callable[..., Any], *items: Any) -> Template:
        return "apply", function, *map(self.add, items)

    def arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Template:
        """For a tuple of the positional ones and a dict of the others."""
        return "apply", "tuple", self.add(tuple(args)), self.applied("dict", *kwargs.items())

    def called(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Template:
        return "apply", functools.partial(_called, function), self.arguments(args, kwargs)

    def add(self, x: Any) -> Template:
        t = self.t
        if isinstance(x, Lost):
            raise Refusal(x.reason)
        if isinstance(x, Scalar):
            return self.operand("number" if x.python else "scalar", x.value)
        if isinstance(x, Array) or is_numpy_scalar(x):
            return self.operand("array" if isinstance(x, Array) else "scalar", t.value(x))
        if isinstance(x, Either):
            flags = tuple(self.operand("number", flag)[1] for flag, _ in x.options)
            return "choice", flags, *(self.add(option) for _, option in x.options)
        if isinstance(x, Text):
            return self._placed(x.template, x.values)
        if type(x) is tuple:
            return self.applied("tuple", *x)
        if is_tuple(x):
            return "apply", functools.partial(retuple, type(x)), self.applied("tuple", *x)
        if isinstance(x, slice):
            return self.applied("slice", x.start, x.stop, x.step)
        if isinstance(x, np.dtype) and np.dtype(x.str) == x:
            return self.applied("dtype", x.str)
        if isinstance(x, Made):
            return self._made(x)
        if users.is_known_by_parts(x) and not isinstance(x, io.IOBase):
            self.refuse_stale(getattr(x, "__name__", f"this {type(x).__name__}"))
        return ("constant", x) if is_plain(x) else self.outside(x)

    def refuse_stale(self, name: str) -> None:
        """Before Python runs code of the user's. What the function writes reaches its caller only as the run ends."""
        if written := self.t.outside.written():
            problem = f"{name} could read {written}, and would not yet see what this function has written to it"
            raise Refusal(f"{problem}; work on a copy, and write that back at the end")

    def outside(self, x: Any) -> Template:
        """An object that the function has not made. Where another may take its place in a later call, it is an input."""
        handle = self.t.outside.lent(x)
        template = ("constant", x) if handle is None else ("apply", callbacks.lent, self.operand("number", handle))
        self.real.append(template)
        return template

    def _placed(self, template: Template, values: Sequence[Value]) -> Template:
        self.values += values
        return "from", len(self.values) - len(values), template

    def _made(self, x: Made) -> Template:
        real = x.real if isinstance(x, Dice) else self.t.outside.original(x) if self.lends else None
        if real is not None:
            return self.outside(real)
        if isinstance(x, Dice):
            raise Refusal("Python cannot be given a generator that the jit function has made; make it outside")
        if isinstance(x, Thrown):
            return "apply", functools.partial(_called, x.cls), self._placed(x.template, x.values)
        if isinstance(x, Method | Bound):
            return self.applied(getattr, x.owner, x.name)
        if isinstance(x, Partial):
            return self.called(functools.partial, (x.function, *x.args), x.kwargs)
        if isinstance(x, Seed):
            self.t.read(x.unused)
            if x.cls is not np.random.SeedSequence:  # a second generator would have to share its state
                self.t.write(x.unused, Lost(f"this {x.cls.__name__} is in use already; make a new one"))
            return self._placed(x.template, x.values)
        if isinstance(x, Function):
            return self._function(x)
        content = self.t.read(x) if type(x) is List or type(x) is Dict else None
        if type(content) is Elements:
            return self.applied("list", *content)
        if type(content) is dict:
            return self.applied("dict", *content.items())
        if type(x) is List and isinstance(content, Items) and content.layout[0] in ("number", "scalar", "array"):
            return "each", content.layout[0], self.operand("array", content.columns[0])[1]
        return self._as_result(x)

    def _as_result(self, x: Made) -> Template:
        """Whatever else a jit function can return."""
        values: list[Value] = []
        try:
            result = boundary.add_outputs(self.t, x, values)
        except Refusal:
            raise Refusal(f"Python cannot be given this {class_of(x).__name__}; make a list of it") from None
        operands = [self.operand("array", value) for value in values]
        return "apply", functools.partial(results.built, result), ("apply", "list", *operands)

    def _function(self, x: Function) -> Template:
        """One that the traced code has defined. It closes over copies of the variables that it names."""
        if x in self._functions or users.is_prelude(x.home.function):
            raise Refusal(
                f"Python cannot be given {x.__name__}, which calls itself; define it outside the jit function"
            )
        if any(isinstance(node, ast.Nonlocal) for node in ast.walk(x.node)):
            raise Refusal(
                f"Python would run {x.__name__} on copies, so it cannot have `nonlocal`; return the new value"
            )
        variables = self._closed_over(x)
        defaults = {name: p.default for name, p in x.__signature__.parameters.items() if p.default is not p.empty}
        self._functions.append(x)
        parts = [self.applied("dict", *named.items()) for named in (variables, defaults)]
        self._functions.pop()
        return "apply", functools.partial(_defined, _maker(x, list(variables))), *parts

    def _closed_over(self, x: Function) -> dict[str, Any]:
        names = {node.id for node in ast.walk(x.node) if isinstance(node, ast.Name)}
        names -= {*scopes.scope_of(x.node).local, *x.__signature__.parameters}
        variables = {}
        for name in sorted(names):
            variable = None if x.parent is None else x.parent.find(name)
            if variable is not None:
                variables[name] = variable.content
            elif name in x.home.function.__code__.co_freevars:
                variables[name] = self.t.outside.name(x.home.function, name)
        return {name: item for name, item in variables.items() if item is not UNBOUND and item is not DEAD}


def _called(function: Callable[..., Any], arguments: tuple[tuple[Any, ...], dict[str, Any]]) -> Any:
    return function(*arguments[0], **arguments[1])


def _maker(x: Function, variables: list[str]) -> FunctionType:
    """Python's own `def make(*variables): return <the function>`. The defaults have been evaluated, and come later."""
    node = copy.deepcopy(x.node)
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    for part in ast.walk(node.args):
        if isinstance(part, ast.arg):
            part.annotation = None
    module = ast.parse(f"def make({', '.join(variables)}): pass")
    outer: Any = module.body[0]
    if isinstance(node, ast.Lambda):
        outer.body = [ast.Return(node)]
    else:
        node.decorator_list, node.returns = [], None
        outer.body = [node, ast.Return(ast.Name(node.name, ast.Load()))]
    home = x.home.function
    code = compile(ast.fix_missing_locations(module), home.__code__.co_filename, "exec", dont_inherit=True)
    return FunctionType(next(item for item in code.co_consts if hasattr(item, "co_code")), home.__globals__)


def _defined(make: FunctionType, variables: dict[str, Any], defaults: dict[str, Any]) -> FunctionType:
    function: FunctionType = make(**variables)
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    function.__defaults__ = tuple(x for name, x in defaults.items() if name in positional)
    function.__kwdefaults__ = {name: x for name, x in defaults.items() if name not in positional}
    return function
