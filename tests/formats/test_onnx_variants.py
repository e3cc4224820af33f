"""Calls that need a program of their own: defaults that are given, ranks that were open, and names that were wrong."""

import json

import numpy as np
import onnx
import pytest
from onnx_support import model, normal, session
from support import assert_matches, run

import pir
from pir.base.variants import Recipe
from pir.formats.onnx import load_onnx, parse_onnx, reimport


def module_of(proto):
    return parse_onnx(proto.SerializeToString())


def served(module, inputs, level=0):
    """Runs the program that the recipe picks, after the recipe has been through JSON."""
    recipe = Recipe.from_plain(json.loads(json.dumps(module.recipe.to_plain())))
    assert recipe == module.recipe
    key = recipe.key(inputs)
    return run((module if key is None else reimport(recipe, key, module.weights)).program(), inputs, level)


def assert_served(proto, *feeds):
    module, peer = module_of(proto), session(proto)
    for inputs in feeds:
        assert_matches(served(module, inputs), peer.run(None, inputs))
    return module


def test_a_model_that_needs_no_variant_keeps_no_recipe():
    for text in ("g(float[N,M] x, float[K] z) => (y) {y = Add(x, z)}", "g(float[] x) => (y) {y = Shape(x)}"):
        assert module_of(model(text)).recipe is None


def test_defaults_may_be_given():
    text = "g(float[N] x, int64[1] k, float scale) => (y) {top, i = TopK(x, k)   y = Mul(top, scale)}"
    x, k, scale = {"x": normal(5)}, {"k": np.array([3])}, {"scale": np.array(-1, np.float32)}
    module = assert_served(model(text, k=[1], scale=np.float32(2)), x, x | k, x | scale, x | k | scale)
    assert module.recipe.optional == ("k", "scale") and module.recipe.key(x) is None


def test_a_default_may_have_folded_a_branch_and_its_weights_away(tmp_path):
    text = """g(float[1,300] x, bool first) => (y) {
        z = If(first) <then_branch = t() => (r) {r = MatMul(x, a)}, else_branch = e() => (r) {r = MatMul(x, b)}>
        y = Reshape(z, flat)
    }"""
    a, b, x = normal(300, 50), normal(300, 50, seed=1), normal(1, 300)
    proto = model(text, first=True, a=a, b=b, flat=[-1], unused=normal(9000))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    module = load_onnx(tmp_path / "m.onnx")
    for path in tmp_path.iterdir():
        path.unlink()
    assert sorted(module.weights) == ["a", "b"] and len(module.recipe.model) < 1000
    variant = reimport(module.recipe, module.recipe.key({"x": x, "first": False}), module.weights)
    assert all(variant.weights[name] is module.weights[name] for name in "ab")
    assert_matches(served(module, {"x": x, "first": False}), [x[0] @ b])


def test_weights_keep_their_names_wherever_they_were_stored():
    text = """g(bool c, float[] x) => (float[] y) {
        z = If(c) <
            then_branch = t() => (r) <float[2] w = {1, 2}> {r = Mul(x, w)},
            else_branch = e() => (r) <float[2] w = {3, 4}> {r = Mul(x, w)}>
        y = Add(z, sparse)
    }"""
    proto = model(text)
    parts = onnx.numpy_helper.from_array(np.float32([7]), "sparse"), onnx.numpy_helper.from_array(np.array([1]))
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2]))
    module = module_of(proto)
    assert_matches(served(module, {"c": False, "x": [[1, 1]]}), [np.float32([[3, 11]])])
    module.weights["w.2"] = np.float32([5, 6])
    assert_matches(served(module, {"c": False, "x": [[1, 1]]}), [np.float32([[5, 13]])])


@pytest.mark.parametrize(
    "body",
    [
        "y = Relu(x)",
        "y = Transpose(x)",
        "y = Softmax(x)",
        "t = Transpose(x)   f = Flatten(t)   y = Neg(f)",
        "s = Shape(x)   y = ConstantOfShape(s)",
        "m = Cast<to=9>(x)   i = NonZero(m)   t = Transpose(i)   y = GatherND(x, t)",
        "y = If(yes) <then_branch = t() => (r) {r = Neg(x)}, else_branch = e() => (r) {r = Identity(x)}>",
    ],
)
def test_an_input_of_any_rank(body):
    proto = model(f"g(float[] x, bool yes) => (float[] y) {{{body}}}")
    feeds = [{"x": normal(*shape), "yes": np.array(True)} for shape in ((3,), (2, 3), (4, 1), (2, 3, 4))]
    recipe = assert_served(proto, *feeds).recipe
    assert len(set(map(recipe.key, feeds))) == 3


def test_an_open_input_that_holds_a_shape_or_a_window():
    proto = model("g(float[N] x, int64[] s) => (y) {t = Abs(x)   u = Cast<to=7>(s)   z = Reshape(t, u)   y = Neg(z)}")
    assert_served(proto, *({"x": normal(6), "s": np.array(s)} for s in ([6], [2, 3], [1, -1, 2])))
    proto = model("g(float[] x, float[] w) => (float[] y) {y = Conv(x, w)}")
    assert_served(
        proto, {"x": normal(1, 2, 5), "w": normal(3, 2, 2)}, {"x": normal(1, 1, 5, 5), "w": normal(1, 1, 3, 2)}
    )


def test_a_sequence_of_any_ranks():
    proto = model("g(seq(float[]) s, int64 i) => (float[] y) {x = SequenceAt(s, i)   y = Transpose(x)}")
    lists = [normal(2, 3)], [normal(2), normal(3, 4, 2)]
    assert_served(proto, *({"s": items, "i": np.array(-1)} for items in lists))


def test_a_placeholder_has_the_ports_and_never_a_result(level, tmp_path):
    module = module_of(model("g(float[] x, int32[N] n) => (y, z) {y = IsNaN(x)   z = SequenceConstruct(n)}"))
    program = module.program()
    assert [(port.name, port.shape) for port in program.inputs] == [("x", None), ("n", ("N",))]
    assert [(port.dtype, port.is_array) for port in program.outputs] == [(bool, False), (np.int32, True)]
    with pytest.raises(pir.PirError, match="cannot save this model: .* shape of 'x'"):
        program.save(tmp_path / "m.pir")
    with pytest.raises(pir.PirError, match="cannot print this model"):
        str(program)
    module.recipe = None
    with pytest.raises(pir.PirError, match="depends on the shape of 'x'"):
        run(module.program(), {"x": normal(2), "n": [1]}, level)


def test_a_fault_that_no_rank_would_mend_is_reported_at_once():
    with pytest.raises(pir.PirError, match="'axes' is not supported"):
        module_of(model("g(float[] x) => (float[] y) {y = Softmax<axes=1>(x)}"))


def test_a_default_that_is_given_may_make_a_rank_matter():
    text = """g(float[] x, bool same) => (float[] y) {
        y = If(same) <then_branch = t() => (r) {r = Identity(x)}, else_branch = e() => (r) {r = Transpose(x)}>
    }"""
    x = {"x": normal(2, 3)}
    assert assert_served(model(text, same=True), x, x | {"same": np.array(False)}).recipe.key(x) is None


def test_one_name_for_two_sizes():
    proto = model("g(float[B,N] a, float[B,N] b, float[M,M] c) => (y, z) {y = Concat<axis=1>(a, b)   z = Neg(c)}")
    agreed = {"a": normal(2, 3), "b": normal(2, 3, seed=1), "c": normal(2, 2)}
    recipe = assert_served(proto, agreed, agreed | {"b": normal(2, 5)}, agreed | {"c": normal(1, 4)}).recipe
    assert recipe.key(agreed) is None and recipe.key(agreed | {"c": [[1, 2]]}).untied
    for bad in (normal(2), [[1], [1, 2]], "text"):  # the main program explains these
        assert recipe.key(agreed | {"b": bad}) is None
