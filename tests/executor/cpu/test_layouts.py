"""Images stay channels-last from one convolution to the next, whether or not their sizes are static."""

import numpy as np
import pytest
from support import assert_matches, checked, run

import pir
from pir.dialects.conv import ConvOp, ConvTransposeOp
from pir.dialects.internal import FusedOp
from pir.dialects.pool import MaxPoolOp
from pir.executor.compile.cpu.kernels import loops
from pir.executor.compile.cpu.products import strips
from pir.executor.executable import parts_of

RNG = np.random.default_rng(0)


def conv(b, x, channels, size=3, stride=1):
    w = b.constant(RNG.standard_normal((channels, x.shape[1], size, size)).astype("float32") / 8)
    return b.emit(ConvOp, x, w, pads=(size // 2,) * 4, strides=(stride, stride))


@pytest.mark.parametrize("sizes", [[1, 3, 12, 10], [None, 3, None, None]])
def test_no_kernel_of_a_small_u_net_reads_or_writes_one_element_at_a_time(sizes, monkeypatch):
    b = pir.Builder()
    x = conv(b, b.input("x", "float32", sizes), 16)
    y = b.emit(MaxPoolOp, b.concat([x, conv(b, x, 16)], 1), kernel=(2, 2), strides=(2, 2))
    for axis in (3, 2):
        y = b.gather(y, [b.arange(b.dim(x, axis)) // 2], axis)
    program = b.build(conv(b, y + conv(b, x, 32, 1), 16).sum([2, 3]))

    scattered, usual = [], loops.Stream.load

    def load(stream, i=0, lanes=1):
        step = stream.strides[-1] if stream.in_memory and stream.strides and lanes > 1 else 0
        scattered.extend([step] * (not isinstance(step, int) or step > 1))
        return usual(stream, i, lanes)

    monkeypatch.setattr(loops.Stream, "load", load)
    inputs = {"x": RNG.standard_normal((1, 3, 12, 10)).astype("float32")}
    assert_matches(checked(program, threads=1).run(inputs), run(program, inputs, 0), rtol=1e-3, atol=1e-3)
    assert not scattered


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("picks", [(), (5,), (2, 3)])
def test_a_gather_from_any_layout(axis, picks):
    b = pir.Builder()
    x, index = b.input("x", "float32", [None, 4, None, 6]), b.input("index", "int64", picks)
    program = b.build(b.gather(x.transpose(0, 3, 1, 2), [index], axis).sum(0))
    data, at = RNG.standard_normal((3, 4, 5, 6)).astype("float32"), RNG.integers(-3, 3, picks)
    expected = data.transpose(0, 3, 1, 2).take(at, axis).sum(0)
    assert_matches(checked(program, threads=1).run({"x": data, "index": at}), [expected])


def test_a_residual_block_of_dynamic_size_is_one_kernel_for_each_convolution_with_one_result():
    b = pir.Builder()
    first = conv(b, b.input("x", "float32", [None, 3, None, None]), 8, stride=2)
    x = b.relu(first)
    program = b.build(x + conv(b, x, 8), b.dim(first, 2))
    exe, inputs = checked(program, threads=1), {"x": RNG.standard_normal((2, 3, 9, 7)).astype("float32")}
    assert_matches(exe.run(inputs), run(program, inputs, 0))
    kernels = [item.op for item in parts_of(exe)[0].compilation.plan.body.instructions[0].code.walk()]
    assert [len(op.results) for op in kernels if isinstance(op, FusedOp)] == [1, 1]
    assert not any(op.name == "pir.add" for op in kernels)


WINDOWS = [
    ([70], [7], {"pads": (3, 3)}),
    ([131], [3], {"pads": (9, 0), "dilations": (5,)}),
    ([40], [2], {"pads": (7, 8), "strides": (3,)}),
    ([33, 9], [3, 3], {"pads": (1, 1, 1, 1)}),
    ([41, 6], [4, 2], {"pads": (0, 2, 1, 0), "strides": (2, 2)}),
    ([19, 3, 4], [1, 2, 3], {"pads": (1, 0, 1, 2, 1, 1), "strides": (1, 2, 1)}),
]


@pytest.mark.parametrize("sizes, kernel, settings", WINDOWS)
@pytest.mark.parametrize("dynamic, dtype, channels", [(False, "float32", 1), (True, "float64", 2)])
def test_thin_convolutions_and_strips(sizes, kernel, settings, dynamic, dtype, channels, monkeypatch):
    """To few or many channels, and back again, with an epilogue that reads another image."""
    monkeypatch.setattr(strips, "STRIP_BYTES", 300)
    monkeypatch.setattr(strips, "OVERLAPS", 1)
    b, ones = pir.Builder(), [1] * len(sizes)

    def weight(*shape):
        return b.constant((RNG.standard_normal(shape) / 8).astype(dtype))

    x = b.input("x", dtype, [None, 2, *[None] * len(sizes)] if dynamic else [2, 2, *sizes])
    deep = b.emit(ConvOp, x, weight(21, 2, *ones))
    other = b.emit(ConvOp, deep, weight(21, 21, *kernel), **settings)
    y = b.tanh(b.emit(ConvOp, deep, weight(channels, 21, *kernel), **settings) + other[:, :channels])
    back = b.emit(ConvTransposeOp, other, weight(21, channels, *kernel), *b.dims(x)[2:], **settings)
    program, inputs = b.build(y * y.sum(), back.sum(0)), {"x": RNG.standard_normal((2, 2, *sizes)).astype(dtype)}
    assert_matches(checked(program, threads=1).run(inputs), run(program, inputs, 0))


def test_a_large_image_is_not_padded_whole():
    b = pir.Builder()
    exe = checked(b.build(conv(b, b.input("x", "float32", [1, 32, None, None]), 8)), threads=1)
    (y,) = exe.run({"x": (x := np.ones((1, 32, 400, 200), "float32"))})
    assert (y[:, :, 1:-1] == y[:, :, 1:2]).all() and exe.memory_stats().peak_bytes < y.nbytes + x.nbytes // 8


@pytest.mark.parametrize("dtype", ["int8", "float32", "float64"])
def test_large_transposes_and_fills_enter_and_leave_whole(dtype):
    x = np.random.default_rng(0).integers(-99, 99, (37, 531)).astype(dtype)
    turned, summed, filled = pir.jit(lambda x, y: (x.T, (x + y).sum(0), np.full(x.size, x[1, 2])))(
        x, np.asfortranarray(x)
    )
    np.testing.assert_array_equal(turned, x.T)
    np.testing.assert_array_equal(summed, (x + x).sum(0))
    np.testing.assert_array_equal(filled, np.full(x.size, x[1, 2]))
