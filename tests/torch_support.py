"""Exporting small PyTorch functions, and comparing the imported programs with them."""

import logging

import numpy as np
import pytest
from support import assert_matches, run

import pir
from pir.base.dtypes import named

torch = pytest.importorskip("torch")
AUTO = torch.export.Dim.AUTO
# Otherwise pytest gives this logger a handler, and PyTorch then describes each tensor to it, which is slow.
logging.getLogger("torch.__trace").propagate = True


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *xs):
        return self.function(*xs)


def as_module(function):
    return function if isinstance(function, torch.nn.Module) else Function(function)


def array(x):
    if not isinstance(x, torch.Tensor):
        return np.asarray(x)
    x = x.detach().resolve_conj().resolve_neg().clone()
    x = torch.view_as_real(x) if x.is_complex() else x
    return x.view(torch.int16).numpy().view(named("bfloat16")) if x.dtype == torch.bfloat16 else x.numpy()


def leaves(result):
    return [x for x in torch.utils._pytree.tree_leaves(result) if x is not None]


def copies(inputs):
    return tuple(x.clone() if isinstance(x, torch.Tensor) else x for x in inputs)


def export(function, *inputs, dynamic=False, strict=False):
    """With `dynamic`, every size that can be is left open."""
    shapes = tuple([AUTO] * x.dim() for x in inputs) if dynamic else None
    if dynamic and not isinstance(function, torch.nn.Module):
        shapes = (shapes,)
    return torch.export.export(as_module(function), copies(inputs), dynamic_shapes=shapes, strict=strict)


def feed(program, inputs):
    return {port.name: array(x) for port, x in zip(program.inputs, inputs, strict=True)}


def assert_agrees(program, function, *inputs, level=0):
    expected = [array(x) for x in leaves(function(*copies(inputs)))]
    assert_matches(run(program, feed(program, inputs), level, threads=1), expected)


def assert_gradients_agree(program, function, *inputs, level=0):
    """Those of the sum of the first output, for each floating-point input."""
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    wrt = {port.name: x for port, x in zip(program.inputs, inputs, strict=True) if x.requires_grad}
    expected = torch.autograd.grad(leaves(function(*inputs))[0].sum(), list(wrt.values()), materialize_grads=True)
    actual = run(pir.grad(program, wrt=list(wrt)), feed(program, inputs), level, threads=1)
    assert_matches(actual, [array(g) for g in expected])


def randn(*sizes):
    return torch.randn(sizes, generator=torch.Generator().manual_seed(sum(sizes)))
