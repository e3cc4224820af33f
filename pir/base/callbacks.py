"""The Python functions that programs call, and the objects that they are lent. Both belong to this process."""

from __future__ import annotations

import enum
import itertools
import json
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

from pir.base import raising, templates
from pir.base.generators import Generators
from pir.errors import Place, RunError, VerifyError, WriteError

Run = Callable[[Generators | None, list[Any]], Sequence[np.ndarray]]
"""Takes the run's generators and copies of an op's operands, and gives its results."""

_callbacks: weakref.WeakValueDictionary[str, Callback] = weakref.WeakValueDictionary()
_lent: dict[int, tuple[object, weakref.ref[np.ndarray]]] = {}
_is_muted = ContextVar("is_muted", default=False)
_next_handle = itertools.count(1).__next__


class Again(enum.Enum):
    """What becomes of a call in a run that repeats an earlier one."""

    MUTED = "it is left out, since the run gets nothing from it, as from `print`"
    REPEATED = "it gives the same, and changes only what the run has made, as a draw from a seed does"
    REFUSED = "the run cannot be repeated"


class Callback:
    """An op names it by its `key`, which no other has, in any process. It lasts as long as a program holds it."""

    def __init__(self, name: str, place: Place, run: Run, draws: bool, again: Again) -> None:
        self.name, self.place, self.again = name, place, again
        self.run = _unless_muted(run) if again is Again.MUTED else run
        self.draws = draws
        """Whether the run must keep `Generators` for it."""
        self.key = f"{name}#{os.urandom(8).hex()}"
        _callbacks[self.key] = self


def _unless_muted(run: Run) -> Run:
    return lambda generators, operands: () if _is_muted.get() else run(generators, operands)


@contextmanager
def muted() -> Iterator[None]:
    """For a run that repeats another: it leaves out the calls that can be muted."""
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)


def callback_for(key: str) -> Callback:
    callback = _callbacks.get(key)
    if callback is None:
        name = key.rpartition("#")[0] or key
        raise VerifyError(f"it calls the Python function {name}, which only the process that traced it had")
    return callback


def refuse_storing(callbacks: Iterable[Callback], action: str) -> None:
    for callback in callbacks:
        reason = f"it calls Python's {callback.name} as it runs, and no file can hold that"
        advice = "draw with pir.random" if callback.draws else "take the call out"
        raise WriteError(
            f"cannot {action} this program: {reason}; {advice}, or pickle the jit function", callback.place
        )


def handle_of(x: object) -> np.ndarray:
    """An input by which a run finds `x`, for as long as this array lasts."""
    number = _next_handle()
    handle = np.array(number, np.int64)
    _lent[number] = x, weakref.ref(handle, lambda _, forget=_lent.pop: forget(number))  # type: ignore[misc]
    return handle


def lent(number: int) -> object:
    if number not in _lent:
        raise RunError("this takes a Python object, which only a call of the jit function can give it")
    return _lent[number][0]


# The error of a `raise`, which is data


def error_text(cls: type[BaseException], arguments: templates.Template) -> str:
    """`arguments` makes a tuple of the positional ones and a dict of the others."""
    return json.dumps([raising.names_of(cls), arguments], separators=(",", ":"))


def raise_error(text: str, place: Place, generators: Generators | None, operands: list[Any]) -> NoReturn:
    """Where this process lacks the class, the error has the nearest base that it has."""
    names, arguments = json.loads(text)
    args, kwargs = templates.built(arguments, operands)
    if (cls := raising.class_named(names[0])) is not None:
        raise raising.placed(cls(*args, **kwargs), place)
    parts = [*map(str, args), *(f"{key}={x}" for key, x in kwargs.items())]
    bases = (base for base in map(raising.class_named, names) if base and raising.builtin_class(base.__name__))
    name = names[0].split(":")[1].rpartition(".")[2]
    raise raising.placed(type(name, (next(bases, Exception),), {})(", ".join(parts)), place)
