"""One engine's figures for SmolLM2, in a process of its own that generation.py starts.

Every engine decodes greedily, and is asked for one token at a time.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import meter
import numpy as np
from model_worker import kernel_figure

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reports to its makers unless told not to

SHORT, LONG, LONGEST, STEPS = 32, 512, 2000, 64
Tokens = Callable[[list[int]], Iterator[int]]
"""The tokens that follow a prompt."""


def llama(path: str, threads: int, room: int) -> Tokens:
    import llama_cpp

    model = llama_cpp.Llama(
        path, n_ctx=room, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False
    )
    shape = (model.n_vocab(),)

    def tokens(prompt: list[int]) -> Iterator[int]:
        model.reset()
        while True:
            model.eval(prompt)
            prompt = [int(np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), shape).argmax())]
            yield prompt[0]

    return tokens


def genai(path: str, threads: int, room: int) -> Tokens:
    import onnxruntime_genai as og

    config = og.Config(path)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = og.Model(config)

    def tokens(prompt: list[int]) -> Iterator[int]:
        options = og.GeneratorParams(model)
        options.set_search_options(do_sample=False, max_length=room, min_length=room)
        generator = og.Generator(model, options)
        generator.append_tokens(prompt)
        while True:
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    return tokens


class Pir:
    def __init__(self, path: str, threads: int, room: int) -> None:
        import pir

        self.exe = pir.load_executable(path, threads=threads)

    def __call__(self, prompt: list[int], temperature: float = 0) -> Iterator[int]:
        return map(
            int, self.exe.stream({"ids": [prompt], "count": 2**40, "temperature": temperature, "k": 40, "seed": 0})
        )


ENGINES: dict[str, Callable[[str, int, int], Tokens]] = {"llama": llama, "genai": genai, "pir": Pir}


def prompt_of(length: int) -> list[int]:
    return np.random.default_rng(0).integers(1000, 20000, length).tolist()


def seconds(tokens: Iterator[int], count: int) -> float:
    begun = time.perf_counter()
    assert len([*islice(tokens, count)]) == count
    return time.perf_counter() - begun


def decode_rate(tokens: Iterator[int], steps: int) -> float:
    next(tokens)
    return steps / seconds(tokens, steps)


def usual(engine: Tokens, text: list[int], tries: int) -> dict[str, Any]:
    figures = {
        "decode": max(decode_rate(engine(prompt_of(SHORT)), STEPS) for _ in range(tries)),
        "prefill": max(LONG / seconds(engine(prompt_of(LONG)), 1) for _ in range(tries)),
        "resident": kernel_figure("/proc/self/status", "VmHWM"),
        "answer": [*islice(engine(text), 12)],
    }
    if isinstance(engine, Pir):
        figures["sampling"] = max(decode_rate(engine(prompt_of(SHORT), 0.7), STEPS) for _ in range(tries))
    return figures


def longest(engine: Tokens) -> dict[str, Any]:
    next(tokens := engine(prompt_of(LONGEST - STEPS)))
    return {"long": max(STEPS / 4 / seconds(tokens, STEPS // 4) for _ in range(4))}


def growth(engine: Pir) -> dict[str, Any]:
    """Decodes all the way. The cache is copied only when it gets new memory, and that shows in the live bytes."""
    held = [engine.exe.memory_stats().live_bytes for _ in islice(engine(prompt_of(SHORT)), LONGEST - SHORT)]
    moved = [before for before, after in zip(held, held[1:], strict=False) if after > 1.01 * before]
    return {"moves": len(moved), "copied": sum(moved) / len(held), "peak": engine.exe.memory_stats().peak_bytes}


if __name__ == "__main__":
    name, path, threads, wanted, text, tries = sys.argv[1:]
    made = ENGINES[name](path, int(threads), LONG + 2 * STEPS if wanted == "usual" else LONGEST + STEPS)
    if wanted == "usual":
        meter.report(usual(made, json.loads(text), int(tries)))
    else:
        meter.report(longest(made) | (growth(made) if isinstance(made, Pir) else {}))
