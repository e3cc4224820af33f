"""Functions with a signature that is declared once: those that generated code defines, and those that it imports."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

from pir.dialects.types import I32, I64, DType
from pir.executor.compile.cpu.llvm.code import Function, Int, Unit, Val

Body = Callable[..., "Int | None"]  # type: ignore[explicit-any]
"""Takes the `Function` and its arguments, writes its code, and gives its result."""


@dataclass(frozen=True)
class Import:
    """Calling this writes a call. Each argument is brought to its parameter's type, and C's `int` comes back as 64 bits."""

    name: str
    parameters: tuple[DType, ...] = ()
    returns: DType | None = None

    def __call__(self, f: Function, *arguments: Int) -> Val:
        values = [f.coerced(x, dtype) for x, dtype in zip(arguments, self.parameters, strict=True)]
        result = f.call(self.name, self.returns, *values)
        return f.coerced(result, I64) if self.returns == I32 else result

    def address(self, f: Function) -> Val:
        return f.symbol(self.name)


@dataclass(frozen=True, kw_only=True)
class Routine(Import):
    body: Body

    def define(self, unit: Unit) -> Function:
        f = Function(unit, self.name, self.parameters, self.returns)
        result = self.body(f, *f.arguments)
        if result is not None:
            f.leave(result)
        return f


def routine(*parameters: DType, returns: DType | None = None) -> Callable[[Body], Routine]:
    """Makes a function of generated code. Its symbol has the names of its module and its own: `pir_pool_take`."""

    def declare(body: Body) -> Routine:
        name = f"pir_{body.__module__.rpartition('.')[2]}_{body.__name__.lstrip('_')}"
        return Routine(name, parameters, returns, body=body)

    return declare


def define_all(unit: Unit, *modules: ModuleType) -> None:
    for module in modules:
        for item in vars(module).values():
            if isinstance(item, Routine) and item.body.__module__ == module.__name__:
                item.define(unit)
