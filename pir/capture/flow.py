"""Control flow that depends on the data: Python code runs once for each path, and what it changed is merged."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from xdsl.ir import Block, SSAValue

from pir.building.builder import Builder
from pir.capture import blends, selects
from pir.capture.allowance import Allowance
from pir.capture.forms import NOTHING, Describer, Form, Packer, Unpacker, join, narrowed, types_of
from pir.capture.frames import Frame
from pir.capture.heap import Heap
from pir.capture.hints import Hint, Paths, Site
from pir.capture.layouts import MOST_OPTIONS
from pir.capture.objects import DEAD, Array, Cell, Either, Lost, Refusal, Scalar, is_tuple, retuple, tick
from pir.dialects.base import ops_of
from pir.dialects.building.value import Value
from pir.dialects.control import WhileOp, YieldOp
from pir.errors import PirError, Place

if TYPE_CHECKING:
    from pir.capture.assigned import Assigned, Extended
    from pir.capture.origins import Origin

Truth = bool | Value
MOST_STEPS = 200_000
MOST_ROUNDS = 64
MOST_NUMBERS = 5000
MOST_CHOICES = 6
"""How many operands of one operation may each be one of several things. Each doubles the branches."""
PYTHON_ERRORS = (ArithmeticError, AttributeError, ImportError, LookupError, NameError, TypeError, ValueError)


class Raised(Exception):
    """The traced code raises here, as it would in Python."""


class TooLong(Exception):
    """The trace has used up its steps."""


class PastLimit(Refusal):
    """Tracing has been given up, and knowing more would not shorten it."""


class Unreachable(Exception):
    """Every run that comes here has failed."""


def message_of(error: Exception) -> str:
    if isinstance(error, PirError):
        return error.message
    return str(error) if isinstance(error, Raised | TooLong) else f"{type(error).__name__}: {error}"


@dataclass
class Path:
    """A traced region that still lacks its yield."""

    block: Block
    written: dict[Cell, Any]
    result: Any
    fails: bool


@dataclass
class Trial:
    """Code that has been traced, and can still be taken back."""

    block: Block
    written: dict[Cell, Any]
    is_kept: bool = True


class Flow(Heap):
    def __init__(self, b: Builder, allowance: Allowance) -> None:
        super().__init__(b, allowance)
        self.checks = Cell(True)
        """Passes through every check so far. An output depends on it, so that no check is dropped."""
        self.could_unroll = False
        """Whether a loop around this code could still be unrolled, if its counter has to be known."""
        self.steps_left = MOST_STEPS
        self.refused: set[tuple[Place, str]] = set()
        """The refusals that were left to the runs that meet them."""
        self.frames: list[Frame] = []
        """Those of the calls that are under way."""
        self.trail: list[Hashable] = []
        """The places of those calls, and the trips of the unrolled loops among them."""
        self.regions = 0
        """How many branches, loops and functions of the program are around this code."""
        self.loop_began = -1
        """The tick at which the innermost loop did."""
        self.assigned: dict[tuple[int, str], Assigned] = {}
        """The attributes of objects from outside that the function assigns, by the object's address and the name."""
        self.extended: dict[Cell, Extended] = {}
        """The lists from outside that it appends to."""
        self.dicts_of: dict[Cell, Cell] = {}
        """The object whose `__dict__` each of these is."""
        self.origins: dict[Cell, Origin] = {}
        """Where in a list each cell was read."""
        self.orders: dict[Cell, Cell] = {}
        """For each such list, what is lost when its elements move."""
        self.marks: dict[bool, Cell] = {}
        self.visited: dict[Cell, tuple[Cell, set[Any]]] = {}
        """For the element of a trip: the order of its list, and the lists that cannot have it yet."""
        self.entries: dict[Cell, list[dict[SSAValue, bool]]] = {}
        """For each time that a cell may have gone into such a list, what was assumed there."""
        self.returning: set[Cell] = set()
        """The cells that are being put back where they were read."""
        self.filled: set[SSAValue] = set()
        """The columns of the long lists from the caller, which are sure not to be empty."""
        self.lengths: dict[int, int] = {}
        """For the input of such a list, by its number, the length that this tracing takes for granted."""
        self._numbers = 0
        self._site: Site | None = None
        self.assumed: dict[SSAValue, bool] = {}
        """What the branches around this code tell about conditions."""

    def spend(self, steps: int) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            raise TooLong(
                f"tracing this takes more than {MOST_STEPS:,} steps, which is the limit; use a loop over an array"
            )

    def count_number(self, name: str) -> None:
        """For each number that is an input of its own."""
        self._numbers += 1
        if self._numbers > MOST_NUMBERS:
            problem = f"this function takes more than {MOST_NUMBERS:,} separate numbers, which is the limit"
            raise PastLimit(f"{problem}; pass {name.partition('.')[0]!r} as an array")

    def require(self, condition: Truth, message: str) -> None:
        if isinstance(condition, Value):
            self.set(self.checks, Scalar(self.b.check(self.value(self.checks.content), condition, message), True))
        elif not condition:
            raise Raised(message)

    def _path(self, run: Callable[..., Any], block: Block, since: int, errors: tuple[type[Exception], ...]) -> Path:
        """An error of Python's own fails only the runs that take this path."""
        caught: tuple[type[Exception], ...] = (Raised, *PYTHON_ERRORS, *errors)
        with self.b.inside(block), self.undone(since) as written:
            self.regions += 1
            try:
                result, fails = run(), False
            except Unreachable:
                result, fails = DEAD, True
            except caught as error:
                if isinstance(error, PirError):
                    self.refused.add((self.place, error.message))
                self.require(self.b.value(False), message_of(error))
                result, fails = DEAD, True
            finally:
                self.regions -= 1
        return Path(
            block, {self.checks: written.get(self.checks, self.checks.content)} if fails else written, result, fails
        )

    @contextmanager
    def _resumed(self, path: Path, place: Place) -> Iterator[None]:
        self.place = place
        with self.b.inside(path.block), self.undone(tick()):
            for cell, content in path.written.items():
                self.set(cell, content)
            yield

    def _ends(self, path: Path, cells: Sequence[Cell]) -> list[Any]:
        return [DEAD if path.fails and cell is not self.checks else cell.content for cell in cells]

    def _pack(self, forms: Sequence[Form], items: Sequence[Any]) -> Packer:
        packer = Packer(self)
        for form, item in zip(forms, items, strict=True):
            packer.add(form, item)
        return packer

    def _unpack(self, cells: Sequence[Cell], forms: Sequence[Form], values: Sequence[Value], links: set[Any]) -> Any:
        """Fills the cells, and gives the object of a further form, if there is one."""
        unpacker = Unpacker(values)
        items = [unpacker.take(form) for form in forms]
        unpacker.link(links)
        for cell, item in zip(cells, items, strict=False):
            self.set(cell, item)
        return items[-1] if len(items) > len(cells) else None

    @contextmanager
    def tentatively(self) -> Iterator[Trial]:
        """What is traced inside counts, unless the trial says otherwise by the end."""
        trial = Trial(Block(), {})
        try:
            with self.b.inside(trial.block), self.undone(tick()) as trial.written:
                yield trial
        finally:
            if trial.is_kept:
                selects.move_out(self.b, ops_of(trial.block))
                for cell, content in trial.written.items():
                    self.set(cell, content)
            else:
                trial.block.drop_all_references()

    def _decided(self, condition: Truth) -> Truth:
        if not isinstance(condition, Value):
            return condition
        if condition.const is not None:
            return bool(condition.const)
        for truth in (True, False):
            if any(self.assumed.get(ssa, fact) != fact for ssa, fact in selects.implied(condition, truth).items()):
                return not truth
        return condition

    def without_none(self, x: Either) -> Any:
        """`x`, which is not None if a branch around this code has ruled that out."""
        for flag, option in x.options:
            if self._decided(flag) is (option is not None):
                return x.where(lambda other: other is not None)
        return x

    def branch(
        self, condition: Truth, then: Callable[[], Any], otherwise: Callable[[], Any], *errors: type[Exception]
    ) -> Any:
        """`then() if condition else otherwise()`."""
        condition = self._decided(condition)
        if not isinstance(condition, Value):
            return then() if condition else otherwise()
        place, since = self.place, tick()
        describe = Describer(self, since, self.b.scopes)
        paths, assumed = [], self.assumed
        try:
            for run, truth in ((then, True), (otherwise, False)):
                self.place, self.assumed = place, assumed | selects.implied(condition, truth)
                path = self._path(
                    run, Block(), tick(), errors
                )  # a write may lose a partner that the other path has made
                path.written = {cell: content for cell, content in path.written.items() if cell.born < since}
                paths.append(path)
        finally:
            self.assumed = assumed
        cells = list(paths[0].written | paths[1].written)
        forms, links = [NOTHING] * (len(cells) + 1), set()
        for path in paths:
            with self._resumed(path, place):
                found = map(describe, [*self._ends(path, cells), path.result])
                forms = [join(*pair, f"the branch on line {place.line}") for pair in zip(forms, found, strict=True)]
        for path in paths:
            with self._resumed(path, place):
                packer = self._pack(forms, [*self._ends(path, cells), path.result])
                self.b.emit_all(YieldOp, *packer.values)
                links |= packer.links(since)
        values = selects.results_of(self.b, condition, [path.block for path in paths])
        result = self._unpack(cells, forms, values, links)
        if all(path.fails for path in paths):
            raise Unreachable
        if isinstance(result, Lost):
            raise Refusal(result.reason)
        return result

    def loop(self, condition: Truth, trip: Callable[[], Truth], counters: Sequence[Cell] = ()) -> None:
        """Runs `trip` while the condition holds. It gives the next condition, and is sure to change the `counters`.

        The trip is traced until what it leaves fits the forms that it began with. Forms only widen, so a few rounds do.
        """
        outer, began, self.loop_began = self._site, self.loop_began, tick()
        self._site = Site(tick()) if outer is None else outer.inner((*self.trail, self.place))
        try:
            paths = None if outer is None else Paths([self.checks, *counters, *self.frames], outer.began)
            self._loop(condition, trip, counters, self._site, paths)
        finally:
            self._site, self.loop_began = outer, began

    def _loop(
        self, condition: Truth, trip: Callable[[], Truth], counters: Sequence[Cell], site: Site, paths: Paths | None
    ) -> None:
        place, since = self.place, tick()
        describe, where = Describer(self, since, self.b.scopes), f"the loop on line {place.line}"
        carried = {cell: replace(describe(cell.content), same=None) for cell in counters}
        if paths and site.hint:
            carried |= site.hint.carried_now(paths, describe, where)
        entry = self._pack(list(carried.values()), [cell.content for cell in carried])
        links = entry.links(since)
        if paths and site.hint:
            links |= site.hint.links_now(paths, carried)

        def traced(block: Block) -> Truth:
            site.begin_round()
            self._unpack(list(carried), list(carried.values()), self.b.wrap(block.args), links)
            return trip()

        for _ in range(MOST_ROUNDS):
            block = Block(arg_types=[type_.attribute for form in carried.values() for type_ in types_of(form)])
            path = self._path(functools.partial(traced, block), block, since, ())
            wider = {cell: describe(cell.content) for cell in path.written if cell not in carried}
            wider = carried | wider
            with self._resumed(path, place):
                ends = self._ends(path, list(wider))
                left = [describe(end) for end in ends]
                wider = {cell: join(wider[cell], form, where) for cell, form in zip(wider, left, strict=True)}
                packer = self._pack(list(wider.values()), ends) if wider == carried else None
                if packer and packer.links(since) <= links:
                    self.b.emit_all(YieldOp, False if path.fails else path.result, *packer.values)
                    break
            block.drop_all_references()
            if packer:
                links |= packer.links(since)
            else:
                carried, entry = wider, self._pack(list(wider.values()), [cell.content for cell in wider])
                links = entry.links(since)
        else:
            raise Refusal("what this loop carries from trip to trip does not settle on one structure", place)
        if paths:
            site.hint = Hint(paths, carried, links)
        operands = [x.ssa for x in (self.b.value(condition), *entry.values)]
        values = self.b.insert(WhileOp.make(operands, at=place, blocks=[block]))
        forms = list(carried.values())
        if condition is True:  # so the results are what a trip has left
            forms = list(map(narrowed, forms, left))
        self._unpack(list(carried), forms, values, links)

    def each(self, run: Callable[..., Any], *operands: Any) -> Any:
        """`run(*operands)`, in a branch for each option of an operand that is one of several things."""
        eithers = [x for x in operands if isinstance(x, Either)]
        if not eithers:
            return run(*operands)
        if len(set(eithers)) > MOST_CHOICES:
            raise Refusal(
                f"more than {MOST_CHOICES} of the things used here have a type that depends on the data; "
                "start each with its final type, as in np.float32(0) or np.zeros(3)"
            )
        either = eithers[0]
        count = len(either.options) // 2 if len(either.options) > MOST_OPTIONS else 1  # so that many do not nest deep
        flags, chosen = zip(*either.options[:count], strict=True)
        flag = functools.reduce(operator.or_, flags)
        first = either.where(lambda x: any(x is option for option in chosen))
        rest = either.where(lambda x: all(x is not option for option in chosen))
        return self.branch(
            flag,
            lambda: self.each(run, *(first if x is either else x for x in operands)),
            lambda: self.each(run, *(rest if x is either else x for x in operands)),
            PirError,  # an option that no run brings here must do no harm
        )

    def each_inside(self, run: Callable[..., Any], *operands: Any) -> Any:
        """As `each`, and also for the items of tuples and the bounds of slices."""
        eithers = list(dict.fromkeys(_eithers_in(operands)))
        if not eithers:
            return run(*operands)

        def with_options(*options: Any) -> Any:
            return self.each_inside(run, *_with(operands, dict(zip(eithers, options, strict=True))))

        return self.each(with_options, *eithers)

    def subscripted(self, run: Callable[[Any, Any], Any], owner: Any, key: Any) -> Any:
        """`run(owner, key)`, for each option of the owner and of the parts of the key."""

        def of(owner: Any) -> Any:
            parts = blends.as_index(self, key) if isinstance(owner, Array) else key
            return self.each_inside(functools.partial(run, owner), parts)

        return self.each(of, owner)


def _eithers_in(x: Any) -> Iterator[Either]:
    if isinstance(x, Either):
        yield x
    for item in (x.start, x.stop, x.step) if isinstance(x, slice) else x if is_tuple(x) else ():
        yield from _eithers_in(item)


def _with(x: Any, chosen: dict[Either, Any]) -> Any:
    if isinstance(x, slice):
        return slice(*_with((x.start, x.stop, x.step), chosen))
    if is_tuple(x):
        return retuple(type(x), [_with(item, chosen) for item in x])
    return chosen[x] if isinstance(x, Either) else x
