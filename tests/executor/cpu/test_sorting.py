"""The native kernels that sort, find the best few, and suppress boxes; and the pass that finds partial sorts."""

import numpy as np
import pytest
from cuda_support import emulated, gpu  # noqa: F401
from op_samples import op, suppressed
from support import assert_matches, checked, is_all_native, op_names, run

import pir
from pir.executor.compile.cpu.target import compiling_for, target

LENGTHS = (0, 1, 2, 17, 128, 129, 700, 5001)


def rows_of(dtype, length):
    """Random ones, ones with many ties, rising and falling ones, and the dtype's edges."""
    rng, dtype = np.random.default_rng(length), np.dtype(dtype)
    if dtype.kind == "f":
        spread, edges = rng.normal(size=length), [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-7, -1e-7]
    else:
        spread = rng.integers(0, 2 if dtype.kind == "b" else 256, (length, dtype.itemsize), np.uint8).view(dtype)[:, 0]
        edges = [0, 1] if dtype.kind == "b" else [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1]
    rows = spread, rng.integers(0, 3, length), np.sort(spread), np.sort(spread)[::-1]
    return np.stack([*(row.astype(dtype) for row in rows), rng.choice(np.array(edges, dtype), length)])


def order_of(x, descending):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, -1, stable=True)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "int64", "uint64", "float16", "float32", "float64"])
def test_every_part_of_the_order(dtype):
    b = pir.Builder()
    x, start, count = b.input("x", dtype, [None, None]), b.input("start", "int64"), b.input("count", "int64")
    rising = op("argsort_part", axis=1)(b, x, start, count)
    exe = checked(b.build(rising, op("argsort_part", axis=0, descending=True)(b, x.T, start, count).T), threads=2)
    assert is_all_native(exe)
    for length in LENGTHS:
        rows = rows_of(dtype, length)
        orders, few = [order_of(rows, descending) for descending in (False, True)], min(length, 1)
        for first, size in {(0, length), (0, 0), (0, few), (length - few, few), (length // 2, few)} | {
            pair for k in (5, 70) if 2 * k < length for pair in ((0, k), (k, 3), (length - k, k), (length - k, 2))
        }:
            found = exe.run({"x": rows, "start": first, "count": size})
            assert_matches(found, [order[:, first : first + size] for order in orders])
    with pytest.raises(pir.PirError, match="3 positions from 4999 on are out of range for an axis of size 5001"):
        exe.run({"x": rows, "start": 4999, "count": 3})


def without(features):
    if features == "all":
        return compiling_for(target().baseline)
    return compiling_for(target()._replace(features=frozenset(x for x in target().features if features not in x)))


@pytest.mark.parametrize(
    ("dtype", "lacking"),
    [(dtype, "nothing") for dtype in ("bool", "int8", "uint32", "int64", "uint64", "float16", "float32", "float64")]
    + [("float32", "avx512"), ("int64", "avx512"), ("float64", "avx512"), ("float32", "all"), ("int64", "all")],
)
def test_every_part_of_the_sorted_elements(dtype, lacking):
    b = pir.Builder()
    x, start, count = b.input("x", dtype, [None, None]), b.input("start", "int64"), b.input("count", "int64")
    with without(lacking):
        exe = checked(b.build(op("sort_part", axis=1)(b, x, start, count), np.sort(x.T.copy()[::-1], 0).T), threads=2)
    assert is_all_native(exe)
    for length in (*range(40), 63, 64, 65, 127, 128, 129, 255, 256, 257, 700, 5001):
        rows, few = rows_of(dtype, length), min(length, 1)
        for first, size in {(0, length), (0, 0), (length - few, few), (length // 2, few), (length // 3, length // 2)}:
            part, whole = exe.run({"x": rows, "start": first, "count": size})
            assert part.tobytes() == np.sort(rows, stable=True)[:, first : first + size].tobytes()
            assert whole.tobytes() == np.sort(rows[:, ::-1], stable=True).tobytes()


def test_keys_that_differ_only_in_their_last_bits_are_put_in_order():
    rng, b = np.random.default_rng(0), pir.Builder()
    x = (rng.integers(-2, 2, 9000) << 62) + (rng.integers(0, 3, 9000) << 30) + rng.integers(0, 500, 9000)
    assert_matches(run(b.build(b.input("x", "int64", [None]).argsort()), {"x": x}), [x.argsort(stable=True)])


def test_a_median_sorts_nothing():
    b, x = pir.Builder(), np.random.default_rng(0).normal(size=(7, 1000))
    value, calls = b.input("x", "float64", [None, None]), [np.median, lambda x: np.percentile(x, [5, 50], 1)]
    exe = checked(b.build(*(call(value) for call in calls)))
    assert_matches(exe.run({"x": x}), [call(x) for call in calls])
    assert [name for name in op_names(exe) if "sort" in name] == ["pir.sort_part"] * 2


def test_top_k_holds_far_less_than_a_row():
    b, logits = pir.Builder(), np.random.default_rng(0).normal(size=(1, 49152)).astype(np.float32)
    exe = checked(b.build(*pir.functions.top_k(b.input("x", "float32", [None, None]), 40)), threads=1)
    assert_matches(exe.run({"x": logits}), pir.functions.top_k(logits, 40))
    assert is_all_native(exe) and exe.memory_stats().peak_bytes < logits.nbytes // 16


PARTS = """np.argsort(-v, stable=True)[:k]; np.argsort(v, stable=True)[-k:]; np.argsort(v, stable=True)[::-1][:k]
    np.argsort(v, stable=True)[:-k:-1]; np.argsort(v, stable=True)[k:2]; np.argsort(v, stable=True)[-k]; np.sort(v)[-k]
    np.sort(x)[1:, -k:]; np.sort(x, 0)[::-1][1]; np.flip(np.sort(x), 1)[:, :3]; x.T[np.argsort(x[0], stable=True)][:k]
    np.argsort(x, stable=True)[:, 0]; np.sort(v)[900:]; np.sort(v)[-900::-1]; np.sort(np.tile(v, 9))[-k]"""
WHOLES = """np.argsort(v, stable=True)[::2]; np.sort(x)[0]; (s := np.sort(v))[:k] + s.sum()
    v[np.argsort(x[0], stable=True)][:k]; (s := np.sort(v))[0] + s[1] + s[2]"""


def calls_in(text):
    return [call.strip() for call in text.replace("\n", ";").split(";")]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("text", [PARTS, WHOLES], ids=["parts", "wholes"])
def test_a_sort_of_which_a_part_is_read_is_narrowed(text, dynamic):
    b, rng, inputs, results, expected = pir.Builder(), np.random.default_rng(0), {}, [], []
    for i, call in enumerate(calls_in(text)):  # each has inputs of its own, so that no two share a sort
        arrays = {"v": rng.integers(0, 99, 200), "x": rng.integers(0, 99, (3, 150)), "k": np.array(5)}
        values = {n: b.input(f"{n}{i}", x.dtype, [None] * x.ndim if dynamic else x.shape) for n, x in arrays.items()}
        results.append(eval(call, {"np": np} | values | ({} if dynamic else {"k": 5})))
        expected.append(eval(call, {"np": np} | arrays))
        inputs |= {f"{name}{i}": x for name, x in arrays.items()}
    exe = checked(b.build(*results), threads=1)
    assert_matches(exe.run(inputs), expected)
    assert sum(name in ("pir.argsort", "pir.sort") for name in op_names(exe)) == len(results) * (text is WHOLES)


def test_a_narrowed_index_is_still_checked():
    b = pir.Builder()
    exe = checked(b.build(np.sort(b.input("v", "int64", [None]))[b.input("k", "int64")]))
    for k in (3, -4):
        with pytest.raises(pir.PirError, match="index is out of range"):
            exe.run({"v": [3, 1, 2], "k": k})


def test_a_loop_over_the_order_sorts_once():
    b = pir.Builder()
    order = b.input("v", "float32", [None]).argsort()
    total = b.while_(lambda i, total: i < 3, lambda i, total: (i + 1, total * 10 + order[i]), (0, 0))[1]
    assert "pir.argsort_part" not in op_names(checked(b.build(total)))


def boxes_of(count, dtype):
    low = np.random.default_rng(count).uniform(0, 100, (count, 2))
    high = low + np.random.default_rng(0).uniform(0, 30, (count, 2))
    high[3:5], low[7:8] = low[3:5], np.nan
    return {"low": low.astype(dtype), "high": high.astype(dtype)}


def suppression(dtype):
    b = pir.Builder()
    low, high = (b.input(name, dtype, [None, 2]) for name in ("low", "high"))
    return b.build(op("suppress")(b, low, high, b.input("overlap", dtype), b.input("limit", "int64")))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("level", "dtype"), [(0, "float32"), (1, "float64"), (2, "float32")])
def test_suppression(level, dtype):
    exe = checked(suppression(dtype), level)
    for count, overlap, limit in (0, 0.5, 9), (9, 0.5, -1), (300, 0.2, 2**62), (300, 0, 17), (300, 1, 299), (9, -1, 9):
        given = boxes_of(count, dtype) | {"overlap": np.array(overlap, dtype), "limit": limit}
        assert_matches(exe.run(given), [suppressed(**given)])


def test_no_boxes(level):
    b = pir.Builder()
    boxes = b.input("boxes", "float32", [0, 2])
    program = b.build(op("suppress")(b, boxes, boxes, np.float32(0.5), 3))
    assert_matches(run(program, {"boxes": np.zeros((0, 2), "float32")}, level), [np.zeros(0, bool)])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_on_a_gpu(gpu):  # noqa: F811
    b, rows = pir.Builder(), rows_of("float32", 40)
    found = run(b.build(*pir.functions.top_k(b.input("x", "float32", [None, None]), 3)), {"x": rows}, 2, "cuda")
    assert_matches(found, pir.functions.top_k(rows, 3))
    given = boxes_of(30, "float32") | {"overlap": np.float32(0.1), "limit": 12}
    assert_matches(run(suppression("float32"), given, 2, "cuda"), [suppressed(**given)])


def test_nonzero_passes_over_vectors_of_any_stride():
    b, mask = pir.Builder(), np.random.default_rng(0).random((3, 150)) < [[0.01], [0.5], [1]]
    x = b.input("x", "bool", [None, None])

    def views(x):
        return x, x.T, x[:, ::-1], x[1, 2:], x[:0], x[:1, :1]

    found = run(b.build(*map(np.flatnonzero, views(x))), {"x": mask})
    assert_matches(found, [*map(np.flatnonzero, views(mask))])


@pytest.mark.parametrize("dtypes", [("int64", "int64"), ("uint64", "uint64"), ("int8", "uint64"), ("float32", "int8")])
def test_membership_by_a_table_and_by_a_search(dtypes):
    b = pir.Builder()
    exe = checked(b.build(np.isin(*(b.input(name, dtype, [None]) for name, dtype in zip("xy", dtypes, strict=True)))))
    for x in rows_of(dtypes[0], 60):
        for y in (*rows_of(dtypes[1], 60), np.zeros(0, dtypes[1])):
            np.testing.assert_array_equal(exe.run({"x": x, "y": y})[0], [item in y.tolist() for item in x.tolist()])
