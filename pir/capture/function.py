"""`pir.jit`, and the function that it gives."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, overload

from pir import api
from pir.capture.compilations import Compilations
from pir.capture.users import Compiling
from pir.dialects.program import Program
from pir.errors import InputError, suggestion
from pir.executor.executable import Executable

_NEEDLESS_OPTIONS = {
    "nopython": "pir always compiles the whole function",
    "cache": "machine code is always cached on disk",
    "nogil": "native code always runs without the GIL",
    "parallel": "a prange loop always uses threads",
    "boundscheck": "every index is always checked",
    "fastmath": "pir always keeps IEEE's rules",
    "static_argnums": "pir finds out which arguments it needs before the run",
    "static_argnames": "pir finds out which arguments it needs before the run",
    "donate_argnums": "a function may write to its arguments",
    "donate_argnames": "a function may write to its arguments",
}
"""Numba's and JAX's, each with the reason that it can go."""


class JitFunction(Compiling):
    """What `pir.jit` gives. Call it as you would the plain function; threads may do so at once."""

    __slots__ = ("__call__",)
    __call__: Callable[..., Any]
    """Each instance has its own, so that a warm call goes straight into generated code."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.options, myself = options, weakref.ref(self)  # with no cycle, a dropped function frees its code at once

        def publish(call: Callable[..., Any]) -> None:
            if (alive := myself()) is not None:
                alive.__call__ = call

        self._compilations = Compilations(function, options, publish)
        publish(self._compilations.call)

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

    def program(self, /, *args: Any, **kwargs: Any) -> Program:
        """The program for arguments of these dtypes and ranks. Its outputs are the result's arrays and numbers, in order.

        An argument that the function writes is one more output, `new_NAME`. What the function reads from outside is copied into it.
        Sizes stay dynamic, but for those that the function needs before the run, as `f(*x)` needs the length of `x`.

        To ship a function, write `pir.compile(f.program(*arguments)).save("f.pirc")`.
        """
        return self._compilations.program(*args, **kwargs)

    @property
    def executables(self) -> list[Executable]:
        """The compilations that are kept, oldest first."""
        return self._compilations.executables


@overload
def jit(function: Callable[..., Any], /, **options: Any) -> JitFunction: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], JitFunction]: ...
def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Compiles a NumPy function, with its loops and branches, to machine code.

    Write `@pir.jit`, `@pir.jit(threads=1)` or `pir.jit(function)`. The `options` are those of `pir.compile`, such as
    `device`, `threads` and `memory_limit`. The functions that it calls are compiled with it, and need no decorator.

    The first call compiles. So does a call with other dtypes or ranks, but not one with other sizes or values. A call
    gives what the plain function gives, and writes what it writes, or raises a `PirError` at the line that is the cause.

        @pir.jit
        def halvings(x):
            count = 0
            while abs(x).max() > 1:
                x, count = x / 2, count + 1
            return count

        assert halvings(np.array([3.0, 20.0])) == 5
    """
    known = [name for name in inspect.signature(api.compile).parameters if name not in ("program", "written")]
    for name in options.keys() - set(known):
        if name in _NEEDLESS_OPTIONS:
            raise InputError(f"jit has no option {name!r}; leave it out, since {_NEEDLESS_OPTIONS[name]}")
        raise InputError(f"jit has no option {name!r}{suggestion(name, known)}")
    if function is None:
        return functools.partial(jit, **options)
    if isinstance(function, str):
        raise InputError("jit takes a function, and no signature: it compiles for the types that it is called with")
    if not callable(function):
        raise InputError(f"jit takes a function, not a {type(function).__name__}")
    return JitFunction(function, options)
