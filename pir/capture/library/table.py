"""The table of definitions."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

DEFINITIONS: dict[str, dict[str, Callable[..., Any]]] = {}
"""By the module that has the function, and then by its name there."""
OVER: dict[Callable[..., Any], Callable[..., bool]] = {}
"""For a definition that may go before the function's rule: whether it does, given the call's arguments."""


def defines(*names: str, home: str = "numpy", over: Callable[..., bool] | None = None) -> Callable[[F], F]:
    """Enters the definition of the functions with these names in the module `home`.

    It takes the arguments that it honours under the function's own names, and any other is refused. A name may be that
    of a method, as in `ndarray.partition`, or of an object such as `mgrid`, whose definition takes the subscript.
    If the function has a rule too, that takes the calls that it has parameters for, unless `over` holds for them.
    """

    def enter(definition: F) -> F:
        DEFINITIONS.setdefault(home, {}).update(dict.fromkeys(names, definition))
        if over is not None:
            OVER[definition] = over
        return definition

    return enter


@functools.cache
def _definitions_of(home: str) -> dict[Any, Callable[..., Any]]:
    found = {}
    for name, definition in DEFINITIONS[home].items():
        function: Any = sys.modules[home]
        for part in name.split("."):
            function = getattr(function, part, None)
        if function is not None:  # not every release has every function
            found[function] = definition
    return found


def definition_for(function: Any) -> Callable[..., Any] | None:
    """What is traced in the place of `function`."""
    if isinstance(function, tuple | slice) or not isinstance(function, Hashable):
        return None
    for home in DEFINITIONS:
        if home in sys.modules and function in _definitions_of(home):  # whoever holds a function has imported its home
            return _definitions_of(home)[function]
    return None


# The tracer itself answers the calls of these.


def build(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`function(builder, *args, **kwargs)`, as for a rule: for what only ops can say."""
    raise NotImplementedError


def is_known(x: Any, /) -> bool:
    """Whether `x` is known before the run."""
    raise NotImplementedError


def each_kind(function: Callable[..., Any], /, *args: Any) -> Any:
    """`function(*args)`, in a branch for each kind of thing that an argument may be."""
    raise NotImplementedError
