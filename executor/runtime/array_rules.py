"""How a tensor array is stored and changed on the host. The interpreter runs these rules, and native code is made of them.

An array is one pool block, a table, and is known by its header. An entry of the table is a scalar itself; or the header
of a block, which the array holds a reference to, and the address and the sizes of a row-major tensor there.

An element first shares the block that it came in. Each block has a cost of its own, so from time to time the small elements
that are *loose* move onto shared pages. A long array then costs little more than its bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from ctypes import Structure, c_int64, c_void_p, sizeof
from typing import Protocol, Self, TypeVar

from pir.base.dtypes import DType, is_complex
from pir.base.ownership import ALIGNMENT, in_steps, is_loose
from pir.base.symbols import Symbol
from pir.executor.abi import HEADER_BYTES, WORD, Header

BATCH = 256
"""An array is tidied after this many changes, and a page has the elements of about as many neighbours."""
PAGE_BYTES = 64 << 10


class Table(Structure):
    """The start of an array's block. The entries follow it."""

    _fields_ = [
        ("length", c_int64),
        ("width", c_int64),  # the words of an entry
        ("gap", c_int64),  # the words before the first entry, for changes at the front
        ("changes", c_int64),  # since the last tidying
        ("low", c_int64),  # this and the next bound the entries that they concern
        ("high", c_int64),
    ]


class Entry(Structure):
    """An element that is no scalar. Its sizes follow. Where ranks differ, -1 fills those that it lacks."""

    _fields_ = [("block", c_void_p), ("data", c_void_p)]


TABLE_WORDS, ENTRY_WORDS = sizeof(Table) // WORD, sizeof(Entry) // WORD

P = TypeVar("P", bound="Pointer")
"""`Address`, or a register of generated code. A register may hold a number too, so a number is an `int | P`."""
State = TypeVar("State")


class Record(Protocol[P]):
    def __getattr__(self, name: str, /) -> int | P: ...

    def __setattr__(self, name: str, value: int | P, /) -> None: ...


class Pointer(Symbol, Protocol):
    def __getitem__(self, word: int | Self, /) -> int | Self: ...

    def __setitem__(self, word: int | Self, value: int | Self, /) -> None: ...

    def at(self, index: int | Self, itemsize: int = WORD, /) -> Self: ...

    def record(self, layout: type[Structure], /) -> Record[Self]: ...


class Machine(Protocol[P]):
    """What carries the rules out: Python, or the writer of generated code. Where `take` fails, the rule ends."""

    def branch(self, condition: int | P, then: Callable[[], State], otherwise: Callable[[], State]) -> State: ...

    def loop(self, start: int | P, stop: int | P, body: Callable[[int | P, State], State], state: State) -> State: ...

    def repeat(self, state: State, holds: Callable[[State], int | P], body: Callable[[State], State]) -> State: ...

    def min(self, a: int | P, b: int | P, /) -> int | P: ...

    def max(self, a: int | P, b: int | P, /) -> int | P: ...

    def pointer(self, field: int | P, /) -> P:
        """What was read from a record's field that is a pointer."""

    def take(self, nbytes: int | P) -> P: ...

    def release(self, header: P) -> None: ...

    def move(self, target: P, source: P, nbytes: int | P) -> None: ...

    def owned(self, array: P, extra: int | P) -> P:
        """This and the next are the rules of the same names, which the runtime has as functions."""

    def tidy(self, array: P, itemsize: int | P) -> P: ...


def _when(m: Machine[P], condition: int | P, action: Callable[[], object]) -> None:
    m.branch(condition, lambda: (action(), ())[1], tuple)


def entry_width(rank: int, dtype: DType) -> int:
    """A complex scalar may not fit in a word, and is kept as a tensor is."""
    return ENTRY_WORDS + rank if rank or is_complex(dtype) else 1


def _data(header: P) -> P:
    return header.at(HEADER_BYTES, 1)


def table_of(array: P) -> Record[P]:
    return _data(array).record(Table)


def entry_of(array: P, index: int | P, width: int | P) -> P:
    return _data(array).at(TABLE_WORDS + table_of(array).gap + index * width)


def size_of(entry: P, axis: int | P) -> int | P:
    return entry[ENTRY_WORDS + axis]


def _block(m: Machine[P], entry: P) -> P:
    return m.pointer(entry.record(Entry).block)


def retain(header: P) -> None:
    header.record(Header).count += 1


def _each_block(m: Machine[P], array: P, action: Callable[[P], object]) -> None:
    table = table_of(array)
    width = table.width

    def visit(index: int | P, _: tuple[()]) -> tuple[()]:
        action(_block(m, entry_of(array, index, width)))
        return ()

    _when(m, width > 1, lambda: m.loop(0, table.length, visit, ()))


def create(m: Machine[P]) -> P:
    table = table_of(array := m.take(sizeof(Table)))
    table.length = table.width = table.gap = 0
    _mark_tidy(table)
    return array


def _mark_tidy(table: Record[P]) -> None:
    table.changes, table.low, table.high = 0, 1 << 62, 0


def release(m: Machine[P], array: P) -> None:
    _when(m, array.record(Header).count == 1, lambda: _each_block(m, array, m.release))
    m.release(array)


def owned(m: Machine[P], array: P, extra: int | P) -> P:
    """Trades a reference to an array for the only reference to an equal one, with room for `extra` more words."""
    table = table_of(array)
    used, gap, holders = table.length * table.width, table.gap, array.record(Header).count
    needed = (TABLE_WORDS + used + extra) * WORD

    def copy() -> P:
        # A queue that nearly fills its table would otherwise be copied again after a few steps.
        spare = m.branch((gap > 0) & (holders == 1), lambda: needed // 4, lambda: 0)
        twin = m.take(in_steps(needed + spare, 2, ALIGNMENT, m.max))
        m.move(_data(twin), _data(array), sizeof(Table))
        table_of(twin).gap = 0
        m.move(_data(twin).at(TABLE_WORDS), _data(array).at(TABLE_WORDS + gap), used * WORD)
        _when(m, holders > 1, lambda: _each_block(m, twin, retain))
        m.release(array)
        return twin

    return m.branch((holders == 1) & (needed + gap * WORD <= array.record(Header).size), lambda: array, copy)


def has_room(array: P) -> int | P:
    """Whether one more scalar fits at the end, of an array that nothing else holds."""
    table, header = table_of(array), array.record(Header)
    return (header.count == 1) & ((TABLE_WORDS + table.gap + table.length + 1) * WORD <= header.size)


def _make_room(m: Machine[P], array: P, index: int | P, width: int) -> None:
    table, entry = table_of(array), entry_of(array, index, width)
    later = table.length - index
    _when(m, later > 0, lambda: m.move(entry.at(width), entry, later * width * WORD))
    table.length, table.width = table.length + 1, width


def opening(m: Machine[P], array: P, index: int | P, inserts: int | P) -> P:
    """Trades a reference to an array of scalars for the only one to an array whose entry at `index` may be written."""

    def with_gap(own: P) -> P:
        length = table_of(own).length
        wider = m.owned(own, length // 2 + 1)
        first = entry_of(wider, 0, 1)
        m.move(first.at(length // 2 + 1), first, length * WORD)
        table_of(wider).gap = length // 2 + 1
        return wider

    def at_front() -> P:
        own = m.owned(array, 0)
        result = m.branch(table_of(own).gap == 0, lambda: with_gap(own), lambda: own)
        table = table_of(result)
        table.gap, table.length = table.gap - 1, table.length + 1
        return result

    def elsewhere() -> P:
        result = m.owned(array, 1)
        _make_room(m, result, index, 1)
        return result

    is_first = (index == 0) & (table_of(array).length > 0)
    return m.branch(inserts, lambda: m.branch(is_first, at_front, elsewhere), lambda: m.owned(array, 0))


def put(m: Machine[P], array: P, index: int | P, inserts: int | P, words: Sequence[int | P], itemsize: int) -> P:
    """Puts an entry before the one at `index`, or in its place. Takes over a reference to the array and to the element."""
    width = len(words)
    if width == 1:
        array = opening(m, array, index, inserts)
        entry_of(array, index, 1)[0] = words[0]
        return array
    array = m.owned(array, m.branch(inserts, lambda: width, lambda: 0))
    table, entry = table_of(array), entry_of(array, index, width)
    later = table.length - index
    m.branch(inserts, lambda: _make_room(m, array, index, width), lambda: m.release(_block(m, entry)))
    for word, item in enumerate(words):
        entry[word] = item
    _note(m, table, index, m.branch(later > 0, lambda: BATCH, lambda: 0))
    # Changes that lie far apart take longer to look through, so more of them are collected first.
    due = table.changes >= m.max(BATCH, (table.high - table.low) // 64)
    return m.branch(due, lambda: m.tidy(array, itemsize), lambda: array)


def remove(m: Machine[P], array: P, index: int | P, width: int, read: Callable[[P], State]) -> tuple[P, State]:
    """Takes over a reference to the array. `read` gets the entry, and with it the array's reference to the element."""
    array = m.owned(array, 0)
    table, entry = table_of(array), entry_of(array, index, width)
    element, later = read(entry), table.length - 1 - index

    def at_front() -> None:
        table.gap = table.gap + width
        table.low, table.high = table.low - 1, table.high - 1  # only the first page empties, so nothing is noted

    def elsewhere() -> None:
        _when(m, later > 0, lambda: m.move(entry, entry.at(width), later * width * WORD))
        if width > 1:
            _note(m, table, index, BATCH)

    m.branch((index == 0) & (later > 0), at_front, elsewhere)
    table.length = index + later
    return array, element


def _note(m: Machine[P], table: Record[P], index: int | P, reach: int | P) -> None:
    """An element that leaves may leave its neighbours on a page that is mostly empty, so they are looked at too."""
    table.changes = table.changes + 1
    table.low, table.high = m.min(table.low, index - reach), m.max(table.high, index + 1 + reach)


def tidy(m: Machine[P], array: P, itemsize: int | P) -> P:
    """Moves the loose elements among those that changed onto new pages."""
    table = table_of(array)
    width, end = table.width, m.min(table.high, table.length)
    nothing: int | P = 0

    def weigh(index: int | P) -> tuple[P, int | P, int | P, int | P]:
        entry = entry_of(array, index, width)
        nbytes = m.loop(ENTRY_WORDS, width, lambda word, total: total * m.max(entry[word], -entry[word]), itemsize)
        block = _block(m, entry)
        return (
            entry,
            nbytes,
            (nbytes + WORD - 1) & -WORD,
            is_loose(block.record(Header).size, block.record(Header).count, nbytes),
        )

    def measure(state: tuple[int | P, int | P, int | P]) -> tuple[int | P, int | P, int | P]:
        index, total, count = state
        _, _, room, loose = weigh(index)
        return m.branch(loose, lambda: (index + 1, total + room, count + 1), lambda: (index + 1, total, count))

    def fill(start: int | P, stop: int | P, total: int | P) -> None:
        page = m.take(total)

        def place(index: int | P, used: int | P) -> int | P:
            entry, nbytes, room, loose = weigh(index)

            def copy() -> int | P:
                target = page.at(HEADER_BYTES + used, 1)
                m.move(target, m.pointer(entry.record(Entry).data), nbytes)
                m.release(_block(m, entry))
                retain(page)
                fields = entry.record(Entry)
                fields.block, fields.data = page, target
                return used + room

            # As their neighbours leave, more elements are loose than were measured.
            return m.branch(loose & (used + room <= total), copy, lambda: used)

        m.loop(start, stop, place, nothing)
        m.release(page)

    def one_page(start: int | P) -> int | P:
        stop, total, count = m.repeat((start, nothing, nothing), lambda s: (s[0] < end) & (s[1] < PAGE_BYTES), measure)
        _when(m, count > 1, lambda: fill(start, stop, total))
        return stop

    m.repeat(m.max(table.low, 0), lambda start: start < end, one_page)
    _mark_tidy(table)
    return array
