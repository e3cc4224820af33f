"""Quantised ONNX models: their results, and that their weights and activations stay narrow."""

import itertools
import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from ml_dtypes import int2, int4, uint2, uint4
from onnx.reference import ReferenceEvaluator
from onnx_support import imported, integers, model, normal, scales, single
from support import assert_matches, checked, run

import pir
from pir.dialects.control import walk
from pir.dialects.program import Module
from pir.passes.analysis.extents import Extents
from pir.passes.analysis.symbolic import Shapes

BYTES = [np.uint8, np.int8]
PAIRS = pytest.mark.parametrize(("x_dtype", "dtype"), list(itertools.product(BYTES, BYTES)))


def names_in(program):
    return [op.name.removeprefix("pir.") for op in walk(Module.view(program).body)]


def literally(proto, feed):
    """ONNX Runtime's results with none of its fusions, which round and saturate where the model does not."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feed)


def defined(proto, feed):
    return ReferenceEvaluator(proto).run(None, feed)


@PAIRS
def test_matmul_integer_is_exact(x_dtype, dtype):
    x, w = integers(x_dtype, 2, 5, 70), integers(dtype, 70, 9)
    x_zeros = [None, integers(x_dtype), integers(x_dtype, 2, 5, 1)]
    for x_zero, zero in itertools.product(x_zeros, [None, integers(dtype, 1), integers(dtype, 9)]):
        proto, feed = single("MatMulInteger", [x, w, x_zero, zero])
        left, right = (a.astype(np.int32) - (0 if z is None else z) for a, z in ((x, x_zero), (w, zero)))
        assert_matches(run(imported(proto), feed, 0), [left @ right])
    assert_matches(run(imported(proto), feed, 2, threads=1), [left @ right])
    for a, b in ((x[0, 0], w), (x, w[:, 0])):
        proto, feed = single("MatMulInteger", [a, b, x_dtype(3), dtype(5)])
        assert_matches(run(imported(proto), feed, 0), [(a.astype(np.int32) - 3) @ (b.astype(np.int32) - 5)])


@PAIRS
def test_conv_integer_is_exact(x_dtype, dtype):
    x, x_zero = integers(x_dtype, 2, 4, 7, 6), integers(x_dtype)
    windows = [{"pads": [1, 0, 2, 1], "strides": [2, 1]}, {"auto_pad": "SAME_UPPER", "strides": [2, 2]}]
    for group, window, zeros in itertools.product((1, 2, 4), [*windows, {"dilations": [2, 1]}], range(3)):
        w, zero = integers(dtype, 4, 4 // group, 3, 2), integers(dtype, 4) * dtype(zeros == 2)
        proto, feed = single("ConvInteger", [x, w, x_zero if zeros else None, zero], group=group, **window)
        centred = [x - np.float32(x_zero * bool(zeros)), w - np.float32(zero)[:, None, None, None]]
        (expected,) = literally(*single("Conv", centred, group=group, **window))
        level = 2 * (zeros == 2 and "pads" in window and dtype == x_dtype == np.uint8)
        assert_matches(run(imported(proto), feed, level, threads=1), [expected.astype(np.int32)])


def test_zero_points_of_zero_leave_no_trace():
    inputs = [integers(np.uint8, 5, 70), integers(np.int8, 70, 90), np.uint8(0), np.zeros(90, np.int8)]
    assert {*names_in(imported(single("MatMulInteger", inputs)[0]))} <= {"weight", "integer_matmul", "return"}


def weight_only(dtype, shape, axis, block, product, zeros=True, half=False):
    """A model that dequantises a matrix of `shape` for one product, and its feed."""
    sizes = [] if axis is None else [shape[axis]]
    if block:
        sizes = [-(-size // block) if i == axis else size for i, size in enumerate(shape)]
    kind, cast = ("float16", np.float16) if half else ("float", np.float32)
    text = f"""g ({kind}[M, K] x) => ({kind}[A, B] y) {{
        w = DequantizeLinear<axis = {axis or 0}, block_size = {block}>(codes, scale{", zero" * zeros})
        {product}
    }}"""
    given = {"zero": integers(dtype, *sizes, seed=1)} if zeros else {}
    proto = model(text, 25, codes=integers(dtype, *shape), scale=scales(*sizes).astype(cast), **given)
    return proto, {"x": normal(3, shape[0 if product == PLAIN else 1]).astype(cast)}


PLAIN = "y = MatMul(x, w)"
BY_ROWS = ["y = Gemm<transB = 1>(x, w)", "t = Transpose(w)\ny = MatMul(x, t)", "y = Gemm<transB = 1>(w, x)"]


@pytest.mark.parametrize("dtype", [*BYTES, int4, uint4, int2, uint2])
def test_a_dequantised_weight_is_multiplied_as_it_is_stored(dtype):
    forms = [(64, 16), (71, 32), (20, 32), (71, 0), (71, None)]
    for product, (depth, block), zeros in itertools.product([PLAIN, *BY_ROWS], forms, (False, True)):
        shape, summed = ((depth, 7), 0) if product == PLAIN else ((7, depth), 1)
        axis = None if block is None else summed if block else 1 - summed
        proto, feed = weight_only(dtype, shape, axis, block or 0, product, zeros)
        program = imported(proto)
        assert_matches(run(program, feed, 0), defined(proto, feed))
        assert "block_matmul" in names_in(program) and not {"matmul", "shift_right"} & {*names_in(program)}


@pytest.mark.parametrize("dtype", [np.int8, int4])
def test_weights_whose_scales_vary_in_other_ways(dtype):
    for (axis, block), zeros in itertools.product([(1, 4), (0, 0), (0, 3)], (False, True)):
        proto, feed = weight_only(dtype, (21, 7), axis, block, PLAIN, zeros)
        assert_matches(run(imported(proto), feed, 0), defined(proto, feed))


@pytest.mark.parametrize(("dtype", "bits"), [(np.int8, 8), (int4, 4), (uint4, 4)])
def test_narrow_weights_take_no_more_than_their_bits(dtype, bits, tmp_path):
    proto, feed = weight_only(dtype, (512, 256), 0, 32, PLAIN, half=True)
    program = imported(proto)
    assert (program.weights["codes"].nbytes, program.weights["scale"].dtype) == (512 * 256 * bits // 8, np.float16)
    program.save(tmp_path / "narrow.pir")
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 512 * 256 * (bits + 2) // 8
    exe = checked(pir.load(tmp_path / "narrow.pir"), threads=1)
    assert_matches(exe.run(feed), defined(proto, feed), atol=0.05)
    assert_narrow(exe, 512 * 256 * bits // 8)


def assert_narrow(exe, code_bytes):
    """The codes are held once, with room for their scales, and no run holds them widened."""
    stats = exe.memory_stats()
    assert stats.weight_bytes < 1.25 * code_bytes and stats.peak_bytes < 2 * code_bytes


@pytest.mark.parametrize(
    ("dtype", "bits", "axis", "block", "zeros"),
    [(np.uint8, 8, 1, 0, True), (np.int8, 8, 0, 0, False), (int4, 4, 0, 128, True), (uint4, 4, None, 0, True)],
)
def test_other_forms_of_weight_stay_narrow_when_compiled(dtype, bits, axis, block, zeros):
    proto, feed = weight_only(dtype, (1100, 512), axis, block, PLAIN, zeros)
    exe = checked(imported(proto), threads=1)
    assert_matches(exe.run(feed), defined(proto, feed))
    assert_narrow(exe, 1100 * 512 * bits // 8)


def test_products_of_one_input_share_its_rounding_and_fold_their_column_sums():
    text = """g (float[M, 512] x) => (float[M, 512] y) {
        a = com.microsoft.DynamicQuantizeMatMul(x, first, scale, zero)
        b = com.microsoft.DynamicQuantizeMatMul(x, second, scale, zero)
        y = Mul(a, b)
    }"""
    first, second = (integers(np.uint8, 512, 512, seed=seed) for seed in range(2))
    proto = model(text, first=first, second=second, scale=scales(512) / 30, zero=integers(np.uint8, 512))
    program, feed = imported(proto), {"x": normal(3, 512)}
    assert [names_in(program).count(name) for name in ("reduce_max", "reduce_sum")] == [2, 1]  # rows, then all
    exe = checked(program, threads=1)
    assert_matches(exe.run(feed), literally(proto, feed))
    assert_narrow(exe, 2 * 512 * 512)


def test_sixteen_bit_activations_leave_the_weights_narrow():
    net = Qdq(np.int16)
    net.weight("w1", 8, 3, 3), net.weight("w2", 5, 8 * 7)
    net.pair("a", "Identity(x)", 1e-4)
    net.pair("b", "Conv(a, w1)", 1e-4)
    net.lines += ["c = Flatten(b)", "y = Gemm<transB = 1>(c, w2)"]
    proto, feed = net.model("float[N, 3, 9] x", "float[N, 5] y"), {"x": normal(2, 3, 9)}
    assert_matches(run(program := imported(proto), feed, 0), literally(proto, feed))
    assert "block_matmul" in names_in(program)


def test_a_packed_weight_serves_calls_that_compile_once_more(tmp_path):
    text = """g (float[M, 40] x, float[7] bias) => (float[M, 7] y) {
        w = DequantizeLinear<axis = 0, block_size = 16>(codes, scale, zero)
        p = MatMul(x, w)
        y = Add(p, bias)
    }"""
    proto = model(text, codes=integers(int4, 40, 7), scale=scales(3, 7), zero=integers(int4, 3, 7), bias=normal(7))
    feed = {"x": normal(2, 40), "bias": normal(7, seed=1)}
    expected = literally(proto, feed)
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert_matches(run(pickle.loads(pickle.dumps(pir.load(tmp_path / "m.onnx"))), feed, 0), expected)


@pytest.mark.parametrize("dtype", [np.uint8, int4])
def test_a_gather_decodes_only_its_rows(dtype):
    feed = {"ids": np.int64([[3, -1], [0, 200]])}
    for gathered, (axis, block, sizes) in itertools.product(
        (0, 1), [(0, 0, []), (0, 0, [256]), (1, 0, [301]), (1, 32, [256, 10]), (0, 32, [8, 301])]
    ):
        text = f"""g (int64[2, 2] ids) => (float[A, B, C] y) {{
            table = DequantizeLinear<axis = {axis}, block_size = {block}>(codes, scale, zero)
            y = Gather<axis = {gathered}>(table, ids)
        }}"""
        proto = model(text, codes=integers(dtype, 256, 301), scale=scales(*sizes), zero=integers(dtype, *sizes))
        exe = checked(imported(proto), 0)
        assert_matches(exe.run(feed), literally(proto, feed))
        assert exe.memory_stats().peak_bytes < 256 * 301 // 2
        with pytest.raises(pir.PirError, match="out of range"):
            exe.run({"ids": np.int64([[0, 0], [0, 301]])})


class Qdq:
    """Writes a model in which every value passes through a pair of QuantizeLinear and DequantizeLinear."""

    def __init__(self, dtype):
        self.dtype, self.lines, self.stored = dtype, [], {}

    def pair(self, name, node, scale=None):
        """Without `scale`, the parameters equal the last ones."""
        if scale:
            self.last = np.float32(scale), self.dtype((self.dtype == np.uint8) * 128 - len(self.lines))
        self.stored[f"{name}_s"], self.stored[f"{name}_z"] = self.last
        both = f"{name}_s, {name}_z"
        self.lines += [f"{name}_f = {node}", f"{name}_q = QuantizeLinear({name}_f, {both})"]
        self.lines += [f"{name} = DequantizeLinear({name}_q, {both})"]

    def weight(self, name, *shape, zero=0):
        count = shape[0]
        parts = {"q": integers(np.int8, *shape), "s": scales(count) / 9, "z": np.arange(count, dtype=np.int8) * zero}
        self.stored |= {f"{name}_{key}": value for key, value in parts.items()}
        self.lines += [f"{name} = DequantizeLinear<axis = 0>({name}_q, {name}_s, {name}_z)"]

    def model(self, inputs, output):
        return model("\n".join([f"g ({inputs}) => ({output}) {{", *self.lines, "}"]), **self.stored)


def small_network(dtype):
    net = Qdq(dtype)
    net.weight("w1", 8, 3, 3, 3), net.weight("w2", 8, 1, 3, 3), net.weight("w3", 8, 8, 1, 1, zero=1)
    net.weight("w4", 5, 16 * 12 * 12)
    net.pair("a", "Identity(x)", 0.031)
    net.pair("b", "Conv<pads = [1, 1, 1, 1]>(a, w1)", 0.023)
    net.pair("c", "MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)")
    net.pair("d", "Conv<pads = [1, 1, 1, 1], group = 8>(c, w2)", 0.019)
    net.pair("e", "Conv(d, w3)", 0.011)
    net.pair("f", "Add(e, c)", 0.037)
    net.pair("g", "Concat<axis = 1>(f, c)")
    net.stored["twice"] = np.float32([1, 1, 2, 2])
    net.pair("h", 'Resize(g, "", twice)')
    net.pair("i", "Flatten(h)")
    net.pair("y", "Gemm<transB = 1>(i, w4)", 0.21)
    return net.model("float[N, 3, 12, 12] x", "float[N, 5] y, float[N, 16, 6, 6] g")


@pytest.mark.parametrize(("dtype", "level"), [(np.uint8, 2), (np.int8, 0)])
def test_between_qdq_pairs_everything_works_on_bytes(dtype, level):
    proto, feed = small_network(dtype), {"x": normal(2, 3, 12, 12)}
    program, (y, g) = imported(proto), literally(proto, feed)
    actual = run(program, feed, level, threads=1)
    assert abs(actual[0] - y).max() < 0.22 and y.std() > 1 and np.isclose(actual[1], g, atol=1e-5).mean() > 0.99
    kinds = {op.name: op.results[0].type for op in walk(Module.view(program).body) if op.results}
    assert all("8" in str(kinds[f"pir.{name}"]).rpartition("x")[2] for name in ("max_pool", "concat", "gather"))
    names = names_in(program)
    assert (names.count("integer_conv"), names.count("matmul"), names.count("round")) == (2, 0, 7)


def test_a_qdq_product_of_two_activations():
    net = Qdq(np.uint8)
    net.pair("a", "Identity(x)", 0.031)
    net.pair("b", "Transpose<perm = [0, 2, 1]>(a)")
    net.lines += ["y = MatMul(a, b)"]
    proto, feed = net.model("float[N, M, K] x", "float[N, M, M] y"), {"x": normal(2, 3, 17)}
    assert_matches(run(program := imported(proto), feed, 0), literally(proto, feed))
    assert "matmul" not in names_in(program)


@pytest.mark.parametrize(("group", "zero"), [(1, 0), (1, 1), (2, 1), (4, 1)])
def test_a_convolution_of_floats_with_a_dequantised_weight(group, zero):
    net = Qdq(np.uint8)
    net.weight("w", 4, 4 // group, 3, zero=zero)
    net.lines += [f"y = Conv<pads = [1, 2], strides = [2], group = {group}>(x, w)"]
    proto, feed = net.model("float[N, 4, L] x", "float[N, 4, M] y"), {"x": normal(2, 4, 9)}
    assert_matches(run(imported(proto), feed, 0), literally(proto, feed))


def test_a_max_pool_with_a_negative_scale_picks_the_smallest_code():
    net = Qdq(np.int8)
    net.pair("a", "Identity(x)", -0.031)
    net.lines += ["y = MaxPool<kernel_shape = [2]>(a)"]
    proto, feed = net.model("float[1, 2, 9] x", "float[1, 2, 8] y"), {"x": normal(1, 2, 9)}
    assert_matches(run(imported(proto), feed, 0), literally(proto, feed))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Add(codes, codes)", "Add: the element type int4 is not supported here"),
        ("y = Cast<to = 22>(x)", "int4 is supported only for quantised tensors"),
        ("y = DequantizeLinear<axis = 0, block_size = 2>(codes, scale)", "DequantizeLinear.*3"),
        ("y = DequantizeLinear<axis = 0, block_size = -2>(codes, scale)", "blocks of -2"),
        ("y = DequantizeLinear(x, scale)", "cannot hold codes"),
    ],
)
def test_what_cannot_be_decoded_is_refused(nodes, message):
    proto = model(f"g (float[8, 2] x) => (float[8, 2] y) {{ {nodes} }}", codes=integers(int4, 8, 2), scale=scales(3, 2))
    with pytest.raises(pir.PirError, match=message):
        imported(proto)


def test_both_analyses_of_sizes_see_that_window_sums_match_their_convolution():
    inputs = [integers(np.uint8, 1, 4, 9), integers(np.uint8, 6, 4, 3), np.uint8(3), np.uint8(5)]
    module = Module.view(imported(single("ConvInteger", inputs, strides=[2], pads=[1, 1])[0]))
    results = {op.name: op.results[0] for op in walk(module.body) if op.results}
    for shapes in (Shapes(module.op), Extents(module.op, nonempty=True)):
        sums, features = shapes[results["pir.sum_pool"]], shapes[results["pir.integer_conv"]]
        assert sums[2] is features[2] and sums[2] is not shapes[results["pir.pad"]][2]
