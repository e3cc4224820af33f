"""The text format: what it promises to keep, its round trips, its messages and its limits."""

import random
import re

import numpy as np
import pytest
from commands import COLLATZ, NEWTON
from support import ROOT, assert_matches, parse, run

import pir
from pir.base.dtypes import finfo, kind_of
from pir.dialects.base import OPS
from pir.dialects.printer import print_module
from pir.dialects.program import Module
from pir.dialects.types import DTYPES
from pir.dialects.verify import MAX_DEPTH, MAX_OPS, verify
from pir.formats.load import parse_text
from pir.formats.text import MAX_LISTED

SAMPLE = ROOT / "tests" / "data" / "format_1.pir"


def text_of(program):
    return print_module(Module.view(program))


def wrapped(body):
    return f"pir.program version 1 (%x: tensor<2xf32>, %c: tensor<i1>) {{\n{body}\npir.return %y\n}}"


def error_of(text):
    with pytest.raises(pir.PirError) as caught:
        parse(text)
    return str(caught.value)


@pytest.mark.parametrize("name", ["format_1.pir", "generic_1.mlir"])
def test_version_1_is_still_read(name, level, device):
    inputs = {"x": [[1, 2]], 'use "it"\né': True, "any": [0.25], "items": [[1], [2, 3], [4]], "größe.$1": 3}
    program = pir.load(SAMPLE.with_name(name))
    outputs = run(program, inputs, level, device)
    items = [np.int32([1]), np.int32([2, 3]), np.int32([4])]
    expected = [np.float16([np.inf, -np.inf, np.nan, 0, np.nan]), np.uint8([7] * 3), np.ones((10, 10), np.int16)]
    expected += [np.ones((0, 3), np.uint16), np.array([True, False]), np.uint64(2**64 - 1), np.int8(-128)]
    expected += [np.uint32(0xFF00), np.float32([2080]), np.float32([-5 / 6, 5 / 6]), np.int32([[12, 23]])]
    expected += [np.int32([1, -2]), np.float64([0.25]), np.float32([1, 3, 5]), np.int64(1), np.int32([1, 2, 3])]
    assert_matches(outputs, [*expected, items[2], items])
    assert outputs[0].view(np.uint16)[3:].tolist() == [0x8000, 0x7E01]
    assert program.inputs[0].shape == ("batch", 2) and program.outputs[-1].name == "the list"


def test_printing_is_stable():
    text = print_module(Module.view(pir.load(SAMPLE)), locations=True)
    assert 'loc("model.py":3:9)' in text and 'loc("model.onnx" node "/net/Add")' in text
    assert print_module(parse_text(text, SAMPLE), locations=True) == text


@pytest.mark.parametrize("name", DTYPES)
def test_every_bit_survives(name):
    dtype, rng = DTYPES[name], np.random.default_rng(0)
    arrays = list(rng.integers(0, 2 if name == "i1" else 256, (12, 2, 32 * dtype.itemsize), np.uint8).view(dtype))
    arrays += [arrays[0][0, 0, ...], arrays[0][:0], arrays[0][:, :0]]
    if kind_of(dtype) == "f":
        info = finfo(dtype)
        special = np.array([np.inf, -np.inf, np.nan, -np.nan, -0.0, info.max, info.smallest_subnormal], dtype)
        arrays += [special, (special.view(f"u{dtype.itemsize}") + 1).view(dtype)]
    b = pir.Builder()
    values = [b.constant(array) for array in arrays] + [b.weight(f"w{i}", array) for i, array in enumerate(arrays)]
    text = text_of(b.build(*values))
    outputs = run(parse(text), level=0)
    assert [(x.dtype, x.shape, x.tobytes()) for x in outputs] == [(x.dtype, x.shape, x.tobytes()) for x in arrays * 2]
    assert text_of(parse(text)) == text


def test_any_name_survives():
    names = ["", " ", "0", "a b", 'q"\\', "\n\t\0", "%x", "// -----", "入力", "😀", "\ud800", "\u2028", "a" * 500]
    names += ["x", "x_1", "_x", "X", "out1", "pir.return", "as", "true"]
    b = pir.Builder()
    values = {name: b.input(name, "int8", [name or "n"]) + b.weight(name, np.int8(1)) for name in names}
    program = b.build(**values)
    again = parse(text_of(program).encode().decode())
    assert (again.inputs, again.outputs, set(again._weights)) == (program.inputs, program.outputs, set(names))


@pytest.mark.parametrize("name", ["入力", "किताब", "e\u0301", "😀", "x.1$"])
def test_a_value_may_be_named_in_any_script(name):
    assert parse(f"pir.program version 1 (%{name}: tensor<f32>) {{ pir.return %{name} }}").inputs[0].name == name


def test_a_caret_marks_the_place():
    assert error_of(wrapped("\t%入力 = pir.tahn %x")).split("\n") == [
        "<stdin>:2:8: unknown op 'pir.tahn'; did you mean 'pir.tanh'?",
        "   %入力 = pir.tahn %x",
        "           ^",
    ]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("%y = add %x, %x", "did you mean 'pir.add'?"),
        ("%value = pir.neg %x\n%y = pir.neg %valeu", "did you mean '%value'?"),
        ("%y = pir.reduce_sum %x {axis = [0]}", "did you mean 'axes'?"),
        ("%y = pir.reduce_sum %x {axes = [0], axes = [0]}", "given twice"),
        ("%y = pir.cumsum %x {axis = 99999999999999999999}", "does not fit in 64 bits"),
        ("%y = pir.cast %x {to = float32}", "write f32"),
        ("%y = pir.neg %x : tesnor<2xf32>", "did you mean 'tensor'?"),
        ("%y = pir.constant 256 : tensor<ui8>", "256 is not a value of uint8"),
        ("%y = pir.constant 1e999 : tensor<f64>", "too large"),
        ("%y = pir.constant [1, 2] : tensor<3xf32>", "do not have the shape"),
        ('%y = pir.weight {key = "w"} : tensor<f32>', "weight 'w' is not in the text"),
        ("%y = pir.constant 0 : tensor<99999x99999xf64>", "past the limit of 16.0 GiB"),
        ("%y = pir.constant [] : tensor<0x9999999999x9999999999xf32>", "at most 281,474,976,710,656 elements"),
        pytest.param(f"%y = pir.constant 0 : tensor<{'9' * 5000}xf32>", "which is the limit", id="long size"),
        pytest.param(f"%y = pir.constant 0 : tensor<{'1x' * 33}f32>", "at most 32 sizes", id="rank"),
        pytest.param(f"%y = pir.constant {'[' * 5000}", "nested more than 32 deep", id="deep list"),
        pytest.param(f"%y = pir.constant [{'0,' * (MAX_LISTED + 1)}", "may list at most", id="long list"),
        pytest.param("pir.neg %x\n" * MAX_OPS, "more than 1,000,000 ops", id="many ops"),
    ],
)
def test_messages(body, message):
    assert message in error_of(wrapped(body))


def test_a_later_version_is_refused():
    assert "upgrade" in error_of("pir.program version 2 () {}")


@pytest.mark.parametrize("entry", ['"w" = "AAAA"', '"w" = "é"', '"v" = "AAAAAA=="'])
def test_a_bad_table_of_weights(entry):
    assert "<stdin>:5:" in error_of(wrapped('%y = pir.weight {key = "w"} : tensor<f32>') + f"\nweights {{ {entry} }}")


def nest(depth, loops):
    """Negates x once, `depth` regions down."""
    text = "%y0 = pir.neg %x"
    for i in range(depth):
        if loops and i % 2:
            text = f"%y{i + 1} = pir.while %c (%v{i} = %x) {{\n{text}\npir.yield false, %y{i} }}"
        else:
            text = f"%y{i + 1} = pir.if %c {{\n{text}\npir.yield %y{i} }} else {{ pir.yield %x }}"
    return wrapped(f"{text}\n%y = pir.neg %y{depth}")


@pytest.mark.parametrize("loops", [False, True])
def test_the_deepest_nest_runs(loops, level):
    program = parse(text_of(parse(nest(MAX_DEPTH, loops))))
    assert_matches(run(program, {"x": [1, 2], "c": True}, level), [np.float32([1, 2])])


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 200, 2000])
def test_a_deeper_one_is_refused(depth):
    assert f"nested more than {MAX_DEPTH} deep" in error_of(nest(depth, True))


def mutants(seed, count):
    """The samples with a few tokens dropped, repeated or replaced."""
    rng = random.Random(seed)
    sample = SAMPLE.read_text(encoding="utf-8")
    texts = [re.sub(r"//.*", "", text) for text in (sample, sample, COLLATZ.read_text(), NEWTON.read_text())]
    sources = [re.findall(r'"(?:\\.|[^"])*"|%[\w.$]+|pir\.\w+|\d+|[a-z]\w*|\n|\S', text) for text in texts]
    odd = ["-1", "0", "1e308", "9" * 19, "nan", "0xFFFFFFFFFFFFFFFFF", "[[]]", "[]", "true", '""', "?", "*", "\\", "é"]
    words = [*odd, *(token for tokens in sources for token in tokens)]
    for _ in range(count):
        tokens = list(rng.choice(sources))
        for _ in range(rng.choice([1, 1, 2, 3])):
            at = rng.randrange(len(tokens))
            alike = [word for word in (*words, *OPS) if word[0] == tokens[at][0]] + odd * tokens[at].isdigit()
            tokens[at : at + 1] = rng.choice([[], [tokens[at]] * 2, [rng.choice(words)], *[[rng.choice(alike)]] * 4])
        yield re.sub(r"(?<=[\d?*]) (?=x|\.|e\d)|(?<=[-+.]) |(?<=\bx) ", "", " ".join(tokens))


def test_fuzzed_text_raises_only_our_errors():
    read = 0
    for text in mutants(0, 600):
        try:
            module = parse_text(text, SAMPLE)
        except pir.PirError:
            continue
        verify(module.op)
        read += 1
    assert 20 < read < 400
