"""The base class of passes, and the way from a program with its weights to the module that xDSL's passes take."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import PassFailedException

from pir.dialects.base import Op
from pir.dialects.constant import WeightOp
from pir.dialects.control import ProgramOp
from pir.dialects.names import name_for_xdsl
from pir.dialects.program import Module
from pir.errors import PirError


@dataclass(frozen=True)
class ProgramPass(ModulePass):
    """A pass on one `pir.program` and its weights. Its fields are its options."""

    def run(self, module: Module) -> None:
        raise NotImplementedError

    def __call__(self, module: Module) -> None:
        self.run(module)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        """xDSL's way in. Only the weights whose elements are in the IR are known, and new ones are put there."""
        for program in [item for item in op.walk() if isinstance(item, ProgramOp)]:
            try:
                known: dict[str, Any] = {weight.key: weight.elements for weight in _weights(program)}
                self.run(module := Module(program, dict(known)))
            except PirError as error:
                raise PassFailedException(f"{self.name}: {error}") from None
            name_for_xdsl(program)
            for weight in _weights(program):
                if (array := module.weights[weight.key]) is not None and (
                    weight.value is None or array is not known.get(weight.key)
                ):
                    weight.elements = array


def _weights(program: ProgramOp) -> list[WeightOp]:
    return [op for op in program.walk() if isinstance(op, WeightOp)]


@dataclass(frozen=True)
class DevicePass(ProgramPass):
    """A pass that asks a device which ops it has kernels for. Named in `-p`, it has no device to ask."""

    has_kernel: Callable[[Op], bool] | None = field(default=None, init=False, repr=False)

    def asking(self, has_kernel: Callable[[Op], bool]) -> Self:
        bound = copy.copy(self)
        object.__setattr__(bound, "has_kernel", has_kernel)
        return bound
