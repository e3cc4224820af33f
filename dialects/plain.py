"""Keeps the plain Python form of an attribute on the attribute, which never changes, so that it is worked out once."""

from __future__ import annotations

from typing import Any, TypeVar

from xdsl.ir import Attribute

A = TypeVar("A", bound=Attribute)

PLAIN = "pir_plain"
"""Its key in the attribute's `__dict__`. Equality and hashing see only the attribute's own parameters."""


def with_plain(attribute: A, value: Any) -> A:
    attribute.__dict__[PLAIN] = value
    return attribute
