"""Runs an executable several times, and watches its memory from one run to the next."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

from pir.base.units import format_bytes
from pir.errors import LeakError
from pir.executor.artifact import Origin
from pir.executor.executable import Executable, parts_of
from pir.executor.runtime.leaks import list_buffers
from pir.executor.runtime.pools import Pools
from pir.executor.runtime.values import Buffer

Take = Callable[[str, Any], None]
"""Gets the name of an item, and the item."""


def run_repeats(
    exe: Executable, inputs: Mapping[str, Any], count: int, timeout: float | None, take: Take = lambda *_: None
) -> tuple[list[Any], list[float]]:
    """The outputs of the last run, and the seconds that each took. `take` gets the items of the last as they come."""
    outputs: list[Any] = []
    seconds: list[float] = []
    compiled, pools = parts_of(exe)
    watch = _Growth(pools, compiled.artifact.origins)
    with _progress(count) as repeats:
        for done in repeats:
            outputs.clear()
            start = time.perf_counter()
            if exe.streams:
                outputs, taking = _drained(exe.stream(inputs, timeout), take if done == count else lambda *_: None)
            else:
                outputs, taking = exe.run(inputs, timeout), 0
            seconds.append(time.perf_counter() - start - taking)
            if compiled.options.check_leaks:
                watch.after(done)
    return outputs, seconds


def _drained(stream: Generator[Any, None, list[Any]], take: Take) -> tuple[list[Any], float]:
    """The outputs, and the seconds that were spent in `take`."""
    number, seconds = 0, 0.0
    with closing(stream):
        while True:
            try:
                item = next(stream)
            except StopIteration as end:
                return end.value, seconds
            start = time.perf_counter()
            take(f"item{number}", item)
            number, seconds = number + 1, seconds + time.perf_counter() - start


@contextmanager
def _progress(count: int) -> Iterator[Iterable[int]]:
    repeats = range(1, count + 1)
    if count == 1 or not (sys.stderr and sys.stderr.isatty()):
        yield repeats
        return
    from tqdm import tqdm

    with tqdm(repeats, unit="run", delay=1, leave=False) as bar:
        yield bar


class _Growth:
    """A pool may keep idle blocks up to its bound, and may take a few runs to settle. Growth past that is a leak."""

    def __init__(self, pools: Pools, origins: Sequence[Origin | None]) -> None:
        self.pools, self.origins = pools, origins
        self.settled = 0
        self.known: set[int] = set()

    def buffers(self) -> list[Buffer]:
        return [buffer for pool in self.pools.all for buffer in pool.buffers()]

    def after(self, run: int) -> None:
        reserved = sum(pool.reserved for pool in self.pools.all)
        if run == 2:
            self.settled, self.known = reserved, set(map(hash, self.buffers()))
        elif run > 2 and reserved > max(self.settled, sum(pool.bound for pool in self.pools.all)):
            added = [buffer for buffer in self.buffers() if hash(buffer) not in self.known]
            raise LeakError(
                f"leak: memory still grows, from {format_bytes(self.settled)} after run 2 to {format_bytes(reserved)} "
                f"after run {run}. The new buffers:\n{list_buffers(added, self.origins)}"
            )
