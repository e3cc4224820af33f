"""Runs a program one instruction at a time, and records where its memory goes.

What it keeps grows with the size of the program, and never with the number of trips.
"""

from __future__ import annotations

import ctypes
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from xdsl.ir import SSAValue

from pir.base.kernel import Array
from pir.cli.folding import Spot, lay_out
from pir.errors import RunTimeoutError
from pir.executor import artifact
from pir.executor.abi import Host
from pir.executor.compiled import Compiled, build
from pir.executor.runtime.arrays import TensorArray
from pir.executor.runtime.cpu.native import runtime
from pir.executor.runtime.frame import Frame, Step
from pir.executor.runtime.memory import Form
from pir.executor.runtime.pool import Pool
from pir.executor.runtime.values import Buffer, DeviceBuffer, HostBuffer

Origin = SSAValue | None


class Timeline:
    """The most live and reserved bytes in each stretch of `stride` instructions. When it fills, stretches double."""

    POINTS = 512

    def __init__(self) -> None:
        self.points: list[tuple[int, int]] = []
        self.stride, self.steps = 1, 0

    def add(self, live: int, reserved: int) -> None:
        points = self.points
        if self.steps == self.POINTS * self.stride:
            pairs = zip(points[::2], points[1::2], strict=True)
            points[:] = [(max(a[0], b[0]), max(a[1], b[1])) for a, b in pairs]
            self.stride *= 2
        if self.steps % self.stride == 0:
            points.append((live, reserved))
        elif live > points[-1][0] or reserved > points[-1][1]:
            points[-1] = max(live, points[-1][0]), max(reserved, points[-1][1])
        self.steps += 1


@dataclass
class Tenure:
    """All the buffers that were taken for one value."""

    first: int
    last: int
    count: int = 0
    largest: int = 0
    live: int = 0
    """Their bytes now."""
    live_count: int = 0


@dataclass
class Peak:
    nbytes: int = 0
    spot: Spot | None = None
    alive: dict[Origin, tuple[int, int]] = field(default_factory=dict)
    """The bytes and the number of buffers of each origin."""
    holders: list[tuple[int, Origin]] = field(default_factory=list)
    """Each slot that held a buffer, and that buffer's origin."""


class Trace:
    def __init__(self) -> None:
        self.spots: list[Spot] = []
        self.values: dict[int, SSAValue] = {}
        """The value of each slot."""
        self.timeline, self.peak = Timeline(), Peak()
        self.lifetimes: dict[Origin, Tenure] = {}
        self.complete = True
        self._by_record: dict[artifact.Record, Spot] = {}
        self._origins: dict[int, SSAValue] = {}
        self._born: dict[Buffer, tuple[Origin, Spot, int, int]] = {}
        self._alive: dict[Origin, Tenure] = {}
        self._frame: Frame | None = None
        self._now: Spot
        self._high = self._high_reserved = 0

    def run(self, real: Compiled, inputs: Mapping[str, Any], seconds: float) -> None:
        """Traces one run, for at most `seconds`. It recomputes what the real one did."""
        options = dataclasses.replace(real.options, native_regions=False, observer=self._observe, written=())
        traced = build(real.source, options, real.fit)
        compilation = traced.compilation
        self.spots = lay_out(compilation.plan.interpreted())
        spots = {spot.instruction: spot for spot in self.spots}
        self._by_record = {record: spots[instruction] for record, instruction in compilation.instructions.items()}
        self._origins = {origin: value for value, origin in compilation.slots.origin_numbers.items()}
        self.values = {slot: value for value, slot in compilation.slots.items()}
        self._now = self.spots[0]
        try:
            traced.runner.run(inputs, seconds, _TracedPool(self))
        except RunTimeoutError:
            self.complete = False
        for buffer in list(self._born):
            self.freed(buffer)
        self.timeline.add(self._high, self._high_reserved)  # the outputs, on their way to the caller
        self._frame = None

    def _observe(self, record: artifact.Record, step: Step) -> Step:
        def observed(frame: Frame) -> None:
            spot, pool = self._by_record[record], frame.pool
            self._now, self._frame = spot, frame
            spot.calls += 1
            if (parent := spot.parent) and spot.position == parent.position + 1:
                parent.trips += 1
                parent.trip_began = self.timeline.steps
            if spot.is_control:
                spot.live = max(spot.live, pool.live)
                step(frame)
                return
            self._high, self._high_reserved = pool.live, pool.reserved
            step(frame)
            spot.live = max(spot.live, self._high)
            self.timeline.add(self._high, self._high_reserved)

        return observed

    def taken(self, buffer: Buffer) -> None:
        origin, position, size = self._origins.get(buffer.origin), self._now.position, buffer.size
        if (life := self.lifetimes.get(origin)) is None:
            life = self.lifetimes[origin] = Tenure(position, position)
        life.count += 1
        life.live += size
        life.live_count += 1
        life.largest = max(life.largest, size)
        self._alive[origin] = life
        self._born[buffer] = origin, self._now, self.timeline.steps, size

    def freed(self, buffer: Buffer) -> None:
        origin, spot, step, size = self._born.pop(buffer)
        life = self.lifetimes[origin]
        life.live -= size
        life.live_count -= 1
        if not life.live_count:
            del self._alive[origin]
        life.first, life.last = min(life.first, spot.position), max(life.last, self._now.position)
        for outer in spot.outward():
            if outer.trip_began > step and outer.is_loop:  # it lived on into another trip
                life.first, life.last = min(life.first, outer.position), max(life.last, outer.end)

    def grew(self, pool: Pool) -> None:
        self._high = max(self._high, pool.live)
        self._high_reserved = max(self._high_reserved, pool.reserved, pool.live)
        if pool.live <= self.peak.nbytes:
            return
        alive = {origin: (life.live, life.live_count) for origin, life in self._alive.items()}
        self.peak = Peak(pool.live, self._now, alive, self._holders())
        self._now.live = max(self._now.live, pool.live)

    def _holders(self) -> list[tuple[int, Origin]]:
        holders = []
        for slot, owner in enumerate(self._frame.owners if self._frame else ()):
            # The two ends of a long sequence show where its elements come from.
            parts = [owner]
            if isinstance(owner, TensorArray) and owner.count:
                parts = owner.owners(range(len(owner))[:8]) + owner.owners(range(len(owner))[-8:])
            holders += [(slot, self._born[part][0]) for part in parts if part in self._born]
        return holders


class _TracedPool(Pool):
    """Has no limit: one instruction at a time, a program may need more than its compiled form did."""

    poisons = True
    """Only a checked pool lets its host watch."""

    def __init__(self, trace: Trace) -> None:
        self.trace, host = trace, Host.from_buffer_copy(runtime().host)
        self._watch = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
            lambda header: self._note(HostBuffer.from_address(header))
        )
        host.watch = ctypes.cast(self._watch, ctypes.c_void_p)
        super().__init__(None, host)

    def _note(self, buffer: Buffer) -> None:
        if buffer.count:
            self.trace.taken(buffer)
            self.trace.grew(self)
        else:
            self.trace.freed(buffer)

    def take(self, form: Form, origin: int) -> Buffer:
        buffer = super().take(form, origin)
        if isinstance(buffer, DeviceBuffer):
            self._note(buffer)
        return buffer

    def give(self, buffer: Buffer) -> None:
        if isinstance(buffer, DeviceBuffer):
            self._note(buffer)
        super().give(buffer)

    def charge(self, nbytes: int) -> None:
        super().charge(nbytes)
        self.trace.grew(self)

    def detach(self, buffer: Buffer, array: Array) -> Array:
        self.trace.freed(buffer)
        return super().detach(buffer, array)
