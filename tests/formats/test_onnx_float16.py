"""A float16 model keeps float32 between its ops."""

import numpy as np
import pytest
from onnx_support import assert_as_onnxruntime, imported, model, normal, session
from support import assert_matches, run

import pir
from pir.dialects.control import walk
from pir.dialects.program import Module
from pir.dialects.types import type_of

f16 = np.float16
X = f16([300, -2, 1000])
"""Its squares overflow float16."""


def test_a_norm_that_is_spelled_out(level, device):
    text = """g(float16[N] x) => (float16[N] y) {
        p = Pow(x, two)   m = ReduceMean(p)   s = Sqrt(m)   d = Div(x, s)   y = Mul(d, scale)
    }"""
    assert_as_onnxruntime(model(text, two=f16(2), scale=f16([1, 2, 3])), {"x": X}, level=level, device=device)


def branches(first, second):
    return f"<then_branch = t() => (r) {{r = {first}}}, else_branch = e() => (r) {{r = {second}}}>"


WAYS = {
    "views": "t = Unsqueeze(big, axes)   u = Concat<axis=0>(big, x)   v = Slice(u, axes, three)   z = Squeeze(t)",
    "casts": "t = Cast<to=10>(big)   u = CastLike(t, x)   z = Identity(u)",
    "if": f"z = If(yes) {branches('Identity(big)', 'Identity(x)')}",
    "if_of_two_ranks": f"t = If(yes) {branches('Identity(big)', 'Unsqueeze(x, axes)')}   z = Abs(t)",
    "loop": 'z = Loop(one, "", x) <body = b(int64 i, bool c, v) => (c, w) {w = Mul(v, v)}>',
    "loop_output": """t = Loop(one, "") <body = b(int64 i, bool c) => (c, float16[3] w) {w = Mul(x, x)}>
        z = Squeeze(t, axes)""",
    "scan": "z = Scan<num_scan_inputs=1, scan_output_directions=[0], body = b(v) => (w) {w = Identity(v)}>(big)",
    "sequence": "s = SequenceConstruct(x)   t = SequenceInsert(s, big)   z = SequenceAt(t, one)",
    "sequence_in_a_loop": """e = SequenceEmpty<dtype=10>()
        s = Loop(one, "", e) <body = b(int64 i, bool c, v) => (c, w) {w = SequenceInsert(v, big)}>
        z = ConcatFromSequence<axis=0>(s)""",
    "sequence_map": """s = SplitToSequence(big)   t = SequenceMap<body = b(v) => (w) {w = Abs(v)}>(s)
        z = ConcatFromSequence<axis=0>(t)""",
    "optional": "t = Optional(big)   z = OptionalGetElement(t)",
    "function": "z = local.Same(big)",
}


@pytest.mark.parametrize("way", WAYS)
def test_float32_passes_through(way):
    text = f"""g(float16[3] x, bool yes, int64 one) => (y, z) {{big = Mul(x, x)   {WAYS[way]}   y = Sqrt(z)}}
    <domain: "local", opset_import: ["": 21]> Same (a) => (b) {{b = Abs(a)}}"""
    outputs = run(imported(model(text, axes=[0], three=[3])), {"x": X, "yes": True, "one": 1}, 0)
    assert_matches(outputs, [abs(X), f16([np.inf, 4, np.inf])])


def test_sequences_keep_their_dtype_at_the_boundary(level):
    text = "g(seq(float16[N]) s, float16[M] x) => (t, o) {h = Neg(x)   t = SequenceInsert(s, h)   o = Optional(h)}"
    program = imported(model(text.replace("(t, o)", "(t, optional(float16[M]) o)")))
    assert_matches(run(program, {"s": [X[:1]], "x": X}, level), [[X[:1], -X], [-X]])


@pytest.mark.parametrize(
    "rest",
    [
        "y = Cast<to=1>(h)",
        "r = Transpose(h)   y = Cast<to=1>(r)",
        "r = Max(h, h)   y = Cast<to=1>(r)",
        "r = Relu(h)   y = Cast<to=1>(r)",
        "r = Relu(h)   t = Cast<to=10>(r)   s = Relu(t)   y = Cast<to=1>(s)",
        "r = Relu(h)   i = IsInf(r)   y = Cast<to=1>(i)",
        "r = Relu(h)   c = CastLike(x, r)   y = Cast<to=1>(c)",
        "k = Cast<to=10>(w)   z = Sub(h, h)   r = Add(k, z)   y = Cast<to=1>(r)",
    ],
)
def test_a_cast_rounds_where_it_does_in_onnxruntime(rest, level):
    x = np.float32([1.0001, 70000, 2049.3])
    proto = model(f"g(float[3] x) => (y) {{h = Cast<to=10>(x)   {rest}}}", w=x)
    np.testing.assert_array_equal(run(imported(proto), {"x": x}, level), session(proto).run(None, {"x": x}))


def test_each_output_has_its_declared_dtype():
    text = """g(float16[2,2] x, float[2] w, int64[2] i) => (norm, mean, eye, hot, power, other, bits) {
        h = Abs(x)   pair = ReduceMax<keepdims=0>(h, axes)   depth = ReduceMax<keepdims=0>(h)
        norm, mean = LayerNormalization(h, pair)   eye = EyeLike<dtype=1>(h)   hot = OneHot(i, depth, w)
        power = Pow(w, h)   other = Pow(h, w)   bits = BitCast<to=4>(h)
    }"""
    dtypes = [port.dtype.name for port in imported(model(text, 26, axes=[0])).outputs]
    assert dtypes == ["float16", "float32", "float32", "float32", "float32", "float16", "uint16"]


def test_weights_stay_float16_and_a_table_is_never_widened():
    table, w = normal(100, 4).astype(f16), normal(4, 30).astype(f16)
    program = imported(model("g(int64[N] i) => (y) {e = Gather(table, i)   y = MatMul(e, w)}", table=table, w=w))
    module = Module.view(program)
    assert {name: x.dtype for name, x in module.weights.items()} == {"table": f16, "w": f16}
    types = [type_of(x) for op in walk(module.body) for x in op.results]
    assert [t.dtype for t in types if t.shape == table.shape] == [f16]
    (gradient,) = run(pir.grad(program, wrt=["w"]), {"i": [3]}, 0)
    assert_matches(gradient, np.repeat(table[3][:, None], 30, 1))
