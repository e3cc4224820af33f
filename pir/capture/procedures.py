"""Builds a recursive Python function as a `pir.function`.

As with a loop, the body is traced until all that passes through its calls fits the forms that it began with.

- In go the contents of the outer cells that it changes, and then its arguments.
- Out come those contents, the new contents of the arguments that it changes, and its result.

An array or a list that is the same in every call is an outer cell, even if it is passed as an argument. Any other is
handed in, and if it has changed, written back to the caller's. A slice that is written passes as its array and bounds.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from xdsl.ir import Block

from pir.capture import bounds
from pir.capture.flow import MOST_ROUNDS, Flow, Path, Unreachable
from pir.capture.forms import NOTHING, Describer, Form, Link, Packer, Unpacker, join, types_of
from pir.capture.heap import Heap
from pir.capture.objects import Cell, Dict, Items, List, Lost, Pool, Refusal, tick
from pir.capture.views import Pick
from pir.dialects.control import FunctionOp, YieldOp, walk
from pir.dialects.effects import AssignOp, SendOp
from pir.dialects.types import Type

Arguments = dict[str, Any]
Body = Callable[[Arguments], Any]
MOST_DEEPENINGS = 3
"""How often a round may find that what passes nests deeper. For a tree each does, and doubles the cost of the next."""


class _Given(Packer):
    """What one call passes in. `objects` has the caller's cell for each that the callee gets, by that one's number."""

    def __init__(self, heap: Heap) -> None:
        super().__init__(heap)
        self.objects: dict[int, Cell] = {}

    def add(self, form: Form, x: Any) -> None:
        number = len(self.sources)
        super().add(form, x)
        if isinstance(x, Cell) and form.name != "either" and self.sources[number:] and self.sources[number]:
            self.objects[number] = x

    def aliases(self, number: int) -> set[Cell]:
        return {alias for cell in self.sources[number] for alias in cell.aliases}

    def links(self, since: int) -> set[Link]:
        """Two buffers that swap their roles may each be either outer array, but are never the same one."""
        found: set[Link] = set()
        for i in range(len(self.sources)):
            aliases = self.aliases(i)
            found.update((i, alias) for alias in aliases if alias.born < since)
            found.update((i, j) for j in range(i) if not aliases.isdisjoint(self.sources[j]))
        return found


@dataclass
class _Signature:
    """All that a call needs to know of the function. The cells that go in, and those that come out, have numbers."""

    carried: dict[Cell, Form]
    arguments: Form
    links_in: set[Link] = field(default_factory=set)
    changed: dict[int, Form] = field(default_factory=dict)
    written: frozenset[int] = frozenset()
    """The other `changed` cells have only taken another form, as a list does that is put into another."""
    result: Form = NOTHING
    links_out: set[Link] = field(default_factory=set)
    passed_through: set[tuple[int, int]] = field(default_factory=set)
    """A cell that comes out, and one that went in and may be the same memory."""

    @property
    def ins(self) -> list[Form]:
        return [*self.carried.values(), self.arguments]

    @property
    def outs(self) -> list[Form]:
        return [*self.carried.values(), *self.changed.values(), self.result]


def _types(forms: Sequence[Form]) -> list[Type]:
    return [type_ for form in forms for type_ in types_of(form)]


def _depth(form: Form) -> int:
    """How deep its containers and objects nest."""
    return (form.name in ("tuple", "list", "dict", "object")) + max(map(_depth, form.parts), default=0)


def _write_back(t: Flow, x: Cell, handed: set[Cell], content: Any) -> None:
    """Where the data decides which array `x` is, the callee may have written some of those by reference."""
    if isinstance(x.root, Pick) and x.root not in handed:
        raise Refusal("a recursion cannot write to an argument that the data picks among arrays; pass one of them")
    t.write(x, content)


class Procedure:
    def __init__(self, t: Flow, name: str, body: Body) -> None:
        self._t, self._body, self._key = t, body, t.b.function_key(name)
        self._where = f"the calls of {name}"
        self._since = tick()
        self._describe = Describer(t, self._since, t.b.scopes)
        self._bounded: set[str] = set()
        """The arguments that pass as an array and bounds."""
        self._to_bound: set[str] = set()
        """Those that are to: the slices that are written, or may overlap another argument."""

    def define_and_call(self, arguments: Arguments) -> Any:
        t, describe = self._t, self._describe
        place, refused = t.place, set(t.refused)
        self._depth = len(t._journals)
        depths: set[int] = set()
        for done in range(MOST_ROUNDS):
            t.place, t.refused = place, set(refused)
            if not done or self._bounded != self._to_bound:
                self._bounded = set(self._to_bound)
                passed, checks = self._passed(arguments), replace(describe(t.checks.content), same=None)
                self._now = _Signature({t.checks: checks}, describe(passed))
            given = self._given(passed)
            self._now.links_in |= given.links(self._since)
            if block := self._round():
                break
            depths.add(_depth(self._now.arguments) + _depth(self._now.result))
            if len(depths) > MOST_DEEPENINGS + 1:
                problem = "this recursion builds a structure whose depth the data decides, such as a tree"
                raise Refusal(f"{problem}; keep its nodes in a list, and refer to them by position", place)
        else:
            raise Refusal("what this function takes and gives does not settle on one structure", place)
        for op in walk(block):
            if isinstance(op, AssignOp | SendOp):
                raise Refusal("a recursion cannot call a program that assigns weights or draws numbers", op.place)
        t.place = place
        t.b.insert(FunctionOp.make([], {"key": self._key}, place, [block], _types(self._now.outs)))
        return self._call(given)

    def call_from_inside(self, arguments: Arguments) -> Any:
        """One that does not fit is left out of this round, which will not be the last."""
        t, now, wider = self._t, self._now, self._next
        for journal in t._journals[self._depth :]:
            self._touched |= dict.fromkeys(cell for cell in journal if cell.born < self._since)
        arguments = self._passed(arguments)
        fitting = [*(cell.content for cell in now.carried), arguments]
        *carried, given = map(self._joined, now.ins, fitting)
        if [*carried, given] != now.ins:
            wider.arguments = join(wider.arguments, given, self._where)
            for cell, form in zip(now.carried, carried, strict=True):
                wider.carried[cell] = join(wider.carried[cell], form, self._where)
            raise Unreachable
        packed = self._given(arguments)
        wider.links_in |= (links := packed.links(self._since))
        overlapping = [number for link in links if isinstance(link[1], int) for number in link]
        shared = [x for number, x in packed.objects.items() if number in now.changed or number in overlapping]
        self._to_bound.update(name for name, x in arguments.items() if bounds.is_slice(x) and x in shared)
        return self._call(packed)

    def _passed(self, arguments: Arguments) -> Arguments:
        return {name: bounds.bounded(self._t, x) if name in self._bounded else x for name, x in arguments.items()}

    def _joined(self, form: Form, x: Any) -> Form:
        return join(form, self._describe(x), self._where)

    def _given(self, arguments: Arguments) -> _Given:
        given = _Given(self._t)
        for form, x in zip(self._now.ins, [*(cell.content for cell in self._now.carried), arguments], strict=True):
            given.add(form, x)
        return given

    # The body

    def _round(self) -> Block | None:
        """Traces the body. If that shows the signature to be too narrow, it gives None and leaves a wider one."""
        t, now, place = self._t, self._now, self._t.place
        wider = self._next = replace(now, carried=dict(now.carried), links_in=set(now.links_in))
        self._touched: dict[Cell, None] = {}
        block = Block(arg_types=[type_.attribute for type_ in _types(now.ins)])
        unpacker, entering = Unpacker(t.b.wrap(block.args)), list[Any]()

        def traced() -> Any:
            *contents, arguments = map(unpacker.take, now.ins)
            unpacker.link(now.links_in)
            entering.extend(cell.content for cell in unpacker.cells)
            for cell, content in zip(now.carried, contents, strict=True):
                t.set(cell, content)
            if isinstance(arguments, Lost):
                raise Refusal(arguments.reason)
            return self._body({name: bounds.viewed(t, x) for name, x in arguments.items()})

        writes = len(t.writes)
        path = t._path(traced, block, self._since, ())
        for cell in self._touched | path.written:
            wider.carried.setdefault(cell, self._describe(cell.content))
        with t._resumed(path, place):
            if not path.fails:
                self._widen_outs(path, unpacker.cells, entering, set(t.writes[writes:]))
            if (wider.carried, wider.arguments) != (now.carried, now.arguments):  # the cells get other numbers
                self._next = _Signature(wider.carried, wider.arguments, result=wider.result)
            elif list(wider.changed) != list(now.changed) or wider.outs != now.outs:
                wider.links_out, wider.passed_through = set(), set()
            else:
                self._end(path, unpacker.cells)
        if self._next == now and self._bounded == self._to_bound:
            return block
        block.drop_all_references()
        self._now = self._next
        return None

    def _widen_outs(self, path: Path, cells: Sequence[Cell], entering: Sequence[Any], written: set[Cell]) -> None:
        wider = self._next
        wider.carried = {cell: self._joined(form, cell.content) for cell, form in wider.carried.items()}
        wider.result = self._joined(wider.result, path.result)
        wider.changed = {
            number: self._joined(wider.changed.get(number, NOTHING), cell.content)
            for number, cell in enumerate(cells)
            if number in wider.changed or cell.content is not entering[number]
        }
        in_pool = any(isinstance(cell, Pool) for cell in written)  # a row may be an argument
        only_moved = {
            cell for cell in cells if type(cell) in (List, Dict, Pool) and cell not in written and not in_pool
        }
        wider.written |= {number for number in wider.changed if cells[number] not in only_moved}

    def _end(self, path: Path, cells: Sequence[Cell]) -> None:
        """Yields what comes out, and notes what that may share its memory with."""
        t, now, wider = self._t, self._now, self._next
        packer = t._pack(now.outs, [*t._ends(path, [*now.carried, *(cells[i] for i in now.changed)]), path.result])
        t.b.emit_all(YieldOp, *packer.values)
        wider.links_out = now.links_out | packer.links(self._since)
        wider.passed_through = now.passed_through | {
            (i, number)
            for i, sources in enumerate(packer.sources)
            for number, cell in enumerate(cells)
            if any(cell in source.aliases for source in sources)
        }

    # A call

    def _call(self, given: _Given) -> Any:
        t, now = self._t, self._now
        unpacker = Unpacker(t.b.call(self._key, given.values, _types(now.outs)))
        *contents, result = map(unpacker.take, now.outs)
        fresh = {cell: cell.content for cell in unpacker.cells}
        unpacker.link(now.links_out)
        for i, number in now.passed_through:
            unpacker.cells[i].pair(given.aliases(number))
        changed = dict(zip(now.changed, contents[len(now.carried) :], strict=True))
        lost = {number: content for number, content in changed.items() if isinstance(content, Lost)}

        # To the callee, a write to an argument loses each outer cell that this may be. The caller knows which it is.
        spared = set() if lost else {other for _, other in now.links_in}
        kept = set()
        for cell, content in zip(now.carried, contents, strict=False):
            if not isinstance(content, Lost):
                kept.add(cell)
            if cell in kept or cell not in spared:
                t.set(cell, content)
        if now.result.name == "dead":
            raise Unreachable
        for number, content in changed.items():
            if number in lost or number not in given.objects:
                continue
            if number in now.written:
                _write_back(t, given.objects[number], given.sources[number], content)
            elif isinstance(content, Items):
                for cell in given.aliases(number):
                    cell.pair(list(content.memory.partners))
        for number, content in lost.items():
            for cell in given.aliases(number) - kept:
                t.set(cell, content)
        if isinstance(result, Lost):
            raise Refusal(result.reason)
        for cell, content in fresh.items():  # what has just come out is up to date, whatever has been written back
            t.set(cell, content)
        return result
