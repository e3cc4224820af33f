"""Which calls, and which attributes, are this package's."""

from __future__ import annotations

import functools
import io
import logging
import time
import warnings
from collections.abc import Callable, Sequence
from types import BuiltinMethodType, MethodType
from typing import Any

import numpy as np

from pir.base.templates import TEXT_METHODS
from pir.capture import arrays, members, users
from pir.capture.effects import calling, draws, errors, escape, memos, returns, texts
from pir.capture.effects.objects import GENERATORS, Bound, Dice, Text
from pir.capture.library import strings
from pir.capture.objects import Dict, Refusal, is_plain
from pir.capture.tracer import Tracer

Rule = Callable[..., Any]
"""Takes the tracer, and then the call's arguments."""

_LEVELS = ("debug", "info", "warning", "error", "critical", "exception", "log")
_CLOCKS = ("time", "perf_counter", "monotonic", "process_time")
_SEEDS = [getattr(np.random, name) for name in "SeedSequence PCG64 PCG64DXSM MT19937 Philox SFC64".split()]
_BOOL, _INT, _FLOAT = map(returns.number, (bool, int, float))
_METHODS: dict[type, dict[str, Any]] = {
    logging.Logger: dict.fromkeys(_LEVELS) | {"isEnabledFor": _BOOL},
    logging.LoggerAdapter: dict.fromkeys(_LEVELS) | {"isEnabledFor": _BOOL},
    io.IOBase: {"write": _INT, "flush": None},
}
"""Those that Python runs as they are, each with what it gives."""


def _forwarded(function: Any, expected: Any, t: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    return calling.forward(t, function, args, kwargs, expected)


def _deferred(function: Any, t: Tracer, /, *args: Any, **kwargs: Any) -> Text:
    return texts.deferred(t, function, *args, **kwargs)


def _date(function: Callable[..., str], t: Tracer, /, *args: Any) -> Any:
    @functools.wraps(function)
    def as_bytes(*args: Any) -> Any:
        return strings.encoded(function(*args))

    return t.call(strings.decoded, calling.forward(t, as_bytes, args, {}, returns.array(np.uint8, 1)))


def _seterr(t: Tracer, /, *args: Any, **kwargs: Any) -> Dict:
    """A program never warns, but the setting outlasts the call."""
    if any(not isinstance(x, Text) and x not in ("ignore", "warn", None) for x in (*args, *kwargs.values())):
        raise Refusal("in a jit function, np.seterr takes only 'ignore', 'warn' and what it has given")

    def seterr(*args: Any, **kwargs: Any) -> dict[str, Any]:
        return {name: strings.encoded(str(x)) for name, x in np.seterr(*args, **kwargs).items()}

    old = calling.forward(t, seterr, args, kwargs, dict.fromkeys(np.geterr(), returns.array(np.uint8, 1)))
    return Dict({name: t.call(strings.decoded, data) for name, data in t.read(old).items()})


def _logger(t: Tracer, /, name: Any = None) -> logging.Logger:
    if not is_plain(name):
        raise Refusal("the name of a logger must be known before the run")
    return logging.getLogger(name)


def _fixed(t: Tracer, generator: Any) -> Dice:
    """For the one that a method is bound to."""
    dice: Dice = t.outside.constant(generator, "")
    t.outside.pinned(generator)
    return dice


def _of_global(name: str, t: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    return draws.method(t, _fixed(t, np.random.rand.__self__), name, *args, **kwargs)  # type: ignore[attr-defined]


_RULES: dict[int, Any] = {
    id(function): rule
    for function, rule in (
        (escape.call_python, escape.traced),
        *((f, functools.partial(_forwarded, f, None)) for f in (print, warnings.warn, time.sleep)),
        *((f, functools.partial(_forwarded, f, None)) for f in map(vars(logging).get, _LEVELS)),
        *((f, functools.partial(_forwarded, f, _FLOAT)) for f in map(vars(time).get, _CLOCKS)),
        *((f, functools.partial(_forwarded, f, _INT)) for f in (vars(time)[f"{name}_ns"] for name in _CLOCKS)),
        *((f, functools.partial(_date, f)) for f in (time.strftime, time.ctime, time.asctime)),
        (logging.getLogger, _logger),
        (np.seterr, _seterr),
        (np.random.default_rng, functools.partial(draws.made, np.random.default_rng, np.random.Generator)),
        *((cls, functools.partial(draws.made, cls, cls)) for cls in GENERATORS),
        *((cls, functools.partial(draws.seed, cls)) for cls in _SEEDS),
        (strings.encoded, functools.partial(_forwarded, strings.encoded, returns.array(np.uint8, 1))),
        *(
            (f, functools.partial(_deferred, f))
            for f in (strings.decoded, np.array2string, np.array_str, np.array_repr)
        ),
        (np.random.seed, functools.partial(_of_global, "seed")),
        *((f, functools.partial(_of_global, "random_sample")) for f in (np.random.ranf, np.random.sample)),
    )
}


def attribute(t: Tracer, x: Any, name: str) -> Any:
    """Any attribute."""
    if isinstance(x, Text) and name in TEXT_METHODS:
        return Bound(x, name)
    if isinstance(x, Dice) and callable(getattr(x.cls, name)):
        return Bound(x, name)
    return members.attribute(t, x, name)


def rule_for(t: Tracer, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Rule | None:
    if id(function) in _RULES:
        return _RULES[id(function)]
    if type(function) is users.CACHED:
        return functools.partial(memos.call, function)
    if isinstance(function, Bound):
        return _method(function.owner, function.name)
    if errors.is_error_class(function):
        return lambda t, /, *args, **kwargs: errors.made(t, function, args, kwargs)
    if any(function is other for other in texts.CONVERSIONS):
        return _conversion(t, function, args, kwargs)
    if not isinstance(function, MethodType | BuiltinMethodType) or users.is_traced(getattr(function, "__func__", None)):
        return None
    owner, name = function.__self__, function.__name__
    if type(owner) in GENERATORS:
        return _method(_fixed(t, owner), name)
    if type(owner) is str and name in TEXT_METHODS:
        return _method(owner, name)
    for cls, methods in _METHODS.items():
        if isinstance(owner, cls) and name in methods:
            return functools.partial(_forwarded, function, methods[name])
    return None


def _method(owner: Any, name: str) -> Rule:
    if isinstance(owner, Dice):
        return lambda t, /, *args, **kwargs: draws.method(t, owner, name, *args, **kwargs)
    return lambda t, /, *args, **kwargs: texts.method(t, owner, name, args, kwargs)


def _conversion(t: Tracer, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Rule | None:
    if kwargs or not args or arrays.is_known(t, tuple(args)):
        return None
    if function is str and members.special(t, args[0], "__str__") is not None:
        return None
    return lambda t, /, *args: texts.applied(t, function.__name__, *args)
