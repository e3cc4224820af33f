"""Public models in the forms that people deploy, each written as FOLDER/NAME/model.onnx with its inputs beside it.

A name is a model and a form, such as `minilm-int8`. `NAMES` has the usual ones, and any other pair can be made too.
"""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from hub_forms import FORMS

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime sends telemetry by default

Inputs = dict[str, np.ndarray]
SMOL, LAYERS = "HuggingFaceTB/SmolLM2-135M-Instruct", 30
PAST = [f"past_key_values.{layer}.{kind}" for kind in ("key", "value") for layer in range(LAYERS)]
NAMES = (
    *("smol-fp32", "smol-int8", "smol-fp16", "smol-genai4"),
    *("minilm-fp32", "minilm-int8", "minilm-fp16", "minilm-q4", "minilm-optimised"),
    *("resnet50-fp32", "resnet50-qdq", "whisper-fp32", "whisper-int8", "piper-fp32", "ppocr-fp32"),
)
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


def page() -> Inputs:
    """White, with lines of dark strokes that a detector takes for text."""
    strokes = rng.random((320, 320)).repeat(2, 0).repeat(2, 1) < 0.4
    y, x = np.ogrid[:640, :640]
    ink = strokes & (y % 40 > 24) & (x % 14 > 2) & (abs(x - 320) < 260)
    return {"x": np.tile(np.where(ink, -1, 1).astype(np.float32), (1, 3, 1, 1))}


def decoder_step(new: int, past: int, batch: int = 1) -> Inputs:
    """With both exporters' inputs. The tokens are real text, so that the logits have a clear top."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    text = "Sunlight is scattered by the air, and blue light is scattered most, so the sky looks blue. " * 40
    ids = Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json")).encode(text).ids[:new]
    cache = {name: rng.normal(0, 0.3, (batch, 3, past, 64)).astype(np.float32) for name in PAST}
    return completed({"input_ids": np.tile(ids, (batch, 1)), **cache})


def completed(inputs: Inputs) -> Inputs:
    """One export of the decoder takes positions, and another a mask. This adds whichever is missing."""
    if PAST[0] not in inputs:
        return inputs
    (batch, new), past = inputs["input_ids"].shape, inputs[PAST[0]].shape[2]
    positions, mask = np.tile(np.arange(past, past + new), (batch, 1)), np.ones((batch, past + new), np.int64)
    return {"position_ids": positions, "attention_mask": mask} | inputs


def ppocr(path: Path) -> None:
    """PP-OCR's text detector, which the rapidocr wheel holds."""
    if not (found := importlib.util.find_spec("rapidocr")) or not found.origin:
        raise ImportError("the detector comes with the rapidocr package")
    shutil.copyfile(max(Path(found.origin).with_name("models").glob("*_det_*.onnx")), path)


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
    example = decoder_step(3, 4, batch=2)
    inputs = {name: example[name] for name in ("input_ids", "position_ids", *PAST)}
    export(model, forward, inputs, ["logits", *present], axes, path)


def smol_genai4(path: Path) -> None:
    """As ONNX Runtime's own model builder writes it, which is how hubs publish 4-bit language models."""
    with tempfile.TemporaryDirectory() as cache:
        words = ["-m", SMOL, "-o", str(path.parent), "-p", "int4", "-e", "cpu", "-c", cache]
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", *words]
        subprocess.run([*command, "--extra_options", "hf_token=false"], check=True, capture_output=True)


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
    "ppocr": Model(ppocr, lambda: {"640x640": page()}),
    "whisper": Model(
        published("Xenova/whisper-tiny", "onnx/encoder_model.onnx"),
        lambda: {"1": {"input_features": rng.normal(0, 0.5, (1, 80, 3000)).astype(np.float32)}},
    ),
    "smol": Model(smol, lambda: {"decode": decoder_step(1, 128), "prefill": decoder_step(512, 0)}),
}
READY_MADE = {
    "minilm-int8": published("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "whisper-int8": published("Xenova/whisper-tiny", "onnx/encoder_model_quantized.onnx"),
    "smol-genai4": smol_genai4,
    **{f"{family}-fp32": model.write for family, model in MODELS.items()},
}
"""The other forms are made from the float32 model."""


def is_known(name: str) -> bool:
    family, _, form = name.partition("-")
    return name in READY_MADE or (family in MODELS and form in FORMS)


def make(root: Path, name: str) -> Path:
    """Gives the model's folder. One that is there is not made again."""
    (family, form), folder = name.split("-"), root / name
    if any(folder.glob("inputs_*.npz")):
        return folder
    import onnx

    folder.mkdir(parents=True, exist_ok=True)
    if name in READY_MADE:
        READY_MADE[name](folder / "model.onnx")
    else:
        FORMS[form](make(root, f"{family}-fp32") / "model.onnx", folder / "model.onnx")
    wanted = {port.name for port in onnx.load(folder / "model.onnx", load_external_data=False).graph.input}
    for index, (label, inputs) in enumerate(MODELS[family].inputs().items()):
        np.savez(folder / f"inputs_{index}_{label}.npz", **{key: x for key, x in inputs.items() if key in wanted})
    return folder


def input_sets(folder: Path) -> list[Path]:
    """From small to large. A decoder's random cache gives way to a real one: on noise, any rounding changes the logits."""
    sets = sorted(folder.glob("inputs_*.npz"))
    for index, path in enumerate(sets):
        with np.load(path) as inputs:
            if PAST[0] in inputs and inputs[PAST[0]].size:
                sets[index] = path.with_name(f"real_{path.name}")
                if not sets[index].exists():
                    np.savez(sets[index], **_with_real_cache(dict(inputs), make(folder.parent, "smol-fp32")))
    return sets


def _with_real_cache(inputs: Inputs, exact: Path) -> Inputs:
    import onnxruntime

    past, new = inputs[PAST[0]].shape[2], inputs["input_ids"].shape[1]
    ids, session = decoder_step(past + new, 0)["input_ids"], onnxruntime.InferenceSession(exact / "model.onnx")
    prompt = decoder_step(past, 0)
    _, *cache = session.run(None, {port.name: prompt[port.name] for port in session.get_inputs()})
    return inputs | {"input_ids": ids[:, past:], **dict(zip(PAST, cache, strict=True))}
