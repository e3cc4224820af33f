"""Random numbers, which the real generator gives in the run. So they, and its state afterwards, are Python's."""

from __future__ import annotations

import functools
import operator
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pir.base import generators, templates
from pir.base.dtypes import kind_of
from pir.base.generators import Generators
from pir.capture.effects import calling, returns
from pir.capture.effects.distributions import DISTRIBUTIONS, OF_PYTHON, REQUIRED, STANDARD, Distribution
from pir.capture.effects.objects import Bound, Dice, Seed
from pir.capture.effects.packing import Packing
from pir.capture.effects.returns import Leaf
from pir.capture.library import sampling
from pir.capture.objects import Array, Dict, List, Refusal, Scalar, class_of, is_number, is_numpy, is_plain, is_tuple
from pir.capture.tracer import Tracer
from pir.dialects.building.value import Value
from pir.dialects.overrides import StopGradientOp
from pir.dialects.python import DrawOp
from pir.dialects.types import F64, I64, TensorType

_KEY = returns.number(int)
_LONG = np.dtype("long")
"""The integers of a RandomState."""


# Generators


def _key_of(t: Tracer, dice: Dice) -> Value:
    if dice.key is None:
        dice.key = _opened(t, dice.real)
    return dice.key


def _opened(t: Tracer, generator: Any) -> Value:
    """The key of one from outside. Every later region must see it."""
    packing = Packing(t)
    template = packing.outside(generator)

    def run(dice: Generators | None, operands: list[Any]) -> list[np.ndarray]:
        assert dice
        return [np.array(dice.open(templates.built(template, operands)))]

    with t.b.inside(t.b.root):
        return t.value(calling.emit(t, "random generator", run, packing.values, _KEY, draws=True))


def seed(cls: type, t: Tracer, /, *args: Any, **kwargs: Any) -> Seed:
    packing = Packing(t)
    return Seed(cls, packing.called(cls, args, kwargs), packing.values)


def made(make: Callable[..., Any], cls: type, t: Tracer, /, *args: Any, **kwargs: Any) -> Dice:
    """`make(*args, **kwargs)`, which gives a new generator of the class `cls` from a seed."""
    seeds = [*args, *kwargs.values()]
    if seeds and isinstance(seeds[0], Dice) and make is np.random.default_rng and seeds[0].cls is cls:
        return seeds[0]
    if any(isinstance(x, Dice | np.random.BitGenerator) for x in seeds):
        raise Refusal("a jit function makes a generator from a seed, and not from another; make it outside")
    packing, site = Packing(t), None if t.recursion.is_inside else object()
    template = packing.arguments(args, kwargs)

    def run(dice: Generators | None, operands: list[Any]) -> list[np.ndarray]:
        assert dice
        args, kwargs = templates.built(template, operands)
        return [np.array(dice.adopt(make(*args, **kwargs), site))]

    is_seeded = bool(seeds) and (is_number(seeds[0]) or is_numpy(seeds[0]))
    key = t.value(calling.emit(t, make.__name__, run, packing.values, _KEY, draws=True, repeats=is_seeded))
    return Dice(cls, key)


# Calls


class _Call:
    """A call of one method, which Python or native code makes."""

    def __init__(self, t: Tracer, dice: Dice, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.t, self.dice, self.name, self.args, self.kwargs = t, dice, name, args, kwargs
        self.is_legacy = dice.cls is np.random.RandomState
        self.integers = _LONG if self.is_legacy else I64
        self.function: Callable[..., Any] = getattr(dice.cls, name)

    def bound(self, *names: str) -> dict[str, Any]:
        """The arguments that are given, by name."""
        given = dict(zip(names, self.args, strict=False)) | self.kwargs
        if len(given) != len(self.args) + len(self.kwargs) or not given.keys() <= set(names):
            raise TypeError(f"{self.name} takes the arguments {', '.join(names)}, each once")
        return given

    def in_python(self, expected: Any, extra: Sequence[Value] = (), **settings: Any) -> Any:
        packing, name, function = Packing(self.t), self.name, self.function
        key = packing.operand("number", _key_of(self.t, self.dice))[1]
        template = packing.arguments(self.args, self.kwargs)

        def run(dice: Generators | None, operands: list[Any]) -> list[np.ndarray]:
            assert dice
            args, kwargs = templates.built(template, operands)
            return [*returns.arrays_of(expected, function(dice[int(operands[key])], *args, **kwargs), name)]

        operands = [*packing.values, *extra]  # whether it repeats is decided where its generator is made or opened
        return calling.emit(self.t, name, run, operands, expected, draws=True, repeats=True, **settings)

    def drawn(self, expected: Leaf, size: Any, routine: str, accepted: Any, arguments: Sequence[Any]) -> Any:
        """By `routine` in a run where the parameters are `accepted`, and else by Python."""
        t, sizes = self.t, _sizes(self.t, size)
        if sizes is None or not _has(routine) or expected.dtype.itemsize != 8:
            return self.sized(self.in_python(expected), size)
        for count in sizes:
            accepted = accepted & (count >= 0)
        extra = [_key_of(t, self.dice), *map(t.value, arguments), *sizes]

        def natively() -> Any:
            return self.in_python(expected, extra, op=DrawOp, routine=routine, count=len(arguments))

        return self.sized(t.branch(accepted, natively, lambda: self.in_python(expected)), size)

    def sized(self, result: Any, size: Any) -> Any:
        """With the sizes that are known in its type."""
        sizes = _sizes(self.t, size)
        if not sizes or not isinstance(result, Array):
            return result
        shape = [None if n.const is None or n.const < 0 else int(n.const) for n in sizes]
        shape += [None] * (result.ndim - len(shape))
        return Array(self.t.b.narrowed(self.t.value(result), TensorType(result.dtype, shape)))


def _has(routine: str) -> bool:
    if routine.startswith("legacy_"):
        return generators.has_routine("random_standard_uniform") and generators.spare_offset() is not None
    return routine.startswith("python_") or (bool(routine) and generators.has_routine(routine))


def _is_one(x: Any, kinds: str) -> bool:
    """Whether `x` is a single number of one of NumPy's `kinds`, which a float64 or an int64 can stand for."""
    if isinstance(x, Array) or not (is_number(x) or is_numpy(x)):
        return False
    dtype = np.dtype(class_of(x))
    return dtype.kind in kinds and dtype != np.uint64 and (type(x) is not int or abs(x) < 2**63)


def _is_real(x: Any) -> bool:
    return kind_of(x.dtype) in "iuf" if isinstance(x, Array) else _is_one(x, "iuf")


def _entries(t: Tracer, size: Any) -> list[Any]:
    is_sequence = is_tuple(size) or isinstance(size, List) or (isinstance(size, Array) and size.ndim)
    return [] if size is None else t.unpacked(size) if is_sequence else [size]


def _sizes(t: Tracer, size: Any) -> list[Value] | None:
    """None unless they are plain integers."""
    entries = _entries(t, size)
    return [t.value(x).astype(I64) for x in entries] if all(_is_one(x, "iu") for x in entries) else None


def _rank(t: Tracer, x: Any) -> int:
    return int(t.call(np.ndim, x))


def _result(t: Tracer, number: type, dtype: Any, size: Any, parameters: Sequence[Any]) -> Leaf:
    rank = max((_rank(t, x) for x in parameters), default=0) if size is None else len(_entries(t, size))
    return returns.number(number) if size is None and not rank else returns.array(dtype, rank)


def _dtype(t: Tracer, x: Any) -> np.dtype[Any]:
    if not is_plain(x):
        raise Refusal("the dtype of random numbers must be known before the run")
    return np.dtype(x)


def _of_distribution(call: _Call, row: Distribution) -> Any:
    t, given = call.t, call.bound(*row.parameters, "size", *(() if call.is_legacy else row.options))
    if (out := given.pop("out", None)) is not None:
        return t.call(sampling.filled, out, Bound(call.dice, call.name), Dict(given))
    parameters, size = [given.get(name, default) for name, default in row.parameters.items()], given.get("size")
    if any(x is REQUIRED for x in parameters):
        raise TypeError(f"{call.name} needs the arguments {', '.join(row.parameters)}")
    dtype = _dtype(t, given.get("dtype", float)) if row.gives is float else call.integers
    expected, routine = _result(t, row.gives, dtype, size, parameters), row.legacy if call.is_legacy else row.routine
    are_single = all(_is_one(x, "iuf") for x in parameters)
    if row.standard and (t.is_sealed or not are_single) and all(_is_real(x) for x in parameters):
        return _scaled(call, row, expected, size, parameters)
    is_usual = are_single and dtype.itemsize == 8 and given.get("method", "zig") == "zig"
    if not is_usual or (call.name == "binomial" and not _is_one(parameters[0], "iu")):
        return call.sized(call.in_python(expected), size)
    values = [t.value(x).astype(F64) for x in parameters]
    arguments = row.arguments(*values) or STANDARD.get(routine, ())
    return call.drawn(expected, size, routine, row.accepts(*values), arguments)


def _scaled(call: _Call, row: Distribution, expected: Leaf, size: Any, parameters: Sequence[Any]) -> Any:
    """The program shifts and scales standard draws as NumPy would, so the parameters have a gradient."""
    t, b = call.t, call.t.b
    values = [t.value(x).astype(F64) for x in parameters]
    sizes = _sizes(t, size) if size is not None else b.dims(functools.reduce(operator.add, values))
    if sizes is None or any(x.rank > len(sizes) for x in values):
        return call.sized(call.in_python(expected), size)
    *shift, scale = (b.broadcast_to(x, sizes) if x.rank else x for x in row.arguments(*values))

    def natively() -> Any:
        shape = tuple(Scalar(n, True) if isinstance(n, Value) else n for n in sizes) if expected.rank else None
        x = sum(shift, scale * t.value(method(t, call.dice, row.standard, shape)))
        return Array(x) if expected.cls is np.ndarray else Scalar(x, True)

    def by_python() -> Any:
        fixed = [Array(b.emit(StopGradientOp, x)) for x in values]
        return call.sized(_Call(t, call.dice, call.name, (*fixed, size), {}).in_python(expected), size)

    return t.branch(row.accepts(*values).all(), natively, by_python)


def _integers(call: _Call) -> Any:
    t, given = call.t, call.bound("low", "high", "size", "dtype", *(() if call.is_legacy else ("endpoint",)))
    if "low" not in given:
        raise TypeError(f"{call.name} needs the argument low")
    low, high, size = given["low"], given.get("high"), given.get("size")
    low, high = (0, low) if high is None else (low, high)
    named, endpoint = given.get("dtype", int if call.is_legacy else np.int64), given.get("endpoint", False)
    dtype = _LONG if call.is_legacy and named is int else _dtype(t, named)
    expected = _result(t, named if named in (bool, int) else dtype.type, dtype, size, (low, high))
    if dtype != I64 or not (_is_one(low, "iu") and _is_one(high, "iu") and isinstance(endpoint, bool)):
        return call.sized(call.in_python(expected), size)
    first, last = t.value(low).astype(I64), t.value(high).astype(I64)
    accepted, span = (first <= last, last - first) if endpoint else (first < last, last - first - 1)
    return call.drawn(expected, size, "random_bounded_uint64_fill", accepted, (first, span, call.is_legacy))


def _by_sizes(name: str, call: _Call) -> Any:
    """`rand(2, 3)` is `random_sample((2, 3))`."""
    return method(call.t, call.dice, name, tuple(call.args) or None, **call.kwargs)


def _of_vectors(names: Sequence[str], gives: type, call: _Call) -> Any:
    """A method each of whose draws is a vector. Its parameters are the `names` before "size"."""
    t, given = call.t, call.bound(*names)
    size, rank = given.get("size"), len(_entries(call.t, given.get("size"))) + 1
    if call.name == "multinomial" and size is None and not call.is_legacy:
        rank = max(_rank(t, given.get("n", 0)) + 1, _rank(t, given.get("pvals", ())))
    dtype = F64 if gives is float else call.integers
    return call.sized(call.in_python(returns.array(dtype, rank)), size)


def _choice(call: _Call) -> Any:
    """NumPy draws the positions, and the program takes the items, so they are not copied and have a gradient."""
    t, given = call.t, call.bound("a", "size", "replace", "p", *(() if call.is_legacy else ("axis", "shuffle")))
    if "a" not in given:
        raise TypeError("choice needs the argument a")
    items, size, axis = given.pop("a"), given.get("size"), given.pop("axis", 0)
    if _rank(t, items):
        items = t.call(np.asarray, items)
        if call.is_legacy and _rank(t, items) > 1:
            raise ValueError("a must be 1-dimensional")
        return t.call(sampling.chosen, items, axis, Bound(call.dice, "choice"), Dict(given))
    by_python = _Call(t, call.dice, "choice", (items,), given)
    expected = _result(t, int, call.integers, size, ())
    p = given.get("p")
    is_usual = p is None or (isinstance(p, Array) and (p.dtype, p.ndim) == (F64, 1) and call.integers == I64)
    if not is_usual or given.get("replace", True) is not True or not _is_one(items, "iu"):
        return by_python.sized(by_python.in_python(expected), size)
    count = t.value(items).astype(I64)
    if p is not None:
        return _weighted(by_python, expected, size, count, p)
    return by_python.drawn(expected, size, "random_bounded_uint64_fill", count > 0, (0, count - 1, call.is_legacy))


def _weighted(call: _Call, expected: Leaf, size: Any, count: Value, p: Array) -> Any:
    t, weights = call.t, call.t.value(p)
    accepted = (t.b.dim(weights, 0) == count) & (weights >= 0).all() & (abs(weights.sum() - 1) < 1e-9)

    def natively() -> Any:
        positions = t.call(sampling.weighted, p, method(t, call.dice, "random", size))
        return Array(t.value(positions)) if expected.cls is np.ndarray else Scalar(t.value(positions), True)

    return call.sized(t.branch(accepted, natively, lambda: call.in_python(expected)), size)


def _permutation(call: _Call) -> Any:
    t, given = call.t, call.bound("x", *(() if call.is_legacy else ("axis",)))
    if "x" not in given:
        raise TypeError(f"{call.name} needs the argument x")
    x, axis, order = given["x"], given.get("axis", 0), Bound(call.dice, "permutation")
    if call.name == "shuffle":
        return (
            t.call(sampling.shuffled, x, order, axis)
            if isinstance(x, Array)
            else t.call(sampling.reordered, x, t.call(order, t.call(len, x)))
        )
    if _rank(t, x):
        return t.call(sampling.permuted, t.call(np.asarray, x), order, axis)
    if not _is_one(x, "iu"):
        raise TypeError("permutation takes an integer or a sequence")
    return call.sized(_Call(t, call.dice, call.name, (x,), {}).in_python(returns.array(call.integers, 1)), x)


def _permuted(call: _Call) -> Any:
    given = call.bound("x", "axis")
    x = call.t.call(np.asarray, given.get("x"))
    return call.in_python(returns.array(x.dtype, x.ndim))


def _seed(call: _Call) -> None:
    call.in_python(None)


_METHODS: dict[str, Callable[[_Call], Any]] = {
    **{name: functools.partial(_of_distribution, row=row) for name, row in DISTRIBUTIONS.items()},
    "integers": _integers,
    "randint": _integers,
    "rand": functools.partial(_by_sizes, "random_sample"),
    "randn": functools.partial(_by_sizes, "standard_normal"),
    "multivariate_normal": functools.partial(
        _of_vectors, ("mean", "cov", "size", "check_valid", "tol", "method"), float
    ),
    "dirichlet": functools.partial(_of_vectors, ("alpha", "size"), float),
    "multinomial": functools.partial(_of_vectors, ("n", "pvals", "size"), int),
    "multivariate_hypergeometric": functools.partial(_of_vectors, ("colors", "nsample", "size", "method"), int),
    "choice": _choice,
    "permutation": _permutation,
    "shuffle": _permutation,
    "permuted": _permuted,
    "seed": _seed,
}


def method(t: Tracer, dice: Dice, name: str, /, *args: Any, **kwargs: Any) -> Any:
    def call(*options: Any) -> Any:
        named = dict(zip(kwargs, options[len(args) :], strict=True))
        return rule(_Call(t, dice, name, options[: len(args)], named))

    rule = (_of_python if dice.cls is random.Random else _METHODS.get(name)) or _refused
    return t.each_inside(call, *args, *kwargs.values())


def _refused(call: _Call) -> Any:
    raise Refusal(f"a jit function cannot call {call.dice.cls.__name__}.{call.name}; pir.call_python can")


def _of_python(call: _Call) -> Any:
    t, name, args = call.t, call.name, call.args
    if name == "random" and not (args or call.kwargs):
        return call.drawn(returns.number(float), None, "python_random", True, ())
    if name == "uniform" and len(args) == 2 and not call.kwargs:
        return t.call(sampling.between, *args, method(t, call.dice, "random"))
    is_range = (name, len(args)) in (("randint", 2), ("randrange", 1), ("randrange", 2))
    if is_range and not call.kwargs and all(_is_one(x, "i") for x in args):
        low, high = (t.value(x).astype(I64) for x in (0, *args)[-2:])
        return _below(call, low, high - low + int(name == "randint"), low <= high)
    if call.name in OF_PYTHON:
        return call.in_python(returns.number(OF_PYTHON[call.name]))
    if call.name not in ("choice", "choices", "sample", "shuffle") or not call.args:
        return _seed(call) if call.name == "seed" else _refused(call)
    items, count = args[0], t.call(len, args[0])
    by_python = _Call(t, call.dice, call.name, (count, *args[1:]), call.kwargs)
    by_python.function = functools.partial(_positions, call.name)
    if call.name == "choice":
        return t.call(sampling.item, items, _below(by_python, t.value(0), t.value(count), True))
    positions = by_python.in_python(returns.array(I64, 1))
    if call.name == "shuffle":
        return t.call(sampling.reordered, items, positions)
    return t.call(sampling.picked, items, positions)


def _below(call: _Call, low: Value, count: Value, accepted: Any) -> Any:
    """One of `count` integers from `low` on. A count that has wrapped around is negative or 0."""
    return call.drawn(returns.number(int), None, "python_integer", (count > 0) & accepted, (low, count))


def _positions(name: str, generator: random.Random, count: int, /, *args: Any, **kwargs: Any) -> Any:
    """What a method that takes a sequence does with the positions in it."""
    if name == "shuffle":
        generator.shuffle(positions := list(range(count)), *args, **kwargs)
        return np.array(positions, I64)
    return np.array(getattr(generator, name)(range(count), *args, **kwargs), I64)
