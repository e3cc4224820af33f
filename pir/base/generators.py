"""The random generators of one run. Native code draws from them with NumPy's own C functions, under their locks."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

ROUTINES = tuple(
    f"random_{name}"
    for name in (
        "beta binomial bounded_uint64_fill chisquare exponential f gamma geometric gumbel laplace logistic lognormal "
        "negative_binomial normal pareto poisson power rayleigh standard_cauchy standard_exponential standard_gamma "
        "standard_normal standard_t standard_uniform triangular uniform vonmises wald weibull"
    ).split()
)
"""From `numpy/random/distributions.h`."""


class Source(ctypes.Structure):
    """A generator, as native code knows it. The address of this record stands for the generator in a program."""

    _fields_ = [
        ("bits", ctypes.c_void_p),  # NumPy's `bitgen_t`
        ("spare", ctypes.c_void_p),  # a `Spare`, for a RandomState
        ("routines", ctypes.c_void_p),  # the address of each of `ROUTINES`; for Python's generator, a `Methods`
    ]


class Methods(ctypes.Structure):
    """Those of a `random.Random`, which take the GIL. They run no bytecode, so no signal can make them raise."""

    _fields_ = [("random", ctypes.c_void_p), ("getrandbits", ctypes.c_void_p)]


_RANDOM, _GETRANDBITS = ctypes.CFUNCTYPE(ctypes.c_double), ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)


class Spare(ctypes.Structure):
    """A RandomState makes normal numbers in pairs, and keeps the second."""

    _fields_ = [("is_kept", ctypes.c_int32), ("number", ctypes.c_double)]


@functools.cache
def _routines() -> ctypes.Array[ctypes.c_void_p]:
    """Null for each that this build of NumPy does not export."""
    try:
        library = ctypes.CDLL(np.random._generator.__file__)
    except (AttributeError, OSError):
        library = None
    found = [ctypes.cast(getattr(library, name, None) or 0, ctypes.c_void_p) for name in ROUTINES]
    return (ctypes.c_void_p * len(found))(*found)


def has_routine(name: str) -> bool:
    return bool(_routines()[ROUTINES.index(name)])


@functools.cache
def spare_offset() -> int | None:
    """Where a RandomState has its `Spare`. No interface tells, so it is looked for; None if it is not found."""
    state, mark = np.random.RandomState(0), 0.7310585786300049
    state.set_state({**state.get_state(legacy=False), "has_gauss": 1, "gauss": mark})
    memory = ctypes.string_at(id(state), type(state).__basicsize__)
    offset = memory.find(struct.pack("d", mark)) - Spare.number.offset
    if offset < 0:
        return None
    spare = Spare.from_address(id(state) + offset)
    was_kept = spare.is_kept
    return offset if (was_kept, state.standard_normal(), spare.is_kept) == (1, mark, 0) else None


_in_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Opened(NamedTuple):
    generator: Any
    bit_generator: Any
    records: list[object]


class Generators:
    """The run holds the locks of the generators that others can reach, but for while it is in Python or waits."""

    def __init__(self) -> None:
        self._opened: dict[int, _Opened] = {}
        self._shared: dict[int, int] = {}
        """The key of each that the run did not make, by its address."""
        self._made: dict[Hashable, int] = {}
        self._locks: list[Any] = []
        self._held: list[Any] = []

    def __getitem__(self, key: int) -> Any:
        return self._opened[key].generator

    def open(self, generator: Any) -> int:
        """Gives its key."""
        if id(generator) not in self._shared:
            key = self._shared[id(generator)] = self._add(generator)
            bits = self._opened[key].bit_generator
            if bits is not None and all(lock is not bits.lock for lock in self._locks):
                self._locks = sorted([*self._locks, bits.lock], key=id)  # all runs take them in one order
        return self._shared[id(generator)]

    def adopt(self, generator: Any, site: Hashable) -> int:
        """Gives the key of one that the run has made. The last one from the same `site` is no longer in use.

        Without a site, as in a recursion, each is kept until the run ends.
        """
        if site is not None:
            self._opened.pop(self._made.get(site, 0), None)
        key = self._made[site] = self._add(generator)
        return key

    def _add(self, generator: Any) -> int:
        source, bits = Source(), getattr(generator, "_bit_generator", None)
        records: list[object] = [source]
        if bits is None:
            functions = _RANDOM(generator.random), _GETRANDBITS(generator.getrandbits)
            methods = Methods(*(ctypes.c_void_p.from_buffer(function).value for function in functions))
            source.routines = ctypes.addressof(methods)
            records += functions, methods
        else:
            source.bits, source.routines = _in_capsule(bits.capsule, b"BitGenerator"), ctypes.addressof(_routines())
        if type(generator) is np.random.RandomState and (offset := spare_offset()) is not None:
            source.spare = id(generator) + offset
        self._opened[ctypes.addressof(source)] = _Opened(generator, bits, records)
        return ctypes.addressof(source)

    def hold(self) -> None:
        for lock in self._locks:
            self._held.append(lock)  # first, so that Ctrl-C cannot leave one held and unlisted
            lock.acquire()

    def let_go(self) -> None:
        while self._held:
            try:
                self._held.pop().release()
            except RuntimeError:  # Ctrl-C came while the run waited for it
                continue
