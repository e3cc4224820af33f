"""What a run has overwritten in its weights, so that a run which fails leaves them as they were."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from pir.base import forks


class Journal:
    """Such a weight is read with `committed`. A run commits by emptying `entries`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.entries: list[tuple[np.ndarray, Any, np.ndarray]] = []
        forks.watch(self)

    def note(self, target: np.ndarray, *indices: np.ndarray) -> None:
        """Comes before a write to `target[indices]`. An index that is out of range is for that write to refuse."""
        sizes = zip(indices, target.shape, strict=False)
        key = tuple(np.clip(index.astype(np.int64), -size, size - 1) for index, size in sizes)
        self.entries.append((target, key, target[key].copy()))

    def committed(self, weight: np.ndarray) -> np.ndarray:
        """A copy, without the writes of a run that is under way. A signal handler may ask for one in the middle of it."""
        with self.lock:
            copy = weight.copy()
            for target, key, old in reversed(self.entries):
                if np.may_share_memory(target, weight):
                    copy.reshape(target.shape)[key] = old
            return copy

    def undo(self) -> None:
        while self.entries:
            target, key, old = self.entries[-1]
            target[key] = old
            self.entries.pop()

    def after_fork(self) -> None:
        """A run of another of the parent's threads will never end here."""
        self.lock = threading.RLock()
        self.undo()
