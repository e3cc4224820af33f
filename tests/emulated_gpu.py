"""A GPU for machines without one: strict arrays in host memory, and the generated kernels compiled by g++.

The threads of a block take turns as fibres, so barriers, shuffles and shared memory work; races do not show.
`pytest -p emulated_gpu`, with PIR_TEST_DEVICES=cuda, runs any test on it.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import shutil
import struct
import subprocess
import tempfile
import types
from pathlib import Path

import numpy as np

from pir.executor.cuda import device
from pir.executor.cuda.calls import Launch
from pir.executor.cuda.gpu import Gpu
from pir.executor.runtime.cpu.host import host
from pir.executor.runtime.memory import HOST
from pir.weights.layout import aligned_empty


def _compiler():
    """A g++ whose libraries this Python can load. Under an emulator, the one on the PATH is the outer machine's."""
    path = shutil.which("g++")
    if path is None:
        return None
    machine = subprocess.run([path, "-dumpmachine"], capture_output=True, text=True).stdout
    return path if machine.startswith("x86_64") == host().is_x86 else None


COMPILER = _compiler()
MATH = "fabs rint floor ceil sqrt exp log log1p expm1 tanh erf sin cos tan asin acos atan sinh cosh asinh acosh atanh"
MATH += " cbrt log2 log10 erfc lgamma tgamma hypot atan2"

HEAD = "".join(
    f"#define {name}{f} __builtin_{name}{f}\n" for name in [*MATH.split(), "fmod", "pow", "fma"] for f in ("", "f")
)
HEAD += r"""
#include <setjmp.h>
#include <ucontext.h>
#define memcpy __builtin_memcpy
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(n)
#define __shared__ static
static struct { unsigned x, y; } threadIdx, blockIdx, gridDim;
static jmp_buf scheduler, fibres[256];  // swapcontext makes a system call each time, so it only starts the fibres
static void __syncthreads() { if (!_setjmp(fibres[threadIdx.x])) _longjmp(scheduler, 1); }
static unsigned __shfl_xor_sync(unsigned, unsigned value, int distance) {
  static unsigned boards[2][256], turns[256];
  unsigned* board = boards[turns[threadIdx.x]++ % 2];
  board[threadIdx.x] = value;
  __syncthreads();
  return board[threadIdx.x ^ distance];
}
static unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (unsigned __int128)a * b >> 64; }
template <class T> T atomicAdd(T* p, T x) { T old = *p; *p += x; return old; }
template <class T> T atomicCAS(T* p, T was, T now) { T old = *p; if (old == was) *p = now; return old; }
static float from_half(unsigned short x) { _Float16 y; memcpy(&y, &x, 2); return y; }
template <class T> unsigned short to_half(T x) { _Float16 y = x; unsigned short z; memcpy(&z, &y, 2); return z; }
"""
TAIL = r"""
static const Params* given;
static int running;
static void fibre() { for (;;) { __syncthreads(); run(*given); --running; } }
static void start() {
  static char stacks[THREADS][16384];
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
  makecontext(&context, fibre, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}
static void resume() { if (!_setjmp(scheduler)) _longjmp(fibres[threadIdx.x], 1); }
template <class P> auto has_no_barrier(const P* p, int) -> decltype(p->lanes == 1) { return p->lanes == 1; }
template <class P> bool has_no_barrier(const P*, long) { return false; }  // a whole loop
extern "C" int argument_bytes() { return sizeof(Params); }
extern "C" int launch(const Params* p, unsigned x, unsigned y) {
  static bool started;
  given = p, gridDim = {x, y};
  for (blockIdx.y = y; blockIdx.y--;) for (blockIdx.x = x; blockIdx.x--;) {  // no kernel may count on their order
    if (has_no_barrier(p, 0)) { for (threadIdx.x = THREADS; threadIdx.x--;) run(*p); continue; }
    for (threadIdx.x = 0; !started && threadIdx.x < THREADS; ++threadIdx.x) start();
    started = true;
    for (running = THREADS; running;) {
      if (running != THREADS) return 2;  // some threads have left, and others wait at a barrier
      for (threadIdx.x = 0; threadIdx.x < THREADS; ++threadIdx.x) resume();
    }
  }
  return 0;
}
"""


@functools.cache
def folder():
    """Where compiled kernels go. PIR_EMULATOR_CACHE keeps them from one test run to the next."""
    kept = os.environ.get("PIR_EMULATOR_CACHE")
    return types.SimpleNamespace(name=kept) if kept else tempfile.TemporaryDirectory()


@functools.cache
def compiled(source):
    path = Path(folder().name) / f"{hashlib.sha256((HEAD + source + TAIL).encode()).hexdigest()}.so"
    if not path.exists():
        command = [
            COMPILER,
            "-xc++",
            "-std=c++17",
            "-O0",
            "-w",
            "-shared",
            "-fPIC",
            "-fno-gnu-unique",
            "-Wl,-Bsymbolic",
        ]
        command += ["-nostdlib", "-", "-lm", "-lc", "-lgcc", "-o", f"{path}.{os.getpid()}"]
        done = subprocess.run(command, input=HEAD + source + TAIL, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr + source
        os.replace(f"{path}.{os.getpid()}", path)
    return ctypes.CDLL(str(path))


def at(address, shape, strides, dtype):
    address = address or 64  # an empty array's, which is never read. NumPy 2.1 writes through a null one.
    interface = {"data": (address, False), "shape": shape, "strides": strides, "typestr": dtype.str, "version": 3}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface)).view(dtype)


def wrap(result):
    if isinstance(result, tuple):
        return tuple(map(wrap, result))
    return StrictArray(np.asarray(result)) if isinstance(result, np.ndarray | np.generic) else result


def unwrap(item):
    if isinstance(item, np.ndarray):
        raise TypeError("a host array was passed to the GPU's library")
    if isinstance(item, tuple | list):
        return type(item)(map(unwrap, item))
    return item.inner if isinstance(item, StrictArray) else item


def strictly(function):
    return lambda *items, **named: wrap(function(*unwrap(items), **{k: unwrap(v) for k, v in named.items()}))


class StrictArray:
    """Like a CuPy array, but the host cannot read it by accident either."""

    __array_ufunc__ = None

    def __init__(self, inner, keep=None):
        self.inner, self.keep = inner, keep
        self.data = types.SimpleNamespace(ptr=inner.__array_interface__["data"][0])

    def __getattr__(self, name):
        if name in ("shape", "strides", "dtype", "size", "ndim", "nbytes", "itemsize"):
            return getattr(self.inner, name)
        if name == "flags":
            return types.SimpleNamespace(c_contiguous=self.inner.flags.c_contiguous)
        if name in ("reshape", "transpose", "squeeze", "swapaxes", "fill", "copy", "min", "max", "astype", "view"):
            return strictly(getattr(self.inner, name))
        raise AttributeError(f"an array on the GPU has no {name}")

    def __getitem__(self, key):
        return wrap(self.inner[unwrap(key)])

    def __setitem__(self, key, value):
        self.inner[unwrap(key)] = unwrap(value)

    def __len__(self):
        return len(self.inner)

    def __array__(self, *_, **__):
        raise TypeError("the host read an array on the GPU without a transfer")

    __bool__ = __int__ = __float__ = __index__ = __array__

    def get(self):
        return self.inner.copy()


class StrictLibrary:
    fft = types.SimpleNamespace(fft=strictly(np.fft.fft), ifft=strictly(np.fft.ifft))

    def __getattr__(self, name):
        return strictly(getattr(np, name))


class EmulatedGpu(Gpu):
    """Counts what a real GPU would be slow at."""

    def __init__(self):
        super().__init__(StrictLibrary())
        self.sources = set()
        self.waits = self.launches = self.gemms = self.captures = 0

    def allocate(self, size):
        return StrictArray(aligned_empty([size], np.dtype(np.uint8)))

    def view(self, raw, shape, dtype):
        return StrictArray(HOST.view(raw.inner, shape, dtype))

    def strided(self, array, offset, shape, strides):
        interface = at(array.data.ptr + offset, shape, strides, array.dtype).__array_interface__
        return StrictArray(
            np.asarray(types.SimpleNamespace(__array_interface__=interface, keep=array)).view(array.dtype)
        )

    def current(self):
        return contextlib.nullcontext()

    def owns(self, value):
        return isinstance(value, StrictArray)

    def adopt(self, value):
        return value if self.owns(value) else None

    def pinned(self, words):
        return np.empty(words, np.int64)

    def upload(self, out, array):
        assert out.flags.c_contiguous and array.flags.c_contiguous and out.dtype == array.dtype
        out.inner[...] = array

    def download(self, out, array):
        assert out.flags.c_contiguous and array.flags.c_contiguous and out.dtype == array.dtype
        self.wait()
        out[...] = array.inner

    def wait(self):
        self.waits += 1

    def load(self, source):
        with self.lock:
            self.sources.add(source)
            return compiled(source)

    def issue(self, calls, bases):
        with self.lock:
            for call in calls:
                words = [bases[base] + offset for base, offset in call.words]
                (self.launch if isinstance(call, Launch) else self.gemm)(call, words)

    def launch(self, call, words):
        self.launches += 1
        assert 0 < call.grid[0] < 1 << 31 and 0 < call.grid[1] < 1 << 16
        argument = struct.pack(f"{len(words)}q", *words) + call.rest
        assert len(argument) == call.function.argument_bytes()
        assert call.function.launch(argument, *call.grid) == 0

    def gemm(self, call, words):
        self.gemms += 1
        (m, n, k), size, matrices = call.sizes, call.dtype.itemsize, []
        described = zip(
            words, [(m, k), (k, n), (m, n)], [*call.transposed, False], call.leading, call.strides, strict=True
        )
        for address, shape, transposed, leading, stride in described:
            assert leading >= shape[transposed] > 0 and stride >= 0 and address % size == 0
            strides = (leading * size, size) if transposed else (size, leading * size)
            matrices.append(at(address, (call.batch, *shape), (stride * size, *strides), call.dtype))
        a, b, c = matrices
        c[...] = a.astype(np.float64) @ b.astype(np.float64)

    def capture(self, calls, bases):
        self.captures += 1
        bases = tuple(bases)

        def launch():
            self.issue(calls, bases)
            self.launches += 1 - sum(isinstance(call, Launch) for call in calls)  # a graph is one launch

        return launch

    def drawing_on(self, allocate):
        return contextlib.nullcontext()


def pytest_configure(config):
    gpu = EmulatedGpu()
    device.open_gpu = lambda: gpu
