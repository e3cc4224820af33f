"""Binds an instruction list to steps, and runs them. All decisions that need no run are made here, once."""

from __future__ import annotations

from collections.abc import Callable

from pir.base.raising import classified, is_mixed
from pir.errors import MemoryLimitError, PirError, RunError, VerifyError
from pir.executor.artifact import Body, Branch, Label, Loop, Move, Record
from pir.executor.runtime.frame import Frame, Step

Observer = Callable[[Record, Step], Step]
"""Wraps each step as it is bound."""
FAILURES = (PirError, MemoryError)


def located(error: PirError | MemoryError, label: Label) -> PirError:
    """The error, with the op and the place of the instruction that it came from, unless it has a place already."""
    if not isinstance(error, PirError):
        return MemoryLimitError(f"{label.op}: out of memory", label.place)
    if error.place or is_mixed(error):
        return error
    message = f"{label.op}: {error.message}"
    if isinstance(error, VerifyError) or type(error) is RunError:
        return classified(error.message, message, label.place)
    return type(error)(message, label.place)


class Interpreter:
    """It knows control flow. `kernel` gives the step of any other instruction."""

    def __init__(self, kernel: Callable[[Record], Step], observer: Observer | None) -> None:
        self.kernel, self.observer = kernel, observer

    def block(self, region: Body) -> Step:
        on_entry, bound = region.on_entry, [self.bind(record) for record in region.instructions]
        labels = {step: record.label for step, record in zip(bound, region.instructions, strict=True)}

        def run(frame: Frame) -> None:
            if on_entry:
                frame.release(on_entry)
            try:
                if frame.deadline is None:
                    for step in bound:
                        step(frame)
                else:
                    for step in bound:
                        frame.check_time()
                        step(frame)
            except FAILURES as error:
                raise located(error, labels[step]) from error.__cause__

        return run

    def bind(self, record: Record) -> Step:
        if isinstance(record, Move):
            step = self._move(record)
        elif isinstance(record, Branch):
            step = self._branch(record)
        elif isinstance(record, Loop):
            step = self._loop(record)
        else:
            step = self.kernel(record)
        return self.observer(record, step) if self.observer else step

    def _move(self, move: Move) -> Step:
        sources, targets, releases = move.inputs, move.outputs, move.releases

        def step(frame: Frame) -> None:
            arrays, owners = frame.arrays, frame.owners
            handles = [(arrays[slot], owners[slot]) for slot in sources]  # read all first: the targets may be sources
            for _, owner in handles:
                owner.count += 1
            frame.release(releases)
            for slot, (array, owner) in zip(targets, handles, strict=True):
                arrays[slot], owners[slot] = array, owner

        return step

    def _branch(self, branch: Branch) -> Step:
        condition, releases = branch.inputs[0], branch.releases
        then, otherwise = self.block(branch.then), self.block(branch.otherwise)

        def step(frame: Frame) -> None:
            (then if frame.arrays[condition].item() else otherwise)(frame)
            frame.release(releases)

        return step

    def _loop(self, loop: Loop) -> Step:
        enter, body, releases = self._move(loop.enter), self.block(loop.body), loop.releases
        condition, *carried = loop.enter.outputs

        def step(frame: Frame) -> None:
            if loop.shortcut and loop.shortcut(frame):
                return
            enter(frame)
            while frame.take_condition(condition):
                body(frame)
            frame.move(carried, loop.outputs)
            frame.release(releases)

        return step
