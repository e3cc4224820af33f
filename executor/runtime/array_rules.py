"""How a tensor array is stored and changed on the host. The interpreter runs these rules, and native code is made of them.

An array is one pool block, a table, and is known by its header. An entry of the table is a scalar itself; or the header
of a block, which the array holds a reference to, and the address and the sizes of a row-major tensor there.

An element first shares the block that it came in. Each block has a cost of its own, so from time to time the small elements
that are *loose* move onto shared pages. A long array then costs little more than its bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from pir.base.ownership import ALIGNMENT, Int, in_steps, is_loose
from pir.executor.abi import HEADER_BYTES, WORD, Header

Pointer = Any
"""`p[i]` is a word, `p.pointer(i)` a word that is a pointer, `p.at(i)` the address of one, and `p.record` its fields."""

LENGTH, WIDTH, GAP, CHANGES, LOW, HIGH, ENTRIES = range(7)
"""The table's words. Each entry has `WIDTH`, and before the first are `GAP` words that removals at the front have left.
The `CHANGES` since the last tidying concern the entries from `LOW` to `HIGH`."""
BLOCK, ADDRESS, SIZES = range(3)
"""An entry's words. Where ranks differ, -1 fills the sizes that an element lacks."""
BATCH = 256
"""An array is tidied after this many changes, and a page has the elements of about as many neighbours."""
PAGE_BYTES = 64 << 10


class Machine(Protocol):
    """What carries the rules out: Python, or the writer of generated code. Where `take` fails, the rule ends."""

    def branch(self, condition: Int, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any: ...

    def loop(self, start: Int, stop: Int, body: Callable[..., Any], state: Any = None) -> Any: ...

    def repeat(self, state: Any, holds: Callable[[Any], Int], body: Callable[[Any], Any]) -> Any: ...

    def min(self, a: Int, b: Int) -> Int: ...

    def max(self, a: Int, b: Int) -> Int: ...

    def take(self, nbytes: Int) -> Pointer: ...

    def release(self, header: Pointer) -> None: ...

    def move(self, target: Pointer, source: Pointer, nbytes: Int) -> None: ...

    def owned(self, array: Pointer, extra: Int) -> Pointer:
        """This and the next are the rules of the same names, which the runtime has as functions."""

    def tidy(self, array: Pointer, itemsize: Int) -> Pointer: ...


def _when(m: Machine, condition: Int, action: Callable[[], object]) -> None:
    m.branch(condition, lambda: (action(), ())[1], tuple)


def entry_width(rank: int) -> int:
    return SIZES + rank if rank else 1


def table_of(array: Pointer) -> Pointer:
    return array.at(HEADER_BYTES, 1)


def entry_of(array: Pointer, index: Int, width: Int) -> Pointer:
    table = table_of(array)
    return table.at(ENTRIES + table[GAP] + index * width)


def retain(header: Pointer) -> None:
    header.record(Header).count += 1


def _each_block(m: Machine, array: Pointer, action: Callable[[Pointer], object]) -> None:
    table = table_of(array)
    width = table[WIDTH]
    _when(m, width > 1, lambda: m.loop(0, table[LENGTH], lambda i: action(entry_of(array, i, width).pointer(BLOCK))))


def create(m: Machine) -> Pointer:
    table = table_of(array := m.take(ENTRIES * WORD))
    table[LENGTH] = table[WIDTH] = table[GAP] = 0
    _mark_tidy(table)
    return array


def _mark_tidy(table: Pointer) -> None:
    table[CHANGES], table[LOW], table[HIGH] = 0, 1 << 62, 0


def release(m: Machine, array: Pointer) -> None:
    _when(m, array.record(Header).count == 1, lambda: _each_block(m, array, m.release))
    m.release(array)


def owned(m: Machine, array: Pointer, extra: Int) -> Pointer:
    """Trades a reference to an array for the only reference to an equal one, with room for `extra` more words."""
    table = table_of(array)
    used, gap, holders = table[LENGTH] * table[WIDTH], table[GAP], array.record(Header).count
    needed = (ENTRIES + used + extra) * WORD

    def copy() -> Pointer:
        # A queue that nearly fills its table would otherwise be copied again after a few steps.
        spare = m.branch((gap > 0) & (holders == 1), lambda: needed // 4, lambda: 0)
        twin = m.take(in_steps(needed + spare, 2, ALIGNMENT, m.max))
        m.move(table_of(twin), table, ENTRIES * WORD)
        table_of(twin)[GAP] = 0
        m.move(table_of(twin).at(ENTRIES), table.at(ENTRIES + gap), used * WORD)
        _when(m, holders > 1, lambda: _each_block(m, twin, retain))
        m.release(array)
        return twin

    return m.branch((holders == 1) & (needed + gap * WORD <= array.record(Header).size), lambda: array, copy)


def put(m: Machine, array: Pointer, index: Int, inserts: Int, words: Sequence[Any], itemsize: int) -> Pointer:
    """Puts an entry before the one at `index`, or in its place. Takes over a reference to the array and to the element."""
    width = len(words)
    array = m.owned(array, m.branch(inserts, lambda: width, lambda: 0))
    table, entry = table_of(array), entry_of(array, index, width)
    later = table[LENGTH] - index

    def make_room() -> None:
        _when(m, later > 0, lambda: m.move(entry.at(width), entry, later * width * WORD))
        table[LENGTH], table[WIDTH] = table[LENGTH] + 1, width

    m.branch(inserts, make_room, lambda: m.release(entry.pointer(BLOCK)) if width > 1 else None)
    for word, item in enumerate(words):
        entry[word] = item
    if width == 1:
        return array
    _note(m, table, index, m.branch(later > 0, lambda: BATCH, lambda: 0))
    # Changes that lie far apart take longer to look through, so more of them are collected first.
    due = table[CHANGES] >= m.max(BATCH, (table[HIGH] - table[LOW]) // 64)
    return m.branch(due, lambda: m.tidy(array, itemsize), lambda: array)


def remove(m: Machine, array: Pointer, index: Int, width: int, read: Callable[[Pointer], Any]) -> tuple[Pointer, Any]:
    """Takes over a reference to the array. `read` gets the entry, and with it the array's reference to the element."""
    array = m.owned(array, 0)
    table, entry = table_of(array), entry_of(array, index, width)
    element, later = read(entry), table[LENGTH] - 1 - index

    def at_front() -> None:
        table[GAP] = table[GAP] + width
        table[LOW], table[HIGH] = table[LOW] - 1, table[HIGH] - 1  # only the first page empties, so nothing is noted

    def elsewhere() -> None:
        _when(m, later > 0, lambda: m.move(entry, entry.at(width), later * width * WORD))
        if width > 1:
            _note(m, table, index, BATCH)

    m.branch((index == 0) & (later > 0), at_front, elsewhere)
    table[LENGTH] = index + later
    return array, element


def _note(m: Machine, table: Pointer, index: Int, reach: Int) -> None:
    """An element that leaves may leave its neighbours on a page that is mostly empty, so they are looked at too."""
    table[CHANGES] = table[CHANGES] + 1
    table[LOW], table[HIGH] = m.min(table[LOW], index - reach), m.max(table[HIGH], index + 1 + reach)


def tidy(m: Machine, array: Pointer, itemsize: Int) -> Pointer:
    """Moves the loose elements among those that changed onto new pages."""
    table = table_of(array)
    width, end = table[WIDTH], m.min(table[HIGH], table[LENGTH])

    def weigh(index: Int) -> tuple[Pointer, Int, Int, Int]:
        entry = entry_of(array, index, width)
        nbytes = m.loop(SIZES, width, lambda word, total: total * m.max(entry[word], -entry[word]), itemsize)
        block = entry.pointer(BLOCK)
        return (
            entry,
            nbytes,
            (nbytes + WORD - 1) & -WORD,
            is_loose(block.record(Header).size, block.record(Header).count, nbytes),
        )

    def measure(state: tuple[Int, Int, Int]) -> tuple[Int, Int, Int]:
        index, total, count = state
        _, _, room, loose = weigh(index)
        return m.branch(loose, lambda: (index + 1, total + room, count + 1), lambda: (index + 1, total, count))

    def fill(start: Int, stop: Int, total: Int) -> None:
        page = m.take(total)

        def place(index: Int, used: Int) -> Int:
            entry, nbytes, room, loose = weigh(index)

            def copy() -> Int:
                target = page.at(HEADER_BYTES + used, 1)
                m.move(target, entry.pointer(ADDRESS), nbytes)
                m.release(entry.pointer(BLOCK))
                retain(page)
                entry[BLOCK], entry[ADDRESS] = page, target
                return used + room

            # As their neighbours leave, more elements are loose than were measured.
            return m.branch(loose & (used + room <= total), copy, lambda: used)

        m.loop(start, stop, place, 0)
        m.release(page)

    def one_page(start: Int) -> Int:
        stop, total, count = m.repeat((start, 0, 0), lambda s: (s[0] < end) & (s[1] < PAGE_BYTES), measure)
        _when(m, count > 1, lambda: fill(start, stop, total))
        return stop

    m.repeat(m.max(table[LOW], 0), lambda start: start < end, one_page)
    _mark_tidy(table)
    return array
