"""The hash tables of dicts and sets.

A table is five lists. `keys`, `values` and `alive` have an entry for each key, in the order of their coming; a set uses
only the first. A slot holds the number of an entry, or EMPTY, or -2 - entry for one that has been removed. `marks` has
how many have been removed, where the next pop starts to look, and for a set what is known of its order.
"""

from __future__ import annotations

from typing import Any

from pir.capture.library.primitives import keep, placed, probe

EMPTY = -1
FEWEST_SLOTS = 8
DEAD, FINGER, ORDER = range(3)
BY_SLOT, BY_ENTRY, UNKNOWN = range(3)
"""How to find the order in which Python gives a set's keys."""
FRESH = 0, 0, BY_SLOT
"""The marks of a new table."""


def size(table: Any) -> int:
    return len(table[1]) - table[4][DEAD]


def find(table: Any, key: Any) -> int:
    """The entry of a key, or a negative number."""
    return probe(table[0], table[1], key)[1]


def remove(table: Any, key: Any) -> int:
    """Gives what `find` gave."""
    slots, keys, _, alive, marks = table
    slot, entry = probe(slots, keys, key)
    if entry >= 0:
        slots[slot] = -2 - entry
        marks[DEAD] += 1
        if alive:
            alive[entry] = False
    return entry


# Dicts


def assign(table: Any, key: Any, value: Any) -> None:
    slots, keys, values, alive, marks = table
    slot, entry = probe(slots, keys, key)
    if entry >= 0:
        values[entry] = value
    else:
        slots[slot], marks[FINGER] = len(keys), 0
        keys.append(key)
        values.append(value)
        alive.append(True)
        if 2 * len(keys) > len(slots):
            if marks[DEAD]:
                kept, marks[DEAD] = entries(table), 0
                keep(keys, kept)
                keep(values, kept)
                keep(alive, kept)
            placed(slots, keys, range(len(keys)), 3 * len(keys))


def entries(table: Any) -> Any:
    """Those of a dict, in order."""
    return [entry for entry, is_alive in enumerate(table[3]) if is_alive]


def remove_last(table: Any) -> Any:
    _, keys, values, alive, marks = table
    while not alive[-1 - marks[FINGER]]:
        marks[FINGER] += 1
    key = keys[-1 - marks[FINGER]]
    return key, values[remove(table, key)]


# Sets. They grow when CPython's do, and by as much.


def add(table: Any, key: Any) -> int:
    """Gives the slot of the key."""
    slots, keys, _, _, marks = table
    slot, entry = probe(slots, keys, key)
    if entry == EMPTY:
        slots[slot] = len(keys)
        keys.append(key)
        if 5 * len(keys) >= 3 * (len(slots) - 1):
            grow(table)
    elif marks[DEAD] and entry < 0:
        slots[slot], keys[-2 - entry] = -2 - entry, key
        marks[DEAD] -= 1
    return slot


def forget_given_order(table: Any) -> None:
    """Before a change to what may be a set from outside."""
    if table[4][ORDER] == BY_ENTRY:
        table[4][ORDER] = UNKNOWN


def grow(table: Any) -> None:
    resize(table, size(table) * (2 if size(table) > 50_000 else 4))


def resize(table: Any, least: int) -> None:
    slots, keys, _, _, marks = table
    keep(keys, members(table))
    placed(slots, keys, range(len(keys)), least)
    marks[DEAD] = 0


def members(table: Any) -> Any:
    """The entries of a set, by their slots."""
    return [entry for entry in table[0] if entry >= 0]


def remove_next(table: Any) -> Any:
    slots, keys, _, _, marks = table
    slot = marks[FINGER] % len(slots)
    while slots[slot] < 0:
        slot = (slot + 1) % len(slots)
    entry = slots[slot]
    slots[slot], marks[FINGER] = -2 - entry, slot + 1
    marks[DEAD] += 1
    return keys[entry]
