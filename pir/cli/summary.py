"""What a real run and a trace of it show, in words: the rows of --profile and of --report."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from xdsl.ir import SSAValue

from pir.cli.folding import Spot, is_return, lay_out, members, next_use
from pir.cli.trace import Origin, Trace
from pir.dialects.base import Op
from pir.errors import Place
from pir.executor.compile.instructions import NativeInstruction, Plan, YieldInstruction
from pir.executor.compile.slots import maker
from pir.executor.executable import Executable, serving
from pir.executor.options import Options
from pir.units import format_bytes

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
    native_regions: int
    interpreted: Sequence[tuple[Op, str]]
    """The instructions of the real plan that are not native code, and why."""

    @property
    def run_seconds(self) -> float:
        return statistics.median(self.stats["run_seconds"])

    @property
    def slowest(self) -> list[Spot]:
        spots = [spot for spot in self.trace.spots if spot.calls and not spot.is_control]
        return sorted(spots, key=lambda spot: -spot.seconds)

    @property
    def traced_seconds(self) -> float:
        return sum(spot.seconds for spot in self.trace.spots) or 1e-9

    @property
    def caveat(self) -> str:
        steps = f"{self.trace.timeline.steps:,} instructions"
        text = f"A second run traced the same optimised program one instruction at a time ({steps}), without native "
        text += "regions or arenas, so its bytes and its times can differ from the real run's."
        if self.options.device == "cuda":
            text += " A GPU kernel's time is that of its launch, and falls on the op that waits for it."
        return text + " The trace was cut short, and covers only the start of the run." * (not self.trace.complete)


def summarise(source: str, exe: Executable, inputs: Mapping[str, Any], stats: Mapping[str, Any]) -> Summary:
    """After the real runs."""
    real, trace = serving(exe, inputs), Trace()
    options = real.options
    regions, interpreted = _split(real.compilation.plan, options)
    trace.run(real, inputs, max(TRACE_SECONDS, TRACE_RUNS * max(stats["run_seconds"])))
    title = "standard input" if source == "-" else PurePath(source).name
    return Summary(title, options, stats, trace, _alive(trace), regions, interpreted)


def _split(plan: Plan, options: Options) -> tuple[int, list[tuple[Op, str]]]:
    """The number of native regions; and the instructions outside them, each with the reason."""
    if options.opt_level < 2 or options.device != "cpu":
        return 0, []
    from pir.executor.compile.cpu.support import has_native_form

    regions, rows = 0, []
    for spot in lay_out(plan.body):
        op, in_loop = spot.instruction.op, any(outer.is_loop for outer in spot.outward())
        if isinstance(spot.instruction, NativeInstruction):
            regions += 1
        elif spot.is_control:
            rows.append((1, op, "it holds an instruction that is not native"))
        elif not isinstance(spot.instruction, YieldInstruction):
            if has_native_form(op):
                rows.append((2, op, "cheaper than a native call, or on a value that native code cannot take here"))
            else:
                rows.append((0, op, "no native form" + ", and in a loop" * in_loop))
    return regions, [(op, reason) for _, op, reason in sorted(rows, key=lambda row: row[0])]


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


def op_name(op: Op) -> str:
    names = [member.name.removeprefix("pir.") for member in members(op)]
    if members(op) == [op] or len(names) == 1:
        return names[0]
    return f"fused({', '.join(names[:6])}{f' and {len(names) - 6} more' * (len(names) > 6)})"


def show_place(place: Place) -> str:
    if place.node:
        return f"node {place.node}"
    return f"{PurePath(place.file).name}:{place.line}" if place.line else PurePath(place.file).name or "?"


def where(op: Op | None) -> str:
    """The place of an op; for a fused one, the lines or the nodes of its members."""
    if op is None:
        return "the caller"
    places = [member.place for member in members(op)] or [op.place]
    if len({place.file for place in places}) == 1 and all(place.line and not place.node for place in places):
        first, last = min(places, key=lambda place: place.line), max(place.line for place in places)
        return show_place(first) + f"-{last}" * (last > first.line)
    names = list(dict.fromkeys(map(show_place, places)))
    return names[0] + f" and {len(names) - 1} more" * (len(names) > 1)


def format_seconds(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.2f} {unit}"
    return f"{seconds * 1e6:.1f} us"


def profile_lines(summary: Summary, most: int = 10) -> Iterator[str]:
    stats, peak = summary.stats, summary.trace.peak
    yield ""
    yield (
        f"real run: {format_seconds(summary.run_seconds)}, peak {format_bytes(stats['peak_bytes'])}, "
        f"reserved {format_bytes(stats['reserved_bytes'])}; compiled in {format_seconds(stats['compile_seconds'])}"
    )
    yield f"weights: {format_bytes(stats['weight_bytes'])}, of which {format_bytes(stats['mapped_weight_bytes'])} mapped"
    yield summary.caveat
    yield "\ntime per op:"
    for spot in summary.slowest[:most]:
        op, share = spot.instruction.op, spot.seconds / summary.traced_seconds
        yield f"  {share:6.1%} {format_seconds(spot.seconds):>10} {spot.calls:>9,}x  {op_name(op)} at {where(op)}"
    if peak.spot:
        op = peak.spot.instruction.op
        yield f"\nalive at the peak of {format_bytes(peak.nbytes)}, in {op_name(op)} at {where(op)}:"
    for row in summary.alive[:most]:
        yield f"  {format_bytes(row.nbytes):>10}  {row.name}{f' x{row.count:,}' * (row.count > 1)} from {where(row.op)}: {row.why}"
    if summary.interpreted:
        yield "\nnot native, so they split the native regions:"
        yield from (f"  {op_name(op)} at {where(op)}: {reason}" for op, reason in summary.interpreted[:most])
