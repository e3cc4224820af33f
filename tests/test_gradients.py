"""Gradients against finite differences: for each op, for control flow, and differentiated twice."""

import numpy as np
import pytest
from differences import assert_gradients, assert_second_gradients, mixed, random_case
from op_samples import SAMPLES

import pir

FLOAT_SAMPLES = {name: s for name, s in SAMPLES.items() if any(x.dtype is None for x in s.inputs)}


@pytest.mark.parametrize("sample", FLOAT_SAMPLES.values(), ids=FLOAT_SAMPLES)
def test_each_op(sample):
    for dynamic, check in ((False, assert_gradients), (True, assert_gradients), (True, assert_second_gradients)):
        b = pir.Builder()
        program = b.build(mixed(b, sample.outputs(b, dynamic, dtype=np.float64)))
        check(program, [sample.data(dtype=np.float64)])


@pytest.mark.parametrize("seed", range(30))
def test_random_programs(seed):
    assert_gradients(*random_case(seed))


@pytest.mark.parametrize("seed", range(30, 40))
def test_random_programs_twice(seed):
    assert_second_gradients(*random_case(seed))
