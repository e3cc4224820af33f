"""The CPU time of loading and compiling a program of many ops, stage by stage.

    python benchmarks/large_program.py [--ops 10000] [--repeat 3]

It uses only the public interface, so it runs against any release.
"""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BLOCK = """\
  %a{i} = pir.matmul %x{i}, %w
  %b{i} = pir.add %a{i}, %x{i}
  %c{i} = pir.tanh %b{i}
  %d{i} = pir.mul %c{i}, 0.5
  %e{i} = pir.transpose %d{i} {{perm = [1, 0]}}
  %f{i} = pir.reduce_max %e{i} {{axes = [1], keepdims = true}}
  %g{i} = pir.sub %e{i}, %f{i}
  %h{i} = pir.relu %g{i}
  %x{next} = pir.add %h{i}, %d{i}
"""
BLOCK_OPS = 10


def program_text(ops: int) -> str:
    blocks = ops // BLOCK_OPS
    body = "".join(BLOCK.format(i=i, next=i + 1) for i in range(blocks))
    return f"pir.program version 1 (%x0: tensor<8x8xf32>, %w: tensor<8x8xf32>) {{\n{body}  pir.return %x{blocks}\n}}\n"


def measure(path: str, ops: int) -> dict[str, float]:
    seconds: dict[str, float] = {}

    def timed(stage, work):
        start = time.process_time()
        result = work()
        seconds[stage] = time.process_time() - start
        return result

    def imported():
        from pir import Builder, compile, load

        return Builder, compile, load

    def built():
        b = Builder()
        x, w = b.input("x", "float32", [8, 8]), b.input("w", "float32", [8, 8])
        for _ in range(ops // 4):
            x = b.tanh(x @ w + x) * 0.5
        return b.build(x)

    Builder, compile, load = timed("import", imported)
    program = timed("load", lambda: load(path))
    for level in range(3):
        timed(f"compile -O{level}", lambda level=level: compile(program, opt_level=level, threads=1))
    timed("pickle and unpickle", lambda: pickle.loads(pickle.dumps(program)))
    timed("build", built)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, default=10_000)
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(args.measure, args.ops)))
        return
    runs = []
    for _ in range(args.repeat):  # each in a new process, with an empty code cache
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder) / "large.pir").write_text(program_text(args.ops))
            command = [sys.executable, __file__, "--ops", str(args.ops), "--measure", str(path)]
            runs.append(json.loads(subprocess.check_output(command, env=os.environ | {"PIR_CACHE_DIR": folder})))
    for stage in runs[0]:
        print(f"{stage:20} {min(run[stage] for run in runs):6.2f} s")


if __name__ == "__main__":
    main()
