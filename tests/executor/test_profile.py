"""Executable.profile, and the warning for a loop that is not native code."""

import warnings

import numpy as np
import pytest
from support import parse

import pir
from pir.errors import CompileWarning, InputError
from pir.executor.compile.cpu import table
from pir.executor.compile.cpu.region import segments
from pir.executor.executable import parts_of

LOOP = """pir.program version 1 (%x: tensor<?x64xf32>, %w: tensor<64x64xf32>) {
  %y, %n = pir.while true (%v = %x, %i = 0) {
    %low = pir.lt %i, 2
    %next = pir.if %low {
      %h = pir.matmul %v, %w
      %a = pir.tanh %h
      pir.yield %a
    } else {
      %e = pir.abs %v
      pir.yield %e
    }
    %j = pir.add %i, 1
    %again = pir.lt %j, 7
    pir.yield %again, %next, %j
  }
  pir.return %y
}
"""
INPUTS = {"x": np.ones((5, 64), np.float32), "w": np.ones((64, 64), np.float32)}


def test_it_counts_calls_operations_and_bytes_inside_loops_and_branches(level):
    profile = pir.compile(parse(LOOP), opt_level=level, threads=1).profile(INPUTS)
    (product,) = [op for op in profile.ops if op.kind == "matmul"]
    assert (product.calls, product.operations) == (2, 2 * 2 * 5 * 64 * 64)
    assert (product.nbytes, product.shapes) == (2 * 4 * (2 * 5 * 64 + 64 * 64), ((5, 64), (64, 64)))
    assert [op.calls for op in profile.ops if op.name == "abs"] == [5]
    (loop,) = profile.loops
    assert loop.calls == 7 and 0 < product.seconds < loop.seconds < profile.seconds
    assert sum(kind.seconds for kind in profile.kinds) == pytest.approx(profile.seconds)
    assert not profile.not_native and "op/s" in str(profile) and "5x64 by 64x64" in str(profile)


def test_it_times_one_native_call_from_a_compiled_file_and_leaves_the_code_as_it_was(tmp_path):
    pir.compile(parse(LOOP), threads=1).save(tmp_path / "p.pirc")
    exe = pir.load_executable(tmp_path / "p.pirc")
    calls = {op.name: op.calls for op in exe.profile(INPUTS, repeat=1).ops}
    assert calls["entering native code"] == 1 and calls["fused(matmul, tanh)"] == 2
    assert not any(b"pir_lap" in code for code in parts_of(exe)[0].artifact.code.objects)
    assert exe.memory_stats().live_bytes == 0


def test_the_operations_of_convolutions():
    text = """pir.program version 1 (%x: tensor<1x4x8x8xf32>, %w: tensor<6x2x3x3xf32>) {
      %y = pir.conv %x, %w {groups = 2}
      %z = pir.mul %y, %y
      pir.return %z
    }"""
    inputs = {"x": np.ones((1, 4, 8, 8), np.float32), "w": np.ones((6, 2, 3, 3), np.float32)}
    profile = pir.compile(pir.grad(parse(text), ["x", "w"]), threads=1).profile(inputs)
    operations = {kind.name: kind.operations for kind in profile.kinds if kind.operations}
    assert operations == dict.fromkeys(["conv", "conv_transpose", "conv_filters"], 2 * 6 * 6 * 6 * 2 * 3 * 3)


def test_a_loop_that_leaves_native_code_is_reported(monkeypatch):
    monkeypatch.setenv("PIR_CACHE_DIR", "")
    usual = table.has_native_form
    with warnings.catch_warnings(action="error"):
        pir.compile(parse(LOOP))
        for module in (table, segments):
            monkeypatch.setattr(module, "has_native_form", lambda op: op.name != "pir.abs" and usual(op))
        pir.compile(parse(LOOP), opt_level=1)
        pir.compile(parse("pir.program version 1 (%x: tensor<9xf32>) { %y = pir.abs %x\n pir.return %y }"))
    with pytest.warns(CompileWarning, match=r":2:\d+: this loop is not native.* pir.abs at .*:9:") as caught:
        profile = pir.compile(parse(LOOP), threads=1).profile(INPUTS)
    assert len(caught) == 1 and profile.loops[0].calls == 7
    assert profile.not_native[0].name == "abs" and "in a loop" in profile.not_native[0].reason
    assert {"if", "while"} <= {op.name for op in profile.not_native}


def test_bad_arguments():
    exe = pir.compile(parse(LOOP), opt_level=0)
    with pytest.raises(InputError, match="repeat must be"):
        exe.profile(INPUTS, repeat=0)
    with pytest.raises(InputError, match="'w'"):
        exe.profile({"x": INPUTS["x"]})
