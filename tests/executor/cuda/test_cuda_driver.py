"""What the CUDA device asks of CuPy and the driver, against a mock of them."""

import contextlib
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import mock_cupy
import numpy as np
import pytest
from emulated_gpu import COMPILER
from support import assert_matches

import pir
from pir.errors import InputError
from pir.executor.cuda import device

OPEN_GPU = device.open_gpu
X = np.arange(40, dtype=np.float32)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    if COMPILER is None:
        pytest.skip("the emulated GPU needs g++")
    monkeypatch.setenv("PIR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(device, "open_gpu", OPEN_GPU)
    return mock_cupy.install(monkeypatch)


def doubling(target="cuda"):
    b = pir.Builder()
    return pir.compile(b.build(b.input("x", "float32", [None]) * 2), target)


def in_a_new_thread(function):
    with ThreadPoolExecutor(1) as threads:
        return threads.submit(function).result()


@pytest.mark.parametrize("reader", [0, 1], ids=["on its own GPU", "on another"])
def test_an_output_is_not_freed_under_a_reader_on_another_stream(machine, reader):
    machine.setDevice(0)
    exe = doubling()
    outputs, read = exe.run({"x": X}), []
    machine.setDevice(reader)
    machine.queue(stream=5).append(lambda memory=outputs[0].inner: read.append(memory.copy()))
    machine.setDevice(1)
    outputs.clear()
    exe.try_shrink_memory()
    assert (machine.blocks, machine.misplaced_frees, machine.getDevice()) == ({}, 0, 1)
    machine.setDevice(reader)
    machine.streamSynchronize(5)
    assert_matches(read, [2 * X])


def test_dropped_outputs_are_freed_in_batches_and_large_ones_before_the_next_run(machine):
    allocator, exe, most = sys.modules["pir.executor.cuda.allocator"], doubling(), 0
    for _ in range(3 * allocator.ASIDE_BLOCKS):
        exe.run({"x": X})
        most = max(most, len(machine.blocks))
    assert most <= allocator.ASIDE_BLOCKS + 2 and 2 <= machine.device_waits <= 6
    large = device.open_gpu().allocate(allocator.ASIDE_BYTES + 1)
    address = large.data.ptr
    del large
    exe.run({"x": X})
    assert address not in machine.blocks


def test_memory_that_never_left_its_run_is_freed_with_no_wait(machine):
    gpu = device.open_gpu()
    with gpu.current():
        gpu.allocate(100)
        assert (machine.blocks, machine.waits) == ({}, 0)


@pytest.mark.parametrize("length", [3, 100_000])
def test_an_uploads_source_may_change_at_once(machine, length):
    gpu, source = device.open_gpu(), np.ones(length, np.float32)
    with gpu.current():
        outs = [gpu.xp.empty(source.shape, source.dtype) for _ in range(100)]
        for out in outs:
            gpu.upload(out, source)
            source += 1
        assert length > 3 or machine.waits == 1
    assert_matches(outs, [np.full(length, n, np.float32) for n in range(1, 101)])


def test_a_new_thread_makes_no_context_on_an_unused_gpu(machine):
    machine.setDevice(1)
    exe = doubling()

    def work():
        assert_matches(exe.run({"x": X}), [2 * X])
        exe.try_shrink_memory()
        return machine.getDevice()

    in_a_new_thread(work)
    assert machine.contexts == {1}
    machine.setDevice(0)
    assert in_a_new_thread(work) == 0  # now that the process uses that GPU, the thread goes back to it


@pytest.mark.parametrize("disturbed", [False, True])
def test_a_failed_capture_falls_back_on_plain_launches(machine, disturbed):
    def synchronise():
        with contextlib.suppress(mock_cupy.CudaError):
            machine.deviceSynchronize()

    if disturbed:
        machine.during_capture = lambda: in_a_new_thread(synchronise)
    b = pir.Builder()
    loop = b.while_(lambda i, x: i < 20, lambda i, x: (i + 1, b.tanh(x.cumsum(0))), (0, b.input("x", "float32", [20])))
    program, inputs = b.build(loop[1]), {"x": X[:20] / 99}
    assert_matches(pir.compile(program, "cuda").run(inputs), pir.compile(program, opt_level=0).run(inputs))
    assert (machine.graph_launches == 0) == disturbed and machine.captured is None


def test_memory_that_is_dropped_during_a_capture_does_not_spoil_it_and_is_freed_later(machine):
    gpu, exe = device.open_gpu(), doubling()
    held = [gpu.allocate(20 << 20), exe, *(exe.run({"x": X}) for _ in range(100))]
    del exe
    machine.begin_capture(None)
    before = machine.waits, len(machine.freed)
    held.clear()
    gc.collect()
    machine.end_capture()  # raises if it was spoiled
    assert (machine.waits, len(machine.freed)) == before
    gpu.trim()
    assert not machine.blocks


@pytest.mark.parametrize("capability", ["61", "70"])
def test_a_gpu_too_old_for_nvrtc_13_is_told_to_install_cuda12(machine, capability):
    machine.capability, machine.nvrtc_version, machine.architectures = capability, (13, 0), (75, 80, 90)
    with pytest.raises(InputError, match=rf'capability {capability[0]}\.{capability[1]}.*pip install "\.\[cuda12\]"'):
        doubling()


def test_kernels_are_cached_on_disk(machine, tmp_path):
    def compilations_of_a_new_process():
        sys.modules["pir.executor.cuda.driver"]._gpu.cache_clear()
        before = machine.compilations
        assert_matches(doubling().run({"x": X}), [2 * X])
        gc.collect()
        return machine.compilations - before

    assert [compilations_of_a_new_process() for _ in range(2)] == [1, 0]
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert compilations_of_a_new_process() == 1
    machine.capability = "80"
    assert compilations_of_a_new_process() == 1
    machine.nvrtc_version = (12, 10)
    assert compilations_of_a_new_process() == 1


# Other libraries' tensors


class JaxOnGpu:
    """Gives host memory only when DLPack asks for it."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, dl_device=None, **options):
        if dl_device != (1, 0):
            raise BufferError("the tensor is on a GPU")
        return self.array.__dlpack__(**options)


class TorchOnGpu:
    """As in PyTorch, `negated` is kept aside, and an export drops it."""

    def __init__(self, array, negated=False):
        self.array, self.negated = array, negated

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None):
        raise BufferError("the tensor is on a GPU")

    def resolve_neg(self):
        return TorchOnGpu(-self.array) if self.negated else self

    def cpu(self):
        return self.array

    def exported(self):
        gpu = device.open_gpu()
        gpu.upload(out := gpu.xp.empty(self.array.shape, self.array.dtype), self.array)
        return out


@pytest.mark.parametrize("tensor", [JaxOnGpu(X), TorchOnGpu(X), TorchOnGpu(-X, negated=True)])
def test_a_cpu_executable_takes_a_gpu_tensor(tensor):
    assert_matches(doubling("cpu").run({"x": tensor}), [2 * X])


def test_a_lazily_negated_gpu_tensor_keeps_its_sign(machine):
    assert_matches(doubling().run({"x": TorchOnGpu(-X, negated=True)}), [2 * X])


def test_pytorchs_own_lazy_negation_is_applied():
    torch = pytest.importorskip("torch")
    tensor = torch.complex(torch.zeros(40), torch.from_numpy(X)).conj().imag
    assert tensor.is_neg()
    assert_matches(doubling("cpu").run({"x": tensor}), [-2 * X])
