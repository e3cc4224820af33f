"""Corners where ONNX Runtime departs from the standard, or where that is silent. docs/importing.md lists who wins."""

import itertools

import numpy as np
import pytest
from onnx_support import assert_as_onnxruntime, imported, model, normal, single
from support import assert_matches, run

import pir

f32 = np.float32


def ramp(*shape):
    return np.arange(1, 1 + np.prod(shape), dtype=f32).reshape(shape)


IMAGE, SPECIAL = ramp(1, 1, 4, 5), f32([-np.inf, -1, np.nan, 1, np.inf])
FOLLOWED = {
    "resize_10_down": ("Resize", [IMAGE, f32([1, 1, 0.6, 0.6])], {"opset": 10}),
    "resize_10_up_and_down": ("Resize", [IMAGE, f32([1, 1, 1.5, 0.4])], {"opset": 10}),
    "resize_keeps_linear": ("Resize", [IMAGE, None, f32([1, 1, 1.1, 1.1])], {"mode": "linear"}),
    "resize_keeps_cubic": ("Resize", [IMAGE, None, f32([1, 1, 1, 1.1])], {"mode": "cubic"}),
    "resize_keeps_one_axis": ("Resize", [IMAGE, None, f32([1, 1, 1.1, 1.5])], {"mode": "linear"}),
    "upsample_keeps": ("Upsample", [IMAGE, f32([1, 1, 1.1, 1.1])], {"opset": 9}),
    "resize_unscaled_axes": (
        "Resize",
        [IMAGE, None, None, [1, 1, 4, 7]],
        {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "ceil"},
    ),
    "empty_boxes": ("RoiAlign", [IMAGE, f32([[3, 1, 3, 3], [3, 3, 1, 1], [0, 0, 3, 2]]), [0, 0, 0]], {}),
    "empty_box_max": ("RoiAlign", [IMAGE, f32([[1, 2, 3, 2]]), [0]], {"mode": "max"}),
    "empty_box_sampled": ("RoiAlign", [IMAGE, f32([[1, 2, 3, 2]]), [0]], {"sampling_ratio": 2}),
    "backwards_to_int64_max": ("Slice", [ramp(5), [-1], [2**63 - 1], [0], [-1]], {}),
    "backwards_to_int32_max": ("Slice", [ramp(5), [3], [2**31 - 1], [0], [-2]], {}),
    "backwards_to_a_large_end": ("Slice", [ramp(5), [3], [2**31], [0], [-1]], {}),
    "squeeze_no_axes": ("Squeeze", [ramp(2, 1, 3), np.int64([])], {}),
    "squeeze_an_axis_twice": ("Squeeze", [ramp(2, 1, 3), [1, -2]], {}),
    "clip_7": ("Clip", [SPECIAL], {"opset": 7, "min": 0.0}),
    "clip_no_low": ("Clip", [SPECIAL.astype(np.float64), None, 0.0], {}),
    "clip_float16": ("Clip", [SPECIAL.astype(np.float16)], {}),
    "odd_exponent_float16": ("Pow", [np.float16([-1]), [2049]], {}),
    "odd_exponent_float32": ("Pow", [f32([-1]), [2**24 + 1]], {}),
    "odd_float64_exponent": ("Pow", [f32([-1]), [2.0**24 + 1]], {}),
    "mean_of_nothing": ("ReduceMean", [ramp(2, 0), [1]], {}),
    "long_condition": ("Compress", [ramp(3), [True, False, True, True]], {}),
    "nonzero_scalar": ("NonZero", [np.array(3, f32)], {}),
    "norm_per_position": ("BatchNormalization", [ramp(2, 2, 2), *[ramp(2, 2)] * 4], {"opset": 7, "spatial": 0}),
    "mean_variance_far_from_0": ("MeanVarianceNormalization", [ramp(2, 1, 2, 2) + 3000], {}),
    "grid_of_one_image": ("AffineGrid", [ramp(1, 2, 3), [1, 3, 4, 2]], {}),
    "grid_of_one_row": ("AffineGrid", [ramp(2, 3, 4), [2, 1, 2, 1, 3]], {"align_corners": 1}),
    "constant_empty_part": ("Concat", [ramp(2, 3), ramp(5, 0)], {"axis": 1}),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_as_onnxruntime(name, device):
    op, inputs, settings = FOLLOWED[name]
    assert_as_onnxruntime(*single(op, inputs, **settings), device=device)


def test_a_slice_backwards_with_bounds_from_the_run():
    proto = model("g(float[N] x, int64[1] e, int64[1] s) => (y) {y = Slice(x, start, e, axes, s)}", start=[2], axes=[0])
    assert_as_onnxruntime(proto, *({"x": ramp(5), "e": np.array([2**63 - 1]), "s": np.array([s])} for s in (1, -1)))


@pytest.mark.parametrize(
    ("op", "settings"),
    [("MaxPool", {}), ("LpPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})],
)
def test_pools_at_the_end_of_their_input(op, settings, level, device):
    """A window may be larger than the input, and VALID heeds `ceil_mode`."""
    for more in ({"auto_pad": "VALID", "ceil_mode": 1}, {"pads": [1, 0]}):
        proto, _ = single(op, [ramp(1, 1, 1)], kernel_shape=[5], strides=[2], **settings, **more)
        assert_as_onnxruntime(proto, *({"x0": ramp(1, 2, n)} for n in range(2, 9)), level=level, device=device)
    with pytest.raises(pir.PirError, match="does not fit"):
        run(imported(single(op, [ramp(1, 1, 1)], kernel_shape=[5], **settings)[0]), {"x0": ramp(1, 1, 2)}, level)


@pytest.mark.parametrize("padding", ["SAME_UPPER", "SAME_LOWER"])
def test_a_transposed_window_smaller_than_its_stride(padding):
    for taps, stride, extra in itertools.product((1, 2, 3), (2, 4), (0, 1)):
        settings = {"auto_pad": padding, "strides": [stride], "output_padding": [extra]}
        assert_as_onnxruntime(*single("ConvTranspose", [ramp(1, 1, 3), ramp(1, 1, taps)], **settings))


@pytest.mark.parametrize(("op", "gates", "outputs"), [("RNN", 1, 2), ("GRU", 3, 2), ("LSTM", 4, 3)])
def test_a_sequence_of_length_0_ends_in_zeros(op, gates, outputs):
    layer = [normal(2, gates * 3, 1), normal(2, gates * 3, 3), None]
    states, settings = [normal(2, 2, 3)] * (outputs - 1), {"hidden_size": 3, "direction": "bidirectional"}
    assert_as_onnxruntime(*single(op, [normal(3, 2, 1), *layer, np.int32([0, 2]), *states], outputs, **settings))
    proto, feed = single(op, [normal(0, 2, 1), *layer, None, *states], outputs, **settings)
    assert_matches(run(imported(proto), feed, 0)[1:], list(map(np.zeros_like, states)))


def test_a_loop_body_may_take_its_counter_and_condition_at_either_rank():
    text = """g(int64 n, bool{1} c) => (counts, flags) {{
        counts, flags = Loop(n, c) <body = b(int64{0} i, bool{1} go) => (bool{1} more, int64{0} k, bool{1} f) {{
            more = Identity(go)   k = Identity(i)   f = Identity(go)
        }}>
    }}"""
    for ranks in itertools.product(("", "[1]"), repeat=2):
        assert_as_onnxruntime(
            model(text.format(*ranks)), {"n": np.array(2), "c": np.array([True] if ranks[1] else True)}
        )


def test_an_empty_part_of_a_concat_may_have_any_sizes(level, device):
    proto = model("g(float[A,B] x, float[C,D] z, float[E,F] w) => (y) {r = Relu(z)   y = Concat<axis=1>(x, r, w)}")
    full, empty = ramp(2, 3), [ramp(0, 0), ramp(7, 0)]
    feeds = [(full, *empty), (*empty, full), (full, empty[0], full), (full,) * 3, (*empty, empty[1])]
    assert_as_onnxruntime(proto, *(dict(zip("xzw", feed, strict=True)) for feed in feeds), level=level, device=device)
    for other in (ramp(3, 2), ramp(0, 5)):
        with pytest.raises(pir.PirError, match="cannot join"):
            run(imported(proto), {"x": full, "z": other, "w": full}, level, device)


def test_what_a_loop_leaves_or_starts_empty_joins_anything(level):
    text = """g(int64 n, float[B,3] x, float[K,B,3] tail) => (y, z) {
        grown, rows = Loop(n, "", nothing) <body = b(int64 i, bool c, float[P,Q] v) => (c, w, float[B,3] row) {
            w = Concat<axis=0>(v, x)   row = Neg(x)
        }>
        y = Concat<axis=0>(rows, tail)   z = Concat<axis=0>(x, grown)
    }"""
    program, x, tail = imported(model(text, nothing=ramp(0, 0))), ramp(2, 3), ramp(1, 2, 3)
    for n in (0, 2):
        expected = [np.concatenate([-x[None]] * n + [tail]), np.concatenate([x] * (n + 1))]
        assert_matches(run(program, {"n": n, "x": x, "tail": tail}, level), expected)


KEPT = {
    "same_with_dilations": (
        "MaxPool",
        [ramp(1, 1, 4)],
        {"kernel_shape": [2], "dilations": [2], "auto_pad": "SAME_UPPER"},
        f32([[[2, 3, 4, 3]]]),
    ),
    "same_below_the_stride": (
        "AveragePool",
        [ramp(1, 1, 6)],
        {"kernel_shape": [1], "strides": [3], "auto_pad": "SAME_UPPER"},
        f32([[[1, 4]]]),
    ),
    "crop_to_the_same_size": (
        "Resize",
        [ramp(3), f32([0, 0.5]), None, [3]],
        {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"},
        f32([1, 1.5, 2]),
    ),
    "large_integer_power": ("Pow", [np.int64([3]), [39]], {}, np.int64([3**39])),
    "nan_is_the_largest": ("ArgMax", [SPECIAL], {}, np.int64([2])),
    "no_variance": ("MeanVarianceNormalization", [np.ones((1, 1, 1, 2), f32)], {}, np.zeros((1, 1, 1, 2), f32)),
}


@pytest.mark.parametrize("name", KEPT)
def test_as_the_standard(name):
    op, inputs, settings, expected = KEPT[name]
    proto, feed = single(op, inputs, **settings)
    assert_matches(run(imported(proto), feed, 0), [expected])
