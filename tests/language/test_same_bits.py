"""A sequence's logits have the same bits alone, in any batch, in any chunks, from a reused prefix, and on any threads."""

import dataclasses

import numpy as np
import pytest
from language_support import EXAMPLES

import pir
from pir.base.dtypes import named

model = pytest.importorskip("language.model", reason=f"{EXAMPLES} is missing")

LENGTH = 150


def random_model(kind, width=256, head_size=32, hidden=288, **settings):
    rng, heads, kv_heads = np.random.default_rng(0), 6, 2
    layer = {"attn_q": (heads * head_size, width), "attn_output": (width, heads * head_size)}
    layer |= {"attn_k": (kv_heads * head_size, width), "attn_v": (kv_heads * head_size, width)}
    layer |= {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    layer |= {"attn_norm": (width,), "ffn_norm": (width,), "attn_q_norm": (head_size,), "post_ffw_norm": (width,)}
    shapes = {f"blk.0.{name}": shape for name, shape in layer.items()} | {"token_embd": (203, width)}

    def weight(shape):
        if len(shape) == 1:
            return rng.normal(1, 0.2, shape).astype(np.float32)
        x = rng.normal(0, shape[1] ** -0.5, shape).astype(np.float32)
        if not kind.startswith("q"):
            return x.astype(named(kind))
        return pir.quantise(x, "q5_0" if shape[1] % 256 else kind)

    weights = {f"{name}.weight": weight(shape) for name, shape in (shapes | {"output_norm": (width,)}).items()}
    frequencies = dict.fromkeys([None, 70], np.float32(1e4 ** (-np.arange(0, head_size, 2) / head_size)))
    plain = model.Model(weights, heads, kv_heads, head_size, LENGTH, 1e-5, (None,), frequencies, False, head_size**-0.5)
    return dataclasses.replace(plain, **settings)


GEMMA = {"uses_gelu": True, "score_cap": 5.0, "logit_cap": 9.0, "windows": (70,)}
MODELS = {
    "float32": lambda: random_model("float32", width=300, head_size=20, hidden=1031),
    "bfloat16": lambda: random_model("bfloat16", **GEMMA),
    "q4_k": lambda: random_model("q4_k", pairs_are_neighbours=True),
}


@pytest.mark.parametrize("name", MODELS)
def test_logits_have_the_same_bits(name):
    m, sequences = MODELS[name](), np.random.default_rng(1).integers(0, 203, (8, LENGTH))

    def step(cache, tokens, spans):
        return model.logits(m, model.forward(m, cache, tokens, spans))

    built = pir.jit(step).program(model.new_cache(m, 1, 1), sequences[0], np.zeros((1, 3), np.int64))
    one, three = (pir.compile(built, written={"cache": "new_cache"}, threads=threads) for threads in (1, 3))

    def run(exe, cache, spans):
        tokens = np.concatenate([sequences[slot, start : start + length] for slot, start, length in spans])
        return exe.run({"cache": cache, "tokens": tokens, "spans": np.array(spans)})[0]

    def check(exe, cache, spans):
        wanted = np.concatenate([expected[slot][start : start + length] for slot, start, length in spans])
        assert np.isfinite(wanted).all()
        np.testing.assert_array_equal(run(exe, cache, spans).view(np.int32), wanted.view(np.int32), str(spans))

    expected = [run(one, model.new_cache(m, 8, LENGTH), [(slot, 0, LENGTH)]) for slot in range(8)]
    for exe in (one, three):
        cache = model.new_cache(m, 8, LENGTH + 7)
        for position in range(LENGTH):
            check(exe, cache, [(0, position, 1)])
        check(exe, cache, [(0, 67, 40)])  # from a prefix, with the later tokens still in the cache
        check(exe, cache, [(slot, 0, LENGTH) for slot in range(8)])
        rng, cache, done = np.random.default_rng(2), model.new_cache(m, 8, LENGTH), np.zeros(8, int)
        while len(unfinished := np.flatnonzero(done < LENGTH)):
            slots = rng.permutation(unfinished)[: rng.integers(1, 9)]
            lengths = np.minimum(rng.choice([1, 1, 1, 2, 3, 5, 13, 70], len(slots)), LENGTH - done[slots])
            check(exe, cache, [*zip(slots, done[slots], lengths, strict=True)])
            done[slots] += lengths


@pytest.mark.parametrize("width", [64, 200, 576])
def test_a_loop_that_is_compiled_for_one_row_has_the_bits_of_a_batch(width):
    rng = np.random.default_rng(0)
    gain, w = rng.normal(size=width).astype(np.float32), rng.normal(size=(40, width)).astype(np.float32)

    def layer(x):
        h = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-5) * gain
        centred = h - h.mean(-1, keepdims=True)
        e = np.exp(centred - centred.max(-1, keepdims=True))
        return (np.cos(h) + e / e.sum(-1, keepdims=True)) @ w.T

    def both(x):
        x, rows = x.reshape(len(x), width), np.zeros((len(x), 40), np.float32)
        for i in range(len(x)):
            rows[i] = layer(x[i][None])[0]
        return rows, layer(x)

    x = rng.normal(size=(30, width)).astype(np.float32)
    alone, together = pir.compile(pir.jit(both).program(x), threads=2).run({"x": x})
    np.testing.assert_array_equal(alone.view(np.int32), together.view(np.int32))
