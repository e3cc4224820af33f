"""The dialect as xDSL sees it."""

import ast
import importlib
import pkgutil
from pathlib import Path

import numpy as np
import pytest
import xdsl
from support import ROOT, parse
from xdsl.dialects import builtin
from xdsl.ir import Block
from xdsl.passes import ModulePass
from xdsl.traits import is_side_effect_free, is_speculatable
from xdsl.universe import Universe
from xdsl.utils.exceptions import VerifyException

import pir
from pir import dialects
from pir.dialects.base import OPS, ops_of
from pir.dialects.program import Module
from pir.dialects.reduce import ReduceSumOp
from pir.dialects.types import F32, TensorType, type_of
from pir.passes.pipeline import PASSES, Target, level_passes

TEXT = """pir.program version 1 (%x: tensor<4xf32>, %any: tensor<?xf32>, %i: tensor<i64>, %c: tensor<i1>) {
  %sure = pir.add %x, %x
  %unsure = pir.add %x, %any
  %item = pir.index %x, %i loc("m.onnx" node "pick")
  %safe = pir.if %c { pir.yield %x } else { %e = pir.exp %x pir.yield %e }
  %risky = pir.if %c { pir.yield %x } else { %f = pir.mul %x, %any pir.yield %f }
  %loop = pir.while %c (%v = %x) { pir.yield %c, %v }
  %apart = pir.barrier %x
  %total = pir.reduce_sum %sure {axes = [0]}
  pir.return %total
}"""


@pytest.fixture
def ops():
    return {op.result.name_hint: op for op in ops_of(Module.of(parse(TEXT)).body)[:-1]}


def test_the_dialect_has_every_op_each_with_its_own_definition():
    for module in pkgutil.iter_modules(dialects.__path__):
        importlib.import_module(f"pir.dialects.{module.name}")
    ours = [cls for cls in OPS.values() if cls.__module__.startswith("pir.")]
    assert list(dialects.Pir.operations) == ours
    assert [cls.get_irdl_definition().name for cls in ours] == [cls.name for cls in ours]


def test_xdsl_finds_the_dialect_and_the_passes():
    universe = Universe.get_multiverse()
    assert universe.all_dialects["pir"]() is dialects.Pir
    assert {name: universe.all_passes[f"pir-{name}"]() for name in PASSES} == PASSES


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_pipeline_is_made_of_registered_passes(device):
    passes = level_passes(Target(device, lambda op: False), 2, True, None, None)
    assert all(isinstance(item, ModulePass) and type(item) in PASSES.values() for item in passes)


def test_types_properties_and_locations_are_builtin(ops):
    total = ops["total"]
    assert total.x.type == builtin.TensorType(builtin.f32, [4]) and total.x is ops["sure"].res
    assert total.axes == (0,) and total.axes_attr == builtin.DenseArrayBase.from_list(builtin.i64, [0])
    assert str(total.location) == 'loc("<stdin>":9:12)' and str(ops["item"].location) == 'loc("pick"("m.onnx":0:0))'


def test_a_setting_follows_its_property(ops):
    total = ops["total"]
    assert not total.keepdims
    total.properties["keepdims"] = builtin.BoolAttr.from_bool(True)
    assert total.keepdims
    with pytest.raises(VerifyException, match=r"gives \(tensor<1xf32>\), not \(tensor<f32>\)"):
        total.verify()
    total.keepdims = False
    total.verify()


def test_an_op_can_be_made_as_any_irdl_op_is():
    (x,) = Block(arg_types=[builtin.TensorType(builtin.f32, [builtin.DYNAMIC_INDEX, 3])]).args
    axes, row = builtin.DenseArrayBase.from_list(builtin.i64, [0]), builtin.TensorType(builtin.f32, [3])
    op = ReduceSumOp(operands=[x], result_types=[row], properties={"axes": axes})
    op.verify()
    assert op.settings == {"axes": (0,), "keepdims": False} and type_of(x) == TensorType(F32, [None, 3])


def test_traits_tell_what_may_be_merged_and_speculated(ops):
    assert {name for name, op in ops.items() if not is_side_effect_free(op)} == {"apart"}
    assert {name for name, op in ops.items() if not is_speculatable(op)} == {"unsure", "item", "risky", "loop"}


def test_verify_sees_a_value_that_escapes_its_region(ops):
    program = ops["total"].parent_op()
    program.verify()
    ops["total"].operands[0] = ops["safe"].else_region.block.first_op.result
    with pytest.raises(VerifyException, match="pir.reduce_sum: operand 0 is used outside the region"):
        program.verify()


def private_fields(source):
    """The private names that `source` reads or sets on something other than `self`."""
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]
    return {node.attr for node in nodes if node.attr.startswith("_") and getattr(node.value, "id", "") != "self"}


def test_no_private_field_of_xdsl_is_used():
    core = ast.parse((Path(xdsl.__file__).parent / "ir" / "core.py").read_text(encoding="utf-8"))
    theirs = {node.attr for node in ast.walk(core) if isinstance(node, ast.Attribute) and node.attr[1:2] != "_"}
    theirs -= {"_op"}  # a Program has one too
    assert private_fields("value._type = t; op.body._args = (); self._name") & theirs == {"_type", "_args"}
    paths = [path for folder in ("pir", "dialects", "passes", "executor") for path in (ROOT / folder).rglob("*.py")]
    found = {path.name: private_fields(path.read_text(encoding="utf-8")) & theirs for path in paths}
    assert {name: fields for name, fields in found.items() if fields} == {}


def built():
    b = pir.Builder()
    x = b.input("x", "float32", [10])
    hidden = b.constant(np.ones((10, 10), np.float32))
    return b.build(y=x @ hidden @ b.weight("constant.0", np.eye(10, dtype=np.float32)) + b.weight("b", np.float32(1)))


def test_a_program_prints_and_saves(tmp_path):
    (program := built()).save(tmp_path / "m.pir")
    assert (tmp_path / "m.pir").read_text() == str(program) and (tmp_path / "m.safetensors").exists()
    again = pir.load(tmp_path / "m.pir")
    assert set(again.weights) == {"constant.0", "b"}
    assert pir.compile(again, opt_level=0).run({"x": np.ones(10, np.float32)})[0].tolist() == [11] * 10
    for path, message in (
        (tmp_path / "m.onnx", "not a .onnx file"),
        (tmp_path / "no" / "m.pir", "no folder"),
        (3, "path"),
    ):
        with pytest.raises(pir.PirError, match=message):
            program.save(path)


def test_a_programs_weights_cannot_be_changed():
    weights = built().weights
    assert list(weights) == ["constant.0", "b"] and weights["b"] == 1 and "constant.1" not in weights
    with pytest.raises(TypeError):
        weights["b"] = 2
    with pytest.raises(ValueError, match="read-only"):
        weights["constant.0"][0, 0] = 2
