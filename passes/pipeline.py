"""The passes by name, and the list for each level of optimisation."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from pir.dialects.base import Op
from pir.dialects.modes import settle_modes
from pir.dialects.program import Module
from pir.passes.attention import FuseAttentionPass
from pir.passes.base import ProgramPass
from pir.passes.batch_rows import BatchRowsPass
from pir.passes.canonicalize import CanonicalizePass, FoldNormPass, FoldPass
from pir.passes.chosen_matrices import ChosenMatricesPass
from pir.passes.close_writes import CloseWritesPass
from pir.passes.complex import SplitComplexPass
from pir.passes.cse import CSEPass
from pir.passes.dce import DCEPass
from pir.passes.expand import ExpandPass, GuardPass, UnfusePass
from pir.passes.fourier_tables import FourierTablesPass
from pir.passes.fuse import FusePass
from pir.passes.gradient import GradPass, ValueAndGradPass
from pir.passes.inline import InlinePass
from pir.passes.interleave import InterleavePass
from pir.passes.join_scatters import JoinScattersPass
from pir.passes.keep_encoded import KeepEncodedPass
from pir.passes.licm import LICMPass
from pir.passes.maps import LowerMapsPass
from pir.passes.measures import HoistMeasuresPass
from pir.passes.narrow_sorts import NarrowSortsPass
from pir.passes.placement import FuseOnDevicePass, GatherRowsPass, PlacePass
from pir.passes.scaled_bytes import ScaledBytesPass
from pir.passes.schedule import SchedulePass
from pir.passes.sink import SinkPass
from pir.passes.slice_products import SliceProductsPass
from pir.passes.spread import SpreadLoopsPass
from pir.passes.stack_rows import StackRowsPass
from pir.passes.unpin import UnpinPass
from pir.passes.untangle import UntanglePass
from pir.passes.widen import WidenPass

Pass = Callable[[Module], None]

PREFIX = "pir-"
"""Starts the name of each pass, since xDSL has a `cse` and a `dce` of its own. `pir-opt` lets it be left out."""

PASSES: dict[str, type[ProgramPass]] = {
    cls.name.removeprefix(PREFIX): cls
    for cls in (
        UnfusePass,
        LowerMapsPass,
        UntanglePass,
        SpreadLoopsPass,
        InlinePass,
        SplitComplexPass,
        KeepEncodedPass,
        FuseAttentionPass,
        ScaledBytesPass,
        ChosenMatricesPass,
        ExpandPass,
        GuardPass,
        CanonicalizePass,
        FoldPass,
        CSEPass,
        DCEPass,
        LICMPass,
        JoinScattersPass,
        SliceProductsPass,
        NarrowSortsPass,
        FoldNormPass,
        WidenPass,
        SinkPass,
        BatchRowsPass,
        StackRowsPass,
        FusePass,
        InterleavePass,
        FourierTablesPass,
        GatherRowsPass,
        FuseOnDevicePass,
        SchedulePass,
        HoistMeasuresPass,
        CloseWritesPass,
        UnpinPass,
        PlacePass,
        GradPass,
        ValueAndGradPass,
    )
}


@dataclass(frozen=True)
class Target:
    """What the passes know of a device."""

    device: str
    has_kernel: Callable[[Op], bool]
    """Whether the device's table has a kernel for this op, with these types."""


def level_passes(target: Target, level: int, inplace: bool, limit: int | None, fit: Pass | None) -> list[Pass]:
    """The whole pipeline of a device. `fit` has the last word on the order of the kernels, to meet a memory limit."""
    limited = limit is not None
    no_threads = "" if target.device == "cpu" and level == 2 and inplace else "they need the CPU, at level 2, in place"
    passes: list[Pass] = [
        UnfusePass(),
        LowerMapsPass(target.device, level > 0, limit),
        InlinePass(),
        SplitComplexPass(),
        KeepEncodedPass(),
    ]
    if level:
        passes += [ScaledBytesPass()]
    if level and target.device == "cpu":
        passes += [FuseAttentionPass().asking(target.has_kernel), ChosenMatricesPass().asking(target.has_kernel)]
    passes += [ExpandPass().asking(target.has_kernel), GuardPass()]
    passes += [] if level else [SpreadLoopsPass(no_threads)]
    if level:
        passes += [CanonicalizePass(fold=True), JoinScattersPass(), WidenPass().asking(target.has_kernel)]
        passes += [DCEPass(), LICMPass(), CSEPass()]
        passes += [SliceProductsPass()]
        passes += [NarrowSortsPass()] * (target.device == "cpu")  # a GPU sorts it all for each part
        passes += [DCEPass(), *([] if no_threads else [UntanglePass()]), SpreadLoopsPass(no_threads, limit)]
        passes += [SinkPass(outermost=fit is None)]
        # The order decides what fusion may join without holding more; and only after it is it known what takes memory.
        order: list[Pass] = [HoistMeasuresPass(), SchedulePass()]
        passes += order * (fit is None)  # scheduling before fusion gives groups that cost more to recompute
        if target.device == "cuda":
            passes += [GatherRowsPass(), FuseOnDevicePass()]
        else:
            passes += [BatchRowsPass()] * (level == 2 and not limited)  # it trades a little memory for time
            passes += [StackRowsPass()] * (level == 2 and inplace)
            passes += [FusePass().asking(target.has_kernel)]
            passes += [InterleavePass()] * (fit is None)
            passes += [FourierTablesPass()] * (level == 2 and not limited)
        passes += order
        passes += [CloseWritesPass()] * (level == 2 and target.device == "cpu")
    passes += [HoistMeasuresPass(), UnpinPass(), *([fit] if fit else [])]
    return passes + [PlacePass()] * (target.device == "cuda")


def optimise(
    module: Module, target: Target, level: int, inplace: bool = True, limit: int | None = None, fit: Pass | None = None
) -> None:
    """Readies a module for lowering."""
    settle_modes(module)
    for run in level_passes(target, level, inplace, limit, fit):
        run(module)
        announce(run, module)


_watcher: ContextVar[Callable[[str, Module], None] | None] = ContextVar("watcher", default=None)


@contextmanager
def watching(watcher: Callable[[str, Module], None] | None) -> Iterator[None]:
    """Calls `watcher` with the name of each pass that this thread runs inside, and the module that it leaves."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def announce(done: object, module: Module) -> None:
    if watcher := _watcher.get():
        watcher(name_of(done), module)


def name_of(item: object) -> str:
    """As `-p` has it. The one step of a pipeline that has no name fits a memory limit."""
    name: str = getattr(item, "name", getattr(item, "__name__", "fit"))
    return name.removeprefix(PREFIX) if type(item) in PASSES.values() else name
