"""Compiles pieces of LLVM IR, each on its own: from the disk cache, in this process, or in several at once.

llvmlite lets only one thread into LLVM at a time, so much work goes to processes. They also take LLVM's memory with
them when they end.
"""

from __future__ import annotations

import os
import pickle
import queue
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import llvmlite

from pir.executor.compile.cpu.llvm.code import SHARED
from pir.executor.runtime.cpu.cores import usable_cores
from pir.executor.runtime.cpu.host import host
from pir.executor.store import cache

BYTES_PER_PROCESS = 400_000
"""About half a second of work, in bytes of IR, which pays for starting a process."""
MOST_PROCESSES = 16

_kept: dict[str, bytes] = {}
"""The few texts that start with `SHARED` are compiled once for the process, even with no cache."""

Job = tuple[str, str, bool]
"""The arguments of `translate`."""


def features() -> str:
    return ",".join(f"+{name}" for name in sorted(host().features))


def translate(job: Job, assembly: bool = False) -> bytes:
    from pir.executor.compile.cpu.llvm import worker  # a start that finds all in the cache does without LLVM

    return worker.translate(*job, assembly)


def compile_all(texts: Sequence[tuple[str, bool]]) -> list[bytes]:
    """An object file for each text. The flag says whether to optimise it."""
    jobs = [(text, features(), optimise) for text, optimise in texts]
    keys = {job: cache.key(llvmlite.__version__, host().system, *job[1:], job[0].encode()) for job in jobs}
    codes = {job: code for job, key in keys.items() if (code := _kept.get(key) or cache.read(key))}
    missing = sorted((job for job in keys if job not in codes), key=_cost, reverse=True)
    with _progress(sum(map(_cost, missing))) as advance:
        for job, code in _compiled(missing):
            cache.write(keys[job], code)
            codes[job] = code
            advance(_cost(job))
    _kept.update((keys[job], codes[job]) for job in jobs if job[0].startswith(SHARED))
    return [codes[job] for job in jobs]


def _cost(job: Job) -> int:
    return len(job[0]) // (1 if job[2] else 4)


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

    def feed(process: Any) -> None:
        with suppress(IndexError, OSError, EOFError, ValueError, pickle.UnpicklingError):
            while job := waiting.pop():
                pickle.dump(job, process.stdin)
                process.stdin.flush()
                results.put((job, pickle.load(process.stdout)))
        results.put(None)

    command = [sys.executable, "-P", "-S", str(Path(__file__).with_name("worker.py"))]
    environment = os.environ | {"PYTHONPATH": str(Path(llvmlite.__file__).parent.parent)}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with ExitStack() as stack:
        running = 0
        with suppress(OSError, RuntimeError):
            for _ in range(count):
                stack.callback(_end, process := subprocess.Popen(command, env=environment, **pipes))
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


_SYMBOL = re.compile(rb"(?:pir_|Py)\w+")
"""The names of ours and of Python's. LLVM finds the C library's itself."""


class Engine:
    """Links object files with LLVM, on the systems that the runtime's own linker does not know."""

    def __init__(self, files: Sequence[bytes], outside: Callable[[str], int]) -> None:
        from pir.executor.compile.cpu.llvm.worker import llvm, new_machine

        for name in {name for file in files for name in _SYMBOL.findall(file)}:
            if address := outside(name.decode()):
                llvm.add_symbol(name.decode(), address)
        machine = new_machine(features(), False)
        empty = llvm.parse_assembly("")
        empty.triple = machine.triple
        self._engine = llvm.create_mcjit_compiler(empty, machine)
        for file in files:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(file))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))
