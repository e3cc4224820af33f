"""What the caller of a stream sends back into it.

Inside pir, a stream is a generator that gives a `Question` where the program takes a reply, and is sent None or one
checked array for each of the reply's ports. A generator ends when it raises, so a `Stream` checks replies outside it.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pir.base.items import nester
from pir.errors import InputError
from pir.executor.artifact import Reply
from pir.executor.runtime.boundary import as_array, check_shape
from pir.executor.runtime.device import Device
from pir.executor.runtime.memory import HOST

Answer = Sequence[np.ndarray] | None
Items = Generator[Any, Answer, list[Any]]


class Question(NamedTuple):
    item: Any
    reply: Reply


def item_maker(form: str, count: int, reply: Reply | None) -> Callable[[Sequence[Any]], Any]:
    """What makes an item of `count` tensors, or a `Question`."""
    nested = nester(form, count)
    if reply is None:
        return nested
    return lambda tensors: Question(nested(tensors), reply)


class Stream(Generator[Any, Any, Any]):
    """A generator that takes replies. One that does not fit is an error, and leaves the stream where it was."""

    def __init__(self, items: Generator[Any, Answer, Any]) -> None:
        self._items = items
        self._awaited: Reply | None = None
        self._is_started = False
        self._lock = threading.Lock()

    def _answer(self, reply: Reply, value: Any) -> Answer:
        raise NotImplementedError

    def _step(self, answer: Answer) -> Any:
        self._awaited = None
        item = self._items.send(answer)
        if type(item) is not Question:
            return item
        self._awaited = item.reply
        return item.item

    def send(self, value: Any, /) -> Any:
        if self._lock.locked():
            raise ValueError("generator already executing")
        with self._lock:
            if value is not None and not self._is_started:
                raise TypeError("can't send non-None value to a just-started generator")
            self._is_started = True
            if value is None or self._awaited is None:
                return self._step(None)
            return self._step(self._answer(self._awaited, value))

    def throw(self, *error: Any) -> Any:  # type: ignore[override]
        if self._lock.locked():
            raise ValueError("generator already executing")
        self._is_started, self._awaited = True, None
        return self._items.throw(*error)


class ProgramStream(Stream):
    """It takes tensors, nested as the program says. An object may stand for the dict of its fields."""

    def __init__(self, items: Items, device: Device) -> None:
        super().__init__(items)
        self._device = device

    def _answer(self, reply: Reply, value: Any) -> Answer:
        arrays = []
        try:
            leaves = _leaves(_tree_of(reply.form, len(reply.ports)), value, "reply")
            for (name, leaf), port in zip(leaves, reply.ports, strict=True):
                named = dataclasses.replace(port, name=name)
                array = as_array(leaf, named, self._device, "the sent")
                check_shape(array.shape, named, {}, "the sent")
                arrays.append(array if isinstance(array, np.ndarray) else self._device.copy(array, HOST))
        except InputError as error:
            raise error.at(reply.place) from None
        return arrays


@functools.lru_cache(256)
def _tree_of(form: str, count: int) -> Any:
    return nester(form, count)(range(count))


def _leaves(tree: Any, value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The parts of `value` that stand where `tree` has numbers, each with its name."""
    if type(tree) is int:
        yield name, value
    elif type(tree) is dict:
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if not isinstance(value, Mapping) or value.keys() != tree.keys():
            raise _misfit(name, value, f"a dict with the keys {list(tree)}")
        for key, part in tree.items():
            yield from _leaves(part, value[key], f"{name}.{key}")
    elif isinstance(tree, tuple | list):
        if not isinstance(value, tuple | list) or len(value) != len(tree):
            raise _misfit(name, value, f"a {type(tree).__name__} of {len(tree)}")
        for index, part in enumerate(tree):
            yield from _leaves(part, value[index], f"{name}.{index}")
    elif type(value) is not type(tree) or value != tree:
        raise _misfit(name, value, repr(tree))


def _misfit(name: str, value: Any, wanted: str) -> InputError:
    found = f"a {type(value).__name__}"
    if isinstance(value, tuple | list):
        found += f" of {len(value)}"
    elif isinstance(value, Mapping):
        found += f" with the keys {list(value)}"
    return InputError(f"the sent {name!r} is {found}, but the program takes {wanted}")
