"""Tensors that change, and views that share their elements, on top of values that never change.

A write to a view is carried back to the storage, and a view whose storage has changed is taken again when it is read.

    y = x[0]; y.add_(1); return x      becomes      %x2 = set_slice %x, (%x[0] + 1)
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pir.base.dtypes import is_inexact
from pir.compose.sizes import require
from pir.dialects import complex, index, reduce, shape, slicing
from pir.dialects.building import subscript
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.overrides import CustomGradientOp, IncomingOp, StopGradientOp
from pir.errors import LoadError
from pir.formats.torch.document import Declared

Step = Callable[[Value], Value]


class Tensor:
    """A tensor with elements of its own, or with a `base` the view that `step` takes of it."""

    def __init__(
        self, value: Value, declared: Declared | None = None, base: Tensor | None = None, step: Step | None = None
    ) -> None:
        self.declared, self.base, self.step = declared, base, step
        self.root: Tensor = base.root if base else self
        self.depth = len(value.builder.scopes)
        """How many regions were around it when it was made."""
        self.stored = value
        """For a root, its elements now. For a view, what they were while its root had `_seen`."""
        self._seen = self.root.stored

    @property
    def value(self) -> Value:
        if self.base is None or self.step is None or self.root.stored is self._seen:
            return self.stored
        return self.step(self.base.value)


class Writes:
    """Makes the writes, and notes which tensors from outside a region they change."""

    def __init__(self, b: Builder) -> None:
        self.b = b
        self.recorded = True
        """Whether PyTorch's autograd would see a write, as it does outside `no_grad`."""
        self._journals: list[tuple[int, dict[Tensor, Value]]] = []

    def write(self, tensor: Tensor, new: Value, recorded: bool = True) -> None:
        if not (recorded and self.recorded):
            new = unseen(self.b, tensor.value, new)
        while tensor.base is not None and tensor.step is not None:
            new, tensor = self._written_back(tensor.base.value, tensor.step, new), tensor.base
        self.replace(tensor, self.b.narrowed(new, tensor.stored.type))

    def replace(self, root: Tensor, new: Value) -> None:
        for depth, journal in self._journals:
            if root.depth <= depth:
                journal.setdefault(root, root.stored)
        root.stored = new

    @contextmanager
    def undone(self) -> Iterator[dict[Tensor, Value]]:
        """Takes back the writes made inside. It gives the tensors from before that they changed, with their old values."""
        journal: dict[Tensor, Value] = {}
        self._journals.append((len(self.b.scopes), journal))
        try:
            yield journal
        finally:
            self._journals.pop()
            for root, old in journal.items():
                root.stored = old

    def _written_back(self, whole: Value, step: Step, new: Value) -> Value:
        """`whole` with `step(whole)` replaced by `new`. The ops of the step are undone from the last to the first."""
        b = self.b
        simplify, b.simplify = b.simplify, False
        try:
            part = step(whole)
        finally:
            b.simplify = simplify
        while part.ssa is not whole.ssa:
            new, part = _undo(b, part, new), part.source(0)
        return new


def _undo(b: Builder, part: Value, new: Value) -> Value:
    """The first operand of the op that makes `part`, changed so that the op would give `new`."""
    assert (op := part.op) is not None
    x, *rest = b.wrap(op.operands)
    match op:
        case shape.TransposeOp():
            return b.transpose(new, [op.perm.index(axis) for axis in range(x.rank)])
        case shape.BroadcastOp():
            message = "it writes to an expanded tensor, whose elements share their memory"
            return require(b, new, b.count(new) == b.count(x), message).reshape(b.dims(x))
        case shape.ReshapeOp() | shape.SqueezeOp() | shape.UnsqueezeOp():
            return new.reshape(b.dims(x))
        case shape.CheckOp() | shape.RefineOp():
            return new
        case reduce.ReduceSumOp() if not op.axes:
            return new
        case slicing.SliceOp():
            return b.emit(slicing.SetSliceOp, x, new, *rest, axes=op.axes)
        case slicing.IndexOp():
            return subscript.write(b, x, (*[slice(None)] * op.axis, *rest), new)
        case index.GatherOp():
            return b.scatter(x, rest, new, op.axis)
        case complex.RealOp():
            return b.complex(new, x.imag)
        case complex.ImagOp():
            return b.complex(x.real, new)
        case complex.ConjugateOp():
            return new.conj()
        case complex.ToPairsOp():
            return b.emit(complex.FromPairsOp, new)
        case complex.FromPairsOp():
            return b.emit(complex.ToPairsOp, new)
        case StopGradientOp():
            return unseen(b, x, new)
    raise LoadError(f"it writes to a view that {op.name} makes, which pir cannot carry back")


def detached(b: Builder, x: Value) -> Value:
    return b.emit(StopGradientOp, x) if is_inexact(x.dtype) else x


def unseen(b: Builder, old: Value, new: Value) -> Value:
    """`new`, with its gradient going to `old`: that is what becomes of a write that autograd does not see."""
    if not is_inexact(new.dtype):
        return new
    never, gradient, _ = b.emit_all(IncomingOp, new := detached(b, new))
    return b.emit(CustomGradientOp, never, new, old, gradient, count=1)
