"""The page that --report writes: one file, with no script, that loads nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from importlib.resources import files

from pir.base.units import format_bytes, format_seconds
from pir.cli.charts import lifetime_chart, timeline_chart
from pir.cli.markup import Content, Markup, clipped, short_labels, tag
from pir.cli.summary import Summary, where
from pir.executor.artifact import Label
from pir.executor.compile.naming import labels, op_name
from pir.executor.profiling.profile import OpTime, show_place, show_places

MOST_ROWS, MOST_MEMBERS, LONGEST_NAME = 40, 40, 200
WIDTHS = {"time": ".metered", "size": ".metered", "calls": ".count", "trips": ".count", "reached": ".rates"}
"""The other columns share what is left equally, however long their text is."""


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
        _section("Memory over time", summary.caveat, timeline_chart(summary.trace)),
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
    table = tag(
        "table",
        tag("thead", tag("tr", (tag(f"th{WIDTHS.get(name, '')}", name) for name in header))),
        tag("tbody", body),
    )
    return table, tag("p.note", f"And {total - len(rows):,} more.") if total > len(rows) else ""


def _meter(figure: str, share: float, kind: str) -> Content:
    return tag("span.figure", figure), tag("span.meter", tag(f"span.{kind}", style=f"width:{share:.1%}"))


def _source(members: Sequence[Label]) -> Content:
    """An op's place and line. A fused op unfolds into those of its members."""
    lines = [
        tag(
            "div",
            tag("span.place", clipped(show_place(place), LONGEST_NAME)),
            " ",
            tag("code", clipped(place.text.strip(), 120) or op),
        )
        for op, place in members[:MOST_MEMBERS]
    ]
    whole = clipped(show_places([member.place for member in members]), LONGEST_NAME)
    return lines if len(lines) <= 1 else tag("details", tag("summary.place", whole), lines)


def _at_peak(summary: Summary) -> Markup:
    peak = summary.trace.peak
    if peak.spot is None:
        return _section("Alive at the peak", "The program took no memory.")
    short = short_labels((row.name for row in summary.alive[:MOST_ROWS]), LONGEST_NAME)
    rows = [
        [
            _meter(format_bytes(row.nbytes), row.nbytes / peak.nbytes, "hot"),
            [
                tag("code", short[row.name]),
                f" ×{row.count:,}" * (row.count > 1),
                tag("div.place", str(row.origin.type)) if row.origin else "",
            ],
            _source(labels(row.op)) if row.op else tag("span.place", where(None)),
            clipped(row.why, 400),
        ]
        for row in summary.alive[:MOST_ROWS]
    ]
    op = peak.spot.instruction.op
    note = f"{format_bytes(peak.nbytes)}, while {op_name(op)} at {clipped(where(op), 200)} ran."
    return _section("Alive at the peak", note, _table(["size", "value", "made at", "why"], rows, len(summary.alive)))


def _times(summary: Summary) -> Markup:
    profile = summary.profile

    def table(rows: Sequence[OpTime], header: Sequence[str], rest: Callable[[OpTime], Sequence[Content]]) -> Content:
        cells = [
            [
                _meter(format_seconds(row.seconds), row.seconds / (profile.seconds or 1), "live"),
                tag("span.figure", f"{row.calls:,}"),
                *rest(row),
            ]
            for row in rows[:MOST_ROWS]
        ]
        return _table(["time", *header], cells, len(rows)) if rows else ""

    return _section(
        "Time",
        f"{format_seconds(profile.seconds)} in all. {summary.time_caveat}",
        table(profile.kinds, ["calls", "kind", "reached"], lambda row: [row.name, row.rates]),
        table(
            profile.ops,
            ["calls", "op", "reached", "source"],
            lambda row: [[row.name, tag("div.place", row.sizes)], row.rates, _source(row.members)],
        ),
        table(profile.loops, ["trips", "loop, with all inside it"], lambda row: [_source(row.members)]),
    )


def _native(summary: Summary) -> Markup:
    if summary.options.opt_level < 2 or summary.options.device != "cpu":
        return _section("Native code", "Only -O2 on the CPU compiles whole regions. This run was interpreted.")
    if not (outside := summary.profile.not_native):
        return _section("Native code", "No instruction was left to the interpreter.")
    note = "The interpreter ran these instructions, so they split the native regions."
    rows = [[row.name, _source(row.members), row.reason] for row in outside[:MOST_ROWS]]
    return _section("Native code", note, _table(["op", "source", "why"], rows, len(outside)))
