"""--profile and --report, and the trace behind them."""

import html
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from commands import COLLATZ, ENDLESS, NEWTON, pir_run, written
from support import ROOT, parse

import pir
from pir.cli import summary
from pir.cli.markup import short_labels
from pir.cli.trace import Timeline, Trace
from pir.executor.compile.cpu import table
from pir.executor.compile.cpu.region import segments
from pir.executor.executable import parts_of

HELD = """pir.program version 1 (%x: tensor<1024xf32>, %c: tensor<i1>) {
  %early = pir.exp %x
  %captured = pir.neg %x
  %kept = pir.abs %x
  %unseen = pir.add %early, %x
  %y, %n = pir.while true (%v = %unseen, %i = 0) {
    %step = pir.add %v, %captured
    %w = pir.if %c {
      %wide = pir.concat %step, %step, %step, %step {axis = 0}
      %sum = pir.reduce_sum %wide {axes = [0]}
      %scaled = pir.mul %step, %sum
      pir.yield %scaled
    } else {
      pir.yield %captured
    }
    %j = pir.add %i, 1
    %again = pir.lt %j, 3
    pir.yield %again, %w, %j
  }
  pir.return %y, %kept
}
"""


def test_the_peak_is_explained(tmp_path):
    out = pir_run(written(tmp_path / "p.pir", HELD), "-O0", "--random-inputs", "--profile").out
    times, peak = out.split("time per op:")[1].split("alive at the peak")
    assert re.search(r" 3x  (concat|reduce_sum|add|mul) at p.pir:", times)
    assert "16.0 KiB  %wide from p.pir:9" in peak and "%early" not in peak
    assert "%step from p.pir:7: next used by mul at p.pir:11\n" in peak
    assert "%captured from p.pir:3: next used by add at p.pir:7, in the next trip\n" in peak
    assert "%kept from p.pir:4: an output\n" in peak


def test_the_trace_agrees_with_the_executable():
    program, inputs, trace = parse(HELD), {"x": np.ones(1024, np.float32), "c": True}, Trace()
    trace.run(parts_of(pir.compile(program, opt_level=0))[0], inputs, 60)
    exe = pir.compile(program, opt_level=0)
    exe.run(inputs)
    assert trace.peak.nbytes == exe.memory_stats().peak_bytes == max(live for live, _ in trace.timeline.points)

    def lines(position):
        return trace.spots[position].instruction.op.place.line

    lives = {
        value.name_hint: (lines(life.first), lines(life.last), life.count) for value, life in trace.lifetimes.items()
    }
    assert [lives[name] for name in ("early", "wide", "scaled")] == [(2, 5, 1), (9, 10, 3), (6, 20, 3)]
    assert [spot.trips for spot in trace.spots if spot.is_loop] == [3]


def test_the_trace_sees_what_native_kernels_free():
    inputs = {"prompt": np.ones((32, 256), np.float32), "mix": np.ones((256, 256), np.float32), "steps": 170}
    (trace := Trace()).run(parts_of(pir.compile(pir.load(ROOT / "examples" / "attention.pir")))[0], inputs, 600)
    assert sum(nbytes for nbytes, _ in trace.peak.alive.values()) <= trace.peak.nbytes
    assert max(life.count for value, life in trace.lifetimes.items() if value and value.name_hint == "query") == 170


def test_it_names_what_splits_a_native_region(monkeypatch):
    args = [NEWTON, "--input", "x=2", "--profile"]
    assert "not native" not in pir_run(*args).out
    usual = table.has_native_form
    for module in (table, segments):
        monkeypatch.setattr(module, "has_native_form", lambda op: op.name != "pir.abs" and usual(op))
    monkeypatch.setenv("PIR_CACHE_DIR", "")
    result = pir_run(*args)
    assert re.search(r"abs at newton.pir:9 has no native form.*\n  if at newton.pir:8 holds", result.out)


def test_a_timeline_stays_small_and_keeps_its_spikes():
    timeline = Timeline()
    for step in range(100_000):
        timeline.add(9 if step == 77_777 else 1, 10)
    assert len(timeline.points) <= Timeline.POINTS and timeline.points[77_777 // timeline.stride] == (9, 10)


def test_loops_are_folded(tmp_path, device):
    program, page, sizes = written(tmp_path / "p.pir", ENDLESS), tmp_path / "r.html", []
    for trips in (10, 5000):
        assert (
            pir_run(program, "--input", "x=1", "--input", f"stop={trips}", "--device", device, "--report", page).status
            == 0
        )
        assert f"{trips:,} trips" in page.read_text(encoding="utf-8")
        sizes.append(page.stat().st_size)
    assert sizes[1] < sizes[0] + 20_000 < 60_000


def test_a_long_trace_is_cut_short_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(summary, "TRACE_SECONDS", 0.01)
    monkeypatch.setattr(summary, "TRACE_RUNS", 0)
    args = ["--input", "x=1", "--input", "stop=20000", "--profile"]
    result = pir_run(written(tmp_path / "p.pir", ENDLESS), *args)
    assert result.status == 0 and "= 20000" in result.out and "cut short" in result.out


def test_a_fused_op_shows_its_members(tmp_path):
    text = """pir.program version 1 (%x: tensor<999xf32>) {
      %a = pir.exp %x
      %b = pir.tanh %a
      pir.return %b
    }"""
    result = pir_run(written(tmp_path / "p.pir", text), "--random-inputs", "--profile", "--report", tmp_path / "r.html")
    assert "fused(exp, tanh) at p.pir:2-3" in result.out
    assert "%a = pir.exp %x" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_a_program_that_takes_no_memory(tmp_path, level):
    program = written(tmp_path / "p.pir", "pir.program version 1 () { pir.return }")
    assert pir_run(program, f"-O{level}", "--profile", "--report", tmp_path / "r.html").status == 0
    assert "took no memory" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_long_names_get_labels_of_their_own():
    layers = [f"/model/decoder/layers.{i}/self_attn/{part}_proj/MatMul_output_0" for i in range(12) for part in "qk"]
    names = [*layers, *(f"{'a' * 40}{i}{'b' * 40}{j}{'c' * 40}" for i in (1, 2) for j in (1, 2)), "%x"]
    labels = short_labels(names, 30)
    assert len(set(labels.values())) == len(names) and max(map(len, labels.values())) <= 30
    assert labels["%x"] == "%x" and ".11/" in labels[layers[-1]]


BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")


@pytest.mark.skipif(BROWSER is None, reason="Chromium is not installed")
def test_in_a_browser_names_stay_text(tmp_path):
    name = "</title></svg><img src=x><b id=bold>&amp;"
    text = COLLATZ.read_text().replace("pir.rem %x, 2", f'pir.rem %x, 2 loc("m.onnx" node "{name}")')
    program = written(tmp_path / "<i>.pir", text.replace("pir.eq %parity, 0", f"pir.eq %parity, 0 // {name}"))
    assert pir_run(program, "-O0", "--input", "n=27", "--report", tmp_path / "r.html").status == 0

    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking", "disable-sync"]
    flags += [
        "disable-component-update",
        "host-resolver-rules=MAP * ~NOTFOUND",
        f"user-data-dir={tmp_path / 'profile'}",
    ]
    flags += ["dump-dom"] + ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [BROWSER, *(f"--{flag}" for flag in flags), (tmp_path / "r.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=180).stdout

    tags = re.findall(r"<(\w+)", dom)
    assert tags.count("svg") == 2 and tags.count("section") == 5 and "111 trips" in dom
    assert not {"img", "script", "link", "i", "a"} & set(tags) and "<b id" not in dom
    assert dom.count(html.escape(name)) >= 3
