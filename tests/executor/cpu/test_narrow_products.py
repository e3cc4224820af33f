"""The CPU's kernels for bytes, blocks of codes and 16-bit floats, on each kind of vector unit."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
from support import assert_matches, checked

import pir
from pir.base.dtypes import named
from pir.dialects.quantised import BlockMatMulOp, IntegerConvOp, IntegerMatMulOp
from pir.executor.compile.cpu.llvm import objects
from pir.executor.compile.cpu.products import gemm, tiles
from pir.executor.compile.cpu.target import compiling_for
from pir.executor.export.platforms import platform_for
from pir.executor.runtime.cpu import host

rng = np.random.default_rng(0)
ROWS = (0, 1, 2, 5, 13, 100)


@pytest.fixture(params=["", "-avx512vnni", "-avx512", "-avx512,-avxvnni", "-avx"])
def features(request, monkeypatch):
    """Each run is on the host's own features less these."""

    def forget():
        host.host.cache_clear()

    before = host.host()
    monkeypatch.setenv("PIR_CPU_FEATURES", request.param)
    forget()
    try:
        if request.param and host.host() == before:
            pytest.skip("this CPU lacks these features in any case")
        yield
    finally:
        monkeypatch.undo()
        forget()


def random_bytes(shape, dtype):
    """With many of the extremes, on which 16-bit sums would saturate."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.clip(rng.integers(low - 200, high + 200, shape), low, high).astype(dtype)


def test_integer_products_are_exact(features):
    b, expected, data = pir.Builder(), [], {}
    for i, (dtypes, depth, columns) in enumerate(
        [(("uint8", "int8"), 1100, 70), (("int8", "uint8"), 37, 200), (("uint8", "int8"), 8, 1)]
    ):
        w = random_bytes((depth, columns), dtypes[1])
        data[f"x{i}"] = random_bytes((max(ROWS), depth), dtypes[0])
        x = b.input(f"x{i}", dtypes[0], [None, depth])
        expected.append((b.emit(IntegerMatMulOp, x, b.weight(f"w{i}", w)), f"x{i}", w))
    exe = checked(b.build(*(y for y, _, _ in expected)))
    for rows in ROWS:
        results = exe.run({name: x[:rows] for name, x in data.items()})
        assert_matches(results, [data[name][:rows].astype("i") @ w for _, name, w in expected])


@pytest.mark.parametrize("dtype", ["int32", "uint64"])
def test_products_of_wide_integers_are_native_and_wrap(dtype):
    b = pir.Builder()
    x, y = (b.input(name, dtype, [None, None]) for name in "xy")
    exe = checked(b.build(x @ y.T))
    for m, k, n in [(20, 300, 70), (1, 33, 40), (3, 2, 3)]:
        x, y = (rng.integers(0, np.iinfo(dtype).max, (rows, k), dtype) for rows in (m, n))
        assert_matches(exe.run({"x": x, "y": y}), [x @ y.T])
    assert not exe.profile({"x": x, "y": y}, repeat=1).not_native


def test_integer_products_of_two_inputs():
    b = pir.Builder()
    x, y = b.input("x", "uint8", [2, 1, None, None]), b.input("y", "int8", [3, None, None])
    exe = checked(b.build(b.emit(IntegerMatMulOp, x, y.mT).astype("float32") * 0.5))
    for m, k, n in [(7, 33, 40), (1, 4, 1), (3, 0, 2)]:
        x, y = random_bytes((2, 1, m, k), "uint8"), random_bytes((3, n, k), "int8")
        assert_matches(exe.run({"x": x, "y": y}), [(x.astype("i") @ y.mT).astype("f") * 0.5])


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (16, 2), (6, 2)])
def test_integer_convolutions(channels, groups):
    b = pir.Builder()
    w = b.weight("w", random_bytes((40, channels // groups, 3, 2), "int8"))
    window = {"strides": (2, 1), "pads": (1, 0, 2, 1), "dilations": (1, 2), "groups": groups}
    program = b.build(b.emit(IntegerConvOp, b.input("x", "uint8", [None, channels, 9, None]), w, **window))
    inputs = {"x": random_bytes((2, channels, 9, 11), "uint8")}
    assert_matches(checked(program).run(inputs), checked(program, 0).run(inputs))


def block_weight(bits, block, depth, columns, zeros, codes="uint8", scales="float32"):
    """The operands, and the matrix that they stand for."""
    blocks = -(-depth // block)
    packed = random_bytes((columns, blocks, block * bits // 8), codes)
    scale = rng.uniform(-0.1, 0.1, (columns, blocks)).astype(named(scales))
    zero = {
        "same": np.array(1 << bits - 1 if codes == "uint8" else -3, codes),
        "own": rng.integers(0, 1 << bits, (columns, blocks)).astype("uint8"),
        "float": rng.uniform(0, 3, (columns, 1)).astype("f"),
    }[zeros]
    q = packed if bits == 8 else np.stack([packed >> s & (1 << bits) - 1 for s in range(0, 8, bits)], -1)
    w = (q.reshape(columns, blocks, block) - zero[..., None].astype("d")) * scale[..., None].astype("d")
    return (packed, scale, zero), w.reshape(columns, -1)[:, :depth]


def rounded_to_bytes(x, block):
    parts = np.pad(x, [(0, 0), (0, -x.shape[1] % block)]).reshape(len(x), -(-x.shape[1] // block), block)
    top = abs(parts).max(-1, keepdims=True)
    with np.errstate(all="ignore"):
        parts = np.rint(parts * np.where(top > 0, 127 / top, 0)) * (top / 127)
    return parts.reshape(len(x), parts.shape[1] * block)[:, : x.shape[1]]


def check_block_products(cases, levels=(2,)):
    b, outputs, references, x = pir.Builder(), [], [], rng.normal(size=(max(ROWS), 600)).astype("f")
    x[1, :64] = 0
    source = b.input("x", "float32", [None, 600])
    for i, (rounded, bits, block, depth, *rest) in enumerate(cases):
        operands, w = block_weight(bits, block, depth, *rest)
        weights = [b.weight(f"w{i}.{n}", array) for n, array in enumerate(operands)]
        outputs.append(b.emit(BlockMatMulOp, source[:, :depth], *weights, bits=bits, rounded=rounded) + 1)
        references.append(((rounded_to_bytes(x[:, :depth], block) if rounded else x[:, :depth]) @ w.T + 1).astype("f"))
    program = b.build(*outputs)
    for exe, rows in itertools.product([checked(program, level) for level in levels], ROWS):
        for found, wanted in zip(exe.run({"x": x[:rows]}), references, strict=True):
            np.testing.assert_allclose(found, wanted[:rows], atol=2e-6 * abs(wanted).max())


def test_block_products_on_each_vector_unit(features):
    check_block_products(
        [(True, 4, 32, 576, 100, "same"), (True, 8, 16, 40, 33, "own"), (False, 4, 64, 600, 70, "own")]
    )


def test_block_products_of_each_storage():
    cases = [
        (True, 2, 16, 64, 40, "float", "uint8", "bfloat16"),
        (True, 8, 301, 301, 5, "same", "int8"),
        (False, 8, 30, 30, 65, "own", "int8", "float16"),
        (True, 4, 6, 20, 3, "own"),  # no kernel: its blocks do not start at a lane
    ]
    check_block_products(cases, (0, 2))


def test_a_nan_stays_in_its_row():
    b, (operands, _) = pir.Builder(), block_weight(4, 32, 64, 8, "same")
    y = b.emit(BlockMatMulOp, b.input("x", "float32", [3, 64]), *map(b.constant, operands), rounded=True)
    x = np.ones((3, 64), "f")
    x[0, 40], x[2] = np.nan, 1e-40
    (y,) = checked(b.build(y)).run({"x": x})
    assert np.isnan(y[0]).all() and np.isfinite(y[1]).all() and not y[2].any()


def test_gradient_of_a_block_product():
    b, (operands, w) = pir.Builder(), block_weight(4, 16, 20, 3, "float")
    x, g = rng.normal(size=(2, 20)).astype("f"), rng.normal(size=(2, 3)).astype("f")
    weights = [b.weight(name, array) for name, array in zip("csz", operands, strict=True)]
    program = b.build(b.emit(BlockMatMulOp, b.input("x", "float32", [2, 20]), *weights) * g)
    of_x, of_scales, of_zeros = checked(pir.grad(program, wrt=["x", "s", "z"])).run({"x": x})
    of_w, scales = g.T @ x, np.repeat(operands[1], 16, 1)[:, :20]
    np.testing.assert_allclose(of_x, g @ w, atol=1e-5)
    np.testing.assert_allclose(of_scales, np.add.reduceat(of_w * w / scales, [0, 16], 1), rtol=1e-4)
    np.testing.assert_allclose(of_zeros, -(of_w * scales).sum(1, keepdims=True), rtol=1e-4)


def test_an_embedding_is_looked_up_in_the_panels_of_its_product(tmp_path):
    b, ((codes, scales, zero), w) = pir.Builder(), block_weight(4, 32, 256, 1024, "same")
    table, ids = b.weight("codes", codes), b.input("ids", "int64", [None])
    y = b.emit(
        BlockMatMulOp, b.input("x", "float32", [1, 256]), table, s := b.weight("scales", scales), b.constant(zero)
    )
    pir.compile(b.build(y, table.reshape(1024, 128)[ids], s[ids])).save(tmp_path / "tied.pirc")
    exe, ids, x = pir.load_executable(tmp_path / "tied.pirc"), [5, -1, 32, 700], np.ones((1, 256), "f")
    assert_matches(exe.run({"ids": ids, "x": x}), [(x @ w.T).astype("f"), codes.reshape(1024, 128)[ids], scales[ids]])
    assert exe.memory_stats().weight_bytes < 1.01 * (codes.nbytes + scales.nbytes)
    np.testing.assert_array_equal(exe.weights["codes"], codes)
    with pytest.raises(pir.PirError, match="1024 is out of range"):
        exe.run({"ids": [1024], "x": x})


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
def test_narrow_weights_are_never_whole_in_float32(dtype):
    shapes = [(600, 700), (700, 600), (200, 100, 3)]
    b, (w, tied, filters) = pir.Builder(), (rng.normal(0, 3, shape).astype(named(dtype)) for shape in shapes)
    x, given = b.input("x", "float32", [None, 600]), b.input("given", dtype, [600, 700])
    factors = [
        b.weight("w", w).astype("float32"),
        given.astype("float32"),
        b.input("t", dtype, [700, 600]).astype("float32").T,
    ]
    image = b.conv(x.reshape(-1, 100, 6), b.weight("filters", filters).astype("float32"))
    exe = checked(b.build(*(x @ factor for factor in factors), image))
    for rows in ROWS[::-1]:
        x = rng.normal(size=(rows, 600)).astype("f")
        windows = np.lib.stride_tricks.sliding_window_view(x.reshape(-1, 100, 6), 3, -1)
        expected = [
            *(x @ y.astype("f") for y in (w, w, tied.T)),
            np.einsum("ncpt,fct->nfp", windows, filters.astype("f")),
        ]
        assert_matches(exe.run({"x": x, "given": w, "t": tied}), expected, rtol=1e-4, atol=1e-3)
        assert rows > 13 or exe.memory_stats().peak_bytes < w.astype("f").nbytes / 2
    assert exe.memory_stats().weight_bytes < 1.1 * (w.nbytes + filters.nbytes)


@pytest.mark.parametrize(
    ("target", "cpu", "wanted", "unwanted"),
    [
        ("aarch64-linux", "armv8-a+dotprod", "sdot", "smull"),
        ("x86_64-linux", "x86-64-v3+avxvnni", r"\{vex\}\s+vpdpbusd.*ymm", "vpmadd"),
        ("x86_64-linux", "x86-64-v4+avx512vnni+avxvnni", "vpdpbusd.*zmm", "vpmadd"),
    ],
)
def test_a_cpu_gets_its_dot_product_instruction(target, cpu, wanted, unwanted):
    chosen = platform_for(Path("model.so"), target, cpu).target
    with compiling_for(chosen):
        text = gemm.text(tiles.storage_of(np.dtype("uint8"), np.dtype("int8")), chosen)
        assembly = objects.translate(objects.job_for(text, True), assembly=True).decode()
    assert re.search(wanted, assembly) and unwanted not in assembly
