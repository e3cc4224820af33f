"""Each weight is held once, whatever layout its kernels read."""

import gc
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
from support import CORPUS, assert_matches, checked

import pir
from pir.dialects.conv import ConvTransposeOp
from pir.executor.executable import parts_of
from pir.weights.layout import Excerpt
from pir.weights.panels import Panels
from pir.weights.table import Weight

RNG = np.random.default_rng(0)
MIB = 1 << 20


def normal(*shape):
    return RNG.standard_normal(shape, np.float32) / 32


def saved(tmp_path, build, **inputs):
    b = pir.Builder()
    values = [b.input(name, x.dtype, x.shape) for name, x in inputs.items()]
    b.build(build(b, *values)).save(tmp_path / "model.pir")
    return tmp_path / "model.pir"


@pytest.mark.parametrize("cached", [False, True])
def test_compiling_never_needs_two_copies(tmp_path, cached, monkeypatch):
    weights, x = [normal(512, 512) for _ in range(24)], normal(3, 512)

    def layers(b, y):
        for i, w in enumerate(weights):
            y = b.tanh(y @ (b.weight(f"w{i}", w).T if i % 2 else b.weight(f"w{i}", w)))
        return y

    path = saved(tmp_path, layers, x=x)
    expected = pir.compile(pir.load(path)).run({"x": x})
    if not cached:
        monkeypatch.setenv("PIR_CACHE_DIR", "")
    gc.disable()  # the old layouts must not wait for the collector
    tracemalloc.start()
    try:
        exe = pir.compile(program := pir.load(path))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert peak < 29 * MIB and exe.memory_stats().weight_bytes == 24 * MIB
    assert all(None not in weight.forms for weight in parts_of(exe)[0].weight_table.distinct())
    for source in (program, exe):
        assert_matches([source.weights[f"w{i}"] for i in range(24)], weights, rtol=0, atol=0)
    assert_matches(exe.run({"x": x}), expected, rtol=0, atol=0)
    assert_matches(pir.compile(program, opt_level=0).run({"x": x}), expected)


@pytest.mark.parametrize("tie", ["same", "copy", "transposed copy"])
def test_tied_embeddings_are_stored_once(tie, tmp_path, level):
    table, ids = normal(3000, 512), np.array([5, 2999, 0])

    def model(b, ids):
        first = b.weight("embedding", table)
        head = b.weight("head", table.T.copy()) if tie == "transposed copy" else first.T
        return first[ids] @ (b.weight("head", table.copy()).T if tie == "copy" else head)

    exe = pir.compile(pir.load(saved(tmp_path, model, ids=ids)), opt_level=level)
    exe.save(tmp_path / "a.pirc")
    assert_matches(exe.run({"ids": ids}), [table[ids] @ table.T])
    assert exe.memory_stats().weight_bytes < 1.01 * table.nbytes > (tmp_path / "a.pirc").stat().st_size - 200_000
    if tie != "same":  # the tie is only in the storage
        exe = pir.load_executable(tmp_path / "a.pirc")
        exe.weights["embedding"] = 2 * table
        assert_matches(exe.weights["head"], table if tie == "copy" else table.T, rtol=0, atol=0)
        assert_matches(exe.run({"ids": ids}), [2 * table[ids] @ table.T])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int32"])
def test_rows_are_looked_up_in_the_panels_of_a_product(dtype):
    b, table, ids = pir.Builder(), (normal(37, 3, 7) * 300).astype(dtype), np.array([[36, -37], [16, -1]])
    weight, x = b.weight("table", table), b.input("ids", "int64", [None, 2])
    wide = dtype if table.itemsize > 2 else "float32"
    exe = checked(b.build(rows := weight[x], rows.reshape(-1, 21).astype(wide) @ weight.reshape(37, 21).astype(wide).T))
    flat = table.reshape(37, 21).astype(wide)
    assert_matches(exe.run({"ids": ids}), [table[ids], flat[ids.ravel()] @ flat.T], atol=1e-3)
    assert table.itemsize == 2 or None not in parts_of(exe)[0].weight_table.entries["table"].weight.forms


def test_a_weight_that_is_almost_a_transpose_stays_apart():
    b, w = pir.Builder(), normal(300, 200)
    other = w.T.copy()
    other[199, 298] += 1
    x = b.input("x", "float32", [1, 300])
    assert_matches(
        checked(b.build(x @ b.weight("a", w) @ b.weight("c", other))).run({"x": np.ones((1, 300), "f")}),
        [np.ones((1, 300), "f") @ w @ other],
    )


def test_convolutions_and_their_norms_keep_one_copy(tmp_path):
    filters, scale, x = normal(64, 64, 3, 3), normal(64, 1, 1) + 1, normal(1, 64, 6, 6)

    def model(b, x):
        y = b.conv(x, b.weight("w", filters), pads=[1] * 4) * scale + 0.5
        return b.emit(ConvTransposeOp, y, b.weight("up", filters + 1), 13, 13, strides=(2, 2))

    program = pir.load(saved(tmp_path, model, x=x))
    expected, exe = pir.compile(program, opt_level=0).run({"x": x}), pir.compile(program)
    assert_matches(exe.run({"x": x}), expected)
    assert exe.memory_stats().weight_bytes < 2.02 * filters.nbytes
    assert_matches([exe.weights["w"], exe.weights["up"]], [filters, filters + 1], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_folding_never_widens_a_weight(dtype):
    b, w, x = pir.Builder(), (normal(256, 256) * 100).astype(dtype), normal(2, 256)
    exe = checked(b.build(b.input("x", "float32", [2, 256]) @ (b.weight("w", w).astype("float32") * 0.5)))
    assert_matches(exe.run({"x": x}), [x @ w.astype("float32") * 0.5])
    assert exe.memory_stats().weight_bytes < w.nbytes + 1024


def test_panels_that_miss_some_elements_do_not_replace_a_weight():
    whole = normal(6, 10)
    halves = [Panels(Excerpt(offset, (3, 10), (10, 1)), 0, 4) for offset in (0, 20, 30)]
    for wanted, replaced in ((halves[:2], False), (halves[::2], True)):
        weight = Weight.of(whole).laid_out(wanted)
        assert (None not in weight.forms) == replaced and (weight.array() == whole).all()


@pytest.mark.parametrize("trainable", [False, True])
def test_threads_that_replace_different_weights_lose_none(trainable):
    b = pir.Builder()
    first, second = (b.weight(name, np.zeros(300_000, "float32")) for name in "ac")
    program = b.build((b.input("x", "float32") * first + second).mean())
    exe, barrier = pir.compile(pir.value_and_grad(program, ["a", "c"]) if trainable else program), threading.Barrier(2)

    def put(name, value):
        barrier.wait()
        exe.weights[name] = value

    for i in range(1, 9):
        threads = [threading.Thread(target=put, args=(name, np.full(300_000, i, "float32"))) for name in "ac"]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
        assert exe.run({"x": 1})[0] == 2 * i


@pytest.mark.parametrize("kind", ["onnx", "paddle"])
def test_an_importer_keeps_no_weight_alive(kind):
    models = sorted((CORPUS / kind).glob("*/model.onnx" if kind == "onnx" else "*/model.json"))
    if not models:
        pytest.skip(f"no {kind} corpus: set PIR_CORPUS to its folder")
    gc.disable()
    try:
        arrays = [weakref.ref(x) for path in models for x in pir.load(path)._weights.values()]
        assert arrays and not [ref for ref in arrays if ref() is not None]
    finally:
        gc.enable()
