"""Users' passes in pir-opt, and the tools for looking at what passes do."""

import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from commands import NEWTON, pir_opt, pir_run, written
from support import ROOT, parse, run

HEAD = """from __future__ import annotations
from dataclasses import dataclass
from xdsl.dialects import arith, builtin
from xdsl.passes import ModulePass
from pir.dialects.constant import WeightOp
from pir.passes.base import ProgramPass
"""
WEIGHTED = """pir.program version 1 (%x: tensor<f32>) {
  %w = pir.weight 3 {key = "w"} : tensor<f32>
  %y = pir.mul %x, %w
  pir.return %y
}"""


def plugin(folder, statement):
    """Arguments that run a pass of one statement, which is on line 11 of its file."""
    source = f"{HEAD}class Mine(ModulePass):\n name = 'mine'\n def apply(self, ctx, op):\n  w, y, end = op.body.op.body.ops\n  {statement}\n"
    return written(folder / "m.pir", WEIGHTED), "--plugin", written(folder / "mine.py", source), "-p", "mine"


def test_the_manual_leads_from_an_empty_file_to_a_checked_pass(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8").partition("## Your own pass")[2]
    for name, code in re.findall(r"(?s)Save \w+ as `(\S+)`:\n\n```\w+\n(.*?)```", page):
        written(tmp_path / name, code)
    monkeypatch.chdir(tmp_path)
    first, second, third = (shlex.split(line) for line in re.findall(r"(?m)^\$ (.*)", page)[:3])
    assert pir_opt(*first[1:]).status == 0 and "0.7310586" in pir_run(*third[1:]).out

    def filecheck(text):
        command = [sys.executable, "-c", "import sys; from filecheck.main import main; sys.exit(main())", second[-1]]
        return subprocess.run(command, input=text, text=True, capture_output=True).returncode

    assert filecheck(pir_opt(*second[1 : second.index("|")]).out) == 0
    assert filecheck(pir_opt("sigmoids.pir").out) == 1


def test_a_plugin_has_options_and_weights_and_is_listed(tmp_path):
    source = f'''{HEAD}
@dataclass(frozen=True)
class Scale(ProgramPass):
    """Scales every weight."""
    name = "scale"
    by: float = 1.0

    def run(self, module):
        module.weights.update({{key: array * self.by for key, array in module.weights.items()}})
'''
    options = ["--plugin", written(tmp_path / "scale.py", source)] * 2
    text = pir_opt(written(tmp_path / "m.pir", WEIGHTED), "-p", "scale{by=2}", *options).out
    assert run(parse(text), {"x": np.float32(1)}, level=0) == [6]
    assert re.search(r"\nscale +Scales every weight.\n", pir_opt("--list-passes", *options).out)
    assert pir_opt(NEWTON, "-p", "scale").status == 2


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("1 / 0", "mine.py:11: the plugin failed: ZeroDivisionError"),
        ("def", "mine.py:11: the plugin is not valid Python"),
        ("y.operands[0] = y.res", "m.pir:3:8: after pass 'mine': pir.mul: operand 0 is used before its definition"),
        ("w.detach(); w.erase(safe_erase=False)", "m.pir:3:8: after pass 'mine': pir.mul: operand 1 is"),
        ("w.key = 'v'", "m.pir:2:8: after pass 'mine': there is no weight 'v'"),
        ("w.properties['key'] = builtin.i1", "m.pir:2:8: after pass 'mine': pir.weight: "),
        ("end.parent.insert_op_before(arith.ConstantOp.from_int_and_width(1, 8), end)", "arith.constant cannot stand"),
        ("op.body.op.detach()", "after pass 'mine': the module holds no pir.program"),
    ],
)
def test_a_fault_in_a_plugin_is_placed(statement, message, tmp_path):
    result = pir_opt(*plugin(tmp_path, statement))
    assert (result.status, result.out) == (1, "") and message in result.err


def test_a_plugin_must_exist_and_cannot_take_a_name(tmp_path):
    assert "no such file" in pir_opt(NEWTON, "--plugin", tmp_path / "none.py").err
    path = written(tmp_path / "twin.py", f"{HEAD}class Twin(ModulePass):\n name = 'cse'\n")
    assert "there is already a pass named 'cse'" in pir_opt(NEWTON, "--plugin", path).err


@pytest.mark.parametrize("form", [[], ["--generic"]])
def test_print_after_all_shows_each_step_on_standard_error(form):
    result = pir_opt(NEWTON, "-p", "cse,fuse", "--print-after-all", *form)
    _, *parts = re.split(r"// -----// IR Dump After (\S+) //----- //\n", result.err)
    assert parts[::2] == ["cse", "fuse"] and result.out == pir_opt(NEWTON, "-p", "cse,fuse", *form).out
    assert [part.strip() for part in parts[1::2]] == [
        pir_opt(NEWTON, "-p", "cse", *form).out.strip(),
        result.out.strip(),
    ]


def test_print_after_all_follows_a_whole_compilation():
    names = re.findall(r"IR Dump After (\S+)", pir_opt(NEWTON, "--plan", "-O0", "--print-after-all").err)
    expected = "unfuse lower-maps inline split-complex keep-encoded expand guard spread-loops hoist-measures unpin"
    assert names == expected.split()
