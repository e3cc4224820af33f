"""Continuous batching: decides which tokens of which requests go into each step of the stream."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Generator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from language.stream import Sampling, Step

CHUNK = 256
"""The most tokens of prompts in one step. More make a prompt quicker, and the other requests wait longer."""


@dataclass(eq=False)
class Request:
    prompt: list[int]
    sampling: Sampling = field(default_factory=Sampling)
    limit: int | None = None
    """The most tokens in the reply."""
    reply: list[int] = field(default_factory=list)
    is_done: bool = False


@dataclass
class Slot:
    cached: list[int] = field(default_factory=list)
    """The tokens whose keys and values it holds. They stay when a request ends, for the next turn to go on from."""
    pending: list[int] = field(default_factory=list)
    request: Request | None = None


class Batcher:
    def __init__(
        self, stream: Generator[Any, Any, Any], slots: int, context: int, ends: Collection[int], chunk: int = CHUNK
    ) -> None:
        """`stream` is a new one from `steps`, with that many slots of that length."""
        self.stream, self.context, self.ends, self.chunk = stream, context, ends, chunk
        self.slots = [Slot() for _ in range(slots)]
        self.waiting: deque[Request] = deque()
        self.running: list[int] = []
        """The slots that have a request, oldest first."""
        self.computed = 0
        """How many tokens have gone through the model."""
        next(stream)

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting or self.running)

    def submit(self, request: Request) -> None:
        """The request joins the next step, or waits for a free slot."""
        if not 0 < len(request.prompt) <= self.context:
            raise ValueError(f"the prompt has {len(request.prompt)} tokens, and the context holds 1 to {self.context}")
        self.waiting.append(request)

    def finish(self, request: Request) -> None:
        """Ends a request wherever it is. What it has cached is kept."""
        request.is_done = True
        if request in self.waiting:
            self.waiting.remove(request)
        for number, slot in enumerate(self.slots):
            if slot.request is request:
                slot.request = None
                self.running.remove(number)

    def step(self) -> list[tuple[Request, int | None]]:
        """Runs one batch. Gives each request that got a token, with that token, or with None if it ends the reply."""
        while self.waiting and len(self.running) < len(self.slots):
            self._admit(self.waiting.popleft())
        tokens, spans, samplings, room = [], [], [], self.chunk
        for number in self.running:
            slot = self.slots[number]
            count = 1 if slot.request.reply else min(len(slot.pending), room)
            room -= 0 if slot.request.reply else count
            if count:
                tokens += slot.pending[:count]
                spans.append((number, len(slot.cached), count))
                samplings.append(slot.request.sampling)
        if not spans:
            return []
        chosen = self.stream.send(
            Step(np.array(tokens, np.int64), np.array(spans, np.int64), np.array(samplings, float))
        )
        self.computed += len(tokens)

        news = []
        for (number, _, count), token in zip(spans, chosen.tolist(), strict=True):
            slot = self.slots[number]
            slot.cached += slot.pending[:count]
            del slot.pending[:count]
            if not slot.pending:
                news.append((slot.request, None if token in self.ends else token))
                self._extend(slot, token)
        return news

    def _extend(self, slot: Slot, token: int) -> None:
        request = slot.request
        if token not in self.ends:
            request.reply.append(token)
            slot.pending.append(token)
        if token in self.ends or len(request.reply) == request.limit or len(slot.cached) == self.context:
            self.finish(request)

    def _admit(self, request: Request) -> None:
        """Takes the free slot that saves the most tokens, less those that it would lose."""
        free = [number for number in range(len(self.slots)) if number not in self.running]
        shared = {number: _common_length(self.slots[number].cached, request.prompt) for number in free}
        number = max(free, key=lambda number: 2 * shared[number] - len(self.slots[number].cached))
        kept = min(shared[number], len(request.prompt) - 1)  # the last token must run again, for its logits
        self.slots[number] = Slot(request.prompt[:kept], request.prompt[kept:], request)
        self.running.append(number)


def _common_length(a: list[int], b: list[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
