"""Products of bytes with many rows are exact in each of the forms that an x86 CPU without VNNI takes."""

from pathlib import Path

import numpy as np
import pytest
from support import assert_matches, checked

import pir
from pir.dialects.quantised import IntegerConvOp, IntegerMatMulOp
from pir.executor.compile.cpu.llvm import objects
from pir.executor.compile.cpu.products import byte_tiles, gemm, tiles
from pir.executor.compile.cpu.products.byte_dots import has_pairs, has_vnni
from pir.executor.compile.cpu.target import compiling_for
from pir.executor.export.platforms import SUFFIXES, platform_for
from pir.executor.runtime.cpu import host

ALWAYS, NEVER = 1000, 0
TUNINGS = {
    "mixed": byte_tiles.TWO_MULTIPLIERS,
    "never widened": byte_tiles.ONE_MULTIPLIER._replace(most_multiplications=ALWAYS),
    "always widened": byte_tiles.ONE_MULTIPLIER._replace(most_multiplications=NEVER),
}
PAIRINGS = [("uint8", "int8"), ("int8", "uint8")]


@pytest.fixture(params=TUNINGS)
def tuning(request, monkeypatch):
    """These forms run on a CPU with VNNI too, though it would not choose them."""
    if not has_pairs():
        pytest.skip("it needs an x86 CPU with AVX2")
    monkeypatch.setenv("PIR_CACHE_DIR", "")
    monkeypatch.setattr(byte_tiles, "has_vnni", lambda: False)
    for name in ("ONE_MULTIPLIER", "TWO_MULTIPLIERS"):
        monkeypatch.setattr(byte_tiles, name, TUNINGS[request.param])


def as_bytes(numbers, dtype):
    """From numbers about 0."""
    return (np.clip(np.rint(numbers), -128, 127) + (128 if dtype == "uint8" else 0)).astype(dtype)


def activations(rng, shape, dtype):
    """The first rows have only the highest byte, only the lowest, and the two in turn."""
    x = rng.integers(-200, 200, shape)
    x[0], x[1], x[2, ::2], x[2, 1::2] = 127, -128, 127, -128
    return as_bytes(x, dtype)


def weights(rng, shape):
    """Numbers at and just past each bound of what is safe, and random ones from all small to all large."""
    for pattern in ([-128], [127], [32], [-32], [33], [-33], [64], [-64], [65, 64], [-65, -64], [127, -128], [-128, 0]):
        yield np.resize(pattern, shape[::-1]).T
    for spread in (8, 18, 22, 40, 200):
        yield rng.normal(0, spread, shape)
    yield rng.normal(0, 1, shape) * np.linspace(1, 90, shape[1])
    yield np.where(rng.random(shape) < 0.01, rng.choice([-128, 127], shape), rng.integers(-9, 9, shape))


def exact(x, w):
    return (x.astype("d") @ w.astype("d")).astype("int64").astype("int32")


@pytest.mark.parametrize(("left", "right"), PAIRINGS)
def test_sums_never_saturate(tuning, left, right):
    b, rng = pir.Builder(), np.random.default_rng(0)
    exe = checked(b.build(b.emit(IntegerMatMulOp, b.input("x", left, [None, None]), b.input("w", right, [None, None]))))
    for m, k, n in [(13, 1024, 70), (7, 4, 16), (14, 0, 3), (8, 130, 300), (200, 37, 33), (17, 1101, 90)]:
        x = activations(rng, (m, k), left)
        for numbers in weights(rng, (k, n)):
            w = as_bytes(numbers, right)
            np.testing.assert_array_equal(exe.run({"x": x, "w": w})[0], exact(x, w))


@pytest.mark.parametrize(("left", "right"), PAIRINGS)
def test_convolutions_whose_terms_are_not_adjacent(tuning, left, right):
    b, rng, outputs = pir.Builder(), np.random.default_rng(1), []
    x = b.input("x", left, [2, 92, 7, 9])
    for i, (channels, spread) in enumerate([(3, 20), (3, 70), (92, 20), (92, 70), (92, 70)]):
        w = b.weight(f"w{i}", as_bytes(rng.normal(0, spread, (20, channels, 3, 3)), right))
        window = {"strides": (1, 2), "pads": (1, 0, 2, 1), "dilations": (2, 1 + i % 2)}
        outputs.append(b.emit(IntegerConvOp, x[:, :channels], w, **window))
    program, inputs = b.build(*outputs), {"x": as_bytes(rng.integers(-200, 200, (2, 92, 7, 9)), left)}
    assert_matches(checked(program).run(inputs), checked(program, 0).run(inputs))


def test_a_small_weight_may_be_replaced_by_a_large_one():
    b, rng = pir.Builder(), np.random.default_rng(2)
    small, large = np.ones((600, 40), "int8"), np.full((600, 40), -128, "int8")
    exe = checked(b.build(b.emit(IntegerMatMulOp, b.input("x", "uint8", [30, 600]), b.weight("w", small))))
    x = activations(rng, (30, 600), "uint8")
    assert_matches(exe.run({"x": x}), [exact(x, small)])
    exe.weights["w"] = large
    assert_matches(exe.run({"x": x}), [exact(x, large)])


@pytest.mark.parametrize(("cpu", "register"), [("x86-64-v3", "ymm"), ("x86-64-v4", "zmm")])
def test_a_cpu_without_vnni_multiplies_pairs_of_bytes(cpu, register):
    chosen = platform_for(Path("model.so"), "x86_64-linux", cpu).target
    with compiling_for(chosen):
        factors = byte_tiles.factors_for(tiles.storage_of(np.dtype("int8"), np.dtype("uint8")))
        assembly = objects.translate(objects.job_for(gemm.text(factors, chosen), True), assembly=True).decode()
    assert factors.tuning == byte_tiles.TWO_MULTIPLIERS
    assert any("vpmaddubsw" in line and register in line for line in assembly.splitlines())


def test_only_code_for_this_machine_is_tuned_for_it(monkeypatch):
    if not has_pairs() or has_vnni():
        pytest.skip("it needs an x86 CPU with AVX2 and without VNNI")
    monkeypatch.setattr(host, "is_early_zen", lambda: True)
    name = Path("model" + SUFFIXES[host.host().system])
    for cpu, wanted in [(None, byte_tiles.ONE_MULTIPLIER), ("x86-64-v3", byte_tiles.TWO_MULTIPLIERS)]:
        with compiling_for(platform_for(name, None, cpu).target):
            assert byte_tiles.factors_for(tiles.storage_of(np.dtype("uint8"), np.dtype("int8"))).tuning == wanted
