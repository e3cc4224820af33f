"""Transcribes a WAV file with Whisper. The spectrogram, the encoder and the decoder's loop are one program.

pip install tokenizers huggingface_hub
hf download Xenova/whisper-tiny --include "*.json" --include "onnx/*r_model*.onnx" --local-dir whisper-tiny
python transcribe.py recording.wav whisper-tiny

The audio is cut every 30 seconds, so a word that lies across a cut may be lost.
"""

from __future__ import annotations

import argparse
import json
import struct
import sys
from pathlib import Path
from typing import Any

import numpy as np
from generate import pieces, read_tokenizer
from speech_segments import RATE, read_audio

import pir

WINDOW, HOP, FRAMES = 400, 160, 3000
CHUNK = HOP * FRAMES


def fourier_basis() -> np.ndarray:
    """The cosines and then the sines of a real Fourier transform, under a Hann window."""
    angles = 2 * np.pi / WINDOW * np.outer(np.arange(WINDOW), np.arange(WINDOW // 2 + 1))
    return (np.hanning(WINDOW + 1)[:-1, None] * np.hstack([np.cos(angles), np.sin(angles)])).astype(np.float32)


def mel_filters(count: int) -> np.ndarray:
    """Triangles of equal area, evenly spaced on Slaney's scale, which is linear up to 1 kHz and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, count + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
    hertz, (low, middle, high) = np.fft.rfftfreq(WINDOW, 1 / RATE)[:, None], (edges[:-2], edges[1:-1], edges[2:])
    triangles = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle)).clip(0)
    return (triangles * 2 / (high - low)).astype(np.float32)


def log_mel(samples, basis, filters):
    """The encoder's input for up to 30 seconds: [1, mels, frames]."""
    padded = np.pad(np.pad(samples, (0, CHUNK - len(samples))), WINDOW // 2, mode="reflect")
    frames = padded.reshape(-1, HOP // 2)[2 * np.arange(FRAMES)[:, None] + np.arange(5)]  # a window is five half hops
    parts = frames.reshape(FRAMES, WINDOW) @ basis
    power = parts[:, : len(filters)] ** 2 + parts[:, len(filters) :] ** 2
    logs = np.log10(np.maximum(power @ filters, 1e-10))
    return ((np.maximum(logs, logs.max() - 8) + 4) / 4).T[None]


def transcriber(encoder: pir.Program, decoder: pir.Program, config: dict[str, Any]) -> Any:
    """The jit function that yields the tokens of 16 kHz samples. A `language` token of -1 lets the model choose."""
    ports, outputs = {port.name: port for port in decoder.inputs}, [port.name for port in decoder.outputs]
    own, crossed = ([name for name in ports if f".{side}." in name] for side in ("decoder", "encoder"))
    _, heads, _, size = ports[own[0]].shape
    basis, filters = fourier_basis(), mel_filters(config["num_mel_bins"])
    start, end, longest = config["decoder_start_token_id"], config["eos_token_id"], config["max_target_positions"]
    languages = np.array([*config.get("lang_to_id", {}).values()], np.int64)
    task = [config["task_to_id"]["transcribe"]] if len(languages) else []
    plain = np.array([*task, config["no_timestamps_token_id"]])
    banned = np.arange(config["vocab_size"]) > end  # the special tokens and the timestamps
    banned[config.get("suppress_tokens") or []] = True
    banned_first = banned.copy()
    banned_first[config.get("begin_suppress_tokens") or []] = True

    def decode(ids, audio, cache, cached):
        given = {"input_ids": ids, "encoder_hidden_states": audio, "use_cache_branch": np.array([cached])}
        results = dict(zip(outputs, decoder(**given, **cache), strict=True))
        fresh = own if cached else own + crossed  # the keys and values of the audio are computed once
        present = {name: results[name.replace("past_key_values", "present")] for name in fresh}
        return results["logits"][0, -1], {**cache, **present}

    @pir.jit
    def transcribe(samples, language):
        for first in range(0, len(samples), CHUNK):
            audio = encoder(input_features=log_mel(samples[first : first + CHUNK], basis, filters))[0]
            empty = {name: np.zeros((1, heads, 0, size), np.float32) for name in own + crossed}
            prompt = [np.array([start]), plain]
            if len(languages):
                if language < 0:
                    logits, _ = decode(np.array([[start]]), audio, empty, False)
                    language = int(languages[logits[languages].argmax()])
                prompt.insert(1, np.array([language]))
            ids = np.concatenate(prompt)
            logits, cache = decode(ids[None], audio, empty, False)
            token = np.where(banned_first, -np.inf, logits).argmax()
            for _ in range(longest - len(ids)):
                if token == end:
                    break
                yield token
                logits, cache = decode(token.reshape(1, 1), audio, cache, True)
                token = np.where(banned, -np.inf, logits).argmax()

    return transcribe


def main() -> None:
    parser = argparse.ArgumentParser(description="Print what is said in a WAV file, as it is recognised.")
    parser.add_argument("wav", type=Path)
    parser.add_argument("folder", type=Path, help="a Whisper model, as Optimum exports it to ONNX")
    parser.add_argument("--language", help="a code such as en; by default the model chooses")
    parser.add_argument("--quantized", action="store_true", help="use the folder's 8-bit decoder")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    try:
        samples = read_audio(args.wav)
    except (OSError, ValueError, EOFError, struct.error) as error:
        sys.exit(f"cannot read {args.wav} as a WAV file: {error}")
    try:
        config = json.loads((args.folder / "config.json").read_bytes())
        config |= json.loads((args.folder / "generation_config.json").read_bytes())
        tokenizer = read_tokenizer(args.folder)
    except Exception as error:  # tokenizers raises no narrower class
        sys.exit(f"cannot read the configuration and the tokenizer in {args.folder}: {error}")
    language = config.get("lang_to_id", {"<|en|>": -1}).get(f"<|{args.language}|>") if args.language else -1
    if language is None:
        parser.error(f"the model does not know the language {args.language!r}")
    home = args.folder / "onnx" if (args.folder / "onnx").is_dir() else args.folder
    try:
        # The hub's 8-bit encoder gives the wrong text, in ONNX Runtime too, so that one stays in floats.
        encoder = pir.load(home / "encoder_model.onnx")
        decoder = pir.load(home / f"decoder_model_merged{'_quantized' if args.quantized else ''}.onnx")
        exe = pir.compile(transcriber(encoder, decoder, config).program(samples, language), threads=args.threads)
        for text in pieces(tokenizer, [], exe.stream({"samples": samples, "language": language})):
            print(text, end="", flush=True)
        print()
    except pir.PirError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
