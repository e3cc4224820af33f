"""The ops on encoded weights, on each device and in each stored form. All of them derive from the encoding's row."""

import pickle

import numpy as np
import pytest
from cuda_support import F32, emulated, normal, program_of  # noqa: F401
from library_support import Caller, assert_same_bits, made, needs_cc
from support import assert_matches, run

import pir
from pir.dialects import encoded
from pir.dialects.encoded import DecodeOp, EncodedMatMulOp
from pir.errors import PirError
from pir.executor.cuda import matmul
from pir.weights.encoded import EncodedArray
from pir.weights.encodings import ENCODINGS, Encoding, Half, Integers, bits_at, bytes_at, nibbles_at

# ruff: noqa: F811

_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
NEW_ROWS = {
    "mxfp4": Encoding(
        "mxfp4",
        39,
        Integers(32, (nibbles_at(1),), table=_FP4),
        Integers(1, (bytes_at(0),), table=tuple(2.0 ** (e - 128) for e in range(256))),
    ),
    "iq4_xs": Encoding(
        "iq4_xs",
        23,
        Integers(256, (nibbles_at(8),), table=ENCODINGS["iq4_nl"].codes.table),
        Half(0),
        Integers(8, (bits_at(4, 4), bits_at(2, 2)), zero=32),
    ),
}
"""Types that pir lacks. A row is all that these tests add."""
IDS = np.array([[0, -1], [7, 7]])


@pytest.fixture(params=[*ENCODINGS, *NEW_ROWS])
def row(request, monkeypatch):
    if request.param in NEW_ROWS:
        monkeypatch.setitem(ENCODINGS, request.param, NEW_ROWS[request.param])
    return ENCODINGS[request.param]


def any_blocks(row, *lead, blocks=2):
    return np.random.default_rng(row.gguf).integers(0, 256, (*lead, blocks * row.size), np.uint8)


def weight(row, *lead, exact=False):
    """Random codes, under scales that keep the weights moderate."""
    stored = row.read(row.split(any_blocks(row, *lead)))
    for name in stored.keys() & {"d", "m"}:
        scales = normal(*stored[name].shape) / row.block
        stored[name] = scales if isinstance(row.fields[name], Half) else 122 + stored[name] % 4
    return EncodedArray(row.write(**stored).reshape(*lead, -1), row, exact)


def rounded(x):
    spans = x.reshape(*x.shape[:-1], -1, 32)
    top = np.abs(spans).max(-1, keepdims=True)
    return (np.rint(spans * (F32(127) / top)) * (top / F32(127))).reshape(x.shape)


def assert_close(got, expected):
    for x, y in zip(got, expected, strict=True):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        np.testing.assert_allclose(x, y, rtol=0, atol=1e-5 * np.abs(y).max(initial=0))


def check_row(row, level, device="cpu"):
    q, stack = weight(row, 19), weight(row, 3, 19, exact=True)
    inputs = {"x": normal(5, 2 * row.block), "ids": IDS, "e": np.int64(2), "raw": any_blocks(row, 2, 300, blocks=1)}

    def uses(b, x, ids, e, raw):
        chosen = b.emit(EncodedMatMulOp, x, stack.blocks, e, encoding=row.name, exact=True)
        decoded = b.emit(DecodeOp, b.refine(raw, [None, None, row.size]), encoding=row.name)
        return x @ q.T + 1, chosen, b.constant(q)[ids], decoded

    *products, rows, decoded = run(program_of(uses, inputs, dynamic=True), inputs, level, device)
    assert_close(products, [rounded(inputs["x"]) @ q.T + 1, inputs["x"] @ stack[2].T])
    np.testing.assert_array_equal(rows, q[IDS])
    np.testing.assert_array_equal(decoded, row.decode(inputs["raw"]))  # with subnormal, infinite and NaN scales


@pytest.mark.parametrize("name", NEW_ROWS)
def test_a_new_row_decodes_as_the_gguf_package_does(name):
    gguf = pytest.importorskip("gguf")
    blocks = any_blocks(NEW_ROWS[name], 40)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType(NEW_ROWS[name].gguf))
    np.testing.assert_array_equal(NEW_ROWS[name].decode(blocks), expected)


@pytest.mark.parametrize("level", [0, 2])
def test_the_cpu_agrees_with_numpy(row, level):
    check_row(row, level)


@pytest.mark.parametrize("row", ["q8_0", "q5_1", "q5_k", "q6_k", *NEW_ROWS], indirect=True)
def test_cuda_agrees_with_numpy(row, emulated):
    check_row(row, 2, "cuda")
    assert not emulated.gemms


def test_cuda_decodes_a_large_product_in_pieces(emulated, monkeypatch):
    monkeypatch.setattr(matmul, "SMALL_PRODUCT", 0)
    monkeypatch.setattr(matmul, "MOST_DECODED", 0)
    monkeypatch.setattr(matmul, "LEAST_COLUMNS", 8)
    check_row(ENCODINGS["q5_1"], 2, "cuda")
    assert emulated.gemms


Q = pir.quantise(normal(19, 64), "q4_1")
X = normal(3, 64)


def layer(x, ids):
    return np.tanh(x @ Q.T), Q[ids]


EXPECTED = [np.tanh(rounded(X) @ Q.T), Q[IDS]]


@pytest.mark.parametrize("level", [0, 2])
def test_a_large_weight_is_decoded_a_piece_at_a_time(level, monkeypatch):
    monkeypatch.setattr(encoded, "PIECE", 8 * 64)
    monkeypatch.setattr(encoded, "SMALL", 0)
    w, g = np.asarray(Q), normal(3, 19)

    def loss(x):
        return (np.square(x @ Q.T) * g).sum()

    def curvature(x):
        return pir.jvp(pir.grad(loss), (x,), (x,))[1], pir.grad(lambda x: (pir.grad(loss)(x) * X).sum())(x)

    assert_close(pir.jit(layer, opt_level=level)(X, IDS), EXPECTED)
    slope = pir.jit(pir.grad(loss), opt_level=level)
    assert_close([slope(X)], [2 * (rounded(X) @ w.T * g) @ w])
    assert "pir.while" in str(slope.program(X))
    assert_close(pir.jit(curvature, opt_level=level)(X), [2 * (X @ w.T * g) @ w] * 2)


@pytest.mark.parametrize("way", ["gradient", "across the blocks"])
def test_no_two_layers_are_decoded_at_once(way):
    layers = [pir.quantise(normal(256, 256) / (16 + i), "q4_0") for i in range(6)]

    def model(x):
        for q in layers:
            x = np.tanh(x @ q.T if way == "gradient" else x @ q)
        return x.sum()

    compiled = pir.jit(pir.grad(model) if way == "gradient" else model, threads=1)
    compiled(normal(2, 256))
    assert compiled.executables[0].memory_stats().peak_bytes < 2 * np.asarray(layers[0]).nbytes


@pytest.mark.parametrize("level", [0, 2])
def test_products_of_no_rows_and_of_no_outputs(level):
    got = pir.jit(lambda x, ids: (x[:0] @ Q.T, x @ Q[:0].T, Q[ids[:0]]), opt_level=level)(X, IDS)
    assert [x.shape for x in got] == [(0, 19), (3, 0), (0, 2, 64)]


def test_blocks_are_decoded_through_any_strides():
    b = pir.Builder()
    program = b.build(b.emit(DecodeOp, b.input("raw", np.uint8, [40, None]).T, encoding="q4_1"))
    assert_matches(run(program, {"raw": np.ascontiguousarray(Q.blocks.T)}, 2), [np.asarray(Q)], rtol=0, atol=0)


@pytest.mark.parametrize("form", ["text", "generic", "pickle", "pickled executable", "compiled file"])
def test_a_stored_program_keeps_the_weight_encoded(form, tmp_path):
    program = pir.jit(layer).program(X, IDS)
    if form == "text":
        program.save(tmp_path / "layer.pir")
        executable = pir.compile(pir.load(tmp_path / "layer.pir"))
    elif form == "generic":
        program.save(tmp_path / "layer.mlir")
        executable = pir.compile(pir.load(tmp_path / "layer.mlir"))
    elif form == "pickle":
        executable = pir.compile(pickle.loads(pickle.dumps(program)))
    elif form == "pickled executable":
        executable = pickle.loads(pickle.dumps(pir.compile(program)))
    else:
        pir.compile(program).save(tmp_path / "layer.pirc")
        executable = pir.load_executable(tmp_path / "layer.pirc")
    assert_close(executable.run({"x": X, "ids": IDS}), EXPECTED)
    assert executable.memory_stats().weight_bytes < np.asarray(Q).nbytes / 2


@needs_cc
def test_a_c_library_gives_the_same_bits(tmp_path):
    table = weight(ENCODINGS["iq4_nl"], 3)
    program = pir.jit(lambda x, ids: (*layer(x, ids), np.asarray(table) + x)).program(X, IDS)
    executable, path = made(program, tmp_path)
    with Caller(path) as c:
        assert_same_bits(c.run(X, IDS), executable.run({"x": X, "ids": IDS}))


@pytest.mark.parametrize(
    ("blocks", "settings", "message"),
    [
        (Q.blocks, {"encoding": "q3_k"}, "no encoding named 'q3_k'"),
        (Q.blocks, {"encoding": "q8_0"}, "a multiple of 34"),
        (Q.blocks[:, :20], {"encoding": "q4_1"}, "does not suit a weight with 32 inputs"),
        (Q.blocks.astype(np.int8), {"encoding": "q4_1"}, "must be uint8"),
        (Q.blocks[None], {"encoding": "q4_1"}, "must have rank 2"),
    ],
)
def test_blocks_that_do_not_fit_are_refused(blocks, settings, message):
    with pytest.raises(PirError, match=message):
        pir.Builder().emit(EncodedMatMulOp, X, blocks, **settings)


@pytest.mark.parametrize("level", [0, 2])
@pytest.mark.parametrize("position", [-1, 1])
def test_the_position_of_a_matrix_is_checked(position, level):
    inputs = {"x": X, "e": np.int64(position)}
    program = program_of(lambda b, x, e: b.emit(EncodedMatMulOp, x, Q.blocks[None], e, encoding="q4_1"), inputs)
    with pytest.raises(PirError, match="out of range"):
        run(program, inputs, level)
