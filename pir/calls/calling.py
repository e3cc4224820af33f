"""Calls a program: on plain arrays it runs, and on values it becomes a part of their program."""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from pir import api
from pir.base.ports import Port, show_shape
from pir.base.variants import Variant
from pir.building import inlining
from pir.building.builder import Builder
from pir.building.tracing import builder_of
from pir.calls.state import State, Tie, run_tied
from pir.dialects.array import ArrayCreateOp
from pir.dialects.base import ops_of
from pir.dialects.building.value import Value
from pir.dialects.control import walk
from pir.dialects.effects import AssignOp, weight_of
from pir.dialects.program import Program
from pir.dialects.types import ArrayType, TensorType, Type, type_of
from pir.errors import InputError
from pir.executor.runtime.boundary import as_array, check_names
from pir.executor.runtime.device import Device
from pir.executor.source import Source


def call(program: Program, positional: tuple[Any, ...], inputs: Mapping[str, Any]) -> list[Any]:
    b = builder_of(positional, inputs)
    if positional:
        names = ", ".join(f"{port.name}=..." for port in program.inputs)
        raise InputError(f"a program takes its inputs by name, as in program({names})", (b or Builder()).place)
    if b is not None:
        return included(b, program, inputs, {})
    if weights := _weights_among(program, inputs):
        return _run_with(_variant(program, inputs), weights, inputs)
    if "executable" not in program._kept:
        state = own_state(program)
        program._kept["executable"] = api.compile(program), [Tie(state, key, key, None, True) for key in state]
    executable, ties = program._kept["executable"]
    return run_tied(executable, ties, inputs)


def own_state(program: Program) -> State:
    """The weights that a program assigns, as its calls have left them: those on arrays, and those in jit functions."""
    if "state" not in program._kept:
        keys = [weight_of(op.weight).key for op in ops_of(program._op.body) if isinstance(op, AssignOp)]
        program._kept.setdefault("state", State({key: program._weights[key] for key in keys}))
    return program._kept["state"]


def included(b: Builder, program: Program, inputs: Mapping[str, Any], state: dict[str, Value]) -> list[Value]:
    """Adds a call to `b`. `state` has values for weights that the program assigns, and gets their new ones."""
    with b.located(b.place):
        b._check_open()
        program = _variant(program, inputs)
        given = {key: _tensor(b, inputs[key], *_weight_port(program, key)) for key in _weights_among(program, inputs)}
        check_names({name: x for name, x in inputs.items() if name not in given}, ports := program.inputs)
        for op in walk(program._op.body):
            if isinstance(op, AssignOp) and (key := weight_of(op.weight).key) in given:
                raise InputError(f"the program assigns its weight {key!r}, so a call cannot replace it")
        b.shared.note_use(program, state)
        types = map(type_of, program._op.body.args)
        arguments = [_argument(b, inputs[port.name], port, type_) for port, type_ in zip(ports, types, strict=True)]
        outputs = inlining.call(b, program, _tied(b, arguments, ports), given := given | state)
        state.update({key: given[key] for key in state})
        return outputs


def _weights_among(program: Program, inputs: Mapping[str, Any]) -> tuple[str, ...]:
    """The keywords that name no input but a weight, which they replace for this call."""
    others = inputs.keys() - program._op.names
    return tuple(key for key in program.weights if key in others) if others else ()


def _weight_port(program: Program, key: str) -> tuple[Port, TensorType]:
    weight, transposed = program._weights.entries[key]
    shape = weight.shape[:: -1 if transposed else 1]
    return Port(key, shape, weight.dtype), TensorType(weight.dtype, shape)


def _run_with(program: Program, weights: tuple[str, ...], inputs: Mapping[str, Any]) -> list[Any]:
    """Runs a twin of `program` that has `weights` as further inputs."""
    weights = tuple(key for key in weights if key not in program._op.names)
    if (key := ("twin", weights)) not in program._kept:
        if own_state(program):
            raise InputError("on plain arrays, a program that assigns weights takes only its inputs")
        b, op = Builder(), program._op
        types = [*map(type_of, op.body.args), *(_weight_port(program, name)[1] for name in weights)]
        values = {name: b.add_input(name, type_) for name, type_ in zip((*op.names, *weights), types, strict=True)}
        program._kept[key] = api.compile(b.build(*included(b, program, values, {})))
    return program._kept[key].run(inputs)


def _variant(program: Program, inputs: Mapping[str, Any]) -> Program:
    """The program that serves these inputs in every run. A model's names of sizes bind no run, so it has none."""
    if (recipe := program._recipe) is None:
        return program
    key = recipe.key({name: _outline(x) for name, x in inputs.items()}) or Variant()
    if not key.shapes and recipe.placeholder:
        check_names(inputs, program.inputs)
        recipe.require_program("call")
    if (key := key._replace(untied=bool(recipe.tied))) == Variant():
        return program
    if key not in program._kept:
        variant = Source(b"", program._weights, frozenset(), frozenset(), recipe).variant(key)
        variant._identities = program._identities
        program._kept[key] = variant
    return program._kept[key]


def _outline(x: Any) -> Any:
    """What a recipe needs to know of an input."""
    if isinstance(x, Value) and isinstance(x.type, ArrayType):
        return [] if x.type.empty else [SimpleNamespace(shape=x.type.element.shape)]
    return x


def _argument(b: Builder, given: Any, port: Port, type_: Type) -> Value:
    if isinstance(type_, TensorType):
        return _tensor(b, given, port, type_)
    items = b.emit(ArrayCreateOp, type=type_)
    if isinstance(given, list | tuple):
        for item in given:
            items = b.append(items, _tensor(b, item, port, type_.element))
        return items
    if not (isinstance(given, Value) and isinstance(b.value(given).type, ArrayType)):
        raise InputError(f"input {port.name!r} is a sequence: give a list of tensors")
    _check_dtype(given, port)
    if given.type == type_:
        return given
    if given.type == ArrayType(port.dtype):
        return items

    def move(i: Value, to: Value) -> tuple[Value, Value]:
        return i + 1, b.append(to, _tensor(b, given[i], port, type_.element))

    return b.while_(lambda i, _: i < b.length(given), move, (0, items))[1]


def _tensor(b: Builder, given: Any, port: Port, type_: TensorType) -> Value:
    """`given` as a `type_`. What its own type leaves open is checked in the run."""
    x = b.value(given if isinstance(given, Value) else as_array(given, port, Device()))
    if isinstance(x.type, ArrayType):
        raise InputError(f"input {port.name!r} is a tensor, not a list of them")
    _check_dtype(x, port)
    if x.ranked and type_.ranked:
        pairs = list(zip(x.shape, type_.shape, strict=False))
        if x.rank != len(type_.shape) or any(n != m for n, m in pairs if None not in (n, m)):
            raise InputError(
                f"input {port.name!r} has shape {show_shape(x.shape)}, but the program takes {show_shape(port.shape)}"
            )
        for axis, (n, m) in enumerate(pairs):
            if n is None and m is not None:
                x = b.check(x, b.dim(x, axis) == m, f"input {port.name!r} must have shape {show_shape(port.shape)}")
    return b.narrowed(x, type_)


def _check_dtype(x: Value, port: Port) -> None:
    if x.dtype != port.dtype:
        raise InputError(f"input {port.name!r} has dtype {x.dtype}, but the program takes {port.dtype}")


def _tied(b: Builder, arguments: list[Value], ports: list[Port]) -> list[Value]:
    """`arguments`, in a run where the sizes that share a name agree."""
    firsts: dict[str, tuple[Value, str]] = {}
    checked = []
    for x, port in zip(arguments, ports, strict=True):
        for axis, name in enumerate(port.shape or ()):
            if not isinstance(name, str):
                continue
            size = b.dim(x, axis)
            first, source = firsts.setdefault(name, (size, port.name))
            if size.const is not None and first.const is not None:
                if size.const != first.const:
                    raise InputError(
                        f"dimension {name!r} is {size.const} in input {port.name!r}, but {first.const} in input {source!r}"
                    )
            elif first is not size:
                x = b.check(x, size == first, f"dimension {name!r} differs between inputs {source!r} and {port.name!r}")
        checked.append(x)
    return checked
