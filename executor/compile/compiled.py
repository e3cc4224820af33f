"""One compilation of a program: passes, lowering, code generation and binding."""

from __future__ import annotations

from typing import Any

from pir.dialects.constant import ConstantOp, WeightOp
from pir.dialects.control import walk
from pir.dialects.program import Module
from pir.executor.compile.lower import lower
from pir.executor.device import Device
from pir.executor.runtime.frame import Slots
from pir.executor.runtime.interpreter import Interpreter
from pir.executor.runtime.values import BORROWED
from pir.passes.pipeline import Pass, optimise


class Compiled:
    """Takes `module` over. `arrays` and `owners` are the frame in which each run starts: it has the literals."""

    def __init__(self, module: Module, device: Device, fit: Pass | None = None) -> None:
        """`fit` has the last word on the order of the kernels: it may recompute some to meet a memory limit."""
        options = device.options
        self.module, self.device = module, device
        optimise(module, device.target(), options.opt_level, options.inplace, options.memory_limit is not None, fit)
        self.plan = lower(module, inplace=options.inplace and options.opt_level > 0)
        device.compile(module, self.plan)

        self.slots = slots = Slots()
        self.inputs = list(zip(self.plan.inputs, slots.of(self.plan.inputs), strict=True))
        self.outputs = list(zip(self.plan.outputs, slots.of(self.plan.outputs), strict=True))
        self.body = Interpreter(device, slots).block(self.plan.body)

        self.arrays: list[Any] = [None] * len(slots)
        self.owners: list[Any] = [None] * len(slots)
        self.trainable: dict[str, list[tuple[WeightOp, int]]] = {}
        for op in walk(module.body):
            if isinstance(op, ConstantOp | WeightOp) and op.result in slots:
                slot = slots[op.result]
                array = op.array if isinstance(op, ConstantOp) else module.weights[op.key]
                self.arrays[slot], self.owners[slot] = device.place(array, device.memory_of(op.result)), BORROWED
                if isinstance(op, WeightOp) and op.trainable:
                    self.trainable.setdefault(op.key, []).append((op, slot))
        module.weights.clear()  # so that folded weights which no slot holds are freed
