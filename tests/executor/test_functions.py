"""Functions and calls in the IR: their text, their rules, and how each tier runs them."""

import pickle
import signal
import threading

import numpy as np
import pytest
from cuda_support import emulated  # noqa: F401
from library_support import RUN, Caller, failure, made, needs_cc
from support import checked, is_all_native, parse, run, to_host

import pir
from pir.dialects.program import Module
from pir.errors import PirError, RunError, RunTimeoutError
from pir.formats.generic.printer import print_generic

FIB = """
pir.program version 1 (%n: tensor<i64>) {
  pir.function "fib" (%k: tensor<i64>) : tensor<i64> {
    %small = pir.lt %k, 2
    %r = pir.if %small { pir.yield %k } else {
      %i = pir.sub %k, 1
      %j = pir.sub %k, 2
      %a = pir.call %i {callee = "fib"}
      %b = pir.call %j {callee = "fib"}
      %sum = pir.add %a, %b
      pir.yield %sum
    }
    pir.yield %r
  }
  %r = pir.call %n {callee = "fib"}
  pir.return %r
}
"""

# Each of two functions writes one element and notes it in a list, and leaves the rest to the other.
FILL = """
pir.program version 1 (%x: tensor<?xf32>, %from: tensor<i64>) {
  %w = pir.weight 3.0 {key = "w", trainable = true} : tensor<f32>
  pir.function "even" (%a: tensor<?xf32>, %seen: array<tensor<f32>>, %i: tensor<i64>) : tensor<?xf32>, array<tensor<f32>> {
    %more = pir.ge %i, 0
    %r, %s = pir.if %more {
      %old = pir.index %a, %i
      %new = pir.mul %old, %w
      %b = pir.scatter %a, %new, %i
      %longer = pir.array_append %seen, %new
      %c, %t = pir.call %b, %longer, %i {callee = "odd"} : tensor<?xf32>, array<tensor<f32>>
      pir.yield %c, %t
    } else { pir.yield %a, %seen }
    pir.yield %r, %s
  }
  pir.function "odd" (%a: tensor<?xf32>, %seen: array<tensor<f32>>, %i: tensor<i64>) : tensor<?xf32>, array<tensor<f32>> {
    %j = pir.sub %i, 1
    %k = pir.sub %i, 2
    %b = pir.scatter %a, -1.0, %j
    %c, %t = pir.call %b, %seen, %k {callee = "even"}
    pir.yield %c, %t
  }
  %own = pir.add %x, 1.0
  %none = pir.array_create : array<tensor<f32>>
  %y, %all = pir.call %own, %none, %from {callee = "even"}
  %notes = pir.array_stack %all
  pir.return %y, %notes
}
"""

DOWN = """
pir.program version 1 (%x: tensor<?xf32>, %n: tensor<i64>) {
  pir.function "down" (%a: tensor<?xf32>, %k: tensor<i64>) : tensor<?xf32> {
    %done = pir.eq %k, 0
    %r = pir.if %done { pir.yield %a } else {
      %j = pir.sub %k, 1
      %b = pir.add %a, 1.0
      %c = pir.call %b, %j {callee = "down"}
      %d = pir.max %a, %c
      pir.yield %d
    }
    pir.yield %r
  }
  %r = pir.call %x, %n {callee = "down"}
  pir.return %r
}
"""


def filled(x):
    y = x + 1
    y[1::2] *= 3
    y[::2] = -1
    return [y, y[::-2]]


@pytest.mark.parametrize("level", [0, 1, 2])
def test_recursion_at_each_level(level):
    exe = checked(parse(FIB), level)
    assert [exe.run({"n": n})[0] for n in (0, 1, 12)] == [0, 1, 144]
    assert is_all_native(exe) == (level == 2)
    x = np.arange(10, dtype=np.float32)
    np.testing.assert_equal(run(parse(FILL), {"x": x, "from": 9}, level), filled(x))


@pytest.mark.parametrize("level", [0, 2])
def test_calls_on_cuda(emulated, level):  # noqa: F811
    x = np.arange(10, dtype=np.float32)
    np.testing.assert_equal(run(parse(FILL), {"x": x, "from": 9}, level, "cuda"), filled(x))
    assert to_host(checked(parse(FIB), level, "cuda").run({"n": 12})) == [144]


@pytest.mark.parametrize("level", [1, 2])
def test_an_argument_is_handed_over_and_written_in_place(level):
    x = np.arange(50_000, dtype=np.float32)
    exe = checked(parse(FILL), level, memory_limit=x.nbytes * 3 // 2)
    assert exe.run({"x": x, "from": 99})[0][98:101].tolist() == [-1, 300, 101]


def test_stored_forms_keep_functions(tmp_path):
    program, x = parse(FILL), np.arange(4, dtype=np.float32)
    text = str(program)
    assert "pir.function" in text and str(parse(text)) == text == str(pickle.loads(pickle.dumps(program)))
    assert str(parse(print_generic(Module.view(program)))) == text
    for level in (0, 2):
        pir.compile(program, opt_level=level).save(path := tmp_path / f"{level}.pirc")
        np.testing.assert_equal(pir.load_executable(path).run({"x": x, "from": 3}), filled(x))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('%n {callee = "fib"}', '%n {callee = "fob"} : tensor<i64>', "no function 'fob'; did you mean 'fib'"),
        ('%n {callee = "fib"}', '%n, %n {callee = "fib"}', "takes 1 arguments, but is given 2"),
        ('%n {callee = "fib"}', '%n {callee = "fib"} : tensor<f32>', r"gives \(tensor<i64>\), not \(tensor<f32>\)"),
        ("pir.lt %k", "pir.lt %n", "%n is outside this function"),
        ("pir.yield %r", "pir.yield %small", "result 0 is a tensor<i64>, but is yielded as tensor<i1>"),
        ("pir.yield %r", "pir.send %r\npir.yield %r", "pir.send cannot stand in a function"),
    ],
)
def test_broken_functions_are_refused(old, new, message):
    with pytest.raises(PirError, match=message) as caught:
        parse(FIB.replace(old, new))
    assert caught.value.place.line


@pytest.mark.parametrize("level", [0, 2])
def test_recursion_without_end_is_an_error_and_leaks_nothing(level, monkeypatch):
    monkeypatch.setattr("pir.executor.runtime.calls.MOST_CALLS", 4000)
    exe, x = checked(parse(DOWN), level), np.zeros(2, np.float32)
    with pytest.raises(RecursionError, match="nest too deep") as caught:
        exe.run({"x": x, "n": -1})
    assert isinstance(caught.value, RunError) and caught.value.place.line == 8
    assert exe.run({"x": x, "n": 3000})[0].tolist() == [3000, 3000]


def test_a_small_stack_is_not_overrun():
    exe, outcomes = checked(parse(DOWN)), []

    def work():
        for n in (1000, -1):
            try:
                outcomes.append(exe.run({"x": np.zeros(2, np.float32), "n": n})[0][0])
            except RecursionError:
                outcomes.append("too deep")

    before = threading.stack_size(512 << 10)
    try:
        (thread := threading.Thread(target=work)).start()
    finally:
        threading.stack_size(before)
    thread.join()
    assert outcomes == [1000, "too deep"]


@pytest.mark.parametrize("level", [0, 2])
def test_errors_and_time_limits_pass_through_calls(level):
    exe = checked(parse(FIB), level)
    with pytest.raises(RunTimeoutError):
        exe.run({"n": 80}, timeout=0.02)
    assert exe.run({"n": 10}) == [55]
    exe, x = checked(parse(FILL.replace("pir.ge %i, 0", "pir.ne %i, -1")), level), np.arange(10, dtype=np.float32)
    with pytest.raises(RunError, match="out of"):
        exe.run({"x": x, "from": 8})
    np.testing.assert_equal(exe.run({"x": x, "from": 9}), filled(x))


@pytest.mark.parametrize("level", [0, 2])
def test_ctrl_c_passes_through_calls(level):
    exe = checked(parse(FIB), level)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        exe.run({"n": 80})
    assert exe.run({"n": 10}) == [55]


@needs_cc
def test_a_library_recurses(tmp_path):
    with Caller(made(parse(DOWN), tmp_path)[1], check_leaks=1) as model:
        x = np.zeros(2, np.float32)
        status, message = failure(model.run, x, -1)
        assert status == RUN and "nest too deep" in message
        assert model.run(x, 1000)[0].tolist() == [1000, 1000]


def test_a_function_that_is_not_native_calls_one_that_is():
    text = FIB.replace(
        '  %r = pir.call %n {callee = "fib"}',
        """
        pir.function "sum" (%k: tensor<i64>, %any: tensor<*xi64>) : tensor<i64> {
          %more = pir.gt %k, 0
          %r = pir.if %more {
            %j = pir.sub %k, 1
            %a = pir.call %k {callee = "fib"}
            %b = pir.call %j, %any {callee = "sum"}
            %c = pir.add %a, %b
            pir.yield %c
          } else {
            %last = pir.refine %any : tensor<i64>
            pir.yield %last
          }
          pir.yield %r
        }
        %r = pir.call %n, %n {callee = "sum"}
        """,
    )
    with pytest.warns(pir.errors.CompileWarning, match="this function is not native code"):
        assert run(parse(text), {"n": 5}) == [1 + 1 + 2 + 3 + 5 + 5]


def test_a_small_function_is_inlined_though_a_copy_would_fail():
    program = parse(
        """
        pir.program version 1 (%x: tensor<2xf32>) {
          pir.function "at" (%a: tensor<?xf32>, %i: tensor<i64>) : tensor<f32> {
            %n = pir.dim %a {axis = 0}
            %inside = pir.lt %i, %n
            %r = pir.if %inside {
              %item = pir.index %a, %i
              pir.yield %item
            } else { pir.yield 0.0 }
            pir.yield %r
          }
          %p = pir.call %x, 1 {callee = "at"}
          %q = pir.call %x, 5 {callee = "at"}
          pir.return %p, %q
        }
        """
    )
    for level in (0, 2):
        exe = checked(program, level)
        assert exe.run({"x": np.float32([3, 4])}) == [4, 0] and not exe._compiled.compilation.plan.functions


def test_a_profile_sees_into_functions():
    for level in (0, 2):
        profile = pir.compile(parse(DOWN), opt_level=level).profile({"x": np.zeros(99, np.float32), "n": 7})
        assert [row.calls for row in profile.ops if row.name == "max"] == [7]
