"""The table of the kinds of layouts."""

from __future__ import annotations

import ast
import functools
from typing import Any

from pir.weights.interleaved import Interleaved
from pir.weights.layout import Excerpt, Layout
from pir.weights.panels import Panels

KINDS: list[type[Layout]] = [
    Panels,
    Interleaved,
]


@functools.lru_cache(1024)
def parse_layout(text: str) -> Layout:
    """The inverse of `str`. Raises `ValueError` for any other text."""
    try:
        call: Any = ast.parse(text, mode="eval").body
        given = {item.arg: ast.literal_eval(item.value) for item in call.keywords}
        excerpt = Excerpt(*map(given.pop, Excerpt._fields))
        return {kind.kind: kind for kind in KINDS}[call.func.id](excerpt, **given)
    except (SyntaxError, AttributeError, KeyError, TypeError, ValueError):
        raise ValueError(f"{text[:200]!r} is not a layout that this release of pir knows") from None
