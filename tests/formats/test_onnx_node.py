"""ONNX's own node tests, run through `pir.onnx_backend`. `onnx_node_failures.txt` lists the cases that do not pass.

Every case runs at -O0, and a fixed sample and all control flow at -O2. PIR_NODE_LEVELS=1,2 runs all at those levels.
"""

import contextlib
import os
import random
import re
import warnings
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from support import assert_matches

import pir
from pir import onnx_backend
from pir.formats.onnx import parse_onnx

SHARDS = 8
CONTROL_FLOW = re.compile(r"test_(if|loop|scan|sequence|optional|split_to_sequence|identity_(opt|sequence))")
LEVELS = [int(level) for level in os.environ.get("PIR_NODE_LEVELS", "").split(",") if level]

pytestmark = pytest.mark.skipif(not onnx.__version__.startswith("1.24."), reason="the list is that of onnx 1.24")


def read_failures():
    """For each listed case: how it fails, and the text that its message must have if it is refused."""
    listed = {}
    for line in Path(__file__).with_name("onnx_node_failures.txt").read_text().splitlines():
        if line.startswith("["):
            heading = line[1 : line.index("]")].partition(": ")[::2]
        elif line.startswith("test_"):
            listed[line] = heading
    return listed


FAILURES = read_failures()


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


def plain(value):
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def as_given(case):
    return case.model, plain(case.data_sets)


def with_constants(case):
    """All inputs but the first are initializers, as in exported models: axes, pads and scales are then static."""
    model, (inputs, outputs) = onnx.ModelProto(), plain(case.data_sets[0])
    model.CopyFrom(case.model)
    kept = inputs[:1]
    for info, value in zip(model.graph.input[1:], inputs[1:], strict=False):
        if info.type.HasField("tensor_type"):
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), info.name))
        else:
            kept.append(value)
    return model, [(kept, outputs)]


def with_dynamic_sizes(case):
    """The sizes of the first input are known only in the run."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    for info in model.graph.input[:1]:
        dims = info.type.tensor_type.shape.dim
        for dim in dims if len(dims) > 1 else []:  # a vector may hold a shape, and so decide a rank
            dim.Clear()
    return model, plain(case.data_sets)


def check(case, variant, level, device):
    """Asserts that the case passes, or that it fails in just the way that the list says."""
    how, text = FAILURES.get(case.name, ("passes", ""))
    model, data = variant(case)
    if how == "refused":
        with pytest.raises(pir.PirError, match=text):
            onnx_backend.prepare(model, device, opt_level=level)
        return
    prepared = onnx_backend.prepare(model, device, opt_level=level, check_leaks=True)
    for inputs, expected in data:
        outputs = list(prepared.run(inputs))
        # ONNX's own runner allows bfloat16 two units in the last place, since the cases' 1e-3 is less than one.
        rtol = 2**-6 if any(str(getattr(x, "dtype", "")) == "bfloat16" for x in expected) else case.rtol
        if how == "random":
            assert [(x.shape, x.dtype) for x in outputs] == [(x.shape, x.dtype) for x in expected]
        elif how == "rounding":
            assert_matches(outputs, expected, rtol=2e-3, atol=float(text))
            if (variant, level, device) == (as_given, 0, "cpu"):
                with pytest.raises(AssertionError):
                    assert_matches(outputs, expected, case.rtol, case.atol)
        elif (variant, level, device) == (as_given, 0, "cpu"):
            assert_matches(outputs, expected, rtol, case.atol)
        else:  # fused kernels round differently, so they are held to the product's tolerance if that is wider
            assert_matches(outputs, expected, max(rtol, 2e-3), max(case.atol, 1e-4))


def check_all(cases, variant, level, device):
    problems = []
    for case in cases:
        try:
            check(case, variant, level, device)
        except (Exception, pytest.fail.Exception) as error:
            listed = " (listed, but it passes or fails in another way)" if case.name in FAILURES else ""
            problems.append(f"{case.name}{listed}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
    assert cases and not problems, "\n".join(problems)


def sample(cases, one_in):
    return [case for case in cases if CONTROL_FLOW.match(case.name) or zlib.crc32(case.name.encode()) % one_in == 0]


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("opt_level", LEVELS or [0])
def test_every_case(cases, shard, opt_level, device):
    check_all(cases[shard::SHARDS], as_given, opt_level, device)


@pytest.mark.parametrize("variant", [with_constants, with_dynamic_sizes])
@pytest.mark.parametrize("opt_level", LEVELS or [0])
def test_cases_with_other_things_known(cases, variant, opt_level, device):
    usable = [case for case in cases if "_expanded" not in case.name and case.name not in FAILURES]
    check_all(usable, variant, opt_level, device)


@pytest.mark.parametrize("shard", range(2))
def test_a_sample_compiled(cases, shard, device):
    check_all(sample(cases, 12)[shard::2], as_given, 2, device)


def test_the_list_is_tidy(cases):
    assert set(FAILURES) <= {case.name for case in cases}
    assert not [name for name in FAILURES if CONTROL_FLOW.match(name)]
    assert {how for how, _ in FAILURES.values()} == {"refused", "random", "rounding"}
    assert len(cases) - len(FAILURES) >= 1900


def test_the_check_bites(cases, monkeypatch):
    by_name = {case.name: case for case in cases}
    for heading in (("refused", "anything"), ("rounding", "1e-6")):
        monkeypatch.setitem(FAILURES, "test_abs", heading)
        with pytest.raises(AssertionError, match="test_abs .listed"):
            check_all([by_name["test_abs"]], as_given, 0, "cpu")
    monkeypatch.delitem(FAILURES, "test_dft_inverse")
    with pytest.raises(AssertionError, match="test_dft_inverse: AssertionError"):
        check_all([by_name["test_dft_inverse"]], as_given, 0, "cpu")


def damage(model, rng):
    """Makes one change of the kind that a faulty exporter could make."""
    node, info = rng.choice(model.graph.node), rng.choice([*model.graph.input, *model.graph.output])
    numbers = [0, 1, -1, 2, 3, -7, 1000, 2**31, 2**63 - 1, -(2**63)]
    kind = rng.randrange(7)
    if kind == 0 and node.input:
        node.input[rng.randrange(len(node.input))] = rng.choice(["", *node.input])
    elif kind == 1:
        del (entries := rng.choice([node.input, node.output, node.attribute]))[rng.randrange(len(entries) + 1) :]
    elif kind == 2 and node.attribute:
        attribute = rng.choice(node.attribute)
        attribute.i, attribute.f = rng.choice(numbers), rng.choice([*numbers, np.nan, np.inf])
        attribute.ints[:] = [rng.choice([n, *numbers]) for n in attribute.ints][: rng.choice([0, 1, 9, 9, 9])]
    elif kind == 3:
        info.type.tensor_type.elem_type = rng.choice([1, 2, 6, 7, 9, 10, 11])
    elif kind == 4:
        del info.type.tensor_type.shape.dim[rng.randrange(3) :]
    elif kind == 5:
        for dim in info.type.tensor_type.shape.dim:
            dim.dim_value = rng.choice([dim.dim_value, *numbers])
    elif model.graph.initializer:
        tensor = rng.choice(model.graph.initializer)
        array = onnx.numpy_helper.to_array(tensor)
        changed = np.array([rng.choice(numbers) for _ in range(min(array.size, 9))]).astype(array.dtype)
        tensor.CopyFrom(onnx.numpy_helper.from_array(changed, tensor.name))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_damaged_cases_give_only_our_errors(cases):
    usable = [case for case in cases if "_expanded" not in case.name and case.name not in FAILURES]
    loaded, rounds = 0, int(os.environ.get("PIR_FUZZ_ROUNDS", 1000))
    for seed in range(rounds):
        rng = random.Random(seed)
        model, _ = rng.choice([with_constants, with_dynamic_sizes])(rng.choice(usable))
        for _ in range(rng.randint(1, 3)):
            damage(model, rng)
        with contextlib.suppress(pir.PirError):
            parse_onnx(model.SerializeToString())
            loaded += 1
    assert 0 < loaded < rounds
