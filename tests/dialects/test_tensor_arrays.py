"""Long tensor arrays: the interpreter and native code share one storage, which the pool counts."""

import tracemalloc

import numpy as np
import pytest
from memory_support import repeat
from support import assert_matches, checked, through_interpreter

import pir
from pir.dialects.array import ArrayInsertOp
from pir.errors import MemoryLimitError
from pir.executor.executable import parts_of
from pir.executor.runtime import arrays


def appending(shape, interpreted=False):
    b = pir.Builder()
    x, n = b.input("x", "float32", shape), b.input("n", "int64")

    def body(i, items, v):
        return b.append(items, v), (through_interpreter(v) if interpreted else v) + 1

    return b.build(b.array_concat(repeat(b, n, body, b.array("float32", shape), x)[0], 0))


@pytest.mark.parametrize("shape", [[4], [None]])
@pytest.mark.parametrize("interpreted", [False, True])
def test_small_elements_cost_their_bytes_and_no_python_objects(shape, interpreted, level):
    exe, count = checked(appending(shape, interpreted=interpreted), level), 4000
    tracemalloc.start()
    try:
        outputs = exe.run({"x": np.zeros(4, "float32"), "n": count})
        held = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_matches(outputs, [np.arange(count, dtype="float32").repeat(4)])
    assert exe.memory_stats().peak_bytes < 100 * count and held < exe.memory_stats().peak_bytes + 600_000


def test_a_limit_holds_many_small_elements():
    exe = checked(appending([4]), memory_limit=16 << 20)
    assert exe.run({"x": np.zeros(4, "float32"), "n": 140_000})[0][-1] == 139_999
    with pytest.raises(MemoryLimitError):
        exe.run({"x": np.zeros(4, "float32"), "n": 10**9})
    assert parts_of(exe)[1].all[0].context.blocks < 3000 and exe.memory_stats().live_bytes == 0


def test_the_records_of_many_large_elements_count_toward_the_limit():
    b = pir.Builder()
    x, n = b.input("x", "int8", [10240]), b.input("n", "int64")
    items, _ = repeat(b, n, lambda i, items, v: (b.append(items, v), v + 1), b.array("int8", [10240]), x)
    program, inputs = b.build(items[-1][:1]), {"x": np.zeros(10240, "int8"), "n": 4000}
    (free := pir.compile(program)).run(inputs)
    stats = free.memory_stats()
    assert stats.reserved_bytes > stats.peak_bytes + 2900 * 128 and free.try_shrink_memory() == stats.reserved_bytes
    with pytest.raises(MemoryLimitError):
        pir.compile(program, memory_limit=stats.peak_bytes + 2800 * 128).run(inputs)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("at_front", [0, 0.7])
def test_seeded_edits_match_a_list(rank, at_front, level):
    """Elements of many sizes come and go at any position, and an older version of the array stays as it was."""
    rng, trips = np.random.default_rng(rank), 2500
    kinds, places, lengths = (
        rng.choice(4, trips, p=[0.45, 0.15, 0.2, 0.2]),
        rng.integers(0, 10**6, trips),
        rng.integers(0, 9, trips),
    )
    kinds[:5], lengths[::97], places[rng.random(trips) < at_front] = 0, 1500, 0
    b = pir.Builder()
    given = [b.input(name, "int64", [None]) for name in ("kinds", "places", "lengths")]

    def body(i, items, older, total):
        kind, at = given[0][i], given[1][i] % b.maximum(b.length(items), 1)
        new = b.arange(given[2][i]) + i if rank else i * 2

        def popped():
            rest, item = b.pop(items, at)
            return rest, total + item.sum()

        def added():
            insert, write = (lambda: b.emit(ArrayInsertOp, items, new, at)), (lambda: b.update(items, at, new))
            return b.if_(kind == 0, lambda: b.append(items, new), lambda: b.if_(kind == 1, insert, write)), total

        items, total = b.if_(kind == 3, popped, added)
        return items, b.if_(i == 1500, lambda: items, lambda: older), total

    empty = b.array("int64", [None] * rank)
    program = b.build(*repeat(b, trips, body, empty, empty, 0))
    items, older, total = [], [], 0
    for i, kind in enumerate(kinds):
        new, at = np.arange(lengths[i]) + i if rank else np.int64(i * 2), places[i] % max(len(items), 1)
        if kind == 3:
            total += items.pop(at).sum()
        else:
            items[len(items) if kind == 0 else at : len(items) if kind == 0 else at + (kind == 2)] = [new]
        older = items.copy() if i == 1500 else older
    outputs = checked(program, level).run({"kinds": kinds, "places": places, "lengths": lengths})
    assert_matches(outputs, [items, older, total])


def queue(shape):
    """Fills a list with `length` elements, and then `steps` times moves the first to the end."""
    b = pir.Builder()
    length, steps, ones = b.input("length", "int64"), b.input("steps", "int64"), np.ones(shape, "int64")

    def step(i, items):
        rest, first = b.pop(items, 0)
        return [b.append(rest, first + 1)]

    (items,) = repeat(b, length, lambda i, items: [b.append(items, i * ones)], b.array("int64", shape))
    return b.build(b.array_stack(repeat(b, steps, step, items)[0], 0))


@pytest.mark.parametrize("shape, length", [([], 1000), ([], 1016), ([2], 1000), ([2], 1021)])
def test_a_queue_moves_a_bounded_number_of_bytes_for_each_step(shape, length, monkeypatch):
    """The interpreter runs the rules that native code is made of. Two of the lengths all but fill their tables."""
    moved, usual = [], arrays._Direct.move
    monkeypatch.setattr(arrays._Direct, "move", lambda *rest: (moved.append(rest[-1]), usual(*rest)))
    (items,) = checked(queue(shape), 0).run({"length": length, "steps": 2 * length})
    assert (items.T == np.arange(length) + 2).all() and sum(moved) < 3 * length * 300


@pytest.mark.parametrize("shape", [[], [2]])
def test_a_native_queue_does_not_grow(shape):
    exe = checked(queue(shape))
    (items,) = exe.run({"length": 1000, "steps": 200_000})
    assert (items.T == np.arange(1000) + 200).all() and exe.memory_stats().peak_bytes < 200_000


def test_a_few_survivors_do_not_keep_their_pages():
    b = pir.Builder()
    x = b.input("x", "float32", [64])

    def round_(i, items):
        (items,) = repeat(b, 300, lambda j, items: [b.append(items, x + j.astype("float32"))], items)
        return repeat(b, 299, lambda j, items: b.pop(items)[:1], items)

    exe = checked(b.build(b.array_stack(repeat(b, 200, round_, b.array("float32", [64]))[0], 0)))
    assert_matches(exe.run({"x": np.ones(64, "float32")}), [np.ones((200, 64), "float32")])
    assert exe.memory_stats().peak_bytes < 1 << 20  # 200 pages would take 12 MiB


def test_one_tensor_that_is_appended_often_is_held_once(level):
    b = pir.Builder()
    x = b.input("x", "float32", [1024]) + 1
    (items,) = repeat(b, 2000, lambda i, items: [b.append(items, x)], b.array("float32", [1024]))
    exe = checked(b.build(items[1234]), level)
    assert_matches(exe.run({"x": np.zeros(1024, "float32")}), [np.ones(1024, "float32")])
    assert exe.memory_stats().peak_bytes < 200_000


def test_elements_of_several_ranks(level):
    b = pir.Builder()
    x = b.input("x", "float32", [2, 3])
    items = b.append(b.append(b.array("float32", []), x.sum()), x[0, 1])
    (items,) = repeat(b, 200, lambda i, items: [b.append(b.append(b.append(items, x[0] * 2), x.T + 1), x.max())], items)
    a = np.arange(6, dtype="float32").reshape(2, 3)
    assert_matches(
        checked(b.build(items), level).run({"x": a}), [[a.sum(), a[0, 1], *[a[0] * 2, a.T + 1, a.max()] * 200]]
    )


def test_arrays_stay_native_in_a_loop_that_is_interpreted():
    compiled, _ = parts_of(checked(appending([4], interpreted=True)))
    assert {op.name for op in compiled.bundle.ops if "array" in op.name} == set()
