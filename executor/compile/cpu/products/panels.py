"""A product's second factor in panels: packed once if it is a weight, and else copied in each run."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from pir.dialects.sizes import Spec, dense_strides, is_
from pir.dialects.types import DType
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Order, Tensor
from pir.executor.compile.cpu.kernels.loops import ceil_div
from pir.executor.compile.cpu.kernels.moves import copied, padded
from pir.executor.compile.cpu.llvm.code import Int
from pir.weights.layout import Excerpt
from pir.weights.panels import Panels

PADDING_BYTES = 256 << 10
"""A weight with so few columns that the zeros of its panels would add more than this, and than an eighth, is not packed."""


class Stored(NamedTuple):
    """An operand that is the same in every run, as the chooser of a layout sees it."""

    source: object
    """The weight that it is a view of."""
    nbytes: int
    """Those of the whole weight."""
    excerpt: Excerpt
    dtype: DType
    elements: Callable[[], np.ndarray[tuple[int, ...], DType]]
    """Reads those of the excerpt, which may take a copy of the weight."""


class Scratch:
    """Copies that a product reads in place of its operands. They are released when it has run."""

    def __init__(self, e: Emitter) -> None:
        self.e, self.made = e, list[Tensor]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for tensor in self.made:
            self.e.drop(tensor)

    def own(self, tensor: Tensor) -> Tensor:
        self.made.append(tensor)
        return tensor

    def padded(self, x: Tensor, shape: Sequence[Int], before: Sequence[Int] = (), order: Order | None = None) -> Tensor:
        """A copy of `x` among zeros."""
        target = self.own(self.e.allocate(Spec(tuple(shape), x.dtype), None, order))
        padded(self.e, target, x, self.e.f.constant(0, x.dtype), before or [0] * len(shape))
        return target

    def in_panels(self, x: Tensor, batch_rank: int, width: int, group: int = 1) -> Tensor:
        """A copy of `x`, of the shape [*batch, *depth, column], as `Panels` lays it out."""
        *lead, last, columns = x.shape
        groups, panels = ceil_div(last, group), ceil_div(columns, width)
        if not ((group == 1 or is_(last % group, 0)) and is_(columns % width, 0)):
            x = self.padded(x, [*lead, groups * group, panels * width], order=x.likely_order())
        *strides, down, across = x.strides
        axes = [*zip(lead, strides, strict=True), (groups, down * group), (width, across), (group, down)]
        axes.insert(batch_rank, (panels, across * width))
        return self.own(copied(self.e, x.view(0, *zip(*axes, strict=True)), None))


def panels_for(excerpt: Excerpt, itemsize: int, batch_rank: int, width: int, group: int = 1) -> Panels | None:
    """None if they are not worth their zeros."""
    panels, count = Panels(excerpt, batch_rank, width, group), excerpt.size
    return panels if count and math.prod(panels.shape) - count <= max(PADDING_BYTES // itemsize, count // 8) else None


def rows_of(e: Emitter, x: Tensor, panels: Panels, out: Tensor) -> tuple[Tensor, Tensor]:
    """For a gather of the rows of a weight that are the columns of `panels`: both, with each row as [groups, group]."""
    row = math.prod(x.shape[1:]) // panels.group, panels.group
    data, strides = e.packed(x, panels).data, (panels.group, panels.width * panels.group, 1)
    shape = (*out.shape[: len(out.shape) - len(x.shape) + 1], *row)
    return Tensor(data, (x.shape[0], *row), strides, x.dtype), out.view(0, shape, dense_strides(shape))
