"""Draws the README's chart, docs/chart.svg, from the benchmarks' figures as docs/performance.md has them."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent.parent / "docs"
TITLE = "pir's speed over each peer's, on an AMD EPYC (Zen 2, AVX2)"
COLOURS = {"Numba": "#3f51b5", "JAX": "#00897b", "llama.cpp": "#ef6c00", "ONNX Runtime": "#8e24aa"}


class Bar(NamedTuple):
    peer: str
    label: str
    row: str
    """How its row of the page begins."""
    column: str
    is_time: bool = False
    """Whether the figure is pir's time over the peer's, and so must be inverted."""


BARS = [
    Bar("Numba", "21 loops over elements", "21 loops", "Numba / pir"),
    Bar("Numba", "17 other functions", "17 others", "Numba / pir"),
    Bar("JAX", "ODE solves of uneven length", "`uneven`", "JAX / pir, one core"),
    Bar("JAX", "ODE solves of even length", "`even`", "JAX / pir, one core"),
    Bar("JAX", "A batch of plain layers", "`layers`", "JAX / pir, one core"),
    Bar("llama.cpp", "SmolLM2-360M, Q4_K_M prompt", "360M, Q4_K_M", "Prompt / llama.cpp"),
    Bar("llama.cpp", "SmolLM2-360M, Q4_K_M decoding", "360M, Q4_K_M", "Decoding / llama.cpp"),
    Bar("llama.cpp", "SmolLM2-360M, Q8_0 decoding", "360M, Q8_0", "Decoding / llama.cpp"),
    Bar("ONNX Runtime", "Six public models", "Geometric mean", "Time", is_time=True),
]


def speed_of(bar: Bar, page: str) -> float:
    for paragraph in page.split("\n\n"):
        header, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in paragraph.split("\n"))
        for row in rows:
            if bar.column in header and row and row[0].startswith(bar.row):
                figure = float(row[header.index(bar.column)])
                return 1 / figure if bar.is_time else figure
    raise LookupError(f"performance.md has no row {bar.row!r} under a column {bar.column!r}")


def main() -> None:
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    figure = Figure(figsize=(8, 3.1), layout="constrained")
    axes = figure.subplots()
    for peer, colour in COLOURS.items():
        own = [bar for bar in BARS if bar.peer == peer]
        drawn = axes.barh([x.label for x in own], [speed_of(x, page) for x in own], color=colour, label=peer)
        axes.bar_label(drawn, fmt="{:.2f}×", padding=3, backgroundcolor="white", fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="dashed")
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(title="Peer", loc="lower right", frameon=False)
    figure.suptitle(TITLE, fontsize=11)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "pir"}):
        figure.savefig(DOCS / "chart.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
