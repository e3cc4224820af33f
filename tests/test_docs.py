"""Runs the code examples of the manual, page by page and in order, in a scratch folder.

A comment on the line before a block changes that: `<!-- no-run: why -->` leaves it out, `<!-- needs: cc -->` runs it only
on Linux with that program, `<!-- imports: torch -->` only where those packages are installed, and `<!-- file: main.c -->`
saves it under that name.
"""

import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest
from support import ROOT, parse

import pir
from pir.cli import compile, opt, run

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
BASH = shutil.which("bash")
"""Windows would find the `bash` that starts its Linux subsystem before the one on the PATH."""
NOTE = r"<!-- (no-run: (?P<skip>.+)|needs: (?P<needs>.+)|imports: (?P<packages>.+)|file: (?P<file>.+)) -->"
BLOCK = re.compile(rf"(?m)^([ ]*{NOTE}\n)?[ ]*```(?P<kind>\w*)\n(?P<code>(?s:.*?))^[ ]*```$")


def commands(code):
    """The lines that start with `$ `, joined to the lines that a backslash continues them on."""
    return [line[2:] for line in code.replace("\\\n", " ").splitlines() if line.startswith("$ ")]


def script(page):
    """One Python script for a page, so that its blocks share their names and their files."""
    text, lines = page.read_text(encoding="utf-8"), []
    for block in BLOCK.finditer(text):
        code, line = textwrap.dedent(block["code"]), text.count("\n", 0, block.start("code"))
        if block["skip"] or (block["needs"] and not (sys.platform == "linux" and shutil.which(block["needs"]))):
            continue
        if not all(map(importlib.util.find_spec, (block["packages"] or "").split())):
            continue
        if block["file"]:
            lines.append(f"__import__('pathlib').Path({block['file']!r}).write_text({code!r}, encoding='utf-8')")
        elif block["kind"] == "python":
            lines.append(f"exec(compile({chr(10) * line + code!r}, {str(page)!r}, 'exec'))")
        elif block["kind"] == "console":
            for command in commands(code):
                words = [BASH, "-o", "pipefail", "-c", command]
                lines.append(f"__import__('subprocess').run({words!r}, check=True)")
    return "\n".join(lines)


def run_page(page, folder):
    if not BASH:
        pytest.skip("the commands in the docs need bash")
    shutil.copytree(ROOT / "examples", folder / "examples")
    (folder / "page.py").write_text(script(page), encoding="utf-8")
    path = os.pathsep.join([sysconfig.get_path("scripts"), str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path}
    return subprocess.run([sys.executable, "page.py"], cwd=folder, env=env, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("page", [page for page in PAGES if script(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    result = run_page(page, tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text(encoding="utf-8")))
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_op_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "op_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["current_page"](), "run python docs/op_reference.py"


def test_programs_in_the_docs_are_valid():
    blocks = [block for page in PAGES for block in BLOCK.finditer(page.read_text(encoding="utf-8"))]
    programs = [block["code"] for block in blocks if block["kind"] == "pir" and "pir.program" in block["code"]]
    assert programs and all(parse(text).outputs for text in programs)


def test_the_api_reference_has_every_public_name_and_each_has_a_docstring():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in pir.__all__ if f"::: pir.{name}\n" not in text or not getattr(pir, name).__doc__] == []


def test_the_changelog_begins_with_this_version():
    versions = re.findall(r"(?m)^## (.+)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"))
    assert versions[0] == pir.__version__


def test_the_builder_has_what_its_page_names():
    text = (ROOT / "docs" / "builder.md").read_text(encoding="utf-8")
    for prefix, cls in (("b", pir.Builder), ("x", pir.Value)):
        names = re.findall(rf"`{prefix}\.(\w+)", text)
        assert names and [name for name in names if not hasattr(cls, name)] == []


@pytest.mark.parametrize("command", [run, compile, opt])
def test_every_option_is_described(command, capsys):
    assert command.main(["--help"]) == 0
    options = set(re.findall(r"--[a-z-]+\b(?!-)", capsys.readouterr().out)) - {"--help", "--version", "--passes"}
    text = (ROOT / "docs" / "cli.md").read_text(encoding="utf-8")
    assert options and [option for option in options if f"`{option}" not in text] == []


@pytest.mark.parametrize("block", ["```python\nassert x == 2\n```", "```console\n$ false | cat\n```"])
def test_a_failing_example_is_noticed(block, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```python\nx = 1\n```\n\n{block}\n")
    assert run_page(page, tmp_path).returncode == 1
    page.write_text(f"<!-- no-run: it fails -->\n{block}\n")
    assert script(page) == ""
