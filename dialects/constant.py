"""Values that a program carries with it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from xdsl.ir import SSAValue

from pir.dialects.base import LiteralOp, Setting
from pir.dialects.sizes import Size
from pir.dialects.types import TensorType, Type
from pir.errors import VerifyError


class StoredOp(LiteralOp):
    type: Setting[TensorType] = Setting(TensorType)

    def types(self) -> Sequence[Type]:
        if self.type.size is None:
            raise VerifyError(f"needs a static shape, found {self.type}")
        return [self.type]


class ConstantOp(StoredOp):
    """A tensor written out in the program."""

    name = "pir.constant"
    data: Setting[bytes] = Setting(bytes)

    @cached_property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, self.type.dtype).reshape([n or 0 for n in self.type.shape])

    def number(self) -> Size:
        return int(self.array)


class WeightOp(StoredOp):
    """A tensor kept outside the program's text, under `key`. A `trainable` one is never folded or repacked.

    An `anonymous` one is only a large constant: users cannot ask for it by its key.
    """

    name = "pir.weight"
    key: Setting[str] = Setting(str)
    trainable: Setting[bool] = Setting(bool, False)
    anonymous: Setting[bool] = Setting(bool, False)


ANONYMOUS_PREFIX = "constant."
"""Starts the keys that pir makes up for anonymous weights."""


def looks_anonymous(key: str) -> bool:
    """Whether a weight is anonymous, in a stored program that does not say."""
    return key.startswith(ANONYMOUS_PREFIX)


def constant_of(value: SSAValue) -> np.ndarray | None:
    return value.owner.array if isinstance(value.owner, ConstantOp) else None


def is_literal(value: SSAValue) -> bool:
    return isinstance(value.owner, LiteralOp)
