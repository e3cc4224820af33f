"""A program as a `torch.nn.Module`. Only `pir.to_torch` imports this file, and so PyTorch."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from pir.base.dtypes import is_bfloat16, is_inexact
from pir.base.ports import Port
from pir.bridges.layer import Layer, Mode, Plan, layer_of
from pir.bridges.torch_refusals import refuse_hooks, refuse_tangent, refuse_tracing
from pir.dialects.constant import WeightOp
from pir.dialects.program import Program
from pir.errors import BackwardError, InputError
from pir.executor.executable import MemoryStats
from pir.executor.options import Options
from pir.executor.runtime.boundary import as_array, check_names
from pir.executor.runtime.device import Device
from pir.executor.training.halves import Paused
from pir.weights.table import own_copy

Item = torch.Tensor | list[torch.Tensor]
"""An input or an output."""


class TorchModule(torch.nn.Module):
    """Made by `pir.to_torch`. The weight `a.b.w` is the tensor `w` of the submodule `a.b`."""

    _evaluator: Layer | None = None
    """What runs after `eval()`, if that is another program."""

    def __init__(self, program: Program, options: Options, eval_program: Program | None = None) -> None:
        super().__init__()
        self._layer, weights = layer_of(program, options)
        sources = [(program, op) for op in weights]
        if eval_program is not None:
            self._evaluator, others = layer_of(eval_program, options)
            _check_alike(self._layer, self._evaluator)
            sources += [(eval_program, op) for op in _further(weights, others)]
        with torch.inference_mode(False):
            for owner, op in sources:
                self._register(op, _tensor(own_copy(owner._weights[op.key])))
        for name in self._layer.switchable:
            self._holder(name.split(".") if name else [])

    def _holder(self, path: Sequence[str]) -> Any:
        holder: Any = self
        for part in path:
            if part not in holder._modules:
                holder._modules[part] = torch.nn.Module()
            holder = holder._modules[part]
        return holder

    def _register(self, op: WeightOp, tensor: torch.Tensor) -> None:
        """This goes round `register_parameter`, which refuses names that a weight may have, such as `training`."""
        declared = op.role in ("parameter", "frozen") or (not op.role and op.key not in self._layer.assigned)
        learnt = declared and is_inexact(op.type.dtype)
        tensor = torch.nn.Parameter(tensor, op.role != "frozen") if learnt else tensor
        for name in (op.key, *op.aliases):
            *path, leaf = name.split(".")
            holder = self._holder(path)
            (holder._parameters if learnt else holder._buffers)[leaf] = tensor
            if op.role == "constant":
                holder._non_persistent_buffers_set.add(leaf)

    def _weight(self, name: str) -> torch.Tensor:
        """Looked up in each call, as `load_state_dict(assign=True)` and `functional_call` put other tensors there."""
        *path, leaf = name.split(".")
        holder = self._holder(path)
        found = holder._parameters.get(leaf, holder._buffers.get(leaf))
        return getattr(holder, leaf, None) if found is None else found  # type: ignore[return-value]

    def forward(self, /, *positional: Any, **named: Any) -> Any:
        """Takes the program's inputs by position or by name, and gives its one output, or a tuple of them."""
        call = torch.compiler.disable(self._forward) if torch.compiler.is_compiling() else self._forward
        return call(positional, named)

    def _forward(self, positional: Sequence[Any], named: dict[str, Any]) -> Any:
        refuse_tracing()
        refuse_hooks(self)
        layer, mode = self._in_its_mode()
        weights = {name: self._weight(name) for name in layer.weights}
        given = [*_in_order(layer.inputs, positional, named), *weights.values()]
        given += [torch.randint(-(2**63), 2**63 - 1, ())] if layer.draws else []
        items = [_item(x, port) for x, port in zip(given, layer.ports, strict=True)]
        wrt = tuple(i for i, x in enumerate(items) if any(tensor.requires_grad for tensor in _flat([x])))
        if plan := layer.plan(wrt, mode) if wrt and torch.is_grad_enabled() else None:
            for i, name in enumerate(layer.weights, len(layer.inputs)):
                if name in layer.assigned:  # the backward pass may read it as it is now
                    items[i] = weights[name].clone()
            items = _nested([x.clone() if x.is_inference() else x for x in _flat(items)], _form(items))
            call = _Call(layer, plan, items)
            outputs = _nested(_Node.apply(call, *_flat(items)), call.output_form)
        else:
            outputs = [*map(_tensors, layer.run(_inputs(layer, items), mode))]
        count = len(layer.outputs)
        with torch.no_grad():
            for name, new in zip(layer.assigned, outputs[count:], strict=True):
                if not (mode and torch.equal(weights[name], new)):  # a norm in evaluation leaves its buffers alone
                    weights[name].copy_(new)
        return outputs[0] if count == 1 else tuple(outputs[:count])

    def _in_its_mode(self) -> tuple[Layer, Mode]:
        if self._evaluator is not None and not self.training:
            return self._evaluator, frozenset()
        layers = {name: self._holder(name.split(".") if name else []) for name in self._layer.switchable}
        return self._layer, frozenset(name for name, layer in layers.items() if not layer.training)

    def _layers(self) -> list[Layer]:
        return [self._layer] if self._evaluator is None else [self._layer, self._evaluator]

    def memory_stats(self) -> MemoryStats:
        """What pir holds for this module. Between a forward pass and its backward pass, `live_bytes` is what was saved."""
        live, peaks, reserved = zip(
            *((s.live_bytes, s.peak_bytes, s.reserved_bytes) for s in map(Layer.memory_stats, self._layers())),
            strict=True,
        )
        return MemoryStats(sum(live), max(peaks), sum(reserved))

    def try_shrink_memory(self) -> int:
        """Gives the memory that no run is using back to the system, and returns the number of bytes."""
        return sum(layer.try_shrink_memory() for layer in self._layers())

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
        paused = self._paused
        assert paused
        changed = [(name, x) for name, x, version in self._watched if x._version != version]
        _refuse_changes(name for name, x in changed if paused.reads(*_span(x)))
        self._paused, self._watched = None, []
        plan, given = self.plan, _nested(gradients, self.output_form)
        _, *results = paused.backward(
            [given[place] for place in plan.reach], lambda: _refuse_changes(name for name, _ in changed)
        )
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


def _span(x: torch.Tensor) -> tuple[int, int]:
    storage = x.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _refuse_changes(names: Iterable[str]) -> None:
    for name in names:
        raise BackwardError(
            f"{name} of a pir layer was changed in place after the forward pass, and the backward pass needs it "
            "as it was: call backward() first, or change a copy"
        )


def _check_alike(layer: Layer, evaluator: Layer) -> None:
    wanted, found = ([port.name for port in x.inputs] for x in (layer, evaluator))
    if wanted != found:
        raise InputError(f"eval_program takes {found}, but the program takes {wanted}")


def _further(weights: Sequence[WeightOp], others: Sequence[WeightOp]) -> list[WeightOp]:
    """Those of `others`, the weights of `eval_program`, that are not among `weights`."""
    types = {name: op.type for op in weights for name in (op.key, *op.aliases)}
    for op in others:
        if op.key not in types and op.role != "constant":
            raise InputError(f"eval_program has the weight {op.key!r}, which the program lacks")
        if types.get(op.key, op.type) != op.type:
            raise InputError(f"{op.key!r} is a {op.type} in eval_program, but a {types[op.key]} in the program")
    return [op for op in others if op.key not in types]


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
    refuse_tangent(given, port.name)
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
