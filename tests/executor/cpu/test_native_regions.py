"""Native regions: what they cover, how they meet the interpreter, their arenas, and the disk cache."""

import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from support import assert_matches, checked, run, through_interpreter

import pir
from pir.api import build
from pir.executor.compile.arena import Lifetime, most_live, place
from pir.executor.compile.cpu.llvm import objects
from pir.executor.compile.instructions import IfInstruction, NativeInstruction, WhileInstruction
from pir.executor.options import Options
from pir.executor.runtime.cpu.host import host
from pir.executor.runtime.pool import Pool

MIB = 1 << 20


def kinds(region):
    return [type(item) for item in region.instructions[:-1]]


def growing_loop(step=lambda b, row: row):
    """Grows a cache and a stack by one row a trip, and then pops the stack."""
    b = pir.Builder()
    x, n = b.input("x", "float32", [2, "length", 8]), b.input("n", "int64")

    def push(i, cache, stack):
        row = b.if_(i % 2 == 0, lambda: b.tanh(cache.sum(1, keepdims=True)), lambda: cache[:, -1:] * 0.5)
        row = b.refine(step(b, row), [2, 1, 8])
        return i + 1, b.concat([cache, row], 1), b.append(stack, row)

    def pop(total, stack):
        rest, row = b.pop(stack)
        return total * 0.5 + row, rest

    _, cache, stack = b.while_(lambda i, *_: i < n, push, (0, x, b.array("float32")))
    total, _ = b.while_(lambda _, stack: b.length(stack) > 0, pop, (b.zeros([2, 1, 8]), stack))
    return b.build(cache, total)


def test_loops_with_growing_values_and_stacks_are_one_function_for_every_size(monkeypatch):
    program = growing_loop()
    exe = checked(program)
    assert kinds(exe._compiled.compilation.plan.body) == [NativeInstruction]
    monkeypatch.setattr(objects, "compile_all", None)  # any further compilation fails
    for length, n in [(1, 0), (1, 40), (9, 3), (30, 100)]:
        inputs = {"x": np.random.default_rng(n).standard_normal((2, length, 8), "float32"), "n": n}
        assert_matches(exe.run(inputs), run(program, inputs, 0))


def test_an_op_with_no_native_form_splits_only_its_own_loop():
    program = growing_loop(lambda b, row: row + through_interpreter(row))
    exe = checked(program)
    top = exe._compiled.compilation.plan.body
    (loop,) = [item for item in top.instructions if isinstance(item, WhileInstruction)]
    assert NativeInstruction in kinds(loop.body) and kinds(top)[-1] is NativeInstruction
    inputs = {"x": np.random.default_rng(0).standard_normal((2, 3, 8), "float32"), "n": 9}
    assert_matches(exe.run(inputs), run(program, inputs, 0))


@pytest.mark.parametrize("shape", [(), (3,)])
def test_tensor_arrays_cross_the_edge_both_ways(shape):
    b = pir.Builder()
    items, x = b.input("items", "int32", shape, is_array=True), b.input("x", "int32", shape)
    longer = b.append(b.append(items, x * 2), x)
    rest, first = b.pop(longer, 0)  # no native form
    program = b.build(longer, longer, b.append(rest, first + 1), items, b.array_stack(rest))
    inputs = {"items": [np.full(shape, i, "int32") for i in range(3)], "x": np.full(shape, 7, "int32")}
    exe = checked(program)
    for _ in range(3):
        assert_matches(exe.run(inputs), run(program, inputs, 0))


def test_a_failed_check_has_the_interpreters_message_and_place():
    b = pir.Builder()
    x, n = b.input("x", "float32", [None, 4]), b.input("n", "int64")
    _, total = b.while_(lambda i, _: i < n, lambda i, total: (i + 1, total + x[i]), (0, b.zeros([4])))
    program, messages = b.build(total), []
    for level in (0, 2):
        with pytest.raises(pir.PirError, match="index 3 is out of range for an axis of size 3") as caught:
            run(program, {"x": np.ones((3, 4), "float32"), "n": 5}, level)
        messages.append(str(caught.value))
    assert messages[0] == messages[1] and "total + x[i]" in messages[1]


PRODUCT_SCRATCH = 96 << 10
"""What two threads take for the sums of a product with packed weights."""


def layers(b, x, count):
    for _ in range(count):
        x = b.tanh(x @ np.eye(512, dtype="float32"))
    return x.sum()


def test_the_branches_of_an_if_share_the_arena():
    b = pir.Builder()
    x = b.input("x", "float32", [512, 512])
    exe = checked(b.build(b.if_(x[0, 0] > 0, lambda: layers(b, x, 3), lambda: layers(b, -x, 4))), threads=2)
    exe.run({"x": np.ones((512, 512), "float32")})
    assert exe._compiled.artifact.code.arena_bytes == exe._compiled.artifact.code.arena_lower_bound == 2 * MIB
    assert exe.memory_stats().peak_bytes <= 2 * MIB + 128 + PRODUCT_SCRATCH


def test_a_cheap_branch_does_not_pay_for_the_other():
    b = pir.Builder()
    x = b.input("x", "float32", [512, 512])
    exe = checked(b.build(b.if_(x[0, 0] > 0, lambda: x[1, 1], lambda: layers(b, x, 3))))
    exe.run({"x": np.ones((512, 512), "float32")})
    assert exe.memory_stats().peak_bytes < 1024


def test_an_arena_is_not_held_beside_a_large_output():
    b = pir.Builder()
    x = b.input("x", "float32", [512, 512])
    exe = checked(b.build(b.full([1024, 512], 1.0) * layers(b, x, 3)), threads=2)
    exe.run({"x": np.ones((512, 512), "float32")})
    assert exe.memory_stats().peak_bytes <= 2 * MIB + 1024 + PRODUCT_SCRATCH


def test_placed_lifetimes_never_overlap():
    rng = np.random.default_rng(0)
    for _ in range(50):
        starts = rng.integers(0, 30, 25).tolist()
        lives = [Lifetime(int(rng.integers(1, 9)) * 64, t, t + int(rng.integers(0, 6))) for t in starts]
        assert most_live(lives) <= place(lives) <= 1.5 * most_live(lives)
        for time in range(36):
            spans = sorted((x.offset, x.offset + x.size) for x in lives if x.start <= time <= x.end)
            assert all(a[1] <= b[0] for a, b in zip(spans, spans[1:], strict=False))


@pytest.mark.skipif("avx" not in host().features, reason="needs an x86 CPU with AVX, to turn it off")
def test_kernels_take_their_vector_width_from_the_host():
    tests = [__file__.replace("regions", "kernels"), "-q", "-p", "no:cacheprovider", "-k", "one_matmul or special"]
    environment = os.environ | {"PIR_CPU_FEATURES": "-avx,-fma,-f16c"}
    done = subprocess.run([sys.executable, "-m", "pytest", *tests], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("first", [0, 5])
def test_a_loops_input_rows_are_multiplied_in_batches(first):
    rng, b = np.random.default_rng(0), pir.Builder()
    xs, n = b.input("xs", "float32", [None, 128]), b.input("n", "int64")
    w = rng.standard_normal((128, 128), "float32") / 16
    _, h = b.while_(lambda i, _: i < n, lambda i, h: (i + 1, b.tanh(xs[i] @ w + h * 0.9)), (first, b.zeros([128])))
    program = b.build(h)
    exe = checked(program)
    assert any(isinstance(item, IfInstruction) for item in exe._compiled.compilation.plan.body.walk())
    for rows, n in [(0, 0), (7, 7), (60, 24), (60, 53), (60, 60)]:
        inputs = {"xs": rng.standard_normal((rows, 128), "float32"), "n": n}
        assert_matches(exe.run(inputs), run(program, inputs, 0))
    with pytest.raises(pir.PirError, match="index 60 is out of range for an axis of size 60"):
        exe.run(inputs | {"n": 61})


def test_an_output_is_made_in_the_layout_that_the_caller_gets():
    b = pir.Builder()
    x = b.input("x", "float32", [1, 2, 128, 128])
    program = b.build(b.softmax(b.conv(x, np.arange(32, dtype="float32").reshape(16, 2, 1, 1)), 1))
    exe, inputs = checked(program, threads=2), {"x": np.random.default_rng(0).random((1, 2, 128, 128), "float32")}
    assert_matches(exe.run(inputs), run(program, inputs, 0))
    assert exe.memory_stats().peak_bytes <= MIB + PRODUCT_SCRATCH


@pytest.mark.parametrize("n", [0, 1, 5000])
def test_small_stacked_outputs_do_not_take_a_block_each(n):
    b = pir.Builder()
    x, count = b.input("x", "int32", [4]), b.input("n", "int64")
    initial = 0, x, b.array("int32")
    _, _, rows = b.while_(lambda i, *_: i < count, lambda i, v, rows: (i + 1, v + 1, b.append(rows, v)), initial)
    exe, x = checked(b.build(b.array_stack(rows))), np.arange(4, dtype="int32")
    assert_matches(exe.run({"x": x, "n": n}), [x + np.arange(n, dtype="int32")[:, None]])
    assert exe.memory_stats().peak_bytes <= 2.25 * 16 * n + 512


@pytest.mark.parametrize("in_array", [False, True])
def test_an_input_that_native_code_frees_is_really_freed(in_array):
    b = pir.Builder()
    x, n = b.input("x", "float32", [None, 64]), b.input("n", "int64")
    order = through_interpreter(x.argsort())  # and so an input of the native function after it
    if in_array:
        items, _ = b.pop(
            b.append(b.append(b.array("int64"), through_interpreter(x[0].argsort())), order.reshape(-1)), 0
        )
        order = items[0]
    exe = pir.compile(b.build((b.arange(n) + order.sum()).cumsum().max()), threads=1)
    inputs = {"x": np.zeros((MIB // 64, 64), "float32"), "n": 2 * MIB}
    tracemalloc.start()
    try:
        exe.run(inputs)
        _, outside = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert outside <= exe.memory_stats().peak_bytes + 2 * MIB


def test_a_cache_grows_in_place_after_a_kernel_has_taken_a_view_of_it():
    b, taken = pir.Builder(), []

    def trip(i, cache):
        return i + 1, b.concat([cache, b.tanh(cache.T * 0.5).sum(1)[None]])

    class Counting(Pool):
        def take(self, form, origin):
            taken.append(form.nbytes)
            return super().take(form, origin)

    _, cache = b.while_(lambda i, _: i < 200, trip, (0, b.input("x", "float32", [None, 64])))
    exe = build(b.build(cache.sum()), Options(opt_level=1, pool=Counting))
    exe.run({"x": np.ones((8, 64), np.float32)})
    assert 0 < sum(nbytes > 2048 for nbytes in taken) < 50
