"""ONNX Runtime sends telemetry by default. Whatever imports it here switches that off first."""

import os
import re
import subprocess
import sys

import pytest
from support import ROOT

IMPORT = re.compile(r"""(\b(import|from) +|(import_module|importorskip|__import__)\(["'])onnxruntime""")
SWITCH = re.compile(r'^os\.environ\["ORT_DISABLE_TELEMETRY"\] = "1"', re.MULTILINE)


def forgets(text):
    return bool(found := IMPORT.search(text)) and not SWITCH.search(text[: found.start()])


def test_the_suite_switches_it_off_for_itself_and_its_subprocesses():
    code = (
        "import os, sys, conftest; assert 'onnxruntime' not in sys.modules; print(os.getenv('ORT_DISABLE_TELEMETRY'))"
    )
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT / "tests", env=environment).strip() == b"1"


def test_every_file_that_runs_outside_the_suite_switches_it_off():
    paths = [
        ROOT / "README.md",
        *(path for folder in ("benchmarks", "docs", "examples") for path in (ROOT / folder).rglob("*")),
    ]
    paths += [
        path for path in (ROOT / "tests").glob("*.py") if re.search(r"^if __name__", path.read_text(), re.MULTILINE)
    ]
    texts = {path.relative_to(ROOT): path.read_text() for path in paths if path.suffix in (".py", ".md")}
    assert any(map(IMPORT.search, texts.values()))
    assert [path for path, text in texts.items() if forgets(text)] == []


@pytest.mark.parametrize(
    "line", ["import onnxruntime as ort", "    from onnxruntime.quantization import x", 'import_module("onnxruntime")']
)
def test_a_file_that_forgets_is_noticed(line):
    switch = 'os.environ["ORT_DISABLE_TELEMETRY"] = "1"'
    assert forgets(line) and forgets(f"{line}\n{switch}") and not forgets(f"{switch}\n{line}")
