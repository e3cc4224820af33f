"""A program's inputs, weights and outputs, under PyTorch's names."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, cast

from pir.base.dtypes import part_dtype
from pir.base.ports import Port
from pir.compose.sizes import Size
from pir.dialects.building.value import Value
from pir.dialects.complex import FromPairsOp, ToPairsOp
from pir.dialects.constant import WeightOp
from pir.dialects.types import TensorType, as_dtype
from pir.errors import LoadError
from pir.formats.torch import symbols
from pir.formats.torch.aliases import Tensor
from pir.formats.torch.document import Declared, Document, Name, Spec, Symbolic
from pir.formats.torch.draft import Draft
from pir.formats.torch.modes import BATCH_COUNT, is_refined_in_training
from pir.formats.torch.own_modes import branches_on_training
from pir.formats.torch.places import Stored
from pir.formats.torch.rules import Absent, Number
from pir.formats.torch.small_sizes import Branch, branches_on_small_sizes
from pir.formats.torch.sources import sources_of

_STORED = ("parameter", "buffer", "tensor_constant")
_NUMBERS = {"int": "int64", "float": "float64", "bool": "bool"}
_LIFTED = "lifted_tensor_"
"""Starts the name that an export gives a tensor that is no attribute of a module: one that `forward` writes out, a
global, or one in a list or another object, such as a cache."""


def _is_lifted(name: str) -> bool:
    return name.rpartition(".")[2].startswith(_LIFTED)


def port(spec: Spec, x: Name) -> Port:
    if x.declared is None:
        return Port(spec.name or x.name, (), as_dtype(_NUMBERS[x.kind]), False)
    shape = tuple(n if isinstance(n, int) else symbols.bare_symbol(n) or None for n in x.declared.sizes)
    return Port(spec.name or x.name, shape + (2,) * x.declared.is_complex, x.declared.held_dtype, False)


def _taken(held: Value, declared: Declared) -> Tensor:
    """The tensor for an input or a weight, which holds complex numbers as pairs."""
    if declared.is_complex:
        return Tensor(held.builder.emit(FromPairsOp, held.astype(part_dtype(declared.dtype))), declared)
    return Tensor(held, declared)


def _held(x: Tensor) -> Value:
    if x.declared is not None and x.declared.is_complex:
        return x.value.builder.emit(ToPairsOp, x.value).astype(x.declared.held_dtype)
    return x.value


def _guards_names(position: int, path: tuple[str | int, ...]) -> list[str]:
    """What a guard may call an input. To the signature, the items of `*args` are args_0, args_1, ..."""
    stem, _, number = str(path[0]).rpartition("_")
    paths = [path, ("flat_args", position)]
    if number.isdecimal() and len(number) < 9:
        paths.append((stem, int(number), *path[1:]))
    return ["L" + "".join(f"[{key!r}]" for key in keys) for keys in paths]


class Signature:
    def __init__(self, draft: Draft, document: Document, tensors: Mapping[str, Stored], state: Collection[int]) -> None:
        """Lifted tensors become constants, but for `state`: what `changed_constants` gave for an earlier draft."""
        self.draft, self.b, self.document, self.tensors, self._state = draft, draft.b, document, tensors, state
        self._constants: list[tuple[int, Value, Tensor]] = []
        self._weights: dict[int, tuple[Value, Value, Tensor]] = {}
        """Each weight, what its tensor started as, and that tensor; by the identity of their arrays, which tied ones share."""
        self._given: dict[str, tuple[str, Value, Tensor]] = {}
        """The tensors among the inputs, by their names in the graph."""
        self._sizes: list[tuple[str, Size, int | Symbolic]] = []
        self._by_path: dict[str, Size] = {}
        self._sources = sources_of(document.graph)

    def inputs(self) -> list[Any]:
        """What the graph takes."""
        paths, items, lifted = enumerate(self.document.paths), list[Any](), []
        for spec, x in zip(self.document.inputs, self.document.graph.inputs, strict=True):
            if spec.kind == "tensor_constant" and isinstance(x, Name) and _is_lifted(spec.name):
                lifted.append((len(items), spec, x))
                items.append(None)
            elif spec.kind in _STORED and isinstance(x, Name):
                items.append(self._weight(spec, x))
            elif spec.kind in ("user_input", "constant_input"):
                names = _guards_names(*next(paths, (-1, ("",))))
                items.append(self._input(port(spec, x), x, names) if isinstance(x, Name) else x)
            else:
                raise LoadError(f"the input {spec.name!r} is a {spec.kind}, which pir cannot take")
        for position, spec, x in lifted:  # last, since each may be a weight that has a name of its own
            items[position] = self._weight(spec, x, is_lifted=True)
        self._check_sizes()
        for source in self._sources:
            for line, layer in branches_on_training(source):
                self.draft.insist_on_training(layer, f"the export holds only the side for training of {line}")
        for spec, x in zip(self.document.outputs, self.document.graph.outputs, strict=True):
            if spec.kind == "parameter_mutation" and isinstance(x, Name):
                self.draft.new_parameters[x.name] = self._changed(spec)
        return items

    def _weight(self, spec: Spec, x: Name, is_lifted: bool = False) -> Tensor:
        if spec.name not in self.tensors:
            raise LoadError(f"the {spec.kind.replace('_', ' ')} {spec.name!r} is not stored")
        array = self.tensors[spec.name].array
        if x.declared is None or (x.declared.held_dtype, x.declared.held) != (array.dtype, array.shape):
            raise LoadError(f"{spec.name!r} is stored with another dtype or shape than the graph has for it")
        if id(array) in self._weights:
            value, _, tensor = self._weights[id(array)]
            if not is_lifted:
                cast(WeightOp, value.op).aliases += (spec.name,)
            return tensor
        if is_lifted and id(array) not in self._state:
            tensor = _taken(self.b.constant(array), x.declared)
            self._constants.append((id(array), tensor.value, tensor))
            return tensor
        value = self.b.weight(spec.name, array)
        if spec.kind != "parameter":
            cast(WeightOp, value.op).role = "buffer" if spec.kind == "buffer" and spec.persistent else "constant"
        elif not x.declared.requires_grad:
            cast(WeightOp, value.op).role = "frozen"
        tensor = _taken(value, x.declared)
        self._weights[id(array)] = value, tensor.value, tensor
        if spec.kind == "buffer" and is_refined_in_training(spec.name, self.tensors):
            self.draft.refined[tensor] = spec.name.rpartition(".")[0]
        return tensor

    def changed_constants(self) -> set[int]:
        """The identities of the arrays that became constants, though the graph has written to them."""
        return {identity for identity, old, x in self._constants if x.value is not old}

    def _input(self, given: Port, x: Name, names: list[str]) -> Any:
        shape = given.shape or ()
        type_ = TensorType(given.dtype, [n if isinstance(n, int) else None for n in shape])
        value = self.b.add_input(given.name, type_, [n if isinstance(n, str) else "" for n in shape])
        if x.declared is None:
            self._by_path |= dict.fromkeys(names, value)
            self._sizes += [(f"input {given.name!r}", value, x.symbolic)] if x.symbolic else []
            return Number(self.b, value.ssa)
        for axis, (size, declared) in enumerate(zip(self.b.dims(value), x.declared.sizes, strict=False)):
            self._by_path |= {f"{name}.size()[{axis}]": size for name in names}
            self._sizes.append((f"axis {axis} of input {given.name!r}", size, declared))
        tensor = _taken(value, x.declared)
        self._given[x.name] = given.name, tensor.value, tensor
        return tensor

    def _check_sizes(self) -> None:
        """The graph is right only for the sizes that the export assumed."""
        draft, known = self.draft, self.draft.symbols
        for what, size, declared in self._sizes:
            if (name := symbols.bare_symbol(declared)) and name not in known:
                known[name] = size
                self._check_range(what, size, name)
        for what, size, declared in self._sizes:
            if isinstance(declared, Symbolic) and not symbols.bare_symbol(declared):
                with suppress(symbols.Unreadable):
                    self._solve(what, size, declared)
                    draft.insist(size == draft.size(declared), f"{what} has a size that the export does not allow")
        for guard in self.document.guards:
            with suppress(symbols.Unreadable):
                draft.insist(symbols.compute(self.b, guard, self._by_path), f"the export assumes that {guard}")
        if known:
            for branch in branches_on_small_sizes(self.document, self._sources):
                with suppress(symbols.Unreadable):
                    self._check_branch(branch)

    def _check_branch(self, branch: Branch) -> None:
        """A `Dim` with `min=1` is the user's word that the export is right for 1."""
        for name in symbols.symbols_in(branch.size):
            is_vouched_for = branch.at == 1 and self.document.ranges.get(name, (None, None))[0] == 1
            if name in self.draft.symbols and not is_vouched_for:
                self.draft.insist(
                    (self.draft.size(branch.size) != branch.at) | (self.draft.symbols[name] > 1),
                    f"a size is {branch.at}, for which the model's condition {branch.line} may go another way than "
                    "the export holds; export the model for that size too, or use torch.cond"
                    + ("; if both ways give the same result, export with Dim(name, min=1)" if branch.at else ""),
                )

    def _solve(self, what: str, size: Size, declared: Symbolic) -> None:
        """A derived size is `slope * symbol + start`, and may be all that gives the symbol."""
        for name in set(symbols.symbols_in(declared)) - self.draft.symbols.keys():
            start, second = (symbols.compute(self.b, declared.text, {name: n}) for n in (0, 1))
            self.draft.symbols[name] = (size - start) // (second - start)
            self._check_range(f"the size from which {what} is derived", self.draft.symbols[name], name)

    def _check_range(self, what: str, size: Size, symbol: str) -> None:
        """As in PyTorch, a lower bound of 2 is not held to: tracing assumes it of every size."""
        low, high = self.document.ranges.get(symbol, (None, None))
        if low is not None and low > 2:
            self.draft.insist(size >= low, f"{what} is below {low}, the least that the export allows")
        if high is not None and high < 2**62:
            self.draft.insist(size <= high, f"{what} is above {high}, the most that the export allows")

    def outputs(self, items: list[Any]) -> list[tuple[str, Value]]:
        """The model's outputs, and then the inputs that it has changed. Weights that it has changed are assigned."""
        b = self.b
        values = [x.value if isinstance(x, Tensor) else x for x in items]
        outputs = []
        given = [_held(x) if isinstance(x, Tensor) else x for x in items]
        for spec, x, held in zip(self.document.outputs, values, given, strict=True):
            if isinstance(x, Absent):
                raise x.refusal()
            if spec.kind.endswith("_mutation"):
                self.draft.write(self._changed(spec), x)
            elif x is not None and not isinstance(x, str):
                outputs.append((f"grad_{spec.name}" if spec.kind.startswith("gradient") else spec.name, b.value(held)))
        outputs += [(f"new_{name}", _held(x)) for name, old, x in self._given.values() if x.value is not old]
        for weight, old, x in self._weights.values():
            if x.value is not old:
                self._assign(weight, _held(x))
        return [(name, self._checked(x)) for name, x in outputs]

    def _assign(self, weight: Value, new: Value) -> None:
        op = cast(WeightOp, weight.op)
        own = self.tensors[op.key]
        for name, other in self.tensors.items():
            if other.array is not own.array and own.extent.overlaps(other.extent):
                raise LoadError(
                    f"the model changes {op.key!r}, which shares memory with {name!r}, and pir keeps weights apart; "
                    "store only one of them, and take the view in forward"
                )
        layer, _, leaf = op.key.rpartition(".")
        if leaf == BATCH_COUNT:
            new = self.draft.by_mode(layer, new, weight)
        op.role = op.role or "parameter"
        self.b.assign(weight, self._checked(new))

    def _checked(self, x: Value) -> Value:
        verdict = self.draft.verdict.value
        return x if verdict.const is not None else self.b.check(x, verdict == 0, "an assertion of the model's failed")

    def _changed(self, spec: Spec) -> Tensor:
        if spec.kind == "user_input_mutation" and spec.name in self._given:
            return self._given[spec.name][2]
        if spec.name in self.tensors and id(self.tensors[spec.name].array) in self._weights:
            return self._weights[id(self.tensors[spec.name].array)][2]
        raise LoadError(f"the model changes {spec.name!r}, which it does not have")
