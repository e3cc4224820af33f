"""Recognising attention that is spelled out, and computing only the rows of a product that are read."""

import os
import random
import warnings

import numpy as np
import pytest
from onnx_support import normal, session
from support import assert_matches, checked, run

import pir
from pir.dialects.attention import AttentionOp
from pir.dialects.nn import SoftmaxOp
from pir.dialects.program import Module
from pir.dialects.quantised import BlockMatMulOp, IntegerMatMulOp
from pir.dialects.types import tensor_type
from pir.passes.attention import FuseAttentionPass
from pir.passes.slice_products import PRODUCTS, SliceProductsPass

LOWEST = float(np.finfo("float32").min)
CLOSE = {"rtol": 1e-5, "atol": 1e-5}


def after(rewrite, program):
    module = Module.of(program)
    rewrite(module)
    return module


def found(module, kind):
    return [op for op in module.body.walk() if isinstance(op, kind)]


def spelled_out(seed):
    """4 heads of size 16, with one of each choice that exporters make. Gives the program and its number of groups."""
    choose, b = random.Random(seed).choice, pir.Builder()
    groups, merged, scaled = choose([1, 2, 4]), choose(["no", "no", "products", "all"]), choose(["q", "both", "scores"])
    q, k, v = (
        b.input(name, "float32", [None, heads, None, 16])
        for name, heads in zip("qkv", (4, groups, groups), strict=True)
    )
    seen, bias = b.input("seen", "bool", [None, 1, None, None]), b.input("bias", "float32", [4, None, None])
    (batch, _, queries, _), keys = b.dims(q), b.dim(k, 2)
    if groups == 2 or (groups == 1 and (merged != "no" or choose([False, True]))):
        k, v = (b.broadcast_to(x[:, :, None], [batch, groups, 4 // groups, keys, 16]) for x in (k, v))
        k, v = (x.reshape(batch, 4, keys, 16) for x in (k, v))
    if merged != "no":
        q, k, v = (b.broadcast_to(x, [batch, *b.dims(x)[1:]]).reshape(batch * 4, -1, 16) for x in (q, k, v))
    scores = (q * 0.25) @ k.mT if scaled == "q" else (q * 0.5) @ (k.mT * 0.5) if scaled == "both" else q @ k.mT / 4
    if merged == "products":
        scores = scores.reshape(batch, 4, queries, keys)
    elif merged == "all":
        seen = b.broadcast_to(seen, [batch, 4, queries, keys]).reshape(batch * 4, queries, keys)
        bias = bias[0]
    scores = choose([lambda: scores, lambda: b.tanh(scores / 2) * 2])()
    scores = choose(
        [
            lambda: scores,
            lambda: bias + scores,
            lambda: scores + b.where(seen, np.float32(0), choose([LOWEST, -np.inf])),
            lambda: b.where(seen, scores, choose([LOWEST, -np.inf, -3.0])),
            lambda: b.where(~seen, choose([LOWEST, -np.inf]), scores + bias),
            lambda: b.where(seen, scores, LOWEST) + bias,
        ]
    )()
    weights = b.softmax(scores.reshape(batch * 4, queries, keys) if merged == "products" else scores)
    weights = choose([weights, b.where(weights != weights, 0, weights)])
    return b.build(weights @ v, b.dim(weights, -1)), groups


def feed_for(groups, queries, keys, batch=2, mask_batch=2):
    seen = normal(mask_batch, 1, queries, keys) > -0.5
    seen[0, :, 0], seen[-1, :, :, 64:] = False, False
    k, v = (normal(batch, groups, keys, 16, seed=seed) for seed in range(2))
    return {"q": normal(batch, 4, queries, 16), "k": k, "v": v, "seen": seen, "bias": normal(4, queries, keys)}


@pytest.mark.parametrize("seed", range(32))
def test_every_spelling_keeps_its_results(seed):
    program, groups = spelled_out(seed)
    module = after(FuseAttentionPass(), program)
    (op,) = found(module, AttentionOp)
    assert not found(module, (SoftmaxOp, *PRODUCTS)) and tensor_type(op.k).shape[1] == groups
    plain, fused = checked(program, 0), checked(module.program(), 2 * (seed % 16 == 0), threads=1)
    for feed in (feed_for(groups, 1, 20), feed_for(groups, 18, 140, mask_batch=1)):
        assert_matches(fused.run(feed), plain.run(feed), **CLOSE)


@pytest.mark.parametrize("queries", [1, 18])
def test_fusing_keeps_a_nan_hidden_and_large_scores_finite(queries):
    b = pir.Builder()
    q, k, v = (b.input(name, "float32", [2, 4, None, 16]) for name in "qkv")
    seen, bias = b.input("seen", "bool", [2, 1, None, None]), b.input("bias", "float32", [4, None, None])
    program = b.build(b.softmax(b.where(seen, (q / 1024) @ k.mT, LOWEST) + bias) @ v)
    assert found(module := after(FuseAttentionPass(), program), AttentionOp)
    fused = [checked(program, threads=1), checked(module.program(), 0)]
    for size in 1, 1e19:
        feed = feed_for(4, queries, 20)
        feed["q"], feed["k"] = feed["q"] * size, feed["k"] * size
        feed["seen"][..., 3], feed["k"][:, :, 3] = False, np.nan
        assert np.isfinite(expected := run(program, feed, 0)).all()
        for exe in fused:
            assert_matches(exe.run(feed), expected, **CLOSE)


def test_extreme_scales_stay_where_they_are():
    b = pir.Builder()
    q, k, v = (b.input(name, "float32", [2, 4, 4]) for name in "qkv")
    assert not found(after(FuseAttentionPass(), b.build(b.softmax((q * 1e-25) @ (k.mT * 1e-25)) @ v)), AttentionOp)


def test_a_mask_may_stretch_any_axis_of_the_scores():
    b = pir.Builder()
    q, k, v, mask = (b.input(name, "float32", [None] * 4) for name in ("q", "k", "v", "mask"))
    program = b.build(b.softmax(q @ k.mT + mask) @ v)
    assert found(after(FuseAttentionPass(), program), AttentionOp)
    feed = {"q": normal(1, 1, 1, 4), "k": normal(1, 3, 1, 4), "v": normal(2, 1, 5, 4), "mask": normal(1, 3, 6, 5)}
    assert_matches(run(program, feed, threads=1), run(program, feed, 0), **CLOSE)


@pytest.mark.parametrize("case", ["weights are an output", "rows are regrouped", "another axis", "two finite masks"])
def test_what_is_not_attention_alone_stays(case):
    b = pir.Builder()
    q, k, v = (b.input(name, "float32", [2, 4, 4]) for name in "qkv")
    scores = q @ k.mT
    if case == "two finite masks":
        scores = b.where(q > 0, scores, -3.0) + v
    weights = b.softmax(
        scores.reshape(2, 16) if case == "rows are regrouped" else scores, -1 - (case == "another axis")
    )
    program = b.build(weights.reshape(2, 4, 4) @ v, *[weights] * (case == "weights are an output"))
    assert not found(after(FuseAttentionPass(), program), AttentionOp)


@pytest.mark.skipif(not os.environ.get("PIR_TEST_MODELS"), reason="slow: set PIR_TEST_MODELS=1")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_what_pytorch_exports(implementation, dynamo, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "attn_implementation": implementation}

    class Last(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads))

        def forward(self, ids, mask):
            return self.model(input_ids=ids, attention_mask=mask, use_cache=False).logits[:, -1]

    feed = {"ids": np.arange(14).reshape(2, 7), "mask": np.int64(np.arange(7) >= [[0], [2]])}
    axes = {name: {0: "batch", 1: "length"} for name in feed}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        examples, shapes = (
            tuple(map(torch.as_tensor, feed.values())),
            {"dynamic_shapes" if dynamo else "dynamic_axes": axes},
        )
        torch.onnx.export(
            Last().eval(), examples, path := tmp_path / "m.onnx", dynamo=dynamo, input_names=[*feed], **shapes
        )
    (op,) = found(after(FuseAttentionPass(), program := pir.load(path)), AttentionOp)
    assert tensor_type(op.k).shape[1] == 2
    assert_matches(run(program, feed, threads=1), session(path).run(None, feed))


def head(b, x, kind):
    """From 32 features to 24 logits."""
    if kind == "float":
        return x @ normal(32, 24) + normal(24)
    codes = np.random.default_rng(0).integers(0, 256, (24, 1, 32), "uint8")
    if kind == "block":
        return b.emit(BlockMatMulOp, x, codes[..., :16].copy(), normal(24, 1), np.uint8(8))
    step = abs(x).max() / 100  # every row decides it
    sums = b.emit(IntegerMatMulOp, (b.round(x / step) + 128).astype("uint8"), codes[:, 0].T.astype("int8"))
    return sums.astype("float32") * step


PARTS = {
    "last": lambda y, i: y[:, -1],
    "kept": lambda y, i: y[:, -1:].astype("float64"),
    "first row's last": lambda y, i: y[0][-1],
    "dynamic": lambda y, i: y[:, i, 3:],
    "measured": lambda y, i: y[:, y.builder.dim(y, 1) - 2 :: -3],
}


def decoder(kind, part, whole=False):
    b = pir.Builder()
    x, shift, i = (
        b.input("x", "float32", [None, None, 32]),
        b.input("shift", "float32", [None, 32]),
        b.input("i", "int64"),
    )
    hidden = x + shift
    logits = head(b, b.normalize(hidden + b.tanh(hidden @ normal(32, 32))), kind)
    return b.build(PARTS[part](b.check(logits, i < 100, "too far"), i), *[logits] * whole)


@pytest.mark.parametrize(
    ("kind", "part"), [*(("float", part) for part in PARTS), ("block", "last"), ("integer", "last")]
)
def test_only_the_rows_that_are_read_are_multiplied(kind, part):
    exe, plain = checked(program := decoder(kind, part), threads=1), checked(program, 0)
    for rows, shifts, i in ((7, 7, -1), (7, 1, 2), (1, 7, -7)):
        feed = {"x": normal(2, rows, 32), "shift": normal(shifts, 32), "i": np.int64(i)}
        assert_matches(exe.run(feed), plain.run(feed), rtol=1e-4, atol=1e-4 if kind != "integer" else 0.1)
    rows = [op.shapes[0][1] for op in exe.profile(feed).ops if "matmul" in op.kind]
    assert sorted(rows) == ([1, 7] if kind == "integer" else [2, 2] if part == "measured" else [1, 1])


@pytest.mark.parametrize("part", [lambda y: y[0, -1], lambda y: y[1][-1], lambda y: y[:, -1][0]])
def test_each_index_of_a_chain_moves_ahead(part):
    b, x, w = pir.Builder(), normal(2, 9, 8), normal(8, 4000)
    exe = checked(b.build(part(b.input("x", "float32", [None, None, 8]) @ w)), 1, threads=1)
    assert_matches(exe.run({"x": x}), [part(x @ w)])
    assert exe.memory_stats().peak_bytes < 1.5 * 4 * 4000


def test_a_product_that_is_needed_whole_stays_and_a_bad_index_is_refused():
    assert len(found(after(SliceProductsPass(), decoder("float", "last", whole=True)), PRODUCTS)) == 2
    feed = {"x": normal(2, 7, 32), "shift": normal(7, 32), "i": np.int64(7)}
    with pytest.raises(pir.PirError, match="out of range"):
        run(decoder("float", "dynamic"), feed, threads=1)
