"""The generator that a jit function gives: it makes items of its program's, and checks what it is sent.

A program is compiled for the types of its replies, which may be guesses. Sent another type, a stream has the function
compiled for that, and runs the new program up to the same `yield`, on the inputs and the replies that it has kept.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pir.base import callbacks
from pir.base.items import flattened
from pir.calls.state import run_tied, stream_tied
from pir.capture import reply_types, results
from pir.capture.reply_types import ReplyType, Site
from pir.errors import InputError, PirError, Place, RunError
from pir.executor.executable import own_inputs, parts_of
from pir.executor.runtime.device import Device
from pir.executor.runtime.memory import HOST
from pir.executor.runtime.replies import Answer, Question, Stream

if TYPE_CHECKING:
    from pir.capture.compilations import Compilation

UNLABELLED = ""
"""The items of a generator's first `yield` come without a label."""
MOST_REPLIES, MOST_REPLY_BYTES = 32, 1 << 20
"""A stream can change its program until it has been sent more than this."""
_OF_MISFITS = TypeError, AttributeError, IndexError
Types = Mapping[Place, tuple[ReplyType, ...]]


class Served(NamedTuple):
    """A compilation for a call, and its inputs. The first `arguments` of those come from the call's arguments."""

    compiled: Compilation
    feed: dict[str, Any]
    arguments: int
    on_host: bool

    def inputs(self) -> dict[str, Any]:
        """Copies, but for the read-only arrays from outside."""
        outside = {name: self.feed[name] for name in self.compiled.names[self.arguments :]}
        lent = {name for name, x in outside.items() if isinstance(x, np.ndarray) and not x.flags.writeable}
        return own_inputs(self.compiled.executable, self.feed, lent)


def streamed(served: Served, inputs: dict[str, Any] | None = None) -> Generator[Any, Answer, Any]:
    """The function's items, each in a `Question` if its `yield` takes a reply."""
    compiled = served.compiled
    yields = compiled.yields
    assert yields is not None
    if not compiled.executable.streams:  # no run reaches a yield
        return results.built(compiled.result, run_tied(compiled.executable, compiled.ties, served.feed))
    finish = results.item_maker(yields[UNLABELLED][0], served.on_host) if UNLABELLED in yields else None

    def made(item: Any) -> Any:
        if type(item) is Question:
            item = item.item
        if type(item) is list:
            kind, place = yields[item[0]]
            item = results.built(kind, item[1:])
        else:
            place = yields[UNLABELLED][1]
            item = item if finish is None else finish(item)
        return item if place is None else Question(item, compiled.sites[place])

    answer: list[Answer] = [None]
    with closing(stream_tied(compiled.executable, compiled.ties, inputs or served.inputs())) as items:
        while True:
            try:
                ready = [items.send(answer.pop())]
            except StopIteration as end:
                return results.built(compiled.result, end.value)
            answer.append((yield made(ready.pop())))  # no name here keeps the item or the reply


class _Sent(NamedTuple):
    step: int
    place: Place
    option: ReplyType
    arrays: list[np.ndarray]


@dataclass
class _History:
    """What it takes to bring another program to where the stream is."""

    served: Served
    inputs: dict[str, Any]
    stamps: list[Any]
    steps: int = 0
    replies: list[_Sent] = field(default_factory=list)


class JitStream(Stream[Site]):
    """`serve` finds the compilation for the call, with these types of replies or with any. `forget` drops one."""

    def __init__(
        self, serve: Callable[[Types | None], Served], forget: Callable[[Compilation], None], device: Device
    ) -> None:
        self._serve, self._forget, self._device = serve, forget, device
        self._start: list[_History] = []
        """Filled by the first step, and emptied when the stream can no longer change its program."""
        super().__init__(_started(serve, self._start))

    def _step(self, answer: Answer) -> Any:
        try:
            item = super()._step(answer)
        except BaseException:
            self._start.clear()
            raise
        for history in self._start:
            history.steps += 1
        return item

    def throw(self, *error: Any) -> Any:
        try:
            return super().throw(*error)
        finally:
            self._start.clear()

    def _reply(self, site: Site, value: Any) -> Any:
        try:
            match = _match(site, value, self._device)
            if match is None:
                return self._change_program(site, value)
        except InputError as error:
            raise error.at(site.place) from None
        self._note(site, *match)
        return self._step(_answer(site, *match))

    def _note(self, site: Site, option: ReplyType, arrays: list[np.ndarray]) -> None:
        for history in self._start:
            size = sum(x.nbytes for kept in (arrays, *(sent.arrays for sent in history.replies)) for x in kept)
            if len(history.replies) == MOST_REPLIES or size > MOST_REPLY_BYTES:
                self._start.clear()
            else:
                history.replies.append(_Sent(history.steps, site.place, option, [x.copy() for x in arrays]))

    def _change_program(self, site: Site, value: Any) -> Any:
        found = reply_types.type_of(value)
        taken = reply_types.spelled_union(site.options)
        problem = f"the reply has the type {reply_types.spelled(found)}, but this yield takes {taken}"
        if not site.admits(found):
            raise InputError(problem)
        obstacle = self._find_obstacle()
        if obstacle:
            advice = reply_types.advice_to_declare((found, *site.options))
            raise InputError(f"{problem}, and the stream cannot be compiled again, because {obstacle}; {advice}")
        (history,) = self._start
        old = history.served.compiled
        types = {place: other.options for place, other in old.sites.items()}
        types[site.place] = (*dict.fromkeys(x.option for x in history.replies if x.place == site.place), found)
        try:
            served = self._serve(types)
        except PirError as error:
            raise InputError(f"{problem}, and the function cannot be compiled for it:\n{error}") from None
        inputs = served.inputs() | {name: history.inputs[name] for name in old.names[: served.arguments]}
        items = streamed(served, inputs)
        _replay(items, history, served.compiled)
        site = served.compiled.sites[site.place]
        match = _match(site, value, self._device)
        assert match is not None
        before, self._items = (self._items, self._awaited), items
        self._start[:] = [_History(served, inputs, history.stamps, history.steps, [*history.replies])]
        self._note(site, *match)
        try:
            return self._step(_answer(site, *match))
        except RunError as error:
            if isinstance(error, _OF_MISFITS) or type(error) is RunError:  # the function has no use for this type
                self._items, self._awaited = before
                self._start[:], before = [history], (items, None)
                self._forget(served.compiled)
            raise
        finally:
            before[0].close()

    def _find_obstacle(self) -> str:
        """Why the stream cannot run again from its start, if it cannot."""
        if not self._start:
            return f"it has had more than {MOST_REPLIES} replies or {MOST_REPLY_BYTES >> 20} MiB of them"
        (history,) = self._start
        old = history.served.compiled
        compiled = parts_of(old.executable)[0]
        for callback in compiled.source.callbacks:
            if callback.again is callbacks.Again.REFUSED:
                return f"that would repeat the use of {callback.name} on line {callback.place.line}"
        now = self._serve({place: site.options for place, site in old.sites.items()})
        is_same = now.compiled is old and [tie.current.stamp for tie in old.ties] == history.stamps
        if is_same:
            inputs = now.inputs()
            pairs = ((inputs[name], history.inputs[name]) for name in old.names[now.arguments :])
            host = compiled.device.copy
            is_same = all(x is y or _are_equal(host(x, HOST), host(y, HOST)) for x, y in pairs)
        return "" if is_same else "something that it reads has changed since its start"


def _are_equal(x: np.ndarray, y: np.ndarray) -> bool:
    return x.shape == y.shape and x.tobytes() == y.tobytes()


def _started(serve: Callable[[Types | None], Served], start: list[_History]) -> Generator[Any, Any, Any]:
    served = serve(None)
    if not any(site.is_open for site in served.compiled.sites.values()):
        return (yield from streamed(served))
    inputs = served.inputs()
    start.append(_History(served, inputs, [tie.current.stamp for tie in served.compiled.ties]))
    return (yield from streamed(served, inputs))


def _match(site: Site, value: Any, device: Device) -> tuple[ReplyType, list[np.ndarray]] | None:
    """The option that takes `value`, and its arrays. A declared type also takes what converts to it."""
    for converts in (False,) if site.declared is None else (False, True):
        for option in site.options:
            arrays = reply_types.arrays_of(option, value, device, converts)
            if arrays is not None:
                return option, arrays
    return None


def _answer(site: Site, option: ReplyType, arrays: list[np.ndarray]) -> Answer:
    if not site.is_tagged:
        return arrays
    answer = [np.array(site.options.index(option), np.int64)]
    for other in site.options:
        answer += arrays if other == option else flattened(reply_types.example_of(other))[0]
    return answer


def _replay(items: Generator[Any, Answer, Any], history: _History, compiled: Compilation) -> None:
    answers = {x.step: _answer(compiled.sites[x.place], x.option, x.arrays) for x in history.replies}
    with callbacks.muted():
        for step in range(history.steps):
            items.send(answers.get(step))
