"""The source of a model's own functions, found by way of the stack traces of its ops. It is only parsed."""

from __future__ import annotations

import ast
import linecache
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pir.formats.torch.document import Graph, Node, walk

_FRAME = re.compile(r'File "(.+)", line (\d{1,9}), in .+\n(.+)')
_LIBRARIES = ("torch", "transformers")
"""Their branches on small sizes are shortcuts to the same result, and `modes` knows what their layers do in evaluation."""


class Source(NamedTuple):
    """A function that is on a stack trace."""

    file: str
    code: ast.FunctionDef
    owner: str
    """The name of its class, or ""."""
    ops: list[tuple[int, Node]]
    """Those that it led to, each with the number of its line."""
    neighbours: list[ast.FunctionDef]
    """All the functions of the file."""

    def quote(self, test: ast.expr) -> str:
        return f"`{ast.unparse(test)}` at {self.file}:{test.lineno}"


def sources_of(graph: Graph) -> list[Source]:
    """Those that are at hand, and still have the lines that the export recorded."""
    frames: dict[str, list[tuple[int, str, Node]]] = {}
    for node in walk(graph):
        for file, number, text in _FRAME.findall(node.stack):
            frames.setdefault(file, []).append((int(number), text.strip(), node))
    return [source for file, found in frames.items() for source in _in_file(file, found)]


def _lines(file: str) -> list[str]:
    """Nothing, unless it is the model's own code, in a local file or a notebook's cell."""
    if file not in linecache.cache and not (file.endswith(".py") and file[:2].strip("/\\") and os.path.isfile(file)):
        return []
    packages = [folder.name for folder in Path(file).parents if os.path.isfile(folder / "__init__.py")]
    if packages and packages[-1] in _LIBRARIES:
        return []
    linecache.checkcache(file)
    return linecache.getlines(file)


def _in_file(file: str, frames: list[tuple[int, str, Node]]) -> Iterator[Source]:
    lines = _lines(file)
    try:
        with warnings.catch_warnings(action="ignore"):
            parts = list(ast.walk(ast.parse("".join(lines))))
    except (SyntaxError, ValueError, RecursionError):
        return
    functions = [x for x in parts if isinstance(x, ast.FunctionDef)]
    owners = {member: x.name for x in parts if isinstance(x, ast.ClassDef) for member in x.body}
    for code in functions:
        span = range(code.lineno, (code.end_lineno or 0) + 1)
        ops = [(number, op) for number, text, op in frames if number in span and lines[number - 1].strip() == text]
        if ops:
            yield Source(file, code, owners.get(code, ""), ops, functions)
