"""Where a weight from PyTorch comes from. These are its identities among the weights of other programs."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass


@dataclass(frozen=True)
class Live:
    """A tensor in memory, as it was when it was copied. Every export of its module has the same one."""

    extent: Hashable
    digest: bytes


class Saved:
    """A tensor in a file, which does not say whether another file has it too."""
