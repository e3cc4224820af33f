"""Runs a program one instruction at a time, and records where its memory and its time go.

What it keeps grows with the size of the program, and never with the number of trips.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from xdsl.ir import SSAValue

from pir.cli.folding import Site, lay_out
from pir.errors import RunTimeoutError
from pir.executor.compile.instructions import Instruction
from pir.executor.executable import Executable
from pir.executor.runtime.frame import Frame, Step
from pir.executor.runtime.memory import Form
from pir.executor.runtime.pool import Pool
from pir.executor.runtime.values import Buffer, TensorArray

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
class Lifetime:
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
    site: Site | None = None
    alive: dict[Origin, tuple[int, int]] = field(default_factory=dict)
    """The bytes and the number of buffers of each origin."""
    holders: list[tuple[int, Origin]] = field(default_factory=list)
    """Each slot that held a buffer, and that buffer's origin."""


class Trace:
    def __init__(self) -> None:
        self.sites: list[Site] = []
        self.values: dict[int, SSAValue] = {}
        """The value of each slot."""
        self.timeline, self.peak = Timeline(), Peak()
        self.lifetimes: dict[Origin, Lifetime] = {}
        self.complete = True
        self._by_instruction: dict[Instruction, Site] = {}
        self._born: dict[Buffer, tuple[Origin, Site, int]] = {}
        self._alive: dict[Origin, Lifetime] = {}
        self._frame: Frame | None = None
        self._now: Site
        self._high = self._high_reserved = 0
        self._overhead = 0.0

    def run(self, exe: Executable, inputs: Mapping[str, Any], seconds: float) -> None:
        """Traces one run, for at most `seconds`. It takes `exe` over, so as to keep what that chose to recompute."""
        hooks: dict[str, Any] = {"pool": lambda limit: _TracedPool(self), "observer": self._observe}
        exe._options = dataclasses.replace(exe._options, native_regions=False, check_leaks=False, **hooks)
        exe._compiled, exe._pools, exe._idle_pools = exe._compile(exe._weights), [], []
        self.sites = lay_out(exe._compiled.plan.body)
        self._by_instruction = {site.instruction: site for site in self.sites}
        self.values = {slot: value for value, slot in exe._compiled.slots.items()}
        self._now = self.sites[0]
        try:
            exe.run(inputs, seconds)
        except RunTimeoutError:
            self.complete = False
        for buffer in list(self._born):
            self.freed(buffer)
        self.timeline.add(self._high, self._high_reserved)  # the outputs, on their way to the caller
        self._frame = None

    def _observe(self, instruction: Instruction, step: Step) -> Step:
        clock = time.perf_counter

        def observed(frame: Frame) -> None:
            site, pool = self._by_instruction[instruction], cast(_TracedPool, frame.pool)
            self._now, self._frame = site, frame
            site.calls += 1
            if (parent := site.parent) and site.position == parent.position + 1:
                parent.trips += 1
                parent.trip_began = self.timeline.steps
            if site.is_control:
                site.live = max(site.live, pool.live)
                step(frame)
                return
            self._high, self._high_reserved, self._overhead = pool.live, pool.reserved, 0
            start = clock()
            step(frame)
            site.seconds += clock() - start - self._overhead
            pool.settle()
            site.live = max(site.live, self._high)
            self.timeline.add(self._high, self._high_reserved)

        return observed

    def taken(self, buffer: Buffer) -> None:
        origin, position = buffer.origin, self._now.position
        if (life := self.lifetimes.get(origin)) is None:
            life = self.lifetimes[origin] = Lifetime(position, position)
        life.count += 1
        life.live += buffer.size
        life.live_count += 1
        life.largest = max(life.largest, buffer.size)
        self._alive[origin] = life
        self._born[buffer] = origin, self._now, self.timeline.steps

    def freed(self, buffer: Buffer) -> None:
        origin, site, step = self._born.pop(buffer)
        life = self.lifetimes[origin]
        life.live -= buffer.size
        life.live_count -= 1
        if not life.live_count:
            del self._alive[origin]
        life.first, life.last = min(life.first, site.position), max(life.last, self._now.position)
        for outer in site.outward():
            if outer.trip_began > step and outer.is_loop:  # it lived on into another trip
                life.first, life.last = min(life.first, outer.position), max(life.last, outer.end)

    def grew(self, pool: Pool) -> None:
        self._high = max(self._high, pool.live)
        self._high_reserved = max(self._high_reserved, pool.reserved, pool.live)
        if pool.live <= self.peak.nbytes:
            return
        start = time.perf_counter()
        alive = {origin: (life.live, life.live_count) for origin, life in self._alive.items()}
        self.peak = Peak(pool.live, self._now, alive, self._holders())
        self._now.live = max(self._now.live, pool.live)
        self._overhead += time.perf_counter() - start

    def _holders(self) -> list[tuple[int, Origin]]:
        holders = []
        for slot, owner in enumerate(self._frame.owners if self._frame else ()):
            # The two ends of a long sequence show where its elements come from.
            parts = [o for _, o in owner.items[:8] + owner.items[-8:]] if isinstance(owner, TensorArray) else [owner]
            holders += [(slot, self._born[part][0]) for part in parts if part in self._born]
        return holders


class _TracedPool(Pool):
    """Has no limit: one instruction at a time, a program may need more than its compiled form did."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def take(self, form: Form, origin: SSAValue | None) -> Buffer:
        self.settle()
        buffer = super().take(form, origin)
        self.trace.taken(buffer)
        self.trace.grew(self)
        return buffer

    def settle(self) -> None:
        """Native kernels keep the blocks that they free. Taking those back shows when they were freed."""
        if self.stash and cast(Any, self.stash).lent:
            for buffer in self.stash.flush():
                self.trace.freed(buffer)
                self.idle[buffer.key].append(buffer)

    def charge(self, nbytes: int) -> None:
        super().charge(nbytes)
        self.trace.grew(self)

    def give(self, buffer: Buffer) -> None:
        self.trace.freed(buffer)
        super().give(buffer)

    def detach(self, buffer: Buffer) -> None:
        self.trace.freed(buffer)
        super().detach(buffer)
