"""Arrays that jit functions read and update, and that stay in their executables from call to call."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pir import forks
from pir.errors import InputError, RunError, suggestion
from pir.executor.weights import UnknownWeightError

if TYPE_CHECKING:
    from pir.executor.executable import Executable

Version = Callable[[], Any]
"""Fetches an array from wherever it is. Each change makes a new one."""


class State(Mapping[str, Any]):
    """Named arrays of fixed dtypes and shapes. Reading gives one that cannot be written; assigning copies.

    In a jit function they are the program's weights, named `prefix` and their key, and a run updates all or none.
    """

    def __init__(self, arrays: Mapping[str, Any], prefix: str = "") -> None:
        if not isinstance(arrays, Mapping) or not all(isinstance(name, str) for name in (prefix, *arrays)):
            raise InputError("State takes a dict of arrays or numbers whose keys are strings, and a string as prefix")
        self.prefix = prefix
        self._versions: dict[str, Version] = {}
        self._types: dict[str, tuple[tuple[int, ...], np.dtype[Any]]] = {}
        for key, x in arrays.items():
            array = _own_array(key, x)
            self._types[key], self._versions[key] = (array.shape, array.dtype), array.view
        self.after_fork()
        forks.watch(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return State, (dict(self), self.prefix)

    def __repr__(self) -> str:
        return f"<pir.State of {list(self)}>"

    def __iter__(self) -> Iterator[str]:
        return iter(self._types)

    def __len__(self) -> int:
        return len(self._types)

    def __contains__(self, key: object) -> bool:
        return key in self._types

    __eq__, __hash__ = object.__eq__, object.__hash__

    def _shape_and_dtype(self, key: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
        if key not in self._types:
            raise UnknownWeightError(f"this State has no entry {key!r}{suggestion(str(key), self)}")
        return self._types[key]

    def __getitem__(self, key: str) -> Any:
        self._shape_and_dtype(key)
        with self._lock:
            array = self._versions[key]()
        array = array if isinstance(array, np.ndarray) else array.get()
        array.flags.writeable = False
        return array if array.ndim else array[()]

    def __setitem__(self, key: str, value: Any) -> None:
        array = np.empty(*self._shape_and_dtype(key))
        try:
            np.copyto(array, value)
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"this does not fit the entry {key!r}: {error}") from None
        with self._lock:
            self._versions[key] = array.view

    def update(self, arrays: Mapping[str, Any]) -> None:
        for key, value in arrays.items():
            self[key] = value


def _own_array(key: str, x: Any) -> np.ndarray:
    with suppress(ValueError):
        if (array := np.array(x)).dtype.kind not in "OSUcmM":
            return array
    raise InputError(f"the entry {key!r} is not an array of real numbers; make a State for each dict")


@dataclass
class Tie:
    """An entry of a state, as a weight of one executable."""

    state: State
    key: str
    weight: str
    version: Version | None
    """The one that the executable has."""
    assigned: bool = False


@contextmanager
def _locked(ties: Sequence[Tie]) -> Iterator[None]:
    with ExitStack() as stack:
        for state in sorted({tie.state for tie in ties}, key=id):
            stack.enter_context(state._lock)
        yield


def _refresh(executable: Executable, ties: Sequence[Tie]) -> None:
    """Before a run: gives the executable what has changed elsewhere."""
    if stale := [tie for tie in ties if tie.version is not tie.state._versions[tie.key]]:
        executable.weights.update({tie.weight: tie.state[tie.key] for tie in stale})
        for tie in stale:
            tie.version = tie.state._versions[tie.key]


def _adopt(executable: Executable, ties: Sequence[Tie]) -> None:
    """After a run: what it has assigned is now the state, and stays where it is."""
    for tie in ties:
        if tie.assigned:
            tie.version = tie.state._versions[tie.key] = functools.partial(_fetch, executable, tie.weight)


def _fetch(executable: Executable, weight: str) -> Any:
    return executable.weights[weight].copy()


def run_tied(executable: Executable, ties: Sequence[Tie], inputs: Mapping[str, Any]) -> list[Any]:
    if not ties:
        return executable.run(inputs)
    with _locked(ties):
        _refresh(executable, ties)
        outputs = executable.run(inputs)
        _adopt(executable, ties)
        return outputs


def stream_tied(
    executable: Executable, ties: Sequence[Tie], inputs: Mapping[str, Any], unpack: Callable[[Any], Any]
) -> Generator[Any, None, list[Any]]:
    """The run has read the state at its start, so it cannot go on once that has changed."""
    with _locked(ties):
        _refresh(executable, ties)
        versions = [tie.version for tie in ties]
    with closing(executable.stream(inputs)) as items:
        while True:
            with _locked(ties):
                if any(tie.state._versions[tie.key] is not seen for tie, seen in zip(ties, versions, strict=True)):
                    raise RunError("a State that this generator uses has been changed between its items")
                try:
                    ready = [unpack(next(items))]
                except StopIteration as end:
                    _adopt(executable, ties)
                    return end.value
            yield ready.pop()  # no name here keeps the item
