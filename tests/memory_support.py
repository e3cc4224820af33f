"""What the tests of memory share: tensors of one block each, and a check of the exact peak."""

import ctypes

import numpy as np
from support import assert_matches, checked

import pir
from pir.executor.abi import Host
from pir.executor.runtime.cpu.native import runtime
from pir.executor.runtime.pool import CheckedPool, Pool

LENGTH = 1 << 16
BLOCK = 4 * LENGTH
"""The bytes of one large tensor: 256 KiB, which the pool does not round up."""
PAGE = 4096
"""The large tensors of these tests are whole pages, and a run's scalars, of 64 bytes each, never fill one."""

X, Y = np.random.default_rng(0).integers(-9, 10, (2, LENGTH), np.int32)


def fresh(x):
    """A new tensor as large as `x`, from an op that is never fused or in place. It takes a value or an array."""
    return x.cumsum(0).astype(x.dtype)


def repeat(b, trips, body, *initial):
    """The values after `trips` trips of `body(i, *values)`."""
    results = b.while_(lambda i, *_: i < trips, lambda i, *values: (i + 1, *body(i, *values)), (0, *initial))
    return results[1:]


def program_of(build, inputs, dynamic=False):
    """The program of `build(b, **inputs)`, for inputs like these."""
    b = pir.Builder()
    arrays = {name: np.asarray(value) for name, value in inputs.items()}
    values = {name: b.input(name, x.dtype, [None] * x.ndim if dynamic else x.shape) for name, x in arrays.items()}
    return b.build(*build(b, **values))


def on_device(exe, inputs):
    """Copies of the inputs that a run can borrow. An array that it had to upload would count toward its peak."""
    device = exe._compiled.device
    arrays = {name: np.array(value) for name, value in inputs.items()}
    return {name: device.place(x, device.memory) if x.ndim else x for name, x in arrays.items()}


def watched_pool(may_allocate, base=CheckedPool, **fields):
    """A class of pools that ask `may_allocate(size)` before each allocation. `fields` replace those of the host."""
    malloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("PyMem_RawMalloc", ctypes.pythonapi))
    allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(lambda n: malloc(n) if may_allocate(n) else None)

    class Watched(base):
        def __init__(self, limit=None):
            host = Host.from_buffer_copy(runtime().host)
            for name, value in fields.items():
                setattr(host, name, value)
            super().__init__(limit, host)
            host.allocate = ctypes.cast(allocate, ctypes.c_void_p)

    return Watched


def counting_pool(sizes):
    """The same for pools that only note each size."""
    return watched_pool(lambda size: sizes.append(size) or True, Pool)


class Runs:
    """Runs programs at one level on one device, and checks their results and their memory."""

    def __init__(self, level, device):
        self.level, self.device = level, device

    def compile(self, build, inputs, dynamic=False, **options):
        return checked(program_of(build, inputs, dynamic), self.level, self.device, **options)

    def check(self, exe, inputs, expected, blocks):
        """Runs twice. `blocks` is the peak in large tensors: one number, or one for -O0 and one for the other levels."""
        nbytes = BLOCK * (blocks[min(self.level, 1)] if isinstance(blocks, tuple) else blocks)
        given = on_device(exe, inputs)
        for _ in range(2):
            assert_matches(exe.run(given), expected)
            assert_matches(list(given.values()), list(inputs.values()), rtol=0, atol=0)
            stats = exe.memory_stats()
            found = f"{stats}: {stats.peak_bytes / BLOCK:.3f} blocks, for {nbytes / BLOCK}"
            assert stats.live_bytes == 0, found
            if self.device != "cpu":  # its kernels take scratch of their own
                assert stats.peak_bytes <= nbytes + BLOCK // 2, found
            elif self.level == 2:  # the arena of small temporaries counts whole, and native code may save a copy
                assert stats.peak_bytes <= nbytes + BLOCK // 16, found
            else:
                assert stats.peak_bytes // PAGE * PAGE == nbytes, found

    def __call__(self, build, inputs, expected, blocks, dynamic=False, **options):
        self.check(exe := self.compile(build, inputs, dynamic, **options), inputs, expected, blocks)
        return exe
