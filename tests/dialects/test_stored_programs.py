"""The portable form of a program, and pickles old and new."""

import json
import pickle
import pickletools

import numpy as np
import pytest
from op_samples import SAMPLES
from support import ROOT, assert_matches, parse, run

import pir
from pir.dialects.constant import WeightOp
from pir.dialects.printer import print_module
from pir.dialects.program import Module
from pir.dialects.stored import portable
from pir.passes.running import run_passes

DATA = ROOT / "tests" / "data"
INPUTS = {"x": np.arange(6, dtype=np.float32).reshape(2, 3), "trips": 3}
OUTPUTS = [np.float32([[-1.224643, 0, 1.224643]] * 2), np.float32([0, 6, 0])]


def old_program():
    return pickle.loads((DATA / "program_266d435.pickle").read_bytes())


def anonymity(program):
    return {op.key: op.anonymous for op in Module.view(program).op.walk() if isinstance(op, WeightOp)}


def assert_survives(module):
    data = portable.dumps(module.op)
    copy = Module(portable.loads(data), module.weights)
    assert print_module(copy, locations=True) == print_module(module, locations=True)
    assert portable.dumps(copy.op) == data


def test_every_op_survives():
    for sample in SAMPLES.values():
        assert_survives(Module.view(sample.program(dynamic=True)))


def test_internal_ops_stated_types_odd_numbers_and_odd_names_survive():
    module = Module.of(
        parse(r"""pir.program version 1 (%x_1: tensor<4xf32> as "\ud800 é", %e: array<f32>, %u: tensor<*xi1>) {
          %nan = pir.constant [0x7FC00001, -0.0, inf, 1] : tensor<4xf32>
          %a = pir.add %x_1, %nan
          %b = pir.exp %a loc("m.onnx" node "/a/0")
          %wide = pir.normalize %b {axes = [0], epsilon = inf} : tensor<*xf32>
          pir.return %wide, %e, %u
        }""")
    )
    assert_survives(module)
    run_passes(module, "fuse")
    assert "pir.fused" in print_module(module)
    assert_survives(module)


def test_a_pickle_of_release_266d435_opens():
    program = old_program()
    assert_matches(run(program, INPUTS), OUTPUTS)
    assert list(pir.compile(program, opt_level=0).weights) == list(program.weights) == ["w"]
    assert anonymity(program) == {"w": False, "constant.1": True}


def test_version_1_is_read():
    frozen = (DATA / "portable_1.json").read_bytes()
    program = Module(portable.loads(frozen), Module.view(old_program()).weights).program()
    assert_matches(run(program, INPUTS), OUTPUTS)


def test_a_pickle_names_one_function_of_ours_and_no_class():
    data = pickle.dumps(old_program())
    words = {word for _, word, _ in pickletools.genops(data) if isinstance(word, str)}
    assert {word for word in words if word.startswith(("pir", "xdsl"))} == {"pir.dialects.program"}
    assert_matches(run(pickle.loads(data), INPUTS), OUTPUTS)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ('"version":1', '"version":2', "has version 2, but this pir reads up to 1"),
        ("pir.matmul", "pir.einsum", "the op pir.einsum, which this pir lacks"),
        ('"epsilon"', '"delta"', "the attribute 'delta', which this pir lacks"),
        ('"places"', '"laces"', "damaged"),
        ("]]]]", "", "damaged"),
    ],
)
def test_what_cannot_be_read_is_refused(old, new, message):
    text = (DATA / "portable_1.json").read_text()
    assert old in text and json.loads(text)
    with pytest.raises(pir.PirError, match=message):
        portable.loads(text.replace(old, new).encode())


def test_a_named_weight_may_look_like_a_constant():
    b = pir.Builder()
    program = b.build(b.weight("constant.scale", np.ones(3)) + b.constant(np.ones((70, 3))))
    expected = {"constant.scale": False, "constant.1": True}
    assert anonymity(program) == anonymity(pickle.loads(pickle.dumps(program))) == expected
    b = pir.Builder()
    text = print_module(Module.view(b.build(b.weight("constant.scale", np.ones(3)))))
    assert anonymity(parse(text)) == {"constant.scale": False}
    assert pir.compile(pir.grad(program, wrt=["constant.scale"])).run()[0].tolist() == [70] * 3
