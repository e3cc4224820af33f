"""The report's two charts, as SVG."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from pir.base.units import format_bytes
from pir.cli.folding import Spot
from pir.cli.markup import Markup, clipped, short_labels, tag
from pir.cli.summary import value_name, where
from pir.cli.trace import Trace
from pir.executor.compile.naming import op_name
from pir.executor.compile.slots import maker

WIDTH, LEFT, RIGHT = 1000, 230, 860
ROW, NAME_LENGTH = 18, 30
MOST_ROWS, MOST_LOOPS = 60, 40


def _svg(label: str, height: float, parts: Sequence[Markup]) -> Markup:
    return tag("svg", parts, viewBox=f"0 0 {WIDTH} {height}", role="img", aria_label=label)


def _area(kind: str, values: Sequence[int], top: float, height: float, most: int) -> Markup:
    """Steps of equal width."""
    width, path = (RIGHT - LEFT) / len(values), f"M{LEFT},{top + height}"
    for index, value in enumerate(values):
        if not index or value != values[index - 1]:
            path += f"H{LEFT + index * width:.1f}V{top + height * (1 - value / most):.1f}"
    return tag(f"path.{kind}", d=f"{path}H{RIGHT}V{top + height}Z")


def _round_up(nbytes: int) -> int:
    """A top for the axis whose quarters are round numbers."""
    step = 1 << max(nbytes.bit_length() - 3, 6)
    return max(-(-nbytes // step), 1) * step


def _scale(top: float, height: float, most: int, lines: int) -> Iterator[Markup]:
    for line in range(lines + 1):
        y = top + height * (1 - line / lines)
        yield tag("line.grid", x1=LEFT, x2=RIGHT, y1=y, y2=y)
        yield tag("text.end", format_bytes(most * line // lines), x=LEFT - 8, y=y + 4)


def timeline_chart(trace: Trace) -> Markup:
    live, reserved = zip(*trace.timeline.points, strict=True)
    top, height, most = 10, 120, _round_up(max(reserved))
    parts = [*_scale(top, height, most, 4)]
    for row, (kind, values) in enumerate((("reserved", reserved), ("live", live))):
        parts.append(_area(kind, values, top, height, most))
        parts.append(tag(f"rect.{kind}", x=RIGHT + 14, y=top + row * 20, width=12, height=12))
        parts.append(tag("text", kind, x=RIGHT + 32, y=top + row * 20 + 10))
    parts.append(tag("text", "0", x=LEFT, y=top + height + 18))
    parts.append(tag("text.end", f"{trace.timeline.steps:,} instructions run", x=RIGHT, y=top + height + 18))
    return _svg("Live and reserved bytes over time", top + height + 24, parts)


def lifetime_chart(trace: Trace) -> Markup:
    spots, peak = trace.spots, trace.peak

    def x(position: float) -> float:
        return LEFT + (RIGHT - LEFT) * position / len(spots)

    ranked = sorted(trace.lifetimes.items(), key=lambda item: -max(item[1].largest, peak.alive.get(item[0], (0,))[0]))
    rows = sorted(ranked[:MOST_ROWS], key=lambda item: item[1].first)
    loops = sorted((spot for spot in spots if spot.is_loop and spot.calls), key=lambda spot: -spot.trips)[:MOST_LOOPS]
    top = 8 + 16 * max(map(_loop_depth, loops), default=0)
    first_row, most = top + 64, max(peak.nbytes, 64)
    bottom = first_row + ROW * len(rows)

    stride = -(-len(spots) // (RIGHT - LEFT))
    live = [max(spot.live for spot in spots[i : i + stride]) for i in range(0, len(spots), stride)]
    parts = [*(_loop(spot, x, bottom) for spot in loops), *_scale(top, 50, most, 1), _area("live", live, top, 50, most)]
    parts.append(tag("text", "most live here", x=RIGHT + 14, y=top + 30))
    short = short_labels((value_name(origin) for origin, _ in rows), NAME_LENGTH)
    for row, (origin, life) in enumerate(rows):
        y, name = first_row + ROW * row, value_name(origin)
        size = format_bytes(life.largest) + f" ×{life.count:,}" * (life.count > 1)
        source = f"{origin.type}, from {clipped(where(maker(origin)), 200)}" if origin else "scratch"
        width = max(x(life.last + 1) - x(life.first), 2)
        bar = tag(f"rect.{'hot' if origin in peak.alive else 'live'}", x=x(life.first), y=y + 3, width=width, height=11)
        labels = (
            tag("text.end.name", short[name], x=LEFT - 8, y=y + 13),
            tag("text", size, x=RIGHT + 14, y=y + 13),
        )
        parts.append(tag("g.buffer", tag("title", f"{clipped(name, 200)}: {source}; {size}"), bar, labels))
    if peak.spot:
        middle = x(peak.spot.position + 0.5)
        parts.append(tag("line.peak", x1=middle, x2=middle, y1=top, y2=bottom))
        parts.append(tag("text.middle", "peak", x=middle, y=bottom + 14))
    if len(ranked) > len(rows):
        parts.append(tag("text.end", f"and {len(ranked) - len(rows):,} smaller", x=LEFT - 8, y=bottom + 14))
    return _svg("The lifetime of each buffer", bottom + 20, parts)


def _loop_depth(spot: Spot) -> int:
    return sum(outer.is_loop for outer in spot.outward())


def _loop(spot: Spot, x: Callable[[float], float], bottom: float) -> Markup:
    op, y = spot.instruction.op, 16 * _loop_depth(spot) - 16
    left, width = x(spot.position), x(spot.end + 1) - x(spot.position)
    label = f"{spot.trips:,} trips of {op_name(op)} at {clipped(where(op), 200)}"
    band = tag("rect.loop", tag("title", label), x=left, y=y, width=width, height=bottom - y)
    return tag("g", band, tag("text", clipped(label, max(int(width / 7), 1)), x=left + 4, y=y + 12))
