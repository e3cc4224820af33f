"""Calls that a model allows, but its one program cannot serve: each kind of them gets a program of its own.

An input with a default may be given, an input may have no declared rank, and an exporter may have used one name for
two sizes. A `Recipe` tells which `Variant` a call needs, and holds what the importer needs to make it.
"""

from __future__ import annotations

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pir.errors import InputError

Pattern = tuple[int | None, ...]
"""A shape, with None for the sizes that may vary."""


class Open(NamedTuple):
    """An input whose declaration says too little."""

    name: str
    is_array: bool
    exact: bool
    """Whether its sizes matter, and not only its rank."""


class Variant(NamedTuple):
    given: tuple[str, ...] = ()
    """The inputs with a default that the call gives."""
    shapes: tuple[tuple[str, tuple[Pattern, ...]], ...] = ()
    """For each input whose declaration says too little: its pattern, or for a sequence those of its elements."""
    untied: bool = False
    """Whether the names of dimensions are dropped, as the call has two sizes for one of them."""


@dataclass(frozen=True)
class Recipe:
    model: bytes = field(repr=False)
    """The model in the importer's own form. It refers to its weights by their names in the program."""
    optional: tuple[str, ...] = ()
    """The inputs that have a default. They are not among the main program's inputs."""
    open: tuple[Open, ...] = ()
    tied: tuple[tuple[tuple[str, int], ...], ...] = ()
    """For each name that several dimensions have: their inputs and axes."""
    placeholder: str = ""
    """If the main program has the model's ports and nothing else, and so fails every run: the reason."""

    def key(self, inputs: Mapping[str, Any]) -> Variant | None:
        """The variant for a call, or None if the main program serves it, or will explain what is wrong with it."""
        given = tuple(name for name in self.optional if name in inputs)
        try:
            shapes = tuple(
                (name, _patterns(inputs[name] if is_array else [inputs[name]], exact))
                for name, is_array, exact in (self.open if given or self.placeholder else ())
                if name in inputs
            )
            untied = self._disagree(inputs)
        except (TypeError, ValueError, IndexError, BufferError, RuntimeError):
            return Variant(given) if given else None
        return Variant(given, shapes, untied) if given or shapes or untied else None

    def _disagree(self, inputs: Mapping[str, Any]) -> bool:
        for dimensions in self.tied:
            first = None
            for name, axis in dimensions:
                if name in inputs:
                    x = inputs[name]
                    size = (x.shape if type(x) is np.ndarray else _shape(x))[axis]
                    if first is None:
                        first = size
                    elif size != first:
                        return True
        return False

    def require_program(self, action: str) -> None:
        """Refuses an `action`, such as "save", that would take a placeholder for the model."""
        if self.placeholder:
            raise InputError(f"cannot {action} this model: {self.placeholder}")

    def to_plain(self) -> dict[str, Any]:
        return vars(self) | {"model": base64.b64encode(self.model).decode()}

    @staticmethod
    def from_plain(plain: Mapping[str, Any]) -> Recipe:
        fields = {name: _frozen(value) for name, value in plain.items()}
        fields["open"] = tuple(Open(*entry) for entry in fields["open"])
        return Recipe(base64.b64decode(fields.pop("model")), **fields)


def _shape(x: Any) -> tuple[int, ...]:
    if hasattr(x, "shape"):
        return tuple(x.shape)
    return np.from_dlpack(x).shape if hasattr(x, "__dlpack__") else np.shape(x)


def _patterns(tensors: Any, exact: bool) -> tuple[Pattern, ...]:
    shapes = set(map(_shape, tensors))
    return tuple(sorted(shapes)) if exact else tuple((None,) * rank for rank in sorted(set(map(len, shapes))))


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value
