"""Walks the dialect: each op against its sample in `op_samples.py`."""

import tracemalloc

import numpy as np
import pytest
from op_samples import SAMPLES, SMALL
from support import assert_matches, checked, parse, run, tolerance

import pir
from pir.dialects.base import OPS
from pir.dialects.control import FunctionOp, ProgramOp, TerminatorOp, walk
from pir.dialects.printer import print_module
from pir.dialects.program import Module
from pir.dialects.python import RaiseOp

every_sample = pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)


def assert_as_one_op(sample, outputs, expected):
    """Terms may cancel, so the last place is that of the largest element. `test_ulps.py` holds each to its own."""
    ulps = 16 if sample.op == "pir.conv_filters" else 4  # it sums over all of the images
    for output, wanted in zip(outputs, expected, strict=True):
        if isinstance(wanted, list):
            assert_as_one_op(sample, output, wanted)
        else:
            spread = np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=0)
            assert_matches(output, wanted, rtol=0, atol=ulps * float(np.spacing(np.float32(spread))))


def test_every_op_has_a_sample():
    public = {
        name
        for name, cls in OPS.items()
        if not (cls.INTERNAL or cls.EFFECT or issubclass(cls, TerminatorOp | ProgramOp | FunctionOp | RaiseOp))
    }
    assert public == {sample.op for sample in SAMPLES.values()}


@every_sample
def test_text_round_trip(sample):
    module = Module.view(sample.program(dynamic=True))
    assert sample.op in {op.name for op in walk(module.body)}
    text = print_module(module)
    assert print_module(Module.view(parse(text))) == text


@every_sample
def test_reference_kernel_and_inferred_types(sample, device):
    for dynamic, n, dtype in ((False, SMALL, np.float32), (True, 7, np.float64), (True, 3, np.float16)):
        program, data = sample.program(dynamic, n, dtype), sample.data(n, dtype)
        expected = sample.expected(data)
        if dtype is np.float16:  # SciPy has no half precision, and so answers in single
            expected = [
                x if port.is_array else x.astype(port.dtype) for x, port in zip(expected, program.outputs, strict=True)
            ]
        outputs = run(program, data, 0, device)
        if dtype is np.float32:
            assert_as_one_op(sample, outputs, expected)
        else:
            assert_matches(outputs, expected, **tolerance(dtype))
        for port, output in zip(program.outputs, expected, strict=True):
            for array in output if port.is_array else [output]:
                assert array.dtype == port.dtype
                if port.shape is not None:
                    assert all(static in (None, real) for static, real in zip(port.shape, array.shape, strict=True))


GROUPS = [list(SAMPLES.values())[start : start + 12] for start in range(0, len(SAMPLES), 12)]


@pytest.mark.parametrize("level", [1, 2], ids=["O1", "O2"])
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("group", GROUPS, ids=[f"{group[0].name}..{group[-1].name}" for group in GROUPS])
def test_compiled(group, dynamic, level, device):
    """Many samples share one program, since each compilation has a fixed cost."""
    b, n = pir.Builder(), 37
    outputs = [sample.outputs(b, dynamic, n, prefix=f"{sample.name}.") for sample in group]
    data = [sample.data(n, prefix=f"{sample.name}.") for sample in group]
    exe = checked(b.build(*(x for values in outputs for x in values)), level, device)
    results = iter(exe.run({name: x for arrays in data for name, x in arrays.items()}))
    for sample, values, arrays in zip(group, outputs, data, strict=True):
        try:
            assert_as_one_op(sample, [next(results) for _ in values], sample.expected(arrays))
        except AssertionError as error:
            error.add_note(f"in sample {sample.name}")
            raise


def hides_memory(sample):
    """tracemalloc sees what NumPy allocates, whether or not the pool knows of it."""
    n = 4_000_000 // max(x.nbytes for x in sample.data(SMALL).values()) * SMALL // 4
    exe, data = pir.compile(sample.program(True), opt_level=0), sample.data(n)
    exe.run(sample.data(SMALL))  # so that lazy imports are done
    exe.try_shrink_memory()
    tracemalloc.start()
    try:
        exe.run(data)
        _, traced = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    reported = exe.memory_stats().peak_bytes
    return traced > reported * 1.04 + 220_000  # the pool's slack, and NumPy's fixed buffers for casting


@every_sample
def test_memory_is_reported(sample):
    assert not hides_memory(sample)


def test_a_hidden_temporary_is_caught(monkeypatch):
    monkeypatch.setattr(OPS["pir.neg"], "compute", lambda self, k, out, x: np.copyto(out, -x))
    assert hides_memory(SAMPLES["neg"])
