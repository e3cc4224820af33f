"""Reads types from text."""

from __future__ import annotations

import math
import re

from pir.dialects.types import DTYPES, MAX_ELEMENTS, MAX_RANK, NUMPY_NAMES, ArrayType, DType, TensorType, Type
from pir.errors import LoadError, suggestion
from pir.formats.text.scanner import WORD, Scanner

_SIZE = re.compile(r"(\d++|[?*])\s*+x", re.ASCII)


class TypeScanner(Scanner):
    def dtype(self) -> DType:
        start = self.position
        if (name := self.word("an element type such as f32")) not in DTYPES:
            spellings = {long: short for short, long in NUMPY_NAMES.items()}
            advice = f"write {spellings[name]}" if name in spellings else f"there are {', '.join(DTYPES)}"
            raise LoadError(f"unknown element type {name!r}; {advice}", self.place(start))
        return DTYPES[name]

    def type(self) -> Type:
        if not self.accept("array"):
            return self.tensor_type()
        self.expect("<")
        element = self.tensor_type() if self.at("tensor") else self.dtype()
        self.expect(">")
        return ArrayType(element)

    def tensor_type(self) -> TensorType:
        start = self.position
        if not self.accept("tensor"):
            error = self.expected("a type such as tensor<2x?xf32>")
            raise LoadError(error.message + suggestion(self._peek(WORD) or "", ["tensor", "array"]), error.place)
        self.expect("<")
        sizes = []
        while match := _SIZE.match(self.text, self.position):
            sizes.append(match.group(1).lstrip("0") or "0")
            self._advance(match.end())
        dtype = self.dtype()
        self.expect(">")
        if sizes == ["*"]:
            return TensorType(dtype, None)
        if "*" in sizes or len(sizes) > MAX_RANK:
            raise LoadError(f"a shape is '*' alone, or at most {MAX_RANK} sizes", self.place(start))
        if math.prod(int(size[:20]) or 1 for size in sizes if size != "?") > MAX_ELEMENTS:
            raise LoadError(
                f"a tensor may have at most {MAX_ELEMENTS:,} elements, which is the limit", self.place(start)
            )
        return TensorType(dtype, (None if size == "?" else int(size) for size in sizes))
