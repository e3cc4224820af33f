"""The examples give the right answers."""

import importlib.util
import os
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, assert_matches, run

import pir

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize(
    ("name", "output"),
    [("builder_decoder", "ten\ntensor\n"), ("builder_kmeans", "centres: [[0, 0], [6, 0], [0, 6]]")],
)
def test_builder_examples(name, output, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out.startswith(output)


def test_newton(level, device):
    x = np.float32([0, 1e-3, 2, -16, 1e30])
    assert_matches(run(pir.load(EXAMPLES / "newton.pir"), {"x": x}, level, device)[0], np.sqrt(abs(x)))


def test_attention(level, device):
    rng = np.random.default_rng(0)
    prompt, mix = rng.random((32, 256), np.float32), rng.random((256, 256), np.float32)
    state, cache = prompt[-1:], prompt
    for _ in range(170):
        shares = np.exp(state @ (mix - 0.5) @ cache.T * 0.002)
        state = np.tanh(shares / shares.sum() @ cache)
        cache = np.concatenate([cache, state])
        cache = cache.reshape(96, 2, 256).mean(1) if len(cache) == 192 else cache
    inputs = {"prompt": prompt, "mix": mix, "steps": 170}
    assert_matches(run(pir.load(EXAMPLES / "attention.pir"), inputs, level, device), [state])


@pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="Ray is not installed")
def test_ray_batch_inference(tmp_path):
    # Without this file, Ray asks the clouds' metadata services where it runs, even with usage statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}\n")
    loopback_only = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    command = [sys.executable, EXAMPLES / "ray_batch_inference.py", "--batches", "6"]
    result = subprocess.run(command, env=os.environ | loopback_only, capture_output=True, text=True, timeout=300)
    found = re.search(r"6 batches, largest error (\S+), 0 live bytes", result.stdout)
    assert found and float(found[1]) < 1e-5, result.stdout + result.stderr
