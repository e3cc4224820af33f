"""`pir.to_torch` of an export acts as the module did: its modes, what it writes, and PyTorch's tools around it."""

import copy
import pickle

import pytest
from support import ROOT
from torch_support import export, randn, torch

import pir
from pir.errors import BackwardError, InputError, RunError

nn, close = torch.nn, torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning", "ignore:`torch.jit")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)


def program_of(model, *inputs, **options):
    return pir.from_torch(export(copy.deepcopy(model), *inputs, **options))


def layer_of(program, **options):
    return pir.to_torch(program, **{"threads": 1, "opt_level": 0, "check_leaks": True} | options)


def assert_alike(layer, model, x):
    """In their results, their gradients and what they leave in their buffers."""
    seen = []
    for module in layer, model:
        module.zero_grad()
        y = module(x)
        y = y[0] if isinstance(y, tuple) else y
        y.sin().sum().backward()
        seen.append((y, {name: p.grad for name, p in module.named_parameters()}, dict(module.state_dict())))
    close(*seen, rtol=1e-4, atol=1e-4)


def normed():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(3), nn.Dropout(0.5))


# Modes

MODELS = {
    "batch norm": normed,
    "instance norm": lambda: nn.InstanceNorm1d(3, affine=True, track_running_stats=True),
    "no statistics": lambda: nn.BatchNorm1d(3, track_running_stats=False),
    "dropouts": lambda: nn.Sequential(nn.Linear(4, 4), nn.Dropout(inplace=True), nn.Dropout1d(), nn.AlphaDropout()),
    "rrelu": lambda: nn.Sequential(nn.Linear(4, 4), nn.RReLU()),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    "spectral norm as a hook": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 4, dropout=0.5),
    "lstm": lambda: nn.LSTM(4, 2, num_layers=2, dropout=0.5),
}


@pytest.mark.parametrize(
    ("name", "form"),
    [*((name, "plain") for name in MODELS), *(("batch norm", form) for form in ("decomposed", "saved", "called"))],
)
def test_eval_is_the_modules_eval(name, form, tmp_path):
    model, x = MODELS[name](), randn(5, 3, 4) + 2
    exported = export(copy.deepcopy(model), x, dynamic=name == "batch norm")
    program = pir.from_torch(exported.run_decompositions() if form == "decomposed" else exported)
    if form == "saved":
        program.save(tmp_path / "model.pir")
        program = pir.load(tmp_path / "model.pir")
    if form == "called":
        b = pir.Builder()
        program = b.build(*program(input=b.input("x", "float32", [None, 3, 4])))
    layer = pickle.loads(pickle.dumps(layer_of(program, opt_level=2 if form == "saved" else 0)))
    layer(x)
    model.load_state_dict(layer.state_dict())
    assert_alike(layer.eval(), model.eval(), x)
    close(layer.state_dict(), model.state_dict(), rtol=0, atol=0)
    with torch.no_grad():
        y = model(x)
        close(layer(x), (y[0], *y[1]) if name == "lstm" else y, rtol=1e-4, atol=1e-4)


def test_each_submodule_has_its_own_mode():
    model, x = normed(), randn(5, 3, 4)
    layer = layer_of(program_of(model, x))
    for name in "21":
        for module in layer, model:
            module.get_submodule(name).eval()
        assert_alike(layer, model, x)
    assert (layer.train()(x) == 0).any()


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x) if self.training else x)


class Centred(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, x):
        if self.training and self.centre is not None:
            self.centre.lerp_(x.mean(0), 0.1)
        return super().forward(x - self.centre)


class Scoring(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        if not self.training:
            x = x.softmax(-1)
        return x * 2


class Dropping(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("num_batches_tracked", torch.tensor(0))

    def forward(self, x):
        if self.training:
            self.num_batches_tracked.add_(1)
            x = nn.functional.dropout(x)
        return super().forward(x)


@pytest.mark.parametrize("make", [Centred, lambda: Scoring(4, 4)])
def test_a_side_for_training_does_not_run_after_eval(make):
    model, x = nn.Sequential(make(), nn.Tanh()), randn(3, 4)
    layer = layer_of(program_of(model, x))
    assert_alike(layer, model, x)
    with pytest.raises(RunError, match=r"self.training.*as_module.py:\d+; .*eval_program"):
        layer.eval()(x)
    assert_alike(layer_of(program_of(model.eval(), x)).eval(), model, x)


def test_a_side_for_training_that_only_drops_and_counts_is_turned_off():
    model, x = Dropping(), randn(3, 4)
    assert_alike(layer_of(program_of(model, x)).eval(), model.eval(), x)


class StraightThrough(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        with torch.no_grad():
            size = y.abs().max()
        return (y + (y.round() - y).detach()) / size


def test_decomposing_lets_no_gradient_past_detach_and_no_grad(tmp_path):
    model, x = StraightThrough(4, 4), randn(3, 4)
    torch.export.save(export(model, x).run_decompositions(), tmp_path / "model.pt2")
    assert_alike(layer_of(pir.load(tmp_path / "model.pt2")), model, x)


def test_a_models_own_use_of_its_mode_needs_a_second_export():
    model, x = Noisy(4, 4), randn(5, 4)
    training, evaluation = program_of(model, x), program_of(model.eval(), x)
    with pytest.raises(RunError, match="eval_program"):
        layer_of(training).eval()(x)
    layer = layer_of(training, eval_program=evaluation)
    assert not torch.equal(layer(x), layer(x))
    nn.init.ones_(model.bias)
    layer.load_state_dict(model.state_dict())
    assert_alike(layer.eval(), model, x)
    for other, message in (Noisy(4, 2), "is a tensor<2x4"), (nn.Linear(4, 4), r"takes \['input'\]"):
        with pytest.raises(InputError, match=message):
            layer_of(training, eval_program=program_of(other, x))


# Writes


class Clamped(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor([2.0, 9, -1, 1]))

    def forward(self, x):
        with torch.no_grad():
            self.scale.clamp_(0, 4)
        return x * self.scale**2


@pytest.mark.parametrize("decomposed", [False, True])
def test_a_parameter_that_forward_writes_is_trained(decomposed):
    exported = export(Clamped(), x := randn(4))
    assert_alike(layer_of(pir.from_torch(exported.run_decompositions() if decomposed else exported)), Clamped(), x)


def test_buffers_change_in_place_also_under_inference_mode():
    model, x = normed()[:2], randn(5, 3, 4)
    program = program_of(model, x)
    with torch.inference_mode():
        layer = layer_of(program)
        earlier = layer.state_dict()
        layer(x), model(x)
        made_there = x + 1
    close(earlier, model.state_dict())
    layer(made_there).sum().backward()
    model(x + 1)
    assert_alike(layer, model, x)
    close(earlier, model.state_dict())


@pytest.mark.parametrize("level", [0, 2])
def test_only_what_the_backward_pass_reads_must_stay(level):
    def residual(function):
        x = torch.ones(3000, requires_grad=True)
        h = x * 1
        h += layer_of(program_of(function, randn(3000)), opt_level=level)(h)
        return torch.autograd.grad(h.sum(), x)[0]

    close(residual(lambda x: x * 2), torch.full([3000], 3.0))
    for reads in (lambda x: x * x), (lambda x: x.flip(0) * x[None][0]):
        with pytest.raises(BackwardError, match="input 'xs_0' of a pir layer was changed in place"):
            residual(reads)


# PyTorch's tools


def in_forward_mode(layer, x):
    with torch.no_grad(), torch.autograd.forward_ad.dual_level():
        layer(torch.autograd.forward_ad.make_dual(x, x))


def pruned(layer, x):
    from torch.nn.utils import prune

    prune.l1_unstructured(layer.get_submodule("0"), "weight", 0.5)
    layer(x)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (torch.jit.trace, "cannot trace"),
        (lambda layer, x: torch.export.export(layer, (x,)), "cannot trace"),
        (lambda layer, x: torch.fx.experimental.proxy_tensor.make_fx(layer)(x), "cannot trace"),
        (lambda layer, x: torch.func.vmap(layer)(x[None]), "torch.func"),
        (lambda layer, x: torch.func.jvp(layer, (x,), (x,)), "torch.func"),
        (in_forward_mode, "has a tangent"),
        (pruned, "submodule '0' of a pir layer has a hook"),
    ],
)
def test_what_would_miss_the_layer_is_refused(use, message):
    layer = layer_of(program_of(nn.Sequential(nn.Linear(4, 4)).requires_grad_(False), x := randn(2, 4)))
    with pytest.raises(InputError, match=message):
        use(layer, x)


def test_hooks_on_the_whole_layer_parametrizations_and_compile_work():
    model, x = nn.Sequential(nn.Linear(4, 4)), randn(2, 4)
    layer = layer_of(program_of(model, x))
    for module in layer, model:
        module.register_forward_hook(lambda module, inputs, y: y * 2)
        nn.utils.parametrize.register_parametrization(module.get_submodule("0"), "weight", nn.Tanh())
    assert_alike(layer, model, x)
    close(torch.compile(layer, backend="eager")(x), model(x))


def test_pickles_of_the_last_release_load():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), randn(3, 2)
    model[0].load_state_dict({"weight": torch.tensor([[1.0, 2], [3, 4]]), "bias": torch.zeros(2)})
    module, layer = (
        pickle.loads((ROOT / "tests" / "data" / f"{name}_1.pickle").read_bytes()) for name in ("torch_module", "layer")
    )
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert_alike(module, model, x)
    close(torch.from_numpy(layer.run({"input": x} | state)[0]), model(x), rtol=1e-4, atol=1e-4)
