"""Encoded arrays and mapped weights in jit functions."""

import gc
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
from jit_support import agree, assert_same
from safetensors.numpy import save_file

import pir
from pir.capture import compilations
from pir.errors import PirError
from pir.weights.encoded import EncodedArray
from pir.weights.loading import LoadedWeights

F32 = np.float32


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(F32) / 8


def encoded(*shape, seed=0, exact=True):
    return pir.quantise(normal(*shape, seed=seed), "q5_0", exact=exact)


def rounded(x):
    spans = x.reshape(*x.shape[:-1], -1, 32)
    top = np.abs(spans).max(-1, keepdims=True)
    return (np.rint(spans * (F32(127) / top)) * (top / F32(127))).reshape(x.shape)


def text_of(function, *args):
    return str(pir.jit(function).program(*args))


def input_count(function):
    return len(function.executables[-1].inputs)


@pytest.fixture
def mapped(tmp_path):
    def load(seed=0):
        tensors = {f"blk.{i}.w": normal(64, 64, seed=seed + i) for i in range(12)} | {"norm": normal(64, seed=seed)}
        save_file(tensors, path := tmp_path / f"{seed}.safetensors", {"layers": "12"})
        return pir.load_weights(path)

    return load


Q, STACK, X, IDS = encoded(6, 64), encoded(3, 6, 64), normal(2, 64), np.array([[0, -1], [5, 2]])

STAY_ENCODED = {
    "matrix": lambda x, ids: x @ Q.T,
    "vector": lambda x, ids: x[0] @ Q.T,
    "rank 3": lambda x, ids: x[None] @ Q.mT,
    "on the left": lambda x, ids: (Q @ x.T, Q @ x[0], Q.dot(x[0]), Q.dot(x.T)),
    "functions": lambda x, ids: (np.matmul(x, np.transpose(Q)), np.dot(x, Q.transpose()), x.dot(Q.T)),
    "narrower operand": lambda x, ids: x.astype(np.float16) @ Q.T,
    "known operand": lambda x, ids: np.ones((1, 64), F32) @ Q.T,
    "run of rows": lambda x, ids: (x @ Q[1:4].T, x @ Q[ids[0, 0] : ids[1, 0]].T),
    "taken rows": lambda x, ids: x @ Q.take_rows(ids[0]).T,
    "matrix of a stack": lambda x, ids: (x @ STACK[1].T, x @ STACK[ids[1, 1]].T, x @ STACK[ids[0, 1]].T),
    "each matrix": lambda x, ids: sum(x @ q.T for q in STACK),
    "picked by a branch": lambda x, ids: x @ (STACK[0] if ids[0, 0] else Q).T,
    "rows": lambda x, ids: (Q[ids], Q[ids[1, 0]], Q[2], Q[[1, 2]], Q[ids.astype(np.uint8) % 6], Q[ids, 3:9]),
}
DECODE = {
    "whole": lambda x, ids: (np.asarray(Q), np.array(Q.T, np.float64), np.asarray(STACK.T)),
    "arithmetic": lambda x, ids: (Q * 2 + x[0], -Q, Q > 0, np.tanh(Q), abs(Q), 1 - Q),
    "methods": lambda x, ids: (Q.sum(0), Q.reshape(12, 32), Q.astype(np.float64), Q.copy(), Q.max(), Q.item(3)),
    "more methods": lambda x, ids: (Q.repeat(2, 0), Q.take(ids, 0), Q.take(ids), Q.trace(), Q.diagonal(), Q.cumprod(0)),
    "other products": lambda x, ids: (x[:, :6] @ Q, Q @ Q.T, x.astype(float) @ Q.T, x @ STACK.mT, Q.T @ x[0, :6]),
    "functions": lambda x, ids: (np.einsum("ij,kj", x, Q), np.concatenate([Q, x]), np.take(Q, ids, axis=0)),
    "subscripts": lambda x, ids: (Q[1, 2], Q[:, 3], Q[::2], Q[Q > 0], Q.T[ids], Q[None], STACK[ids[:, 0] % 3], Q[...]),
    "parts of a stack": lambda x, ids: (STACK[1, 2], STACK[1][ids], STACK[0, :2], STACK.mT[1][ids], STACK.mT[[0, 1]]),
    "facts": lambda x, ids: (Q.shape, Q.T.shape, len(Q), Q.ndim, Q.size, Q.nbytes, Q.dtype, Q.exact, Q.encoding.name),
    "class": lambda x, ids: (isinstance(Q, np.ndarray), isinstance(Q.T, EncodedArray), hasattr(Q, "sum"), Q is Q),
    "rows in a loop": lambda x, ids: [row.sum() for row in Q],
}


@pytest.mark.parametrize("name", STAY_ENCODED)
def test_products_and_lookups_never_decode_the_weight(name):
    agree(STAY_ENCODED[name], (X, IDS))
    text = text_of(STAY_ENCODED[name], X, IDS)
    assert "pir.encoded_" in text and "pir.decode" not in text


@pytest.mark.parametrize("name", DECODE)
def test_any_other_use_gives_what_the_plain_function_does(name):
    agree(DECODE[name], (X, IDS))


WIDE, HEADS = encoded(64, 64), encoded(4, 64, 64)
WHOLE_ROWS = {
    "tensordot": lambda x, ids: np.tensordot(x, WIDE, ([-1], [1])),
    "cut into heads": lambda x, ids: np.einsum("td,hkd->thk", x, WIDE.reshape(4, 16, 64)),
    "stored as heads": lambda x, ids: np.einsum("td,hkd->thk", x, HEADS),
    "joined": lambda x, ids: (x @ HEADS.reshape(-1, 64).T, HEADS.reshape(-1, 64)[ids]),
    "run of columns": lambda x, ids: (x @ WIDE.T[:, 8:40], x @ np.split(WIDE.T, 2, 1)[1]),
    "columns": lambda x, ids: (WIDE.T[:, ids], WIDE.T[:, ids[1, 0]], WIDE.T[:, 7::-2]),
}
BROKEN_ROWS = {
    "reshaped across": lambda x, ids: (x @ WIDE.T.reshape(2, 32, 64).reshape(64, 64), WIDE.reshape(128, 32)[ids]),
    "other order": lambda x, ids: (x @ HEADS.swapaxes(0, 1).reshape(-1, 64).T, x @ HEADS.T.reshape(64, -1)),
    "in the middle": lambda x, ids: (x @ HEADS.mT.reshape(64, -1), x @ HEADS.mT.reshape(-1, 64).T, HEADS.mT[ids % 4]),
    "within rows": lambda x, ids: (WIDE.T[ids], WIDE.T[3:9, 1:4], WIDE.T[ids, ids], x @ WIDE.T.reshape(-1, 64).T),
}


@pytest.mark.parametrize("name", WHOLE_ROWS)
def test_views_that_keep_rows_whole_do_not_decode_the_weight(name):
    compiled = agree(WHOLE_ROWS[name], (X, IDS), opt_level=2)
    assert compiled.executables[-1].memory_stats().peak_bytes < WIDE.size * 4


@pytest.mark.parametrize("name", BROKEN_ROWS)
def test_other_views_give_what_the_plain_function_does(name):
    agree(BROKEN_ROWS[name], (X, IDS), opt_level=2)


def test_what_is_decoded_can_be_written_and_the_weight_cannot():
    def writes_copies(ids):
        whole, rows = np.asarray(Q), Q[ids]
        whole[0] = 1
        rows += 1
        return whole, rows, Q[0]

    def writes_weight(x):
        Q[0] = x

    agree(writes_copies, IDS)
    with pytest.raises(PirError, match="writes to an encoded array"):
        pir.jit(writes_weight)(X[0])


@pytest.mark.parametrize("level", [0, 2])
@pytest.mark.parametrize("function", [lambda i: Q[i], lambda i: Q[np.array([0, i])], lambda i: X @ STACK[i].T])
def test_an_index_out_of_range_is_an_error(function, level):
    compiled = agree(function, 1, opt_level=level)
    for index in (6, -7):
        with pytest.raises(PirError, match="out of range"):
            compiled(index)


@pytest.mark.parametrize("level", [0, 2])
def test_a_product_rounds_its_other_operand_unless_the_weight_is_exact(level):
    q = encoded(6, 64, exact=False)
    got, exact = pir.jit(lambda x: (x @ q.T, x @ np.asarray(q).T), opt_level=level)(X)
    assert_same(got, rounded(X) @ np.asarray(q).T)
    assert_same(exact, X @ q.T)
    assert np.abs(got - exact).max() > 1e-4


@dataclass
class Layer:
    w: object
    norm: object


def over_objects(x, layers):
    for layer in layers:
        x = np.tanh(x * layer.norm @ layer.w.T)
    return x


def over_positions(x, layers):
    for i in range(len(layers)):
        x = np.tanh(x @ layers[i].T)
    return x


def over_names(x, w):
    for i in range(12):
        x = np.tanh((x * w["norm"]) @ w[f"blk.{i}.w"].T)
    return x


def until_small(x, layers):
    while np.abs(x).max() > 0.01:
        for w in layers:
            x = x @ w.T * F32(0.5)
    return x


@pytest.mark.parametrize("kind", ["encoded", "mapped"])
@pytest.mark.parametrize("way", ["argument", "closure"])
@pytest.mark.parametrize("function", [over_objects, over_positions, over_names, until_small])
def test_weights_become_the_programs_own_however_they_are_reached(function, way, kind, mapped):
    w = mapped()
    if kind == "encoded":
        w = LoadedWeights("", {k: pir.quantise(x, "q8_0", exact=True) if x.ndim > 1 else x for k, x in w.items()}, {})
    matrices = [w[f"blk.{i}.w"] for i in range(12)]
    given = {over_objects: [Layer(x, w["norm"]) for x in matrices], over_names: w}.get(function, matrices)
    if way == "argument":
        compiled, arguments = pir.jit(function, opt_level=0), (X, given)
    else:
        compiled, arguments = pir.jit(lambda x: function(x, given), opt_level=0), (X,)
    for _ in range(3):
        assert_same(compiled(*arguments), function(X, given))
    assert len(compiled.executables) == input_count(compiled) == 1
    text = str(compiled.program(*arguments))
    assert text.count("matmul") == 12 and "pir.decode" not in text and "pir.array" not in text


def test_the_run_picks_among_many_encoded_arrays():
    experts = [{"w": encoded(2, 32, seed=seed)} for seed in range(70)]

    def routed(x, picks):
        return sum((x @ experts[e]["w"].T for e in picks), np.zeros((2, 2), F32))

    compiled = agree(routed, (X[:, :32], np.array([0, 69, 34, -35])))
    assert "pir.decode" not in str(compiled.program(X[:, :32], np.array([0])))


def test_a_list_that_grows_in_the_run_holds_them_decoded():
    def last(x, count):
        kept = []
        for i in range(count):
            kept.append(Q if i % 2 else STACK[0])
        return x @ kept[-1].T

    agree(last, (X, 2), (X, 3))


def test_the_mapping_of_weights_reads_as_a_dict(mapped):
    def reads(w):
        found = "norm" in w, "other" in w, len(w), w.get("other"), w.get("norm").sum(), w.metadata["layers"]
        return found, sorted(w)[0], sum(x.sum() for x in w.values()), [k for k, _ in w.items()], dict(w)["norm"] + 1

    agree(reads, mapped())
    with pytest.raises(PirError, match="blk.12.w"):
        pir.jit(lambda w: w["blk.12.w"])(mapped(1))


@pytest.mark.parametrize("level", [0, 2])
def test_another_weight_gives_another_result(level, mapped):
    first, second = mapped(), mapped(50)
    others = [Q, encoded(6, 64, seed=1), Q[:3], pir.quantise(normal(6, 64), "q4_1", exact=True), np.asarray(Q)]
    others += [first["blk.0.w"], first["blk.0.w"].T, second["blk.0.w"]]
    layer = Layer(None, None)
    by_argument = pir.jit(lambda x, w: x @ w.T, opt_level=level)
    by_attribute = pir.jit(lambda x: x @ layer.w.T, opt_level=level)
    for layer.w in [*others, *others[:2]]:
        for _ in range(2):
            assert_same(by_argument(X, layer.w), X @ layer.w.T)
            assert_same(by_attribute(X), X @ layer.w.T)
    agree(lambda w: w["norm"] * 2, first, first, second, first, opt_level=level)


def test_a_new_view_of_the_same_weight_needs_no_compilation(mapped):
    w, compiled = mapped(), pir.jit(lambda x, w: x @ w, opt_level=0)
    for view in (lambda: Q[1:3].T, lambda: w["blk.0.w"].T):
        compiled(X, view())
        before = compiled.executables
        for _ in range(2):
            assert_same(compiled(X, view()), X @ view())
        assert compiled.executables == before


@pytest.mark.parametrize("kind", ["encoded", "array", "mapping"])
def test_ever_new_weights_become_inputs(kind, mapped, monkeypatch):
    monkeypatch.setattr(compilations, "MOST_COMPILATIONS", 2)
    compiled = pir.jit(lambda x, w: x @ (w["blk.0.w"] if kind == "mapping" else w).T)
    for seed in range(6):
        w = encoded(6, 64, seed=seed) if kind == "encoded" else mapped(seed)
        matrix = w if kind == "encoded" else w["blk.0.w"]
        assert_same(compiled(X, w if kind == "mapping" else matrix), X @ matrix.T)
        if seed == 2:
            general = compiled.executables[-1]
    assert compiled.executables[-1] is general and input_count(compiled) == 2


def test_the_compilation_for_a_dropped_weight_is_dropped():
    compiled, q = pir.jit(lambda x, q: x @ q.T), encoded(6, 64, seed=3)
    compiled(X, q), compiled(X, q)
    dropped = weakref.ref(q)
    del q
    gc.collect()
    compiled(X, Q)
    assert dropped() is None and len(compiled.executables) == 1


def test_no_write_to_its_source_changes_an_encoded_array():
    source = Q.blocks.copy()
    q = EncodedArray(np.broadcast_to(source, source.shape), Q.encoding, exact=True)
    compiled = agree(lambda x: x @ q.T, X)
    source[:] = 0
    assert_same((compiled(X), X @ q.T), (X @ Q.T,) * 2)


def test_a_generator_can_use_weights():
    def rows(x, ids):
        for i in ids:
            yield Q[i] @ Q.T + x @ STACK[i % 3].T

    assert_same(list(pir.jit(rows)(X, IDS[1])), list(rows(X, IDS[1])))


@pytest.mark.parametrize("passed", [False, True])
def test_derivatives_pass_through_a_product(passed):
    q = encoded(6, 64, exact=False)
    w, g = np.asarray(q), normal(2, 6)

    def loss(x, weight=q):
        return (x @ weight.T * g).sum()

    def gradient(x):
        return pir.value_and_grad(loss)(x, q) if passed else pir.value_and_grad(loss)(x)

    for function in (gradient, pir.jit(gradient)):
        value, slope = function(X)
        assert_same(value, (rounded(X) @ w.T * g).sum())
        assert_same(slope, g @ w)
    assert_same(pir.jvp(lambda x: x @ q.T, (X,), (X[::-1],)), (rounded(X) @ w.T, X[::-1] @ w.T))


def test_a_mapped_array_can_be_differentiated(mapped):
    w = mapped()["blk.0.w"]
    assert_same(pir.grad(lambda w: (w * w).sum())(w), 2 * w)
    assert_same(pir.jit(lambda w: pir.grad(lambda w: (w * w).sum())(w))(w), 2 * w)


def test_a_map_shares_the_weight():
    def mapped_rows(x, ids):
        def lane(row, i, q):
            return row @ q.T + q[i][:6] + row @ STACK[i % 3].T

        return pir.vmap(lane, (0, 0, None))(x, ids[1], Q)

    agree(mapped_rows, (X, IDS), opt_level=2)


def test_a_builder_takes_an_encoded_array():
    b = pir.Builder()
    x, ids = b.input("x", F32, [None, 64]), b.input("ids", np.int64, [None, None])
    program = b.build(x @ Q.T, b.constant(Q)[ids], x[0] + Q)
    assert_same(pir.compile(program).run({"x": X, "ids": IDS}), [X @ Q.T, Q[IDS], X[0] + Q])
    assert "pir.encoded_matmul" in str(program)
