"""What the definitions of Python's containers are made of. `methods.RULES` has the rule for each."""

from __future__ import annotations

from typing import Any


class _Primitive:
    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, *args: Any) -> Any:
        raise NotImplementedError(f"only pir.jit calls {self.__name__}")


append, insert, pop = list.append, list.insert, list.pop

in_columns = _Primitive("in_columns")
"""(items): readies a list for positions that only the run knows."""
keep = _Primitive("keep")
"""(items, positions): leaves a list with the elements at these positions, which are not negative."""
as_items = _Primitive("as_items")
"""(content, layout): for `sized`, the `Items` that a list's content passes through an If or a While as."""
as_table = _Primitive("as_table")
"""(content): the same for a dict whose keys are known."""
as_list = _Primitive("as_list")
"""(items): a new list with the elements of a list or a deque."""
made = _Primitive("made")
"""(cls, setting): an empty deque, set, defaultdict or Counter."""
value_for = _Primitive("value_for")
"""(entries, key): `entries[key]`, as for a plain dict."""
rolled = _Primitive("rolled")
"""(items): what to iterate over so that the loop is not unrolled."""
sorting = _Primitive("sorting")
"""(keys, reverse): the positions of a stable sort, or None if it takes comparisons one by one."""
less = _Primitive("less")
"""(x, y): `bool(x < y)`."""
matches = _Primitive("matches")
"""(x, y): how containers compare their elements."""
probe = _Primitive("probe")
"""(slots, keys, key): the slot where the key is or would go, and what that slot holds."""
is_at_home = _Primitive("is_at_home")
"""(slots, key, slot): whether this is the first slot that the key tries."""
placed = _Primitive("placed")
"""(slots, keys, entries, least): fills `slots` anew with these entries, in a size that is above `least`."""
table = _Primitive("table")
"""(container): the lists of a dict or a set, for reading."""
changed = _Primitive("changed")
"""(container, function, *args): `function(lists, *args)`, which changes the lists of a dict or a set."""
unordered = _Primitive("unordered")
"""(items): what to iterate over where the order does not matter."""
other_than = _Primitive("other_than")
"""(x, constant): `x`, which on this path is not that constant."""
resumable = _Primitive("resumable")
"""(generator): the same for any number of uses. Each runs its code from the start, so it keeps its state outside."""
require = _Primitive("require")
"""(condition, message): fails the run otherwise."""
