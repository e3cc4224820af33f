"""What pir-run prints of a run's outputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pir.base.ports import Port, show_shape


def output_lines(outputs: Sequence[Any], ports: Sequence[Port]) -> Iterator[str]:
    for output, port in zip(outputs, ports, strict=True):
        if not port.is_array:
            yield tensor_line(port.name, output)
            continue
        yield f"{port.name}: sequence of {len(output)}"
        yield from (tensor_line(f"{port.name}[{i}]", item) for i, item in enumerate(output))


def tensor_line(name: str, array: np.ndarray) -> str:
    if array.dtype.type is np.str_:
        return f"{name}: {array.item()!r}"
    text = np.array2string(array, max_line_width=100, separator=", ")
    return f"{name}: {array.dtype} {show_shape(array.shape)} =" + ("\n" if "\n" in text else " ") + text
