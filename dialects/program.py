"""A program together with its weights."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from xdsl.ir import Block, Region, SSAValue

from pir.base import hooks
from pir.base.callbacks import refuse_storing
from pir.base.ports import Port
from pir.dialects.base import Op, ops_of
from pir.dialects.constant import WeightOp
from pir.dialects.control import ProgramOp, walk
from pir.dialects.effects import first_send
from pir.dialects.maps import MapNote
from pir.dialects.names import set_name
from pir.dialects.python import callbacks_in
from pir.dialects.stored import portable
from pir.dialects.types import ArrayType, Type, type_of
from pir.errors import InputError
from pir.weights.held import HeldWeights
from pir.weights.mapped import is_mapped
from pir.weights.table import WeightTable, own_copy

AnyOp = TypeVar("AnyOp", bound=Op)


def port_of(name: str, type_: Type, dims: Sequence[str] = ()) -> Port:
    tensor = type_.element if isinstance(type_, ArrayType) else type_
    shape = tuple((dims[i] if dims else "") or n for i, n in enumerate(tensor.shape)) if tensor.ranked else None
    return Port(name, shape, type_.dtype, isinstance(type_, ArrayType))


class Program:
    """A verified tensor program and its weights. It never changes: compiling and differentiating work on copies."""

    def __init__(
        self,
        op: ProgramOp,
        weights: Mapping[str, np.ndarray],
        recipe: Any = None,
        identities: dict[str, Hashable] | None = None,
    ) -> None:
        self._op = op
        self._weights = weights.table() if isinstance(weights, HeldWeights) else WeightTable.of(weights)
        """Compiling may change their layout, so that no original is left beside a packed copy."""
        self._recipe = recipe
        self._identities = {} if identities is None else identities
        self._kept: dict[Hashable, Any] = {}
        """What calls have made, and the next ones can use."""

    def __call__(self, /, *positional: Any, **inputs: Any) -> list[Any]:
        """The outputs for inputs by name. In a builder or a jit function they are values; elsewhere the program runs."""
        return hooks.call_program(self, positional, inputs)

    def _identity(self, name: str) -> Hashable:
        """The same for a weight in every program that has it from another. Equal elements do not make one weight."""
        return self._identities.setdefault(name, object())

    @property
    def inputs(self) -> list[Port]:
        """The name, dtype and shape of each input."""
        op = self._op
        return [port_of(name, type_of(v), dims) for name, v, dims in zip(op.names, op.body.args, op.dims, strict=True)]

    @property
    def outputs(self) -> list[Port]:
        """The name, dtype and shape of each output, in the order in which a run gives them."""
        end = self._op.end
        return [port_of(name, type_of(value)) for name, value in zip(end.names, end.operands, strict=True)]

    @property
    def streams(self) -> bool:
        """Whether it sends items, and so is run with `stream`."""
        return first_send(self._op.body) is not None

    @property
    def weights(self) -> Mapping[str, np.ndarray]:
        """The named weights. Neither the mapping nor its arrays can be changed."""
        ops = [op for op in walk(self._op.body) if isinstance(op, WeightOp) and not op.anonymous]
        return ProgramWeights(self, {op.key for op in ops})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes text IR, and the large weights to the `.safetensors` file of the same name."""
        from pir.dialects.stored.saving import save

        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fsdecode(path):
            raise InputError(f"save takes the path of a file, not {path!r}")
        save(Module.view(self).required("save"), Path(os.path.expanduser(os.fsdecode(path))))

    def __str__(self) -> str:
        """Text IR, without the elements of the large weights."""
        from pir.dialects.printer import print_module

        return print_module(Module.view(self).required("print"))

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(port.name for port in ports) for ports in (self.inputs, self.outputs))
        return f"<pir.Program ({inputs}) -> ({outputs})>"

    def __reduce__(self) -> tuple[Any, ...]:
        refuse_storing(callbacks_in(self._op.body), "pickle")
        recipe = None if self._recipe is None else self._recipe.to_plain()
        return _unpickle, (portable.dumps(self._op), self._weights.arrays(), recipe)


class ProgramWeights(Mapping[str, np.ndarray]):
    def __init__(self, program: Program, keys: set[str]) -> None:
        self.program, self._keys = program, dict.fromkeys(key for key in program._weights if key in keys)

    def __getitem__(self, key: str) -> np.ndarray:
        if key not in self._keys:
            raise KeyError(key)
        array = self.program._weights[key]
        array = own_copy(array) if is_mapped(array) else array.view()
        array.flags.writeable = False
        return array

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        return f"<weights {list(self._keys)}>"


class Module:
    """A program that a pass or an importer is working on."""

    def __init__(self, op: ProgramOp, weights: Mapping[str, np.ndarray], recipe: Any = None) -> None:
        """Modules that are given the same `HeldWeights` share that table."""
        self.op = op
        self.weights = weights if isinstance(weights, HeldWeights) else HeldWeights(weights)
        self.recipe = recipe
        """How to import the model again, for inputs that this program does not serve."""
        self.on_device: set[SSAValue] = set()
        """The values that live on the GPU, once they have been placed."""
        self.identities: dict[str, Hashable] = {}
        """What an importer knows of where its weights come from: see `Program._identity`."""
        self.map_notes: list[MapNote] = []
        """For a profile: how the maps and `prange` loops run that have not become a `pir.spread`."""

    @staticmethod
    def of(program: Program) -> Module:
        """A copy to work on. The weights are shared, and must not be written."""
        return Module(copied(program._op), program._weights, program._recipe)

    @staticmethod
    def view(program: Program) -> Module:
        """The program itself, to be read only."""
        return Module(program._op, program._weights, program._recipe)

    @property
    def body(self) -> Block:
        return self.op.body

    def required(self, action: str) -> Module:
        """The module, unless it is only a placeholder for a model that needs its inputs to be imported."""
        if self.recipe is not None:
            self.recipe.require_program(action)
        return self

    def program(self) -> Program:
        return Program(self.op, self.weights, self.recipe, dict(self.identities))


def copied(original: AnyOp) -> AnyOp:
    """As xDSL's `clone`, but it keeps names whole, and needs only one sweep, since each value comes before its uses."""
    twins: dict[SSAValue, SSAValue] = {}

    def define(olds: Sequence[SSAValue], news: Sequence[SSAValue]) -> None:
        for old, new in zip(olds, news, strict=True):
            twins[old] = new
            if hint := old.name_hint:
                set_name(new, hint)

    def copy_region(region: Region) -> Region:
        block = Block(arg_types=region.block.arg_types)
        define(region.block.args, block.args)
        block.add_ops(map(copy, ops_of(region.block)))
        return Region(block)

    def copy(op: Any) -> Any:
        new = op.create(
            operands=[twins.get(value, value) for value in op.operands],
            result_types=[value.type for value in op.results],
            properties=op.properties,
            attributes=op.attributes,
            location=op.location,
            regions=[*map(copy_region, op.regions)],
        )
        define(op.results, new.results)
        return new

    return copy(original)


# Pickles name these two functions, so they keep their names and their place.


def _unpickle(data: bytes, weights: dict[str, np.ndarray], recipe: Any) -> Program:
    if recipe is not None:
        from pir.base.variants import Recipe

        recipe = Recipe.from_plain(recipe)
    return Program(portable.loads(data), weights, recipe)


def _restore(settings: dict[str, Any], place: Any, body: tuple[Any, ...], weights: dict[str, np.ndarray]) -> Program:
    from pir.dialects.stored.old_pickles import unflatten

    return Program(unflatten(settings, place, body), weights)
