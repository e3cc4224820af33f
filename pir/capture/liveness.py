"""Which of a function's variables may still be read. The others need not pass through its branches and loops."""

from __future__ import annotations

import ast
from collections.abc import Sequence

Names = frozenset[str]


def _read(*nodes: ast.AST) -> Names:
    found = [n for node in nodes for n in ast.walk(node)]
    names = [n for n in found if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Store)]
    names += [n.target for n in found if isinstance(n, ast.AugAssign) and isinstance(n.target, ast.Name)]
    return frozenset(n.id for n in names)


def _bound(*targets: ast.expr) -> Names:
    found = [n for target in targets for n in getattr(target, "elts", [target])]
    return frozenset(n.id for n in found if isinstance(n, ast.Name))


def live_after(body: Sequence[ast.stmt]) -> dict[ast.stmt, Names]:
    """For each statement, the names that may be read after it, or after a `break` or a `continue` before it."""
    table: dict[ast.stmt, Names] = {}

    def before(statements: Sequence[ast.stmt], live: Names, jumps: Names) -> Names:
        for node in reversed(statements):
            table[node] = live | jumps
            if isinstance(node, ast.If):
                live = _read(node.test) | before(node.body, live, jumps) | before(node.orelse, live, jumps)
            elif isinstance(node, ast.With):
                live = _read(*node.items) | before(node.body, live, jumps)
            elif isinstance(node, ast.Match):
                tests = [part for case in node.cases for part in (case.pattern, case.guard) if part]
                live = live.union(_read(node.subject, *tests), *(before(c.body, live, jumps) for c in node.cases))
            elif isinstance(node, ast.Try):
                live = before(node.finalbody, live, jumps)
                handled = frozenset().union(*(before(n.body, live, jumps) | _read(n) for n in node.handlers))
                live = handled | before(node.body, before(node.orelse, live, jumps), jumps | handled)
            elif isinstance(node, ast.While | ast.For):
                live = before_loop(node, live | before(node.orelse, live, jumps))
            elif isinstance(node, ast.Break | ast.Continue):
                live = jumps
            elif isinstance(node, ast.AnnAssign) and node.value is not None:
                live = (live - _bound(node.target)) | _read(node.target, node.value)
            else:
                live = (live - _bound(*node.targets) if isinstance(node, ast.Assign) else live) | _read(node)
        return live

    def before_loop(node: ast.While | ast.For, head: Names) -> Names:
        head |= _read(node.test if isinstance(node, ast.While) else node.target)
        bound = _bound(node.target) if isinstance(node, ast.For) else frozenset()
        while not (more := before(node.body, head, head) - bound) <= head:  # the second round adds nothing
            head |= more
        return head | _read(node.iter) if isinstance(node, ast.For) else head

    before(body, frozenset(), frozenset())
    return table
