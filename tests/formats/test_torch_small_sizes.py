"""Exports that run with a dynamic size of 0 or 1, which tracing takes to be 2 or more."""

import runpy

import pytest
from support import run
from torch_support import assert_agrees, feed, randn, torch

import pir
from pir.errors import RunError

Dim = torch.export.Dim
SOURCE = """
import torch

def helper(y):
    return y * 5 if y.size(0) == 1 else y

class Model(torch.nn.Module):
    def method(self, y):
        return helper(y)

    def forward(self, x):
        {}
        return x + 1
"""


def exported(path, statement, batch=Dim.DYNAMIC):
    path.write_text(SOURCE.format(statement))
    model = runpy.run_path(str(path))["Model"]()
    shapes = [{0: batch, 1: Dim.DYNAMIC}]
    return model, torch.export.export(model, (randn(4, 5, 3),), dynamic_shapes=shapes)


def assert_fails_only_for(program, model, failing, message):
    for sizes in (0, 2), (1, 2), (2, 0), (2, 1), (2, 2):
        x = randn(*sizes, 3)
        if sizes in failing:
            with pytest.raises(RunError, match=message):
                run(program, feed(program, [x]), 0)
        else:
            assert_agrees(program, model, x)


@pytest.mark.parametrize(
    ("statement", "failing"),
    [
        ("x = x * x.shape[0]", []),
        ("if x.shape[2] == 1 or x.dim() == 1 or len(x.shape) == 1 or len([x]) > 1: return x", []),
        ("if x.shape[0] == 1: return x", [(1, 2)]),
        ("if 2 > x.size(-2): return x", [(2, 0), (2, 1)]),
        ("if not x.numel(): return x", [(0, 2), (2, 0)]),
        ("b, t, _ = x.shape; x = x if t > 1 else -x", [(2, 0), (2, 1)]),
        ("*_, t, c = x.size(); alone = t == 1; x = -x if alone and c else x", [(2, 1)]),
        ("t, c = x.shape[1:]; assert t not in (0, 1)", [(2, 0), (2, 1)]),
        ("x = self.method(x)", [(1, 2)]),
    ],
)
def test_only_a_size_that_flips_a_condition_fails(statement, failing, tmp_path):
    model, export = exported(tmp_path / "model.py", statement)
    assert_fails_only_for(pir.from_torch(export), model, failing, r"condition `.*` at .*model\.py:(5|12) ")


@pytest.mark.parametrize("batch", [Dim.AUTO, Dim("n"), Dim("n", min=2)])
def test_a_saved_export_is_checked_whatever_its_dim(batch, tmp_path):
    model, export = exported(tmp_path / "model.py", "if x.shape[0] == 1: return x", batch)
    torch.export.save(export, tmp_path / "model.pt2")
    assert_fails_only_for(pir.load(tmp_path / "model.pt2"), model, [(1, 2)], r"model\.py:12 ")


def test_a_least_size_of_1_vouches_for_a_shortcut(tmp_path):
    model, export = exported(tmp_path / "model.py", "if x.shape[0] > 1: x = x.cumsum(0)", Dim("n", min=1))
    assert_agrees(pir.from_torch(export), model, randn(1, 2, 3))


@pytest.mark.parametrize("text", [None, "def (", SOURCE.replace("x + 1", "x + 2").format("assert x.size(0) > 1")])
def test_source_that_is_gone_or_changed_is_no_evidence(text, tmp_path):
    model, export = exported(path := tmp_path / "model.py", "pass")
    path.unlink()
    if text:
        path.write_text(text)
    assert_fails_only_for(pir.from_torch(export), model, [], "")


def test_an_export_that_assumes_nothing_of_sizes_needs_no_source(tmp_path):
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        model, export = exported(tmp_path / "model.py", "if x.shape[0] < 2: return x")
    (tmp_path / "model.py").unlink()
    with pytest.raises(RunError, match="the export (assumes|allows)"):
        run(pir.from_torch(export), {"x": randn(1, 2, 3).numpy()}, 0)
