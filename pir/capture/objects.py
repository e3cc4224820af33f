"""What stands for Python's objects while a function is traced.

Whatever cannot change stands for itself: a number, a string, a tuple, a module. Whatever can is a `Cell`, whose content
is replaced and never changed, so that a branch can be undone.
"""

from __future__ import annotations

import collections
import enum
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import BuiltinMethodType, GeneratorType, MethodType
from typing import Any, ClassVar, NamedTuple

import numpy as np

from pir.base.dtypes import is_bfloat16, kind_of
from pir.calls.state import State, Tie
from pir.dialects.building.value import Value
from pir.errors import PirError

NUMBERS = (bool, int, float, complex)
PLAIN = (*NUMBERS, str, bytes, type(None), type(...), range, frozenset)
COLLECTIONS = (set, collections.deque, collections.defaultdict, collections.Counter)
tick = itertools.count().__next__
"""Orders the making of objects, which tells those of a region from those before it."""


class Refusal(PirError):
    """Python could do this, but a program cannot."""


class Effect(Refusal):
    """Python would change something here that outlasts the call."""


class Weak(Value):
    """A value that stands for a Python number."""

    __slots__ = ()
    weak = True


class Mark(enum.Enum):
    UNBOUND = "no value"
    DEAD = "a value that nothing will read"


UNBOUND, DEAD = Mark.UNBOUND, Mark.DEAD


@dataclass(frozen=True)
class Lost:
    """In the place of something that the program cannot know. Only reading it is an error."""

    reason: str


@dataclass(frozen=True, eq=False)
class Scalar:
    """A Python number or a NumPy scalar that only the run knows."""

    value: Value
    python: bool

    @property
    def cls(self) -> type:
        return NUMBERS["bifc".index(kind_of(self.value.dtype))] if self.python else self.value.dtype.type


@dataclass(frozen=True, eq=False)
class Either:
    """One of several objects of different kinds. Each has a flag, and in a run just one flag holds."""

    options: tuple[tuple[Value, Any], ...]

    def where(self, keeps: Callable[[Any], bool]) -> Any:
        """This object, given that it is one of the options that `keeps` takes."""
        kept = tuple(option for option in self.options if keeps(option[1]))
        return kept[0][1] if len(kept) == 1 else Either(kept)


class Made:
    """Something that the traced code made, and that has an identity."""

    def __init__(self) -> None:
        self.born = tick()


class Cell(Made):
    advice = "work on a copy"
    """What to do instead of writing to it, if it is frozen."""

    def __init__(self, content: Any, frozen: str = "") -> None:
        super().__init__()
        self.content = content
        self.frozen = frozen
        """What this is, if it must not be written."""
        self.partners: set[Cell] = set()
        """The cells that are the same memory in some runs. A write to this one loses them."""
        if frozen:
            self.born = -1

    @property
    def root(self) -> Cell:
        return self

    @property
    def aliases(self) -> set[Cell]:
        return {self.root, *self.root.partners}

    def pair(self, others: Iterable[Cell]) -> None:
        for other in others:
            if other is not self:
                self.partners.add(other)
                other.partners.add(self)


class Array(Cell):
    """Holds a NumPy array where the elements are known, and else a `Value`."""

    def __init__(self, content: Any, frozen: str = "", like: Any = None) -> None:
        super().__init__(content, frozen)
        like = content if like is None else like
        self.dtype, self.ndim = like.dtype, like.ndim
        self.views: list[View] = []


class View(Array):
    """`base[key]`. It has no content of its own: reads and writes go through to the base."""

    def __init__(self, base: Array, key: Any, like: Any) -> None:
        super().__init__(None, like=like)
        self.base, self.key = base, key
        base.views.append(self)

    @property
    def root(self) -> Cell:
        return self.base.root


class Unread(NamedTuple):
    """How to read a list or a dict from outside."""

    whole: Callable[[], Any]
    item: Callable[[int | str], Any]
    """Gives UNBOUND for an item that is not there. For a list, only `whole` guards that."""


class Container(Cell):
    """One from outside is read only as far as the function needs it, so that its other items may change freely."""

    cls: ClassVar[type]
    """What it stands for."""
    unread: Unread | None = None
    setting: Any = None
    """What it is made with and keeps: a deque's `maxlen`, or a defaultdict's factory."""

    @classmethod
    def from_outside(cls, unread: Unread, what: str) -> Container:
        container = cls(None, what)
        container.unread = unread
        del container.content
        return container

    @functools.cached_property
    def content(self) -> Any:
        assert self.unread is not None
        return self.unread.whole()


class List(Container):
    """Holds `Elements` while its length is known, and else `Items`. One inside such a list holds a `Row`."""

    cls: ClassVar[type] = list


class Column(List):
    """A list of pir's own, inside a dict, a set or a pool. It holds `Items` as soon as it holds anything."""


class Deque(List):
    cls = collections.deque


class Dict(Container):
    """Holds a dict while its keys are known, and else `Stored`."""

    cls: ClassVar[type] = dict


class DefaultDict(Dict):
    cls = collections.defaultdict


class Counter(Dict):
    cls = collections.Counter


class Set(Container):
    """Holds `Stored`."""

    cls = set


class Pool(Container):
    """Holds, as `Stored`, the lists that are inside a list whose length only the run knows."""

    cls = list

    def __init__(self, content: Any) -> None:
        super().__init__(content)
        self.held: list[Value] = []
        """The number of each `Row` so far. Traced code may still hold one after its list has let go of it."""


class Stateful(Dict):
    """Stands for a `pir.State`. `weights` has a tie and a weight for each entry."""

    cls = State
    advice = "a State only takes new values for the keys that it has"

    def __init__(self, state: State, weights: list[tuple[Tie, Any]], content: dict[str, Any]) -> None:
        super().__init__(content, "the keys of a State")
        self.state, self.weights = state, weights


class Elements(tuple):
    pass


@dataclass(frozen=True, eq=False)
class Items:
    """The elements of a list whose length only the run knows: a tensor array for each number or array in an element."""

    layout: Any
    """The kind of an element."""
    columns: tuple[Value, ...]
    memory: Cell
    """Stands for the memory of all the arrays among the elements."""
    pools: tuple[Pool, ...] = ()
    """One for each list in an element, whose column has the numbers of rows."""
    found: dict[Any, Any] = field(default_factory=dict)
    """For the slots of a hash table: what each search so far has given."""


class Row:
    """The elements of a list that lie in a pool."""

    def __init__(self, pool: Pool, number: Value) -> None:
        self.pool, self.number = pool, number
        pool.held.append(number)


@dataclass(frozen=True, eq=False)
class Stored:
    """The contents of the lists that make up a hash table or a pool."""

    parts: tuple[Any, ...]
    places: tuple[Any, ...] | None = None
    """For a pool whose rows have one length: the kind at each place of a row, or None where that is not known."""


class Walk(Made):
    """Something to iterate over, by position. It is `uniform` if all its items are of one kind."""

    def __init__(self, cls: type, length: Callable[[], Any], item: Callable[[Any], Any], uniform: bool) -> None:
        super().__init__()
        self.cls, self.length, self.item, self.uniform = cls, length, item, uniform
        self.unused = Cell(True) if issubclass(cls, Iterator) else None
        self.keys_of: Dict | None = None
        """The dict, if this is its `keys()`."""


Consumer = Callable[[Any], Any]
"""Takes an item of a generator, and says whether it wants another: a bool, or a value."""


class Generator(Made):
    """Its code runs when something iterates over it, with that loop's body in the place of each `yield`."""

    def __init__(self, run: Callable[[Consumer], Any]) -> None:
        super().__init__()
        self.run, self.cls = run, GeneratorType
        self.unused: Cell | None = Cell(True)


class Method(Made):
    """A method of an array, a list or a dict."""

    def __init__(self, owner: Any, name: str) -> None:
        super().__init__()
        self.owner, self.name = owner, name


class Partial(Made):
    """A `functools.partial` that the traced code made."""

    def __init__(self, function: Any, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.function, self.args, self.kwargs = function, args, kwargs


def is_number(x: Any) -> bool:
    """Whether `x` is one of Python's own numbers."""
    return type(x) in NUMBERS or (isinstance(x, Scalar) and x.python)


def is_numpy_scalar(x: Any) -> bool:
    return isinstance(x, np.generic) and (isinstance(x, np.number | np.bool_) or is_bfloat16(x.dtype))


def is_numpy(x: Any) -> bool:
    return isinstance(x, Array) or is_numpy_scalar(x) or (isinstance(x, Scalar) and not x.python)


def is_plain(x: Any) -> bool:
    """Whether `x` is known and cannot change, so that Python itself can work on it."""
    if isinstance(x, tuple):
        return all(map(is_plain, x))
    if isinstance(x, slice):
        return is_plain((x.start, x.stop, x.step))
    return type(x) in PLAIN or is_numpy_scalar(x) or isinstance(x, np.dtype | type | enum.Enum | np.finfo | np.iinfo)


def is_tuple(x: Any) -> bool:
    """Whether `x` is a tuple or a named tuple, with nothing in it but its items."""
    cls = type(x)
    if cls is tuple:
        return True
    return issubclass(cls, tuple) and hasattr(cls, "_make") and not (cls.__dictoffset__ and vars(x))


def retuple(cls: Any, items: Iterable[Any]) -> Any:
    """A list, a tuple or a named tuple, made without any code of its class."""
    return list(items) if cls is list else tuple.__new__(cls, items)


def taken_apart(x: Any) -> tuple[Any, list[Any] | dict[Any, Any]]:
    """The setting of one of the `COLLECTIONS`, and a plain list or dict with its content."""
    if isinstance(x, dict):
        return getattr(x, "default_factory", None), dict(x)
    return getattr(x, "maxlen", None), list(x)


def identity(x: Any) -> Any:
    """Equal for two objects only if nothing tells them apart: not for 1 and 1.0, or for 0.0 and -0.0."""
    cls = type(x)
    if cls is float or cls is complex or is_numpy_scalar(x):
        return cls, np.asarray(x).tobytes()
    if cls is slice or cls is range:
        return cls, identity((x.start, x.stop, x.step))
    if cls is frozenset or is_tuple(x):
        return cls, *map(identity, x if cls is frozenset else tuple.__iter__(x))
    if cls in PLAIN or isinstance(x, np.dtype):
        return cls, x
    if cls is MethodType:
        return cls, id(x.__self__), id(x.__func__)
    if cls is BuiltinMethodType:
        return cls, id(x.__self__), x.__name__
    return id(x)


def class_of(x: Any) -> type:
    """What `type` gives for the object that `x` stands for."""
    if isinstance(x, Scalar | Made) and hasattr(x, "cls"):
        return x.cls
    classes = (Array, np.ndarray), (Partial, functools.partial), (Cell, list)  # a bare cell is the memory of `Items`
    return next((cls for ours, cls in classes if isinstance(x, ours)), type(x))
