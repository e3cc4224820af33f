"""Times a run: the program is compiled again, with the same kernels and with timers between them."""

from __future__ import annotations

import ctypes
import dataclasses
import itertools
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from pir.dialects.base import TensorOp
from pir.dialects.maps import IN_ORDER, IN_SIMD, ON_THREADS, MapNote, SpreadOp
from pir.dialects.sizes import Sizes, Spec
from pir.executor.abi import FOREVER, WORD, Timer, Timers
from pir.executor.artifact import Branch, Call, Loop, Move, Record, Reference
from pir.executor.compile.compiler import Compilation
from pir.executor.compile.cpu.fallbacks import fallbacks
from pir.executor.compile.cpu.lanes.loops import simd_obstacle
from pir.executor.compile.instructions import CallInstruction, Instruction, OpInstruction, WhileInstruction
from pir.executor.compile.naming import labels, op_kind, op_name
from pir.executor.compile.work import Work, is_counted, work
from pir.executor.compiled import Compiled, build
from pir.executor.profiling.profile import CONTROL, MapForm, NotNative, OpTime, Profile, show_place
from pir.executor.runtime.frame import Frame, Step
from pir.executor.runtime.memory import HOST
from pir.executor.runtime.pool import Pool

LONG_RUN = 2.0
"""No further run is started once the runs have taken this many seconds."""
CALLS, EDGES = "entering native code", "inputs and outputs"

Key = Instruction | str | None
"""What time is charged to. None stands for the control flow and the scalars that are in no loop."""


@dataclasses.dataclass
class _Totals:
    seconds: float = 0
    calls: int = 0
    operations: int = 0
    nbytes: int = 0
    shapes: tuple[tuple[int, ...], ...] = ()


def measure(real: Compiled, inputs: Mapping[str, Any], repeat: int, timeout: float | None) -> Profile:
    """Each op gets its median over `repeat` runs, after one that fills the pool and the caches."""
    timed, pool, started = _Timed(real), Pool(), None
    runs: list[dict[Key, _Totals]] = []
    while len(runs) <= repeat and (started is None or time.monotonic() - started < LONG_RUN):
        started = started or time.monotonic()
        runs.append(timed.run(inputs, timeout, pool))
    runs = runs[1:] or runs
    totals = {
        key: sorted((run.get(key, _Totals()) for run in runs), key=lambda row: row.seconds)[len(runs) // 2]
        for key in dict.fromkeys(itertools.chain(*runs))
    }
    loops = [
        _row(key, dataclasses.replace(row, seconds=sum(totals[x].seconds for x in _within(key) if x in totals)))
        for key, row in totals.items()
        if isinstance(key, WhileInstruction)
    ]
    outside = [
        NotNative(op_name(op), reason + ", and is in a loop" * (is_cause and loop not in (None, op)), labels(op))
        for op, reason, loop, is_cause in fallbacks(timed.compiled.compilation.plan, real.options)
    ]
    ops = [_row(key, row, " itself" * isinstance(key, WhileInstruction)) for key, row in totals.items()]
    ops, loops = (sorted(rows, key=lambda row: -row.seconds) for rows in (ops, loops))
    return Profile(ops, loops, outside, _map_forms(timed.compiled.compilation))


def _map_forms(compilation: Compilation) -> list[MapForm]:
    notes = list(compilation.module.map_notes)
    for item in compilation.plan.walk():
        if isinstance(item, CallInstruction) and isinstance(op := item.op, SpreadOp):
            if not item.function.is_native:
                form, more = IN_ORDER, ["threads: it holds an op that is not native"]
            elif obstacle := simd_obstacle(item.function.op):
                form, more = ON_THREADS, [f"SIMD: {obstacle}"]
            else:
                form, more = IN_SIMD, []
            notes.append(MapNote(op.kind, op.place, form, (*op.reasons, *more)))
    notes.sort(key=lambda note: (note.place.file, note.place.line))
    return list(dict.fromkeys(MapForm(x.kind, show_place(x.place), x.form, x.reasons) for x in notes))


def _within(loop: WhileInstruction) -> list[Instruction]:
    return [loop, *loop.body.walk()]


def _row(key: Key, totals: _Totals, suffix: str = "") -> OpTime:
    if not isinstance(key, Instruction):
        return OpTime(key or CONTROL, key or CONTROL, **vars(totals))
    kind = CONTROL if isinstance(key, WhileInstruction) else op_kind(key.op)
    return OpTime(op_name(key.op) + suffix, kind, **vars(totals), members=labels(key.op))


class _Timed:
    """Times the interpreter's steps as `region/timing.py` times native code: each reading charges one timer."""

    def __init__(self, real: Compiled) -> None:
        on_cpu = real.options.device == "cpu"  # a GPU's recorded stretch would be one step
        regions = real.options.native_regions and on_cpu
        options = dataclasses.replace(
            real.options, timed=True, observer=self._observe, native_regions=regions, written=()
        )
        self.compiled, self.on_cpu = build(real.source, options, real.fit), on_cpu
        self.instructions = self.compiled.compilation.instructions
        self.totals: defaultdict[Key, _Totals] = defaultdict(_Totals)
        self.around: Key = EDGES
        self.last = 0.0

    def run(self, inputs: Mapping[str, Any], timeout: float | None, pool: Pool) -> dict[Key, _Totals]:
        table = self.compiled.compilation.timers
        assert table
        words = np.zeros(table.words, np.int64)
        timers, pool.context.timers = Timers.from_buffer(words.data), HOST.address(words)
        timers.least_between_readings = FOREVER
        self.totals, self.around, self.last = defaultdict(_Totals), EDGES, time.perf_counter()
        self.compiled.runner.run(inputs, timeout, pool)
        self._lap(EDGES).calls = 1
        for key, (offset, ranks) in table.places.items():
            timer, sizes = (
                Timer.from_buffer(words.data, offset * WORD),
                iter(words[offset + ctypes.sizeof(Timer) // WORD :]),
            )
            if timer.readings:
                calls, row = self.totals[CALLS], self.totals[key]
                calls.seconds = max(calls.seconds - timer.nanoseconds / 1e9, 0)
                row.seconds += max(timer.nanoseconds - timers.least_between_readings * timer.readings, 0) / 1e9
                row.calls = 1 if key is None else timer.calls
                row.operations, row.nbytes = timer.operations, timer.nbytes
                row.shapes = tuple(tuple(map(int, itertools.islice(sizes, rank))) for rank in ranks)
        return self.totals

    def _lap(self, key: Key) -> _Totals:
        now, row = time.perf_counter(), self.totals[key]
        row.seconds, self.last = row.seconds + now - self.last, now
        return row

    def _observe(self, record: Record, step: Step) -> Step:
        def loop(frame: Frame) -> None:
            self._lap(outer := self.around)
            self.around = self.instructions[record]
            step(frame)
            self._lap(self.around)
            self.around = outer

        def move(frame: Frame) -> None:
            if isinstance(loop := self.around, WhileInstruction):
                self.totals[loop].calls += self.instructions[record] is loop.body.instructions[-1]
            step(frame)

        def kernel(frame: Frame) -> None:
            self._lap(self.around)
            instruction = self.instructions[record]
            operands = self._operands(record, instruction, frame)
            self.last = time.perf_counter()
            step(frame)
            row = self._lap(CALLS if isinstance(record, Call) else instruction)
            done = (
                work(Sizes(), instruction.op, operands) if isinstance(instruction.op, TensorOp) and operands else Work()
            )
            row.calls, row.shapes = row.calls + 1, tuple(map(tuple, done.shapes))
            row.operations, row.nbytes = row.operations + done.operations, row.nbytes + done.nbytes
            self.last = time.perf_counter()

        if isinstance(record, Loop | Move):
            return loop if isinstance(record, Loop) else move
        return step if isinstance(record, Branch) else kernel

    def _operands(self, record: Record, instruction: Instruction, frame: Frame) -> list[Any]:
        """What the shape rule gets, if the instruction's work is to be counted."""
        op = instruction.op
        if not (self.on_cpu and isinstance(record, Reference) and isinstance(op, TensorOp)):
            return []
        assert isinstance(instruction, OpInstruction)
        arrays = [frame.arrays[slot] for slot in record.inputs] * is_counted(instruction)
        return [Spec(x.shape, x.dtype) if i < op.tensor_count else int(x) for i, x in enumerate(arrays)]
