"""Single ops at their edges. Numbers that are written out are those of Paddle 3.3.1 on the CPU."""

import itertools

import numpy as np
import pytest
from paddle_support import VECTOR, Export, tensor
from support import assert_matches, checked, to_host

import pir

NAN, INF = np.nan, np.inf
F16, F32, I32, I64 = np.float16, np.float32, np.int32, np.int64
pytestmark = pytest.mark.parametrize("level", [0, 2])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def op(tmp_path, level, device):
    """Runs one op. An operand is an array, which gets dynamic sizes; a list of constant integers; or None."""

    def run(name, /, *operands, results=None, static=False, **attributes):
        e = Export()

        def operand(i, x):
            if x is None or isinstance(x, list):
                return 0 if x is None else e.ints(*x)
            return e.input(f"x{i}", x, None if static else [-1] * x.ndim)

        ids = list(itertools.starmap(operand, enumerate(operands)))
        declared = tensor([], next(iter(e.feeds.values())).dtype)
        e.fetch(*e.op(name, *ids, gives=[declared] * (results or 1), **attributes))
        outputs = to_host(checked(pir.load(e.save(tmp_path)), level, device).run(e.feeds))
        return outputs if results else outputs[0]

    return run


def test_shrinking_at_the_threshold(op):
    x = F32([-1, -0.5, 0.25, 0.5, 1, NAN])
    assert_matches(op("hardshrink", x, threshold=0.5), F32([-1, -0.5, 0, 0.5, 1, NAN]))
    assert_matches(op("softshrink", x, threshold=0.5), F32([-0.5, 0, 0, 0, 0.5, NAN]))
    assert_matches(op("thresholded_relu", x, threshold=0.5, value=3.0), F32([3, 3, 3, 3, 1, NAN]))


@pytest.mark.parametrize(
    ("mode", "widths", "expected"),
    [
        ("reflect", [-2, 3], [3, 4, 5, 4, 3, 2]),
        ("reflect", [-6, 4], [3, 2, 1]),
        ("circular", [-2, 3], [3, 4, 5, 1, 2, 3]),
        ("circular", [2, -6], [4]),
        ("replicate", [-5, 3], [5, 5, 5]),
        ("constant", [-6, 3], [0, 0]),
    ],
)
def test_pad3d_pads_before_it_crops(op, mode, widths, expected):
    x = F32([1, 2, 3, 4, 5]).reshape(1, 1, 1, 1, 5)
    assert op("pad3d", x, [*widths, 0, 0, 0, 0], mode=mode, static=True).ravel().tolist() == expected
    last = op("pad3d", x.swapaxes(1, 4), I32([0, 0, 0, 0, *widths]), mode=mode, data_format="NDHWC", static=True)
    assert last.ravel().tolist() == expected


def test_integer_powers_and_rounding(op):
    x = I64([-7, -1, 0, 1, 15])
    assert_matches(op("pow", x, y=2.7), x * x)
    assert_matches(op("pow", I32(x), y=0.5), np.ones(5, I32))
    assert_matches(op("elementwise_pow", x, I64([[-1], [-2], [3]])), I64([[0, -1, 0, 1, 0], [0, 1, 0, 1, 0], x**3]))
    assert_matches(op("round", x, decimals=-1), x)


def test_an_integer_mean_of_puts_floors(op):
    x, places, values = I64([[-1, 5, 2**60]]), I64([[0, 0, 2]]), I64([[-3, -4, 2**60 + 3]])
    assert_matches(op("put_along_axis", x, places, values, axis=1, reduce="mean"), I64([[-3, 5, 2**60 + 1]]))
    others = op("put_along_axis", x, places, values, axis=1, reduce="mean", include_self=False)
    assert_matches(others, I64([[-4, 5, 2**60 + 3]]))


@pytest.mark.parametrize(("name", "shape"), [("addmm", (2, 2)), ("baddbmm", (1, 2, 2))])
def test_a_term_whose_factor_is_zero_is_not_read(op, name, shape):
    ones, nans = np.ones(shape, F32), np.full(shape, NAN, F32)
    assert_matches(op(name, nans, ones, ones, beta=0.0, alpha=2.0), ones * 4)
    assert_matches(op(name, ones[..., :1], nans, ones, beta=3.0, alpha=0.0), ones * 3)


ROWS = F32([[1, NAN, 3, 4, NAN, 0], [7, 2, 3, 1, 0, 5], [NAN] * 6])


def test_running_extremes_take_the_later_of_equals(op):
    x = F32([[1, NAN, 3, 3, NAN, 0], [2, 2, 1, 1, 3, 3]])
    values = F32([[1, NAN, NAN, NAN, NAN, NAN], [2, 2, 2, 2, 3, 3]])
    assert_matches(op("cummax", x, results=2), [values, I64([[0, 1, 1, 1, 4, 4], [0, 1, 1, 1, 4, 5]])])
    lowest = op("cummin", I64(x[1:].T), axis=0, dtype="int32", results=2)
    assert_matches(lowest, [I64([[2, 2, 1, 1, 1, 1]]).T, I32([[0, 1, 2, 3, 3, 3]]).T])
    assert_matches(op("cummax", x[:, :0], results=2), [x[:, :0], I64(x[:, :0])])


def test_medians(op):
    def both(name, x, axes, **attributes):
        return op(name, x, axes, results=2, **{"keepdim": False} | attributes)

    assert_matches(both("median", ROWS, [1], mode="min"), [F32([NAN, 2, NAN]), I64([1, 1, 0])])
    assert_matches(both("nanmedian", ROWS, [-1]), [F32([2, 2.5, NAN]), I64([[0, 2], [1, 2], [-1, -1]])])
    assert_matches(both("median", I64([[-7], [-2]]), [], keepdim=True), [I64([[-4]]), I64([[[0, 1]]])])
    assert_matches(both("median", ROWS[:, :0], [1])[0], F32([NAN] * 3))
    x = np.random.default_rng(0).standard_normal((3, 4, 5))
    assert_matches(both("nanmedian", x, [2, 0], keepdim=True)[0], np.median(x, (0, 2), keepdims=True))


def test_unique_consecutive(op):
    flat = op("unique_consecutive", F32([[1, 1, NAN], [NAN, 2, 2]]), dtype="int32", results=3)
    assert_matches(flat, [F32([1, NAN, NAN, 2]), I32([0, 0, 1, 2, 3, 3]), I32([2, 1, 1, 2])])
    columns = op("unique_consecutive", I64([[1, 1, 1, 1], [2, 2, 3, 2]]), axis=[-1], results=3)
    assert_matches(columns, [I64([[1, 1, 1], [2, 3, 2]]), I64([0, 0, 1, 2]), I64([2, 1, 1])])
    assert_matches(op("unique_consecutive", I64([]), results=3), [I64([])] * 3)


def test_inverse(op, rng):
    x = rng.standard_normal((2, 3, 5, 5))
    x[..., 0, 0] = 0
    assert_matches(op("inverse", x), np.linalg.inv(x), 1e-9, 1e-12)
    assert_matches(op("inverse", F32([[0, 2], [4, 0]]), static=True), F32([[0, 0.25], [0.5, 0]]))
    with pytest.raises(pir.PirError, match="inverse#2.*singular"):
        op("inverse", F32([[[1, 0], [0, 1]], [[0.3, 0.7], [0.3, 0.7]]]))


def test_cross_entropy(op, rng):
    def both(*operands, **attributes):
        return op("cross_entropy_with_softmax", *operands, results=2, **attributes)

    x, label = F32(rng.standard_normal((2, 3, 2))), I32([[[0, 1]], [[2, 0]]])
    p = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    loss = -np.log(np.take_along_axis(p, label, 1))
    assert_matches(both(x, label, axis=1, ignore_index=2), [p, loss * (label != 2)])
    assert_matches(both(p, label, axis=-2, use_softmax=False), [p, loss])
    masked = both(F32([[0, -200, -30], [0, -INF, 1]]), F32([[0.5, 0.5, 0], [1, 0, 0]]), soft_label=True)
    assert_matches(masked[1], F32([[32], [1.3132616]]))
    for wrong in (-1, 3):
        with pytest.raises(pir.PirError, match="negative|out of range"):
            both(x, label * 0 + wrong, axis=1)


def test_weighted_and_smoothed_labels(op):
    x, label = F32([[-1, -2], [-3, -4], [-5, -6]]), I64([0, 1, -100])
    assert_matches(op("nll_loss", x, label, F32([1, 3]), results=2), [F32(13 / 4), F32(4)])
    assert_matches(op("nll_loss", x, label, None, reduction="none"), F32([1, 4, 0]))
    assert_matches(op("label_smooth", F32([[0, 1]]), None, epsilon=0.2), F32([[0.1, 0.9]]))


@pytest.mark.parametrize("tagged", [False, True])
def test_viterbi_finds_the_best_of_all_paths(op, rng, tagged):
    potentials, transitions, lengths = rng.standard_normal((3, 5, 4)), rng.standard_normal((4, 4)), I64([4, 1, 2])

    def score(row, path):
        ends = transitions[-1, path[0]] + transitions[-2, path[-1]]
        return row[range(len(path)), path].sum() + transitions[path[:-1], path[1:]].sum() + tagged * ends

    best = [
        max((score(row, I64(path)), path + (0,) * (4 - n)) for path in itertools.product(range(4), repeat=n))
        for row, n in zip(potentials, lengths, strict=True)
    ]
    results = op("viterbi_decode", potentials, transitions, lengths, include_bos_eos_tag=tagged, results=2)
    assert_matches(results, [np.array(part) for part in zip(*best, strict=True)])
    with pytest.raises(pir.PirError, match="past the last step"):
        op("viterbi_decode", potentials, transitions, lengths + 2)


def test_yolo_box(op):
    """Two cells side by side, of which the second is not confident."""
    x = F32([[0, 0], [0, 0], [np.log(2), 0], [0, 0], [0, -9], [np.log(3), 0]]).reshape(1, 6, 1, 2)
    size, settings = I32([[100, 200]]), {"anchors": [8, 5], "downsample_ratio": 10, "results": 2}
    boxes, scores = op("yolo_box", x, size, **settings)
    assert_matches([boxes, scores], [F32([[[0, 25, 130, 75], [0] * 4]]), F32([[[0.375], [0]]])])
    x[0, 0] = np.log(3)
    aware = np.concatenate([np.full((1, 1, 1, 2), -np.log(7), F32), x], 1)
    results = op("yolo_box", aware, size, clip_bbox=False, scale_x_y=2.0, iou_aware=True, **settings)
    assert_matches(results, [F32([[[20, 25, 180, 75], [0] * 4]]), F32([[[0.1875], [0]]])])
    with pytest.raises(pir.PirError, match="need 6 channels"):
        op("yolo_box", aware, size, **settings)


def test_prior_box(op):
    x, image = np.zeros((1, 1, 1, 2), F32), np.zeros((1, 3, 10, 40), F32)
    settings = {"min_sizes": [4.0], "max_sizes": [9.0], "aspect_ratios": [4.0, 0.25], "variances": [1.0, 2.0, 3.0, 4.0]}

    def around(centres, halves):
        return F32([[[[u - w, v - h, u + w, v + h] for w, h in halves] for u, v in centres]]) / F32([40, 10, 40, 10])

    boxes, variances = op("prior_box", x, image, results=2, **settings)
    assert_matches(boxes, around([(10, 5), (30, 5)], [(2, 2), (4, 1), (1, 4), (3, 3)]))
    assert_matches(variances, np.broadcast_to(F32([1, 2, 3, 4]), (1, 2, 4, 4)))
    settings |= {"flip": False, "step_w": 8.0, "step_h": 4.0, "offset": 0.25, "min_max_aspect_ratios_order": True}
    expected = around([(2, 1), (10, 1)], [(2, 2), (3, 3), (4, 1), (1, 4)]).clip(0, 1)
    assert_matches(op("prior_box", x, image, **settings), expected)


def test_box_coder_decodes_what_it_encodes(op):
    priors, boxes = F32([[0, 0, 2, 4], [1, 1, 5, 3]]), F32([[1, 0, 3, 8]])
    codes = op("box_coder", priors, None, boxes, variance=[0.5, 0.5, 1.0, 1.0])
    assert_matches(codes, F32([[[1, 1, 0, np.log(2)], [-0.5, 2, -np.log(2), np.log(4)]]]))
    decoded = op("box_coder", priors, F32([[0.5, 0.5, 1, 1]] * 2), codes, code_type="decode_center_size")
    assert_matches(decoded, boxes[[0, 0]][None])


def test_multiclass_nms_of_pixels_and_with_a_falling_threshold(op):
    def kept(boxes, **settings):
        settings |= {"score_threshold": 0.0, "nms_top_k": -1, "keep_top_k": -1, "background_label": -1}
        return op("multiclass_nms3", F32([boxes]), F32([[[3, 2, 1]]]), results=3, **settings)[1].ravel().tolist()

    assert kept([[0, 0, 1, 1], [1.2, 0, 2, 1], [-1, 0, 0, 1]], nms_threshold=0.1, normalized=False) == [0, 1]
    assert kept([[0, 0, 1, 10], [0, 0, 1, 7], [0, 3, 1, 10]], nms_threshold=0.9, nms_eta=0.8) == [0, 1]


def test_matrix_nms(op):
    """The second box has half of the first, and the third is the first again. The second image has no detection."""
    boxes = F32([[[0, 0, 2, 2], [0, 0, 2, 1], [0, 0, 2, 2], [5, 5, 6, 6]]] * 3)
    scores = F32([[1, 1, 1, 1], [0.9, 0.8, 0.7, 0.5]]) * F32([1, 0, 1])[:, None, None]

    def check(kept, lowered, **settings):
        settings = {"score_threshold": 0.1, "nms_top_k": -1, "keep_top_k": -1} | settings
        rows = F32([[1, score, *boxes[0, i]] for i, score in zip(kept, lowered, strict=True)] * 2).reshape(-1, 6)
        expected = [rows, I32(kept + [8 + i for i in kept])[:, None], I32([len(kept), 0, len(kept)])]
        assert_matches(op("matrix_nms", boxes, scores, results=3, **settings), expected)

    check([0, 3, 1], [0.9, 0.5, 0.4])
    check([0, 1], [0.9, 0.8 / 3], nms_top_k=3, normalized=False)
    check([0, 1], [0.9, 0.8 * np.exp(-0.25)], use_gaussian=True, gaussian_sigma=1.0, keep_top_k=2)
    check([], [], post_threshold=0.95)


def test_deformable_conv(op, rng):
    x, filters = rng.standard_normal((2, 4, 5, 4)), rng.standard_normal((2, 2, 2, 1))
    offsets, mask = rng.uniform(-2, 2, (2, 8, 3, 4)), rng.random((2, 4, 3, 4))
    expected = np.zeros((2, 2, 3, 4))
    for n, c, tap, i, j in np.ndindex(2, 4, 2, 3, 4):
        slot = c // 2 * 2 + tap
        row, column = offsets[n, 2 * slot : 2 * slot + 2, i, j] + (2 * i - 1 + 2 * tap, j)
        down, across = ((1 - abs(np.arange(size) - at)).clip(0) for size, at in ((5, row), (4, column)))
        expected[n, c // 2, i, j] += down @ x[n, c] @ across * mask[n, slot, i, j] * filters[c // 2, c % 2, tap, 0]
    settings = {"strides": [2, 1], "paddings": [1, 0], "dilations": [2, 1], "deformable_groups": 2, "groups": 2}
    assert_matches(op("deformable_conv", x, offsets, filters, mask, static=True, **settings), expected)
    with pytest.raises(pir.PirError, match="height and the width of the result"):
        op("deformable_conv", x, offsets[:, :, :2], filters, None, static=True, **settings)


LARGE = F16([[300, 400, -300, -400]])
# fmt: off
HALF = {
    "dot": ([LARGE, abs(LARGE)], {}, [0]),
    "dist": ([F16([40000, 3]), F16([-40000, 1])], {"p": -1.0}, 2),
    "p_norm": ([LARGE], {}, [707]),
    "norm": ([LARGE], {"axis": 1}, LARGE / F32(707.1)),
    "sum": ([F16([60000, 60000, -60000, -59008]), [0]], {}, 992),
    "prod": ([F16([1000, 1000, 0.001]), [0]], {}, 1000.5),
    "cumsum": ([F16([2048, 1, 1]), [0]], {}, [2048, 2048, 2050]),
    "scale": ([F16([0.001]), F32(1e6)], {}, [1000.5]),
    "addmm": ([F16([[1]]), LARGE, LARGE.T], {"alpha": 0.001}, [[501]]),
    "layer_norm": ([LARGE, F32([1e5] * 4), F32([-84853, -113137, 84853, 113137]) + 500], {}, [[500] * 4]),
    "flash_attn": ([LARGE[None, None]] * 3, {}, LARGE[None, None]),
}
# fmt: on


@pytest.mark.parametrize("name", HALF)
def test_float16_is_computed_in_float32(op, name):
    operands, attributes, expected = HALF[name]
    assert_matches(op(name, *operands, **attributes), F16(expected))


def test_float16_terms_are_added_in_float32(tmp_path, level):
    e = Export()
    x, y = e.input("x", F16([60000])), e.input("y", F16([-60000]))
    e.fetch(e.op("add_n", e.op("0.combine", x, x, y, gives=VECTOR), gives=tensor([1], "float16")))
    assert_matches(checked(pir.load(e.save(tmp_path)), level).run(e.feeds), [F16([60000])])
