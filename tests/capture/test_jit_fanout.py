"""Helpers whose calls multiply are refused long before tracing has spent its steps."""

import runpy

import numpy as np
import pytest
from jit_support import agree

import pir
from pir.capture.flow import Flow


def tree(folder, depth, width):
    lines = ["def g0(x):", "    return x * 0.5 + 1"]
    for level in range(depth):
        lines += [f"def g{level + 1}(x):", *[f"    x = g{level}(x)"] * width, "    return x"]
    path = folder / "tree.py"
    path.write_text("\n".join([*lines, ""]))
    return runpy.run_path(str(path))[f"g{depth}"]


@pytest.mark.parametrize(("depth", "width"), [(17, 2), (30, 2), (6, 10), (2, 500)])
def test_calls_that_multiply_are_refused_early(depth, width, tmp_path, monkeypatch):
    steps, spend = [], Flow.spend
    monkeypatch.setattr(Flow, "spend", lambda self, count: (steps.append(count), spend(self, count)))
    with pytest.raises(pir.PirError, match=rf"tree.py:\d+.*the calls under g{depth} would take more than"):
        pir.jit(tree(tmp_path, depth, width))(np.ones(2))
    assert sum(steps) < 2000


def test_a_small_tree_of_calls_runs(tmp_path):
    agree(tree(tmp_path, 3, 3), (np.ones(2),))
