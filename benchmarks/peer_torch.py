"""The workloads in eager PyTorch. Each takes the weights, and then the inputs by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from peer_resnet import resnet
from torch import Tensor

Weights = dict[str, Tensor]


def scalar_loop(w: Weights, limit: Tensor) -> Tensor:
    total = torch.tensor(0)
    for n in torch.arange(1, limit + 1):
        while n > 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            total += 1
    return total


def gru_loop(w: Weights, xs: Tensor, h0: Tensor, steps: Tensor) -> Tensor:
    h = h0
    for i in range(steps):
        xr, xz, xn = torch.addmm(w["bias"], xs[i], w["wx"]).chunk(3, 1)
        hr, hz, hn = (h @ w["wh"]).chunk(3, 1)
        n = torch.tanh(xn + torch.sigmoid(xr + hr) * hn)
        h = n + torch.sigmoid(xz + hz) * (h - n)
    return h


def cg_solver(w: Weights, diagonal: Tensor, rhs: Tensor, tolerance: Tensor) -> Tensor:
    x, r, p, rr = torch.zeros_like(rhs), rhs.clone(), rhs.clone(), rhs @ rhs
    while rr.sqrt() > tolerance:
        ap = diagonal * p
        ap[1:] -= p[:-1]
        ap[:-1] -= p[1:]
        alpha = rr / (p @ ap)
        x += alpha * p
        r -= alpha * ap
        rr, old = r @ r, rr
        p = r + rr / old * p
    return x


def heat_stencil(w: Weights, steps: Tensor, u0: Tensor) -> Tensor:
    u = u0.clone()
    for _ in range(steps):
        u[1:-1, 1:-1] += 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])
    return u


def mandelbrot(w: Weights, cr: Tensor, ci: Tensor, limit: Tensor) -> Tensor:
    zr, zi, count = cr, ci, torch.zeros(cr.shape, dtype=torch.int32)
    for _ in range(limit):
        zr2, zi2 = zr * zr, zi * zi
        inside = zr2 + zi2 < 4
        zr, zi = torch.where(inside, zr2 - zi2 + cr, zr), torch.where(inside, zr * zi * 2 + ci, zi)
        count += inside
        if not inside.any():
            break
    return count


def norm(w: Weights, x: Tensor) -> Tensor:
    return F.layer_norm(x, (128,), w["gain"])


def decoder(w: Weights, end: Tensor, first: Tensor, limit: Tensor) -> Tensor:
    tokens, caches = [first], [torch.zeros(4, 0, 32)] * 4
    for i in range(limit):
        x = w["embedding"][tokens[-1]] + w["position"][i]
        for n in range(2):
            q, k, v = (norm(w, x) @ w[f"qkv{n}"]).view(3, 4, 1, 32)
            k = caches[2 * n] = torch.cat([caches[2 * n], k], 1)
            v = caches[2 * n + 1] = torch.cat([caches[2 * n + 1], v], 1)
            x = x + (torch.softmax(q @ k.mT * 32**-0.5, -1) @ v).view(1, 128) @ w[f"out{n}"]
            x = x + torch.relu(norm(w, x) @ w[f"up{n}"]) @ w[f"down{n}"]
        tokens.append((norm(w, x) @ w["unembedding"]).argmax(1))
        if tokens[-1] == end:
            break
    return torch.cat(tokens)


def branchy_mlp(w: Weights, x0: Tensor, steps: Tensor) -> Tensor:
    x = x0
    for i in range(steps):
        h = 0.5 * x + x0 + w["drive"][i]
        n = int((h.mean(0) @ w["router"]).argmax())
        x = torch.tanh(h + torch.relu(h @ w[f"up{n}"]) @ w[f"down{n}"])
    return x


def conv_net(w: Weights, image: Tensor) -> Tensor:
    def conv(x: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
        return F.conv2d(x, weight, bias, stride, weight.shape[-1] // 2)

    return resnet(image, w, conv, torch.relu_, lambda x: F.max_pool2d(x, 3, 2, 1))


WORKLOADS: dict[str, Callable[..., Tensor]] = {
    f.__name__: f for f in (scalar_loop, gru_loop, cg_solver, heat_stencil, mandelbrot, decoder, branchy_mlp, conv_net)
}


def load(name: str, weights: dict[str, Any], inputs: dict[str, Any], threads: int) -> Callable[[Any], list[Any]]:
    torch.set_num_threads(threads)
    w = {key: torch.from_numpy(value) for key, value in weights.items()}
    function = torch.inference_mode()(WORKLOADS[name])
    return lambda feeds: [function(w, **{key: torch.from_numpy(value) for key, value in feeds.items()}).numpy()]
