"""Llama, Qwen 2 and 3, and Gemma 1 to 3, as one NumPy definition. It runs as it is, and `pir.jit` compiles it.

Weights have GGUF's names. A matrix is [outputs, inputs]: a NumPy array of any float type, or a quantised one.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from pir.functions import attention, gelu


@dataclass(frozen=True)
class Model:
    weights: dict[str, Any]
    heads: int
    kv_heads: int
    head_size: int
    context: int
    """The most tokens that it was trained on."""
    epsilon: float
    windows: tuple[int | None, ...]
    """For each layer, how many tokens a query sees, or None for all."""
    frequencies: dict[int | None, np.ndarray]
    """For the layers with each window: the angle by which each pair of a head turns from one position to the next."""
    pairs_are_neighbours: bool
    """Otherwise a pair has one element from each half of the head."""
    score_scale: float
    embedding_scale: float = 1.0
    uses_gelu: bool = False
    score_cap: float | None = None
    logit_cap: float | None = None


def new_cache(m, slots, context, dtype=np.float16):
    """The keys and values of `slots` sequences. Each has room for `context` tokens."""
    return np.zeros((len(m.windows), 2, slots, m.kv_heads, context, m.head_size), dtype)


def forward(m, cache, tokens, spans):
    """Gives the last layer's output for each of `tokens`, and adds their keys and values to the cache.

    The tokens are pieces of several sequences, one after another. `spans` has a row for each piece: its slot in the
    cache, the position of its first token, and its length.
    """
    lengths = spans[:, 2]
    positions = np.arange(len(tokens)) + np.repeat(spans[:, 1] - (np.cumsum(lengths) - lengths), lengths)
    angles = {window: positions.astype(np.float32)[:, None, None] * step for window, step in m.frequencies.items()}
    turns = {window: (np.cos(angle), np.sin(angle)) for window, angle in angles.items()}

    x = m.weights["token_embd.weight"][tokens].astype(np.float32) * m.embedding_scale
    for i, window in enumerate(m.windows):
        at = f"blk.{i}."
        h = norm(m, x, at + "attn_norm")
        q = linear(m, h, at + "attn_q").reshape(len(x), m.heads, m.head_size)
        k = linear(m, h, at + "attn_k").reshape(len(x), m.kv_heads, m.head_size)
        v = linear(m, h, at + "attn_v").reshape(len(x), m.kv_heads, m.head_size)
        q = rotate(m, norm(m, q, at + "attn_q_norm"), *turns[window])
        k = rotate(m, norm(m, k, at + "attn_k_norm"), *turns[window])
        h = attend(m, q, k, v, cache[i, 0], cache[i, 1], spans, window)
        x = x + norm(
            m, linear(m, h.reshape(len(x), m.heads * m.head_size), at + "attn_output"), at + "post_attention_norm"
        )

        h = norm(m, x, at + "ffn_norm")
        gate = linear(m, h, at + "ffn_gate")
        gate = gelu(gate, approximate=True) if m.uses_gelu else gate / (1 + np.exp(-gate))
        x = x + norm(m, linear(m, gate * linear(m, h, at + "ffn_up"), at + "ffn_down"), at + "post_ffw_norm")
    return x


def logits(m, x):
    """The score of each possible next token, from rows of `forward`'s result."""
    scores = linear(m, norm(m, x, "output_norm"), "output" if "output.weight" in m.weights else "token_embd")
    return m.logit_cap * np.tanh(scores / m.logit_cap) if m.logit_cap else scores


def attend(m, q, k, v, keys, values, spans, window):
    """Only here do the sequences go their own ways: each attends to its own slot of the cache."""
    out, row = np.empty_like(q), 0
    for slot, start, length in spans:
        rows, end = slice(row, row + length), start + length
        keys[slot, :, start:end] = k[rows].swapaxes(0, 1)
        values[slot, :, start:end] = v[rows].swapaxes(0, 1)
        seen = keys[slot, :, :end], values[slot, :, :end]
        heads = attention(
            q[rows].swapaxes(0, 1), *seen, causal=True, scale=m.score_scale, window=window, softcap=m.score_cap
        )
        out[rows] = heads.swapaxes(0, 1)
        row += length
    return out


def linear(m, x, name):
    y = x @ m.weights[name + ".weight"].T
    return y + m.weights[name + ".bias"] if name + ".bias" in m.weights else y


def norm(m, x, name):
    """RMS norm, if this model has one of that name."""
    if name + ".weight" not in m.weights:
        return x
    return x * (1 / np.sqrt(np.mean(x * x, -1, keepdims=True) + m.epsilon)) * m.weights[name + ".weight"]


def rotate(m, x, cos, sin):
    half = m.head_size // 2
    a, b = (x[..., 0::2], x[..., 1::2]) if m.pairs_are_neighbours else (x[..., :half], x[..., half:])
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)
