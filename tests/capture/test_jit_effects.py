"""What a jit function does through Python: `pir.call_python`, printing, strings and errors."""

# ruff: noqa: UP030, UP031, UP032, B023

import contextlib
import gc
import io
import logging
import pickle
import sys
import warnings
import weakref
from collections import namedtuple

import numpy as np
import pytest
from cuda_support import emulated  # noqa: F401
from jit_support import agree, assert_same
from library_support import Caller, Failure, needs_cc

import pir
from pir.errors import MemoryLimitError, RunError, WriteError

LEVELS = pytest.mark.parametrize("level", [0, 2])
Pair = namedtuple("Pair", "low high")


def jit(function, level=0, **options):
    return pir.jit(function, opt_level=level, threads=1, check_leaks=True, **options)


def printed(function, *args):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        result = function(*args)
    return out.getvalue(), result


def assert_nothing_is_live(compiled):
    assert [exe.memory_stats().live_bytes for exe in compiled.executables] == [0] * len(compiled.executables)


def assert_points_at(error, words):
    assert error.place.file == __file__ and words in error.place.text


# Printing


def reports(x, n):
    print("start", x.shape, x.dtype, None)
    seen, best = [], None
    for i in range(n):
        x[i % len(x)] += 1
        seen.append(x.sum())
        if i % 2:
            best = i
            print(i, x, sep=" | ", end=";\n", flush=True)
        print(f"{i:>3d} {x[0]:8.{i + 1}f} {x[0]!r} {best} {i=}", "%d%% %s" % (i, x[:1]), "{0} {k:e}".format(i, k=x[1]))
    print(seen, {"n": n, 2: [x, Pair(n, 1.5)]}, str(n) + "!", repr(x), "-" * n, ", ".join(f"{k}={n}" for k in "ab"))
    status = f"many: {n}" if n > 2 else f"few: {x[0]:.1f}" if n else "none"
    print(
        status.upper().center(20, "*"), np.float32(n) / 3, n > 1, hex(n), format(n / 7, ".2%"), isinstance(status, str)
    )
    print()
    return x, status


@LEVELS
def test_print_gives_the_same_text_in_the_same_order(level):
    compiled = jit(reports, level)
    for n in (0, 1, 4):
        assert_same(printed(compiled, np.array([0.5, 2.0]), n), printed(reports, np.array([0.5, 2.0]), n))
    assert len(compiled.executables) == 1


@LEVELS
def test_each_call_may_print_to_another_file(level):
    def tell(n, file):
        for i in range(n):
            print(i, end=" ", file=file)

    compiled = jit(tell, level)
    for n in range(4):
        compiled(n, file := io.StringIO())
        assert file.getvalue() == "".join(f"{i} " for i in range(n))
    assert len(compiled.executables) == 1
    gone = weakref.ref(file)
    del file
    assert gone() is None


@LEVELS
def test_a_failure_comes_between_the_right_prints(level, capsys):
    def walk(x, n):
        total = 0.0
        for i in range(n):
            print("before", i)
            total += x[i] + 1 // (n - 3)
            sys.stdout.write(f"after {i}\n")
        return total

    compiled = jit(walk, level)
    for n, error, text in [(4, IndexError, "before 0\nafter 0\nbefore 1\n"), (3, ZeroDivisionError, "before 0\n")]:
        with pytest.raises(error):
            compiled(np.ones(1), n)
        assert capsys.readouterr().out == text
    assert_nothing_is_live(compiled)


@LEVELS
def test_a_generator_prints_between_its_items(level, capsys):
    def count(n):
        for i in range(n):
            print("making", i)
            yield i

    for item in jit(count, level)(2):
        print("got", item)
    assert capsys.readouterr().out == "making 0\ngot 0\nmaking 1\ngot 1\n"


def test_warnings_and_log_records_point_at_the_users_line(caplog):
    def noisy(x):
        if x > 1:
            warnings.warn(f"{x} is large", RuntimeWarning, stacklevel=1)
        logging.getLogger("noisy").warning("x is %.2f", x)
        logging.getLogger("noisy").debug("hidden")
        return x

    found = []
    for function in (noisy, jit(noisy, 2)):
        caplog.clear()
        with pytest.warns(RuntimeWarning) as caught:
            function(2.5)
        found.append([(str(w.message), w.filename, w.lineno) for w in caught])
        found[-1] += [(r.getMessage(), r.pathname, r.lineno, r.funcName) for r in caplog.records]
    assert found[0] == found[1] and len(found[0]) == 2


def test_a_loop_with_a_print_stays_native():
    def descend(x, n, verbose):
        for i in range(n):
            x = x / 2
            if verbose:
                print(i, x)
        return x

    compiled = jit(descend, 2)
    compiled(np.ones(3), 2, False)
    assert compiled.executables[0]._compiled.runner.whole


@LEVELS
def test_a_loop_may_build_a_string(level):
    def f(x):
        line = ""
        for number in x:
            line += f"{number:5.1f}é"
        known = {"".join(str(i % 2) for i in range(10)): 1}["01" * 5]
        return line, ", ".join(map(str, x)), "|".join([f"{v:g}" for v in x if v > known]), np.array2string(x, 20, 1)

    agree(f, np.array([1.0, 2.5, 3.0]), np.zeros(0), opt_level=level)


def test_a_message_that_cannot_be_computed_is_its_source():
    def f(x):
        if x < 0:
            raise ValueError(pickle.dumps(x))
        return x

    with pytest.raises(ValueError, match=r"ValueError: pickle.dumps\(x\)"):
        agree(f, 1)(-1)


def test_a_string_of_the_run_cannot_be_tested():
    with pytest.raises(pir.PirError, match="only the run knows this string"):
        jit(lambda n: 1 if "x" * n else 2)(0)


# Any function


def statistics(x, scale=1):
    return {"count": len(x), "range": Pair(x.min(), x.max() * scale), "positive": x[x > 0].astype(np.float32)}


@LEVELS
def test_a_call_gives_results_of_the_declared_types(level):
    like = {"count": int, "range": Pair(float, np.float64), "positive": np.empty(0, np.float32)}

    def f(x, n):
        total, shift = 0.0, 2
        for i in range(n):
            found = pir.call_python(statistics, x - i, scale=i, returns=like)
            total += found["positive"].sum() * found["count"] + found["range"].low

            def shifted(y, by=i):
                return np.roll(y, by) + shift * x[0]

            x = pir.call_python(shifted, x[::-1], returns=x)
        return total, x, pir.call_python(lambda: (n > 1, 1j * n, np.eye(n)), returns=[bool, complex, np.empty((0, 0))])

    agree(f, (np.array([1.0, -2.0, 3.0]), 3), (np.array([1.0]), 0), opt_level=level)


@LEVELS
def test_what_a_function_keeps_is_its_own(level):
    kept = []

    def f(x, n):
        for _ in range(n):
            x = x + 1
            pir.call_python(kept.append, x[1:])
        return x

    compiled = jit(f, level)
    for _ in range(2):
        compiled(np.zeros(3), 2)
    compiled.executables[0].try_shrink_memory()
    np.testing.assert_equal(kept, [[1, 1], [2, 2]] * 2)
    assert len(compiled.executables) == 1


def test_a_result_does_not_share_the_functions_memory():
    table = np.zeros(2)

    def f(n):
        x = pir.call_python(lambda: table, returns=np.empty(0))
        x += n
        return x

    agree(f, 1, 2, opt_level=2)
    assert not table.any()


@LEVELS
def test_each_call_may_bring_another_function(level):
    compiled = jit(lambda function, x: pir.call_python(function, x, returns=float) + 1, level)
    assert [compiled(lambda x, k=k: x * k, 2.0) for k in range(3)] == [1, 3, 5]
    assert len(compiled.executables) == 1


def test_the_cache_tells_two_functions_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("PIR_CACHE_DIR", str(tmp_path))

    def program_for(function):
        return pir.jit(lambda x: pir.call_python(function, x, returns=float)).program(1.0)

    executables = [pir.compile(program_for(lambda x, k=k: x + k)) for k in (1, 2)]
    gc.collect()
    assert [exe.run({"x": np.array(1.0)})[0] for exe in executables] == [2, 3]


def test_a_dropped_program_lets_go_of_its_function():
    def double(x):
        return 2 * x

    program = pir.jit(lambda x, f=double: pir.call_python(f, x, returns=float)).program(1.0)
    assert program(x=2.0) == [4]
    gone = weakref.ref(double)
    del double, program
    gc.collect()
    assert gone() is None


@LEVELS
@pytest.mark.parametrize(
    ("result", "returns", "words"),
    [
        (1.5, int, "gave a float, where `returns` says a int"),
        (None, float, "gave None"),
        (np.ones((1, 1)), np.empty(0), "rank 2, where `returns` says an array of float64 with rank 1"),
        (np.ones(1), np.empty(0, np.float32), "an array of float64"),
        ((1, 2, 3), (int, int), "a tuple of 3"),
    ],
)
def test_a_result_of_the_wrong_type_is_an_error(level, result, returns, words):
    def f(x):
        return x + 1, pir.call_python(lambda: result, returns=returns)

    for function in (f, compiled := jit(f, level)):
        with pytest.raises(TypeError, match=words) as caught:
            function(np.ones(3))
        assert_points_at(caught.value, "call_python")
    assert_nothing_is_live(compiled)


@LEVELS
def test_an_exception_keeps_its_class_and_its_traceback(level):
    def opened(x):
        open("/no/such/file")

    compiled = jit(lambda x: pir.call_python(opened, x * 2), level)
    with pytest.raises(FileNotFoundError) as caught:
        compiled(np.ones(3))
    assert isinstance(caught.value, RunError) and caught.value.filename == "/no/such/file"
    assert caught.traceback[-1].name == "opened" and list(caught.traceback[-1].locals.get("x", [2] * 3)) == [2] * 3
    assert_points_at(caught.value, "call_python")
    with pytest.raises(SystemExit):
        jit(lambda x: pir.call_python(sys.exit, x), level)(1)
    assert_nothing_is_live(compiled)


@LEVELS
def test_a_result_counts_toward_the_memory_limit(level):
    compiled = jit(lambda n: pir.call_python(np.ones, n, returns=np.empty(0)).sum(), level, memory_limit="64KiB")
    with pytest.raises(MemoryLimitError):
        compiled(100_000)
    assert compiled(10) == 10


def fills(x):
    pir.call_python(np.fill_diagonal, np.outer(x, x), 0)


def appends(x):
    items = [1]
    pir.call_python(items.append, 2)


def writes_what_it_closes_over(x):
    pir.call_python(lambda: x.fill(5))


@pytest.mark.parametrize("function", [fills, appends, writes_what_it_closes_over])
def test_a_write_to_a_copy_is_an_error(function):
    with pytest.raises(RunError, match="has changed an argument"):
        jit(function)(np.ones(2))


@pytest.mark.parametrize("size", [2, 20_000])
def test_a_change_to_what_the_program_reads_is_an_error(size):
    settings, table = {"rate": 1.0}, np.ones(size)

    def f(change):
        pir.call_python(change)
        return settings["rate"] * table.sum()

    with pytest.raises(RunError, match="has changed 'settings.rate'"):
        jit(f)(lambda: settings.update(rate=2.0))
    with pytest.raises(RunError, match="has changed 'table'|read-only"):
        jit(f)(lambda: table.fill(2))
    assert table.flags.writeable and jit(f)(lambda: settings.update(other=0)) == 2 * table.sum()


def test_a_function_cannot_miss_a_write_to_what_is_outside():
    table = np.zeros(2)

    def total():
        return table.sum()

    def f(x):
        table[0] = x
        return pir.call_python(total, returns=float)

    with pytest.raises(pir.PirError, match="would not yet see"):
        jit(f)(1.0)


def test_a_function_may_call_the_same_jit_function():
    def again(n):
        return compiled(n)

    compiled = jit(lambda n: 1 if n < 2 else n * pir.call_python(again, n - 1, returns=int), 2)
    assert compiled(5) == 120


def test_a_refusal_points_to_call_python():
    with pytest.raises(pir.PirError, match="pir.call_python"):
        jit(lambda x: pickle.dumps(x))(1.0)


def test_a_program_that_calls_python_says_why_it_cannot_be_stored(tmp_path):
    program = jit(lambda x: (print(x), x)[1]).program(1.0)
    exe = pir.compile(program)
    saves = [lambda: program.save(tmp_path / "a.pir"), lambda: pickle.dumps(program), lambda: pickle.dumps(exe)]
    for save in [*saves, lambda: exe.save(tmp_path / "a.pirc"), lambda: exe.save(tmp_path / "a.so")]:
        with pytest.raises(WriteError, match="calls Python's print") as caught:
            save()
        assert_points_at(caught.value, "print(x)")
    assert not list(tmp_path.iterdir())


# Gradients


@LEVELS
def test_a_gradient_has_each_effect_once(level):
    def loss(w, rng, n):
        total = w[0]
        for i in range(n):
            for j in range(i + 1):
                noise = rng.normal()
                print(i, j)
                total = np.sin(total * w[1] + noise)
        return total

    def slope(w, rng, n):
        return pir.grad(loss, "w")(w, rng, n)[0]

    w, rng, step = np.array([0.3, 0.7]), np.random.default_rng, np.array([0, 1e-6])
    text, got = printed(jit(slope, level, memory_limit="1MiB"), w, ours := rng(0), 3)
    expected, high = printed(loss, w + step, theirs := rng(0), 3)
    assert text == expected and ours.random() == theirs.random()
    assert got[1] == pytest.approx((high - printed(loss, w - step, rng(0), 3)[1]) / 2e-6, 1e-6)


def test_a_python_function_has_no_gradient():
    with pytest.raises(pir.PirError, match="Python's cbrt has no gradient"):
        pir.grad(jit(lambda x: pir.call_python(np.cbrt, x, returns=float)), "x")(2.0)


# Errors


class Diverged(ArithmeticError):
    def __init__(self, step, *, state):
        super().__init__(f"diverged at step {step}")
        self.step, self.state, self.message = step, state, "own"


def checked(x, kind):
    assert x.ndim == 1 and x[0] != 1, f"starts with {x[0]}"
    for step in range(len(x)):
        if x[step] == 2:
            raise Diverged(step, state=x * 2)
        if x[step] == 3:
            error = KeyError(step)
            raise error from None
        if x[step] == 4:
            raise ValueError("%d of %s is %.1f" % (step, x.shape, x[step]), x.dtype)
        if x[step] == 5:
            raise NotImplementedError
        if x[step] == 6:
            raise kind("plain")
    return x.sum()


def assert_same_error(run, x):
    with pytest.raises(Exception) as plain:  # noqa: B017
        checked(x, OSError)
    with pytest.raises(type(plain.value)) as caught:
        run(x)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, RunError) and isinstance(error, type(plain.value))
        assert str(plain.value).partition("\n")[0] in str(error)
        assert error.place.line == plain.traceback[-1].lineno + 1 or error.place.file.endswith(".pir")
        if not isinstance(error, AssertionError):  # pytest adds to this message
            assert error.args == plain.value.args
        np.testing.assert_equal({name: getattr(error, name) for name in vars(plain.value)}, vars(plain.value))


FAILING = [np.array([1.0, 0]), *(np.array([0.0, k]) for k in range(2, 7))]


@LEVELS
def test_a_raise_gives_the_users_error_with_the_runs_values(level):
    compiled = jit(checked, level)
    for x in FAILING:
        assert_same_error(lambda x: compiled(x, OSError), x)
    assert compiled(np.array([0.0, 9.0]), OSError) == 9
    assert_nothing_is_live(compiled)


def test_a_program_that_raises_can_be_stored(tmp_path):
    program = jit(checked).program(np.ones(1), OSError)
    program.save(tmp_path / "a.pir")
    pir.compile(program).save(tmp_path / "a.pirc")
    loaded = [pir.compile(x, opt_level=0) for x in (pir.load(tmp_path / "a.pir"), pickle.loads(pickle.dumps(program)))]
    for exe in [*loaded, pir.load_executable(tmp_path / "a.pirc")]:
        for x in FAILING:
            assert_same_error(lambda x, exe=exe: exe.run({"x": x}), x)


def test_a_stored_error_whose_class_is_missing_has_its_base(tmp_path):
    text = str(jit(checked).program(np.ones(1), OSError)).replace(f"{__name__}:", "nowhere:")
    (tmp_path / "a.pir").write_text(text)
    with pytest.raises(ArithmeticError, match="Diverged: 1, state="):
        pir.load(tmp_path / "a.pir")(x=np.array([0.0, 2.0]))


def test_two_classes_of_one_name_stay_apart():
    def made():
        class Mine(Exception):
            pass

        def f(x):
            if x:
                raise Mine(x)

        return Mine, jit(f, 2)

    for cls, function in [made(), made()]:
        with pytest.raises(cls):
            function(1)


def test_a_raise_that_every_run_meets_comes_after_the_prints(capsys):
    def f(x):
        print("checking", x)
        raise ValueError("no")

    with pytest.raises(ValueError, match="no"):
        jit(f)(1)
    assert capsys.readouterr().out == "checking 1\n"


def test_a_gradient_keeps_a_raise():
    def loss(x):
        if x < 0:
            raise ValueError(f"{x} is negative")
        return x * x

    slope = pir.grad(jit(loss), "x")
    assert slope(3.0) == [6]
    with pytest.raises(ValueError, match="-1.0 is negative"):
        slope(-1.0)


@LEVELS
@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x, n: x[n], IndexError),
        (lambda x, n: x[np.array([n])], IndexError),
        (lambda x, n: [1, 2][n], IndexError),
        (lambda x, n: 1 / (n - 5), ZeroDivisionError),
        (lambda x, n: x + np.ones(n), ValueError),
        (lambda x, n: x.reshape(n), ValueError),
        (lambda x, n: x @ np.ones(n), ValueError),
        (lambda x, n: np.zeros(-n), ValueError),
        (lambda x, n: x[n:].max(), ValueError),
        (lambda x, n: np.linalg.cholesky(-np.diag(x)), np.linalg.LinAlgError),
        (lambda x, n: np.linalg.solve(np.outer(x, x), x), np.linalg.LinAlgError),
        (lambda x, n: {"a": 1}["b"], KeyError),
    ],
)
def test_a_failed_check_has_the_class_that_python_raises(level, function, error):
    with pytest.raises(error):
        function(np.ones(2), 5)
    with pytest.raises(error) as caught:
        jit(function, level)(np.ones(2), 5)
    assert isinstance(caught.value, pir.PirError)


@needs_cc
def test_a_library_gives_the_message_without_the_values(tmp_path):
    pir.compile(jit(checked).program(np.ones(1), OSError)).save(tmp_path / "checked.so")
    with Caller(tmp_path / "checked.so") as library, pytest.raises(Failure, match=r"AssertionError: starts with \?"):
        library.run(np.ones(2))


def test_python_gets_the_arrays_of_a_gpu(emulated):  # noqa: F811
    def f(x, n):
        rows = []
        for i in range(n):
            x = pir.call_python(np.cumsum, x * 2, returns=x) + x[np.array([i])]
            rows.append(x[::2])
            print(i, rows)
        return float(x.sum())

    compiled, x = pir.jit(f, device="cuda", check_leaks=True), np.arange(3.0)
    assert printed(compiled, x, 2) == printed(f, x, 2)
    with pytest.raises(IndexError):
        printed(compiled, x, 4)
