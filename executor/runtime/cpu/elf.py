"""Links object files into this process, on Linux x86-64.

LLVM's large code model leaves only absolute addresses to fill in, and our code has no unwind tables, constructors or
thread-local data. So this is all that loading takes.
"""

from __future__ import annotations

import ctypes
import mmap
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pir.errors import LoadError

_SECTION, _SYMBOL, _RELOCATION = map(struct.Struct, ("<IIQQQQIIQQ", "<IBBHQQ", "<QIIq"))
_SYMBOL_TABLE, _RELOCATIONS, _LOADED, _GLOBAL, _ABSOLUTE_64 = 2, 4, 2, 1, 1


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


class _Object:
    def __init__(self, data: bytes) -> None:
        self.data = data
        (start,), (count,) = struct.unpack_from("<Q", data, 40), struct.unpack_from("<H", data, 60)
        self.sections = [_Section(*_SECTION.unpack_from(data, start + i * _SECTION.size)) for i in range(count)]
        self.places: dict[int, int] = {}
        """Where each loaded section starts in the image."""

    def contents(self, section: _Section) -> bytes:
        return self.data[section.offset : section.offset + section.size]

    def symbols(self, base: int) -> list[tuple[str, int | None, bool]]:
        """The name of each, its address if it is defined here, and whether other objects may use it."""
        table = next(section for section in self.sections if section.kind == _SYMBOL_TABLE)
        names = self.contents(self.sections[table.link])
        return [
            (
                names[name : names.index(0, name)].decode(),
                base + self.places[home] + value if home in self.places else None,
                info >> 4 == _GLOBAL,
            )
            for name, info, _, home, value, _ in _SYMBOL.iter_unpack(self.contents(table))
        ]


class Image:
    """Loaded code, which is unloaded when this object goes. `outside` gives the address of what it does not define."""

    def __init__(self, files: Sequence[bytes], outside: Callable[[str], int]) -> None:
        objects, size = [*map(_Object, files)], 0
        for item in objects:
            for number, section in enumerate(item.sections):
                if section.flags & _LOADED:
                    item.places[number] = size = size + -size % max(section.alignment, 1)
                    size += section.size
        self._memory = memory = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
        base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        tables = [item.symbols(base) for item in objects]
        self._addresses = {name: at for table in tables for name, at, shared in table if shared and at is not None}
        for item, table in zip(objects, tables, strict=True):
            for number, start in item.places.items():
                memory[start : start + item.sections[number].size] = item.contents(item.sections[number])
            found = [at or self._addresses.get(name) or shared and outside(name) for name, at, shared in table]
            for section in item.sections:
                if section.kind == _RELOCATIONS:
                    for offset, kind, symbol, addend in _RELOCATION.iter_unpack(item.contents(section)):
                        if kind != _ABSOLUTE_64 or not found[symbol]:
                            raise LoadError(f"the machine code cannot be linked to {table[symbol][0]!r}")
                        struct.pack_into("<q", memory, item.places[section.target] + offset, found[symbol] + addend)
        protect = ctypes.CDLL(None, use_errno=True).mprotect
        if protect(ctypes.c_void_p(base), ctypes.c_size_t(len(memory)), mmap.PROT_READ | mmap.PROT_EXEC):
            raise LoadError(f"this system does not let generated code run (errno {ctypes.get_errno()}): use -O0")

    def address(self, name: str) -> int:
        """0 for a function that is not here."""
        return self._addresses.get(name, 0)
