"""Serves several conversations from one stream, with continuous batching. It reads and writes lines of JSON.

python serve.py smol.pirc
{"id": "ann", "say": "Name three rivers."}
{"id": "bob", "say": "What is a prime number?"}
{"id": "ann", "stop": true}

A message joins the running batch at the next step, and goes on from that conversation's earlier turns. "stop" ends the
reply that is under way, and "forget" ends the conversation. The output is {"id", "text"} for each piece of a reply and
{"id", "reply"} with the whole at its end, or {"id", "error"}.
"""

from __future__ import annotations

import argparse
import json
import queue
import sys
import threading
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from language import options
from language.batching import Request
from language.loading import Loaded
from language.tokenizer import Text


@dataclass
class Conversation:
    name: str | int
    messages: list[dict[str, str]]
    unanswered: deque[str] = field(default_factory=deque)
    request: Request | None = None
    text: Text | None = None


def write(**fields: Any) -> None:
    print(json.dumps(fields), flush=True)


class Server:
    def __init__(self, model: Loaded, args: argparse.Namespace) -> None:
        self.tokenizer, self.batcher, self.args = model.tokenizer, model.batcher(args.slots, args.context), args
        self.conversations: dict[str | int, Conversation] = {}
        self.askers: dict[Request, Conversation] = {}

    def take(self, line: bytes) -> None:
        try:
            order = json.loads(line)
        except (ValueError, RecursionError) as error:
            return write(id=None, error=f"the line is not valid JSON: {error}")
        if not (isinstance(order, dict) and type(name := order.get("id")) in (str, int)):  # True would equal 1
            return write(id=None, error='a line must be an object whose "id" is a string or an integer')
        is_ending = order.get("stop") is True or order.get("forget") is True
        if is_ending and "say" in order:
            write(id=name, error='"say" needs a line of its own, without "stop" or "forget"')
        elif isinstance(order.get("say"), str):
            c = self.conversations.setdefault(name, Conversation(name, options.opening(self.args)))
            c.unanswered.append(order["say"].encode(errors="replace").decode())
            self.begin(c)
        elif not is_ending:
            write(id=name, error='a line needs "say" with a string, or "stop" or "forget" with true')
        elif c := self.conversations.get(name):
            if order.get("forget") is True:
                del self.conversations[name]
                c.unanswered.clear()
            if c.request:
                self.batcher.finish(c.request)
                self.extend(c, None)

    def begin(self, c: Conversation) -> None:
        """Starts the conversation's next turn, unless one is under way."""
        while c.unanswered and not c.request:
            messages = [*c.messages, {"role": "user", "content": c.unanswered.popleft()}]
            try:
                request = Request(self.tokenizer.prompt(messages), options.sampling(self.args), self.args.max_tokens)
                self.batcher.submit(request)
            except ValueError as error:
                write(id=c.name, error=str(error))
                continue
            c.messages, c.request, c.text = messages, request, Text(self.tokenizer, self.args.stop)
            self.askers[request] = c

    def extend(self, c: Conversation, token: int | None) -> None:
        if piece := c.text.add(token, c.request.is_done):
            write(id=c.name, text=piece)
        if c.text.is_stopped or c.request.is_done:
            self.batcher.finish(c.request)
            write(id=c.name, reply=c.text.given)
            c.messages.append({"role": "assistant", "content": c.text.given})
            del self.askers[c.request]
            c.request = None
            self.begin(c)

    def run(self, lines: queue.SimpleQueue[bytes | None]) -> None:
        """Until `lines` gives None and all are answered. It waits for a line only if there is nothing else to do."""
        is_open = True
        while is_open or self.batcher.is_busy:
            if is_open and not (self.batcher.is_busy and lines.empty()):
                line = lines.get()
                is_open = line is not None
                if is_open and line.strip():
                    self.take(line)
                continue
            for request, token in self.batcher.step():
                self.extend(self.askers[request], token)


def read(lines: queue.SimpleQueue[bytes | None]) -> None:
    # Python cannot exit while a thread waits inside sys.stdin, so this one has a reader of its own.
    with open(sys.stdin.fileno(), "rb", closefd=False) as source:
        for line in source:
            lines.put(line)
    lines.put(None)


def main() -> None:
    parser = options.parser(__doc__)
    parser.add_argument("--slots", type=options.number(int, 1), default=4, help="replies at once (%(default)s)")
    args, lines = parser.parse_args(), queue.SimpleQueue()
    with options.exiting_on_errors():
        server = Server(options.loaded(args), args)
        threading.Thread(target=read, args=[lines], daemon=True).start()
        server.run(lines)


if __name__ == "__main__":
    main()
