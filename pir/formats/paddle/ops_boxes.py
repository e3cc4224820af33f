"""The boxes of a detector's head, before any are suppressed. A box is (x1, y1, x2, y2)."""

from __future__ import annotations

import numpy as np

from pir.compose.sizes import require
from pir.dialects.building.value import Value
from pir.dialects.types import F32
from pir.errors import LoadError
from pir.formats.paddle.rules import Floats, Ints, Node, one_of, rule

_SAME_RATIO = 1e-6


@rule("yolo_box", wide=True)
def yolo_box(
    n: Node,
    x: Value,
    img_size: Value,
    *,
    anchors: Ints,
    class_num: int = 1,
    conf_thresh: float = 0.01,
    downsample_ratio: int = 32,
    clip_bbox: bool = True,
    scale_x_y: float = 1.0,
    iou_aware: bool = False,
    iou_aware_factor: float = 0.5,
) -> tuple[Value, Value]:
    """A box and its classes' scores for each anchor, row and column; zeros where the confidence is too low.

    An anchor's channels are x, y, width, height, confidence and the classes. With `iou_aware`, one channel for each
    anchor comes before them all. An anchor is (width, height), and an image's size (height, width).
    """
    b, (batch, channels, rows, columns), count = n.b, n.b.dims(x), len(anchors) // 2
    needed = count * (5 + class_num + iou_aware)
    x = require(b, x, channels == needed, f"{count} anchors and {class_num} classes need {needed} channels")
    fields = x[:, count * iou_aware :].reshape(batch, count, 5 + class_num, rows, columns)
    confidence = b.sigmoid(fields[:, :, 4])
    if iou_aware:
        confidence = confidence ** (1 - iou_aware_factor) * b.sigmoid(x[:, :count]) ** iou_aware_factor
    image = img_size.astype(x.dtype).reshape(batch, 2, 1, 1, 1)

    def edges(i: int, cell: Value, cells: Value) -> tuple[Value, Value]:
        anchor, extent = b.constant(anchors[i::2], x.dtype)[:, None, None], image[:, 1 - i]
        shift = b.sigmoid(fields[:, :, i]) * scale_x_y - (scale_x_y - 1) / 2
        centre = (cell.astype(x.dtype) + shift) * extent / cells.astype(x.dtype)
        half = b.exp(fields[:, :, 2 + i]) * anchor * extent / (cells * downsample_ratio).astype(x.dtype) / 2
        low, high = centre - half, centre + half
        return (b.maximum(low, 0), b.minimum(high, extent - 1)) if clip_bbox else (low, high)

    left, right = edges(0, b.arange(columns), b.dim(x, 3))
    top, bottom = edges(1, b.arange(rows)[:, None], b.dim(x, 2))
    confidence, total = confidence[..., None], count * rows * columns
    boxes = b.where(confidence < conf_thresh, 0, b.stack([left, top, right, bottom], -1))
    scores = b.where(confidence < conf_thresh, 0, confidence * b.sigmoid(fields[:, :, 5:].transpose(0, 1, 3, 4, 2)))
    return boxes.reshape(batch, total, 4), scores.reshape(batch, total, class_num)


def _prior_sizes(min_sizes: Floats, max_sizes: Floats, ratios: Floats, flip: bool, squares_first: bool) -> np.ndarray:
    """The (width, height) of each box of one cell. Paddle computes them in float32 for any dtype."""
    if not min_sizes or len(max_sizes) not in (0, len(min_sizes)) or min(1, *min_sizes, *max_sizes, *ratios) <= 0:
        raise LoadError("sizes and ratios must be positive, with a maximum size for each minimum size or for none")
    distinct = [1.0]
    for ratio in ratios:
        if all(abs(ratio - other) >= _SAME_RATIO for other in distinct):
            distinct += [ratio, 1 / ratio] if flip else [ratio]
    sizes, roots = [], np.sqrt(np.array(distinct[1:], F32))
    for i, small in enumerate(np.array(min_sizes, F32)):
        oblongs = [(small * root, small / root) for root in roots]
        large = [(np.sqrt(small * max_sizes[i]),) * 2] if max_sizes else []
        sizes += [(small, small), *large, *oblongs] if squares_first else [(small, small), *oblongs, *large]
    return np.array(sizes)


@rule("prior_box", wide=True)
def prior_box(
    n: Node,
    x: Value,
    image: Value,
    *,
    min_sizes: Floats,
    variances: Floats,
    max_sizes: Floats = (),
    aspect_ratios: Floats = (),
    flip: bool = True,
    clip: bool = True,
    step_w: float = 0.0,
    step_h: float = 0.0,
    offset: float = 0.5,
    min_max_aspect_ratios_order: bool = False,
) -> tuple[Value, Value]:
    """Boxes of [rows, columns, priors, 4] around the cells of `x`, as fractions of the image; and their variances."""
    b, halves = n.b, _prior_sizes(min_sizes, max_sizes, aspect_ratios, flip, min_max_aspect_ratios_order) / 2
    shape = [b.dim(x, 2), b.dim(x, 3), len(halves)]

    def edges(axis: int, step: float) -> list[Value]:
        cells, extent = b.dim(x, axis), b.dim(image, axis).astype(x.dtype)
        centres = (b.arange(cells).astype(x.dtype) + offset) * (
            step if step_w and step_h else extent / cells.astype(x.dtype)
        )
        centres, half = b.unsqueeze(centres, range(1, 5 - axis)), b.constant(halves[:, 3 - axis], x.dtype)
        return [b.broadcast_to(edge / extent, shape) for edge in (centres - half, centres + half)]

    (left, right), (top, bottom) = edges(3, step_w), edges(2, step_h)
    boxes = b.stack([left, top, right, bottom], -1)
    return b.clip(boxes, 0, 1) if clip else boxes, b.broadcast_to(b.constant(variances, x.dtype), [*shape, 4])


@rule("box_coder", wide=True)
def box_coder(
    n: Node,
    priors: Value,
    variances: Value | None,
    x: Value,
    *,
    code_type: str = "encode_center_size",
    box_normalized: bool = True,
    axis: int = 0,
    variance: Floats = (),
) -> Value:
    """Codes each box against each prior, or turns codes back into boxes. `axis` is the one along which priors repeat."""
    b, extra = n.b, int(not box_normalized)
    spread = b.constant(variance or [1] * 4, x.dtype)[None] if variances is None else variances
    size = priors[:, 2:] - priors[:, :2] + extra
    centre = priors[:, :2] + size / 2
    if one_of({"encode_center_size": True, "decode_center_size": False}, code_type, "code_type"):
        low, high = x[:, None, :2], x[:, None, 2:]
        return b.concat([((low + high) / 2 - centre) / size, b.log(abs((high - low + extra) / size))], 2) / spread
    centre, size, spread = (b.unsqueeze(part, axis) for part in (centre, size, spread))
    codes = x * spread
    middle, half = codes[..., :2] * size + centre, b.exp(codes[..., 2:]) * size / 2
    return b.concat([middle - half, middle + half - extra], 2)
