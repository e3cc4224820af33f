"""One case for each way in which runtimes with control flow are known to fail, with the exact peak of each."""

import _thread
import threading

import numpy as np
import pytest
from memory_support import BLOCK, LENGTH, Runs, X, Y, fresh, on_device, program_of, repeat
from support import assert_matches, checked, parse

import pir
from pir.errors import InputError, RunTimeoutError

XY = {"x": X, "y": Y}


@pytest.fixture
def runs(level, device):
    return Runs(level, device)


# Lifetime


def test_yielded_values_that_nobody_reads_die_at_once(runs):
    def build(b, x, y, n):
        _, total = repeat(b, n, lambda i, _, total: (big := fresh(x[::-1]), total + big[i]), x, np.int32(0))
        _, least = b.if_(n > 0, lambda: (big := fresh(x), big.min()), lambda: (x, total))
        return total, least, fresh(y).max()

    runs(build, XY | {"n": 3}, [fresh(X[::-1])[:3].sum(dtype=np.int32), fresh(X).min(), fresh(Y).max()], blocks=1)


def test_a_capture_is_released_on_the_path_that_does_not_use_it(runs):
    def build(b, x, y, n):
        big = fresh(x)
        least = big.min()
        picked = b.if_(n > 0, lambda: big.max(), lambda: fresh(y).max())
        other = fresh(x + picked)
        (total,) = repeat(b, n, lambda i, total: [total + other[i]], other.min())
        return least, total, fresh(b.full([LENGTH], total)).max()

    other = fresh(X + fresh(Y).max())
    expected = [fresh(X).min(), other.min(), fresh(np.full(LENGTH, other.min())).max()]
    runs(build, XY | {"n": 0}, expected, blocks=2)  # x + picked, and its running sum


def test_a_capture_lives_until_the_outermost_loop_ends(runs):
    def build(b, x, n):
        big = fresh(x)

        def inner(j, total):
            return [total + (big + total).max()]  # the last use in the text, and a candidate for an update in place

        return repeat(b, n, lambda i, total: repeat(b, n, inner, total), np.int32(1))

    total = np.int32(1)
    for _ in range(4):
        total += (fresh(X) + total).max()
    runs(build, {"x": X, "n": 2}, [total], blocks=(2, 1))


def test_reading_a_shape_does_not_keep_the_data(runs):
    def build(b, x, y, n):
        big = fresh(x[:n])
        other = fresh(b.full([LENGTH], big.max()))
        return other.max(), b.if_(other.min() < 1 << 30, lambda: b.dim(big, 0), lambda: n), b.shape(big)

    expected = [fresh(np.full(LENGTH, fresh(X).max())).max(), np.int64(LENGTH), np.array([LENGTH])]
    runs(build, XY | {"n": LENGTH}, expected, blocks=1)


def test_versions_of_an_array_share_elements_and_the_last_holder_frees_them(runs):
    def build(b, x, y, n):
        first = b.append(b.append(b.array("int32"), fresh(x)), fresh(y))
        second = b.update(first, 0, fresh(x[::-1]))

        def swap(i, items):
            items, last = b.pop(items)
            return [b.append(items, fresh(last))]

        old = first[n % 2].max()
        (second,) = repeat(b, n + old - old, swap, second)
        return old, second[0].max(), second[1].max()

    expected = [fresh(X).max(), fresh(X[::-1]).max(), fresh(fresh(fresh(fresh(fresh(Y))))).max()]
    runs(build, XY | {"n": 4}, expected, blocks=3)


# Aliasing


def test_an_update_never_reaches_an_input_a_weight_or_an_outer_value(runs):
    def build(b, x, n):
        w, outer = b.weight("w", Y), fresh(x)
        passed = b.if_(n == 0, lambda: x, lambda: b.if_(n == 1, lambda: w, lambda: outer))
        updated = b.update(passed, np.s_[:], 0)
        return (updated + outer).max(), w[n]

    exe = runs.compile(build, {"x": X, "n": 0})
    for n in range(3):
        runs.check(exe, {"x": X, "n": n}, [fresh(X).max(), Y[n]], blocks=(3, 2))


def test_one_value_in_two_results_is_held_by_each(runs):
    def build(b, x, y, n):
        first, second = b.if_(n > 0, lambda: (big := fresh(x), big), lambda: (x, y))
        return first + 1, second

    runs(build, XY | {"n": 1}, [fresh(X) + 1, fresh(X)], blocks=2)


def test_loop_values_are_all_read_before_any_is_rebound(runs):
    def build(b, x, y, n):
        return repeat(b, n, lambda i, p, q, r: (q, r, p), fresh(x), fresh(y), x + y)

    runs(build, XY | {"n": 4}, [fresh(Y), X + Y, fresh(X)], blocks=3)


def test_a_loop_with_no_trips_gives_its_initial_value_which_is_not_fresh(runs):
    def build(b, x, n):
        big = fresh(x)
        (result,) = repeat(b, n, lambda i, v: [v * 2], big)
        return b.update(result, 0, 99), big

    runs(build, {"x": X, "n": 0}, [np.concatenate([np.int32([99]), fresh(X)[1:]]), fresh(X)], blocks=2)


def test_a_view_does_not_change_with_its_base_and_overlap_rules_out_writing_in_place(runs):
    def build(b, x):
        big = fresh(x)
        mirrored = (big + big[::-1]).reshape(256, 256)
        square = mirrored - mirrored.T
        view = square[::-1]
        return b.update(square, 0, 7), view.max(1)[-1]

    mirrored = (fresh(X) + fresh(X)[::-1]).reshape(256, 256)
    square = mirrored - mirrored.T
    runs(build, {"x": X}, [np.concatenate([np.full((1, 256), 7, np.int32), square[1:]]), square[0].max()], blocks=2)


def test_an_operand_that_is_too_small_or_broadcast_is_not_reused(runs):
    def build(b, x, y):
        stretched = b.broadcast_to(fresh(y[:1]), [LENGTH])
        return [fresh(x) + y + stretched]

    exe = runs.compile(build, XY, dynamic=True)
    runs.check(exe, {"x": X[:1], "y": Y}, [X[:1] + Y + Y[0]], blocks=(2, 1))
    runs.check(exe, XY, [fresh(X) + Y + Y[0]], blocks=(2, 1))


def test_a_stacked_output_keeps_the_value_that_it_had_when_yielded(runs):
    def build(b, x, n):
        def trip(i, v, states, counts):
            return v + 1, b.append(states, v), b.append(counts, i)

        _, states, counts = repeat(b, n, trip, fresh(x), b.array("int32"), b.array("int64"))
        return b.array_stack(states), b.array_stack(counts)

    runs(build, {"x": X, "n": 2}, [np.stack([fresh(X), fresh(X) + 1]), np.arange(2)], blocks=4)


# Meaning


def test_an_empty_stacked_output_takes_its_shape_from_the_type(runs):
    def build(b, x, n):
        (rows,) = repeat(b, n, lambda i, rows: [b.append(rows, fresh(x))], b.array("int32"))
        (never,) = repeat(b, 0, lambda i, rows: [b.append(rows, fresh(x))], b.array("int32"))
        return b.array_stack(rows), b.array_stack(never)

    runs(build, {"x": X, "n": 0}, [np.zeros((0, LENGTH), np.int32)] * 2, blocks=0)


def test_a_trip_limit_is_a_bound_and_never_a_size_to_allocate(runs):
    def build(b, limit):
        def trip(i, items):
            return i + 1, b.append(items, i)

        return [b.array_stack(b.while_(lambda i, _: (i < limit) & (i < 5), trip, (0, b.array("int64")))[1])]

    exe = runs.compile(build, {"limit": 0})
    for limit, trips in ((2**63 - 1, 5), (-1, 0), (3, 3)):
        runs.check(exe, {"limit": limit}, [np.arange(trips)], blocks=0)


def test_the_shapes_of_the_first_trip_are_not_assumed_for_the_rest(runs):
    def build(b, x, n):
        return repeat(b, n, lambda i, v: [v[::2] + v[1::2]], x)

    exe = runs.compile(build, {"x": X, "n": 0}, dynamic=True)
    for n, blocks in ((3, 0.75), (1, 0.5), (5, 0.75)):
        runs.check(exe, {"x": X, "n": n}, [X.reshape(-1, 2**n).sum(1, dtype=np.int32)], blocks)


def test_regions_have_their_own_names_and_keep_a_weight_that_only_they_read(runs):
    program = parse("""pir.program version 1 (%c: tensor<i1>) {
      %w = pir.weight [1, 2] {key = "w"} : tensor<2xi64>
      %r = pir.if %c {
        %v = pir.if %c { pir.yield %w
        } else { pir.yield %w
        }
        pir.yield %v
      } else {
        %v = pir.constant [3, 4] : tensor<2xi64>
        pir.yield %v
      }
      pir.return %r
    }""")
    exe = checked(program, runs.level, runs.device)
    runs.check(exe, {"c": True}, [np.array([1, 2])], blocks=0)
    runs.check(exe, {"c": False}, [np.array([3, 4])], blocks=0)


def test_empty_and_zero_dimensional_tensors_stay_tensors(runs):
    def build(b, empty, scalar, n):
        empty, scalar = repeat(b, n, lambda i, e, s: (e * 2, s + e.sum()), empty, scalar)
        return empty, scalar, empty.sum(0)

    inputs = {"empty": np.zeros((0, 3), np.float16), "scalar": np.float16(1.5), "n": 2}
    exe = runs(build, inputs, [inputs["empty"], np.float16(1.5), np.zeros(3, np.float16)], blocks=0)
    assert not any(isinstance(output, np.generic) for output in exe.run(inputs))


def test_rewrites_keep_dtypes_and_ieee_rules(runs):
    def build(b, f, i):
        return f - f, f * 0, 1 / (f + 0.0), i // 2, i % -3, (i + 1) * 1

    f, i = np.float32([np.inf, np.nan, -0.0, 1]), np.array([-7, 7, 2**53, -(2**62)])
    with np.errstate(all="ignore"):
        runs(build, {"f": f, "i": i}, build(None, f, i), blocks=0)


# Size, time and failure


def test_the_high_mark_can_be_given_back(runs):
    exe = runs(lambda b, x: [fresh(fresh(x)).max()], {"x": X}, [fresh(fresh(X)).max()], blocks=2, dynamic=True)
    runs.check(exe, {"x": X[:8]}, [fresh(fresh(X[:8])).max()], blocks=0)
    reserved = exe.memory_stats().reserved_bytes
    assert reserved >= 2 * BLOCK
    assert (exe.try_shrink_memory(), exe.memory_stats().reserved_bytes, exe.try_shrink_memory()) == (reserved, 0, 0)


def test_the_old_loop_value_dies_at_its_last_use(runs):
    def build(b, x, n):
        return repeat(b, n, lambda i, v: [abs(v * 3 + 1) - 2], x)

    expected = X
    for _ in range(4):
        expected = abs(expected * 3 + 1) - 2
    runs(build, {"x": X, "n": 4}, [expected], blocks=(2, 1))


def test_a_sole_owner_updates_rows_in_place(runs):
    def build(b, x, n):
        def trip(i, table):
            table = b.if_(i % 2 == 0, lambda: b.update(table, i + 1, table[i] + 1), lambda: table)
            return [b.scatter(table, [b.vector([i])], 1, mode="add")]

        return repeat(b, n, trip, x.reshape(256, 256))

    table = X.reshape(256, 256).copy()
    for i in range(6):
        if i % 2 == 0:
            table[i + 1] = table[i] + 1
        table[i] += 1
    runs(build, {"x": X, "n": 6}, [table], blocks=(2, 1))


@pytest.mark.parametrize("stop", ["timeout", "interrupt"])
def test_an_endless_loop_can_be_stopped_and_frees_what_it_held(runs, stop):
    def build(b, x, n):
        return [b.while_(lambda i, v: i != n, lambda i, v: (i + 1, v + 1), (0, fresh(x)))[1]]

    exe = runs(build, {"x": X, "n": 2}, [fresh(X) + 2], blocks=(2, 1))
    if stop == "timeout":
        with pytest.raises(RunTimeoutError):
            exe.run({"x": X, "n": -1}, timeout=0.02)
    else:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.02, _thread.interrupt_main).start()
            exe.run({"x": X, "n": -1}, timeout=30)
    assert exe.memory_stats().live_bytes == 0
    runs.check(exe, {"x": X, "n": 1}, [fresh(X) + 1], blocks=(2, 1))


def test_bad_inputs_fail_on_entry_and_by_name(runs):
    b = pir.Builder()
    x, y = b.input("x", "int32", ["n"]), b.input("y", "int32", ["n"])
    exe = checked(b.build(*repeat(b, 2, lambda i, v: [v + y], x)), runs.level, runs.device)
    with pytest.raises(InputError, match="input 'y' has dtype int64"):
        exe.run({"x": X, "y": Y.astype(np.int64)})
    with pytest.raises(InputError, match=f"dimension 'n' is 1 in input 'y', but {LENGTH} in input 'x'"):
        exe.run({"x": X, "y": Y[:1]})
    assert exe.memory_stats().live_bytes == 0
    runs.check(exe, XY, [X + 2 * Y], blocks=(2, 1))


# The faults that four pull requests of PaddlePaddle mended


def test_paddle_64234_the_inputs_of_a_yield_are_collected(runs):
    def build(b, x, n):
        def trip(i, v):
            return [b.if_(i % 2 == 0, lambda: fresh(v), lambda: fresh(v[::-1]))]

        return [repeat(b, n, trip, x)[0].max()]

    expected = X
    for i in range(20):
        expected = fresh(expected[:: 1 if i % 2 == 0 else -1])
    runs(build, {"x": X, "n": 20}, [expected.max()], blocks=2)


@pytest.mark.parametrize(("inplace", "blocks"), [(True, 1), (False, 2)])
def test_paddle_35618_an_op_writes_into_an_operand_that_dies(device, inplace, blocks):
    program = program_of(lambda b, x, y: [b.update(abs(x - y), np.s_[:4], y[:4]) * 2], XY)
    exe, expected = checked(program, 1, device, inplace=inplace), np.concatenate([Y[:4], abs(X - Y)[4:]]) * 2
    assert_matches(exe.run(on_device(exe, XY)), [expected])
    assert exe.memory_stats().peak_bytes == blocks * BLOCK


def test_paddle_37569_a_length_is_right_after_its_array_is_gone_on_every_run(runs):
    def build(b, x, n):
        (items,) = repeat(b, n, lambda i, items: [b.append(items, fresh(x))], b.array("int32"))
        first = items[0]
        most = first.max()
        later = fresh(fresh(b.full([LENGTH], most)))
        return later.max(), b.length(items), b.zeros_like(first).sum()

    exe = runs.compile(build, {"x": X, "n": 2}, dynamic=True)
    most = fresh(fresh(np.full(LENGTH, fresh(X).max()))).max()
    for n in (2, 1):
        runs.check(exe, {"x": X, "n": n}, [most, np.int64(n), np.int32(0)], blocks=2)


def test_paddle_28409_shrinking_returns_every_idle_byte_and_spares_the_outputs(device):
    exe = checked(program_of(lambda b, x: [fresh(fresh(fresh(x)))], {"x": X}), 0, device)
    outputs = exe.run({"x": X})
    held = exe.memory_stats().reserved_bytes  # the output has left the pool
    assert held == BLOCK or device != "cpu"
    assert (exe.try_shrink_memory(), exe.memory_stats().reserved_bytes) == (held, 0)
    assert_matches(exe.run({"x": Y}), [fresh(fresh(fresh(Y)))])
    assert_matches(outputs, [fresh(fresh(fresh(X)))])
