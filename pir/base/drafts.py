"""Where a file is written before it takes its name. What a killed process left there goes with the next save."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LOCK = "lock"
_PAUSES = (0.001, 0.01, 0.1, 0.5)
"""The seconds between attempts. Windows cannot remove or make again what another save, or a scanner, is looking at."""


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
        _remove(folder)
        with suppress(OSError):  # other saves are under way
            home.rmdir()


def _new_folder(home: Path) -> Path:
    pauses = iter(_PAUSES)
    while True:
        try:
            home.mkdir(mode=0o700, exist_ok=True)
            with suppress(FileNotFoundError):  # another save has just ended, and has removed it
                return Path(tempfile.mkdtemp(dir=home))
        except (FileExistsError, PermissionError):  # or is removing it now
            pause = next(pauses, None)
            if pause is None:
                raise
            time.sleep(pause)


def _remove(folder: Path) -> None:
    for pause in (0, *_PAUSES):
        time.sleep(pause)
        shutil.rmtree(folder, ignore_errors=True)
        if not os.path.lexists(folder):
            return


def _sweep(home: Path) -> None:
    from filelock import FileLock

    with suppress(OSError):
        for folder in list(home.iterdir()):
            with suppress(OSError):  # among them the error for a lock that is held
                if set(os.listdir(folder)) - {_LOCK}:  # until it has a draft, its writer may yet have to lock it
                    with FileLock(folder / _LOCK, timeout=0):
                        pass
                    shutil.rmtree(folder)
