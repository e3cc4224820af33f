"""NumPy's functions on values, against NumPy itself and against finite differences."""

import ast
import contextlib
import inspect
import itertools
import operator
import re
import sys

import numpy as np
import pytest
import scipy.linalg
import scipy.special
from differences import assert_gradients, mixed
from numpy_cases import ARRAYS, CASES, SCOPE, SMOOTH
from support import ROOT, assert_matches, run

import pir
from pir.numpy import method_for, rule_for
from pir.numpy.table import RULES, Rule
from pir.numpy.ufuncs import FORMULAS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def inputs_of(b, arrays, dynamic):
    return {name: b.input(name, x.dtype, [None] * x.ndim if dynamic else x.shape) for name, x in arrays.items()}


def flattened(result):
    return list(result) if isinstance(result, tuple | list) else [result]


class ByRule(ast.NodeTransformer):
    """Sends each call through `call`, so that it reaches the rules that NumPy's dispatch does not lead to."""

    def visit_Call(self, node):
        self.generic_visit(node)
        if not isinstance(node.func, ast.Attribute):
            return node
        args = [node.func.value, ast.Constant(node.func.attr), *node.args]
        return ast.Call(ast.Name("call", ast.Load()), args, node.keywords)


def built(b, text, values, group=""):
    def call(owner, name, *args, **kwargs):
        if isinstance(owner, pir.Value):
            return method_for(name)(b, owner, *args, **kwargs)
        function = getattr(owner, name)
        return rule_for(function)(b, *args, **kwargs) if rule_for(function) else function(*args, **kwargs)

    tree = ast.parse(text, mode="eval")
    if group == "methods" or text.startswith(
        ("special.", "linalg.", "np.lib", "np.linspace", "np.zeros(", "np.empty(")
    ):
        tree = ast.fix_missing_locations(ByRule().visit(tree))
    return [b.value(x) for x in flattened(eval(compile(tree, text, "eval"), SCOPE | values | {"call": call}))]


def assert_all_match(b, checks, arrays, level=0):
    """Each check is a name, values, and what NumPy gives for them."""
    outputs = iter(run(b.build(*(x for _, values, _ in checks for x in values)), arrays, level))
    wrong = []
    for name, values, expected in checks:
        try:
            assert_matches([next(outputs) for _ in values], expected)
        except AssertionError as error:
            wrong.append(f"{name}: {error}")
    assert checks and not wrong, "\n".join(wrong)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("group", CASES)
def test_values_dtypes_and_shapes(group, dynamic):
    b = pir.Builder()
    values = inputs_of(b, ARRAYS, dynamic)
    checks = [(text, built(b, text, values, group), flattened(eval(text, SCOPE | ARRAYS))) for text in CASES[group]]
    assert_all_match(b, checks, ARRAYS)


def assert_slopes(b, results):
    loss = sum(mixed(b, [x * (1 + number / 7)]) for number, x in enumerate(results) if x.dtype == np.float64)
    assert_gradients(b.build(loss), [{name: ARRAYS[name] for name in SMOOTH}])


def smooth_values(b, dynamic):
    smooth = inputs_of(b, {name: ARRAYS[name] for name in SMOOTH}, dynamic)
    return {name: b.constant(x) for name, x in ARRAYS.items()} | smooth


@pytest.mark.parametrize(("group", "dynamic"), [*((group, True) for group in CASES), ("systems", False)])
def test_gradients(group, dynamic):
    b = pir.Builder()
    values = smooth_values(b, dynamic)
    rough = ('"f4"', "np.float32", "ddof=9", "* 900")  # rounded, infinite, or too steep for differences
    calls = [text for text in CASES[group] if re.search(rf"(?<!like=)\b[{SMOOTH}]\b", text)]
    assert_slopes(b, [x for text in calls if not any(map(text.count, rough)) for x in built(b, text, values, group)])


def test_every_rule_has_a_case(monkeypatch):
    called, original = set(), Rule.__call__
    monkeypatch.setattr(Rule, "__call__", lambda self, *a, **k: called.add(self) or original(self, *a, **k))
    b = pir.Builder()
    values = inputs_of(b, ARRAYS, False)
    for group, calls in CASES.items():
        for text in calls:
            built(b, text, values, group)
    elsewhere = ("pir.numpy.complex", "pir.numpy.fourier")  # these have tests of their own
    missed = [name for name, rule in RULES.items() if rule not in called and rule.build.__module__ not in elsewhere]
    assert [name for name in missed if name.split(".")[1] not in FORMULAS or name.endswith(("reduce", "late"))] == []


# Ufuncs

EDGES = [0.0, -0.0, 0.5, -0.5, 1, -1, 2.5, -3, 8, 100, np.inf, -np.inf, np.nan]
DIVISIONS = ("floor_divide", "remainder", "fmod", "divmod", "reciprocal")


@pytest.mark.parametrize("dtypes", ["??", "bb", "Bb", "Ql", "ee", "fh", "ff", "dd"])
def test_ufuncs_on_every_pair_of_edges(dtypes):
    left, right = (np.array(EDGES if np.dtype(c).kind == "f" else [0, 1, -1, 2, -3, 7, 100]).astype(c) for c in dtypes)
    b, checks = pir.Builder(), []
    arrays = {"x": left[:, None], "y": right, "divisor": right[right != 0], "power": right[right >= 0]}
    values = inputs_of(b, arrays, True)
    for name in FORMULAS.keys() - {"matmul"}:
        ufunc, second = getattr(np, name), "y"
        if right.dtype.kind != "f" and name in (*DIVISIONS, "power"):
            second = "power" if name == "power" else "divisor"
        operands = ["x", second][2 - ufunc.nin :]
        try:
            expected = flattened(ufunc(*map(arrays.get, operands)))
        except TypeError:
            with pytest.raises(pir.PirError, match=name):
                ufunc(*map(values.get, operands))
            continue
        checks.append((name, flattened(ufunc(*map(values.get, operands))), expected))
    assert_all_match(b, checks, arrays)


def test_gradients_of_ufuncs():
    b = pir.Builder()
    values = smooth_values(b, True)
    inside = {"arccosh": values["w"] + 1, **dict.fromkeys(("arcsin", "arccos", "arctanh"), values["w"] / 3)}
    positive = ("sqrt", "log", "log2", "log10", "log1p", "power", "float_power")
    results = []
    for name in FORMULAS:
        if "d" * (ufunc := getattr(np, name)).nin + "->d" in {types[: ufunc.nin + 3] for types in ufunc.types}:
            first = inside.get(name, values["w" if name in positive else "x"])
            results += flattened(ufunc(*[first, values["v"]][: ufunc.nin]))
    assert len(results) > 45
    assert_slopes(b, results)


class Number(pir.Value):
    weak = True


def test_a_weak_value_promotes_as_a_python_number():
    b, checks = pir.Builder(), []
    values = inputs_of(b, ARRAYS, True)
    calls = "np.add({}, c)", "np.less({}, c)", "np.where(m, {}, c)", "np.clip({}, c, None)", "np.maximum(c, c)"
    for number, name, call in itertools.product((True, 2, 0.5), "muf", calls):
        text, weak = call.format(name), Number(b, b.constant(number).ssa)
        checks.append((text, built(b, text, values | {"c": weak}), [eval(text, SCOPE | ARRAYS | {"c": number})]))
    assert_all_match(b, checks, ARRAYS)
    b = pir.Builder()
    with pytest.raises(pir.PirError, match="out of bounds for uint8"):
        run(b.build(np.add(ARRAYS["u"], Number(b, b.input("n", "int64").ssa))), {"n": 256}, 0)


# The functions that NumPy lacks. The tables compare them with their own forms for arrays.


def test_the_forms_for_arrays():
    x, y, p, v = map(ARRAYS.get, "xypv")
    F = pir.functions
    assert_matches(F.top_k(np.array([1, 5, 5, 0, 7]), 3), [np.array([7, 5, 5]), np.array([4, 1, 2])])
    assert_matches(F.logsumexp(x * 900, 1), scipy.special.logsumexp(x * 900, 1))
    assert_matches(F.gelu(x), x * scipy.special.ndtr(x))
    assert 0 < abs(F.gelu(x, approximate=True) - F.gelu(x)).max() < 1e-3
    assert_matches(F.attention(x, y, x), scipy.special.softmax(x @ y.T / 2, 1) @ x)
    assert_matches(F.attention(x, y, x, causal=True)[1:2], F.attention(x[1:2], y[:2], x[:2]))
    assert_matches(F.attention(x[2:], y, x, causal=True), F.attention(x[2:], y, x))
    assert not F.attention(p, y, x, causal=True)[0].any()
    heads, shared = np.stack([x, y, 2 * x, 2 * y]), np.stack([y, x])
    assert_matches(F.attention(heads, shared, shared)[1:3], [F.attention(y, y, y), F.attention(2 * x, x, x)])
    assert_matches(F.solve_triangular(p, v, lower=True), np.linalg.solve(np.tril(p), v))


# What the builder had before NumPy's functions worked


def test_the_builders_own_methods_keep_their_ways():
    b = pir.Builder()
    i = b.input("i", "int8", [2, 3])
    assert {x.dtype for x in (i.sum(), i.prod(axis=0), i.cumsum(), np.int8(2) * i)} == {np.dtype("int8")}
    assert i.sum(0, True).shape == (1, 3) and np.sum(i).dtype == np.int64
    assert i.sum(0, float).dtype == float and i.argmax(1, keepdims=True).shape == (2, 1)
    assert (i.std().dtype, i.ravel().shape, i.swapaxes(0, 1).shape) == (float, (6,), (3, 2))


OPERATORS = "add sub mul truediv floordiv mod pow matmul and_ or_ xor lshift rshift lt le gt ge eq ne".split()


@pytest.mark.parametrize("builder", [pir.Builder, pir.Builder.__base__], ids=["public", "internal"])
def test_an_array_on_the_left_of_an_operator(builder):
    b, left, right = builder(), np.int16([[5, 2], [3, 1]]), np.int8([2, 3])
    functions = [getattr(operator, name) for name in OPERATORS]
    outputs = [(name, function(left, b.constant(right))) for name, function in zip(OPERATORS, functions, strict=True)]
    assert_matches(run(b.finish(outputs).program(), {}, 0), [function(left, right) for function in functions])


# Refusals


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("np.fft.rfft(x * 1j)", "takes real numbers"),
        ("np.linalg.tensorinv(x)", "np.linalg.tensorinv is not supported"),
        ("np.gcd(i, i)", "np.gcd is not supported"),
        ("np.subtract.reduce(x)", "np.subtract.reduce is not supported"),
        ("np.add.at(x, 0, 1)", "np.add.at is not supported"),
        ("special.zetac(x)", "zetac is not supported"),
        ("x.sort()", "np.ndarray.sort is not supported"),
        ("np.exp(x, x)", "np.exp does not take `out=`"),
        ("np.ones(4).__iadd__(v)", "np.add does not take `out=`"),
        ("np.sum(x, where=m)", "np.sum does not take `where=`"),
        ("x.sum(where=m)", "sum does not take `where=`"),
        ("np.reshape(x, -1, order='F')", "does not take `order=`"),
        ("np.ravel(x, 'F')", "np.ravel: too many positional"),
        ("np.pad(x, 1, 'mean')", "`mode='mean'` is not supported"),
        ("np.quantile(x, 0.5, method='nearest')", "`method='nearest'`"),
        ("np.linalg.norm(x, 3)", "`ord=3`"),
        ("np.mean(x, dtype=int)", "`dtype=int64`"),
        ("np.sum(x, dtype=object)", "unsupported dtype"),
        ("np.sum(x, 2)", "axis 2 is out of range"),
        ("np.sum(x, n)", "until the run"),
        ("np.add(u, 300)", "out of bounds"),
        ("np.add(x, np.ma.ones(4))", "masked"),
        ("np.matmul(x, 2)", "no scalars"),
        ("np.linalg.cholesky(x)", "not square"),
        ("np.linalg.solve(a, x)", "does not suit"),
        ("np.linalg.inv(h[:, 1:])", "float16"),
        ("np.max(e)", "empty array has no maximum"),
    ],
)
def test_refused_at_the_users_line(text, message):
    values = inputs_of(pir.Builder(), ARRAYS, False)
    with pytest.raises(pir.PirError, match=re.escape(message)) as caught:
        eval(compile(f"\n\n{text}", "user.py", "eval"), SCOPE | values)
    assert (caught.value.place.file, caught.value.place.line) == ("user.py", 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("np.min(e, 0)", "empty array has no minimum"),
        ("np.median(e)", "empty array has no median"),
        ("np.squeeze(x[:1])", "give squeeze its axis"),
        ("np.split(x, 2)", "2 equal parts"),
        ("np.stack([v, v[:1]])", "concat"),
        ("np.tensordot(x, x.T)", "differ in size"),
        ("np.average(x, 1, w[:1])", "the array's sizes"),
        ("np.arange(0, 5, n - 3, like=x)", "step of np.arange is 0"),
        ("np.quantile(x, s + 1)", "between 0 and 1"),
        ("np.repeat(v, -k)", "negative"),
        ("np.bincount(-k)", "negative"),
        ("np.take(v, k + 1)", "out of"),
        ("np.unravel_index(k, (1, 3))", "out of range"),
        ("np.floor_divide(n, k)", "division by zero"),
        ("F.top_k(v, n + 2)", "larger than the axis"),
    ],
)
def test_what_only_the_run_can_find(text, message):
    b = pir.Builder()
    program = b.build(*built(b, text, inputs_of(b, ARRAYS, True)))
    with pytest.raises(pir.PirError, match=message):
        run(program, ARRAYS, 0)


# The table


def function_of(name):
    home = next(home for home in ("numpy", "scipy", "pir") if name.startswith(home))
    return operator.attrgetter(name.removeprefix(f"{home}."))(sys.modules[home])


def test_rules_take_their_arguments_in_numpys_order():
    compared = 0
    for name, rule in RULES.items():
        with contextlib.suppress(ValueError):  # older releases of NumPy give no signature for functions in C
            theirs = list(inspect.signature(function_of(name)).parameters.values())
            for own, their in zip(list(rule.signature.parameters.values())[1:], theirs, strict=False):
                if own.kind == own.POSITIONAL_OR_KEYWORD and their.kind == own.kind:
                    assert own.name == their.name, name
                    compared += 1
    assert compared > 200


def test_the_page_lists_every_function():
    page = (ROOT / "docs" / "numpy.md").read_text(encoding="utf-8").partition("## In a jit function")[0]
    listed = set()
    for form, names in re.findall(r"(?m)^\|[^|]*\| `([\w.]*\*[\w.]*)` \|(.*)\|$", page):
        listed |= {form.replace("*", name) for name in re.findall(r"`(\w+)", names)}
    shown = {re.sub(r"^np\.ndarray", "x", rule.name) for rule in RULES.values()}
    assert listed == {name for name in shown if not (name.endswith(".outer") and name.count(".") == 2)}
