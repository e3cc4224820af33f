"""Programs that take replies to their items: from the builder, from text and from C."""

import pickle

import numpy as np
import pytest
from commands import pir_opt, pir_run, written
from cuda_support import emulated, gpu  # noqa: F401
from library_support import DONE, INPUT, MEMORY, OK, Caller, array, conversing, made, needs_cc, tensor
from support import assert_matches, checked, parse, to_host

import pir
from pir.base.dtypes import named
from pir.errors import InputError, MemoryLimitError, PirError

X = np.arange(12, dtype="f4").reshape(4, 3)
REPLIES = [(X[::2], 2.0), None, (X[:0], 1.0), (X.T.copy().T, 0.5), (X[:1], -1.0)]


def expected_items():
    items = [X]
    for reply in REPLIES:
        items.append(items[-1] if reply is None else np.concatenate([items[-1], reply[0] * reply[1]]))
    return [*items[:-1], np.int64(len(items[-1]))], items[-1]


def assert_converses(exe):
    stream, (items, result) = exe.stream({"first": X}), expected_items()
    replies = [None, *(reply and {"rows": reply[0], "scale": reply[1]} for reply in REPLIES)]
    assert_matches([to_host(stream.send(reply)) for reply in replies], items)
    with pytest.raises(StopIteration) as end:
        stream.send("the last item takes no reply")
    assert_matches(to_host(end.value.value[0]), result)
    assert exe.memory_stats().live_bytes == 0


def test_replies_reach_the_program(level):
    assert_converses(checked(conversing(), level))


def test_on_the_gpu(gpu, level):  # noqa: F811
    exe = pir.compile(conversing(), device="cuda", opt_level=level, check_leaks=True)
    assert_converses(exe)
    stream = exe.stream({"first": X})
    assert_matches(to_host(stream.send({"rows": next(stream), "scale": 2})), np.concatenate([X, 2 * X]))


def test_every_stored_form(tmp_path):
    program = conversing()
    program.save(text := tmp_path / "a.pir")
    assert pir_opt(text, "--generic", "-p", "canonicalize,cse,dce", "-o", tmp_path / "b.mlir").status == 0
    for other in (pir.load(text), pir.load(tmp_path / "b.mlir"), pickle.loads(pickle.dumps(program))):
        assert_converses(checked(other, 0))
    pir.compile(program, threads=1).save(tmp_path / "c.pirc")
    assert_converses(pir.load_executable(tmp_path / "c.pirc"))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "bfloat16", "complex64", "complex128"])
def test_any_dtype_and_parts_that_nothing_reads(level, dtype):
    b, x = pir.Builder(), X.astype(named(dtype))
    is_sent, (number, _, rows) = b.send(0, reply=(x[0, 0], x, x))
    b.send(1, reply=x)
    exe = checked(b.build(is_sent, number, rows), level)
    for reply, expected in (((x[1, 1], x, x[1:]), [True, x[1, 1], x[1:]]), (None, [False, x[0, 0], x[:0, :0]])):
        stream = exe.stream()
        assert [next(stream), stream.send(reply)] == [0, 1]
        with pytest.raises(StopIteration) as end:
            stream.send(x)
        assert_matches(end.value.value, [*map(np.asarray, expected)])


def test_a_call_passes_replies_on_and_state_is_committed(level):
    b = pir.Builder()
    (rows,) = conversing()(first=b.input("first", "float32", [None, None]))
    b.assign(b.state("count", 0), b.dim(rows, 0))
    assert_converses(exe := checked(b.build(rows), level))
    assert exe.weights["count"] == len(expected_items()[1])


def test_a_reply_that_does_not_fit_leaves_the_stream_usable(level):
    stream = checked(conversing(), level).stream({"first": X})
    with pytest.raises(TypeError, match="just-started generator"):
        stream.send({"rows": X, "scale": 1})
    next(stream)
    for reply, message in (
        ((X, 1), r"'reply' is a tuple of 2, but the program takes a dict with the keys \['rows', 'scale'\]"),
        ({"rows": X[0], "scale": 1}, r"'reply.rows' has shape \[3\], but the program takes \[\?, \?\]"),
        ({"rows": X.astype("f8"), "scale": 1}, "'reply.rows' has dtype float64"),
        ({"rows": X, "scale": "one"}, "'reply.scale' cannot be read"),
    ):
        with pytest.raises(InputError, match=f"library_support.py.*{message}"):
            stream.send(reply)
    assert len(stream.send({"rows": [[1, 2, 3]], "scale": 1})) == 5


def test_a_reply_counts_toward_the_limit(level):
    exe = pir.compile(conversing(), opt_level=level, memory_limit=4096, check_leaks=True)
    next(stream := exe.stream({"first": X}))
    with pytest.raises(MemoryLimitError, match="library_support.py"):
        stream.send({"rows": np.ones((1000, 3), "f4"), "scale": 1})
    assert exe.memory_stats().live_bytes == 0 and list(stream) == []


ADDING = """pir.program version 1 () {
  %total = pir.while true (%sum = 0) {
    %sent, %n = pir.send %sum {SETTINGS}
    %next = pir.add %sum, %n
    pir.yield %sent, %next
  }
  pir.return %total
}"""


def test_text(tmp_path):
    text = ADDING.replace("SETTINGS", 'dtypes = ["i64"], ranks = [0]')
    stream = checked(parse(text), 2).stream()
    assert [next(stream), stream.send(2), stream.send(3), *stream] == [0, 2, 5]
    assert pir_run(written(tmp_path / "adding.pir", text)).out == "item0: int64 [] = 0\nout0: int64 [] = 0\n"
    for settings, message in (
        ('dtypes = ["i64"]', "a dtype and a rank for each"),
        ('dtypes = ["i7"], ranks = [0]', "a dtype and a rank for each"),
        ('dtypes = ["i64"], ranks = [-1]', "ranks of a reply"),
        ('dtypes = ["i64"], ranks = [0], reply = "(0, 1)"', "its form must number"),
    ):
        with pytest.raises(PirError, match=message):
            parse(ADDING.replace("SETTINGS", settings))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return made(conversing(), tmp_path_factory.mktemp("conversing"), threads=1)[1]


@needs_cc
def test_from_c(library):
    items, result = expected_items()
    with Caller(library) as c:
        tensors = [{"dtype": "float32", "shape": [None, None]}, {"dtype": "float32", "shape": []}]
        assert c.signature["items"][0]["reply"] == {"form": "{'rows': 0, 'scale': 1}", "tensors": tensors}
        c.start(X)
        for reply, expected in zip([None, *REPLIES], items, strict=True):
            status, (item,) = c.send_raw(*((reply[0], np.float32(reply[1])) if reply else ()))
            assert status == OK
            assert_matches(array(item), expected)
        assert c.send_raw(X)[0] == c.send_raw(X)[0] == DONE
        assert_matches(c.results(), [result])
    assert "its reply: float32 [?, ?], float32 []" in library.with_suffix(".h").read_text()


@needs_cc
def test_from_c_a_wrong_reply_keeps_the_stream_and_its_item(library):
    one = np.float32(1)
    with Caller(library, memory_limit=4096) as c:
        c.start(X)
        assert c.send_raw(X, one)[0] == INPUT and b"just started" in c.c.pir_error(c.runner)
        (item,) = c.next_raw()
        for reply, message in (
            ((X,), "in the reply is 1, but this item takes 2"),
            ((X, 1.0), "the sent 'reply.scale' has dtype float64, but the program takes float32"),
            ((X[0], one), "the sent 'reply.rows' has shape [3], but the program takes [?, ?]"),
            ((tensor(X, data=None), one), "its data is null"),
        ):
            assert c.send_raw(*reply)[0] == INPUT
            error = c.c.pir_error(c.runner).decode()
            assert message in error and "library_support.py" in error
        status, (twice,) = c.send_raw(item, one)
        assert status == OK and c.c.pir_error(c.runner) == b""
        assert_matches(array(twice), np.concatenate([X, X]))
        live = [(c.send_raw(X[:0], one)[0], c.memory()[0]) for _ in range(20)]
        assert set(live[1:]) == {live[1]}
        assert c.send_raw(np.ones((1000, 3), "f4"), one)[0] == MEMORY and c.memory()[0] == 0
