"""Runs statements in order, up to a jump.

A `break`, a `continue` or a `return` sets the frame's state. Where the data decides whether it is reached, the state is
one of several, and what follows goes into a branch for the runs that have not left.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any

from pir.capture.expressions import Expressions
from pir.capture.flow import Truth
from pir.capture.frames import RUNNING
from pir.capture.objects import (
    DEAD,
    Either,
)


class Blocks(Expressions):
    def _is(self, state: str) -> Truth:
        now = self.frame.state.content
        return next((flag for flag, x in now.options if x == state), False) if isinstance(now, Either) else now == state

    def _rule_out(self, state: str) -> None:
        if isinstance(now := self.frame.state.content, Either):
            self._become(now.where(lambda x: x != state))

    def _become(self, state: Any) -> None:
        self.set(self.frame.state, state)
        if state == RUNNING:
            self.set(self.frame.result, DEAD)
        for name, variable in self.frame.variables.items() if state == "return" else ():
            if name not in self.frame.shared:
                self.set(variable, DEAD)

    def _resume(self, state: str) -> None:
        """The runs in `state` go on from here."""
        if (stopped := self._is(state)) is False:
            return
        now, running = self.frame.state.content, self._is(RUNNING)
        others = [x for x in now.options if x[1] not in (state, RUNNING)] if isinstance(now, Either) else []
        if not others:
            return self._become(RUNNING)
        self._become(Either(((stopped if running is False else stopped | running, RUNNING), *others)))  # type: ignore[arg-type]

    def while_running(self, run: Callable[[], None]) -> None:
        def then() -> None:
            self._become(RUNNING)
            run()

        self.branch(self._is(RUNNING), then, lambda: self._rule_out(RUNNING))

    def leave(self, result: Any) -> None:
        self.set(self.frame.result, result)
        self._become("return")

    def block(self, statements: Sequence[ast.stmt]) -> None:
        for i, statement in enumerate(statements):
            if self.frame.state.content != RUNNING:
                self.while_running(functools.partial(self.block, statements[i:]))
                return self._forget(statements[-1])
            self.spend(1)
            self.visit(statement)
            self._forget(statement)

    def _forget(self, statement: ast.stmt) -> None:
        """Drops the variables that nothing reads after `statement`."""
        frame = self.frame
        for name in sorted(frame.variables.keys() - frame.live[statement] - frame.shared):
            if frame.variables[name].content is not DEAD:
                self.set(frame.variables[name], DEAD)
