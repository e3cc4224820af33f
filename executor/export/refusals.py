"""What a library cannot do, since it would take Python."""

from __future__ import annotations

from xdsl.ir import SSAValue

from pir.dialects.base import Op
from pir.dialects.types import ArrayType, type_of
from pir.errors import InputError, UnsupportedError
from pir.executor.compile.compiler import Lowered
from pir.executor.compile.cpu.fallbacks import fallbacks
from pir.executor.compile.cpu.table import can_hold
from pir.executor.compile.instructions import SendInstruction
from pir.executor.options import Options

MOST_LISTED = 8
_CANNOT = "cannot make a library"


def check_options(options: Options) -> None:
    if options.device != "cpu":
        raise InputError(f"{_CANNOT} for the device {options.device!r}: a library runs on the CPU")
    if options.opt_level < 2:
        raise InputError(f"{_CANNOT} at level {options.opt_level}: only level 2 compiles all of a program")


def check_program(lowered: Lowered) -> None:
    plan, (inputs, outputs) = lowered.plan, lowered.ports
    for port, value in zip(inputs, plan.inputs, strict=True):
        _check_crossing(f"input {port.name!r}", value, lowered.module.op)
    _check_ops(lowered)
    for port, value in zip(outputs, plan.outputs, strict=True):
        _check_crossing(f"output {port.name!r}", value, plan.body.instructions[-1].op)
    for instruction in plan.body.walk():
        if isinstance(instruction, SendInstruction):
            for value in instruction.inputs:
                _check_crossing("a part of this item", value, instruction.op)


def _check_crossing(what: str, value: SSAValue, op: Op) -> None:
    type_ = type_of(value)
    if isinstance(type_, ArrayType):
        raise UnsupportedError(f"{_CANNOT}: {what} is a sequence, and only tensors pass to and from C", op.place)
    if not type_.ranked:
        raise UnsupportedError(f"{_CANNOT}: the rank of {what} is unknown", op.place)
    if not can_hold(value):
        raise UnsupportedError(f"{_CANNOT}: {what} is a {type_}, which the chosen CPU cannot convert", op.place)


def _check_ops(lowered: Lowered) -> None:
    rows = fallbacks(lowered.plan, lowered.backend.options)
    if not rows:
        return
    first, *others = [row for row in rows if row.is_cause] or rows
    lines = [f"{_CANNOT}: {first.op.name} {first.reason}"]
    lines += [f"  and at {row.op.place}, {row.op.name} {row.reason}" for row in others[:MOST_LISTED]]
    if len(others) > MOST_LISTED:
        lines.append(f"  and {len(others) - MOST_LISTED} more")
    raise UnsupportedError("\n".join(lines), first.op.place)
