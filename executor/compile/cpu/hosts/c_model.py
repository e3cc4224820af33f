"""Opens and closes a C library's model: the options and the weights, which its runners share."""

from __future__ import annotations

from ctypes import Structure, c_int64, sizeof

from pir.dialects.types import BOOL, F64, I32, I64
from pir.executor.abi import FOREVER, MOST_THREADS, WORD, Host, Program
from pir.executor.artifact import MAIN
from pir.executor.compile.cpu.hosts import c_cpu, c_errors, c_system, c_text, c_weights
from pir.executor.compile.cpu.hosts.c_errors import refuse_if
from pir.executor.compile.cpu.hosts.c_records import (
    FileRow,
    Model,
    OpenOptions,
    Status,
    described,
    described_row,
    found_at,
)
from pir.executor.compile.cpu.llvm import atomics
from pir.executor.compile.cpu.llvm.code import PTR, Fields, Function, Int, Val
from pir.executor.compile.cpu.llvm.routine import Import, routine
from pir.executor.compile.cpu.support import libc, team
from pir.executor.compile.cpu.target import target

MOST_OPTION_BYTES = 1024

_malloc, _free = Import("malloc", (I64,), PTR), Import("free", (PTR,))
_malloc_trim = Import("malloc_trim", (I64,), I32)


class _Library(Structure):
    _fields_ = [("models", c_int64), ("watches_forks", c_int64)]


def _library(f: Function) -> Fields:
    return f.variable("pir_c_library", sizeof(_Library)).record(_Library)


def _read_options(f: Function, given: Val) -> Fields:
    """A checked copy, in which what the caller's struct lacks is 0."""
    copy = f.alloca(sizeof(OpenOptions))
    libc.memset(f, copy, 0, sizeof(OpenOptions))
    with f.when(given != 0):
        size = given.record(OpenOptions).size
        is_wrong = (size < WORD) | (size > MOST_OPTION_BYTES) | (size % WORD != 0)
        refuse_if(f, is_wrong, Status.INPUT_ERROR, "the options' size is ", size, ": set it to that of their struct")
        unknown = f.loop(sizeof(OpenOptions) // WORD, size // WORD, lambda word, bits: bits | given[word], 0)
        refuse_if(f, unknown != 0, Status.INPUT_ERROR, "the options are a later release's, and set what this one lacks")
        libc.memcpy(f, copy, given, f.min(size, sizeof(OpenOptions)))
    options = copy.record(OpenOptions)
    refuse_if(f, options.threads < 0, Status.INPUT_ERROR, "threads must be 0 or more, not ", options.threads)
    is_no_time = f.emit(f"fcmp ult {options.timeout}, 0.0", BOOL)
    refuse_if(f, is_no_time, Status.INPUT_ERROR, "timeout must be a number of seconds, or 0 for none")
    is_half = (options.allocate == 0) != (options.free == 0)
    refuse_if(f, is_half, Status.INPUT_ERROR, "allocate and free must be given together")
    return options


def _nanoseconds(f: Function, seconds: Val) -> Int:
    exact = f.emit(f"fmul {seconds}, {f.constant(1e9, F64).ref}", F64)
    bounded = f.intrinsic("minnum", f.emit(f"fadd {exact}, 0.5", F64), f.constant(FOREVER // 2, F64))
    return f.select(f.emit(f"fcmp oeq {seconds}, 0.0", BOOL), FOREVER, f.convert("fptosi", bounded, I64))


def _apply(f: Function, options: Fields, model: Fields) -> None:
    defaults = described(f)
    threads = f.select(options.threads != 0, options.threads, defaults.threads)
    model.threads = f.min(f.branch(threads != 0, lambda: threads, lambda: c_system.usable_cores(f)), MOST_THREADS)
    limit = f.select(options.memory_limit != 0, options.memory_limit, defaults.limit)
    model.limit = f.select(limit < 0, FOREVER, f.min(limit, FOREVER))
    model.nanoseconds = _nanoseconds(f, options.timeout)
    model.checks_leaks = options.check_leaks | defaults.checks_leaks


def _link(f: Function, model: Fields) -> None:
    """Turns the description's distances into addresses."""
    libc.memcpy(f, model.program, described(f).program, sizeof(Program))
    program, starts = model.program.record(Program), found_at(f, described(f).literals)
    program.main, program.literals = f.symbol(MAIN), model.literals
    program.ports = found_at(f, f.coerced(program.ports, I64))
    program.sends = found_at(f, f.coerced(program.sends, I64))

    def place(number: Val) -> None:
        model.literals[number] = model.weights.at(starts[number], 1)

    f.loop(0, described(f).literal_count, place)


@routine(PTR, PTR, returns=I32)
def open_(f: Function, given: Val, result: Val) -> Int:
    refuse_if(f, result == 0, Status.INPUT_ERROR, "the place for the model is null")
    result[0] = 0
    with f.when((earlier := c_errors.last_failure(f)) != 0):
        c_text.cut(f, earlier, 0)
    options, library = _read_options(f, given), _library(f)
    c_cpu.check(f)
    no_memory = Status.MEMORY_ERROR, "out of memory: there is none left to open the model"
    with f.when(atomics.read(library.address_of("watches_forks")) == 0):  # in a race, a second handler does no harm
        refuse_if(f, c_system.watch_forks(f) == 0, *no_memory)
        atomics.write(library.address_of("watches_forks"), 1)

    has_hooks = options.allocate != 0
    allocate = f.value(f.select(has_hooks, options.allocate, _malloc.address(f)))
    free = f.value(f.select(has_hooks, options.free, _free.address(f)))
    pointer = f.call_address(allocate, PTR, sizeof(Model) + described(f).literal_count * WORD)
    refuse_if(f, pointer == 0, *no_memory)
    libc.memset(f, pointer, 0, sizeof(Model))
    model = pointer.record(Model)
    status = c_weights.load(f, options.weights, model.address_of("weights"))
    with f.when(status != Status.OK):
        f.call_address(free, None, pointer)
        f.leave(status)

    host = model.host.record(Host)
    host.allocate, host.free, model.references = allocate, free, 1
    if target().system == "linux":
        with f.when(has_hooks == 0):
            host.trim = _malloc_trim.address(f)
    _apply(f, options, model)
    _link(f, model)
    atomics.update("add", library.address_of("models"), 1)
    result[0] = pointer
    return Status.OK


@routine(PTR)
def close(f: Function, pointer: Val) -> None:
    """Gives up one reference."""
    f.leave_if(pointer == 0)
    model = pointer.record(Model)
    f.leave_if(atomics.update("sub", model.address_of("references"), 1) != 1)
    c_weights.unload(f, model.weights)
    f.call_address(model.host.record(Host).free, None, pointer)
    with f.when(atomics.update("sub", _library(f).address_of("models"), 1) == 1):
        team.dismiss(f)


@routine(PTR, returns=PTR)
def signature(f: Function, model: Val) -> Val:
    return found_at(f, described(f).signature)


@routine(PTR, returns=PTR)
def metadata(f: Function, model: Val) -> Val:
    f.leave_if(model == 0, 0)
    return model.record(Model).weights.at(described(f).metadata, 1)


@routine(PTR, PTR, PTR, returns=PTR)
def file(f: Function, model: Val, name: Val, size: Val) -> Int:
    def report(nbytes: Int) -> None:
        with f.when(size != 0):
            size[0] = nbytes

    def look(number: Val) -> None:
        row = described_row(f, "files", FileRow, number)
        with f.when(c_text.strcmp(f, found_at(f, row.name), name) == 0):
            report(row.size)
            f.leave(model.record(Model).weights.at(row.start, 1))

    report(0)
    f.leave_if((model == 0) | (name == 0), 0)
    f.loop(0, described(f).file_count, look)
    return 0
