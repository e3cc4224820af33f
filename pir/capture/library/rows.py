"""The lists inside a list. They lie side by side in one pool, and each is known by its number.

A pool is six lists. `data` has the elements. For each row, `starts`, `sizes` and `rooms` say where they begin, how many
there are, and how many would fit. `holds` has twice the times that the row is in its outer list, plus 1 while it is in
`free`, whose rows a new one may take the place of.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from pir.capture.library.primitives import keep


def add(pool: Any, items: Any, held: Any, numbers: Any) -> int:
    """Gives the number of a new row. Variables may still refer to the rows in `held`, or without it to any.

    If the items are rows of another pool, `numbers` has theirs. Each is copied once, however often it is there.
    """
    starts, sizes, rooms, holds, free, data = pool
    row, size = _unused(holds, free, held) if held is not None and free else -1, len(items)
    if row < 0:
        row = len(starts)
        starts.append(0)
        sizes.append(0)
        rooms.append(0)
        holds.append(0)
    if rooms[row] < size:
        starts[row], rooms[row] = len(data), max(size, 2 * rooms[row])
    start, first = starts[row], None if numbers is None else [-1] * (max(numbers, default=0) + 1)
    for i in range(size):
        if first is None:
            _put(data, start + i, items[i])
        elif first[numbers[i]] < 0:
            first[numbers[i]] = start + i
            _put(data, start + i, items[i].copy())
        else:
            _put(data, start + i, data[first[numbers[i]]])
    while len(data) < start + rooms[row]:
        data.append(data[-1])
    sizes[row], holds[row] = size, 2
    return row


def _put(data: Any, at: int, item: Any) -> None:
    if at < len(data):
        data[at] = item
    else:
        data.append(item)


def _unused(holds: Any, free: Any, held: Any) -> int:
    found, left = -1, len(free)
    while found < 0 and left > 0:
        row, left = free.pop(0), left - 1
        is_held = False
        for other in held:
            is_held |= other == row
        if holds[row] > 1:
            holds[row] -= 1
        elif is_held:
            free.append(row)
        else:
            found = row
    return found


def retain(pool: Any, row: int) -> None:
    pool[3][row] += 2


def release(pool: Any, row: int) -> None:
    holds, free = pool[3:5]
    holds[row] -= 2
    if holds[row] == 0:
        holds[row] = 1
        free.append(row)


def recount(pool: Any, kept: Any) -> None:
    holds, free = pool[3:5]
    for row in range(len(holds)):
        holds[row] = 0
    for row in kept:
        holds[row] += 2
    keep(free, range(0))
    for row in range(len(holds)):
        if holds[row] == 0:
            holds[row] = 1
            free.append(row)


def append(pool: Any, row: int, item: Any) -> None:
    starts, sizes, rooms, _, _, data = pool
    start, size = starts[row], sizes[row]
    if size == rooms[row]:
        starts[row], rooms[row] = len(data), 2 * size + 2
        for i in range(2 * size + 2):
            data.append(data[start + i] if i < size else item)
    data[starts[row] + size] = item
    sizes[row] = size + 1


def insert(items: Any, at: int, item: Any) -> None:
    items.append(item)
    for i in range(len(items) - 1, at, -1):
        items[i], items[i - 1] = items[i - 1], items[i]


def pop(pool: Any, row: int, at: int) -> Any:
    starts, sizes, _, _, _, data = pool
    item = data[starts[row] + at]
    sizes[row] -= 1
    for i in range(starts[row] + at, starts[row] + sizes[row]):
        data[i] = data[i + 1]
    return item


def pop_last(pool: Any, row: int) -> Any:
    starts, sizes, _, _, _, data = pool
    sizes[row] -= 1
    return data[starts[row] + sizes[row]]


def reorder(items: Any, positions: Any) -> None:
    """`keep`, for a row."""
    kept = [items[i] for i in positions]
    while items:
        items.pop()
    copy_into(items, kept)


def copy_into(result: Any, items: Any) -> None:
    for item in items:
        result.append(item)


def flattened(items: Any) -> Any:
    width = len(items[0]) if items else 0
    if any(len(row) != width for row in items):
        raise ValueError("the lists in this list differ in length, so they make no array")
    return np.array([item for row in items for item in row]), len(items), width


def as_records(items: Any) -> Any:
    return [_record(item) for item in items]


def _record(x: Any) -> Any:
    if isinstance(x, dict):
        return {key: _record(item) for key, item in x.items()}
    return tuple([_record(item) for item in x]) if isinstance(x, (list, tuple)) else x
