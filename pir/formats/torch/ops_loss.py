"""Loss functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from pir.base.dtypes import kind_of
from pir.compose import activations, floats
from pir.compose.indexing import take_along
from pir.compose.sizes import along
from pir.dialects.building.value import Value
from pir.formats.torch.ops_linalg import pairwise_distance
from pir.formats.torch.ops_math import clamp
from pir.formats.torch.rules import Call, one_of, rule

Maybe = Value | None
_NONE, _MEAN, _SUM = range(3)


def _reduced(x: Value, reduction: int, count: Maybe = None) -> Value:
    one_of({_NONE: "none", _MEAN: "mean", _SUM: "sum"}, reduction, "the reduction")
    if reduction == _MEAN:
        return x.mean() if count is None else x.sum() / count
    return x if reduction == _NONE else x.sum()


def _elementwise(name: str, formula: Callable[..., Value]) -> None:
    rule(name)(lambda n, x, y, /, reduction=_MEAN: _reduced(formula(n.b, n.cast(x), n.cast(y)), reduction))


_elementwise("mse_loss", lambda b, x, y: (x - y) * (x - y))
_elementwise("l1_loss", lambda b, x, y: abs(x - y))
_elementwise("soft_margin_loss", lambda b, x, y: activations.softplus(b, -x * y))


@rule("huber_loss")
def huber(n: Call, x: Value, target: Value, /, reduction: int = _MEAN, delta: float = 1.0) -> Value:
    gap = x - target
    return _reduced(n.b.where(abs(gap) < delta, 0.5 * gap * gap, delta * (abs(gap) - 0.5 * delta)), reduction)


@rule("smooth_l1_loss")
def smooth_l1(n: Call, x: Value, target: Value, /, reduction: int = _MEAN, beta: float = 1.0) -> Value:
    return huber(n, x, target, reduction, beta) / beta if beta else _reduced(abs(x - target), reduction)


@rule("kl_div")
def divergence(n: Call, x: Value, target: Value, /, reduction: int = _MEAN, log_target: bool = False) -> Value:
    losses = n.b.exp(target) * (target - x) if log_target else floats.x_log_y(n.b, target, target) - target * x
    return _reduced(losses, reduction)


@rule("binary_cross_entropy")
def binary(n: Call, x: Value, target: Value, /, weight: Maybe = None, reduction: int = _MEAN) -> Value:
    b = n.b
    x = b.check(x, (x >= 0) & (x <= 1), "the input of binary_cross_entropy must be between 0 and 1")
    yes = b.where(x == 0, -100, b.maximum(b.log(b.where(x == 0, 1, x)), -100))
    no = b.where(x == 1, -100, b.log1p(-b.where(x == 1, 0, x)))
    losses = (target - 1) * no - target * yes
    return _reduced(losses if weight is None else losses * weight, reduction)


@rule("binary_cross_entropy_with_logits")
def binary_with_logits(
    n: Call, x: Value, target: Value, /, weight: Maybe = None, pos_weight: Maybe = None, reduction: int = _MEAN
) -> Value:
    surprise = activations.softplus(n.b, -x)
    losses = (1 - target) * x + (surprise if pos_weight is None else surprise * ((pos_weight - 1) * target + 1))
    return _reduced(losses if weight is None else losses * weight, reduction)


def _by_class(n: Call, x: Value, target: Value, weight: Maybe, ignored: int) -> tuple[Value, Value, Value]:
    """Each target's loss, its weight, and whether it counts."""
    b, axis = n.b, min(x.rank - 1, 1)
    target = target if x.rank > 1 else target.reshape(())
    counts = target != ignored
    classes = b.where(counts, b.check(target, ~counts | (target >= 0), "a target is negative"), 0)
    weights = b.where(counts, n.cast(1) if weight is None else weight[classes], 0)
    picked = b.squeeze(take_along(b, x, b.unsqueeze(classes, axis), axis), axis)
    return b.where(counts, -picked * weights, 0), weights, counts


@rule("nll_loss nll_loss_nd nll_loss2d nll_loss_forward nll_loss2d_forward")
def likelihood(
    n: Call, x: Value, target: Value, /, weight: Maybe = None, reduction: int = _MEAN, ignore_index: int = -100
) -> Any:
    losses, weights, _ = _by_class(n, x, target, weight, ignore_index)
    return _reduced(losses, reduction, weights.sum()), weights.sum()


@rule("cross_entropy_loss")
def cross_entropy(
    n: Call,
    x: Value,
    target: Value,
    /,
    weight: Maybe = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Value:
    b, axis = n.b, min(x.rank - 1, 1)
    logs, share = b.log_softmax(x, axis), label_smoothing / n.cast(b.dim(x, axis))
    weighted = logs if weight is None else logs * along(b, weight, axis, x.rank)
    if kind_of(target.dtype) == "f":
        return _reduced(-(weighted * (target * (1 - label_smoothing) + share)).sum(axis), reduction)
    losses, weights, counts = _by_class(n, logs, target, weight, ignore_index)
    if label_smoothing:
        losses = losses * (1 - label_smoothing) - b.where(counts, weighted.sum(axis), 0) * share
    return _reduced(losses, reduction, weights.sum())


@rule("poisson_nll_loss")
def poisson(n: Call, x: Value, target: Value, log_input: bool, full: bool, eps: float, reduction: int, /) -> Value:
    b, x, target = n.b, n.cast(x), n.cast(target)
    losses = b.exp(x) - target * x if log_input else x - target * b.log(x + eps)
    if full:
        safe = b.where(target > 1, target, 1)
        losses = losses + b.where(target > 1, safe * b.log(safe) - safe + 0.5 * b.log(math.tau * safe), 0)
    return _reduced(losses, reduction)


# Margins


@rule("margin_ranking_loss")
def ranking(n: Call, x: Value, y: Value, target: Value, /, margin: float = 0.0, reduction: int = _MEAN) -> Value:
    return _reduced(clamp(n, margin - target * (x - y), min=0), reduction)


@rule("hinge_embedding_loss")
def hinge(n: Call, x: Value, target: Value, /, margin: float = 1.0, reduction: int = _MEAN) -> Value:
    return _reduced(n.b.where(target != 1, clamp(n, margin - x, min=0), 0) + n.b.where(target != -1, x, 0), reduction)


@rule("cosine_embedding_loss")
def cosine(n: Call, x: Value, y: Value, target: Value, /, margin: float = 0.0, reduction: int = _MEAN) -> Value:
    b = n.b
    near = (x * y).sum(-1) / b.sqrt(((x * x).sum(-1) + 1e-12) * ((y * y).sum(-1) + 1e-12))
    return _reduced(b.where(target == 1, 1 - near, b.where(target == -1, clamp(n, near - margin, min=0), 0)), reduction)


@rule("triplet_margin_loss")
def triplet(
    n: Call,
    anchor: Value,
    positive: Value,
    negative: Value,
    /,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: int = _MEAN,
) -> Value:
    far = pairwise_distance(n, anchor, negative, p, eps)
    if swap:
        far = n.b.minimum(far, pairwise_distance(n, positive, negative, p, eps))
    return _reduced(clamp(n, margin + pairwise_distance(n, anchor, positive, p, eps) - far, min=0), reduction)


@rule("multi_margin_loss")
def multi_margin(
    n: Call, x: Value, target: Value, /, p: int = 1, margin: float = 1, weight: Maybe = None, reduction: int = _MEAN
) -> Value:
    b, x = n.b, x if x.rank else x[None]
    classes = target[:, None] if x.rank > 1 else target.reshape(1)
    gaps = b.where(b.arange(b.dims(x)[-1]) == classes, 0, b.relu(margin - take_along(b, x, classes, -1) + x))
    gaps = gaps if p == 1 else gaps * gaps
    losses = _reduced((gaps if weight is None else gaps * weight[classes]).mean(-1), reduction)
    return losses.reshape(b.dims(target)) if reduction == _NONE else losses
