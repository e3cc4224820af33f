"""`pir.quantise`, against the `gguf` package and llama.cpp's own errors."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import pir
from pir.errors import InputError

gguf = pytest.importorskip("gguf")

SMALL_BLOCKS = ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1"]
LLAMA_CPP_ERRORS = {
    "q4_k": 0.07115,
    "q5_k": 0.03606,
    "q6_k": 0.01782,
    "iq4_nl": 0.07616,
}
"""Of ggml_quantize_chunk on `normal()`, for the types that the `gguf` package cannot make."""
TYPES = [*SMALL_BLOCKS, *LLAMA_CPP_ERRORS]


def normal():
    return np.random.RandomState(0).standard_normal((32, 1024)).astype(np.float32)


def samples():
    rng, shape = np.random.default_rng(1), (16, 512)
    return {
        "normal": normal(),
        "heavy tails": rng.standard_t(3, shape),
        "positive": rng.uniform(1, 2, shape),
        "tiny": rng.normal(size=shape) * 1e-4,
        "sparse": rng.normal(size=shape) * (rng.random(shape) < 0.1),
    }


def error(blocks, name, weights):
    decoded = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[name.upper()])
    return np.sqrt(np.mean((decoded - weights) ** 2))


@pytest.mark.parametrize("sample", samples())
@pytest.mark.parametrize("name", SMALL_BLOCKS)
def test_the_error_is_no_more_than_that_of_the_gguf_package(name, sample):
    weights = samples()[sample].astype(np.float32)
    theirs = gguf.quants.quantize(weights, gguf.GGMLQuantizationType[name.upper()])
    assert error(pir.quantise(weights, name).blocks, name, weights) <= error(theirs, name, weights)


@pytest.mark.parametrize("name", LLAMA_CPP_ERRORS)
def test_the_error_is_no_more_than_that_of_llama_cpp(name):
    assert error(pir.quantise(normal(), name).blocks, name, normal()) <= LLAMA_CPP_ERRORS[name]


@pytest.mark.parametrize("name", TYPES)
def test_zeros_and_constants_survive(name):
    weights = np.array([[0], [0.5], [-3]], np.float32).repeat(256, 1)
    decoded = np.asarray(pir.quantise(weights, name))
    assert not decoded[0].any()
    np.testing.assert_allclose(decoded, weights, rtol=2e-3)


def test_any_real_array_gives_what_its_float32_copy_gives():
    weights = normal()[:8, :256].astype(ml_dtypes.bfloat16)
    wanted = pir.quantise(weights.astype(np.float32), "q5_k").blocks
    for same in (weights, weights.astype(np.float64), np.asfortranarray(weights), weights.tolist()):
        np.testing.assert_array_equal(pir.quantise(same, "Q5_K").blocks, wanted)
    np.testing.assert_array_equal(pir.quantise(weights.reshape(2, 4, 256), "q5_k").blocks.reshape(8, -1), wanted)
    assert pir.quantise(weights[:0], "q5_k").shape == (0, 256)


def test_a_quantised_array_is_quantised_again_only_to_another_type():
    q = pir.quantise(normal(), "q8_0")
    assert pir.quantise(q, "q8_0", exact=True).blocks is q.blocks
    np.testing.assert_array_equal(pir.quantise(q, "q4_0").blocks, pir.quantise(np.asarray(q), "q4_0").blocks)


def test_a_large_array_is_never_whole_in_float32():
    weights = np.ones((4096, 1024), np.float16)
    tracemalloc.start()
    q = pir.quantise(weights, "q4_0")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - q.nbytes < weights.size * 4 // 3


@pytest.mark.parametrize(
    ("weights", "name", "message"),
    [
        (np.ones((2, 64)), "q4_k", r"multiple of 256, found the shape \[2, 64\]; these types fit it: q8_0"),
        (np.ones((2, 33)), "q8_0", "no type fits it"),
        (np.ones((2, 256)), "q3_k", "no encoding named 'q3_k'"),
        (np.ones(32, complex), "q8_0", "real numbers, found complex128"),
        (1.0, "q8_0", "at least one axis"),
        (np.where(np.arange(64) == 37, np.nan, 1).reshape(2, 32), "q8_0", r"at \[1, 5\] is nan"),
        (np.where(np.arange(64) == 37, 1e9, 1).reshape(2, 32), "q4_1", r"at \[1, 5\] is 1e\+09, which is too large"),
    ],
)
def test_what_cannot_be_quantised_is_named(weights, name, message):
    with pytest.raises(InputError, match=message):
        pir.quantise(weights, name)
