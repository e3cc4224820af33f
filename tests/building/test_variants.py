"""An executable compiles once more for a call that its model allows, but its one program cannot serve."""

import pickle

import numpy as np
import pytest
from commands import pir_run
from support import assert_matches

import pir
from pir.errors import InputError
from pir.executor import executable

onnx = pytest.importorskip("onnx")
W = np.random.default_rng(0).standard_normal((300, 64), np.float32)


def saved(tmp_path, graph):
    model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 18]>' + graph)
    model.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_a_default_may_be_given_wherever_the_executable_goes(tmp_path):
    graph = (
        "g (float[N, 300] x, int64[1] k) => (float[N, ?] y) <int64[1] k = {1}> { h = MatMul(x, w) y, i = TopK(h, k) }"
    )
    exe, x = pir.compile(pir.load(path := saved(tmp_path, graph))), np.ones((2, 300), np.float32)
    exe.save(tmp_path / "model.pirc")
    path.unlink()
    for twin in (exe, pickle.loads(pickle.dumps(exe)), pir.load_executable(tmp_path / "model.pirc")):
        for scale in (1, 2):
            top = np.sort(x @ W * scale)[:, ::-1]
            assert_matches([*twin.run({"x": x}), *twin.run({"x": x, "k": [3]})], [top[:, :1], top[:, :3]])
            assert twin.memory_stats().weight_bytes < 1.05 * W.nbytes
            twin.weights["w"] = 2 * W
    assert "float32 [4, 2]" in pir_run(tmp_path / "model.pirc", "--random-inputs", "--input", "k=2", "--profile").out


def test_any_rank_runs_and_only_the_latest_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(executable, "MOST_VARIANTS", 2)
    program = pir.load(saved(tmp_path, "g (float[] x) => (float[] y) { h = MatMul(x, w) y = Softmax(h) }"))
    exe = pir.compile(program, opt_level=0, check_leaks=True)
    for rank in (1, 2, 3, 4, 1):
        (y,) = exe.run({"x": np.ones((2,) * (rank - 1) + (300,), np.float32)})
        assert_matches(y.sum(-1, keepdims=True), np.ones((2,) * (rank - 1) + (1,), np.float32))
    assert len(exe._variants) == 2
    for refused in (lambda: pir.grad(program, ["x"]), lambda: program.save(tmp_path / "a.pir")):
        with pytest.raises(InputError, match="shape of 'x'"):
            refused()


def test_one_name_for_two_sizes_is_an_error_only_if_the_model_needs_them_equal(tmp_path):
    inputs = {"a": np.ones((2, 3), np.float32), "b": np.ones((2, 5), np.float32)}
    graph = "g (float[N, L] a, float[N, L] b) => (float[N, ?] y) {{ y = {}(a, b) }}"
    assert pir.compile(pir.load(saved(tmp_path, graph.format("Concat<axis = 1>")))).run(inputs)[0].shape == (2, 8)
    with pytest.raises(InputError, match="dimension 'L' is 5 in input 'b', but 3 in input 'a'"):
        pir.compile(pir.load(saved(tmp_path, graph.format("Add")))).run(inputs)
