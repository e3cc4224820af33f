"""The layers of the conv_net workload, for any array library."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

Layer = Callable[..., Any]


def resnet(x: Any, w: Mapping[str, Any], conv: Layer, relu: Layer, pool: Layer) -> Any:
    x = pool(relu(conv(x, w["stem_w"], w["stem_b"], 2)))
    for n in range(8):
        stride = 2 if f"block{n}skip_w" in w else 1
        y = relu(conv(x, w[f"block{n}a_w"], w[f"block{n}a_b"], stride))
        y = conv(y, w[f"block{n}b_w"], w[f"block{n}b_b"], 1)
        x = relu(y + (x if stride == 1 else conv(x, w[f"block{n}skip_w"], w[f"block{n}skip_b"], 2)))
    return x.mean((2, 3)) @ w["head_w"] + w["head_b"]
