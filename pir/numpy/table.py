"""The table of rules. A rule builds what one of NumPy's functions computes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.numpy.operands import as_value

F = TypeVar("F", bound=Callable[..., Any])

_IDLE = {
    "out": None,
    "where": True,
    "dtype": None,
    "order": "C",
    "like": None,
    "device": None,
    "overwrite_input": False,
}
"""The settings of common keywords that ask for nothing, and that every rule therefore accepts."""


def _is_idle(keyword: str, given: Any) -> bool:
    return keyword in _IDLE and type(given) is type(_IDLE[keyword]) and given == _IDLE[keyword]


def shown(name: str) -> str:
    """A function's name as users write it."""
    return "np" + name.removeprefix("numpy") if name.startswith("numpy.") else name


class Rule:
    """`build` takes a builder, and then the arguments that it honours, under NumPy's names and in NumPy's order.

    Any other argument is refused. One that is annotated as a `Value` is made one, as `np.asarray` would.
    """

    def __init__(self, name: str, build: Callable[..., Any], views: bool = False) -> None:
        self.name, self.build = shown(name), build
        self.views = views
        """Whether NumPy's result may share memory with an argument."""
        self.signature = inspect.signature(build)

    def takes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether it has a parameter for each of these arguments."""
        asked = {key: x for key, x in kwargs.items() if key in self.signature.parameters or not _is_idle(key, x)}
        try:
            self.signature.bind(None, *args, **asked)
        except TypeError:
            return False
        return True

    def __call__(self, b: Builder, /, *args: Any, **kwargs: Any) -> Any:
        parameters = self.signature.parameters
        for key in kwargs.keys() - parameters.keys():
            if not _is_idle(key, kwargs.pop(key)):
                advice = "; assign the result instead" if key == "out" else ""
                raise b.error(f"{self.name} does not take `{key}=` on pir's values{advice}")
        try:
            bound = self.signature.bind(b, *args, **kwargs)
        except TypeError as error:
            takes = ", ".join(list(parameters)[1:])
            raise b.error(f"{self.name}: {error}; on pir's values it takes {takes}") from None
        with b.located(b.place), np.errstate(all="ignore"):
            for key, argument in bound.arguments.items():
                if parameters[key].annotation == Value.__name__:
                    bound.arguments[key] = as_value(b, argument)
            return self.build(*bound.args, **bound.kwargs)


RULES: dict[str, Rule] = {}
"""By the function's full name. Importing a module of rules enters them."""


def rule(*names: str, views: bool = False, home: str = "numpy") -> Callable[[F], F]:
    """Enters the rule for the functions with these names in the module `home`."""

    def enter(build: F) -> F:
        for name in names:
            RULES[f"{home}.{name}"] = Rule(f"{home}.{name}", build, views)
        return build

    return enter


def one_of(b: Builder, keyword: str, given: Any, *honoured: Any) -> None:
    if not isinstance(given, str | int | float | None) or given not in honoured:
        choices = ", ".join(map(repr, honoured))
        raise b.error(f"`{keyword}={given!r}` is not supported on pir's values; the choices are {choices}")
