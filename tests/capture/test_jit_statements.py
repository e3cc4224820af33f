"""Imports, `match`, `with`, `del`, `nonlocal` and starred targets in a jit function."""

import enum
import sys
import types
import warnings
from typing import NamedTuple

import numpy as np
import pytest
from jit_support import agree

import pir

X = np.array([3.0, 1.0, 4.0, 1.5])


def test_imports():
    def f(x, n):
        import math
        from math import pi  # fmt: skip
        from math import sqrt as root

        import numpy.linalg
        import numpy.linalg as la

        for _ in range(n):
            from numpy import tanh

            x = tanh(x)
        return math.cos(x[0]) + root(pi) + la.norm(x) + numpy.linalg.norm(x, 1)

    assert len(agree(f, (X, 0), (X, 2)).executables) == 1


def module_with(**names):
    module = types.ModuleType("jit_settings")
    vars(module).update(names)
    return module


def test_an_import_is_never_stale(monkeypatch):
    @pir.jit(opt_level=0)
    def f(x):
        import jit_settings
        from jit_settings import offset

        return x * jit_settings.scale + offset

    monkeypatch.setitem(sys.modules, "jit_settings", module := module_with(scale=2, offset=1))
    assert f(1) == f(1) == 3
    module.offset = 5
    assert f(1) == 7
    monkeypatch.setitem(sys.modules, "jit_settings", module_with(scale=10, offset=0))
    assert f(1) == 10
    monkeypatch.delitem(sys.modules, "jit_settings")
    with pytest.raises(pir.PirError, match="No module named 'jit_settings'"):
        f(1)


def test_an_import_that_fails_until_the_module_is_there(tmp_path, monkeypatch):
    @pir.jit(opt_level=0)
    def optional(x):
        try:
            from jit_optional import scale
        except ImportError:
            scale = 1
        else:
            x = x + 1
        return x * scale

    @pir.jit(opt_level=0)
    def on_one_path(x):
        if x > 0:
            import jit_optional

            return jit_optional.scale
        return 0

    assert (optional(2), on_one_path(0)) == (2, 0)
    with pytest.raises(pir.PirError, match="No module named 'jit_optional'"):
        on_one_path(1)
    (tmp_path / "jit_optional.py").write_text("scale = 7\n")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert (optional(2), on_one_path(1)) == (21, 7)
    finally:
        sys.modules.pop("jit_optional", None)


def test_a_relative_import(tmp_path, monkeypatch):
    (package := tmp_path / "jit_package").mkdir()
    (package / "tools.py").write_text("def twice(x):\n    return 2 * x\n")
    (package / "__init__.py").write_text(
        "def f(x):\n    from . import tools\n    from .tools import twice\n    return tools.twice(twice(x))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert pir.jit(__import__("jit_package").f, opt_level=0)(3) == 12
    finally:
        del sys.modules["jit_package"], sys.modules["jit_package.tools"]


class Mode(enum.Enum):
    LOW, HIGH = 1, 2


class Point(NamedTuple):
    x: float
    y: float


def by_value(x, n):
    total = 0.0
    for i in range(n):
        match i % 5:
            case 0 | 3:
                total += x[0]
            case 1:
                continue
            case k if k > 3 and total > 20:
                break
            case k:
                total -= k
    return total


def by_shape(x, n):
    k = -1
    match (n % 2, n > 4, x.shape):
        case (k, False, (_, _)):
            return "matrix", k
        case (0, False, [size]):
            return size, k
        case (1, True, _) | (_, False, ()):
            return "odd", k
        case (first, *rest):
            return first, len(rest)


def by_class(x, n):
    item = None if n == 0 else Point(n, 2.0) if n < 5 else n if n < 20 else x
    match item:
        case None:
            return 0
        case Point(1, y) | Point(x=2, y=y):
            return y
        case Point() as point:
            return point.x
        case int(k):
            return -k
        case np.ndarray(ndim=1):
            return item + 1


def by_name(x, n):
    match {"kind": "sum", "mode": Mode.HIGH, "n": n}:
        case {"kind": "mean"} | {"other": _}:
            return x.mean()
        case {"kind": "sum", "mode": Mode.HIGH, "n": 1}:
            return x.sum()


def by_length(x, n):
    match [i * i for i in range(n)]:
        case []:
            return 0, []
        case [only]:
            return only, []
        case [_, *middle, last]:
            return last, middle


def stars(x, n):
    first, *rest = x
    *most, before, last = [i for i in range(n + 2)]
    a, *none, b = 1, x
    return first, rest, most, before, last, a, none, b


def counts(x, n):
    calls, best = 0, None

    def visit(item):
        nonlocal calls, best
        calls += 1
        if best is None or item > best:
            best = item

    for i in range(n):
        visit(x[i % 4])
    return calls, best


def deletes(x, n):
    a, b, c = x + 1, x + 2, x + 3
    total = a + b + c
    del (a, b), c
    return total


def silences(x, n):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", RuntimeWarning)
        return np.log(x - n)


def rephrases_errors(x, n):
    count = 0
    try:
        y = x[n % 4] / (n + 1)
    except (IndexError, ZeroDivisionError) as error:
        raise ValueError("n is out of range") from error
    else:
        y += 1
    finally:
        count += 1
    try:
        if n > 2:
            return y, count
    except ValueError:
        raise
    return -y


@pytest.mark.parametrize(
    "function", [rephrases_errors, by_value, by_shape, by_class, by_name, by_length, stars, counts, deletes, silences]
)
def test_statements(function):
    agree(function, *((X, n) for n in (0, 1, 2, 3, 6, 7, 40)))


def test_too_few_values_for_a_star():
    def f(x):
        a, b, *rest = x
        return a

    with pytest.raises(pir.PirError, match="at least 2 values"):
        pir.jit(f, opt_level=0)(X[:1])


def test_warnings_cannot_become_errors():
    def f(x):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            return 1 / x

    with pytest.raises(pir.PirError, match="cannot turn them into errors"):
        pir.jit(f)(X)
