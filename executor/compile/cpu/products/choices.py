"""The panels in which matmul and the convolutions read a weight. The pass in `packing.py` asks for them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from pir.dialects.base import Op
from pir.dialects.conv import ConvolutionOp, ConvOp, ConvTransposeOp
from pir.dialects.sizes import Spec
from pir.dialects.types import tensor_type
from pir.dialects.window import Window
from pir.executor.compile.cpu.kernels import windows
from pir.executor.compile.cpu.kernels.loops import vector_lanes
from pir.executor.compile.cpu.products import gemm, thin
from pir.executor.compile.cpu.products.panels import Stored, panels_for
from pir.executor.compile.cpu.products.tiles import storage_of
from pir.weights.layout import Excerpt
from pir.weights.panels import Panels

_Axis = tuple[int, int]
"""A size and a stride."""


def _panels(op: Op, offset: int, batch: Sequence[_Axis], depth: Sequence[_Axis], columns: _Axis) -> Panels | None:
    a, b = (tensor_type(value).dtype for value in op.operands[:2])
    storage = storage_of(a, b)
    if storage.group == 1 and columns[0] == 1:
        return None
    own = [(size, stride) for size, stride in batch if size != 1 and stride != 0]
    deep = [(size, stride) for size, stride in depth[:-1] if size != 1]
    shape, strides = zip(*own, *deep, depth[-1], columns, strict=True)
    width = gemm.panel_width(storage.sums)
    return panels_for(Excerpt(offset, shape, strides), b.itemsize, len(own), width, storage.group)


def _of_second(layouts: Sequence[Panels | None]) -> dict[int, list[Panels]]:
    return {1: [layout for layout in layouts if layout]}


def matmul(op: Op, weights: Sequence[Stored | None]) -> dict[int, list[Panels]]:
    if not weights[1]:
        return {}
    offset, shape, strides = weights[1].excerpt
    *batch, depth, columns = zip(shape, strides, strict=True)
    return _of_second([_panels(op, offset, batch, [depth], columns)])


def filter_panels(op: ConvolutionOp, filters: Excerpt, taps_first: bool) -> Panels | None:
    """The depth is the taps and then the channels, or the other way round."""
    (outputs, step), channels, *taps = zip(filters.shape, filters.strides, strict=True)
    width = outputs // op.groups
    depth = [*taps, channels] if taps_first else [channels, *taps]
    return _panels(op, filters.offset, [(op.groups, width * step)], depth, (width, step))


def conv(op: ConvolutionOp, weights: Sequence[Stored | None]) -> dict[int, list[Panels]]:
    """The last axis of the depth should be adjacent in the image, which is channels-last unless it has few channels."""
    if not weights[1] or (isinstance(op, ConvOp) and (windows.is_depthwise(op) or _may_be_thin(op))):
        return {}
    filters, image = weights[1].excerpt, tensor_type(op.operands[0])
    channels = filters.shape[1] * op.groups
    return _of_second([filter_panels(op, filters, channels >= vector_lanes() or image.dtype.itemsize == 1)])


def _may_be_thin(op: ConvolutionOp) -> bool:
    return thin.has_shapes(op, tensor_type(op.operands[0]).shape[1], tensor_type(op.result).shape[1])


def phase_taps(window: Window, axis: int, phase: int) -> tuple[range, int, int]:
    """The taps that reach image positions `phase + q * stride`; the feature that the first reads at q = 0; and
    how far each further tap moves that."""
    stride, dilation, reach = window.strides[axis], window.dilations[axis], phase + window.before[axis]
    step = stride // math.gcd(stride, dilation)
    first = next((tap for tap in range(step) if (reach - tap * dilation) % stride == 0), window.kernel[axis])
    return range(first, window.kernel[axis], step), (reach - first * dilation) // stride, -step * dilation // stride


def phase_panels(op: ConvolutionOp, filters: Excerpt, window: Window, phases: Sequence[int]) -> Panels | None:
    """Those of the taps that one phase of a transposed convolution meets."""
    offset, (features, channels, *_), (step, across, *strides) = filters
    width, depth = features // op.groups, []
    for axis, (phase, stride) in enumerate(zip(phases, strides, strict=True)):
        taps = phase_taps(window, axis, phase)[0]
        offset += taps.start * stride
        depth.append((len(taps), taps.step * stride))
    return _panels(op, offset, [(op.groups, width * step)], [*depth, (width, step)], (channels, across))


def conv_transpose(op: ConvTransposeOp, weights: Sequence[Stored | None]) -> dict[int, list[Panels]]:
    if not weights[1] or _may_be_thin(op):
        return {}
    filters = weights[1].excerpt
    window = op.window(Spec.of(tensor_type(op.operands[0])), filters.shape[2:])
    every = itertools.product(*map(range, window.strides))
    return _of_second([phase_panels(op, filters, window, phases) for phases in every])
