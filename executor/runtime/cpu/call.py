"""The step that calls a native function: it lends the inputs, answers its requests, and takes the outputs back."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np

from pir.base.items import nester
from pir.errors import MemoryLimitError, PirError, RunError, describe
from pir.executor.artifact import Call, Hole, MachineCode
from pir.executor.runtime.array_rules import retain
from pir.executor.runtime.arrays import HostArray
from pir.executor.runtime.boundary import copied_out
from pir.executor.runtime.cpu import library, stack
from pir.executor.runtime.cpu.cores import usable_cores
from pir.executor.runtime.cpu.fiber import Fiber
from pir.executor.runtime.cpu.team import MOST_THREADS, TEAM
from pir.executor.runtime.device import Device
from pir.executor.runtime.frame import Frame, Sender, Step
from pir.executor.runtime.interpreter import FAILURES, located
from pir.executor.runtime.journal import Journal
from pir.executor.runtime.layout import ALL_MEMORY, DETAIL_WORDS, WORD, Context, Request, view_at
from pir.executor.runtime.memory import HOST
from pir.executor.runtime.pool import Pool

Entry = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
"""The function lets go of the GIL itself. Called this way, an exception that it leaves pending is raised."""


class NativeProgram:
    """What all native calls of one executable need."""

    def __init__(
        self, code: MachineCode, literals: Sequence[np.ndarray | None], device: Device, link: library.Linker
    ) -> None:
        self.sites, self.origins, self.literals, self.device = code.sites, code.origins, literals, device
        self.sends = [(site.parts, nester(site.form, len(site.parts))) for site in code.sends]
        self.image = library.load(code, link)
        self.threads = min(device.threads or usable_cores(), MOST_THREADS) if code.is_parallel else 1
        self.table = (ctypes.c_int64 * (len(literals) + 1))(*(0 if x is None else HOST.address(x) for x in literals))

    def step(self, call: Call, journal: Journal | None) -> Step:
        function, edge = Entry(address := self.image.address(call.function)), _Edge(call)
        frame_bytes = stack.frame_bytes(address)

        def step(frame: Frame) -> None:
            if frame_bytes > stack.SMALL_FRAME:
                stack.check(frame_bytes)
            io, pool = edge.enter(frame), frame.pool
            self._start(pool)
            if journal:
                pool.stash.on_write = lambda number, record: journal.note(*self._shown(number, record, pool))
            try:
                function(pool.stash.address, self.table, io)
            except FAILURES as error:
                raise self._located(error, pool) from None
            finally:
                _stop(pool)
            if pool.stash.words[Context.SITE]:
                raise self._failure(pool)
            edge.leave(frame, io)

        return step

    def sender(self, call: Call) -> Sender:
        address, edge = self.image.address(call.function), _Edge(call)
        frame_bytes = stack.frame_bytes(address)

        def sender(frame: Frame) -> Generator[Any, None, None]:
            io, pool = edge.enter(frame), frame.pool
            stash, words = pool.stash, pool.stash.words
            fiber = Fiber(address, (stash.address, ctypes.addressof(self.table), ctypes.addressof(io)), frame_bytes)
            self._start(pool)
            try:
                words[Context.FIBER] = ctypes.addressof(fiber.request)
                yield from self._serve(fiber, pool)
            except GeneratorExit:
                edge.drop_inputs(frame)
                words[Context.SITE] = 0
                raise
            except FAILURES as error:
                raise self._located(error, pool) from None
            finally:
                words[Context.FIBER] = 0
                _stop(pool)
            if words[Context.SITE]:
                raise self._failure(pool)
            edge.leave(frame, io)

        return sender

    def _serve(self, fiber: Fiber, pool: Pool) -> Generator[Any, None, None]:
        """Answers the function's requests until it ends. An answer of 0 makes it end at once."""
        kind, first, second = fiber.resume(0)
        while kind != Request.DONE:
            try:
                if kind == Request.ASK:
                    answer = pool.stash(first, second)
                else:
                    answer = 1
                    yield self._item(first, second, pool)
                    if TEAM.threads < self.threads:  # the process has forked
                        TEAM.hire(self.threads)
            except BaseException:
                fiber.resume(0)
                raise
            kind, first, second = fiber.resume(answer)

    def _shown(self, number: int, record: int, pool: Pool) -> list[Any]:
        """`record` has a header for each tensor array; and for a tensor its address, its sizes and its strides in bytes."""
        parts: list[Any] = []
        for dtype, rank in self.sends[number][0]:
            count = 1 + 2 * (rank or 0)
            first, *axes = struct.unpack_from(f"{count}q", ALL_MEMORY, record - WORD)
            record += count * WORD
            if rank is None:
                parts.append(HostArray(pool, dtype, first))
            else:
                shape = axes[:rank]
                parts.append(np.empty(shape, dtype) if 0 in shape else view_at(first, shape, dtype, axes[rank:]))
        return parts

    def _item(self, number: int, record: int, pool: Pool) -> Any:
        parts, nested, words = self._shown(number, record, pool), self.sends[number][1], pool.stash.words
        pool.stash(0, 0)  # the time that copies take is not metered
        pool.live, pool.peak = words[Context.LIVE], words[Context.PEAK]
        copies = copied_out(parts, self.device, pool)
        words[Context.PEAK] = pool.peak
        return nested(copies)

    def _start(self, pool: Pool) -> None:
        words, pool.stash.origins = pool.stash.words, self.origins
        if TEAM.threads < self.threads:
            TEAM.hire(self.threads)
        words[Context.LIVE], words[Context.PEAK], words[Context.THREADS] = pool.live, pool.peak, self.threads

    def _located(self, error: PirError | MemoryError, pool: Pool) -> PirError:
        """For an error that Python raised when the code asked something of it."""
        return located(error, self.sites[pool.stash.words[Context.SITE] - 1].label)

    def _failure(self, pool: Pool) -> PirError:
        words = pool.stash.words
        site = self.sites[words[Context.SITE] - 1]
        details = _filled(site.details, iter(words[Context.DETAILS : Context.DETAILS + DETAIL_WORDS]))
        kind = MemoryLimitError if site.out_of_memory else RunError
        return kind(f"{site.label.op}: {describe(site.message, details)}", site.label.place)


def _stop(pool: Pool) -> None:
    words = pool.stash.words
    pool.stash.on_ask = pool.stash.on_write = None
    pool.live, pool.peak = words[Context.LIVE], words[Context.PEAK]


class _Edge:
    """Lends a call its inputs, and takes its outputs back.

    The function's `io` words hold a NumPy array and a header for each input. After them it writes each output: a header;
    and for a tensor its address, its sizes, and its strides in bytes.
    """

    def __init__(self, call: Call) -> None:
        self.dying, self.inputs = call.releases, [(slot, slot in call.releases) for slot in call.inputs]
        self.kept = [slot for slot, dies in self.inputs if not dies]
        self.outputs, end = [], 2 * len(call.inputs)
        for slot, (dtype, rank) in zip(call.outputs, call.results, strict=True):
            self.outputs.append((slot, dtype, rank, end))
            end += 1 if rank is None else 2 + 2 * rank
        self.words_type = ctypes.c_int64 * (end + 1)

    def enter(self, frame: Frame) -> Any:
        pool, arrays, owners = frame.pool, frame.arrays, frame.owners
        stash, taken = pool.stash, list(self.dying)
        arguments: list[int] = []
        for slot, dies in self.inputs:
            owner = owners[slot]
            if type(owner) is not HostArray:
                arguments += (id(arrays[slot]), stash.hand_over(owner) if dies else stash.lend(owner))
                continue
            arguments += (0, owner.header)
            if dies:
                retain(owner.header)
                owner.release(pool)

        def on_ask() -> None:
            while taken:  # their arrays would keep blocks in memory that the pool has freed
                arrays[taken.pop()] = None
            frame.check_time()

        stash.on_ask = on_ask
        return self.words_type(*arguments)

    def drop_inputs(self, frame: Frame) -> None:
        """Empties the slots of those that the call has taken over."""
        for slot in self.dying:
            frame.arrays[slot] = frame.owners[slot] = None

    def leave(self, frame: Frame, io: Any) -> None:
        pool, arrays, owners = frame.pool, frame.arrays, frame.owners
        stash, words = pool.stash, io[:]
        assert not stash.words[Context.FAULT], "native code released a buffer twice"
        self.drop_inputs(frame)
        for slot, dtype, rank, at in self.outputs:
            if rank is None:
                arrays[slot] = owners[slot] = HostArray(pool, dtype, words[at])
            else:
                shape, strides = words[at + 2 : at + 2 + rank], words[at + 2 + rank : at + 2 + 2 * rank]
                arrays[slot], owners[slot] = stash.adopt(words[at], words[at + 1], shape, dtype, strides)
        for slot in self.kept:
            stash.settle(owners[slot])


def _filled(detail: Any, numbers: Iterator[int]) -> Any:
    if isinstance(detail, tuple):
        return [_filled(item, numbers) for item in detail]
    return next(numbers, None) if isinstance(detail, Hole) else detail
