"""What many tests share."""

import importlib.util
import os
from pathlib import Path

import numpy as np
import pytest

from pir.api import build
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


def parse(text):
    return parse_text(text, None).program()


def checked(program, level=2, device="cpu", **options):
    """An executable that fails on a leak, and poisons what it frees."""
    return build(program, Options(device, opt_level=level, check_leaks=True, pool=CheckedPool, **options))


def to_host(output):
    if isinstance(output, list):
        return [to_host(item) for item in output]
    return output if isinstance(output, np.ndarray) else output.get()


def run(program, inputs=None, level=2, device="cpu", **options):
    """The outputs of one checked run, as NumPy arrays."""
    return to_host(checked(program, level, device, **options).run(inputs))


def assert_matches(actual, expected, rtol=1e-3, atol=1e-4):
    """Shapes, dtypes, integers and bools must match exactly, and floats within the tolerance."""
    if isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for a, e in zip(actual, expected, strict=True):
            assert_matches(a, e, rtol, atol)
        return
    actual, expected = to_host(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)
    else:
        np.testing.assert_array_equal(actual, expected)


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
