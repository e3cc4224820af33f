"""SmolLM2 as llama.cpp reads it."""

from __future__ import annotations

import ctypes
import json
from pathlib import Path

import numpy as np
from hub_models import SMOL


def write_float32(path: Path) -> None:
    import gguf
    import ml_dtypes  # noqa: F401  (the weights are bfloat16)
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    config, tokenizer = (
        json.loads(Path(hf_hub_download(SMOL, f)).read_bytes()) for f in ("config.json", "tokenizer.json")
    )
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    layers, head = config["num_hidden_layers"], config["hidden_size"] // config["num_attention_heads"]
    facts = {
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
        "token_merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
        "bos_token_id": config["bos_token_id"],
        "eos_token_id": config["eos_token_id"],
    }
    writer, names = gguf.GGUFWriter(path, "llama"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for key, value in facts.items():
        getattr(writer, f"add_{key}")(value)
    for key, x in load_file(hf_hub_download(SMOL, "model.safetensors")).items():
        if "q_proj" in key or "k_proj" in key:  # llama.cpp rotates neighbours, not halves
            x = x.reshape(-1, 2, head // 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        writer.add_tensor(names.get_name(key, try_suffixes=(".weight",)), x.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def make_q4_0(root: Path) -> Path:
    """Gives the file. One that is there is not made again."""
    if not (path := root / "smol-Q4_0.gguf").exists():
        import llama_cpp

        full, draft = path.with_suffix(".float32"), path.with_suffix(".draft")
        write_float32(full)
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
        failed = llama_cpp.llama_model_quantize(bytes(full), bytes(draft), ctypes.byref(options))
        full.unlink()
        if failed:
            raise RuntimeError("llama.cpp could not quantise the model")
        draft.rename(path)
    return path
