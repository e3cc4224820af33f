"""Writes a Llama model from the Hugging Face hub, such as SmolLM2, as the GGUF files that llama.cpp reads."""

from __future__ import annotations

import json
import subprocess
from pathlib import Path
from typing import Any

import numpy as np

MODELS = {"135m": "HuggingFaceTB/SmolLM2-135M-Instruct", "360m": "HuggingFaceTB/SmolLM2-360M-Instruct"}
NORMAL_TOKEN, CONTROL_TOKEN = 1, 3


def read_json(repository: str, name: str) -> Any:
    from huggingface_hub import hf_hub_download

    return json.loads(Path(hf_hub_download(repository, name)).read_bytes())


def write_float32(repository: str, path: Path) -> None:
    import gguf
    import ml_dtypes  # noqa: F401  (the weights are bfloat16)
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    config, tokenizer = read_json(repository, "config.json"), read_json(repository, "tokenizer.json")
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    layers, head = config["num_hidden_layers"], config["hidden_size"] // config["num_attention_heads"]
    facts = {
        "name": repository.rpartition("/")[2],
        "block_count": layers,
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "head_count": config["num_attention_heads"],
        "head_count_kv": config["num_key_value_heads"],
        "rope_freq_base": config["rope_theta"],
        "rope_dimension_count": head,
        "layer_norm_rms_eps": config["rms_norm_eps"],
        "file_type": 0,
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm",
        "token_list": sorted(vocabulary, key=vocabulary.get),
        "token_types": [CONTROL_TOKEN if token in special else NORMAL_TOKEN for token in range(len(vocabulary))],
        "token_merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
        "bos_token_id": config["bos_token_id"],
        "eos_token_id": config["eos_token_id"],
        "add_bos_token": False,
        "chat_template": read_json(repository, "tokenizer_config.json")["chat_template"],
    }
    writer, names = gguf.GGUFWriter(path, "llama"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for key, value in facts.items():
        getattr(writer, f"add_{key}")(value)
    for key, x in load_file(hf_hub_download(repository, "model.safetensors")).items():
        if "q_proj" in key or "k_proj" in key:  # llama.cpp rotates neighbours, not halves
            x = x.reshape(-1, 2, head // 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        writer.add_tensor(names.get_name(key, try_suffixes=(".weight",)), x.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def make(folder: Path, size: str, kind: str, quantiser: str | None) -> Path:
    """Gives the file of one of `MODELS`, as "f32" or as a type of llama-quantize. One that is there is not made again."""
    path = folder / f"smollm2-{size}-{kind}.gguf"
    if path.exists():
        return path
    if kind != "f32" and not quantiser:
        raise FileNotFoundError(f"there is no {path}, and llama-quantize, which makes it, was not found")
    folder.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    if kind == "f32":
        write_float32(MODELS[size], draft)
    else:
        subprocess.run([quantiser, make(folder, size, "f32", quantiser), draft, kind], check=True, capture_output=True)
    return draft.rename(path)
