"""MLIR's generic form, through pir, xdsl-opt and, with PIR_TEST_MLIR=1, upstream mlir-opt."""

import contextlib
import io
import os
import random
import re
import shutil
import subprocess

import numpy as np
import pytest
from commands import NEWTON, pir_opt, pir_run, written
from op_samples import SAMPLES
from random_programs import generate
from support import ROOT, assert_matches, corpus_cases, corpus_data, parse, run
from xdsl.xdsl_opt_main import xDSLOptMain

import pir
from pir.base.dtypes import kind_of
from pir.dialects.program import Module
from pir.dialects.types import DTYPES
from pir.formats.generic.printer import print_generic

MLIR_OPT = shutil.which("mlir-opt-19") or shutil.which("mlir-opt")
needs_mlir = pytest.mark.skipif(
    os.environ.get("PIR_TEST_MLIR") != "1", reason="set PIR_TEST_MLIR=1, with mlir-opt (Debian: mlir-19-tools)"
)


def generic(program):
    return print_generic(Module.view(program), whole=True)


def xdsl_opt(*args):
    with contextlib.redirect_stdout(out := io.StringIO()):
        xDSLOptMain(args=[*map(str, args)]).run()
    return out.getvalue()


def through_xdsl(text, folder):
    return xdsl_opt(written(folder / "in.mlir", text), "--print-debuginfo")


def through_mlir(text, folder):
    assert MLIR_OPT, "mlir-opt is not installed"
    command = [MLIR_OPT, "--allow-unregistered-dialect", "--mlir-print-debuginfo"]
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout


tools = pytest.mark.parametrize("tool", [through_xdsl, pytest.param(through_mlir, marks=needs_mlir)])


def nameless(program):
    """Its text with the values numbered, since mlir-opt drops their names."""
    numbers = {}
    body = str(program).partition("\n")[2]
    return program.inputs, re.sub(r"%\w+", lambda name: f"%{numbers.setdefault(name[0], len(numbers))}", body)


@tools
def test_every_op_survives(tool, tmp_path):
    b = pir.Builder()
    outputs = [sample.outputs(b, True, 5, prefix=f"{sample.name}.") for sample in SAMPLES.values()]
    program = b.build(*(x for group in outputs for x in group))
    assert nameless(parse(tool(generic(program), tmp_path))) == nameless(program)


def test_names_and_places_survive():
    program = pir.load(ROOT / "tests" / "data" / "format_1.pir")
    again = parse(text := generic(program))
    assert str(again) == str(program) and generic(again) == text and 'loc("format_1.pir":' in text


@tools
def test_every_bit_of_a_constant_survives(tool, tmp_path):
    rng, arrays = np.random.default_rng(0), []
    for dtype in DTYPES.values():
        bits = rng.integers(0, 2 if dtype.kind == "b" else 256, 200 * dtype.itemsize, np.uint8).view(dtype)
        arrays += [bits, bits[:0], bits[:6].reshape(2, 3), *(bits[i, ...] for i in range(8))]
        if kind_of(dtype) == "f":
            special = [np.inf, -np.inf, np.nan, -0.0, [0.0, -0.0], 123456789.0, 2.0**60, 1e30, 1e-7, 65504]
            with np.errstate(over="ignore"):
                arrays += [np.array(x, dtype) for x in special]
        elif dtype.kind in "iu":
            arrays.append(np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype))
    b = pir.Builder()
    outputs = run(parse(tool(generic(b.build(*map(b.constant, arrays))), tmp_path)), level=0)
    assert [(x.dtype, x.shape, x.tobytes()) for x in outputs] == [(x.dtype, x.shape, x.tobytes()) for x in arrays]


@tools
def test_odd_names_and_settings_survive(tool, tmp_path):
    program = parse(r"""pir.program version 1 (%x: tensor<?xf32> as "入力 \"a\"\\\n\ud800" dims ["größe"], %x_1_2: tensor<f32>) {
      %x_1 = pir.normalize %x {axes = [0], epsilon = inf} loc("módel.onnx" node "/é/0")
      %w = pir.weight 2 {key = "é\u0000", trainable = true} : tensor<f32>
      %y = pir.normalize %x {axes = [0], epsilon = 123456789.0} loc("m.onnx" node "a\"b")
      pir.return %x_1 as "", %w as "😀", %y
    }""")
    assert nameless(parse(tool(generic(program), tmp_path))) == nameless(program)


def constant(value, type_):
    return f""""pir.program"() <{{names = [], dims = []}}> ({{
      %c = "pir.constant"() <{{value = {value} : {type_}}}> : () -> {type_}
      "pir.return"(%c) <{{names = ["c"]}}> : ({type_}) -> ()
    }}) : () -> ()"""


def test_dense_elements_mean_what_they_mean_in_mlir(tmp_path):
    (c,) = run(parse(constant("dense<[0xFF800000, -0.0, 1.5]>", "tensor<3xf32>")), level=0)
    assert c.tobytes() == np.float32([-np.inf, -0.0, 1.5]).tobytes()
    infinite = through_xdsl(constant('dense<"0x0000807F">', "tensor<2xf32>"), tmp_path)
    assert run(parse(infinite), level=0)[0].tolist() == [np.inf, np.inf]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (constant("dense<300>", "tensor<i8>"), r":2:\d+: 300 is not a value of int8"),
        (constant("dense<0.0>", "tensor<99999999999xf32>"), r":2:\d+: one number may stand for at most"),
        (constant("dense<0.0>", "tensor<?xf32>"), r":2:\d+: dense elements need a static shape"),
        (constant("dense<1>", "tensor<i8>")[:-9], r":4:\d+: "),
        (constant("dense<1>", "tensor<i8>") * 2, r":4:\d+: a module must hold one pir.program and nothing else"),
        (constant("dense<1>", "tensor<i8>").replace('"]}>', '"]}> {nmaes = 1}'), ":3:7: .*did you mean 'names'"),
        ("module {}", "the module holds no pir.program"),
        ("module {\n  func.func @f() { return }\n}", ":2:3: unknown op 'func.func'; pir reads one pir.program"),
        ("func.func @f() { return }", ":1:1: unknown op 'func.func'"),
        ("module {\n  pir.program version 1 () {}\n}", ':2:3: in the generic form an op is written "pir.program"'),
        ('"pir.if"() ({\n' * 500, "nested more than 64 deep"),
        ('"pir.yield"()' * 1_000_002, "more than 1,000,000 ops"),
    ],
    ids=range(12),
)
def test_errors_are_located(text, message):
    with pytest.raises(pir.PirError, match=message):
        parse(text)


def test_a_damaged_text_loads_and_compiles_or_is_refused_with_a_place():
    rng = random.Random(0)
    tokens = re.findall(
        r'"[^"]*"|%[\w.]+|tensor<[^>]*>|[\w.+-]+|\s+|\S', re.sub(r" loc\(.*", "", generic(pir.load(NEWTON)))
    )
    for _ in range(int(os.environ.get("PIR_TEST_SEEDS", 30)) * 4):
        changed, at = list(tokens), rng.choice([i for i, token in enumerate(tokens) if token.strip()])
        alike = [token for token in tokens if token[0] == tokens[at][0]]
        changed[at] = rng.choice(["", rng.choice(tokens), rng.choice(alike), rng.choice(alike)])
        try:
            program = parse("".join(changed))
        except pir.PirError as error:
            assert error.place.line, error
        else:
            pir.compile(program, opt_level=0)


def test_a_failure_in_a_run_points_at_the_loc_or_else_into_the_file(tmp_path):
    text = "pir.program version 1 (%x: tensor<2xf32>, %i: tensor<i64>) {\n  %y = pir.index %x, %i\n  pir.return %y\n}"
    located = pir_opt(written(tmp_path / "first.pir", text), "--generic").out
    inputs = ["--input", "x=[1,2]", "--input", "i=5"]
    assert "first.pir:2:8: " in pir_run(written(tmp_path / "a.mlir", located), *inputs).err
    assert "b.mlir:4:10: " in pir_run(written(tmp_path / "b.mlir", re.sub(r" loc\(.*", "", located)), *inputs).err


def test_xdsl_opt_reads_and_writes_format_1():
    path = ROOT / "tests" / "data" / "format_1.pir"
    assert xdsl_opt(path, "-t", "pir") == pir_opt(path).out


def test_xdsls_own_passes_keep_the_results_of_random_programs(tmp_path):
    for seed in range(int(os.environ.get("PIR_TEST_SEEDS", 30)) // 3):
        case = generate(seed)
        program = parse(xdsl_opt(written(tmp_path / "in.mlir", generic(case.program())), "-p", "canonicalize,cse,dce"))
        assert_matches(run(program, case.inputs(0), level=0), case.expected(case.inputs(0)), **case.tolerance())


@pytest.mark.parametrize("folder", [*corpus_cases("onnx"), *corpus_cases("paddle")])
def test_a_corpus_model_gives_the_same_results_after_xdsl_opt(folder, tmp_path):
    (model,) = (path for path in folder.glob("model.*") if path.suffix in (".onnx", ".json"))
    path = tmp_path / "model.mlir"
    assert pir_opt(model, "--generic", "-o", path).status == 0
    if os.environ.get("PIR_TEST_MLIR") == "1":
        written(path, through_mlir(path.read_text(encoding="utf-8"), tmp_path))
        assert pir_opt(path, "--generic", "-o", path).status == 0
    written(path, xdsl_opt(path, "-p", os.environ.get("PIR_TEST_XDSL_PASSES", "cse,dce")))
    program = pir.load(path)
    for inputs, expected in corpus_data(folder):
        assert_matches(run(program, inputs, level=0), expected)
