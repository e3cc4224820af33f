"""The methods of sets. Each adds keys in the order that CPython's does, which decides the order of the result."""

from __future__ import annotations

from typing import Any

from pir.capture.library.primitives import changed, is_at_home, keep, made, require, rolled, table, unordered
from pir.capture.library.table import defines
from pir.capture.library.tables import (
    BY_ENTRY,
    BY_SLOT,
    DEAD,
    ORDER,
    UNKNOWN,
    add,
    grow,
    members,
    remove,
    remove_next,
    resize,
    size,
)

_SETS = set, frozenset
_NO_ORDER = "a program cannot tell in which order Python gives the elements of this set; use sorted"


def keys_of(own: Any) -> Any:
    """In Python's order, where that is known."""
    keys = own[1].copy()
    if own[4][ORDER] != BY_ENTRY:
        keep(keys, members(own))
    return keys


def ordered_keys(own: Any) -> Any:
    require(own[4][ORDER] != UNKNOWN, _NO_ORDER)
    return keys_of(own)


def _follow(own: Any, other: Any) -> None:
    """The keys of `own` have come in the order of `other`."""
    if isinstance(other, set) and table(other)[4][ORDER] == UNKNOWN:
        own[4][ORDER] = UNKNOWN


def _make_room(own: Any, count: int) -> None:
    if 5 * (len(own[1]) + count) >= 3 * (len(own[0]) - 1):
        resize(own, 2 * (size(own) + count))


def _merge(own: Any, items: Any) -> None:
    if isinstance(items, _SETS):
        _merge_set(own, items)
    else:
        if type(items) is dict:
            _make_room(own, len(items))
        for key in rolled(items):
            add(own, key)


def _merge_set(own: Any, items: Any) -> None:
    """An empty set takes over the slots of another that has as many. Those of one from outside are not known."""
    if not items:
        return
    _make_room(own, len(items))
    other: Any = table(items) if isinstance(items, set) else None
    is_new = len(own[1]) == 0
    is_foreign = other is None or other[4][ORDER] == BY_ENTRY
    if not is_foreign and is_new and len(own[0]) == len(other[0]) and not other[4][DEAD]:
        for slot, entry in enumerate(other[0]):
            own[0][slot] = entry
        for key in other[1]:
            own[1].append(key)
    else:
        for key in rolled(unordered(items)):
            slot = add(own, key)
            if is_foreign and is_new and not is_at_home(own[0], key, slot):
                own[4][ORDER] = UNKNOWN
    _follow(own, items)


def _as_given(own: Any, keys: Any) -> None:
    _make_room(own, len(keys))
    for key in rolled(keys):
        add(own, key)
    own[4][ORDER] = BY_ENTRY


def from_outside(keys: Any) -> Any:
    """A set that gives its keys in this order."""
    result = made(set, None)
    changed(result, _as_given, keys)
    return result


def _of_constants(own: Any, keys: Any) -> None:
    _make_room(own, len(keys))
    for key in rolled(keys):
        if not is_at_home(own[0], key, add(own, key)):
            own[4][ORDER] = UNKNOWN


def of_constants(keys: Any) -> Any:
    """Python makes a display of three constants or more from a frozenset, whose order is its compiler's matter."""
    result = made(set, None)
    changed(result, _of_constants, keys)
    return result


@defines("set", home="builtins")
@defines("set.copy", home="builtins")
def _set(items: Any = (), /) -> Any:
    result = made(set, None)
    changed(result, _merge, items)
    return result


@defines("set.add", home="builtins")
def _add(keys: Any, key: Any, /) -> None:
    changed(keys, add, key)


@defines("set.discard", home="builtins")
def _discard(keys: Any, key: Any, /) -> None:
    changed(keys, remove, key)


@defines("set.remove", home="builtins")
def _remove(keys: Any, key: Any, /) -> None:
    if changed(keys, remove, key) < 0:
        raise KeyError(key)


@defines("set.pop", home="builtins")
def _pop(keys: Any, /) -> Any:
    if not keys:
        raise KeyError("pop from an empty set")
    require(table(keys)[4][ORDER] == BY_SLOT, _NO_ORDER)
    return changed(keys, remove_next)


@defines("set.update", "set.__ior__", home="builtins")
def _update(keys: Any, /, *others: Any) -> None:
    for other in others:
        if other is not keys:
            changed(keys, _merge, other if isinstance(other, (set, frozenset, dict, list)) else list(other))


@defines("set.union", "set.__or__", home="builtins")
def _union(keys: Any, /, *others: Any) -> Any:
    result = _set(keys)
    _update(result, *[other for other in others if other is not keys])
    return result


def _kept(items: Any, other: Any, wanted: bool) -> Any:
    """The set of those items that are in `other`, or that are not."""
    result = {key for key in unordered(items) if (key in other) == wanted}
    changed(result, _follow, items)
    return result


@defines("set.intersection", "set.__and__", home="builtins")
def _intersection(keys: Any, /, *others: Any) -> Any:
    for other in others:
        if other is keys:
            keys = _set(keys)
        elif isinstance(other, _SETS) and len(other) > len(keys):
            keys = _kept(keys, other, True)
        else:
            keys = _kept(other, keys, True)
    return keys if others else _set(keys)


def _take_over(own: Any, other: Any) -> None:
    for mine, theirs in zip(own[:2], other[:2], strict=True):
        mine.clear()
        mine.extend(theirs)
    own[4][DEAD], own[4][ORDER] = other[4][DEAD], other[4][ORDER]


@defines("set.intersection_update", "set.__iand__", home="builtins")
def _intersection_update(keys: Any, /, *others: Any) -> None:
    changed(keys, _take_over, table(_intersection(keys, *others)))


@defines("set.clear", home="builtins")
def _clear(keys: Any, /) -> None:
    changed(keys, _take_over, table(made(set, None)))


def _remove_all(own: Any, items: Any) -> None:
    for key in rolled(items):
        remove(own, key)
    if own[4][DEAD] > (len(own[0]) - 1) // 4:
        grow(own)


@defines("set.difference_update", "set.__isub__", home="builtins")
def _difference_update(keys: Any, /, *others: Any) -> None:
    for other in others:
        if other is keys:
            _clear(keys)
        else:
            changed(keys, _remove_all, list(unordered(other)))


@defines("set.difference", "set.__sub__", home="builtins")
def _difference(keys: Any, other: Any = (), /, *others: Any) -> Any:
    if (isinstance(other, _SETS) or type(other) is dict) and len(keys) >> 2 <= len(other):
        result = _kept(keys, other, False)
    else:
        result = _set(keys)
        _difference_update(result, other)
    _difference_update(result, *others)
    return result


def _toggle(own: Any, items: Any) -> None:
    for key in rolled(unordered(items)):
        if remove(own, key) < 0:
            add(own, key)
    _follow(own, items)


@defines("set.symmetric_difference_update", "set.__ixor__", home="builtins")
def _symmetric_difference_update(keys: Any, other: Any, /) -> None:
    if other is keys:
        _clear(keys)
    else:
        changed(keys, _toggle, other if isinstance(other, _SETS) or type(other) is dict else _set(other))


@defines("set.symmetric_difference", "set.__xor__", home="builtins")
def _symmetric_difference(keys: Any, other: Any, /) -> Any:
    result = _set(other)
    _symmetric_difference_update(result, keys)
    return result


@defines("set.isdisjoint", home="builtins")
def _isdisjoint(keys: Any, other: Any, /) -> bool:
    return not any(key in keys for key in unordered(other))


@defines("set.issuperset", "set.__ge__", home="builtins")
def _issuperset(keys: Any, other: Any, /) -> bool:
    return all(key in keys for key in unordered(other))


@defines("set.issubset", "set.__le__", home="builtins")
def _issubset(keys: Any, other: Any, /) -> bool:
    return _issuperset(other if isinstance(other, _SETS) else _set(other), keys)


@defines("set.__lt__", home="builtins")
def _is_less(keys: Any, other: Any, /) -> bool:
    return len(keys) < len(other) and _issuperset(other, keys)


@defines("set.__gt__", home="builtins")
def _is_more(keys: Any, other: Any, /) -> bool:
    return len(keys) > len(other) and _issuperset(keys, other)


def are_equal(keys: Any, other: Any) -> bool:
    return len(keys) == len(other) and _issuperset(keys, other)
