"""Finding the syntax tree of a function, and the names that are local to it."""

from __future__ import annotations
import __future__

import ast
import dis
import inspect
import linecache
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from pir.capture.liveness import Names, live_after
from pir.capture.objects import Refusal

Definition = ast.FunctionDef | ast.Lambda
_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ClassDef)
_NAMING = {*dis.hasname, *dis.haslocal, *dis.hasfree}
_OPERATORS = ("BINARY_OP", "COMPARE_OP", "IS_OP", "CONTAINS_OP")


@lru_cache(256)
def definition(code: CodeType, file: str) -> tuple[Definition, list[str]]:
    """The tree that `code` was compiled from, and the lines of its file. Equal code may be in two files."""
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise Refusal(f"{code.co_name} is `async`, which pir.jit does not take")
    linecache.checkcache(file)
    lines = linecache.getlines(file)
    if file == "<string>" and sys.argv[:1] == ["-c"]:
        lines = sys.orig_argv[-len(sys.argv)].splitlines(keepends=True)
    found = [node for node in _candidates(lines, code) if _matches(node, code)]
    if len(found) > 1:  # lambdas on one line: the innermost one that covers all the instructions
        spans = [(line, start, end) for line, _, start, end in code.co_positions() if end]
        starts = [(line, start) for line, start, _ in spans]
        found = [node for node in found if (node.lineno, node.col_offset) <= min(starts, default=(0, 0))]
        found = sorted(found, key=lambda node: (node.lineno, node.col_offset))[-1:]
    if not found and (not lines or file == "<string>"):  # `eval` and `python -c` give their text that one name
        raise Refusal(
            f"pir.jit needs the source of {code.co_name}, and {file} has none; define it in a file or a notebook"
        )
    if not found:
        raise Refusal(
            f"the source of {code.co_name} in {file} is not what Python compiled; has the file changed since, "
            "or does it use a class's __private name?"
        )
    return found[0], lines


def _candidates(lines: list[str], code: CodeType) -> Iterator[Definition]:
    first = code.co_firstlineno
    try:
        tree = _parsed("".join(lines))
    except SyntaxError:  # a page of documentation, in which only the function's own lines are Python
        last = max((end or first for _, end, _, _ in code.co_positions()), default=first)
        head = "if 1:" if lines[first - 1 : first] and lines[first - 1][0].isspace() else ""
        try:
            tree = ast.parse(head + "\n" * (first - 1) + "".join(lines[first - 1 : last]))
        except SyntaxError:
            return
    for node in ast.walk(tree):
        if isinstance(node, Definition) and getattr(node, "name", "<lambda>") == code.co_name:
            if min(n.lineno for n in (node, *getattr(node, "decorator_list", ()))) == first:
                yield node


_parsed = lru_cache(4)(ast.parse)


def _matches(node: Definition, code: CodeType) -> bool:
    """Whether `node` compiles to the same names, constants and operators."""
    if any(name.startswith("@") for name in (*code.co_names, *code.co_varnames)):
        return True  # pytest has rewritten its asserts
    outer: Any = ast.parse(f"def outer({', '.join(code.co_freevars)}): pass")
    outer.body[0].body = [node if isinstance(node, ast.stmt) else ast.copy_location(ast.Expr(node), node)]
    if isinstance(node, ast.FunctionDef) and node.name not in code.co_freevars:
        outer.body[0].body.insert(0, ast.copy_location(ast.Global([node.name]), node))
    flags = code.co_flags & __future__.annotations.compiler_flag
    try:
        (wrapper,) = _inner(compile(outer, "", "exec", flags, dont_inherit=True))
    except SyntaxError:
        return False
    return _words(_inner(wrapper)[-1]) == _words(code)


def _inner(code: CodeType) -> list[CodeType]:
    return [item for item in code.co_consts if isinstance(item, CodeType)]


def _words(code: CodeType) -> list[Any]:
    words: list[Any] = []
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            words.append(_words(step.argval))
        elif step.opcode in _NAMING or step.opcode in dis.hasconst or step.opname in _OPERATORS:
            words.append(step.argval if isinstance(step.argval, frozenset) else repr(step.argval))
    return words


def _own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and those below them, but not what is inside another function or is a comprehension's variable."""
    for node in nodes:
        yield node
        if isinstance(node, ast.comprehension):
            yield from _own_nodes([node.iter, *node.ifs])
        elif not isinstance(node, _SCOPES):
            yield from _own_nodes(ast.iter_child_nodes(node))


class Scope(NamedTuple):
    """What a function's text says about it."""

    body: list[ast.stmt]
    local: Names
    globals: Names
    shared: Names
    """What the functions and the generator expressions inside it use, and so may read at any time."""
    live: dict[ast.stmt, Names]
    yields: bool


@lru_cache(1024)
def scope_of(node: Definition) -> Scope:
    body: list[ast.stmt]
    body = [ast.copy_location(ast.Return(node.body), node.body)] if isinstance(node, ast.Lambda) else node.body
    own = list(_own_nodes(body))
    bound = {n.id for n in own if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load)}
    bound |= {n.name for n in own if isinstance(n, ast.FunctionDef)}
    declared = {name for n in own if isinstance(n, ast.Global | ast.Nonlocal) for name in n.names}
    globals_ = frozenset(name for n in own if isinstance(n, ast.Global) for name in n.names)
    inner = [n for f in own if isinstance(f, (*_SCOPES, ast.GeneratorExp)) for n in ast.walk(f)]
    shared = frozenset(n.id for n in inner if isinstance(n, ast.Name))
    yields = any(isinstance(n, ast.Yield | ast.YieldFrom) for n in own)
    return Scope(body, frozenset(bound - declared), globals_, shared, live_after(body), yields)
