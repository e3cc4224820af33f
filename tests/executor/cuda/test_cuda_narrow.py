"""CUDA's kernels for narrow weights, against the reference kernels on the host."""

import ml_dtypes
import numpy as np
import pytest
from cuda_support import F32, emulated, gpu, normal, program_of  # noqa: F401
from support import assert_matches, checked, run

from pir.dialects.quantised import BlockMatMulOp, IntegerConvOp, IntegerMatMulOp
from pir.executor.cuda import matmul, windows

# ruff: noqa: F811


def whole(dtype, *shape):
    info = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(info.min, info.max + 1, shape).astype(dtype)


@pytest.fixture(params=["direct", "in pieces"])
def route(request, monkeypatch):
    """Small operands take the route of large ones, and then in several pieces."""
    if request.param == "in pieces":
        monkeypatch.setattr(matmul, "SMALL_PRODUCT", 0)
        monkeypatch.setattr(windows, "SMALL_PRODUCT", 0)
        monkeypatch.setattr(matmul, "MOST_DECODED", 0)
        monkeypatch.setattr(matmul, "LEAST_COLUMNS", 8)
    return request.param


def agrees(gpu, route, function, inputs, **tolerance):
    program, before = program_of(function, inputs, dynamic=True), getattr(gpu, "gemms", None)
    assert_matches(run(program, inputs, 2, "cuda"), run(program, inputs, 0), **tolerance)
    assert before is None or (gpu.gemms > before) == (route == "in pieces")


def test_integer_sums_are_exact(gpu, route):
    deep = np.full((1501, 9), -127, np.int8)  # these sums are odd, and past what float32 holds

    def products(b, x, long, image):
        settings = {"pads": [1, 0, 1, 2], "strides": [2, 1], "groups": 2}
        features = b.emit(IntegerConvOp, image, whole(np.uint8, 10, 2, 3, 3), **settings)
        return b.emit(IntegerMatMulOp, x, whole(np.int8, 30, 19)) + 1, b.emit(IntegerMatMulOp, long, deep), features

    inputs = {"x": whole(np.uint8, 2, 6, 30), "long": np.full((6, 1501), 255, np.uint8)}
    agrees(gpu, route, products, inputs | {"image": whole(np.int8, 2, 4, 5, 6)})


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.int8])
def test_narrow_weights_are_widened_as_they_are_read(gpu, route, dtype):
    matrix, filters = (9 * normal(500, 19)).astype(dtype), (9 * normal(300, 4, 9)).astype(dtype)

    def products(b, x, image):
        return x @ b.constant(matrix).astype(F32), b.conv(image, b.constant(filters).astype(F32), pads=1)

    agrees(gpu, route, products, {"x": normal(6, 500), "image": normal(1, 4, 16)}, atol=1e-3)


@pytest.mark.parametrize(
    ("bits", "dtype", "rounded", "zeros"),
    [(4, np.uint8, True, np.uint8(8)), (2, np.uint8, False, normal(19, 3)), (8, np.int8, False, whole(np.int8, 19, 3))],
)
def test_blocks(gpu, route, bits, dtype, rounded, zeros):
    codes, scales = whole(dtype, 3, 2 * bits, 19), (normal(19, 3) / 9).astype(np.float16)

    def product(b, x):
        weight = b.constant(codes).transpose(2, 0, 1), scales, zeros
        return b.relu(b.emit(BlockMatMulOp, x.mT, *weight, bits=bits, rounded=rounded))

    x = normal(2, 45, 6)
    x[0, :16, 0] = 0
    agrees(gpu, route, product, {"x": x})


def test_one_row_takes_no_memory_for_the_weight(gpu):
    half, codes, x = normal(512, 512, dtype=np.float16), whole(np.uint8, 512, 16, 16), normal(1, 512)

    def layers(b, x):
        hidden = x @ b.constant(half).astype(F32)
        return b.emit(BlockMatMulOp, hidden, codes, normal(512, 16) / 999, np.uint8(8))

    program = program_of(layers, {"x": x})
    exe = checked(program, 2, "cuda")
    assert_matches(exe.run({"x": x}), run(program, {"x": x}, 0))
    stats = exe.memory_stats()
    assert stats.peak_bytes < codes.nbytes // 8
    assert stats.weight_bytes < 2.2 * (half.nbytes + codes.nbytes)  # once on the host, and once on the GPU
