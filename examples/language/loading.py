"""From a model's name to its compiled stream and its tokenizer."""

from __future__ import annotations

import ctypes
import platform
import re
from pathlib import Path
from typing import NamedTuple

import pir
from language import checkpoints, stream, tokenizer
from language.batching import Batcher
from language.tokenizer import Format, Tokenizer

KIND = "chat 1"
"""Marks the compiled files of this example. The number changes with what the stream is sent."""


class Loaded(NamedTuple):
    exe: pir.Executable
    tokenizer: Tokenizer
    context: int
    """The most tokens that the model was trained on."""

    def save(self, path: Path) -> None:
        metadata = {"kind": KIND, "context": self.context, "format": self.tokenizer.format._asdict()}
        self.exe.save(path, metadata=metadata, files={"tokenizer.json": self.tokenizer.definition})

    def batcher(self, slots: int, context: int) -> Batcher:
        context = min(context, self.context)
        return Batcher(
            self.exe.stream({"slots": slots, "context": context}), slots, context, self.tokenizer.format.ends
        )


def load(name: str, quantise: str | None = None, threads: int | None = None) -> Loaded:
    path = Path(name) if Path(name).exists() else download(name)
    if path.suffix == ".pirc":
        if quantise:
            raise ValueError(f"{path} is compiled already, so it cannot be quantised")
        return _compiled(path, threads)
    if path.suffix == ".safetensors":
        path = path.parent
    if path.is_dir() and ((path / "config.json").exists() or not any(path.glob("*.gguf"))):
        model, words = checkpoints.from_folder(path), tokenizer.from_folder(path)
    else:
        tensors = pir.load_weights(path)
        model, words = checkpoints.from_gguf(path, tensors), tokenizer.from_gguf(path, tensors.metadata)
    if quantise:
        model = checkpoints.quantised(model, quantise)
    program, context = stream.program(model), model.context
    del model  # compiling rearranges the weights, and can then free the originals
    return Loaded(pir.compile(program, threads=threads), words, context)


def _compiled(path: Path, threads: int | None) -> Loaded:
    exe = pir.load_executable(path, threads=threads)
    if exe.metadata.get("kind") != KIND:
        raise ValueError(f"{path} was not written by this example's --save")
    words = Tokenizer(exe.files["tokenizer.json"], Format(**exe.metadata["format"]))
    if platform.libc_ver()[0] == "glibc":  # it would keep what parsing took, which is more than the tokenizer itself
        ctypes.CDLL(None).malloc_trim(0)
    return Loaded(exe, words, exe.metadata["context"])


def download(name: str) -> Path:
    """Fetches what is needed of `owner/model` or `owner/model/file.gguf` from the Hugging Face hub, or finds it cached."""
    found = re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.gguf))?", name)
    if not found or found[1].endswith((".gguf", ".pirc")):
        raise ValueError(f"there is no file or folder {name}, and it is no hub name such as Qwen/Qwen3-0.6B")
    from huggingface_hub import errors, hf_hub_download

    def fetch(file: str, is_needed: bool = True) -> Path | None:
        try:
            return Path(hf_hub_download(found[1], file))
        except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            if is_needed or not isinstance(error, errors.EntryNotFoundError):
                raise ValueError(f"cannot get {file} of {found[1]} from the hub: {error}") from None
            return None

    if found[2]:
        split = re.fullmatch(r"(.+)-\d{5}-of-(\d{5})\.gguf", found[2])
        parts = [f"{split[1]}-{i + 1:05}-of-{split[2]}.gguf" for i in range(int(split[2]))] if split else [found[2]]
        return [*map(fetch, parts)][0]
    config = fetch("config.json")
    checkpoints.read_config(config)  # a model that is not covered is refused before its weights come
    for file in ("tokenizer.json", "tokenizer_config.json"):
        fetch(file)
    for file in ("chat_template.jinja", "generation_config.json"):
        fetch(file, is_needed=False)
    index = fetch("model.safetensors.index.json", is_needed=False)
    for file in sorted(set(checkpoints.read_json(index)["weight_map"].values())) if index else ["model.safetensors"]:
        fetch(file)
    return config.parent
