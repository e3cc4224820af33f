"""The examples that generate text: on a tiny decoder, and with PIR_TEST_MODELS=1 on Whisper."""

import importlib
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from library_support import needs_cc, output_of
from memory_support import counting_pool
from support import ROOT, assert_matches, is_all_native

import pir
from pir.api import build
from pir.executor.options import Options
from pir.executor.runtime.cpu.native import runtime

onnx = pytest.importorskip("onnx")
tokenizers = pytest.importorskip("tokenizers")
from onnx_support import model, normal, session  # noqa: E402

WORDS, WIDTH, HEAD = 600, 64, 32
DECODER = """decoder (int64[B, S] input_ids, int64[B, T] attention_mask,
                      float[B, 1, P, size] "past_key_values.0.key", float[B, 1, P, size] "past_key_values.0.value")
    => (float[B, S, 600] logits, float[B, 1, T, size] "present.0.value", float[B, 1, T, size] "present.0.key") {
  one = Constant <value = int64[1] {1}> ()
  second = Constant <value = int64 {1}> ()
  lengths = ReduceSum <keepdims = 0> (attention_mask, one)
  lasts = Sub(lengths, one)
  last = Cast <to = 6> (lasts)
  shape = Shape(attention_mask)
  length = Gather(shape, second)
  total = Cast <to = 6> (length)
  x = Gather(embedding, input_ids)
  qkv = MatMul(x, mix)
  seen, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1, do_rotary = 1>
      (qkv, "", "", "past_key_values.0.key", "past_key_values.0.value", last, total, cos, sin)
  logits = MatMul(seen, head)
}"""
"""In the manner of ONNX Runtime GenAI's exports, but with the outputs in another order than the inputs."""
ANGLES = np.arange(2100, dtype="f4")[:, None] * 0.5 ** np.arange(HEAD // 2, dtype="f4")
WEIGHTS = {
    "embedding": normal(WORDS, WIDTH),
    "mix": normal(WIDTH, 4 * HEAD) / 4,
    "head": normal(WIDTH, WORDS, seed=1) / 4,
    "cos": np.cos(ANGLES),
    "sin": np.sin(ANGLES),
}
PROMPT = [5, 17, 300]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")


@pytest.fixture
def generate():
    return importlib.import_module("generate")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    onnx.save(model(DECODER, **WEIGHTS), folder / "model.onnx")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(WORDS)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(folder / "tokenizer.json"))
    config = {"model": {"eos_token_id": greedy(folder, 7)[-1], "decoder": {"head_size": HEAD}}}
    (folder / "genai_config.json").write_text(json.dumps(config))
    return folder


def greedy(folder, count):
    """The tokens after `PROMPT`, by ONNX Runtime, which is given the whole text each time."""
    peer, ids = session(str(folder / "model.onnx")), list(PROMPT)
    empty = {f"past_key_values.0.{kind}": np.zeros((1, 1, 0, HEAD), "f4") for kind in ("key", "value")}
    for _ in range(count):
        logits = peer.run(
            None, {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), "i8"), **empty}
        )[0]
        ids.append(int(logits[0, -1].argmax()))
    return ids[len(PROMPT) :]


def test_the_example_prints_onnx_runtimes_tokens_up_to_the_end(generate, folder, tmp_path, monkeypatch, capsys):
    *_, end = tokens = greedy(folder, 7)
    expected = " ".join(f"w{i}" for i in [*PROMPT, *tokens[: tokens.index(end)]]) + "\n"
    options = ["--temperature", "0", "--threads", "1", "--compiled", str(tmp_path / "loop.pirc")]
    for home in (folder, tmp_path):  # the second time, there is only the compiled file and the tokenizer
        monkeypatch.setattr(sys, "argv", ["generate.py", "w5 w17 w300", str(home), *options])
        generate.main()
        assert capsys.readouterr().out == expected and len(expected.split()) > len(PROMPT) + 2
        shutil.copy(folder / "tokenizer.json", tmp_path)


@needs_cc
def test_the_example_in_c_prints_the_same_tokens(folder, tmp_path):
    *_, end = tokens = greedy(folder, 7)
    examples = ROOT / "examples" / "library"
    prompt = output_of(sys.executable, examples / "prepare.py", "w5 w17 w300", folder, cwd=tmp_path).split()
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-I.", "-L.", "-lgenerate", "-Wl,-rpath,$ORIGIN"]
    output_of("cc", examples / "generate.c", *flags, cwd=tmp_path)
    printed = output_of(tmp_path / "a.out", tmp_path / "vocabulary.bin", 20, 0, *prompt)
    assert printed == "".join(f"w{i}" for i in tokens[: tokens.index(end)]) + "\n"


def test_sampling_gives_what_the_plain_function_gives(generate, folder):
    function = generate.generator(pir.load(folder / "model.onnx"), [], {"head_size": HEAD})
    drawn = []
    for temperature, k, seed in [(1.0, 40, 0), (1.0, 40, 1), (2.0, 10**6, 0), (2.0, 1, 0)]:
        drawn.append([*map(int, function(np.array([PROMPT]), 8, temperature, k, seed))])
        assert drawn[-1] == [*function.__wrapped__(np.array([PROMPT]), 8, temperature, k, seed)]
    assert len({*map(tuple, drawn)}) == 4 and drawn[-1] == greedy(folder, 8)


def test_the_loop_is_native_holds_its_weights_once_and_does_not_copy_its_cache(generate, folder, tmp_path, monkeypatch):
    program = generate.generation_program(folder / "model.onnx", {"head_size": HEAD}, [])
    exe, nbytes = pir.compile(program, threads=1), sum(x.nbytes for x in WEIGHTS.values())
    exe.save(tmp_path / "loop.pirc")
    assert is_all_native(exe) and len(exe._compiled.artifact.body.instructions) == 2
    assert nbytes <= exe.memory_stats().weight_bytes < 1.1 * nbytes
    code = sum(
        map(len, exe._compiled.artifact.code.objects + exe._compiled.artifact.code.routines + runtime().object_files)
    )
    assert (tmp_path / "loop.pirc").stat().st_size - code < 1.2 * nbytes

    sizes = []

    def caches_allocated(inplace):
        exe = build(program, Options(threads=1, inplace=inplace, pool=counting_pool(sizes)))
        sizes.clear()
        inputs = {"ids": [PROMPT], "count": 2000, "temperature": 1.0, "k": 5, "seed": 0}
        assert len([*exe.stream(inputs)]) == 2000
        return sum(sizes) / (2000 * 2 * HEAD * 4)

    assert caches_allocated(inplace=True) < 10 and caches_allocated(inplace=False) > 20


def test_the_spectrogram_is_that_of_a_fourier_transform():
    transcribe, samples = importlib.import_module("transcribe"), normal(8000) * np.linspace(0, 1, 8000, dtype="f4")
    filters = transcribe.mel_filters(80)
    assert np.allclose(filters.sum(0)[60:] * 40, 1, atol=0.05) and (np.diff(filters.argmax(0)) >= 0).all()
    frame = np.abs(np.fft.rfft(samples[30 * 160 - 200 :][:400] * np.sin(np.pi * np.arange(400) / 400) ** 2)) ** 2
    found = transcribe.log_mel(samples, transcribe.fourier_basis(), filters)
    assert_matches(found[0, :, 30], (np.log10(frame @ filters) / 4 + 1).astype("f4"))
    assert found.shape == (1, 80, 3000) and found.min() == pytest.approx(found.max() - 2)


@pytest.mark.skipif(not os.environ.get("PIR_TEST_MODELS"), reason="slow: set PIR_TEST_MODELS=1")
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng, to speak")
def test_whisper_says_what_transformers_says(tmp_path):
    hub, transformers = pytest.importorskip("huggingface_hub"), pytest.importorskip("transformers")
    files = ["onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx", "config.json", "generation_config.json"]
    for name in [*files, "tokenizer.json"]:
        hub.hf_hub_download("Xenova/whisper-tiny", name, local_dir=tmp_path)
    subprocess.run(
        ["espeak-ng", "-s", "140", "-w", wav := tmp_path / "a.wav", "The quick brown fox is here."], check=True
    )
    command = [sys.executable, ROOT / "examples" / "transcribe.py", wav, tmp_path, "--threads", "1"]
    ours = subprocess.run(command, capture_output=True, text=True)
    samples = importlib.import_module("transcribe").read_audio(wav)
    features = transformers.WhisperFeatureExtractor()(samples, sampling_rate=16000, return_tensors="pt").input_features
    tokens = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").generate(features)
    expected = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).decode(tokens[0].tolist())
    assert (ours.stdout, ours.stderr) == (expected + "\n", "") and "quick" in expected
