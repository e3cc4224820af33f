"""What PyTorch's strides say. Sizes that are not static count with the values that they had in the example."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence

from pir.formats.torch.document import Declared, Symbolic


def _hints(numbers: Sequence[int | Symbolic]) -> list[int | None]:
    return [n if isinstance(n, int) else n.hint for n in numbers]


def same_place(x: Declared, y: Declared) -> bool:
    """Whether an op that copies only if it must, such as `to` or `contiguous`, had no need to."""
    return x.element == y.element and all(
        size == 1 or a == c for size, a, c in zip(x.sizes, x.strides, y.strides, strict=False)
    )


def is_viewable(x: Declared, y: Declared) -> bool:
    """Whether reshaping `x` to `y` needs no copy: no axis of `y` may span a place where the strides of `x` jump."""
    old, strides, new = _hints(x.sizes), _hints(x.strides), _hints(y.sizes)
    if None in (*old, *strides, *new):
        return True
    axes: list[tuple[int, int]] = [(n, s) for n, s in zip(old, strides, strict=True) if n != 1]  # type: ignore[misc]
    seams, count = set(itertools.accumulate(new, operator.mul)), 1
    for (size, stride), (next_size, next_stride) in itertools.pairwise(axes):
        count *= size
        if stride != next_size * next_stride and count not in seams:
            return False
    return True


def memory_order(x: Declared) -> list[int]:
    """The axes from the longest stride to the shortest."""
    strides = _hints(x.strides)
    return (
        list(range(len(strides))) if None in strides else sorted(range(len(strides)), key=lambda i: -(strides[i] or 0))
    )


def is_dense(x: Declared, order: Sequence[int]) -> bool:
    """Whether the elements lie side by side, with the axes in this order."""
    sizes, strides, step = _hints(x.sizes), _hints(x.strides), 1
    for axis in reversed(order):
        if (size := sizes[axis]) is None or size == 0:
            return True
        if size != 1 and strides[axis] != step:
            return False
        step *= size
    return True
