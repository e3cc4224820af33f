"""Times products with encoded weights: each type, at the numbers of rows of decoding, of a batch and of a prompt.

    python benchmarks/encoded_products.py [--types q8_0 q4_k] [--rows 1 8 128] [--threads 2] [--exact]

A run goes through a chain of layers whose weights are too large for the caches, as those of a language model are. The
table has the gigabytes of weights that it reads in a second, and the billions of multiply-adds.
"""

from __future__ import annotations

import argparse
import math
import time

import numpy as np

import pir
from pir.dialects.encoded import EncodedMatMulOp
from pir.weights.encoded import EncodedArray
from pir.weights.encodings import ENCODINGS


def layers_of(name: str, width: int, hidden: int, nbytes: int) -> list[EncodedArray]:
    """Pairs that widen and narrow. Each has its rows in another order, since equal weights would be held once."""
    rng = np.random.default_rng(0)
    shapes = (hidden, width), (width, hidden)
    pair = [pir.quantise(rng.normal(0, shape[1] ** -0.5, shape).astype(np.float32), name) for shape in shapes]
    count = math.ceil(nbytes / sum(w.nbytes for w in pair))
    return [w.take_rows(rng.permutation(len(w))) for _ in range(count) for w in pair]


def chain(layers: list[EncodedArray], exact: bool) -> pir.Program:
    b = pir.Builder()
    x = b.input("x", "float32", [None, layers[0].shape[1]])
    for number, w in enumerate(layers):
        x = b.emit(EncodedMatMulOp, x, b.weight(f"w{number}", w.blocks), encoding=w.encoding.name, exact=exact)
    return b.build(x)


def least_seconds(exe: pir.Executable, x: np.ndarray, seconds: float) -> float:
    times, end = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        exe.run({"x": x})
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--types", nargs="+", choices=ENCODINGS, default=list(ENCODINGS))
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 8, 128])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--exact", action="store_true", help="do not round the activations")
    parser.add_argument("--shape", nargs=2, type=int, default=[1024, 2560], metavar=("WIDTH", "HIDDEN"))
    parser.add_argument("--mebibytes", type=float, default=96, help="the size of all the weights")
    parser.add_argument("--seconds", type=float, default=0.5, help="how long each figure is repeated")
    options = parser.parse_args()

    print("| Type |", *(f"{rows} x: GB/s | G multiply-adds/s |" for rows in options.rows))
    print("|---|" + "--:|" * 2 * len(options.rows))
    for name in options.types:
        layers = layers_of(name, *options.shape, int(options.mebibytes * 2**20))
        nbytes, weights = sum(w.nbytes for w in layers), sum(w.size for w in layers)
        exe, cells = pir.compile(chain(layers, options.exact), threads=options.threads), []
        for rows in options.rows:
            x = np.random.default_rng(1).normal(size=(rows, options.shape[0])).astype(np.float32)
            rate = 1e-9 / least_seconds(exe, x, options.seconds)
            cells.append(f"{nbytes * rate:.1f} | {rows * weights * rate:.1f} |")
        print(f"| {name} |", *cells, flush=True)


if __name__ == "__main__":
    main()
