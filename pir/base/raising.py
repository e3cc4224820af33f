"""Errors that are both pir's and of the class that Python would raise, so that either `except` catches them."""

from __future__ import annotations

import builtins
import re
import sys
import weakref
from collections import Counter
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any

from numpy.linalg import LinAlgError

from pir.errors import PirError, Place, RunError

_BY_WORDS: dict[str, type[Exception]] = {
    r"^index .* is out of range|is out of range for an array": IndexError,
    r"singular|positive definite|did not converge": LinAlgError,
    r"does not fit in (the 64 bits|u?int)": OverflowError,
    r"broadcast|reshape|shapes? \[|sizes? .* differ|negative|empty": ValueError,
}
"""For the checks of ops, whose messages name no class."""

_mixed: weakref.WeakValueDictionary[tuple[type, int], type[PirError]] = weakref.WeakValueDictionary()
_named: weakref.WeakValueDictionary[str, type[BaseException]] = weakref.WeakValueDictionary()
_namesakes: Counter[str] = Counter()


# The names of classes, for programs that are stored


def builtin_class(name: str) -> type[BaseException] | None:
    found = LinAlgError if name == "LinAlgError" else getattr(builtins, name, None)
    return found if isinstance(found, type) and issubclass(found, BaseException) else None


def names_of(cls: type[BaseException]) -> list[str]:
    """One for the class and for each of its bases. In this process, no other class ever gets the same."""
    return [_name_of(base) for base in cls.__mro__ if issubclass(base, BaseException)]


def _name_of(cls: type[BaseException]) -> str:
    name = f"{cls.__module__}:{cls.__qualname__}"
    for known, other in list(_named.items()):
        if other is cls:
            return known
    _namesakes[name] += 1
    if _namesakes[name] > 1:
        name += f":{_namesakes[name]}"
    _named[name] = cls
    return name


def class_named(name: str) -> type[BaseException] | None:
    """None if this process has no such class. Nothing is imported for it."""
    if (known := _named.get(name)) is not None:
        return known
    module, path, *_ = name.split(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) and issubclass(found, BaseException) else None


# Errors of two classes


def placed(error: BaseException, at: Place, base: type[PirError] = RunError, message: str = "") -> PirError:
    """An error of Python's as one of pir's too, with its arguments, its attributes and its traceback."""
    if isinstance(error, PirError):
        return error.at(at)
    message = message or ": ".join(filter(None, (type(error).__name__, str(error))))
    state = {name: getattr(error, name) for name in _slots(type(error)) if getattr(error, name, None) is not None}
    both = _both(base, type(error), error.args, vars(error) | state, message, at)
    return both.with_traceback(error.__traceback__)


def classified(reason: str, message: str, at: Place, base: type[PirError] = RunError) -> PirError:
    """The error for a failed check. Its `reason` may start with the name of a class, as in `KeyError: no such key`."""
    name, _, rest = reason.partition(": ")
    if (cls := builtin_class(name)) is not None:
        return _both(base, cls, (rest,) if rest else (), {}, message, at)
    for words, kind in _BY_WORDS.items():
        if re.search(words, reason):
            return _both(base, kind, (reason,), {}, message, at)
    return base(message, at)


def is_mixed(error: PirError) -> bool:
    return "_report" in vars(error)


def _slots(cls: type) -> list[str]:
    members = [item for base in cls.__mro__ for item in vars(base).items()]
    return [name for name, member in members if isinstance(member, MemberDescriptorType) and not name.startswith("__")]


def _both(
    base: type[PirError], cls: type[BaseException], args: tuple[Any, ...], state: dict[str, Any], text: str, at: Place
) -> PirError:
    """No constructor of the user's runs again."""
    if issubclass(cls, StopIteration):  # it would end a stream as if all were well
        return base(text, at)
    try:
        mixed = _mixed_class(base, cls)
        native = next(other for other in cls.__mro__ if other.__module__ == "builtins")
        error: PirError = native.__new__(mixed, *args)
        vars(error).update(message=text, place=at, _report=(base, cls, state, text, at))
        error.args = args
    except Exception:  # the class takes no subclasses, or is frozen
        return base(text, at)
    for name, value in state.items():
        with suppress(AttributeError):
            object.__setattr__(error, name, value)
    return error


def _mixed_class(base: type[PirError], cls: type[BaseException]) -> type[PirError]:
    mixed = _mixed.get((base, id(cls)))
    if mixed is None:
        members = {"__str__": _text, "__reduce__": _reduced, "__module__": PirError.__module__}
        mixed = _mixed[base, id(cls)] = type(cls.__name__, (base, cls), members)
    return mixed


def _text(error: Any) -> str:
    """The user's class may have a `message` and a `place` of its own."""
    *_, text, at = error._report
    return str(PirError(text, at))


def _reduced(error: Any) -> tuple[Any, ...]:
    base, cls, state, text, at = error._report
    return _both, (base, cls, error.args, state, text, at)
