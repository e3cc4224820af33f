"""What a library's caller sees of its program."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from pir.base.ports import Port
from pir.executor.artifact import Artifact, Reply


class Item(NamedTuple):
    form: str
    parts: list[Port]
    reply: Reply | None


class Signature(NamedTuple):
    inputs: list[Port]
    outputs: list[Port]
    items: list[Item]
    """One for each place at which the program sends."""
    written: dict[int, int]
    streams: bool
    files: dict[str, int]
    """The size of each."""

    @staticmethod
    def of(artifact: Artifact, files: dict[str, int]) -> Signature:
        assert artifact.code
        outputs = artifact.outputs[: len(artifact.outputs) - len(artifact.assigned)]
        items = [
            Item(send.form, [Port("", (None,) * (part.rank or 0), part.dtype) for part in send.parts], send.reply)
            for send in artifact.code.sends
        ]
        inputs = [port for port, _, _ in artifact.inputs]
        return Signature(inputs, [port for port, _, _ in outputs], items, artifact.written, artifact.streams, files)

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
        items: list[dict[str, Any]] = []
        for item in self.items:
            items.append({"form": item.form, "tensors": [*map(tensor, item.parts)]})
            if item.reply:
                items[-1]["reply"] = {"form": item.reply.form, "tensors": [*map(tensor, item.reply.ports)]}
        whole = {"inputs": inputs, "outputs": outputs, "streams": self.streams, "items": items}
        return json.dumps(whole | {"files": self.files} if self.files else whole)
