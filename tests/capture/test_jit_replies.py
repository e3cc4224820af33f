"""Generators that are sent values, under pir.jit."""

import gc
from collections.abc import Generator
from typing import Literal, NamedTuple

import numpy as np
import pytest
from cuda_support import emulated, gpu  # noqa: F401
from jit_support import assert_same
from numpy.typing import NDArray

import pir
from pir.capture import streams
from pir.errors import InputError

QUICK = {"opt_level": 0, "threads": 1, "check_leaks": True}
TABLE = np.arange(24, dtype=np.float32).reshape(8, 3)


def ints(*numbers):
    return np.array(numbers, np.int64)


def talk(stream, replies):
    """The items, and then the result if the stream ends."""
    seen = []
    try:
        for reply in (None, *replies):
            seen.append(stream.send(reply))
    except StopIteration as end:
        seen.append(("returned", end.value))
    stream.close()
    return seen


def turn(cache, count):
    for token in range(count):
        cache = np.append(cache, token)
        stop = yield token
        if stop:
            break
    return cache


def running_total(total):
    while True:
        reply = yield total
        if reply is not None:
            total += reply


def forced(token):
    for _ in range(20):
        reply = yield token
        token = (token * 3 + 1) % 8 if reply is None else reply


def extending(ids):
    while len(ids) < 9:
        more = yield ids.sum()
        if more is not None:
            ids = np.concatenate([ids, more])
    return ids


def embedded(cache):
    while True:
        request = yield cache.sum(0)
        if request is not None:
            ids, temperature = request
            assert temperature > 0
            cache = np.concatenate([cache, TABLE[ids]]) / temperature


def in_an_expression(x):
    while True:
        x = x + (yield x * 2)


def two_yields(x):
    for i in range(4):
        scale = yield i
        rows = yield x * (scale or 1)
        yield "no reply"
        if rows is not None:
            x = x + rows


def delegating(cache):
    for count in range(2, 5):
        cache = yield from turn(cache, count)
        yield len(cache)
    return cache


def by_key(x):
    while True:
        request = yield x.sum()
        if request is not None:
            x = x[request["start"] :] * request["scale"]


def measured(total):
    while True:
        chunk = yield total
        for item in chunk:
            total = total + item


def by_position(x):
    while True:
        reply = yield x.sum()
        if reply is not None:
            x = np.concatenate([x, reply[0]]) * -reply[1]


def averaging():
    total, count, average = 0.0, 0, None
    while True:
        total += yield average
        count += 1
        average = total / count


INFERRED = {
    by_position: ((np.ones(1),), [(np.ones(2), 2.0), None, (np.ones(3), 0.5)]),
    averaging: ((), [1.0, 2.0]),
    turn: ((ints(), 9), [False, None, True]),
    running_total: ((0,), [3, None, -1, 2**40]),
    forced: ((1,), [None, 5, None, None, 0]),
    extending: ((ints(1),), [ints(2, 3), None, ints(), ints(4), ints(5, 6, 7, 8, 9)]),
    embedded: ((TABLE[:1],), [(ints(1, 2), 0.5), None, (ints(7, 0, 3), 2.0)]),
    in_an_expression: ((np.ones(2),), [np.arange(2.0), np.ones(2)]),
    two_yields: ((np.ones(2),), [2.0, np.arange(2.0), 7, None, None, None, 0.5, np.ones(2)]),
    delegating: ((ints(),), [None, None, None, True, None, False, True, None]),
    by_key: ((np.arange(5.0),), [{"start": 1, "scale": 2.0}, None, {"start": 2, "scale": 0.5}]),
    measured: ((0.0,), [np.arange(3.0), np.ones(5)]),
}


def name_of(function):
    return function.__name__


@pytest.mark.parametrize("function", INFERRED, ids=name_of)
def test_replies_are_inferred_from_their_use(function, level):
    arguments, replies = INFERRED[function]
    compiled = pir.jit(function, **QUICK | {"opt_level": level})
    assert_same(talk(compiled(*arguments), replies), talk(function(*arguments), replies))
    (exe,) = compiled.executables
    assert exe.memory_stats().live_bytes == 0


def test_a_compiled_file_takes_replies(tmp_path):
    arguments, replies = INFERRED[embedded]
    pir.compile(pir.jit(embedded).program(*arguments), threads=1, check_leaks=True).save(tmp_path / "chat.pirc")
    stream = pir.load_executable(tmp_path / "chat.pirc").stream({"cache": arguments[0]})
    assert_same(talk(stream, replies), talk(embedded(*arguments), replies))


def test_a_programs_item_may_be_none():
    program = pir.jit(averaging).program()
    assert str(program).count("pir.send") == 2
    assert talk(pir.compile(program, **QUICK).stream(), [1, 2]) == [None, 1, 1.5]


def echo(first):
    reply = first
    while True:
        reply = yield reply


class Request(NamedTuple):
    ids: NDArray[np.int64]
    temperature: float


def commanded(total):
    while True:
        reply = yield total
        if reply == "stop":
            return total
        total += reply


def sampling(seed):
    rng, token = np.random.default_rng(seed), 0
    while True:
        reply = yield token
        token = int(rng.integers(1000)) if reply is None else reply


def listed(tokens):
    tokens = list(tokens)
    while True:
        tokens.extend((yield sum(tokens), len(tokens)))


@pytest.mark.parametrize(
    ("function", "arguments", "replies"),
    [
        (running_total, (0,), [None, None, 0.5, 2.5]),
        (running_total, (0,), [1, 2, 0.5, 3, np.float32(2)]),
        (forced, (1,), [None, np.int32(5), None]),
        (turn, (ints(), 9), [0, 0, 2]),
        (echo, (1,), [np.ones((2, 2), np.float32), None, np.ones((1, 3), np.float32)]),
        (echo, (1,), [(1, ints(2)), (2.5, ints(3, 4)), Request(ints(1), 2.0), {"a": None, "b": 1j}]),
        (sampling, (1,), [None, None, np.int32(3), None]),
        (commanded, (0,), [1, 2, "stop"]),
        (listed, ((1,),), [[2, 3], [], [4] * 50]),
    ],
)
def test_a_stream_is_compiled_again_for_another_type(function, arguments, replies):
    compiled, expected = pir.jit(function, **QUICK), talk(function(*arguments), replies)
    assert_same(talk(compiled(*arguments), replies), expected)
    executables = compiled.executables
    assert_same(talk(compiled(*arguments), replies), expected)
    assert compiled.executables == executables
    assert [exe.memory_stats().live_bytes for exe in executables] == [0] * len(executables)


def test_running_again_repeats_no_print_and_reads_the_first_arguments(capsys):
    def loud(x):
        print("start")
        while True:
            x = x + (yield x.sum())
            print("sum", x.sum())

    stream = pir.jit(loud, **QUICK)(x := np.ones(2))
    assert [next(stream), stream.send(np.ones(2))] == [2, 4]
    x[:] = 100
    assert stream.send(3) == 10
    assert capsys.readouterr().out == "start\nsum 4.0\nsum 10.0\n"


def test_a_stream_that_cannot_run_again_asks_for_an_annotation():
    scale = np.ones(1)

    def noisy(total, rng):
        while True:
            total += (yield total) * rng.integers(1, 2)

    def scaled(total):
        while True:
            total += yield total * scale[0]

    cases = [
        (pir.jit(noisy, **QUICK)(0, np.random.default_rng(0)), 1, "would repeat the use of random generator"),
        (pir.jit(running_total, **QUICK)(0), streams.MOST_REPLIES + 1, "more than 32 replies"),
        (pir.jit(scaled, **QUICK)(0), 1, "has changed since its start"),
    ]
    for stream, count, reason in cases:
        assert [next(stream), *(stream.send(1) for _ in range(count))][-1] == count
        scale[0] += "changed" in reason
        with pytest.raises(InputError, match=rf"type float, but this yield takes int.*{reason}.*`reply: float \|"):
            stream.send(0.5)
        assert stream.send(1) == count + 1


def test_a_program_has_the_types_of_the_latest_call():
    compiled = pir.jit(running_total, **QUICK)
    assert 'dtypes = ["i64"]' in str(compiled.program(0))
    talk(compiled(0), [np.int8(1)])
    assert 'dtypes = ["i8"]' in str(compiled.program(0))


@pytest.mark.parametrize("wrong", ["text", object(), 2**70, np.array(["a"]), (1, 2)])
def test_a_reply_that_the_function_cannot_use_leaves_the_stream_usable(wrong):
    compiled = pir.jit(running_total, **QUICK)
    stream = compiled(0)
    assert [next(stream), stream.send(2)] == [0, 2]
    with pytest.raises(pir.PirError, match="test_jit_replies.py"):
        stream.send(wrong)
    assert stream.send(3) == 5
    assert len(compiled.executables) == 1


def serving(total) -> Generator[float, Request | None, None]:
    while True:
        request = yield total
        if request is not None:
            total += float(request.ids.sum()) * request.temperature


def annotated(x):
    while True:
        reply: tuple[int, np.ndarray[tuple[int, int], np.dtype[np.float32]]] | None = yield x
        if reply is not None:
            x = reply[1] * reply[0]


def several(total):
    while True:
        reply: int | list[float] | Literal["stop"] = yield total
        if reply == "stop":
            return
        total += reply if isinstance(reply, int) else sum(reply)


def any_rank(x):
    while True:
        x: NDArray[np.float32] = yield x.sum()


@pytest.mark.parametrize(
    ("function", "first", "replies", "wrong"),
    [
        (serving, 0.0, [Request(ints(1, 2), 0.5), None, Request(ints(), 1.0)], [3, (np.ones(2), 1.0)]),
        (annotated, TABLE, [(2, TABLE[:2]), None, (3, TABLE.T)], [(1.5, TABLE), (1, TABLE[0]), (1,), "text"]),
        (several, 0.0, [1, [0.5, 2.0], [], "stop"], [0.5, "go", ints(1)]),
        (any_rank, TABLE, [TABLE[0], TABLE, TABLE[1]], [np.ones(3)]),
    ],
)
def test_an_annotation_fixes_the_type(function, first, replies, wrong):
    compiled = pir.jit(function, **QUICK)
    stream = compiled(first)
    next(stream)
    for reply in wrong:
        with pytest.raises(InputError, match=r"(?s)test_jit_replies.py.*but this yield takes.*= yield"):
            stream.send(reply)
    assert len(compiled.executables) == 1
    assert_same(talk(compiled(first), replies), talk(function(first), replies))
    assert_same(stream.send(replies[0]), talk(function(first), replies)[1])


def test_a_declared_type_takes_what_converts_to_it():
    assert talk(pir.jit(serving, **QUICK)(0.0), [([1, 2], 2), (ints(1), np.float32(0.5))]) == [0, 6, 6.5]


def test_a_program_takes_one_type():
    with pytest.raises(pir.PirError, match="a program's reply has one type"):
        pir.jit(several).program(0.0)


@pytest.mark.parametrize("function", [in_an_expression, pir.jit(in_an_expression, **QUICK)], ids=["plain", "jit"])
def test_the_protocol_is_pythons(function):
    stream = function(1)
    assert isinstance(stream, Generator) and iter(stream) is stream
    with pytest.raises(TypeError, match="can't send non-None value to a just-started generator"):
        stream.send(1)
    assert [next(stream), stream.send(2)] == [2, 6]
    with pytest.raises(TypeError, match="NoneType"):
        next(stream)
    with pytest.raises(StopIteration):
        stream.send(1)
    for end in ("close", "throw"):
        next(stream := function(1))
        if end == "close":
            stream.close()
        else:
            with pytest.raises(KeyError):
                stream.throw(KeyError("stop"))
        with pytest.raises(StopIteration):
            stream.send(1)


def test_a_loop_in_a_jit_function_sends_none():
    def outer(cache, limit):
        total = 0
        for n in delegating(cache):
            total += n
            if total > limit:
                break
        return total

    compiled = pir.jit(outer, **QUICK)
    assert [compiled(ints(), limit) for limit in (3, 99)] == [outer(ints(), limit) for limit in (3, 99)]
    with pytest.raises(pir.PirError, match="assign it to a variable first"):
        pir.jit(lambda x: next(in_an_expression(x)), **QUICK)(1)


def test_what_was_sent_is_copied_and_cannot_be_written():
    stream, sent = pir.jit(extending, **QUICK)(ints(1)), ints(2)
    assert [next(stream), stream.send(sent), sent.fill(100), next(stream)] == [1, 3, None, 3]

    def writing():
        reply: NDArray[np.int64] = yield 0
        if reply is not None:
            reply[0] = 1

    with pytest.raises(pir.PirError, match="what line .* was sent"):
        talk(pir.jit(writing, **QUICK)(), [ints(0)])


def cached(rows):
    cache, length = np.zeros((rows, 256), np.float32), 0
    while True:
        ids = yield cache[length % rows, 0]
        if ids is not None:
            assert len(ids) < 50, "too long"
            for token in ids:
                cache[length % rows] += token
                length += 1


@pytest.mark.parametrize("end", ["close", "drop", "error"])
def test_a_paused_stream_keeps_one_cache_and_frees_it_at_its_end(level, end):
    compiled = pir.jit(cached, **QUICK | {"opt_level": max(level, 1)})
    stream = compiled(1024)
    next(stream)
    stats = []
    for _ in range(3):
        for length in range(20):
            stream.send(np.ones(length, np.float32))
        stats.append(compiled.executables[-1].memory_stats())
    assert stats[1] == stats[2] and 1 <= stats[2].live_bytes / 2**20 < 1.1
    gc.disable()
    try:
        if end == "error":
            with pytest.raises(AssertionError, match="too long"):
                stream.send(np.ones(50, np.float32))
        else:
            stream = stream.close() if end == "close" else None
        stats = compiled.executables[-1].memory_stats()
        assert stats.live_bytes == 0 and stats.peak_bytes / 2**20 < 1.1
    finally:
        gc.enable()


def test_replies_on_a_gpu(gpu):  # noqa: F811
    arguments, replies = INFERRED[embedded]
    items = talk(pir.jit(embedded, device="cuda", check_leaks=True)(*arguments), replies)
    assert_same([item.get() for item in items], talk(embedded(*arguments), replies))


def test_a_path_that_no_run_takes_fails_no_native_loop():
    def steps(token, count):
        for i in range(count):
            token = token * 3 + 1
            if i > 100:
                token = None
        return token

    assert pir.jit(steps, threads=1)(1, 3) == steps(1, 3)


@pytest.mark.parametrize(
    "use", [lambda z: z - np.ones(2), lambda z: np.dot(z, TABLE[:2]), lambda z: np.reshape(z, (2, 1))]
)
def test_a_list_meets_arrays_that_an_empty_list_would_not_fit(use):
    def filtered():
        item = 0
        while True:
            reading: list[int] = yield item
            item = use(reading)

    compiled, replies = pir.jit(filtered, **QUICK), [[1, 2], [3, 5]]
    assert_same(talk(compiled(), replies), talk(filtered(), replies))
    with pytest.raises(ValueError, match="test_jit_replies.py"):
        talk(compiled(), [[]])


def test_the_parts_of_a_declared_tuple_may_have_several_types():
    def calculator():
        total = 0.0
        while True:
            order: tuple[Literal["add", "scale"], float | None] = yield total
            name, number = order
            if number is not None:
                total = total + number if name == "add" else total * number

    replies = [("add", 1)] * (streams.MOST_REPLIES + 1) + [("scale", 0.5), ("add", None)]
    assert talk(pir.jit(calculator, **QUICK)(), replies) == talk(calculator(), replies)


@pytest.mark.parametrize(
    ("late", "advice"),
    [
        ("stop", "`reply: Literal['stop'] | int | None = yield"),
        (("add", 1.5), "`reply: tuple[Literal['add'], float] | int | None = yield"),
        ({"add": 1}, "send a tuple or a NamedTuple"),
    ],
)
def test_the_advice_for_a_late_type_is_an_annotation_that_works(late, advice):
    stream = pir.jit(running_total, **QUICK)(0)
    for reply in [None] + [1] * (streams.MOST_REPLIES + 1):
        stream.send(reply)
    with pytest.raises(InputError) as caught:
        stream.send(late)
    assert advice in str(caught.value)


def test_a_yield_inside_a_manager_is_refused_since_closing_could_not_leave_it():
    class Loud:
        def __enter__(self):
            return self

        def __exit__(self, *error):
            print("left")

    def inner(n):
        with Loud():
            yield from range(n)

    def outer(n):
        yield from inner(n)

    def quiet(n):
        with np.errstate(all="ignore"):
            yield n

    for function in inner, outer:
        with pytest.raises(pir.PirError, match="cannot `yield` inside a `with`"):
            next(pir.jit(function)(3))
    assert list(pir.jit(quiet)(3)) == [3]
    assert pir.jit(lambda n: sum(inner(n)))(4) == 6
