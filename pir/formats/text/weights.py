"""The weights that are too large for their op's line: in a file beside the text, or in a table at its end."""

from __future__ import annotations

import base64
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import numpy as np

from pir.dialects.constant import WeightOp
from pir.dialects.graph import INLINE_ELEMENTS
from pir.dialects.types import TensorType
from pir.errors import LoadError, Place, suggestion
from pir.formats.text.literals import array_of, quote
from pir.formats.text.scanner import Scanner
from pir.storage import read_weights


def is_inline(weight: np.ndarray) -> bool:
    """Whether a weight's elements go on its op's line."""
    return weight.size <= INLINE_ELEMENTS


def weights_file(program: Path) -> Path:
    usual, upper = program.with_suffix(".safetensors"), program.with_suffix(".SAFETENSORS")
    return upper if upper.exists() and not usual.exists() else usual


def table_lines(weights: Mapping[str, np.ndarray]) -> Iterator[str]:
    """The table that makes a text whole without a file: each weight's bytes, in base64."""
    yield "weights {"
    for key, array in weights.items():
        yield f'  {quote(key)} = "{base64.b64encode(array.tobytes()).decode()}",'
    yield "}"


def read_table(s: Scanner, wanted: Mapping[str, WeightOp]) -> dict[str, np.ndarray]:
    def entry() -> tuple[str, np.ndarray]:
        place, key = s.place(), s.string()
        s.expect("=")
        if key not in wanted:
            raise LoadError(f"no pir.weight needs the elements of {key!r}{suggestion(key, wanted)}", place)
        try:
            data = base64.b64decode(s.string(), validate=True)
        except ValueError:
            raise LoadError(f"the bytes of weight {key!r} are not in base64", place) from None
        if len(data) != (type_ := wanted[key].type).nbytes:
            raise LoadError(f"weight {key!r} has {len(data)} bytes, but a {type_} has {type_.nbytes}", place)
        array = array_of(data, type_)
        return key, array.view(np.uint8) != 0 if array.dtype == bool else array

    s.expect("{")
    return dict(s.items("}", entry))


def read_beside(program: Path | None, wanted: Collection[WeightOp]) -> dict[str, np.ndarray]:
    first = next(iter(wanted))
    if program is None:
        raise LoadError(f"weight {first.key!r} is not in the text, and there is no file to look beside", first.place)
    if not (path := weights_file(program)).exists():
        raise LoadError(f"weight {first.key!r} is not in the text, and the weights file {path} is missing", first.place)
    stored = read_weights(path, {op.key for op in wanted})
    for op in wanted:
        if (array := stored.get(op.key)) is None:
            problem = f"it has no weight {op.key!r}"
        elif (found := TensorType(array.dtype, array.shape)) != op.type:
            problem = f"its weight {op.key!r} is a {found}, not a {op.type}"
        else:
            continue
        raise LoadError(f"the weights do not match {program.name}: {problem}", Place(str(path)))
    return stored
