"""What PyTorch exports after `squeeze` of a dynamic axis, whose result has one of two ranks."""

import io

import numpy as np
import onnx
import pytest
from onnx_support import assert_as_onnxruntime, imported, model, normal
from support import assert_matches, checked

SQUEEZED = """g(float[A,B] x, int64 n) => (y) {{
    dims = Shape<start=1>(x)   unit = Equal(dims, one)
    s = If(unit) <then_branch = t() => (r) {{r = Squeeze(x, one)}}, else_branch = e() => (r) {{r = Identity(x)}}>
    {}
}}"""
AFTER = {
    "zeros_like": "d = Shape(s)   z = ConstantOfShape(d)   y = Max(s, z)",
    "mask": "m = Greater(s, zero)   i = NonZero(m)   t = Transpose(i)   y = GatherND(s, t)",
    "shape_arithmetic": "d = Shape(s)   e = Concat<axis=0>(one, d)   f = Mul(e, one)   r = Reshape(s, f)   y = Neg(r)",
    "axes_from_the_rank": "d = Shape(s)   k = Size(d)   a = Range(first, k, step)   y = ReduceSum<keepdims=0>(s, a)",
    "in_a_loop": """d = Shape(s)
        rows = Loop(n, "") <body = b(int64 i, bool c) => (c, float[] z) {z = Expand(zero, d)}>   y = Add(rows, s)""",
    "many_parts": "a = Neg(s)   b = Abs(s)   c = Relu(s)   d = Exp(s)   y = Concat<axis=-1>(s, a, b, c, d)",
    "sequence": "items = SequenceConstruct(s, s)   t = ConcatFromSequence<axis=-1, new_axis=1>(items)   y = Neg(t)",
}


@pytest.mark.parametrize("name", AFTER)
def test_after_a_squeeze(name, level, device):
    proto = model(SQUEEZED.format(AFTER[name]), one=[1], zero=np.float32(0), first=0, step=1)
    feeds = ({"x": normal(4, size), "n": np.array(2)} for size in (1, 3))
    assert_as_onnxruntime(proto, *feeds, level=level, device=device)


def assigned(s, key, value):
    s = s.clone()
    s[key] = value
    return s


MODULES = {
    "zeros_like": lambda t, s: t.max(s, t.zeros_like(s)),
    "full_like": lambda t, s: t.where(s > 0, s, t.full_like(s, 2)),
    "mask": lambda t, s: s[s > 0],
    "masked_select": lambda t, s: s.masked_select(s > 0),
    "assign_a_number": lambda t, s: assigned(s, s > 0, 1.0),
    "assign_by_mask": lambda t, s: assigned(s, s > 0, s[s > 0] * 2),
    "assign_a_slice": lambda t, s: assigned(s, slice(1, None), s[:-1] * 2),
    "expand_as": lambda t, s: s.mean().expand_as(s) + s,
    "view_as": lambda t, s: (s.flatten() * 2).view_as(s).relu(),
    "stack": lambda t, s: t.stack([s, s + 1, s * 2, s * 3, -s, s * s]),
    "pad": lambda t, s: t.nn.functional.pad(s, (1, 1)),
    "normalize": lambda t, s: t.nn.functional.normalize(s, dim=0),
    "scatter": lambda t, s: t.zeros_like(s).scatter(0, s.argsort(0), s),
    "loss": lambda t, s: t.nn.functional.binary_cross_entropy_with_logits(s, t.ones_like(s)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODULES)
def test_pytorch_code_after_a_squeeze(name):
    torch = pytest.importorskip("torch")

    class Squeezing(torch.nn.Module):
        def forward(self, x):
            return MODULES[name](torch, x.squeeze(-1))

    file, names = io.BytesIO(), {"input_names": ["x"], "dynamic_axes": {"x": {0: "a", 1: "b"}}}
    torch.onnx.export(Squeezing(), (torch.tensor(normal(4, 1)),), file, dynamo=False, opset_version=17, **names)
    executable = checked(imported(onnx.load_from_string(file.getvalue())), 0)
    for x in (normal(4, 1), normal(7, 1)):
        assert_matches(executable.run({"x": x}), [Squeezing()(torch.tensor(x)).numpy()])
