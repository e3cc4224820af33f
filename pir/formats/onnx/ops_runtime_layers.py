"""The layers that ONNX Runtime's optimisers fuse: norms, activations and products."""

from __future__ import annotations

from pir.dialects.value import Value
from pir.formats.compose import activations
from pir.formats.onnx.node import Node
from pir.formats.onnx.rules import MICROSOFT, rule


@rule("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def gelu(n: Node, x: Value, bias: Value | None = None) -> Value:
    return activations.gelu(n.b, x if bias is None else x + bias, n.op == "FastGelu")
