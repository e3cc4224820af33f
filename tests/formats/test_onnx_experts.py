"""ONNX Runtime's mixtures of experts and sliding-window caches, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx_support import imported, integers, normal, scales, session
from support import assert_matches, checked, run

import pir

EXPERTS, WIDTH, INNER = 6, 64, 32
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}


def node_model(op, inputs, fed, outputs=1, **attributes):
    """`inputs` are by name. Those in `fed` have dynamic sizes along these axes, and the others are constants."""
    helper, results = onnx.helper, [f"y{i}" for i in range(outputs)]
    names = ["" if x is None else name for name, x in inputs.items()]
    ports = []
    for name, axes in fed.items():
        shape = [None if axis in axes else size for axis, size in enumerate(inputs[name].shape)]
        ports.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(inputs[name].dtype), shape))
    graph = helper.make_graph(
        [helper.make_node(op, names, results, domain="com.microsoft", **attributes)],
        op,
        ports,
        list(map(helper.make_empty_tensor_value_info, results)),
        [onnx.numpy_helper.from_array(inputs[name], name) for name in names if name and name not in fed],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def tokens(count, width=WIDTH):
    return {"x": normal(1, count, width), "router": normal(count, EXPERTS)}


def float_mixture(width=WIDTH, inner=INNER, **attributes):
    rows = inner * (2 if "swiglu_fusion" in attributes else 1)
    first = {"w1": normal(EXPERTS, rows, width) / 8, "b1": normal(EXPERTS, rows)}
    second = {"w2": normal(EXPERTS, width, inner) / 8, "b2": normal(EXPERTS, width)}
    return node_model("MoE", tokens(1, width) | first | second, {"x": [1], "router": [0]}, **attributes)


def block_mixture(bits, block=0, zeros=False, weighted=False, width=WIDTH, inner=INNER, **attributes):
    inputs, points = tokens(1, width), {}
    for layer, (rows, depth) in enumerate([(2 * inner, width), (width, inner)]):
        table = (EXPERTS, rows, depth // block) if block else (EXPERTS, rows)
        inputs[f"w{layer}"] = integers("uint8", EXPERTS, rows, depth * bits // 8)
        inputs[f"s{layer}"], inputs[f"b{layer}"] = scales(*table) * 16 / 2**bits, normal(EXPERTS, rows)
        points[f"z{layer}"] = integers("uint8", *table[:-1], -(-table[-1] * bits // 8)) if zeros else None
    inputs |= dict.fromkeys(["w3", "s3", "b3"]) | points | {"z3": None}
    inputs["shares"] = abs(normal(9, EXPERTS, seed=1)) if weighted else None
    attributes |= {"block_size": block} if block else {}
    return node_model("QMoE", inputs, {"x": [1], "router": [0]}, k=2, expert_weight_bits=bits, **SWIGLU, **attributes)


@pytest.mark.parametrize(
    "attributes",
    [
        {"k": 1},
        {"k": 2, "activation_type": "gelu"},
        {"k": 3, "activation_type": "silu", "normalize_routing_weights": 1},
        {"k": EXPERTS, "activation_type": "identity"},
        {"k": 2, **SWIGLU},
        {"k": 2, **SWIGLU, "activation_alpha": 1.7, "activation_beta": 1.0, "swiglu_limit": 0.7},
    ],
    ids=str,
)
def test_a_mixture_of_float_experts(attributes):
    proto = float_mixture(**attributes)
    for feed in tokens(1), tokens(9):
        assert_matches(run(imported(proto), feed, 0), session(proto).run(None, feed), **CLOSE)


@pytest.mark.parametrize(
    "form",
    [
        {"bits": 4},
        {"bits": 8, "normalize_routing_weights": 1},
        {"bits": 4, "zeros": True},
        {"bits": 2, "block": 16},
        {"bits": 4, "block": 32, "zeros": True},
        {"bits": 4, "block": 32, "accuracy_level": 4},
        {"bits": 8, "block": 32},
        {"bits": 8, "block": 16, "zeros": True},
        {"bits": 4, "weighted": True},
        {"bits": 4, "weighted": True, "normalize_routing_weights": 1},
    ],
    ids=str,
)
def test_a_mixture_of_quantised_experts(form):
    proto, feed = block_mixture(**form), tokens(9)
    assert_matches(run(imported(proto), feed, 0), session(proto).run(None, feed), **CLOSE)


@pytest.mark.parametrize("is_quantised", [False, True])
def test_no_expert_is_copied(is_quantised):
    sizes = {"width": 512, "inner": 256}
    proto = block_mixture(4, 32, zeros=True, **sizes) if is_quantised else float_mixture(k=2, **SWIGLU, **sizes)
    exe, stored = checked(imported(proto), threads=1), sum(len(x.raw_data) for x in proto.graph.initializer)
    for count in 1, 20:
        feed = tokens(count, 512)
        assert_matches(exe.run(feed), session(proto).run(None, feed), rtol=1e-3, atol=1e-3)
        if count == 1:
            assert exe.memory_stats().peak_bytes < stored / EXPERTS / 4
    assert exe.memory_stats().weight_bytes < 1.05 * stored
    assert exe.run(tokens(0, 512))[0].shape == (1, 0, 512)


def test_an_expert_that_is_not_chosen_does_not_run():
    proto, feed = float_mixture(k=2), tokens(9)
    feed["router"][:, 3] = -100
    (expected,) = session(proto).run(None, feed)
    weights = normal(EXPERTS, INNER, WIDTH) / 8
    weights[3] = np.nan
    proto.graph.initializer[0].raw_data = weights.tobytes()
    assert_matches(run(imported(proto), feed, 0), [expected], **CLOSE)


def test_what_a_mixture_refuses():
    with pytest.raises(pir.PirError, match="'use_sparse_mixer' is not supported"):
        imported(float_mixture(k=2, use_sparse_mixer=1))
    with pytest.raises(pir.PirError, match="'quant_type' is not supported"):
        imported(block_mixture(4, quant_type="fp4"))
    with pytest.raises(pir.PirError, match="one row for each token"):
        run(imported(float_mixture(k=2)), tokens(3) | {"router": normal(4, EXPERTS)}, 0)


WINDOW = 4


def step_of(lengths, count, caches, has_bias):
    batch, total = len(lengths), max(lengths)
    feed = {
        name: normal(batch, count, 16 * heads, seed=total + i)
        for i, (name, heads) in enumerate(zip("qkv", (4, 2, 2), strict=True))
    }
    feed |= {"keys": caches[0], "values": caches[1], "last": np.int32(lengths) - 1, "total": np.array(total, "int32")}
    return feed | ({"bias": normal(batch, 1, count, total)} if has_bias else {})


def sliding_model(has_bias=False, has_sinks=False, **attributes):
    inputs = step_of([1], 1, [normal(1, 2, WINDOW, 16)] * 2, False)
    inputs |= {"cos": normal(64, 8), "sin": normal(64, 8, seed=1), "positions": None}
    inputs |= {"bias": normal(1, 1, 1, 1) if has_bias else None, "sinks": normal(4) if has_sinks else None}
    fed = dict.fromkeys("qkv", (0, 1)) | {"keys": (0, 2), "values": (0, 2), "last": (0,), "total": ()}
    fed |= {"bias": (0, 2, 3)} if has_bias else {}
    attributes |= {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": WINDOW}
    return node_model("GroupQueryAttention", inputs, fed, 3, sliding_window_cache=1, **attributes)


def held(length, capacity):
    step = capacity - WINDOW + 1
    return length - -(-max(length - capacity, 0) // step) * step


@pytest.mark.parametrize(
    ("form", "level"),
    [({}, 2), ({"has_bias": True}, 0), ({"has_sinks": True}, 0), ({"smooth_softmax": 1}, 0)],
    ids=str,
)
def test_a_sliding_cache_is_laid_out_as_onnxruntimes(form, level):
    proto = sliding_model(**form)
    exe, peer = checked(imported(proto), level, threads=1), session(proto)
    for capacity in WINDOW, WINDOW + 3:
        for first, counts in (
            ([2], [1, 1, 1, 3, 1, 11, 1, 1]),
            ([13], [1] * 5),
            ([9, 3], [1] * 7),
        ):  # a batch goes on from its caches
            lengths, caches = np.array(first), [normal(len(first), 2, capacity, 16)] * 2
            for step, count in enumerate([first[0] if len(first) == 1 else 1, *counts]):
                lengths = lengths + (count if step else 0)
                feed = step_of(lengths, count, caches, form.get("has_bias"))
                (out, *caches), (expected, *theirs) = exe.run(feed), peer.run(None, feed)
                assert_matches([out], [expected], **CLOSE)
                for row, length in enumerate(lengths):
                    ours, wanted = ([x[row, :, : held(length, capacity)] for x in both] for both in (caches, theirs))
                    assert_matches(ours, wanted, **CLOSE)
                assert caches[0].shape == theirs[0].shape


def test_a_sliding_cache_may_start_empty_and_must_hold_the_window():
    proto = sliding_model()
    exe, peer = checked(imported(proto), 0), session(proto)
    ours, theirs = ([np.zeros((1, 2, rows, 16), "float32")] * 2 for rows in (0, WINDOW))
    for length in range(1, 12):
        out, *ours = exe.run(step_of([length], 1, ours, False))
        expected, *theirs = peer.run(None, step_of([length], 1, theirs, False))
        assert_matches([out], [expected], **CLOSE)
        assert ours[0].shape[2] == (length if length < WINDOW else WINDOW + 1)
    with pytest.raises(pir.PirError, match="needs a cache and a 'local_window_size'"):
        inputs = step_of([1], 1, ours, False)
        imported(node_model("GroupQueryAttention", inputs, {}, num_heads=4, kv_num_heads=2, sliding_window_cache=1))
    with pytest.raises(pir.PirError, match="too small to hold the window"):
        exe.run(step_of([12], 1, [x[:, :, :2] for x in ours], False))
