"""What pir adds to `xdsl-opt`, through the entry-point group `xdsl.universe`: its dialect, its passes, and text IR."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import IO

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.universe import Universe
from xdsl.utils.exceptions import DiagnosticException
from xdsl.utils.frontend import Frontend
from xdsl.utils.target import Target

from pir.dialects import Pir
from pir.dialects.constant import WeightOp
from pir.dialects.names import name_for_xdsl, name_from_xdsl
from pir.dialects.printer import print_module
from pir.dialects.program import Module, copied
from pir.dialects.verify import only_program, take_weights, verify_foreign
from pir.errors import PirError
from pir.formats.load import parse_text
from pir.formats.text.encoding import decode
from pir.passes.pipeline import PASSES


class TextFrontend(Frontend):
    """Reads a `.pir` file. Its weights are spelt out in the IR, since xDSL has nowhere else to keep them."""

    name = "pir"

    def parse(self, ctx: Context, input: IO[bytes], input_name: str) -> ModuleOp:
        try:
            module = parse_text(decode(input.read(), input_name), None if input_name == "stdin" else Path(input_name))
        except PirError as error:
            raise DiagnosticException(str(error)) from None
        for op in module.op.walk():
            if isinstance(op, WeightOp):
                op.elements = module.weights[op.key]
        name_for_xdsl(module.op)
        return ModuleOp([module.op])


class TextTarget(Target):
    """Writes text IR, for `xdsl-opt -t pir`."""

    name = "pir"

    def emit(self, ctx: Context, module: ModuleOp, output: IO[str]) -> None:
        try:
            verify_foreign(only_program(module))
            name_from_xdsl(program := copied(only_program(module)))
            output.write(print_module(Module(program, take_weights(program)[0]), whole=True))
        except PirError as error:
            raise DiagnosticException(str(error)) from None


UNIVERSE = Universe(
    all_dialects={Pir.name: lambda: Pir},
    all_passes={cls.name: functools.partial(PASSES.__getitem__, name) for name, cls in PASSES.items()},
    all_frontends={TextFrontend.name: lambda: TextFrontend},
    all_targets={TextTarget.name: lambda: TextTarget},
)
