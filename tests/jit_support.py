"""Compares a jit function with the plain one."""

import copy

import numpy as np

import pir
from pir.capture import records


def is_object(x):
    return records.is_plain_class(type(x))


def attributes_of(x):
    slots = {name: getattr(x, name) for name in getattr(x, "__slots__", ()) if hasattr(x, name)}
    return dict(sorted((slots | getattr(x, "__dict__", {})).items()))


def assert_same(got, expected, path="result"):
    """`got` is `expected`, in its types too."""
    if isinstance(expected, bool | int | float | np.generic | np.ndarray):
        assert type(got) is type(expected), f"{path} is {got!r}, not {expected!r}"
        got, expected = np.asarray(got), np.asarray(expected)
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), f"{path} is {got!r}, not {expected!r}"
        if expected.dtype.kind in "fc":
            tolerance = 1e-5 if expected.real.itemsize < 8 else 1e-10
            np.testing.assert_allclose(got, expected, tolerance, tolerance, err_msg=path)
        else:
            np.testing.assert_array_equal(got, expected, path)
    elif isinstance(expected, tuple | list | dict):
        assert type(got) is type(expected) and len(got) == len(expected), f"{path} is {got!r}, not {expected!r}"
        if isinstance(expected, dict):
            assert list(got) == list(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same(got[key], expected[key], f"{path}[{key!r}]")
    elif is_object(expected):
        assert type(got) is type(expected), f"{path} is {got!r}, not {expected!r}"
        assert_same(attributes_of(got), attributes_of(expected), f"vars({path})")
    else:
        assert got == expected, f"{path} is {got!r}, not {expected!r}"


def assert_same_arguments(got, expected, path="arguments"):
    if isinstance(expected, np.ndarray) and expected.dtype.kind in "fc":
        assert_same(got, expected, path)
    elif isinstance(expected, tuple | list | dict):
        assert len(got) == len(expected), f"{path} is {got!r}, not {expected!r}"
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same_arguments(got[key], expected[key], f"{path}[{key!r}]")
    else:
        np.testing.assert_equal(got, expected, path)


def agree(function, *calls, **options):
    """Each call gives the same result as the plain function, and leaves the same arguments. Gives the jit function."""
    compiled = pir.jit(function, **{"threads": 1, "opt_level": 0, "check_leaks": True} | options)
    for call in calls:
        ours, theirs = (copy.deepcopy(call if isinstance(call, tuple) else (call,)) for _ in range(2))
        assert_same(compiled(*ours), function(*theirs))
        assert_same_arguments(ours, theirs)
    return compiled
