"""A program as a `torch.nn.Module`. Only `pir.to_torch` imports this file, and so PyTorch."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from pir.base.dtypes import is_bfloat16, kind_of
from pir.base.ports import Port
from pir.bridges.layer import Layer, Plan, layer_of
from pir.dialects.constant import WeightOp
from pir.dialects.program import Program
from pir.errors import BackwardError, InputError
from pir.executor.executable import MemoryStats
from pir.executor.options import Options
from pir.executor.runtime.boundary import as_array, check_names
from pir.executor.runtime.device import Device
from pir.executor.training.halves import Paused

Item = torch.Tensor | list[torch.Tensor]
"""An input or an output."""


class TorchModule(torch.nn.Module):
    """Made by `pir.to_torch`. The weight `a.b.w` is the tensor `w` of the submodule `a.b`."""

    def __init__(self, program: Program, options: Options) -> None:
        super().__init__()
        self._layer, weights = layer_of(program, options)
        for op in weights:
            self._register(op, _tensor(np.array(program._weights[op.key], order="C")))

    def _register(self, op: WeightOp, tensor: torch.Tensor) -> None:
        """This goes round `register_parameter`, which refuses names that a weight may have, such as `training`."""
        learnt = op.role in ("", "frozen") and kind_of(op.type.dtype) == "f" and op.key not in self._layer.assigned
        tensor = torch.nn.Parameter(tensor, op.role != "frozen") if learnt else tensor
        for name in (op.key, *op.aliases):
            holder: Any = self
            *path, leaf = name.split(".")
            for part in path:
                holder = holder._modules.setdefault(part, torch.nn.Module())
            (holder._parameters if learnt else holder._buffers)[leaf] = tensor
            if op.role == "constant":
                holder._non_persistent_buffers_set.add(leaf)

    def _weight(self, name: str) -> torch.Tensor:
        """Looked up in each call, as `load_state_dict(assign=True)` and `functional_call` put other tensors there."""
        holder: Any = self
        *path, leaf = name.split(".")
        for part in path:
            holder = holder._modules[part]
        found = holder._parameters.get(leaf, holder._buffers.get(leaf))
        return getattr(holder, leaf, None) if found is None else found  # type: ignore[return-value]

    def forward(self, /, *positional: Any, **named: Any) -> Any:
        """Takes the program's inputs by position or by name, and gives its one output, or a tuple of them."""
        call = torch.compiler.disable(self._forward) if torch.compiler.is_compiling() else self._forward
        return call(positional, named)

    def _forward(self, positional: Sequence[Any], named: dict[str, Any]) -> Any:
        layer = self._layer
        weights = {name: self._weight(name) for name in layer.weights}
        given = [*_in_order(layer.inputs, positional, named), *weights.values()]
        given += [torch.randint(-(2**63), 2**63 - 1, ())] if layer.draws else []
        items = [_item(x, port) for x, port in zip(given, layer.ports, strict=True)]
        wrt = tuple(i for i, x in enumerate(items) if any(tensor.requires_grad for tensor in _flat([x])))
        if plan := layer.plan(wrt) if wrt and torch.is_grad_enabled() else None:
            call = _Call(layer, plan, items)
            outputs = _nested(_Node.apply(call, *_flat(items)), call.output_form)
        else:
            outputs = [*map(_tensors, layer.run(_inputs(layer, items)))]
        count = len(layer.outputs)
        for name, new in zip(layer.assigned, outputs[count:], strict=True):
            weights[name].data = new  # not in place: the backward pass may read the old one
        return outputs[0] if count == 1 else tuple(outputs[:count])

    def memory_stats(self) -> MemoryStats:
        """What pir holds for this module. Between a forward pass and its backward pass, `live_bytes` is what was saved."""
        return self._layer.memory_stats()

    def try_shrink_memory(self) -> int:
        """Gives the memory that no run is using back to the system, and returns the number of bytes."""
        return self._layer.try_shrink_memory()

    def extra_repr(self) -> str:
        inputs, outputs = (", ".join(x.name for x in ports) for ports in (self._layer.inputs, self._layer.outputs))
        return f"({inputs}) -> ({outputs})"


class _Call:
    """One use of a module, from its forward pass to its backward pass. Only autograd's node refers to it."""

    def __init__(self, layer: Layer, plan: Plan, items: Sequence[Item]) -> None:
        self.layer, self.plan, self.input_form = layer, plan, _form(items)
        self.output_form: list[int | None] = []
        self._paused: Paused | None = None
        self._watched: list[tuple[str, torch.Tensor, int]] = []

    def forward(self, tensors: Sequence[torch.Tensor]) -> list[Item]:
        layer, items = self.layer, _nested(tensors, self.input_form)
        arrays, self._paused = self.plan.halves.forward(_inputs(layer, items))
        outputs = [*map(_tensors, arrays)]
        self.output_form = _form(outputs)
        names = [*(f"input {x.name!r}" for x in layer.inputs), *(f"weight {name!r}" for name in layer.weights)]
        read = [*zip(names, items, strict=False)]
        read += [
            (f"output {port.name!r}", outputs[i]) for i, port in enumerate(layer.outputs) if i in self._paused.shared
        ]
        # A detached tensor shares the count of changes, and holds no graph.
        self._watched = [(name, x.detach(), x._version) for name, item in read for x in _flat([item])]
        return outputs

    def backward(self, node: Any, gradients: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        if torch.is_grad_enabled():
            raise BackwardError("a pir layer has no second derivative in PyTorch, which create_graph=True asks for")
        if self._paused is None:
            self.forward(_retained(node))
        for name, x, version in self._watched:
            if x._version != version:
                raise BackwardError(
                    f"{name} of a pir layer was changed in place after the forward pass, and the backward pass needs it "
                    "as it was: call backward() first, or change a copy"
                )
        paused, self._paused, self._watched = self._paused, None, []
        assert paused
        plan, given = self.plan, _nested(gradients, self.output_form)
        _, *results = paused.backward([given[place] for place in plan.reach])
        found = dict(zip(plan.reached, results, strict=True))
        # As in PyTorch, what no used output depends on gets None, and an optimiser leaves it alone.
        used = [inputs for place, inputs in plan.reach.items() if any(g is not None for g in _flat([given[place]]))]
        reached = frozenset().union(*used)
        return [
            *_flat(
                _tensors(found[i]) if i in reached else None if length is None else [None] * length
                for i, length in enumerate(self.input_form)
            )
        ]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(node: Any, call: _Call, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        node.call, tensors = call, tuple(x.detach() for x in tensors)
        outputs = call.forward(tensors)
        node.save_for_backward(*tensors)
        node.set_materialize_grads(False)
        node.mark_non_differentiable(*_flat(x for place, x in enumerate(outputs) if place not in call.plan.reach))
        return tuple(_flat(outputs))

    @staticmethod
    def backward(node: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *node.call.backward(node, gradients)


def _retained(node: Any) -> Sequence[torch.Tensor]:
    """The inputs of a call whose backward pass has freed what it saved. PyTorch still has them if it was asked to."""
    try:
        return tuple(node.saved_tensors)
    except RuntimeError as error:
        raise BackwardError(f"the backward pass of a pir layer cannot run a second time: {error}") from None


def _in_order(ports: Sequence[Port], positional: Sequence[Any], named: dict[str, Any]) -> list[Any]:
    names = [port.name for port in ports]
    if len(positional) > len(names):
        raise InputError(f"{len(positional)} inputs are given by position, but the program takes {names}")
    for name in named.keys() & names[: len(positional)]:
        raise InputError(f"input {name!r} is given both by position and by name")
    check_names(given := dict(zip(names, positional, strict=False)) | named, ports)
    return [given[name] for name in names]


def _item(given: Any, port: Port) -> Item:
    if not port.is_array:
        return _argument(given, port)
    if not isinstance(given, list | tuple):
        raise InputError(f"input {port.name!r} is a sequence: give a list of tensors, not a {type(given).__name__}")
    return [_argument(x, port) for x in given]


def _argument(given: Any, port: Port) -> torch.Tensor:
    """Anything but a tensor is copied, since nothing would tell if it changed before the backward pass."""
    if not isinstance(given, torch.Tensor):
        return _tensor(np.array(as_array(given, port, Device()), port.dtype))
    if not given.is_cpu:
        raise InputError(f"{port.name!r} is on the device {given.device}, but a pir layer runs on the CPU")
    return given


def _inputs(layer: Layer, items: Sequence[Item]) -> dict[str, Item]:
    return {port.name: item for port, item in zip(layer.ports, items, strict=True)}


def _tensor(array: np.ndarray) -> torch.Tensor:
    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _tensors(output: Any) -> Item:
    return [*map(_tensor, output)] if isinstance(output, list) else _tensor(output)


# Autograd sees only tensors that are arguments or results themselves, and none in a list.


def _form(items: Iterable[Item]) -> list[int | None]:
    return [len(x) if isinstance(x, list) else None for x in items]


def _flat(items: Iterable[Any]) -> Iterator[Any]:
    for x in items:
        yield from x if isinstance(x, list) else [x]


def _nested(tensors: Iterable[Any], form: Sequence[int | None]) -> list[Any]:
    rest = iter(tensors)
    return [next(rest) if length is None else [*itertools.islice(rest, length)] for length in form]
