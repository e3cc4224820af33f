"""Whole ONNX models: the corpus, Silero VAD, and, with PIR_TEST_MODELS=1, models from Hugging Face."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx_support import normal, session, silero, voice
from scipy.io import wavfile
from support import ROOT, assert_matches, checked, corpus_cases, corpus_data, to_host

import pir
from pir.cli import opt

EXAMPLE = ROOT / "examples" / "speech_segments.py"


@pytest.mark.parametrize("folder", corpus_cases("onnx"))
def test_corpus(folder, level, device):
    executable = checked(pir.load(folder / "model.onnx"), level, device)
    for index, (inputs, expected) in enumerate(corpus_data(folder)):
        for _ in range(20 if index == 0 else 2):
            assert_matches(executable.run(inputs), expected)
        assert executable.memory_stats().live_bytes == 0


@pytest.mark.parametrize("folder", corpus_cases("onnx"))
def test_corpus_as_text(folder, tmp_path):
    assert opt.main([str(folder / "model.onnx"), "-o", str(tmp_path / "model.pir")]) == 0
    program = pir.load(tmp_path / "model.pir")
    assert program.inputs == pir.load(folder / "model.onnx").inputs
    executable = checked(program, 0)
    for inputs, expected in corpus_data(folder):
        assert_matches(executable.run(inputs), expected)


def stream(executable, peer, rate, batch):
    """Each side gets its own state back, so that errors add up if they can."""
    size, sound = 576 * rate // 16000, voice(1.5, rate)
    ours = theirs = np.zeros((2, batch, 128), np.float32)
    for step in range(30):
        chunk = np.stack([sound[step * size + 99 * row :][:size] for row in range(batch)])
        inputs = {"input": chunk, "sr": np.array(rate)}
        probability, ours = to_host(executable.run(inputs | {"state": ours}))
        expected, theirs = peer.run(None, inputs | {"state": theirs})
        assert_matches([probability, ours], [expected, theirs])


def test_silero_streams_as_onnxruntime_does(level, device):
    executable, peer = checked(pir.load(silero()), level, device), session(silero())
    for rate, batch in ((16000, 1), (8000, 1), (16000, 3)):
        stream(executable, peer, rate, batch)


def test_silero_as_other_exporters_wrote_it():
    path = silero("silero_vad_16k_op15.onnx")
    stream(checked(pir.load(path), 0), session(path), 16000, 2)
    path = silero("silero_vad_16k_sequence.onnx")
    program = pir.load(path)
    inputs = {p.name: 0.1 * normal(*(n if isinstance(n, int) else 5 for n in p.shape)) for p in program.inputs}
    assert_matches(checked(program, 0).run(inputs), session(path).run(None, inputs))


STREAM = """
import os, sys, numpy as np, pir
model, state = pir.compile(pir.load(sys.argv[1])), np.zeros((2, 1, 128), np.float32)
chunks = np.random.default_rng(0).standard_normal((16, 1, 576), np.float32) * 0.1
for step in range(10_201):
    _, state = model.run({"input": chunks[step % 16], "state": state, "sr": 16000})
    if step in (200, 10_200):
        with open("/proc/self/statm") as file:
            print(int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE"), model.memory_stats().reserved_bytes)
"""


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="it reads the resident size from /proc")
def test_silero_does_not_grow_over_10000_chunks():
    output = subprocess.run([sys.executable, "-c", STREAM, silero()], capture_output=True, text=True, check=True)
    resident, reserved, resident_after, reserved_after = map(int, output.stdout.split())
    assert reserved_after == reserved
    assert resident_after - resident < 512 << 10  # 52 bytes a chunk


def run_example(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *map(str, arguments)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")


def test_the_example_finds_speech(tmp_path, monkeypatch, capsys):
    rate, quiet = 44100, np.zeros(44100, np.float32)
    sound = np.concatenate([quiet, voice(1, rate), quiet, quiet, voice(1.5, rate), quiet])
    wavfile.write(tmp_path / "talk.wav", rate, np.stack([(sound * 32767).astype(np.int16)] * 2, axis=1))
    run_example(monkeypatch, tmp_path / "talk.wav", "--model", silero())
    found = [[float(time) for time in line.split()] for line in capsys.readouterr().out.splitlines()]
    np.testing.assert_allclose(found, [[1, 2], [4, 5.5]], atol=0.2)


def test_the_example_explains_a_bad_file(tmp_path, monkeypatch):
    (tmp_path / "talk.wav").write_text("not a recording")
    with pytest.raises(SystemExit, match="cannot read .*talk.wav as a WAV file"):
        run_example(monkeypatch, tmp_path / "talk.wav", "--model", "unused.onnx")


def downloaded(repository, name, device):
    """The compiled model, and ONNX Runtime's session for it."""
    if os.environ.get("PIR_TEST_MODELS") != "1":
        pytest.skip("it downloads a model: set PIR_TEST_MODELS=1")
    path = pytest.importorskip("huggingface_hub").hf_hub_download(repository, name)
    return pir.compile(pir.load(path), device, check_leaks=True), session(path)


def test_minilm(device):
    executable, peer = downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", device)
    for shape in ((1, 9), (3, 70)):
        ids = np.random.default_rng(0).integers(1000, 30000, shape)
        mask = (np.arange(shape[1]) < shape[1] - 5 * np.arange(shape[0])[:, None]).astype(np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        assert_matches(executable.run(inputs), peer.run(None, inputs))


def whisper_features(batch):
    return np.sin(np.arange(3000, dtype=np.float32) / 40) * normal(batch, 80, 1) * 0.3 + 0.1 * normal(batch, 80, 3000)


def test_whisper_encoder(device):
    executable, peer = downloaded("Xenova/whisper-tiny", "onnx/encoder_model.onnx", device)
    for batch in (1, 2):
        inputs = {"input_features": whisper_features(batch)}
        outputs, expected = to_host(executable.run(inputs)), peer.run(None, inputs)
        # A few positions amplify float32 rounding: there, both runtimes are about 1e-3 from a float64 run.
        assert_matches(outputs, expected, atol=1e-2)
        assert all(np.isclose(x, y, 1e-3, 1e-4).mean() > 0.998 for x, y in zip(outputs, expected, strict=True))


def generate(run, ports, encoded, prompt):
    """Greedy decoding. The first step takes the branch without a cache, and all others the one with it."""
    past = [port.name for port in ports if port.name.startswith("past_key_values")]
    inputs = dict.fromkeys(past, np.zeros((len(prompt), 6, 0, 64), np.float32))
    inputs |= {"input_ids": prompt, "encoder_hidden_states": encoded}
    for step in range(32):
        logits, *present = run(inputs | {"use_cache_branch": np.array([step > 0])})
        inputs |= {name: x for name, x in zip(past, present, strict=False) if step == 0 or ".decoder." in name}
        inputs["input_ids"] = logits[:, -1:].argmax(-1)
        yield inputs["input_ids"], logits


def test_whisper_decoder_generates_32_tokens(device):
    executable, peer = downloaded("Xenova/whisper-tiny", "onnx/decoder_model_merged.onnx", device)
    encoder = session(sys.modules["huggingface_hub"].hf_hub_download("Xenova/whisper-tiny", "onnx/encoder_model.onnx"))
    for prompt in (np.array([[50258]]), np.array([[50258, 50259, 50359, 50363]] * 2)):
        (encoded,) = encoder.run(["last_hidden_state"], {"input_features": whisper_features(len(prompt))})
        ours = generate(lambda inputs: to_host(executable.run(inputs)), executable.inputs, encoded, prompt)
        theirs = generate(lambda inputs: peer.run(None, inputs), executable.inputs, encoded, prompt)
        assert_matches(list(ours), list(theirs), atol=1e-3)


def test_piper(device):
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    executable, peer = downloaded("rhasspy/piper-voices", name, device)
    for count in (9, 30):
        ids = np.random.default_rng(count).integers(14, 60, (1, count))
        inputs = {"input": ids, "input_lengths": np.array([count]), "scales": np.float32([0, 1, 0])}  # no noise
        assert_matches(executable.run(inputs), peer.run(None, inputs), atol=1e-3)
    noisy = inputs | {"scales": np.float32([0.667, 1, 0])}
    (first,), (second,) = to_host([executable.run(noisy), executable.run(noisy)])
    assert first.shape == second.shape and abs(first - second).max() > 0.01
