"""Makes libraries, and calls them through ctypes as C would."""

import ctypes
import json
import shutil
import subprocess
import sys
from ctypes import POINTER, Structure, byref, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p

import numpy as np
import pytest

import pir
from pir.base.dtypes import named

needs_cc = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="it needs Linux, and cc")
OK, DONE, LOAD, INPUT, RUN, MEMORY, TIMEOUT, CANCELLED, LEAK = range(9)
CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}


class Tensor(Structure):
    _fields_ = [
        ("data", c_void_p),
        ("device", c_int),
        ("device_id", c_int),
        ("ndim", c_int),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", ctypes.c_uint64),
    ]


class Options(Structure):
    _fields_ = [
        ("size", c_size_t),
        ("threads", c_int),
        ("memory_limit", c_size_t),
        ("timeout", c_double),
        ("weights", c_char_p),
        ("check_leaks", c_int),
        ("allocate", c_void_p),
        ("free", c_void_p),
    ]


class Failure(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


def tensor(x, **changes):
    if isinstance(x, Tensor):
        return x
    x = np.asarray(x)
    words = c_int64 * x.ndim
    shape, strides = words(*x.shape), words(*(stride // x.itemsize for stride in x.strides))
    code = CODES[x.dtype.name.rstrip("0123456789")]
    result = Tensor(
        x.ctypes.data, 1, 0, x.ndim, code, 8 * x.itemsize, 1, shape, None if x.flags.c_contiguous else strides
    )
    result.array = x
    for name, value in changes.items():
        setattr(result, name, value)
    return result


def array(x):
    """A copy of a row-major tensor."""
    kind = next(name for name, code in CODES.items() if code == x.code)
    result = np.empty(x.shape[: x.ndim], named(kind if kind == "bool" else f"{kind}{x.bits}"))
    assert (x.device, x.lanes, x.byte_offset) == (1, 1, 0)
    assert not result.size or [n * result.itemsize for n in x.strides[: x.ndim]] == list(result.strides)
    ctypes.memmove(result.ctypes.data, x.data, result.nbytes)
    return result


class Caller:
    """A model with one runner."""

    def __init__(self, path, **options):
        self.c = c = ctypes.CDLL(str(path))
        c.pir_error.restype = c.pir_signature.restype = c_char_p
        c.pir_shrink.restype = c.pir_reserved.restype = c_size_t
        self.model, self.runner = c_void_p(), c_void_p()
        self.signature = json.loads(c.pir_signature(None))
        options = Options(**{"size": ctypes.sizeof(Options), "check_leaks": 1} | options)
        self.check(c.pir_open(byref(options), byref(self.model)))
        self.check(c.pir_runner_new(self.model, byref(self.runner)))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.c.pir_runner_free(self.runner)
        self.c.pir_close(self.model)

    def check(self, status):
        if status > DONE:
            assert self.memory()[0] == 0
            raise Failure(status, self.c.pir_error(self.runner).decode())
        return status

    def memory(self):
        live, peak = c_size_t(), c_size_t()
        self.c.pir_memory(self.runner, byref(live), byref(peak))
        return live.value, peak.value

    def _inputs(self, inputs):
        self._kept = [*map(tensor, inputs)]
        return (Tensor * len(inputs))(*self._kept), c_size_t(len(inputs))

    def run_raw(self, *inputs):
        outputs = (Tensor * len(self.signature["outputs"]))()
        self.check(self.c.pir_run(self.runner, *self._inputs(inputs), outputs, c_size_t(len(outputs))))
        return list(outputs)

    def run(self, *inputs):
        return [*map(array, self.run_raw(*inputs))]

    def start(self, *inputs):
        self.check(self.c.pir_start(self.runner, *self._inputs(inputs)))

    def next_raw(self):
        item = (Tensor * max(len(kind["tensors"]) for kind in self.signature["items"]))()
        if self.check(self.c.pir_next(self.runner, item, c_size_t(len(item)))) == DONE:
            return None
        return [part for part in item if part.bits]

    def send_raw(self, *reply):
        """The status, and the item."""
        item = (Tensor * max(len(kind["tensors"]) for kind in self.signature["items"]))()
        parts = [*map(tensor, reply)]
        given = (Tensor * len(parts))(*parts), c_size_t(len(parts))
        return self.c.pir_send(self.runner, *given, item, c_size_t(len(item))), [part for part in item if part.bits]

    def items(self):
        return [[*map(array, item)] for item in iter(self.next_raw, None)]

    def results(self):
        outputs = (Tensor * len(self.signature["outputs"]))()
        self.check(self.c.pir_results(self.runner, outputs, c_size_t(len(outputs))))
        return [*map(array, outputs)]


def made(program, folder, name="model", **options):
    """The executable, and the path of its library."""
    exe = pir.compile(program, **options)
    exe.save(path := folder / f"lib{name}.so")
    return exe, path


def failure(call, *arguments, **options):
    with pytest.raises(Failure) as caught:
        call(*arguments, **options)
    return caught.value.status, str(caught.value)


def assert_same_bits(actual, expected):
    assert [(x.dtype, x.shape, x.tobytes()) for x in actual] == [
        (x.dtype, x.shape, x.tobytes()) for x in map(np.asarray, expected)
    ]


def output_of(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def conversing():
    """Adds each reply's rows, times its scale, to those so far, and sends them all. A negative scale ends it."""
    b = pir.Builder()

    def trip(_, rows):
        is_sent, reply = b.send(rows, reply={"rows": rows, "scale": np.float32(0)})
        rows = b.if_(is_sent, lambda: b.concat([rows, reply["rows"] * reply["scale"]]), lambda: rows)
        return reply["scale"] >= 0, rows

    first = b.input("first", "float32", [None, None])
    rows = b.while_(lambda goes_on, _: goes_on, trip, (True, first))[1]
    b.send(b.dim(rows, 0))
    return b.build(rows)


def layers():
    """Its weights need a file, and its products the threads."""
    rng, b = np.random.default_rng(0), pir.Builder()
    x = b.input("x", "float32", ["rows", 128])
    for name in "uv":
        x = b.tanh(x @ b.weight(name, rng.normal(0, 0.1, (128, 128)).astype(np.float32)))
    return b.build(x)


def growing():
    """Streams `count` ever longer copies of `x`, and adds their number to its state. Gives the state before that."""
    b = pir.Builder()
    x, count, total = b.input("x", "float32", [None]), b.input("count", "int64", []), b.state("total", 0)

    def trip(i, y):
        y = b.concat([y, x], axis=0)
        b.send((i, y))
        b.assign(total, b.current(total) + 1)
        return i + 1, y

    b.while_(lambda i, y: i < count, trip, (0, x))
    return b.build(total)
