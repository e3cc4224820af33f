"""A program's machine code in this process, and what answers when it calls back."""

from __future__ import annotations

import ctypes
import functools
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pir.base.callbacks import callback_for, raise_error
from pir.base.dtypes import usual
from pir.base.units import format_bytes
from pir.errors import MemoryLimitError, PirError, RunError, describe
from pir.executor.abi import HEADER_BYTES, MOST_THREADS, WORD, Fault, Program, descriptor_words
from pir.executor.artifact import MAIN, Artifact, ErrorSite, InFrame, Label, filled, is_in_place
from pir.executor.port_table import port_table
from pir.executor.runtime import blas
from pir.executor.runtime.addresses import ALL_MEMORY, Address, address_of, view_at
from pir.executor.runtime.arrays import HostArray
from pir.executor.runtime.boundary import changed_shape
from pir.executor.runtime.cpu.cores import usable_cores
from pir.executor.runtime.cpu.native import runtime
from pir.executor.runtime.cpu.python_records import Binding, Event, PortTypes
from pir.executor.runtime.frame import timed_out
from pir.executor.runtime.interpreter import FAILURES, located
from pir.executor.runtime.journal import Journal
from pir.executor.runtime.leaks import leak_error
from pir.executor.runtime.memory import HOST, Form
from pir.executor.runtime.pool import Pool
from pir.executor.runtime.python_calls import called
from pir.executor.runtime.replies import Answer, item_maker

_NUMBERS = {
    np.dtype(float): id(float),
    np.dtype(complex): id(complex),
    np.dtype(np.int64): id(int),
    np.dtype(bool): id(bool),
}


class NativeProgram:
    """`literals` has an array for each that the code reads."""

    def __init__(
        self,
        artifact: Artifact,
        literals: Sequence[np.ndarray | None],
        threads: int | None,
        check_leaks: bool,
        journal: Journal | None,
    ) -> None:
        code = artifact.code
        assert code
        if code.blas_functions - {"gemm", "syrk"}:
            blas.offer_factorisations()
        elif code.blas_functions:
            blas.offer_products()
        self.image, self.sends, self._sites = runtime().link(code.routines, code.objects), code.sends, code.sites
        self.nesters = [item_maker(send.form, len(send.parts), send.reply) for send in code.sends]
        self._origins = artifact.origins
        self._kept: list[object] = [literals]
        """All that the records point at."""
        self.binding = Binding(
            callback=self._id(_Callback(artifact, journal)),
            nesters=self._words(map(self._id, self.nesters)),
            threads=min(threads or usable_cores(), MOST_THREADS) if code.is_parallel else 1,
            checks_leaks=check_leaks,
        )
        self.program = self._with_ports(artifact) if code.main else Program(frame_words=code.frame_words)
        self.program.literals = self._words(0 if x is None else address_of(x) for x in literals)
        self.address = self.binding.program = ctypes.addressof(self.program)

    def _with_ports(self, artifact: Artifact) -> Program:
        program, ports, sends, values = port_table(artifact)
        program.main, program.ports, program.sends = self.image.address(MAIN), self._copy(ports), self._copy(sends)
        dtypes = [usual(value.dtype) for value in values]
        rows = [PortTypes(self._id(dtype), id(dtype.type), _NUMBERS.get(dtype)) for dtype in dtypes]
        self.binding.types = self._copy(b"".join(map(bytes, rows)))
        return program

    def _id(self, x: object) -> int:
        self._kept.append(x)
        return id(x)

    def _copy(self, data: bytes) -> int:
        self._kept.append(array := np.frombuffer(data, np.int64).copy())
        return address_of(array)

    def _words(self, numbers: Iterator[int]) -> int:
        return self._copy(np.array([*numbers], np.int64).tobytes())

    def label_of_send(self, number: int) -> Label:
        return self._sites[self.sends[number].site - 1].label

    def answer(self, pool: Pool, arrays: Answer) -> None:
        """Leaves copies of a reply for the code that has paused. An item that takes no reply ignores it."""
        number = pool.context.send
        send = self.sends[number]
        if arrays is None or send.reply is None:
            return
        pool.origins = self._origins
        try:
            for array, place, origin in zip(arrays, send.reply_parts, send.reply.origins, strict=True):
                _leave_copy(pool, place, array, origin)
        except FAILURES as error:
            raise located(error, self.label_of_send(number)).with_traceback(None) from None
        pool.context.is_answered = True

    def builtin(self, name: str) -> Callable[..., Any]:
        """One of the functions in `compile/cpu/hosts/python.py`."""
        return runtime().builtin(f"python_{name}", self.binding, self)


def read_descriptor(frame: int, value: InFrame) -> tuple[int, np.ndarray]:
    """The header and the elements of a tensor."""
    rank = value.rank or 0
    words = struct.unpack_from(f"{descriptor_words(rank)}q", ALL_MEMORY, frame + (value.descriptor - 1) * WORD)
    return words[0], view_at(words[1], words[2 : 2 + rank], value.dtype, words[2 + rank :])


def _copy_of(pool: Pool, value: InFrame) -> Any:
    if value.rank is None:
        items = HostArray(pool, value.dtype, Address(pool.context.frame)[value.descriptor])
        return [tensor.copy() for tensor in items.tensors()]
    return read_descriptor(pool.context.frame, value)[1].copy()


def _leave_result(pool: Pool, place: InFrame, result: np.ndarray, origin: int) -> None:
    if is_in_place(place):
        ctypes.memmove(pool.context.frame + place.descriptor * WORD, address_of(result), result.itemsize)
    else:
        _leave_copy(pool, place, result, origin)


def _leave_copy(pool: Pool, place: InFrame, array: np.ndarray, origin: int) -> None:
    buffer = pool.take(Form(array.shape, usual(place.dtype), HOST), origin)
    np.copyto(buffer.array, array)
    header, address = pool.header_of(buffer), pool.context.frame + place.descriptor * WORD
    struct.pack_into(f"{2 + array.ndim}q", ALL_MEMORY, address - WORD, header, header + HEADER_BYTES, *array.shape)


class _Callback:
    def __init__(self, artifact: Artifact, journal: Journal | None) -> None:
        assert artifact.code
        self._artifact, self._code, self._journal = artifact, artifact.code, journal

    def __call__(self, pool: Pool, event: int) -> None:
        context = pool.context
        if event == Event.OVERWRITING:
            assert self._journal
            self._journal.note(*[read_descriptor(context.frame, x)[1] for x in self._code.sends[context.send].parts])
        elif event == Event.CALL:
            self._call_python(pool, self._code.sites[context.send - 1])
        elif event == Event.POLL and pool.generators:  # other threads get their turn
            pool.generators.let_go()
            time.sleep(0)
            pool.generators.hold()
        elif event == Event.FAILED:
            site = self._code.sites[context.site - 1] if context.site else None
            raise located(self._error(pool, site), site.label) if site else self._error(pool, None)

    def _call_python(self, pool: Pool, site: ErrorSite) -> None:
        call = site.python
        assert call
        place = site.label.place
        run = callback_for(call.function).run if call.function else functools.partial(raise_error, call.error, place)
        results = called(run, [_copy_of(pool, x) for x in call.operands], pool, place)
        pool.origins = self._artifact.origins
        try:
            for result, target, origin in zip(results, call.results, call.origins, strict=True):
                _leave_result(pool, target, result, origin)
        except FAILURES as error:
            raise located(error, site.label).with_traceback(None) from None

    def _error(self, pool: Pool, site: ErrorSite | None) -> PirError:
        fault, details = pool.context.fault, pool.context.details
        pool.origins = self._artifact.origins
        assert fault != Fault.RELEASED_TWICE, "native code released a buffer twice"
        if fault in (Fault.LIMIT, Fault.NO_MEMORY):
            return pool.shortage()
        if fault == Fault.TIMEOUT:
            return timed_out(pool.timeout)
        if fault == Fault.LEAK:
            return leak_error(pool.held(), pool.origins)
        if fault == Fault.STACK:
            found, needed = format_bytes(details[0]), format_bytes(details[0] + details[1])
            return RunError(
                f"this code needs {needed} of stack, but the thread has {found}: raise threading.stack_size"
            )
        if fault == Fault.SIZE:
            return self._changed_shape(pool, details[0])
        assert site
        kind = MemoryLimitError if site.out_of_memory else RunError
        return kind(describe(site.message, filled(site.details, iter(details))))

    def _changed_shape(self, pool: Pool, row: int) -> PirError:
        main = self._code.main
        assert main
        output = row - len(main.inputs) - len(main.weights)
        number = next(number for number, other in self._artifact.written.items() if other == output)
        shape = read_descriptor(pool.context.frame, main.outputs[output])[1].shape
        return changed_shape(self._artifact.inputs[number][0].name, shape)
