"""Source places as MLIR's locations: `loc("file":3:7)`, and for a node of a model `loc("node"("file":0:0))`."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from xdsl.dialects.builtin import (
    UNKNOWN_LOC,
    ArrayAttr,
    CallSiteLoc,
    FileLineColLoc,
    FusedLoc,
    IntAttr,
    LocationAttr,
    NameLoc,
    NoneAttr,
    StringAttr,
)
from xdsl.ir import Attribute

from pir.dialects.plain import PLAIN, with_plain
from pir.errors import NOWHERE, Place


def location_of(place: Place) -> LocationAttr:
    return _location(place, place.text) if place else UNKNOWN_LOC


@lru_cache(16)  # the ops that one line or one node gives come in a row
def _location(place: Place, text: str) -> LocationAttr:
    line, column = _unchecked(IntAttr, data=place.line), _unchecked(IntAttr, data=place.column)
    location = _unchecked(FileLineColLoc, filename=_unchecked(StringAttr, data=place.file), line=line, column=column)
    if place.node:
        location = _unchecked(NameLoc, desc=_unchecked(StringAttr, data=place.node), location=location)
    return with_plain(location, place)


def _unchecked(cls: type[Attribute], **parameters: Any) -> Any:
    """An attribute whose parameters are known to be right. Verifying a location would take a tenth of loading."""
    attribute = object.__new__(cls)
    attribute.__dict__.update(parameters)
    return attribute


def place_of(location: Attribute) -> Place:
    """Of several locations, the innermost or the first that is known."""
    if (place := location.__dict__.get(PLAIN)) is not None:
        return place
    match location:
        case FileLineColLoc():
            return Place(location.filename.data, location.line.data, location.column.data)
        case NameLoc():
            inner = NOWHERE if isinstance(location.location, NoneAttr) else place_of(location.location)
            return Place(inner.file, inner.line, inner.column, location.desc.data)
        case CallSiteLoc():
            return place_of(location.callee) or place_of(location.caller)
        case FusedLoc(locations=ArrayAttr() as parts):
            return next(filter(None, map(place_of, parts.data)), NOWHERE)
    return NOWHERE
