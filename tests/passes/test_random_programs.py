"""Random programs against plain NumPy. PIR_TEST_SEEDS sets how many."""

import itertools
import os
import random

import pytest
from random_programs import check, check_passes, generate
from support import assert_matches, checked

from pir.dialects.base import ops_of
from pir.dialects.control import blocks_under
from pir.dialects.effects import SendOp
from pir.dialects.program import Module

SEEDS = int(os.environ.get("PIR_TEST_SEEDS", 30))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_program_matches_numpy_and_leaks_nothing(seed, level, device):
    check(generate(seed), level, device)


def test_each_pass_leaves_a_program_that_verifies():
    for seed in range(SEEDS, SEEDS + SEEDS // 2):
        check_passes(generate(seed))


def with_sends(program, rng):
    """Each block sends, at a random point, up to two of the values that it has made by then."""
    module = Module.of(program)
    for number, block in enumerate(blocks_under(module.body)):
        ops = ops_of(block)
        position = rng.randrange(len(ops))
        made = [*block.args, *(value for op in ops[:position] for value in op.results)]
        values = rng.sample(made, min(2, len(made)))
        block.insert_op_before(SendOp.make(values, {"form": repr((str(number), [*range(len(values))]))}), ops[position])
    return module.program()


@pytest.mark.parametrize("seed", range(SEEDS // 4))
def test_no_pass_changes_a_stream_and_closing_it_anywhere_leaks_nothing(seed):
    case, rng = generate(seed), random.Random(seed)
    program, inputs = with_sends(case.program(), rng), case.inputs(seed % 3)
    expected, exe = [*checked(program, 0).stream(inputs)], checked(program, 2 - (seed % 4 == 3), threads=1)
    for count in [*(rng.randrange(len(expected)) + 1 for _ in range(6)), None]:
        items = [*itertools.islice(stream := exe.stream(inputs), count)]
        stream.close()
        assert [block for block, _ in items] == [block for block, _ in expected[:count]]
        assert_matches([x for _, x in items], [x for _, x in expected[:count]], **case.tolerance())
