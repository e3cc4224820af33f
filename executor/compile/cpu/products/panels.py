"""A product's second factor in panels: packed once if it is a weight, and else copied in each run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Self

from pir.dialects.sizes import Spec, dense_strides, is_, known
from pir.executor.artifact import Literal
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Order, Tensor
from pir.executor.compile.cpu.kernels.loops import ceil_div
from pir.executor.compile.cpu.kernels.moves import copied, padded
from pir.executor.compile.cpu.llvm.code import Int
from pir.weights.layout import Excerpt
from pir.weights.panels import Panels

PADDING_BYTES = 256 << 10
"""A weight with so few columns that the zeros of its panels would add more than this, and than an eighth, is not packed."""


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
        """`x`, of the shape [*batch, *depth, column], as `Panels` lays it out."""
        if packed := packed_weight(self.e, x, batch_rank, width, group):
            return packed
        *lead, last, columns = x.shape
        groups, panels = ceil_div(last, group), ceil_div(columns, width)
        if not ((group == 1 or is_(last % group, 0)) and is_(columns % width, 0)):
            x = self.padded(x, [*lead, groups * group, panels * width], order=x.likely_order())
        *strides, down, across = x.strides
        axes = [*zip(lead, strides, strict=True), (groups, down * group), (width, across), (group, down)]
        axes.insert(batch_rank, (panels, across * width))
        return self.own(copied(self.e, x.view(0, *zip(*axes, strict=True)), None))


def rearranged(e: Emitter, x: Tensor, shape: Sequence[Int], strides: Sequence[Int], offset: Int = 0) -> Tensor:
    """A view that still knows which weight it is of."""
    sizes, steps = tuple(filter(known, shape)), tuple(filter(known, strides))
    if x.literal is None or len(sizes) < len(shape) or len(steps) < len(strides) or 0 in sizes or not known(offset):
        return x.view(offset, shape, strides)
    assert isinstance(x.literal.layout, Excerpt)
    literal = Literal(x.literal.source, Excerpt(x.literal.layout.offset + offset, sizes, steps))
    return Tensor(e.address_of(literal), sizes, steps, x.dtype, literal=literal)


def packed_weight(e: Emitter, x: Tensor, batch_rank: int, width: int, group: int = 1) -> Tensor | None:
    """None for what is no weight, or is not worth packing."""
    if x.literal is None or not (panels := panels_for(x.literal, x.dtype.itemsize, batch_rank, width, group)):
        return None
    return Tensor(e.address_of(Literal(x.literal.source, panels)), panels.shape, dense_strides(panels.shape), x.dtype)


def panels_for(literal: Literal, itemsize: int, batch_rank: int, width: int, group: int) -> Panels | None:
    assert isinstance(excerpt := literal.layout, Excerpt)
    panels, count = Panels(excerpt, batch_rank, width, group), math.prod(excerpt.shape)
    return panels if count and math.prod(panels.shape) - count <= max(PADDING_BYTES // itemsize, count // 8) else None


def rows_of(e: Emitter, x: Tensor, panels: Panels, out: Tensor) -> tuple[Tensor, Tensor]:
    """For a gather of the rows of a weight that are the columns of `panels`: both, with each row as [groups, group]."""
    assert x.literal is not None
    row = math.prod(x.shape[1:]) // panels.group, panels.group
    data, strides = e.address_of(Literal(x.literal.source, panels)), (panels.group, panels.width * panels.group, 1)
    shape = (*out.shape[: len(out.shape) - len(x.shape) + 1], *row)
    return Tensor(data, (x.shape[0], *row), strides, x.dtype), out.view(0, shape, dense_strides(shape))
