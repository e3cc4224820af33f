"""Calls and attributes. A function is run here only if it is known to do nothing but compute."""

from __future__ import annotations

import builtins
import collections
import functools
import inspect
import math
import operator
import sys
from collections.abc import Callable, Hashable
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, get_args

import numpy as np

from pir.base.dtypes import kind_of
from pir.building.lanes import Mapped
from pir.calls.calling import included, own_state
from pir.capture import (
    arrays,
    assigned,
    complexes,
    containers,
    destinations,
    maps,
    members,
    numba_functions,
    numbers,
    operators,
    prelude,
    users,
)
from pir.capture.effects.objects import Dice, Text
from pir.capture.flow import Flow
from pir.capture.frames import Function
from pir.capture.guards import ABSENT, Read, member_of
from pir.capture.library import definition_for, mapping, scalars
from pir.capture.library import table as library
from pir.capture.objects import (
    PLAIN,
    Array,
    Container,
    Dict,
    Either,
    Generator,
    Items,
    Made,
    Method,
    Partial,
    Refusal,
    Scalar,
    class_of,
    is_number,
    is_numpy,
    is_plain,
    is_tuple,
    retuple,
)
from pir.capture.tracer import Tracer
from pir.capture.weights import Encoded
from pir.dialects.building.value import Value
from pir.dialects.program import Program
from pir.dialects.types import F64, I64
from pir.numpy import method_for, rule_for
from pir.numpy.table import Rule
from pir.weights.encoded import DECODING_METHODS

_PURE = {getattr(builtins, name) for name in "abs bin bool chr complex divmod float format frozenset hex int ord pow range repr round str".split()}  # fmt: skip
"""Python runs these itself, where their arguments are known."""
_COMPUTING = (
    *(f"scipy.{name}" for name in ("special", "linalg", "signal", "signal.windows")),
    *(
        f"numpy.polynomial.{name}"
        for name in ("chebyshev", "hermite", "hermite_e", "laguerre", "legendre", "polynomial")
    ),
)
"""Modules whose functions do nothing but compute, but for the next ones."""
_WITH_EFFECTS = ("get_blas_funcs", "get_lapack_funcs", "choose_conv_method", "clarkson_woodruff_transform")
_GIVE_SCALARS = (
    "pir.random",
    *(f"pir.transforms.{name}" for name in ("jacobians", "overrides", "positions", "products")),
)
_NOT_FOR_PROGRAMS = ("pir.api", "pir.building.builder", "pir.dialects", "pir.executor", "pir.onnx_backend")


def call(t: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if isinstance(function, Function):
        return t.run(function, args, kwargs)
    if maps.is_prange(function):
        return maps.parallel_span(t, *args, **kwargs)
    if isinstance(function, Mapped):
        return maps.call(t, function, args, kwargs)
    if isinstance(function, users.Compiling):
        return t.call(t.outside.pinned(function.__wrapped__), *args, **kwargs)
    if isinstance(function, MethodType) and users.is_traced(function.__func__):
        inner, owner = (t.outside.attribute(function, name, "self") for name in ("__func__", "__self__"))
        return t.call(inner, owner, *args, **kwargs)
    if function is functools.partial:
        return Partial(*args, **kwargs)
    if isinstance(function, Partial):
        return t.call(function.function, *_filled(function.args, args), **(function.kwargs | kwargs))
    if type(function) is functools.partial:
        inner, first, named = (t.outside.attribute(function, name) for name in ("func", "args", "keywords"))
        return t.call(inner, *_filled(first, args), **(t.read(named) | kwargs))
    if numba_functions.is_numbas(function):
        return numba_functions.call(t, function, args, kwargs)
    if type(function) is np.vectorize:
        if t.outside.exactly(Read.ATTRIBUTE, function, "excluded"):
            raise Refusal("in a jit function, np.vectorize takes no `excluded`; use functools.partial")
        return t.call(mapping.call_vectorized, function, *args, **kwargs)
    if users.is_traced(function):
        return t.run(t.function_of(function), args, kwargs)
    if (method := members.special(t, function, "__call__")) is not None:
        return t.call(method, function, *args, **kwargs)
    if args and isinstance(args[0], Generator):
        if function is enumerate:
            return t.call(prelude.numbered, *args, **kwargs)
        if isinstance(function, BuiltinMethodType) and function.__name__ == "join":
            args = t.drained(args[0]), *args[1:]
    if isinstance(function, Hashable) and function in prelude.FUNCTIONS:
        _check_arguments(function, prelude.FUNCTIONS[function], args, kwargs)
        return t.call(prelude.FUNCTIONS[function], *args, **kwargs)
    if function is slice:  # as in a subscript, a bound may be another kind of number on each path
        return slice(*args, **kwargs)
    if function is tuple:
        return tuple(t.unpacked(*args or [()]))
    if isinstance(function, type) and issubclass(function, tuple) and hasattr(function, "_make"):
        return members.new_tuple(t, function, args, kwargs)
    if isinstance(function, Method) and is_tuple(function.owner):
        return _replaced(function.owner, *args, **kwargs)
    if function is reversed and args and users.is_override(t.outside.member(type(args[0]), "__reversed__")):
        return t.call(members.special(t, args[0], "__reversed__"), *args, **kwargs)
    if isinstance(function, type) and function in _WALKS and not (function is range and is_plain(args)):
        _check_arguments(function, _WALKS[function], (t, *args), kwargs)
        return _WALKS[function](t, *args, **kwargs)

    def primitive(*given: Any) -> Any:
        return _primitive(t, function, given[: len(args)], dict(zip(kwargs, given[len(args) :], strict=True)))

    each = t.each_inside if users.module_of(function).startswith("pir.") else t.each
    return each(primitive, *args, *kwargs.values())


def _filled(first: tuple[Any, ...], args: tuple[Any, ...]) -> list[Any]:
    """The positional arguments of a call of a partial. From Python 3.14 on, the first ones may have gaps."""
    gap, rest = getattr(functools, "Placeholder", object()), list(args)
    if sum(x is gap for x in first) > len(rest):
        raise TypeError("this call does not fill each Placeholder of the partial")
    return [rest.pop(0) if x is gap else x for x in first] + rest


def _check_arguments(function: Any, rule: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    try:
        inspect.signature(rule).bind(*args, **kwargs)
    except TypeError as error:
        raise Refusal(f"a jit function cannot call {function.__name__} with these arguments: {error}") from None


def _replaced(x: Any, /, **fields: Any) -> Any:
    if unknown := fields.keys() - set(x._fields):
        raise ValueError(f"a {type(x).__name__} has no field {min(unknown)!r}")
    return retuple(type(x), [fields.get(name, item) for name, item in zip(x._fields, x, strict=True)])


def _primitive(t: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not callable(function) and not isinstance(function, Method):
        raise TypeError(f"a {class_of(function).__name__} is not callable")
    if (redirected := destinations.redirected(t, function, args, kwargs)) is not None:
        return redirected()
    if (defined := _defined(t, function, args, kwargs)) is not None:
        return defined()
    if isinstance(function, Method):
        if function.name == "tolist" and not arrays.is_known(t, function.owner):
            return t.call(prelude.tolist, function.owner)
        return arrays.call_method(t, function.owner, function.name, args, kwargs)
    module, name = users.module_of(function), getattr(function, "__name__", type(function).__name__)
    hashable = isinstance(function, Hashable)
    of_constant = isinstance(function, BuiltinMethodType) and is_plain(owner := function.__self__) and owner is not None
    if hashable and function in _SPECIAL and len(args) == 1 and not kwargs:
        if (method := members.special(t, args[0], _SPECIAL[function])) is not None:
            return t.call(method, *args)
    if module in ("math", "cmath") or (of_constant and not isinstance(owner, type)) or (hashable and function in _PURE):
        operands = args, tuple(kwargs.values())
        if arrays.is_known(t, operands):
            names = (*members.TEXTS, *members.CONVERSIONS, *members.COMPARISONS)
            members.refuse_overrides(t, (operands, owner if of_constant else None), names, members.ARITHMETIC)
            given, values = arrays.known(t, operands)
            return arrays.raised(function(*given, **dict(zip(kwargs, values, strict=True))), Array)
    if hashable and function in _BUILTINS:
        _check_arguments(function, _BUILTINS[function], (t, *args), kwargs)
        return _BUILTINS[function](t, *args, **kwargs)
    if hashable and function in arrays.UFUNCS:
        return operators.unary(t, function, *args) if len(args) == 1 else t.binary(function, *args)
    if function is math.log and len(args) == 2:
        return t.binary(operator.truediv, *(t.call(function, x) for x in args))
    if module == "math" and not kwargs:
        given = [t.value(_scalar(t, x)) for x in args]
        return numbers.of_math(t, name, given, lambda ufunc, xs: _rule(ufunc)(t.b, *xs))
    if isinstance(function, type) and _is_scalar_class(function) and args and not is_plain(args):
        x = args[0]
        if isinstance(x, Scalar):
            return Scalar(
                numbers.fitted(t, x.value, np.dtype(function)) if x.python else x.value.astype(function), False
            )
        unchanged = isinstance(x, Array) and x.dtype == function
        result = arrays.call(t, np.asarray if unchanged else np.array, (x, function), {})
        return t.each(lambda result: result if result.ndim else arrays.load(t, result, ()), result)
    if _only_computes(function) or (isinstance(function, type) and _is_scalar_class(function)):
        numeric = (*members.ARITHMETIC, *members.COMPARISONS, *members.CONVERSIONS)
        members.refuse_overrides(t, (args, tuple(kwargs.values())), (), of_enums=numeric)
        return arrays.call(t, function, args, kwargs)
    if isinstance(function, Program) or (module.startswith("pir.") and not module.startswith(_NOT_FOR_PROGRAMS)):
        return _pirs(t, function, args, kwargs)
    if any(cls.__module__.startswith("torch.nn") for cls in type(function).__mro__):
        raise Refusal(f"pir.jit takes NumPy code, and {name} is a PyTorch module; pir.from_torch imports one")
    if isinstance(function, type) and module not in ("builtins", "itertools"):
        raise Refusal(f"a jit function cannot make a {name}; keep state in tuples, named tuples, lists and dicts")
    problem = f"a jit function cannot call {name} with these arguments: it may have effects, or need their values"
    raise Refusal(f"{problem}; pir.call_python({name}, ..., returns=...) has Python call it in the run")


def _only_computes(function: Any) -> bool:
    """Whether the tracer may run this function of NumPy's or SciPy's itself, where its arguments are known."""
    name = getattr(function, "__name__", "")
    if arrays.is_numpys(function):
        return True
    if not isinstance(function, FunctionType) or name in _WITH_EFFECTS:
        return False
    return any(vars(sys.modules[home]).get(name) is function for home in _COMPUTING if home in sys.modules)


def _defined(t: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    """What traces the call from the library's definition, unless a rule or the function itself is to make it."""
    if isinstance(function, Method):
        rule, args = method_for(function.name), (function.owner, *args)
        function = getattr(np.ndarray, function.name, None)
    else:
        rule = rule_for(function)
    definition = definition_for(function)
    if definition is None:
        return None
    goes_first = definition in library.OVER and library.OVER[definition](*args, **kwargs)
    if rule is not None and rule.takes(args, kwargs) and not goes_first:
        return None
    computes = users.module_of(function) in ("math", "cmath") or _only_computes(function)
    computes = computes and not isinstance(function, type)
    if computes and kwargs.get("out") is None and arrays.is_known(t, (args, tuple(kwargs.values()))):
        return None
    _check_arguments(function, definition, args, kwargs)
    return lambda: t.call(definition, *args, **kwargs)


def _built(t: Tracer, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given, values = arrays.lowered(t, (args, tuple(kwargs.values())), arrays.column_of)
    result = Rule(function.__name__, function)(t.b, *given, **dict(zip(kwargs, values, strict=True)))
    return arrays.raised(result, lambda x: Array(x) if x.rank else Scalar(x, False))


def _is_scalar_class(cls: type) -> bool:
    return issubclass(cls, np.number | np.bool_) or (issubclass(cls, np.generic) and cls.__name__ == "bfloat16")


def _rule(function: Any) -> Any:
    rule = rule_for(function)
    assert rule is not None
    return rule


def _pirs(t: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A program, or one of pir's own functions, which all work on values."""
    operands = args, tuple(kwargs.values())

    def other(x: Any) -> Any:
        if isinstance(x, Partial):
            inner, first, named = arrays.lowered(t, (x.function, x.args, Dict(x.kwargs)), other, keeps_weights=True)
            return functools.partial(inner, *first, **named)
        if isinstance(x, Dice | Text):  # for a function that pir.grad calls
            return x
        return arrays.column_of(x) if isinstance(x, Items | Made | Either) and not callable(x) else t.outside.pinned(x)

    given, values = arrays.lowered(t, operands, other, keeps_weights=not isinstance(function, Program))
    named = dict(zip(kwargs, values, strict=True))
    aliases = set() if isinstance(function, Program) else arrays.aliases_in(t, operands)

    def make(x: Any) -> Any:
        if isinstance(x, Value) and not x.rank and users.module_of(function) in _GIVE_SCALARS:
            return Scalar(x, False)
        array = Array(x)
        if any(alias.content is x for alias in aliases):
            array.pair(aliases)
        return array

    result = _program(t, function, named) if isinstance(function, Program) and not args else function(*given, **named)
    return arrays.raised(result, make, lambda x: x)


def _program(t: Tracer, program: Program, inputs: dict[str, Any]) -> list[Value]:
    if program.streams:
        raise Refusal("this program sends items; call the generator that it was made from, or use a builder")
    for port in program.inputs:  # as in a run, a Python number takes the input's dtype
        if isinstance(x := inputs.get(port.name), Value) and x.weak and np.can_cast(x.dtype, port.dtype, "same_kind"):
            inputs[port.name] = numbers.fitted(t, Value(t.b, x.ssa), port.dtype)
    if not (state := own_state(program)):
        return included(t.b, program, inputs, {})
    held = t.outside.constant(state, "")
    weights = {key: t.value(entry) for key, entry in t.read(held).items()}
    outputs = included(t.b, program, inputs, weights)
    for key, value in weights.items():
        containers.store(t, held, key, Array(value))
    return outputs


def _scalar(flow: Flow, x: Any) -> Any:
    if isinstance(x, Array) and not x.ndim:
        x = arrays.load(flow, x, ())
    if isinstance(x, Array) or not (is_number(x) or is_numpy(x)):
        raise TypeError(f"expected one number, found a {class_of(x).__name__}")
    return x


def _round(flow: Tracer, number: Any, ndigits: Any = None) -> Any:
    if ndigits is not None:
        return flow.call(scalars.rounded, number, ndigits)
    value = flow.value(_scalar(flow, number))
    return Scalar(numbers.fitted(flow, flow.b.round(value) if kind_of(value.dtype) == "f" else value, I64), True)


def _isinstance(t: Tracer, x: Any, classes: Any) -> bool:
    members.refuse_overrides(t, classes, ("__instancecheck__", "__subclasscheck__"))
    cls = _type(t, x)
    if any(map(users.is_own_class, (cls, *_classes_in(classes)))):  # bases can be replaced, and subclasses registered
        return bool(t.outside.exactly(Read.SUBCLASS, cls, classes))
    return issubclass(cls, classes)


def _classes_in(classes: Any) -> list[Any]:
    parts = classes if isinstance(classes, tuple) else get_args(classes)
    return [cls for part in parts for cls in _classes_in(part)] if parts else [classes]


def _callable(t: Tracer, x: Any) -> bool:
    return t.outside.member(_type(t, x), "__call__") is not ABSENT


def _type(flow: Flow, x: Any) -> type:
    return FunctionType if isinstance(x, Function) else BuiltinMethodType if isinstance(x, Method) else class_of(x)


def _hasattr(t: Tracer, x: Any, name: str, /) -> bool:
    if not isinstance(name, str):
        raise Refusal("the name of an attribute must be a string that does not depend on the data")
    if isinstance(x, Encoded) and name in DECODING_METHODS:
        return True
    if isinstance(x, Array | Scalar | Container | Text | Dice) or type(x) in (*PLAIN, tuple):
        return member_of(class_of(x), name) is not ABSENT
    cls = _type(t, x)
    member, problem = t.outside.member(cls, name), f"cannot tell whether reading {name!r} of a {cls.__name__} fails"
    if isinstance(x, Made) or (type(x) is ModuleType and assigned.has(t, vars(x), name)):
        raise Refusal(f"a jit function {problem}")
    hooks = [members.special(t, x, hook) for hook in ("__getattr__", "__getattribute__")]
    if any(hooks) or users.is_override(member_of(type(member), "__get__")):
        raise Refusal(f"a jit function {problem}")
    if isinstance(member, property | functools.cached_property):
        members.attribute(t, x, name)  # where it fails, so does the run
        return True
    if is_tuple(x):
        return member is not ABSENT
    return bool(t.outside.exactly(Read.PRESENT, x, name))


def _getattr(t: Tracer, x: Any, name: str, /, *default: Any) -> Any:
    if (default or not isinstance(name, str)) and not _hasattr(t, x, name):
        (result,) = default
        return result
    return members.attribute(t, x, name)


def _namedtuple(t: Tracer, typename: Any, field_names: Any, **options: Any) -> type:
    if not arrays.is_known(t, (typename, field_names, tuple(options.values()))):
        raise Refusal("the names and the defaults of a named tuple's class must not depend on the data")
    fields = field_names if isinstance(field_names, str) else tuple(t.unpacked(field_names))
    defaults = options.pop("defaults", None)
    defaults = () if defaults is None else tuple(t.unpacked(defaults))
    if not is_plain(defaults):
        raise Refusal("the defaults of a named tuple's class must be numbers, strings or tuples")
    options.setdefault("module", t.frames[-1].home.function.__globals__.get("__name__"))
    return collections.namedtuple(typename, fields, defaults=defaults, **options)


_SPECIAL = {len: "__len__", int: "__int__", float: "__float__", abs: "__abs__", round: "__round__", str: "__str__"}
"""The method that each calls."""
_WALKS: dict[type, Callable[..., Any]] = {
    enumerate: containers.enumerated,
    range: containers.span,
    reversed: containers.backwards,
    zip: containers.zipped,
}
"""What these make cannot leave a branch, so they themselves take an argument that is one of several things."""
_BUILTINS: dict[Any, Callable[..., Any]] = {
    abs: lambda flow, x: operators.unary(flow, operator.abs, x),
    bool: lambda flow, x: operators.as_object(operators.truth(flow, x)),
    callable: _callable,
    complex: complexes.make,
    float: lambda flow, x: Scalar(flow.value(_scalar(flow, x)).astype(F64), True),
    getattr: _getattr,
    hasattr: _hasattr,
    collections.namedtuple: _namedtuple,
    int: lambda flow, x: Scalar(numbers.fitted(flow, flow.value(_scalar(flow, x)), I64), True),
    isinstance: _isinstance,
    len: lambda flow, x: containers.number(containers.length(flow, x)),
    pow: lambda t, base, exp, mod=None: t.call(prelude.power, base, exp, mod),
    operator.not_: lambda t, x: operators.as_object(operators.negated(operators.truth(t, x))),
    numbers.add_with_error: lambda t, *operands: numbers.add_with_error(
        functools.partial(t.binary, operator.add), t, *operands
    ),
    numbers.corrected: numbers.corrected,
    **numba_functions.RULES,
    library.build: lambda t, function, /, *args, **kwargs: _built(t, function, args, kwargs),
    library.each_kind: lambda t, function, *args: t.call(function, *args),
    library.is_known: arrays.is_known,
    round: _round,
    type: _type,
    np.real: lambda flow, val: complexes.part(flow, _numeric(flow, val), "real"),
    np.imag: lambda flow, val: complexes.part(flow, _numeric(flow, val), "imag"),
    np.isscalar: lambda flow, x: isinstance(x, Scalar) or np.isscalar(x),
    np.ndim: lambda flow, a: len(_shape(flow, a)),
    np.shape: lambda flow, a: _shape(flow, a),
    np.size: lambda flow, a, axis=None: _size(flow, a, axis),
}


def _array(flow: Flow, x: Any) -> Array:
    if not isinstance(array := x if isinstance(x, Array) else arrays.call(flow, np.array, (x,), {}), Array):
        raise Refusal("the shape of this list depends on whether it is empty; use len")
    return array


def _numeric(flow: Flow, x: Any) -> Any:
    return x if is_number(x) or is_numpy(x) else _array(flow, x)


def _shape(flow: Flow, x: Any) -> tuple[Any, ...]:
    return arrays.shape_of(flow, _array(flow, x))


def _size(flow: Tracer, a: Any, axis: Any = None) -> Any:
    if axis is None:
        return arrays.attribute(flow, _array(flow, a), "size")
    if axis == 0 and class_of(a) in (list, tuple):  # its items may be of any kind
        return containers.number(containers.length(flow, a))
    return _shape(flow, a)[axis]
