"""An export's files as people hand them over: found by any name, and explained when they are wrong."""

import gc
import json
import random
import tracemalloc
import weakref

import numpy as np
import pytest
from paddle_support import Export, record, tensor
from support import assert_matches, corpus_cases, run

import pir
from pir.errors import LoadError, UnsupportedError
from pir.formats.paddle import load_paddle

X = np.float32([[1, 2]])
W = np.float32([[1, 2, 3], [4, 5, 6]])
B = np.float32([10, 20, 30])


def linear(weight=W):
    """The names sort in another order than the ops, and than their numbers."""
    e = Export()
    e.weight("lstm_0.dropout_state", np.zeros((), np.uint8), persistable=False)
    w, b = e.weight("linear_2.w_0", weight), e.weight("linear_10.b_0", B)
    e.fetch(e.op("add", e.op("matmul", e.input("x", X, [-1, len(weight)]), w), b))
    return e


def check(path):
    assert_matches(run(pir.load(path), {"x": X}, 0), [X @ W + B])


def refused(path, message):
    with pytest.raises(LoadError, match=message):
        pir.load(path)


def test_a_file_a_folder_and_a_prefix_all_load(tmp_path):
    linear().save(tmp_path, "net v1.2")
    (tmp_path / "config.json").write_text("{}")
    for name in ("net v1.2.json", "net v1.2", ""):
        check(tmp_path / name)
    assert pir.load(tmp_path).inputs == [pir.Port("x", (None, 2), np.dtype(np.float32))]
    linear().save(tmp_path, "other")
    refused(tmp_path, "several exports.*net v1.2.json, other.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again(tmp_path, encoding):
    path = linear().save(tmp_path)
    text = json.dumps(json.loads(path.read_text()), indent="\t").replace("\n", "\r\n")
    path.unlink()
    (tmp_path / "model.JSON").write_bytes(text.encode(encoding))
    (tmp_path / "model.pdiparams").rename(tmp_path / "model.PDIPARAMS")
    check(tmp_path / "model.JSON")
    check(tmp_path)


def test_a_legacy_model_is_told_how_to_export_again(tmp_path):
    (tmp_path / "model.pdmodel").write_bytes(b"\n\x80\x01")
    for name in ("model.pdmodel", "model", ""):
        refused(tmp_path / name, "Export the model again with paddle.jit.save")
    linear().save(tmp_path)
    check(tmp_path)
    refused(tmp_path / "model.pdmodel", "did you mean .*model.json")


WRONG_WEIGHTS = {
    r"another model: the program's 'linear_2.w_0' is float32\[2, 3\], but the file has float32\[3, 2\]": [B, W.T],
    "another model: .* has float64": [B.astype(float), W],
    "another model: it has 1 weights, but the program has 2": [B],
    "another model: the file goes on": [B, W, B],
}


@pytest.mark.parametrize("message", WRONG_WEIGHTS, ids=["shape", "dtype", "fewer", "more"])
def test_the_weights_of_another_model_are_refused(tmp_path, message):
    path = linear().save(tmp_path)
    path.with_suffix(".pdiparams").write_bytes(b"".join(map(record, WRONG_WEIGHTS[message])))
    refused(path, f"model.pdiparams: .*{message}")


@pytest.mark.parametrize("suffix", [".json", ".pdiparams"])
def test_every_truncation_and_a_git_lfs_pointer_are_named(tmp_path, suffix):
    path = linear().save(tmp_path)
    broken = path.with_suffix(suffix)
    data = broken.read_bytes()
    for length in range(1, len(data)):
        broken.write_bytes(data[:length])
        refused(path, f"model{suffix}.*truncated")
    broken.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    refused(path, f"model{suffix}: this is a Git LFS pointer")
    broken.write_bytes(b"")
    refused(path, f"model{suffix}: the file is empty")
    broken.unlink()
    refused(path, f"model{suffix}: .*(missing|no such file)")


def test_other_json_and_other_versions_are_refused(tmp_path):
    refused(linear().save(tmp_path, version=5), "version is 5; pir reads 1 to 4")
    for text, message in (('{"vocab": []}', "not a Paddle PIR export"), ("[" * 100_000, "nested too deeply")):
        (tmp_path / "model.json").write_text(text)
        refused(tmp_path / "model.json", message)


def test_one_message_lists_every_missing_op(tmp_path):
    e = Export()
    x = e.op("3.my_op", e.input("x", X))
    e.fetch(*e.if_(x, [tensor([])], lambda: [e.op("svd", x)], lambda: [e.op("fft_c2c", e.op("svd", x))]))
    with pytest.raises(UnsupportedError, match="not supported: custom_op.my_op, fft_c2c, svd$") as caught:
        pir.load(e.save(tmp_path))
    assert [port.name for port in (*caught.value.inputs, *caught.value.outputs)] == ["x", "out0"]


def test_a_value_cannot_leave_its_region(tmp_path):
    e, inner = Export(), []
    e.if_(e.input("flag", True), [], lambda: inner.append(e.full(1)) or [], list)
    e.fetch(*inner)
    refused(e.save(tmp_path), "fetch.*outside its region")


@pytest.mark.parametrize("depth", [60, 100])
def test_deep_nests_work_or_are_refused(tmp_path, depth):
    e = Export()
    flag, x = e.input("flag", True), e.input("x", X)

    def nest(left):
        return e.if_(flag, [tensor([1, 2])], lambda: nest(left - 1), lambda: [x]) if left else [e.op("square", x)]

    e.fetch(*nest(depth))
    if depth == 60:
        assert_matches(run(pir.load(e.save(tmp_path)), e.feeds, 0), [X * X])
    else:
        with pytest.raises(pir.PirError, match="nested more than 64 deep"):
            pir.load(e.save(tmp_path))


def test_weights_are_held_once(tmp_path):
    weight = np.ones((1_000_000, 3), np.float32)
    path = linear(weight).save(tmp_path)
    pir.load(path)
    tracemalloc.start()
    try:
        pir.load(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert weight.nbytes < peak < 1.1 * weight.nbytes


def test_each_weight_can_be_freed_alone(tmp_path):
    """Nothing of the import holds one, even before a collection of cycles."""
    path = linear().save(tmp_path)
    gc.disable()
    try:
        weights = load_paddle(path).weights
        assert all(array.flags.owndata for array in weights.values())
        dropped = weakref.ref(weights.pop("linear_2.w_0"))
        assert dropped() is None and list(weights) == ["linear_10.b_0"]
    finally:
        gc.enable()


def containers(item):
    if isinstance(item, dict | list):
        for key in item if isinstance(item, dict) else range(len(item)):
            yield item, key
            yield from containers(item[key])


def mutate(document, rng):
    """Drops an entry, or replaces it by an odd value or by one of its own kind from elsewhere in the file."""
    slots = list(containers(document))
    if rng.random() < 0.6:  # ids, attributes and op names lead past the reader, into the rules
        slots = [(item, key) for item, key in slots if key in ("%", "D") or (key == "#" and "I" in item)]
    item, key = rng.choice(slots)
    action = rng.random()
    if action < 0.1:
        del item[key]
    elif action < 0.5:
        item[key] = rng.choice([None, True, 0, 1, -1, -7, 2**31, 2**63 - 1, 2**70, 0.5, 1e308, "", [], [0], [-1], {}])
    else:
        item[key] = json.loads(json.dumps(rng.choice([other[k] for other, k in slots if k == key])))


def fuzz(folder, scratch, rounds, seed=0):
    """How many of the damaged copies were refused. Anything but a PirError escapes."""
    rng, text, refusals = random.Random(f"{folder.name}{seed}"), (folder / "model.json").read_text(), 0
    weights = b"".join(path.read_bytes() for path in folder.glob("model.pdiparams"))
    for _ in range(rounds):
        document, data = json.loads(text), bytearray(weights)
        if data and rng.random() < 0.15:
            data[rng.randrange(min(len(data), 200))] = rng.randrange(256)
        else:
            mutate(document, rng)
        (scratch / "model.json").write_text(json.dumps(document))
        (scratch / "model.pdiparams").write_bytes(data)
        try:
            pir.load(scratch / "model.json")
        except pir.PirError as error:
            assert error.place
            refusals += 1
    return refusals


def test_a_damaged_export_never_ends_in_a_traceback(tmp_path):
    (source := tmp_path / "source").mkdir()
    linear().save(source)
    assert 100 < fuzz(source, tmp_path, 400) < 400


@pytest.mark.parametrize("folder", corpus_cases("paddle"))
def test_a_damaged_corpus_case_never_ends_in_a_traceback(folder, tmp_path):
    assert fuzz(folder, tmp_path, 12)


def test_an_export_with_no_flags_still_has_no_record_for_a_dropout_state(tmp_path):
    e, w = Export(), np.float32([[2]])
    state = e.weight("a.dropout_state", np.zeros((), np.uint8), persistable=False)
    weights = [e.weight(f"w{i}", values) for i, values in enumerate([w, w / 4, w[0] * 0, w[0] / 2])]
    for op in e.ops:
        del op["OA"]
    x, start = e.input("x", np.ones((2, 1, 1), np.float32)), e.op("0.combine", e.full(0, [1, 1, 1]))
    e.fetch(e.op("rnn", x, start, e.op("0.combine", *weights), 0, state, mode="RNN_RELU"))
    assert run(pir.load(e.save(tmp_path)), e.feeds, 0)[0].ravel().tolist() == [3, 4.5]
