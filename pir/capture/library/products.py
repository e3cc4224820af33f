"""Products of vectors and matrices."""

from __future__ import annotations

from typing import Any

import numpy as np

from pir.capture.library.table import defines


@defines("kron")
def _kron(a: Any, b: Any) -> Any:
    rank = max(np.ndim(a), np.ndim(b))
    a, b = np.array(a, ndmin=rank), np.array(b, ndmin=rank)
    spread = np.expand_dims(a, tuple(range(1, 2 * rank, 2))) * np.expand_dims(b, tuple(range(0, 2 * rank, 2)))
    return spread.reshape([m * n for m, n in zip(a.shape, b.shape, strict=True)])
