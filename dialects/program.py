"""A program together with its weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from xdsl.ir import Block, SSAValue

from pir.dialects.base import OPS, ops_of
from pir.dialects.control import ProgramOp
from pir.dialects.types import ArrayType, Type, type_of
from pir.ports import Port


def port_of(name: str, type_: Type, dims: Sequence[str] = ()) -> Port:
    tensor = type_.element if isinstance(type_, ArrayType) else type_
    shape = tuple((dims[i] if dims else "") or n for i, n in enumerate(tensor.shape)) if tensor.ranked else None
    return Port(name, shape, type_.dtype, isinstance(type_, ArrayType))


class Program:
    """A verified tensor program and its weights. It never changes: compiling and differentiating work on copies."""

    def __init__(self, op: ProgramOp, weights: dict[str, np.ndarray], recipe: Any = None) -> None:
        self._op = op
        self._weights = weights
        self._recipe = recipe

    @property
    def inputs(self) -> list[Port]:
        op = self._op
        return [port_of(name, type_of(v), dims) for name, v, dims in zip(op.names, op.body.args, op.dims, strict=True)]

    @property
    def outputs(self) -> list[Port]:
        end = self._op.end
        return [port_of(name, type_of(value)) for name, value in zip(end.names, end.operands, strict=True)]

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(port.name for port in ports) for ports in (self.inputs, self.outputs))
        return f"<pir.Program ({inputs}) -> ({outputs})>"

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle would follow the linked list of ops by recursion, so hand it flat lists.
        op = self._op
        return _restore, (op.settings, op.place, _flatten(op.body, {}), self._weights)


@dataclass
class Module:
    """A program that a pass or an importer is working on."""

    op: ProgramOp
    weights: dict[str, np.ndarray]
    recipe: Any = None
    """How to import the model again, for inputs that this program does not serve."""
    on_device: set[SSAValue] = field(default_factory=set)
    """The values that live on the GPU, once they have been placed."""

    @staticmethod
    def of(program: Program) -> Module:
        """A copy to work on. The weights' memory is shared, and must not be written."""
        return Module(program._op.clone(), dict(program._weights), program._recipe)

    @staticmethod
    def view(program: Program) -> Module:
        """The program itself, to be read only."""
        return Module(program._op, program._weights, program._recipe)

    @property
    def body(self) -> Block:
        return self.op.body

    def program(self) -> Program:
        return Program(self.op, self.weights, self.recipe)


def _flatten(block: Block, numbers: dict[SSAValue, int]) -> tuple[Any, ...]:
    def define(values: Sequence[SSAValue]) -> list[tuple[Any, str | None]]:
        numbers.update({value: len(numbers) + i for i, value in enumerate(values)})
        return [(value.type, value.name_hint) for value in values]

    arguments, ops = define(block.args), []
    for op in ops_of(block):
        blocks = [_flatten(inner, numbers) for inner in op.blocks]
        ops.append((op.name, [numbers[v] for v in op.operands], op.settings, op.place, blocks, define(op.results)))
    return arguments, ops


def _unflatten(flat: tuple[Any, ...], values: list[SSAValue]) -> Block:
    def define(new: Sequence[SSAValue], facts: list[tuple[Any, str | None]]) -> None:
        for value, (type_, hint) in zip(new, facts, strict=True):
            retype(value, type_)
            value._name = hint
        values.extend(new)

    arguments, ops = flat
    block = Block(arg_types=[type_ for type_, _ in arguments])
    define(block.args, arguments)
    for name, operands, settings, place, blocks, results in ops:
        inner = [_unflatten(item, values) for item in blocks]
        block.add_op(op := OPS[name].make([values[i] for i in operands], settings, place, inner))
        define(op.results, results)
    return block


def _restore(settings: dict[str, Any], place: Any, body: tuple[Any, ...], weights: dict[str, np.ndarray]) -> Program:
    return Program(ProgramOp.make([], settings, place, [_unflatten(body, [])]), weights)


def retype(value: SSAValue, type_: Type) -> None:
    """Changes a value's type where it stands. xDSL's own way makes a new value, which would stale every table."""
    value._type = type_
