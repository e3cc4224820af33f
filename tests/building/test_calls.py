"""A program that is called inside another, or on plain arrays."""

import pickle

import numpy as np
import pytest
from onnx_support import model, normal
from random_programs import generate
from support import assert_matches, checked, parse, run

import pir
from pir.formats.onnx import parse_onnx

F32 = np.float32


def layer(w, name="w"):
    b = pir.Builder()
    return b.build(b.tanh(b.input("x", F32, [None, len(w)]) @ b.weight(name, w)))


def caller(program, inputs, dynamic=False):
    b = pir.Builder()
    arrays = {name: np.asarray(x) for name, x in inputs.items()}
    values = {name: b.input(name, x.dtype, [None] * x.ndim if dynamic else x.shape) for name, x in arrays.items()}
    return b.build(*program(**values))


def onnx_program(text, **initializers):
    return parse_onnx(model(text, **initializers).SerializeToString()).program()


def test_a_call_on_arrays_runs_and_compiles_once(monkeypatch):
    w, x = normal(3, 3), normal(2, 3)
    program = layer(w)
    assert_matches(program(x=x), [np.tanh(x @ w)])
    monkeypatch.setattr("pir.api.compile", None)
    assert_matches(program(x=x[:1].tolist()), [np.tanh(x[:1] @ w)])
    assert list(pickle.loads(pickle.dumps(program)).weights) == ["w"]


def test_calls_in_loops_and_branches(level, device):
    first, second, x = normal(3, 3), normal(3, 3, seed=1), normal(2, 3)
    f, g, b = layer(first), layer(second), pir.Builder()

    def trip(i, h):
        return i + 1, b.if_(i % 2 == 0, lambda: f(x=h)[0], lambda: g(x=f(x=h)[0])[0])

    program = b.build(b.while_(lambda i, _: i < 3, trip, (0, b.input("x", F32, [2, 3])))[1])
    assert list(program.weights) == ["w", "w_1"] and program.outputs[0].shape == (2, 3)
    expected = np.tanh(np.tanh(np.tanh(np.tanh(x @ first) @ first) @ second) @ first)
    assert_matches(run(program, {"x": x}, level, device), [expected])


@pytest.mark.parametrize("seed", range(12))
def test_a_called_program_gives_what_it_gives_alone(seed):
    case = generate(seed)
    program = case.program()
    for inputs, dynamic in ((case.inputs(0), False), (case.inputs(1), True)):
        assert_matches(run(caller(program, inputs, dynamic), inputs, 0), run(program, inputs, 0), 0, 0)


def test_weights_are_shared_in_the_layout_that_they_have(monkeypatch):
    w, x = normal(256, 256), normal(1, 256)
    inner = layer(w)
    expected = inner(x=x)
    (weight,) = inner._weights.distinct()
    forms = dict(weight.forms)
    assert None not in forms
    with monkeypatch.context() as patch:
        patch.setattr("pir.weights.table.Weight.array", None)
        outer = caller(caller(inner, {"x": x}, True), {"x": x}, True)
    assert outer._weights.distinct() == [weight]
    assert_matches(checked(outer).run({"x": x}), expected)
    assert all(weight.forms[layout] is array for layout, array in forms.items())


def test_each_weight_has_one_name_and_equal_ones_stay_apart():
    zeros, b = np.zeros((2, 2), F32), pir.Builder()
    f, g, h, x = layer(zeros), layer(zeros), layer(zeros + 3, "w_1"), b.input("x", F32, [1, 2])
    around, slope = caller(f, {"x": zeros}, True), pir.grad(f, "w")
    outputs = [program(x=x)[0] for program in (f, g, h, f, around, slope)]
    program = b.build(*outputs, b.weight("w", zeros + 7))
    assert {name: x[0, 0] for name, x in program.weights.items()} == {"w": 7, "w_2": 0, "w_3": 0, "w_1": 3}
    exe = checked(program, 0)
    exe.weights["w_2"] = zeros + 1
    changed = [bool(y.any()) for y in exe.run({"x": np.ones((1, 2), F32)})[:5]]
    assert changed == [True, False, True, True, True]


def test_large_constants_of_two_programs_stay_apart(tmp_path):
    def adding(array):
        b = pir.Builder()
        return b.build(b.input("x", F32, [100]) + array)

    b, ones = pir.Builder(), np.ones(100, F32)
    program = b.build(adding(ones)(x=adding(ones * 2)(x=b.input("x", F32, [100]) + ones * 4)[0])[0])
    program.save(tmp_path / "p.pir")
    assert not program.weights
    assert_matches(run(pir.load(tmp_path / "p.pir"), {"x": ones * 8}, 0), [ones * 15])


def test_what_fails_for_these_inputs_only_fails_if_it_is_reached(level):
    b = pir.Builder()
    x, i = b.input("x", F32, [None]), b.input("i", "int64")
    inner = b.build(b.if_(i < b.dim(x, 0), lambda: x[i] + x.reshape(3, 2)[0, 0], lambda: x[0]))
    b = pir.Builder()
    program = b.build(*inner(x=b.input("x", F32, [4]), i=9))
    assert_matches(run(program, {"x": np.arange(4, dtype=F32) + 5}, level), [F32(5)])


def test_an_error_in_a_run_keeps_its_place():
    inner = parse("pir.program version 1 (%x: tensor<?xf32>) {\n %y = pir.index %x, 5 {axis = 0}\n pir.return %y\n}")
    with pytest.raises(pir.PirError, match="out of range") as error:
        run(caller(inner, {"x": normal(2)}, True), {"x": normal(2)}, 0)
    assert error.value.place.line == 2


def pair():
    b = pir.Builder()
    return b.build(b.input("x", F32, ["n", 2]).sum(1) + b.input("y", F32, ["n"]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p, x, y: p(x, y), r"by name, as in program\(x=..., y=...\)"),
        (lambda p, x, y: p(x=x), r"input 'y' \(float32 \[n\]\) is missing"),
        (lambda p, x, y: p(x=x, Y=y), "no input 'Y'; did you mean 'y'"),
        (lambda p, x, y: p(x=x, y=y.astype("f8")), "'y' has dtype float64, but the program takes float32"),
        (lambda p, x, y: p(x=x, y=np.ones(3)), "'y' has dtype float64, but the program takes float32"),
        (lambda p, x, y: p(x=y, y=y), r"'x' has shape \[3\], but the program takes \[n, 2\]"),
        (lambda p, x, y: p(x=x.T, y=y), r"'x' has shape \[2, 3\]"),
        (lambda p, x, y: p(x=x, y=y[:1]), "'n' is 1 in input 'y', but 3 in input 'x'"),
        (lambda p, x, y: p(x=x, y=x.builder.array(F32)), "'y' is a tensor, not a list"),
        (lambda p, x, y: p(x=x, y=pir.Builder().zeros([3])), "another builder"),
    ],
)
def test_inputs_are_checked_at_the_call(call, message):
    b = pir.Builder()
    with pytest.raises(pir.PirError, match=message) as error:
        call(pair(), b.input("x", F32, [3, 2]), b.input("y", F32, [3]))
    assert (error.value.place.file, error.value.place.line) == (__file__, call.__code__.co_firstlineno)


def test_dynamic_sizes_are_checked_in_the_run(level):
    exe = checked(caller(pair(), {"x": normal(3, 2), "y": normal(3)}, True), level)
    with pytest.raises(pir.PirError, match="'n' differs between inputs 'x' and 'y'"):
        exe.run({"x": normal(3, 2), "y": normal(1)})
    with pytest.raises(pir.PirError, match=r"'x' must have shape \[n, 2\]"):
        exe.run({"x": normal(3, 3), "y": normal(3)})


def test_a_sequence_is_a_list_or_a_tensor_array():
    b = pir.Builder()
    inner = b.build(b.array_stack(b.input("items", F32, [2], is_array=True)))
    b = pir.Builder()
    x, loose = b.input("x", F32, [None]), b.input("loose", F32, [None], is_array=True)
    program = b.build(*(inner(items=items)[0] for items in ([x, [1, 2]], loose, b.array(F32))))
    outputs = run(program, {"x": [3, 4], "loose": [[5, 6]]}, 0)
    assert_matches(outputs, [F32([[3, 4], [1, 2]]), F32([[5, 6]]), np.zeros((0, 2), F32)])


def test_a_model_is_imported_again_for_the_call_if_a_run_would_be():
    x, k = normal(5), np.array([3])
    default = onnx_program("g(float[N] x, int64[1] k) => (y) {y, i = TopK(x, k)}", k=[1])
    wrong_names = onnx_program("g(float[N] x, float[N] z) => (y) {y = Concat<axis=0>(x, z)}")
    no_rank = onnx_program("g(float[] x) => (y) {y = Transpose(x)}")
    for program, inputs in (
        (default, {"x": x}),
        (default, {"x": x, "k": k}),
        (wrong_names, {"x": x, "z": x[:2]}),
        (no_rank, {"x": normal(2, 3)}),
    ):
        assert program._recipe
        assert_matches(run(caller(program, inputs, True), inputs, 0), run(program, inputs, 0))


@pytest.mark.parametrize("level", [0, 2])
def test_unseeded_random_numbers_are_new_in_each_call_trip_and_run(level):
    noise = onnx_program("g(float[4] x) => (y) {y = RandomUniformLike(x)}")

    @pir.jit
    def several(x, trips):
        rows = [noise(x=x)[0], noise(x=x)[0]]
        for i in range(trips):
            if i != 1:
                rows.append(noise(x=x)[0])
        return np.stack(rows)

    b, inputs = pir.Builder(), {"x": normal(4), "trips": 4}
    inner, x = several.program(**inputs), b.input("x", "float32", [4])
    _, rows = b.while_(
        lambda i, _: i < 2, lambda i, rows: (i + 1, b.append(rows, inner(x=x, trips=4)[0])), (0, b.array("float32"))
    )
    program = b.build(b.array_concat(rows, 0))
    exe = pir.compile(program, opt_level=level, threads=1)
    drawn = [row.tobytes() for _ in range(2) for row in exe.run({"x": inputs["x"]})[0]]
    assert len(set(drawn)) == len(drawn) == 20
    assert not program.weights
