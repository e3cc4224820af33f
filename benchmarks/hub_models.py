"""Public float32 models, each written as FOLDER/model.onnx with its inputs beside it, from small to large."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Inputs = dict[str, np.ndarray]
SMOL, LAYERS = "HuggingFaceTB/SmolLM2-135M-Instruct", 30
PAST = [f"past_key_values.{layer}.{kind}" for kind in ("key", "value") for layer in range(LAYERS)]
rng = np.random.default_rng(0)


def published(repository: str, file: str) -> Callable[[Path], object]:
    def download(path: Path) -> None:
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(repository, file), path)

    return download


def export(
    model: Any, forward: Callable[..., Any], inputs: Inputs, outputs: Sequence[str], axes: Any, path: Path
) -> None:
    import torch

    wrapper = type("Wrapper", (torch.nn.Module,), {"forward": lambda self, *tensors: forward(*tensors)})()
    wrapper.model = model
    names = {"input_names": list(inputs), "output_names": outputs, "dynamic_axes": axes}
    torch.onnx.export(
        wrapper.eval(), tuple(map(torch.as_tensor, inputs.values())), path, dynamo=False, opset_version=17, **names
    )


def tokens(batch: int, length: int) -> Inputs:
    ids = rng.integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def image() -> Inputs:
    return {"x": rng.uniform(-1, 1, (1, 3, 224, 224)).astype(np.float32)}


def phonemes() -> Inputs:
    """The scales turn the noise off, so that two runtimes can be compared."""
    return {"input": rng.integers(3, 60, (1, 100)), "input_lengths": np.array([100]), "scales": np.float32([0, 1, 0])}


def decoder_step(new: int, past: int, batch: int = 1) -> Inputs:
    positions = np.tile(np.arange(past, past + new), (batch, 1))
    cache = {name: rng.normal(0, 0.3, (batch, 3, past, 64)).astype(np.float32) for name in PAST}
    return {"input_ids": rng.integers(1000, 20000, (batch, new)), "position_ids": positions, **cache}


def resnet50(path: Path) -> None:
    import transformers

    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    export(model, lambda x: model(pixel_values=x).logits, image(), ["logits"], {"x": {0: "batch"}}, path)


def smol(path: Path) -> None:
    """One step of the decoder, with the cache among its inputs and outputs."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, attn_implementation="eager")

    def forward(ids: Any, positions: Any, *past: Any) -> tuple[Any, ...]:
        cache = transformers.DynamicCache(config=model.config)
        for layer, keys, values in zip(cache.layers, past[:LAYERS], past[LAYERS:], strict=True):
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        seen = torch.arange(past[0].shape[2] + ids.shape[1])[None, None, None, :] <= positions[:, None, :, None]
        arguments = {
            "position_ids": positions,
            "attention_mask": torch.where(seen, 0.0, -6e4),
            "past_key_values": cache,
        }
        logits = model(input_ids=ids, use_cache=True, logits_to_keep=1, **arguments).logits
        return logits, *(layer.keys for layer in cache.layers), *(layer.values for layer in cache.layers)

    present = [name.replace("past_key_values", "present") for name in PAST]
    axes = dict.fromkeys(["input_ids", "position_ids"], {0: "batch", 1: "new"})
    axes |= dict.fromkeys(PAST, {0: "batch", 2: "past"}) | dict.fromkeys(present, {0: "batch", 2: "total"})
    export(model, forward, decoder_step(3, 4, batch=2), ["logits", *present], axes, path)


class Model(NamedTuple):
    write: Callable[[Path], object]
    inputs: Callable[[], dict[str, Inputs]]


MODELS = {
    "minilm": Model(
        published("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        lambda: {"1x128": tokens(1, 128), "8x512": tokens(8, 512)},
    ),
    "resnet50": Model(resnet50, lambda: {"1": image()}),
    "piper": Model(
        published("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
        lambda: {"100": phonemes()},
    ),
    "smol": Model(smol, lambda: {"decode": decoder_step(1, 128), "prefill": decoder_step(512, 0)}),
}


def make(root: Path, name: str) -> Path:
    """Gives the model's folder. One that is there is not made again."""
    folder = root / f"{name}-fp32"
    if not any(folder.glob("inputs_*.npz")):
        folder.mkdir(parents=True, exist_ok=True)
        MODELS[name].write(folder / "model.onnx")
        for index, (label, inputs) in enumerate(MODELS[name].inputs().items()):
            np.savez(folder / f"inputs_{index}_{label}.npz", **inputs)
    return folder
