"""The attention op: its definition and its two kernels, against float64 arithmetic."""

import os
import subprocess
import sys

import numpy as np
import pytest
from support import assert_matches, checked, run

import pir
from pir.base.dtypes import named
from pir.compose.attention import attend, attention
from pir.dialects.attention import AttentionOp
from pir.errors import PirError
from pir.executor.runtime.cpu.host import host

CLOSE = {"rtol": 1e-5, "atol": 1e-5}
LENGTHS = [(1, 1), (1, 16), (1, 37), (2, 64), (1, 700), (5, 3), (17, 65), (70, 130), (0, 4), (3, 0)]
"""Queries and keys on both sides of each vector, tile, block and part."""


def reference(q, k, v, mask=None, causal=False, offset=0, lengths=None, window=(None, None), softcap=0):
    dtype, (q, k, v) = q.dtype, (x.astype(float) for x in (q, k, v))
    k, v = (x.repeat(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) / q.shape[3] ** 0.5
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask.astype(float)
    keys, (before, after) = np.arange(k.shape[2]), window
    ahead = keys - np.arange(q.shape[2])[:, None] - np.reshape(offset, (-1, 1, 1, 1))
    seen = (ahead >= -(np.inf if before is None else before)) & (ahead <= (np.inf if after is None else after))
    seen = (
        seen
        & ((ahead <= 0) | (not causal))
        & (keys < np.reshape(np.inf if lengths is None else lengths, (-1, 1, 1, 1)))
    )
    scores = np.where(seen, scores, -np.inf)
    weights = np.exp(scores - scores.max(3, keepdims=True, initial=-1e300))
    return (weights / np.maximum(weights.sum(3, keepdims=True), 1e-300) @ v).astype(dtype)


def operands(queries, keys, heads=6, groups=2, size=32, value_size=16, dtype="float32", batch=2):
    rng = np.random.default_rng([queries, keys])
    shapes = {"q": (heads, queries, size), "k": (groups, keys, size), "v": (groups, keys, value_size)}
    return {name: rng.standard_normal((batch, *shape)).astype(dtype) for name, shape in shapes.items()}


def program(example, static=True, **options):
    """With `static`, the heads and their sizes are known."""
    b = pir.Builder()
    shapes = {name: [None] * x.ndim for name, x in example.items()}
    shapes |= {name: [None, x.shape[1], None, x.shape[3]] for name, x in example.items() if static and name in "qkv"}
    return b.build(
        attention(b, **{name: b.input(name, x.dtype, shapes[name]) for name, x in example.items()}, **options)
    )


@pytest.mark.parametrize("level", [0, 2])
def test_bounds_and_softcap_at_every_length(level):
    options = {"causal": True, "window": (300, None), "softcap": 3.0}
    rows = {"offset": np.int64([0, 0]), "lengths": np.int64([0, 0])}
    exe = checked(program(operands(1, 1) | rows, **options), level, threads=1)
    for queries, keys in LENGTHS:
        for offset, lengths in (([keys - queries, keys // 2], [keys, keys - 2]), ([-2, keys + 290], [keys + 5, keys])):
            data = operands(queries, keys) | {"offset": np.int64(offset), "lengths": np.int64(lengths)}
            assert_matches(exe.run(data), [reference(**data, **options)], **CLOSE)


@pytest.mark.parametrize("dtype", [bool, "float32"])
def test_masks_of_every_shape_with_dynamic_heads(dtype):
    rng = np.random.default_rng(0)
    exe = checked(program(operands(1, 1) | {"mask": np.zeros((1, 1, 1, 1), dtype)}, static=False), threads=1)
    for queries, keys in LENGTHS:
        for sizes in ({}, {"heads": 2, "size": 21, "value_size": 35}):
            data = operands(queries, keys, **sizes)
            shapes = [(2, 1, 1, keys), (1, data["q"].shape[1], queries, keys), (2, 1, queries, 1)]
            causal = np.tri(queries, keys, dtype=bool)[None, None]
            for seen in (*(rng.random(shape) < 0.7 for shape in shapes), causal, ~causal):
                bias = 0 if seen is causal else rng.standard_normal(seen.shape)
                data["mask"] = seen if dtype is bool else np.where(seen, bias, -np.inf).astype(dtype)
                assert_matches(exe.run(data), [reference(**data)], **CLOSE)


def test_a_finite_mask_hides_a_block_only_if_no_score_can_overcome_it():
    data = operands(20, 200) | {"mask": np.zeros((1, 1, 20, 200), "float32")}
    exe = checked(program(data, static=False), threads=1)
    data["mask"][..., 64:] = -10000
    assert_matches(exe.run(data), [reference(**data)], **CLOSE)
    data["k"][:, :, 150] *= 30000
    assert_matches(exe.run(data), [reference(**data)], **CLOSE)
    data["mask"][..., 3, :] = np.finfo("float32").min  # it absorbs the scores, so this row takes the mean
    assert_matches(exe.run(data)[0][:, ::3, 3], data["v"].mean(2), **CLOSE)


def test_the_unused_part_of_a_cache_may_hold_anything(level):
    options = {"causal": True, "window": (20, None)}
    rows = {"offset": np.int64([0, 0]), "lengths": np.int64([0, 0])}
    built = program(operands(1, 1) | rows, **options)
    exe, slopes = checked(built, level, threads=1), checked(pir.grad(built, ["q", "k", "v"]), level, threads=1)
    for queries in (1, 40):  # the second row's last queries are padding, and see nothing
        clean = operands(queries, 130) | {"offset": np.int64([60, 30]), "lengths": np.int64([60 + queries, 31])}
        dirty = clean | {name: clean[name].copy() for name in "kv"}
        for x in (dirty["k"], dirty["v"]):
            x[0, :, :40], x[0, :, 60 + queries :], x[1, :, 31:] = np.inf, np.nan, np.nan
        assert_matches(exe.run(dirty), [reference(**clean, **options)], **CLOSE)
        assert_matches(slopes.run(dirty), slopes.run(clean), **CLOSE)


@pytest.mark.parametrize("hidden", [False, -np.inf, -1e30])
def test_a_mask_hides_no_nan_from_any_kernel(hidden):
    seen = np.arange(200) < 64
    mask = seen if hidden is False else np.where(seen, 0, hidden).astype("float32")
    built = program(operands(1, 1) | {"mask": mask})
    exe, definition = checked(built, threads=1), checked(built, 0)
    for queries in (1, 20):
        data = operands(queries, 200) | {"mask": mask}
        data["v"][0, 0, 150, 3], data["k"][1, 1, 150, 3] = np.inf, np.nan
        assert_matches(exe.run(data), definition.run(data), **CLOSE)


def test_tiny_weights_count():
    exe = checked(program(operands(1, 1) | {"mask": np.zeros(1, "float32")}), threads=1)
    for queries in (1, 20):
        data = operands(queries, 200) | {"mask": np.linspace(0, -199, 200, dtype="float32")}
        data["q"][:] = 0
        data["v"][:] = np.eye(200, dtype="float32")[:, 6::6][:, :16]
        assert_matches(exe.run(data), [reference(**data)], rtol=1e-5, atol=2e-45)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_dtypes(dtype):
    dtype = named(dtype)
    exe = checked(program(operands(1, 1, dtype=dtype) | {"mask": np.zeros((1, 1), dtype)}), threads=1)
    for queries, keys in ((1, 70), (20, 70)):
        data = operands(queries, keys, dtype=dtype) | {"mask": np.tri(queries, keys, 40).astype(dtype)}
        assert_matches(exe.run(data), [reference(**data)])


@pytest.mark.parametrize("guard", ["empty", "nan", "none"])
def test_guards_for_rows_that_have_no_softmax(guard):
    b = pir.Builder()
    q, k, v = (b.input(name, "float32", [2, 1, None, 16]) for name in "qkv")
    mask = b.input("mask", "float32", [2, 1, 1, None])
    guarded = b.build(b.emit(AttentionOp, q, k, v, np.float32(1), 0, 1000, mask, guard=guard))
    executables = [checked(guarded, level, threads=1) for level in (0, 2)]
    for queries in (1, 20):
        data = operands(queries, 100, 1, 1, 16) | {"mask": np.zeros((2, 1, 1, 100), "float32")}
        data["mask"][0], data["k"][1, 0, 70, 3] = -np.inf, np.nan
        expected = np.float32([np.nan if guard == "none" else 0, 0 if guard == "nan" else np.nan])
        for exe in executables:
            assert_matches(exe.run(data), [np.broadcast_to(expected[:, None, None, None], (2, 1, queries, 16))])


@pytest.mark.parametrize("queries", [1, 600])
def test_views_are_read_in_place_in_linear_memory(queries):
    b, keys = pir.Builder(), 2000
    x = b.input("x", "float32", [1, None, 8 * 16])
    heads = x.reshape(1, -1, 8, 16).transpose(0, 2, 1, 3)
    out = attention(b, heads[:, :4, :queries], heads[:, 4:6], heads[:, 6:, ::-1])
    exe = checked(b.build(out.transpose(0, 2, 1, 3).reshape(1, -1, 64).sum(2)), threads=1)
    x = np.random.default_rng(0).standard_normal((1, keys, 128), "float32")
    heads = x.reshape(1, -1, 8, 16).transpose(0, 2, 1, 3)
    expected = reference(heads[:, :4, :queries], heads[:, 4:6], heads[:, 6:, ::-1]).sum((1, 3))
    assert_matches(exe.run({"x": x}), [expected], **CLOSE)
    assert exe.memory_stats().peak_bytes < queries * 64 * 4 + (48 << 10)  # the result, and scratch


def test_float32_queries_over_a_float16_cache(level):
    b, data = pir.Builder(), operands(2, 40, dtype="float16") | {"q": operands(2, 40)["q"]}
    out = attend(b, *(b.input(name, x.dtype, [None, x.shape[1], None, x.shape[3]]) for name, x in data.items()))
    assert_matches(run(b.build(out), data, level, threads=1), [reference(**data)], **CLOSE)


@pytest.mark.parametrize("options", [{}, {"causal": True, "offset": 62}])
def test_a_few_queries_of_one_head_are_read_as_a_group(options):
    b, data = pir.Builder(), operands(6, 70, heads=1, groups=1)
    data["mask"] = np.random.default_rng(0).random((2, 1, 6, 70)) < 0.8
    built = b.build(attention(b, **{name: b.input(name, x.dtype, x.shape) for name, x in data.items()}, **options))
    assert_matches(run(built, data, threads=1), [reference(**data, **options)], **CLOSE)


@pytest.mark.skipif(not host().converts_float16, reason="float16 is not native here")
def test_a_slice_of_a_float16_cache_is_not_copied():
    def decode(q, count):
        cache, total = np.zeros((8, 2, 2, 4096, 32), np.float16), np.zeros_like(q)
        for end in range(4000, 4000 + count):
            cache[0, :, :, end] = q[:, 0]
            keys, values = cache[0, 0, :, : end + 1], cache[0, 1, :, : end + 1]
            doubled = q + total  # an allocation while the slices are live
            total = total + pir.functions.attention(doubled, keys, values, causal=True, window=90, softcap=2.0)
        return total

    q, compiled = operands(1, 1, heads=2)["q"][0], pir.jit(decode, threads=1)
    assert_matches(compiled(q, 3), decode(q, 3), **CLOSE)
    assert compiled.executables[0].memory_stats().peak_bytes < 8 * 2 * 2 * 4096 * 32 * 2 + (300 << 10)


def test_a_window_needs_causal_attention():
    def attend_within(x):
        return pir.functions.attention(x, x, x, window=2)

    for function in (attend_within, pir.jit(attend_within)):
        with pytest.raises(PirError, match="a window needs causal=True"):
            function(np.ones((3, 4)))


def test_keys_whose_elements_are_not_adjacent():
    b, data = pir.Builder(), operands(1, 40)
    q, k, v = (b.input(name, "float32", [None] * 4).mT for name in "qkv")
    actual = run(b.build(attention(b, q, k, v)), {name: x.swapaxes(2, 3) for name, x in data.items()}, threads=1)
    assert_matches(actual, [reference(**data)], **CLOSE)


def test_axes_before_the_heads_broadcast():
    b, data = pir.Builder(), operands(3, 5, batch=6)
    data |= {"k": data["k"][:3], "v": data["v"][:3], "lengths": np.int64([[5], [2]])}
    inputs = {name: b.input(name, x.dtype, [None] * x.ndim) for name, x in data.items()}
    out = attention(b, **inputs | {"q": inputs["q"].reshape(2, 3, 6, 3, 32)})
    expected = reference(data["q"], *(np.tile(data[name], (2, 1, 1, 1)) for name in "kv"), lengths=[5] * 3 + [2] * 3)
    assert_matches(run(b.build(out), data, 0), [expected.reshape(2, 3, 6, 3, 16)], **CLOSE)


@pytest.mark.parametrize(
    ("dtype", "heads", "options"),
    [("float32", 6, {}), ("float32", 2, {"window": (70, None), "softcap": 3.0}), ("float64", 8, {})],
)
def test_a_query_has_the_same_bits_in_any_company(dtype, heads, options):
    whole = operands(200, 200, heads, dtype=dtype) | {"offset": np.int64([0, 0])}
    exe = checked(program(whole, causal=True, **options), threads=2)
    (expected,) = exe.run(whole)
    alone = [(i, i + 1) for i in range(200)]
    for start, stop in [*alone, (0, 5), (62, 64), (63, 65), (60, 131), (129, 200)]:
        part = {name: whole[name][1:, :, :stop] for name in "kv"}
        (found,) = exe.run(part | {"q": whole["q"][1:, :, start:stop], "offset": np.int64([start])})
        assert found.tobytes() == expected[1:, :, start:stop].tobytes(), (start, stop)


@pytest.mark.parametrize("hidden", [False, -np.inf, -1e9])
def test_keys_that_a_mask_hides_change_no_bit(hidden):
    seen = np.tri(150, dtype=bool)[None, None]
    whole = operands(150, 150) | {"mask": seen if hidden is False else np.where(seen, 0, hidden).astype("float32")}
    exe = checked(program(whole), threads=1)
    (expected,) = exe.run(whole)
    for i in range(0, 150, 7):
        for keys in (i + 1, 150):
            part = {"q": whole["q"][:, :, i : i + 1], "mask": whole["mask"][:, :, i : i + 1, :keys]}
            (found,) = exe.run(part | {name: whole[name][:, :, :keys] for name in "kv"})
            assert found.tobytes() == expected[:, :, i : i + 1].tobytes(), (i, keys)


def test_results_do_not_depend_on_the_threads():
    causal = program(operands(1, 1), causal=True, offset=500)
    one, three = (checked(causal, threads=threads) for threads in (1, 3))
    for data in (operands(1, 700), operands(70, 600)):
        assert_matches(three.run(data), one.run(data), rtol=0, atol=0)


@pytest.mark.parametrize(
    "shapes",
    [
        [(1, 3, 2, 4), (1, 2, 5, 4), (1, 2, 5, 4)],
        [(1, 2, 2, 4), (1, 2, 5, 3), (1, 2, 5, 4)],
        [(1, 2, 2, 4), (1, 2, 5, 4), (1, 2, 6, 4)],
    ],
)
def test_shapes_that_do_not_fit_are_refused_in_the_run(shapes, level):
    data = {name: np.zeros(shape, "float32") for name, shape in zip("qkv", shapes, strict=True)}
    with pytest.raises(PirError, match="do not fit together"):
        run(program(data, static=False), data, level, threads=1)


@pytest.mark.skipif("avx512f" not in host().features, reason="needs a CPU with AVX-512, to turn it off")
@pytest.mark.skipif(not os.environ.get("PIR_TEST_MODELS"), reason="slow: set PIR_TEST_MODELS=1")
@pytest.mark.parametrize("features", ["-avx512", "-avx,-fma,-f16c"])
def test_narrower_vectors(features):
    command = [sys.executable, "-m", "pytest", __file__, "-q", "-k", "not narrower and not memory"]
    done = subprocess.run(command, env=os.environ | {"PIR_CPU_FEATURES": features}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
