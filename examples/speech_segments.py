"""Finds the stretches of speech in a WAV file with Silero VAD, which streams through it 32 ms at a time.

pip install --no-deps silero-vad
python speech_segments.py recording.wav
"""

from __future__ import annotations

import argparse
import importlib.util
import struct
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from scipy.io import wavfile
from scipy.signal import resample_poly

import pir

RATE = 16000
CHUNK, CONTEXT = 512, 64
"""The model takes 512 new samples, after the last 64 of the chunk before."""


def find_model() -> Path | None:
    """The model in the silero-vad wheel. Importing that package would need PyTorch, so it is only located."""
    spec = importlib.util.find_spec("silero_vad")
    return Path(spec.origin).parent / "data" / "silero_vad.onnx" if spec and spec.origin else None


def read_audio(path: Path) -> np.ndarray:
    """The file as one channel of float32 samples at 16 kHz."""
    rate, stored = wavfile.read(path)
    samples = stored.astype(np.float32)
    if stored.dtype.kind != "f":
        full_scale = 2 ** (8 * stored.itemsize - 1)
        samples = samples / full_scale - (stored.dtype.kind == "u")
    samples = samples.mean(axis=1) if samples.ndim > 1 else samples
    return samples if rate == RATE or not len(samples) else resample_poly(samples, RATE, rate).astype(np.float32)


def speech_probabilities(model: pir.Executable, samples: np.ndarray) -> Iterator[float]:
    """One probability for each chunk. The model's state is fed back from chunk to chunk."""
    padded = np.pad(samples, (CONTEXT, -len(samples) % CHUNK))
    state = np.zeros((2, 1, 128), np.float32)
    for start in range(0, len(samples), CHUNK):
        window = padded[None, start : start + CONTEXT + CHUNK]
        probability, state = model.run({"input": window, "state": state, "sr": RATE})
        yield probability.item()


def segments(
    probabilities: Iterable[float], threshold: float = 0.5, shortest: float = 0.25, pause: float = 0.1
) -> list[tuple[float, float]]:
    """The start and end, in seconds, of each stretch of speech. A gap shorter than `pause` does not end one."""
    step, found, speaking = CHUNK / RATE, list[tuple[float, float]](), False
    for index, probability in enumerate(probabilities):
        speaking = probability >= (0.7 * threshold if speaking else threshold)  # once begun, speech ends less easily
        if speaking:
            start = found.pop()[0] if found and index * step - found[-1][1] < pause else index * step
            found.append((start, (index + 1) * step))
    return [(start, end) for start, end in found if end - start >= shortest]


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the start and end of each stretch of speech, in seconds.")
    parser.add_argument("wav", type=Path)
    parser.add_argument("--model", type=Path, default=find_model(), help="default: the one in the silero-vad wheel")
    parser.add_argument("--threshold", type=float, default=0.5, help="the probability at which speech begins")
    arguments = parser.parse_args()
    if arguments.model is None:
        parser.error("no model: give --model, or run 'pip install --no-deps silero-vad'")
    try:
        samples = read_audio(arguments.wav)
    except (OSError, ValueError, EOFError, struct.error) as error:
        sys.exit(f"cannot read {arguments.wav} as a WAV file: {error}")
    try:
        model = pir.compile(pir.load(arguments.model))
        for start, end in segments(speech_probabilities(model, samples), arguments.threshold):
            print(f"{start:.2f} {min(end, len(samples) / RATE):.2f}")
    except pir.PirError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
