"""The compiled part: a generator that owns the KV caches. Each step is sent some tokens, and yields the next ones."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import pir
from language.model import Model, forward, logits, new_cache
from pir.functions import top_k

RECENT = 64
"""The penalties count this many of the last tokens."""


class Sampling(NamedTuple):
    temperature: float = 0.7
    top_k: int = 40
    top_p: float = 0.95
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0


class Step(NamedTuple):
    tokens: NDArray[np.int64]
    spans: np.ndarray[tuple[int, int], np.dtype[np.int64]]
    """As `forward` takes them."""
    samplings: np.ndarray[tuple[int, int], np.dtype[np.float64]]
    """A `Sampling` for each span."""


def steps(m: Model):
    """The generator for a model. Its first item is empty, and each later one has a token for each span that was sent."""

    def run(slots, context):
        cache, history = new_cache(m, slots, context), np.zeros((slots, context), np.int64)
        chosen = np.zeros(0, np.int64)
        while True:
            step: Step = yield chosen
            lasts = np.cumsum(step.spans[:, 2]) - 1
            scores = logits(m, forward(m, cache, step.tokens, step.spans)[lasts])
            chosen = np.zeros(len(lasts), np.int64)
            for i, (slot, start, length) in enumerate(step.spans):
                end = start + length
                history[slot, start:end] = step.tokens[lasts[i] + 1 - length : lasts[i] + 1]
                chosen[i] = sample(scores[i], history[slot, :end], step.samplings[i])

    return run


def program(m: Model) -> pir.Program:
    return pir.jit(steps(m)).program(1, 1)


def sample(scores, history, sampling):
    """The draw depends on the seed and the position alone, so other sequences cannot change it."""
    temperature, k, p, repeat_penalty, presence_penalty, frequency_penalty, seed = sampling
    recent = history[-RECENT:]
    own, counts = scores[recent], (recent[:, None] == recent).sum(1)
    own = np.where(own > 0, own / repeat_penalty, own * repeat_penalty)
    scores[recent] = own - presence_penalty - frequency_penalty * counts
    if temperature == 0:
        return scores.argmax()
    best, tokens = top_k(scores, int(k) if 0 < k < len(scores) else len(scores))
    best = (best - best[0]) / temperature
    shares = np.cumsum(np.exp(best))
    count = (shares < p * shares[-1]).sum() + 1
    return tokens[pir.random.categorical((int(seed), len(history)), best[:count])]
