"""Arguments and results: trees of tuples, lists and dicts, with arrays and numbers for leaves."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pir.capture import arrays, forms
from pir.capture.flow import Flow
from pir.capture.objects import (
    NUMBERS,
    Array,
    Cell,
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
)
from pir.dialects.building.value import Value
from pir.dialects.types import DTYPE_NAMES, TensorType, as_dtype
from pir.errors import InputError

ARGUMENT = "an argument"
ARRAYS = (np.ndarray, np.memmap)
Rebuild = Callable[[Iterator[Any]], Any]


def _is_array(x: Any) -> bool:
    return type(x) in ARRAYS or hasattr(type(x), "__cuda_array_interface__")


def outline(x: Any, inputs: list[Any]) -> Any:
    """What a compilation depends on in an argument. `inputs` gets the arrays and numbers, in order."""
    cls = type(x)
    if cls is np.ndarray or _is_array(x):
        inputs.append(x)
        return x.dtype, x.ndim
    if cls in NUMBERS or isinstance(x, np.number | np.bool_):
        if cls is int and not -(2**63) <= x < 2**63:
            raise InputError("an integer argument does not fit in the 64 bits that a program has for it")
        inputs.append(np.asarray(x))
        return cls
    if cls is list or is_tuple(x):
        return cls, *[outline(item, inputs) for item in x]
    if cls is dict:
        return cls, *[(identity(key), outline(item, inputs)) for key, item in x.items()]
    return identity(x)


def add_inputs(flow: Flow, x: Any, name: str, names: list[str], what: str, other: Callable[[Any], Any]) -> Any:
    """What stands for an argument. `names` gets the name of each input that it needs, in the order of `outline`."""

    def part(item: Any, label: Any) -> Any:
        return add_inputs(flow, item, f"{name}.{label}", names, what, other)

    if _is_array(x) or type(x) in NUMBERS or isinstance(x, np.number | np.bool_):
        like = x if _is_array(x) else np.asarray(x)
        if like.dtype.newbyteorder("=") not in DTYPE_NAMES:
            raise InputError(f"argument {name!r} has dtype {like.dtype}; pir has {', '.join(map(str, DTYPE_NAMES))}")
        while name in names:
            name += "_"
        names.append(name)
        value = flow.b.add_input(name, TensorType(as_dtype(like.dtype), [None] * like.ndim))
        return Array(value, what) if _is_array(x) else Scalar(value, type(x) in NUMBERS)
    if type(x) is list or is_tuple(x):
        labels = getattr(x, "_fields", range(len(x)))
        items = [part(item, label) for label, item in zip(labels, x, strict=True)]
        return List(Elements(items), what) if type(x) is list else retuple(type(x), items)
    if type(x) is dict and is_plain(tuple(x)):
        entries = {key: part(item, key) for key, item in x.items()}
        return Dict(entries, what)
    if isinstance(x, np.ndarray | dict | list):
        raise InputError(
            f"argument {name!r} is a {type(x).__name__}; pass a plain array, list, or dict with plain keys"
        )
    return other(x)


def from_values(x: Any) -> Any:
    """What stands for an argument that a builder's code passes."""
    x = arrays.raised(x, lambda array: Array(array, ARGUMENT), lambda other: other)
    _freeze(x)
    return x


def _freeze(x: Any) -> None:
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
    return flow.read(x) if isinstance(x, List | Dict) else x


def add_outputs(flow: Flow, x: Any, outputs: list[Value]) -> Rebuild:
    """Adds the values of a result to `outputs`, and gives what makes the result of their arrays."""
    content = _content(flow, x)
    if isinstance(x, Stateful):
        state = x.state
        return lambda results: state
    if is_number(x) or is_numpy(x):
        outputs.append(flow.value(x))
        return next
    if isinstance(x, Either):
        outputs += [flag for flag, _ in x.options]
        options = [add_outputs(flow, option, outputs) for _, option in x.options]

        def chosen(results: Iterator[Any]) -> Any:
            flags = [bool(next(results)) for _ in options]
            return [option(results) for option in options][flags.index(True)]

        return chosen
    if isinstance(content, Items):
        outputs += content.columns
        layout, width = content.layout, len(content.columns)
        return lambda results: [
            forms.plain_row(layout, iter(row)) for row in zip(*[next(results) for _ in range(width)], strict=True)
        ]
    if isinstance(x, Dict):
        entries = {key: add_outputs(flow, item, outputs) for key, item in content.items()}
        return lambda results: {key: item(results) for key, item in entries.items()}
    if isinstance(x, List) or is_tuple(x):
        cls, items = class_of(x), [add_outputs(flow, item, outputs) for item in content]
        return lambda results: retuple(cls, [item(results) for item in items])
    return lambda results: x


def send(flow: Flow, item: Any, pack: Callable[[Any], Any]) -> bool:
    """Hands an item to the caller. Python's caller would see a later write to it, so there can be none."""
    values = pack(item)
    flow.branch(flow.value(flow.checks.content), lambda: flow.b.send(values), lambda: None)  # after the checks so far
    handed = flow.frozen(f"what line {flow.place.line} has yielded", "yield a copy")
    handed.pair(
        alias for cell in forms.cells_in(flow, item) if not isinstance(cell, Stateful) for alias in cell.aliases
    )
    return True


def checked(flow: Flow, value: Value) -> Value:
    """`value`, after all the checks so far."""
    if (checks := flow.checks.content) is True:
        return value
    if isinstance(value.type, TensorType):
        return flow.b.check(value, flow.value(checks), "a check has failed")
    nothing = flow.b.array(value.dtype, value.type.element.shape)
    return flow.b.branch(flow.value(checks), lambda: [value], lambda: [nothing])[0]


def to_values(flow: Flow, result: Any) -> Any:
    """A result as values, each of one type. A list whose length only the run knows is a tensor array."""
    first = [True]

    def convert(x: Any) -> Any:
        content = _content(flow, x := _settled(flow, x))
        if is_number(x) or is_numpy(x) or isinstance(content, Items):
            values = content.columns if isinstance(content, Items) else [flow.value(x)]
            values = [checked(flow, value) if first and first.pop() else value for value in values]
            return forms.plain_row(content.layout, iter(values)) if isinstance(content, Items) else values[0]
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
