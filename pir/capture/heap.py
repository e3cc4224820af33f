"""Reading and writing cells, so that a write is seen wherever Python would see it, or else is refused."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from pir.base.dtypes import ALL_KINDS, kind_of
from pir.building.builder import Builder
from pir.capture import reshaped
from pir.capture.allowance import Allowance
from pir.capture.given import READ_ONLY, Given, GivenContainer, Needs, Retrace, are_twins
from pir.capture.instances import Record
from pir.capture.objects import Array, Cell, Dict, Effect, Either, Items, Lost, Refusal, Scalar, View, class_of, tick
from pir.capture.views import Axes, Pick, Shape, under_transpose
from pir.dialects.building.graph import INLINE_ELEMENTS
from pir.dialects.building.value import Value
from pir.errors import NOWHERE

Key = tuple[Any, ...] | str | Axes | Shape
"""That of a view: a subscript, "real" or "imag", a transpose, or a new shape."""


class Heap(ABC):
    checks: Cell

    def __init__(self, b: Builder, allowance: Allowance) -> None:
        self.b, self.allowance = b, allowance
        self.place = NOWHERE
        self._journals: list[dict[Cell, Any]] = []
        """For each open region, what the cells that it has written held before."""
        self.writes: list[Cell] = []
        """The cell of each change that the traced code has made. `set` may only put a content in another form."""
        self._seal: tuple[int, str] = (-1, "")
        self._frozen: dict[str, Cell] = {}
        self._large: dict[int, tuple[np.ndarray, Value]] = {}
        self.needs = Needs()
        self.wishes: set[int] = set()
        """The inputs that might spare the function a refusal, if they were fixed."""
        self.minds_obstacles = True
        """False where the caller's arrays are only examples."""
        self.given: list[Given] = []
        self.containers: dict[Cell, GivenContainer] = {}
        self.handed_back: dict[Cell, int] = {}
        """At the end: the caller's objects that a result holds as they are, each with its place among the outputs."""
        self.has_encoded = False
        """Whether the function has read an encoded array."""
        self.twins: dict[int, int] = {}
        self.row_major: set[Cell] = set()
        """The arrays that NumPy is sure to have made row-major, in a tracing that follows views."""
        self._losses: set[str] = set()
        """The reasons of the arrays that were lost to a write, and that such a tracing might have kept."""
        self.began = -1
        """The tick at which the innermost open region did."""

    @abstractmethod
    def each(self, run: Callable[..., Any], *operands: Any) -> Any: ...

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

    def take_container(self, cell: Cell) -> Cell:
        """Lets the function change a list or a dict among its arguments."""
        self.containers[cell] = GivenContainer(cell.content)
        return cell

    def frozen(self, what: str, advice: str = Cell.advice) -> Cell:
        """A partner that forbids writes. Each tracing of a loop's body gets the same one."""
        cell = self._frozen.setdefault(what, Cell(None, what))
        cell.advice = advice
        return cell

    def peek(self, cell: Cell) -> Any:
        """The content, which may be lost."""
        if isinstance(cell, Pick):
            lost = [x for _, option in cell.options if isinstance(x := self.peek(option.root), Lost)]
            return lost[0] if lost else self._picked(cell.options, self.peek)
        if not isinstance(cell, View):
            return cell.content
        whole = self.peek(cell.base)
        return whole if isinstance(whole, Lost) else self.part(whole, cell.key)

    def _picked(self, options: Sequence[tuple[Value, Array]], look: Callable[[Array], Any]) -> Value:
        (flag, first), rest = options[0], options[1:]
        if not rest:
            return self.value(look(first))
        return self.b.branch(flag, lambda: [self.value(look(first))], lambda: [self._picked(rest, look)])[0]

    def element(self, cell: Array, key: tuple[Any, ...]) -> Any:
        """`cell[key]`, where that is one element."""
        if isinstance(cell, Pick):
            return self._picked(cell.options, lambda option: self.element(option, key))
        if self._is_for_the_run(cell, key) and (under := reshaped.for_reading(self.b, self._sizes_of, cell, key)):
            return self.element(*under)
        return self.part(self.read(cell), key)

    def _is_for_the_run(self, cell: Array, key: tuple[Any, ...]) -> bool:
        return not (isinstance(cell.root.content, np.ndarray) and _is_known(key))

    def _sizes_of(self, cell: Array) -> tuple[Any, ...]:
        return self.sizes(self.read(cell))

    def read(self, cell: Cell) -> Any:
        content = self.peek(cell)
        for x in (content, content.memory.content) if isinstance(content, Items) else (content,):
            if isinstance(x, Lost):
                if x.reason in self._losses and not self.needs.follows_views:
                    raise Retrace(self.needs._replace(follows_views=True))
                raise Refusal(x.reason)
        return content

    def set(self, cell: Cell, content: Any) -> None:
        if self._journals:
            self._journals[-1].setdefault(cell, cell.content)
        cell.content = content

    def write(self, cell: Cell, content: Any) -> None:
        """A change that the traced code makes."""
        if isinstance(cell, View):
            return self.write_part(cell.base, cell.key, content)
        if isinstance(cell, Pick):
            return self.change(cell, lambda _: content)
        # A list's memory makes partners of all that is in it, but an array is never a dict or an object.
        partners = [n for n in cell.partners if not (isinstance(n, Array) and isinstance(cell, Record | Dict))]
        for alias in (cell, *partners):
            if isinstance(alias, Given):
                self._note_write(alias, alias is cell)
            elif alias in self.containers:
                self.containers[alias].written_at = self.containers[alias].written_at or self.place
            elif alias.frozen:
                verb = "writes" if alias is cell else "may write"
                raise Effect(f"this {verb} to {alias.frozen}, which a jit function cannot change; {alias.advice}")
            self.check_seal(alias)
        for partner in partners:
            if not isinstance(partner, Pick):
                self._lose(partner, cell)
        self.writes.append(cell)
        self.set(cell, content)

    def _lose(self, partner: Cell, written: Cell) -> None:
        reason = f"this may share its memory with the {class_of(written).__name__} that line {self.place.line} changes"
        self.set(partner, lost := Lost(f"{reason}; copy one of the two before that line"))
        if isinstance(partner, Array) and isinstance(written, Array):
            self._losses.add(lost.reason)

    def write_part(self, cell: Array, key: Key, update: Any) -> None:
        """`cell[key] = update`."""
        if isinstance(cell, View) and isinstance(cell.key, Axes) and isinstance(key, tuple):
            moved = under_transpose(cell.key, key)
            if moved is not None and update.ndim <= len(moved[1].order):
                update = update[(None,) * (len(moved[1].order) - update.ndim) + (...,)]
                return self.write_part(cell.base, moved[0], self.part(update, Axes(moved[1].inverse)))
        if isinstance(key, tuple) and self._is_for_the_run(cell, key):
            if under := reshaped.for_writing(self.b, self._sizes_of, cell, key):
                return self.write_part(*under, update)
        self.change(cell, lambda whole: self.replaced(whole, key, update))

    def change(self, cell: Array, new: Callable[[Any], Any]) -> None:
        """`new` makes the new content of the old. For a `Pick` it runs in each branch, so that it can work in place."""
        if isinstance(cell, Pick):
            self.each(lambda option: self.change(option, new), Either(cell.options))
        elif isinstance(cell, View):
            self.change(cell.base, lambda whole: self.replaced(whole, cell.key, new(self.part(whole, cell.key))))
        else:
            self.write(cell, new(self.read(cell)))

    def _note_write(self, cell: Given, is_certain: bool) -> None:
        if not cell.written_at:
            outside_regions = (journal[self.checks] for journal in self._journals if self.checks in journal)
            cell.written_at, cell.checks_before = self.place, next(outside_regions, self.checks.content)
        obstacle = cell.layout.obstacle if is_certain and self.minds_obstacles else ""
        if obstacle == READ_ONLY:
            raise ValueError(f"assignment destination is read-only: it is {cell.frozen}")
        if obstacle:
            raise Effect(f"this writes to {cell.frozen}, but {obstacle}")
        if cell.number is None and cell.route not in self.needs.inputs:
            raise Retrace(self.needs._replace(inputs=self.needs.inputs | {cell.route}))
        if cell.number is None:
            raise Effect(f"this writes to {cell.frozen}, which cannot be an input of the program")

    @property
    def is_sealed(self) -> bool:
        """Whether this is code that pir calls, as `pir.grad` does."""
        return bool(self._seal[1])

    def check_seal(self, cell: Cell) -> None:
        if cell.born < self._seal[0]:
            raise Refusal(f"{self._seal[1]} cannot change what was made outside it")

    @contextmanager
    def undone(self, since: int) -> Iterator[dict[Cell, Any]]:
        """Undoes the writes made inside. Then the dict has what was written to each cell from before `since`."""
        written: dict[Cell, Any] = {}
        self._journals.append({})
        outer, self.began = self.began, since
        try:
            yield written
        finally:
            self.began = outer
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

    def sizes(self, content: Any) -> tuple[Any, ...]:
        return content.shape if isinstance(content, np.ndarray) else tuple(self.b.dims(content))

    def part(self, whole: Any, key: Key) -> Any:
        if isinstance(key, Axes):
            return whole.transpose(key.order) if isinstance(whole, np.ndarray) else self.b.transpose(whole, key.order)
        if isinstance(key, Shape):
            is_known = isinstance(whole, np.ndarray) and _is_known(key.sizes)
            return (whole if is_known else self.value(whole)).reshape(key.sizes)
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

    def replaced(self, whole: Any, key: Key, update: Any) -> Any:
        if isinstance(key, Axes):
            return self.part(update, Axes(key.inverse))
        if isinstance(key, Shape):
            return self.part(update, Shape(self.sizes(whole)))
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
