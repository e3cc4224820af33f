"""What a program cannot do is a PirError that says why, at the user's line. That line is marked with what it says."""

import inspect

import numpy as np
import pytest

import pir

CASES, SEEN, COUNT, STATE = [], [], 0, pir.State({"w": np.ones(3)})


@CASES.append
def writes_to_an_argument_in_a_generator(x, n):
    x[0] = 1  # the argument 'x', which a generator cannot change
    yield n


@CASES.append
def writes_to_what_may_be_an_argument(x, n):
    y = np.einsum("i->i", x)
    y *= 2  # the new elements of the argument 'x' are not known


@CASES.append
def reads_what_may_have_been_written(x, n):
    a = np.outer(x, x).T
    a.reshape(-1)[0] = 0
    return a  # may share its memory


@CASES.append
def changes_a_record_of_a_growing_list(x, n):
    record, records = {"n": 0}, []
    for _ in range(n):
        records.append(record)
    record["n"] = 1
    return records  # may share its memory


@CASES.append
def changes_a_list_outside(x, n):
    SEEN.insert(0, n)  # 'SEEN', from outside the function


@CASES.append
def assigns_a_global_in_a_generator(x, n):
    global COUNT
    COUNT += 1  # assigns to the global 'COUNT'
    yield n


@CASES.append
def writes_into_a_state(x, n):
    STATE["w"][0] = 1  # assign a new one


@CASES.append
def changes_what_it_has_yielded(x, n):
    y = x * 2
    for _ in range(n):
        y += 1  # yield a copy
        yield y


@CASES.append
def opens_a_file(x, n):
    return open("weights.txt")  # pir.call_python


@CASES.append
def calls_a_function_without_a_rule(x, n):
    return np.linalg.tensorinv(x)  # np.linalg.tensorinv is not supported


@CASES.append
def takes_an_axis_from_the_data(x, n):
    return x.sum(x.argmin())  # as an axis must


@CASES.append
def catches(x, n):
    try:  # test for the case with `if`
        return x[n]
    except IndexError:
        return 0


@CASES.append
def recurses_on_the_data_in_a_generator(x, n):
    def countdown(k):
        if k:
            yield from countdown(k - 1)  # cannot be a generator

    return sum(countdown(n))


@CASES.append
def mixes_kinds_in_a_growing_list(x, n):
    items = [x]
    for i in range(n):
        items.append(i)  # cannot hold both
    return items


@CASES.append
def overflows(x, n):
    for _ in range(7):
        n *= n  # does not fit in the 64 bits
    return n


@CASES.append
def divides_by_zero(x, n):
    return 1 / (n - 3)  # ZeroDivisionError


@CASES.append
def asserts(x, n):
    assert x.sum() < n, "too large"  # AssertionError: too large
    return n


@CASES.append
def raises(x, n):
    if n > 2:
        raise ValueError("n is too large")  # ValueError: n is too large


@CASES.append
def reads_a_variable_without_a_value(x, n):
    for i in range(n - 3):  # noqa: B007
        pass
    return i  # has no value on this path


@CASES.append
def takes_the_truth_of_a_vector(x, n):
    if x > 0:  # use .any() or .all()
        return 1


@CASES.append
def indexes_out_of_range(x, n):
    return x[n]  # out of range


@pytest.mark.parametrize("function", CASES)
def test_the_error_names_the_cause_and_the_line(function):
    x = np.array([1.0, 2.0, 3.0])
    with pytest.raises(pir.PirError) as caught:
        list(pir.jit(function, opt_level=0)(x, 3))
    lines, first = inspect.getsourcelines(function)
    ((number, line),) = [(n, line) for n, line in enumerate(lines, first) if "  # " in line and "noqa" not in line]
    assert line.partition("  # ")[2].strip() in caught.value.message
    assert (caught.value.place.file, caught.value.place.line) == (__file__, number)
    assert x.tolist() == [1, 2, 3] and (SEEN, COUNT) == ([], 0)


def test_a_programs_output_has_one_type():
    def total(rows):
        result = 0
        for row in rows:
            result = result + row
        return result

    with pytest.raises(pir.PirError, match="a Python int or an array .* start an accumulator as np.zeros"):
        pir.jit(total).program(np.ones((2, 2)))


@pytest.mark.parametrize(
    ("start", "advice"), [(np.float32(0), "start it with its final shape"), (0, "start it as float64")]
)
def test_the_builder_names_an_accumulator_that_changes_its_type(start, advice):
    b = pir.Builder()
    x = b.input("x", "float32", ["n"])
    with pytest.raises(pir.PirError, match=f"loop value 1 starts as .*: {advice}"):
        b.while_(lambda i, total: i < 3, lambda i, total: (i + 1, total + x), (0, start))
