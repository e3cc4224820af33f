"""What the lit tests cannot show of the passes: what runs, what memory is shared, and how the work scales."""

import dataclasses
import sys

import numpy as np
import pytest
from memory_support import repeat
from support import assert_matches, checked, parse, run
from xdsl.passes import ModulePass

import pir
from pir.dialects.control import walk
from pir.dialects.printer import print_module
from pir.dialects.program import Module
from pir.dialects.verify import MAX_DEPTH, verify
from pir.errors import InputError, RunError
from pir.executor.compile.cpu.table import has_native_form
from pir.passes.pipeline import PASSES, Target, optimise
from pir.passes.running import parse_pipeline, run_passes

CPU, NO_KERNELS = Target("cpu", has_native_form), Target("cpu", lambda op: False)

RNG = np.random.default_rng(0)


def after(program, passes):
    run_passes(module := Module.of(program), passes)
    return module


def op_names(module):
    return [op.name.removeprefix("pir.") for op in walk(module.body)]


def test_a_view_of_a_weight_folds_with_no_copy_and_unused_weights_go():
    b = pir.Builder()
    w = b.weight("w", RNG.random((100, 60)))
    b.weight("unused", RNG.random(100))
    program = b.build(w.reshape(60, 100).T[1:])
    module = after(program, "fold,dce")
    assert op_names(module) == ["weight", "return"]
    (folded,) = module.weights.values()
    original = Module.view(program).weights["w"]
    assert np.shares_memory(folded, original)
    assert_matches(folded, original.reshape(60, 100).T[1:], rtol=0, atol=0)


def test_folding_a_long_chain_does_not_keep_each_step():
    b = pir.Builder()
    x = b.weight("w", np.zeros(1000))
    for _ in range(50):
        x = x + 1
    module = after(b.build(x), "fold")
    assert sorted(array[0] for array in module.weights.values()) == [0, 50]


@pytest.mark.parametrize("result", ["tensor<f32>", "tensor<*xf32>"])
def test_an_op_that_is_proved_to_fail_fails_only_in_a_run_that_reaches_it(level, result):
    program = parse(f"""pir.program version 1 (%x: tensor<4xf32>, %c: tensor<i1>) {{
      %i = pir.add 3, 4
      %wide = pir.neg %x : tensor<?xf32>
      %r, %s = pir.if %c {{
        %item = pir.index %wide, %i : {result}
        %part = pir.reshape %wide, %i, -1
        pir.yield %item, %part
      }} else {{
        %whole = pir.reshape %wide, 2, 2
        pir.yield 1.0, %whole
      }}
      pir.return %r, %s
    }}""")
    exe, x = checked(program, level), np.float32([1, 2, 3, 4])
    assert_matches(exe.run({"x": x, "c": False}), [np.float32(1), -x.reshape(2, 2)])
    with pytest.raises(RunError, match=r":5:\d+: .*index 7 is out of range"):
        exe.run({"x": x, "c": True})


def test_a_loop_value_is_not_narrowed_to_the_shape_of_its_first_trip(level):
    program = parse("""pir.program version 1 (%n: tensor<i64>) {
      %empty = pir.constant [] : tensor<0xi64>
      %count, %r = pir.while true (%i = 0, %seen = %empty : tensor<?xi64>) {
        %started = pir.gt %i, 0
        %next = pir.if %started {
          %last = pir.index %seen, -1
          %more = pir.add %last, 2
          pir.yield %more
        } else {
          pir.yield 1
        }
        %one = pir.unsqueeze %next {axes = [0]}
        %longer = pir.concat %seen, %one
        %j = pir.add %i, 1
        %again = pir.lt %j, %n
        pir.yield %again, %j, %longer
      }
      pir.return %r
    }""")
    assert_matches(run(program, {"n": 3}, level), [np.array([1, 3, 5])])


def test_what_can_fail_does_not_run_for_a_loop_with_no_trips(level):
    b = pir.Builder()
    x, n, k = b.input("x", "int64", [3]), b.input("n", "int64"), b.input("k", "int64")
    exe = checked(b.build(*repeat(b, n, lambda i, total: [total + x[k + 5] // k], 7)), level)
    assert_matches(exe.run({"x": [1, 2, 3], "n": 0, "k": 0}), [np.int64(7)])
    with pytest.raises(RunError):
        exe.run({"x": [1, 2, 3], "n": 1, "k": 0})


@pytest.mark.parametrize("groups", [1, 2])
def test_batch_norm_at_inference_folds_into_the_convolution(groups):
    b = pir.Builder()
    mean, gain, bias, variance = (
        b.weight(name, RNG.random(6, np.float32) + 0.5).reshape(6, 1, 1) for name in ("mean", "gain", "bias", "var")
    )
    filters = b.weight("filters", RNG.standard_normal((6, 4 // groups, 3, 3), np.float32))
    y = b.conv(b.input("x", "float32", ["n", 4, 6, 6]), filters, pads=1, groups=groups)
    program = b.build(bias - (y - mean) / b.sqrt(variance + 1e-5) * gain)
    module = after(program, "fold,fold-norm,dce")
    assert [name for name in op_names(module) if name not in ("weight", "constant")] == ["conv", "add", "return"]
    inputs = {"x": RNG.standard_normal((2, 4, 6, 6), np.float32)}
    assert_matches(run(module.program(), inputs, 0), run(program, inputs, 0), rtol=1e-5, atol=1e-5)


def test_batched_products_and_stacked_rows_are_right_for_any_number_of_trips():
    b = pir.Builder()
    xs, n, w = b.input("xs", "float32", [None, 128]), b.input("n", "int64"), RNG.random((128, 128), np.float32)
    (rows,) = repeat(b, n, lambda i, rows: [b.append(rows, xs[i] @ b.weight("w", w))], b.array("float32"))
    program = b.build(b.array_stack(rows))
    names = op_names(after(program, "canonicalize,dce,batch-rows,stack-rows"))
    assert "if" in names and "array_append" not in names
    exe, data = checked(program), RNG.random((50, 128), np.float32)
    for trips in (0, 1, 24, 25, 50):
        assert_matches(exe.run({"xs": data, "n": trips}), [data[:trips] @ w])
    with pytest.raises(RunError, match="index 50 is out of range"):
        exe.run({"xs": data, "n": 51})


@pytest.mark.parametrize("rows, products", [(1, 2), (4, 8), (40, 30), (0, 2)])
def test_a_cell_that_is_written_as_a_loop_reads_its_input_matrix_once_for_several_trips(rows, products):
    """Batch first and of any batch size, with a matrix that is an input and is transposed in the loop."""
    b = pir.Builder()
    xs, w = b.input("xs", "float32", [None, None, 256]), b.input("w", "float32", [1024, 256])
    start = b.zeros([b.dim(xs, 0), 1024], "float32")
    program = b.build(*repeat(b, b.dim(xs, 1), lambda i, h: [b.tanh(xs[:, i] @ w.T + h)], start))
    inputs = {"xs": RNG.random((rows, 30, 256), np.float32) - 0.5, "w": RNG.random((1024, 256), np.float32) / 16}
    exe = checked(program, threads=1)
    assert_matches(exe.run(inputs), run(program, inputs, 0))
    assert [op.calls for op in exe.profile(inputs, repeat=1).ops if op.kind == "matmul"] == [products]


def test_regions_nested_to_the_limit_survive_every_pass():
    """Every loop's value changes shape, so inferring each inner loop afresh on each round would never end."""
    lines = ["pir.program version 1 (%x: tensor<2xf32>, %c: tensor<i1>) {", "%v0 = pir.neg %x : tensor<?xf32>"]
    for d in range(1, MAX_DEPTH + 1):
        lines.append(f"%e{d} = pir.exp %x : tensor<?xf32>")
        loop = f"%r{d}, %s{d} = pir.while %c (%v{d} = %e{d}, %k{d} = %x) {{"
        lines.append(loop if d % 4 else f"%r{d} = pir.if %c {{")
    for d in range(MAX_DEPTH, 0, -1):
        lines.append(f"%w{d} = pir.concat %e{d}, {f'%r{d + 1}' if d < MAX_DEPTH else '%v0'}")
        lines.append(f"pir.yield false, %w{d}, %k{d} }}" if d % 4 else f"pir.yield %w{d} }} else {{ pir.yield %e{d} }}")
    program, x = parse("\n".join([*lines, "pir.return %r1", "}"])), np.float32([0, 1])
    optimise(module := Module.of(program), CPU, 1)
    verify(module.op)
    expected = np.concatenate([np.exp(x)] * MAX_DEPTH + [-x])
    assert_matches(run(module.program(), {"x": x, "c": True}, 1), [expected])


def layers(b, x, c, n):
    for i in range(n // 6):
        x = b.relu(x @ x + i) + x[0]
    return x


def branches(b, x, c, n):
    for _ in range(n // 7):
        y = b.exp(x)
        x = b.if_(c, lambda y=y: y + 1, lambda x=x: x * 2)
    return x


def wide(b, x, c, n):
    return sum(y.sum() for y in [b.sin(x * (i % 7)).cumsum(0) for i in range(n // 6)])


def row_updates(b, x, c, n):
    def trip(i, table):
        first = table
        for k in range(n // 6):
            table = b.update(table, k % 64, first[k % 64] + b.exp(x)[k % 5])
        return [table]

    return repeat(b, 3, trip, x)[0]


@pytest.mark.parametrize("build", [layers, branches, wide, row_updates])
def test_the_passes_do_linear_work(build):
    def calls(n):
        b = pir.Builder()
        module, count = Module.of(b.build(build(b, b.input("x", "float32", [64, 64]), b.input("c", "bool"), n))), 0

        def note(frame, event, argument):
            nonlocal count
            count += 1

        sys.setprofile(note)
        try:
            optimise(module, NO_KERNELS, 1)
        finally:
            sys.setprofile(None)
        return count

    assert calls(1000) < 12 * calls(100)


def test_an_optimised_program_reads_back_and_compiles_again():
    b = pir.Builder()
    optimise(module := Module.of(b.build(row_updates(b, b.input("x", "float32", [64, 64]), None, 30))), CPU, 1)
    inputs = {"x": RNG.random((64, 64), np.float32)}
    assert_matches(run(parse(print_module(module)), inputs, 1), run(module.program(), inputs, 0))


def test_options_take_the_types_of_their_fields():
    @dataclasses.dataclass(frozen=True)
    class Spy(ModulePass):
        name = "spy"
        wrt: tuple[str, ...]
        most_trips: int = 1
        scale: float | None = None
        deep: bool = False

        def apply(self, ctx, op):
            pass

    known = PASSES | {"spy": Spy}
    text = 'spy{wrt=fc.w_0,0}, pir-dce ,spy{deep=true most-trips=-3 scale=2 wrt="a, b}",/c}'
    assert parse_pipeline(text, known) == [Spy(("fc.w_0", "0")), PASSES["dce"](), Spy(("a, b}", "/c"), -3, 2.0, True)]
    with pytest.raises(InputError, match="pass 'spy' cannot take these options"):
        parse_pipeline("spy{wrt=w most_trips=many}", known)


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ("dce,cannonicalize", "unknown pass 'cannonicalize'; did you mean 'canonicalize'"),
        ("grad", "needs the option 'wrt'"),
        ("grad{wrt=x wrtt=y}", "has no option 'wrtt'; did you mean 'wrt'"),
        ("dce{module=x}", "has no option 'module'"),
        ("dce,grad{wrt=x", "cannot read the passes from 'grad{wrt=x'"),
        ("dce cse", "cannot read the passes"),
    ],
)
def test_a_wrong_list_of_passes_is_explained(passes, message):
    with pytest.raises(InputError, match=message):
        after(pir.Builder().build(1), passes)


@pytest.mark.parametrize("size", [1 << 16, None], ids=["static", "dynamic"])
@pytest.mark.parametrize("optimised", [1, 2])
def test_a_sum_of_large_terms_does_not_fuse_into_holding_them_all(size, optimised):
    b = pir.Builder()
    x = b.input("x", "float32", [size])
    first, *rest = [(x + i).cumsum() for i in range(1, 7)]
    exe, x = checked(b.build(sum(rest, first)), optimised), np.zeros(1 << 16, "float32")
    assert_matches(exe.run({"x": x}), [21 * np.arange(1, x.size + 1, dtype="float32")])
    assert exe.memory_stats().peak_bytes == 3 * x.nbytes
