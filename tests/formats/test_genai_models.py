"""Tiny random models from ONNX Runtime GenAI's builder give its tokens, far past their sliding windows."""

import os
import runpy
import sys

import numpy as np
import pytest
from support import ROOT, checked

pytestmark = pytest.mark.skipif(not os.environ.get("PIR_TEST_MODELS"), reason="slow: set PIR_TEST_MODELS=1")
SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 4, "max_position_embeddings": 256}
SIZES |= {
    "initializer_range": 0.3,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "num_dense_layers": 0}
OWN_SIZES = {
    "Gemma2": {},
    "GptOss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "Lfm2Moe": EXPERTS | {"layer_types": ["full_attention"] * 2},
}
PROMPT, COUNT = [5, 9, 33, 7, 60, 21, 8], 50


def built(name, precision, folder, monkeypatch):
    torch, transformers, tokenizers = map(pytest.importorskip, ("torch", "transformers", "tokenizers"))
    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(**SIZES, **OWN_SIZES[name])
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.lm_head.weight.data[2] = 0  # so that it never ends the text
    model.save_pretrained(folder / "source")
    words = tokenizers.models.WordLevel({str(i): i for i in range(96)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), eos_token="2")
    tokenizer.save_pretrained(folder / "source")
    options = ["-i", folder / "source", "-o", folder / "built", "-c", folder / "cache", "-p", precision, "-e", "cpu"]
    monkeypatch.setattr(sys, "argv", ["builder", *map(str, options), "--extra_options", "hf_token=false"])
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
    return folder / "built"


def their_tokens(genai, folder):
    model = genai.Model(str(folder))
    options = genai.GeneratorParams(model)
    options.set_search_options(do_sample=False, max_length=len(PROMPT) + COUNT)
    generator = genai.Generator(model, options)
    generator.append_tokens(np.int32(PROMPT))
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0)[len(PROMPT) :].tolist()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "precision", "feature"),
    [
        ("Gemma2", "int4", b"sliding_window_cache"),
        ("GptOss", "fp32", b"sliding_window_cache"),
        ("Lfm2Moe", "int4", b"QMoE"),
    ],
)
def test_the_tokens_are_genais(name, precision, feature, tmp_path, monkeypatch):
    genai = pytest.importorskip("onnxruntime_genai")
    folder, example = built(name, precision, tmp_path, monkeypatch), runpy.run_path(str(ROOT / "examples/generate.py"))
    assert feature in (folder / "model.onnx").read_bytes()
    expected = their_tokens(genai, folder)
    assert len(expected) == COUNT and len(set(expected)) > 5
    exe = checked(example["generation_program"](folder, example["read_config"](folder), [2]), threads=1)
    inputs = {"ids": [PROMPT], "count": COUNT, "temperature": 0.0, "k": 1, "seed": 0}
    assert [int(token) for token in exe.stream(inputs)] == expected
