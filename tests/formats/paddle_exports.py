"""Exports models and single ops with Paddle, each as a corpus case that expects Paddle's eager results.

    python paddle_exports.py FOLDER [models|layers|ops|CASE]...

It needs Paddle and NumPy, and not pir. A case's parameter names pick its inputs from `INPUTS`; "n" and "m" are
dynamic sizes, and each case gets two sets of inputs.
"""

import inspect
import shutil
import sys
from pathlib import Path

import numpy as np
import paddle
import paddle as P
import paddle.nn.functional as F
from paddle import _C_ops as C
from paddle import nn
from paddle.vision import models
from paddle.vision import ops as V


def normal(rng, shape):
    return rng.standard_normal(shape).astype(np.float32)


def between(low, high, dtype=np.int64):
    return lambda rng, shape: rng.integers(low, high, shape, dtype)


INPUTS = {
    "x": (normal, ["n", 4, 6]),
    "y": (normal, ["n", 4, 6]),
    "d": (lambda rng, shape: rng.standard_normal(shape), ["n", 4, 6]),
    "u": (lambda rng, shape: rng.uniform(0.05, 0.95, shape).astype(np.float32), ["n", 4, 6]),
    "a": (normal, [4, 6]),
    "v": (normal, [6]),
    "s": (normal, []),
    "i": (between(-9, 9), ["n", 4, 6]),
    "j": (between(1, 4), ["n", 4, 6]),
    "i32": (between(-9, 9, np.int32), ["n", 4, 6]),
    "k": (between(2, 4), []),
    "ids": (between(0, 4), ["m"]),
    "order": (lambda rng, shape: rng.permutation(4)[:3], [3]),
    "pairs": (between(0, 4), ["m", 2]),
    "mask": (lambda rng, shape: rng.random(shape) < 0.5, ["n", 4, 6]),
    "lengths": (between(1, 5), ["n"]),
    "image": (normal, [2, 4, "h", "w"]),
    "square": (normal, ["n", 4, 8, 8]),
    "last": (normal, [2, "h", "w", 4]),
    "volume": (normal, ["n", 4, 5, 6, 7]),
    "grid": (normal, [2, 3, 5, 2]),
    "halves": (lambda rng, shape: rng.integers(-3, 4, shape).astype(np.float32) / 2, ["n", 4, 6]),
    "bits": (between(0, 2), ["n", 2, "w"]),
    "head": (normal, ["n", 16, "h", "w"]),
    "sizes": (between(90, 500, np.int32), ["n", 2]),
    "shifts": (normal, [2, 36, "h", "w"]),
    "emissions": (normal, ["n", "h", 6]),
    "matrices": (normal, ["n", 2, "w", "w"]),
    "photo": (normal, ["n", 3, 64, 64]),
    "source": (normal, ["n", "h", 32]),
    "target": (normal, ["n", "w", 32]),
}
SIZES = [{"n": 2, "m": 5, "h": 9, "w": 12}, {"n": 3, "m": 2, "h": 14, "w": 7}]

MODELS = {
    "resnet18": (lambda: models.resnet18(), "photo"),
    "mobilenet_v3_small": (lambda: models.mobilenet_v3_small(), "photo"),
    "mobilenet_v3_large": (lambda: models.mobilenet_v3_large(), "photo"),
    "shufflenet_v2": (lambda: models.shufflenet_v2_x0_5(), "photo"),
    "densenet121": (lambda: models.densenet121(), "photo"),
    "transformer": (lambda: nn.Transformer(32, 4, 2, 2, 64), "source target"),
}

LAYERS = {
    "linear": (lambda: nn.Linear(6, 5), "x"),
    "embedding": (lambda: nn.Embedding(4, 3, padding_idx=1), "ids"),
    "conv1d": (lambda: nn.Conv1D(4, 3, 3, 2, 1), "x"),
    "conv2d": (lambda: nn.Conv2D(4, 6, (3, 2), (2, 1), [1, 0, 2, 1], (1, 2), 2), "image"),
    "conv2d_same": (lambda: nn.Conv2D(4, 6, 4, 2, "SAME", 2), "image"),
    "conv2d_valid": (lambda: nn.Conv2D(4, 8, 3, 1, "VALID", groups=4), "image"),
    "conv2d_last": (lambda: nn.Conv2D(4, 6, 3, 1, 1, data_format="NHWC"), "last"),
    "conv2d_reflect": (lambda: nn.Conv2D(4, 6, 3, 1, 1, padding_mode="reflect"), "image"),
    "conv3d": (lambda: nn.Conv3D(4, 2, 3, 2, 1), "volume"),
    "deconv1d": (lambda: nn.Conv1DTranspose(4, 3, 3, 2, 1), "x"),
    "deconv2d": (lambda: nn.Conv2DTranspose(4, 6, 3, 2, [1, 0, 2, 1], 1, 2, 2), "image"),
    "deconv2d_same": (lambda: nn.Conv2DTranspose(4, 3, 3, 2, "SAME"), "square"),
    "deconv2d_depthwise": (lambda: nn.Conv2DTranspose(4, 4, 2, 2, groups=4), "image"),
    "deconv2d_last": (lambda: nn.Conv2DTranspose(4, 3, 2, 2, data_format="NHWC"), "last"),
    "deconv3d": (lambda: nn.Conv3DTranspose(4, 2, 3, 2, 1), "volume"),
    "batch_norm1d": (lambda: nn.BatchNorm1D(4), "x"),
    "batch_norm_last": (lambda: nn.BatchNorm2D(4, data_format="NHWC"), "last"),
    "batch_norm_own": (lambda: nn.BatchNorm2D(4, use_global_stats=False), "image"),
    "layer_norm": (lambda: nn.LayerNorm([4, 6]), "x"),
    "layer_norm_bare": (lambda: nn.LayerNorm(6, weight_attr=False, bias_attr=False), "x"),
    "group_norm": (lambda: nn.GroupNorm(2, 4), "image"),
    "group_norm_last": (lambda: nn.GroupNorm(2, 4, data_format="NHWC"), "last"),
    "instance_norm": (lambda: nn.InstanceNorm2D(4), "image"),
    "local_response_norm": (lambda: nn.LocalResponseNorm(3, 0.5), "square"),
    "prelu": (lambda: nn.PReLU(4), "image"),
    "prelu_one": (lambda: nn.PReLU(), "x"),
    "prelu_last": (lambda: nn.PReLU(4, data_format="NHWC"), "last"),
    "lstm": (lambda: nn.LSTM(6, 5, 2, "bidirect"), "x"),
    "gru": (lambda: nn.GRU(6, 5, 2, "bidirect"), "x"),
    "rnn_tanh": (lambda: nn.SimpleRNN(6, 5), "x"),
    "rnn_relu": (lambda: nn.SimpleRNN(6, 5, activation="relu", time_major=True), "x"),
    "rnn_cell": (lambda: nn.RNN(nn.GRUCell(6, 5)), "x"),
    "birnn_cells": (lambda: nn.BiRNN(nn.LSTMCell(6, 5), nn.LSTMCell(6, 5)), "x"),
    "text_encoder": (lambda: TextEncoder(), "ids"),
    "text_recogniser": (lambda: TextRecogniser(), "image"),
    "lstm_lengths": (lambda: WithLengths(nn.LSTM(6, 5, 2, "bidirect")), "x lengths"),
    "gru_lengths": (lambda: WithLengths(nn.GRU(6, 5, 1, "bidirect")), "x lengths"),
    "cell_lengths": (lambda: WithLengths(nn.RNN(nn.LSTMCell(6, 5))), "x lengths"),
    "attention": (lambda: nn.MultiHeadAttention(32, 4), "source"),
}


class WithLengths(nn.Layer):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, lengths):
        return self.layer(x, sequence_length=lengths)


class TextEncoder(nn.Layer):
    """In the manner of BERT: positions from a running sum, a mask from the padding id, and a pooled first token."""

    def __init__(self):
        super().__init__()
        self.words, self.places, self.pooler = nn.Embedding(4, 16), nn.Embedding(8, 16), nn.Linear(16, 3)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, activation="gelu"), 2)

    def forward(self, ids):
        ids = ids[None]
        ones = P.ones_like(ids)
        mask = P.unsqueeze((ids == 0).astype("float32") * -1e4, [1, 2])
        x = self.encoder(self.words(ids) + self.places(P.cumsum(ones, 1) - ones), mask)
        return x, self.pooler(x[:, 0]).tanh()


class TextRecogniser(nn.Layer):
    """In the manner of an OCR model: convolutions, attention along the width, and a softmax for each column."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2D(4, 8, 3, (2, 1), 1), nn.BatchNorm(8, act="swish"), nn.AvgPool2D([3, 2]))
        self.qkv, self.head = nn.Linear(8, 24), nn.Linear(16, 5)

    def forward(self, image):
        x = self.stem(image)
        _, _, height, width = x.shape
        z = x.flatten(2).transpose([0, 2, 1])
        qkv = self.qkv(z).reshape([0, -1, 3, 2, 4]).transpose([2, 0, 3, 1, 4])
        z = F.softmax(qkv[0] @ qkv[1].transpose([0, 1, 3, 2])) @ qkv[2]
        z = z.transpose([0, 2, 1, 3]).reshape([0, height, width, 8]).transpose([0, 3, 1, 2])
        return F.softmax(self.head(P.concat([x, z], 1).mean(2).transpose([0, 2, 1])), 2)


def assigned(x, key, value):
    x = x * 1
    x[key] = value
    return x


def halve_until_small(x):
    kept = [x]
    while x.abs().max() > 0.1:
        x = x / 2
        if x.sum() > 0:
            kept.append(x)
        else:
            kept.append(-x)
    last = kept.pop()
    return last, P.stack(kept)


def first_assigned_in_a_branch(x, k):
    total = P.zeros([4, 6])
    for step in range(k):
        if step > 0:
            part = x[0] * 2
            total = total + part
    return total


def written_in_a_loop(a, k):
    table = P.zeros([4, 6])
    for step in range(k):
        table[step] = a[step] + table[step - 1]
    return table


def assign_numbers(x, k):
    return [assigned(x, np.s_[:, 1], 2.0), assigned(x, np.s_[..., ::-2], -1), assigned(x, np.s_[0, None, :k], 7)]


def assign_tensors(x, v, a):
    return [
        assigned(x, np.s_[:, 1], v),
        assigned(x, 0, a),
        assigned(x, np.s_[:, :, 2], x[:, :, 0]),
        assigned(x, np.s_[1, 1:3], a[None, :2]),
    ]


def assign_indexed(a, v, order):
    return [assigned(a, order, v), assigned(a, np.s_[:, order], 3.0)]


def in_place(x, y):
    z = x * 2
    if z.sum() > 0:
        z[0] = y[1]
    z[:, 1] += 1
    return z


def counter_changes_rank(k):
    count = P.zeros([], "int64")
    while count < k:
        count = count + P.ones([1], "int64")
    return count, count * 2


def boxes_from(u):
    corners = u[:, :, :4].tile([1, 3, 1]) + P.arange(12.0)[:, None] / 40
    return P.concat([corners[..., :2], corners[..., :2] + 1 + corners[..., 2:]], 2) * 9


def detections(u, *settings):
    scores = P.sin(u.reshape([0, 2, 12]) * 50).tile([1, 2, 1]) * P.linspace(1, 0.7, 4)[:, None]
    return C.multiclass_nms3(boxes_from(u), scores, None, *settings)


def lowered(u, *settings, dtype="float32"):
    """One box comes twice, and one is inside out."""
    u = u.astype(dtype)
    boxes = P.concat([u[..., :2], u[..., :2] + u[..., 2:4]], 2).tile([1, 3, 1]) * 4 + u[..., 3:].reshape([0, 12, 1])
    boxes = P.concat([boxes[:, :10], boxes[:, :1], boxes[:, 1:2].flip(2)], 1)
    scores = P.sin(u.reshape([0, 2, 12]) * 50).tile([1, 2, 1]) * (1 - P.arange(4).astype(dtype) / 8)[:, None]
    return V.matrix_nms(boxes.astype(dtype), scores, *settings, return_index=True)


def deformed(image, shifts):
    filters = P.sin(P.arange(216.0)).reshape([6, 4, 3, 3])
    return [
        V.deform_conv2d(image, shifts[:, :18] * 3, filters, padding=1),
        V.deform_conv2d(image, shifts, filters[:, :2], filters[:, 0, 0, 0], 1, 2, 2, 2, 2, F.sigmoid(shifts[:, 18:])),
        V.deform_conv2d(image, shifts[:, :6, ::2], filters[..., :1], None, [2, 1], [1, 0], mask=shifts[:, :3, ::2]),
    ]


def losses(x, j, u):
    return [
        *F.softmax_with_cross_entropy(x, j[..., :1], return_softmax=True),
        F.softmax_with_cross_entropy(x * 60, j[:, :1], ignore_index=2, axis=1),
        F.softmax_with_cross_entropy(x, u, True, axis=0),
        *(F.cross_entropy(x, j[..., 0], None, 1, how) for how in ("mean", "sum", "none")),
        F.cross_entropy(x, j[..., 0].astype("int32")),
        F.cross_entropy(x, j[..., 0], u[0, 0], 3),
        F.cross_entropy(x, u, soft_label=True, axis=1),
        F.cross_entropy(x, u, u[0, 0], soft_label=True),
        F.cross_entropy(x, j[..., 0], label_smoothing=0.1),
        F.cross_entropy(u, j[..., 0], use_softmax=False),
    ]


def draws(x, k):
    """Facts about random numbers that hold whichever are drawn."""
    weights = (P.arange(6) % 2).astype("float32") * (x[:, 0].abs() + 1)
    even, normal = P.uniform([k, 20000], "float64", 2, 5), P.normal(3.0, 2.0, [k, 20000])
    facts = [
        even.min().floor(),
        even.max().ceil(),
        (even.mean() * 2).round(),
        normal.mean().round(),
        normal.std().round(),
    ]
    facts += [P.multinomial(weights, 3).sort(), P.multinomial(weights[0], 50, True) % 2, P.multinomial(weights) % 2]
    facts += [P.randperm(7).sort(), P.randint(-2, 3, [k, 999]).unique(), P.bernoulli((x > 0).astype("float32"))]
    return [*facts, P.rand(P.shape(x)).floor(), P.randn(P.shape(x)) * 0, P.rand_like(x).floor(), P.randn_like(x) * 0]


def draws_in_a_loop(k):
    drawn = P.zeros([4], "float64")
    for step in range(k):
        drawn[step] = P.rand([], "float64") + 1
    return P.count_nonzero(P.unique(drawn))


def resized(mode, **options):
    return lambda image: [
        F.interpolate(image, mode=mode, **sizes, **options)
        for sizes in (
            {"size": [5, 17]},
            {"size": [1, 4]},
            {"scale_factor": 2},
            {"scale_factor": [0.6, 1.5]},
            {"scale_factor": 1.05},
        )
    ]


# fmt: off
OPS = {
    "arithmetic": lambda x, v: [x + v, x - v, x * v, x / v, P.maximum(x, v), P.minimum(x, v), -x, 2 - x, 2 / x],
    "integers": lambda i, j: [i // j, i % j, i // -j, i % -j, i * 2 + 1, i**j, i / j, P.divide(i, j), abs(i), i**2],
    "remainders": lambda x, u: [x % u, x // u, u**x, x**2, u**0.3, 2**x],
    "mixed_dtypes": lambda x, d, i, s: [x + d, x * i.astype("float32"), d * s, i * s, x > d, i * 0.5],
    "scale": lambda x, i: [P.scale(x, 2, 1, False), P.scale(i, 3, 2), P.scale(i, 0.5)],
    "compare": lambda i, j: [i < j, i <= j, i > j, i >= j, i == j, i != j, P.equal_all(i, j), P.equal_all(i, i)],
    "logic": lambda mask, i: [mask & (i > 0), mask | (i > 0), mask ^ (i > 0), ~mask, P.logical_not(i), P.logical_xor(i, i + 1)],
    "bits": lambda i, j: [i & j, i | j, i ^ j, ~i, P.bitwise_left_shift(i, j), P.bitwise_right_shift(i, j)],
    "finite": lambda x: [P.isnan(x.log()), P.isinf(1 / x.round()), P.isfinite(x.log()), P.nan_to_num(x.log())],
    "close": lambda x, y: [P.isclose(x, y, 0.5, 0.1), P.allclose(x, y), P.allclose(x, x)],
    "nan_extremes": lambda x, y: [P.fmax(x.log(), y), P.fmin(x, y.log()), P.nansum(x.log(), 1)],
    "two_floats": lambda x, y, u: [P.atan2(x, y), P.copysign(x, y), P.heaviside(x.round(), y), P.lerp(x, y, u), P.add_n([x, y, u])],
    "unary": lambda u: [f(u) for f in (P.exp, P.expm1, P.log, P.log2, P.log10, P.log1p, P.sqrt, P.rsqrt, P.square, P.reciprocal, P.erf, P.logit)],
    "trigonometry": lambda u: [P.acosh(u + 1), *(f(u) for f in (P.sin, P.cos, P.tan, P.asin, P.acos, P.atan, P.sinh, P.cosh, P.asinh, P.atanh))],
    "rounding": lambda x: [P.floor(x), P.ceil(x), P.round(x * 3), P.round(x, 1), P.trunc(x * 3), P.sign(x), P.frac(x * 3)],
    "casts": lambda x: [(x * 5).astype(to) for to in ("bool", "int8", "int16", "int32", "int64", "float16", "float64")],
    "clip": lambda x, i, s: [P.clip(x, -0.5, 0.5), P.clip(x, min=0), P.clip(x, max=s), P.clip(i, -2, 3), P.clip(i, min=0)],
    "where": lambda x, y, mask: [P.where(mask, x, y), P.where(x > 0, x, 0.5), P.masked_fill(x, mask, -1.0), P.masked_select(x, mask), P.nonzero(mask)],
    "activations": lambda x: [f(x * 4) for f in (F.relu, F.relu6, F.sigmoid, F.tanh, F.silu, F.swish, F.mish, F.hardswish, F.hardsigmoid, F.softsign, F.tanhshrink, F.log_sigmoid, F.selu, F.gelu)],
    "shaped_activations": lambda x: [F.gelu(x, True), F.leaky_relu(x, 0.3), F.elu(x, 0.7), F.celu(x, 0.7), F.hardtanh(x, -0.2, 0.4), F.hardshrink(x), F.softshrink(x), F.softplus(x, 2, 1), F.thresholded_relu(x, 0.3), P.stanh(x), F.rrelu(x, training=False), F.glu(x)],
    "maxout": lambda square: F.maxout(square, 2),
    "softmax": lambda x, s: [F.softmax(x), F.softmax(x, 1), F.log_softmax(x, 0), F.softmax(s)],
    "dropout": lambda x: [F.dropout(x, 0.3, training=False), F.dropout(x, 0.3, training=False, mode="downscale_in_infer")],
    "reductions": lambda x: [f(x, *how) for f in (P.mean, P.max, P.min, P.amax, P.amin, P.prod, P.logsumexp) for how in ((), (1,), ([0, -1], True))],
    "sums": lambda x, mask, i32, s: [x.sum(), x.sum(-1, keepdim=True), x.sum(1, "float64"), mask.sum(1), i32.sum(), s.sum(), s.sum(0), P.count_nonzero(i32, 1)],
    "truth": lambda mask: [mask.all(), mask.all(1), mask.any(), mask.any([0, 2], True)],
    "spread": lambda x: [x.var(), x.std(1), x.var([0, 2], False, True)],
    "norms": lambda x, y: [P.norm(x), P.norm(x, 1, 1), P.norm(x, np.inf, 2, True), P.norm(x, -np.inf, 0), P.norm(x, 3, -1), P.norm(x.round(), 0, 1), P.norm(x, "fro", [1, 2]), F.normalize(x), P.dist(x, y), F.cosine_similarity(x, y)],
    "positions": lambda x, i: [x.argmax(), i.argmax(1), i.argmin(-1, True, "int32"), x.argmin(keepdim=True)],
    "running": lambda x, i32: [x.cumsum(), x.cumsum(1), i32.cumsum(-1), P.cumprod(x, 1)],
    "sorting": lambda x, k: [x.argsort(1), x.argsort(descending=True), x.sort(0), *x.topk(2), *x.topk(k, 1, False), *P.kthvalue(x, 2, 1)],
    "searchsorted": lambda v, x: [P.searchsorted(v.sort(), x), P.searchsorted(x.sort(), x, True, True)],
    "products": lambda x, a, v: [x @ v, x @ a.T, P.matmul(x, x, True), P.matmul(v, x, False, True), P.dot(v, v), P.dot(a, a), P.bmm(x, x.transpose([0, 2, 1])), P.mv(a, v), P.addmm(a[:, :4], a, a.T, 0.5, 2.0), P.outer(v, v)],
    "einsum": lambda x, a: [P.einsum("bij,kj->bik", x, a), P.einsum("...ij->...j", x)],
    "diagonals": lambda a, v, x: [P.tril(x, 1), P.triu(x, -1), P.diag(v, 1), P.diag(a, -1), P.diagonal(x, 1, 1, 2), P.trace(a), P.eye(3, 4) + v[0]],
    "reshapes": lambda x: [x.reshape([0, -1]), x.reshape([P.shape(x)[0], 2, -1]), x.flatten(), x.flatten(1), x.unsqueeze([0, -1]), x.unsqueeze([1, 1]), x[:, :1].squeeze(1), x.squeeze(1), x.transpose([2, 0, 1]), x.numel(), P.shape(x)],
    "squeeze_all": lambda a: a[:1, None].squeeze(),
    "repeats": lambda x, v, k: [x.tile([2]), v.tile([2, k]), v.expand([k, -1]), v.expand_as(x), x[:, :1].expand([2, -1, 3, -1]), x.repeat_interleave(2, 1), *P.broadcast_tensors([x, v])],
    "repeat_each": lambda ids: P.repeat_interleave(ids, ids + 1),
    "joins": lambda x, y: [P.concat([x, y], -1), P.stack([x, y], -1), *x.split(2, 1), *x.split([1, -1, 2], 2), *x.unbind(1), *P.unstack(x, 2), *x.chunk(3, -1)],
    "moves": lambda x, k: [x.flip([0, 2]), x.roll(2), x.roll([1, -2], [0, 2]), x.roll(k, 1)],
    "meshgrid": lambda v, a: P.meshgrid(v, a[:, 0]),
    "fills": lambda x, k: [P.zeros_like(x), P.full_like(x, 3, "int32"), P.full([k, 2], 1.5), P.ones([P.shape(x)[0]], "bool"), P.full([2], -np.inf) + x[0, 0, 0], P.to_tensor([[1, 2], [3, 4]]) * k],
    "ranges": lambda k: [P.arange(k), P.arange(9, k, -2), P.arange(0, k, 0.3, "float32"), P.linspace(0, 1, 5) * k, P.linspace(2, 7, k.astype("int32"))],
    "one_hot": lambda ids, lengths: [F.one_hot(ids, 5), F.sequence_mask(lengths), F.sequence_mask(lengths, 6, "float32")],
    "slices": lambda x, k: [x[1], x[-1, 1:], x[:, :k], x[:, k], x[..., -1], x[:, None, ::2], x[::-1], x[:, 3:0:-2, -k:], x[0, 1, 2], x[:, 9:], x[0, ::2], P.crop(x, [1, 2, -1], [0, 1, 2])],
    "gathers": lambda x, a, ids, k, pairs: [P.gather(x, ids, 1), P.gather(a, k), P.gather(a, ids[:, None]), P.index_select(x, ids, -1), P.gather_nd(a, pairs), P.gather_nd(a, pairs[:, :1])],
    "take_along": lambda x, j, a: [P.take_along_axis(x, j, 1), P.take_along_axis(x, j[:, :1, :1], 2), P.index_sample(a, j[0])],
    "index_one": lambda a, ids: [a[ids], a[:, ids]],
    "index_two": lambda x, ids: [x[:, ids, ids], x[0, ids]],
    "index_sliced": lambda x, ids: [x[1:, ids, 1:3], x[ids % 2, :, ids]],
    "index_mask": lambda x, mask: [x[mask], x[mask[:, :, 0]]],
    "index_static": lambda a, order: [a[order], a[1:, order], a[order, order]],
    "assign_numbers": assign_numbers,
    "assign_tensors": assign_tensors,
    "assign_indexed": assign_indexed,
    "assign_masked": lambda x, mask: assigned(x, mask, 0.0),
    "scatters": lambda a, order, ids, pairs: [P.scatter(a, order, a[:3] * 2), P.scatter(a, ids, a[ids], False), P.scatter_nd_add(a, pairs, pairs[:, 0].astype("float32")), P.index_add(a, order, 1, a[:, :3]), P.index_put(a, [ids, ids], a[0, :1], True)],
    "put_along": lambda x, j: [P.put_along_axis(x, j[:, :1], 5.0, 1), *(P.put_along_axis(x, j, x, 1, how, own) for how in ("add", "mul", "amax", "amin", "mean") for own in (True, False))],
    "pads": lambda image: [F.pad(image, [1, 2, 3, 0], mode, 0.5) for mode in ("constant", "reflect", "replicate", "circular")],
    "other_pads": lambda x, last, volume: [F.pad(x, [1, 0, 0, 2, 1, 1], value=2), F.pad(x, [1, 2], "reflect", data_format="NCL"), F.pad(last, [1, 2, 0, 1], data_format="NHWC"), F.pad(volume, [1, 0, 2, 0, 0, 3], "replicate", data_format="NCDHW")],
    "max_pool": lambda image: [F.max_pool2d(image, 3, 2, 1), F.max_pool2d(image, 2, 2, ceil_mode=True), F.max_pool2d(image, 3, 2, "SAME"), F.max_pool2d(image, 3, 1, [1, 0, 2, 1]), *F.max_pool2d(image, 3, 2, 1, True)],
    "average_pool": lambda image: [F.avg_pool2d(image, 3, 2, 1, ceil, exclusive) for ceil in (False, True) for exclusive in (False, True)],
    "pool_past_the_edge": lambda image: [F.avg_pool2d(image, 2, 2, 0, True, False), F.avg_pool2d(image, 3, 2, "SAME", exclusive=False)],
    "pool_outside": lambda square: [F.max_pool2d(square, 1, 2, ceil_mode=True), F.avg_pool2d(square, 9, 9), F.avg_pool2d(square, 3, 2, [1, 0, 0, 2], exclusive=False)],
    "unique": lambda i, ids: [*P.unique(i, True, True, True), P.unique(ids[:, None], axis=0)],
    "matrices": lambda x, a: [P.linalg.det(x[:, :, :4]), P.baddbmm(x, x[:, :, :4], x, 0.5, 2.0), F.bilinear(a, a, P.stack([a.T @ a] * 2))],
    "affine_grid": lambda x: [F.affine_grid(x[:2, :2, :3], [2, 1, 4, 5], corners) for corners in (False, True)],
    "roi_align": lambda image, u: [V.roi_align(image, u[0, :3, :4].cumsum(1) * 3, P.to_tensor([1, 2], "int32"), 2, 0.9, samples, aligned) for samples in (-1, 2) for aligned in (False, True)],
    "swiglu": lambda x, y: [P.incubate.nn.functional.swiglu(x, y), P.incubate.nn.functional.swiglu(x)],
    "direct_layers": lambda image, a, v: [C.affine_channel(image, a[:, 0], a[:, 1], "NCHW"), C.linear_v2(a, a.T, v[:4], False), *C.norm(a, 1, 1e-6, False)],
    "direct_reductions": lambda x: [C.mean_all(x), C.squared_l2_norm(x), C.nansum(x.log(), [1], x.dtype, False), P.is_empty(x), C.rint(x * 3)],
    "direct_shapes": lambda x, a: [C.reverse(x, [1]), C.view_shape(a, [3, 8]), C.shape(x), C.fill(a * 1, 2.0), P.shape(P.empty_like(x) + P.empty([6]))],
    "pool3d_positions": lambda volume: F.max_pool3d(volume, 2, return_mask=True),
    "nms": lambda u: V.nms(boxes_from(u)[0], 0.6),
    "multiclass_nms": lambda u: [*detections(u, 0.1, 5, 7, 0.6, True, 1.0, 1), *detections(u, 0.0, -1, -1, 0.5, False, 1.0, -1), *detections(u, 0.0, -1, -1, 0.9, True, 0.9, -1)],
    "matrix_nms": lambda u: [*lowered(u, 0.1, 0.05, 8, 9), *lowered(u, 0.0, 0.2, -1, -1, True, 1.5, -1, False), *lowered(u, -2.0, 0.01, -1, 30, False, 2.0, 2, False, dtype="float64")],
    "yolo_box": lambda head, sizes: [*V.yolo_box(head, sizes, [10, 13, 60, 30], 3, 0.4, 32), *V.yolo_box(head, sizes, [10, 13, 60, 30], 2, 0.5, 8, False, None, 1.2, True, 0.3), *V.yolo_box(head.astype("float64"), sizes, [90, 70], 11, 0.0, 16)],
    "prior_box": lambda image, photo: [*V.prior_box(image, photo, [8.0]), *V.prior_box(image, photo, [8.0, 20.0], [16.0, 40.0], [2.0, 0.5, 1.0, 3.0], flip=True, clip=True), *V.prior_box(photo.astype("float64")[..., :3, :2], image.astype("float64"), [4.0], [9.0], [2.0, 0.5], [0.1, 0.2, 0.3, 0.4], steps=[3.0, 5.0], offset=0.2, min_max_aspect_ratios_order=True), *V.prior_box(image, photo, [8.0], steps=[3.0, 0.0])],
    "box_coder": lambda u, x, a: [V.box_coder(boxes_from(u)[0, :4], spread, target, how, normalized, axis) for spread in (a[:, :4], [0.1, 0.2, 0.3, 0.4]) for target, how, normalized, axis in ((boxes_from(u)[1], "encode_center_size", False, 0), (x[..., :4], "decode_center_size", True, 0), (x[..., :4].transpose([1, 0, 2]), "decode_center_size", False, 1))],
    "nll_loss": lambda x, j, u: [F.nll_loss(x[..., None], j[:, 0, :, None]), F.nll_loss(x[0], j[0, :, 0], u[0, 0], 2), F.nll_loss(x[..., None], j[:, 0, :, None], u[0, :, 0], 1, "none"), F.nll_loss(x[0], j[0, :, 0] * 0, None, 0), F.nll_loss(x[0], j[0, :, 0], reduction="sum")],
    "deformable_conv": deformed,
    "unique_consecutive": lambda bits, halves: [P.unique_consecutive(P.concat([halves[0, 0], halves.sqrt().flatten()])), *P.unique_consecutive(bits, True, True), *P.unique_consecutive(bits, True, True, -1, "int32"), *P.unique_consecutive(bits[..., :1], False, True, 0), *P.unique_consecutive(bits[..., :1].astype("float64"), True, False, 1)],
    "viterbi": lambda emissions, a, lengths: [P.text.viterbi_decode(emissions.astype(dtype), P.concat([a, a[:2] ** 2]).astype(dtype), ends, tagged) for dtype, ends, tagged in (("float32", lengths, True), ("float32", lengths * 2 + 1, False), ("float64", lengths * P.arange(P.shape(lengths)[0]) + lengths // 4, True))],
    "cross_entropy": losses,
    "inverse": lambda matrices, a: [P.inverse(matrices.astype("float64")), P.linalg.inv(a[:, :4]), P.inverse(a[:1, :1]), P.inverse(P.eye(4).flip(0) * a[:, :1])],
    "median": lambda x, i, s, image: [P.median(x), P.median(x, keepdim=True), P.median(image, 2), *P.median(image, -1, True, "min"), P.median(i, 1), P.median(i, mode="min"), P.median((x + 1.5).log(), 1), *P.median((x + 1.5).log(), 2, mode="min"), P.median(s), P.median(x.astype("float64"), 0, True)],
    "nanmedian": lambda x, i: [P.nanmedian(x.log()), P.nanmedian(x.log(), [0, -1], True), *P.nanmedian(x.log(), 0, mode="min"), P.nanmedian(i, 1), *C.nanmedian(x.log(), [1], True, "avg")],
    "cummax": lambda x, i32, halves, s: [*P.cummax(x), *P.cummax(i32, 0, "int32"), *P.cummax(halves, -1), *P.cummin(halves, 1), *P.cummin((x + 1).log(), 2), *P.cummax(s, 0)],
    "draws": draws,
    "distributions": lambda x: [P.distribution.Categorical(x[0].abs()).sample([3]) // 6, P.distribution.Normal(x, x.abs()).sample([2]) * 0, (P.distribution.Uniform(x, x + 0.5).sample([2]) - x + 0.25).floor()],
    "draws_in_a_loop": draws_in_a_loop,
    "thresholds": lambda halves: [f(y, 0.5) for f in (F.hardshrink, F.softshrink, F.thresholded_relu) for y in (halves, halves.sqrt(), halves.astype("float64"))],
    "cropping_pads": lambda image, k: [F.pad(image, widths, mode, 0.5) for mode in ("constant", "reflect", "replicate", "circular") for widths in ([-5, 4, 3, -7], P.stack([-k, k + 3, k, -k]).astype("int32"))],
    "integer_powers": lambda i, j: [P.pow(i, 2.7), P.pow(i, 0.5), P.pow(i, -j), P.pow(i.astype("int32"), 3.2), P.round(i * 7, -1)],
    "integer_means": lambda i, j: [*(P.put_along_axis(i, j, i.flip(2), 1, "mean", own) for own in (True, False)), i.mean(1)],
    "unread_terms": lambda a, x: [P.addmm(a[:, :4].log(), a, a.T, 0.0, 2.0), P.addmm(a[:1, :4], a.log(), a.T, 2.0, 0.0), P.baddbmm(x.log(), x[:, :, :4], x, 0.0, 1.0)],
    "in_place": in_place,
    "counter_changes_rank": counter_changes_rank,
    "adaptive_pool": lambda image: [F.adaptive_avg_pool2d(image, 1), F.adaptive_avg_pool2d(image, [4, 5]), F.adaptive_max_pool2d(image, [3, 2])],
    "other_pools": lambda x, last, volume: [F.max_pool1d(x, 2), F.avg_pool1d(x, 3, 1, 1), F.adaptive_avg_pool1d(x, 4), F.max_pool2d(last, 2, data_format="NHWC"), F.avg_pool3d(volume, 2), F.max_pool3d(volume, 3, 2, 1), F.adaptive_avg_pool3d(volume, 2)],
    "deconv_size": lambda square: F.conv2d_transpose(square, square[0, :, None, :3, :3], stride=2, output_size=[18, 17]),
    "nearest": resized("nearest"),
    "bilinear": resized("bilinear"),
    "bilinear_origin": resized("bilinear", align_mode=1),
    "bilinear_corners": resized("bilinear", align_corners=True),
    "bicubic": resized("bicubic"),
    "bicubic_corners": resized("bicubic", align_corners=True),
    "other_resizes": lambda x, last, volume, k: [F.interpolate(x, [9], mode="linear", data_format="NCW"), F.interpolate(last, [k, 5], mode="bilinear", data_format="NHWC"), F.interpolate(last, P.shape(x)[1:], data_format="NHWC"), F.interpolate(volume, scale_factor=1.5, mode="trilinear", data_format="NCDHW")],
    "shuffles": lambda square: [F.pixel_shuffle(square, 2), F.pixel_unshuffle(square, 2), F.channel_shuffle(square, 2), F.pixel_shuffle(square, 2, "NHWC"), F.unfold(square, [2, 3], 2, 1)],
    "grid_sample": lambda image, grid: [F.grid_sample(image, grid, mode, border, corners) for mode in ("bilinear", "nearest") for border in ("zeros", "border", "reflection") for corners in (False, True)],
    "scaled_attention": lambda square: [F.scaled_dot_product_attention(square, square, square, is_causal=causal, training=False) for causal in (False, True)],
    "halve_until_small": halve_until_small,
    "first_assigned_in_a_branch": first_assigned_in_a_branch,
    "written_in_a_loop": written_in_a_loop,
}
# fmt: on


class Traced(nn.Layer):
    """Paddle cannot parse a lambda's line of the table, but it traces a function whose source it does not find."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        function.__code__ = function.__code__.replace(co_filename="<table>")
        self.eval()

    def forward(self, inputs):
        return self.function(*inputs)


def seeded(layer, inputs):
    """Gives norm layers and biases values that show mistakes, and statistics that keep deep outputs of size 1."""
    for parameter in layer.parameters():
        if parameter.ndim == 1:
            parameter.set_value(parameter + P.uniform(parameter.shape, min=-0.2, max=0.2))
    norms = [part for part in layer.sublayers(True) if hasattr(part, "_variance")]
    for norm in norms:
        norm._momentum = 0.5
    for _ in range(4 if norms else 0):
        layer(*inputs)
    layer.eval()


def export(name, folder):
    paddle.seed(0)
    rng = np.random.default_rng(0)
    if name in OPS:
        layer, names = OPS[name], list(inspect.signature(OPS[name]).parameters)
    else:
        make, listed = (MODELS | LAYERS)[name]
        layer, names = make(), listed.split()
    sets = [
        {key: np.asarray(INPUTS[key][0](rng, [at.get(n, n) for n in INPUTS[key][1]])) for key in names} for at in SIZES
    ]
    folder.mkdir(parents=True, exist_ok=True)
    with paddle.no_grad():
        if name not in OPS:
            seeded(layer, [P.to_tensor(x) for x in sets[1].values()])
        for k, inputs in enumerate(sets):
            outputs = paddle.utils.flatten(layer(*map(P.to_tensor, inputs.values())))
            np.savez(folder / f"inputs_{k}.npz", **inputs)
            np.savez(folder / f"expected_{k}.npz", **{f"out{i}": x.numpy() for i, x in enumerate(outputs)})
    shapes = {key: [-1 if isinstance(n, str) else n for n in INPUTS[key][1]] for key in names}
    specs = [paddle.static.InputSpec(shapes[key], str(sets[0][key].dtype), key) for key in names]
    if getattr(layer, "__name__", "") == "<lambda>":
        layer, specs = Traced(layer), [specs]
    paddle.jit.save(paddle.jit.to_static(layer, specs, full_graph=True), str(folder / "model"))


def main(root, *names):
    groups = {"models": MODELS, "layers": LAYERS, "ops": OPS}
    for name in (case for each in names or groups for case in groups.get(each, [each])):
        shutil.rmtree(Path(root, name), ignore_errors=True)
        try:
            export(name, Path(root, name))
        except Exception as error:  # an older Paddle may lack a function; the test reports it
            Path(root, name).mkdir(parents=True, exist_ok=True)
            Path(root, name, "not_exported.txt").write_text(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
