"""Dynamic sizes as products of symbols, which can be written out again as ops.

A pass that stops computing a tensor needs this for the `pir.dim` ops that still measure it. With `nonempty`, the
analysis also sees through the arithmetic with which exporters split and merge axes.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from xdsl.ir import SSAValue

from pir.dialects.base import Op, static_size
from pir.dialects.building.builder import Builder
from pir.dialects.control import ProgramOp
from pir.dialects.elementwise import DivOp, FloorDivOp, MulOp
from pir.dialects.logic import EqualOp, SelectOp
from pir.dialects.shape import DimOp
from pir.dialects.sizes import UNKNOWN, Size, is_, known
from pir.dialects.types import SIZE, type_of
from pir.passes.analysis.symbolic import Shapes, Symbol, same_size
from pir.passes.rewrite import replace


class Extent(Symbol):
    """A number times some atoms. An atom names one axis, or is the frozenset of the extents that it is the broadcast of."""

    def __init__(self, table: Extents, number: int, atoms: Counter[Hashable]) -> None:
        self.table, self.number, self.atoms = table, number, atoms

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, Extent):
            return self.table.extent(self.number * other.number, self.atoms + other.atoms)
        return self.table.extent(self.number * other, self.atoms) if known(other) and other > 0 else UNKNOWN

    __rmul__ = __mul__

    def __floordiv__(self, other: Size) -> Size:
        number, atoms = (other.number, other.atoms) if isinstance(other, Extent) else (other, Counter())
        if known(number) and number > 0 and self.number % number == 0 and atoms <= self.atoms:
            return self.table.extent(self.number // number, self.atoms - atoms)
        return UNKNOWN

    def __eq__(self, other: object) -> Any:
        return False if self.table.nonempty and is_(other, 0) else super().__eq__(other)

    __hash__ = object.__hash__


class Extents(Shapes):
    """With `nonempty`, what is found holds only in a run in which no dynamic size is 0."""

    def __init__(self, program: ProgramOp, nonempty: bool) -> None:
        self.nonempty = nonempty
        self._extents: dict[Hashable, Extent] = {}
        self._holders: dict[Hashable, tuple[SSAValue, int]] = {}
        """For each atom that names an axis, the first value that has it."""
        super().__init__(program)

    def extent(self, number: int, atoms: Counter[Hashable]) -> Size:
        if not atoms:
            return number
        return self._extents.setdefault((number, frozenset(atoms.items())), Extent(self, number, atoms))

    def _symbol(self, parts: Any) -> Size:
        return self.extent(1, Counter(parts))

    def _define(self, value: SSAValue, found: Sequence[Size] = ()) -> None:
        super()._define(value, found)
        for axis, size in enumerate(self._shapes.get(value, ())):
            for atom in () if known(size) else size.atoms:
                if not isinstance(atom, frozenset):
                    self._holders.setdefault(atom, (value, axis))

    def stretch(self, a: Size, b: Size) -> Size:
        if not (isinstance(a, Extent) and isinstance(b, Extent)):
            return UNKNOWN
        if a.number > 1 or b.number > 1:  # it is not 1
            return a if a.number > 1 else b
        parts = _parts(a) | _parts(b)
        return a if len(parts) == 1 else self._symbol([parts])

    def max(self, a: Size, b: Size) -> Size:
        return a if self.nonempty and isinstance(a, Extent) and is_(b, 1) else super().max(a, b)

    def _number(self, value: SSAValue) -> Size:
        return self._numbers[value] if value in self._numbers else static_size(value)

    def _note_number(self, op: Op) -> None:
        if len(op.results) != 1 or type_of(op.result) != SIZE:
            return
        size: Size = UNKNOWN
        if isinstance(op, DimOp):
            size = self[op.x][op.axis]
        elif isinstance(op, MulOp | DivOp | FloorDivOp):
            a, b = map(self._number, op.operands)
            size = (
                a * b if isinstance(op, MulOp) else a // b if known(b) and b > 0 and (not known(a) or a >= 0) else size
            )
        elif isinstance(op, SelectOp) and isinstance(test := op.operands[0].owner, EqualOp):
            if type_of(test.operands[0]) == SIZE:
                size = self._chosen(*map(self._number, (*test.operands, *op.operands[1:])))
        if isinstance(size, Extent) or (known(size) and abs(size) < 1 << 56):
            self._numbers[op.result] = size

    def _chosen(self, a: Size, b: Size, equal: Size, otherwise: Size) -> Size:
        """`equal if a == b else otherwise`"""
        if isinstance(holds := a == b, bool):
            return equal if holds else otherwise
        if otherwise is not a or a is UNKNOWN:
            return UNKNOWN
        return a if equal is a or same_size(equal, b) else UNKNOWN

    def is_derived(self, value: SSAValue) -> bool:
        """Whether its shape can be had without it."""
        atoms = [atom for size in self[value] if not known(size) for atom in size.atoms]
        return all(isinstance(atom, frozenset) or self._holders[atom][0] is not value for atom in atoms)

    def note(self, value: SSAValue, shape: Sequence[Size]) -> None:
        """The shape of a value that a pass has made."""
        self._shapes.setdefault(value, tuple(shape))

    def build(self, b: Builder, size: Size) -> Size:
        """An int, or a value that is measured on the first tensors that have its atoms."""
        if known(size):
            return size
        first, *rest = (self._build_atom(b, atom) for atom in size.atoms.elements())
        return math.prod([*rest, *[size.number] * (size.number > 1)], start=first)

    def _build_atom(self, b: Builder, atom: Hashable) -> Size:
        if not isinstance(atom, frozenset):
            value, axis = self._holders[atom]
            return b.dim(b.wrap([value])[0], axis)
        order = {extent: i for i, extent in enumerate(self._extents.values())}
        size, *others = (self.build(b, part) for part in sorted(atom, key=order.__getitem__))
        for other in others:
            size = b.where(size == 1, other, size)
        return size

    def stop_measuring(self, b: Builder, values: Iterable[SSAValue], read: set[SSAValue]) -> None:
        """Replaces each `dim` of those of `values` that are not `read`, and of what is made of them."""
        pending, seen = list(values), set()
        while pending:
            if (value := pending.pop()) in seen or value in read or value not in self._shapes:
                continue
            seen.add(value)
            for user in [use.operation for use in value.uses]:
                if not isinstance(user, DimOp):
                    pending += user.results
                elif self.is_derived(value):
                    with b.ahead_of(user):
                        replace(user, [b.size_value(self.build(b, self[value][user.axis])).ssa])


def _parts(size: Extent) -> frozenset[Extent]:
    """The extents of which `size` is the broadcast."""
    atom, *others = size.atoms.elements()
    return atom if isinstance(atom, frozenset) and not others else frozenset([size])
