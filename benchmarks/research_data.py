"""The sizes and the seeded data of the research programs."""

import argparse
from pathlib import Path

import numpy as np

_random = np.random.default_rng(0)

# A neural ODE, solved by the Dormand-Prince method
FIELD = {"w1": _random.normal(0, 0.5, (2, 32)), "b1": np.zeros(32), "w2": _random.normal(0, 0.3, (32, 2))}
STARTS = _random.normal(0, 1, (16, 2))
TARGETS = STARTS @ np.array([[np.cos(2), np.sin(2)], [-np.sin(2), np.cos(2)]]) * 0.7
STAGES = [
    [1 / 5],
    [3 / 40, 9 / 40],
    [44 / 45, -56 / 15, 32 / 9],
    [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
    [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
    [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84],
]
ERRORS = [71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40]
END_TIME, TOLERANCE = 3.0, 1e-7

# Bayesian logistic regression, sampled by Hamiltonian Monte Carlo
FEATURES = _random.normal(size=(200, 10))
LABELS = (FEATURES @ _random.normal(size=10) + _random.logistic(size=200) > 0).astype(float)
DRAWS, LEAPS = 2000, 10

# L-BFGS on the Rosenbrock function
HISTORY, GUESS = 10, np.zeros(50)

# A Gaussian process, and a Kalman filter
POINTS = np.sort(_random.uniform(0, 10, 500))
HEIGHTS = np.sin(POINTS) + 0.1 * _random.normal(size=500)
THETA = np.array([0.0, 0.0, -2.0])
TRANSITION = np.eye(6) * 0.7 + 0.05 * _random.normal(size=(6, 6))
SENSOR, OBSERVATIONS = _random.normal(size=(3, 6)), _random.normal(size=(1000, 3))

# Beam search over a recurrent network. Word 0 ends a beam.
WORDS, HIDDEN, BEAMS, LENGTH = 8000, 64, 4, 50
EMBEDDING = _random.normal(0, 1, (WORDS, HIDDEN)).astype(np.float32)
RECURRENT = _random.normal(0, 0.15, (HIDDEN, HIDDEN)).astype(np.float32)
READOUT = _random.normal(0, 0.5, (HIDDEN, WORDS)).astype(np.float32)
FIRST_SCORES, ONLY_END = (np.array([0] + [-1e9] * (n - 1), np.float32) for n in (BEAMS, WORDS))

# A small transformer, trained by Adam on the bytes of a module of Python's library
BATCH, CONTEXT, WIDTH, HEADS, LAYERS, BYTES, STEPS = 8, 64, 64, 4, 2, 128, 20
_shapes = {"embed": (BYTES, WIDTH), "position": (CONTEXT, WIDTH), "head": (WIDTH, BYTES)}
for _n in range(LAYERS):
    _shapes |= {f"qkv{_n}": (WIDTH, 3 * WIDTH), f"out{_n}": (WIDTH, WIDTH)}
    _shapes |= {f"up{_n}": (WIDTH, 4 * WIDTH), f"down{_n}": (4 * WIDTH, WIDTH)}
TRANSFORMER = {name: _random.normal(0, 0.05, shape).astype(np.float32) for name, shape in _shapes.items()}
_text = np.frombuffer(Path(argparse.__file__).read_bytes(), np.uint8).astype(np.int64) % BYTES
BATCHES = _text[_random.integers(0, len(_text) - CONTEXT - 1, (STEPS, BATCH, 1)) + np.arange(CONTEXT + 1)]
MASK = np.triu(np.full((CONTEXT, CONTEXT), -1e9, np.float32), 1)
