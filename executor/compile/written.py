"""Pairs each input that is written in place with the output that is its new value."""

from __future__ import annotations

from collections.abc import Sequence

from pir.base.ports import Port, show_shape
from pir.errors import InputError, suggestion


def written_ports(
    written: Sequence[Sequence[str]], inputs: Sequence[Port], outputs: Sequence[Port], streams: bool
) -> dict[int, int]:
    """The same pairs, by their numbers."""
    if written and streams:
        raise InputError("a stream works on copies of its inputs, so none can be written in place")
    pairs: dict[int, int] = {}
    for name, new_name in written:
        number, output = _number(name, inputs, "input"), _number(new_name, outputs, "output")
        if output in pairs.values():
            raise InputError(f"output {new_name!r} can be the new value of only one input")
        old, new = inputs[number], outputs[output]
        if old.is_array or new.is_array:
            raise InputError(f"input {name!r} cannot be written in place: only a tensor can, and not a sequence")
        if old.dtype != new.dtype or not _may_match(old, new):
            found, wanted = (f"{port.dtype} {show_shape(port.shape)}" for port in (new, old))
            raise InputError(f"output {new_name!r} is {found}, so it cannot be written into input {name!r}, {wanted}")
        pairs[number] = output
    return pairs


def _number(name: str, ports: Sequence[Port], what: str) -> int:
    names = [port.name for port in ports]
    if name not in names:
        raise InputError(f"there is no {what} {name!r}{suggestion(str(name), names) or f'; there are {names}'}")
    return names.index(name)


def _may_match(a: Port, b: Port) -> bool:
    if a.shape is None or b.shape is None:
        return True
    fixed = [(m, n) for m, n in zip(a.shape, b.shape, strict=False) if isinstance(m, int) and isinstance(n, int)]
    return len(a.shape) == len(b.shape) and all(m == n for m, n in fixed)
