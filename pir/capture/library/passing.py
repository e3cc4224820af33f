"""Hands a user's function to one of pir's own."""

from __future__ import annotations

from typing import Any


def by_parts(transform: Any, function: Any, *args: Any) -> Any:
    """`transform(function, *args)`. Its compilation serves any function with the same code and the same cells."""
    return transform(lambda *given: function(*given), *args)
