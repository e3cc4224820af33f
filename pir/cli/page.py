"""The page that --report writes: one file, with no script, that loads nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.resources import files

from pir.cli.charts import lifetime_chart, timeline_chart
from pir.cli.folding import members
from pir.cli.markup import Content, Markup, clipped, tag
from pir.cli.summary import Summary, format_seconds, op_name, show_place, where
from pir.dialects.base import Op
from pir.units import format_bytes

MOST_ROWS, MOST_MEMBERS = 40, 40


def render_page(summary: Summary) -> str:
    options = summary.options
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content="default-src 'none'; style-src 'unsafe-inline'"),
        tag("title", f"{summary.title}: memory and time"),
        tag("style", Markup(files("pir.cli").joinpath("page.css").read_text(encoding="utf-8"))),
    ]
    body = [
        tag("h1", summary.title, " ", tag("small", f"-O{options.opt_level} on {options.device}")),
        tag("div.cards", _cards(summary)),
        tag("p.note", "The figures above are from the real run. ", summary.caveat),
        _section("Memory over time", "", timeline_chart(summary.trace)),
        _section(
            "Buffer lifetimes",
            "The program runs from left to right, with each loop drawn once. Orange buffers were alive at the peak.",
            lifetime_chart(summary.trace),
        ),
        _at_peak(summary),
        _times(summary),
        _native(summary),
    ]
    return "<!doctype html>\n" + tag("html", tag("head", head), tag("body", body), lang="en") + "\n"


def _section(title: str, note: str, *content: Content) -> Markup:
    return tag("section", tag("h2", title), tag("p.note", note) if note else "", content)


def _cards(summary: Summary) -> Iterator[Markup]:
    stats, repeats = summary.stats, len(summary.stats["run_seconds"])
    cards = {
        "peak": format_bytes(stats["peak_bytes"]),
        "reserved afterwards": format_bytes(stats["reserved_bytes"]),
        "live afterwards": format_bytes(stats["live_bytes"]),
        "weights": format_bytes(stats["weight_bytes"]),
        "of them mapped": format_bytes(stats["mapped_weight_bytes"]),
        "run" if repeats == 1 else f"run, median of {repeats:,}": format_seconds(summary.run_seconds),
        "compilation": format_seconds(stats["compile_seconds"]),
    }
    if stats["arena_bytes"]:
        cards["arena"] = format_bytes(stats["arena_bytes"])
    return (tag("div", tag("b", figure), label) for label, figure in cards.items())


def _table(header: Sequence[str], rows: Sequence[Sequence[Content]], total: int) -> Content:
    body = [tag("tr", (tag("td", cell) for cell in row)) for row in rows]
    table = tag("table", tag("thead", tag("tr", (tag("th", name) for name in header))), tag("tbody", body))
    return table, tag("p.note", f"And {total - len(rows):,} more.") if total > len(rows) else ""


def _meter(figure: str, share: float, kind: str) -> Content:
    return tag("span.figure", figure), tag("span.meter", tag(f"span.{kind}", style=f"width:{share:.1%}"))


def _source(op: Op | None) -> Content:
    """An op's place and line. A fused op unfolds into those of its members."""
    if op is None:
        return tag("span.place", where(op))
    ops = members(op) or [op]
    lines = [
        tag(
            "div",
            tag("span.place", clipped(show_place(member.place), 200)),
            " ",
            tag("code", clipped(member.place.text.strip(), 120) or member.name),
        )
        for member in ops[:MOST_MEMBERS]
    ]
    return lines if len(ops) == 1 else tag("details", tag("summary.place", clipped(where(op), 200)), lines)


def _at_peak(summary: Summary) -> Markup:
    peak = summary.trace.peak
    if peak.spot is None:
        return _section("Alive at the peak", "The program took no memory.")
    rows = [
        [
            _meter(format_bytes(row.nbytes), row.nbytes / peak.nbytes, "hot"),
            [
                tag("code", row.name),
                f" ×{row.count:,}" * (row.count > 1),
                tag("div.place", str(row.origin.type)) if row.origin else "",
            ],
            _source(row.op),
            clipped(row.why, 400),
        ]
        for row in summary.alive[:MOST_ROWS]
    ]
    op = peak.spot.instruction.op
    note = f"{format_bytes(peak.nbytes)}, while {op_name(op)} at {clipped(where(op), 200)} ran."
    return _section("Alive at the peak", note, _table(["size", "value", "made at", "why"], rows, len(summary.alive)))


def _times(summary: Summary) -> Markup:
    total, slowest = summary.traced_seconds, summary.slowest
    rows = [
        [
            _meter(format_seconds(spot.seconds), spot.seconds / total, "live"),
            tag("span.figure", f"{spot.calls:,}"),
            op_name(spot.instruction.op),
            _source(spot.instruction.op),
        ]
        for spot in slowest[:MOST_ROWS]
    ]
    kinds: Counter[str] = Counter()
    for spot in slowest:
        kinds[op_name(spot.instruction.op)] += round(spot.seconds * 1e9)
    shares = "; ".join(f"{name} {nanoseconds / 1e9 / total:.0%}" for name, nanoseconds in kinds.most_common(4))
    note = f"{format_seconds(total)} in all. By kind: {shares}."
    return _section("Time per op", note, _table(["time", "calls", "op", "source"], rows, len(slowest)))


def _native(summary: Summary) -> Markup:
    if summary.options.opt_level < 2 or summary.options.device != "cpu":
        return _section("Native code", "Only -O2 on the CPU compiles whole regions. This run was interpreted.")
    note = f"Native regions in the real run: {summary.native_regions:,}. "
    if not summary.interpreted:
        return _section("Native code", note + "No instruction was left to the interpreter.")
    note += "The interpreter ran these instructions, so they split the native regions."
    rows = [[op_name(op), _source(op), reason] for op, reason in summary.interpreted[:MOST_ROWS]]
    return _section("Native code", note, _table(["op", "source", "why"], rows, len(summary.interpreted)))
