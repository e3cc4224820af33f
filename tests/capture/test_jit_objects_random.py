"""The rule, on random functions with objects: the plain function's result, or a PirError at the user's line."""

import copy
import os
import runpy

import pytest
import random_objects
from jit_support import assert_same

import pir
from pir.capture import unrolling

MANY = 20 if os.environ.get("PIR_TEST_MODELS") else 1
REASONS = (
    "may share its memory",
    "would share its memory",
    "keeps changing its kind",
    "cannot hold both",
    "it holds",
    "cannot tell whether these are one",
    "have moved since",
)


def is_honoured(seed, folder, level=0):
    """A run that leaks fails, also one that ends in an error."""
    path = folder / f"f{seed}.py"
    path.write_text(random_objects.source(seed))
    plain = runpy.run_path(str(path))["f"]
    compiled = pir.jit(plain, opt_level=level, threads=1, check_leaks=True)
    try:
        for call in random_objects.arguments(seed):
            ours, theirs = copy.deepcopy(call), copy.deepcopy(call)
            try:
                expected = plain(*theirs)
            except (AssertionError, AttributeError, IndexError) as error:
                expected = error
            try:
                got = compiled(*ours)
            except pir.PirError as error:
                assert error.place.file == str(path) and error.place.line, error
                assert ours[1].n == call[1].n
                if isinstance(expected, Exception):
                    continue
                assert any(reason in error.message for reason in REASONS), error
                return False
            if isinstance(expected, IndexError):
                continue  # a read whose result nothing uses may be dropped
            assert not isinstance(expected, Exception), f"Python raises {expected!r}"
            assert_same((got, ours), (expected, theirs))
    except Exception as error:
        error.add_note(f"seed {seed}:\n{path.read_text().rpartition('range(n + 2)]')[2]}")
        raise
    return True


@pytest.mark.parametrize(("level", "small", "count"), [(0, unrolling.SMALL_OPS, 8), (0, 0, 6), (2, 0, 1)])
def test_random_functions(tmp_path, monkeypatch, level, small, count):
    monkeypatch.setattr(unrolling, "SMALL_OPS", small)
    first = 10_000 * (level + bool(small))
    honoured = [is_honoured(seed, tmp_path, level) for seed in range(first, first + count * MANY)]
    assert sum(honoured) >= len(honoured) / 2, "refusing everything would keep the rule too"
