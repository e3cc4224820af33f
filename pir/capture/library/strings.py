"""Strings whose parts only the run can count. They are kept as their bytes."""

from __future__ import annotations

from typing import Any

import numpy as np


def encoded(text: str) -> Any:
    """The tracer has Python make this call in the run."""
    return np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)


def decoded(data: Any) -> str:
    """And this one where the string is needed."""
    return str(data.tobytes(), errors="surrogatepass")


def joined(separator: Any, items: Any) -> Any:
    parts = [np.zeros(0, np.uint8)]
    for item in items:
        parts.append(encoded(separator + item))
    return decoded(np.concatenate(parts)).removeprefix(separator)
