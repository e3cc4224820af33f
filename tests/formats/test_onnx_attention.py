"""The attention ops of ONNX and of ONNX Runtime, against ONNX Runtime; and their caches in a native loop."""

import numpy as np
import onnx
import pytest
from onnx_support import assert_as_onnxruntime, imported, model, normal, session, single
from support import assert_matches, checked, run

import pir

RUNTIME = {"domain": "com.microsoft"}
ANGLES = np.arange(64)[:, None] * 0.3 ** np.arange(8)
COS, SIN = np.cos(ANGLES).astype("f"), np.sin(ANGLES).astype("f")


def fed(op, inputs, outputs=1, opset=21, fixed=(), **attributes):
    """As `single`, but all inputs that are not `fixed` are fed, and the sizes of axis 1 of the heads are static."""
    proto, _ = single(op, inputs, outputs, opset, **attributes)
    feed = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None and i not in fixed}
    kept = [tensor for tensor in proto.graph.initializer if tensor.name not in feed]
    del proto.graph.input[:], proto.graph.initializer[:]
    proto.graph.initializer.extend(kept)
    for name, x in feed.items():
        shape = [size if axis == x.ndim - 1 >= 2 else None for axis, size in enumerate(x.shape)]
        kind = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        proto.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, shape))
    return proto, feed


def grouped(new, capacity, lengths, packed=False, extra=(), dtype="f", **attributes):
    """4 heads over 2, of size 16. Each row's cache is filled up to its new tokens."""
    batch, lengths = len(lengths), np.int32(lengths)
    qkv = [normal(batch, new, 16 * heads, seed=i) for i, heads in enumerate([8] if packed else [4, 2, 2])]
    filled = np.arange(capacity or 0)[:, None] < (lengths - new)[:, None, None, None]
    past = [None if capacity is None else normal(batch, 2, capacity, 16, seed=i) * filled for i in range(2)]
    inputs = [*qkv, *[None] * (3 - len(qkv)), *past, lengths - 1, lengths.max(), *extra]
    inputs = [x.astype(dtype) if x is not None and x.dtype.kind == "f" else x for x in inputs]
    return fed("GroupQueryAttention", inputs, 3, fixed=(7, 8), num_heads=4, kv_num_heads=2, **attributes, **RUNTIME)


ROTARY = {"extra": [COS, SIN], "do_rotary": 1}
GROUPED = {
    "prompt": (5, None, [5, 5], {}),
    "empty past": (5, 0, [5], {"packed": True, **ROTARY}),
    "token": (1, 20, [21, 21], {"packed": True, "scale": 0.3, **ROTARY}),
    "ragged": (1, 20, [21, 7], {"rotary_interleaved": 1, **ROTARY}),
    "preallocated": (1, 40, [21, 7], {"softcap": 1.5, "local_window_size": 9}),
    "second prompt": (6, 40, [19], {"local_window_size": 4, **ROTARY}),
    "positions": (1, 9, [10, 10], {"do_rotary": 1, "extra": [COS, SIN, np.int64([[3], [50]])]}),
    "prompt positions": (3, 0, [3], {"do_rotary": 1, "extra": [COS, SIN, np.int64([[7, 3, 50]])]}),
    "bias": (3, 9, [12], {"extra": [None, None, None, normal(1, 4, 3, 12)]}),
    "both ways": (4, 0, [4], {"causal": 0}),
}


@pytest.mark.parametrize("case", GROUPED)
def test_group_query_attention(case):
    *sizes, options = GROUPED[case]
    assert_as_onnxruntime(*grouped(*sizes, **options), level=2 * (case == "ragged"))


@pytest.mark.parametrize("case", ["ragged", "preallocated", "second prompt", "prompt"])
def test_a_borrowed_cache(case):
    new, _, lengths, options = GROUPED[case]
    proto, feed = grouped(new, 40, lengths, **options)
    feed |= {f"x{i}": feed[f"x{i}"][:, :0] for i in (1, 2)}
    feed |= {f"x{i}": normal(len(lengths), 2, 40, 16, seed=i) for i in (3, 4)}
    assert_matches(run(imported(proto), feed, 0)[0], session(proto).run(None, feed)[0])


@pytest.mark.parametrize(("keys", "capacity", "message"), [(1, 9, "as many new keys"), (0, 4, "the cache must hold")])
def test_keys_that_do_not_suit_the_queries_are_refused(keys, capacity, message):
    proto, feed = grouped(3, capacity, [7])
    with pytest.raises(pir.PirError, match=message):
        run(imported(proto), feed | {name: feed[name][:, :keys] for name in ("x1", "x2")}, 0)


def test_the_unused_rows_of_a_cache_may_hold_anything(level):
    proto, feed = grouped(1, 40, [21, 7])
    expected = session(proto).run(None, feed)[0]
    feed["x3"][1, :, 7:] = feed["x4"][1, :, 7:] = np.nan
    assert_matches(run(imported(proto), feed, level)[0], expected)


def test_a_padded_first_prompt():
    proto, feed = grouped(5, 0, [5, 3], **ROTARY)
    for actual, expected in zip(run(imported(proto), feed, 0), session(proto).run(None, feed), strict=True):
        assert_matches([actual[0], actual[1, ..., :3, :]], [expected[0], expected[1, ..., :3, :]])


def test_norms_of_the_queries_and_the_keys():
    weights = normal(16), normal(16, seed=1)
    proto, feed = grouped(3, 4, [7], extra=[COS, SIN, *[None] * 5, *weights], do_rotary=1, qk_norm_epsilon=0.1)
    plain, normed = grouped(3, 4, [7], **ROTARY)
    for name, weight in zip(("x0", "x1"), weights, strict=True):
        x = feed[name].reshape(1, 3, -1, 16)
        normed[name] = (x / np.sqrt((x * x).mean(3, keepdims=True) + 0.1) * weight).reshape(1, 3, -1)
    assert_matches(run(imported(proto), feed, 0), session(plain).run(None, normed))


def test_a_float16_cache():
    assert_as_onnxruntime(*grouped(1, 20, [21], dtype="float16", **ROTARY))


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"k_quant_type": "PER_TENSOR"}, "k_quant_type"),
    ],
)
def test_the_rest_is_refused_by_name(options, name):
    with pytest.raises(pir.PirError, match=f"'{name}' is not supported"):
        imported(grouped(1, 4, [5], **options)[0])


@pytest.mark.parametrize("lengths", [[9], [0]])
def test_lengths_outside_the_cache_are_refused(lengths):
    proto, feed = grouped(2, 4, [6])
    with pytest.raises(pir.PirError, match="'seqlens_k' must be"):
        run(imported(proto), feed | {"x5": np.int32(lengths)}, 0)


MASKS = {
    "none": None,
    "ends": np.int32([7, 0]),
    "ends and starts": np.int32([7, 6, 2, 0]),
    "keys": np.int32(normal(2, 7) > 0),
    "pairs": np.int32(normal(2, 3, 7) > 0),
}


@pytest.mark.parametrize("mask", MASKS)
def test_projecting_attention(mask):
    inputs = [normal(2, 3, 8), normal(8, 36) / 3, normal(36), MASKS[mask], normal(2, 2, 3, 4, 4)]
    options = {"unidirectional": int(mask == "none"), "mask_filter_value": -100.0}
    assert_as_onnxruntime(*fed("Attention", inputs, 2, fixed=(1, 2), num_heads=3, **options, **RUNTIME))


def test_projecting_attention_with_narrower_values_and_a_bias():
    inputs = [normal(2, 3, 8), normal(8, 30) / 3, normal(30), np.int32([3, 2]), None, normal(1, 3, 3, 3)]
    assert_as_onnxruntime(*single("Attention", inputs, num_heads=3, qkv_hidden_sizes=[12, 12, 6], scale=0.2, **RUNTIME))


@pytest.mark.parametrize("mask", ["none", "ends", "keys", "pairs"])
def test_multi_head_attention(mask):
    qkv, past = ([normal(2, *shape, seed=i) for i in range(3)] for shape in ((3, 12), (3, 4, 4)))
    inputs = [*qkv, normal(36), MASKS[mask], normal(2, 1, 3, 7), *past[:2]]
    options = {"unidirectional": int(mask == "none"), "mask_filter_value": -100.0}
    assert_as_onnxruntime(*fed("MultiHeadAttention", inputs, 3, num_heads=3, **options, **RUNTIME))


@pytest.mark.parametrize(("queries", "keys"), [(1, 5), (3, 5), (3, 2)])
def test_the_last_query_of_multi_head_attention_sees_every_key(queries, keys, level):
    inputs = [normal(2, count, 12, seed=i) for i, count in enumerate((queries, keys, keys))]
    assert_as_onnxruntime(*fed("MultiHeadAttention", inputs, num_heads=3, unidirectional=1, **RUNTIME), level=level)


def test_multi_head_attention_takes_heads_that_are_split_or_packed():
    q, k, v = (normal(2, 5, 3, 4, seed=i) for i in range(3))
    flat = [x.reshape(2, 5, 12) for x in (q, k, v)]
    split = [flat[0], k.swapaxes(1, 2), v.swapaxes(1, 2), np.pad(normal(12), (0, 24))]
    assert_as_onnxruntime(*single("MultiHeadAttention", split, num_heads=3, **RUNTIME))
    proto, feed = single("MultiHeadAttention", flat, num_heads=3, **RUNTIME)
    for inputs in ([np.stack([q, k, v], 3)], [flat[0], np.stack([k, v], 3)]):  # ONNX Runtime has these only on a GPU
        packed, data = single("MultiHeadAttention", inputs, num_heads=3, **RUNTIME)
        assert_matches(run(imported(packed), data, 0), session(proto).run(None, feed))


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("shape", "options"),
    [((2, 3, 32), {}), ((2, 2, 3, 16), {}), ((2, 3, 48), {"num_heads": 2, "rotary_embedding_dim": 16})],
)
def test_rotary_embeddings(shape, options, interleaved):
    x, positions, options = normal(*shape), np.int64([[4, 5, 6], [0, 9, 2]]), options | {"interleaved": interleaved}
    for ids in (positions, np.int64([11])):
        assert_as_onnxruntime(*fed("RotaryEmbedding", [x, ids, COS, SIN], fixed=(2, 3), **options, **RUNTIME))
    options |= {"num_heads": 2} if x.ndim == 3 else {}
    assert_as_onnxruntime(*single("RotaryEmbedding", [x, COS, SIN, positions], opset=23, **options))


def test_the_standard_attention_with_a_cache():
    qkv, past = [normal(2, heads, 3, 8, seed=i) for i, heads in enumerate([4, 2, 2])], normal(2, 2, 2, 5, 8)
    assert_as_onnxruntime(*fed("Attention", [*qkv, normal(3, 8), *past], 3, 23, is_causal=1, softcap=2.0), level=2)


def decoding(step, batch, capacity, outputs=3):
    """A native loop over `step`, whose rows start with caches of `starts` positions."""
    b = pir.Builder()
    tokens, starts = b.input("tokens", "float32", [None, batch, 1, 128]), b.input("starts", "int32", [batch])
    past = [b.input(name, "float32", [batch, 2, capacity, 16]) for name in ("k", "v")]

    def trip(i, total, k, v):
        lengths = starts + i.astype("int32")
        out, k, v = step(x0=tokens[i], x3=k, x4=v, x5=lengths, x6=lengths.max() + 1)
        k, v = (b.refine(x, [batch, 2, capacity, 16]) for x in (k, v))
        return i + 1, total + out.sum(), k, v

    return b.build(*b.while_(lambda i, *_: i < b.dim(tokens, 0), trip, (0, np.float32(0), *past))[1 : 1 + outputs])


@pytest.mark.parametrize(("starts", "length", "capacity"), [([1], 1, None), ([1, 3], 3, None), ([1, 3], 70, 70)])
def test_a_loop_writes_each_token_into_the_cache(starts, length, capacity):
    proto, _ = grouped(1, 1, [2], packed=True, **ROTARY)
    batch, peer, starts = len(starts), session(proto), np.int32(starts)
    k = v = normal(batch, 2, length, 16) * (np.arange(length)[:, None] < starts[:, None, None, None])
    feed, total = {"tokens": normal(60, batch, 1, 128), "starts": starts, "k": k, "v": v}, np.float32(0)
    for i, token in enumerate(feed["tokens"]):
        lengths = {"x5": starts + i, "x6": np.array(starts.max() + i + 1)}
        out, k, v = peer.run(None, {"x0": token, "x3": k, "x4": v, **lengths})
        total += out.sum()
    exe = checked(decoding(imported(proto), batch, capacity), threads=1)
    assert_matches(exe.run(feed), [total, k, v])


def assert_holds_each_cache_once(exe, feed):
    """A token that copied one of the two caches would need room for a third."""
    exe.run(feed)
    assert 2 * feed["k"].nbytes <= exe.memory_stats().peak_bytes < 2.5 * feed["k"].nbytes


@pytest.mark.parametrize(("starts", "capacity"), [([2040], None), ([7, 2040], None), ([7, 100], 2040)])
def test_no_token_copies_the_cache(starts, capacity):
    step, batch = imported(grouped(1, 1, [2], packed=True)[0]), len(starts)
    cache = normal(batch, 2, 2040, 16)
    feed = {"tokens": normal(5, batch, 1, 128), "starts": np.int32(starts), "k": cache, "v": cache}
    assert_holds_each_cache_once(checked(decoding(step, batch, capacity, 1), threads=1), feed)


@pytest.mark.parametrize(("stored", "used"), [("float", "float"), ("float16", "float16"), ("float", "float16")])
def test_no_token_copies_a_cache_that_is_spelled_out(stored, used):
    to = {"float": 1, "float16": 10}
    proto = model(f"""step ({used}[?, 2, 1, 16] x, {stored}[?, 2, ?, 16] k, {stored}[?, 2, ?, 16] v)
        => ({used}[?, 2, 1, 16] y, {stored}[?, 2, ?, 16] k3, {stored}[?, 2, ?, 16] v3) {{
        new = Tanh(x)
        k1 = Cast <to = {to[used]}> (k)
        v1 = Cast <to = {to[used]}> (v)
        k2 = Concat <axis = 2> (k1, new)
        v2 = Concat <axis = -2> (v1, new)
        turned = Transpose <perm = [0, 1, 3, 2]> (k2)
        scores = MatMul(new, turned)
        weights = Softmax(scores)
        y = MatMul(weights, v2)
        k3 = Cast <to = {to[stored]}> (k2)
        v3 = Cast <to = {to[stored]}> (v2)
    }}""")
    step, b, peer = imported(proto), pir.Builder(), session(proto)
    stored, used = (onnx.helper.tensor_dtype_to_np_dtype(to[name]) for name in (stored, used))
    feed = {"tokens": normal(5, 1, 2, 1, 16).astype(used), **dict.fromkeys("kv", normal(1, 2, 2040, 16).astype(stored))}
    tokens, *past = (b.input(name, x.dtype, [None, *x.shape[1:2], None, *x.shape[3:]]) for name, x in feed.items())

    def trip(i, _, k, v):
        return i + 1, *step(x=tokens[i], k=k, v=v)

    exe = checked(b.build(b.while_(lambda i, *_: i < 5, trip, (0, tokens[0], *past))[1]), threads=1)
    assert_holds_each_cache_once(exe, feed)
    k = v = feed["k"]
    for token in feed["tokens"]:
        y, k, v = peer.run(None, {"x": token, "k": k, "v": v})
    assert_matches(exe.run(feed), [y])
