"""Hand-written exports: variables that change in place, false types, and attributes that the corpus leaves out."""

import numpy as np
import pytest
from paddle_support import VECTOR, Export, array, tensor
from support import assert_matches, checked

import pir

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4) - 7
INT, BOOL = tensor([], "int64"), tensor([], "bool")


@pytest.fixture
def e():
    return Export()


@pytest.fixture
def run(e, tmp_path):
    def fetch_and_run(*outputs, version=4, **feeds):
        if not e.columns:
            e.fetch(*outputs)
        return checked(pir.load(e.save(tmp_path, version=version)), 0).run(e.feeds | feeds)

    return fetch_and_run


def test_a_change_inside_a_branch_is_seen_after_it_and_not_in_the_other_branch(e, run):
    flag, total = e.input("flag", True), e.full(1)
    before = e.op("assign", total)

    def then():
        changed = e.op("increment_", total, value=2.0)
        e.op("increment_", changed, value=4.0)  # the result is the same variable
        return [total]

    (chosen,) = e.if_(flag, [tensor([1])], then, lambda: [total])
    assert np.ravel(run(before, chosen, total)).tolist() == [1, 7, 7]
    assert np.ravel(run(flag=False)).tolist() == [1, 1, 1]


def test_a_loop_with_no_arguments_carries_what_nested_regions_change(e, run):
    limit, i = e.input("limit", 5), e.full(0, [], "int64")
    odd, again = e.op("create_array", gives=array([], "int64")), e.op("less_than", i, limit, gives=BOOL)

    def keep():
        e.op("array_write_", odd, i, e.op("array_length", odd), gives=array([], "int64"))
        return []

    def body():
        e.if_(e.op("cast", e.op("remainder", i, e.full(2, [], "int64")), dtype="bool"), [], keep, list)
        e.op("increment_", i, value=1.0)
        e.op("assign_out_", e.op("less_than", i, limit), again)
        return [again]

    e.while_(again, [], [], body)
    stacked, _ = e.op("array_to_tensor", odd, gives=[tensor([-1], "int64")] * 2, axis=0, use_stack=True)
    assert_matches(run(stacked, i), [np.array([1, 3]), np.int64(5)])
    with pytest.raises(pir.PirError, match="array_to_tensor.*empty"):
        run(limit=1)


def test_a_scalar_that_is_declared_as_a_matrix_enters_a_loop_as_one(e, run):
    x, placeholder = e.input("x", X[0], [-1, 4]), e.full(0.5, [], declared=[-1, 4])
    no = e.full(0, [], "bool")
    (last,) = e.while_(e.input("go", True), [placeholder], [tensor([-1, 4])], lambda old: [no, e.op("add", old, x)])
    assert_matches(run(e.op("transpose", last, perm=[1, 0])), [X[0].T + 0.5])


def test_branches_of_different_ranks_can_be_fetched(e, run):
    x = e.input("x", X)
    (y,) = e.if_(e.input("flag", True), [tensor([-1])], lambda: [e.op("reshape", x, e.ints(-1))], lambda: [x])
    assert_matches(run(y), [X.ravel()])
    assert_matches(run(flag=False), [X])


def test_array_pop_changes_the_array_and_sizes_are_listed(e, run):
    x, items = e.input("x", X[0]), e.op("create_array", gives=array([-1, 4]))
    for stop in (1, 2, 3):
        part = e.op("slice", x, e.ints(0), e.ints(stop), axes=[0])
        e.op("array_write_", items, part, e.op("array_length", items), gives=array([-1, 4]))
    _, first = e.op("array_pop", items, gives=[array([-1, 4]), tensor([-1, 4])], index=0)
    tail = e.op("slice_array", items, e.ints(-1), e.ints(9), gives=array([-1, 4]))
    joined, sizes = e.op("array_to_tensor", items, gives=[tensor([-1, 4]), tensor([-1], "int32")], axis=-2)
    expected = [X[0, :1], X[0, [0, 1, 0, 1, 2]], np.int32([2, 3]), [X[0]]]
    assert_matches(run(first, joined, sizes, tail), expected)


def test_scale_casts_its_numbers_to_the_dtype_first(e, run):
    big = e.input("big", np.int64([2**53 + 1]))
    results = run(
        e.op("scale", big, e.full(1), bias=2.0),
        e.op("scale", big, e.full(0.5), bias=0.0),
        e.op("scale", big, e.full(2), bias=1.0, bias_after_scale=False),
    )
    assert np.ravel(results).tolist() == [2**53 + 3, 0, 2**54 + 4]


def test_numbers_that_json_cannot_hold(e, run):
    tagged = e.op("full", shape=[], dtype="int64", value={"#": "1.a_scalar", "D": ["int64", 2**60 + 1]})
    results = run(e.full(-np.inf), e.full(np.nan), e.full(2**63, dtype="int64"), tagged)
    assert_matches(results, [np.float32([-np.inf]), np.float32([np.nan]), np.int64([2**63 - 1]), np.int64(2**60 + 1)])


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_an_operand_may_be_an_attribute(e, run, version):
    x = e.input("x", X)
    results = run(
        e.op("dropout", x, 0, e.full(0.25), is_test=True, mode="downgrade_in_infer"),
        e.op("dropout", x, 0, p=0.25, is_test=True, mode="downgrade_in_infer"),
        e.op("dropout", x, 0, p=0.25, is_test=True, mode="upscale_in_train"),
        version=version,
    )
    assert_matches(results, [X * 0.75, X * 0.75, X])


def test_cumsum_in_every_direction(e, run):
    x, axis = e.input("x", np.int64([[1, 2], [3, 4]])), e.full(1, dtype="int32")
    flags = [{"flatten": True}, {"exclusive": True}, {"reverse": True}, {"exclusive": True, "reverse": True}]
    results = run(*(e.op("cumsum", x, axis, **each) for each in flags))
    assert [r.tolist() for r in results] == [[1, 3, 6, 10], [[0, 1], [0, 3]], [[3, 2], [7, 4]], [[2, 0], [4, 0]]]


def test_a_dropped_axis_takes_a_position_that_counts_from_the_end(e, run):
    """`x[i]` arrives as the slice from i to i + 1, which for -1 would be empty."""
    x, start = e.input("x", X), e.input("i", [-1])
    bounds = start, e.op("scale", start, e.full(1), bias=1.0)
    row = e.op("slice", x, *bounds, axes=[1], decrease_axis=[1], infer_flags=[-1])
    settings = {"axes": [1], "decrease_axes": [1], "none_axes": [2], "shape": [1, 4], "values": [1.0, 2.0, 3.0, 4.0]}
    e.op("set_value_", x, *bounds, e.ints(1), **settings)
    expected = X.copy()
    expected[:, -1] = [1, 2, 3, 4]
    assert_matches(run(row, x), [X[:, -1], expected])
    with pytest.raises(pir.PirError, match="out of range"):
        run(i=[3])


def test_sizes_may_be_a_vector_of_scalars_and_a_zero_copies(e, run):
    x, rows = e.input("x", X, [-1, 3, 4]), e.input("rows", np.int32(6))
    sizes = e.op("0.combine", e.full(0, [], "int32"), rows, e.full(-1, [], "int32"), gives=VECTOR)
    assert_matches(run(e.op("reshape", x, sizes)), [X.reshape(2, 6, 2)])


def test_squeeze_does_not_guess_at_a_dynamic_axis(e, run):
    x = e.input("x", X[:, :1], [-1, 1, 4])
    assert_matches(run(e.op("squeeze", x, e.ints(), gives=tensor([-1, 4]))), [X[:, 0]])
    with pytest.raises(pir.PirError, match="rank of the result"):
        run(x=X[:1, :1])


def test_pooling_rounds_as_paddle_does(e, run):
    x = e.input("x", np.ones((1, 1, 1, 4), np.float32))

    def pool(kernel, stride, pad, **flags):
        return e.op("pool2d", x, e.ints(1, kernel), strides=[1, stride], paddings=[0, pad], **flags)

    results = run(
        pool(1, 2, 0, pooling_type="max", ceil_mode=True),
        pool(3, 2, 1, pooling_type="avg", ceil_mode=True, exclusive=False),
        pool(5, 5, 0, pooling_type="avg"),
        pool(9, 9, 9, pooling_type="avg", global_pooling=True),
    )
    expected = [[1, 1, np.finfo(np.float32).min], [2 / 3, 1, 1 / 2], [1], [1]]
    assert_matches([r.ravel() for r in results], [np.float32(each) for each in expected])


def test_resizing_takes_sizes_before_a_scale_and_a_scale_before_attributes(e, run):
    x = e.input("x", np.float32([[[[0, 1, 2, 3]]]]), [1, 1, 1, -1])
    flags = {"out_h": 1, "out_w": 1, "align_corners": False, "align_mode": 0}
    results = run(
        e.op("bilinear_interp", x, e.ints(1, 2), 0, 0, **flags),
        e.op("nearest_interp", x, 0, 0, e.input("scale", np.float32([1, 1.5])), **flags),
        e.op("bilinear_interp", x, 0, 0, 0, **flags),
    )
    assert [r.ravel().tolist() for r in results] == [[0.5, 2.5], [0, 0, 1, 2, 2, 3], [0]]


def test_causal_attention_with_shared_keys(e, run):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, time, heads, 8), np.float32) for time, heads in ((2, 4), (3, 2), (3, 2)))
    (result,) = run(e.op("flash_attn", e.input("q", q), e.input("k", k), e.input("v", v), 0, 0, causal=True))
    powers = np.exp(np.einsum("bqhd,bkhd->bhqk", q, k.repeat(2, 2)) / 8**0.5) * np.tri(2, 3, 1, np.float32)
    assert_matches(result, np.einsum("bhqk,bkhd->bqhd", powers / powers.sum(-1, keepdims=True), v.repeat(2, 2)))


@pytest.mark.parametrize("how", ["max", "min"])
def test_an_extreme_with_its_position(e, run, how):
    results = e.op(
        f"{how}_with_index", e.input("x", X), e.full(-2, dtype="int64"), gives=[tensor([])] * 2, keepdim=True
    )
    assert_matches(run(*results), [getattr(X, name)(1, keepdims=True) for name in (how, f"arg{how}")])


def test_topk_with_a_k_from_the_run(e, run):
    results = e.op("topk", e.input("x", X), e.input("k", 2), gives=[tensor([])] * 2, axis=1)
    assert_matches(run(*results), [X[:, :0:-1], np.broadcast_to([[2], [1]], (2, 2, 4))])


def test_outputs_go_by_column(e, run):
    e.op("fetch", e.full(1), name="second", col=1)
    e.op("fetch", e.full(2), name="first", col=0)
    e.columns = 2
    assert np.ravel(run()).tolist() == [2, 1]


def test_an_error_in_the_run_names_the_layer_and_the_op(e, run):
    ids, table = e.input("ids", [1, 0]), e.weight("table", X[0])
    rows = e.op("embedding", ids, table, padding_idx=0, struct_name="/Encoder/Embedding/")
    assert_matches(run(rows), [X[0, [1, 0]] * np.float32([[1], [0]])])
    for wrong in (3, -1):
        with pytest.raises(pir.PirError, match="model.json, node '/Encoder/Embedding/embedding#3'"):
            run(ids=[wrong, 0])


REFUSED = {
    "eval\\(\\)": lambda e, x: e.op("dropout", x, 0, e.full(0.5), is_test=False),
    "no state between runs": lambda e, x: e.op("increment_", e.weight("steps", np.zeros(1, np.float32))),
    "'state', a weight that Paddle does not save": lambda e, x: e.op("add", x, e.weight("state", X, False)),
    "'axis' must be known before": lambda e, x: e.op("sum", x, e.input("axis", [0])),
    "attribute 'perm' is missing": lambda e, x: e.op("transpose", x),
    "attribute 'axis' must be an integer": lambda e, x: e.op("softmax", x, axis="last"),
    "operand 'y' is missing": lambda e, x: e.op("add", x),
    "3 operands, but takes 2": lambda e, x: e.op("add", x, x, x),
    "'complex64' is not supported": lambda e, x: e.op("cast", x, dtype="complex64"),
    "result 1 of 'dropout#2'": lambda e, x: e.op("dropout", x, p=0.0, gives=[tensor([])] * 2)[1],
    "do not add up": lambda e, x: e.op("split", x, e.ints(1, 1), e.ints(1), gives=VECTOR),
    "matmul#2.*cannot multiply": lambda e, x: e.op("matmul", x, x),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_cause(e, tmp_path, message):
    e.fetch(REFUSED[message](e, e.input("x", X)))
    with pytest.raises(pir.PirError, match=message):
        pir.load(e.save(tmp_path))
