"""What a function reads besides the arrays and numbers among its arguments. Each read leaves a guard."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from pir.calls.state import State
from pir.capture import boundary, collected, encoded, guards, states, tables, users, windows
from pir.capture.effects.objects import GENERATORS, Dice
from pir.capture.flow import Flow
from pir.capture.guards import ABSENT, Found, Guard, Read, Same
from pir.capture.leaves import dtype_of, fits_64_bits, is_array, is_scalar
from pir.capture.objects import (
    COLLECTIONS,
    NUMBERS,
    UNBOUND,
    Array,
    Cell,
    Dict,
    Elements,
    List,
    Refusal,
    Scalar,
    Stateful,
    Unread,
    identity,
    is_plain,
    is_tuple,
    retuple,
    taken_apart,
)
from pir.capture.vectors import vectors_of
from pir.capture.weights import Encoded, Loaded, SameWeight, is_weight
from pir.dialects.building.encoded import EncodedValue
from pir.dialects.building.value import Value
from pir.dialects.types import TensorType, as_dtype, is_supported
from pir.executor.runtime.foreign import host_array
from pir.weights.encoded import EncodedArray
from pir.weights.loading import LoadedWeights
from pir.weights.mapped import is_mapped

if TYPE_CHECKING:
    from pir.capture.tracer import Tracer

Route = tuple[Hashable, ...]
"""How something is reached, in a form that is the same in each tracing. The items of a sequence share one."""
_STRUCTURE = ("__iter__", "__len__", "__getitem__", "__getattribute__", "__array__", "__array_function__")
"""The tracer and NumPy take a tuple apart without asking these."""


class _Source(NamedTuple):
    read: Read
    owner: Any
    key: Any
    route: Route
    name: str
    """For the input that it may become."""
    changing: bool


class _Met(NamedTuple):
    """An object that has been read, and is kept so that its address stays its own."""

    item: Any
    taken: Any
    """What stands for it."""
    handle: Any
    """How later guards name it: a `Found`, or the object itself."""


class _Reading(NamedTuple):
    owner: Any
    """Kept so that its address stays its own."""
    taken: Any


class Outside:
    """An array is an input. A number is a constant until it has changed once, and so is an array's shape.

    `changing` has the routes of what has. With None, there are no guards, and all that is read is a constant.
    """

    def __init__(self, flow: Flow, changing: frozenset[Route] | None) -> None:
        self.flow, self.changing = flow, changing
        self.guards: list[Guard] = []
        self.routes: list[Route] = []
        self.labels: list[str] = []
        """These two are those of each guard."""
        self.names: list[str] = []
        """Those of the program's inputs."""
        self.held: list[Any] = []
        """The arguments that are known by address, which the compilation must keep alive."""
        self.states: list[Stateful] = []
        self.copies = False
        """Whether a run copies the arrays that can be written, as that of a generator does."""
        self._met: dict[int, _Met] = {}
        self._reads: dict[Hashable, _Reading] = {}
        self.objects: list[Any] = []
        """The arguments whose parts the guards read."""
        self._handles: dict[int, Value] = {}

    # Reading

    def argument(self, x: Any, name: str) -> Any:
        """What stands for an argument, with an input of the program for each of its arrays and numbers."""
        what = f"the argument {name!r}"

        def other(item: Any) -> Any:
            if users.is_known_by_parts(item) or is_weight(item):
                self.objects.append(item)
                return self._take(item, what, self._source(Read.GIVEN, None, len(self.objects) - 1, name))
            self.held.append(item)
            return self.constant(item, what)

        def container(item: Any) -> None:
            self.held.append(tuple(item) if type(item) is dict else type(item))
            self.check_class(item)

        return boundary.add_inputs(self.flow, x, name, self.names, what, other, container)

    def attribute(self, owner: Any, name: str, label: str = "") -> Any:
        return self._read(Read.ATTRIBUTE, owner, name, label or name)

    def name(self, function: FunctionType, name: str) -> Any:
        """A variable of the scopes around `function`."""
        free = function.__code__.co_freevars
        if name in free:
            return self._read(Read.CELL, function, free.index(name), name)
        for names in (function.__globals__, cast(Any, function).__builtins__):
            if users.is_prelude(function):
                x = names.get(name, ABSENT)
            else:
                x = self._read(Read.ITEM, names, name, name)
            if x is not ABSENT:
                return x
        raise Refusal(f"name {name!r} is not defined")

    def entry(self, names: dict[str, Any], name: str) -> Any:
        """What the dict of a module has under `name`, or UNBOUND."""
        x = self._read(Read.ITEM, names, name, name)
        return UNBOUND if x is ABSENT else x

    def exactly(self, read: Read, owner: Any, key: Any) -> Any:
        """An object as it is, which a call must find again."""
        if (mark := (Same, read, id(owner), key)) not in self._reads:
            x = guards.fetch(read, owner, key)
            self._note(self._source(read, owner, key, key), Same(x))
            self._reads[mark] = _Reading(owner, x)
        return self._reads[mark].taken

    def member(self, cls: type, name: str) -> Any:
        """What `cls` or its bases have under `name`, or ABSENT."""
        if not cls.__flags__ & _HEAP_TYPE:
            return guards.member_of(cls, name)
        return self.pinned(self.exactly(Read.MEMBER, cls, name))

    def own(self, x: Any, name: str) -> Any:
        """What the dict of an instance has under `name`, or ABSENT."""
        return self.exactly(Read.OWN, x, name) if type(x).__dictoffset__ else ABSENT

    def constant(self, x: Any, what: str) -> Any:
        """What stands for a part of something that cannot change."""
        return self._take(x, what, None)

    def pinned(self, x: Any) -> Any:
        """`x`, for a use in which no equal object would do."""
        met = self._met.setdefault(id(x), _Met(x, x, x)) if users.is_known_by_parts(x) else None
        if met is not None and isinstance(met.handle, Found):
            number = met.handle.guard
            self.guards[number] = dataclasses.replace(self.guards[number], expected=_very(x))
        return x

    # For Python, in the run

    def lent(self, x: Any) -> Value | None:
        """An input by which the run finds `x`, or what has taken its place. None if it is the same in every call."""
        met = self._met.get(id(x))
        if met is None or not isinstance(met.handle, Found):
            return None
        if id(x) not in self._handles:
            self._note(self._below(met.handle, Read.ITSELF, None, "", False), guards.ObjectInput(len(self.names)))
            self._handles[id(x)] = self._input("object", np.dtype(np.int64), ())
        return self._handles[id(x)]

    def original(self, taken: Any) -> Any:
        """The list or the dict from outside that `taken` stands for, or None."""
        if not isinstance(taken, List | Dict):
            return None
        return next((met.item for met in self._met.values() if met.taken is taken), None)

    def written(self) -> str:
        """Names something from outside that the function has changed, if there is any."""
        cells: list[Cell] = [cell for cell in self.flow.given if cell.route is not None and cell.is_changed]
        for cell, given in self.flow.containers.items():
            if self.original(cell) is not None and cell.content is not given.first:
                cells.append(cell)
        attributes = [cell.what for cell in self.flow.assigned.values() if cell.is_changed.content is not False]
        cells += [cell for cell, x in self.flow.extended.items() if x.items.content != ()]
        return cells[0].frozen if cells else next(iter(attributes), "")

    def has_read(self, x: Any) -> bool:
        return id(x) in self._met

    def finder(self, taken: Any) -> Found | None:
        """The guard that finds what `taken` stands for."""
        handles = (met.handle for met in self._met.values() if met.taken is taken)
        return next((handle for handle in handles if isinstance(handle, Found)), None)

    def instances(self, classes: set[type]) -> list[Any]:
        """The objects of these classes that have been read: the guard that finds each, or else itself."""
        return [met.handle for met in self._met.values() if type(met.item) in classes]

    # Classes

    def refuse_overrides(self, x: Any, names: Iterable[str]) -> None:
        """Before Python itself works on `x`, and may call these methods of its class."""
        if not users.is_extensible(x):
            return
        for name in names:
            if users.is_override(self.member(type(x), name)):
                raise Refusal(f"this would call {type(x).__name__}.{name}, which a jit function cannot do here")

    def check_class(self, x: Any) -> None:
        if not isinstance(x, type):
            self.refuse_overrides(x, ("__hash__", *_STRUCTURE) if isinstance(x, tuple) else ("__hash__",))

    # Guards

    def _source(self, read: Read, owner: Any, key: Any, name: str, changing: bool = False) -> _Source | None:
        if self.changing is None:
            return None
        met = self._met.get(id(owner))
        return self._below(owner if met is None else met.handle, read, key, name, changing)

    def _below(self, handle: Any, read: Read, key: Any, name: str, changing: bool, label: Any = ABSENT) -> _Source:
        above = self.routes[handle.guard] if isinstance(handle, Found) else (id(handle),)
        route = (*above, read, key if label is ABSENT else label)
        return _Source(read, handle, key, route, name, changing or route in (self.changing or ()))

    def _note(self, source: _Source | None, expected: guards.Expected) -> Found | None:
        if source is None:
            return None
        self.guards.append(Guard(source.read, source.owner, source.key, expected))
        self.routes.append(source.route)
        self.labels.append(source.name)
        return Found(len(self.guards) - 1)

    def _read(self, read: Read, owner: Any, key: Any, name: str) -> Any:
        if (mark := (read, id(owner), key)) not in self._reads:
            try:
                x = guards.fetch(read, owner, key)
            except (AttributeError, ValueError) as error:
                raise Refusal(f"{name!r} cannot be read: {error}") from None
            what = f"{name!r}, from outside the function"
            self._reads[mark] = _Reading(owner, self._take(x, what, self._source(read, owner, key, name)))
        return self._reads[mark].taken

    def _take(self, x: Any, what: str, source: _Source | None) -> Any:
        """What stands for `x`, which `source` gives."""
        if (met := self._met.get(id(x))) is not None:
            self._note(source, Same(met.handle) if isinstance(met.handle, Found) else _very(x))
            return met.taken
        self.check_class(x)
        if is_scalar(x):
            return self._number(x, source)
        if is_tuple(x) and not (is_plain(x) and not (source and source.changing)):
            return retuple(type(x), self._items(x, what, source, self._note(source, guards.Length(type(x), len(x)))))
        taken: Any
        if is_array(x):
            taken, found = self._array(x, what, source)
        elif type(x) is EncodedArray:
            taken, found = self._encoded(x, source)
        elif type(x) is LoadedWeights:
            taken, found = self._loaded(x, what, source)
        elif type(x) is list or type(x) is dict:
            found = self._note(source, guards.Instance(type(x)))
            unread = Unread(partial(self._whole, x, what, source, found), partial(self._item, x, what, source, found))
            taken = (List if type(x) is list else Dict).from_outside(unread, what)
        elif type(x) in COLLECTIONS:
            found = self._note(source, guards.Instance(type(x)))
            below = source and self._below(found, Read.APART, None, source.name, source.changing)
            setting, plain = self._take(taken_apart(x), what, below)
            taken = collected.given(cast("Tracer", self.flow), type(x), setting, self.flow.read(plain), what)
        elif type(x) in GENERATORS:
            taken, found = Dice(type(x), real=x), self._note(source, guards.Instance(type(x)))
        elif users.is_known_by_parts(x):
            taken, found = x, self._note(source, guards.Instance(type(x)))
        elif isinstance(x, State):
            self.states.append(taken := states.opened(self.flow, x, self.states))
            found = self._note(source, Same(x))
        elif isinstance(x, Value):
            taken, found = Array(x, what), self._note(source, Same(x))
        else:
            for item in x if isinstance(x, tuple | frozenset) else ():
                self._take(item, what, None)
            self._note(source, _very(x))
            return x
        self._met[id(x)] = _Met(x, taken, x if found is None else found)
        return taken

    def _input(self, name: str, dtype: np.dtype[Any], shape: Iterable[int | None]) -> Value:
        return boundary.add_input(self.flow, name, self.names, TensorType(as_dtype(dtype), list(shape)))

    def _number(self, x: Any, source: _Source | None) -> Any:
        if source is not None and source.changing and fits_64_bits(x) and is_supported(np.asarray(x).dtype):
            self._note(source, guards.NumberInput(type(x), len(self.names)))
            return Scalar(self._input(source.name, np.asarray(x).dtype, ()), type(x) in NUMBERS)
        self._note(source, _very(x) if x == x else Same(x))  # `in` tells one NaN from another
        return x

    def _array(self, x: Any, what: str, source: _Source | None) -> tuple[Array, Found | None]:
        if type(x) is np.ndarray and is_mapped(x) and is_supported(x.dtype) and self._keeps(source):
            content = x if self.flow.allowance.may_read(x.nbytes) else self.flow.b.fixed(x)
            return self.flow.take_given(content, what, x), self._note(source, SameWeight.as_(x))
        if source is not None and is_supported((dtype := dtype_of(x)).newbyteorder("=")):
            if source.changing or not isinstance(x, np.ndarray) or not self.flow.allowance.may_read(x.nbytes):
                value, found = self._array_input(x, dtype, source)
                return self.flow.take_given(value, what, x, source.route), found
        array = host_array(x)
        assert array is not None
        if source is None:
            return Array(array, what), None
        found = self._note(source, guards.Content(guards.digest(array)))
        return self.flow.take_given(array, what, x, source.route), found

    def _array_input(self, x: Any, dtype: np.dtype[Any], source: _Source) -> tuple[Value, Found | None]:
        window = windows.window_of(x) if self.flow.allowance.limits.on_host and not source.changing else None
        if window is not None and self.copies and x.flags.writeable:
            window = None  # all that it is a part of would be copied
        if window is not None and (cut := windows.cut_of(window)) is not None:
            found = self._note(source, guards.WindowInput(window, len(self.names)))
            memory = self._input(source.name, dtype, [window.total])
            with self.flow.b.inside(self.flow.b.root):  # every later region must see it
                return windows.viewed(memory, window, cut), found
        shape = (None,) * x.ndim if source.changing else tuple(x.shape)
        found = self._note(source, guards.ArrayInput(dtype, shape, len(self.names)))
        return self._input(source.name, dtype, shape), found

    # Weights

    def _keeps(self, source: _Source | None) -> bool:
        """Whether the weight that `source` gives becomes the program's own."""
        return source is None or not self.flow.needs.weights_vary

    def _encoded(self, x: EncodedArray, source: _Source | None) -> tuple[Encoded, Found | None]:
        if source is None or self._keeps(source):
            found = self._note(source, SameWeight.as_(x))
            return encoded.constant(self.flow, partial(EncodedValue.of, self.flow.b, x), x), found
        found = self._note(source, guards.Instance(EncodedArray))
        for name in ("encoding", "exact", "transposed"):
            self._note(self._below(found, Read.ATTRIBUTE, name, source.name, False), Same(getattr(x, name)))
        expected = guards.ArrayInput(x.blocks.dtype, x.blocks.shape, len(self.names))
        self._note(self._below(found, Read.ATTRIBUTE, "blocks", source.name, False), expected)
        blocks = self._input(source.name, x.blocks.dtype, x.blocks.shape)
        return encoded.constant(self.flow, partial(EncodedValue, blocks, x.encoding, x.exact, x.transposed), x), found

    def _loaded(self, x: LoadedWeights, what: str, source: _Source | None) -> tuple[Loaded, Found | None]:
        """The mapping cannot change, so one guard covers all the weights that the program keeps."""
        below = tensors = None
        if source is None or self._keeps(source):
            found = self._note(source, SameWeight.as_(x))
        else:
            found = self._note(source, guards.Instance(LoadedWeights))
            below = self._below(found, Read.ATTRIBUTE, "_tensors", source.name, False)
            tensors = self._note(below, guards.Instance(dict))
        place = x._tensors, what, below, tensors
        taken = cast(
            Loaded, Loaded.from_outside(Unread(partial(self._whole, *place), partial(self._item, *place)), what)
        )
        taken.original = x
        return taken, found

    # Containers

    def _place_of(self, x: Any, key: Any, source: _Source | None, found: Found | None) -> _Source | None:
        label = key if type(x) is dict else None
        return source and self._below(found, Read.ITEM, key, f"{source.name}.{key}", source.changing, label)

    def _items(self, x: Any, what: str, source: _Source | None, found: Found | None) -> list[Any]:
        return [self._take(item, what, self._place_of(x, i, source, found)) for i, item in enumerate(x)]

    def _item(self, x: Any, what: str, source: _Source | None, found: Found | None, key: Any) -> Any:
        if type(x) is list and not (type(key) is int and -len(x) <= key < len(x)):
            return UNBOUND
        if (mark := (Unread, id(x), key)) not in self._reads:
            item = guards.fetch(Read.ITEM, x, key)
            self._reads[mark] = _Reading(x, self._take(item, what, self._place_of(x, key, source, found)))
        return UNBOUND if (taken := self._reads[mark].taken) is ABSENT else taken

    def _whole(self, x: Any, what: str, source: _Source | None, found: Found | None) -> Any:
        itself = source and source._replace(read=Read.ITSELF, owner=found, key=None)
        if itself is not None and (vectors := vectors_of(x)) is not None and not tables.may_know(self.flow, vectors):
            first = len(self.names)
            self._note(itself, guards.VectorInputs(vectors.layout, range(first, first + len(vectors.columns))))
            return tables.from_inputs(cast(Any, self.flow), itself.name, vectors, self.names, None)
        if type(x) is list:
            self._note(itself, guards.Length(list, len(x)))
            return Elements(self._item(x, what, source, found, i) for i in range(len(x)))
        if not is_plain(keys := tuple(x)):
            raise Refusal(f"{what}, has keys that are not numbers, strings or tuples")
        self._note(itself, guards.Keys(keys, identity(keys)))
        for key in keys:
            self.check_class(key)
        return {key: self._item(x, what, source, found, key) for key in keys}


_HEAP_TYPE = 1 << 9
"""The flag of a class whose members can be replaced."""


def _very(x: Any) -> Same | guards.Equal:
    """What only `x` meets, or an object that nothing tells from it."""
    if isinstance(x, MethodType | BuiltinMethodType) or identity(x) != id(x):
        return guards.Equal(x, identity(x))
    return Same(x)
