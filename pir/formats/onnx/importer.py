"""What the graphs and functions of one model share while it is converted."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from xdsl.ir import SSAValue

from pir.base.dtypes import kind_of
from pir.compose.codes import Quantised
from pir.dialects.base import Op
from pir.dialects.bits import EntropyOp
from pir.dialects.building.graph import INLINE_ELEMENTS
from pir.dialects.building.value import Value
from pir.dialects.types import Type
from pir.errors import LoadError
from pir.formats.onnx import proto
from pir.formats.onnx.branches import Branches
from pir.formats.onnx.derived import Derived
from pir.formats.onnx.empties import Empties
from pir.formats.onnx.folding import FoldingBuilder
from pir.formats.onnx.sub_byte import read_by_columns, repacked, sub_byte_type, unpacking
from pir.formats.onnx.tensors import MappedFiles, held_as, read_tensor
from pir.weights.held import HeldWeights
from pir.weights.paging import release


class Importer:
    """`held` has the weights that the model refers to, if it comes from a recipe. `path` is then only for messages."""

    def __init__(self, model: proto.Model, path: Path | None, held: HeldWeights | None = None) -> None:
        self.b = FoldingBuilder()
        self.path, self.file = path if held is None else None, str(path or "")
        self.functions = {(proto.domain_of(f), f.name, f.overload): f for f in model.functions}
        self.branches = Branches(self.b)
        self.derived = Derived(self.branches)
        self.empties = Empties(self.b)
        self.converted = 0
        self.trips: list[Value] = []
        """The trip number of each loop around the node that is being converted, for its random numbers."""
        self.keys: dict[proto.Stored, str] = {}
        """The name of each stored tensor that has become a weight."""
        self.quantised: dict[SSAValue, Quantised] = {}
        """What each dequantised value was decoded from. An op that reads those codes leaves the value unused."""
        self._model = model
        self._held = held.entries if held else {}
        self._files: MappedFiles = {}
        self._stored: dict[proto.Stored, Value] = {}
        self._entropy: Value | None = None

    def entropy(self) -> Value:
        """The one random number of a run, from which all others follow."""
        if self._entropy is None:
            with self.b.inside(self.b.root, cast(Op | None, self.b.root.first_op)):
                self._entropy = self.b.emit(EntropyOp)
        return self._entropy

    def local_function(self, node: proto.Node) -> proto.Function | None:
        return self.functions.get((proto.domain_of(node), node.op_type, node.overload)) if self.functions else None

    def stored(self, tensor: proto.Stored, name: str, is_initializer: bool) -> Value:
        """A stored tensor, which is read on its first use. Floats that someone may want to train keep their name."""
        if tensor not in self._stored:
            self._stored[tensor] = self._read(tensor, name, is_initializer)
        if isinstance(tensor, proto.Tensor) and sub_byte_type(tensor):
            return unpacking(self.b, tensor, self._stored[tensor], name in self._by_columns)
        return self._stored[tensor]

    @functools.cached_property
    def _by_columns(self) -> set[str]:
        return read_by_columns(self._model)

    def _read(self, tensor: proto.Stored, name: str, is_initializer: bool) -> Value:
        if (key := held_as(tensor)) is not None:
            if key not in self._held:
                raise LoadError(f"the weight {key!r} is missing")
            self.keys[tensor] = key
            return self.b.weight(key, self._held[key])
        array = read_tensor(tensor, self.path, self._files)
        if isinstance(tensor, proto.Tensor) and sub_byte_type(tensor):
            stored, array = array, repacked(tensor, array, name in self._by_columns)
            release(stored)
        elif array.size <= INLINE_ELEMENTS and not (is_initializer and kind_of(array.dtype) == "f"):
            return self.b.constant(array)
        key, number = name, 1
        while key in self.b.weights or key in self._held:  # sibling subgraphs may use one name
            key = f"{name}.{(number := number + 1)}"
        self.keys[tensor] = key
        return self.b.weight(key, array)


@dataclass
class Invocation:
    """What the model, or one call of a function, gives to all graphs within it."""

    opsets: dict[str, int]
    attributes: dict[str, proto.Attribute] = field(default_factory=dict)
    caller: str = ""
    loop_types: dict[Any, list[Type]] = field(default_factory=dict)
    """The types that each loop settled on, so that a nest of loops is not built an exponential number of times."""
