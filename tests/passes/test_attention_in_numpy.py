"""Attention as it is spelled in NumPy becomes one op, which reads each group of keys and values once."""

import numpy as np
import pytest
from onnx_support import normal
from support import assert_matches, checked

import pir
from pir.dialects.attention import AttentionOp
from pir.dialects.control import terminator
from pir.dialects.program import Module
from pir.passes.attention import FuseAttentionPass


def softmax(s):
    e = np.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def attend(q, k, v):
    return softmax(q @ np.swapaxes(k, -1, -2) * 0.25) @ v


def expanded(x):
    batch, groups, keys, size = x.shape
    return np.broadcast_to(x[:, :, None], (batch, groups, 2, keys, size)).reshape(batch, 4, keys, size)


def by_einsum(q, k, v):
    scores = np.einsum("bhqd,bhkd->bhqk", q, k.repeat(2, 1)) / 4
    scores = np.where(np.arange(k.shape[2]) <= np.arange(q.shape[2])[:, None] + 3, scores, -np.inf)
    e = np.exp(scores - scores.max(-1)[..., None])
    return np.einsum("bhqk,bhkd->bhqd", e * (1 / e.sum(-1)[..., None]), v.repeat(2, 1))


def positions_first(x):
    return np.repeat(x.transpose(0, 2, 1, 3), 2, axis=2).transpose(0, 2, 1, 3)


def counted(q, k, v):
    count = q.shape[1] // k.shape[1]
    return attend(q, np.repeat(k, count, axis=1), np.repeat(v, count, axis=1))


def later(q, k):
    return np.triu(np.ones((q.shape[-2], k.shape[-2]), bool), 1)


def grouped_einsum(q, k, v):
    batch, heads, queries, size = q.shape
    grouped = q.reshape(batch, k.shape[1], -1, queries, size)
    scores = np.einsum("bkgqd,bktd->bkgqt", grouped, k) * size**-0.5
    return np.einsum("bkgqt,bktd->bkgqd", softmax(np.where(later(q, k), -np.inf, scores)), v)


def grouped_with_positions_first(q, k, v):
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    scores = np.einsum("btkgh,bskh->bkgts", q.reshape(2, -1, 2, 2, 16) / 4, k)
    return np.einsum("bkgts,bskh->btkgh", softmax(scores - 1e9 * np.float32(later(scores, v[:, :, 0]))), v)


def in_place(q, k, v):
    scores = q @ expanded(k).transpose(0, 1, 3, 2)
    scores /= np.sqrt(q.shape[-1])
    scores += np.triu(np.full(scores.shape[-2:], -np.inf, np.float32), 1)
    scores -= np.max(scores, axis=-1, keepdims=True)
    scores = np.exp(scores)
    scores /= np.sum(scores, axis=-1, keepdims=True)
    return scores @ expanded(v)


def divided_last(q, k, v):
    scores = q @ (expanded(k) / 4).mT
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers @ expanded(v) / powers.sum(-1, keepdims=True)


def promoted(q, k, v):
    return softmax(q @ expanded(k).mT / np.sqrt(q.shape[-1]) + later(q, k) * -1e10) @ expanded(v)


def one_query(q, k, v):
    scores = np.einsum("hd,htd->ht", q[0, :, 0], k[0].repeat(2, 0)) / 4
    return np.einsum(
        "ht,htd->hd", softmax(scores + q[1, :, 0, :1] * np.float32(np.arange(k.shape[2]))), v[0].repeat(2, 0)
    )


def if_several(apply):
    def function(q, k, v):
        scores, mask = q @ expanded(k).mT / 4, None
        if q.shape[2] > 1:
            mask = later(q, k)
        if mask is not None:
            scores = apply(scores, mask)
        return softmax(scores) @ expanded(v)

    return function


def added_in_place(scores, mask):
    scores += np.float32(-1e9) * mask
    return scores


IN_NUMPY = {
    "a mask is added if there is one": (2, if_several(lambda s, mask: np.float32(-1e9) * mask + s)),
    "or is added in place": (2, if_several(added_in_place)),
    "or is subtracted": (2, if_several(lambda s, mask: s - np.float32(1e9) * mask[None, None])),
    "or hides scores": (2, if_several(lambda s, mask: np.where(mask, -np.inf, s))),
    "or keeps them": (2, if_several(lambda s, mask: np.where(~mask, s, -1e9))),
    "one query": (2, one_query),
    "counted": (2, counted),
    "grouped einsum": (2, grouped_einsum),
    "grouped, with positions first": (2, grouped_with_positions_first),
    "in place": (2, in_place),
    "divided last": (2, divided_last),
    "promoted to float64": (2, promoted),
    "repeat": (2, lambda q, k, v: attend(q, np.repeat(k, 2, 1), np.repeat(v, 2, 1))),
    "expand": (2, lambda q, k, v: attend(q, expanded(k), expanded(v))),
    "no batch": (2, lambda q, k, v: attend(q[0], np.repeat(k[0], 2, 0), np.repeat(v[0], 2, 0))),
    "positions first": (2, lambda q, k, v: attend(q, positions_first(k), positions_first(v))),
    "sliced": (2, lambda q, k, v: attend(q, expanded(k)[:, :, 2:], expanded(v)[:, :, 2:] + 1)),
    "indexed": (2, lambda q, k, v: attend(q, k[:, np.arange(4) // 2], v[:, [0, 0, 1, 1]])),
    "einsum": (2, by_einsum),
    "axis of repeats": (1, lambda q, k, v: attend(q[0].reshape(2, 2, -1, 16), k[0][:, None], v[0][:, None])),
    "one op": (2, lambda q, k, v: pir.functions.attention(q, np.repeat(k, 2, 1), expanded(v))),
    "tiled": (4, lambda q, k, v: attend(q, np.tile(k, (1, 2, 1, 1)), np.tile(v, (1, 2, 1, 1)))),
    "other indices": (4, lambda q, k, v: attend(q, k[:, [0, 1, 1, 0]], v[:, [0, 1, 1, 0]])),
    "keys alone": (4, lambda q, k, v: attend(q, expanded(k), np.tile(v, (1, 2, 1, 1)))),
    "a shift for each head": (4, lambda q, k, v: attend(q, expanded(k), expanded(v) + q[:, :, :1])),
}


def fused(function, static):
    arrays = operands(3, 5)
    if static:
        b = pir.Builder()
        inputs = [b.input(name, "float32", [2, x.shape[1], None, 16]) for name, x in arrays.items()]
        program = b.build(pir.jit(function)(*inputs))
    else:
        program = pir.jit(function).program(**arrays)
    FuseAttentionPass()(module := Module.of(program))
    return module


def attention_in(module):
    return [op for op in module.body.walk() if isinstance(op, AttentionOp)]


def operands(queries, keys, groups=2):
    return {"q": normal(2, 4, queries, 16), "k": normal(2, groups, keys, 16), "v": normal(2, groups, keys, 16, seed=1)}


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("spelling", IN_NUMPY)
def test_each_group_is_read_once(spelling, static):
    groups, function = IN_NUMPY[spelling]
    module = fused(function, static)
    (op,) = attention_in(module)
    exe = checked(module.program(), 0)
    for feed in operands(1, 20), operands(4, 7):
        assert_matches(exe.run(feed), [function(**feed)], rtol=1e-5, atol=1e-5)
    if static or spelling != "indexed":  # only a known number of groups shows that the indices are a repeat
        terminator(module.body).operands = [op.k]
        (keys,) = checked(module.program(), 0).run(feed)
        assert keys.shape[1] == groups


@pytest.mark.parametrize("spelling", ["counted", "grouped einsum"])
def test_neither_the_keys_nor_the_scores_take_memory(spelling):
    _, function = IN_NUMPY[spelling]
    exe = checked(pir.jit(function).program(**operands(3, 5)), threads=1)
    for feed in operands(1, 2000), operands(20, 2000):
        assert_matches(exe.run(feed), [function(**feed)], rtol=1e-5, atol=1e-5)
    assert exe.memory_stats().peak_bytes < feed["k"].nbytes / 2


@pytest.mark.parametrize("spelling", ["repeat", "expand", "one op"])
def test_what_fails_in_numpy_still_fails(spelling):
    _, function = IN_NUMPY[spelling]
    exe = checked(fused(function, False).program(), 0)
    misfits = [operands(3, 5, groups=4), operands(3, 5) | {"v": normal(2, 1, 5, 16)}]
    for feed in misfits if spelling == "one op" else [*misfits, operands(3, 5, groups=1), operands(3, 0)]:
        with pytest.raises(pir.PirError):
            exe.run(feed)


@pytest.mark.parametrize(
    "weights",
    [
        lambda s: (e := np.exp(s - s.max(-1, keepdims=True))) / e.sum(-2, keepdims=True),
        lambda s: (e := np.exp(s - s.max(-2, keepdims=True))) / e.sum(-1, keepdims=True),
        lambda s: (e := np.exp(s - s.max(-1, keepdims=True))) / e.sum(-1)[:, None],
        lambda s: (e := np.exp(s - s.max(-1, keepdims=True))) * (2 / e.sum(-1, keepdims=True)),
        lambda s: np.exp(s - s.max(-1, keepdims=True)) / np.exp(s).sum(-1, keepdims=True),
    ],
)
def test_what_only_looks_like_a_softmax_stays(weights):
    b = pir.Builder()
    q, k, v = (b.input(name, "float32", [2, 4, 4]) for name in "qkv")
    FuseAttentionPass()(module := Module.of(b.build(weights(q @ k.mT) @ v)))
    assert not attention_in(module)
