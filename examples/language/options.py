"""The command line that chat.py and serve.py share."""

from __future__ import annotations

import argparse
import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import pir
from language.loading import Loaded, load
from language.stream import Sampling


def number(kind: type, least: float, most: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not (least <= (value := kind(text)) <= most and value < math.inf):
            limits = f"{least} or more" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"must be {limits}, found {text}")
        return value

    parse.__name__ = kind.__name__  # argparse names it if the text is no such number
    return parse


def stop_string(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("must not be empty")
    return text


def parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name, a folder, a .gguf file, or a file that --save wrote")
    add("--quantise", metavar="TYPE", help="a type of pir.quantise, such as q8_0 or q4_k")
    add("--save", type=Path, metavar="FILE.pirc", help="write the compiled model, with its tokenizer and template")
    add("--threads", type=number(int, 1))
    add("--context", type=number(int, 1), default=4096, help="the most tokens in a conversation (%(default)s)")
    add("--system", metavar="TEXT", help="the system message")
    add("--max-tokens", type=number(int, 1), help="the most tokens in a reply")
    add("--stop", type=stop_string, action="append", default=[], metavar="TEXT", help="ends a reply; may be repeated")
    add = parser.add_argument_group("sampling").add_argument
    add("--temperature", type=number(float, 0), help="0 always takes the likeliest token (%(default)s)")
    add("--top-k", type=number(int, 0), help="draw from this many of the likeliest tokens, or 0 for all (%(default)s)")
    add("--top-p", type=number(float, 0, 1), help="and of those, from the fewest that have this share (%(default)s)")
    add("--repeat-penalty", type=number(float, 0.01), help="divides the logits of recent tokens (%(default)s)")
    add("--presence-penalty", type=number(float, -100, 100), help="is subtracted from them (%(default)s)")
    add("--frequency-penalty", type=number(float, -100, 100), help="the same, for each occurrence (%(default)s)")
    add("--seed", type=number(int, 0, 2**32), help="the same seed gives the same replies (%(default)s)")
    parser.set_defaults(**Sampling()._asdict())
    return parser


def sampling(args: argparse.Namespace) -> Sampling:
    return Sampling(*(getattr(args, name) for name in Sampling._fields))


def opening(args: argparse.Namespace) -> list[dict[str, str]]:
    """The messages that a conversation starts with."""
    return [] if args.system is None else [{"role": "system", "content": args.system}]


def loaded(args: argparse.Namespace) -> Loaded:
    if args.save and args.save.suffix != ".pirc":
        raise ValueError(f"the name for --save must end in .pirc, found {args.save}")
    model = load(args.model, args.quantise, args.threads)
    if args.save:
        model.save(args.save)
    return model


@contextlib.contextmanager
def exiting_on_errors() -> Iterator[None]:
    """Ends the process with the message, and no traceback."""
    try:
        yield
    except (pir.PirError, ValueError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
