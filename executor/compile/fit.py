"""The pass that makes a gradient program recompute as much as a `Fit` says."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from pir.dialects.program import Module
from pir.dialects.types import TensorType, type_of
from pir.executor.artifact import Fit, Fitted
from pir.executor.options import Options
from pir.passes.autodiff.checkpoint import Spacing, checkpoint
from pir.passes.autodiff.recompute import Planner, keep_joins


@dataclass
class TriedBefore(Exception):
    """A fit comes to the same program as an earlier one."""

    outcome: Fitted


class Fitter:
    """Checkpoints the loops at once. Called after the other passes, it has the last word on the order of the kernels."""

    outcome: Fitted

    def __init__(self, module: Module, options: Options, fit: Fit, tried: Collection[Fitted]) -> None:
        if fit.spacing and not checkpoint(module, Spacing[fit.spacing.upper()]):
            fit = fit._replace(spacing=None)
        if fit.share is not None:
            keep_joins(module)
        self.options, self.fit, self.tried = options, fit, tried

    def __call__(self, module: Module) -> None:
        options, fit = self.options, self.fit
        planner = Planner(module.body, fit.shapes, options.inplace and options.opt_level > 0)
        static = all(isinstance(t, TensorType) and t.size is not None for t in map(type_of, module.body.args))
        budget = (
            int(fit.share * (options.memory_limit or 0)) if fit.share is not None and (fit.shapes or static) else None
        )
        order = planner.ops if budget is None else planner.within(budget)
        numbers, peak = {op: number for number, op in enumerate(planner.ops)}, planner.peak(order)
        met = fit if budget is None or peak <= budget else fit._replace(share=0)
        self.outcome = Fitted(fit.spacing, fit.share is None, tuple(map(numbers.__getitem__, order)), peak, met)
        if self.outcome in self.tried:
            raise TriedBefore(self.outcome)
        planner.apply(order)
