"""What the top of the package gives to a lower layer, which may not import it. Importing `pir` fills this in."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

call_program: Callable[[Any, tuple[Any, ...], Mapping[str, Any]], list[Any]]
"""What calling a `Program` does. That may compile it, or add it to a builder."""
