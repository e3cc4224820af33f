"""Paddle's layers take channels first or last, as their `data_format` says. pir's take them first."""

from __future__ import annotations

from pir.compose.sizes import move_axis
from pir.dialects.building.value import Value
from pir.formats.paddle.rules import Node


def _is_last(n: Node) -> bool:
    return (n.attribute("data_format", "str") or "").upper().endswith("C")


def channels_first(n: Node, x: Value) -> Value:
    return move_axis(n.b, x, -1, 1) if _is_last(n) else x


def channels_back(n: Node, x: Value) -> Value:
    return move_axis(n.b, x, 1, -1) if _is_last(n) else x
