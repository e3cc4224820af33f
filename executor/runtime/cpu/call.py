"""The step that calls a native function: it lends the inputs, and takes the outputs back."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pir.errors import MemoryLimitError, PirError, RunError, describe
from pir.executor.artifact import Call, Hole, MachineCode
from pir.executor.runtime.array_rules import retain
from pir.executor.runtime.arrays import HostArray
from pir.executor.runtime.cpu import library, stack
from pir.executor.runtime.cpu.cores import usable_cores
from pir.executor.runtime.cpu.team import MOST_THREADS, TEAM
from pir.executor.runtime.frame import Frame, Step
from pir.executor.runtime.layout import DETAIL_WORDS, Context
from pir.executor.runtime.memory import HOST

Entry = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
"""The function lets go of the GIL itself. Called this way, an exception that it leaves pending is raised."""


class NativeProgram:
    """What all native calls of one executable need."""

    def __init__(
        self, code: MachineCode, literals: Sequence[np.ndarray | None], threads: int | None, link: library.Linker
    ) -> None:
        self.sites, self.origins, self.literals = code.sites, code.origins, literals
        self.image = library.load(code, link)
        self.threads = min(threads or usable_cores(), MOST_THREADS) if code.is_parallel else 1
        self.table = (ctypes.c_int64 * (len(literals) + 1))(*(0 if x is None else HOST.address(x) for x in literals))

    def step(self, call: Call) -> Step:
        """The function's `io` words hold a NumPy array and a header for each input. After them it writes each output:
        a header; and for a tensor its address, its sizes, and its strides in bytes."""
        function, dying = Entry(self.image.address(call.function)), call.releases
        inputs, outputs, end = [(slot, slot in dying) for slot in call.inputs], [], 2 * len(call.inputs)
        kept = [slot for slot, dies in inputs if not dies]
        for slot, (dtype, rank) in zip(call.outputs, call.results, strict=True):
            outputs.append((slot, dtype, rank, end))
            end += 1 if rank is None else 2 + 2 * rank
        frame_bytes = stack.frame_bytes(self.image.address(call.function))
        words_type = ctypes.c_int64 * (end + 1)

        def step(frame: Frame) -> None:
            if frame_bytes > stack.SMALL_FRAME:
                stack.check(frame_bytes)
            pool, arrays, owners = frame.pool, frame.arrays, frame.owners
            stash, taken = pool.stash, list(dying)
            arguments: list[int] = []
            for slot, dies in inputs:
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
            self._call(function, frame, io := words_type(*arguments))

            for slot in dying:
                arrays[slot] = owners[slot] = None
            words = io[:]
            for slot, dtype, rank, at in outputs:
                if rank is None:
                    arrays[slot] = owners[slot] = HostArray(pool, dtype, words[at])
                else:
                    shape, strides = words[at + 2 : at + 2 + rank], words[at + 2 + rank : at + 2 + 2 * rank]
                    arrays[slot], owners[slot] = stash.adopt(words[at], words[at + 1], shape, dtype, strides)
            for slot in kept:
                stash.settle(owners[slot])

        return step

    def _call(self, function: Any, frame: Frame, io: Any) -> None:
        pool, stash = frame.pool, frame.pool.stash
        words, stash.origins = stash.words, self.origins
        if TEAM.threads < self.threads:
            TEAM.hire(self.threads)
        words[Context.LIVE], words[Context.PEAK], words[Context.THREADS] = pool.live, pool.peak, self.threads
        try:
            function(stash.address, self.table, io)
        except (PirError, MemoryError) as error:
            cause = error if isinstance(error, PirError) else MemoryLimitError("out of memory")
            label = self.sites[words[Context.SITE] - 1].label
            raise type(cause)(f"{label.op}: {cause.message}", label.place) from None
        finally:
            stash.on_ask, pool.live, pool.peak = None, words[Context.LIVE], words[Context.PEAK]
        if words[Context.SITE]:
            site = self.sites[words[Context.SITE] - 1]
            details = _filled(site.details, iter(words[Context.DETAILS : Context.DETAILS + DETAIL_WORDS]))
            kind = MemoryLimitError if site.out_of_memory else RunError
            raise kind(f"{site.label.op}: {describe(site.message, details)}", site.label.place)
        assert not words[Context.FAULT], "native code released a buffer twice"


def _filled(detail: Any, numbers: Iterator[int]) -> Any:
    if isinstance(detail, tuple):
        return [_filled(item, numbers) for item in detail]
    return next(numbers, None) if isinstance(detail, Hole) else detail
