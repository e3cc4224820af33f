"""From scores for each class to a loss, or to the best sequence of labels."""

from __future__ import annotations

from pir.compose import indexing
from pir.compose.sizes import at_least, for_range, require
from pir.dialects.building.value import Value
from pir.dialects.types import I64
from pir.errors import LoadError
from pir.formats.paddle.rules import Node, one_of, rule

# Paddle's CPU kernel keeps a loss finite: these are how far a logit can trail the largest, and its logarithm of 0.
_WIDEST_GAP, _LOG_OF_ZERO = 64, -1e20


def _picked(n: Node, losses: Value, label: Value, axis: int, ignore_index: int) -> Value:
    """The loss of each label's class, or 0 for a label that is ignored."""
    b, label = n.b, label.astype(I64)
    ignored = label == ignore_index
    label = require(b, label, ignored | (label >= 0), "a label is negative, and is not the one to ignore")
    return b.where(ignored, 0, indexing.take_along(b, losses, b.where(ignored, 0, label), axis))


@rule("cross_entropy_with_softmax", wide=True)
def cross_entropy(
    n: Node,
    x: Value,
    label: Value,
    *,
    soft_label: bool = False,
    use_softmax: bool = True,
    ignore_index: int = -100,
    axis: int = -1,
) -> tuple[Value, Value]:
    """The probabilities and the loss, which keeps `axis`. Without `use_softmax`, `x` has the probabilities."""
    b = n.b
    if use_softmax:
        logs = b.log_softmax(b.maximum(x - x.max(axis, keepdims=True), -_WIDEST_GAP), axis)
        x = b.softmax(x, axis)
    else:
        logs = b.where(x == 0, _LOG_OF_ZERO, b.log(b.where(x == 0, 1, x)))
    if soft_label:
        return x, -(label.astype(x.dtype) * logs).sum(axis, keepdims=True)
    sizes = b.dims(x)
    sizes[axis] = 1
    return x, _picked(n, -logs, label.reshape(sizes), axis, ignore_index)


@rule("label_smooth", wide=True)
def label_smooth(n: Node, label: Value, prior: Value | None, *, epsilon: float = 0.0) -> Value:
    share = 1 / n.b.dim(label, -1).astype(label.dtype) if prior is None else prior.reshape(-1)
    return (1 - epsilon) * label + epsilon * share


@rule("nll_loss", wide=True)
def nll_loss(
    n: Node, x: Value, label: Value, weight: Value | None, *, ignore_index: int = -100, reduction: str = "mean"
) -> tuple[Value, Value]:
    """The loss and the total weight, from logarithms of probabilities."""
    b, label = n.b, n.b.unsqueeze(label, 1)
    losses, weights = _picked(n, -x, label, 1, ignore_index), (label != ignore_index).astype(x.dtype)
    if weight is not None:
        weights = weights * weight[b.where(label == ignore_index, 0, label)]
    losses, total = b.squeeze(losses * weights, 1), weights.sum()
    results = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / b.where(total == 0, 1, total)}
    return one_of(results, reduction, "reduction"), total


@rule("viterbi_decode", wide=True)
def viterbi_decode(
    n: Node, potentials: Value, transitions: Value, lengths: Value, *, include_bos_eos_tag: bool = True
) -> tuple[Value, Value]:
    """Each sequence's best score, and its tags, padded with 0 to the longest length.

    With `include_bos_eos_tag`, the last row of the transitions scores the first tag, and the row before it the last.
    """
    if potentials.rank != 3 or transitions.rank != 2:
        raise LoadError("the potentials must be [batch, time, tags], and the transitions [tags, tags]")
    b, (batch, time, tags) = n.b, n.b.dims(potentials)
    lengths = lengths.astype(I64).reshape(batch, 1)
    lengths = require(b, lengths, (lengths >= 0) & (lengths <= time), "a length is negative, or past the last step")
    longest = at_least(b, lengths.max(), 0)

    def advance(i: Value, best: Value, sources: Value) -> list[Value]:
        """`best` is the score of the best path to each tag. A sequence that has ended stays at its tag."""
        ways, running = best[:, :, None] + transitions, i + 1 < lengths
        sources = b.update(sources, i + 1, b.where(running, ways.argmax(1), b.arange(tags)))
        return [b.where(running, ways.max(1) + potentials[:, i + 1], best), sources]

    def retrace(i: Value, tag: Value, path: Value) -> list[Value]:
        step = longest - 1 - i
        return [sources[step][b.arange(batch), tag], b.update(path, step, tag)]

    best = potentials[:, 0] + transitions[-1] if include_bos_eos_tag else potentials[:, 0]
    best, sources = for_range(b, longest - 1, [best, b.zeros([longest, batch, tags], I64)], advance)
    if include_bos_eos_tag:
        best = b.where(lengths > 0, best + transitions[-2], best)
    _, path = for_range(b, longest, [best.argmax(1), b.zeros([longest, batch], I64)], retrace)
    return best.max(1), b.where(b.arange(longest) < lengths, path.T, 0)
