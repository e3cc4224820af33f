"""NumPy's operators, subscripts and functions, on what is known and on what only the run knows."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from pir.capture import choices, conversions, encoded, fixing, following, numbers, sizes, users
from pir.capture.flow import Flow, Raised
from pir.capture.forms import cells_in
from pir.capture.instances import Attributes
from pir.capture.layouts import plain_row
from pir.capture.objects import (
    COLLECTIONS,
    Array,
    Cell,
    Container,
    Dict,
    Either,
    Elements,
    Items,
    List,
    Lost,
    Refusal,
    Scalar,
    Stateful,
    View,
    Weak,
    class_of,
    is_number,
    is_numpy,
    is_plain,
    is_tuple,
    retuple,
)
from pir.capture.views import Axes, Flat, Shape, is_integer, like, under_transpose
from pir.capture.weights import Encoded, Loaded
from pir.dialects.building.graph import INLINE_ELEMENTS
from pir.dialects.building.value import Value
from pir.dialects.types import ArrayType
from pir.errors import PirError, VerifyError
from pir.numpy import method_for, refusal, rule_for
from pir.numpy.operands import as_value

if TYPE_CHECKING:
    from pir.capture.tracer import Tracer

UFUNCS: dict[Any, np.ufunc] = {
    **{getattr(operator, name): getattr(np, name) for name in ("add", "matmul", "abs", "invert", "mod", "pow")},
    operator.sub: np.subtract,
    operator.mul: np.multiply,
    operator.truediv: np.divide,
    operator.floordiv: np.floor_divide,
    operator.and_: np.bitwise_and,
    operator.or_: np.bitwise_or,
    operator.xor: np.bitwise_xor,
    operator.lshift: np.left_shift,
    operator.rshift: np.right_shift,
    operator.lt: np.less,
    operator.le: np.less_equal,
    operator.gt: np.greater,
    operator.ge: np.greater_equal,
    operator.eq: np.equal,
    operator.ne: np.not_equal,
    operator.neg: np.negative,
    operator.pos: np.positive,
}
_GIVE_ARRAYS = frozenset(
    "array asarray asanyarray zeros ones full empty zeros_like ones_like full_like empty_like where broadcast_to "
    "broadcast_arrays tensordot select".split()
)
"""Their result of rank 0 is an array, where that of the others is a scalar."""
_GIVE_BOOLS = frozenset(("allclose", "array_equal", "array_equiv"))
"""Their result is Python's own."""
_KEEP_KIND = frozenset("copy astype reshape squeeze transpose real".split())
_READ_ONLY = frozenset("broadcast_to broadcast_arrays diagonal diag".split())
_CAST = frozenset("array asarray asanyarray ascontiguousarray astype".split())
_IMPURE = frozenset(
    "at put putmask place copyto fill_diagonal put_along_axis shares_memory may_share_memory save savez savetxt "
    "savez_compressed load loadtxt genfromtxt fromfile fromregex memmap seterr seterrcall geterr setbufsize "
    "set_printoptions info show_config show_runtime test getbufsize geterrcall get_printoptions array2string "
    "array_repr array_str".split()
)
_JOINS = {np.stack: 0, np.concatenate: 1, np.vstack: 2, np.hstack: 1}
"""The rank from which each joins along an axis that is there."""


class Unknown(Exception):
    """Only the run knows this."""


def is_numpys(function: Any) -> bool:
    """Whether `function` is one of NumPy's that compute and do nothing else, or another that has a rule."""
    name = getattr(function, "__name__", "")
    listed = any(vars(home).get(name) is function for home in (np, np.linalg, np.fft))
    owner = function if isinstance(function, np.ufunc) else getattr(function, "__self__", None)
    ufunc = isinstance(owner, np.ufunc) and not _calls_python(owner)
    return name not in _IMPURE and (listed or ufunc or rule_for(function) is not None)


def _calls_python(ufunc: np.ufunc) -> bool:
    """Whether np.frompyfunc has made it."""
    return ufunc.types == [f"{'O' * ufunc.nin}->{'O' * ufunc.nout}"]


def _refuse_users_code(name: str, x: Any) -> None:
    """NumPy may call a class that it is given, and the operators of the objects in an array."""
    if isinstance(x, np.ndarray) and x.dtype == object:
        x = [item if isinstance(item, np.ndarray | list | tuple) else type(item) for item in x.flat]
    if users.is_own_class(x):
        raise Refusal(f"{name} might run the code of {x.__name__}, which a jit function cannot let it do")
    for item in x if isinstance(x, tuple | list) else ():
        _refuse_users_code(name, item)


def known(flow: Flow, x: Any) -> Any:
    """The object that `x` stands for, or a copy of it."""
    if is_plain(x):
        return x
    if is_tuple(x):
        return retuple(type(x), [known(flow, item) for item in x])
    content = flow.read(x) if isinstance(x, Cell) and class_of(x) not in COLLECTIONS else None
    if isinstance(content, np.ndarray):
        view = content.view()
        view.flags.writeable = False
        return view
    if isinstance(content, Elements):
        return [known(flow, item) for item in content]
    if isinstance(content, dict):
        return {key: known(flow, item) for key, item in content.items()}
    raise Unknown


def is_known(flow: Flow, x: Any) -> bool:
    try:
        known(flow, x)
    except Unknown:
        return False
    return True


def lowered(flow: Flow, x: Any, other: Callable[[Any], Any], keeps_weights: bool = False) -> Any:
    """`x` as the builder takes it. `other` gets what is neither numbers nor a container of known length.

    Where this `keeps_weights`, an encoded array or a mapping of weights from outside is passed as it is.
    """
    if keeps_weights and isinstance(x, Encoded | Loaded) and x.original is not None:
        return x.original
    x = encoded.decoded(x)
    if isinstance(x, Scalar):
        return Weak(flow.b, x.value.ssa) if x.python else x.value
    if isinstance(x, slice):
        return slice(*lowered(flow, (x.start, x.stop, x.step), other))
    if is_tuple(x):
        return retuple(type(x), [lowered(flow, item, other, keeps_weights) for item in x])
    if isinstance(x, Lost):
        raise Refusal(x.reason)
    content = flow.read(x) if isinstance(x, Cell) else x
    if isinstance(x, Array):
        return (
            content.copy()
            if isinstance(content, np.ndarray) and content.size <= INLINE_ELEMENTS
            else flow.value(content)
        )
    if isinstance(content, Elements):
        return [lowered(flow, item, other, keeps_weights) for item in content]
    if isinstance(x, Dict) and isinstance(content, dict):
        return {key: lowered(flow, item, other, keeps_weights) for key, item in content.items()}
    return x if is_plain(x) else other(content)


def column_of(x: Any) -> Value:
    """The tensor array of a list whose length only the run knows."""
    if not isinstance(x, Items):
        found = "an object" if isinstance(x, Attributes) else f"a {class_of(x).__name__}"
        raise Refusal(f"this takes arrays and numbers, and not {found}")
    if x.layout[0] != "tuple":
        return plain_row(x.layout, iter(x.columns))
    b, count = x.columns[0].builder, x.columns[0].builder.length(x.columns[0])

    def row(i: Any) -> Value:
        return as_value(b, plain_row(x.layout, (column[i] for column in x.columns)))

    def trip(i: Value, rows: Value) -> list[Value]:
        return [i + 1 < count, i + 1, b.append(rows, row(i))]

    like = row(0)  # for its type only: nothing reads it
    return b.loop(count > 0, [b.value(0), b.array(like.dtype, like.shape)], trip)[1]


def raised(x: Any, make: Callable[[Any], Any], other: Callable[[Any], Any] | None = None) -> Any:
    """What stands for a function's result. `make` gets each array and each value in it."""
    if isinstance(x, Value) and isinstance(x.type, ArrayType):
        return List(Items(("array", x.dtype, len(x.type.element.shape)), (x,), Cell(None)))
    if isinstance(x, Value) and x.weak:
        return Scalar(Value(x.builder, x.ssa), True)
    if isinstance(x, Value) or type(x) is np.ndarray:
        return make(x)
    if is_tuple(x):
        return retuple(type(x), [raised(item, make, other) for item in x])
    if type(x) is list:
        return List(Elements(raised(item, make, other) for item in x))
    if type(x) is dict:
        return Dict({key: raised(item, make, other) for key, item in x.items()})
    if not is_plain(x) and other is None:
        raise Refusal(f"this gives a {type(x).__name__}, which a jit function cannot hold")
    return x if is_plain(x) or other is None else other(x)


def aliases_in(flow: Flow, x: Any) -> set[Cell]:
    return {alias for cell in cells_in(flow, x) if isinstance(cell, Array) for alias in cell.aliases}


def _quietly(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with np.errstate(all="ignore"):
        return function(*args, **kwargs)


def call(flow: Flow, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _apply(flow, function, rule_for(function), getattr(function, "__name__", ""), args, kwargs)


def call_method(flow: Flow, x: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if isinstance(x, Encoded) and name == "take_rows":
        return encoded.take_rows(x, *key_of(flow, (*args, *kwargs.values()))[0])
    if name == "item" and not is_plain(x):
        flat = call(flow, np.ravel, (x,), {}) if len(args) == 1 and is_number(args[0]) else x
        x = load(flow, flat, args[0] if len(args) == 1 else args) if args else x
        return x.item() if is_plain(x) else _item(flow, x)
    if name in ("fill", "sort") and isinstance(x, Array):
        return store(flow, x, ..., call(flow, np.sort if name == "sort" else np.full_like, (x, *args), kwargs))
    if (rule := method_for(name)) is None and name not in ("item", "tolist"):
        raise Refusal(f"the method {name!r} of arrays is not supported in a jit function")

    def method(owner: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, name)(*args, **kwargs)

    method.__name__, method.__module__ = name, "ndarray"
    return _apply(flow, method, rule, name, (x, *args), kwargs)


def _item(flow: Flow, x: Any) -> Any:
    content = flow.read(x) if isinstance(x, Array) else x.value
    if isinstance(content, np.ndarray):
        return content.item()
    if content.rank:
        flow.require(flow.b.count(content) == 1, "ValueError: only an array of size 1 can become a Python number")
        content = content.reshape(())
    return Scalar(numbers.fitted(flow, content, np.dtype(type(content.dtype.type().item()))), True)


def _apply(flow: Flow, function: Any, rule: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args = tuple(_all_of(flow, x) if isinstance(x, Flat) else x for x in args)
    if any(isinstance(x, Encoded) for x in args):
        if (result := encoded.applied(flow, name, args, kwargs)) is not None:
            return result
        args = tuple(map(encoded.decoded, args))
    result = _computed(flow, function, rule, name, args, kwargs)
    if following.is_itself(name, args, kwargs, result):
        return args[0]
    return following.followed(flow, function, name, args, kwargs, result) if flow.needs.follows_views else result


def _computed(flow: Flow, function: Any, rule: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs.get("out") is not None or (isinstance(function, np.ufunc) and len(args) > function.nin):
        raise Refusal(f"`out=` is not supported on {name} in a jit function; assign the result instead")
    operands = args, tuple(kwargs.values())
    if choices.in_lists(flow, operands):
        return choices.each(
            flow, lambda x: _apply(flow, function, rule, name, x[0], dict(zip(kwargs, x[1], strict=True))), operands
        )
    views = rule is None or (rule.views and _may_share(name, args, kwargs))
    aliases = aliases_in(flow, operands) if views else set()
    if name in _READ_ONLY and not (name == "diag" and getattr(args[0], "ndim", 1) == 1):
        aliases.add(flow.frozen(f"the result of {name}, which is read-only"))
    rank_0_array = name in _GIVE_ARRAYS or function is np.copy or (name in _KEEP_KIND and isinstance(args[0], Array))

    def make(x: Any) -> Any:
        if isinstance(x, Value) and not x.rank and not rank_0_array:
            return Scalar(x, name in _GIVE_BOOLS)
        array = Array(x)
        if isinstance(x, Value) or not x.flags.owndata or rule is not None:
            array.pair(aliases if name not in _CAST or _has_dtype(args, x.dtype) else ())
            aliases.update([array] if aliases else [])  # two results may overlap too
        return array

    if is_known(flow, operands):
        plain_args, plain_values = known(flow, operands)
        plain_kwargs = dict(zip(kwargs, plain_values, strict=True))
        if rule is None or sizes.may_compute(flow.allowance, rule, name, plain_args, plain_kwargs):
            _refuse_users_code(name, (plain_args, plain_values))
            sizes.check_limit_ahead(flow.allowance, function, plain_args, plain_kwargs)
            result = _quietly(function, *plain_args, **plain_kwargs)
            sizes.check_limit(flow.allowance, name, result, (plain_args, plain_values))
            aliases |= _sharing(flow, result, operands)
            return raised(result, make)
    if rule is None:
        flow.allowance.wanted_by_numpy = True
        fixing.wish_for(flow, operands)
        raise refusal(flow.b, function)

    def build(stack: Callable[[Value], Any]) -> Any:
        given, values = lowered(flow, operands, lambda x: stack(column_of(x)))
        try:
            return rule(flow.b, *given, **dict(zip(kwargs, values, strict=True)))
        except PirError:
            flow.allowance.wanted_by_numpy = True
            fixing.wish_for(flow, operands)
            raise

    growing = [cell for cell in cells_in(flow, operands) if isinstance(cell.content, Items)]
    if all(cell.content.columns[0].ssa in flow.filled for cell in growing):
        return raised(build(flow.b.array_stack), make)
    filled = flow.b.length(flow.read(growing[0]).columns[0]) > 0
    if function in _JOINS and args[:1] == (growing[0],):
        flow.require(filled, f"ValueError: np.{name} needs at least one array")
        column = column_of(flow.read(growing[0]))
        return make(_joined(flow, function, column, *lowered(flow, args[1:], column_of), **kwargs))
    if args[:1] != (growing[0],) or len(growing) > 1:
        t, given = cast("Tracer", flow), (*args, *kwargs.values())
        if not conversions.is_needed(t, given, in_list=True):
            raise Refusal(f"np.{name} cannot take a list here whose length only the run knows; pass np.array of it")

        def again(*xs: Any) -> Any:
            return _apply(flow, function, rule, name, xs[: len(args)], dict(zip(kwargs, xs[len(args) :], strict=True)))

        return flow.each(again, *conversions.for_numpy(t, given, in_list=True))

    def of_empty_list() -> Any:
        """NumPy takes it for a vector of float64. If the other operands do not fit that, only such a run fails."""
        try:
            return _apply(flow, function, rule, name, (List(Elements()), *args[1:]), kwargs)
        except VerifyError as error:
            raise Raised(error.message) from None

    return flow.branch(filled, lambda: raised(build(flow.b.array_stack), make), of_empty_list)


def _has_dtype(args: tuple[Any, ...], dtype: np.dtype[Any]) -> bool:
    """A function that casts an array gives a copy."""
    return not args or not isinstance(args[0], Array) or args[0].dtype == dtype


def _sharing(flow: Flow, result: Any, operands: Any) -> set[Cell]:
    """The known operands that NumPy has given a view of, whatever its rule says."""
    made = list(sizes.arrays_in(result))
    cells = [cell for cell in cells_in(flow, operands) if isinstance(cell, Array)]
    shared = [cell for cell in cells if any(np.may_share_memory(x, flow.read(cell)) for x in made)]
    return {alias for cell in shared for alias in cell.aliases}


def _may_share(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a function that can give a view may do so for these arguments."""
    if name == "diff":
        order = args[1] if len(args) > 1 else kwargs.get("n", 1)
        return not is_plain(order) or order == 0
    return kwargs.get("copy", name in ("array", "astype", "meshgrid", "nan_to_num")) is not True


def insist(flow: Flow, x: Any) -> None:
    """Has the run compute `x`, which nothing reads, for the error that this may raise."""
    if isinstance(x, Either):
        x = tuple(option for _, option in x.options)
    if isinstance(x, Container) and x.unread is not None:
        return
    content = flow.peek(x) if isinstance(x, Cell) else x.value if isinstance(x, Scalar) else x
    if isinstance(content, Items):
        for column in content.columns:
            flow.require(flow.b.length(column) >= 0, "a count of elements is negative")
    if isinstance(content, dict):
        content = tuple(content.values())
    if isinstance(content, tuple) and not isinstance(x, Stateful):
        for item in content:
            insist(flow, item)
    elif isinstance(content, Value) and content.op is not None and content.const is None:
        flow.require(content.astype(bool).sum() >= 0, "a count of elements is negative")


def _joined(flow: Flow, function: Any, column: Value, axis: int = 0) -> Value:
    assert isinstance(column.type, ArrayType)
    b, rank = flow.b, len(column.type.element.shape)
    if function is np.stack:
        return b.array_stack(column, b.axis(axis, rank + 1))
    if function is np.concatenate or rank >= _JOINS[function]:
        return b.array_concat(column, b.axis(int(rank > 1) if function is np.hstack else axis, rank))
    return b.unsqueeze(b.array_stack(column), 1) if function is np.vstack and not rank else b.array_stack(column)


def operate(flow: Flow, op: Callable[..., Any], *operands: Any) -> Any:
    """An operator, where an operand is NumPy's."""
    for x in operands:
        is_compared = op in (operator.eq, operator.ne) and (x is None or type(x) is str)
        if not (is_number(x) or is_numpy(x) or is_tuple(x) or isinstance(x, List | complex | range) or is_compared):
            raise Refusal(f"an array and a {class_of(x).__name__} cannot meet in a jit function")
    ufunc = UFUNCS[op]
    if op is operator.pow and isinstance(operands[0], Array) and operands[0].dtype.kind == "b":
        raise Refusal("the dtype of a power of bools depends on the exponent; cast them first")
    return _apply(flow, op, rule_for(ufunc), ufunc.__name__, operands, {})


def operate_in_place(flow: Flow, op: Callable[..., Any], x: Array, other: Any) -> None:
    result = operate(flow, op, x, other)
    if not np.can_cast(
        dtype := np.dtype(result.dtype if isinstance(result, Array) else class_of(result)), x.dtype, "same_kind"
    ):
        raise TypeError(f"an array of {x.dtype} cannot take a result of {dtype} in place")
    old, new = flow.read(x), flow.read(result) if isinstance(result, Array) else result
    if isinstance(old, np.ndarray) and not isinstance(new, Scalar | Value):
        return flow.write(x, _quietly(np.array(np.broadcast_to(new, old.shape)).astype, x.dtype))
    new = flow.value(new).astype(x.dtype)
    one_number = is_number(other) or (is_numpy(other) and not getattr(other, "ndim", 0))
    flow.write(x, new if one_number else flow.b.broadcast_to(new, flow.b.dims(flow.value(old))))


def key_of(flow: Flow, key: Any) -> tuple[tuple[Any, ...], bool]:
    """A subscript as the builder takes it, and whether it gives a view."""
    entries = key if is_tuple(key) else (key,)
    basic = not any(isinstance(entry, Cell | tuple | range) or class_of(entry) in (bool, np.bool_) for entry in entries)

    def entry_of(entry: Any) -> Any:
        entry = lowered(flow, entry, lambda x: flow.b.array_stack(column_of(x)))
        holds_values = isinstance(entry, list | tuple) and not is_plain(tuple(entry))
        return as_value(flow.b, entry) if holds_values else entry

    return tuple(map(entry_of, entries)), basic


def _check_count(x: Array, key: Any) -> None:
    """This is NumPy's own error, so it fails only the runs that come here."""
    entries = [n for n in (key if is_tuple(key) else (key,)) if n is not None and n is not ...]
    count = sum(
        n.ndim > 0 or n.dtype != bool if isinstance(n, Array) else class_of(n) not in (bool, np.bool_) for n in entries
    )
    if count > x.ndim:
        raise IndexError(f"too many indices for an array of rank {x.ndim}")


def load(flow: Flow, x: Any, key: Any) -> Any:
    if isinstance(x, Flat):
        part = load(flow, x.vector, key)
        return Array(flow.read(part)) if isinstance(part, View) else part
    x = x if isinstance(x, Array) else Array(flow.value(x))
    if choices.in_lists(flow, key):
        return choices.each(flow, lambda key: load(flow, x, key), key)
    _check_count(x, key)
    was_tuple = is_tuple(key)
    key, basic = key_of(flow, key)
    if isinstance(x, Encoded):
        if (picked := encoded.load(flow, x, key, was_tuple)) is not None:
            return picked
        x = encoded.decoded(x)
    is_element = len(key) == x.ndim and all(map(is_integer, key))
    part = flow.element(x, key) if is_element else flow.part(flow.read(x), key)
    if not part.ndim and not any(entry is ... for entry in key):
        return Scalar(part, False) if isinstance(part, Value) else part
    if not basic:
        return Array(part)
    if isinstance(x, View) and isinstance(x.key, Axes) and (moved := under_transpose(x.key, key)) is not None:
        inner = View(x.base, moved[0], part)  # so that a write to it is one to a part of the base
        return View(inner, moved[1], part) if part.ndim > 1 else inner
    return View(x, key, part)


def flat(flow: Flow, x: Any) -> Flat:
    if not isinstance(x, Array):
        x = Array(flow.value(x))
    size = _size(flow, x)
    size = size.value if isinstance(size, Scalar) else size
    vector = x if x.ndim == 1 else View(x, Shape((size,)), like(x.dtype, 1))
    return Flat(vector, lambda: size, lambda i: load(flow, vector, i))


def _all_of(flow: Flow, x: Flat) -> Array:
    """What NumPy's functions make of it. As in NumPy, it may be a view."""
    (array := Array(flow.read(x.vector))).pair(x.vector.aliases)
    return array


def store(flow: Flow, x: Array, key: Any, update: Any) -> None:
    _check_count(x, key)
    if choices.in_lists(flow, update):
        return choices.each(flow, lambda update: store(flow, x, key, update), update)
    try:
        update = known(flow, update)
        if not isinstance(update, np.ndarray):
            converted = np.empty(np.shape(update), x.dtype)
            _quietly(converted.__setitem__, ... if converted.ndim else (), update)
            update = converted
    except Unknown:
        if isinstance(update, Scalar):
            update = numbers.fitted(flow, update.value, x.dtype)
        else:
            update = as_value(flow.b, lowered(flow, update, lambda x: flow.b.array_stack(column_of(x))), x.dtype)
    _quietly(flow.write_part, x, key_of(flow, key)[0], update)


def shape_of(flow: Flow, x: Any) -> tuple[Any, ...]:
    content = flow.read(x) if isinstance(x, Array) else flow.value(x)
    return tuple(Scalar(size, True) if isinstance(size, Value) else size for size in flow.sizes(content))


def attribute(flow: Flow, x: Any, name: str) -> Any:
    """An attribute of an array or a scalar that is not a method."""
    dtype = x.dtype if isinstance(x, Array) else x.value.dtype
    facts: dict[str, Callable[[], Any]] = {
        "dtype": lambda: dtype,
        "flat": lambda: flat(flow, x),
        "itemsize": lambda: dtype.itemsize,
        "nbytes": lambda: _size(flow, x, dtype.itemsize),
        "ndim": lambda: getattr(x, "ndim", 0),
        "shape": lambda: shape_of(flow, x),
        "size": lambda: _size(flow, x),
        "T": lambda: call(flow, np.transpose, (x,), {}),
        "mT": lambda: call(flow, np.swapaxes, (x, -1, -2), {}),
    }
    if isinstance(x, Encoded):
        facts["nbytes"] = lambda: _size(flow, Array(x.value.own_blocks()))
        facts["blocks"] = lambda: Array(x.value.own_blocks(), "the blocks of an encoded array")
        facts["encoding"] = lambda: x.value.encoding
        facts["exact"] = lambda: x.value.exact
        facts["transposed"] = lambda: x.value.transposed
        if x.ndim > 1:
            facts["mT"] = lambda: encoded.transposed(flow, x)
    if name not in facts:
        raise Refusal(f"the attribute {name!r} of arrays is not supported in a jit function")
    return facts[name]()


def _size(flow: Flow, x: Any, unit: int = 1) -> Any:
    shape = [size.value if isinstance(size, Scalar) else size for size in shape_of(flow, x)]
    size = functools.reduce(operator.mul, shape, unit)
    return Scalar(size, True) if isinstance(size, Value) else size
