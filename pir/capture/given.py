"""The caller's arrays, lists and dicts: what a tracing takes for granted about them, and each call checks.

A function is traced as if no two of them shared memory. That matters only for those that it writes.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from pir.capture.objects import Array
from pir.errors import NOWHERE, InputError, Place
from pir.executor.runtime.foreign import host_array

READ_ONLY = "it is read-only"
SHORT_AXIS = 16
_MOST_WORK = 100_000
"""For NumPy's exact test of overlap, which can take exponential time."""


class Layout(NamedTuple):
    row_major: bool
    obstacle: str = ""
    """Why the array cannot be written, if it cannot."""


def layout_of(x: Any) -> Layout:
    if not isinstance(x, np.ndarray):
        return Layout(False, "it is not an array of NumPy's; pass one, such as the tensor's .numpy()")
    flags = x.flags
    if not flags.writeable:
        return Layout(flags.c_contiguous, READ_ONLY)
    if not x.dtype.isnative:
        return Layout(flags.c_contiguous, "its bytes are swapped; convert it with astype")
    if not flags.forc and _may_overlap_itself(x):
        return Layout(False, "its elements may overlap each other; pass a copy")
    return Layout(flags.c_contiguous)


def _may_overlap_itself(x: np.ndarray) -> bool:
    reach = x.itemsize
    for stride, size in sorted(zip(map(abs, x.strides), x.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def are_twins(x: Any, y: Any) -> bool:
    """Whether two arrays are the same elements in the same order, so that one can stand for both."""
    if not isinstance(x, np.ndarray) or not isinstance(y, np.ndarray):
        return False
    return x is y or (x.size > 0 and x.__array_interface__ == y.__array_interface__ and x.dtype == y.dtype)


def _may_overlap(x: np.ndarray, other: Any) -> bool:
    if not isinstance(other, np.ndarray):
        if isinstance(other, list | dict) or hasattr(other, "__cuda_array_interface__"):
            return False
        other = host_array(other)
    try:
        return bool(np.shares_memory(x, other, _MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


class Given(Array):
    """An argument, or an array from outside.

    Its `number` is that of the input which it is. One that is a constant, or a part of an input, has none.
    """

    def __init__(self, content: Any, what: str, array: Any, number: int | None, route: Hashable = None) -> None:
        super().__init__(content, what)
        self.first, self.number, self.route = content, number, route
        self._array = weakref.ref(array) if isinstance(array, np.ndarray) else None
        self.layout = layout_of(array)
        self.is_asked_for_its_layout = False
        self.written_at = NOWHERE
        """The first line that may write it."""
        self.checks_before: Any = True
        """What passes through the checks up to that line, or up to the branch or the loop that it is in."""

    @property
    def array(self) -> np.ndarray | None:
        """Held weakly: cells wait for the collector, and the caller's memory must not."""
        return None if self._array is None else self._array()

    @property
    def is_changed(self) -> bool:
        return self.content is not self.first


@dataclass
class GivenContainer:
    """A list or a dict among the arguments."""

    first: Any
    """The content of its cell at the start."""
    written_at: Place = NOWHERE


def short_size(size: int) -> int:
    """0 stands for any size that is not worth a compilation of its own."""
    return size if size <= SHORT_AXIS else 0


class Needs(NamedTuple):
    """What a tracing does beyond the usual, since an earlier one has found that the function needs it."""

    follows_views: bool = False
    """Whether it knows where each view lies, also past a branch or a loop. Otherwise it only knows what may overlap."""
    joins_twins: bool = False
    """Whether one cell stands for an array that is given twice."""
    inputs: frozenset[Any] = frozenset()
    """The routes of the arrays from outside that must be inputs of their own."""
    sizes: frozenset[tuple[int, int, int]] = frozenset()
    """The sizes of arguments that it takes for granted, each after the number of its input and its axis.
    They are as `short_size` gives them."""
    fixed: frozenset[int] = frozenset()
    """The numbers of the inputs that are integers, and whose values it takes for granted."""
    weights_vary: bool = False
    """Whether weights are inputs like other arrays, since too many calls have brought new ones."""
    replies: Mapping[Place, Any] = MappingProxyType({})
    """The types that each `yield` may be sent, where they are not just those of its annotation."""
    decodes: bool = False
    """Whether an encoded array is decoded where it leaves a branch or a loop, as for a list that grows in the run."""

    def shape(self, number: int, rank: int) -> list[int | None]:
        fixed = {axis: size for own, axis, size in self.sizes if own == number}
        return [fixed.get(axis) or None for axis in range(rank)]


class Retrace(Exception):
    def __init__(self, needs: Needs) -> None:
        self.needs = needs


class Written(NamedTuple):
    input: int
    output: int
    what: str
    place: Place


class Refilled(NamedTuple):
    number: int
    """Among the lists and dicts in the arguments."""
    content: Any
    """The `Result` that is its new content."""
    what: str
    place: Place


@dataclass(frozen=True)
class Writes:
    """What one compilation writes, and takes for granted. An array goes by the number of its input."""

    arrays: tuple[Written, ...] = ()
    layouts: dict[int, Layout] = field(default_factory=dict)
    twins: dict[int, int] = field(default_factory=dict)
    """For an input that the program does not read, the earlier one that it reads in its place."""
    containers: tuple[Refilled, ...] = ()
    sizes: frozenset[tuple[int, int, int]] = frozenset()
    """As in `Needs`."""

    def fits(self, inputs: Mapping[int, Any]) -> bool:
        """Whether the compilation is the one for these arrays."""
        if any(layout_of(inputs[number]) != layout for number, layout in self.layouts.items()):
            return False
        if any(short_size(inputs[number].shape[axis]) != size for number, axis, size in self.sizes):
            return False
        if not all(are_twins(inputs[number], inputs[first]) for number, first in self.twins.items()):
            return False
        return not any(number >= 0 and are_twins(inputs[x.input], inputs[number]) for x, number in self.clashes(inputs))

    def clashes(self, inputs: Mapping[int, Any]) -> list[tuple[Written, int]]:
        """Each written array, with each other one that it overlaps."""
        return [
            (x, number)
            for x in self.arrays
            for number, other in inputs.items()
            if number != x.input and number not in self.twins and _may_overlap(inputs[x.input], other)
        ]

    def refuse_overlap(self, inputs: Mapping[int, Any], names: list[str], containers: list[Any]) -> None:
        for y in self.containers:
            if sum(other is containers[y.number] for other in (*containers, *inputs.values())) > 1:
                raise InputError(f"this changes {y.what}, which the function also reaches another way", y.place)
        for x, number in self.clashes(inputs):
            other = repr(names[number]) if number >= 0 else "an array that the function reads from outside"
            raise InputError(f"this writes to {x.what}, which overlaps {other} in memory; pass a copy of one", x.place)
