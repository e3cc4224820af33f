"""The user's properties, methods and operators are traced and guarded. None of them runs while a function is traced."""

import enum
import functools
import pickle
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from jit_support import agree, assert_same

import pir

QUICK = {"opt_level": 0, "threads": 1}
X = np.array([1.0, -2.0])
SCALE = 2.0


class Scaled:
    def __get__(self, instance, owner):
        return SCALE


class Members:
    __slots__ = ()
    constant = 2.0
    described = Scaled()

    @property
    def rate(self):
        return SCALE

    def method(self):
        return SCALE

    @classmethod
    def of_class(cls):
        return cls.constant

    @staticmethod
    def static():
        return SCALE

    def __call__(self):
        return SCALE

    def __getattr__(self, name):
        if name == "other":
            return SCALE
        raise AttributeError(name)


class Pair(NamedTuple):
    u: np.ndarray
    v: np.ndarray = np.ones(2)


class Plain(Members):
    pass


class Record(Members, Pair):
    __slots__ = ()


class Choice(Members, enum.Enum):
    ONE = 1


def all_members(o):
    return o.constant, o.described, o.rate, o.method(), o.of_class(), o.static(), o(), o.other


@pytest.mark.parametrize("o", [Plain(), Record(X, X), Choice.ONE], ids=["object", "named tuple", "enum"])
def test_a_replaced_member_is_seen(o):
    f = pir.jit(all_members, **QUICK)
    assert_same(f(o), all_members(o))
    replacements = {
        "constant": 3.0,
        "described": 4.0,
        "rate": property(lambda self: 5.0),
        "method": lambda self: 6.0,
        "static": staticmethod(lambda: 7.0),
        "__call__": lambda self: 8.0,
        "other": 9.0,
    }
    for name, new in replacements.items():
        with mock.patch.object(Members, name, new, create=True):
            assert_same(f(o), all_members(o))
    with mock.patch.dict(globals(), SCALE=10.0):
        assert_same(f(o), all_members(o))


def test_an_instance_may_come_to_hide_a_member():
    f, o = pir.jit(all_members, **QUICK), Plain()
    for name, new in {"described": 3.0, "other": 4.0, "method": lambda: 5.0}.items():
        f(o)
        setattr(o, name, new)
        assert_same(f(o), all_members(o))


class Vector(NamedTuple):
    x: float
    y: float

    def __add__(self, other):
        if not isinstance(other, Vector):
            return NotImplemented
        return Vector(self.x + other.x, self.y + other.y)

    def __radd__(self, other):
        return Vector(self.x + other, self.y + other)

    def __mul__(self, k):
        return Vector(self.x * k, self.y * k)

    __rmul__ = __mul__

    def __matmul__(self, array):
        return self.x * array + self.y

    def __isub__(self, k):
        return Vector(self.x - k, 0.0)

    def __neg__(self):
        return Vector(-self.x, -self.y)

    def __abs__(self):
        return (self.x**2 + self.y**2) ** 0.5

    def __bool__(self):
        return self.x > 0

    def __lt__(self, other):
        return abs(self) < abs(other)

    def __contains__(self, n):
        return self.x <= n <= self.y


def test_the_operators_of_a_named_tuple():
    def f(a, b, x):
        c = a
        c -= 1
        return (
            a + b,
            a * 2,
            3 * b,
            sum([a, b]),
            -a,
            a @ x,
            abs(b),
            c,
            bool(a),
            a < b,
            min(a, b),
            2 in b,
            Vector(1, 2) * 2,
        )

    agree(f, (Vector(-3.0, 4.0), Vector(1.0, 2.5), X), (Vector(1.0, 0.0), Vector(-9.0, 1.0), X))


def test_an_operator_that_is_added_later_is_seen():
    f = agree(lambda p: p * 2, (Pair(X, X),))
    with mock.patch.object(Pair, "__mul__", lambda self, k: self.u * k, create=True):
        assert_same(f(Pair(X, X)), X * 2)


def test_a_default_field_is_not_stale():
    f = agree(lambda x: Pair(x).v * x, X)
    Pair._field_defaults["v"][:] = 3
    assert_same(f(X), X * 3)


CALLS = []


class Unit(enum.Enum):
    INCH, FOOT = 1, 12

    def __mul__(self, n):
        return SCALE * self.value * n

    def __lt__(self, other):
        return CALLS.append("lt")

    def __str__(self):
        return CALLS.append("str")

    def __add__(self, other):
        return CALLS.insert(0, "add")


def test_what_an_enums_operator_reads_is_guarded():
    f = agree(lambda x: (x * (Unit.INCH * 3), Unit.FOOT * x), X)
    with mock.patch.dict(globals(), SCALE=2.54):
        assert_same(f(X), f.__wrapped__(X))


@pytest.mark.parametrize(
    "function",
    [
        lambda: sorted([Unit.FOOT, Unit.INCH]),
        lambda: (Unit.FOOT,) < (Unit.INCH,),
        lambda: f"{Unit.INCH}",
        lambda: "%s" % Unit.INCH,  # noqa: UP031
        lambda: "{}".format(Unit.INCH),  # noqa: UP032
        lambda: np.sum([Unit.INCH, Unit.FOOT]),
        lambda: Unit.INCH + 1,
    ],
)
def test_python_never_runs_an_operator_for_the_tracer(function):
    with pytest.raises(pir.PirError):
        pir.jit(function)()
    assert not CALLS


def test_a_named_tuple_that_hides_its_items_is_refused():
    class Batch(NamedTuple):
        rows: np.ndarray

        def __len__(self):
            return len(self.rows)

    with pytest.raises(pir.PirError, match="Batch.__len__"):
        pir.jit(lambda batch: len(batch))(Batch(X))


class Kernels:
    @staticmethod
    @pir.jit(**QUICK)
    def double(x):
        return x * 2


def test_a_jit_function_in_a_class_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(Kernels.double)) is Kernels.double


class Config(dict):
    def __getattr__(self, name):
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class Stored:
    def __get__(self, instance, owner):
        return vars(instance)["stored"]


class Proxy:
    rate = Stored()

    def __init__(self):
        self.stored = 2.0


class Watched:
    rate = 2.0

    def __getattribute__(self, name):
        return super().__getattribute__(name)


@pytest.mark.parametrize(("held", "name"), [(Config(rate=2.0), None), (Proxy(), "stored"), (Watched(), "rate")])
def test_a_lookup_that_cannot_be_traced_is_made_by_each_call(held, name):
    f = agree(lambda x: x * held.rate, X)
    for rate in (3.0, 4.0):
        held.update(rate=rate) if name is None else setattr(held, name, rate)
        assert_same(f(X), X * rate)


def test_a_lookup_with_effects_has_them_once_or_is_refused():
    class Counting:
        count = 0

        def __getattr__(self, name):
            self.count += 1
            return 1.0

    class Drawing:
        def __getattr__(self, name):
            return next(numbers)

    numbers, counting = iter(range(99)), Counting()
    drawing = Drawing()
    with pytest.raises(pir.PirError):
        pir.jit(lambda x: x * drawing.rate)(X)
    f = pir.jit(lambda x: x * counting.rate, opt_level=0)
    for calls in (1, 2, 3):
        assert_same(f(X), X * 1.0)
        assert counting.count == calls


def test_a_cached_property_may_call_a_jit_function():
    double = pir.jit(lambda x: x * 2)

    class Table:
        @functools.cached_property
        def rows(self):
            return double(X)

    table = Table()
    assert_same(pir.jit(lambda x: x + table.rows)(X), X * 3)
    assert_same(table.rows, X * 2)


class _Secretive:
    def __init__(self):
        self.__rate = 2.0

    def __scaled(self, __x):
        return __x * self.__rate

    def forward(self, x):
        def inner(__y):
            return self.__scaled(__y)

        return inner(x)


def test_private_names():
    agree(_Secretive().forward, X)


def test_a_lookup_that_is_added_later_is_seen():
    class Layer:
        @property
        def rate(self):
            return 2.0

    layer = Layer()
    f = agree(lambda x: x * layer.rate, X)
    Layer.__getattribute__ = lambda self, name: 5.0
    assert_same(f(X), X * 5)


def test_iterating_follows_the_class():
    class Pair(NamedTuple):
        first: float
        second: float

        def __reversed__(self):
            return [self.first]

    class Side(enum.Flag):
        LEFT = 1
        RIGHT = 2

    class Hiding(enum.EnumMeta):
        def __iter__(cls):
            yield 5

    class Hidden(enum.Enum, metaclass=Hiding):
        ONE = 1

    agree(lambda x: list(reversed(Pair(x, -x))), X)
    agree(lambda x: [x * side.value for side in (*Side, *(Side.LEFT | Side.RIGHT))], X)
    with pytest.raises(pir.PirError, match="__iter__"):
        pir.jit(lambda: list(Hidden))()
