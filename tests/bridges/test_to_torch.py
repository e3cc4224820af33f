"""`pir.to_torch` against eager PyTorch."""

import copy
import gc
import os
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT

import pir
from pir.errors import BackwardError, InputError, MemoryLimitError
from pir.executor.runtime import boundary
from pir.executor.runtime.pool import CheckedPool

torch = pytest.importorskip("torch")
close = torch.testing.assert_close
slow = pytest.mark.skipif(not os.environ.get("PIR_TEST_MODELS"), reason="slow: set PIR_TEST_MODELS=1")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)


def layer_of(program, **options):
    return pir.to_torch(program, **{"threads": 1, "check_leaks": True} | options)


def dense(width=64, depth=2, dtype="float32", rows="n"):
    b, rng = pir.Builder(), np.random.default_rng(0)
    x = b.input("x", dtype, [rows, width])
    for i in range(depth):
        w = (rng.standard_normal((width, width)) / width**0.5).astype(x.dtype)
        x = b.tanh(x @ b.weight(f"layers.{i}.weight", w).T + b.weight(f"layers.{i}.bias", np.zeros(width, x.dtype)))
    return b.build(y=x)


class Dense(torch.nn.Module):
    def __init__(self, like):
        super().__init__()
        state = like.state_dict()
        width = len(state["layers.0.bias"])
        self.layers = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(len(state) // 2))
        self.load_state_dict(state)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x


def gradients(module, *inputs):
    result = module(*inputs)
    weighted = (result * torch.linspace(-1, 2, result.numel()).view(result.shape)).sum()
    return result, torch.autograd.grad(weighted, [*(x for x in inputs if x.requires_grad), *module.parameters()])


@pytest.fixture(scope="module")
def small():
    return layer_of(dense())


@pytest.mark.parametrize("level", [0, 1, 2])
def test_training_among_ordinary_layers(level):
    first, last, layer = torch.nn.Linear(3, 64), torch.nn.Linear(64, 1), layer_of(dense(), opt_level=level)
    ours = torch.nn.Sequential(first, layer, last)
    eager = torch.nn.Sequential(copy.deepcopy(first), Dense(layer), copy.deepcopy(last))
    assert [*dict(ours.named_parameters())] == [*dict(eager.named_parameters())]
    batches = [torch.randn(rows, 3) for rows in (40, 7, 40, 1)]
    for model in (ours, eager):
        optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for x in batches:
            optimiser.zero_grad()
            (model(x) - 1).square().mean().backward()
            optimiser.step()
    close(ours.state_dict(), eager.state_dict())
    assert layer.memory_stats().live_bytes == 0


def test_nothing_is_copied_or_run_twice(small, monkeypatch):
    x, copies, calls = torch.randn(100, 64, requires_grad=True), [], []
    g = torch.ones(100, 64)
    small(x).backward(g)
    real = boundary._copied
    monkeypatch.setattr(boundary, "_copied", lambda array, *rest: copies.append(array.shape) or real(array, *rest))
    monkeypatch.setattr(type(small._layer), "run", lambda *_: calls.append("forward"))
    y = small(x)
    assert small.memory_stats().live_bytes < 1.3 * y.nbytes  # the first tanh: the second is the caller's
    y.backward(g)
    assert not calls and not [shape for shape in copies if np.prod(shape) > 64]


def test_state_dicts_and_copies(small):
    layer, x = copy.deepcopy(small), torch.randn(5, 64)
    eager = Dense(layer)
    torch.nn.init.normal_(eager.layers[1].weight, std=0.1)
    for assign in (False, True):
        layer.load_state_dict(eager.state_dict(), assign=assign)
        close(layer(x), eager(x))
        torch.nn.init.normal_(eager.layers[0].bias)
    assert not torch.equal(small.state_dict()["layers.1.weight"], eager.layers[1].weight)
    close(pickle.loads(pickle.dumps(layer))(x), layer(x))
    close(torch.func.functional_call(small, eager.state_dict(), x), eager(x))


def test_the_program_is_left_as_it_was():
    layer = layer_of(program := dense(8, 1))
    torch.nn.init.ones_(layer.get_parameter("layers.0.bias"))
    assert not program.weights["layers.0.bias"].any()


def test_any_name_will_do_for_a_weight():
    b, names = pir.Builder(), ["training", "x", "onnx::MatMul_7", "/a/b", "a", "a.b", "c..d", "forward.weight"]
    layer = layer_of(b.build(sum((b.weight(name, np.float32(1)) for name in names), b.input("x", "float32"))))
    assert sorted(dict(layer.named_parameters())) == sorted(names) and layer.training is True
    layer.load_state_dict(dict.fromkeys(names, torch.tensor(2.0)))
    assert layer(x=1) == 17


def test_frozen_parameters_and_no_grad(small):
    layer, x = copy.deepcopy(small), torch.randn(300, 64)
    with torch.no_grad():
        y = layer(x)
    assert not y.requires_grad and layer.memory_stats().live_bytes == 0 and not layer._layer._plans
    eager = Dense(layer)
    for model in (layer, eager):
        model.get_submodule("layers.0").requires_grad_(False)
        model(x).sum().backward()
    close([p.grad for p in layer.parameters()], [p.grad for p in eager.parameters()])


def test_several_calls_wait_at_once_and_leave_one_pool(small):
    x, eager = torch.randn(50, 64, requires_grad=True), Dense(small)

    def repeated(model):
        return torch.autograd.grad(model(model(model(x))).sum(), [x, *model.parameters()])

    close(repeated(small), repeated(eager))
    assert len(small._layer._pools.all) == 1 and small.memory_stats().live_bytes == 0


def test_dropping_the_result_frees_what_was_saved(small):
    small.try_shrink_memory()
    gc.disable()
    try:
        y = small(torch.randn(1000, 64)) * 2
        assert small.memory_stats().live_bytes >= y.nbytes
        del y
        assert (small.memory_stats().live_bytes, small.memory_stats().reserved_bytes) == (0, 0)
    finally:
        gc.enable()


def test_a_second_backward_pass_needs_retain_graph(small):
    x = torch.randn(50, 64, requires_grad=True)
    loss = small(x).sum()
    close(torch.autograd.grad(loss, x, retain_graph=True), torch.autograd.grad(loss, x), rtol=0, atol=0)
    with pytest.raises(BackwardError, match="a second time.*retain_graph"):
        loss.backward()
    with pytest.raises(BackwardError, match="create_graph"):
        torch.autograd.grad(small(x).sum(), x, create_graph=True)


@pytest.mark.parametrize("name", ["weight 'layers.1.weight'", "input 'x'", "output 'y'"])
def test_a_change_between_the_passes_is_an_error(small, name):
    y = small(x := torch.randn(50, 64))
    with torch.no_grad():
        {"w": small.get_parameter("layers.1.weight"), "i": x, "o": y}[name[0]].mul_(1)
    with pytest.raises(RuntimeError, match=f"{name} of a pir layer was changed in place") as caught:
        y.sum().backward()
    assert isinstance(caught.value, pir.PirError)


def test_an_output_that_is_not_saved_may_be_changed_in_place():
    b, x = pir.Builder(), torch.randn(50, 64)
    layer = layer_of(b.build(b.input("x", "float32", [50, 64]) * b.weight("w", np.ones(64, "float32"))))
    layer(x).relu_().sum().backward()
    close(layer.w.grad, x.relu().sum(0))


def test_several_outputs_of_which_some_are_unused():
    b = pir.Builder()
    x, u, v = b.input("x", "float32", ["n"]), b.weight("u", np.float32(2)), b.weight("v", np.float32(3))
    b.weight("unused", np.float32(0))
    y = b.exp(x * u)
    layer = layer_of(b.build(y, y, y * v, y.argmax(0), b.floor(y), x))
    given = torch.rand(2000, requires_grad=True)
    first, twin, scaled, position, floor, same = layer(given)
    assert not position.requires_grad and not floor.requires_grad and position == given.argmax()
    assert len({tensor.data_ptr() for tensor in (first, twin, same, given)}) == 4
    (first + 2 * twin + same).mean().backward()
    close(given.grad, (6 * first + 1) / 2000)
    close(layer.u.grad, (3 * first * given).mean())
    assert layer.v.grad is None and layer.unused.grad is None


@pytest.mark.parametrize("level", [0, 2])
def test_lists_and_unknown_ranks(level):
    b = pir.Builder()
    xs, w = b.input("xs", "float64", ["n"]), b.weight("w", np.array(1.5))
    _, items = b.while_(lambda i, _: i < 3, lambda i, to: (i + 1, b.append(to, b.tanh(xs * w)[i:])), (0, b.array("f8")))
    either = b.if_(xs[0] > 0, lambda: xs * w, lambda: (xs * xs).reshape(2, -1))
    program = b.build(items, either)
    layer = layer_of(program, opt_level=level)
    x = torch.linspace(-1, 1, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: (*layer(x)[0], layer(x)[1]), x)

    b = pir.Builder()
    parts = b.input("parts", "float64", [None], is_array=True)
    layer = layer_of(b.build(b.exp(parts[0]).sum() * parts[1]), opt_level=level)
    assert torch.autograd.gradcheck(lambda x: layer([x[:1] * 2, x[1:]]), x)


def test_buffers_and_random_numbers():
    b = pir.Builder()
    x, mean = b.input("x", "float32", [2000]), b.state("stats.mean", np.ones(2000, "float32"))
    b.assign(mean, mean + x)
    noise = (b.emit(pir.dialects.bits.EntropyOp) % 1000).astype("float32")
    layer = layer_of(b.build(x * mean * b.weight("steps", np.array([2])).astype("float32") * (1 + noise)))
    assert [*dict(layer.named_buffers())] == ["steps", "stats.mean"] and not [*layer.parameters()]
    given = torch.ones(2000, requires_grad=True)
    torch.manual_seed(1)
    first, second = layer(given), layer(given)
    close(layer.stats.mean, torch.full([2000], 3.0))
    assert not torch.equal(2 * first, second)
    for y in (first, first, second):  # each saw its own buffer and its own draw, also when it runs again
        close(torch.autograd.grad(y.sum(), given, retain_graph=True)[0], y)
    torch.manual_seed(1)
    with torch.no_grad():
        close(layer(given), 3 * first)


def test_bfloat16():
    layer, x = layer_of(dense(16, 1, "bfloat16")), torch.randn(9, 16).bfloat16()
    close(gradients(layer, x), gradients(Dense(layer).bfloat16(), x), rtol=3e-2, atol=3e-2)


def settle(x, w, trips):
    z = np.zeros_like(x)
    for _ in range(trips):
        z = np.tanh(z @ w + x)
    return z


def test_a_jit_loop_fits_a_limit_across_both_passes():
    x, w = torch.randn(32, 32, requires_grad=True), (torch.randn(32, 32) / 8).requires_grad_()
    limit, z = 300 << 10, torch.zeros(32, 32)
    layer = layer_of(pir.jit(settle).program(x.detach().numpy(), w.detach().numpy(), 3), memory_limit=limit)
    for _ in range(500):
        z = torch.tanh(z @ w + x)
    y = layer(x, w, trips=500)
    assert 0 < layer.memory_stats().live_bytes < limit < 500 * z.nbytes / 5
    close((y, torch.autograd.grad(y.sum(), [x, w])), (z, torch.autograd.grad(z.sum(), [x, w])), rtol=1e-3, atol=1e-4)
    assert layer.memory_stats().peak_bytes <= limit


@pytest.mark.parametrize("rows", ["n", 1024])
def test_straight_code_is_recomputed_to_fit(rows):
    x = torch.randn(1024, 32)
    layer = layer_of(dense(32, 12, rows=rows), memory_limit=8 * x.nbytes)
    close(gradients(layer, x), gradients(Dense(layer), x), rtol=1e-3, atol=1e-3)
    assert layer.memory_stats().peak_bytes <= 8 * x.nbytes


def test_a_limit_that_only_the_backward_pass_exceeds():
    x = torch.randn(1024, 32)
    free = layer_of(dense(32, 8))
    y = free(x)
    limit = free.memory_stats().peak_bytes + 1024
    y.sum().backward()
    assert free.memory_stats().peak_bytes > limit
    layer = layer_of(dense(32, 8), memory_limit=limit)
    layer(x).sum().backward()
    close([p.grad for p in layer.parameters()], [p.grad for p in free.parameters()])
    assert layer.memory_stats().peak_bytes <= limit


def test_a_limit_that_cannot_be_met_names_one_that_can():
    layer = layer_of(dense(32, 2, rows=1024), memory_limit="100KiB")
    with pytest.raises(MemoryLimitError, match="the smallest that can is"):
        layer(torch.randn(1024, 32))
    assert layer.memory_stats().live_bytes == 0


def test_shared_outputs_outlive_poisoned_blocks(small):
    layer = type(small)(dense(), pir.executor.options.Options(threads=1, pool=CheckedPool, check_leaks=True))
    x = torch.randn(100, 64, requires_grad=True)
    results = [gradients(layer, x) for _ in range(2)]
    close(results, [gradients(Dense(layer), x)] * 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(), "input 'x' .* is missing"),
        (lambda m: m(1, 2), "2 inputs are given by position"),
        (lambda m: m(1, x=2), "both by position and by name"),
        (lambda m: m(X=1), "did you mean 'x'"),
        (lambda m: m(torch.zeros(2, 64).double()), "has dtype float64"),
        (lambda m: m(torch.zeros(2, 3)), r"has shape \[2, 3\]"),
        (lambda m: m(torch.zeros(2, 64, device="meta")), "on the device meta"),
        (lambda m: pir.to_torch(m), "takes a Program"),
        (lambda m: pir.to_torch(dense(), limit=1), "no option 'limit'"),
        (lambda m: pir.to_torch(dense(), device="cuda"), "only on the CPU"),
    ],
)
def test_wrong_arguments(small, call, message):
    with pytest.raises(InputError, match=message):
        call(small)
    assert small.memory_stats().live_bytes == 0


def test_without_pytorch():
    script = "import sys; sys.modules['torch'] = None; import pir; pir.to_torch(pir.Builder().build(1.0))"
    assert (
        "PirError: to_torch needs PyTorch"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = torch.nn.Embedding(10, 8), torch.nn.BatchNorm1d(8)
        self.head, self.spare = torch.nn.Linear(8, 10, bias=False), torch.nn.Linear(2, 2)
        self.head.weight = self.embedding.weight
        self.gain = torch.nn.Parameter(torch.tensor(2.0), requires_grad=False)
        self.register_buffer("shift", torch.ones(8))
        self.register_buffer("table", torch.arange(8.0), persistent=False)

    def forward(self, tokens):
        return self.head(self.norm(self.embedding(tokens) * self.gain).tanh() + self.shift * self.table / 8)


def test_an_exported_model_trains_as_it_does_itself_and_goes_back():
    eager, tokens = Tied(), torch.randint(10, (3, 12))
    layer = layer_of(pir.from_torch(torch.export.export(eager, (tokens[0],))))
    assert {n: p.requires_grad for n, p in layer.named_parameters()} == {
        n: p.requires_grad for n, p in eager.named_parameters()
    }
    for model in (layer, eager):
        optimiser = torch.optim.AdamW(model.parameters(), 0.01)
        for batch in tokens:
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(model(batch), batch.roll(1)).backward()
            optimiser.step()
    (fresh := Tied()).load_state_dict(layer.state_dict())
    close(fresh.state_dict(), eager.state_dict())
    assert fresh.norm.num_batches_tracked == 3


@slow
def test_the_examples_of_the_docs_run(tmp_path):
    text = (ROOT / "docs" / "pytorch.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"(?s)```python\n(.*?)```", text))
    (tmp_path / "page.py").write_text(f"{code}\nassert w.grad.any() and solver.memory_stats().peak_bytes < 4 << 20")
    subprocess.run([sys.executable, "page.py"], cwd=tmp_path, check=True)


@slow
def test_the_example_fine_tunes_minilm():
    pytest.importorskip("transformers")
    done = subprocess.run([sys.executable, ROOT / "examples" / "finetune_minilm.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.findall(r"([\d.]+)%\n", done.stdout))
    assert before < after and after >= 97


@slow
def test_the_benchmark_runs():
    pytest.importorskip("transformers")
    command = [sys.executable, ROOT / "benchmarks" / "torch_layers.py", "--quick", "--no-compile", "--threads", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and len(re.findall(r"(?m)^\| pir +\|", done.stdout)) == 3, done.stdout + done.stderr
