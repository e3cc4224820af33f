"""Runs the lit and FileCheck tests of lit/."""

import subprocess
import sys

import pytest
from support import ROOT

from pir.passes.pipeline import PASSES

FILES = sorted(path for path in (ROOT / "lit").iterdir() if path.suffix in (".pir", ".mlir"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_lit(path):
    command = [sys.executable, "-c", "from lit.main import main; main()", "-v", "-j1", str(path)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT / "tests")
    assert done.returncode == 0 and "Passed: 1" in done.stdout, done.stdout + done.stderr


def test_every_pass_has_a_lit_test():
    lines = [line for path in FILES for line in path.read_text().splitlines() if line.startswith("// RUN:")]
    words = {word.strip("'").partition("{")[0] for line in lines for word in line.replace(",", " ").split()}
    assert set(PASSES) <= words
