"""Writes messages in C's memory, with numbers as Python shows them. It allocates nothing, and ignores the locale."""

from __future__ import annotations

from typing import NamedTuple

from pir.dialects.types import DTYPES, I32, I64
from pir.executor.compile.cpu.hosts.c_records import DL_CODES, FILE, HOLE, Text, described, found_at
from pir.executor.compile.cpu.llvm.code import PTR, Function, Int, Val
from pir.executor.compile.cpu.llvm.routine import Import, routine

BYTE = DTYPES["ui8"]
strlen = Import("strlen", (PTR,), I64)
strcmp = Import("strcmp", (PTR, PTR), I32)


class Shown(NamedTuple):
    """A part of a message that one of the routines here writes."""

    writer: Import
    arguments: tuple[Int, ...]


Part = str | int | Val | Shown
"""A `Val` is an integer too, or the address of a C string."""


def say(f: Function, text: Val, *parts: Part) -> None:
    for part in parts:
        if isinstance(part, Shown):
            part.writer(f, text, *part.arguments)
        elif isinstance(part, str):
            _string(f, text, f.string(part))
        elif isinstance(part, Val) and part.dtype == PTR:
            _string(f, text, part)
        else:
            _number(f, text, part)


def size(nbytes: Int) -> Shown:
    return Shown(_size, (nbytes,))


def shape(rank: Int, sizes: Val) -> Shown:
    return Shown(_shape, (rank, sizes))


def seconds(nanoseconds: Int) -> Shown:
    return Shown(_seconds, (nanoseconds,))


def dtype(code: Int, bits: Int) -> Shown:
    return Shown(_dtype, (code, bits))


def filled(template: Val, numbers: Int = 0) -> Shown:
    return Shown(_filled, (template, numbers))


def byte_at(f: Function, pointer: Val, index: Int = 0) -> Val:
    return f.coerced(f.load(pointer.at(index, 1), BYTE), I64)


def cut(f: Function, text: Val, length: Int) -> None:
    fields = text.record(Text)
    fields.length = length
    f.store(fields.data.at(length, 1), f.constant(0, BYTE))


def last_place_of(f: Function, text: Val, character: str) -> Int:
    """Its index, or -1."""
    data, last = text.record(Text).data, text.record(Text).length - 1
    return f.repeat(last, lambda i: (i >= 0) & (byte_at(f, data, f.max(i, 0)) != ord(character)), lambda i: i - 1)


def start(f: Function, text: Val, data: Val, room: Int) -> Val:
    fields = text.record(Text)
    fields.data, fields.room = data, room
    cut(f, text, 0)
    return text


@routine(PTR, I64)
def _byte(f: Function, text: Val, byte: Val) -> None:
    fields = text.record(Text)
    with f.when(fields.length + 1 < fields.room):
        f.store(fields.data.at(fields.length, 1), f.coerced(byte, BYTE))
        cut(f, text, fields.length + 1)


@routine(PTR, PTR)
def _string(f: Function, text: Val, string: Val) -> None:
    f.loop(0, strlen(f, string), lambda index: _byte(f, text, byte_at(f, string, index)))


@routine(PTR, I64)
def _number(f: Function, text: Val, number: Val) -> None:
    with f.when(number < 0):
        say(f, text, "-")
    rest, digit = number // 10, number % 10
    with f.when(rest != 0):
        _number(f, text, f.max(rest, -rest))
    _byte(f, text, f.max(digit, -digit) + ord("0"))


@routine(PTR, I64)
def _size(f: Function, text: Val, nbytes: Val) -> None:
    """As `format_bytes`."""
    with f.when(nbytes < 1024):
        say(f, text, nbytes, " B")
        f.leave()
    power = f.min((nbytes.bit_length() - 1) // 10, 4)
    shift = power * 10
    unit = 1 << shift
    fraction = (nbytes & (unit - 1)) * 10
    tenths, rest = (nbytes >> shift) * 10 + (fraction >> shift), fraction & (unit - 1)
    tenths = tenths + f.select(2 * rest + (tenths & 1) > unit, 1, 0)  # at a tie, to the even one
    say(f, text, tenths // 10, ".", tenths % 10, " ")
    _byte(f, text, byte_at(f, f.string(" KMGT"), power))
    say(f, text, "iB")


@routine(PTR, I64, PTR)
def _shape(f: Function, text: Val, rank: Val, sizes: Val) -> None:
    def show(axis: Val) -> None:
        with f.when(axis > 0):
            say(f, text, ", ")
        say(f, text, sizes[axis])

    say(f, text, "[")
    f.loop(0, rank, show)
    say(f, text, "]")


@routine(PTR, I64)
def _seconds(f: Function, text: Val, nanoseconds: Val) -> None:
    """To six digits."""
    step = f.repeat(1, lambda step: nanoseconds // step >= 10**6, lambda step: step * 10)
    rounded = (nanoseconds + step // 2) // step * step
    say(f, text, rounded // 10**9)
    with f.when(rounded % 10**9 != 0):
        say(f, text, ".")

    def digit(rest: Val) -> Int:
        say(f, text, rest // 10**8)
        return rest % 10**8 * 10

    f.repeat(rounded % 10**9, lambda rest: rest != 0, digit)


@routine(PTR, I64, I64)
def _dtype(f: Function, text: Val, code: Val, bits: Val) -> None:
    with f.when((code == DL_CODES["bool"]) & (bits == 8)):
        say(f, text, "bool")
        f.leave()
    for name, known_code in DL_CODES.items():
        with f.when(code == known_code):
            say(f, text, name, bits)
            f.leave()
    say(f, text, "code ", code, " of ", bits, " bits")


@routine(PTR, PTR, PTR)
def _filled(f: Function, text: Val, template: Val, numbers: Val) -> None:
    def step(index: Val) -> Int:
        byte = byte_at(f, template, index)
        with f.when(byte == HOLE):
            say(f, text, numbers[byte_at(f, template, index + 1) - 1])
        with f.when(byte == FILE):
            say(f, text, found_at(f, described(f).file))
        with f.when((byte != HOLE) & (byte != FILE)):
            _byte(f, text, byte)
        return index + f.select(byte == HOLE, 2, 1)

    f.repeat(0, lambda index: byte_at(f, template, index) != 0, step)
