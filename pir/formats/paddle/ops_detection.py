"""Non-maximum suppression. A box is (x1, y1, x2, y2)."""

from __future__ import annotations

from pir.dialects.types import I32, I64
from pir.dialects.value import Value
from pir.errors import LoadError
from pir.formats.compose.selection import suppress
from pir.formats.compose.sizes import for_range
from pir.formats.paddle.rules import Node, Unused, rule


@rule("nms")
def nms(n: Node, boxes: Value, *, threshold: float = 1.0) -> Value:
    return suppress(n.b, boxes[:, :2], boxes[:, 2:], threshold, n.b.dim(boxes, 0))


@rule("multiclass_nms3")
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
    if scores.rank != 3 or nms_eta < 1:
        raise LoadError("only scores of [images, classes, boxes], with nms_eta 1, are supported")
    b, (images, classes, count) = n.b, n.b.dims(scores)

    def keep_in_class(image: Value, label: Value) -> Value:
        row = scores[image, label]
        (passed,) = b.nonzero((row > score_threshold) & (label != background_label))
        best = passed[row[passed].argsort(descending=True)][: nms_top_k if nms_top_k >= 0 else None]
        corners = boxes[image][best]
        high = corners[:, 2:] + int(not normalized)  # a box of pixels includes its last row and column
        return label * count + best[suppress(b, corners[:, :2], high, nms_threshold, count)]

    def add_image(image: Value, found: Value, counts: Value) -> list[Value]:
        (kept,) = for_range(b, classes, [b.zeros([0], I64)], lambda i, old: [b.concat([old, keep_in_class(image, i)])])
        if keep_top_k >= 0:
            top = scores[image].reshape(-1)[kept].argsort(descending=True)[:keep_top_k]
            kept = kept[top[top.argsort()]]
        return [b.concat([found, image * classes * count + kept]), b.update(counts, image, b.dim(kept, 0))]

    # Each detection is its position among all the scores.
    found, counts = for_range(b, images, [b.zeros([0], I64), b.zeros([images], I32)], add_image)
    image, label, box = found // (classes * count), found // count % classes, found % count
    columns = [label.astype(scores.dtype)[:, None], scores.reshape(-1)[found][:, None], boxes[image, box]]
    return b.concat(columns, 1), (image * count + box).astype(I32)[:, None], counts
