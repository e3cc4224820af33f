"""`pir.jit`: traces a function for each kind of call, and keeps the compilations."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from types import MethodType
from typing import Any, TypeVar, overload

from pir import api, forks
from pir.builder import Builder
from pir.capture import boundary
from pir.capture.calls import Compiling
from pir.capture.flow import PYTHON_ERRORS, Raised, TooLong, Unreachable, message_of
from pir.capture.interpreter import Interpreter
from pir.capture.objects import Refusal
from pir.capture.outside import Guards
from pir.dialects.program import Program
from pir.dialects.value import Value
from pir.errors import NOWHERE, InputError, PirError, Place, suggestion
from pir.executor.executable import Executable
from pir.tracing import builder_of, tracing, values_in

T = TypeVar("T")
MOST_COMPILATIONS = 32
"""How many a function keeps. Past that, the oldest goes."""
_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)


def _interpreted(builder: Callable[[], Builder], place: Place, run: Callable[[Interpreter], T]) -> T:
    """`run`, tried again with one more loop unrolled for as long as it fails, since it may need that loop's counter."""
    unrolled: frozenset[ast.AST] = frozenset()
    failure = None
    while True:
        t = Interpreter(b := builder(), unrolled)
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
            return t.on_values(function, args, kwargs)
        except Unreachable:
            raise Raised("this function raises an error on every path") from None

    return run(builder.interpreter) if builder.interpreter else _interpreted(lambda: builder, builder.place, run)


@dataclass(frozen=True)
class _Compilation:
    executable: Executable
    names: list[str]
    rebuild: boundary.Rebuild
    guards: Guards
    held: list[Any]
    """The arguments that its key knows by address."""


class JitFunction(Compiling):
    """Made by `pir.jit`. Threads may call it at once."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._options = options
        self._compilations: dict[Hashable, _Compilation] = {}
        code = getattr(function, "__code__", None)
        self._place = NOWHERE if code is None else Place(code.co_filename, code.co_firstlineno)
        try:
            self._signature = inspect.signature(function, follow_wrapped=not inspect.isfunction(function))
        except ValueError:
            self._signature = _ANY_ARGUMENTS

    def __repr__(self) -> str:
        return f"<pir.jit of {self.__wrapped__!r}>"

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (builder := builder_of(args, kwargs)) is not None:
            return trace(builder, self.__wrapped__, *args, **kwargs)
        bound, key, inputs = self._outlined(args, kwargs)
        compilation = self._compilations.get(key)
        if compilation is None or not compilation.guards.hold():
            compilation = self._compiled(key, bound, compilation)
        return compilation.rebuild(iter(compilation.executable.run(dict(zip(compilation.names, inputs, strict=True)))))

    def program(self, /, *args: Any, **kwargs: Any) -> Program:
        """The program for arguments of these dtypes and ranks. Its outputs are the result's arrays and numbers, in order."""
        bound = self._outlined(args, kwargs)[0]

        def run(t: Interpreter) -> Program:
            outputs = list(values_in(boundary.to_values(t, self._result(t, bound, []))))
            if not outputs:
                raise Refusal("a program needs an output, and this function returns no array and no number")
            return t.b.build(*outputs)

        return _interpreted(Builder, self._place, run)

    def _outlined(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[inspect.BoundArguments, Hashable, list[Any]]:
        inputs: list[Any] = []
        try:
            bound = self._signature.bind(*args, **kwargs)
            return bound, boundary.outline(bound.arguments, inputs), inputs
        except TypeError as error:
            raise InputError(f"the arguments do not fit: {error}", Builder().place) from None
        except RecursionError:
            raise InputError("an argument contains itself", Builder().place) from None
        except InputError as error:
            raise error.at(Builder().place) from None

    def _result(self, t: Interpreter, bound: inspect.BoundArguments, names: list[str]) -> Any:
        given = {name: boundary.add_inputs(t, x, name, names) for name, x in bound.arguments.items()}
        for name, parameter in self._signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD and name in given:
                given[name] = given[name].content
        traced = inspect.BoundArguments(self._signature, given)  # type: ignore[arg-type]
        try:
            result = t.call(self.__wrapped__, *traced.args, **traced.kwargs)
        except Unreachable:
            result = False  # no run gets this far
        t.place = t.returned_at or self._place
        return result

    def _compiled(self, key: Hashable, bound: inspect.BoundArguments, stale: _Compilation | None) -> _Compilation:
        def run(t: Interpreter) -> tuple[Program, list[str], boundary.Rebuild, Guards]:
            names: list[str] = []
            outputs: list[Value] = []
            rebuild = boundary.add_outputs(t, self._result(t, bound, names), outputs)
            if t.checks.content is not True or not outputs:
                outputs.append(t.value(t.checks.content))
            return t.b.build(*outputs), names, rebuild, t.outside.guards

        with forks.GATE:
            if (fresh := self._compilations.get(key)) is not None and fresh is not stale and fresh.guards.hold():
                return fresh  # another thread has made it
            program, *rest = _interpreted(Builder, self._place, run)
            made = _Compilation(api.compile(program, **self._options), *rest, list(_objects(bound.arguments)))  # type: ignore[call-arg, arg-type]
            others = [item for item in self._compilations.items() if item[0] != key]
            self._compilations = dict([*others, (key, made)][-MOST_COMPILATIONS:])
            return made


def _objects(x: Any) -> Iterator[Any]:
    if isinstance(x, tuple | list | dict):
        for item in x.items() if isinstance(x, dict) else x:
            yield from _objects(item)
    if isinstance(boundary.outline(x, []), int):
        yield x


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
