"""What stands for the objects that only Python can make in a run."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from pir.base.templates import Template, built
from pir.capture.objects import Cell, Made, Refusal
from pir.dialects.building.value import Value

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class Text(Made):
    """A string with the run's values in it. It is formatted only where Python is given it."""

    cls = str

    def __init__(self, template: Template, values: Sequence[Value], is_new: bool = False) -> None:
        super().__init__()
        self.template, self.values = template, tuple(values)
        self.is_new = is_new
        """False for one that a branch gives, or that a loop carries."""

    def __bool__(self) -> bool:
        raise Refusal("only the run knows this string, so a jit function can print it or raise it, but not test it")


def formatted(template: Template, *outputs: Any) -> str:
    """The string for a `Text` whose values are a run's outputs, which a GPU gives as CuPy's arrays."""

    def on_host(x: Any) -> Any:
        return [*map(on_host, x)] if type(x) is list else x if type(x) is np.ndarray else x.get()

    return str(built(template, on_host(list(outputs))))


class Thrown(Made):
    """An exception, which is made when it is raised. `template` gives its arguments, and `message` spells them."""

    def __init__(self, cls: type[BaseException], template: Template, values: Sequence[Value], message: str) -> None:
        super().__init__()
        self.cls, self.template, self.values, self.message = cls, template, tuple(values), message


class Dice(Made):
    """One of the `GENERATORS`. Its state stays in the real object."""

    def __init__(self, cls: type, key: Value | None = None, real: Any = None) -> None:
        super().__init__()
        self.cls, self.real = cls, real
        self.key = key
        """What the run's `Generators` know it by. A `real` one, from outside, gets it at its first draw."""
        if real is not None:
            self.born = -1


class Seed(Made):
    """A bit generator or a `SeedSequence`. It is made with the generator that takes it."""

    def __init__(self, cls: type, template: Template, values: Sequence[Value]) -> None:
        super().__init__()
        self.cls, self.template, self.values, self.unused = cls, template, tuple(values), Cell(True)


class Bound(Made):
    """A method of one of these, or of a string."""

    def __init__(self, owner: Text | Dice | str, name: str) -> None:
        super().__init__()
        self.owner, self.name = owner, name
