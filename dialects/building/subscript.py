"""NumPy's subscripts, as ops: `x[key]`, and `x` with `x[key]` replaced."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from pir.base.dtypes import kind_of
from pir.dialects.building.value import Value
from pir.dialects.slicing import Path, Step, part_at, with_part

if TYPE_CHECKING:
    from pir.dialects.building.builder import Builder


def _entries(b: Builder, x: Value, key: Any) -> list[Any]:
    """One entry per axis of `x`, a slice or an integer value, with None kept where it adds an axis."""
    entries: list[Any] = []
    for entry in key if isinstance(key, tuple) else (key,):
        if entry is None or entry is ... or isinstance(entry, slice):
            entries.append(entry)
            continue
        index = b.value(entry, np.int64 if isinstance(entry, list) and not entry else None)
        if kind_of(index.dtype) in "fc" or (index.dtype.kind == "b" and not index.rank):
            raise b.error(f"a {index.type} cannot be an index")
        entries += [index] * (index.rank if index.dtype.kind == "b" else 1)
    spare = x.rank - sum(entry is not None and entry is not ... for entry in entries)
    dots = [i for i, entry in enumerate(entries) if entry is ...]
    if spare < 0 or len(dots) > 1:
        raise b.error(f"too many indices for a {x.type}")
    at = dots[0] if dots else len(entries)
    entries = entries[:at] + [slice(None)] * spare + entries[at + 1 :]
    for i, mask in enumerate(entries):
        if isinstance(mask, Value) and mask.dtype.kind == "b":
            axis = sum(entry is not None for entry in entries[:i])
            entries[i : i + mask.rank] = b.nonzero(_fitting(b, mask, x, axis))
    return entries


def _fitting(b: Builder, mask: Value, x: Value, first: int) -> Value:
    """`mask`, checked to have the shape of the axes of `x` from `first` on."""
    message = f"a mask must have the shape of the axes that it covers, from axis {first} of a {x.type}"
    for own, size in zip(b.dims(mask), b.dims(x)[first:], strict=False):
        if isinstance(same := own == size, Value):
            mask = b.check(mask, same, message)
        elif not same:
            raise b.error(f"{message}, but is a {mask.type}")
    return mask


def _is_whole(entry: Any) -> bool:
    return isinstance(entry, slice) and entry.start is None and entry.stop is None and entry.step is None


def _slices(entries: list[Any]) -> dict[int, slice]:
    return {axis: entry for axis, entry in enumerate(entries) if isinstance(entry, slice) and not _is_whole(entry)}


def _has_index_tensor(entries: list[Any]) -> bool:
    return any(isinstance(entry, Value) and entry.rank for entry in entries)


def _positions(b: Builder, entries: list[Any]) -> tuple[Path, list[Any]]:
    """The steps for the entries that are positions, and the entries for the axes that are then left.

    Positions go first and from the left, so that each view on the way is as small and as dense as can be.
    """
    path: Path = []
    rest: list[Any] = []
    for entry in entries:
        if isinstance(entry, Value):
            path.append(Step(len(rest), [b.size_value(entry)]))
        else:
            rest.append(entry)
    return path, rest


def _gathering_order(entries: list[Any]) -> list[int] | None:
    """An order of the axes with the indexed ones first, where NumPy puts them if tensors of indices stand apart."""
    axes = [axis for axis, entry in enumerate(entries) if isinstance(entry, Value)]
    if not any(entries[axis].rank for axis in axes) or axes[-1] - axes[0] < len(axes):
        return None
    return [*axes, *(axis for axis in range(len(entries)) if axis not in axes)]


def _with_new_axes(b: Builder, x: Value, key: Any) -> tuple[Value, list[Any], list[int]]:
    entries = _entries(b, x, key)
    added = [axis for axis, entry in enumerate(entries) if entry is None]
    return b.unsqueeze(x, added) if added else x, [slice(None) if e is None else e for e in entries], added


def _lone_flag(b: Builder, key: Any) -> Value | None:
    """A key that is one bool, as a mask of length 1. It picks all of a tensor or nothing, along a new first axis."""
    entry = key[0] if isinstance(key, tuple) and len(key) == 1 else key
    if isinstance(entry, Value | np.ndarray | np.bool_) and entry.dtype == np.bool_ and not entry.shape:
        return b.unsqueeze(entry, 0)
    return None


def read(b: Builder, x: Value, key: Any) -> Value:
    if (flag := _lone_flag(b, key)) is not None:
        return read(b, b.unsqueeze(x, 0), flag)
    x, entries, _ = _with_new_axes(b, x, key)
    if order := _gathering_order(entries):
        x, entries = b.transpose(x, order), [entries[axis] for axis in order]
    if _has_index_tensor(entries):
        axes = [axis for axis, entry in enumerate(entries) if isinstance(entry, Value)]
        return b.gather(b.slice(x, _slices(entries)), [entries[axis] for axis in axes], axes[0])
    positions, rest = _positions(b, entries)
    return b.slice(part_at(b, x, positions), _slices(rest))


def write(b: Builder, x: Value, key: Any, update: Any) -> Value:
    if (flag := _lone_flag(b, key)) is not None:
        return b.squeeze(write(b, b.unsqueeze(x, 0), flag, update), 0)
    update = b.value(update, x.dtype).astype(x.dtype)
    x, entries, added = _with_new_axes(b, x, key)
    if order := _gathering_order(entries):
        moved = _write(b, b.transpose(x, order), [entries[axis] for axis in order], update)
        result = b.transpose(moved, [order.index(axis) for axis in range(x.rank)])
    else:
        result = _write(b, x, entries, update)
    return b.squeeze(result, added) if added else result


def _write(b: Builder, x: Value, entries: list[Any], update: Value) -> Value:
    slices, indices = _slices(entries), [entry for entry in entries if isinstance(entry, Value)]
    spare = update.rank - (x.rank - len(indices) + max((index.rank for index in indices), default=0))
    if spare > 0:  # as in NumPy, the update may have more axes, if its first sizes are 1
        update = b.squeeze(update, range(spare))
    if not indices:
        return b.set_slice(x, slices, update)
    axes = [axis for axis, entry in enumerate(entries) if isinstance(entry, Value)]
    if _has_index_tensor(entries) or (not slices and axes[-1] - axes[0] < len(axes)):
        part = b.scatter(b.slice(x, slices), indices, update, axes[0])
        return b.set_slice(x, slices, part) if slices else part
    path, rest = _positions(b, entries)
    return with_part(b, x, path + b.slice_steps(len(rest), _slices(rest)), update)
