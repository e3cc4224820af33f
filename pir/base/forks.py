"""Keeps a forked child clear of the work that the parent's other threads were doing."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Protocol


class Survivor(Protocol):
    def after_fork(self) -> None:
        """Runs in the child, whose only thread is the one that forked."""


GATE = threading.RLock()
"""Held while compiling, which takes the locks of LLVM and of imports. A fork waits for it, so that none is left held."""
_survivors: weakref.WeakSet[Survivor] = weakref.WeakSet()


def watch(survivor: Survivor) -> None:
    _survivors.add(survivor)


def _in_child() -> None:
    GATE.release()
    for survivor in list(_survivors):
        survivor.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=GATE.acquire, after_in_parent=GATE.release, after_in_child=_in_child)
