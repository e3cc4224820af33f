"""Links object files into this process. They are position-independent ELF on every system.

Our code has no unwind tables, constructors or thread-local data. So loading is placing the sections, and filling in
addresses. Each symbol that lies outside gets a slot with its address, and a stub that jumps there.
"""

from __future__ import annotations

import ctypes
import mmap
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pir.errors import LoadError
from pir.executor.runtime.cpu.relocations import MACHINES, STUB_BYTES, STUB_SLOT, Targets
from pir.executor.runtime.systems import system

_SECTION, _SYMBOL, _RELOCATION = map(struct.Struct, ("<IIQQQQIIQQ", "<IBBHQQ", "<QIIq"))
_SYMBOL_TABLE, _RELOCATIONS, _ZEROS = 2, 4, 8
_WRITABLE, _LOADED = 1, 2
_GLOBAL = 1


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    target: int
    alignment: int
    entry_size: int


class _Symbol(NamedTuple):
    name: str
    section: int
    """0 for one that is not defined here."""
    offset: int
    is_global: bool


class _Object:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.machine, start, count = struct.unpack_from("<18xH20xQ12xH", data)
        self.sections = [_Section(*_SECTION.unpack_from(data, start + i * _SECTION.size)) for i in range(count)]
        table = next(section for section in self.sections if section.kind == _SYMBOL_TABLE)
        names = self.contents(self.sections[table.link])
        self.symbols = [
            _Symbol(names[name : names.index(0, name)].decode(), section, offset, info >> 4 == _GLOBAL)
            for name, info, _, section, offset, _ in _SYMBOL.iter_unpack(self.contents(table))
        ]
        self.places: dict[int, int] = {}
        """Where each loaded section starts in the image."""

    def contents(self, section: _Section) -> bytes:
        return self.data[section.offset : section.offset + section.size]

    def relocations(self) -> Iterator[tuple[int, int, _Symbol, int]]:
        """The place in the image, the kind, the symbol and the addend of each."""
        for section in self.sections:
            if section.kind == _RELOCATIONS and section.target in self.places:
                for offset, kind, symbol, addend in _RELOCATION.iter_unpack(self.contents(section)):
                    yield self.places[section.target] + offset, kind, self.symbols[symbol], addend


def imports(file: bytes) -> set[str]:
    """The names that an object file uses, and does not define."""
    return {symbol.name for symbol in _Object(file).symbols if symbol.is_global and not symbol.section}


def _placed(objects: Sequence[_Object], writable: bool, end: int) -> int:
    """Places the sections of one kind from `end` on, and gives the new end."""
    for item in objects:
        for number, section in enumerate(item.sections):
            if section.flags & _LOADED and bool(section.flags & _WRITABLE) == writable:
                item.places[number] = end + -end % max(section.alignment, 1)
                end = item.places[number] + section.size
    return end


class Image:
    """Loaded code, which is unloaded when this object goes. `outside` gives the address of what it does not define, or 0."""

    def __init__(self, files: Sequence[bytes], outside: Callable[[str], int]) -> None:
        objects = [*map(_Object, files)]
        machine = MACHINES[objects[0].machine]
        wanted = dict.fromkeys(x.name for item in objects for x in item.symbols if x.is_global and not x.section)
        stubs = {name: STUB_BYTES * number for number, name in enumerate(wanted)}
        code_bytes = _placed(objects, False, STUB_BYTES * len(stubs))
        size = _placed(objects, True, code_bytes + -code_bytes % mmap.PAGESIZE)
        self._pages = system.Pages(size)
        base = self._pages.address
        memory = memoryview((ctypes.c_char * size).from_address(base)).cast("B")

        self._addresses: dict[str, int] = {}
        for item in objects:
            for number, start in item.places.items():
                if (section := item.sections[number]).kind != _ZEROS:
                    memory[start : start + section.size] = item.contents(section)
            for symbol in item.symbols:
                if symbol.is_global and symbol.section:
                    self._addresses[symbol.name] = base + item.places[symbol.section] + symbol.offset

        found: dict[str, Targets] = {}
        for name, start in stubs.items():
            address = self._addresses.get(name) or outside(name)
            memory[start : start + STUB_BYTES] = machine.stub + struct.pack("<Q", address)
            near = address if name in self._addresses else base + start
            found[name] = Targets(address, near, base + start + STUB_SLOT)

        for item in objects:
            for at, kind, symbol, addend in item.relocations():
                if symbol.section:
                    address = base + item.places[symbol.section] + symbol.offset
                    targets = Targets(address, address, 0)
                elif not (targets := found[symbol.name]).address:
                    raise LoadError(f"the machine code needs the function {symbol.name!r}, which this system lacks")
                machine.relocate(memory[at:], base + at, kind, targets, addend)
        self._pages.make_executable(code_bytes)

    def address(self, name: str) -> int:
        """0 for a function that is not here."""
        return self._addresses.get(name, 0)
