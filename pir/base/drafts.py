"""Where a file is written before it takes its name. What a killed process left there goes with the next save."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LOCK = "lock"


@contextmanager
def draft_folder(beside: Path) -> Iterator[Path]:
    """A new folder, on the file system of `beside`. Its writer holds a lock, which the system drops if it dies."""
    from filelock import FileLock

    home = beside / f".pir-drafts-{os.getuid() if hasattr(os, 'getuid') else 0}"
    _sweep(home)
    folder = _new_folder(home)
    try:
        with FileLock(folder / _LOCK):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):  # other saves are under way
            home.rmdir()


def _new_folder(home: Path) -> Path:
    while True:
        home.mkdir(mode=0o700, exist_ok=True)
        with suppress(FileNotFoundError):  # another save has just ended, and has removed it
            return Path(tempfile.mkdtemp(dir=home))


def _sweep(home: Path) -> None:
    from filelock import FileLock

    with suppress(OSError):
        for folder in list(home.iterdir()):
            with suppress(OSError):  # among them the error for a lock that is held
                if set(os.listdir(folder)) - {_LOCK}:  # until it has a draft, its writer may yet have to lock it
                    with FileLock(folder / _LOCK, blocking=False):
                        pass
                    shutil.rmtree(folder)
