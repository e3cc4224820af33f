"""What the caller of a stream sends back into it.

Inside pir, a stream is a generator that gives a `Question` where the program takes a reply, and is sent None or one
checked array for each of the reply's ports. A generator ends when it raises, so a `Stream` checks replies outside it.
"""

from __future__ import annotations

import functools
import threading
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from pir.base.items import nester
from pir.base.ports import Port
from pir.errors import InputError
from pir.executor.artifact import Reply
from pir.executor.runtime.boundary import as_array, check_shape
from pir.executor.runtime.device import Device
from pir.executor.runtime.memory import HOST

Answer = Sequence[np.ndarray] | None
Items = Generator[Any, Answer, list[Any]]
Asks = TypeVar("Asks")


class Question(NamedTuple):
    item: Any
    asks: Any
    """What the stream needs to check a reply."""


def item_maker(form: str, count: int, reply: Reply | None) -> Callable[[Sequence[Any]], Any]:
    """What makes an item of `count` tensors, or a `Question`."""
    nested = nester(form, count)
    if reply is None:
        return nested
    return lambda tensors: Question(nested(tensors), reply)


class Stream(Generator[Any, Any, Any], Generic[Asks]):
    """A generator that takes replies. One that does not fit is an error, and leaves the stream where it was."""

    def __init__(self, items: Generator[Any, Answer, Any]) -> None:
        self._items = items
        self._awaited: Asks | None = None
        self._is_started = False
        self._lock = threading.Lock()

    @abstractmethod
    def _reply(self, asks: Asks, value: Any) -> Any:
        """Checks a reply, and takes the next step with it."""

    def _step(self, answer: Answer) -> Any:
        self._awaited = None
        item = self._items.send(answer)
        if type(item) is not Question:
            return item
        self._awaited = item.asks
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
            return self._reply(self._awaited, value)

    def throw(self, *error: Any) -> Any:
        if self._lock.locked():
            raise ValueError("generator already executing")
        self._is_started, self._awaited = True, None
        return self._items.throw(*error)


class ProgramStream(Stream[Reply]):
    """It takes tensors, nested as the program says."""

    def __init__(self, items: Items, device: Device) -> None:
        super().__init__(items)
        self._device = device

    def _reply(self, asks: Reply, value: Any) -> Any:
        try:
            leaves = _leaves(_tree_of(asks.form, len(asks.ports)), value, "reply")
            arrays = [reply_array(leaf, port, self._device) for leaf, port in zip(leaves, asks.ports, strict=True)]
        except InputError as error:
            raise error.at(asks.place) from None
        return self._step(arrays)


def reply_array(value: Any, port: Port, device: Device) -> np.ndarray:
    """A part of a reply, checked as an input is, in the host's memory."""
    array = as_array(value, port, device, "the sent")
    check_shape(array.shape, port, {}, "the sent")
    host: np.ndarray = array if isinstance(array, np.ndarray) else device.copy(array, HOST)
    return host


@functools.lru_cache(256)
def _tree_of(form: str, count: int) -> Any:
    return nester(form, count)(range(count))


def _leaves(tree: Any, value: Any, name: str) -> Iterator[Any]:
    """The parts of `value` that stand where `tree` has numbers. `name` is for errors."""
    if type(tree) is int:
        yield value
    elif type(tree) is dict:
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
