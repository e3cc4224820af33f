"""The CPU's products with an encoded weight, and the layout that they read."""

import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support import checked, op_names

import pir
from pir.dialects.encoded import EncodedMatMulOp, EncodedRowsOp
from pir.dialects.quantised import BlockMatMulOp
from pir.executor.compile.cpu.llvm import objects
from pir.executor.compile.cpu.products import gemm
from pir.executor.compile.cpu.products.encoded import statements
from pir.executor.compile.cpu.products.encoded.cells import encoded_cells
from pir.executor.compile.cpu.products.encoded.tiles import Encoded
from pir.executor.compile.cpu.target import compiling_for, target
from pir.executor.export.platforms import platform_for
from pir.weights.encodings import ENCODINGS, Encoding, Half, Integers, bits_at, bytes_at, spread_at
from pir.weights.interleaved import Interleaved
from pir.weights.kinds import parse_layout
from pir.weights.layout import Excerpt

ROWS = (0, 1, 2, 3, 4, 5, 7, 8, 12, 13, 101)
NEW_ROWS = [
    # Like MXFP4: a scale of one byte, through a table
    Encoding(
        "powers",
        900,
        Integers(32, (bits_at(1, 4),), table=(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)),
        Integers(1, (bytes_at(0),), table=tuple(2.0 ** (n % 8 - 8) for n in range(256))),
    ),
    # Three bits in two's complement, in runs of 8
    Encoding(
        "threes",
        901,
        Integers(64, (spread_at(2, 2, 16), bits_at(18)), signed=True),
        Half(0),
        Integers(8, (bits_at(26, 4),), zero=8),
    ),
]


def random_blocks(encoding, shape, depth, seed=0):
    """Rows of any codes, but for the first two, which have all the lowest and all the highest."""
    rng, blocks = np.random.default_rng(seed), (*shape, depth // encoding.block)
    stored = {
        name: rng.uniform(-0.1, 0.1, (*blocks, 1))
        if isinstance(field, Half)
        else rng.integers(0, 1 << field.bits, (*blocks, field.count))
        for name, field in encoding.fields.items()
    }
    meanings = encoding.codes.meanings
    stored["codes"][..., :1, :, :], stored["codes"][..., 1:2, :, :] = meanings.argmin(), meanings.argmax()
    return encoding.write(**stored).reshape(*shape, blocks[-1] * encoding.size)


def activations(depth):
    """The first two rows round to the extremes, on which 16-bit sums would overflow."""
    x = np.random.default_rng(1).normal(size=(max(ROWS), depth)).astype("f")
    x[0], x[1], x[2, :64] = 1, -1, 0
    return x


def rounded(x):
    spans = x.reshape(len(x), -1, 32)
    top = abs(spans).max(-1, keepdims=True)
    with np.errstate(divide="ignore"):
        return (np.rint(spans * np.where(top > 0, 127 / top, 0)) * (top / 127)).reshape(x.shape)


def assert_product(found, x, w):
    """Within a few roundings of the terms' sizes."""
    x, w = x.astype("d"), w.astype("d")
    assert found.shape == (len(x), len(w))
    assert (abs(found - x @ w.T) <= 1e-6 * (abs(x) @ abs(w).T)).all()


def assert_same_at_any_batch_size(program, x):
    """Gives the results for all of `x`."""
    alone = checked(program, threads=1)
    whole = alone.run({"x": x})
    for exe in alone, checked(program, threads=3):
        for rows in ROWS:
            for start in {0, len(x) - rows}:
                for found, wanted in zip(exe.run({"x": x[start : start + rows]}), whole, strict=True):
                    assert found.tobytes() == wanted[start : start + rows].tobytes(), (rows, start)
    return whole


def check_products(encoding, kinds=(False, True), depth=1536, columns=83):
    b, blocks, x = pir.Builder(), random_blocks(encoding, (columns,), depth), activations(depth)
    operands = b.input("x", "float32", [None, depth]), b.weight("w", blocks)
    program = b.build(*(b.emit(EncodedMatMulOp, *operands, encoding=encoding.name, exact=kind) for kind in kinds))
    for found, exact in zip(assert_same_at_any_batch_size(program, x), kinds, strict=True):
        assert_product(found, x if exact else rounded(x), encoding.decode(blocks))


def check_lookups(encoding):
    """Of a weight that a product has packed, and of one that comes with the run."""
    b, blocks = pir.Builder(), random_blocks(encoding, (37,), 512)
    for field in encoding.fields.values():
        if isinstance(field, Half):
            field.write(encoding.split(blocks)[2:6, 0], np.array([0, -6e-8, 3e-5, 65504]))
    x, ids = b.input("x", "float32", [1, 512]), b.input("ids", "int32", [None, 2])
    tables = b.weight("w", blocks), b.input("given", "uint8", [None, blocks.shape[1]])
    products = [b.emit(EncodedMatMulOp, x, table, encoding=encoding.name) for table in tables]
    exe = checked(b.build(*products, *(b.emit(EncodedRowsOp, table, ids, encoding=encoding.name) for table in tables)))
    data = {"x": activations(512)[5:6], "ids": np.arange(-37, 37, dtype="i4").reshape(-1, 2), "given": blocks}
    packed, copied, *rows = exe.run(data)
    assert packed.tobytes() == copied.tobytes()
    assert [x.tobytes() for x in rows] == [encoding.decode(blocks)[data["ids"]].tobytes()] * 2
    assert "pir.decode" not in op_names(exe)
    with pytest.raises(pir.PirError, match="index 37 is out of range for an axis of size 37"):
        exe.run(data | {"ids": np.array([[0, 37]], "i4")})


@pytest.mark.parametrize("name", ENCODINGS)
def test_products_are_right_and_the_same_at_any_batch_size(name):
    check_products(ENCODINGS[name], (False, True) if name in ("q8_0", "q5_1", "q6_k") else (False,))


@pytest.mark.parametrize("name", ["q5_0", "q6_k", "iq4_nl"])
def test_lookups_are_exact_and_a_weight_may_come_with_the_run(name):
    check_lookups(ENCODINGS[name])


@pytest.mark.parametrize("encoding", NEW_ROWS, ids=lambda encoding: encoding.name)
def test_a_new_row_gets_the_kernels(encoding, monkeypatch):
    monkeypatch.setitem(ENCODINGS, encoding.name, encoding)
    check_products(encoding, (False,), 128)
    check_lookups(encoding)


@pytest.mark.parametrize("name", ["q5_0", "iq4_nl"])
def test_a_cpu_with_no_extensions_has_them_too(name):
    with compiling_for(target().baseline):
        check_products(ENCODINGS[name], (False,), 96, 19)


@pytest.mark.parametrize(("bits", "block", "is_rounded"), [(4, 32, False), (8, 1200, False), (8, 64, True)])
def test_block_products_are_the_same_at_any_batch_size(bits, block, is_rounded):
    b, rng, count = pir.Builder(), np.random.default_rng(0), -(-1200 // block)
    codes, zeros = (rng.integers(0, 256, (50, count, n), "u1") for n in (block * bits // 8, 1))
    weight = map(b.constant, (codes, rng.normal(size=(50, count)).astype("f"), zeros[..., 0]))
    y = b.emit(BlockMatMulOp, b.input("x", "float32", [None, 1200]), *weight, bits=bits, rounded=is_rounded)
    assert_same_at_any_batch_size(b.build(y), activations(1200))


@pytest.mark.parametrize("exact", [False, True])
def test_what_is_not_finite_shows_in_its_row_alone(exact):
    b, x = pir.Builder(), activations(64)[:20]
    weight = b.weight("w", random_blocks(ENCODINGS["q8_0"], (20,), 64))
    exe = checked(
        b.build(b.emit(EncodedMatMulOp, b.input("x", "f4", [None, 64]), weight, encoding="q8_0", exact=exact))
    )
    x[0, 40], x[1, 3], x[2, 63] = np.nan, np.inf, -np.inf
    for rows in (4, 20):
        (y,) = exe.run({"x": x[:rows]})
        assert np.isnan(y[0]).all() and not np.isfinite(y[:3]).any() and np.isfinite(y[3:]).all()


def test_a_matrix_of_a_stack_with_strided_rows_and_an_epilogue():
    b, encoding, x = pir.Builder(), ENCODINGS["q5_0"], activations(64)[:6]
    stack, bias = random_blocks(encoding, (3, 21), 64), np.linspace(-1, 1, 21, dtype="f")
    rows, matrix = b.input("x", "float32", [64, 2, None]).transpose(1, 2, 0), b.input("matrix", "int64", [])
    weights = b.weight("w", stack), b.input("given", "uint8", stack.shape)
    exe = checked(b.build(*(b.emit(EncodedMatMulOp, rows, w, matrix, encoding="q5_0") + bias for w in weights)))
    data = {"x": np.ascontiguousarray(x.T).reshape(64, 2, 3), "given": stack}
    for number in range(3):
        for found in exe.run(data | {"matrix": number}):
            wanted = rounded(x) @ encoding.decode(stack[number]).T + bias
            np.testing.assert_allclose(found.reshape(6, 21), wanted, atol=2e-5)
    assert "pir.add" not in op_names(exe)
    with pytest.raises(pir.PirError, match="the index of a matrix is out of range"):
        exe.run(data | {"matrix": 3})


@pytest.mark.parametrize("rows", [None, 7])
def test_products_of_the_same_activations_round_them_once(rows, monkeypatch):
    """But not across a branch, nor for an encoding that wants other facts."""
    roundings, round_rows = [], statements.round_rows
    monkeypatch.setattr(statements, "round_rows", lambda *given: roundings.append(1) or round_rows(*given))
    monkeypatch.setenv("PIR_CACHE_DIR", "")
    names, x = ["q5_0", "q4_1", "q5_0", "q5_0", "q5_0"], activations(64)[:7]
    blocks = [random_blocks(ENCODINGS[name], (64,), 64, seed) for seed, name in enumerate(names)]
    b = pir.Builder()
    given, flag = b.input("x", "float32", [rows, 64]), b.input("flag", "bool", [])

    def layer(i, y):
        return (b.emit(EncodedMatMulOp, given, b.weight(f"w{i}", blocks[i]), encoding=names[i]) + y).cumsum(0)

    y = layer(3, layer(2, layer(1, layer(0, given))))
    exe, wanted = checked(b.build(b.if_(flag, lambda: layer(4, y), lambda: y))), [x]
    for name, own in zip(names, blocks, strict=True):
        wanted.append((rounded(x) @ ENCODINGS[name].decode(own).T + wanted[-1]).cumsum(0))
    for holds, expected in (True, wanted[5]), (False, wanted[4]):
        np.testing.assert_allclose(exe.run({"x": x, "flag": holds})[0], expected, atol=1e-5 * abs(expected).max())
    assert len(roundings) == 3


def test_a_tied_embedding_is_held_once_at_its_own_size(tmp_path):
    b, encoding = pir.Builder(), ENCODINGS["q5_0"]
    blocks, ids = random_blocks(encoding, (1024,), 256), [5, -1, 700]
    table = b.weight("w", blocks)
    rows = b.emit(EncodedRowsOp, table, b.input("ids", "int64", [None]), encoding="q5_0")
    pir.compile(b.build(b.emit(EncodedMatMulOp, rows, table, encoding="q5_0"))).save(tmp_path / "tied.pirc")
    exe, w = pir.load_executable(tmp_path / "tied.pirc"), encoding.decode(blocks)
    assert_product(exe.run({"ids": ids})[0], rounded(w[ids]), w)
    assert exe.memory_stats().weight_bytes == blocks.nbytes
    np.testing.assert_array_equal(exe.weights["w"], blocks)


@pytest.mark.parametrize("name", ENCODINGS)
def test_the_layout_keeps_every_bit(name):
    whole = np.random.default_rng(0).integers(0, 256, (2, 40, 3 * ENCODINGS[name].size), "u1")
    for width, rows in (8, 40), (32, 37), (16, 5):
        excerpt = Excerpt(0, (2, rows, whole.shape[2]), Excerpt.whole(whole.shape).strides)
        layout, back = parse_layout(str(Interleaved(excerpt, name, width))), np.zeros_like(whole)
        layout.unpack(packed := layout.pack(whole), back)
        assert packed.nbytes == 2 * -(-rows // width) * width * whole.shape[2]
        np.testing.assert_array_equal(back[:, :rows], whole[:, :rows])


def test_packing_takes_no_second_copy():
    whole = np.zeros((8192, 22 * 64), "u1")
    tracemalloc.start()
    try:
        Interleaved(Excerpt.whole(whole.shape), "q5_0", 16).pack(whole)
        assert tracemalloc.get_traced_memory()[1] < 1.1 * whole.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("system", "cpu", "wanted", "unwanted"),
    [
        ("aarch64-linux", "armv8-a+dotprod", "sdot", "smull"),
        ("x86_64-linux", "x86-64-v3+avxvnni", r"\{vex\}\s+vpdpbusd.*ymm", "vpmadd"),
        ("x86_64-linux", "x86-64-v4", "vpmaddubsw.*zmm", "vpdpbusd"),
        ("x86_64-linux", "x86-64-v4+avx512vnni", "vpdpbusd.*zmm", "vpmadd"),
    ],
)
def test_a_cpu_gets_its_dot_product_instruction(system, cpu, wanted, unwanted):
    chosen = platform_for(Path("model.so"), system, cpu).target
    with compiling_for(chosen):
        text = gemm.text(Encoded(encoded_cells(ENCODINGS["iq4_nl"]), True), chosen)
        assembly = objects.translate(objects.job_for(text, True), assembly=True).decode()
    assert re.search(wanted, assembly) and unwanted not in assembly
