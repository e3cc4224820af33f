"""Trains a small classifier that has a data-dependent loop and branch.

The task: say whether a sequence of digits holds two equal digits side by side. A sequence ends at its first 0, so the
number of trips depends on the data, and each trip takes one of two cells: one for odd digits and one for even ones.
Guessing gets about 50% right. With the default settings, the model gets at least 95% of unseen sequences right.

    python examples/train_adaptive.py [--steps N] [--weights FILE.safetensors]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from tqdm import trange

import pir

DIGITS, LONGEST, WIDTH = 4, 8, 32


def initial_weights(rng: np.random.Generator) -> dict[str, np.ndarray]:
    def normal(*shape: int, scale: float) -> np.ndarray:
        return (scale * rng.standard_normal(shape)).astype(np.float32)

    cells = {name: normal(WIDTH, WIDTH, scale=0.7 / WIDTH**0.5) for name in ("odd", "even")}
    return cells | {"digits": normal(DIGITS + 1, WIDTH, scale=1), "head": normal(WIDTH, 2, scale=0.1)}


def model(weights: dict[str, np.ndarray]) -> pir.Program:
    """Gives the mean loss of a batch, and the share of it that is classified rightly."""
    b = pir.Builder()
    sequences = b.input("sequences", np.int64, ["batch", LONGEST + 1])
    labels = b.input("labels", np.int64, ["batch"])
    w = {name: b.weight(name, array) for name, array in weights.items()}

    def logits_of(digits: pir.Value) -> pir.Value:
        def read(i: pir.Value, h: pir.Value, seen: pir.Value) -> tuple[pir.Value, ...]:
            mixed = b.if_(digits[i] % 2 == 1, lambda: h @ w["odd"], lambda: h @ w["even"])
            h = b.tanh(mixed + w["digits"][digits[i]])
            return i + 1, h, b.maximum(seen, h)

        _, _, seen = b.while_(lambda i, *_: digits[i] != 0, read, (0, b.zeros([WIDTH]), b.full([WIDTH], -1.0)))
        return seen @ w["head"]

    def classify(n: pir.Value, rows: pir.Value) -> tuple[pir.Value, pir.Value]:
        return n + 1, b.append(rows, logits_of(sequences[n]))

    count = b.dim(labels, 0)
    logits = b.array_stack(b.while_(lambda n, _: n < count, classify, (0, b.array(np.float32)))[1])
    loss = -b.log_softmax(logits)[b.arange(count), labels].mean()
    return b.build(loss=loss, accuracy=(logits.argmax(1) == labels).mean())


def batch(rng: np.random.Generator, count: int) -> dict[str, np.ndarray]:
    """About half of the sequences have one digit made the same as the one before it."""
    sequences = rng.integers(1, DIGITS, (count, LONGEST + 1)).cumsum(1) % DIGITS + 1
    lengths, labels = rng.integers(2, LONGEST + 1, count), rng.integers(2, size=count)
    rows = np.flatnonzero(labels)
    at = rng.integers(1, lengths[rows])
    sequences[rows, at] = sequences[rows, at - 1]
    sequences[np.arange(LONGEST + 1) >= lengths[:, None]] = 0
    return {"sequences": sequences, "labels": labels}


def train(steps: int, path: Path) -> float:
    """Trains with Adam, saves the weights to `path`, and gives the accuracy of a new executable that loads them."""
    rng = np.random.default_rng(0)
    weights = initial_weights(rng)
    program = model(weights)
    trainer = pir.compile(pir.value_and_grad(program, wrt=list(weights), other_outputs=True))
    mean, square = ({name: np.zeros_like(w) for name, w in weights.items()} for _ in range(2))
    with trange(1, steps + 1, unit="step") as progress:
        for step in progress:
            loss, *gradients, accuracy = trainer.run(batch(rng, 32))
            for name, gradient in zip(weights, gradients, strict=True):
                mean[name] += 0.1 * (gradient - mean[name])
                square[name] += 0.01 * (gradient**2 - square[name])
                scale = np.sqrt(square[name] / (1 - 0.99**step)) + 1e-8
                trainer.weights[name] = trainer.weights[name] - 0.01 * mean[name] / (1 - 0.9**step) / scale
            progress.set_postfix(loss=f"{loss:.3f}", accuracy=f"{accuracy:.0%}", refresh=False)
    trainer.weights.save(path)

    classifier = pir.compile(program)
    classifier.weights.load(path)
    return float(classifier.run(batch(rng, 1000))[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=300, help="default: 300")
    parser.add_argument("--weights", type=Path, help="where to keep the trained weights (default: nowhere)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        accuracy = train(arguments.steps, arguments.weights or Path(folder, "weights.safetensors"))
    print(f"accuracy on 1,000 unseen sequences: {accuracy:.1%}")
