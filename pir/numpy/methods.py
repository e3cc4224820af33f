"""The methods of NumPy's arrays."""

from __future__ import annotations

from pir.numpy.table import Rule

METHODS: dict[str, Rule] = {}
