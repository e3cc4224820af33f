"""Chats with a language model. Each line is a message. Ctrl-C stops a reply, and Ctrl-D ends the chat.

pip install tokenizers jinja2 huggingface_hub
python chat.py HuggingFaceTB/SmolLM2-360M-Instruct --quantise q8_0 --save smol.pirc
echo "Why is the sky blue?" | python chat.py smol.pirc
"""

from __future__ import annotations

import argparse
import contextlib
import signal
import sys
from collections.abc import Iterator

from language import options
from language.batching import Batcher, Request
from language.tokenizer import Text, Tokenizer


def lines() -> Iterator[str]:
    sys.stdin.reconfigure(errors="replace")
    if not sys.stdin.isatty():
        yield from (line.rstrip("\n") for line in sys.stdin)
        return
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")
    print()


@contextlib.contextmanager
def noting_interrupts() -> Iterator[list[int]]:
    """Inside, Ctrl-C only adds to the list. A KeyboardInterrupt in a step would end the stream, and lose the cache."""
    noted: list[int] = []
    before = signal.signal(signal.SIGINT, lambda number, frame: noted.append(number))
    try:
        yield noted
    finally:
        signal.signal(signal.SIGINT, before)


def reply(batcher: Batcher, request: Request, text: Text) -> str:
    """Prints the reply as it comes, and returns it."""
    batcher.submit(request)
    with noting_interrupts() as interrupts:
        while not request.is_done:
            tokens = [token for _, token in batcher.step()]
            if interrupts:
                batcher.finish(request)
            print(text.add(tokens[0] if tokens else None, request.is_done), end="", flush=True)
            if text.is_stopped:
                batcher.finish(request)
    print(flush=True)
    return text.given


def fitted(tokenizer: Tokenizer, opening: list[dict[str, str]], turns: list[dict[str, str]], context: int) -> list[int]:
    """The prompt. Once less than an eighth of the context is left for the reply, the older half of `turns` is dropped."""
    while len(prompt := tokenizer.prompt(opening + turns)) > context * 7 // 8 and len(turns) > 1:
        del turns[: 2 * max(1, len(turns) // 4)]
        print("[The context is full, so the oldest messages are forgotten.]", file=sys.stderr)
    return prompt


def chat(args: argparse.Namespace) -> None:
    model = options.loaded(args)
    batcher, turns = model.batcher(1, args.context), []
    for line in filter(str.strip, lines()):
        asked = [*turns, {"role": "user", "content": line}]
        prompt = fitted(model.tokenizer, options.opening(args), asked, batcher.context)
        if len(prompt) > batcher.context and sys.stdin.isatty():
            print(f"[That takes {len(prompt)} tokens, and the context holds {batcher.context}.]", file=sys.stderr)
            continue
        request = Request(prompt, options.sampling(args), args.max_tokens)
        turns = [*asked, {"role": "assistant", "content": reply(batcher, request, Text(model.tokenizer, args.stop))}]
        if len(prompt) + len(request.reply) > batcher.context:
            print("[The reply reached the end of the context.]", file=sys.stderr)


def main() -> None:
    args = options.parser(__doc__).parse_args()
    sys.stdout.reconfigure(errors="replace")  # a reply may have characters that the output's encoding lacks
    with options.exiting_on_errors():
        chat(args)


if __name__ == "__main__":
    main()
