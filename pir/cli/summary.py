"""What a real run, its profile and a trace of it show, in words: the rows of --profile and of --report."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from xdsl.ir import SSAValue

from pir.base.units import format_bytes, format_seconds
from pir.cli.folding import is_return, next_use
from pir.cli.trace import Origin, Trace
from pir.dialects.base import Op
from pir.executor.compile.naming import members, op_name
from pir.executor.compile.slots import maker
from pir.executor.executable import Executable, serving
from pir.executor.options import Options
from pir.executor.profiling.profile import Profile, show_places
from pir.executor.profiling.timed_run import measure

PROFILE_RUNS = 5
TRACE_SECONDS, TRACE_RUNS = 15.0, 5
"""A trace is far slower than a native loop. It stops after this long, or after this many real runs' time if more."""


@dataclass(frozen=True)
class Alive:
    """The buffers of one value that were alive at the peak."""

    origin: Origin
    name: str
    nbytes: int
    count: int
    op: Op | None
    why: str


@dataclass(frozen=True)
class Summary:
    title: str
    options: Options
    stats: Mapping[str, Any]
    trace: Trace
    alive: Sequence[Alive]
    profile: Profile

    @property
    def run_seconds(self) -> float:
        return statistics.median(self.stats["run_seconds"])

    @property
    def time_caveat(self) -> str:
        if self.options.device == "cuda":
            return "A GPU kernel's time is that of its launch, and falls on the op that waits for it."
        return "The times are those of the same code, compiled with a reading of the clock between its kernels."

    @property
    def caveat(self) -> str:
        steps = f"{self.trace.timeline.steps:,} instructions"
        text = f"A further run traced the memory one instruction at a time ({steps}), without native regions or "
        text += "arenas, so its bytes can differ from the real run's."
        return text + " The trace was cut short, and covers only the start of the run." * (not self.trace.complete)


def summarise(source: str, exe: Executable, inputs: Mapping[str, Any], stats: Mapping[str, Any]) -> Summary:
    """After the real runs."""
    real, trace = serving(exe, inputs), Trace()
    profile = measure(real, inputs, max(PROFILE_RUNS, len(stats["run_seconds"])), None)
    trace.run(real, inputs, max(TRACE_SECONDS, TRACE_RUNS * max(stats["run_seconds"])))
    title = "standard input" if source == "-" else PurePath(source).name
    return Summary(title, real.options, stats, trace, _alive(trace), profile)


def _alive(trace: Trace) -> list[Alive]:
    peak = trace.peak
    rows = [
        Alive(origin, _held_as(trace, origin), nbytes, count, maker(origin) if origin else None, _why(trace, origin))
        for origin, (nbytes, count) in peak.alive.items()
    ]
    if charged := peak.nbytes - sum(row.nbytes for row in rows):
        op = peak.spot.instruction.op if peak.spot else None
        rows.append(Alive(None, value_name(None), charged, 1, op, "the running op's temporaries"))
    return sorted(rows, key=lambda row: -row.nbytes)


def _holders(trace: Trace, origin: Origin) -> list[SSAValue]:
    """The values that held the buffers of `origin` at the peak: itself, its views, and what was written over it."""
    return list(dict.fromkeys(trace.values[slot] for slot, made in trace.peak.holders if made is origin))


def _held_as(trace: Trace, origin: Origin) -> str:
    holders = _holders(trace, origin)
    heirs = [value for value in holders if value.name_hint and origin not in holders]
    return value_name(origin) + "".join(f", now {value_name(value)}" for value in heirs[:1])


def _why(trace: Trace, origin: Origin) -> str:
    now = trace.peak.spot
    assert now is not None
    reasons = ["being computed"] if origin in now.instruction.outputs else []
    for value in _holders(trace, origin):
        if use := next_use(trace.spots, now, value):
            spot, next_trip = use
            reader = f"next used by {op_name(spot.instruction.op)} at {where(spot.instruction.op)}"
            reasons.append("an output" if is_return(spot) else reader + ", in the next trip" * next_trip)
        elif value in now.instruction.inputs:
            reasons.append("read by the running op, its last use")
    return "; ".join(list(dict.fromkeys(reasons))[:3]) or (
        "an output" if is_return(now) else "in use by the running op"
    )


def value_name(value: Origin) -> str:
    if value is None:
        return "working memory"
    op = maker(value)
    return f"%{value.name_hint}" if value.name_hint else f"({op_name(op)})" if op else "(a copy)"


def where(op: Op | None) -> str:
    return show_places([member.place for member in members(op)]) if op else "the caller"


def profile_lines(summary: Summary, most: int = 10) -> Iterator[str]:
    stats, peak = summary.stats, summary.trace.peak
    yield ""
    yield (
        f"real run: {format_seconds(summary.run_seconds)}, peak {format_bytes(stats['peak_bytes'])}, "
        f"reserved {format_bytes(stats['reserved_bytes'])}; compiled in {format_seconds(stats['compile_seconds'])}"
    )
    yield f"weights: {format_bytes(stats['weight_bytes'])}, of which {format_bytes(stats['mapped_weight_bytes'])} mapped"
    yield f"{summary.time_caveat}\n"
    yield from summary.profile.table(most).split("\n")
    yield f"\n{summary.caveat}"
    if peak.spot:
        op = peak.spot.instruction.op
        yield f"alive at the peak of {format_bytes(peak.nbytes)}, in {op_name(op)} at {where(op)}:"
    for row in summary.alive[:most]:
        yield f"  {format_bytes(row.nbytes):>10}  {row.name}{f' x{row.count:,}' * (row.count > 1)} from {where(row.op)}: {row.why}"
