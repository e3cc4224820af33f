"""Turns messages into tokens, by the model's own chat template, and tokens into text."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2.sandbox
import tokenizers

from language.checkpoints import Settings, read_json

GUARD = "\ufdd0"
"""No text has this character. Inside the name of a special token it keeps that name plain text, and is then dropped."""
ENDS_OF_TURNS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|end_of_text|>", "<end_of_turn>")
"""Some files give only one of their model's end tokens."""

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
SPLITS = {
    "gpt-2": [_GPT_2],
    "smollm": [r"\p{N}", _GPT_2],
    "llama-bpe": [_WORDS.replace("DIGITS", r"\p{N}{1,3}")],
    "qwen2": [_WORDS.replace("DIGITS", r"\p{N}")],
}
"""A GGUF file only names the patterns that cut text into words."""


class Format(NamedTuple):
    """What a chat needs besides the vocabulary."""

    template: str
    bos_token: str
    eos_token: str
    ends: list[int]
    """The tokens that end a reply."""


class Tokenizer:
    def __init__(self, definition: bytes, form: Format) -> None:
        """`definition` is a tokenizer.json that drops `GUARD`, as `from_folder` and `from_gguf` make it."""
        self.definition, self.format = definition, form
        try:
            library = tokenizers.Tokenizer.from_str(definition.decode())
            library = library.compile() if hasattr(library, "compile") else library  # from tokenizers 1.0 on
        except Exception as error:  # the library raises no narrower class
            raise ValueError(f"the tokenizer is not valid: {error}") from None
        special = [token.content for token in library.get_added_tokens_decoder().values() if token.special]
        self._special = re.compile(f"(?={'|'.join(map(re.escape, special)) or '(?!)'}).", re.DOTALL)
        self._library = library
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            self._template = sandbox.from_string(form.template)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"line {error.lineno} of the chat template is not valid: {error}") from None

    def encode(self, text: str) -> list[int]:
        return self._library.encode(text, add_special_tokens=False).ids

    def decode(self, tokens: Sequence[int]) -> str:
        return self._library.decode(list(tokens), skip_special_tokens=True)

    def prompt(self, messages: Sequence[dict[str, str]]) -> list[int]:
        """The tokens of a conversation, up to where the next reply begins. No message can hold a special token."""
        guarded = [x | {"content": self._special.sub(rf"\g<0>{GUARD}", x["content"])} for x in messages]
        try:
            text = self._template.render(
                messages=guarded,
                add_generation_prompt=True,
                bos_token=self.format.bos_token,
                eos_token=self.format.eos_token,
                raise_exception=_refuse,
                strftime_now=time.strftime,
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise ValueError(f"the chat template failed: {error}") from None
        return self.encode(text)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def from_folder(folder: Path) -> Tokenizer:
    config = read_json(folder / "tokenizer_config.json")
    if (folder / "chat_template.jinja").exists():
        config["chat_template"] = (folder / "chat_template.jinja").read_text(encoding="utf-8")
    template = config.get("chat_template")
    if isinstance(template, list):
        template = {x["name"]: x["template"] for x in template}.get("default")
    bos, eos = (config.get(name) or "" for name in ("bos_token", "eos_token"))
    bos, eos = (x["content"] if isinstance(x, dict) else x for x in (bos, eos))
    ends = []
    for path in (folder / "config.json", folder / "generation_config.json"):
        if path.exists() and (given := read_json(path).get("eos_token_id")) is not None:
            ends += given if isinstance(given, list) else [given]
    return _tokenizer(folder, read_json(folder / "tokenizer.json"), Format(template, bos, eos, ends))


def from_gguf(path: Path, metadata: dict[str, Any]) -> Tokenizer:
    c = Settings(path, metadata)
    tokens = c["tokenizer.ggml.tokens"]
    kinds = c.get("tokenizer.ggml.token_type", [NORMAL] * len(tokens))
    match c["tokenizer.ggml.model"]:
        case "gpt2":
            definition = _byte_level(c)
        case "llama":
            definition = _sentence_piece(c, kinds)
        case other:
            raise c.refusal(f"the tokenizer {other!r}")
    definition["model"] |= {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}}
    plainly = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    definition["added_tokens"] = [
        {"id": i, "content": token, "special": kind != USER_DEFINED} | plainly
        for i, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
        if kind in (UNKNOWN, CONTROL, USER_DEFINED)
    ]
    bos, eos, eot, eom = (c.get(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "eos", "eot", "eom"))
    names = (tokens[i] if i in range(len(tokens)) else "" for i in (bos, eos))
    ends = [i for i in (eos, eot, eom) if i is not None]
    return _tokenizer(path, definition, Format(c.get("tokenizer.chat_template"), *names, ends))


def _byte_level(c: Settings) -> dict[str, Any]:
    if (name := c["tokenizer.ggml.pre"]) not in SPLITS:
        raise c.refusal(f"the pre-tokenizer {name!r}")
    splits = [{"type": "Split", "pattern": {"Regex": x}, "behavior": "Isolated", "invert": False} for x in SPLITS[name]]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    merges = [merge.split(" ") for merge in c["tokenizer.ggml.merges"]]
    return {
        "normalizer": {"type": "NFC"} if name == "qwen2" else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        "model": {"merges": merges, "ignore_merges": name == "llama-bpe"},
        "decoder": to_bytes,
    }


def _sentence_piece(c: Settings, kinds: Sequence[int]) -> dict[str, Any]:
    """SentencePiece lists no merges. It always joins the neighbours that make the token with the best score."""
    rows = zip(c["tokenizer.ggml.tokens"], c["tokenizer.ggml.scores"], kinds, strict=True)
    scores = {token: score for token, score, kind in rows if kind == NORMAL}
    best_first = sorted(scores, key=lambda token: -scores[token])
    merges = [(x[:i], x[i:]) for x in best_first for i in range(1, len(x)) if x[:i] in scores and x[i:] in scores]
    steps = [_replace(" ", "▁")]
    steps_back = [_replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if c.get("tokenizer.ggml.add_space_prefix", True):
        steps.insert(0, {"type": "Prepend", "prepend": "▁"})
        steps_back.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "model": {"merges": merges, "byte_fallback": True},
        "decoder": {"type": "Sequence", "decoders": steps_back},
    }


def _replace(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _tokenizer(place: Path, definition: dict[str, Any], form: Format) -> Tokenizer:
    if not form.template:
        raise ValueError(f"{place} has no chat template; use the model's instruction-tuned form")
    ends = set(form.ends)
    for token in definition.get("added_tokens", []):
        if token["special"]:
            token["normalized"] = False  # or it would be looked for after the guard is dropped
        if token["content"] in (form.eos_token, *ENDS_OF_TURNS):
            ends.add(token["id"])
    steps = [_replace(GUARD, ""), *filter(None, [definition.get("normalizer")])]
    definition |= {"normalizer": {"type": "Sequence", "normalizers": steps}, "truncation": None, "padding": None}
    return Tokenizer(json.dumps(definition, ensure_ascii=False).encode(), form._replace(ends=sorted(ends)))


class Text:
    """The text of a reply, as its tokens come. It ends before the first of the `stops`."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = ()) -> None:
        self.tokenizer, self.stops = tokenizer, stops
        self.given = ""
        """All that `add` has returned."""
        self.is_stopped = False
        self._held = ""
        self._before: list[int] = []
        self._waiting: list[int] = []

    def add(self, token: int | None, is_last: bool = False) -> str:
        """Gives the new text. Part of a character, and what may be the start of a stop string, wait for more."""
        self._waiting += [] if token is None else [token]
        # A token's text may depend on the one before it: the first loses its leading space.
        decode = self.tokenizer.decode
        new = decode(self._before + self._waiting)[len(decode(self._before)) :]
        if new and (is_last or not new.endswith("\ufffd")):
            self._held += new
            self._before, self._waiting = self._waiting, []
        held = self._held
        found = [held.index(stop) for stop in self.stops if stop in held]
        begun = [i for i in range(len(held)) if not is_last and any(x.startswith(held[i:]) for x in self.stops)]
        end = min(found or begun, default=len(held))
        self.is_stopped, self._held = bool(found), held[end:]
        self.given += held[:end]
        return held[:end]
