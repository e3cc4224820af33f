"""ONNX Runtime's own ops, against ONNX Runtime."""

import pytest
from onnx_support import assert_as_onnxruntime, normal, single


@pytest.mark.parametrize(("op", "count"), [("Gelu", 1), ("BiasGelu", 2), ("FastGelu", 1), ("FastGelu", 2)])
def test_gelus(op, count):
    assert_as_onnxruntime(*single(op, [normal(2, 3, 8), normal(8)][:count], domain="com.microsoft"))
