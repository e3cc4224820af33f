"""The worker threads that share large kernels. There is one team for the process; their code is generated."""

from __future__ import annotations

import ctypes
import threading

from pir.base import forks

MOST_THREADS = 256

# The team's words. `DONE` counts all chunks that workers have ever finished. Words that different threads write are
# on different lines.
JOB, KERNEL, ARGUMENTS, TASKS, CHUNKS = range(5)
DONE, BUSY, BLAS_BUSY, WORKERS = 16, 32, 33, 48
ASLEEP, LOCK, WORKER_WORDS = 0, 1, 16
_Words = ctypes.c_uint64 * (WORKERS + WORKER_WORDS * MOST_THREADS)


class Team:
    def __init__(self) -> None:
        # Never freed: workers still read it while Python shuts down.
        allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("PyMem_RawMalloc", ctypes.pythonapi))
        self.address = (allocate(ctypes.sizeof(_Words) + 128) + 127) & -128
        self.worker = 0
        """The address of the function that a worker runs."""
        self._words = _Words.from_address(self.address)
        self.after_fork()
        forks.watch(self)

    def after_fork(self) -> None:
        ctypes.memset(self._words, 0, ctypes.sizeof(_Words))
        self._lock = threading.Lock()
        self.threads = 1

    def hire(self, threads: int) -> None:
        """Starts workers until there are `threads` threads with the caller. One that cannot start is done without."""
        api, address = ctypes.pythonapi, ctypes.c_void_p
        allocate = ctypes.PYFUNCTYPE(address)(("PyThread_allocate_lock", api))
        acquire = ctypes.PYFUNCTYPE(ctypes.c_int, address, ctypes.c_int)(("PyThread_acquire_lock", api))
        start = ctypes.PYFUNCTYPE(ctypes.c_ulong, address, address)(("PyThread_start_new_thread", api))
        with self._lock:
            for number in range(self.threads - 1, threads - 1):
                self._words[WORKERS + number * WORKER_WORDS + LOCK] = lock = allocate()
                acquire(lock, 0)
                start(self.worker, number)
                self.threads += 1


TEAM = Team()
