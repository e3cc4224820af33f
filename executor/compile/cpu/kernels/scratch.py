"""Kernels that need memory to work in, and routines that kernels call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from pir.base.ownership import ALIGNMENT
from pir.dialects.sizes import Spec, is_, known
from pir.dialects.types import DType
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.llvm.code import PTR, Function, Int, Tree, Val
from pir.executor.compile.cpu.support.team import PARALLEL_CYCLES, threads_for


@contextmanager
def scratch(e: Emitter, *factors: Int) -> Iterator[Val]:
    """As many bytes as the product of `factors`, for the kernels inside."""
    spec = Spec(factors, np.dtype(np.uint8))
    memory = e.allocate(spec, None) if all(map(known, factors)) else e.pooled(spec, None, counted=False)
    yield memory.data
    e.drop(memory)


def launch_with_scratch(
    e: Emitter,
    key: Hashable,
    arguments: Tree,
    body: Callable[[Function, Tree, Val, Val, Val], None],
    tasks: Int,
    cycles: Int,
    nbytes: Int,
) -> None:
    """As `Emitter.launch`, for `body(f, arguments, first, end, memory)`. Each thread has `nbytes` of its own."""
    alone = is_(tasks, 1) or (known(cycles) and cycles < PARALLEL_CYCLES)
    shares = 1 if alone else threads_for(e.f, e.context, tasks, cycles)
    pitch = e.f.select(tasks > 0, (nbytes + ALIGNMENT - 1) & -ALIGNMENT, 0)

    def kernel(f: Function, given: tuple[Tree, Val, tuple[Val, Val, Val]], first: Val, end: Val) -> None:
        arguments, memory, (tasks, shares, pitch) = given

        def share(i: Val) -> None:
            start, stop = i * tasks // shares, (i + 1) * tasks // shares
            with f.when(start < stop):
                body(f, arguments, start, stop, memory.at(i * pitch, 1))

        f.loop(first, end, share)

    with scratch(e, shares, pitch) as memory:
        numbers = e.f.value(tasks), e.f.value(shares), e.f.value(pitch)
        e.launch(key, (arguments, memory, numbers), kernel, shares, cycles, parallel=not alone)


class Call(Protocol):
    def __call__(self, f: Function, *arguments: Int) -> None: ...


def routine(
    e: Emitter, key: Hashable, parameters: Sequence[DType], body: Callable[[Function, Sequence[Val]], None]
) -> Call:
    """Writes `body(f, parameters)` once. Gives what calls it from a kernel."""
    name, _ = e.outline(key, (), parameters, lambda f, _, values: body(f, values))

    def call(f: Function, *arguments: Int) -> None:
        f.call(name, None, f.constant(0, PTR), *arguments)

    return call
