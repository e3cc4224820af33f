"""What a C library needs of an operating system, beyond what the runtime does. A port has a function for each routine."""

from __future__ import annotations

from types import ModuleType

from pir.dialects.types import I64
from pir.executor.compile.cpu.hosts import c_posix, c_windows
from pir.executor.compile.cpu.llvm.code import PTR, Function, Int, Val
from pir.executor.compile.cpu.llvm.routine import routine
from pir.executor.compile.cpu.target import target


def _port() -> ModuleType:
    return c_windows if target().system == "windows" else c_posix


@routine(returns=I64)
def this_thread(f: Function) -> Int:
    """A number other than 0."""
    return _port().this_thread(f)


@routine(returns=I64)
def usable_cores(f: Function) -> Int:
    return _port().usable_cores(f)


@routine(returns=I64)
def watch_forks(f: Function) -> Int:
    """Has each forked child forget the team. Gives 0 if it cannot."""
    return _port().watch_forks(f)


@routine(PTR, I64)
def own_path(f: Function, text: Val, follows_links: Val) -> None:
    """Writes the path of the library into an empty text; or nothing, if it is not known."""
    _port().own_path(f, text, follows_links)


@routine(PTR, returns=I64)
def open_file(f: Function, path: Val) -> Int:
    """A handle for reading, or -1."""
    return _port().open_file(f, path)


@routine(I64, PTR, I64, returns=I64)
def read_file(f: Function, file: Val, data: Val, nbytes: Val) -> Int:
    """Gives how many bytes it has read, or -1."""
    return _port().read_file(f, file, data, nbytes)


@routine(I64, returns=I64)
def file_size(f: Function, file: Val) -> Int:
    return _port().file_size(f, file)


@routine(I64, I64, returns=PTR)
def map_file(f: Function, file: Val, nbytes: Val) -> Int:
    """Its bytes, read-only, which outlast the handle; or null."""
    return _port().map_file(f, file, nbytes)


@routine(PTR, I64)
def unmap(f: Function, data: Val, nbytes: Val) -> None:
    _port().unmap(f, data, nbytes)


@routine(I64)
def close_file(f: Function, file: Val) -> None:
    _port().close_file(f, file)


@routine(returns=I64)
def last_error(f: Function) -> Int:
    """The system's number for why the last of these has failed."""
    return _port().last_error(f)


@routine(PTR, I64)
def say_error(f: Function, text: Val, number: Val) -> None:
    _port().say_error(f, text, number)
