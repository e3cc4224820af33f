"""The passes by name, and the list for each level of optimisation."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Sequence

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


def level_passes(level: int, fuse: Pass | None, preorder: bool = True) -> list[Pass]:
    """What `optimise` runs. `fuse` is the device's own fusion pass, and `preorder` schedules before it too."""
    passes: list[Pass] = [expand.unfuse, expand.expand, expand.guard]
    if level:
        passes += [functools.partial(canonicalize.canonicalize, fold=True), dce.dce, licm.licm, cse.cse]
        passes += [fold_norm.fold_norm, dce.dce, sink.sink]
        # The order decides what fusion may join without holding more; and only after it is it known what takes memory.
        order: list[Pass] = [measures.hoist_measures, schedule.schedule]
        passes += [*order * preorder, fuse, *order] if fuse else order
    return [*passes, measures.hoist_measures, unpin.unpin]


def optimise(module: Module, level: int, fuse: Pass | None, preorder: bool = True) -> None:
    """Readies a module for lowering."""
    for run in level_passes(level, fuse, preorder):
        run(module)
