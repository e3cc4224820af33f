"""Sizes and indices that come from a run, at the edges of what a register holds."""

import itertools

import numpy as np
import pytest
from support import assert_matches, checked, run

import pir
from pir.errors import MemoryLimitError, RunError

EXTREMES = [-(2**63), -(2**62), -3, -1, 0, 1, 3, 2**32, 2**40, 2**57, 2**60, 2**62, 2**63 - 1]


def of_two_sizes(build):
    b = pir.Builder()
    return b.build(build(b, b.input("n", "int64"), b.input("m", "int64")))


def outcome(exe, n, m):
    try:
        (result,) = exe.run({"n": n, "m": m})
    except RunError:
        return None
    return result.shape, result.tobytes()


def small(b):
    return b.arange(6).astype("float32")


SIZED = {
    "concat": lambda b, n, m: b.concat([b.ones([n])] * 4 + [b.ones([m])], 0),
    "concat of many empty parts": lambda b, n, m: b.concat(
        [b.ones([n, 0], "int8")] * 300 + [b.ones([m, 0], "int8")], 0
    ),
    "pad": lambda b, n, m: b.pad(b.ones([n], "int8"), [(m, 1)]),
    "pad twice": lambda b, n, m: b.pad(small(b), [(n, m)]),
    "reshape to nothing": lambda b, n, m: b.zeros([0]).reshape(n, m, 0) + 1,
    "reshape": lambda b, n, m: small(b).reshape(n, m),
    "slice": lambda b, n, m: small(b)[n:m] + 1,
    "step": lambda b, n, m: small(b)[n::m] + 1,
    "assigned step": lambda b, n, m: b.update(small(b), np.s_[n::m], 9),
    "range": lambda b, n, m: b.arange(n),
    "outer product": lambda b, n, m: b.ones([n, 1]) * b.ones([1, m]),
    "matmul": lambda b, n, m: b.ones([n, 0]) @ b.ones([0, m]),
    "running sum of nothing": lambda b, n, m: b.ones([n, m, 0]).cumsum(2),
    "sum of nothing": lambda b, n, m: b.transpose(b.ones([0, n, m]), [1, 2, 0]).sum(),
    "gather of nothing": lambda b, n, m: b.gather(b.ones([n, m, 0]), [np.array([0, 2])], 1),
    "pool of nothing": lambda b, n, m: b.max_pool(b.ones([n, 0, m]), [1]),
    "array of empty parts": lambda b, n, m: b.array_concat(
        b.append(b.append(b.array("float32", [None, 0]), b.ones([n, 0])), b.ones([m, 0])), 0
    ),
}


@pytest.mark.parametrize("name", SIZED)
def test_every_level_gives_the_same_result_or_an_error(name):
    program = of_two_sizes(SIZED[name])
    first, *others = (checked(program, level, memory_limit=1 << 20) for level in (0, 1, 2))
    for n, m in itertools.product(EXTREMES, repeat=2):
        expected = outcome(first, n, m)
        for exe in others:  # a fused kernel may do without the tensor that was too large
            found = outcome(exe, n, m)
            assert found == expected or (expected is None and 0 in found[0]), (n, m)
            assert exe.memory_stats().live_bytes == 0


@pytest.mark.parametrize("n", [2**31, 2**32, 2**62])
def test_a_sum_of_too_many_elements_is_refused(n, level, device):
    for build in (lambda b, n, m: b.ones([n, m]).sum(), lambda b, n, m: (b.ones([n, 1]) + b.ones([1, m])).sum()):
        with pytest.raises(MemoryLimitError, match="out of memory"):
            run(of_two_sizes(build), {"n": n, "m": n}, level, device)


def test_a_static_shape_that_is_too_large_fails_only_the_run_that_reaches_it(level):
    def build(b, n, m):
        return b.if_(n > 0, lambda: (b.zeros([2**40, 2**40], "int64") + m).cumsum(0).sum(), lambda: m)

    exe = checked(of_two_sizes(build), level)
    assert exe.run({"n": 0, "m": 5}) == [5]
    with pytest.raises(MemoryLimitError):
        exe.run({"n": 1, "m": 5})


@pytest.mark.parametrize("index", [2**63, 2**64 - 1])
def test_a_large_unsigned_index_is_out_of_range(index, level, device):
    for shape, build in [
        ([1], lambda b, x, i: x[i]),
        ([], lambda b, x, i: x[i]),
        ([1], lambda b, x, i: b.scatter(x, [i], 0)),
    ]:
        b = pir.Builder()
        exe = checked(b.build(build(b, b.input("x", "float32", [8]), b.input("i", "uint64", shape))), level, device)
        with pytest.raises(RunError, match="out of range"):
            exe.run({"x": np.arange(8, dtype="float32"), "i": np.full(shape, index, np.uint64)})


def test_a_large_unsigned_bound_is_past_the_end(level):
    b = pir.Builder()
    program = b.build(b.input("x", "int64", [4])[: b.input("i", "uint64")])
    assert_matches(run(program, {"x": np.arange(4), "i": np.uint64(2**64 - 1)}, level), [np.arange(4)])


def test_a_run_time_slice_of_a_static_temporary_is_updated_in_place(level):
    b = pir.Builder()
    x, a = b.input("x", "float32", [8, 8]), np.arange(64, dtype="float32").reshape(8, 8) / 64
    exe = checked(b.build(((x @ x)[: b.input("n", "int64")] + 1) @ x), level)
    for n in (0, 3, 8):
        assert_matches(exe.run({"x": a, "n": n}), [((a @ a)[:n] + 1) @ a])


def test_float16_sums_are_kept_in_float32(level, device):
    b = pir.Builder()
    x = b.input("x", "float16", [1, 1, 64, 64])
    outputs = run(
        b.build(b.sum_pool(x, [64, 64]), x.sum(), x.reshape(-1).cumsum(0)), {"x": np.ones(x.shape, "f2")}, level, device
    )
    assert [output.ravel()[-1] for output in outputs] == [4096] * 3
    assert_matches(outputs[2], np.arange(1, 4097).astype("f2"), rtol=0, atol=0)
