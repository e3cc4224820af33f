"""The CUDA device: on an emulated GPU wherever there is g++, and on a real one too where there is one."""

import gc
import importlib.util
import os
import pickle
import re
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from cuda_support import F32, I64, check_with_nvrtc, emulated, gpu, normal, nvrtc_module, program_of, real  # noqa: F401
from emulated_gpu import EmulatedGpu
from op_samples import SAMPLES
from random_programs import check, generate
from support import ROOT, assert_matches, checked, run, to_host

import pir
from pir.dialects.base import OPS
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.math import FloatOp
from pir.errors import MemoryLimitError, RunError, RunTimeoutError
from pir.executor.cuda import device, loops, segments, windows
from pir.executor.cuda import gpu as gpus
from pir.executor.cuda.listing import cuda_source
from pir.executor.cuda.prelude import PRELUDE

# ruff: noqa: F811


@pytest.fixture(autouse=True)
def plain_loops(monkeypatch):
    """Some tests count launches and waits. `test_cuda_loops.py` tries loops both ways."""
    monkeypatch.delenv(loops.SWITCH, raising=False)


def agrees(function, inputs, dynamic=False, **tolerance):
    """Compares the GPU with the reference kernels on the host."""
    program = program_of(function, inputs, dynamic)
    assert_matches(run(program, inputs, 2, "cuda"), run(program, inputs, 0), **tolerance)


# Kernels


def test_every_op_but_the_plain_elementwise_ones(gpu):
    """Those all go through `test_integer_edges` and `test_float_edges`, many to a kernel."""
    samples = {sample.op: sample for sample in SAMPLES.values() if not issubclass(OPS[sample.op], ElementwiseOp)}
    b, data, expected, outputs = pir.Builder(), {}, [], []
    for sample in samples.values():
        outputs += sample.outputs(b, True, 7, prefix=f"{sample.name}.")
        data |= (arrays := sample.data(7, prefix=f"{sample.name}."))
        expected += sample.expected(arrays)
    assert_matches(run(b.build(*outputs), data, 2, "cuda"), expected)


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"])
def test_integer_edges(gpu, dtype):
    info = np.iinfo(dtype)
    edges = np.array([info.min, info.min + 1, info.max, info.max - 1, 0, 1, 2, 7, info.bits - 1, info.bits], dtype)
    edges = np.concatenate([edges, np.array([-1, -2, -7]).astype(dtype)])
    x, y = (grid.ravel() for grid in np.meshgrid(edges, edges))

    def results(b, x, y, divisor, exponent):
        x = b.maximum(x, b.minimum(x, y))  # x again, but now all that follows fuses into one kernel
        arithmetic = [x + y, x - y, x * y, -x, abs(x), b.sign(x), b.minimum(x, y), x**exponent]
        division = [x // divisor, x % divisor, b.emit(OPS["pir.div"], x, divisor), b.emit(OPS["pir.rem"], x, divisor)]
        return [*arithmetic, *division, x << y, x >> y, ~x, x & y, x | y, x ^ y, x < y, x.astype("f2"), x.astype("?")]

    agrees(results, {"x": x, "y": y, "d": np.where(y == 0, 3, y), "e": y & np.array(7, dtype)}, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_float_edges(gpu, dtype):
    tiny = np.finfo(dtype).smallest_subnormal
    edges = np.array([0, -0.0, np.inf, -np.inf, np.nan, tiny, 0.5, -0.5, 1, -1, 1.5, 2.5, -3, 9], dtype)
    x, y = (grid.ravel() for grid in np.meshgrid(edges, edges))
    unary = [name for name, cls in OPS.items() if issubclass(cls, FloatOp)]

    def results(b, x, y):
        x = b.where(y == y, x, x)
        binary = [x + y, x - y, x * y, x / y, x**y, b.maximum(x, y), b.minimum(x, y), x <= y, x != y, x > 0]
        return [*binary, b.relu(x), b.sign(x), x.astype("f2"), *(b.emit(OPS[name], x) for name in unary)]

    agrees(results, {"x": x, "y": y}, rtol=4 * np.finfo(dtype).eps, atol=4 * tiny)


@pytest.mark.parametrize("shape", [(1, 1), (3, 0), (0, 3), (70, 5), (5, 300), (1, 9000), (9000, 3)], ids=str)
def test_reductions_however_threads_share_a_row(gpu, shape):
    def results(b, x):
        along = [(b.emit(OPS["pir.softmax"], x, axes=(axis,)), (x * x).sum(axis)) for axis in (0, 1)]
        return [*along[0], *along[1], b.emit(OPS["pir.normalize"], x, axes=(0, 1))]

    agrees(results, {"x": normal(*shape)}, dynamic=True)


@pytest.mark.parametrize("shape", [(2, 33), (3, 1100), (0, 40), (1, 32)], ids=str)
def test_running_sums_of_any_length(gpu, shape):
    agrees(lambda b, x: (x.cumsum(1), x.T[::-1].cumsum(0)), {"x": (9 * normal(*shape)).astype(I64)}, dynamic=True)


def test_a_growing_cache_is_extended_in_place(gpu):
    def decode(b, cache, row):
        def trip(i, cache):
            return i + 1, b.concat([cache, b.tanh(row + cache.sum(1, keepdims=True))], 1)

        return b.while_(lambda i, cache: i < 200, trip, (0, cache))[1]

    agrees(decode, {"cache": normal(2, 0, 8), "row": normal(2, 1, 8)})
    assert not isinstance(gpu, EmulatedGpu) or gpu.launches < 3.2 * 200  # a sum, a tanh and one copy, nearly always


def test_argmax_finds_the_first_across_blocks(gpu):
    x = np.zeros((3, 9000), F32)
    x[0, [8000, 300, 8999]], x[1, [7000, 5]], x[1, [6000, 8000]], x[2] = 1, 1, np.nan, -np.inf
    program = program_of(lambda b, x: x.argmax(1), {"x": x})
    assert_matches(run(program, {"x": x}, 2, "cuda"), [np.array([300, 6000, 0])])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32"])
def test_large_products_in_every_layout(gpu, dtype):
    def results(b, x, y, w):
        heads = x.transpose(0, 2, 1, 3)
        return [b.relu(x @ w + w[0]), x @ w.T, w.T @ y, heads @ heads.transpose(0, 1, 3, 2), x[..., ::-1] @ w]

    inputs = {"x": normal(2, 48, 3, 96), "y": normal(2, 96, 60), "w": normal(96, 96)}
    agrees(results, {key: (2 * x).astype(int).astype(dtype) for key, x in inputs.items()}, rtol=1e-3, atol=0)
    assert not isinstance(gpu, EmulatedGpu) or gpu.gemms == (0 if dtype == "int32" else 5)


@pytest.mark.parametrize("room", [windows.COLUMN_BYTES, 600_000], ids=["whole", "in pieces"])
def test_convolution_by_columns_and_its_gradients(gpu, room, monkeypatch):
    monkeypatch.setattr(windows, "COLUMN_BYTES", room)
    inputs = {"x": normal(2, 32, 41, 30), "w": normal(48, 16, 3, 3) / 12, "bias": normal(48, 1, 1)}

    def loss(b, x, w, bias):
        settings = {"strides": (1, 2), "dilations": (2, 1), "pads": (1, 0, 2, 1), "groups": 2}
        return b.tanh(b.emit(OPS["pir.conv"], x, w, **settings) + bias)

    program = pir.value_and_grad(program_of(loss, inputs), ["x", "w"])
    assert_matches(run(program, inputs, 2, "cuda"), run(program, inputs, 0), atol=1e-3)
    assert not isinstance(gpu, EmulatedGpu) or gpu.gemms >= 3


@pytest.mark.parametrize(("dtype", "mode"), [("int8", "add"), ("float16", "max"), ("int64", "mul"), ("float32", "add")])
def test_scatter_combines_repeated_positions(gpu, dtype, mode):
    rng = np.random.default_rng(0)
    inputs = {"x": np.ones(5, dtype), "u": rng.choice([-1, 1, 3], 700).astype(dtype), "i": rng.integers(-5, 5, 700)}
    agrees(lambda b, x, u, i: b.emit(OPS["pir.scatter"], x, u, i, mode=mode), inputs)


@pytest.mark.parametrize("switch", "01", ids=["plain loops", "loop kernels"])
@pytest.mark.parametrize("seed", range(4))
def test_random_programs(gpu, seed, switch, monkeypatch):
    monkeypatch.setenv(loops.SWITCH, switch)
    check(generate(seed), 2, "cuda")


def test_new_shapes_compile_nothing(emulated):
    program = program_of(lambda b, x: b.emit(OPS["pir.softmax"], x, axes=(1,)).T + 1, {"x": normal(2, 2)}, True)
    exe = checked(program, 2, "cuda")
    exe.run({"x": normal(3, 4)})
    sources = set(emulated.sources)
    for shape in (1, 1), (1, 50), (50, 1), (33, 65), (2, 9000):
        exe.run({"x": normal(*shape)})
    assert emulated.sources == sources


def test_no_name_reaches_a_kernel(emulated):
    b = pir.Builder()
    x = b.input("evil */ name", F32, [40])
    run(b.build(evil_output=b.exp(x * b.weight("evil_weight", normal(40)))), {"evil */ name": normal(40)}, 2, "cuda")
    assert emulated.sources and not any("evil" in source or "test_cuda" in source for source in emulated.sources)


# Placement


def relaxation(data_dependent):
    """A loop with a counter, a scalar branch and a row lookup, whose condition may also depend on the GPU's data."""
    b = pir.Builder()
    x, table, limit = b.input("x", F32, [40]), b.input("table", F32, [40, 40]), b.input("limit", I64)

    def more(i, x):
        return (i < limit) & (abs(x).max() < 1e9) & (x.sum() < 1e9) if data_dependent else i < limit

    def trip(i, x):
        scale = b.if_(i % 2 == 0, lambda: i.astype(F32) / 100, lambda: b.constant(0.5, F32))
        return i + 1, b.tanh(x * scale + table[i % 40] + table[x.argmax()])

    return b.build(b.while_(more, trip, (0, x))[1])


@pytest.mark.parametrize(("data_dependent", "waits"), [(False, 0), (True, 21)])
def test_only_a_condition_on_data_waits_and_only_once(emulated, data_dependent, waits):
    program, inputs = relaxation(data_dependent), {"x": normal(40), "table": normal(40, 40), "limit": 20}
    assert_matches(run(program, inputs, 2, "cuda"), run(program, inputs, 0))
    assert emulated.waits == waits


def test_a_loop_of_scalars_stays_on_the_host(emulated):
    program = pir.load(ROOT / "examples" / "collatz.pir")
    assert_matches(run(program, {"n": 27}, 2, "cuda"), run(program, {"n": 27}, 0))
    assert (emulated.launches, emulated.waits) == (0, 0)


def test_a_static_loop_body_becomes_a_few_graphs(gpu):
    def power_iteration(b, x, w):
        def trip(i, x):
            return i + 1, (y := b.tanh(x @ w) @ w) / b.sqrt((y * y).sum())

        return b.while_(lambda i, x: i < 30, trip, (0, x))[1]

    agrees(power_iteration, {"x": normal(1, 24), "w": normal(24, 24) / 8 + np.eye(24, dtype=F32)})
    assert not isinstance(gpu, EmulatedGpu) or 1 <= gpu.captures <= 3


# Errors and memory


def test_an_index_out_of_range_stops_an_endless_loop_at_its_place(gpu):
    b = pir.Builder()
    x, rows, limit = b.input("x", F32, [20, 3]), b.input("rows", I64, [20]), b.input("limit", I64)
    line = sys._getframe().f_lineno + 1
    exe = checked(b.build(b.while_(lambda i, x: i != limit, lambda i, x: (i + 1, x[rows]), (0, x))[1]), 2, "cuda")
    good = {"x": normal(20, 3), "rows": np.arange(20)[::-1], "limit": 1}
    for limit in (1, -1):
        with pytest.raises(RunError, match=f"test_cuda.py:{line}.*index -21 is out of range for an axis of size 20"):
            exe.run(good | {"rows": np.arange(-21, -1), "limit": limit})
        assert exe.memory_stats().live_bytes == 0
        assert_matches(exe.run(good), [good["x"][::-1]])


HUGE = {
    "concat": (lambda b, n: b.concat([b.ones([n])] * 4 + [b.ones([3])], 0), 2**62),
    "concat of views that fit": (lambda b, n: b.concat([b.ones([n], "int8")] * 300, 0), 2**56),
    "pad": (lambda b, n: b.pad(b.ones([n], "int8"), [(1, 1)]), 2**63 - 1),
    "sum": (lambda b, n: b.ones([n, n]).sum(), 2**32),
    "sum of a fused broadcast": (lambda b, n: (b.ones([n, 1]) + b.ones([n])).sum(), 2**32),
    "empty": (lambda b, n: b.ones([n - n]).reshape(n, n, 0) + 1, 2**40),
    "empty view": (lambda b, n: b.ones([n, 0, n]).T, 2**40),
    "product": (lambda b, n: b.ones([2, n]) @ b.ones([n, 2]), 2**62),
    "running sum": (lambda b, n: b.ones([n]).cumsum(0), 2**53),
    "filters' gradient": (
        lambda b, n: b.emit(OPS["pir.conv_filters"], b.ones([n, 2, 8, 8]), b.ones([n, 2, 6, 6]), kernel=(3, 3)),
        2**40,
    ),
}


@pytest.mark.parametrize("name", HUGE)
def test_sizes_that_would_wrap_are_refused(gpu, level, name):
    function, n = HUGE[name]
    exe = checked(program_of(function, {"n": I64(0)}), level, "cuda")
    with pytest.raises(pir.PirError, match="out of memory|too large"):
        exe.run({"n": n})
    assert exe.memory_stats().live_bytes == 0


def test_positions_past_32_bits(gpu):
    def far(b, x, n):
        wide = b.broadcast_to(x, [n, 20])
        return wide[b.arange(20) + (n - 20)], wide.T[:, :: n // 4].sum(1), b.pad(x, [(0, 1)])[:: 2**62]

    x = np.arange(20, dtype=F32)
    inputs = {"x": x, "n": I64(2**40)}
    assert_matches(run(program_of(far, inputs), inputs, 2, "cuda"), [np.tile(x, (20, 1)), 4 * x, x[:1]])


@pytest.mark.parametrize("index", [2**63, 2**64 - 1])
def test_a_huge_unsigned_index_is_out_of_range(gpu, level, index):
    inputs = {"x": normal(40), "i": np.full(20, index, np.uint64)}
    for pick in (lambda b, x, i: x[i]), (lambda b, x, i: x[i[0]]), (lambda b, x, i: b.update(x, i, 0.0)):
        with pytest.raises(RunError, match="out of range"):
            run(program_of(pick, inputs), inputs, level, "cuda")


def test_float16_accumulates_in_float32(gpu, monkeypatch):
    monkeypatch.setattr(windows, "COLUMN_BYTES", 1)
    x = np.ones((1, 1, 64, 64), np.float16)
    features = np.concatenate([np.float16([2048]), np.ones(8, np.float16)]).reshape(9, 1, 1)

    def sums(b, x, features):
        filters = b.emit(OPS["pir.conv_filters"], b.ones([9, 1, 1], "float16"), features, kernel=(1,))
        return x.sum(), b.sum_pool(x, [64, 64]), x.reshape(-1).cumsum(0), filters

    inputs = {"x": x, "features": features}
    expected = [np.float16(4096), np.float16([[[[4096]]]]), np.arange(1, 4097).astype("f2"), np.float16([[[2056]]])]
    assert_matches(run(program_of(sums, inputs), inputs, 2, "cuda"), expected, rtol=0, atol=0)


def test_a_timeout_is_noticed_between_kernels(emulated, level, monkeypatch):
    """The clock moves only in a wait, by a second for each kernel that was queued."""
    for module in (gpus, segments):
        monkeypatch.setattr(module, "MOST_QUEUED", 100)
    clock = {"now": 0}
    monkeypatch.setattr(time, "monotonic", lambda: clock["now"])
    monkeypatch.setattr(emulated, "wait", lambda: clock.update(now=emulated.launches))

    def chain(b, x):
        for _ in range(30):
            x = x.cumsum(1)
        return x

    inputs = {"x": normal(60, 2)}
    exe = checked(program_of(chain, inputs), level, "cuda")
    with pytest.raises(RunTimeoutError):
        exe.run(inputs, timeout=4.5)
    assert emulated.launches == 5 and exe.memory_stats().live_bytes == 0


def test_without_cupy_or_a_gpu_it_says_what_to_install():
    hidden = "import sys; sys.modules['cupy'] = None; "
    command = "from pir.cli.run import main; import sys; sys.exit(main())"
    for prefix in {hidden, "" if importlib.util.find_spec("cupy") else hidden}:
        arguments = [ROOT / "examples" / "collatz.pir", "--input", "n=3", "--device", "cuda"]
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(
            [sys.executable, "-c", prefix + command, *arguments], capture_output=True, env=environment
        )
        assert done.returncode == 1 and b"Traceback" not in done.stderr
        assert b'pip install ".[cuda12]"' in done.stderr and b'".[cuda13]"' in done.stderr


def test_weights_are_read_and_replaced(gpu):
    b = pir.Builder()
    loss = b.input("x", F32, [30]) * b.weight("w", normal(30)) * b.weight("scale", F32(2))
    exe, x = checked(pir.grad(b.build(loss), ["w", "scale"]), 2, "cuda"), normal(30) + 1
    exe.weights["w"] = exe.run({"x": x})[0]
    exe.weights["scale"] = F32(3)
    assert gpu.owns(exe.weights["w"]) and gpu.owns(exe.weights["scale"])
    assert_matches(exe.run({"x": x}), [3 * x, (2 * x * x).sum()])


@pytest.mark.parametrize("way", ["compiled file", "pickle"])
def test_a_stored_executable_keeps_its_device_options_and_new_weights(gpu, tmp_path, way):
    b, x = pir.Builder(), normal(30)
    loss = (b.input("x", F32, [None, 30]) * b.weight("w", normal(30)) * b.weight("frozen", x + 1)).sum()
    exe = pir.compile(pir.value_and_grad(b.build(loss), ["w"]), "cuda", memory_limit="1MiB")
    exe.weights["w"] = exe.run({"x": x[None]})[1]  # so it is on the GPU alone
    if way == "pickle":
        stored = pickle.loads(pickle.dumps(exe))
    else:
        exe.save(tmp_path / "model.pirc")
        stored = pir.load_executable(tmp_path / "model.pirc")
    w = x * (x + 1)
    outputs = stored.run({"x": x[None]})
    assert all(map(gpu.owns, [*outputs, *stored.weights.values()]))
    assert_matches([*outputs, stored.weights["w"]], [(w * w).sum(), w, w])
    stored.weights.update({"w": np.ones(30, F32), "frozen": x})
    assert_matches(stored.run({"x": x[None]}), [(x * x).sum(), x * x])
    assert_matches(exe.run({"x": x[None]}), to_host(outputs), rtol=0, atol=0)
    with pytest.raises(MemoryLimitError):
        stored.run({"x": normal(20_000, 30)})


def test_threads_share_an_executable(gpu):
    exe, results = checked(relaxation(True), 2, "cuda"), {}
    inputs = [{"x": normal(40) + n, "table": normal(40, 40), "limit": 10 + n} for n in range(4)]
    threads = [threading.Thread(target=lambda n=n: results.update({n: exe.run(inputs[n])})) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_matches([results[n] for n in range(4)], [to_host(exe.run(given)) for given in inputs], rtol=0, atol=0)


@real
def test_inputs_may_be_cupy_or_dlpack_and_outputs_stay_valid():
    import cupy

    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    x = normal(50, 60)
    exe = checked(program_of(lambda b, x, n: x * n, {"x": x, "n": F32(0)}), 2, "cuda")
    kinds = [x, cupy.asarray(x), cupy.asarray(x.T).T, Foreign(cupy.asarray(x)), Foreign(x)]
    outputs = [exe.run({"x": given, "n": cupy.asarray(F32(n))})[0] for n, given in enumerate(kinds)]
    with cupy.cuda.Stream(non_blocking=True):
        outputs.append(exe.run({"x": cupy.asarray(x) + 0, "n": 5})[0])
    exe.try_shrink_memory()
    del exe
    assert all(isinstance(output, cupy.ndarray) for output in outputs)
    assert_matches([*outputs, kinds[1]], [*(x * n for n in range(6)), x])


@real
def test_shrinking_gives_memory_back_to_the_device():
    from cupy.cuda import runtime

    def reserved():
        return runtime.memPoolGetAttribute(device.open_gpu()._allocator.pool, runtime.cudaMemPoolAttrReservedMemCurrent)

    x = normal(8192, 1)
    exe = pir.compile(program_of(lambda b, x: (x + x.T).sum(), {"x": x}), "cuda", opt_level=0)
    gc.collect()
    exe.run({"x": x})
    before, freed = reserved(), exe.try_shrink_memory()
    assert freed >= 256 << 20 and exe.memory_stats().reserved_bytes == 0
    assert before - reserved() >= 192 << 20  # the driver deals in larger pieces than the pool


@real
def test_cupys_own_temporaries_are_counted_and_limited():
    import cupy

    x = normal(1 << 20)
    program = program_of(lambda b, x: b.emit(OPS["pir.argsort"], x, axis=0), {"x": x})
    exe, theirs = pir.compile(program, "cuda"), cupy.get_default_memory_pool()
    theirs.free_all_blocks()
    before = theirs.total_bytes()
    assert_matches(exe.run({"x": x}), [np.argsort(x, kind="stable")])
    assert theirs.total_bytes() == before and exe.memory_stats().peak_bytes > 6 * x.nbytes
    with pytest.raises(MemoryLimitError):
        pir.compile(program, "cuda", memory_limit=6 * x.nbytes).run({"x": x})


# The listing


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_listing_has_the_kernels_that_a_run_compiles(emulated, level, dynamic):
    def results(b, x, w, i):
        padded = b.pad(x * i.astype(F32), [(1, 0), (0, 2)])
        return b.softmax(b.relu(x @ w), 1), b.update(x, np.s_[i:], 2.0), x.cumsum(1), padded

    inputs = {"x": normal(64, 64), "w": normal(64, 64), "i": I64(0)}
    run(program := program_of(results, inputs, dynamic), inputs, level, "cuda")
    listed = re.sub(r"kernel\d+\(", "run(", cuda_source(program, level))
    assert len(emulated.sources) == listed.count("__global__") > 4
    assert all(source.removeprefix(PRELUDE) in listed for source in emulated.sources)


@pytest.mark.parametrize("switch", "01")
def test_the_listing_needs_no_cupy_and_nvrtc_compiles_it(monkeypatch, switch):
    monkeypatch.setenv(loops.SWITCH, switch)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", None)
        source = cuda_source(pir.load(ROOT / "examples" / "newton.pir"), 2)
    assert "taken as 64" in source and ("// pir.while" in source) == (switch == "1")
    check_with_nvrtc(source)


# NVRTC. The fixture `emulated` has it compile every kernel of the tests above.


def test_nvrtc_gives_machine_code_or_an_error(emulated):
    nvrtc = nvrtc_module()
    run(relaxation(True), {"x": normal(40), "table": normal(40, 40), "limit": 2}, 2, "cuda")
    assert nvrtc.compile_kernel(max(emulated.sources, key=len), nvrtc.target(90)).startswith(b"\x7fELF")
    with pytest.raises(RunError, match="NVRTC"):
        nvrtc.compile_kernel("not C++", "sm_90")
