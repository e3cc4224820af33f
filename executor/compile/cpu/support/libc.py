"""The functions of the C standard library that generated code calls by name, beside those of math.h."""

from pir.dialects.types import I32, I64
from pir.executor.compile.cpu.llvm.code import PTR
from pir.executor.compile.cpu.llvm.routine import Import

memcpy = Import("memcpy", (PTR, PTR, I64), PTR)
memmove = Import("memmove", (PTR, PTR, I64), PTR)
memset = Import("memset", (PTR, I32, I64), PTR)
