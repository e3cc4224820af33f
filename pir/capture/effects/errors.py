"""Exceptions, and what a `raise` adds to the program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from pir.base import callbacks, raising, templates
from pir.base.generators import Generators
from pir.base.templates import Template
from pir.capture.effects import calling
from pir.capture.effects.objects import Thrown
from pir.capture.effects.packing import Packing
from pir.capture.flow import Raised, Unreachable
from pir.capture.objects import class_of
from pir.capture.tracer import Tracer
from pir.dialects.base import ops_of
from pir.dialects.control import has_effects
from pir.dialects.python import RaiseOp


def is_error_class(x: Any) -> bool:
    return isinstance(x, type) and issubclass(x, BaseException)


def made(t: Tracer, cls: type[BaseException], args: Sequence[Any], kwargs: dict[str, Any]) -> Thrown:
    packing = Packing(t)
    template = packing.arguments(args, kwargs)
    message = ": ".join(filter(None, (cls.__name__, ", ".join(map(_spelled, template[2][2:])))))
    return Thrown(cls, template, packing.values, message)


def _spelled(template: Template) -> str:
    """With `?` for each of the run's values, where there is no Python to format them."""
    if template[0] == "constant":
        return str(template[1])
    if template[0] == "from":
        return _spelled(template[2])
    if template[:2] in (("apply", "joined"), ("apply", "add")):
        return "".join(map(_spelled, template[2:]))
    if template[:2] in (("apply", "mod"), ("apply", "method")):
        return _spelled(template[2 if template[1] == "mod" else 3])
    return "?"


def throw(t: Tracer, error: Any) -> NoReturn:
    """`raise error`."""
    if is_error_class(error):
        error = made(t, error, (), {})
    elif isinstance(error, BaseException):
        error = made(t, type(error), t.outside.attribute(error, "args"), {})
    if not isinstance(error, Thrown):
        raise TypeError(f"exceptions must derive from BaseException, and this is a {class_of(error).__name__}")
    is_certain = not (t.regions or t.is_sealed)
    follows_effects = is_certain and any(has_effects(op) for block in t.b.scopes for op in ops_of(block))
    if _is_told_by_message(error) and not follows_effects:
        raise Raised(error.message)
    if templates.can_be_stored(error.template):
        text, checks = callbacks.error_text(error.cls, ("from", 1, error.template)), t.value(t.checks.content)
        t.require(t.b.emit(RaiseOp, checks, *error.values, error=text, message=error.message), error.message)
    else:
        _throw_from_python(t, error.cls, error.template, error.values)
    raise Unreachable if is_certain else Raised(error.message)


def _is_told_by_message(error: Thrown) -> bool:
    """Whether a plain check gives the very same error, which a kernel on the GPU can do too."""
    args, kwargs = (part[2:] for part in error.template[2:])
    is_plain = error.cls is not KeyError and raising.builtin_class(error.cls.__name__) is error.cls
    is_one_text = len(args) == 1 and args[0][0] == "constant" and type(args[0][1]) is str and bool(args[0][1])
    return is_plain and is_one_text and not kwargs


def _throw_from_python(t: Tracer, cls: type[BaseException], template: Template, values: Sequence[Any]) -> None:
    """For arguments that no file can hold."""

    def run(generators: Generators | None, operands: list[Any]) -> NoReturn:
        args, kwargs = templates.built(template, operands)
        raise cls(*args, **kwargs)

    calling.emit(t, cls.__name__, run, values)
