"""Files as people hand them to us, and files that we write whole or not at all."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pir.base.drafts import draft_folder
from pir.errors import LoadError, Place, WriteError, suggestion

Writer = Callable[[Path], object]
"""Writes a file's contents to the path that it is given."""

_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns the system's errors into ones that name the file."""
    try:
        yield
    except FileNotFoundError:
        neighbours: list[str] = []
        with suppress(OSError):
            neighbours = [name for name in os.listdir(path.parent)[:1000] if Path(name).suffix == path.suffix]
        raise LoadError(f"no such file{suggestion(path.name, neighbours)}", Place(str(path))) from None
    except OSError as error:
        raise LoadError(f"cannot read the file: {error.strerror or error}", Place(str(path))) from None
    except MemoryError:
        raise LoadError("the file does not fit in memory", Place(str(path))) from None


def check_readable(path: Path) -> None:
    """Explains a file that is missing or empty, a folder, and a Git LFS pointer."""
    place = Place(str(path))
    with reading(path):
        if path.is_dir():
            raise LoadError("this is a folder, not a file", place)
        if path.exists() and not path.is_file():
            return  # a pipe can be read only once
        with path.open("rb") as file:
            check_contents(file.read(len(_LFS_POINTER)), place)


def check_contents(head: bytes, place: Place) -> None:
    if not head:
        raise LoadError("the file is empty", place)
    if head.startswith(_LFS_POINTER):
        raise LoadError("this is a Git LFS pointer, not the file that it stands for: run 'git lfs pull'", place)


def _is_stream(path: Path) -> bool:
    """Whether `path` is a device, a pipe or an open descriptor, which is written to and never replaced."""
    return (path.exists() and not path.is_file()) or str(path).startswith(("/dev/std", "/dev/fd/"))


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        error.__traceback__ = None  # from Python 3.12 on it is in a cycle, which would keep the caller's files open
        raise WriteError(f"cannot write the file: {error.strerror or error}", Place(str(path))) from None


def check_writable(path: Path) -> None:
    """Fails where writing would, so that long work is not done in vain."""
    with _writing(path):
        folder = Path(os.path.realpath(path)).parent
        if path.is_dir():
            raise OSError("it is a folder")
        if path.exists() and not os.access(path, os.W_OK):
            raise OSError("it is read-only")
        if not _is_stream(path):
            if not folder.is_dir():
                raise OSError(f"there is no folder {folder}")
            tempfile.TemporaryFile(dir=folder).close()
            if _is_held(path):
                raise OSError(
                    "it is open, and Windows does not let an open file be replaced. "
                    "Drop each executable that was loaded from it, in every process, or choose another name"
                )


def _is_held(path: Path) -> bool:
    """Whether the file is open in a way that keeps it from being replaced."""
    if sys.platform == "win32":
        import _winapi

        to_delete, shared_with_all, sharing_violation = 0x10000, 7, 32
        try:
            _winapi.CloseHandle(
                _winapi.CreateFile(str(path), to_delete, shared_with_all, 0, _winapi.OPEN_EXISTING, 0, 0)
            )
        except OSError as error:
            return error.winerror == sharing_violation
    return False


def write_files(writers: Mapping[Path, Writer]) -> None:
    """Writes all of the files or none. After a failure, those that were there are as they were."""
    with ExitStack() as stack:
        drafts = {}
        for path, write in writers.items():
            check_writable(path)
            with _writing(path):
                target = path if _is_stream(path) else Path(os.path.realpath(path))  # a link stays a link
                home = Path(tempfile.gettempdir()) if _is_stream(path) else target.parent
                draft = stack.enter_context(draft_folder(home)) / "new"
                draft.touch()
                mode = (target if target.is_file() else draft).stat().st_mode
                write(draft)
                draft.chmod(mode)
                drafts[target] = draft
        _put_in_place(drafts)


def _put_in_place(drafts: Mapping[Path, Path]) -> None:
    with ExitStack() as undo:
        for target in sorted(drafts, key=_is_stream):  # streams last: they cannot be taken back
            draft = drafts[target]
            with _writing(target):
                if _is_stream(target):
                    _send(draft, target)
                    continue
                if target.exists():
                    old = draft.with_name("old")
                    try:
                        os.link(target, old)
                    except OSError:  # a file system without hard links
                        shutil.copy2(target, old)
                    undo.callback(_put_back, old, target, draft)
                else:
                    undo.callback(target.unlink, missing_ok=True)
                os.replace(draft, target)
        undo.pop_all()


def _put_back(old: Path, target: Path, draft: Path) -> None:
    if not draft.exists():  # else the target was not replaced, and what prevented that would prevent this
        os.replace(old, target)


def _send(draft: Path, stream: Path) -> None:
    # Opened anew, a standard stream that goes to a file would get a second position in it.
    number = {"/dev/stdout": 1, "/dev/stderr": 2}.get(str(stream))
    with draft.open("rb") as source, open(number or stream, "ab", closefd=not number) as sink:
        shutil.copyfileobj(source, sink)


def text_writer(text: str) -> Writer:
    return lambda path: path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")
