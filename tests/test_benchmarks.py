"""The benchmark harness runs, and its checks can fail. No figure here is a time."""

import os
import subprocess
import sys

import numpy as np
import pytest
from library_support import needs_cc
from support import ROOT

BENCHMARKS = ROOT / "benchmarks"


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)


def rows(script, *arguments):
    """The cells of every table row that a script prints."""
    done = subprocess.run([sys.executable, BENCHMARKS / script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in done.stdout.splitlines() if "| " in line]


def test_the_comparison_fills_its_table():
    table = rows("run.py", "scalar_loop", "--peers", "ort", "--only", "time", "--rounds", "1", "--seconds", "0")
    assert table[0] == ["case", "pir", "ONNX Runtime", "ONNX Runtime / pir"]
    ours, theirs, ratio = (float(cell.replace(",", "")) for cell in table[2][1:])
    assert ratio == pytest.approx(theirs / ours, rel=0.02)


def test_the_overheads_fill_their_tables():
    labels = [row[0] for row in rows("overheads.py", "chain", "instruction", "appends", "compilation", "--quick")]
    assert {"1", "static", "dynamic", "10", "100"} <= set(labels)


@needs_cc
def test_small_libraries_are_small():
    sizes = {row[0]: row[1] for row in rows("c_library.py", "--small")}
    assert float(sizes["examples/newton.pir"]) < 100


@pytest.mark.skipif(not os.environ.get("PIR_TEST_MODELS"), reason="slow: set PIR_TEST_MODELS=1")
def test_attention_agrees_with_its_peers():
    assert [row[0] for row in rows("attention.py", "decode-30", "--seconds", "0")[2:]] == ["decode-30"]


@pytest.mark.skipif(not os.environ.get("PIR_TEST_MODELS"), reason="slow: set PIR_TEST_MODELS=1")
def test_the_products_fill_their_tables():
    labels = [row[0] for row in rows("products.py", "16x576x1536", "10x10x256", "--seconds", "0")]
    assert (labels.count("16x576x1536"), labels.count("10x10x256")) == (7, 1)


def test_a_research_program_agrees_with_its_twin():
    pytest.importorskip("jax")
    import research

    assert [row[0] for row in rows("research.py", "kalman", "--seconds", "0")[2:]] == ["kalman"]
    assert not research.agree("kalman", [1817.92], [1817.93])


def test_an_ensemble_agrees_with_its_twins():
    pytest.importorskip("jax")
    import ensembles

    assert [row[0] for row in rows("ensembles.py", "kepler", "--threads", "1", "--seconds", "0")[2:]] == ["kepler"]
    assert not ensembles.agree("kepler", [3.1415], [3.1416])


def test_each_of_numpys_functions_has_a_call_to_time():
    """The script fails if one has none, whichever it is asked to run."""
    command = [sys.executable, BENCHMARKS / "numpy_functions.py", "--check", r"np\.(sin|cumprod)$"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "6 calls agree\n"), done.stdout + done.stderr


def test_a_wrong_result_gives_no_figure(tmp_path):
    from harness import Harness

    harness = Harness(tmp_path, threads=1, seconds=0)
    assert harness.prepare("scalar_loop")
    expected = tmp_path / "scalar_loop" / "expected.npy"
    assert np.load(expected) == 14167
    np.save(expected, np.int64(14168))
    assert harness.take("start", "ort", "scalar_loop") is None
    assert harness.finish() == 1 and "wrong result" in harness.notes[0]


def test_the_meter_sees_the_peak_and_not_the_sum(tmp_path):
    import meter

    if not meter.can_meter():
        pytest.skip("the meter needs glibc and a C compiler")
    script = tmp_path / "allocate.py"
    script.write_text(
        "import meter\n"
        "before, heap = bytearray(9_000_000), meter.Meter()\n"
        "for size in (1_000_000, 5_000_000, 2_000_000):\n"
        "    bytearray(size)\n"
        "meter.report(heap.heap_peak())\n"
    )
    peak = meter.fresh_process(script, [], 1, metered=True, environment={"PYTHONPATH": str(BENCHMARKS)})
    assert 5_000_000 <= peak < 5_020_000


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_whole_processes_are_measured_on_a_stand_in_for_a_model(tmp_path):
    import onnx

    for name, body in (("piper-fp32", "y = Exp(x)"), ("piper-int8", "e = Exp(x) y = Round(e)")):
        (tmp_path / name).mkdir()
        text = f'<ir_version: 9, opset_import: ["": 18]> g (float[N] x) => (float[N] y) {{ {body} }}'
        onnx.save(onnx.parser.parse_model(text), tmp_path / name / "model.onnx")
        np.savez(tmp_path / name / "inputs_0_small.npz", x=np.ones(9, np.float32))
    options = ["--folder", tmp_path, "--seconds", "0", "--starts", "1", "--tables", "error", "time", "start", "memory"]
    errors, times, starts, memory = (
        row for row in rows("models.py", "piper-int8", *options, "model-file") if row[0].startswith("piper-int8")
    )
    assert errors[1:] == [f"{3 / np.e - 1:.2e}"] * 3 + ["1.00"] * 2 and (len(times), len(starts)) == (4, 5)
    assert 0 < float(memory[2]) < float(memory[3])  # a compiled file needs no compiler in the process


def test_the_chart_shows_the_current_figures():
    import chart

    page, drawn = ((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("performance.md", "chart.svg"))
    labels = [f">{chart.speed_of(bar, page):.2f}×<" for bar in chart.BARS]
    assert [label for label in labels if label not in drawn] == [], "run python benchmarks/chart.py"
