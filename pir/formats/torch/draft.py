"""The program that an import is building, as the rules see it."""

from __future__ import annotations

from typing import Any, cast

from pir.compose import random
from pir.compose.sharing import SharingBuilder
from pir.compose.sizes import Size
from pir.dialects.bits import EntropyOp
from pir.dialects.building.value import Value
from pir.dialects.modes import new_flag
from pir.formats.torch import symbols
from pir.formats.torch.aliases import Tensor, Writes
from pir.formats.torch.document import Symbolic

_EXPORT_BOTH = "give to_torch an export that was made after eval(), as eval_program"
_UNKNOWN_IN_EVALUATION = (
    f"the export does not say whether the model draws these random numbers after eval() too; {_EXPORT_BOTH}"
)


class Draft:
    def __init__(self, exported_in_evaluation: bool) -> None:
        self.b = SharingBuilder(simplify=True)
        self.writes = Writes(self.b)
        self.symbols: dict[str, Size] = {}
        """Those that the inputs' sizes give."""
        self.verdict = Tensor(self.b.constant(0))
        """A 0 that has passed through every assertion so far. The outputs depend on it, so none is dropped."""
        self.draws = Tensor(self.b.constant(0))
        self._entropy: Value | None = None
        self._flags: dict[str, Value] = {}
        self._exported_in_evaluation = exported_in_evaluation
        self.new_parameters: dict[str, Tensor] = {}
        """By their names in a decomposed graph, the values that are written to parameters; each with that parameter."""
        self.refined: dict[Tensor, str] = {}
        """The buffers that are written only in training, each with its layer."""
        self.modeless: str | None = None
        """The layer of the op that is being converted, unless it is known what `eval()` does to that op."""

    def trains(self, layer: str) -> Value:
        if layer not in self._flags:
            self._flags[layer] = new_flag(self.b, layer)
        return self._flags[layer]

    def by_mode(self, layer: str, training: Value, evaluation: Value) -> Value:
        return self.b.where(self.trains(layer), training, evaluation.astype(training.dtype))

    def write(self, target: Tensor, new: Value) -> None:
        if target in self.refined:
            new = self.by_mode(self.refined[target], new, target.value)
        self.writes.write(target, new)

    def insist_on_training(self, layer: str, reason: str) -> None:
        if not self._exported_in_evaluation:
            self.insist(self.trains(layer), f"{reason}; {_EXPORT_BOTH}")

    def size(self, size: int | Symbolic) -> Size:
        return size if isinstance(size, int) else symbols.compute(self.b, size.text, self.symbols)

    def insist(self, condition: Any, message: str) -> None:
        condition = self.b.value(condition)
        if condition.const is None or not condition.const.all():
            self.writes.replace(self.verdict, self.b.check(self.verdict.value, condition, message))

    def fresh_key(self) -> Value:
        """A key for random numbers that no other draw of this run has, nor any of another run."""
        if self._entropy is None:
            with self.b.inside(self.b.root, cast(Any, self.b.root.first_op)):
                self._entropy = self.b.emit(EntropyOp)
        self.writes.replace(self.draws, self.draws.value + 1)  # loops carry it, as they do any tensor that changes
        key = random.derive(self.b, self._entropy, self.draws.value)
        if self.modeless is None or self._exported_in_evaluation:
            return key
        return self.b.check(key, self.trains(self.modeless), _UNKNOWN_IN_EVALUATION)
