"""Arrays that jit functions read and update, and that stay in their executables from call to call."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from pir.base import forks
from pir.errors import InputError, RunError, suggestion
from pir.executor.executable import Executable, last_commit, stream_out_of_turn
from pir.executor.runtime.foreign import refuse_mask
from pir.executor.runtime.replies import Answer, Items
from pir.executor.weights import UnknownWeightError

T = TypeVar("T")


class _Own:
    """An entry's array, which the State itself holds."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.stamp: Hashable = object()
        """Equal only as long as the elements are."""

    def fetch(self) -> np.ndarray:
        return self.array.view()


class _Held:
    """An entry that is a weight of an executable.

    It becomes one before a run, while the two are equal. So the run's own commit, which Ctrl-C cannot tear, is the State's.
    """

    def __init__(self, executable: Executable, weight: str, stamp: Hashable) -> None:
        self.executable, self.weight = executable, weight
        self._first_stamp, self._first_commit = stamp, last_commit(executable)

    @property
    def stamp(self) -> Hashable:
        commit = last_commit(self.executable)
        return self._first_stamp if commit is self._first_commit else commit

    def fetch(self) -> np.ndarray:
        array = self.executable.weights[self.weight]
        return array.copy() if isinstance(array, np.ndarray) else array.get()


Version = _Own | _Held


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
            self._types[key], self._versions[key] = (array.shape, array.dtype), _Own(array)
        self.after_fork()
        forks.watch(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._running = threading.Lock()
        """Held during a run. Only code that interrupts that, such as a signal handler, can have `_lock` and find it held."""
        self._assigned: Collection[str] = ()
        """The keys that this run assigns."""

    def _refuse_during_a_run(self, keys: Iterable[str]) -> None:
        for key in keys if self._running.locked() else ():
            if key in self._assigned:
                raise RunError(f"the entry {key!r} cannot be assigned here: this interrupts a run that assigns it")

    def __reduce__(self) -> tuple[Any, ...]:
        with self._lock:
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
            array = self._versions[key].fetch()
        array.flags.writeable = False
        return array if array.ndim else array[()]

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def update(self, arrays: Mapping[str, Any]) -> None:
        """Replaces several entries: all of them, or none if one does not fit."""
        versions = {key: _Own(self._fitted(key, value)) for key, value in arrays.items()}
        with self._lock:
            self._refuse_during_a_run(versions)
            self._versions.update(versions)

    def _fitted(self, key: str, value: Any) -> np.ndarray:
        array = np.empty(*self._shape_and_dtype(key))
        try:
            refuse_mask(value)
            np.copyto(array, value)
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"this does not fit the entry {key!r}: {error}") from None
        return array


def _own_array(key: str, x: Any) -> np.ndarray:
    try:
        refuse_mask(x)
    except ValueError as error:
        raise InputError(f"the entry {key!r} cannot be kept: {error}") from None
    with suppress(ValueError):
        if (array := np.array(x)).dtype.kind not in "OSUmM":
            return array
    raise InputError(f"the entry {key!r} is not an array of numbers; make a State for each dict")


class Tie:
    """An entry of a state, as a weight of one executable. `version` is the one that the weight starts as."""

    def __init__(self, state: State, key: str, weight: str, version: Version | None, assigned: bool = False) -> None:
        self.state, self.key, self.weight, self.assigned = state, key, weight, assigned
        self.stamp = version.stamp if version else None
        """That of the elements which the executable was last given."""

    @property
    def current(self) -> Version:
        return self.state._versions[self.key]

    def is_held_by(self, executable: Executable) -> bool:
        version = self.current
        return isinstance(version, _Held) and version.executable is executable


def _states_of(ties: Sequence[Tie]) -> list[State]:
    """In the order in which all threads lock them."""
    return sorted({tie.state for tie in ties}, key=id)


def _locking(states: Sequence[State], ties: Sequence[Tie], action: Callable[[], T]) -> T:
    """Each lock has a `with` statement of its own, which Ctrl-C cannot leave half done."""
    if not states:
        return action()
    state = states[0]
    assigned = [tie.key for tie in ties if tie.assigned and tie.state is state]
    with state._lock:
        if state._running.locked():
            state._refuse_during_a_run(assigned)
            return _locking(states[1:], ties, action)
        state._assigned = assigned
        with state._running:
            return _locking(states[1:], ties, action)


def _prepare(executable: Executable, ties: Sequence[Tie]) -> None:
    """Before a run: gives the executable what has changed elsewhere, and lets it hold what it will assign."""
    elsewhere = [tie for tie in ties if not tie.is_held_by(executable)]
    stale = [tie for tie in elsewhere if tie.stamp != tie.current.stamp]
    if stale:
        executable.weights.update({tie.weight: tie.state[tie.key] for tie in stale})
    for tie in elsewhere:
        tie.stamp = tie.current.stamp
        if tie.assigned:
            tie.state._versions[tie.key] = _Held(executable, tie.weight, tie.stamp)


def run_tied(executable: Executable, ties: Sequence[Tie], inputs: Mapping[str, Any]) -> list[Any]:
    def run() -> list[Any]:
        _prepare(executable, ties)
        return executable.run(inputs)

    return _locking(_states_of(ties), ties, run)


def stream_tied(
    executable: Executable,
    ties: Sequence[Tie],
    inputs: Mapping[str, Any],
) -> Items:
    """The run has read the state at its start, so it cannot go on once that has changed.

    That is also why it need not wait for its turn: of two that overlap, the one that ends later fails.
    """
    items = stream_out_of_turn(executable, inputs)
    return _watching(executable, ties, items) if ties else items


def _watching(executable: Executable, ties: Sequence[Tie], items: Items) -> Items:
    states = _states_of(ties)
    first_stamps: list[list[Hashable]] = []
    answer: list[Answer] = [None]

    def advance() -> Any:
        stamps = [tie.current.stamp for tie in ties]
        if not first_stamps:
            first_stamps.append(stamps)
        elif stamps != first_stamps[0]:
            raise RunError("a State that this generator uses has been changed between its items")
        _prepare(executable, ties)
        return items.send(answer.pop())

    try:
        while True:
            try:
                ready = [_locking(states, ties, advance)]
            except StopIteration as end:
                outputs: list[Any] = end.value
                return outputs
            answer.append((yield ready.pop()))  # no name here keeps the item or the reply
    finally:
        items.close()
