"""Tiny random language models as GGUF files, for the tests of examples/language."""

import sys

import numpy as np
import pytest
from support import ROOT

EXAMPLES = ROOT / "examples"
sys.path.append(str(EXAMPLES))

TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant{{ '\n' }}"
SPECIAL = ["<|im_start|>", "<|im_end|>"]


def write_gguf(path, family, facts, tensors):
    """Each of `facts` names one of the writer's `add_` methods. A tensor is an array, or bytes and their type."""
    writer = pytest.importorskip("gguf").GGUFWriter(path, family)
    for key, value in facts.items():
        if value is not None:
            getattr(writer, f"add_{key}")(value)
    for name, x in tensors.items():
        data, kind = x if isinstance(x, tuple) else (x, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def tiny_llama(path, family="llama", more_tensors=None, **more_facts):
    """Two layers over a vocabulary of bytes. It says only lower-case letters, and so never ends a reply."""
    pytest.importorskip("tokenizers")
    alphabet = [*map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])]  # a character for each byte
    tokens, rng = [*alphabet, "us", *SPECIAL], np.random.default_rng(0)
    facts = {"block_count": 2, "context_length": 512, "embedding_length": 64, "head_count": 4, "head_count_kv": 2}
    facts |= {"layer_norm_rms_eps": 1e-5, "tokenizer_model": "gpt2", "tokenizer_pre": "qwen2", "token_list": tokens}
    facts |= {
        "token_types": [1] * 257 + [3] * 2,
        "token_merges": ["u s"],
        "eos_token_id": 258,
        "chat_template": TEMPLATE,
    }
    layer = {"attn_q": (64, 64), "attn_k": (32, 64), "attn_v": (32, 64), "attn_output": (64, 64), "attn_norm": (64,)}
    layer |= {"ffn_gate": (96, 64), "ffn_up": (96, 64), "ffn_down": (64, 96), "ffn_norm": (64,)}
    shapes = {f"blk.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    shapes |= {"token_embd": (259, 64), "output": (259, 64), "output_norm": (64,)}
    tensors = {f"{name}.weight": rng.normal(0, 0.2 if len(shape) > 1 else 1, shape) for name, shape in shapes.items()}
    tensors["output.bias"] = np.array([0 if len(x) == 1 and "a" <= x <= "z" else -100 for x in tokens])
    tensors = {name: x.astype(np.float32) for name, x in tensors.items()}
    return write_gguf(path, family, facts | more_facts, tensors | (more_tensors or {}))
