"""What a run holds, what it copies, and what the pool keeps, also when allocation fails."""

import itertools
import platform
import subprocess
import sys

import numpy as np
import pytest
from memory_support import BLOCK, LENGTH, Runs, X, Y, counting_pool, fresh, on_device, program_of, repeat, watched_pool
from random_programs import generate
from support import assert_matches, checked

import pir
from pir.api import build as build_executable
from pir.base.ownership import most_reserved, size_class
from pir.errors import MemoryLimitError, RunError
from pir.executor.options import Options
from pir.executor.runtime.pool import CheckedPool

XY = {"x": X, "y": Y}


@pytest.fixture
def runs(level, device):
    return Runs(level, device)


def test_the_peak_is_the_same_for_10_and_for_10000_trips(level, device):
    def build(b, x, n):
        def trip(i, v):
            return [b.if_(i % 2 == 0, lambda: fresh(v) + v, lambda: v - x)]

        return repeat(b, n, trip, x)

    exe = pir.compile(program_of(build, {"x": X[:1024], "n": 0}), device, opt_level=level, check_leaks=True)
    stats = []
    for n in (10, 10_000):
        exe.run({"x": X[:1024], "n": n})
        stats.append(exe.memory_stats())
    assert stats[0].peak_bytes == stats[1].peak_bytes >= 2 * 4096
    assert stats[1].reserved_bytes <= most_reserved(stats[1].peak_bytes)


# Copies. These count the bytes that the interpreter takes from the pool, which is what it goes on to fill.


def bytes_taken(build, inputs, level, device):
    """The outputs of one run, and the bytes of all the blocks that it took."""
    sizes = []

    class Counting(CheckedPool):
        def take(self, form, origin):
            sizes.append(form.size)
            return super().take(form, origin)

    options = Options(device, opt_level=level, check_leaks=True, native_regions=False, pool=Counting)
    return build_executable(program_of(build, inputs), options).run(inputs), sum(sizes)


@pytest.mark.parametrize("level", [1, 2])
def test_writing_one_row_on_each_trip_costs_one_row(level, device):
    def build(b, x, n):
        def trip(i, table, total):
            old = table[i + 1]
            return b.update(
                table, i + 1, table[i]
            ), total + old  # the update reads its own table, and `old` outlives it

        return repeat(b, n, trip, x, x[0])

    table = X.reshape(256, 256)
    outputs, taken = bytes_taken(build, {"x": table, "n": 255}, level, device)
    assert_matches(outputs, [np.tile(table[0], (256, 1)), table.sum(0, dtype=np.int32)])
    assert taken < BLOCK + 255 * 4 * table[0].nbytes


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_value_that_grows_by_concat_is_copied_in_amortised_constant_time(level, device, axis):
    def build(b, x, n):
        def trip(i, cache):
            return [b.if_(i >= 0, lambda: b.concat([cache, x + i.astype("int32")], axis), lambda: cache)]

        return repeat(b, n, trip, x)

    part = np.moveaxis(X[:1024].reshape(1, 4, 256), 0, axis)
    outputs, taken = bytes_taken(build, {"x": part, "n": 255}, level, device)
    assert_matches(outputs, [np.concatenate([part, *(part + i for i in range(255))], axis)])
    assert taken < 12 * 256 * part.nbytes  # a copy on each trip would make it 128 times the result


# The passes that lower the peak


def test_a_small_view_does_not_pin_its_dead_base(runs):
    def build(b, x, n):
        def trip(i, v, kept):
            return v + 1, b.append(kept, fresh(v)[-4:])

        v, kept = repeat(b, n, trip, x, b.array("int32"))
        corner = fresh(v)[:4]
        return b.array_concat(kept), fresh(fresh(b.full([LENGTH], corner[0])))[-4:] + corner

    corner = fresh(X + 5)[:4]
    expected = [np.concatenate([fresh(X + i)[-4:] for i in range(5)]), fresh(fresh(np.full(LENGTH, corner[0])))[-4:]]
    for dynamic in (False, True):
        runs(build, {"x": X, "n": 5}, [expected[0], expected[1] + corner], blocks=(3, 2), dynamic=dynamic)


def test_independent_work_is_ordered_to_lower_the_peak(runs):
    def build(b, x):
        larges = [fresh(x[i:]) for i in range(6)]
        return [large.max() for large in larges]

    runs(build, {"x": X}, build(None, X), blocks=(6, 1))


def test_work_for_the_branch_that_is_not_taken_is_not_done(runs):
    def build(b, x, y, n):
        first, second = fresh(x), fresh(y)
        return [b.if_(n > 0, lambda: (first - second).max(), lambda: x.max())]

    runs(build, XY | {"n": 0}, [X.max()], blocks=(2, 0))


def test_cse_and_code_motion_do_not_raise_the_peak(runs):
    def build(b, x, y, n):
        most = fresh(x).max()
        most = fresh(b.full([LENGTH], most)).max()

        def trip(i, total):
            return [fresh(b.full([LENGTH], total + fresh(y)[i])).max()]

        (total,) = repeat(b, n, trip, most)
        return [fresh(x)[total % 8]]

    total = fresh(np.full(LENGTH, fresh(X).max())).max()
    for i in range(2):
        total = fresh(np.full(LENGTH, total + fresh(Y)[i])).max()
    runs(build, XY | {"n": 2}, [fresh(X)[total % 8]], blocks=1)


# Failure


@pytest.mark.parametrize("seed", [3, 9, 14])
def test_a_failure_at_any_allocation_leaves_nothing_live_and_a_usable_executable(seed, level, device):
    countdown = [0]

    def may_allocate(size):  # the pool asks twice before it gives up
        countdown[0] -= 1
        return countdown[0] not in (0, -1)

    class Failing(watched_pool(may_allocate)):
        def _make_room(self, size):  # each block on a device comes through here
            if not may_allocate(size):
                raise MemoryLimitError("no more")
            super()._make_room(size)

    case = generate(seed)
    exe = build_executable(case.program(), Options(device, opt_level=level, check_leaks=True, pool=Failing))
    inputs, expected = case.inputs(0), case.expected(case.inputs(0))
    for n in itertools.count(1):
        exe.try_shrink_memory()
        countdown[0] = n
        try:
            exe.run(inputs)
            break
        except MemoryLimitError:
            assert exe.memory_stats().live_bytes == 0
        countdown[0] = -2
        assert_matches(exe.run(inputs), expected)
    assert n > 1


def test_a_run_that_fails_deep_in_a_loop_frees_everything(runs):
    def build(b, x, n):
        def trip(i, v, items):
            return b.if_(i > 0, lambda: fresh(v) + v[i * n], lambda: v), b.update(items, 0, v)

        v, items = repeat(b, 2, trip, fresh(x), b.append(b.array("int32"), x))
        return v.max(), items[0].max()

    exe = runs.compile(build, {"x": X, "n": 0})
    with pytest.raises(RunError, match=r"test_memory.py:\d+:\d+: .*out of range"):
        exe.run({"x": X, "n": LENGTH})
    assert exe.memory_stats().live_bytes == 0
    assert_matches(exe.run({"x": X, "n": 0}), [(fresh(fresh(X)) + X[0]).max(), fresh(X).max()])


def test_the_memory_limit_names_the_largest_live_values(level, device, tmp_path):
    (tmp_path / "held.pir").write_text("""pir.program version 1 (%x: tensor<?xi32>) {
      %first = pir.cumsum %x {axis = 0}
      %second = pir.cumsum %first {axis = 0}
      %third = pir.cumsum %second {axis = 0}
      pir.return %first, %second, %third
    }""")
    exe = pir.compile(pir.load(tmp_path / "held.pir"), device, opt_level=level, memory_limit="700KiB")
    with pytest.raises(MemoryLimitError) as caught:
        exe.run(on_device(exe, {"x": X}))
    message = str(caught.value)
    assert "held.pir:4:" in message.splitlines()[0] and "memory limit of 700" in message
    for name, line in (("%first", 2), ("%second", 3)):
        (row,) = (row for row in message.splitlines() if row.startswith(f"  {name} "))
        assert "pir.cumsum" in row and f"held.pir:{line}:" in row and f"{BLOCK} bytes" in row
    assert exe.memory_stats().live_bytes == 0
    assert_matches(exe.run({"x": X[:100]})[0], fresh(X[:100]))


def test_a_limit_of_exactly_the_peak_is_enough_and_one_byte_less_is_not(level, device):
    case = generate(8)
    exe = checked(case.program(), level, device)
    exe.run(case.inputs(0))
    peak = exe.memory_stats().peak_bytes
    exact = checked(case.program(), level, device, memory_limit=peak)
    assert_matches(exact.run(case.inputs(0)), case.expected(case.inputs(0)))
    assert exact.memory_stats().reserved_bytes <= peak
    with pytest.raises(MemoryLimitError):
        checked(case.program(), level, device, memory_limit=peak - 1).run(case.inputs(0))


@pytest.mark.parametrize("refusals", [1, 2])
def test_the_pool_shrinks_and_tries_once_more_when_the_system_refuses(level, refusals):
    reserved = []

    def may_allocate(size):
        if size == size_class(40_000) + 128 and len(reserved) < 2:
            reserved.append(exe.memory_stats().reserved_bytes)
            return len(reserved) > refusals
        return True

    program = program_of(lambda b, x: [fresh(fresh(x)).max()], {"x": X}, dynamic=True)
    exe = build_executable(program, Options(opt_level=level, pool=watched_pool(may_allocate)))
    exe.run({"x": X})
    if refusals == 2:
        with pytest.raises(MemoryLimitError, match="what the system can give"):
            exe.run({"x": X[:10_000]})
    assert_matches(exe.run({"x": X[:10_000]}), [fresh(fresh(X[:10_000])).max()])
    assert reserved[0] >= BLOCK and reserved[1] < BLOCK // 16


# What the pool keeps


def test_the_cache_stays_bounded_when_shapes_change_on_every_run(level, device):
    exe = pir.compile(program_of(lambda b, x: [fresh(fresh(x)).max()], {"x": X}, dynamic=True), device, opt_level=level)
    highest = 0
    for length in np.random.default_rng(0).integers(1, LENGTH, 200):
        exe.run({"x": X[:length]})
        stats = exe.memory_stats()
        highest = max(highest, stats.peak_bytes)
        assert stats.reserved_bytes <= most_reserved(highest)


@pytest.mark.parametrize("seed", [435, 513, 654])
def test_nothing_grows_from_run_to_run_after_the_second(seed, level, device):
    case = generate(seed)
    exe, stats = pir.compile(case.program(), device, opt_level=level), []
    for _ in range(6):
        exe.run(case.inputs(0))
        stats.append(exe.memory_stats())
    assert len({item.peak_bytes for item in stats}) == 1
    assert max(item.reserved_bytes for item in stats) == max(item.reserved_bytes for item in stats[:2])


RESIDENT = """
import os, numpy as np, pir

def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20

b = pir.Builder()
n = b.input("n", "int64")
rows = b.while_(lambda i, _: i < 2000, lambda i, a: (i + 1, b.append(a, b.arange(n) + i)), (0, b.array("int64")))[1]
exe = pir.compile(b.build(b.array_stack(rows).max()))
exe.run({"n": 4})
before = resident()
exe.run({"n": 4096})
high = resident()
print(exe.try_shrink_memory() >> 20, high - before, resident() - before)
"""


def test_a_second_run_finds_the_blocks_of_a_long_tape_where_it_left_them():
    def orbit(x):
        for _ in range(1000):
            x = np.sin(x * np.cos(x))
        return x

    asked, program = [], pir.jit(pir.grad(orbit, "x")).program(np.ones(8))
    exe = build_executable(program, Options(threads=1, pool=counting_pool(asked)))
    exe.run({"x": np.ones(8)})
    assert len(asked) > 200
    for _ in range(2):
        asked.clear()
        exe.run({"x": np.ones(8)})
    assert len(asked) < 100


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_shrinking_brings_the_resident_size_back_after_one_huge_request():
    done = subprocess.run([sys.executable, "-P", "-c", RESIDENT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    returned, grown, left = map(int, done.stdout.split())
    assert returned >= 120 and grown >= 120 and left <= 10


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's allocator")
def test_the_pages_of_many_outputs_are_not_faulted_in_again_by_every_run(tmp_path):
    """In a fresh process, since what glibc keeps depends on all that it has seen."""
    b = pir.Builder()
    x = b.input("x", "float32", [25_000])
    pir.compile(b.build(*(x + i for i in range(1, 41))), threads=1).save(tmp_path / "p.pirc")
    script = """
import resource, sys, numpy as np, pir
exe, inputs = pir.load_executable(sys.argv[1], threads=1), {"x": np.ones(25_000, "float32")}
for _ in range(4):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    exe.run(inputs)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "p.pirc"], capture_output=True, check=True)
    assert int(done.stdout) < 100  # the outputs have 1,000 pages


def test_many_outputs_of_changing_sizes_leave_nothing_in_the_pool():
    b = pir.Builder()
    x = b.input("x", "float32", [None])
    exe = checked(b.build(*(x + i for i in range(1, 41))), threads=1)
    for size in (5000, 4900, 5200, 100_000, 3000):
        outputs = exe.run({"x": np.zeros(size, "float32")})
        assert all((y == i).all() for i, y in enumerate(outputs, 1)) and exe.memory_stats().live_bytes == 0
        assert exe.memory_stats().reserved_bytes < 100_000
