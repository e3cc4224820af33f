"""k-means with the builder: a loop that runs until no point changes its cluster, for any number of points."""

import numpy as np

import pir


def kmeans() -> pir.Program:
    b = pir.Builder()
    points = b.input("points", "float32", ["n", "d"])
    start = b.input("start", "float32", ["k", "d"])

    def nearest(centres: pir.Value) -> pir.Value:
        return ((points[:, None] - centres) ** 2).sum(-1).argmin(1)

    def step(centres: pir.Value, labels: pir.Value, _: pir.Value) -> tuple[pir.Value, ...]:
        members = (b.arange(b.dim(start, 0))[:, None] == labels).astype("float32")
        counts = members.sum(1, keepdims=True)
        centres = b.where(counts > 0, members @ points / counts, centres)
        relabelled = nearest(centres)
        return centres, relabelled, (relabelled != labels).any()

    centres, labels, _ = b.while_(lambda centres, labels, moved: moved, step, (start, nearest(start), True))
    return b.build(centres=centres, labels=labels)


def main() -> None:
    rng = np.random.default_rng(0)
    truth = np.float32([[0, 0], [6, 0], [0, 6]])
    points = np.concatenate([centre + rng.standard_normal((2000, 2), np.float32) for centre in truth])
    exe = pir.compile(kmeans())
    centres, labels = exe.run({"points": points, "start": [[1, 1], [2, 1], [1, 2]]})
    print("centres:", centres.round().astype(int).tolist(), "sizes:", np.bincount(labels).tolist())
    print(exe.memory_stats())


if __name__ == "__main__":
    main()
