"""The weights that are too large for their op's line: in a file beside the text, or in a table at its end."""

from __future__ import annotations

import base64
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from pir.base.dtypes import from_pairs, is_complex
from pir.dialects.complex import pairs_type
from pir.dialects.constant import WeightOp
from pir.dialects.stored.saving import weights_file
from pir.dialects.types import TensorType
from pir.errors import LoadError, Place, suggestion
from pir.formats.text.literals import array_of
from pir.formats.text.scanner import Scanner
from pir.weights.storage import read_weights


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
        array = stored.get(op.key)
        if (
            array is not None
            and is_complex(op.type.dtype)
            and TensorType(array.dtype, array.shape) == pairs_type(op.type)
        ):
            array = stored[op.key] = from_pairs(array)
        if array is None:
            problem = f"it has no weight {op.key!r}"
        elif (found := TensorType(array.dtype, array.shape)) != op.type:
            problem = f"its weight {op.key!r} is a {found}, not a {op.type}"
        else:
            continue
        raise LoadError(f"the weights do not match {program.name}: {problem}", Place(str(path)))
    return stored
