"""What is particular to bfloat16. The tests that go through every dtype cover its ops and its stored forms."""

import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import pir_run
from ml_dtypes import bfloat16
from support import assert_matches, run
from test_dtypes import compiled  # noqa: F401

import pir


def layer():
    b, w = pir.Builder(), (np.arange(12).reshape(3, 4) / 8).astype(bfloat16)
    x = b.input("x", "bfloat16", ["n", 3])
    return b.build(b.tanh(x @ b.weight("w", w)) * 3)


X = np.array([[0.25, -0.5, 0.125], [1, 0, -1]], bfloat16)
EXPECTED = (np.tanh(X.astype("f4") @ np.arange(12).reshape(3, 4) / 8) * 3).astype(bfloat16)


def test_every_float32_near_a_tie_rounds_to_the_nearest_even(compiled):  # noqa: F811
    high = np.arange(1 << 16, dtype=np.uint32) << 16
    x = np.concatenate([high | low for low in (0, 0x7FFF, 0x8000, 0x8001, 0xFFFF)]).view(np.float32)
    b = pir.Builder()
    (actual,) = compiled(b.build(b.input("x", "float32", ["n"]).astype("bfloat16")), {"x": x})
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(actual.astype("f4"), x.astype(bfloat16).astype("f4"))


def test_wide_numbers_are_rounded_once(compiled):  # noqa: F811
    b = pir.Builder()
    program = b.build(*(b.input(name, name, []).astype("bfloat16") for name in ("float64", "int32")))
    outputs = compiled(program, {"float64": 1 + 2**-8 + 2**-40, "int32": 2**30 + 2**22 + 1})
    assert [float(x) for x in outputs] == [1 + 2**-7, 2**30 + 2**23]


@pytest.mark.parametrize("level", [0, 2])
def test_a_cast_between_the_two_halves_is_not_dropped(level):
    b = pir.Builder()
    program = b.build(b.input("x", "float16", []).astype("bfloat16").astype("float16"))
    assert run(program, {"x": 1 + 2**-10}, level)[0] == 1


def test_gradient():
    x, w = X.astype("f4"), np.arange(12).reshape(3, 4) / 8
    expected = x.T @ (3 - 3 * np.tanh(x @ w) ** 2)
    assert_matches(run(pir.grad(layer(), wrt=["w"]), {"x": X}), [expected.astype(bfloat16)])


def test_files_and_pickles(tmp_path):
    exe = pir.compile(layer(), threads=1)
    exe.save(tmp_path / "m.pirc")
    for each in (exe, pickle.loads(pickle.dumps(exe)), pir.load_executable(tmp_path / "m.pirc")):
        assert_matches(each.run({"x": X}), [EXPECTED])
        assert_matches(each.run({"x": X.astype("f4").tolist()}), [EXPECTED])
    np.savez(tmp_path / "in.npz", x=X)
    arguments = [tmp_path / "m.pirc", "--inputs", tmp_path / "in.npz", "--output", tmp_path / "out.npz"]
    assert pir_run(*arguments).status == 0
    assert_matches(np.load(tmp_path / "out.npz")["out0"].view(bfloat16), EXPECTED)


def test_tensors_of_pytorch():
    torch = pytest.importorskip("torch")
    exe = pir.compile(layer(), threads=1)
    assert_matches(exe.run({"x": torch.tensor(X.astype("f4")).bfloat16()}), [EXPECTED])
    with pytest.raises(pir.PirError, match="cannot be read"):
        exe.run({"x": torch.zeros(2, 3).to(torch.float8_e5m2)})


def test_other_programs_do_not_import_its_library():
    script = """if True:
        import sys, pir, pir.formats.onnx.model, pir.formats.paddle.importer
        b = pir.Builder()
        pir.compile(pir.grad(b.build(b.exp(b.input("x", "float16", [3]))), wrt=["x"])).run({"x": [1, 2, 3]})
        assert "ml_dtypes" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_no_code_asks_numpy_whether_a_dtype_is_a_float():
    """NumPy would say that bfloat16 is none: `kind_of` is the way to ask."""
    root = Path(__file__).parents[2]
    files = [file for folder in ("dialects", "executor", "passes", "pir") for file in (root / folder).rglob("*.py")]
    asks = re.compile(r'\.kind (==|!=|in|not in) "[biu]*f[biu]*"')
    assert [str(file) for file in files if asks.search(file.read_text())] == []
