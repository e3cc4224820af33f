"""The importer on files that PyTorch wrote, against what it computed. They come from make_stored_exports.py."""

import numpy as np
import pytest
from support import ROOT, assert_matches, checked, run

import pir
from pir.errors import LoadError

FOLDER = ROOT / "tests" / "data" / "torch"
NAMES = ["text", "image", "image_decomposed", "control", "writes", "numbers", "pytorch_2_9"]


def stored(name, kind):
    """The program, its inputs, and the arrays of one kind that PyTorch gave."""
    program = pir.load(FOLDER / f"{name}.pt2")
    with np.load(FOLDER / f"{name}.npz") as arrays:
        expected = {key.partition(" ")[2]: arrays[key] for key in arrays if key.startswith(kind)}
        return program, {program.inputs[0].name: arrays["input"]}, expected


@pytest.mark.parametrize("level", [0, 2])
@pytest.mark.parametrize("name", NAMES)
def test_outputs(name, level):
    program, inputs, outputs = stored(name, "output")
    assert_matches(run(program, inputs, level, threads=1), list(outputs.values()))


@pytest.mark.parametrize("name", NAMES)
def test_gradients(name):
    program, inputs, gradients = stored(name, "gradient")
    assert_matches(run(pir.grad(program, list(gradients)), inputs, 0, threads=1), list(gradients.values()))


@pytest.mark.parametrize("name", ["image", "image_decomposed", "writes"])
def test_buffers(name):
    program, inputs, buffers = stored(name, "buffer")
    exe = checked(program, 0, threads=1)
    exe.run(inputs)
    assert buffers
    assert_matches([exe.weights[key] for key in buffers], list(buffers.values()))


def test_a_dynamic_size_may_be_1():
    """The model has no positions, so a token that is repeated gives what it gives alone."""
    program = pir.load(FOLDER / "text.pt2")
    loss, best = run(program, {"x": [1, 1]}, 0)
    assert_matches(run(program, {"x": [1]}, 0), [loss, best[:1]])


def test_a_file_of_an_older_pytorch_is_refused():
    with pytest.raises(LoadError, match="pytorch_2_8.pt2: a PyTorch older than 2.9"):
        pir.load(FOLDER / "pytorch_2_8.pt2")
