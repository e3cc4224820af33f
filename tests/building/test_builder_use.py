"""The builder as a user meets it: NumPy's meaning for operators and subscripts, and errors at the user's line."""

import numpy as np
import pytest
from support import assert_matches, run

import pir

rng = np.random.default_rng(0)
ARRAYS = {
    "x": rng.standard_normal((3, 4, 5)).astype(np.float32),
    "v": rng.standard_normal(5),
    "i": np.int32([-7, -1, 2, 3, 8]),
    "u": np.uint8([1, 2, 100, 200, 255]),
    "m": np.array([True, False, True, True, False]),
    "k": np.array(2),
}

EXPRESSIONS = """
x + v; 2 - x; x * i; i / 2; 7 / i; i // 2; i % 3; -7 % i; x // 0.3; x % -0.7; x ** 2; 2 ** x; i ** 2; abs(x) ** 0.5
u + u; u * 2; u + i; u - 3; -u; +x; i + 0.5; m * 2.0; m + i; m + m; m * m; x * np.float64(2); np.float32(2) * i
np.ones(5) + x; x + [1, 2, 3, 4, 5]; divmod(i, 3)[1]; m / m; u < 300; u == -1; x * k
i & 6; i | u; m ^ True; ~m; ~i; i << 2; i >> 1; x < v; 0 >= i; i == 2; m != (i > 0); u > i
x @ v; v @ v; x @ x.mT; np.ones((2, 4), 'f') @ x; i @ i
x.sum(); x.sum((0, -1), keepdims=True); m.sum(); i.mean(); x.mean(1); x.max(-1); i.min(); m.any(); x.all(0); v.prod()
x.argmax(); x.argmin(1); v.cumsum(); m.cumsum(); x.argsort(); x.T; x.transpose(1, 0, 2); x.reshape(-1, 10); x.reshape(60)
x.astype(np.int8); i.astype(bool); x.astype(float); x.sum(axis=None); x.reshape(k, -1)
x[1]; x[-1, 2]; x[..., 0]; x[:, None, 1:]; x[::-1, 1::2, -2::-2]; x[5:]; x[-9:9]; x[()]; x[None]; x[k]; x[:k, k:, ::k]
x[[2, 0]]; x[:, [0, 1], [4, -1]]; x[..., m]; x[x > 0]; x[[[0], [1]], [1, 2]]; x[0, [1, 2]]; x[[]]; x[np.int8(1)]
x[0, :, [1, 2]]; x[[0, 1], :, [1, 2]]; x[1, :, m]; x[:, 1, None, [0, 4]]; v[i % 5]; v[u % 5]; x[k, ..., k]; x[:, ::-k]
"""


def declared(b, dynamic=False):
    return {
        name: b.input(name, array.dtype, [None] * array.ndim if dynamic else array.shape)
        for name, array in ARRAYS.items()
    }


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("expression", [text.strip() for text in EXPRESSIONS.strip().replace("\n", ";").split(";")])
def test_it_means_what_numpy_means(expression):
    expected = eval(expression, {"np": np, **ARRAYS})
    for dynamic in (False, True):
        b = pir.Builder()
        program = b.build(eval(expression, {"np": np, **declared(b, dynamic)}))
        assert_matches(run(program, ARRAYS, level=0), [expected])


@pytest.mark.parametrize("key", ["1", "-1, ::2", "..., k", "k, :, 0", "[2, 0]", "..., m", "x > 0", ":, [0, 1], [4, 0]"])
def test_update_is_assignment(key):
    expected = ARRAYS["x"].copy()
    expected[eval(f"np.s_[{key}]", {"np": np, **ARRAYS})] = 9
    values = declared(b := pir.Builder())
    program = b.build(b.update(values["x"], eval(f"np.s_[{key}]", {"np": np, **values}), 9), values["x"])
    assert_matches(run(program, ARRAYS, level=0), [expected, ARRAYS["x"]])


MISTAKES = """
x + v[:3]; x @ x; x & x; u + 300; x + 'one'; x + None; bool(m); len(k); x[0, 0, 0, 0]; x[1.5]; x['a']; x[7]
x[::0]; x[0.5:]; x[..., ...]; x[m]; x.reshape(7); x.reshape(-1, -1); x.sum(3); x.sum((0, 0)); x.sum('a'); x.astype('U3')
x.astype('floot'); x.transpose(0, 0, 1); b.concat([]); b.concat([x, v]); b.where(x, 1, 2); b.zeros(-1); b.zeros([2.5])
b.input('x', 'f'); b.input('y', 'floot'); b.input('y', 'f', [-1]); b.input('y', 'f', 3); b.input(3, 'f'); b.constant([1, [2]])
b.weight(3, 1.0); b.exp('x'); b.append(x, 1); b.length(x); b.array('f') + 1; b.array('f').sum(); b.array('f').shape
b.pad(x, [1, 1]); b.softmax(i); b.conv(x, v); b.dim(x, 3); b.build(None); x + pir.Builder().constant(1.0)
b.if_(m, lambda: x, lambda: x); b.if_(k > 0, lambda: x, lambda: i); b.if_(k > 0, lambda: (x, x), lambda: x)
b.if_(k > 0, x, x); b.while_(k > 0, lambda n: n, k); b.while_(lambda n: n, lambda n: n, k)
b.while_(lambda n: n > 0, lambda n: n / 2, k); b.while_(lambda n: n > 0, lambda n: (n, n), k)
b.while_(lambda n: n > 0, lambda n: None, k); b.while_(lambda n: n > 0, lambda n: 0.5, k)
b.if_(k > 0, lambda: (seen.append(-x), x)[1], lambda: x) + seen[0]; b.build(x) and x + 1; b.build(x) and b.input('y', 'f')
float(k); range(k); np.asarray(x); b.softmax([1.0, 'a']); b.reshape('x', [1])
"""


@pytest.mark.parametrize("mistake", [text.strip() for text in MISTAKES.strip().replace("\n", ";").split(";")])
def test_a_mistake_raises_at_its_line(mistake):
    b = pir.Builder()
    with pytest.raises(pir.PirError) as caught:
        eval(compile(f"\n\n{mistake}", "user.py", "eval"), {"b": b, "pir": pir, "np": np, "seen": [], **declared(b)})
    assert (caught.value.place.file, caught.value.place.line) == ("user.py", 3)


def test_a_nest_200_deep_is_refused():
    b = pir.Builder()
    x = b.input("x", "float32")

    def nest(depth):
        return b.if_(x > depth, lambda: nest(depth - 1), lambda: x) if depth else -x

    with pytest.raises(pir.PirError, match="nested more than"):
        nest(200)


def test_the_builder_goes_on_after_a_mistake():
    b = pir.Builder()
    x = b.input("x", "float32", [2])
    with pytest.raises(pir.PirError) as caught:
        b.if_(x[0] > 0, lambda: x + [1, 2, 3], lambda: x)
    assert "lambda: x + [1, 2, 3]" in str(caught.value)
    assert_matches(run(b.build(x * 2), {"x": [1, 2]}, level=0), [np.float32([2, 4])])
