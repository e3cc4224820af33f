"""Writes the op reference at the end of docs/ir.md from the op classes. Run it after adding or changing an op."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path

from xdsl.irdl import OptionalDef, VariadicDef

from pir.dialects.base import OPS, Op, ViewOp
from pir.dialects.control import ProgramOp
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.printer import IMPLIED_SETTINGS, format_setting
from pir.dialects.settings import REQUIRED

PAGE = Path(__file__).with_name("ir.md")
MARK = "<!-- docs/op_reference.py writes the rest of this page. -->\n"
KINDS = {"b": "bool", "i": "signed", "u": "unsigned", "f": "float", "c": "complex"}


def operands(cls: type[Op]) -> str:
    return ", ".join(
        f"[{name}]" if isinstance(definition, OptionalDef) else name + "..." * isinstance(definition, VariadicDef)
        for name, definition in cls.get_irdl_definition().operands
    )


def attributes(cls: type[Op]) -> str:
    return ", ".join(
        f"`{key}`" if setting.default is REQUIRED else f"`{key} = {format_setting(setting.default)}`"
        for key, setting in cls.SETTINGS.items()
        if key not in IMPLIED_SETTINGS
    )


def meaning(cls: type[Op]) -> str:
    text = " ".join((cls.__doc__ or "").split())
    if issubclass(cls, ElementwiseOp) and cls.result_dtype is ElementwiseOp.result_dtype and cls.KINDS != "biufc":
        text += f" ({', '.join(KINDS[kind] for kind in cls.KINDS)})"
    return text.replace("|", "\\|") + " *View.*" * issubclass(cls, ViewOp)


def lines() -> Iterator[str]:
    public = [cls for _, cls in sorted(OPS.items()) if not cls.INTERNAL and cls is not ProgramOp]
    for module in sorted({cls.__module__ for cls in public}):
        yield f"\n### {module.rpartition('.')[2].capitalize()}\n"
        yield " ".join((sys.modules[module].__doc__ or "").partition("\n\n")[0].split())
        yield "\n| Op | Operands | Attributes | Result |\n|---|---|---|---|"
        for cls in public:
            if cls.__module__ == module:
                yield f"| `{cls.name}` | {operands(cls)} | {attributes(cls)} | {meaning(cls)} |"


def current_page() -> str:
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "\n".join(lines()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8", newline="\n")
