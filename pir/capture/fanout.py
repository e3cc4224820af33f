"""Foresees when helpers that call helpers come to too many copies. Each call is traced in its place."""

from __future__ import annotations

import ast
import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from pir.capture.flow import MOST_STEPS, Flow, TooLong
from pir.capture.source import Definition

_MAY_SKIP = (ast.If, ast.IfExp, ast.BoolOp, ast.For, ast.While, ast.Try, ast.Match, ast.Assert)
_RUNS_LATER = (ast.FunctionDef, ast.Lambda, ast.GeneratorExp, ast.ListComp, ast.SetComp, ast.DictComp)


@dataclass
class _Call:
    node: Definition
    name: str
    steps_left: int
    """At its start."""
    costs: dict[str, list[int]] = field(default_factory=dict)
    """The steps of each call that it has made, by the helper's name."""


class Fanout:
    def __init__(self, t: Flow) -> None:
        self._t = t
        self._open: list[_Call] = []

    @contextmanager
    def calling(self, node: Definition, name: str) -> Iterator[None]:
        self._open.append(call := _Call(node, name, self._t.steps_left))
        try:
            yield
        finally:
            self._open.pop()
        if self._open:
            costs = self._open[-1].costs.setdefault(name, [])
            costs.append(call.steps_left - self._t.steps_left)
            if len(costs) > 1:
                self._check(name, min(costs[-2:]))

    def _check(self, name: str, cost: int) -> None:
        """Refuses if the calls that are sure to come would pass the limit, were they like those just made."""
        if len({call.node for call in self._open}) < len(self._open):  # a recursion's calls get smaller
            return
        steps_left, to_come, repeating = self._t.steps_left, 0, []
        for call in reversed(self._open):
            is_open = call is not self._open[-1]
            left = _sure_calls(call.node)[name] - len(call.costs.get(name, ())) - is_open
            if left > 0:
                to_come += left * cost
                repeating.append(call.name)
            name, cost = call.name, call.steps_left - steps_left + to_come
        if len(repeating) > 1 and to_come > steps_left:
            raise TooLong(
                f"a helper is compiled anew for each call, and the calls under {repeating[-1]} would take more than "
                f"{MOST_STEPS:,} steps of tracing, which is the limit; make repeated calls in a loop"
            )


@functools.lru_cache(maxsize=1024)
def _sure_calls(node: Definition) -> Counter[str]:
    """How often the function calls each name on every path."""
    counts: Counter[str] = Counter()
    for statement in node.body if isinstance(node.body, list) else [node.body]:
        pending: list[ast.AST] = [statement]
        while pending:
            part = pending.pop()
            if isinstance(part, ast.Call) and isinstance(part.func, ast.Name):
                counts[part.func.id] += 1
            if not isinstance(part, _MAY_SKIP + _RUNS_LATER):
                pending += ast.iter_child_nodes(part)
        if any(isinstance(part, ast.Return) for part in ast.walk(statement)):
            break
    return counts
