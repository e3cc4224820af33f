"""Runs one op on NumPy arrays, for constant folding."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pir.dialects.base import TensorOp, ViewOp
from pir.dialects.kernel import Kernel


def evaluate(op: TensorOp, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The results of `op`. A view's result shares its operand's memory."""
    k, count = Kernel(), op.tensor_count
    arguments = [*operands[:count], *map(int, operands[count:])]
    specs = op.run_specs(k, *arguments)
    if isinstance(op, ViewOp):
        view = op.view(k, specs[0].shape, *arguments)
        if view is None:
            view = np.empty(specs[0].shape, specs[0].dtype)
            op.fill(np, view, operands[0])
        return [view]
    results = [np.empty(spec.shape, spec.dtype) for spec in specs]
    with np.errstate(all="ignore"):
        op.compute(k, *results, *arguments)
    return results
