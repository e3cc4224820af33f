"""Exports of `transformers` models against eager PyTorch, at two input sizes. Set PIR_TEST_MODELS=1.

Each runs small with random weights, and then as published, which downloads it.
"""

import os

import pytest
from support import assert_matches
from torch_support import AUTO, array, torch

import pir

if os.environ.get("PIR_TEST_MODELS") != "1":
    pytest.skip("slow: set PIR_TEST_MODELS=1", allow_module_level=True)
transformers = pytest.importorskip("transformers")


def tokens(batch, length):
    return torch.randint(1, 50, (batch, length))


def text(config, batch, length):
    """The last row ends in padding."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, -2:] = 0
    return {"input_ids": tokens(batch, length), "attention_mask": mask}


def translation(config, batch, length):
    return text(config, batch, length) | {"decoder_input_ids": tokens(batch, length - 2)}


def image(config, batch, length):
    side = getattr(config, "image_size", 16 * length)
    return {"pixel_values": torch.randn(batch, 3, side, side)}


def speech(config, batch, length):
    features = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
    return {"input_features": features, "decoder_input_ids": tokens(batch, length)}


ENCODER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 32}
WHISPER = {"d_model": 24, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "max_source_positions": 10}
MODELS = {
    # The class, the published model, the inputs, and the settings that make it small.
    "resnet": (
        "ResNetForImageClassification",
        "microsoft/resnet-50",
        image,
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]},
    ),
    "vit": ("ViTForImageClassification", "google/vit-base-patch16-224", image, ENCODER | {"image_size": 32}),
    "bert": ("BertForMaskedLM", "google-bert/bert-base-uncased", text, ENCODER),
    "gpt2": ("GPT2LMHeadModel", "openai-community/gpt2", text, {"n_embd": 16, "n_layer": 2, "n_head": 2}),
    "t5": (
        "T5ForConditionalGeneration",
        "google-t5/t5-small",
        translation,
        {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 2},
    ),
    "whisper": ("WhisperForConditionalGeneration", "openai/whisper-tiny", speech, WHISPER),
    "smollm2": ("LlamaForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", text, ENCODER | {"num_key_value_heads": 2}),
}


def saved(model, inputs, path):
    example = inputs(model.config, 2, 7)
    shapes = {name: [AUTO] * x.dim() for name, x in example.items()}
    torch.export.save(torch.export.export(model, (), example, dynamic_shapes=shapes), path)
    return path


def assert_agrees_at_two_sizes(model, inputs, folder):
    for part in model.modules():
        if hasattr(part, "config"):
            part.config.use_cache = False  # an export cannot return a cache object
    program = pir.load(path := saved(model.eval(), inputs, folder / "model.pt2"))
    path.unlink()
    assert dict(model.named_parameters()).keys() <= program.weights.keys()
    exe = pir.compile(program, threads=1)
    for sizes in (1, 5), (3, 12):
        given = inputs(model.config, *sizes)
        with torch.no_grad():
            expected = model(**given)
        assert [port.name for port in program.outputs] == list(expected)
        assert_matches(exe.run({name: array(x) for name, x in given.items()}), [*map(array, expected.values())])


@pytest.mark.parametrize("name", MODELS)
def test_small(name, tmp_path):
    torch.manual_seed(0)
    cls, _, inputs, settings = MODELS[name]
    cls = getattr(transformers, cls)
    assert_agrees_at_two_sizes(cls(cls.config_class(**settings)), inputs, tmp_path)


@pytest.mark.parametrize("name", MODELS)
def test_published(name, tmp_path):
    torch.manual_seed(0)
    cls, published, inputs, _ = MODELS[name]
    try:
        model = getattr(transformers, cls).from_pretrained(published, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot download {published}: {error}")
    assert_agrees_at_two_sizes(model, inputs, tmp_path)
