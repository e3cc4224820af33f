"""The passes by name, and the list for each level of optimisation."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pir.dialects.base import Op
from pir.dialects.program import Module
from pir.dialects.verify import verify
from pir.errors import InputError, suggestion
from pir.passes import (
    autodiff,
    batch_rows,
    canonicalize,
    cse,
    dce,
    expand,
    fold_norm,
    fuse,
    licm,
    measures,
    placement,
    schedule,
    sink,
    stack_rows,
    unpin,
)

Pass = Callable[[Module], None]

PASSES: dict[str, Callable[..., None]] = {
    "unfuse": expand.unfuse,
    "expand": expand.expand,
    "guard": expand.guard,
    "canonicalize": canonicalize.canonicalize,
    "fold": canonicalize.fold,
    "cse": cse.cse,
    "dce": dce.dce,
    "licm": licm.licm,
    "fold-norm": fold_norm.fold_norm,
    "sink": sink.sink,
    "batch-rows": batch_rows.batch_rows,
    "stack-rows": stack_rows.stack_rows,
    "fuse": fuse.fuse,
    "schedule": schedule.schedule,
    "hoist-measures": measures.hoist_measures,
    "unpin": unpin.unpin,
    "grad": autodiff.grad,
    "value-and-grad": autodiff.value_and_grad,
}
"""A pass changes the module that it is given. Its keyword-only parameters are its options, each a list of strings."""

_WORD = r'"[^"]*"|[^\s,{}="]+'
_OPTION = rf"(\w+)=((?:{_WORD})(?:,(?:{_WORD}))*)"
_PASS = re.compile(rf"\s*(?P<name>[\w-]+)(?:\{{(?P<options>(?:\s*{_OPTION}(?=[\s}}]))*)\s*\}})?\s*(?:,|$)")


def parse_pipeline(text: str) -> list[Pass]:
    """The passes in text such as `fold,grad{wrt=w,b},dce`. Spaces part options, and a value may be in double quotes."""
    passes, start = [], 0
    while text[start:].strip():
        if (match := _PASS.match(text, start)) is None:
            raise InputError(f"cannot read the passes from {text[start:]!r}; write them as in fold,grad{{wrt=w,b}},dce")
        options = re.findall(_OPTION, match["options"] or "")
        passes.append(_bound(match["name"], {k: [w.strip('"') for w in re.findall(_WORD, v)] for k, v in options}))
        start = match.end()
    return passes


def _bound(name: str, options: dict[str, list[str]]) -> Pass:
    if name not in PASSES:
        raise InputError(f"unknown pass {name!r}{suggestion(name, PASSES)}")
    taken = {key: p for key, p in inspect.signature(PASSES[name]).parameters.items() if p.kind is p.KEYWORD_ONLY}
    for key in options.keys() - taken.keys():
        raise InputError(f"pass {name!r} has no option {key!r}{suggestion(key, taken)}")
    for key, parameter in taken.items():
        if key not in options and parameter.default is parameter.empty:
            raise InputError(f"pass {name!r} needs the option {key!r}, as in {name}{{{key}=a,b}}")
    return functools.partial(PASSES[name], **options)


def run_passes(module: Module, pipeline: str | Sequence[str]) -> None:
    """Runs the passes that `parse_pipeline` reads, and verifies after each. A sequence is joined with commas."""
    for run in parse_pipeline(pipeline if isinstance(pipeline, str) else ",".join(pipeline)):
        run(module)
        verify(module.op)


@dataclass(frozen=True)
class Target:
    """What the passes know of a device."""

    device: str
    has_kernel: Callable[[Op], bool]
    """Whether the device's table has a kernel for this op, with these types."""


def level_passes(target: Target, level: int, inplace: bool, limited: bool, fit: Pass | None) -> list[Pass]:
    """The whole pipeline of a device. `fit` has the last word on the order of the kernels, to meet a memory limit."""
    passes: list[Pass] = [expand.unfuse, functools.partial(expand.expand, keeps=target.has_kernel), expand.guard]
    if level:
        passes += [functools.partial(canonicalize.canonicalize, fold=True), dce.dce, licm.licm, cse.cse]
        passes += [fold_norm.fold_norm, dce.dce, sink.sink]
        # The order decides what fusion may join without holding more; and only after it is it known what takes memory.
        order: list[Pass] = [measures.hoist_measures, schedule.schedule]
        passes += order * (fit is None)  # scheduling before fusion gives groups that cost more to recompute
        if target.device == "cuda":
            passes += [placement.gather_rows, placement.fuse_on_device]
        else:
            passes += [batch_rows.batch_rows] * (level == 2 and not limited)  # it trades a little memory for time
            passes += [stack_rows.stack_rows] * (level == 2 and inplace)
            passes += [functools.partial(fuse.fuse, supports=target.has_kernel)]
        passes += order
    passes += [measures.hoist_measures, unpin.unpin, *([fit] if fit else [])]
    return passes + [placement.place] * (target.device == "cuda")


def optimise(
    module: Module, target: Target, level: int, inplace: bool = True, limited: bool = False, fit: Pass | None = None
) -> None:
    """Readies a module for lowering."""
    for run in level_passes(target, level, inplace, limited, fit):
        run(module)
