"""Runs a gradient program within its memory limit, by recomputing as much as that takes.

The compiler plans for the limit, but trip counts, dynamic sizes and kernels' scratch show only in a run. A run changes
nothing, so one that does not fit is simply made again on a leaner fit, which is then kept.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pir.base.ports import Port
from pir.base.units import format_bytes
from pir.errors import MemoryLimitError
from pir.executor.artifact import Fit, Fitted
from pir.executor.compile.fit import TriedBefore
from pir.executor.compiled import FIRST_FIT, Compiled, build
from pir.executor.runtime.pool import Pool

TRIAL_BYTES = 256 << 20
"""The most that a run may take, past its limit, to measure the smallest limit for an error. Above it, that is estimated."""
SCRATCH_BYTES = 32 << 20
"""What an estimate allows for kernels' scratch."""

LAST_RESORTS = (Fit("halving", 0), Fit("growing", 0), Fit(None, 0), Fit(None, None))
"""These do not depend on the limit. Recomputing can cost more memory than it saves, as it does in a short loop."""
FITS = (FIRST_FIT, Fit("growing", 0.85), Fit("halving", 0.85), *LAST_RESORTS)

Attempt = Callable[[Compiled, Pool | None], list[Any] | None]
"""Runs again, in the executable's own pool or in the one given. None means that the memory did not suffice."""


def refit(
    current: Compiled, inputs: Mapping[str, Any], attempt: Attempt, shortage: MemoryLimitError
) -> tuple[Compiled, list[Any]]:
    """The first fit whose run succeeds, and that run's outputs."""
    source, first, ports = current.source, current.artifact.fitted, current.ports
    assert first
    shapes = tuple(None if port.is_array else tuple(np.shape(inputs[port.name])) for port in ports)
    shapes = () if all(map(_is_static, ports)) else shapes
    has_tapes = first.spacing is not None or current.fit.spacing is None
    tried = {first: first}
    for fit in dict.fromkeys(Fit(fit.spacing if has_tapes else None, fit.share, shapes) for fit in FITS):
        met = [outcome.met for outcome in tried.values()]
        if fit in met or (fit.share and fit._replace(share=0) in met):
            continue
        try:
            leaner = build(source, current.options, fit, tried)
        except TriedBefore as repeat:
            tried[repeat.outcome] = repeat.outcome  # its peak is for these shapes
            continue
        outcome = leaner.artifact.fitted
        assert outcome
        tried[outcome] = outcome
        if (outputs := attempt(leaner, None)) is not None:
            return leaner, outputs
    last_resorts = [outcome for outcome in tried.values() if not outcome.met.share and outcome.met.shapes == shapes]
    raise _refusal(current, shortage, last_resorts, attempt)


def _is_static(port: Port) -> bool:
    return not port.is_array and port.shape is not None and all(isinstance(size, int) for size in port.shape)


def _refusal(
    current: Compiled, shortage: MemoryLimitError, last_resorts: Sequence[Fitted], attempt: Attempt
) -> MemoryLimitError:
    """The error for a limit that no fit meets."""
    limit = current.options.memory_limit or 0
    peaks: list[int] = []
    for outcome in last_resorts:
        room = min(peaks, default=TRIAL_BYTES)
        if room > limit and outcome.peak < 2 * TRIAL_BYTES:
            trial = build(current.source, replace(current.options, memory_limit=room, observer=None), outcome.met)
            if attempt(trial, pool := current.options.pool(room)) is not None:
                peaks.append(pool.peak + pool.records)
    needed = min(peaks, default=int(min(outcome.peak for outcome in last_resorts) * 1.1) + SCRATCH_BYTES)
    refused = f"the memory limit of {format_bytes(limit)} cannot be met, even by recomputing"
    if needed <= (limit if peaks else max(limit, TRIAL_BYTES)):  # what takes the memory depends on the data
        return MemoryLimitError(f"{refused}: {shortage.message}", shortage.place)
    smallest = f"{needed} bytes ({_rounded_up(needed)})"
    return MemoryLimitError(f"{refused}; the smallest that can is {smallest if peaks else f'about {smallest}'}")


def _rounded_up(count: int) -> str:
    """A size as `memory_limit` takes it, and no less than `count`."""
    unit, size = ("MiB", 2**20) if count >= 2**20 else ("KiB", 2**10)
    return f"{math.ceil(10 * count / size) / 10} {unit}"
