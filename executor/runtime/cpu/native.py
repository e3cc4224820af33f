"""The generated runtime, as this process has loaded it. It stays for good, since the worker threads run its code."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import c_int64, c_void_p, py_object
from typing import Any

import numpy as np
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from pir.base import forks
from pir.executor.abi import Host
from pir.executor.runtime.addresses import Address, function_address
from pir.executor.runtime.cpu.elf import Image
from pir.executor.runtime.cpu.python_records import METH_FASTCALL, Known, PyMethodDef
from pir.executor.runtime.systems import system

_SCALAR, _NEW_FROM_DESCR, _SET_BASE_OBJECT = 60, 94, 282
"""Their places in the table of NumPy's C interface."""
_ADDRESS = "address"


def _of_python(name: str, returns: Any, *parameters: Any) -> Callable[..., Any]:
    return ctypes.PYFUNCTYPE(returns, *parameters)((name, ctypes.pythonapi))


@functools.cache
def _in_libraries(name: str) -> int:
    exported = system.SPELLINGS.get(name, name)
    return next(filter(None, (function_address(library, exported) for library in system.libraries())), 0)


class _Holder(int):
    held: object


class Runtime:
    """Its functions take and give integers, and keep the GIL. `compile/cpu/support/pool.py` says what each does."""

    def __init__(self, object_files: Sequence[bytes]) -> None:
        self.object_files = list(object_files)
        self._image = Image(object_files, lambda name: _in_libraries(name) or function_address(ctypes.pythonapi, name))
        self._routines: dict[bytes, Image] = {}
        self._methods: dict[str, PyMethodDef] = {}
        self.host = Host(
            allocate=function_address(ctypes.pythonapi, "PyMem_RawMalloc"),
            free=function_address(ctypes.pythonapi, "PyMem_RawFree"),
            trim=_in_libraries("malloc_trim"),
            poll=self._image.address("pir_python_poll"),
            python=self._image.address("pir_python_call"),
            overwriting=self._image.address("pir_python_overwriting"),
        )
        self._introduce_python()

        self.create, self.begin = self.function("pir_pool_create", 1), self.function("pir_run_begin", 2)
        self.take, self.give = self.function("pir_pool_take", 3), self.function("pir_pool_give", 2)
        self.release, self.charge = self.function("pir_pool_release", 2), self.function("pir_pool_charge", 2)
        self.records, self.excess = self.function("pir_pool_records", 1), self.function("pir_pool_excess", 2)
        self.make_room, self.evict = self.function("pir_pool_make_room", 2), self.function("pir_pool_evict", 2)
        self.reclaim, self.clear = self.function("pir_pool_reclaim", 1), self.function("pir_pool_clear", 1)
        self.shrink = self.function("pir_pool_shrink", 1)
        self.expect_to_lose = self.function("pir_pool_expect_to_lose", 2)
        self.array_owned, self.array_tidy = self.function("pir_arrays_owned", 4), self.function("pir_arrays_tidy", 4)
        self.array_release = self.function("pir_arrays_release", 2)
        self.owner_of = ctypes.PYFUNCTYPE(py_object, c_int64)(self._image.address("pir_python_owner_of"))
        self.take_out = ctypes.PYFUNCTYPE(py_object, c_int64, c_int64, py_object, c_int64, c_void_p, c_int64)(
            self._image.address("pir_python_take_out")
        )
        forks.watch(self)

    def after_fork(self) -> None:
        self.function("pir_team_forget", 0)()

    def function(self, name: str, count: int, keeps_the_gil: bool = True) -> Callable[..., int]:
        prototype = ctypes.PYFUNCTYPE if keeps_the_gil else ctypes.CFUNCTYPE
        return prototype(c_int64, *[c_int64] * count)(self._image.address(name))

    def _introduce_python(self) -> None:
        capsule = _multiarray_umath._ARRAY_API
        table = Address(_of_python("PyCapsule_GetPointer", c_void_p, py_object, c_void_p)(capsule, None))
        known = Known.from_address(self.function("pir_python_objects", 0)())
        known.host, known.address = ctypes.addressof(self.host), id(_ADDRESS)
        known.ndarray, known.int, known.bool = id(np.ndarray), id(int), id(bool)
        known.dict, known.exception = id(dict), id(Exception)
        known.none, known.true, known.stop_iteration = id(None), id(True), id(StopIteration)
        known.float, known.item, known.new_scalar = id(float), id(np.generic.item), table[_SCALAR]
        known.new_array, known.set_base = table[_NEW_FROM_DESCR], table[_SET_BASE_OBJECT]

    def builtin(
        self, name: str, record: ctypes.Structure, kept: object, flags: int = METH_FASTCALL
    ) -> Callable[..., Any]:
        """A function of the binding, as a built-in one that works on `record`. `kept` holds all that the record points at."""
        address = _Holder(ctypes.addressof(record))
        address.held = record, kept
        method = PyMethodDef(name.encode(), self._image.address(f"pir_{name}"), flags)
        method = self._methods.setdefault(name, method)
        return _new_builtin(ctypes.addressof(method), address, None)

    def link(self, routines: Sequence[bytes], object_files: Sequence[bytes]) -> Image:
        """Loads a program. The `routines` are the same for many programs, and are loaded once."""

        def in_runtime(name: str) -> int:
            return self._image.address(name) or _in_libraries(name)

        for routine in routines:
            if routine not in self._routines:
                self._routines.setdefault(routine, Image([routine], in_runtime))
        shared = [self._routines[routine] for routine in routines]
        return Image(object_files, lambda name: next(filter(None, (x.address(name) for x in shared)), in_runtime(name)))


_new_builtin = _of_python("PyCFunction_NewEx", py_object, c_void_p, py_object, c_void_p)
_loaded: list[Runtime] = []


def load(object_files: Sequence[bytes]) -> None:
    _loaded.append(Runtime(object_files))
    ctypes.pythonapi.Py_IncRef(py_object(_loaded[0]))  # workers still spin, and arrays are freed, as Python shuts down


def is_loaded() -> bool:
    return bool(_loaded)


def runtime() -> Runtime:
    """`store.runtime_code` has loaded it before anything is made ready to run."""
    return _loaded[0]
