"""Finds a C library's weights, checks that they are its own, and maps them."""

from __future__ import annotations

from ctypes import sizeof

from pir.dialects.types import I32, I64
from pir.executor.compile.cpu.hosts import c_errors, c_system, c_text
from pir.executor.compile.cpu.hosts.c_records import (
    PATH_BYTES,
    WEIGHTS_MAGIC,
    WEIGHTS_SUFFIX,
    Status,
    Text,
    WeightsHead,
    described,
    embedded_weights,
    found_at,
)
from pir.executor.compile.cpu.hosts.c_text import Shown, say
from pir.executor.compile.cpu.llvm.code import PTR, Function, Int, Val
from pir.executor.compile.cpu.llvm.routine import Import, routine
from pir.executor.compile.cpu.support import libc
from pir.executor.compile.cpu.target import target

_memcmp = Import("memcmp", (PTR, PTR, I64), I32)


def _reason(f: Function) -> Shown:
    return Shown(c_system.say_error, (c_system.last_error(f),))


@routine(PTR, PTR, returns=I64)
def load(f: Function, given_path: Val, weights: Val) -> Int:
    """Stores their address at `weights`, and gives the `Status`.

    Unless a path is given, the file is named after the library. If there is none, as where the library has a version
    in its name or is a link, it is beside the library's real file, under the name that it was written with.
    """
    with f.when(described(f).weights_bytes == 0):
        weights[0] = embedded_weights(f)
        f.leave(Status.OK)
    with f.when(given_path != 0):
        f.leave(_load_from(f, given_path, weights))
    path = c_text.start(f, f.alloca(sizeof(Text)), f.alloca(PATH_BYTES), PATH_BYTES)
    c_system.own_path(f, path, 0)
    c_text.cut(f, path, f.max(c_text.last_place_of(f, path, "."), 0))
    say(f, path, WEIGHTS_SUFFIX)
    file = c_system.open_file(f, path.record(Text).data)
    with f.when(file != -1):
        c_system.close_file(f, file)
    with f.when(file == -1):
        c_text.cut(f, path, 0)
        c_system.own_path(f, path, 1)
        c_text.cut(f, path, c_text.last_place_of(f, path, "\\" if target().system == "windows" else "/") + 1)
        say(f, path, found_at(f, described(f).weights_name))
    return _load_from(f, path.record(Text).data, weights)


@routine(PTR, PTR, returns=I64)
def _load_from(f: Function, path: Val, weights: Val) -> Int:
    file = c_system.open_file(f, path)
    advice = ". Keep them beside the library, or give their path in the options"
    c_errors.refuse_if(f, file == -1, Status.LOAD_ERROR, path, ": cannot read the weights: ", _reason(f), advice)
    status = _map(f, path, file, weights)
    c_system.close_file(f, file)
    return status


@routine(PTR, I64, PTR, returns=I64)
def _map(f: Function, path: Val, file: Val, weights: Val) -> Int:
    def refuse_if(condition: Int, *parts: c_text.Part) -> None:
        c_errors.refuse_if(f, condition, Status.LOAD_ERROR, path, *parts)

    head, own_head, wanted = f.alloca(sizeof(WeightsHead)), described(f).weights_head, described(f).weights_bytes
    libc.memcpy(f, head, own_head, sizeof(WeightsHead))  # so a file that ends within its head is only cut short
    refuse_if(c_system.read_file(f, file, head, sizeof(WeightsHead)) < 0, ": cannot read the weights: ", _reason(f))
    refuse_if(_memcmp(f, head, own_head, len(WEIGHTS_MAGIC)) != 0, ": this is not a file of a library's weights")
    other = ": these weights are of another build: use the file that was written with this library"
    refuse_if(_memcmp(f, head, own_head, sizeof(WeightsHead)) != 0, other)
    found = c_system.file_size(f, file)
    sizes = ": it has ", found, " bytes, but was written with ", wanted
    refuse_if(found < wanted, ": the weights' file is cut short", *sizes)
    refuse_if(found > wanted, ": the weights' file is damaged, and too long", *sizes)
    weights[0] = c_system.map_file(f, file, wanted)
    refuse_if(weights[0] == 0, ": cannot map the weights: ", _reason(f))
    return Status.OK


def unload(f: Function, weights: Val) -> None:
    nbytes = described(f).weights_bytes
    with f.when(nbytes != 0):
        c_system.unmap(f, weights, nbytes)
