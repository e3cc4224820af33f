"""Training as a user does it: the interface and its errors, weights, batch norm, and agreement with PyTorch."""

import os
import pickle
import runpy
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, assert_matches, checked, parse, run, to_host

import pir
from pir.dialects.base import OPS
from pir.dialects.printer import print_module
from pir.dialects.program import Module

rng = np.random.default_rng(0)
X, W = rng.standard_normal((4, 3), np.float32), rng.standard_normal((3, 2), np.float32)


def linear():
    b = pir.Builder()
    y = b.input("x", np.float32, ["batch", 3]) @ b.weight("w", W) + b.weight("bias", np.zeros(2, np.float32))
    b.input("unused", np.float32, [None])
    return b.build(y=y, top=y.argmax(1), count=b.input("n", np.int64) + 1)


INPUTS = {"x": X, "unused": np.ones(5, np.float32), "n": 1}


def test_the_loss_comes_first_and_then_a_gradient_for_each_name(level, device):
    step = pir.value_and_grad(linear(), wrt=["bias", "x", "unused", "w"], other_outputs=True)
    assert [port.name for port in step.outputs] == "loss grad_bias grad_x grad_unused grad_w top count".split()
    assert step.inputs == linear().inputs
    ones = np.ones((4, 2), np.float32)
    expected = [(X @ W).sum(), ones.sum(0), ones @ W.T, np.zeros(5, np.float32), X.T @ ones, (X @ W).argmax(1), 2]
    assert_matches(run(step, INPUTS, level, device), expected)


def test_outputs_have_distinct_names():
    b = pir.Builder()
    x = b.input("x", np.float32, [2])
    step = pir.value_and_grad(b.build(y=x, loss=x + 1, loss_1=x + 2, grad_x=x + 3), ["x", "x"], other_outputs=True)
    assert [port.name for port in step.outputs] == "loss grad_x grad_x_1 loss_2 loss_1 grad_x_2".split()
    assert_matches(run(step, {"x": [0, 0]}, 0), [np.float32(0), *np.float32([[1, 1], [1, 1], [1, 1], [2, 2], [3, 3]])])


def _positive(b, x):
    return b.check(x, x > 0, "not positive")


@pytest.mark.parametrize(
    "loss",
    [
        lambda b, x, y: _positive(b, (x + y).sum()),
        lambda b, x, y: x + _positive(b, y),
        lambda b, x, y: x + b.floor(_positive(b, y)),
        lambda b, x, y: b.if_(y != 7, lambda: x + _positive(b, y), lambda: x + _positive(b, -y)),
        lambda b, x, y: b.while_(
            lambda i, _: i < 2, lambda i, z: (i + 1, z + _positive(b, y + 1 - i.astype(y.dtype))), (0, x)
        )[1],
    ],
    ids=["loss", "no gradient", "flat", "branch", "loop"],
)
@pytest.mark.parametrize("is_array", [False, True], ids=["tensor", "array"])
def test_a_check_on_the_way_to_the_loss_holds_for_the_gradients_alone(loss, is_array, level):
    b = pir.Builder()
    x, y = b.input("x", np.float32, [], is_array=is_array), b.input("y", np.float32)
    exe = checked(pir.grad(b.build(loss(b, x[0] if is_array else x, y), _positive(b, -y)), ["x"]), level)
    zero, one = ([np.float32(n)] if is_array else np.float32(n) for n in (0, 1))
    assert_matches(exe.run({"x": zero, "y": 1}), [one])
    with pytest.raises(pir.PirError, match=r"test_training.py:\d+:\d+: .*not positive"):
        exe.run({"x": zero, "y": 0})


def test_the_program_is_left_as_it_was():
    program = linear()
    before = print_module(Module.view(program))
    assert len(pir.grad(program, "w").outputs) == 1
    assert print_module(Module.view(program)) == before


def test_weights_are_replaced_without_compiling(device):
    trainer = checked(pir.value_and_grad(linear(), ["w", "bias"]), 2, device)
    compiled = trainer._compiled
    trainer.weights["w"] = to_host(trainer.weights["w"]) - 0.1 * to_host(trainer.run(INPUTS)[1])
    assert trainer._compiled is compiled
    assert_matches(trainer.run(INPUTS)[0], (X @ (W - 0.1 * X.sum(0)[:, None])).sum())


def test_a_weight_that_its_gradient_does_not_read_is_still_there():
    trainer = pir.compile(pir.grad(linear(), ["bias"]), opt_level=0)
    trainer.weights["bias"] = np.ones(2, np.float32)
    assert_matches(trainer.weights["bias"], np.ones(2, np.float32))


@pytest.mark.parametrize(
    ("wrt", "message"),
    [
        (["bais"], "no input or weight 'bais'; did you mean 'bias'"),
        (["zzz"], "there are: 'bias', 'w', 'x'"),
        (["n"], "'n' is a tensor<i64>, and only floating-point"),
        ([], "must name one or more"),
        ([0, "w"], "must name one or more"),
        (7, "counted from 0"),
        (None, "must name one or more"),
    ],
)
def test_bad_wrt(wrt, message):
    with pytest.raises(pir.PirError, match=message):
        pir.grad(linear(), wrt)


def test_the_loss_must_be_floating_point():
    b = pir.Builder()
    with pytest.raises(pir.PirError, match="'out0' is a tensor<i64>"):
        pir.grad(b.build(b.input("x", np.float32, [3]).argmax()), ["x"])
    with pytest.raises(pir.PirError, match="expected a Program"):
        pir.grad("model.onnx", ["x"])


def test_an_op_without_a_gradient_is_named_with_its_place(monkeypatch):
    monkeypatch.delattr(OPS["pir.tanh"], "vjp")
    b = pir.Builder()
    x, y = b.input("x", np.float32), b.input("y", np.float32)
    program = b.build(b.if_(x > 0, lambda: b.tanh(x) * y, lambda: y))
    with pytest.raises(pir.PirError, match=r"test_training.py:\d+:\d+: pir.tanh has no gradient") as caught:
        pir.grad(program, ["x"])
    assert "b.tanh(x) * y" in str(caught.value)
    assert_matches(run(pir.grad(program, ["y"]), {"x": 1, "y": 1}, 0), [np.tanh(np.float32(1))])


def test_a_gradient_program_prints_parses_and_pickles():
    step = pir.value_and_grad(pir.load(ROOT / "examples" / "newton.pir"), ["x"])
    x = np.float32([2, 9, -16])
    for program in (step, parse(print_module(Module.view(step))), pickle.loads(pickle.dumps(step))):
        assert_matches(run(program, {"x": x}, 0), [np.sqrt(abs(x)).sum(), np.sign(x) / 2 / np.sqrt(abs(x))])


def test_batch_norm_in_training_mode():
    b = pir.Builder()
    x = b.input("x", np.float32, [None, 3])
    gain, running = b.weight("gain", np.ones(3, np.float32)), b.weight("running", np.zeros(3, np.float32))
    loss = ((b.normalize(x, 0) * gain - 2 * b.normalize(x, 0)) ** 2).mean()
    program = b.build(loss, 0.9 * running + 0.1 * x.mean(0))
    trainer = checked(pir.value_and_grad(program, ["gain"], other_outputs=True))
    compiled = trainer._compiled
    for _ in range(60):
        _, gradient, running = trainer.run({"x": X})
        trainer.weights.update({"gain": trainer.weights["gain"] - 0.5 * gradient, "running": running})
    assert trainer._compiled is compiled
    assert_matches(trainer.weights["gain"], np.full(3, 2, np.float32))
    assert_matches(trainer.weights["running"], X.mean(0) * np.float32(1 - 0.9**60))


def test_the_example_reaches_its_accuracy(tmp_path):
    example = runpy.run_path(str(ROOT / "examples" / "train_adaptive.py"))
    assert example["train"](300, tmp_path / "trained.safetensors") >= 0.95
    assert (tmp_path / "trained.safetensors").stat().st_size > 8000


# Against PyTorch


@pytest.fixture
def benchmarks(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


def assert_near(actual, expected, tolerance):
    """In norm, since a gradient sums many terms, and an element may be small beside its own rounding."""
    for ours, theirs in zip(to_host(actual), expected, strict=True):
        assert ours.shape == theirs.shape
        assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs) + 1e-6


def _cg_solver(w, diagonal, rhs, tolerance):
    """The peer's version updates in place what PyTorch's own backward pass needs."""
    import torch

    x, r, p, rr = torch.zeros_like(rhs), rhs, rhs, rhs @ rhs
    while rr.sqrt() > tolerance:
        padded = torch.nn.functional.pad(p, (1, 1))
        ap = diagonal * p - padded[:-2] - padded[2:]
        alpha = rr / (p @ ap)
        x, r = x + alpha * p, r - alpha * ap
        rr, old = r @ r, rr
        p = r + rr / old * p
    return x


def _heat_stencil(w, steps, u0):
    """The peer's version keeps the border where the model sets it to 0, which gives it another gradient."""
    import torch

    u = u0
    for _ in range(steps):
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        u = torch.nn.functional.pad(0.2 * (u[1:-1, 1:-1] + around), (1, 1, 1, 1))
    return u


SHORTER = {"steps": np.array(12), "tolerance": np.array(0.3)}
slow = pytest.mark.skipif(not os.environ.get("PIR_TEST_MODELS"), reason="slow: set PIR_TEST_MODELS=1")


@pytest.mark.parametrize(
    "name", ["gru_loop", "cg_solver", "heat_stencil", "branchy_mlp", pytest.param("conv_net", marks=slow)]
)
def test_benchmark_models_agree_with_pytorch(name, benchmarks, device, tmp_path):
    """These are all the workloads whose output is floating-point."""
    onnx = pytest.importorskip("onnx")
    import peer_torch
    import torch
    from workloads import WORKLOADS

    workload = WORKLOADS[name]()
    onnx.save(workload.model, tmp_path / "model.onnx")
    inputs = {
        key: x if os.environ.get("PIR_TEST_MODELS") else SHORTER.get(key, x) for key, x in workload.inputs.items()
    }
    weights = {x.name: onnx.numpy_helper.to_array(x) for x in workload.model.graph.initializer}
    tensors = {key: torch.tensor(x) for key, x in (weights | inputs).items() if not key.startswith("const_")}
    wrt = [key for key, x in tensors.items() if x.is_floating_point()]
    leaves = [tensors[key].requires_grad_() for key in wrt]
    function = (peer_torch.WORKLOADS | {"cg_solver": _cg_solver, "heat_stencil": _heat_stencil})[name]
    loss = function(tensors, **{key: tensors[key] for key in inputs}).sum()
    expected = [x.detach().numpy() for x in (loss, *torch.autograd.grad(loss, leaves, materialize_grads=True))]
    step = pir.value_and_grad(pir.load(tmp_path / "model.onnx"), wrt)
    assert_near(pir.compile(step, device).run(inputs), expected, 2e-3)


def test_training_models_agree_with_pytorch(benchmarks, device):
    from training_models import Recurrent, ResNet, pir_step, torch_step

    for model in (ResNet(3, 24, ((8, 2), (12, 1))), Recurrent(2, 30, 16)):
        assert_near(pir_step(model, device=device, opt_level=0)(), torch_step(model)(), 1e-3)


@slow
def test_the_benchmark_runs():
    command = [sys.executable, ROOT / "benchmarks" / "training.py", "--quick"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("| pir ") == 2
