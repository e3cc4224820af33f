"""Pickles name classes by their modules, and some of those have moved since."""

import pickle

import numpy as np
import pytest
from support import ROOT

import pir
from pir.base.moved import MOVED


def test_the_frozen_pickle_of_the_public_objects_opens():
    found = pickle.loads((ROOT / "tests" / "data" / "objects_1.pickle").read_bytes())
    assert isinstance(found["state"], pir.State) and found["state"]["count"].tolist() == [1, 2]
    assert found["ports"] == pir.load(ROOT / "examples" / "newton.pir").inputs
    assert isinstance(found["stats"], pir.MemoryStats) and found["stats"].live_bytes == 0
    assert isinstance(found["profile"], pir.Profile) and "while" in str(found["profile"])
    assert found["jit"](np.float64(0)) == 1 and found["jit"].options == {"threads": 1}
    assert "newton.pir:" in str(found["error"])


@pytest.mark.parametrize("module", MOVED)
def test_each_old_name_leads_to_a_class(module):
    if "torch" in module:
        pytest.importorskip("torch")
    for name in MOVED[module]:
        assert isinstance(pickle.loads(f"c{module}\n{name}\n.".encode()), type)
