"""Weights to and from safetensors files."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pir.errors import LoadError, Place


def read_weights(path: Path) -> dict[str, np.ndarray]:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    try:
        return load_file(path)
    except (OSError, SafetensorError, TypeError) as error:
        raise LoadError(f"cannot read the weights: {error}", Place(str(path))) from None


def write_weights(path: Path, weights: Mapping[str, np.ndarray]) -> None:
    from safetensors.numpy import save_file

    save_file({key: np.require(array, requirements="C") for key, array in weights.items()}, path)
