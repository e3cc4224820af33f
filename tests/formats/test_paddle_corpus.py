"""Real exports, with Paddle's results: the corpus, and fresh ones where Paddle is at hand."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import assert_matches, checked, corpus_cases, corpus_data

import pir
from pir.cli import opt


def check_case(program, folder, level, device="cpu"):
    executable, cases = checked(program, level, device), list(corpus_data(folder))
    assert cases
    for inputs, expected in cases * 2:  # a variable that is changed in place must start afresh
        assert_matches(executable.run(inputs), expected)
    assert executable.memory_stats().live_bytes == 0


@pytest.mark.parametrize("folder", corpus_cases("paddle"))
def test_corpus(folder, level, device):
    check_case(pir.load(folder / "model.json"), folder, level, device)


@pytest.mark.parametrize("folder", corpus_cases("paddle"))
def test_corpus_written_as_text(folder, tmp_path):
    assert opt.main([str(folder), "-o", str(tmp_path / "model.pir")]) == 0
    check_case(pir.load(tmp_path / "model.pir"), folder, 0)


@pytest.mark.skipif(os.environ.get("PIR_TEST_MODELS") != "1", reason="slow, and needs Paddle: set PIR_TEST_MODELS=1")
@pytest.mark.parametrize("group", ["models", "layers", "ops"])
def test_fresh_exports_match_paddle(group, tmp_path, device):
    python = os.environ.get("PIR_PADDLE_PYTHON") or (importlib.util.find_spec("paddle") and sys.executable)
    if not python:
        pytest.skip("Paddle is not installed: install it, or name a Python that has it in PIR_PADDLE_PYTHON")
    subprocess.run([python, Path(__file__).with_name("paddle_exports.py"), tmp_path, group], check=True)
    folders = sorted(tmp_path.iterdir())
    failures = {path.parent.name: path.read_text() for path in tmp_path.glob("*/not_exported.txt")}
    for folder in (folder for folder in folders if folder.name not in failures):
        try:
            for level in (0, 2):
                check_case(pir.load(folder), folder, level, device)
        except (AssertionError, pir.PirError) as error:
            failures[folder.name] = str(error)
    assert folders and failures == {}
