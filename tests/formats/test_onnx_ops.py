"""What ONNX's node tests leave out: control flow in its odd forms, and ops against ONNX Runtime."""

import itertools

import numpy as np
import onnx
import pytest
from onnx_support import assert_as_onnxruntime, imported, model, normal, single
from support import assert_matches, checked, is_all_native, run, to_host

import pir
from pir import onnx_backend
from pir.dialects.control import WhileOp, walk
from pir.dialects.program import Module
from pir.formats.onnx.rules import RULES


def ops_in(program):
    return list(walk(Module.view(program).body))


def test_rules_take_every_attribute_and_input_of_every_opset():
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.domain == "" and schema.name in RULES and schema.since_version <= 29:
            if schema.since_version >= onnx.defs.get_schema(schema.name, max(11, schema.since_version)).since_version:
                inputs, rest, attributes = RULES[schema.name].signature
                assert set(schema.attributes) <= set(attributes), (schema.name, schema.since_version)
                assert rest or len(inputs) >= schema.max_input, (schema.name, schema.since_version)


@pytest.mark.parametrize(("op", "gates", "outputs"), [("RNN", 1, 2), ("GRU", 3, 2), ("LSTM", 4, 3)])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_recurrent_layers(op, gates, outputs, direction, device):
    count, lengths = 1 + (direction == "bidirectional"), np.int32([5, 2, 4])
    inputs = [normal(5, 3, 2), normal(count, gates * 4, 2), normal(count, gates * 4, 4), normal(count, gates * 8)]
    inputs += [lengths, normal(count, 3, 4)] + [normal(count, 3, 4, seed=1), normal(count, 12)] * (op == "LSTM")
    odd = {
        "RNN": {"activations": ["LeakyRelu"] * count, "activation_alpha": [0.3] * count},
        "GRU": {"linear_before_reset": 1, "activations": ["Sigmoid", "Softsign"] * count},
        "LSTM": {"input_forget": 1, "clip": 0.9},
    }
    for level, extra in ((0, {}), (2, odd[op])):
        case = single(op, inputs, outputs, hidden_size=4, direction=direction, **extra)
        assert_as_onnxruntime(*case, level=level, device=device)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "rule", ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
def test_resize(mode, rule):
    x, settings = normal(1, 2, 10, 7), {"mode": mode, "coordinate_transformation_mode": rule}
    assert_as_onnxruntime(*single("Resize", [x, None, np.float32([1, 1, 0.7, 2])], **settings))
    assert_as_onnxruntime(*single("Resize", [x, None, None, np.array([1, 2, 23, 3])], **settings))


@pytest.mark.parametrize("padding", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize("size", [7, 8])
def test_automatic_padding_of_dynamic_sizes(padding, size):
    x, window = normal(2, 4, size, 9), {"auto_pad": padding, "strides": [2, 3]}
    assert_as_onnxruntime(*single("Conv", [x, normal(6, 2, 4, 3), normal(6)], group=2, **window))
    assert_as_onnxruntime(*single("ConvTranspose", [x, normal(4, 3, 3, 4), normal(6)], group=2, **window))
    assert_as_onnxruntime(*single("MaxPool", [x], 2, kernel_shape=[3, 4], **window))
    for include in (0, 1):
        assert_as_onnxruntime(*single("AveragePool", [x], kernel_shape=[3, 4], count_include_pad=include, **window))


IMAGE, BYTES = normal(2, 3, 7, 8), np.random.default_rng(0).integers(0, 256, (4, 300), np.uint8)
BOXES = np.sort(abs(normal(2, 40, 2, 2)), axis=2).reshape(2, 40, 4)
ONE_NODE = {
    "ceil_average": (
        "AveragePool",
        [IMAGE],
        {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1, "count_include_pad": 1},
    ),
    "dilated_indices": (
        "MaxPool",
        [IMAGE],
        {"outputs": 2, "kernel_shape": [2, 3], "dilations": [2, 2], "pads": [1] * 4},
    ),
    "output_padding": (
        "ConvTranspose",
        [IMAGE, normal(3, 2, 3, 3)],
        {"strides": [3, 2], "pads": [2, 0, 0, 1], "output_padding": [2, 1]},
    ),
    "softmax_11": ("Softmax", [IMAGE], {"opset": 11, "axis": 2}),
    "log_softmax_11": ("LogSoftmax", [IMAGE], {"opset": 11}),
    "hardmax_11": ("Hardmax", [IMAGE], {"opset": 11}),
    "slice_backwards": ("Slice", [IMAGE, [-100, 5], [-200, -(2**63)], [2, -1], [-1, -2]], {}),
    "slice_9": ("Slice", [IMAGE], {"opset": 9, "starts": [1], "ends": [-1], "axes": [2]}),
    "pad_and_crop": ("Pad", [IMAGE, [0, 0, -1, 2, 0, 0, 3, -2]], {"mode": "reflect"}),
    "pad_10": ("Pad", [IMAGE], {"opset": 10, "pads": [0, 0, 1, 2] * 2, "value": 1.5}),
    "clip_10": ("Clip", [IMAGE], {"opset": 10, "max": 0.5}),
    "resize_10": ("Resize", [IMAGE, np.float32([1, 1, 2, 1.5])], {"opset": 10, "mode": "linear"}),
    "uneven_split": ("Split", [IMAGE], {"outputs": 3, "axis": 2, "num_outputs": 3}),
    "top_k_ties": ("TopK", [np.round(IMAGE), [3]], {"outputs": 2, "axis": 2}),
    "top_1_smallest": ("TopK", [np.round(IMAGE), [1]], {"outputs": 2, "largest": 0}),
    "roi_pool": (
        "MaxRoiPool",
        [IMAGE, np.float32([[1, 1, 2, 12, 9], [0, 10, 10, 30, 30]])],
        {"pooled_shape": [2, 3], "spatial_scale": 0.5},
    ),
    "roi_align": (
        "RoiAlign",
        [IMAGE, np.float32([[1, 2, 7, 5], [-3, 0, 12, 3]]), [1, 0]],
        {"output_height": 2, "output_width": 3},
    ),
    "suppression": ("NonMaxSuppression", [BOXES, normal(2, 3, 40), [9], np.float32([0.2]), np.float32([0])], {}),
    "nothing_to_suppress": (
        "NonMaxSuppression",
        [BOXES, normal(2, 3, 40), [9], np.float32([0.2]), np.float32([9])],
        {},
    ),
    "unique_rows": ("Unique", [np.sign(normal(30, 3))], {"outputs": 4, "axis": 0, "sorted": 0}),
    "einsum_chain": ("Einsum", [normal(2, 3, 4), normal(4, 5, 5), normal(2, 5)], {"equation": "...ij,jkk,...k->i..."}),
    "determinant": ("Det", [normal(3, 5, 5)], {}),
    "long_integer_product": ("MatMulInteger", [BYTES, BYTES.T.copy(), np.uint8(3)], {}),
    "gather_batches": ("GatherND", [IMAGE, [[[1, -1]], [[2, 0]]]], {"batch_dims": 1}),
    "empty_mean_axes": ("ReduceMean", [IMAGE, np.int64([])], {"noop_with_empty_axes": 1}),
    "integer_mean": ("ReduceMean", [np.int32([[1, 2], [-4, -1]]), [1]], {}),
    "per_group_norm": ("GroupNormalization", [normal(2, 4, 3), normal(4), normal(4, seed=1)], {"num_groups": 2}),
}


@pytest.mark.parametrize("name", ONE_NODE)
def test_one_node(name, device):
    op, inputs, settings = ONE_NODE[name]
    assert_as_onnxruntime(*single(op, inputs, **settings), device=device)


@pytest.mark.parametrize("size", [5, 33, 3001])
def test_top_k_of_a_long_axis_with_ties(size, device):
    x = np.round(normal(size, 3) * 2)
    x[:, 0] = -np.inf
    assert_as_onnxruntime(*single("TopK", [x, [5]], 2, axis=0), device=device)
    assert_as_onnxruntime(*single("TopK", [x[:, 1:].astype(np.int32), [5]], 2, axis=0, largest=0), device=device)


def test_axes_from_the_run_are_checked():
    executable = checked(imported(model("g(float[2,3,4] x, int64[2] a) => (y) {y = ReduceSum<keepdims=0>(x, a)}")), 0)
    x = normal(2, 3, 4)
    for axes in itertools.permutations(range(-3, 0), 2):
        assert_matches(executable.run({"x": x, "a": np.array(axes)}), [x.sum(axes)])
    for axes, message in (([0, 3], "out of range"), ([-1, 2], "named twice")):
        with pytest.raises(pir.PirError, match=message):
            executable.run({"x": x, "a": np.array(axes)})


def test_shape_arithmetic_folds():
    text = """g(float[2,6,4] x) => (y) {
        s = Shape(x)   b = Gather(s, zero)   u = Unsqueeze(b, axes)   t = Concat<axis=0>(u, rest)   y = Reshape(x, t)
    }"""
    program = imported(model(text, zero=0, axes=[0], rest=[-1]))
    assert program.outputs[0].shape == (2, 24)
    assert [op.name for op in ops_in(program) if op.operands] == ["pir.reshape", "pir.return"]


def test_pads_that_pytorch_shuffles_stay_static_where_they_are():
    text = """g(float[N,3] x) => (y) {
        n = Shape<end=1>(x)   listed = Concat<axis=0>(two, n, zeros)   pairs = Reshape(listed, square)
        turned = Slice(pairs, last, before, axis, last)   ends = Transpose(turned)   pads = Reshape(ends, last)
        y = Pad(x, pads)
    }"""
    proto = model(text, two=[1, 2], zeros=[0], square=[-1, 2], last=[-1], before=[-9], axis=[0])
    assert imported(proto).outputs[0].shape == (None, 6)
    assert_as_onnxruntime(proto, {"x": normal(2, 3)})


def test_a_size_is_measured_once_where_it_can_be_seen():
    text = """g(bool c, float[N] x) => (inner, a, b) {
        inner = If(c) <then_branch = t() => (r) {r = Shape(x)}, else_branch = e() => (r) {r = Shape(x)}>
        a = Shape(x)   b = Shape(x)
    }"""
    program = imported(model(text))
    assert [op.name for op in ops_in(program)].count("pir.dim") == 3
    assert_matches(run(program, {"c": False, "x": normal(5)}, 0), [np.array([5])] * 3)


SQUEEZE = """g(float[A,B,C] x) => (y, rank) {
    s = Shape<start=2>(x)   unit = Equal(s, one)
    z = If(unit) <then_branch = t() => (r) {r = Squeeze(x, two)}, else_branch = e() => (r) {r = Identity(x)}>
    w = Relu(z)   y = ReduceSum<keepdims=0>(w, last)   dims = Shape(w)   rank = Size(dims)
}"""


def test_branches_of_different_rank(level, device):
    proto = model(SQUEEZE, one=[1], two=[2], last=[-1])
    assert_as_onnxruntime(proto, {"x": normal(2, 3, 1)}, {"x": normal(2, 3, 4)}, level=level, device=device)


def test_a_rank_that_the_next_op_cannot_take_fails_only_its_runs():
    proto = model(SQUEEZE.replace("Relu(z)", "Gemm(z, m)"), one=[1], two=[2], last=[-1], m=normal(3, 5))
    assert imported(proto).outputs[0].shape == (None,)
    assert_as_onnxruntime(proto, {"x": normal(2, 3, 1)})
    with pytest.raises(pir.PirError, match="node 'w'.* it needs two matrices"):
        run(imported(proto), {"x": normal(2, 3, 4)})


def test_squeeze_without_axes_on_dynamic_sizes():
    proto = model("g(float[A,1,B] x) => (y) {z = Squeeze(x)   y = Neg(z)}")
    assert_as_onnxruntime(proto, *({"x": normal(a, 1, b)} for a in (1, 2) for b in (1, 3)))


def test_a_branch_that_cannot_work_fails_only_when_taken(level):
    text = """g(bool c, float[3] x) => (y) {
        y = If(c) <then_branch = t() => (r) {r = Reshape(x, square)}, else_branch = e() => (r) {r = Neg(x)}>
    }"""
    executable = checked(imported(model(text, square=[2, 2])), level)
    assert_matches(executable.run({"c": False, "x": normal(3)}), [-normal(3)])
    with pytest.raises(pir.PirError, match=r"cannot reshape \[3\] to \[2, 2\]"):
        executable.run({"c": True, "x": normal(3)})


def test_declared_shapes_are_not_trusted():
    text = "g(float[N] x) => (float[7] y) <float[7] z> {z = Neg(x)   y = Abs(z)}"
    assert_matches(run(imported(model(text)), {"x": normal(3)}), [abs(normal(3))])
    text = "g(float[N] x, int64[R] s) => (y) <float[A,B] z> {z = Reshape(x, s)   y = Transpose(z)}"
    executable = checked(imported(model(text)), 0)
    assert_matches(executable.run({"x": normal(6), "s": [2, 3]}), [normal(6).reshape(2, 3).T])
    with pytest.raises(pir.PirError, match=r"shape \[1, 2, 3\] is not a"):
        executable.run({"x": normal(6), "s": [1, 2, 3]})


def test_a_while_loop_has_no_counter_and_obeys_its_body():
    text = """g(float x) => (y) {
        y = Loop("", "", x) <body = b(int64 i, bool c, float v) => (more, w) {w = Add(v, v)   more = Less(w, top)}>
    }"""
    program = imported(model(text, top=np.float32(100)))
    assert [len(op.results) for op in ops_in(program) if isinstance(op, WhileOp)] == [1]
    assert_matches(run(program, {"x": 3.0}), [np.float32(192)])


def test_a_loop_value_may_change_its_rank(level):
    text = """g(int64 n, float x) => (y) {
        y = Loop(n, "", x) <body = b(int64 i, bool c, v) => (c, w) {w = Add(v, pair)}>
    }"""
    executable = checked(imported(model(text, pair=np.float32([1, 2]))), level)
    assert_matches(executable.run({"n": 0, "x": 5.0}), [np.float32(5)])
    assert_matches(executable.run({"n": 3, "x": 5.0}), [np.float32([8, 11])])


def test_a_loop_reads_a_sequence_that_starts_empty(level):
    text = """g(int64 n, float[2] x) => (y, all) {
        none = SequenceEmpty()
        items, all = Loop(n, "", none) <body = b(int64 i, bool c, seq(float) s) => (c, longer, i) {
            later = Greater(i, zero)
            v = If(later) <
                then_branch = t() => (r) {p = SequenceAt(s, last)   r = Add(p, p)},
                else_branch = e() => (r) {r = Identity(x)}>
            longer = SequenceInsert(s, v)
        }>
        y = ConcatFromSequence<axis=-1, new_axis=1>(items)
    }"""
    outputs = run(imported(model(text, zero=0, last=-1)), {"n": 3, "x": normal(2)}, level)
    assert_matches(outputs, [normal(2)[:, None] * np.float32([1, 2, 4]), np.arange(3)])


def test_optionals_pass_through_branches_and_the_boundary():
    text = """g(optional(float[2]) x) => (optional(float[2]) y, has) {
        has = OptionalHasElement(x)
        y = If(has) <
            then_branch = t() => (r) {v = OptionalGetElement(x)   w = Neg(v)   r = Optional(w)},
            else_branch = e() => (r) {r = Identity(x)}>
    }"""
    prepared = onnx_backend.prepare(model(text), check_leaks=True)
    assert_matches(list(prepared.run([normal(2)])), [-normal(2), True])
    assert prepared.run({"x": None})["y"] is None
    assert_matches(run(imported(model(text)), {"x": []}), [[], False])


def test_local_functions_nest_and_pass_attributes():
    text = """g(float[N] x) => (y, z) {y = local.Twice<slope=0.5>(x)   z = local.Twice(x)}
    <domain: "local", opset_import: ["": 21, "local": 1]>
    Twice <slope: float = 0.1> (a) => (c) {b = local.Leak<k: float = @slope>(a)   c = local.Leak(b)}
    <domain: "local", opset_import: ["": 21]>
    Leak <k> (a, unused) => (b) {b = LeakyRelu<alpha: float = @k>(a)}"""
    x = np.float32([-100, 1])
    assert_matches(run(imported(model(text)), {"x": x}), [np.float32([-0.5, 1]), np.float32([-0.1, 1])])


def test_initializers_are_weights_under_their_names():
    text = """g(bool c, float[2] x, float scale) => (y) {
        z = If(c) <
            then_branch = t() => (r) <float[2] w = {1, 2}> {r = Mul(x, w)},
            else_branch = e() => (r) <float[2] w = {3, 4}> {r = Mul(x, w)}>
        y = Mul(z, scale)
    }"""
    program = imported(model(text, scale=np.float32(2)))
    assert [port.name for port in program.inputs] == ["c", "x"]
    executable = pir.compile(program)
    assert sorted(executable.weights) == ["scale", "w", "w.2"]
    executable.weights["scale"] = np.float32(10)
    assert_matches(executable.run({"c": False, "x": [1, 1]}), [np.float32([30, 40])])


def test_draws_sorts_suppression_and_transforms_are_native():
    text = """g(float[B, N] x, float[1, M, 4] boxes, float[1, C, M] scores, float[1, L, 1] wave, int64[1] k, int64 hop,
                bool training) => (u, n, coin, m, d, at, distinct, kept, spectrum, frames) {
        u = RandomUniformLike(x)   n = RandomNormalLike(x)   coin = Bernoulli(x)   m = Multinomial(x)
        d = Dropout(x, half, training)   top, at = TopK(x, k)   distinct = Unique(x)
        kept = NonMaxSuppression(boxes, scores, k, half, half)
        spectrum = DFT(wave)   frames = STFT(wave, hop, "", hop)
    }"""
    assert is_all_native(checked(imported(model(text, half=np.float32(0.5))), threads=1))


def test_random_numbers_have_their_distributions(level, device):
    text = """g(float[40000] p, bool training) => (u, n, b, m, d, kept) {
        u = RandomUniform<shape=[40000], low=1.0, high=3.0, seed=1.0>()
        n = RandomNormalLike<mean=2.0, scale=3.0, seed=2.0>(p)
        b = Bernoulli<seed=3.0>(p)
        m = Multinomial<sample_size=40000, seed=4.0>(logits)
        d, kept = Dropout<seed=5>(p, ratio, training)
    }"""
    program = imported(model(text, logits=np.log(np.float32([[1, 2, 7]])), ratio=np.float32(0.25)))
    u, n, b, m, d, kept = run(program, {"p": np.full(40000, 0.3, np.float32), "training": True}, level, device)
    assert 1 <= u.min() and u.max() <= 3 and abs(np.corrcoef(u[1:], u[:-1])[0, 1]) < 0.02
    np.testing.assert_allclose(np.histogram(u, 4, (1, 3))[0] / 40000, 0.25, atol=0.01)
    np.testing.assert_allclose([n.mean(), n.std(), (abs(n - 2) > 6).mean()], [2, 3, 0.0455], rtol=0.06)
    np.testing.assert_allclose(
        [b.mean(), kept.mean(), *np.bincount(m[0]) / 40000], [0.3, 0.75, 0.1, 0.2, 0.7], atol=0.01
    )
    assert_matches(d, kept * np.float32(0.4))


@pytest.mark.parametrize("seed", ["", ", seed=7.0"])
def test_each_node_trip_and_run_draws_its_own_numbers(seed, level, device):
    text = f"""g(int64 n) => (a, b) {{
        a, b = Loop(n, "") <body = g(int64 i, bool c) => (c, u, v) {{
            u = RandomUniform<shape=[2], dtype=11{seed}>()   v = RandomUniform<shape=[2], dtype=11>()
        }}>
    }}"""
    executable = checked(imported(model(text)), level, device)
    first, second = (np.stack(to_host(executable.run({"n": 3}))) for _ in range(2))
    assert len(np.unique(first)) == 12
    assert (first == second).all(axis=(1, 2)).tolist() == [bool(seed), False]


def test_the_backend_interface():
    node = onnx.helper.make_node("Add", ["a", "b"], ["c"])
    assert_matches(onnx_backend.run_node(node, [normal(2), normal(1)]).c, normal(2) + normal(1))
    good, bad = model("g(float[2] x) => (y) {y = Neg(x)}"), model("g(float[2] x) => (y) {y = local.Odd(x)}")
    assert_matches(onnx_backend.run_model(good, normal(2))["y"], -normal(2))
    assert [onnx_backend.is_compatible(good), onnx_backend.is_compatible(bad)] == [True, False]
    assert [onnx_backend.supports_device("CPU"), onnx_backend.supports_device("TPU")] == [True, False]
    with pytest.raises(pir.PirError, match=r"takes the inputs \['x'\], and 2 are given"):
        onnx_backend.run_model(good, [normal(2)] * 2)
