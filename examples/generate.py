"""Continues a prompt with a language model. The whole loop, sampling included, is one program that streams its tokens.

pip install tokenizers
python generate.py "The sky is blue because" FOLDER

FOLDER has a `tokenizer.json`, and an ONNX decoder with a KV cache, as ONNX Runtime GenAI or Optimum exports it.
"""

from __future__ import annotations

import argparse
import functools
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import pir
from pir.functions import top_k


def generator(step: pir.Program, ends: Sequence[int], config: dict[str, Any]) -> Any:
    """The jit function that yields tokens after the prompt `ids`, until one of `ends` or `count` of them."""
    ports, outputs = {port.name: port for port in step.inputs}, [port.name for port in step.outputs]
    past = [name for name in ports if name.startswith("past_key_values")]
    present = [name.replace("past_key_values", "present") for name in past]
    if not past or "input_ids" not in ports or not {"logits", *present} <= {*outputs}:
        raise ValueError("the model must take input_ids and past_key_values.*, and give logits and present.*")
    empty = [(empty_shape(ports[name], config), ports[name].dtype) for name in past]
    ends = np.array(ends, np.int64)

    @pir.jit
    def generate(ids, count, temperature, k, seed):
        cache, length = [np.zeros(shape, dtype) for shape, dtype in empty], ids.shape[1]
        for _ in range(count):
            offered = {
                "input_ids": ids,
                "attention_mask": np.ones((1, length), np.int64),
                "position_ids": np.arange(length - ids.shape[1], length)[None],
                "use_cache_branch": np.array([length > ids.shape[1]]),
            }
            inputs = {name: x.astype(ports[name].dtype) for name, x in offered.items() if name in ports}
            results = dict(zip(outputs, step(**inputs, **dict(zip(past, cache, strict=True))), strict=True))
            cache = [results[name] for name in present]
            token = sample(results["logits"][0, -1].astype(np.float32), temperature, k, (seed, length))
            if np.any(token == ends):
                break
            yield token
            ids, length = token.reshape(1, 1), length + 1

    return generate


def sample(logits, temperature, k, key):
    if temperature == 0:
        return logits.argmax()
    best, tokens = top_k(logits, min(k, len(logits)))
    return tokens[pir.random.categorical(key, (best - best[0]).astype(np.float64) / temperature)]


def empty_shape(port: pir.Port, config: dict[str, Any]) -> tuple[int, ...]:
    """[batch, heads, positions, size]. The model's configuration has the sizes that its file leaves open."""
    _, heads, _, size = port.shape or (None,) * 4
    heads = heads if isinstance(heads, int) else config.get("num_key_value_heads") or config.get("num_attention_heads")
    size = size if isinstance(size, int) else config.get("head_size") or config.get("head_dim")
    if not (heads and size):
        raise ValueError(f"neither the model nor its configuration gives the shape of {port.name}")
    return 1, heads, 0, size


def read_config(folder: Path) -> dict[str, Any]:
    """The folder's configuration files as one flat dict."""
    config: dict[str, Any] = {}
    for name in ("config.json", "generation_config.json", "genai_config.json"):
        if (folder / name).exists():
            config |= json.loads((folder / name).read_text(encoding="utf-8"))
    return config | config.get("model", {}) | config.get("model", {}).get("decoder", {})


def find_model(folder: Path, config: dict[str, Any]) -> Path:
    names = [config.get("filename", "model.onnx"), "decoder_model_merged.onnx"]
    for path in (home / name for name in names for home in (folder, folder / "onnx")):
        if path.exists():
            return path
    raise ValueError(f"there is no {names[0]} in {folder}; name the file with --model")


def generation_program(model: Path, config: dict[str, Any], ends: Sequence[int]) -> pir.Program:
    return generator(pir.load(model), ends, config).program(np.zeros((1, 1), np.int64), 1, 1.0, 1, 0)


def read_tokenizer(folder: Path) -> Any:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from tokenizers 1.0 on


def end_tokens(config: dict[str, Any], tokenizer: Any) -> list[int]:
    if (ends := config.get("eos_token_id")) is not None:
        return [ends] if isinstance(ends, int) else ends
    added = tokenizer.get_added_tokens_decoder()
    return [token for token, text in added.items() if re.search("endoftext|end_of_text|im_end|</s>|<eos>", str(text))]


def pieces(tokenizer: Any, prompt: Sequence[int], tokens: Iterable[Any]) -> Iterator[str]:
    """Text as soon as it is whole: a character may take several tokens."""
    from tokenizers.decoders import DecodeStream

    if hasattr(tokenizer, "decode_stream"):
        step = DecodeStream(tokenizer, list(prompt), skip_special_tokens=True).step
    else:
        step = functools.partial(DecodeStream(list(prompt), skip_special_tokens=True).step, tokenizer)
    return filter(None, (step(int(token)) for token in tokens))


def main() -> None:
    parser = argparse.ArgumentParser(description="Continue a prompt, and print the text as it comes.")
    parser.add_argument("prompt")
    parser.add_argument("folder", type=Path, help="it has the model and its tokenizer.json")
    parser.add_argument("--model", type=Path, help="the ONNX file, if it is not the folder's model.onnx")
    parser.add_argument("--count", type=int, default=128, help="the most tokens to add")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 always takes the likeliest token")
    parser.add_argument("--top-k", type=int, default=40, help="draw from this many of the likeliest tokens")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--compiled", type=Path, metavar="FILE.pirc", help="start from this file; write it if need be")
    args = parser.parse_args()
    if not args.temperature >= 0 or args.top_k < 1:
        parser.error("--temperature must be 0 or more, and --top-k 1 or more")
    try:
        tokenizer = read_tokenizer(args.folder)
    except Exception as error:  # the library raises no narrower class
        sys.exit(f"cannot read {args.folder / 'tokenizer.json'}: {error}")
    if not (ids := tokenizer.encode(args.prompt).ids):
        parser.error("the prompt has no tokens")
    try:
        if args.compiled and args.compiled.exists():
            exe = pir.load_executable(args.compiled, threads=args.threads)
        else:
            config = read_config(args.folder)
            model, ends = args.model or find_model(args.folder, config), end_tokens(config, tokenizer)
            exe = pir.compile(generation_program(model, config, ends), threads=args.threads)
            if args.compiled:
                exe.save(args.compiled)
        inputs = {
            "ids": [ids],
            "count": args.count,
            "temperature": args.temperature,
            "k": args.top_k,
            "seed": args.seed,
        }
        tokens = exe.stream(inputs)
        print(args.prompt, end="", flush=True)
        for text in pieces(tokenizer, ids, tokens):
            print(text, end="", flush=True)
        print()
    except (pir.PirError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
