"""Llama in the ways that people write it, with no thought for pir. Each should be as fast as examples/language/model.py.

Each function takes a `Model` from a GGUF file, for its weights and sizes, and gives a generator of the likeliest tokens.
"""

from __future__ import annotations

import math

import numpy as np


def rms_norm(x, weight, epsilon):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + epsilon) * weight


def softmax(x):
    e = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return e / np.sum(e, axis=-1, keepdims=True)


def silu(x):
    return x * (1 / (1 + np.exp(-x)))


def layer_weights(m, i):
    prefix = f"blk.{i}."
    return {name[len(prefix) :].removesuffix(".weight"): x for name, x in m.weights.items() if name.startswith(prefix)}


def head_weight(m):
    return m.weights.get("output.weight", m.weights["token_embd.weight"])


def with_classes(m):
    """As in PyTorch: a batch axis, caches that are made once and written in place, repeated heads and an added mask."""
    angles = np.outer(np.arange(m.context, dtype=np.float32), m.frequencies[None])
    all_cos, all_sin = np.cos(angles), np.sin(angles)
    weights = [layer_weights(m, i) for i in range(len(m.windows))]

    def apply_rotary(x, cos, sin):
        pairs = x.reshape(*x.shape[:-1], -1, 2)
        real, imaginary = pairs[..., 0], pairs[..., 1]
        cos, sin = cos[None, :, None, :], sin[None, :, None, :]
        return np.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], axis=-1).reshape(x.shape)

    class Attention:
        def __init__(self, w):
            self.wq, self.wk, self.wv, self.wo = w["attn_q"].T, w["attn_k"].T, w["attn_v"].T, w["attn_output"].T
            self.cache_k = np.zeros((1, m.context, m.kv_heads, m.head_size), np.float32)
            self.cache_v = np.zeros((1, m.context, m.kv_heads, m.head_size), np.float32)

        def __call__(self, x, start, mask, cos, sin):
            batch, length, _ = x.shape
            q = apply_rotary((x @ self.wq).reshape(batch, length, m.heads, m.head_size), cos, sin)
            k = apply_rotary((x @ self.wk).reshape(batch, length, m.kv_heads, m.head_size), cos, sin)
            self.cache_k[:batch, start : start + length] = k
            self.cache_v[:batch, start : start + length] = (x @ self.wv).reshape(batch, length, m.kv_heads, m.head_size)
            keys = np.repeat(self.cache_k[:batch, : start + length], m.heads // m.kv_heads, axis=2)
            values = np.repeat(self.cache_v[:batch, : start + length], m.heads // m.kv_heads, axis=2)
            scores = q.transpose(0, 2, 1, 3) @ keys.transpose(0, 2, 3, 1) / math.sqrt(m.head_size)
            out = softmax(scores + mask[None, None]) @ values.transpose(0, 2, 1, 3)
            return out.transpose(0, 2, 1, 3).reshape(batch, length, -1) @ self.wo

    class Block:
        def __init__(self, w):
            self.attention, self.w = Attention(w), w

        def __call__(self, x, *rest):
            x = x + self.attention(rms_norm(x, self.w["attn_norm"], m.epsilon), *rest)
            h = rms_norm(x, self.w["ffn_norm"], m.epsilon)
            return x + (silu(h @ self.w["ffn_gate"].T) * (h @ self.w["ffn_up"].T)) @ self.w["ffn_down"].T

    def generate(prompt, count):
        blocks, ids, start = [Block(w) for w in weights], prompt[None], 0
        for _ in range(count):
            length = ids.shape[1]
            x = m.weights["token_embd.weight"][ids]
            mask = np.triu(np.full((length, start + length), -np.inf, np.float32), k=start + 1)
            for block in blocks:
                x = block(x, start, mask, all_cos[start : start + length], all_sin[start : start + length])
            logits = rms_norm(x, m.weights["output_norm.weight"], m.epsilon) @ head_weight(m).T
            ids, start = logits[:, -1].argmax(-1)[:, None], start + length
            yield ids[0, 0]

    return generate


def with_einsum(m):
    """As in JAX: pure functions, a list of caches that grow by concatenation, einsum, and a mask by `where`."""
    weights = [layer_weights(m, i) for i in range(len(m.windows))]

    def rope(x, positions):
        angles = positions.astype(np.float32)[:, None, None] * m.frequencies[None]
        out = np.empty_like(x)
        out[..., 0::2] = x[..., 0::2] * np.cos(angles) - x[..., 1::2] * np.sin(angles)
        out[..., 1::2] = x[..., 0::2] * np.sin(angles) + x[..., 1::2] * np.cos(angles)
        return out

    def block(w, x, cache, positions):
        h = rms_norm(x, w["attn_norm"], m.epsilon)
        q, k, v = (
            np.einsum("td,od->to", h, w[name]).reshape(len(x), -1, m.head_size)
            for name in ("attn_q", "attn_k", "attn_v")
        )
        k, v = np.concatenate([cache[0], rope(k, positions)]), np.concatenate([cache[1], v])
        q = rope(q, positions).reshape(len(x), m.kv_heads, -1, m.head_size)
        scores = np.einsum("tgrd,sgd->grts", q, k) * m.head_size**-0.5
        scores = np.where(np.arange(len(k)) <= positions[:, None], scores, -1e30)
        x = x + np.einsum("grts,sgd->tgrd", softmax(scores), v).reshape(len(x), -1) @ w["attn_output"].T
        h = rms_norm(x, w["ffn_norm"], m.epsilon)
        return x + np.dot(silu(np.dot(h, w["ffn_gate"].T)) * np.dot(h, w["ffn_up"].T), w["ffn_down"].T), (k, v)

    def model(ids, caches):
        x, positions = m.weights["token_embd.weight"][ids], len(caches[0][0]) + np.arange(len(ids))
        new_caches = []
        for w, cache in zip(weights, caches, strict=True):
            x, cache = block(w, x, cache, positions)
            new_caches.append(cache)
        return rms_norm(x[-1], m.weights["output_norm.weight"], m.epsilon) @ head_weight(m).T, new_caches

    def generate(prompt, count):
        empty = np.zeros((0, m.kv_heads, m.head_size), np.float32)
        ids, caches = prompt, [(empty, empty) for _ in weights]
        for _ in range(count):
            logits, caches = model(ids, caches)
            ids = np.array([np.argmax(logits)])
            yield ids[0]

    return generate


def token_by_token(m):
    """As in C: matrices times vectors, one cache for all layers, and a prompt that is fed one token at a time."""
    weights, share = [layer_weights(m, i) for i in range(len(m.windows))], m.heads // m.kv_heads

    def rope(x, turn):
        z = (x[0::2] + 1j * x[1::2]).reshape(-1, m.head_size // 2) * turn
        return np.stack([z.real, z.imag], -1).reshape(-1, m.head_size)

    def forward(token, position, keys, values):
        x = m.weights["token_embd.weight"][token]
        turn = np.exp(1j * position * m.frequencies[None]).astype(np.complex64)
        for i, w in enumerate(weights):
            h = rms_norm(x, w["attn_norm"], m.epsilon)
            q = rope(w["attn_q"] @ h, turn).reshape(m.kv_heads, share, m.head_size)
            keys[i, :, position] = rope(w["attn_k"] @ h, turn)
            values[i, :, position] = (w["attn_v"] @ h).reshape(m.kv_heads, m.head_size)
            scores = q @ keys[i, :, : position + 1].swapaxes(1, 2) / math.sqrt(m.head_size)
            x = x + w["attn_output"] @ (softmax(scores) @ values[i, :, : position + 1]).ravel()
            h = rms_norm(x, w["ffn_norm"], m.epsilon)
            x = x + w["ffn_down"] @ (silu(w["ffn_gate"] @ h) * (w["ffn_up"] @ h))
        return head_weight(m) @ rms_norm(x, m.weights["output_norm.weight"], m.epsilon)

    def generate(prompt, count):
        keys = np.zeros((len(weights), m.kv_heads, m.context, m.head_size), np.float32)
        values, token = np.zeros_like(keys), prompt[0]
        for position in range(len(prompt) + count - 1):
            logits = forward(token, position, keys, values)
            if position + 1 < len(prompt):
                token = prompt[position + 1]
            else:
                token = logits.argmax()
                yield token

    return generate


DEFINITIONS = {"classes": with_classes, "einsum": with_einsum, "token by token": token_by_token}
