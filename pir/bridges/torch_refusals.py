"""The uses of a module in which PyTorch would take a pir layer for a constant, or for something that it is not."""

from __future__ import annotations

import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from pir.errors import InputError

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def refuse_tracing() -> None:
    if torch._C._get_tracing_state() or get_proxy_mode() or torch.compiler.is_exporting():
        raise InputError(
            "PyTorch cannot trace or export a pir layer, whose ops it does not see; use the original model"
        )
    if torch._C._are_functorch_transforms_active():
        raise InputError("a pir layer cannot run under a transform of torch.func; apply pir's own to the program")


def refuse_tangent(x: torch.Tensor, name: str) -> None:
    if forward_ad.unpack_dual(x).tangent is not None:
        raise InputError(f"{name!r} has a tangent, but a pir layer has no forward-mode derivative")


def refuse_hooks(module: torch.nn.Module, prefix: str = "") -> None:
    """The submodules only hold weights, and are never called. A parametrization is, when its weight is read."""
    for name, child in module._modules.items():
        if child is None or name == "parametrizations":
            continue
        if any(getattr(child, hooks) for hooks in _HOOKS):
            raise InputError(
                f"the submodule {prefix + name!r} of a pir layer has a hook, which would never run; "
                "put it on the whole layer, or use torch.nn.utils.parametrize"
            )
        refuse_hooks(child, f"{prefix}{name}.")
