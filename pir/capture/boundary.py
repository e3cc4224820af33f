"""Arguments and results: trees of tuples, lists and dicts, with arrays and numbers for leaves."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from pir.capture import arrays, collected, conversions, forms, layouts, ragged, results, tables, users
from pir.capture.effects.objects import Dice, Text, formatted
from pir.capture.flow import Flow
from pir.capture.instances import Blueprint, Record, without_objects
from pir.capture.leaves import dtype_of, fits_64_bits, is_array, is_scalar
from pir.capture.objects import (
    COLLECTIONS,
    NUMBERS,
    Array,
    Cell,
    Container,
    Dict,
    Either,
    Elements,
    Items,
    List,
    Lost,
    Made,
    Refusal,
    Scalar,
    Stateful,
    class_of,
    identity,
    is_number,
    is_numpy,
    is_plain,
    is_tuple,
    retuple,
    taken_apart,
)
from pir.capture.vectors import Vectors, vectors_of
from pir.capture.views import Pick
from pir.capture.weights import Encoded, Loaded, is_weight
from pir.dialects.building.value import Value
from pir.dialects.types import NUMPY_NAMES, TensorType, as_dtype
from pir.errors import InputError, VerifyError
from pir.executor.shortcuts import Form

if TYPE_CHECKING:
    from pir.capture.tracer import Tracer

ARGUMENT = "an argument under pir.grad or in a builder"
_DTYPES = ", ".join(NUMPY_NAMES.values())


def outline(x: Any, inputs: list[Any], objects: list[Any], containers: list[Any]) -> Any:
    """What a compilation depends on in an argument, but for what its guards read.

    `inputs` gets the arrays and numbers, in order, and `objects` those things whose parts the guards read.
    `containers` gets the lists and the dicts, each after those in it.
    """
    cls = type(x)
    if is_weight(x):
        objects.append(x)
        return cls
    if cls is np.ndarray or is_array(x):
        inputs.append(x)
        return x.dtype, x.ndim
    if is_scalar(x):
        if not fits_64_bits(x):
            raise InputError("an integer argument does not fit in the 64 bits that a program has for it")
        inputs.append(np.asarray(x))
        return cls
    if (vectors := vectors_of(x)) is not None:
        inputs += vectors.columns
        containers.append(x)
        return Vectors, vectors.layout
    if cls is ragged.Ragged:
        inputs += [x.starts, x.sizes, *x.data.columns]
        containers.append(x.rows)
        return cls, x.data.layout, x.repeats
    if cls is list or is_tuple(x):
        parts = [outline(item, inputs, objects, containers) for item in (x if cls is list else tuple.__iter__(x))]
        if cls is list:
            containers.append(x)
        return cls, *parts
    if cls is dict:
        parts = [(identity(key), outline(item, inputs, objects, containers)) for key, item in x.items()]
        containers.append(x)
        return cls, *parts
    if cls in COLLECTIONS:
        parts = [outline(part, inputs, objects, containers) for part in taken_apart(x)]
        containers[-1] = x
        return cls, *parts
    if users.is_known_by_parts(x):
        objects.append(x)
        return cls
    return identity(x)


def add_input(flow: Flow, name: str, names: list[str], type_: TensorType) -> Value:
    if not type_.shape:
        flow.count_number(name)
    while name in names:
        name += "_"
    names.append(name)
    return flow.b.add_input(name, type_)


def add_inputs(
    flow: Flow,
    x: Any,
    name: str,
    names: list[str],
    what: str,
    other: Callable[[Any], Any],
    container: Callable[[Any], None],
) -> Any:
    """What stands for an argument. `names` gets the name of each input that it needs, in the order of `outline`.

    `container` is shown each tuple, list and dict, and `other` gives what stands for anything else.
    """

    def part(item: Any, label: Any) -> Any:
        return add_inputs(flow, item, f"{name}.{label}", names, what, other, container)

    if is_weight(x):
        return other(x)
    if is_array(x) or is_scalar(x):
        like = x if is_array(x) else np.asarray(x)
        is_fixed = len(names) in flow.needs.fixed
        try:
            type_ = TensorType(as_dtype(dtype_of(like)), flow.needs.shape(len(names), like.ndim))
        except (TypeError, VerifyError):
            raise InputError(f"argument {name!r} has dtype {like.dtype}; pir has {_DTYPES}") from None
        value = add_input(flow, name, names, type_)
        if is_array(x):
            return flow.take_given(value, what, x)
        return x if is_fixed else Scalar(value, type(x) in NUMBERS)
    if (vectors := vectors_of(x)) is not None:
        size = len(x) if tables.may_know(flow, vectors) else None
        if size is not None:
            flow.lengths[len(names)] = size
        content = tables.from_inputs(cast("Tracer", flow), name, vectors, names, size)
        return flow.take_container(List(content, what))
    if type(x) is ragged.Ragged:
        return ragged.from_inputs(cast("Tracer", flow), x, name, names, what)
    if type(x) is list or is_tuple(x):
        container(x)
        labels = getattr(x, "_fields", range(len(x)))
        items = [part(item, label) for label, item in zip(labels, x, strict=True)]
        return flow.take_container(List(Elements(items), what)) if type(x) is list else retuple(type(x), items)
    if type(x) is dict and is_plain(tuple(x)):
        container(x)
        return flow.take_container(Dict({key: part(item, key) for key, item in x.items()}, what))
    if type(x) in COLLECTIONS and (not isinstance(x, dict) or is_plain(tuple(x))):
        setting, plain = taken_apart(x)
        container(plain)
        setting = part(setting, "setting")
        content = {
            key: part(item, key) for key, item in (plain.items() if isinstance(plain, dict) else enumerate(plain))
        }
        elements = content if isinstance(plain, dict) else Elements(content.values())
        return flow.take_container(collected.given(cast("Tracer", flow), type(x), setting, elements, what))
    if isinstance(x, np.ndarray | dict | list):
        raise InputError(
            f"argument {name!r} is a {type(x).__name__}; pass a plain array, list, or dict with plain keys"
        )
    return other(x)


def from_values(t: Tracer, x: Any) -> Any:
    """What stands for an argument that a builder's code passes."""

    def other(item: Any) -> Any:
        return t.outside.constant(item, ARGUMENT) if is_weight(item) else item

    x = arrays.raised(x, lambda array: Array(array, ARGUMENT), other)
    _freeze(x)
    return x


def _freeze(x: Any) -> None:
    if isinstance(x, Loaded):
        return
    if isinstance(x, List | Dict):
        x.frozen, x.born, x = ARGUMENT, -1, x.content
    if isinstance(x, Items):
        x.memory.frozen, x.memory.born = ARGUMENT, -1
    for item in x.values() if isinstance(x, dict) else x if isinstance(x, tuple) else ():
        _freeze(item)


def _content(flow: Flow, x: Any) -> Any:
    if isinstance(x, Lost):
        raise Refusal(f"the result cannot be read: {x.reason}")
    if isinstance(x, Made) and not isinstance(x, Cell) or isinstance(x, slice) and not is_plain(x):
        raise Refusal(f"a jit function cannot return a {class_of(x).__name__.lower()}")
    return flow.read(x) if isinstance(x, Container | Record) else x


def add_outputs(flow: Flow, x: Any, outputs: list[Value]) -> results.Result:
    """Adds the values of a result to `outputs`, and gives how the result is made of their arrays."""

    if isinstance(x, Cell) and x in flow.handed_back:
        return results.Output(flow.handed_back[x])
    if isinstance(x, Pick) and any(option in flow.handed_back for _, option in x.options):
        x = Either(x.options)
    return add_content(flow, x, outputs)


def add_content(flow: Flow, x: Any, outputs: list[Value]) -> results.Result:
    """The same, with a new object also for one of the caller's own."""

    def added(values: Iterable[Value]) -> tuple[int, ...]:
        first = len(outputs)
        outputs.extend(values)
        return tuple(range(first, len(outputs)))

    def parts(items: Iterable[Any]) -> tuple[results.Result, ...]:
        return tuple(add_outputs(flow, item, outputs) for item in items)

    if isinstance(x, Text):
        return results.Collection(functools.partial(formatted, x.template), (*map(results.Output, added(x.values)),))
    if isinstance(x, Dice) and x.real is not None:
        return results.Constant(x.real)
    if isinstance(x, Encoded | Loaded) and x.original is not None and not flow.needs.weights_vary:
        return results.Constant(x.original)
    content = _content(flow, x)
    if isinstance(x, Stateful):
        return results.Constant(x.state)
    if isinstance(x, Array):
        return results.Output(added([flow.value(x)])[0])
    if is_number(x) or is_numpy(x):
        (number,) = added([flow.value(x)])
        return results.Output(number, Form.NUMBER if is_number(x) else Form.SCALAR)
    if isinstance(x, Either):
        flags, options = zip(*x.options, strict=True)
        return results.Choice(added(flags), parts(options))
    if isinstance(x, Record):
        return results.Collection(Blueprint(x.cls, tuple(content.entries)), parts(content.entries.values()))
    if isinstance(x, Container) and collected.applies(x, content):
        return collected.result_of(cast("Tracer", flow), x, added, parts)
    if isinstance(x, Dict):
        return results.Entries(tuple(content), parts(content.values()))
    if isinstance(x, List) or is_tuple(x):
        return results.Parts(class_of(x), parts(content))
    return results.Constant(x)


def named_outputs(tree: Any) -> dict[str, Value]:
    """The values of a result. One under a key or a field is named as in `state.key`, and any other by its position."""
    outputs: dict[str, Value] = {}

    def visit(x: Any, path: tuple[Any, ...]) -> None:
        if isinstance(x, Value):
            name = f"out{len(outputs)}"
            if any(isinstance(label, str) and label for label in path):
                name = ("" if isinstance(path[0], str) else "out") + ".".join(map(str, path))
            while name in outputs:
                name += "_"
            outputs[name] = x
        elif isinstance(x, dict):
            for key, item in x.items():
                visit(item, (*path, key))
        elif isinstance(x, tuple | list):
            for label, item in zip(getattr(x, "_fields", range(len(x))), x, strict=True):
                visit(item, (*path, label))

    visit(tree, ())
    return outputs


def checked(flow: Flow, value: Value) -> Value:
    """`value`, after all the checks so far."""
    if (checks := flow.checks.content) is True:
        return value
    if isinstance(value.type, TensorType):
        return flow.b.check(value, flow.value(checks), "a check has failed")
    nothing = flow.b.array(value.dtype, value.type.element.shape)
    return flow.b.branch(flow.value(checks), lambda: [value], lambda: [nothing])[0]


def to_values(flow: Flow, result: Any, keeps_objects: bool = False) -> Any:
    """A result as values, each of one type. A list whose length only the run knows is a tensor array.

    An object is a dict of its attributes, which name a program's outputs, unless this `keeps_objects`.
    """
    first = [True]

    def convert(x: Any) -> Any:
        x = conversions.for_program(cast("Tracer", flow), _settled(flow, x))
        content = _content(flow, x)
        if is_number(x) or is_numpy(x) or isinstance(content, Items):
            values = content.columns if isinstance(content, Items) else [flow.value(x)]
            values = [checked(flow, value) if first and first.pop() else value for value in values]
            layout = content.layout if isinstance(content, Items) else None
            if layout and not keeps_objects:
                layout = without_objects(layout)
            return layouts.plain_row(layout, iter(values)) if layout else values[0]
        if isinstance(x, Record):
            entries = {name: convert(item) for name, item in content.entries.items()}
            return Blueprint(x.cls, tuple(entries))(*entries.values()) if keeps_objects else entries
        if isinstance(x, Dict):
            return {key: convert(item) for key, item in content.items()}
        return retuple(class_of(x), [*map(convert, content)]) if isinstance(x, List) or is_tuple(x) else x

    return convert(result)


def _settled(flow: Flow, x: Any) -> Any:
    """One kind for a result that has several. A Python number or an empty array adapts; nothing else does."""
    if not isinstance(x, Either):
        return x
    options = [option for _, option in x.options]
    firm = [n for n in options if not is_number(n) and not _is_empty(flow, n)]
    types = {(flow.value(n).dtype, flow.value(n).rank) for n in firm if is_numpy(n)}
    if not firm and all(map(is_number, options)):
        types = {(np.result_type(*map(class_of, options)), 0)}
    if len(types) == 1 and all(map(is_numpy, firm)):
        ((dtype, rank),) = types
        numbers = [class_of(n)() for n in options if is_number(n)]
        if np.result_type(dtype, *numbers) == dtype and (
            not numbers if rank else len(numbers) + len(firm) == len(options)
        ):

            def adapted(n: Any) -> Array:
                return Array(np.zeros([0] * rank, dtype) if _is_empty(flow, n) else flow.value(n).astype(dtype))

            return flow.each(adapted, x)
    kinds = " or ".join(forms.spelled(forms.kind_of(n)) for n in options)
    advice = "give it one dtype and rank on every path; start an accumulator as np.zeros of its final shape and dtype"
    raise Refusal(f"a program's output has one type, but this result is {kinds}, as the data decides: {advice}")


def _is_empty(flow: Flow, x: Any) -> bool:
    return isinstance(x, Array) and isinstance(content := flow.read(x), np.ndarray) and not content.size
