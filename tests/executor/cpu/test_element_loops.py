"""Loops on single elements and short vectors: they give what Python does, and their code is loads and stores."""

import re

import numpy as np
import pytest
import random_element_loops
from jit_support import agree

import pir
from pir.executor.compile.cpu.llvm import objects


def test_random_loops_give_what_python_does(tmp_path):
    returned, failed = np.sum([random_element_loops.check(seed, tmp_path) for seed in range(10)], axis=0)
    assert returned > 40 and failed > 4


@pytest.fixture
def code_of(monkeypatch):
    """Checks a function against the plain one, and gives the LLVM IR of its loops."""
    monkeypatch.setenv("PIR_CACHE_DIR", "")
    texts, compile_all = [], objects.compile_all

    def spy(given, *rest):
        texts.extend(text for text, _ in given if "pir-optimise" in text)
        return compile_all(given, *rest)

    monkeypatch.setattr(objects, "compile_all", spy)

    def run(function, *calls):
        agree(function, *calls, opt_level=2)
        return texts[-1]

    return run


def unchecked_trip(code):
    """From the first access that the unchecked copy of a loop makes, to the jump back."""
    return re.search(r"[^\n]*!noalias.*?br label %b\d+(, !llvm.loop !\d+)?\nb\d+:", code, re.DOTALL)[0]


def halve_rows(a):
    for k in range(len(a)):
        for i in range(1, a.shape[1]):
            a[k][i] += a[k][i - 1] / 2


def through_many_views(a):
    for k in range(len(a) - 1):
        for i in range(a.shape[1]):
            a[1:][k][::-1][i] = a[:, i][k] + 1


def warp(a):
    for i in range(len(a) - 1):
        for j in range(a.shape[1] - 1):
            a[i + 1, j + 1] += min(a[i, j], a[i, j + 1], a[i + 1, j])


@pytest.mark.parametrize("function", [halve_rows, through_many_views, warp])
def test_a_trip_has_no_call_and_no_check(code_of, function):
    trip = unchecked_trip(code_of(function, np.random.default_rng(0).random((5, 40))))
    assert trip.count("store ") == 1 and "call " not in trip and "br i1" not in trip


def shift(x, start, count):
    total = 0.0
    for i in range(start, start + count):
        x[i] = total
        total += x[i - 1]
    return total


@pytest.mark.parametrize(("start", "count", "index"), [(0, 101, 100), (-100, 3, -101), (2**40, 2, 2**40)])
def test_an_index_out_of_range_is_found(start, count, index):
    compiled = agree(shift, (np.ones(100), 0, 100), (np.ones(100), -99, 199), opt_level=2)
    with pytest.raises(pir.PirError, match=f"index {index} is out of range for an axis of size 100"):
        compiled(np.ones(100), start, count)


def grow(n, factor):
    last = 0
    for i in range(n):
        last = i * factor + i
    return last


def test_an_overflow_is_found():
    compiled = agree(grow, (5, 2**60), (5, -(2**61)), (10**6, 2**31), opt_level=2)
    with pytest.raises(pir.PirError, match="64 bits"):
        compiled(5, 2**61)


def endless(x, n):
    for i in range(n):
        x[0] += i


@pytest.mark.parametrize("trips", [2**31 - 1, 2**62])
def test_a_long_loop_looks_at_the_clock(trips):
    program = pir.jit(endless).program(np.zeros(1), 1)
    with pytest.raises(pir.PirError, match="time"):
        pir.compile(program).run({"x": np.zeros(1), "n": np.int64(trips)}, timeout=0.02)


def springs(where, speed):
    for i in range(len(where)):
        for j in range(i):
            gap = where[i] - where[j]
            speed[i] += gap * (gap @ gap)
            speed[j] -= gap


@pytest.mark.parametrize("width", [1, 3, 8, 64, 65, 2049])
def test_short_vectors_take_no_block(width):
    r = np.random.default_rng(width)
    compiled = agree(springs, (r.random((6, width)), r.random((6, width))), opt_level=2)
    peak = compiled.executables[0].memory_stats().peak_bytes
    assert peak <= 2048 if width <= 64 else peak <= 2048 + 8 * width * 1.1


def update_part(a, target, source):
    for k in range(1, len(a) - 1):
        a[k, target : target + 20] = a[k, source : source + 20] * 2 + a[k - 1, :20]
        a[:, k] = a[:, k - 1] - a[k, : len(a)]
        a[k, :k] += a[k, :k][::-1]


def test_a_part_is_made_in_place_only_where_nothing_overlaps():
    a = np.random.default_rng(0).integers(-9, 9, (30, 50))
    agree(update_part, *((a, 20, source) for source in (0, 1, 19, 20, 21, 30)), opt_level=2)


def stencil(a, b, steps):
    for _ in range(steps):
        b[1:-1, 1:-1] = (a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:]) / 4
        a[1:-1, 1:-1] += b[1:-1, 1:-1]


def test_a_stencil_needs_no_temporary():
    compiled = agree(stencil, (*np.random.default_rng(0).random((2, 100, 100)).copy(), 3), opt_level=2)
    assert compiled.executables[0].memory_stats().peak_bytes < 8000


def clip_below(x):
    y = np.array(x)
    y[y < 0] = 0
    return y, y[y > 1]


def test_a_mask_of_no_axes_picks_all_or_nothing():
    agree(clip_below, np.array(-2.0), np.array(0.5), np.array(3.0))


def strided_dots(x, y):
    total = 0.0
    for count in range(1, len(x), 4999):
        total += x[:count][::-1] @ y[:count] + x[:count:2] @ y[:count:2] + x[:count] @ y[:count]
    return total


def test_long_products_of_strided_vectors():
    x, y = np.random.default_rng(0).integers(-9, 9, (2, 140_000)).astype(np.float64)
    assert pir.jit(strided_dots, check_leaks=True)(x, y) == strided_dots(x, y)
