"""`pir.jit`: traces a function for each kind of call, and keeps the compilations."""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections import abc
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple, overload

import numpy as np

from pir import api
from pir.base import forks
from pir.base.units import parse_bytes
from pir.building.builder import Builder
from pir.building.state import Tie, run_tied, stream_tied
from pir.building.tracing import builder_of
from pir.capture import boundary, guards, results, states
from pir.capture.allowance import Limits
from pir.capture.attempts import best_tracing, first_tracing
from pir.capture.flow import Raised, Unreachable
from pir.capture.interpreter import Interpreter
from pir.capture.objects import Generator, Refusal
from pir.capture.outside import Route
from pir.capture.users import Compiling
from pir.dialects.building.value import Value
from pir.dialects.program import Program
from pir.errors import NOWHERE, InputError, Place, suggestion
from pir.executor.executable import Executable

MOST_COMPILATIONS = 32
"""How many a function keeps. Past that, the oldest goes."""
_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)


def trace(builder: Builder, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Adds a call of a plain or a jit function to `builder`. It takes values and gives values, in any containers."""

    def run(t: Interpreter) -> Any:
        try:
            result = t.on_values(function, args, kwargs)
        except Unreachable:
            raise Raised("this function raises an error on every path") from None
        if outermost and t.outside.states:
            raise Refusal(
                "in a builder, a jit function cannot use a State or a program that assigns; use Builder.state"
            )
        return result

    outermost = builder.interpreter is None
    return first_tracing(builder, run) if outermost else run(builder.interpreter)


@dataclass(frozen=True, eq=False)
class Compilation:
    """An executable, and what a call needs besides."""

    key: Hashable
    """The outline of the arguments that it serves."""
    executable: Executable
    names: list[str]
    """Those of its inputs: first the arguments' arrays and numbers, and then what the guards feed."""
    guards: list[guards.Guard]
    ties: list[Tie]
    result: results.Result
    yields: dict[str, results.Result] | None
    """For a generator: how an item is made, by the label that its arrays come with."""
    routes: list[Route]
    changing: frozenset[Route]
    held: list[Any]
    """What the key knows by address."""


class _Call(NamedTuple):
    arguments: dict[str, Any]
    key: Hashable
    inputs: list[Any]
    objects: list[Any]


class JitFunction(Compiling):
    """Made by `pir.jit`. Threads may call it at once."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.options = options
        self._compilations: list[Compilation] = []
        self._by_key: dict[Hashable, list[Compilation]] = {}
        """Newest first."""
        code = getattr(inspect.unwrap(function), "__code__", None)
        self._place = NOWHERE if code is None else Place(code.co_filename, code.co_firstlineno)
        try:
            self._signature = inspect.signature(function, follow_wrapped=not inspect.isfunction(function))
        except ValueError:
            self._signature = _ANY_ARGUMENTS
        self._positional = [p.name for p in self._signature.parameters.values() if p.kind < p.VAR_POSITIONAL]

    def __repr__(self) -> str:
        return f"<pir.jit of {self.__wrapped__!r}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Without the compilations. Where it has taken its function's name, it is pickled by that name."""
        name, found = getattr(self, "__qualname__", ""), sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is self:
            return name
        return JitFunction, (self.__wrapped__, self.options)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._outlined(args, kwargs)
        candidates = self._by_key.get(call.key, ())
        if (builder := builder_of(*(() if candidates else (args, kwargs)))) is not None:
            return trace(builder, self.__wrapped__, *args, **kwargs)
        compiled, feed = _serving(candidates, call) or self._compile(call)
        if compiled.yields is not None:
            return _streamed(compiled, feed, compiled.names[len(call.inputs) :])
        return results.built(compiled.result, run_tied(compiled.executable, compiled.ties, feed))

    def program(self, /, *args: Any, **kwargs: Any) -> Program:
        """The program for arguments of these dtypes and ranks. Its outputs are the result's arrays and numbers, in order.

        What the function reads from outside is copied into it.
        """
        arguments = self._outlined(args, kwargs).arguments

        def run(t: Interpreter) -> Program:
            result, streams = self._result(t, arguments, lambda item: boundary.to_values(t, item))
            outputs = boundary.named_outputs(boundary.to_values(t, result))
            ties = [tie for x in t.outside.states for tie in states.closed(t, x, list(outputs.values()))]
            if not (outputs or streams or any(tie.assigned for tie in ties)):
                raise Refusal("a program needs an output, and this function returns no array and no number")
            return t.b.build(**outputs) if outputs else t.b.build(*_verdict(t))

        return best_tracing(self._place, run, [None], self._limits())

    @property
    def executables(self) -> list[Executable]:
        """The compilations that are kept, oldest first."""
        return [compiled.executable for compiled in self._compilations]

    def _limits(self) -> Limits:
        limit = self.options.get("memory_limit")
        return Limits(math.inf if limit is None else parse_bytes(limit), self.options.get("device", "cpu") == "cpu")

    def _outlined(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
        inputs: list[Any] = []
        objects: list[Any] = []
        try:
            if kwargs or len(args) != len(self._positional):
                arguments = self._signature.bind(*args, **kwargs).arguments
            else:
                arguments = dict(zip(self._positional, args, strict=True))
            key = (*arguments, *[boundary.outline(x, inputs, objects) for x in arguments.values()])
            return _Call(arguments, key, inputs, objects)
        except TypeError as error:
            raise InputError(f"the arguments do not fit: {error}", Builder().place) from None
        except RecursionError:
            raise InputError("an argument contains itself", Builder().place) from None
        except InputError as error:
            raise error.at(Builder().place) from None

    def _result(self, t: Interpreter, arguments: dict[str, Any], pack: Callable[[Any], Any]) -> tuple[Any, bool]:
        """What the function returns, and whether it is a generator. `pack` makes values of what that yields."""
        given = {name: t.outside.argument(x, name) for name, x in arguments.items()}
        for name, parameter in self._signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD and name in given:
                given[name] = given[name].content
        bound, streams = inspect.BoundArguments(self._signature, given), False
        try:
            result = t.call(t.outside.pinned(self.__wrapped__), *bound.args, **bound.kwargs)
            if streams := isinstance(result, Generator):
                result = result.run(lambda item: boundary.send(t, item, pack))
        except Unreachable:
            result = False  # no run gets this far
        t.place = t.returned_at or self._place
        return result, streams

    def _compile(self, call: _Call) -> tuple[Compilation, dict[str, Any]]:
        def run(t: Interpreter) -> Callable[[], Compilation]:
            yields: dict[str, results.Result] = {}

            def pack(item: Any) -> list[Any]:
                values: list[Value] = []
                yields[label := str(len(yields))] = boundary.add_outputs(t, item, values)
                return [label, *values]

            returned, streams = self._result(t, call.arguments, pack)
            outputs: list[Value] = []
            result, outside = boundary.add_outputs(t, returned, outputs), t.outside
            for item in (item for part in (result, *yields.values()) for item in results.constants_in(part)):
                outside.pinned(item)
            ties = [tie for x in outside.states for tie in states.closed(t, x, outputs)]
            program = t.b.build(*[*outputs, *_verdict(t)] or [t.value(True)])
            return lambda: Compilation(
                call.key,
                api.compile(program, **self.options),
                outside.names,
                outside.guards,
                ties,
                result,
                yields if streams else None,
                outside.routes,
                outside.changing or frozenset(),
                outside.held,
            )

        with forks.GATE:
            candidates = self._by_key.get(call.key, [])
            if (served := _serving(candidates, call)) is not None:
                return served  # another thread has made it
            changed = _changed(candidates[0], call) if candidates else frozenset()
            choices = [changed, frozenset()] if changed else [changed]  # what has changed may have to be a constant
            fresh = best_tracing(self._place, run, choices, self._limits())()
            self._keep(fresh, superseded=[] if call.objects else candidates)
        if (served := _serving([fresh], call)) is None:
            raise Refusal("something that this function reads from outside differs at each reading", self._place)
        return served

    def _keep(self, fresh: Compilation, superseded: list[Compilation]) -> None:
        kept = [*(other for other in self._compilations if other not in superseded), fresh][-MOST_COMPILATIONS:]
        by_key: dict[Hashable, list[Compilation]] = {}
        for compiled in reversed(kept):
            by_key.setdefault(compiled.key, []).append(compiled)
        self._compilations, self._by_key = kept, by_key


def _serving(candidates: Sequence[Compilation], call: _Call) -> tuple[Compilation, dict[str, Any]] | None:
    """The first compilation whose guards hold, and its inputs."""
    for compiled in candidates:
        inputs = dict(enumerate(call.inputs))
        if next(guards.failures(compiled.guards, call.objects, inputs), None) is None:
            return compiled, {name: inputs[i] for i, name in enumerate(compiled.names)}
    return None


def _changed(stale: Compilation, call: _Call) -> frozenset[Route]:
    """The routes of the numbers and arrays that have changed, now or before."""
    failed = guards.failures(stale.guards, call.objects, {})
    varying = (guards.Equal, guards.ArrayInput, guards.WindowInput, guards.Content, guards.Same)
    return stale.changing | {stale.routes[i] for i in failed if isinstance(stale.guards[i].expected, varying)}


def _verdict(t: Interpreter) -> list[Value]:
    """An output that keeps the function's checks in the program, if it has any."""
    return [] if t.checks.content is True else [t.value(t.checks.content)]


def _streamed(compiled: Compilation, feed: dict[str, Any], outside: list[str]) -> abc.Generator[Any, None, Any]:
    def unpack(item: list[Any]) -> Any:
        assert compiled.yields is not None
        return results.built(compiled.yields[item[0]], item[1:])

    if compiled.executable.streams:
        lent = {name for name in outside if isinstance(feed[name], np.ndarray) and not feed[name].flags.writeable}
        outputs = yield from stream_tied(compiled.executable, compiled.ties, feed, unpack, lent)
    else:  # no run reaches a yield
        outputs = run_tied(compiled.executable, compiled.ties, feed)
    return results.built(compiled.result, outputs)


@overload
def jit(function: Callable[..., Any], /, **options: Any) -> JitFunction: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], JitFunction]: ...
def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Compiles a NumPy function, with its control flow. `options` are those of `pir.compile`.

    A call gives what the plain function gives, with arrays for its numbers, or raises a `PirError` that says why not.
    """
    known = list(inspect.signature(api.compile).parameters)[1:]
    for name in options.keys() - set(known):
        raise InputError(f"jit has no option {name!r}{suggestion(name, known)}")
    if function is None:
        return functools.partial(jit, **options)
    if not callable(function):
        raise InputError(f"jit takes a function, not a {type(function).__name__}")
    return JitFunction(function, options)
