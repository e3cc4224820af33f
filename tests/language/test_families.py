"""The example's one definition gives the logits of `transformers`, from a folder and from a GGUF file."""

import json

import numpy as np
import pytest
from language_support import tiny_llama, write_gguf

import pir

checkpoints, model = (pytest.importorskip(f"language.{name}") for name in ("checkpoints", "model"))

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 32}
LINEAR = {"rope_type": "linear", "factor": 4.0}
WINDOWED = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 5}
CASES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama 3": ("llama", {"rope_scaling": LLAMA_3, "rope_theta": 500.0, "tie_word_embeddings": True}),
    "llama, linear": ("llama", {"rope_scaling": LINEAR}),
    "qwen2": ("qwen2", {"rope_theta": 1e6}),
    "qwen2, window": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "gemma": ("gemma", {"head_dim": 16, "num_key_value_heads": 1}),
    "gemma2": ("gemma2", WINDOWED | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma2, own scale": ("gemma2", WINDOWED | {"query_pre_attn_scalar": 8}),
    "gemma3": ("gemma3_text", WINDOWED | {"num_hidden_layers": 7, "rope_scaling": LINEAR}),
}
NOT_IN_GGUF = ("qwen2, window", "gemma2, own scale")
TOKENS = np.random.default_rng(0).integers(0, 50, 20)


def randomised(reference):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    for parameter in reference.requires_grad_(False).parameters():
        parameter.normal_(0, 0.3)
    return reference.eval(), reference(torch.tensor(TOKENS)[None]).logits[0].numpy()


def reference_of(case):
    transformers, (kind, settings) = pytest.importorskip("transformers"), CASES[case]
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(SIZES | settings)))
    return randomised(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def in_pieces(m, tokens):
    """A prompt, one token, and then the rest, in the second slot of a cache."""
    cache, rows = model.new_cache(m, 2, len(tokens), np.float32), []
    for start, end in np.array([[0, 11], [11, 12], [12, len(tokens)]]):
        rows.append(model.logits(m, model.forward(m, cache, tokens[start:end], np.array([[1, start, end - start]]))))
    return np.concatenate(rows)


def assert_close(found, expected):
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def converted(reference, path):
    """As llama.cpp's converter writes it."""
    gguf, c = pytest.importorskip("gguf"), reference.config
    family, size = c.model_type.removesuffix("_text"), reference.model.layers[0].self_attn.head_dim
    names, tensors = gguf.get_tensor_name_map(getattr(gguf.MODEL_ARCH, family.upper()), c.num_hidden_layers), {}
    for name, parameter in reference.named_parameters():
        x = parameter.numpy()
        if family == "llama" and ("q_proj" in name or "k_proj" in name):
            x = x.reshape(-1, 2, size // 2, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)
        is_shifted = family.startswith("gemma") and name.endswith("norm.weight")
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = x + 1 if is_shifted else x
    rope = c.rope_parameters.get("full_attention", c.rope_parameters)
    facts = {"block_count": c.num_hidden_layers, "context_length": 64, "embedding_length": c.hidden_size}
    facts |= {"head_count": c.num_attention_heads, "head_count_kv": c.num_key_value_heads, "key_length": size}
    facts |= {"layer_norm_rms_eps": c.rms_norm_eps, "rope_freq_base": rope["rope_theta"]}
    facts |= {
        key: getattr(c, key, None) for key in ("sliding_window", "attn_logit_softcapping", "final_logit_softcapping")
    }
    if rope["rope_type"] == "linear":
        facts |= {"rope_scaling_type": gguf.RopeScalingType.LINEAR, "rope_scaling_factor": rope["factor"]}
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** (-np.arange(0, size, 2) / size)
        tensors["rope_freqs.weight"] = np.float32(plain / reference.model.rotary_emb.inv_freq.numpy())
    return write_gguf(path, family, facts, tensors)


def from_gguf(path):
    return checkpoints.from_gguf(path, pir.load_weights(path))


@pytest.mark.parametrize("case", CASES)
def test_against_transformers(case, tmp_path):
    reference, expected = reference_of(case)
    reference.save_pretrained(tmp_path)
    assert_close(in_pieces(checkpoints.from_folder(tmp_path), TOKENS), expected)
    # As version 4 of transformers spelled it, and with all the defaults left out
    (tmp_path / "config.json").write_text(json.dumps({"model_type": CASES[case][0]} | SIZES | CASES[case][1]))
    assert_close(in_pieces(checkpoints.from_folder(tmp_path), TOKENS), expected)
    if case not in NOT_IN_GGUF:
        assert_close(in_pieces(from_gguf(converted(reference, tmp_path / "m.gguf")), TOKENS), expected)


def test_compiled_against_transformers(tmp_path):
    reference, expected = reference_of("gemma2")
    reference.save_pretrained(tmp_path)
    m = checkpoints.from_folder(tmp_path)

    @pir.jit
    def compiled(tokens, spans):
        return model.logits(m, model.forward(m, model.new_cache(m, 2, 20, np.float32), tokens, spans))

    found = compiled(np.concatenate([TOKENS[:3], TOKENS]), np.array([[1, 0, 3], [0, 0, 19], [0, 19, 1]]))
    assert_close(found, np.concatenate([expected[:3], expected]))


def test_the_text_part_of_a_gemma_3_that_sees(tmp_path):
    transformers = pytest.importorskip("transformers")
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 4, "patch_size": 2}
    config = transformers.Gemma3Config(text_config=SIZES | WINDOWED, vision_config=vision, mm_tokens_per_image=4)
    reference, expected = randomised(transformers.Gemma3ForConditionalGeneration(config))
    reference.save_pretrained(tmp_path)
    assert_close(in_pieces(checkpoints.from_folder(tmp_path), TOKENS), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "phi3"}, "the architecture 'phi3'"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "the rope scaling 'yarn'"),
        ({"partial_rotary_factor": 0.5}, "only a part of each head"),
        ({"hidden_act": "relu"}, "the activation 'relu'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised by awq"),
        ({"layer_types": ["linear_attention"] * 2}, "layers of the type 'linear_attention'"),
        ({"num_hidden_layers": 1}, "the tensor 'blk.1.attn_k.bias'"),
        ({"num_hidden_layers": 3}, "lacks the tensor 'blk.2.attn_k.weight'"),
    ],
)
def test_a_folder_that_is_not_covered_is_refused_by_name(settings, message, tmp_path):
    reference_of("llama")[0].save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | SIZES | settings))
    with pytest.raises(ValueError, match=message):
        checkpoints.from_folder(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"family": "qwen3moe"}, "the architecture 'qwen3moe'"),
        ({"more_tensors": {"blk.0.ffn_gate_inp.weight": np.zeros((2, 64), "f")}}, "'blk.0.ffn_gate_inp.weight'"),
        ({"rope_dimension_count": 8}, "only a part of each head"),
        ({"head_count": None}, "m.gguf does not give attention.head_count"),
        ({"block_count": 2**31}, "gives 2147483648 for block_count"),
    ],
)
def test_a_gguf_file_that_is_not_covered_is_refused_by_name(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        from_gguf(tiny_llama(tmp_path / "m.gguf", **changes))
