"""The disk cache of compiled code. A cache that cannot be read or written only costs time."""

from __future__ import annotations

import contextlib
import os
import stat
import threading
import warnings
from pathlib import Path

import xxhash

from pir.errors import CompileWarning

CACHE_BYTES = 256 << 20
"""Past this size the cache drops the entries that were used longest ago."""
_DIGEST = 16


def folder() -> Path | None:
    """`PIR_CACHE_DIR`, or else the user's cache folder. An empty `PIR_CACHE_DIR` turns the cache off."""
    if (chosen := os.environ.get("PIR_CACHE_DIR")) is not None:
        home = Path(chosen) if chosen else None
    else:
        base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        home = Path(base, "pir") if os.path.isabs(base) else None
    with contextlib.suppress(OSError):
        if home and _others_may_write(home.stat()):
            advice = "Use a folder of your own, with mode 700."
            warnings.warn(f"the cache {home} is not used, because others can write to it. {advice}", CompileWarning, 1)
            return None
    return home


def _others_may_write(status: os.stat_result) -> bool:
    """An entry is code that this process will run. Windows has no such bits: there a user's folders are private."""
    if os.name != "posix":
        return False
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & stat.S_IWOTH:
        return True
    return bool(status.st_mode & stat.S_IWGRP) and not _is_private_group(status.st_gid)


def _is_private_group(number: int) -> bool:
    """Many systems give each user a group of their own, and make new folders writable by it."""
    import grp
    import pwd

    try:
        group, user = grp.getgrgid(number), pwd.getpwuid(os.geteuid())
    except KeyError:
        return False
    return group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}


def key(*parts: object) -> str:
    """The name of the entry that depends on `parts`: bytes, or anything that its `repr` describes whole."""
    digest = xxhash.xxh3_128()
    for part in parts:
        data = part if isinstance(part, bytes) else repr(part).encode()
        digest.update(b"%d:" % len(data))
        digest.update(data)
    return digest.hexdigest()


def _seal(name: str, data: bytes) -> bytes:
    return bytes.fromhex(key(name, data))


def read(name: str) -> bytes | None:
    """An entry starts with a digest of its name and its data, so a damaged one counts as missing."""
    if (home := folder()) is None:
        return None
    try:
        with (path := home / f"{name}.bin").open("rb") as file:
            if _others_may_write(os.fstat(file.fileno())):  # it was put there while the folder was open
                return None
            seal, data = file.read(_DIGEST), file.read()
    except OSError:
        return None
    if seal != _seal(name, data):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return data


def write(name: str, data: bytes) -> None:
    """Writes an entry whole or not at all."""
    if (home := folder()) is None:
        return
    draft = home / f"{name}.{os.getpid()}.{threading.get_ident()}.bin"
    with contextlib.suppress(OSError):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            draft.touch(0o644, exist_ok=False)
            draft.write_bytes(_seal(name, data) + data)
            draft.replace(home / f"{name}.bin")
        finally:
            draft.unlink(missing_ok=True)
        if name.startswith("00") or len(data) > CACHE_BYTES >> 8:  # one small write in 256
            prune(home)


def prune(home: Path) -> None:
    entries = [(path.stat(), path) for path in home.glob("[0-9a-f]" * 32 + "*") if path.suffix in (".bin", ".o")]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > CACHE_BYTES:
            path.unlink(missing_ok=True)
