"""Finding the syntax tree of a function. A text counts only if it compiles to the code that Python runs."""

from __future__ import annotations
import __future__

import ast
import copy
import dis
import inspect
import itertools
import linecache
import sys
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from pir.capture.objects import Refusal

Definition = ast.FunctionDef | ast.Lambda
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_IDLE = ("NOP", "PUSH_NULL", "EXTENDED_ARG", "NOT_TAKEN")
_SYNONYMS = {"LOAD_METHOD": "LOAD_ATTR"}
"""Python spells a call of `np.sum` in two ways, by whether the text around the function imports `np`."""
_KINDS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR
_NAME_FIELDS: dict[type, str] = {ast.Attribute: "attr", ast.Name: "id", ast.arg: "arg"}
_MAGICS = ("run_cell_magic", "run_line_magic")


def definition(function: FunctionType) -> tuple[Definition, list[str]]:
    """The tree that `function` was compiled from, and the lines of its file."""
    code = function.__code__
    linecache.lazycache(code.co_filename, function.__globals__)  # its loader may have it, as that of a zip does
    loader = function.__globals__.get("__loader__")
    return _definition(code, code.co_filename, getattr(loader, "config", None) if _is_rewritten(code) else None)


@lru_cache(256)
def _definition(code: CodeType, file: str, pytest_config: Any) -> tuple[Definition, list[str]]:
    """Equal code may be in two files."""
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise Refusal(f"{code.co_name} is `async`, which pir.jit does not take")
    wanted, has_text = _outline(code), False
    for lines in _texts(code, file):
        has_text = has_text or bool(lines)
        for node in (_mangled(candidate, code.co_qualname) for candidate in _candidates(lines, code)):
            twin = _compiled(node, code, lines, pytest_config)
            if twin is not None and _outline(twin) == wanted:
                return node, lines
    if not has_text or file == "<string>":  # `eval` and `python -c` give their text that one name
        raise Refusal(
            f"pir.jit needs the source of {code.co_name}, and {file} has none; define it in a file or a notebook"
        )
    raise Refusal(f"the source of {code.co_name} in {file} is not what Python compiled; has the file changed since?")


def _texts(code: CodeType, file: str) -> Iterator[list[str]]:
    """The places where Python may have kept the source."""
    yield linecache.getlines(file)
    linecache.checkcache(file)
    yield linecache.getlines(file)
    if hasattr(linecache, "_getlines_from_code"):  # the prompt, from Python 3.13 on
        yield linecache._getlines_from_code(code)
    if file == "<string>" and sys.argv[:1] == ["-c"]:
        yield sys.orig_argv[-len(sys.argv)].splitlines(keepends=True)
    elif file.startswith(("<timed ", "<magic-")):
        for entry in reversed(list(linecache.cache.values())):
            if len(entry) == 4:
                yield from _under_magics("".join(entry[2]))


def _under_magics(cell: str) -> Iterator[list[str]]:
    """IPython keeps a `%%time` cell only as a call, whose last argument is the text."""
    if not any(name in cell for name in _MAGICS):
        return
    try:
        tree = ast.parse(cell)
    except SyntaxError:
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _MAGICS and node.args:
            if isinstance(text := getattr(node.args[-1], "value", None), str):
                shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
                python = text if shell is None else shell.transform_cell(text)
                yield python.splitlines(keepends=True)
                if python != cell:
                    yield from _under_magics(python)


def _candidates(lines: list[str], code: CodeType) -> list[Definition]:
    """The definitions of that name, nearest first: an edit may have moved the function."""
    first = code.co_firstlineno
    try:
        tree = _parsed("".join(lines))
    except SyntaxError:  # a page of documentation, in which only the function's own lines are Python
        last = max((end or first for _, end, _, _ in code.co_positions()), default=first)
        head = "if 1:" if lines[first - 1 : first] and lines[first - 1][0].isspace() else ""
        try:
            tree = ast.parse(head + "\n" * (first - 1) + "".join(lines[first - 1 : last]))
        except SyntaxError:
            return []
    found = [n for n in ast.walk(tree) if isinstance(n, Definition) and getattr(n, "name", "<lambda>") == code.co_name]
    return sorted(
        found, key=lambda node: abs(min(n.lineno for n in (node, *getattr(node, "decorator_list", ()))) - first)
    )


_parsed = lru_cache(4)(ast.parse)


def _mangled(node: Definition, qualified_name: str) -> Definition:
    """Inside a class `Layer`, Python reads `__w` as `_Layer__w`."""
    scopes = qualified_name.split(".")
    classes = [name for name, inner in itertools.pairwise(scopes) if inner != "<locals>" and name.isidentifier()]
    if not classes or not (owner := classes[-1].lstrip("_")):
        return node
    node = copy.deepcopy(node)
    for part in ast.walk(node):
        field = _NAME_FIELDS.get(type(part))
        if field and (name := getattr(part, field)).startswith("__") and not name.endswith("__"):
            setattr(part, field, f"_{owner}{name}")
    return node


def _is_rewritten(code: CodeType) -> bool:
    """Whether pytest has rewritten its asserts."""
    return any(name.startswith("@py") for name in code.co_names) or any(map(_is_rewritten, _inner(code)))


def _compiled(node: Definition, code: CodeType, lines: list[str], pytest_config: Any) -> CodeType | None:
    """What `node` compiles to, in a scope that has the free variables of `code`."""
    own: Any = copy.deepcopy(node)
    own.decorator_list, own.type_params = [], []
    outer: Any = ast.parse(f"def outer({', '.join(code.co_freevars)}): pass")
    outer.body[0].body = [own if isinstance(own, ast.stmt) else ast.copy_location(ast.Expr(own), own)]
    if isinstance(own, ast.FunctionDef) and own.name not in code.co_freevars:
        outer.body[0].body.insert(0, ast.copy_location(ast.Global([own.name]), own))
    flags = code.co_flags & __future__.annotations.compiler_flag
    try:
        with warnings.catch_warnings(action="ignore"):  # Python has given them once
            if _is_rewritten(code) and (pytest := sys.modules.get("_pytest.assertion.rewrite")) is not None:
                pytest.rewrite_asserts(outer, "".join(lines).encode(), code.co_filename, pytest_config)
            (wrapper,) = _inner(compile(outer, "", "exec", flags, dont_inherit=True))
    except SyntaxError:
        return None
    return [inner for inner in _inner(wrapper) if inner.co_name == code.co_name][-1]


def _inner(code: CodeType) -> list[CodeType]:
    return [item for item in code.co_consts if isinstance(item, CodeType)]


def _outline(code: CodeType) -> list[Any]:
    """The parameters, and every instruction with its argument. A jump names its target by position."""
    steps: list[dis.Instruction] = []
    positions = {}
    for step in dis.get_instructions(code):
        positions[step.offset] = len(steps)
        if step.opname not in _IDLE:
            steps.append(step)
    count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & _KINDS & ~inspect.CO_GENERATOR).bit_count()
    outline: list[Any] = [code.co_varnames[:count], code.co_argcount, code.co_posonlyargcount, code.co_flags & _KINDS]
    for step in steps:
        if step.opcode in _JUMPS:
            argument = positions[step.argval]
        elif step.opcode in dis.hasconst and step.arg is not None:
            argument = _constant(code.co_consts[step.arg])
        else:
            argument = step.argval
        outline.append((_SYNONYMS.get(step.opname, step.opname).replace("_BORROW", ""), argument))
    return outline


def _constant(x: Any) -> Any:
    if isinstance(x, CodeType):
        return _outline(x)
    return sorted(map(repr, x)) if isinstance(x, frozenset) else repr(x)
