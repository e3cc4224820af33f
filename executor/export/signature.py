"""What a library's caller sees of its program."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from pir.base.ports import Port
from pir.executor.artifact import Artifact


class Item(NamedTuple):
    form: str
    parts: list[Port]


class Signature(NamedTuple):
    inputs: list[Port]
    outputs: list[Port]
    items: list[Item]
    """One for each place at which the program sends."""
    written: dict[int, int]
    streams: bool

    @staticmethod
    def of(artifact: Artifact) -> Signature:
        assert artifact.code
        outputs = artifact.outputs[: len(artifact.outputs) - len(artifact.assigned)]
        items = [
            Item(send.form, [Port("", (None,) * (part.rank or 0), part.dtype) for part in send.parts])
            for send in artifact.code.sends
        ]
        inputs = [port for port, _, _ in artifact.inputs]
        return Signature(inputs, [port for port, _, _ in outputs], items, artifact.written, artifact.streams)

    @property
    def item_parts(self) -> int:
        return max((len(item.parts) for item in self.items), default=0)

    def json(self) -> str:
        def tensor(port: Port) -> dict[str, Any]:
            return {"dtype": port.dtype.name, "shape": port.shape}

        inputs = [{"name": port.name, **tensor(port)} for port in self.inputs]
        for number, output in self.written.items():
            inputs[number]["written"] = self.outputs[output].name
        outputs = [{"name": port.name, **tensor(port)} for port in self.outputs]
        items = [{"form": item.form, "tensors": [*map(tensor, item.parts)]} for item in self.items]
        return json.dumps({"inputs": inputs, "outputs": outputs, "streams": self.streams, "items": items})
