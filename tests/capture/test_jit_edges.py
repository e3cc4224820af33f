"""Aliases, conversions, errors and sizes are as in Python and NumPy."""

import ast
import functools
import itertools
import math
import sys
import tracemalloc
import warnings
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from jit_support import agree, assert_same
from numpy_cases import ARRAYS, CASES, SCOPE

import pir
from pir.numpy import method_for, rule_for

QUICK = {"opt_level": 0, "threads": 1}
X = np.array([1.0, -2.0, 4.0])


def idle_variants(call, most):
    """The call, and those with 0 or 1 for an integer, or with fewer arguments. One that does nothing may give a view."""
    yield call
    for count in range(min(len(call.args), most) + 1):
        for more in ([], [0], [1], [()]) if count < most else ([],):
            yield ast.Call(call.func, [*call.args[:count], *map(ast.Constant, more)], [])


def test_every_rule_says_if_numpy_may_give_a_view():
    missed = set()
    for text in itertools.chain(*CASES.values()):
        call = ast.parse(text, mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)) or text.startswith("F."):
            continue
        owner, name = eval(ast.unparse(call.func.value), SCOPE | ARRAYS), call.func.attr
        rule = method_for(name) if isinstance(owner, np.ndarray) else rule_for(getattr(owner, name))
        positional = [p for p in rule.signature.parameters.values() if p.kind <= p.VAR_POSITIONAL]
        most = len(positional) - 1 - isinstance(owner, np.ndarray)
        for variant, dtype in itertools.product(map(ast.unparse, idle_variants(call, most)), (None, np.int64, bool)):
            try:
                with warnings.catch_warnings(action="ignore"):
                    arrays = {key: x.astype(dtype or x.dtype) for key, x in ARRAYS.items()}
                    result = eval(variant, SCOPE | arrays)
            except Exception:
                continue
            results = result if isinstance(result, tuple | list) else [result]
            if not rule.views and any(np.shares_memory(x, y) for x in results for y in arrays.values()):
                missed.add(variant)
    assert not missed


@pytest.mark.parametrize(
    "alias",
    [
        np.float64,
        lambda a: np.diff(a, 0),
        lambda a: np.diff(a, n=0),
        lambda a: np.linalg.matrix_power(a, 1),
        lambda a: np.array(a, copy=None),
        lambda a: a.astype(float, copy=False),
        lambda a: sorted([(1, a)], key=lambda pair: pair[0])[0][1],
    ],
)
@pytest.mark.parametrize("known", [False, True])
def test_a_write_through_an_alias_is_seen_or_refused(alias, known):
    def f(x):
        a = np.ones((2, 2)) if known else x.copy()
        alias(a)[0] = 9
        return a

    try:
        agree(f, np.ones((2, 2)))
    except pir.PirError as error:
        assert any(words in error.message for words in ("share its memory", "copy=", "not supported"))


def test_what_is_a_copy_may_be_written():
    def f(x):
        a = x.copy()
        np.diff(a)[0] = np.float32(a)[0] = 9
        return a

    agree(f, X)


def test_sorted_gives_the_items_themselves():
    def f(x):
        buckets = [(2, []), (1, [])]
        for key, items in sorted(buckets):
            items.append(x * key)
        return buckets, sorted({"b": x, "a": -x}.items(), key=lambda pair: pair[0], reverse=True)

    agree(f, X)


def stored(v, dtype):
    y = np.zeros(2, dtype)
    y[:] = [v, v]
    return y


@pytest.mark.parametrize(
    "convert", [stored, lambda v, dtype: np.array([[v]], dtype), lambda v, dtype: np.asarray(v, dtype)]
)
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64])
def test_a_conversion_fails_where_numpys_does(convert, dtype):
    f = pir.jit(convert, **QUICK)
    for v in (127.9, -0.9, -128.5, 500.0, 1e30, math.nan, -(2.0**63), 2.0**63, 300, -1, np.int64(300), np.float32(300)):
        try:
            with np.errstate(all="ignore"):
                expected = convert(v, dtype)
        except (OverflowError, ValueError):
            with pytest.raises(pir.PirError, match="out of bounds"):
                f(v, dtype)
        else:
            if not isinstance(v, np.floating):  # C leaves it open what a float that is too large becomes
                assert_same(f(v, dtype), expected)


def as_statement(x, i):
    np.linalg.cholesky(x)


def as_unread_name(x, i):
    _ = np.linalg.inv(x + np.eye(2))


def by_index(x, i):
    x[i]


def by_shape(x, i):
    if i:
        x.reshape(i + 2, 1)


@pytest.mark.parametrize("validate", [as_statement, as_unread_name, by_index, by_shape])
@pytest.mark.parametrize("level", [0, 2])
def test_a_statement_that_is_there_for_its_error_keeps_the_state(validate, level):
    state = pir.State({"x": np.eye(2)})

    @pir.jit(opt_level=level, threads=1)
    def accept(x, i):
        validate(x, i)
        state["x"] = x

    accept(2 * np.eye(2), 0)
    with pytest.raises(pir.PirError):
        accept(-np.eye(2), 5)
    assert_same(state["x"].copy(), 2 * np.eye(2))


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.arange(9_000_000),
        lambda: np.arange(0, 1, 1e-7),
        lambda: np.linspace(0, 1, 9_000_000),
        lambda: np.eye(3000),
        lambda: np.indices((3000, 3000)),
        lambda: np.ones((3000, 3000), order="F"),
        lambda: np.hanning(9_000_000),
        lambda: np.arange(3000)[:, None] * np.arange(3000),
        lambda: np.repeat(np.arange(3), [3_000_000] * 3),
        lambda: np.ones((2, 2))[np.zeros((3000, 1), int), np.zeros(3000, int)],
    ],
)
def test_an_array_of_a_known_size_is_made_within_the_limit(make):
    f = pir.jit(lambda x: np.sort(make() * x), memory_limit="1MiB", **QUICK)
    tracemalloc.start()
    try:
        with pytest.raises(pir.errors.MemoryLimitError):
            f(0.5)
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


def test_a_large_known_array_is_still_known_where_it_must_be():
    agree(lambda x: x * np.linalg.svd(np.eye(100) * 2)[1].sum(), X)


def test_in_finds_the_very_nan():
    missing = [np.nan, -999.0]
    f = agree(lambda x: (np.nan in missing, float("nan") in missing, x in [1.0, x]), 2.0, math.nan)
    missing[0] = float("nan")
    with pytest.raises(pir.PirError, match="two NaNs"):
        f(2.0)
    with pytest.raises(pir.PirError, match="two NaNs"):
        agree(lambda x: x in [np.nan], 2.0)(np.nan)


def test_comparisons_of_whole_arrays_give_pythons_bool():
    agree(lambda x: np.allclose(x, x) + np.array_equal(x, x), X)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int8])
def test_a_list_of_sums_that_start_as_python_numbers(dtype):
    def f(x):
        total, squares, count = 0.0, 0, 0
        for v in x:
            total, squares, count = total + v, squares + v * v, count + 1
        y = np.zeros(2)
        y[:] = [total, squares]
        return np.array([total, squares]), np.stack([total, count]), np.array([[squares], [squares]]), y + [total, 1]

    agree(f, X.astype(dtype), X[:0].astype(dtype))


@pytest.mark.parametrize("join", [np.concatenate, np.stack, np.vstack, np.hstack, np.column_stack])
def test_an_array_is_the_sequence_of_its_rows(join):
    shapes = [(2, 3), (2, 3, 4), (3, 1, 2, 2), *([] if join is np.concatenate else [(3,)])]
    f = agree(lambda x: join(x), *(np.arange(math.prod(shape)).reshape(shape) for shape in shapes))
    with pytest.raises(pir.PirError, match="at least one array"):
        f(np.zeros((0, 3), int))


def test_the_rows_of_an_array_along_another_axis():
    agree(lambda x: (np.concatenate(x, -1), np.concatenate(x, None), np.stack(x, 1)), np.arange(24).reshape(2, 3, 4))


def test_bfloat16():
    def f(x, s):
        return x + x, x[0] * s, x.astype(np.float32).sum(), ml_dtypes.bfloat16(x[1])

    x = X.astype(ml_dtypes.bfloat16)
    agree(f, (x, x[2]))


def test_tensors_of_pytorch():
    torch = pytest.importorskip("torch")
    w = torch.ones(3, requires_grad=True)
    f = pir.jit(lambda x: x * w, **QUICK)
    assert_same(f(torch.arange(3.0)), np.arange(3, dtype=np.float32))
    w.data += 1
    assert_same(f(torch.ones(3, dtype=torch.bfloat16)), np.full(3, 2, np.float32))
    with pytest.raises(pir.PirError, match="pir.from_torch"):
        pir.jit(torch.nn.Linear(3, 1))(torch.ones(3))


def test_builtins_take_pythons_arguments_or_are_refused_by_name():
    agree(lambda a, n, m: (pow(a, n, m), pow(base=a, exp=2), round(number=a / 2)), (7, 12_345, 1_000_003), (-3, 5, -7))
    with pytest.raises(pir.PirError, match="cannot call int with these arguments"):
        pir.jit(lambda n: int("11", n))(2)


def test_sum_rounds_as_this_python_does():
    def f(x, rows):
        return sum([x, 1.0, -x]), sum([1e100, 1.0, -1e100]), sum(float(n) for n in rows), sum([x, 1.0, -x, rows[1]])

    agree(f, (1e100, np.array([1e100, 1, -1e100])), (math.inf, X), opt_level=2)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="these keywords came with Python 3.14")
def test_the_keywords_of_map_and_reduce():
    agree(lambda x: functools.partial(np.subtract, functools.Placeholder, 1)(x), X)
    f = agree(lambda x, y: functools.reduce(max, map(min, x, y, strict=True), initial=x[0]), (X, -X))
    with pytest.raises(pir.PirError, match="differ in length"):
        f(X, X[:2])


def test_an_entry_of_a_state_may_be_returned():
    state = pir.State({"w": X})
    f = pir.jit(lambda: state["w"], **QUICK)
    f()[:] = 0
    assert_same([f(), *f.program()()], [X, X])
    state["w"] = -X
    assert_same(f(), -X)


def test_keys_and_fields_name_the_outputs(tmp_path):
    class Box(NamedTuple):
        low: float
        high: float

    def detect(x):
        return {"x": x * 2, "box": Box(x.min(), x.max()), "self": [x, x]}

    names = ["x", "box.low", "box.high", "self.0", "self.1"]
    pir.compile(pir.jit(detect).program(X), **QUICK).save(tmp_path / "f.pirc")
    assert [port.name for port in pir.load_executable(tmp_path / "f.pirc").outputs] == names
    program = pir.jit(lambda x: (x, [x], {"loss": x})).program(X)
    assert [port.name for port in program.outputs] == ["out0", "out1", "out2.loss"]


def annotated(x, i):
    _: float = x[i]


def starred(x, i):
    _first, *_rest = x[i], 1


def idle_branch(x, i):
    if x[i] > 0:
        pass


def comprehension(x, i):
    [x[k] for k in range(i + 1)]


@pytest.mark.parametrize("check", [annotated, starred, idle_branch, comprehension])
def test_other_statements_that_are_there_for_their_error(check):
    state = pir.State({"n": 0})

    @pir.jit
    def f(x, i):
        state["n"] = state["n"] + 1
        check(x, i)

    f(np.ones(3), 2)
    with pytest.raises(pir.errors.RunError):
        f(np.ones(3), 3)
    assert state["n"] == 1
