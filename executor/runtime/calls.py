"""The interpreter's calls. Each is a generator on a list, so that Python's own stack does not grow with their depth."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from pir.errors import RunError
from pir.executor.artifact import TOO_DEEP, Body, Branch, Invoke, Loop, Procedure, Record
from pir.executor.runtime.frame import Frame, Step
from pir.executor.runtime.interpreter import FAILURES, Interpreter, Observer, located

MOST_CALLS = 100_000
"""How deep calls may nest."""

Running: TypeAlias = "Iterator[tuple[Invoke, Running]]"
"""Code that is under way. It hands over each call that it makes, and goes on when that has ended."""
Caller = Callable[[Frame], Running]
"""An instruction that is a call or has one inside, bound to its slots."""


class Calls(Interpreter):
    def __init__(
        self, procedures: Sequence[Procedure], kernel: Callable[[Record], Step], observer: Observer | None
    ) -> None:
        super().__init__(kernel, observer)
        self._procedures = procedures
        self._bodies: list[Caller] = []
        self._bodies += [self._block(procedure.body) for procedure in procedures]

    def step(self, record: Invoke) -> Step:
        """For a call that stands in no function."""
        caller = self._invoke(record)

        def step(frame: Frame) -> None:
            stack = [caller(frame)]
            while stack:
                made = next(stack[-1], None)
                if made is None:
                    stack.pop()
                elif len(stack) > MOST_CALLS:
                    raise located(RunError(TOO_DEEP), made[0].label)
                else:
                    stack.append(made[1])

        return step

    def _invoke(self, call: Invoke) -> Caller:
        """All calls of a function use the same slots, so each puts back what it found in them."""
        procedure, bodies = self._procedures[call.procedure], self._bodies

        def run(frame: Frame) -> Running:
            arrays, owners = frame.arrays, frame.owners
            arguments = [(arrays[slot], owners[slot]) for slot in call.inputs]
            for _, owner in arguments:
                owner.count += 1
            frame.release(call.handed)
            found = [(slot, arrays[slot], owners[slot]) for slot in procedure.slots if owners[slot] is not None]
            for slot, _, _ in found:
                arrays[slot] = owners[slot] = None
            for slot, handle in zip(procedure.parameters, arguments, strict=True):
                arrays[slot], owners[slot] = handle
            yield call, bodies[call.procedure](frame)
            frame.move(procedure.results, call.outputs)
            for slot, array, owner in found:
                arrays[slot], owners[slot] = array, owner
            frame.release(call.releases)

        return run

    def _block(self, region: Body) -> Caller:
        rows = [
            (record.label, None, self._caller(record)) if _calls(record) else (record.label, self.bind(record), None)
            for record in region.instructions
        ]

        def run(frame: Frame) -> Running:
            frame.release(region.on_entry)
            for label, step, caller in rows:
                try:
                    frame.check_time()
                    if step:
                        step(frame)
                    elif caller:
                        yield from caller(frame)
                except FAILURES as error:
                    raise located(error, label) from None

        return run

    def _caller(self, record: Record) -> Caller:
        if isinstance(record, Invoke):
            return self._invoke(record)
        if isinstance(record, Branch):
            return self._calling_branch(record)
        assert isinstance(record, Loop)
        return self._calling_loop(record)

    def _calling_branch(self, branch: Branch) -> Caller:
        then, otherwise = self._block(branch.then), self._block(branch.otherwise)

        def run(frame: Frame) -> Running:
            yield from (then if frame.arrays[branch.inputs[0]].item() else otherwise)(frame)
            frame.release(branch.releases)

        return run

    def _calling_loop(self, loop: Loop) -> Caller:
        enter, body = self._move(loop.enter), self._block(loop.body)
        condition, *carried = loop.enter.outputs

        def run(frame: Frame) -> Running:
            enter(frame)
            while frame.take_condition(condition):
                yield from body(frame)
            frame.move(carried, loop.outputs)
            frame.release(loop.releases)

        return run


def _calls(record: Record) -> bool:
    if isinstance(record, Branch):
        return any(map(_calls, (*record.then.instructions, *record.otherwise.instructions)))
    if isinstance(record, Loop):
        return any(map(_calls, record.body.instructions))
    return isinstance(record, Invoke)
