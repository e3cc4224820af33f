"""Finds the kind of a file, and hands it to its reader."""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path

import numpy as np

from pir.dialects.program import Module
from pir.dialects.types import TensorType
from pir.errors import LoadError, Place
from pir.formats.text.parser import parse
from pir.storage import read_weights


def load_module(source: str | os.PathLike[str]) -> Module:
    if source == "-":
        return parse_text(sys.stdin.buffer.read().decode("utf-8-sig"), None)
    path = Path(source)
    if path.suffix.lower() in (".pir", ".mlir"):
        try:
            return parse_text(path.read_bytes().decode("utf-8-sig"), path)
        except OSError as error:
            raise LoadError(f"cannot read the file: {error.strerror}", Place(str(path))) from None
    if path.suffix.lower() == ".onnx":
        from pir.formats.onnx import load_onnx

        return load_onnx(path)
    from pir.formats.paddle import load_paddle

    return load_paddle(path)


def parse_text(text: str, path: Path | None, first_line: int = 1) -> Module:
    """Parses text IR. Weights that are not in the text come from the .safetensors file beside `path`."""
    stored = functools.cache(lambda: read_weights(path.with_suffix(".safetensors")) if path else {})

    def find_weight(key: str, type_: TensorType) -> np.ndarray:
        if (array := stored().get(key)) is None or TensorType(array.dtype, array.shape) != type_:
            raise LoadError(f"the weights file has no {type_} named {key!r}")
        return array

    return parse(text, str(path or "<stdin>"), find_weight, first_line)
