"""A C library's port to Windows: `c_system.py` says what each function does. Paths are in UTF-8."""

from __future__ import annotations

from pir.dialects.types import I32, I64
from pir.executor.abi import WORD
from pir.executor.compile.cpu.hosts import c_text
from pir.executor.compile.cpu.hosts.c_records import PATH_BYTES, Text, description
from pir.executor.compile.cpu.hosts.c_text import say
from pir.executor.compile.cpu.llvm.code import PTR, Function, Int, Val
from pir.executor.compile.cpu.llvm.routine import Import

_UTF8 = 65001
_BY_ADDRESS_WITHOUT_A_REFERENCE = 6
_GENERIC_READ, _SHARE_READ_AND_DELETE, _OPEN_EXISTING = -(1 << 31), 5, 3
_PAGE_READONLY, _FILE_MAP_READ = 2, 4
_ALL_GROUPS = 0xFFFF
_REASONS = {2: "No such file or directory", 3: "No such file or directory", 5: "Permission denied"}

STACK_PROBE = bytes.fromhex(
    "51 50 488d4c2418"  # push rcx; push rax; lea rcx, [the caller's rsp]
    "483d00100000 7211"  # while rax >= 4096:
    "4881e900100000 8509 482d00100000 ebe7"  # rcx -= 4096; read [rcx]; rax -= 4096
    "4829c1 8509 58 59 c3"  # rcx -= rax; read [rcx]; pop rax; pop rcx; ret
)
"""`___chkstk_ms`, which touches each page of a large frame. The linker's own would bring 60 KB of other code along."""


def this_thread(f: Function) -> Int:
    return Import("GetCurrentThreadId", (), I32)(f)


def usable_cores(f: Function) -> Int:
    """The mask is empty for a process that spans several groups of processors."""
    masks = f.alloca(2 * WORD)
    masks[0] = 0
    Import("GetProcessAffinityMask", (I64, PTR, PTR), I32)(f, -1, masks, masks.at(1))
    every = Import("GetActiveProcessorCount", (I32,), I32)(f, _ALL_GROUPS)
    return f.max(f.select(masks[0] != 0, f.intrinsic("ctpop", masks[0]), every), 1)


def watch_forks(f: Function) -> Int:
    return 1


def own_path(f: Function, text: Val, follows_links: Val) -> None:
    module, wide, fields = f.alloca(WORD), f.alloca(2 * PATH_BYTES), text.record(Text)
    find = Import("GetModuleHandleExW", (I32, PTR, PTR), I32)
    f.leave_if(find(f, _BY_ADDRESS_WITHOUT_A_REFERENCE, description(f), module) == 0)
    count = Import("GetModuleFileNameW", (PTR, PTR, I32), I32)(f, module[0], wide, PATH_BYTES)
    narrow = Import("WideCharToMultiByte", (I32, I32, PTR, I32, PTR, I32, PTR, PTR), I32)
    c_text.cut(f, text, narrow(f, _UTF8, 0, wide, count, fields.data, fields.room - 1, 0, 0))


def open_file(f: Function, path: Val) -> Int:
    wide, widen = f.alloca(2 * PATH_BYTES), Import("MultiByteToWideChar", (I32, I32, PTR, I32, PTR, I32), I32)
    f.leave_if(widen(f, _UTF8, 0, path, -1, wide, PATH_BYTES) == 0, -1)
    create = Import("CreateFileW", (PTR, I32, I32, PTR, I32, I32, PTR), I64)
    return create(f, wide, _GENERIC_READ, _SHARE_READ_AND_DELETE, 0, _OPEN_EXISTING, 0, 0)


def read_file(f: Function, file: Val, data: Val, nbytes: Val) -> Int:
    count = f.alloca(WORD)
    count[0] = 0
    has_read = Import("ReadFile", (I64, PTR, I32, PTR, PTR), I32)(f, file, data, nbytes, count, 0)
    return f.select(has_read != 0, count[0], -1)


def file_size(f: Function, file: Val) -> Int:
    nbytes = f.alloca(WORD)
    nbytes[0] = 0
    Import("GetFileSizeEx", (I64, PTR), I32)(f, file, nbytes)
    return nbytes[0]


def map_file(f: Function, file: Val, nbytes: Val) -> Int:
    mapping = Import("CreateFileMappingW", (I64, PTR, I32, I32, I32, PTR), I64)(f, file, 0, _PAGE_READONLY, 0, 0, 0)
    f.leave_if(mapping == 0, 0)
    data = Import("MapViewOfFile", (I64, I32, I32, I32, I64), PTR)(f, mapping, _FILE_MAP_READ, 0, 0, nbytes)
    close_file(f, mapping)
    return data


def unmap(f: Function, data: Val, nbytes: Val) -> None:
    Import("UnmapViewOfFile", (PTR,), I32)(f, data)


def close_file(f: Function, file: Val) -> None:
    Import("CloseHandle", (I64,), I32)(f, file)


def last_error(f: Function) -> Int:
    return Import("GetLastError", (), I32)(f)


def say_error(f: Function, text: Val, number: Val) -> None:
    for known, reason in _REASONS.items():
        with f.when(number == known):
            say(f, text, reason)
            f.leave()
    say(f, text, "Windows error ", number)
