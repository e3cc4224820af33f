"""PyTorch's own samples of each op that imports, in value and gradient. It takes many minutes: set PIR_TEST_MODELS=1.

All of an op's samples go into one export. `torch_mismatches.txt` lists the cases that differ.
"""

import contextlib
import os
import re
from pathlib import Path

import numpy as np
import pytest
from support import assert_matches, run
from torch_support import array, export, feed, leaves, torch

import pir
from pir.errors import UnsupportedError

if os.environ.get("PIR_TEST_MODELS") != "1":
    pytest.skip("slow: set PIR_TEST_MODELS=1", allow_module_level=True)
pytest.importorskip("expecttest", reason="PyTorch's samples need expecttest")
from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
tree = torch.utils._pytree
FEW = 6
MODES = {
    # The dtype, how many samples (0 for all), whether the export is decomposed into core ATen, and the tolerance.
    "float64": (torch.float64, 0, False, {"rtol": 1e-6, "atol": 1e-7}),
    "complex128": (torch.complex128, FEW, False, {"rtol": 1e-6, "atol": 1e-7}),
    "int64": (torch.int64, FEW, False, {}),
    "core": (torch.float32, FEW, True, {}),
}
LINES = (Path(__file__).parent / "torch_mismatches.txt").read_text().splitlines()
MISMATCHES = {
    case: (pattern, reason)
    for cases, pattern, reason in (line.split(" | ") for line in LINES if line and not line.startswith("#"))
    for case in cases.split()
}


class Sample:
    def __init__(self, op, sample):
        self.op, self.text = op, sample.summary()
        self.items, self.structure = tree.tree_flatten((sample.input, sample.args, sample.kwargs))
        self.tensors = [x.detach().clone() for x in self.items if isinstance(x, torch.Tensor)]
        self.wanted = [x.requires_grad for x in self.items if isinstance(x, torch.Tensor)]
        inputs = [x.clone().requires_grad_(wanted) for x, wanted in zip(self.tensors, self.wanted, strict=True)]
        state = torch.get_rng_state()
        outputs = self(iter(inputs))
        self.repeatable = torch.equal(state, torch.get_rng_state()) and "empty" not in op.name
        self.outputs = [array(x) for x in outputs]
        self.slopes = [torch.randn_like(x) if getattr(x, "requires_grad", False) else None for x in outputs]
        self.gradients = None
        terms = [(x * g.conj()).real.sum() for x, g in zip(outputs, self.slopes, strict=True) if g is not None]
        if self.repeatable and terms:
            with contextlib.suppress(RuntimeError):  # PyTorch has no derivative
                variables = [x for x in inputs if x.requires_grad]
                self.gradients = [array(g) for g in torch.autograd.grad(sum(terms), variables, materialize_grads=True)]

    def __call__(self, tensors):
        items = [next(tensors) if isinstance(x, torch.Tensor) else x for x in self.items]
        first, args, kwargs = tree.tree_unflatten(items, self.structure)
        return leaves(self.op(first, *args, **kwargs))


def samples_of(op, dtype, limit):
    differentiable = dtype in (torch.float64, torch.complex128) and op.supports_autograd
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=differentiable))
    chosen = np.unique(np.linspace(0, len(samples) - 1, limit).astype(int)) if 0 < limit < len(samples) else None
    for sample in samples if chosen is None else [samples[i] for i in chosen]:
        with contextlib.suppress(RuntimeError, TypeError):  # it needs the very memory that it had, or is sparse
            yield Sample(op, sample)


def compare(sample, what, actual, expected, tolerance):
    try:
        assert_matches(actual, expected, **tolerance)
    except AssertionError as error:
        yield f"the {what} differ for {sample.text}: {error}"


def wrong_values(program, samples, inputs, tolerance):
    results = iter(run(program, inputs, level=0))
    for sample in samples:
        actual, expected = [next(results) for _ in sample.outputs], sample.outputs
        if not sample.repeatable:
            actual, expected = ([*map(np.zeros_like, arrays)] for arrays in (actual, expected))
        yield from compare(sample, "values", actual, expected, tolerance)


def wrong_gradients(program, samples, inputs, tolerance):
    """Of one loss, in which each element of each output has a random weight."""
    if not any(sample.gradients for sample in samples):
        return
    b = pir.Builder()
    outputs = iter(program(**{port.name: b.input(port.name, port.dtype, port.shape) for port in program.inputs}))
    names, wrt, loss = iter(inputs), [], b.constant(0.0)
    for sample in samples:
        own = [name for wanted, name in zip(sample.wanted, names, strict=False) if wanted]
        terms = [(x, g) for g, x in zip(sample.slopes, outputs, strict=False) if g is not None]
        if sample.gradients:
            wrt += own
            loss = sum(((x * array(g)).sum() for x, g in terms), loss)
    results = iter(run(pir.grad(b.build(loss), wrt=wrt), inputs, level=0))
    for sample in samples:
        if sample.gradients:
            yield from compare(
                sample, "gradients", [next(results) for _ in sample.gradients], sample.gradients, tolerance
            )


class Trial:
    """Checks a group of samples in one export. Where that cannot be made or run, it tries each half."""

    def __init__(self, decomposed, tolerance):
        self.decomposed, self.tolerance = decomposed, tolerance
        self.faults, self.checked, self.lack = [], 0, "PyTorch exports none of its samples"

    def check(self, samples):
        def all_of_them(*tensors):
            tensors = iter(tensors)
            return [x for sample in samples for x in sample(tensors)]

        tensors = [x for sample in samples for x in sample.tensors]
        try:
            exported = export(all_of_them, *tensors)
            exported = exported.run_decompositions() if self.decomposed else exported
        except Exception:
            return self.halve(samples)
        try:
            program = pir.from_torch(exported)
            arguments = program, samples, feed(program, tensors), self.tolerance
            self.faults += [*wrong_values(*arguments), *wrong_gradients(*arguments)]
            self.checked += len(samples)
        except pir.PirError as error:
            if isinstance(error, UnsupportedError) and not error.place.node:
                self.lack = error.message
            elif len(samples) == 1:
                self.faults.append(f"it fails for {samples[0].text}: {error}")
            else:
                self.halve(samples)

    def halve(self, samples):
        if half := len(samples) // 2:
            self.check(samples[:half])
            self.check(samples[half:])


CASES = {
    f"{op.full_name}-{mode}": (op, mode)
    for op in op_db
    for mode, (dtype, *_) in MODES.items()
    if dtype in op.supported_dtypes("cpu") and not re.search("jiterator|sparse", op.name)
}


@pytest.mark.parametrize("case", CASES)
def test_op(case, monkeypatch):
    op, mode = CASES[case]
    dtype, limit, decomposed, tolerance = MODES[mode]
    torch.manual_seed(0)
    # The samples of random ops hide their draws, by putting the generator's state back.
    monkeypatch.setattr(torch.testing._utils, "freeze_rng_state", contextlib.nullcontext)
    monkeypatch.setattr(torch, "manual_seed", lambda seed: None)
    samples, trial = list(samples_of(op, dtype, limit)), Trial(decomposed, tolerance)
    for repeatable in True, False:  # a program that draws cannot be called from the one that weighs its outputs
        if group := [sample for sample in samples if sample.repeatable == repeatable]:
            trial.check(group)
    pattern, reason = MISMATCHES.get(case, (None, None))
    if others := [fault for fault in trial.faults if not (pattern and re.search(pattern, fault, re.DOTALL))]:
        pytest.fail(f"{len(others)} faults, and first {others[0]}", pytrace=False)
    if pattern:
        assert trial.faults, "it is listed as a mismatch, but has none"
        pytest.xfail(reason)
    if not trial.checked:
        pytest.skip(trial.lack)


def test_each_listed_mismatch_is_a_case():
    assert MISMATCHES.keys() <= CASES.keys()
