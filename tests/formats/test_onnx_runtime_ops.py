"""ONNX Runtime's own ops, against ONNX Runtime."""

import itertools

import numpy as np
import onnx
import pytest
from ml_dtypes import int4, uint4
from onnx_support import imported, integers, normal, scales, session, single
from support import assert_matches, run

import pir

FLOATS = pytest.mark.parametrize("dtype", [np.float32, np.float16])
BYTES = pytest.mark.parametrize("dtype", [np.uint8, np.int8])
PAIRS = [(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)]
"""The dtypes of an activation and a weight that ONNX Runtime multiplies."""


def case(op, inputs, outputs=1, dtype=np.float32, **attributes):
    inputs = [x.astype(dtype) if x is not None and x.dtype == np.float32 else x for x in inputs]
    domain = "" if op == "SimplifiedLayerNormalization" else "com.microsoft"
    proto, feed = single(op, inputs, outputs, domain=domain)
    proto.graph.node[0].attribute.extend(onnx.helper.make_attribute(*item) for item in attributes.items())
    return proto, feed


def check(op, inputs, outputs=1, dtype=np.float32, level=0, **attributes):
    """Codes may differ by one where a number lies half way between two, which is seldom."""
    proto, feed = case(op, inputs, outputs, dtype, **attributes)
    for actual, expected in zip(
        run(imported(proto), feed, level, threads=1), session(proto).run(None, feed), strict=True
    ):
        if expected.dtype.itemsize == 1:
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            steps = abs(actual.astype(int) - expected)
            assert steps.max() <= 1 and steps.mean() < 0.01 and len(np.unique(expected)) > 4
        else:
            assert_matches(actual, expected)


def weights(dtype, *shape, seed=0):
    """Of 7 bits if they are signed: without VNNI, ONNX Runtime's sums of larger ones saturate."""
    return integers(dtype, *shape, seed=seed) >> (dtype == np.int8)


def middle(dtype, offset=0):
    return np.array((dtype == np.uint8) * 128 + offset, dtype)


@FLOATS
def test_gelus(dtype):
    x, bias = normal(2, 3, 8), normal(8)
    for op, inputs in [("Gelu", [x]), ("BiasGelu", [x, bias]), ("FastGelu", [x]), ("FastGelu", [x, bias])]:
        check(op, inputs, dtype=dtype)
    check("QuickGelu", [x], dtype=dtype)
    check("QuickGelu", [x], dtype=dtype, alpha=1.0)


def test_gelus_that_onnxruntime_has_only_for_gpus():
    x, bias, w = normal(2, 3, 8), normal(8), normal(8, 8)

    def peer(op, y):
        proto, feed = case(op, [y])
        return session(proto).run(None, feed)[0]

    proto, feed = case("BiasSplitGelu", [x, bias])
    assert_matches(run(imported(proto), feed, 0), [(x + bias)[..., :4] * peer("Gelu", (x + bias)[..., 4:])])
    proto, feed = case("GemmFastGelu", [x, w, bias])
    assert_matches(run(imported(proto), feed, 0), [peer("FastGelu", x @ w + bias)])


@FLOATS
def test_norms(dtype):
    x, scale, shift, bias = normal(2, 3, 8), normal(8), normal(8, seed=1), normal(8, seed=2)
    check("SimplifiedLayerNormalization", [x, scale], dtype=dtype)
    check("SimplifiedLayerNormalization", [x, normal(3, 8)], 2, dtype, axis=1, epsilon=0.1)
    for skip in (normal(2, 3, 8, seed=1), normal(1, 3, 8), normal(3, 8)):
        check("SkipLayerNormalization", [x, skip, scale], dtype=dtype)
        check("SkipLayerNormalization", [x, skip, scale, shift, bias], 4, dtype, epsilon=0.1)
        check("SkipSimplifiedLayerNormalization", [x, skip, scale], dtype=dtype)
        check("SkipSimplifiedLayerNormalization", [x, skip, scale, bias], 4, dtype, epsilon=0.1)


@FLOATS
def test_embedding_norm(dtype):
    ids, segments, positions = (integers(np.int32, 2, 5, low=0, high=high) for high in (10, 1, 6))
    words, places, kinds, norm = normal(11, 8), normal(7, 8), normal(2, 8), [normal(8), normal(8, seed=1)]
    mask = np.int32([[1, 1, 1, 0, 0], [1] * 5])
    check("EmbedLayerNormalization", [ids, None, words, places, None, *norm], 2, dtype)
    check("EmbedLayerNormalization", [ids, segments, words, places, kinds, *norm, mask], 3, dtype, epsilon=0.1)
    for given in (positions, positions[:1]):
        check("EmbedLayerNormalization", [ids, segments, words, places, kinds, *norm, mask, given], 2, dtype)
    proto, feed = case("EmbedLayerNormalization", [-ids, None, words, places, None, *norm], 2)
    with pytest.raises(pir.PirError, match="an id is negative"):
        run(imported(proto), feed, 0)


@FLOATS
def test_fused_products(dtype):
    for flags in itertools.product((0, 1), repeat=4):
        settings = dict(zip(("transA", "transB", "transBatchA", "transBatchB"), flags, strict=True))
        check("FusedMatMul", [normal(3, 3, 3, 3), normal(3, 3, 3, 3, seed=1)], dtype=dtype, alpha=0.5, **settings)
    check("FusedMatMul", [normal(4), normal(5, 4)], dtype=dtype, transA=1, transB=1)
    check("TransposeMatMul", [normal(2, 4, 3), normal(4, 5)], dtype=dtype, transA=1)
    operands = [normal(3, 4), normal(5, 4), normal(5)]
    for name, numbers in {
        **{name: {} for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")},
        **{name: {"activation_alpha": 0.3} for name in ("LeakyRelu", "Elu", "ThresholdedRelu")},
        **{
            name: {"activation_alpha": 0.3, "activation_beta": 0.6}
            for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")
        },
        "Selu": {"activation_alpha": 0.3, "activation_gamma": 1.5},
    }.items():
        check("FusedGemm", operands, dtype=dtype, transB=1, alpha=0.5, beta=2.0, activation=name, **numbers)
    layer = [normal(1, 2, 5, 5), normal(3, 2, 3, 3), normal(3)]
    check("FusedConv", [*layer, normal(1, 3, 5, 5)], dtype=dtype, pads=[1] * 4, activation="Relu")
    check("FusedConv", layer, dtype=dtype, activation="Clip", activation_params=[0.0, 2.0])


def n_bits(bits, block, depth, zeros=None, columns=6):
    blocks = -(-depth // block)
    given = {
        None: None,
        "packed": integers(np.uint8, columns, -(-blocks * bits // 8)),
        "float": normal(columns, blocks) + 2 ** (bits - 1),
    }[zeros]
    weight = [integers(np.uint8, columns, blocks, block * bits // 8), scales(columns, blocks) * 4 / 2**bits, given]
    return weight, {"K": depth, "N": columns, "bits": bits, "block_size": block}


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("block", "depth"), [(16, 48), (32, 70), (128, 256)])
def test_matmul_n_bits(bits, block, depth):
    for zeros, dtype in [(None, np.float32), ("packed", np.float32), ("packed", np.float16)]:
        weight, settings = n_bits(bits, block, depth, zeros)
        check("MatMulNBits", [normal(2, 3, depth), *weight, None, normal(6)], dtype=dtype, **settings)


@pytest.mark.parametrize("level", [0, 2])
def test_matmul_n_bits_rounds_only_at_accuracy_level_4(level):
    for zeros, accuracy in [(None, 4), ("packed", 4), ("float", 4), ("float", 0), (None, 1)]:
        weight, settings = n_bits(4, 32, 96, zeros)
        check("MatMulNBits", [100 * normal(3, 96), *weight], level=level, accuracy_level=accuracy, **settings)
    for bits, block, depth in [(8, 16, 48), (8, 64, 100), (4, 128, 200), (2, 64, 128), (2, 16, 64)][: 5 - 2 * level]:
        weight, settings = n_bits(bits, block, depth, "packed")
        check("MatMulNBits", [100 * normal(3, depth), *weight], level=level, accuracy_level=4, **settings)


def test_matmul_n_bits_of_a_vector_with_flat_scales_and_of_no_weight():
    (codes, factors, zeros), settings = n_bits(4, 16, 48, "packed")
    check("MatMulNBits", [normal(48), codes, factors.ravel(), zeros.ravel()], **settings)
    check("MatMulNBits", [normal(2, 48), codes[:0], factors[:0], None, None, normal(6)], **settings)


def gather_case(data, indices, factors, zeros, dtype, **settings):
    """The indices are fed, and the data is a weight."""
    proto, feed = case("GatherBlockQuantized", [indices, data, factors, zeros], dtype=dtype, **settings)
    proto.graph.node[0].input[:2] = ["x1", "x0"]
    assert_matches(run(imported(proto), feed, 0), session(proto).run(None, feed))


@FLOATS
def test_gather_block_quantized(dtype):
    indices = np.int64([[0, 4, -1], [2, -5, 99]])
    for bits, with_zeros in itertools.product((2, 4, 8), (False, True)):
        zeros = integers(np.uint8, 5, -(-3 * bits // 8)) if with_zeros else None
        gather_case(integers(np.uint8, 5, 6 * bits), indices, scales(5, 3), zeros, dtype, bits=bits, block_size=16)
    for kind, gathered, quantised in itertools.product((int4, uint4), (0, 1), (0, 1)):
        shape = (2, 35) if quantised == 0 else (19, 3)
        axes = {"gather_axis": gathered, "quantize_axis": quantised, "block_size": 16}
        for zeros in (None, integers(kind, *shape)):
            gather_case(integers(kind, 19, 35), np.int32([[0, 18], [-2, 99]]), scales(*shape), zeros, dtype, **axes)


@pytest.mark.parametrize(("x_dtype", "dtype"), PAIRS)
@pytest.mark.parametrize("columns", [(), (12,)])
def test_integer_products(x_dtype, dtype, columns):
    x, w, factor, zero = integers(x_dtype, 2, 9, 20), weights(dtype, 20, 12), scales(*columns), weights(dtype, *columns)
    x_scale, x_zero, zero = scales(), middle(x_dtype, 9), np.asarray(zero)
    if x_dtype == np.uint8:
        check("DynamicQuantizeMatMul", [normal(2, 3, 20), w, factor])
        check("DynamicQuantizeMatMul", [normal(2, 3, 20), w, factor, zero, normal(12)], level=2)
    check("MatMulIntegerToFloat", [x, w, x_scale, factor])
    check("MatMulIntegerToFloat", [x, w, x_scale, factor, x_zero, zero, normal(12)])
    bias, output = integers(np.int32, 12, low=-999, high=999), [np.float32(0.3), middle(x_dtype, -5)]
    check("QGemm", [x[0], x_scale, x_zero, w, factor, zero], alpha=0.5)
    check("QGemm", [x[0].T, x_scale, x_zero, w.T, factor, zero, bias, *output], transA=1, transB=1)


@BYTES
def test_quantised_attention(dtype):
    layer = [integers(np.uint8, 2, 5, 8), weights(dtype, 8, 24), normal(24), scales()]
    check("QAttention", [*layer, scales() / 2], num_heads=2, unidirectional=1)
    zeros = [middle(np.uint8, 9), weights(dtype, 24)]
    check("QAttention", [*layer, scales(24) / 2, np.int32([5, 3]), *zeros], num_heads=2)
    check("QAttention", [*layer, scales(24) / 2, None, *zeros, normal(2, 2, 2, 3, 4)], 2, num_heads=2, unidirectional=1)


@pytest.mark.parametrize("segmented", [False, True])
def test_quantised_embedding_norm(segmented):
    ids, segments = (integers(np.int32, 2, 5, low=0, high=high) for high in (10, 1))
    tables = [integers(np.uint8, *shape, seed=i) for i, shape in enumerate([(11, 8), (7, 8), (2, 8), (8,), (8,)])]
    parameters = [*scales(5), *integers(np.uint8, 5)]
    inputs = [ids, segments, *tables, np.int32([[1, 1, 1, 0, 0], [1] * 5]), *parameters]
    given = [x if segmented or i not in (1, 4, 10, 15) else None for i, x in enumerate(inputs)]
    check("QEmbedLayerNormalization", given, 2, epsilon=1e-5)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@BYTES
def test_dynamic_quantize_lstm(direction, dtype):
    count = 1 + (direction == "bidirectional")
    for shape, level in (((count,), 0), ((count, 16), 2 * (count == 2))):
        zero = np.full(shape, middle(dtype))
        layer = [normal(5, 3, 6), weights(dtype, count, 6, 16), weights(dtype, count, 4, 16), normal(count, 32)]
        state = [None, normal(count, 3, 4), normal(count, 3, 4, seed=1), normal(count, 12)]
        parameters = [scales(*shape) / 4, zero, scales(*shape, seed=1) / 4, zero]
        check("DynamicQuantizeLSTM", layer + state + parameters, 3, level=level, direction=direction, hidden_size=4)


@BYTES
def test_qlinear_ops(dtype):
    x = [integers(dtype, 2, 8, 9, 6), np.float32(0.0213), middle(dtype, 7)]
    y = [integers(dtype, 2, 8, 9, 6, seed=1), np.float32(0.0171), middle(dtype, -20)]
    out, fine = [np.float32(0.0307), middle(dtype, 3)], [np.float32(1 / 256), middle(dtype, -128)]
    for op in ("QLinearAdd", "QLinearMul"):
        check(op, [*x, *y, *out], level=2)
        check(op, [*x, y[0][0, 0, 0], *y[1:], *out])
    check("QLinearSigmoid", [*x, *fine])
    check("QLinearLeakyRelu", [*x, *out], alpha=0.2)
    check("QLinearSoftmax", [*x, *fine], opset=13, axis=1)
    check("QLinearSoftmax", [*x, *fine], opset=11, axis=2)
    for last in (0, 1):
        check("QLinearGlobalAveragePool", [*x, *out], channels_last=last)
        check("QLinearAveragePool", [*x, *out], channels_last=last, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 1])
    check("QLinearWhere", [normal(9, 6) > 0, *x, *y, *out])
    check("QLinearConcat", [np.asarray(x[1]), x[2], *x, *y], axis=1)
    filters = [weights(np.int8, 4, 6, 3, 3), scales(4) / 9, np.zeros(4, np.int8)]
    check("QLinearConv", [*x, *filters, *out], channels_last=1, pads=[1] * 4)
    check("QuantizeLinear", [normal(9, 6), *out])
    check("DequantizeLinear", [x[0], scales(8), integers(dtype, 8)], axis=1)


def test_qlinear_mean_which_onnxruntime_has_no_kernel_for():
    x = integers(np.uint8, 4, 5, 7)
    proto, feed = case("QLinearReduceMean", [x, np.float32(1), np.uint8(9), np.float32(2)], axes=[1], keepdims=0)
    assert_matches(run(imported(proto), feed, 0), [np.round((x - 9.0).mean(1) / 2).astype(np.uint8)])


@pytest.mark.parametrize(
    ("more", "changes", "message"),
    [
        ([np.zeros(48, np.int32)], {}, "the input 'g_idx' is not supported"),
        ([], {"weight_prepacked": 1}, "'weight_prepacked' is not supported"),
        ([], {"bits": 3}, "bits is 3"),
        ([], {"block_size": 0}, "a block of 0 codes"),
        ([], {"N": 7}, "cannot reshape"),
        ([], {"mystery": 1}, "the attribute 'mystery' is not supported"),
    ],
)
def test_the_rest_is_refused_by_name(more, changes, message):
    weight, settings = n_bits(4, 16, 48)
    with pytest.raises(pir.PirError, match=f"MatMulNBits.*{message}"):
        imported(case("MatMulNBits", [normal(2, 48), *weight, *more], **settings | changes)[0])


def test_other_ops_of_the_domain_are_refused_by_name():
    with pytest.raises(pir.PirError, match="com.microsoft.BeamSearch"):
        imported(case("BeamSearch", [normal(2)])[0])
    with pytest.raises(pir.PirError, match="the activation is 'Gelu'"):
        imported(case("FusedGemm", [normal(2, 2), normal(2, 2)], activation="Gelu")[0])
