"""The names that are local to a function."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from pir.capture.liveness import Names, live_after
from pir.capture.source import Definition

_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ClassDef)


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and those below them, but not what is inside another function or is a comprehension's variable."""
    for node in nodes:
        yield node
        if isinstance(node, ast.comprehension):
            yield from own_nodes([node.iter, *node.ifs])
        elif not isinstance(node, _SCOPES):
            yield from own_nodes(ast.iter_child_nodes(node))


def bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def captured_name(node: ast.AST) -> str | None:
    """That which a part of a pattern binds."""
    if isinstance(node, ast.MatchMapping):
        return node.rest
    return node.name if isinstance(node, ast.MatchAs | ast.MatchStar) else None


class Scope(NamedTuple):
    """What a function's text says about it."""

    body: list[ast.stmt]
    local: Names
    globals: Names
    shared: Names
    """What the functions and the generator expressions inside it use, and so may read at any time."""
    live: dict[ast.stmt, Names]
    yields: bool
    first: str | None
    """The name of the first parameter, if the function may call `super()`."""


@lru_cache(1024)
def scope_of(node: Definition) -> Scope:
    body: list[ast.stmt]
    body = [ast.copy_location(ast.Return(node.body), node.body)] if isinstance(node, ast.Lambda) else node.body
    own = list(own_nodes(body))
    bound = {n.id for n in own if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load)}
    bound |= {n.name for n in own if isinstance(n, ast.FunctionDef)}
    bound |= {bound_name(n) for n in own if isinstance(n, ast.alias)}
    bound |= set(filter(None, map(captured_name, own)))
    declared = {name for n in own if isinstance(n, ast.Global | ast.Nonlocal) for name in n.names}
    globals_ = frozenset(name for n in own if isinstance(n, ast.Global) for name in n.names)
    inner = [n for f in own if isinstance(f, (*_SCOPES, ast.GeneratorExp)) for n in ast.walk(f)]
    shared = frozenset(n.id for n in inner if isinstance(n, ast.Name))
    parameters = [*node.args.posonlyargs, *node.args.args]
    first = None
    if parameters and any(isinstance(n, ast.Name) and n.id == "super" for n in own):
        first = parameters[0].arg
        shared |= {first}
    yields = any(isinstance(n, ast.Yield | ast.YieldFrom) for n in own)
    return Scope(body, frozenset(bound - declared), globals_, shared, live_after(body), yields, first)
