"""Random programs against plain NumPy. PIR_TEST_SEEDS sets how many."""

import os

import pytest
from random_programs import check, check_passes, generate

SEEDS = int(os.environ.get("PIR_TEST_SEEDS", 30))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_program_matches_numpy_and_leaks_nothing(seed, level, device):
    check(generate(seed), level, device)


def test_each_pass_leaves_a_program_that_verifies():
    for seed in range(SEEDS, SEEDS + SEEDS // 2):
        check_passes(generate(seed))
