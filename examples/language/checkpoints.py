"""Makes a `Model` of a GGUF file, or of a folder that `transformers` wrote. What the definition lacks is refused."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import pir
from language.model import Model

FAMILIES = ("llama", "qwen2", "qwen3", "gemma", "gemma2", "gemma3")
MOST_LAYERS = 1024
MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
MORE_NORMS = {
    "qwen3": ("attn_q_norm", "attn_k_norm"),
    "gemma2": ("post_attention_norm", "post_ffw_norm"),
    "gemma3": ("attn_q_norm", "attn_k_norm", "post_attention_norm", "post_ffw_norm"),
}
WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6}
"""Of each run of this many layers, all but the last have a window."""

GGUF_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
NOT_FOR_TEXT = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.|.*\.rotary_emb\.inv_freq")

_GEMMA = {"head_dim": 256, "tie_word_embeddings": True, "max_position_embeddings": 8192}
_GEMMA_2 = _GEMMA | {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
DEFAULTS = {
    "llama": {"max_position_embeddings": 2048},
    "qwen2": {"max_position_embeddings": 32768, "max_window_layers": 28, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32768, "max_window_layers": 28, "sliding_window": 4096, "head_dim": 128},
    "gemma": _GEMMA,
    "gemma2": _GEMMA_2 | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    "gemma3": _GEMMA_2 | {"max_position_embeddings": 131072, "rope_theta": 1e6},
}
"""What a config.json may leave out."""

FALLBACKS = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
"""llama.cpp's choices for rows that are no multiple of 256."""


class Settings(dict[str, Any]):
    """Names its file when a key is missing."""

    def __init__(self, place: Path, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self.place = place

    def __missing__(self, key: str) -> Any:
        raise ValueError(f"{self.place} does not give {key}")

    def count(self, key: str, most: int = 1 << 20) -> int:
        if not (isinstance(value := self[key], int) and 0 < value <= most):
            raise ValueError(f"{self.place} gives {value!r} for {key}, which must be a whole number from 1 to {most}")
        return value

    def refusal(self, what: str) -> ValueError:
        return ValueError(f"{self.place} has {what}, which this example does not cover")

    def family(self, name: str) -> str:
        if name not in FAMILIES:
            raise ValueError(f"{self.refusal(f'the architecture {name!r}')}. It covers {', '.join(FAMILIES)}")
        return name


def read_json(path: Path) -> Settings:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} is not a JSON object")
    return Settings(path, content)


def from_gguf(path: Path, tensors: Any) -> Model:
    """`tensors` is what `pir.load_weights` gave for the file."""
    whole = Settings(path, tensors.metadata)
    family = whole.family(whole["general.architecture"])
    c = Settings(path, {key.removeprefix(f"{family}."): value for key, value in whole.items()})
    layers, width, heads = (
        c.count("block_count", MOST_LAYERS),
        c.count("embedding_length"),
        c.count("attention.head_count"),
    )
    size, weights = c.get("attention.key_length", width // heads), dict(tensors)
    if c.get("rope.dimension_count", size) != size:
        raise c.refusal("rotary embedding on only a part of each head")
    if not c.get("attention.causal", True):
        raise c.refusal("bidirectional attention")

    scaling = c.get("rope.scaling.type", "linear")
    rope = {"rope_theta": c.get("rope.freq_base", 10000), "rope_type": "default" if scaling == "none" else scaling}
    rope["factor"] = c.get("rope.scaling.factor", c.get("rope.scale_linear")) or 1
    full = _frequencies(Settings(path, rope), size) / np.asarray(weights.pop("rope_freqs.weight", 1), np.float32)
    local = _frequencies(Settings(path, {"rope_theta": c.get("rope.freq_base_swa", 10000)}), size)

    period = WINDOW_PERIODS.get(family, 1)
    if c.get("attention.sliding_window_pattern", period) != period:
        raise c.refusal("its own attention.sliding_window_pattern")
    window = c.get("attention.sliding_window", 4096 if family == "gemma2" else None)
    windows = tuple(window if (i + 1) % period else None for i in range(layers))
    is_27b = (family, layers) in (("gemma2", 46), ("gemma3", 62))  # the file does not hold their scale
    model = Model(
        _checked(c, family, layers, weights),
        heads,
        c.get("attention.head_count_kv", heads),
        size,
        c["context_length"],
        c["attention.layer_norm_rms_epsilon"],
        windows,
        {each: local if each and family == "gemma3" else full for each in windows},
        pairs_are_neighbours=family == "llama",
        score_scale=(width / heads if is_27b else size) ** -0.5,
        score_cap=c.get("attn_logit_softcapping"),
        logit_cap=c.get("final_logit_softcapping"),
    )
    return _as_gemma(model) if family.startswith("gemma") else model


def read_config(path: Path) -> tuple[str, Settings]:
    """The family and the settings in a config.json. Of a Gemma 3 that also sees images, only the text model counts."""
    whole = read_json(path)
    family = whole.family(str(whole["model_type"]).removesuffix("_text"))
    c = Settings(path, DEFAULTS[family] | whole.get("text_config", whole))
    if method := whole.get("quantization_config"):
        raise c.refusal(f"weights that are quantised by {method.get('quant_method', 'another library')}")
    if c.get("use_bidirectional_attention"):
        raise c.refusal("bidirectional attention")
    # The first Gemmas say "gelu", but were trained with its approximation.
    known = ("gelu_pytorch_tanh", "gelu") if family.startswith("gemma") else ("silu",)
    if (activation := c.get("hidden_activation") or c.get("hidden_act") or known[0]) not in known:
        raise c.refusal(f"the activation {activation!r}")
    return family, c


def from_folder(folder: Path) -> Model:
    family, c = read_config(folder / "config.json")
    layers, heads = c.count("num_hidden_layers", MOST_LAYERS), c.count("num_attention_heads")
    size = c.get("head_dim") or c["hidden_size"] // heads
    kinds = c.get("layer_types") or _layer_kinds(family, c)
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise c.refusal(f"layers of the type {min(others)!r}")
    windows = tuple(c["sliding_window"] if kind == "sliding_attention" else None for kind in kinds)

    tensors = pir.load_weights(folder)
    weights = {_gguf_name(family, name): x for name, x in tensors.items() if not NOT_FOR_TEXT.match(name)}
    if c.get("tie_word_embeddings"):
        weights.pop("output.weight", None)
    elif "output.weight" not in weights:
        raise ValueError(f"{folder} has no lm_head.weight, and its embedding is not tied")
    if family.startswith("gemma"):
        weights |= {name: x.astype(np.float32) + 1 for name, x in weights.items() if name.endswith("norm.weight")}
    model = Model(
        _checked(Settings(folder, {}), family, layers, weights),
        heads,
        c.get("num_key_value_heads") or heads,
        size,
        c["max_position_embeddings"],
        c.get("rms_norm_eps", 1e-6),
        windows,
        {window: _frequencies(_rope(family, c, kind), size) for window, kind in zip(windows, kinds, strict=True)},
        pairs_are_neighbours=False,
        score_scale=c.get("query_pre_attn_scalar", size) ** -0.5,
        score_cap=c.get("attn_logit_softcapping") if family == "gemma2" else None,
        logit_cap=c.get("final_logit_softcapping"),
    )
    return _as_gemma(model) if family.startswith("gemma") else model


def quantised(model: Model, kind: str) -> Model:
    """With its matrices in one of `pir.quantise`'s types. The one that gives the logits keeps six bits at least."""
    last = "output.weight" if "output.weight" in model.weights else "token_embd.weight"

    def encoded(name: str, x: Any) -> Any:
        if x.ndim < 2 or x.shape[1] % 32:
            return x
        wanted = "q6_k" if name == last and kind != "q8_0" else kind
        return pir.quantise(x, FALLBACKS.get(wanted, wanted) if x.shape[1] % 256 else wanted)

    pir.quantise(np.zeros((1, 256), np.float32), kind)  # an unknown type is refused before the long work
    return dataclasses.replace(model, weights={name: encoded(name, x) for name, x in model.weights.items()})


def _as_gemma(model: Model) -> Model:
    width = model.weights["token_embd.weight"].shape[1]
    return dataclasses.replace(model, embedding_scale=math.sqrt(width), uses_gelu=True)


def _layer_kinds(family: str, c: Settings) -> list[str]:
    layers, period = range(c["num_hidden_layers"]), c.get("sliding_window_pattern", WINDOW_PERIODS.get(family, 1))
    if family.startswith("qwen") and c.get("use_sliding_window"):
        return ["sliding_attention" if i >= c["max_window_layers"] else "full_attention" for i in layers]
    return ["sliding_attention" if (i + 1) % period else "full_attention" for i in layers]


def _rope(family: str, c: Settings, kind: str) -> Settings:
    """The rotary settings for a kind of layer, as either version 4 or version 5 of `transformers` writes them."""
    if family == "gemma3" and kind == "sliding_attention":
        older = {"rope_theta": c.get("rope_local_base_freq", 10000)}
    else:
        older = {"rope_theta": c.get("rope_theta", 10000)} | (c.get("rope_scaling") or {})
    newer = c.get("rope_parameters") or {}
    rope = Settings(c.place, older | newer.get(kind, newer))
    if rope.get("partial_rotary_factor", c.get("partial_rotary_factor", 1)) != 1:
        raise c.refusal("rotary embedding on only a part of each head")
    return rope


def _frequencies(rope: Settings, size: int) -> np.ndarray:
    plain = float(rope["rope_theta"]) ** (-np.arange(0, size, 2) / size)
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            scaled = plain
        case "linear":
            scaled = plain / rope["factor"]
        case "llama3":  # slow pairs are slowed further, and quick ones are kept
            turns = plain * rope["original_max_position_embeddings"] / (2 * math.pi)
            kept = np.clip(
                (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1
            )
            scaled = plain * (kept + (1 - kept) / rope["factor"])
        case other:
            raise rope.refusal(f"the rope scaling {other!r}")
    return scaled.astype(np.float32)


def _gguf_name(family: str, name: str) -> str:
    found = re.fullmatch(r"(?:model\.|language_model\.)*(?:layers\.(\d+)\.)?(.+)\.(weight|bias)", name)
    if not found or found[2] not in GGUF_NAMES:
        return name
    layer, part, kind = found.groups()
    is_after = part == "post_attention_layernorm" and family in ("gemma2", "gemma3")
    return f"{f'blk.{layer}.' if layer else ''}{'post_attention_norm' if is_after else GGUF_NAMES[part]}.{kind}"


def _checked(c: Settings, family: str, layers: int, weights: dict[str, Any]) -> dict[str, Any]:
    """The weights, if they are just those that the definition reads. Vectors become float32."""
    parts = (*MATRICES, "attn_norm", "ffn_norm", *MORE_NORMS.get(family, ()))
    needed = {"token_embd.weight", "output_norm.weight"} | {f"blk.{i}.{x}.weight" for i in range(layers) for x in parts}
    optional = {"output.weight", "output.bias"} | {f"blk.{i}.{x}.bias" for i in range(layers) for x in MATRICES}
    if extra := weights.keys() - needed - optional:
        raise c.refusal(f"the tensor {min(extra)!r}")
    if missing := needed - weights.keys():
        raise ValueError(f"{c.place} lacks the tensor {min(missing)!r}")
    return {name: np.asarray(x, np.float32) if x.ndim == 1 else x for name, x in weights.items()}
