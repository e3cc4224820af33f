"""The geometry that convolution and pooling share: a window that slides over the axes after batch and channel."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pir.dialects.base import Ints, Setting, TensorOp
from pir.dialects.sizes import Size, Sizes, Spec, known
from pir.errors import VerifyError

Key = tuple[Any, ...]


class Window(NamedTuple):
    """Per spatial axis: output position `o` and tap `t` meet input position `o * stride + t * dilation - before`."""

    kernel: Ints
    strides: Ints
    dilations: Ints
    before: Ints
    after: Ints
    ceil: bool = False

    def output_sizes(self, s: Sizes, sizes: Sequence[Size], overhang: bool = False) -> tuple[Size, ...]:
        """With `overhang`, a first window may run past the end by less than a stride, and by more gives no output."""
        result = []
        for size, taps, stride, dilation, before, after in zip(sizes, *self[:5], strict=True):
            room = size + before + after - (taps - 1) * dilation - 1 + (stride - 1 if self.ceil else 0)
            if overhang and stride > 1 and not self.ceil:
                room = s.select(room < 0, s.min(room + stride - 1, 0), room)
            s.require(
                room >= (-stride if overhang else 0),
                "a window of {} does not fit in sizes {}",
                self.kernel,
                tuple(sizes),
            )
            count = (room + stride) // stride
            if self.ceil:  # a window must start inside the input or the padding before it
                count = s.select((count - 1) * stride >= size + before, count - 1, count)
            keeps = stride == 1 and before + after == (taps - 1) * dilation and not self.ceil
            result.append(size if keeps else count)  # the same number, in a form that shows it to be the same
        return tuple(result)

    def taps(self, inputs: Ints, outputs: Ints, first_row: int = 0) -> Iterator[tuple[int, Key, Key]]:
        """For each tap that meets the input: its number, and the keys of the input and output elements that it joins.

        `outputs` may cover only some rows of the first spatial axis, from `first_row` on.
        """
        per_axis = []
        for axis, (size, count, stride) in enumerate(zip(inputs, outputs, self.strides, strict=True)):
            pairs: list[tuple[slice, slice] | None] = []
            for tap in range(self.kernel[axis]):
                shift = tap * self.dilations[axis] - self.before[axis] + (0 if axis else first_row * stride)
                low, high = max(0, -(shift // stride)), min(count, (size - 1 - shift) // stride + 1)
                source = slice(low * stride + shift, (high - 1) * stride + shift + 1, stride)
                pairs.append((source, slice(low, high)) if low < high else None)
            per_axis.append(pairs)
        for number, combination in enumerate(itertools.product(*per_axis)):
            met = [pair for pair in combination if pair]
            if len(met) == len(combination):
                yield number, (..., *(pair[0] for pair in met)), (..., *(pair[1] for pair in met))


class WindowOp(TensorOp):
    """`pads` has the widths before each spatial axis, then those after. Empty lists mean 1, 1 and 0 throughout."""

    strides: Setting[Ints] = Setting(Ints, ())
    dilations: Setting[Ints] = Setting(Ints, ())
    pads: Setting[Ints] = Setting(Ints, ())

    def window(self, x: Spec | Any, kernel: Sequence[Size], ceil: bool = False) -> Window:
        rank = len(x.shape) - 2
        if rank < 1 or len(kernel) != rank or not all(map(known, kernel)):
            raise VerifyError("needs a batch axis, a channel axis, and a static window size for each further axis")
        strides, dilations = self.strides or (1,) * rank, self.dilations or (1,) * rank
        pads = self.pads or (0,) * 2 * rank
        if (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank):
            raise VerifyError(f"needs {rank} strides, {rank} dilations and {2 * rank} pads")
        if (
            min(*kernel, *strides, *dilations) < 1
            or min(pads) < 0
            or max(*kernel, *strides, *dilations, *pads) >= 2**31
        ):
            raise VerifyError("window sizes, strides and dilations must be positive, pads not negative, and none huge")
        return Window(tuple(kernel), strides, dilations, pads[:rank], pads[rank:], ceil)
