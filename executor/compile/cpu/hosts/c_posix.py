"""A C library's port to Linux and macOS: `c_system.py` says what each function does."""

from __future__ import annotations

from ctypes import sizeof

from pir.dialects.types import I32, I64
from pir.executor.abi import WORD
from pir.executor.compile.cpu.hosts import c_text
from pir.executor.compile.cpu.hosts.c_records import PATH_BYTES, Text, description
from pir.executor.compile.cpu.hosts.c_text import say
from pir.executor.compile.cpu.llvm.code import PTR, Function, Int, Unit, Val
from pir.executor.compile.cpu.llvm.routine import Import
from pir.executor.compile.cpu.support import libc, team
from pir.executor.compile.cpu.target import target

_PROT_READ, _MAP_PRIVATE, _SEEK_END = 1, 2, 2
_AFFINITY_WORDS = 128
_CGROUPS = "/sys/fs/cgroup"
_MACOS_PROCESSORS_ONLINE, _MACOS_NEVER_UNLOAD = 58, 0x81

_strtol = Import("strtol", (PTR, PTR, I32), I64)


def _is_macos() -> bool:
    return target().system == "macos"


def this_thread(f: Function) -> Int:
    return Import("pthread_self", (), I64)(f)


def usable_cores(f: Function) -> Int:
    if _is_macos():
        return f.max(Import("sysconf", (I32,), I64)(f, _MACOS_PROCESSORS_ONLINE), 1)
    mask = f.alloca(_AFFINITY_WORDS * WORD)
    libc.memset(f, mask, 0, _AFFINITY_WORDS * WORD)
    Import("sched_getaffinity", (I32, I64, PTR), I32)(f, 0, _AFFINITY_WORDS * WORD, mask)
    cores = f.loop(0, _AFFINITY_WORDS, lambda word, count: count + f.intrinsic("ctpop", mask[word]), 0)
    return f.max(_within_quotas(f, cores), 1)


def _contents(f: Function, path: Val, room: int) -> Val:
    """The start of a small file, as a C string, which is empty if it cannot be read."""
    data, file = f.alloca(room), f.value(open_file(f, path))
    libc.memset(f, data, 0, room)
    with f.when(file >= 0):
        read_file(f, file, data, room - 1)
        close_file(f, file)
    return data


def _within_quotas(f: Function, cores: Int) -> Int:
    """The quotas are those of the process's control group and of each above it, or in version 1 the container's."""

    def within(cores: Int, quota: Val, period: Val) -> Int:
        share = (quota + period - 1) // f.max(period, 1)
        return f.select((quota > 0) & (period > 0), f.min(cores, share), cores)

    old = [_contents(f, f.string(f"{_CGROUPS}/cpu/cpu.cfs_{name}_us"), 64) for name in ("quota", "period")]
    cores = within(cores, _strtol(f, old[0], 0, 10), _strtol(f, old[1], 0, 10))

    path, rest = c_text.start(f, f.alloca(sizeof(Text)), f.alloca(PATH_BYTES), PATH_BYTES), f.alloca(WORD)
    folder = path.record(Text)
    say(f, path, _CGROUPS)
    line = Import("strstr", (PTR, PTR), PTR)(
        f, _contents(f, f.string("/proc/self/cgroup"), PATH_BYTES), f.string("0::/")
    )
    with f.when(line != 0):
        say(f, path, line.at(len("0::"), 1))
        c_text.cut(f, path, Import("strcspn", (PTR, PTR), I64)(f, folder.data, f.string("\n")))

    def climb(cores: Val) -> Int:
        length = folder.length
        say(f, path, "/cpu.max")
        quota = _strtol(f, _contents(f, folder.data, 64), rest, 10)
        period = _strtol(f, rest.pointer(0), 0, 10)
        c_text.cut(f, path, length)
        c_text.cut(f, path, c_text.last_place_of(f, path, "/"))
        return within(cores, quota, period)

    return f.repeat(cores, lambda _: folder.length >= len(_CGROUPS), climb)


def _loaded_as(f: Function) -> Val:
    """The path that the loader was given, or null."""
    info = f.alloca(4 * WORD)
    info[0] = 0
    Import("dladdr", (PTR, PTR), I32)(f, description(f), info)
    return info.pointer(0)


def watch_forks(f: Function) -> Int:
    forget = team.forget.address(f)
    if _is_macos():  # its handlers cannot be taken back, so their code has to stay
        Import("dlopen", (PTR, I32), PTR)(f, _loaded_as(f), _MACOS_NEVER_UNLOAD)
        return Import("pthread_atfork", (PTR, PTR, PTR), I32)(f, 0, 0, forget) == 0
    # These are behind glibc's pthread_atfork. By that name, only some linkers' libraries take the handler back as they unload.
    unloading = _called_by_the_loader(f.unit, "fini")
    Import("__cxa_finalize", (PTR,))(unloading, description(unloading))
    return Import("__register_atfork", (PTR, PTR, PTR, PTR), I32)(f, 0, 0, forget, description(f)) == 0


def _called_by_the_loader(unit: Unit, moment: str) -> Function:
    name = f"pir_c_{moment}"
    unit.globals[f"{name}.entry"] = f'@{name}.entry = hidden global ptr @{name}, section ".{moment}_array", align 8'
    return Function(unit, name, ())


def own_path(f: Function, text: Val, follows_links: Val) -> None:
    path = _loaded_as(f)
    f.leave_if(path == 0)
    if not _is_macos():  # the path may be relative to a folder that the process has left since
        loading = _called_by_the_loader(f.unit, "init")
        Import("getcwd", (PTR, I64), PTR)(loading, loading.variable("pir_c_folder", PATH_BYTES), PATH_BYTES)
        folder = f.variable("pir_c_folder", PATH_BYTES)
        with f.when((c_text.byte_at(f, path) != ord("/")) & (c_text.byte_at(f, folder) != 0)):
            say(f, text, folder, "/")
    say(f, text, path)
    f.leave_if(follows_links == 0)
    real = Import("realpath", (PTR, PTR), PTR)(f, text.record(Text).data, f.alloca(PATH_BYTES))
    with f.when(real != 0):
        c_text.cut(f, text, 0)
        say(f, text, real)


def open_file(f: Function, path: Val) -> Int:
    close_on_exec, never_wait = (0x1000000, 0x4) if _is_macos() else (0x80000, 0x800)
    return Import("open", (PTR, I32), I32)(f, path, close_on_exec | never_wait)


def read_file(f: Function, file: Val, data: Val, nbytes: Int) -> Int:
    return Import("read", (I32, PTR, I64), I64)(f, file, data, nbytes)


def file_size(f: Function, file: Val) -> Int:
    return Import("lseek", (I32, I64, I32), I64)(f, file, 0, _SEEK_END)


def map_file(f: Function, file: Val, nbytes: Val) -> Int:
    data = Import("mmap", (PTR, I64, I32, I32, I32, I64), I64)(f, 0, nbytes, _PROT_READ, _MAP_PRIVATE, file, 0)
    return f.select(data == -1, 0, data)


def unmap(f: Function, data: Val, nbytes: Val) -> None:
    Import("munmap", (PTR, I64), I32)(f, data, nbytes)


def close_file(f: Function, file: Val) -> None:
    Import("close", (I32,), I32)(f, file)


def last_error(f: Function) -> Int:
    return f.load(Import("__error" if _is_macos() else "__errno_location", (), PTR)(f), I32)


def say_error(f: Function, text: Val, number: Val) -> None:
    say(f, text, Import("strerror", (I32,), PTR)(f, number))
