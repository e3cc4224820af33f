"""Compiles pieces of LLVM IR, each on its own: from the disk cache, in this process, or in several at once.

llvmlite lets only one thread into LLVM at a time, so much work goes to processes. They also take LLVM's memory with
them when they end.
"""

from __future__ import annotations

import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import NamedTuple

import llvmlite

from pir.executor.compile.cpu.llvm.code import SHARED
from pir.executor.compile.cpu.target import target
from pir.executor.runtime.cpu.cores import usable_cores
from pir.executor.store import cache

BYTES_PER_PROCESS = 400_000
"""About half a second of work, in bytes of IR, which pays for starting a process."""
MOST_PROCESSES = 16

_kept: dict[str, bytes] = {}
"""The few texts that start with `SHARED` are compiled once for the process, even with no cache."""


class Job(NamedTuple):
    """The arguments of the worker's `translate`."""

    text: str
    triple: str
    features: str
    optimise: bool


def job_for(text: str, optimise: bool, for_linker: bool = False) -> Job:
    return Job(text, target().triple(for_linker), target().llvm_features, optimise)


def translate(job: Job, assembly: bool = False) -> bytes:
    from pir.executor.compile.cpu.llvm import worker  # a start that finds all in the cache does without LLVM

    return worker.translate(*job, assembly)


def compile_all(texts: Sequence[tuple[str, bool]], for_linker: bool = False) -> list[bytes]:
    """An object file for each text. The flag says whether to optimise it."""
    jobs = [job_for(text, optimise, for_linker) for text, optimise in texts]
    keys = {job: cache.key(llvmlite.__version__, *job[1:], job.text.encode()) for job in jobs}
    codes = {job: code for job, key in keys.items() if (code := _kept.get(key) or cache.read(key))}
    missing = sorted((job for job in keys if job not in codes), key=_cost, reverse=True)
    with _progress(sum(map(_cost, missing))) as advance:
        for job, code in _compiled(missing):
            cache.write(keys[job], code)
            codes[job] = code
            advance(_cost(job))
    _kept.update((keys[job], codes[job]) for job in jobs if job.text.startswith(SHARED))
    return [codes[job] for job in jobs]


def _cost(job: Job) -> int:
    return len(job.text) // (1 if job.optimise else 4)


def _compiled(jobs: Sequence[Job]) -> Iterator[tuple[Job, bytes]]:
    """Whatever the processes leave undone, say because none can be started, is done here."""
    left = dict.fromkeys(jobs)
    cost = sum(map(_cost, jobs))
    count = min(usable_cores(), MOST_PROCESSES, len(jobs), max(1, cost // BYTES_PER_PROCESS))
    spares_memory = cost > BYTES_PER_PROCESS // 4 and "llvmlite.binding" not in sys.modules
    # A program that embeds Python may name itself as the executable.
    if (count > 1 or spares_memory) and Path(sys.executable or "").name.startswith("python"):
        for job, code in _in_processes(jobs, count):
            del left[job]
            yield job, code
    yield from ((job, translate(job)) for job in left)


def _in_processes(jobs: Sequence[Job], count: int) -> Iterator[tuple[Job, bytes]]:
    waiting, results = list(reversed(jobs)), queue.SimpleQueue[tuple[Job, bytes] | None]()

    def feed(process: subprocess.Popen[bytes]) -> None:
        assert process.stdin and process.stdout
        with suppress(IndexError, OSError, EOFError, ValueError, pickle.UnpicklingError):
            while job := waiting.pop():
                pickle.dump(tuple(job), process.stdin)
                process.stdin.flush()
                results.put((job, pickle.load(process.stdout)))
        results.put(None)

    command = [sys.executable, "-P", "-S", str(Path(__file__).with_name("worker.py"))]
    environment = os.environ | {"PYTHONPATH": str(Path(llvmlite.__file__).parent.parent)}
    with ExitStack() as stack:
        running = 0
        with suppress(OSError, RuntimeError):
            for _ in range(count):
                process = subprocess.Popen(command, env=environment, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
                stack.callback(_end, process)
                threading.Thread(target=feed, args=[process], daemon=True).start()
                running += 1
        for _ in range(running):
            yield from iter(results.get, None)


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with suppress(OSError), process:  # closes its pipes, and waits for it
        pass


@contextmanager
def _progress(total: int) -> Iterator[Callable[[int], object]]:
    if total < BYTES_PER_PROCESS or not (sys.stderr and sys.stderr.isatty()):
        yield lambda done: None
        return
    from tqdm import tqdm

    with tqdm(total=total, desc="compiling", bar_format="{l_bar}{bar}| {elapsed}", delay=1, leave=False) as bar:
        yield bar.update
