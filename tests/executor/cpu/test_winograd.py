"""Convolutions of 3 x 3 taps by Winograd's method, beside sums in float64 and beside the direct form."""

import numpy as np
import pytest
from support import checked

import pir
from pir.base.dtypes import named
from pir.executor.compile.cpu.llvm import objects
from pir.executor.compile.cpu.products import winograd
from pir.executor.compile.cpu.products.tiles import storage_of
from pir.executor.compile.cpu.target import compiling_for
from pir.executor.targets import CpuTarget

PADS = (1, 1, 1, 1)


def reference(x, w, pads=PADS):
    x = np.pad(x.astype("d"), [(0, 0), (0, 0), pads[::2], pads[1::2]])
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
    with np.errstate(invalid="ignore"):
        return np.einsum("ncyxij,fcij->nfyx", windows, w.astype("d"))


def layer(w, pads=PADS):
    b = pir.Builder()
    x = b.input("x", "float32", [None, w.shape[1], None, None])
    return b.build(b.conv(x, b.weight("w", w).astype("float32"), pads=pads))


def whole_numbers(rng, *shape):
    """Both forms sum these exactly."""
    return rng.integers(-8, 9, shape).astype("f")


@pytest.mark.parametrize(
    ("channels", "filters", "pads", "dtype"),
    [(32, 32, PADS, "float32"), (133, 75, (0, 3, 2, 0), "float32"), (40, 48, (0, 0, 0, 0), "bfloat16")],
)
def test_each_size_of_image(channels, filters, pads, dtype):
    rng = np.random.default_rng(0)
    w = whole_numbers(rng, filters, channels, 3, 3).astype(named(dtype))
    exe = checked(layer(w, pads))
    for batch, height, width in [(1, 12, 12), (2, 13, 15), (1, 12, 131), (0, 14, 14), (1, 5, 14)]:
        x = whole_numbers(rng, batch, channels, height, width)
        np.testing.assert_array_equal(exe.run({"x": x})[0], reference(x, w, pads))


def test_filters_that_are_an_input_and_an_epilogue_that_reads_the_image():
    b, rng = pir.Builder(), np.random.default_rng(1)
    x, w = b.input("x", "float32", [2, 13, 11, 36]), b.input("w", "float32", [36, 36, 3, 3])
    image = b.transpose(x + 1, [0, 3, 1, 2])
    exe = checked(b.build(b.maximum(b.conv(image, w, pads=PADS) + image, 0)))
    x, w = whole_numbers(rng, 2, 13, 11, 36), whole_numbers(rng, 36, 36, 3, 3)
    image = (x + 1).transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(exe.run({"x": x, "w": w})[0], np.maximum(reference(image, w) + image, 0))


def test_it_is_about_as_accurate_as_the_direct_form(monkeypatch):
    monkeypatch.setenv("PIR_CACHE_DIR", "")
    rng = np.random.default_rng(2)
    x, w = abs(rng.normal(size=(1, 256, 14, 14))).astype("f"), rng.normal(size=(32, 256, 3, 3)).astype("f")
    exact, (found,) = reference(x, w), checked(layer(w)).run({"x": x})
    monkeypatch.setattr(winograd, "LEAST_SIDE", 1000)
    (direct,) = checked(layer(w)).run({"x": x})
    assert (found != direct).any()
    assert np.linalg.norm(found - exact) < 2 * np.linalg.norm(direct - exact)


def test_infinities_and_nans_are_those_of_the_direct_form():
    rng = np.random.default_rng(3)
    x, w = whole_numbers(rng, 2, 140, 13, 13), whole_numbers(rng, 40, 140, 3, 3)
    x[0, 0, 0, 0], x[0, 139, 5, 6], x[0, 7, 6, 7], x[1, 70, 12, 11] = np.inf, -np.inf, np.inf, np.nan
    w[3, 2, 0, 1], w[39, 9, 2, 2] = np.inf, np.nan
    exact = reference(x, w)
    assert all(np.any(test(exact[:, 0])) for test in (np.isposinf, np.isneginf, np.isnan, np.isfinite))
    np.testing.assert_array_equal(checked(layer(w)).run({"x": x})[0], exact)


def test_pixels_whose_sum_overflows_give_a_finite_result():
    x, w = np.full((1, 32, 12, 12), 2.0**127, "f"), np.full((32, 32, 3, 3), 2.0**-20, "f")
    np.testing.assert_array_equal(checked(layer(w)).run({"x": x})[0], reference(x, w))


def test_an_image_has_the_same_bits_in_any_batch_and_on_any_threads():
    rng = np.random.default_rng(4)
    x, program = rng.normal(size=(3, 48, 11, 14)).astype("f"), layer(rng.normal(size=(80, 48, 3, 3)).astype("f"))
    x[0, 0, 10, 13] = np.inf
    (alone,) = pir.compile(program, threads=1).run({"x": x[1:2]})
    np.testing.assert_array_equal(pir.compile(program, threads=8).run({"x": x})[0][1:2], alone)


@pytest.mark.parametrize(
    "chosen", [CpuTarget("linux", "aarch64"), CpuTarget("linux", "x86_64", frozenset({"avx512f"}))], ids=lambda x: x[1]
)
def test_it_compiles_for_other_vectors(chosen):
    with compiling_for(chosen):
        text = winograd.text(storage_of(np.dtype("float32"), np.dtype("float16")), chosen)
        assembly = objects.translate(objects.job_for(text, True), assembly=True).decode()
    assert ("vfmadd" if chosen.is_x86 else "fmla") in assembly
