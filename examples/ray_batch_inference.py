"""Batch inference on Ray: compile once, send the executable to each worker, and stream batches through them.

    python examples/ray_batch_inference.py [--workers 2] [--address auto]

An executable pickles as its program, its weights and its options, and compiles again where it is unpickled. So each
worker is an actor, which pays for that once.
"""

import argparse
from pathlib import Path

import numpy as np
import ray
from ray.util import ActorPool

import pir


@ray.remote(num_cpus=1)
class Worker:
    def __init__(self, exe: pir.Executable) -> None:
        self.exe = exe

    def infer(self, batch: np.ndarray) -> np.ndarray:
        roots, _ = self.exe.run({"x": batch}, timeout=60)  # a read-only view of Ray's object store: no copy is made
        return roots

    def live_bytes(self) -> int:
        return self.exe.memory_stats().live_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description="Square roots of many batches, on Ray.")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--batches", type=int, default=16)
    parser.add_argument("--address", default="local", help="a cluster's address; by default, Ray starts locally")
    args = parser.parse_args()
    ray.init(
        args.address, **({"num_cpus": args.workers, "include_dashboard": False} if args.address == "local" else {})
    )

    # One thread each: Ray already gives every worker a core.
    exe = ray.put(pir.compile(pir.load(Path(__file__).with_name("newton.pir")), threads=1))
    workers = [Worker.remote(exe) for _ in range(args.workers)]
    rng = np.random.default_rng(0)
    batches = [rng.uniform(1, 100, rng.integers(1_000, 100_000)).astype(np.float32) for _ in range(args.batches)]
    results = ActorPool(workers).map(lambda worker, batch: worker.infer.remote(batch), batches)

    error = max(np.abs(roots - np.sqrt(batch)).max() for batch, roots in zip(batches, results, strict=True))
    live = sum(ray.get([worker.live_bytes.remote() for worker in workers]))
    print(f"{len(batches)} batches, largest error {error:.1e}, {live} live bytes")
    ray.shutdown()


if __name__ == "__main__":
    main()
