"""How the tensors of a streamed item are nested.

A *form* is a Python literal of tuples, lists, dicts, strings and None, in which each integer is the number of a tensor:
`(0, {'loss': 1})`. The empty form stands for one tensor alone, or for a tuple of any other count.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pir.errors import VerifyError

MOST_DEPTH = 32


def _mapped(function: Callable[[Any], Any], tree: Any, depth: int = 0) -> Any:
    if depth > MOST_DEPTH:
        raise VerifyError(f"the item is nested more than {MOST_DEPTH} deep, which is the limit")
    if isinstance(tree, Mapping):
        for key in tree:
            if type(key) not in (str, int, bool):
                raise VerifyError(f"the keys of an item must be strings or integers, not {key!r}")
        return {key: _mapped(function, part, depth + 1) for key, part in tree.items()}
    if isinstance(tree, tuple | list):
        parts = [_mapped(function, part, depth + 1) for part in tree]
        return tuple(parts) if isinstance(tree, tuple) else parts
    return tree if tree is None or type(tree) is str else function(tree)


def _plain(count: int) -> Any:
    return 0 if count == 1 else tuple(range(count))


def flattened(item: Any) -> tuple[list[Any], str]:
    """The tensors of an item, and its form."""
    tensors: list[Any] = []

    def number(tensor: Any) -> int:
        tensors.append(tensor)
        return len(tensors) - 1

    tree = _mapped(number, item)
    return tensors, "" if tree == _plain(len(tensors)) else repr(tree)


def nester(form: str, count: int) -> Callable[[Sequence[Any]], Any]:
    """What makes an item of `count` tensors."""
    try:
        tree = ast.literal_eval(form) if form else _plain(count)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        raise VerifyError(f"its form must be a Python literal, such as (0, [1, 2]), not {form[:80]!r}") from None
    numbers = flattened(tree)[0]
    if any(type(number) is not int for number in numbers) or numbers != list(range(count)):
        raise VerifyError(f"its form must number the {count} operands in order from 0, but is {form[:80]!r}")
    if not form:
        return operator.itemgetter(0) if count == 1 else tuple
    return _maker(tree)


def part_names(form: str, count: int, name: str) -> list[str]:
    """For each tensor, `name` and the path to it, as in `reply.1.ids`."""

    def names(tree: Any, path: str) -> list[str]:
        if isinstance(tree, dict | tuple | list):
            parts = tree.items() if isinstance(tree, dict) else enumerate(tree)
            return [found for key, part in parts for found in names(part, f"{path}.{key}")]
        return [path] if type(tree) is int else []

    return names(nester(form, count)(range(count)), name)


def _maker(tree: Any) -> Callable[[Sequence[Any]], Any]:
    if type(tree) is int:
        return operator.itemgetter(tree)
    if isinstance(tree, dict):
        entries = [(key, _maker(part)) for key, part in tree.items()]
        return lambda tensors: {key: make(tensors) for key, make in entries}
    if isinstance(tree, tuple | list):
        kind, makers = type(tree), [*map(_maker, tree)]
        return lambda tensors: kind([make(tensors) for make in makers])
    return lambda tensors: tree
