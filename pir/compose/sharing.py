"""A builder for work that several layers have in common."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from xdsl.ir import Block

from pir.dialects.building.builder import Builder

T = TypeVar("T")


class SharingBuilder(Builder):
    """`cse` computes a large value again sooner than hold it. Here an importer says what is worth holding."""

    def __init__(self, simplify: bool = False) -> None:
        super().__init__(simplify=simplify)
        self._shared: dict[Hashable, tuple[Block, Any]] = {}

    def shared_result(self, key: Hashable, build: Callable[[], T]) -> T:
        """`build()`, or what it gave before for `key`, if that can be seen from here."""
        if key not in self._shared or self._shared[key][0] not in self.scopes:
            self._shared[key] = self.block, build()
        result: T = self._shared[key][1]
        return result
