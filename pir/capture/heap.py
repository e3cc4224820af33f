"""Reading and writing cells, so that a write is seen wherever Python would see it, or else is refused."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from pir.base.dtypes import ALL_KINDS, kind_of
from pir.building.builder import Builder
from pir.capture.allowance import Allowance
from pir.capture.given import READ_ONLY, Given, Needs, Retrace, are_twins
from pir.capture.objects import Array, Cell, Effect, Items, Lost, Refusal, Scalar, View, class_of, tick
from pir.dialects.building.graph import INLINE_ELEMENTS
from pir.dialects.building.value import Value
from pir.errors import NOWHERE


class Heap:
    def __init__(self, b: Builder, allowance: Allowance) -> None:
        self.b, self.allowance = b, allowance
        self.place = NOWHERE
        self._journals: list[dict[Cell, Any]] = []
        """For each open region, what the cells that it has written held before."""
        self._seal: tuple[int, str] = (-1, "")
        self._frozen: dict[str, Cell] = {}
        self._large: dict[int, tuple[np.ndarray, Value]] = {}
        self.needs = Needs()
        self.minds_obstacles = True
        """False where the caller's arrays are only examples."""
        self.given: list[Given] = []
        self.twins: dict[int, int] = {}

    def take_given(self, content: Any, what: str, array: Any, route: Hashable = None) -> Array:
        """The cell for one of the caller's arrays."""
        number = self.b.root.args.index(content.ssa) if isinstance(content, Value) and content.op is None else None
        if number is not None and self.needs.joins_twins:
            for cell in self.given:
                if cell.number is not None and are_twins(cell.array, array):
                    self.twins[number] = cell.number
                    return cell
        self.given.append(cell := Given(content, what, array, number, route))
        return cell

    def frozen(self, what: str, advice: str = Cell.advice) -> Cell:
        """A partner that forbids writes. Each tracing of a loop's body gets the same one."""
        cell = self._frozen.setdefault(what, Cell(None, what))
        cell.advice = advice
        return cell

    def peek(self, cell: Cell) -> Any:
        """The content, which may be lost."""
        if not isinstance(cell, View):
            return cell.content
        whole = self.peek(cell.base)
        return whole if isinstance(whole, Lost) else self.part(whole, cell.key)

    def read(self, cell: Cell) -> Any:
        content = self.peek(cell)
        for x in (content, content.memory.content) if isinstance(content, Items) else (content,):
            if isinstance(x, Lost):
                raise Refusal(x.reason)
        return content

    def set(self, cell: Cell, content: Any) -> None:
        if self._journals:
            self._journals[-1].setdefault(cell, cell.content)
        cell.content = content

    def write(self, cell: Cell, content: Any) -> None:
        """A change that the traced code makes."""
        if isinstance(cell, View):
            return self.write(cell.base, self.replaced(self.read(cell.base), cell.key, content))
        for alias in (cell, *cell.partners):
            if isinstance(alias, Given):
                self._note_write(alias, alias is cell)
            elif alias.frozen:
                verb = "writes" if alias is cell else "may write"
                raise Effect(f"this {verb} to {alias.frozen}, which a jit function cannot change; {alias.advice}")
            self.check_seal(alias)
        for partner in cell.partners:
            reason = f"this may share its memory with the {class_of(cell).__name__} that line {self.place.line} changes"
            self.set(partner, Lost(f"{reason}; copy one of the two before that line"))
        self.set(cell, content)

    def _note_write(self, cell: Given, is_certain: bool) -> None:
        cell.written_at = cell.written_at or self.place
        obstacle = cell.layout.obstacle if is_certain and self.minds_obstacles else ""
        if obstacle == READ_ONLY:
            raise ValueError(f"assignment destination is read-only: it is {cell.frozen}")
        if obstacle:
            raise Effect(f"this writes to {cell.frozen}, but {obstacle}")
        if cell.number is None and cell.route not in self.needs.inputs:
            raise Retrace(self.needs._replace(inputs=self.needs.inputs | {cell.route}))
        if cell.number is None:
            raise Effect(f"this writes to {cell.frozen}, which cannot be an input of the program")

    def check_seal(self, cell: Cell) -> None:
        if cell.born < self._seal[0]:
            raise Refusal(f"{self._seal[1]} cannot change what was made outside it")

    @contextmanager
    def undone(self, since: int) -> Iterator[dict[Cell, Any]]:
        """Undoes the writes made inside. Then the dict has what was written to each cell from before `since`."""
        written: dict[Cell, Any] = {}
        self._journals.append({})
        try:
            yield written
        finally:
            for cell, old in self._journals.pop().items():
                if cell.born < since:
                    written[cell], cell.content = cell.content, old

    @contextmanager
    def sealed(self, what: str) -> Iterator[None]:
        """For code that runs at another time or more often than in Python, and so must change nothing."""
        outer, self._seal = self._seal, (tick(), what)
        try:
            yield
        finally:
            self._seal = outer

    def value(self, x: Any) -> Value:
        """A number, a scalar, an array or an array's content, as a value of the program."""
        x = self.read(x) if isinstance(x, Cell) else x.value if isinstance(x, Scalar) else x
        if type(x) is int and not -(2**63) <= x < 2**63:
            raise Refusal("this integer does not fit in the 64 bits that a program has for it")
        if not isinstance(x, np.ndarray) or x.size <= INLINE_ELEMENTS:
            return self.b.value(x)
        first = x.flat[0]
        if kind_of(x.dtype) in ALL_KINDS and (x.view(bits := f"V{x.itemsize}") == first.view(bits)).all():
            return self.b.full(x.shape, first, x.dtype)
        if id(x) not in self._large:
            self._large[id(x)] = x, self.b.constant(x)
        return self._large[id(x)][1]

    def part(self, whole: Any, key: tuple[Any, ...] | str) -> Any:
        """`key` is a subscript, or else "real" or "imag"."""
        if isinstance(key, str):
            return getattr(whole, key)
        if isinstance(whole, np.ndarray) and _is_known(key) and self._may_gather(whole, key):
            return whole[key]
        return self.b.subscript(self.value(whole), key)

    def _may_gather(self, whole: np.ndarray, key: tuple[Any, ...]) -> bool:
        """Arrays of indices may pick far more elements than there are."""
        indices = [np.asarray(entry) for entry in key if isinstance(entry, np.ndarray | list | tuple | range)]
        if not indices or not whole.size or any(x.dtype == bool for x in indices):
            return True
        shapes = {x.shape for x in indices}
        picked = math.prod(map(math.prod, shapes)) * whole.nbytes // math.prod(sorted(whole.shape)[: len(indices)])
        return picked <= whole.nbytes or self.allowance.may_make(picked)

    def replaced(self, whole: Any, key: tuple[Any, ...] | str, update: Any) -> Any:
        if isinstance(key, str):
            old = self.value(whole)
            parts = {"real": old.real, "imag": old.imag} | {key: self.value(update)}
            return self.b.complex(**parts)
        if isinstance(whole, np.ndarray) and _is_known(key) and not isinstance(update, Value):
            whole = whole.copy()
            whole[key] = update
            return whole
        return self.b.update(self.value(whole), key, self.value(update))


def _is_known(key: tuple[Any, ...]) -> bool:
    parts = (
        n for entry in key for n in ((entry.start, entry.stop, entry.step) if isinstance(entry, slice) else [entry])
    )
    return not any(isinstance(n, Value) for n in parts)
