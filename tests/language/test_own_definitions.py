"""A decoder that is written with no thought for pir gets the same kernels as the example's, and copies no cache."""

import runpy

import numpy as np
import pytest
from language_support import tiny_llama
from support import ROOT

import pir

checkpoints = pytest.importorskip("language.checkpoints")
DEFINITIONS = runpy.run_path(str(ROOT / "benchmarks" / "own_definitions.py"))["DEFINITIONS"]


@pytest.mark.parametrize("name", DEFINITIONS)
def test_own_definition(name, tmp_path):
    path = tiny_llama(tmp_path / "m.gguf")
    m = checkpoints.from_gguf(path, pir.load_weights(path))
    m.weights.update({key: pir.quantise(x, "q8_0", exact=True) for key, x in m.weights.items() if x.ndim == 2})
    generate, prompt = DEFINITIONS[name](m), np.arange(5)
    exe = pir.compile(pir.jit(generate).program(prompt, 1), threads=1)
    tokens = list(exe.stream({"prompt": prompt, "count": 500}))
    assert tokens[:8] == list(generate(prompt, 8)) == list(DEFINITIONS["classes"](m)(prompt, 8))
    cache_bytes = 2 * 2 * 512 * 32 * 4
    assert exe.memory_stats().peak_bytes < 1.5 * cache_bytes  # one layer's repeated heads would take as much again
    kinds = {op.kind for op in exe.profile({"prompt": prompt, "count": 2}, repeat=1).ops}
    assert {"attention", "encoded_matmul"} <= kinds and not {"matmul", "decode"} & kinds


def test_activations_that_became_float64_do_not_decode_the_weight():
    rng = np.random.default_rng(0)
    w = pir.quantise(rng.normal(size=(512, 256)).astype(np.float32), "q8_0")

    def layer(x):
        return x / np.sqrt(x.shape[-1]) @ w.T

    x, compiled = rng.normal(size=(4, 256)) * [[1], [1e200], [1e-200], [0]], pir.jit(layer, threads=1)
    found, expected = compiled(x), layer(x)
    assert found.dtype == np.float64 and (abs(found - expected) <= 0.02 * abs(expected).max(1, keepdims=True)).all()
    assert compiled.executables[0].memory_stats().peak_bytes < w.nbytes
    slope = pir.grad(lambda x: layer(x).sum())(x[:1])
    np.testing.assert_allclose(slope[0], np.asarray(w).sum(0) / 16, rtol=1e-4, atol=1e-4)
