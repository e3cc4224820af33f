"""Objects that a jit function makes and changes, and attributes that it assigns to objects from outside."""

import abc
import copy
import dataclasses
import functools
from dataclasses import InitVar, dataclass, field, replace
from types import SimpleNamespace

import numpy as np
import pytest
from cuda_support import emulated, gpu  # noqa: F401
from jit_support import agree, assert_same

import pir

X = np.array([3.0, -1.0, 4.0, 1.5])


@dataclass
class Orbit:
    place: np.ndarray
    speed: np.ndarray

    def advance(self, dt):
        self.speed = self.speed - dt * self.place / np.sum(self.place**2) ** 1.5
        self.place += dt * self.speed
        return self


@dataclass(frozen=True, slots=True)
class Vector:
    x: float
    y: float = 0.0

    def __add__(self, other):
        return Vector(self.x + other.x, self.y + other.y)

    def __rmul__(self, k):
        return type(self)(k * self.x, k * self.y)

    def __abs__(self):
        return (self.x**2 + self.y**2) ** 0.5

    @classmethod
    def diagonal(cls, k):
        return cls(k, y=k)


@dataclass
class Log:
    scale: InitVar[float]
    name: str = "log"
    items: list = field(default_factory=list)
    total: float = field(init=False, default=0.0)
    floor: float = field(init=False, compare=False)
    limit: int = field(default=3, kw_only=True)

    def __post_init__(self, scale):
        self.floor = -scale

    def add(self, item):
        self.items.append(item)
        self.total += item

    def __len__(self):
        return len(self.items)


@dataclass
class NamedLog(Log):
    extra: int = 7

    def add(self, item):
        super().add(2 * item)
        self.extra += 1


class Shape(abc.ABC):
    made = 10

    def __init__(self, size):
        super().__init__()
        self.__size = size

    @property
    def size(self):
        return self.__size

    @size.setter
    def size(self, size):
        self.__size = abs(size)

    @abc.abstractmethod
    def area(self):
        return 1

    @staticmethod
    def unit():
        return 0.5


class Tinted(Shape):
    def area(self):
        return 100 + super().area()


class Square(Shape):
    def area(self):
        return self.size**2 * super().area()


class Tile(Square, Tinted):
    def __init__(self, size, *, gap=1):
        super().__init__(size + gap)

    @functools.cached_property
    def first_area(self):
        return self.area()


class Ring:
    __slots__ = ("at", "data")

    def __init__(self, size):
        self.data, self.at = np.zeros(size), 0

    def __getitem__(self, i):
        return self.data[(self.at + i) % len(self.data)]

    def __setitem__(self, i, item):
        self.data[(self.at + i) % len(self.data)] = item

    def __iter__(self):
        for i in range(len(self.data)):
            yield self[i]

    def __call__(self, item):
        self[0] = item
        self.at += 1


CASES = []


def case(function):
    CASES.append(function)
    return function


@case
def orbits(x, n):
    orbit = Orbit(x + 0, x[::-1] * 0.1)
    for _ in range(n):
        orbit = orbit.advance(0.01)
    return orbit


@case
def vectors(x, n):
    v = Vector(1.0)
    for i in range(n):
        v = v + x[i % 4] * Vector.diagonal(0.5) if i % 2 else replace(v, y=float(i))
    return v, abs(v), v == Vector(1.0), v != Vector(1.0, 0.0), v == 3, dataclasses.asdict(v)


@case
def logs(x, n):
    log, other = NamedLog(2.0, limit=n), Log(1.0, "other")
    while len(log) < log.limit:
        log.add(x[len(log) % 4])
    return log, other, bool(log), isinstance(log, Log), type(other) is Log


@case
def shapes(x, n):
    shape = Tile(x[0], gap=n) if n % 2 else Square(x[1])
    shape.size -= 10
    shape.made += 1
    return shape.area(), shape.unit(), shape.made, Shape.made, shape


@case
def caches(x, n):
    tile = Tile(x[0])
    for _ in range(n):
        tile.size += tile.first_area / 1000
    return tile


@case
def rings(x, n):
    ring = Ring(3)
    for i in range(n):
        ring(x[i % 4])
        ring[1] += 1
    return list(ring), ring


@case
def namespaces(x, n):
    state = SimpleNamespace(best=None, inner=SimpleNamespace(count=0), gone=1)
    for i in range(n):
        if state.best is None or x[i % 4] < state.best:
            state.best, state.at = x[i % 4], i
            state.inner.count += 1
    del state.gone
    return state, hasattr(state, "at"), getattr(state, "at", -1)


@case
def by_name(x, n):
    v = SimpleNamespace()
    for field_ in dataclasses.fields(Vector):
        setattr(v, field_.name, n)
    return Vector(**vars(v)), dataclasses.astuple(Vector(x[0], x[1]))


@case
def aliases(x, n):
    a = Orbit(x + 0, x * 2)
    b, c, d = a, copy.copy(a), copy.deepcopy(a)
    for _ in range(n):
        b.advance(0.1)
    return a, c, d, a is b, a is c


@case
def in_a_list(x, n):
    bodies = [Orbit(x + i, x * i) for i in range(12)]
    for _ in range(n):
        for body in bodies:
            body.advance(0.1)
    return bodies


@case
def in_a_growing_list(x, n):
    path = [Vector(x[0], x[1])]
    for i in range(n):
        path.append(path[-1] + Vector(x[i % 4], x[0]))
    return path, max(path, key=abs), sum(v.x for v in path)


@case
def snapshots(x, n):
    orbit, history = Orbit(x + 0, x * 2), []
    for _ in range(n):
        history.append(copy.deepcopy(orbit.advance(0.1)))
    return history


@case
def changed_in_a_growing_list(x, n):
    balls = [SimpleNamespace(height=x[i % 4], hits=0) for i in range(n)]
    for _ in range(3):
        for ball in balls:
            ball.height -= 1
            if ball.height < 0:
                ball.height, ball.hits = -ball.height, ball.hits + 1
    return balls


@case
def pairs_in_a_growing_list(x, n):
    bodies = [Orbit(x + i, x * i) for i in range(n)]
    for i, a in enumerate(bodies):
        for b in bodies[i + 1 :]:
            pull = 0.1 * (b.place - a.place)
            a.speed += pull
            b.speed -= pull
        for b in bodies:
            if a is not b:
                a.place[0] += b.speed[1]
    return bodies


@case
def survivors(x, n):
    balls = [SimpleNamespace(height=x[i % 4]) for i in range(n)]
    for _ in range(n):
        for ball in balls:
            ball.height -= 0.5
        balls = [ball for ball in balls if ball.height > 0]
    return balls


@case
def in_a_dict(x, n):
    groups = {}
    for i in range(n):
        if i % 3 not in groups:
            groups[i % 3] = SimpleNamespace(total=np.zeros(4), count=0)
        groups[i % 3].total += x * i
        groups[i % 3].count += 1
    for group in groups.values():
        group.total = group.total / group.count
    return groups


@case
def by_its_dict(x, n):
    bag = SimpleNamespace(a=1)
    bag.__dict__.update(b=x, c=n)
    return bag


@case
def holds_itself(x, n):
    node = SimpleNamespace(total=0)
    node.itself = node
    for i in range(n):
        node.itself.total += i
    return node.total


@case
def matches(x, n):
    match Vector(n, 1.0):
        case Vector(0, y):
            return y
        case Vector(x=k):
            return k


@pytest.mark.parametrize("function", CASES)
def test_objects_that_the_function_makes(function):
    assert len(agree(function, *((X, n) for n in (0, 1, 2, 5))).executables) == 1


@pytest.mark.parametrize("function", [orbits, vectors, in_a_growing_list])
def test_compiled(function):
    agree(function, (X, 0), (X, 5), opt_level=2)


def test_on_a_gpu(gpu):  # noqa: F811
    def f(state, x, n):
        orbit = orbits(x, n)
        if orbit.place[0] > 0:
            state.calls += 1
        return orbit

    state = SimpleNamespace(calls=0)
    orbit = pir.jit(f, device="cuda")(state, X, 3)
    assert_same((orbit.place.get(), state.calls), (orbits(X, 3).place, 1))


def test_a_programs_outputs_are_named_by_attributes():
    assert [port.name for port in pir.jit(orbits).program(X, 1).outputs] == ["place", "speed"]


def test_a_generator_of_objects():
    def f(x, n):
        for i in range(n):
            yield Vector(x[i], i)

    assert_same(list(pir.jit(f, opt_level=0)(X, 3)), list(f(X, 3)))


def test_gradients_go_through_objects():
    def f(x):
        return orbits(x, 20).place.sum()

    (slope,) = pir.grad(f, "x")(X)
    np.testing.assert_allclose(slope, [(f(X + h) - f(X - h)) / 2e-6 for h in np.eye(4) * 1e-6], 1e-6)


def test_a_changed_class_is_seen(monkeypatch):
    compiled = agree(shapes, (X, 1))
    for name, member in (("made", 20), ("area", lambda self: 3), ("size", 5)):
        monkeypatch.setattr(Tinted if name == "area" else Shape, name, member)
        assert_same(compiled(X, 1), shapes(X, 1))


def test_an_argument_that_is_handed_on_is_itself():
    @pir.jit(opt_level=0)
    def f(v, n):
        for _ in range(n):
            v = replace(v, x=v.x + 1)
        return v

    for k in range(5):
        v = Vector(float(k), 2.0)
        assert f(v, 0) is v and f(v, 2) == Vector(k + 2.0, 2.0)
    assert len(f.executables) <= 2


def frozen(x, n):
    Vector(1.0).x = n


def abstract(x, n):
    return Shape(n)


def unknown_slot(x, n):
    Ring(2).other = n


def missing_on_this_path(x, n):
    state = SimpleNamespace()
    if n > 5:
        state.a = x
    return state.a


def one_of_two(x, n):
    a, b = SimpleNamespace(k=1), SimpleNamespace(k=2)
    (a if n else b).k = 3
    return a.k


def twice_in_a_list(x, n):
    balls = [SimpleNamespace(k=i) for i in range(n)]
    both = [ball for ball in balls for _ in range(2)]
    both[0].k = 7
    return both


def linked(x, n):
    node = None
    for i in range(n):
        node = SimpleNamespace(value=i, rest=node)
    return node


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (frozen, "FrozenInstanceError"),
        (abstract, "abstract class"),
        (unknown_slot, "no attribute 'other'"),
        (missing_on_this_path, "no attribute 'a'"),
        (one_of_two, "may share its memory"),
        (twice_in_a_list, "may share its memory"),
        (linked, "does not settle"),
    ],
)
def test_errors(function, message, monkeypatch):
    monkeypatch.setattr("pir.capture.flow.MOST_ROUNDS", 8)
    with pytest.raises(pir.PirError, match=message) as caught:
        pir.jit(function, opt_level=0)(X, 3)
    assert caught.value.place.file == __file__


# Objects from outside


class Filter:
    steps = 0

    def __init__(self):
        self.mean, self.sum, self.best, self.inner = np.zeros(4), np.zeros(4), None, SimpleNamespace(calls=0, log=[])

    def update(self, x, n):
        for _ in range(n):
            self.mean = 0.5 * self.mean + 0.5 * x
            self.sum += self.mean
            self.steps += 1
            self.inner.log.append(self.mean[0])
        assert self.steps < 100, "too many"
        if self.best is None or x[0] < self.best:
            self.best, self.at = x[0], Vector(self.steps, n)
        self.inner.calls += 1
        return self.mean.sum() + self.steps


@pytest.mark.parametrize("level", [0, 2])
def test_a_method_assigns_attributes(level):
    update, ours, theirs = pir.jit(Filter.update, opt_level=level, threads=1, check_leaks=True), Filter(), Filter()
    total = ours.sum
    for i in range(12):
        assert_same(update(ours, X - i % 5, i % 3), theirs.update(X - i % 5, i % 3))
        assert_same(ours, theirs)
        if i == 5:
            settled = update.executables
    assert ours.sum is total and update.executables == settled


def test_a_run_that_fails_assigns_nothing():
    mean = (ours := Filter()).mean
    with pytest.raises(pir.PirError, match="too many"):
        pir.jit(Filter.update, opt_level=0)(ours, X, 200)
    assert ours.mean is mean and (ours.steps, ours.best, ours.inner.calls, ours.inner.log) == (0, None, 0, [])


def test_two_arguments_may_be_one_object():
    def f(a, b):
        a.k += 1
        b.k *= 2
        return a.k

    compiled = pir.jit(f, opt_level=0)
    for k, same in enumerate((False, False, False, True, False, True)):
        results = []
        for function in (f, compiled):
            a = SimpleNamespace(k=k)
            b = a if same else SimpleNamespace(k=k)
            results.append((function(a, b), a, b))
        assert results[0] == results[1]


def test_attributes_keep_their_aliases():
    @pir.jit(opt_level=0)
    def f(state, x, n):
        state.a, state.b = state.b, state.a
        state.given = x
        state.c = state.d = x + 1
        if n:
            state.kept = x * 2

    state = SimpleNamespace(a=X + 1, b=X + 2, kept=X + 3)
    before = copy.copy(state)
    f(state, X, 0)
    assert state.a is before.b and state.b is before.a and state.kept is before.kept
    assert state.given is X and state.c is state.d


def shares(state, x):
    state.whole = x + 1
    state.part = state.whole[:2]


def streams(state, x):
    state.whole = x
    yield 1


def differentiates(state, x):
    def inner(y):
        state.whole = y
        return y.sum()

    return pir.grad(inner, "y")(x)


LOG = []


def reads_the_log(state, x):
    LOG.append(x)
    return LOG[0]


def reads_the_dict(state, x):
    entries = state.__dict__
    state.whole = x + 1
    return entries["whole"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (shares, "would share its memory"),
        (streams, "a generator cannot"),
        (differentiates, "cannot change what was made outside"),
        (reads_the_log, "also reads|out of range"),
        (reads_the_dict, "__dict__"),
    ],
)
def test_assignments_that_are_refused(function, message):
    state = SimpleNamespace(whole=X * 2)
    with pytest.raises(pir.PirError, match=message):
        list(pir.jit(function, opt_level=0)(state, X))
    assert list(vars(state)) == ["whole"] and (state.whole == X * 2).all()


def test_a_program_assigns_no_attribute():
    with pytest.raises(pir.PirError, match="a program cannot"):
        pir.jit(lambda state, x: setattr(state, "best", x)).program(Filter(), X)
