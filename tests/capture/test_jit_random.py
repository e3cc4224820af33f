"""The rule, on random functions: the plain function's result, or a PirError at the user's line. Never a third thing."""

import copy
import os
import runpy

import numpy as np
import pytest
import random_functions
from jit_support import assert_same

import pir

MANY = 20 if os.environ.get("PIR_TEST_MODELS") else 1


def drained(generator):
    """The items are kept as they are, so that a later write to one shows."""
    items = []
    while True:
        try:
            items.append(next(generator))
        except StopIteration as end:
            return items, end.value


def is_honoured(seed, folder, level=0, generator=False):
    path = folder / f"f{seed}.py"
    path.write_text(random_functions.source(seed, generator))
    ours, theirs = runpy.run_path(str(path)), runpy.run_path(str(path))
    compiled = pir.jit(ours["f"], opt_level=level, threads=1, check_leaks=True)
    finish = drained if generator else lambda result: result
    try:
        for call in random_functions.arguments(seed):
            given, plain = copy.deepcopy(call), copy.deepcopy(call)
            try:
                expected = finish(theirs["f"](*plain))
            except (AssertionError, IndexError) as error:
                expected = error
            try:
                got = finish(compiled(*given))
            except pir.PirError as error:
                assert error.place.file == str(path) and error.place.line, error
                assert isinstance(expected, Exception) or any(reason in error.message for reason in REASONS), error
                np.testing.assert_equal(given, call)
                if isinstance(expected, Exception):
                    continue
                return False
            assert not isinstance(expected, Exception), f"Python raises {expected!r}"
            assert_same(got, expected)
            np.testing.assert_equal((given, ours["SHARED"]), (plain, theirs["SHARED"]))
    except Exception as error:
        error.add_note(f"seed {seed}:\n{path.read_text().partition('def f')[2]}")
        raise
    return True


REASONS = ("cannot change", "may share its memory", "keeps changing its kind", "cannot hold both")


@pytest.mark.parametrize(("level", "generator", "count"), [(0, False, 40), (0, True, 15), (2, False, 3), (2, True, 1)])
def test_random_functions(tmp_path, level, generator, count):
    first = 10_000 * (level + generator)
    honoured = [is_honoured(seed, tmp_path, level, generator) for seed in range(first, first + count * MANY)]
    assert sum(honoured) >= len(honoured) / 2, "refusing everything would keep the rule too"
