"""pir's figures for one language model, in a process of its own that language_models.py starts."""

from __future__ import annotations

import dataclasses
import functools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import meter
import numpy as np

import pir

EXAMPLES = Path(__file__).parent.parent / "examples"
sys.path.append(str(EXAMPLES))

from language import model  # noqa: E402
from language.batching import CHUNK, Batcher, Request  # noqa: E402

PROMPT, STEPS = 512, 128
CONVERSATIONS, SHORT_PROMPT, SHORT_STEPS = 8, 128, 64
TOKENS = np.random.default_rng(0)


def random_tokens(count: int) -> list[int]:
    return TOKENS.integers(100, 250, count).tolist()


def seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def new_batcher(exe: Any, slots: int, context: int, chunk: int = CHUNK) -> Batcher:
    """No token ends a reply, so each has the length that it asks for."""
    return Batcher(exe.stream({"slots": slots, "context": context}), slots, context, (), chunk)


def answer(batcher: Batcher, *requests: Request) -> None:
    for request in requests:
        batcher.submit(request)
    while batcher.is_busy:
        batcher.step()


def read_model(path: Path) -> model.Model:
    from language import checkpoints

    return checkpoints.from_gguf(path, pir.load_weights(path))


def compiled(path: Path, threads: int) -> str:
    """The file that `chat.py --save` writes. It is compiled once for each build of pir and of the example."""
    from language.loading import load

    from pir.executor.runtime.cpu.host import host
    from pir.executor.store import cache, frozen

    sources = [file.read_bytes() for file in sorted(EXAMPLES.glob("language/*.py"))]
    key = cache.key(frozen.build_id(), sorted(host().features), np.__version__, path.stat().st_mtime_ns, *sources)[:12]
    if not (saved := path.with_name(f"{path.stem}-{key}.pirc")).exists():
        for stale in path.parent.glob(f"{path.stem}-{'[0-9a-f]' * 12}.pirc"):
            stale.unlink()
        load(str(path), threads=threads).save(saved)
    return str(saved)


def speed(path: Path, threads: int, tries: int) -> list[float]:
    """Tokens a second of decoding from an empty cache, with the default sampling; and of a prompt."""
    batcher = new_batcher(pir.load_executable(path, threads=threads), 1, PROMPT)

    def best(length: int, limit: int) -> float:
        requests = [Request(random_tokens(length), limit=limit) for _ in range(tries + 1)]
        return min(seconds(functools.partial(answer, batcher, request)) for request in requests)

    return [STEPS / best(1, STEPS), PROMPT / best(PROMPT, 1)]


def batch(path: Path, threads: int, tries: int) -> float:
    exe, times = pir.load_executable(path, threads=threads), []
    batcher = new_batcher(exe, CONVERSATIONS, SHORT_PROMPT + SHORT_STEPS, CONVERSATIONS * SHORT_PROMPT)
    for _ in range(tries):
        for _ in range(CONVERSATIONS):
            batcher.submit(Request(random_tokens(SHORT_PROMPT), limit=1 + SHORT_STEPS))
        batcher.step()  # all the prompts
        times.append(seconds(lambda: answer(batcher)))
    return CONVERSATIONS * SHORT_STEPS / min(times)


def resume(path: Path, threads: int, tries: int) -> list[float]:
    """Seconds for a token in the middle of a turn, for the first after that turn is stopped and resumed, and for the prompt."""
    batcher = new_batcher(pir.load_executable(path, threads=threads), 1, PROMPT + STEPS)
    batcher.submit(request := Request(random_tokens(PROMPT)))
    anew, usual, resumed = 0.0, [], []
    while not request.reply:
        anew += seconds(batcher.step)
    for _ in range(min(5 * tries, STEPS // 4)):
        usual.append(seconds(batcher.step))
        batcher.finish(request)
        batcher.submit(request := Request(request.prompt + request.reply))
        resumed.append(seconds(batcher.step))
    return [float(np.median(usual)), float(np.median(resumed)), anew]


def memory(path: Path, threads: int, with_tokenizer: bool) -> int:
    from model_worker import kernel_figure

    if with_tokenizer:
        from language.loading import load

        exe = (loaded := load(str(path), threads=threads)).exe
        loaded.tokenizer.prompt([{"role": "user", "content": "Hello"}])
    else:
        exe = pir.load_executable(path, threads=threads)
    answer(new_batcher(exe, 1, PROMPT + STEPS), Request(random_tokens(PROMPT), limit=STEPS))
    return kernel_figure("/proc/self/status", "VmHWM")


def perplexity(path: Path, threads: int, text: str, chunks: int) -> float:
    """As llama-perplexity defines it: the second half of each chunk is scored, given the first."""
    from language import tokenizer

    m, half, tensors = read_model(path), PROMPT // 2, pir.load_weights(path)
    tokens = np.array(tokenizer.from_gguf(path, tensors.metadata).encode(Path(text).read_text(encoding="utf-8")))
    if len(tokens) < chunks * PROMPT:
        raise ValueError(f"the text has only {len(tokens)} tokens")
    if tensors.metadata.get("tokenizer.ggml.add_bos_token"):
        tokens = np.append(0, tokens)
        tokens[::PROMPT] = tensors.metadata["tokenizer.ggml.bos_token_id"]

    @pir.jit(threads=threads)
    def surprise(ids):
        x = model.forward(m, model.new_cache(m, 1, len(ids)), ids, np.array([[0, 0, len(ids)]]))
        scores = model.logits(m, x[half:-1])
        return np.mean(pir.functions.logsumexp(scores, 1) - scores[np.arange(len(scores)), ids[half + 1 :]])

    return float(np.exp(np.mean([surprise(ids) for ids in tokens[: chunks * PROMPT].reshape(chunks, PROMPT)])))


def own(path: Path, threads: int, tries: int, name: str) -> list[float]:
    """As `speed`, for one of own_definitions.py."""
    from own_definitions import DEFINITIONS

    m = read_model(path)
    generate = DEFINITIONS[name](dataclasses.replace(m, context=PROMPT))
    exe = pir.compile(pir.jit(generate).program(np.zeros(1, np.int64), 1), threads=threads)

    def best(length: int, count: int) -> float:
        inputs = {"prompt": random_tokens(length), "count": count}
        return min(seconds(lambda: list(exe.stream(inputs))) for _ in range(tries + 1))

    return [STEPS / best(1, STEPS), PROMPT / best(PROMPT, 1)]


PARTS = {part.__name__: part for part in (compiled, speed, batch, resume, memory, perplexity, own)}

if __name__ == "__main__":
    part, path, *arguments = json.loads(sys.argv[1])
    meter.report(PARTS[part](Path(path), *arguments))
