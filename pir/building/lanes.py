"""What `pir.vmap` means: how it takes its arguments apart, and puts its results together."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pir.base.dtypes import is_bfloat16
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.errors import InputError

Opener = Callable[[Any], tuple[Mapping[Any, Any], Callable[[list[Any]], Any]] | None]
"""For a container: its items by key or position, and what makes one like it of other items. None for anything else."""


def plain_container(x: Any) -> tuple[Mapping[Any, Any], Callable[[list[Any]], Any]] | None:
    if isinstance(x, Mapping):
        return x, lambda items: dict(zip(x, items, strict=True))
    if isinstance(x, tuple | list):
        return dict(enumerate(x)), getattr(x, "_make", type(x))
    return None


def along_axes(
    function: Callable[[Any, Any], Any], tree: Any, axes: Any, what: str, opener: Opener = plain_container
) -> Any:
    """`tree`, with `function(x, axis)` for each leaf. One entry of `axes` may stand for all that is in a container."""
    if tree is None or (axes is None and what == "in_axes"):
        return tree
    container, listed = opener(tree), plain_container(axes)
    if container is None:
        if listed is not None:
            raise InputError(f"{what} has {axes!r} where there is no tuple, list or dict")
        return function(tree, axes)
    items, make = container
    if listed is not None and listed[0].keys() != items.keys():
        found = f"{len(items)} items" if list(items) == list(range(len(items))) else f"the keys {list(items)}"
        raise InputError(f"{what} has {axes!r} where there are {found}")
    each = dict.fromkeys(items, axes) if listed is None else listed[0]
    return make([along_axes(function, item, each[key], what, opener) for key, item in items.items()])


def checked_axis(axis: int, rank: int, what: str) -> int:
    if not -rank <= axis < rank:
        found = "an argument" if what == "in_axes" else "a stacked result"
        advice = "; None shares an argument among the lanes" if what == "in_axes" else ""
        raise InputError(f"{what} has the axis {axis} for {found} of rank {rank}{advice}")
    return axis % rank


def is_numeric(x: Any) -> bool:
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind in "biufc" or is_bfloat16(x.dtype)
    return isinstance(x, bool | int | float | complex | Value)


def as_result(x: Any) -> Any:
    if not is_numeric(x):
        raise InputError(f"vmap stacks arrays and numbers, in tuples, lists and dicts, and not a {type(x).__name__}")
    return x


UNEQUAL_COUNTS = "the arguments of vmap differ in the size of the mapped axis"
NOTHING_MAPPED = "vmap needs at least one argument that is mapped"


def common_count(b: Builder, counts: Sequence[Any]) -> Any:
    """The number of lanes. Each of `counts` is an int or a value, and the run checks that they agree."""
    if not counts:
        raise InputError(NOTHING_MAPPED)
    static = sorted({count for count in counts if not isinstance(count, Value)})
    if len(static) > 1:
        raise InputError(f"{UNEQUAL_COUNTS}: {static[0]} and {static[1]}")
    first = counts[0]
    for count in counts[1:]:
        if isinstance(first, Value) or isinstance(count, Value):
            first = b.check(b.value(first), b.value(first) == count, UNEQUAL_COUNTS)
    return first


def placed(b: Builder, x: Value, axis: int | None) -> Value:
    """A stacked result, with its lanes along `axis`. With None, it is that of the first lane."""
    if axis is None:
        return b.index(x, 0)
    axis = checked_axis(axis, x.rank, "out_axes")
    return b.transpose(x, [*range(1, axis + 1), 0, *range(axis + 1, x.rank)]) if axis else x


class Mapped:
    """A function under `pir.vmap`."""

    def __init__(self, function: Any, in_axes: Any, out_axes: Any) -> None:
        self.function, self.in_axes, self.out_axes = function, in_axes, out_axes

    def arguments(
        self,
        take: Callable[[Any, int], Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        opener: Opener = plain_container,
    ) -> tuple[list[Any], dict[str, Any]]:
        """With `take(x, axis)` in the place of each array that is mapped."""
        is_listed = isinstance(self.in_axes, tuple | list)
        if is_listed and len(self.in_axes) != len(args):
            raise InputError(f"in_axes has {len(self.in_axes)} entries, for {len(args)} positional arguments")
        axes, named = (self.in_axes, 0) if is_listed else ([self.in_axes] * len(args), self.in_axes)
        return (
            [along_axes(take, x, axis, "in_axes", opener) for x, axis in zip(args, axes, strict=True)],
            {name: along_axes(take, x, named, "in_axes", opener) for name, x in kwargs.items()},
        )


def prange(*bounds: Any) -> range:
    """A `range` whose trips, in a `for` loop of a jit function, may be shared among threads.

    Each trip may write its own elements of an array, and add to sums or other reductions. If the compiler cannot prove
    that the trips are independent, they run in order, so there is never a race.
    """
    return range(*bounds)
