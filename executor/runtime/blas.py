"""The BLAS and the LAPACK in this process: their functions, for native code, and how many threads they use."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from pir.executor.abi import BLAS_FUNCTIONS, ThreadCount
from pir.executor.runtime.addresses import function_address
from pir.executor.runtime.cpu.native import runtime

_AFFIXES = list(itertools.product(("scipy_", ""), ("64_", "")))
"""What builds of OpenBLAS put around their names."""
_Getter, _Setter = ctypes.CFUNCTYPE(ctypes.c_int), ctypes.CFUNCTYPE(None, ctypes.c_int)
_counts: dict[int, ThreadCount] = {}
"""One for each library, by the address of its setter."""


def _openblas_count(library: ctypes.CDLL) -> ThreadCount | None:
    for prefix, suffix in _AFFIXES:
        getter, setter = (
            function_address(library, f"{prefix}openblas_{x}_num_threads{suffix}") for x in ("get", "set")
        )
        if getter and setter:
            return _counts.setdefault(setter, ThreadCount(getter, setter))
    return None


def _offer(functions: dict[str, int], count: ThreadCount | None) -> None:
    host = runtime().host
    host.blas_threads = ctypes.addressof(count) if count else None
    for name, address in functions.items():
        setattr(host, name, address)


@functools.cache
def offer_products() -> bool:
    """Puts NumPy's OpenBLAS into the host's table, if the system lets it be found through NumPy. That costs nothing."""
    library = ctypes.CDLL(_multiarray_umath.__file__)
    for prefix, suffix in _AFFIXES:
        functions = {name: function_address(library, f"{prefix}{name}_{suffix}") for name in BLAS_FUNCTIONS}
        if all(functions.values()) and (count := _openblas_count(library)):
            _offer(functions, count)
            return True
    return False


@functools.cache
def offer_factorisations() -> None:
    """The same, and failing that the LAPACK that SciPy exports on every system. Without SciPy, plain loops do the work."""
    if offer_products():
        return
    try:
        from scipy.linalg import cython_blas, cython_lapack
    except ImportError:
        return
    capsules = cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__
    name_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    open_ = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    # Products stay with pir's own routine, so that their results do not depend on what else the process has compiled.
    wanted = [name for name in BLAS_FUNCTIONS if not name.endswith("gemm")]
    libraries = sorted(_controllers(), key=lambda item: "scipy.libs" not in item.filepath.lower())
    count = _count_of(libraries[0]) if libraries else None
    _offer({name: open_(capsules[name], name_of(capsules[name])) for name in wanted}, count)


def _controllers() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


_callbacks: dict[str, tuple[Any, Any]] = {}
"""The getter and the setter of each library that is not OpenBLAS, by its path."""


def _count_of(controller: Any) -> ThreadCount:
    if count := _openblas_count(controller.dynlib):
        return count
    made = _Getter(controller.get_num_threads), _Setter(controller.set_num_threads)
    getter, setter = (
        ctypes.cast(x, ctypes.c_void_p).value or 0 for x in _callbacks.setdefault(controller.filepath, made)
    )
    return _counts.setdefault(setter, ThreadCount(getter, setter))


@functools.cache
def _limiters() -> tuple[list[int], Callable[..., int], Callable[..., int]]:
    """The address of each library's count, and the runtime's two functions on one. Native code calls them too."""
    limit = runtime().function("pir_blas_limit_threads", 2, keeps_the_gil=False)
    restore = runtime().function("pir_blas_restore_threads", 1, keeps_the_gil=False)
    return [ctypes.addressof(_count_of(controller)) for controller in _controllers()], limit, restore


@contextmanager
def limited(threads: int) -> Iterator[None]:
    """For reference kernels, which call these libraries through NumPy and SciPy."""
    counts, limit, restore = _limiters()
    with ExitStack() as stack:
        for count in counts:
            limit(count, threads)
            stack.callback(restore, count)
        yield


def _after_fork() -> None:
    """The runs of the parent's other threads never end in the child."""
    for count in _counts.values():
        if count.users:
            _Setter(count.set)(count.before)
        count.lock = count.users = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
