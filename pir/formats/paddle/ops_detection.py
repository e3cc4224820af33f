"""Non-maximum suppression. A box is (x1, y1, x2, y2)."""

from __future__ import annotations

from pir.compose.selection import suppress
from pir.compose.sizes import at_least, for_range
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.types import I32, I64
from pir.errors import LoadError
from pir.formats.paddle.rules import Node, Size, Unused, rule


def _best(b: Builder, scores: Value, threshold: float, limit: int, wanted: Value | bool = True) -> Value:
    """The positions of the scores above `threshold`, best first. A negative `limit` is none."""
    (passed,) = b.nonzero((scores > threshold) & wanted)
    return passed[scores[passed].argsort(descending=True)][: limit if limit >= 0 else None]


def _detections(b: Builder, boxes: Value, classes: Size, found: Value, scores: Value) -> tuple[Value, Value]:
    """Rows of (class, score, box) and their boxes' numbers, from positions in [images, classes, boxes]."""
    count = b.dims(boxes)[1]
    row, box = divmod(found, at_least(b, count, 1))
    image, label = divmod(row, at_least(b, classes, 1))
    columns = [label.astype(scores.dtype)[:, None], scores[:, None], boxes[image, box]]
    return b.concat(columns, 1), (image * count + box).astype(I32)[:, None]


def _overlap(b: Builder, x: Value, y: Value, normalized: bool) -> Value:
    """The IoU of boxes that broadcast. A box of pixels includes its last row and column, but only with one that it meets."""
    extra = int(not normalized)

    def area(box: Value) -> Value:
        width, height = (box[..., i + 2] - box[..., i] for i in range(2))
        return b.where((width < 0) | (height < 0), 0, (width + extra) * (height + extra))

    def shared(i: int) -> Value:
        return b.minimum(x[..., i + 2], y[..., i + 2]) - b.maximum(x[..., i], y[..., i]) + extra

    apart = [(x[..., i] > y[..., i + 2]) | (y[..., i] > x[..., i + 2]) for i in range(2)]
    both = shared(0) * shared(1)
    return b.where(apart[0] | apart[1], 0, both / (area(x) + area(y) - both))


def _survivors(b: Builder, boxes: Value, threshold: float, eta: float, normalized: bool) -> Value:
    """Greedy suppression of boxes that come best first. Each that is kept scales a threshold above 0.5 by `eta`."""
    count = b.dim(boxes, 0)
    each = b.arange(count)

    def keep(best: Value, limit: Value, worst: Value, kept: Value) -> list[Value]:
        worst = b.maximum(worst, _overlap(b, boxes, boxes[best], normalized))
        limit = b.where(limit > 0.5, limit * eta, limit) if eta < 1 else limit
        following = b.where((each > best) & (worst <= limit), each, count).min()
        return [following < count, following, limit, worst, b.update(kept, best, True)]

    state = [b.constant(0), b.constant(threshold, boxes.dtype), b.zeros([count], boxes.dtype), b.zeros([count], bool)]
    return b.nonzero(b.loop(count > 0, state, keep)[-1])[0]


@rule("nms")
def nms(n: Node, boxes: Value, *, threshold: float = 1.0) -> Value:
    return suppress(n.b, boxes[:, :2], boxes[:, 2:], threshold, n.b.dim(boxes, 0))


@rule("multiclass_nms3", wide=True)
def multiclass_nms(
    n: Node,
    boxes: Value,
    scores: Value,
    rois_num: Unused,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float = 0.3,
    normalized: bool = True,
    nms_eta: float = 1.0,
    background_label: int = 0,
) -> tuple[Value, Value, Value]:
    """Rows of (class, score, box), by image, class and falling score; their boxes' numbers; and each image's count."""
    if scores.rank != 3:
        raise LoadError("only scores of [images, classes, boxes] are supported")
    b, (images, classes, count) = n.b, n.b.dims(scores)

    def keep_in_class(image: Value, label: Value) -> Value:
        best = _best(b, scores[image, label], score_threshold, nms_top_k, label != background_label)
        return label * count + best[_survivors(b, boxes[image][best], nms_threshold, nms_eta, normalized)]

    def add_image(image: Value, found: Value, counts: Value) -> list[Value]:
        (kept,) = for_range(b, classes, [b.zeros([0], I64)], lambda i, old: [b.concat([old, keep_in_class(image, i)])])
        if keep_top_k >= 0:
            top = scores[image].reshape(-1)[kept].argsort(descending=True)[:keep_top_k]
            kept = kept[top[top.argsort()]]
        return [b.concat([found, image * classes * count + kept]), b.update(counts, image, b.dim(kept, 0))]

    found, counts = for_range(b, images, [b.zeros([0], I64), b.zeros([images], I32)], add_image)
    return *_detections(b, boxes, classes, found, scores.reshape(-1)[found]), counts


@rule("matrix_nms", wide=True)
def matrix_nms(
    n: Node,
    boxes: Value,
    scores: Value,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    post_threshold: float = 0.0,
    use_gaussian: bool = False,
    gaussian_sigma: float = 2.0,
    background_label: int = 0,
    normalized: bool = True,
) -> tuple[Value, Value, Value]:
    """Lowers each score by the box's overlap with better ones, so far as those are not overlapped themselves.

    The results are those of `multiclass_nms3`, but an image's rows go by falling score alone.
    """
    if scores.rank != 3 or boxes.rank != 3:
        raise LoadError("the boxes must be [images, boxes, 4], and the scores [images, classes, boxes]")
    b, (images, classes, count) = n.b, n.b.dims(scores)
    nothing = [b.zeros([0], I64), b.zeros([0], scores.dtype)]

    def decays(corners: Value) -> Value:
        each = b.arange(b.dim(corners, 0))
        is_better, overlap = each < each[:, None], _overlap(b, corners[:, None], corners, normalized)
        own = b.where(is_better & (overlap > 0), overlap, 0).max(1)
        factor = b.exp((own * own - overlap * overlap) * gaussian_sigma) if use_gaussian else (1 - overlap) / (1 - own)
        return b.where(is_better & (factor < 1), factor, 1).min(1)  # equal boxes give 0 / 0, which does not count

    def add_image(image: Value, found: Value, values: Value, counts: Value) -> list[Value]:
        def add_class(label: Value, found: Value, values: Value) -> list[Value]:
            best = _best(b, row := scores[image, label], score_threshold, nms_top_k, label != background_label)
            first = (image * classes + label) * count
            return [b.concat([found, first + best]), b.concat([values, row[best] * decays(boxes[image][best])])]

        candidates, lowered = for_range(b, classes, nothing, add_class)
        top = _best(b, lowered, post_threshold, keep_top_k)
        counts = b.update(counts, image, b.dim(top, 0))
        return [b.concat([found, candidates[top]]), b.concat([values, lowered[top]]), counts]

    found, values, counts = for_range(b, images, [*nothing, b.zeros([images], I32)], add_image)
    return *_detections(b, boxes, classes, found, values), counts
