"""What many tests share."""

import importlib.util
import os
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_info

from pir.api import build
from pir.base.dtypes import kind_of
from pir.dialects.reduce import wide_dtype
from pir.dialects.shape import BarrierOp, RefineOp, ReshapeToOp
from pir.dialects.types import TensorType
from pir.executor.compile.instructions import NativeInstruction, OpInstruction, YieldInstruction
from pir.executor.options import Options
from pir.executor.runtime.pool import CheckedPool
from pir.formats.load import parse_text

ROOT = Path(__file__).parent.parent
CORPUS = Path(os.environ.get("PIR_CORPUS", ROOT.parent / "shared" / "corpus"))


def has_gpu():
    if importlib.util.find_spec("cupy") is None:
        return False
    import cupy

    return cupy.cuda.is_available()


DEVICES = os.environ.get("PIR_TEST_DEVICES", "cpu,cuda" if has_gpu() else "cpu").split(",")


needs_blas_threads = pytest.mark.skipif(
    not any(row["user_api"] == "blas" for row in threadpool_info()),
    reason="this NumPy's BLAS has no count of threads to set",
)


def parse(text):
    return parse_text(text, None).program()


def checked(program, level=2, device="cpu", **options):
    """An executable that fails on a leak, and poisons what it frees."""
    return build(program, Options(device, opt_level=level, check_leaks=True, pool=CheckedPool, **options))


def through_interpreter(x):
    """`x`, by way of a value whose rank is unknown, which native code cannot hold."""
    b = x.builder
    flat = b.arange(b.emit(BarrierOp, b.constant(1))) - 1
    elements = b.emit(RefineOp, b.emit(ReshapeToOp, x, flat), type=TensorType(x.dtype, [None]))
    return elements.reshape(b.dims(x))


def op_names(exe):
    """The name of each op that is left to run, inside native functions too."""
    return [item.op.name for item in exe._compiled.compilation.plan.body.walk() if type(item) is OpInstruction]


def is_all_native(exe):
    kinds = set(map(type, exe._compiled.compilation.plan.body.instructions))
    return kinds <= {NativeInstruction, YieldInstruction}


def to_host(output):
    if isinstance(output, list):
        return [to_host(item) for item in output]
    return output if isinstance(output, np.ndarray) else output.get()


def run(program, inputs=None, level=2, device="cpu", **options):
    """The outputs of one checked run, as NumPy arrays."""
    return to_host(checked(program, level, device, **options).run(inputs))


TOLERANCES = {"float16": (4e-3, 4e-3), "bfloat16": (3e-2, 3e-2), "float32": (1e-3, 1e-4), "float64": (1e-10, 1e-12)}
"""The relative and the absolute tolerance of each dtype, for whole programs."""


def tolerance(dtype, spread=1):
    """The arguments of `assert_matches` for arithmetic in `dtype`, on terms that reach `spread` and may cancel."""
    rtol, atol = TOLERANCES[np.dtype(dtype).name]
    return {"rtol": rtol, "atol": atol * spread}


def assert_matches(actual, expected, rtol=None, atol=None):
    """Shapes, dtypes, integers and bools must match exactly, and floats within the tolerance, by default their own."""
    if isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for a, e in zip(actual, expected, strict=True):
            assert_matches(a, e, rtol, atol)
        return
    actual, expected = to_host(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if kind_of(expected.dtype) == "f":
        given = {key: limit for key, limit in (("rtol", rtol), ("atol", atol)) if limit is not None}
        wide = (x.astype(wide_dtype(x.dtype)) for x in (actual, expected))
        np.testing.assert_allclose(*wide, **tolerance(expected.dtype) | given)
    else:
        np.testing.assert_array_equal(actual, expected)


def assert_within_ulps(actual, exact, ulps):
    """`exact` is in float64. NaN and infinities must be in the same places."""
    actual = to_host(actual)
    with np.errstate(all="ignore"):
        rounded = exact.astype(actual.dtype)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(actual[~finite], rounded[~finite])
        errors = abs(actual[finite] - exact[finite]) / np.spacing(abs(rounded[finite]))
    assert (errors <= ulps).all(), f"{errors.max():.1f} units in the last place, at {exact[finite][errors.argmax()]}"


def corpus_cases(kind):
    """Parameters for the case folders of one corpus; one skipped parameter where it is absent."""
    folders = sorted(path for path in (CORPUS / kind).glob("*") if path.is_dir())
    absent = pytest.param(None, marks=pytest.mark.skip(reason=f"no {kind} corpus: set PIR_CORPUS to its folder"))
    return [pytest.param(folder, id=folder.name) for folder in folders] or [absent]


def corpus_data(folder):
    """Each pair of inputs and expected outputs of a case."""
    for path in sorted(folder.glob("inputs_*.npz")):
        with np.load(path) as inputs, np.load(folder / path.name.replace("inputs", "expected")) as expected:
            yield dict(inputs), [expected[f"out{i}"] for i in range(len(expected.files))]
