"""Runs a program that is native from end to end. Python only passes the inputs on, and explains those that do not fit."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pir.base.dtypes import usual
from pir.executor.artifact import Artifact
from pir.executor.runtime.boundary import Named, as_array, check_shape, check_writable
from pir.executor.runtime.cpu.program import NativeProgram
from pir.executor.runtime.device import Device
from pir.executor.runtime.frame import nanoseconds, timed_out
from pir.executor.runtime.interpreter import located
from pir.executor.runtime.leaks import leak_error
from pir.executor.runtime.pool import Pool
from pir.executor.runtime.replies import Answer, Items


class _Items(map):
    """Steps through a stream without any Python in between, unless a reply is sent in."""

    answer: Callable[[Answer], None]

    def send(self, arrays: Answer) -> Any:
        self.answer(arrays)
        return next(self)


class WholeProgram:
    """`literals`, in its methods, has the weights that may change in their slots."""

    def __init__(self, program: NativeProgram, artifact: Artifact, device: Device) -> None:
        assert artifact.code and artifact.code.main
        self.program, self._artifact, self._device = program, artifact, device
        self._ports = [port for port, _, _ in artifact.inputs]
        self._names = [port.name for port in self._ports]
        self.weight_slots = [slot for slot, _ in artifact.code.main.weights]
        self._run, self._start = program.builtin("run_whole"), program.builtin("start_stream")
        self._next_item, self._step = program.builtin("next_item"), program.builtin("step")

    def run(self, inputs: Mapping[str, Any], literals: Sequence[Any], timeout: float | None, pool: Pool) -> list[Any]:
        outputs: list[Any] = self._entered(self._run, inputs, literals, timeout, pool)[0]
        for number, output in self._artifact.written.items():
            outputs[output] = inputs[self._names[number]]
        return outputs

    def stream(self, inputs: Mapping[str, Any], literals: Sequence[Any], timeout: float | None, pool: Pool) -> Items:
        try:
            _, _borrowed = self._entered(self._start, inputs, literals, timeout, pool)
            items: Any = _Items(self._next_item, itertools.repeat(pool))
            items.answer = functools.partial(self.program.answer, pool)
            outputs: list[Any] = yield from items
            return outputs
        except GeneratorExit:
            self._close(pool)
            return []
        except BaseException:
            pool.reclaim()
            raise

    def _close(self, pool: Pool) -> None:
        """Each reference is given up in the ordinary way, so the leak check still counts."""
        if pool.context.pause:
            pool.context.is_closing = True
            self._step(pool, self.program.program.main)
        if pool.live and self.program.binding.checks_leaks:
            error = leak_error(pool.held(), self._artifact.origins)
            pool.reclaim()
            raise error

    def _entered(
        self,
        function: Callable[..., Any],
        inputs: Mapping[str, Any],
        literals: Sequence[Any],
        timeout: float | None,
        pool: Pool,
    ) -> tuple[Any, list[Any]]:
        """What the function gives, and the arrays that it has borrowed."""
        given = [*map(inputs.__getitem__, self._names), *map(literals.__getitem__, self.weight_slots)]
        pool.timeout = timeout
        if timeout == 0:
            self._converted(given)
            raise located(timed_out(timeout), self._artifact.body.instructions[0].label)
        result = function(pool, nanoseconds(timeout), *given)
        if result is None:
            given = self._converted(given)
            result = function(pool, nanoseconds(timeout), *given)
            assert result is not None, "native code and Python disagree on whether the inputs fit"
        return result, given

    def _converted(self, given: Sequence[Any]) -> list[np.ndarray]:
        named: Named = {}
        arrays = []
        for number, (value, port) in enumerate(zip(given, self._ports, strict=False)):
            if number in self._artifact.written:
                check_writable(value, port)
            arrays.append(array := as_array(value, port, self._device))
            check_shape(array.shape, port, named)
        return [*map(_plain, [*arrays, *given[len(arrays) :]])]


def _plain(array: np.ndarray) -> np.ndarray:
    dtype = usual(array.dtype)
    return np.asarray(array).astype(dtype, copy=False).view(dtype)
