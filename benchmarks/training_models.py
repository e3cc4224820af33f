"""The two training workloads, each written once for pir and for PyTorch, on the same seeded weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import pir

Arrays = dict[str, np.ndarray]
STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))


@dataclass
class ResNet:
    """ResNet-50 with batch norm in training mode, and a cross-entropy loss."""

    batch: int
    side: int = 224
    stages: tuple[tuple[int, int], ...] = STAGES

    def blocks(self) -> list[tuple[str, int, int, int]]:
        """Each block's name, input channels, width and stride."""
        found, channels = [], 64
        for stage, (width, count) in enumerate(self.stages):
            for n in range(count):
                found.append((f"{stage}.{n}", channels, width, 2 if stage and not n else 1))
                channels = 4 * width
        return found

    def data(self) -> tuple[Arrays, Arrays]:
        """The weights and the inputs."""
        rng, units = np.random.default_rng(0), {"stem": (64, 3, 7)}
        for name, channels, width, _ in self.blocks():
            units |= {f"{name}.a": (width, channels, 1), f"{name}.b": (width, width, 3)}
            units |= {f"{name}.c": (4 * width, width, 1)}
            if channels != 4 * width:
                units[f"{name}.skip"] = (4 * width, channels, 1)
        weights = {}
        for name, (filters, channels, size) in units.items():
            scale = (2 / (channels * size * size)) ** 0.5
            weights[f"{name}.w"] = rng.standard_normal((filters, channels, size, size), np.float32) * scale
            weights[f"{name}.gain"] = np.full(filters, 0.2 if name.endswith("c") else 1, np.float32)
            weights[f"{name}.shift"] = np.zeros(filters, np.float32)
        weights["head.w"] = rng.standard_normal((4 * self.stages[-1][0], 1000), np.float32) * 0.02
        weights["head.b"] = np.zeros(1000, np.float32)
        images = rng.standard_normal((self.batch, 3, self.side, self.side), np.float32)
        return weights, {"images": images, "labels": rng.integers(1000, size=self.batch)}

    def logits(self, x: Any, w: Any, unit: Callable[..., Any], relu: Any, pool: Any, join: Any) -> Any:
        x = pool(relu(unit(x, "stem", 2)))
        for name, channels, width, stride in self.blocks():
            y = unit(relu(unit(relu(unit(x, f"{name}.a", 1)), f"{name}.b", stride)), f"{name}.c", 1)
            x = relu(join(y, x if channels == 4 * width else unit(x, f"{name}.skip", stride)))
        return x.mean((2, 3)) @ w["head.w"] + w["head.b"]

    def pir_loss(self, b: pir.Builder, w: Any, images: Any, labels: Any) -> Any:
        def unit(x: Any, name: str, stride: int) -> Any:
            y = b.normalize(b.conv(x, w[f"{name}.w"], stride, w[f"{name}.w"].shape[-1] // 2), (0, 2, 3))
            return y * w[f"{name}.gain"][:, None, None] + w[f"{name}.shift"][:, None, None]

        logits = self.logits(images, w, unit, b.relu, lambda x: b.max_pool(x, 3, 2, 1), lambda x, y: x + y)
        return -b.log_softmax(logits)[b.arange(self.batch), labels].mean()

    def torch_loss(self, w: Any, images: Any, labels: Any) -> Any:
        import torch
        from torch.nn import functional as f

        def unit(x: Any, name: str, stride: int) -> Any:
            y = f.conv2d(x, w[f"{name}.w"], None, stride, w[f"{name}.w"].shape[-1] // 2)
            return f.batch_norm(y, None, None, w[f"{name}.gain"], w[f"{name}.shift"], training=True)

        logits = self.logits(images, w, unit, torch.relu_, lambda x: f.max_pool2d(x, 3, 2, 1), torch.Tensor.add_)
        return f.cross_entropy(logits, labels)


@dataclass
class Recurrent:
    """`h = tanh(x @ wx + h @ wh)` for a number of steps that is an input. The loss is the sum of the mean squares."""

    batch: int
    steps: int = 10_000
    width: int = 256

    def data(self) -> tuple[Arrays, Arrays]:
        rng, shape = np.random.default_rng(0), (self.width, self.width)
        weights = {name: rng.standard_normal(shape, np.float32) / self.width**0.5 for name in ("wx", "wh")}
        xs = rng.standard_normal((self.steps, self.batch, self.width), np.float32)
        return weights, {"xs": xs, "steps": np.array(self.steps)}

    def pir_loss(self, b: pir.Builder, w: Any, xs: Any, steps: Any) -> Any:
        def step(i: Any, h: Any, loss: Any) -> Any:
            h = b.tanh(xs[i] @ w["wx"] + h @ w["wh"])
            return i + 1, h, loss + (h * h).mean()

        return b.while_(lambda i, *_: i < steps, step, (0, b.zeros([self.batch, self.width]), np.float32(0)))[2]

    def torch_loss(self, w: Any, xs: Any, steps: Any) -> Any:
        import torch

        h, loss = torch.zeros(self.batch, self.width), torch.zeros(())
        for x in xs[:steps]:
            h = torch.tanh(torch.addmm(x @ w["wx"], h, w["wh"]))
            loss = loss + (h * h).mean()
        return loss


Model = ResNet | Recurrent
Step = Callable[[], list[Any]]
"""One forward and backward pass. It gives the loss, and the gradient of each weight."""


def pir_step(model: Model, **options: Any) -> Step:
    (weights, inputs), b = model.data(), pir.Builder()
    values = {name: b.input(name, x.dtype, x.shape) for name, x in inputs.items()}
    loss = model.pir_loss(b, {name: b.weight(name, x) for name, x in weights.items()}, **values)
    executable = pir.compile(pir.value_and_grad(b.build(loss), list(weights)), **options)
    return lambda: executable.run(inputs)


def torch_step(model: Model) -> Step:
    import torch

    weights, inputs = ({name: torch.from_numpy(x) for name, x in arrays.items()} for arrays in model.data())
    leaves = [x.requires_grad_() for x in weights.values()]

    def step() -> list[Any]:
        loss = model.torch_loss(weights, **inputs)
        return [x.detach().numpy() for x in (loss, *torch.autograd.grad(loss, leaves))]

    return step
