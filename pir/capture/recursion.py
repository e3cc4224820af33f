"""Functions that call themselves.

A call is traced in its place, as any other is, for as long as what is known ends the recursion soon. Otherwise the
function becomes one of the program's own, which `procedures.py` builds.
"""

from __future__ import annotations

import ast
from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pir.capture.flow import Flow, TooLong
from pir.capture.forms import kind_of
from pir.capture.frames import Function
from pir.capture.objects import Array, Cell, Either, Refusal, Scalar, identity, is_tuple
from pir.capture.procedures import Arguments, Body, Procedure
from pir.capture.source import Definition
from pir.dialects.building.value import Value
from pir.errors import PirError

MOST_DEPTH, MOST_COPIES = 20, 200
"""A recursion is traced call by call while it has no more frames, and no more calls, than these."""
MOST_FORCED_COPIES = 5000
"""The limit for one that must be, since it needs its arguments before the run."""
MOST_TRIALS = 4
"""Each trial takes a level of the nesting that regions may have."""


@dataclass(eq=False)
class _Call:
    """One that is being traced in its place."""

    function: Hashable
    arguments: Arguments
    frames: int
    regions: int
    is_trial: bool = False
    """Whether it can be taken back."""
    is_forced: bool = False
    """Whether the recursion under it has to be traced call by call."""
    copies: int = 0
    known: Hashable = None
    """Under a forced call: what is known of its arguments."""


class _Recurs(Exception):
    """A trial is to be taken back."""

    def __init__(self, call: _Call) -> None:
        self.call = call


class Recursion:
    def __init__(self, t: Flow) -> None:
        self._t = t
        self._calls: list[_Call] = []
        self._procedures: list[tuple[Hashable, Hashable, Procedure]] = []
        """Those that are being built, each with its function and the outline of its arguments."""

    @property
    def is_inside(self) -> bool:
        """Whether the code that is being traced may run again before it has ended."""
        return bool(self._procedures)

    def call(self, function: Function, arguments: Arguments, body: Body) -> Any:
        t = self._t
        callee = function.node, function.parent, function.home.function, t.checks
        for other, outline, procedure in reversed(self._procedures):
            if other == callee and outline == _kinds(arguments, loosely=True):
                return procedure.call_from_inside(arguments)
        call = _Call(callee, arguments, len(t.frames), t.regions)
        around = [other for other in self._calls if other.function == callee]
        if forced := next((other for other in around if other.is_forced), None):
            forced.copies += 1
            if forced.copies > MOST_FORCED_COPIES:
                raise Refusal(f"this recursion makes more than {MOST_FORCED_COPIES:,} calls that must be unrolled")
            call.known = _known(t, arguments)
            if any(other.known == call.known and other.regions < call.regions for other in around):
                raise Refusal("only the data can end this recursion")
            return self._in_place(call, body)

        first = next((other for other in around if _kinds(other.arguments) == _kinds(arguments)), None)
        if first is None:
            if not _names_itself(function.node) or sum(other.is_trial for other in self._calls) >= MOST_TRIALS:
                return self._in_place(call, body)
            return self._tried(function, call, body)
        first.copies += 1
        if call.regions == first.regions and call.frames - first.frames <= MOST_DEPTH and first.copies <= MOST_COPIES:
            return self._in_place(call, body)
        if first.is_trial:
            raise _Recurs(first)
        return self._as_procedure(function, call, body)

    def _in_place(self, call: _Call, body: Body) -> Any:
        self._calls.append(call)
        try:
            return body(call.arguments)
        finally:
            self._calls.pop()

    def _tried(self, function: Function, call: _Call, body: Body) -> Any:
        """Traces a call in its place, unless it turns out to start a recursion that is not short."""
        t, call.is_trial = self._t, True
        place, refused = t.place, set(t.refused)
        with t.tentatively() as trial:
            try:
                return self._in_place(call, body)
            except _Recurs as found:
                if found.call is not call:
                    raise
                trial.is_kept = call.is_trial = False
        t.place, t.refused = place, refused
        return self._as_procedure(function, call, body)

    def _as_procedure(self, function: Function, call: _Call, body: Body) -> Any:
        """If that is refused, the function may need its arguments before the run, and they may end the recursion."""
        t = self._t
        place, refused = t.place, set(t.refused)
        procedure = Procedure(t, function.__name__, body)
        with t.tentatively() as trial:
            self._procedures.append((call.function, _kinds(call.arguments, loosely=True), procedure))
            try:
                return procedure.define_and_call(call.arguments)
            except PirError as error:
                trial.is_kept, failure = False, error.at(t.place)
            finally:
                self._procedures.pop()
        t.place, t.refused = place, refused
        call.is_forced, call.copies = True, 0
        try:
            return self._in_place(call, body)
        except (PirError, TooLong, RecursionError):
            raise failure from None


@lru_cache(1024)
def _names_itself(node: Definition) -> bool:
    name = getattr(node, "name", None)
    called = (inner.func for inner in ast.walk(node) if isinstance(inner, ast.Call))
    return name is not None and any(name in (getattr(x, "id", None), getattr(x, "attr", None)) for x in called)


def _known(t: Flow, x: Any) -> Hashable:
    """Equal for two calls only if the tracer can tell nothing apart in their arguments."""
    if type(x) is dict or is_tuple(x):
        return tuple(_known(t, item) for item in (x.values() if type(x) is dict else x))
    if isinstance(x, Scalar):
        return x.cls
    if isinstance(x, Array) and isinstance(content := t.peek(x), Value):
        return content.type
    return object() if isinstance(x, Cell) else identity(x)


def _kinds(x: Any, loosely: bool = False) -> Hashable:
    """Equal for arguments that one function of the program can take. `loosely`, any number can stand for another."""
    if type(x) is dict:
        return tuple(x), *(_kinds(item, loosely) for item in x.values())
    if is_tuple(x):
        return type(x), *(_kinds(item, loosely) for item in x)
    if isinstance(x, Either):
        options = frozenset(_kinds(item, loosely) for _, item in x.options)
        return options if len(options) > 1 else next(iter(options))
    kind = kind_of(x)
    if loosely and (x is None or kind[0] in ("number", "scalar")):
        return "number"
    return kind
