"""pir-opt: its flags, and the two files that it writes."""

import os
import shutil

import numpy as np
import pytest
from commands import COLLATZ, NEWTON, contents, pir_opt, written
from safetensors.numpy import save_file
from support import parse, run

import pir
from pir.passes.pipeline import PASSES

WEIGHT = np.arange(100, dtype=np.float32)
WEIGHTED = """pir.program version 1 () {
  %w = pir.weight {key = "w"} : tensor<100xf32>
  pir.return %w
}"""


@pytest.fixture
def model(tmp_path):
    save_file({"w": WEIGHT}, tmp_path / "model.safetensors")
    return written(tmp_path / "model.pir", WEIGHTED)


def test_large_weights_go_beside_the_text(model, tmp_path):
    assert pir_opt(model, "-o", tmp_path / "copy v1.2.PIR") == (0, "", "")
    assert {"copy v1.2.PIR", "copy v1.2.safetensors"} < set(contents(tmp_path))
    assert (tmp_path / "copy v1.2.safetensors").stat().st_mode == (tmp_path / "copy v1.2.PIR").stat().st_mode
    assert pir_opt(tmp_path / "copy v1.2.PIR", "-o", tmp_path / "copy v1.2.PIR").status == 0
    assert (run(pir.load(tmp_path / "copy v1.2.PIR"), level=0)[0] == WEIGHT).all()


def test_standard_output_carries_the_weights(model):
    assert (run(parse(pir_opt(model).out), level=0)[0] == WEIGHT).all()


@pytest.mark.parametrize("existing", [False, True])
@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("failing", [".pir", ".safetensors"])
def test_both_files_or_neither(existing, failure, failing, model, tmp_path, monkeypatch):
    for suffix in (".pir", ".safetensors") * existing:
        written(tmp_path / f"out{suffix}", "precious")
    before, replace = contents(tmp_path), os.replace

    def fail(source, target):
        if source.name == "new" and target.suffix == failing:
            raise failure
        replace(source, target)

    monkeypatch.setattr(os, "replace", fail)
    assert pir_opt(model, "-o", tmp_path / "out.pir").status in (1, 130)
    assert contents(tmp_path) == before


def test_another_tools_weights_are_not_replaced(model, tmp_path):
    shutil.copy(tmp_path / "model.safetensors", tmp_path / "other.safetensors")
    before = contents(tmp_path)
    result = pir_opt(model, "-o", tmp_path / "other.pir")
    assert result.status == 1 and "did not write" in result.err and contents(tmp_path) == before


def test_split_input_file_goes_on_after_an_error(tmp_path):
    good = "pir.program version 1 () {\n  pir.return\n}\n"
    path = written(tmp_path / "p.mlir", "// -----\r\n".join(["// only a comment\n", good.replace("rn", "nr"), good]))
    result = pir_opt(path, "--split-input-file")
    assert (result.status, result.out) == (1, "// -----\n// -----\n" + good)
    assert result.err.startswith(f"error: {path}:4:3: unknown op 'pir.retunr'; did you mean 'pir.return'?\n")
    assert pir_opt(path, "--split-input-file", "-o", tmp_path / "out.pir").status == 1
    assert list(contents(tmp_path)) == ["p.mlir"]


def test_the_plan_of_each_level():
    plans = [pir_opt(NEWTON, "--plan", f"-O{level}").out for level in range(3)]
    assert all("while" in plan and "release(" in plan for plan in plans)
    assert ["fused" in plan for plan in plans] == [False, True, True]
    assert ["native" in plan for plan in plans[::2]] == [False, True]


@pytest.mark.parametrize(("kind", "mark"), [("llvm", "\ndefine "), ("asm", ".globl"), ("cuda", "__global__")])
def test_emit_shows_the_generated_code(kind, mark, tmp_path):
    result = pir_opt(NEWTON, "--emit", kind)
    assert result.status == 0 and mark in result.out and "pir.program" not in result.out
    assert pir_opt(NEWTON, "--emit", kind, "-o", tmp_path / "code.txt") == (0, "", "")
    assert (tmp_path / "code.txt").read_text() == result.out


def test_list_passes():
    assert [line.split()[0] for line in pir_opt("--list-passes").out.splitlines()] == list(PASSES)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([COLLATZ, "-p", "cse,canonicalise_"], "did you mean 'canonicalize'?"),
        ([COLLATZ, "-o", "model.onnx"], "-o writes text IR"),
        ([COLLATZ, "-O1"], "need --plan"),
        ([COLLATZ, "--lowr"], "did you mean '--lower'?"),
        ([COLLATZ, "--emit", "asm", "--device", "cuda"], "--emit asm is for --device cpu"),
        ([], "PROGRAM is missing"),
    ],
)
def test_wrong_usage(args, message):
    result = pir_opt(*args)
    assert result.status == 2 and message in result.err
