"""Writes the exports in tests/data/torch, each with what PyTorch computes from it: python make_stored_exports.py

Under an older PyTorch, `python make_stored_exports.py old` writes one small export, named after that release.
"""

import copy
import io
import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

FOLDER = Path(__file__).parents[1] / "data" / "torch"


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.mix = nn.Embedding(9, 4, padding_idx=0), nn.LayerNorm(4), nn.Linear(4, 12)
        self.memory, self.head = nn.GRUCell(4, 4), nn.Linear(4, 9, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, x):
        h = self.embed(x)
        q, k, v = self.mix(self.norm(h)).unflatten(-1, (3, 2, 2)).permute(1, 2, 0, 3).unbind()
        h = h + F.gelu(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(0, 1).flatten(1))
        logits = self.head(self.memory(h, h.flip(0)))
        return F.cross_entropy(logits, x.roll(1)), logits.topk(2).indices


def image():
    return nn.Sequential(
        *(nn.Conv2d(2, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 2)),
    )


class Control(nn.Module):
    def forward(self, x):
        def step(trips, y):
            return trips + 1, torch.cond(y.max() > 4, lambda y: y / 2, lambda y: y * 0.25 - 0.1, (y,))

        trips, y = torch.while_loop(lambda trips, y: y.max() > 0.5, step, (torch.tensor(0), x * 9))
        return y, trips, x[x > 0].cumsum(0)


class Writes(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        y = x.clone()
        y[1].mul_(2)
        torch.einsum("ii->i", y).add_(1)
        y[y < 0] = 0.5
        self.total += y.detach().sum(0)
        small = (x * 50).to(torch.int8)
        return y * self.total, torch.mul(small, small, out=torch.zeros(3, 3))


class Numbers(nn.Module):
    def forward(self, x):
        factor = torch.linalg.cholesky(x @ x.T + torch.eye(3))
        y = torch.cat([factor, F.pad(x.sort(1).values, (0, 0, 1, 0)), x.exp()])
        return y.softmax(0) * y.var(1, keepdim=True), torch.fft.rfft(x).abs(), (x.bfloat16() + 9).float()


def dense():
    return nn.Sequential(nn.Linear(3, 2), nn.Tanh())


def write(name, model, example, x, dynamic=False, decomposed=False):
    shapes = [{0: torch.export.Dim.DYNAMIC}] if dynamic else None
    exported = torch.export.export(copy.deepcopy(model), (example,), dynamic_shapes=shapes)
    torch.export.save(exported.run_decompositions() if decomposed else exported, whole := io.BytesIO())
    with zipfile.ZipFile(whole) as old, zipfile.ZipFile(FOLDER / f"{name}.pt2", "w") as new:
        for entry in old.namelist():
            data = old.read(entry)
            if entry.endswith(".json"):
                data = json.dumps(json.loads(data, object_hook=without_paths))
            new.writestr(zipfile.ZipInfo(entry), data, zipfile.ZIP_DEFLATED)

    x = x.clone().requires_grad_(x.is_floating_point())
    outputs = torch.utils._pytree.tree_leaves(model(x))
    variables = dict(model.named_parameters()) or {"x": x}
    gradients = torch.autograd.grad(outputs[0].sum(), list(variables.values()))
    expected = {"input": x} | {f"output {i}": y for i, y in enumerate(outputs)}
    expected |= {f"gradient {key}": g for key, g in zip(variables, gradients, strict=True)}
    expected |= {f"buffer {key}": buffer for key, buffer in model.named_buffers()}
    np.savez_compressed(FOLDER / f"{name}.npz", **{key: y.detach().numpy() for key, y in expected.items()})


def without_paths(fields):
    """Stack traces name the files of the machine that made the export."""
    return {key: value for key, value in fields.items() if key not in ("stack_trace", "from_node")}


def main():
    torch.manual_seed(0)
    FOLDER.mkdir(exist_ok=True)
    randn = torch.randn
    if sys.argv[1:] == ["old"]:
        write("pytorch_" + "_".join(torch.__version__.split(".")[:2]), dense(), randn(4, 3), randn(5, 3), dynamic=True)
        return
    write("text", Text(), torch.randint(9, (5,)), torch.tensor([3, 0, 8, 1, 3, 5, 2]), dynamic=True)
    write("image", image(), randn(2, 2, 4, 4), randn(3, 2, 4, 4), dynamic=True)
    write("image_decomposed", image(), randn(2, 2, 4, 4), randn(2, 2, 4, 4), decomposed=True)
    write("control", Control(), randn(3), torch.tensor([2.0, -1, 0.3, 1]), dynamic=True)
    write("writes", Writes(), randn(3, 3), randn(3, 3))
    write("numbers", Numbers(), randn(3, 3), randn(3, 3))


if __name__ == "__main__":
    main()
