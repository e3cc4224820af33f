"""Values and two derivatives at zeros, ties, corners and extremes, against PyTorch's own."""

import numpy as np
import pytest
from differences import two_derivatives
from torch_support import array, export, feed, torch

import pir

F = torch.nn.functional
LINE = [
    -np.inf,
    -1e30,
    -700,
    -40,
    -6,
    -3,
    -1,
    -0.5,
    -1e-9,
    -0.0,
    0,
    1e-9,
    0.5,
    1,
    2,
    3,
    6,
    40,
    700,
    1e30,
    np.inf,
    np.nan,
]


def named(module, names, **keywords):
    return {name: lambda *xs, name=name: getattr(module, name)(*xs, **keywords) for name in names.split()}


UNARY = {
    **named(torch, "abs sqrt rsqrt exp exp2 expm1 log log2 log10 log1p asin acos atan asinh acosh atanh tanh sigmoid"),
    **named(torch, "erf erfc lgamma logit frac angle"),
    **named(F, "relu relu6 silu selu elu celu mish softplus logsigmoid hardsigmoid hardswish hardtanh leaky_relu"),
    **named(F, "hardshrink softshrink softsign tanhshrink"),
    "ndtr": torch.special.ndtr,
    "soft_margin_loss": lambda x: F.soft_margin_loss(x.clamp(-40, 40), torch.ones_like(x).detach(), reduction="none"),
    "root": lambda x: x**0.5,
    "clamp": lambda x: x.clamp(-1, 3),
}
BINARY = {
    **named(torch, "atan2 hypot logaddexp logaddexp2 xlogy maximum minimum fmax fmin pow"),
    **named(F, "huber_loss smooth_l1_loss mse_loss l1_loss", reduction="none"),
    "norm": lambda x, y: torch.stack([x, y]).norm(dim=0),
    "logsumexp": lambda x, y: torch.stack([x, y]).logsumexp(0),
    "prod": lambda x, y: torch.stack([x, y]).prod(0),
    "std": lambda x, y: torch.stack([x, y]).std(0),
}


def gradients(y, inputs):
    if not y.requires_grad:
        return [torch.zeros_like(x) for x in inputs]
    return torch.autograd.grad(y.sum(), inputs, create_graph=True, materialize_grads=True)


def assert_as_pytorch(function, *inputs, doubtful=False):
    """Derivatives are compared where PyTorch has finite ones, and the inputs and the value are of ordinary size.

    Second derivatives are not compared where `doubtful`.
    """
    program = pir.from_torch(export(function, *inputs))
    value, *found = two_derivatives(program, feed(program, inputs))
    inputs = [x.clone().requires_grad_() for x in inputs]
    result = function(*inputs)
    np.testing.assert_allclose(value, array(result), rtol=1e-12, atol=1e-15)
    ordinary = np.isfinite(value) & np.all([abs(array(x)) < 1e3 for x in inputs], 0)
    slopes = gradients(result, inputs)
    try:
        curvatures = gradients(slopes[0], inputs)
    except RuntimeError as error:
        assert "not implemented" in str(error)
        curvatures = []
    wanted = [*map(array, slopes), *(np.where(doubtful, np.nan, array(x)) for x in curvatures)]
    for actual, expected in zip(found, wanted, strict=False):
        known = ordinary & np.isfinite(expected)
        np.testing.assert_allclose(actual[known], expected[known], rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize("name", UNARY)
def test_functions_of_one_number(name):
    x = torch.tensor(LINE, dtype=torch.float64)
    # At 0, PyTorch's ELUs take the slope from the left and the curvature from the right.
    assert_as_pytorch(UNARY[name], x, doubtful=array(x == 0) & (name in ("elu", "selu", "celu")))


@pytest.mark.parametrize("name", BINARY)
def test_functions_of_two_numbers(name):
    line = torch.tensor([-40, -1, -0.0, 0, 0.5, 1, 2, 40], dtype=torch.float64)
    x, y = (z.flatten() for z in torch.meshgrid(line, line, indexing="ij"))
    # The mixed derivative of `x ** y` at y = 0 is 1 / x, for which PyTorch has 0.
    assert_as_pytorch(BINARY[name], x, y, doubtful=array(y == 0) & (name == "pow"))


def test_values_at_infinities_and_nan():
    names = "atan2 hypot logaddexp logaddexp2 xlogy fmax fmin heaviside copysign".split()
    line = torch.tensor(LINE, dtype=torch.float64)
    inputs = [x.flatten() for x in torch.meshgrid(line, line, indexing="ij")]

    def function(x, y):
        return torch.stack([torch.sinc(x.clamp(-40, 40)), *(getattr(torch, name)(x, y) for name in names)])

    program = pir.from_torch(export(function, *inputs))
    (found,) = pir.compile(program, threads=1).run(feed(program, inputs))
    np.testing.assert_allclose(found, array(function(*inputs)), rtol=1e-12, atol=1e-15)
