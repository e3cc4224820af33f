"""What pir needs of the system that the tests run on. `.ci/platforms` runs them on other systems."""

import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np
import pytest
from support import assert_matches, checked, is_all_native
from system_imports import IMPORTS

import pir
from pir.dialects.types import I64
from pir.errors import LoadError
from pir.executor.abi import Context, Fault, Outcome, Program
from pir.executor.compile.cpu.llvm import objects
from pir.executor.compile.cpu.llvm.code import PTR, Function, Unit
from pir.executor.compile.cpu.support import run
from pir.executor.runtime.cpu.host import host
from pir.executor.runtime.cpu.native import runtime
from pir.executor.runtime.pool import Pool
from pir.executor.targets import FEATURES


def linked(f):
    return runtime().link([], objects.compile_all([(f.unit.text(), True)]))


@pytest.fixture(autouse=True, scope="module")
def loaded_runtime():
    pir.compile(pir.Builder().build(1))


@pytest.mark.skipif("PIR_CPU_FEATURES" in os.environ, reason="some features are turned off")
def test_the_features_are_those_that_llvm_finds():
    if host().is_x86:
        found = llvm.get_host_cpu_features()
        assert host().features == {name for name in FEATURES if found.get(name)}
    elif sys.platform == "linux":  # LLVM reads /proc, which is the outer machine's under an emulator
        from numpy._core._multiarray_umath import __cpu_features__

        assert host().features == ({"dotprod"} if __cpu_features__["ASIMDDP"] else set())
    else:
        has, size = ctypes.c_int32(), ctypes.c_size_t(4)
        name = b"hw.optional.arm.FEAT_DotProd"
        ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(has), ctypes.byref(size), None, ctypes.c_size_t(0))
        assert host().features == ({"dotprod"} if has.value else set())


def test_it_has_every_function_that_generated_code_may_import():
    f = Function(Unit(), "calls_all", [])
    for name in sorted(IMPORTS[host().system]):
        f.call(name, None)
    assert linked(f).address(f.name)


def test_a_function_that_it_lacks_is_a_load_error():
    f = Function(Unit(), "calls_nothing", [])
    f.call("no_such_function", None)
    with pytest.raises(LoadError, match="'no_such_function', which this system lacks"):
        linked(f)


def call_with_frame(nbytes):
    """The outcome and the fault of a program's function that writes to the far end of so much stack."""
    f = Function(Unit(), "with_frame", [PTR, PTR, PTR], I64)
    run.refuse_small_stack(f, f.arguments[0])
    f.lines.append(f"store volatile i8 1, {f.alloca(nbytes)}")
    f.leave(Outcome.FINISHED)
    image, pool, program = linked(f), Pool(), Program()
    assert runtime().begin(pool.address, ctypes.addressof(program))
    outcome = runtime().function("pir_run_call", 2)(pool.address, image.address(f.name))
    return outcome, Context.from_address(pool.address).fault


@pytest.mark.parametrize("on_thread", [False, True])
def test_a_large_frame_is_granted_and_one_past_the_stack_is_refused(on_thread):
    def both():
        return call_with_frame(200 << 10)[0], call_with_frame(1 << 30), call_with_frame(300 << 10)[0]

    with ThreadPoolExecutor(1) as threads:
        outcomes = threads.submit(both).result() if on_thread else both()
    assert outcomes == (Outcome.FINISHED, (Outcome.FAILED, Fault.STACK), Outcome.FINISHED)


def test_a_stream_is_native():
    b = pir.Builder()

    def step(x):
        b.send(x)
        return x * 2

    exe = checked(b.build(b.while_(lambda x: x < 9, step, b.input("x", "float32"))))
    assert is_all_native(exe) and exe._compiled.artifact.code.main
    assert [*exe.stream({"x": 1})] == [1, 2, 4, 8]


def test_a_large_factorisation_reaches_a_lapack(monkeypatch):
    b, rng = pir.Builder(), np.random.default_rng(0)
    exe = checked(b.build(np.linalg.solve(b.input("a", float, [None, None]), b.input("y", float, [None, 2]))))
    gesv, calls = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 8), []
    assert runtime().host.dgesv
    lapack = gesv(runtime().host.dgesv)
    counted = gesv(lambda *arguments: calls.append(lapack(*arguments)))
    monkeypatch.setattr(runtime().host, "dgesv", ctypes.cast(counted, ctypes.c_void_p))
    a, y = rng.normal(size=(150, 150)) + 20 * np.eye(150), rng.normal(size=(150, 2))
    assert_matches(exe.run({"a": a, "y": y}), [np.linalg.solve(a, y)])
    assert len(calls) == 1


def test_a_large_onnx_weight_loads(tmp_path):
    onnx = pytest.importorskip("onnx")
    w = np.arange(1 << 16, dtype="float32")
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, []) for name in "xy")
    y.type.tensor_type.shape.dim.add().dim_value = w.size
    node, weight = onnx.helper.make_node("Add", ["x", "w"], ["y"]), onnx.numpy_helper.from_array(w, "w")
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([node], "g", [x], [y], [weight])), tmp_path / "a.onnx")
    assert_matches(checked(pir.load(tmp_path / "a.onnx")).run({"x": 1}), [w + 1])
