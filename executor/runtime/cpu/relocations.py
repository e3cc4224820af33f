"""How each architecture writes an address into its code. The numbers of the kinds are those of its ELF supplement."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import NamedTuple

from pir.errors import LoadError

STUB_BYTES, STUB_SLOT = 16, 8
"""A stub is eight bytes that jump to the address in the next eight."""


class Targets(NamedTuple):
    """The ways to reach one symbol."""

    address: int
    near: int
    """An address within the image: its own, or its stub's."""
    slot: int
    """Where its address is stored; 0 for a symbol of the same object file, which needs none."""


class Machine(NamedTuple):
    stub: bytes
    relocate: Callable[[memoryview, int, int, Targets, int], None]
    """Takes the memory at the place, its address, the kind, the symbol and the addend."""


def _unknown(kind: int) -> LoadError:
    return LoadError(f"the machine code has a relocation of kind {kind}, which pir's loader does not know")


def _x86_64(memory: memoryview, place: int, kind: int, symbol: Targets, addend: int) -> None:
    if kind == 1:  # 64
        struct.pack_into("<Q", memory, 0, symbol.address + addend)
    elif kind in (2, 4):  # PC32 and PLT32
        distance = symbol.address + addend - place
        struct.pack_into("<i", memory, 0, distance if abs(distance) < 1 << 31 else symbol.near + addend - place)
    elif kind in (9, 41, 42) and symbol.slot:  # GOTPCREL and its two relaxable forms
        struct.pack_into("<i", memory, 0, symbol.slot + addend - place)
    else:
        raise _unknown(kind)


_LOW_BITS_SCALE = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4, 312: 3}
"""ADD_ABS_LO12_NC, the LDST*_ABS_LO12_NC and LD64_GOT_LO12_NC: the shift of the 12 low bits of an address."""
_THROUGH_SLOT = (311, 312)


def _aarch64(memory: memoryview, place: int, kind: int, symbol: Targets, addend: int) -> None:
    if kind == 257:  # ABS64
        return struct.pack_into("<Q", memory, 0, symbol.address + addend)
    if kind in _THROUGH_SLOT and not symbol.slot:
        raise _unknown(kind)
    target = (symbol.slot if kind in _THROUGH_SLOT else symbol.near) + addend
    if kind == 261:  # PREL32
        return struct.pack_into("<i", memory, 0, target - place)
    if kind in (282, 283):  # JUMP26 and CALL26
        if abs(target - place) >= 1 << 27:
            raise LoadError("the machine code is past 128 MiB, which is the limit on Arm")
        field = (target - place) >> 2 & 0x3FFFFFF
    elif kind in (275, 311):  # ADR_PREL_PG_HI21 and ADR_GOT_PAGE
        pages = (target >> 12) - (place >> 12)
        field = (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    elif kind in _LOW_BITS_SCALE:
        field = (target & 0xFFF) >> _LOW_BITS_SCALE[kind] << 10
    else:
        raise _unknown(kind)
    struct.pack_into("<I", memory, 0, struct.unpack_from("<I", memory)[0] | field)


MACHINES = {
    62: Machine(bytes.fromhex("ff2502000000 cccc"), _x86_64),  # jmp [rip + 2]
    183: Machine(struct.pack("<II", 0x58000050, 0xD61F0200), _aarch64),  # ldr x16, [pc + 8]; br x16
}
"""By ELF's number for the architecture."""
