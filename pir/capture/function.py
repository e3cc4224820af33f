"""`pir.jit`: traces a function for each kind of call, and keeps the compilations."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
from collections import abc
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from types import MethodType
from typing import Any, TypeVar, overload

from pir import api
from pir.base import forks
from pir.building.builder import Builder
from pir.building.state import Tie, run_tied, stream_tied
from pir.building.tracing import builder_of, tracing, values_in
from pir.capture import boundary, states
from pir.capture.calls import Compiling
from pir.capture.flow import PYTHON_ERRORS, Raised, TooLong, Unreachable, message_of
from pir.capture.interpreter import Interpreter
from pir.capture.objects import Generator, Refusal
from pir.capture.outside import Guards
from pir.dialects.building.value import Value
from pir.dialects.program import Program
from pir.errors import NOWHERE, InputError, PirError, Place, suggestion
from pir.executor.executable import Executable

T = TypeVar("T")
MOST_COMPILATIONS = 32
"""How many a function keeps. Past that, the oldest goes."""
_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)


def _interpreted(
    builder: Callable[[], Builder],
    place: Place,
    run: Callable[[Interpreter], T],
    changing: frozenset[Hashable] = frozenset(),
) -> T:
    """`run`, tried again with one more loop unrolled for as long as it fails, since it may need that loop's counter."""
    unrolled: frozenset[ast.AST] = frozenset()
    failure = None
    while True:
        t = Interpreter(b := builder(), unrolled, changing)
        t.place, b.interpreter = place, t
        try:
            with tracing(b):
                return run(t)
        except TooLong as error:
            raise failure or Refusal(message_of(error), t.place) from None
        except RecursionError:
            raise Refusal("the calls, the branches or the containers here nest too deep", t.place) from None
        except (Raised, *PYTHON_ERRORS) as error:
            raise PirError(message_of(error), t.place) from error
        except PirError as error:
            failure = error.at(t.place)
        finally:
            b.interpreter = None
        if not t.rolled:
            raise failure
        unrolled |= {min(t.rolled, key=t.rolled.__getitem__)}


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
    return _interpreted(lambda: builder, builder.place, run) if outermost else run(builder.interpreter)


@dataclass(frozen=True)
class _Traced:
    """What a call needs besides the executable."""

    names: list[str]
    guards: Guards
    ties: list[Tie]
    rebuild: boundary.Rebuild
    yields: dict[str, boundary.Rebuild] | None
    """For a generator: what makes an item, by the label that its arrays come with."""


class JitFunction(Compiling):
    """Made by `pir.jit`. Threads may call it at once."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.options = options
        self._compilations: dict[Hashable, tuple[Executable, _Traced]] = {}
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
        name = getattr(self, "__name__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return JitFunction, (self.__wrapped__, self.options)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments, key, inputs = self._outlined(args, kwargs)
        found = self._compilations.get(key)
        if (builder := builder_of(*(() if found else (args, kwargs)))) is not None:
            return trace(builder, self.__wrapped__, *args, **kwargs)
        if found is None or (more := found[1].guards.inputs()) is None:
            found = self._compiled(key, arguments, found)
            if (more := found[1].guards.inputs()) is None:
                raise Refusal("something that this function reads from outside differs at each reading", self._place)
        executable, traced = found
        feed = dict(zip(traced.names, inputs + more, strict=True))
        if traced.yields is not None:
            return _streamed(executable, traced, feed)
        return traced.rebuild(iter(run_tied(executable, traced.ties, feed)))

    def program(self, /, *args: Any, **kwargs: Any) -> Program:
        """The program for arguments of these dtypes and ranks. Its outputs are the result's arrays and numbers, in order."""
        arguments = self._outlined(args, kwargs)[0]

        def run(t: Interpreter) -> Program:
            result, streams = self._result(t, arguments, lambda item: boundary.to_values(t, item))
            outputs = list(values_in(boundary.to_values(t, result)))
            ties = [tie for x in t.outside.states for tie in states.closed(t, x)]
            if not (outputs or streams or any(tie.assigned for tie in ties)):
                raise Refusal("a program needs an output, and this function returns no array and no number")
            return t.b.build(*outputs or _verdict(t))

        return _interpreted(Builder, self._place, run)

    @property
    def executables(self) -> list[Executable]:
        """The compilations that are kept, oldest first."""
        return [executable for executable, _ in self._compilations.values()]

    def _outlined(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], Hashable, list[Any]]:
        inputs: list[Any] = []
        try:
            if kwargs or len(args) != len(self._positional):
                arguments = self._signature.bind(*args, **kwargs).arguments
            else:
                arguments = dict(zip(self._positional, args, strict=True))
            return arguments, (*arguments, *[boundary.outline(x, inputs) for x in arguments.values()]), inputs
        except TypeError as error:
            raise InputError(f"the arguments do not fit: {error}", Builder().place) from None
        except RecursionError:
            raise InputError("an argument contains itself", Builder().place) from None
        except InputError as error:
            raise error.at(Builder().place) from None

    def _result(self, t: Interpreter, arguments: dict[str, Any], pack: Callable[[Any], Any]) -> tuple[Any, bool]:
        """What the function returns, and whether it is a generator. `pack` makes values of what that yields."""
        given = {name: t.outside.input(x, name, f"the argument {name!r}") for name, x in arguments.items()}
        for name, parameter in self._signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD and name in given:
                given[name] = given[name].content
        bound, streams = inspect.BoundArguments(self._signature, given), False
        try:
            result = t.call(self.__wrapped__, *bound.args, **bound.kwargs)
            if streams := isinstance(result, Generator):
                result = result.run(lambda item: boundary.send(t, item, pack))
        except Unreachable:
            result = False  # no run gets this far
        t.place = t.returned_at or self._place
        return result, streams

    def _compiled(
        self, key: Hashable, arguments: dict[str, Any], stale: tuple[Executable, _Traced] | None
    ) -> tuple[Executable, _Traced]:
        def run(t: Interpreter) -> tuple[Program, _Traced]:
            yields: dict[str, boundary.Rebuild] = {}

            def pack(item: Any) -> list[Any]:
                values: list[Any] = [label := str(len(yields))]
                yields[label] = boundary.add_outputs(t, item, values)
                return values

            result, streams = self._result(t, arguments, pack)
            outputs: list[Value] = []
            rebuild = boundary.add_outputs(t, result, outputs)
            ties = [tie for x in t.outside.states for tie in states.closed(t, x)]
            t.outside.guards.keep(arguments)  # the key knows some of them by address
            traced = _Traced(t.outside.names, t.outside.guards, ties, rebuild, yields if streams else None)
            return t.b.build(*[*outputs, *_verdict(t)] or [t.value(True)]), traced

        with forks.GATE:
            if (fresh := self._compilations.get(key)) is not None and fresh is not stale:
                return fresh  # another thread has made it
            made = None
            if stale is not None:
                with suppress(PirError):  # what has changed may have to be a constant
                    made = _interpreted(Builder, self._place, run, stale[1].guards.changing())
            program, traced = made or _interpreted(Builder, self._place, run)
            fresh = api.compile(program, **self.options), traced
            others = [item for item in self._compilations.items() if item[0] != key]
            self._compilations = dict([*others, (key, fresh)][-MOST_COMPILATIONS:])
            return fresh


def _verdict(t: Interpreter) -> list[Value]:
    """An output that keeps the function's checks in the program, if it has any."""
    return [] if t.checks.content is True else [t.value(t.checks.content)]


def _streamed(executable: Executable, traced: _Traced, feed: dict[str, Any]) -> abc.Generator[Any, None, Any]:
    def unpack(item: list[Any]) -> Any:
        assert traced.yields is not None
        return traced.yields[item[0]](iter(item[1:]))

    if executable.streams:
        outputs = yield from stream_tied(executable, traced.ties, feed, unpack)
    else:  # no run reaches a yield
        outputs = run_tied(executable, traced.ties, feed)
    return traced.rebuild(iter(outputs))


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
