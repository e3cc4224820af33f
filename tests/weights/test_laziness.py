"""A weight stays in its file or its layout until its elements are needed, and a file that changes is noticed."""

import gc
import os
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx_support import model
from paddle_support import Export
from safetensors.numpy import load_file, save_file
from support import assert_matches

import pir
from pir.errors import LoadError
from pir.executor.executable import parts_of
from pir.weights import mapped, paging
from pir.weights.panels import Panels

RNG = np.random.default_rng(0)
SIZE, LAYERS = 512, 6
WEIGHTS = {f"w{i}": RNG.standard_normal((SIZE, SIZE), np.float32) / 24 for i in range(LAYERS)}
BYTES = sum(w.nbytes for w in WEIGHTS.values())
X = RNG.standard_normal((3, SIZE), np.float32)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows lets no mapped file change")
on_linux = pytest.mark.skipif(not os.path.exists("/proc/self/smaps"), reason="it reads resident pages from /proc")


def layers(x, weights):
    for w in weights:
        x = np.tanh(x @ w)
    return x


EXPECTED = [layers(X, WEIGHTS.values())]


def built(weights=WEIGHTS):
    b = pir.Builder()
    return b.build(layers(b.input("x", "float32", [None, SIZE]), [b.weight(name, weights[name]) for name in WEIGHTS]))


def write_onnx(folder, external=False):
    nodes = " ".join(f"p{i} = MatMul({f'y{i - 1}' if i else 'x'}, w{i}) y{i} = Tanh(p{i})" for i in range(LAYERS))
    proto = model(f"g(float[N, {SIZE}] x) => (y{LAYERS - 1}) {{{nodes}}}", **WEIGHTS)
    onnx.save(proto, folder / "m.onnx", save_as_external_data=external, location="m.data")
    return lambda: pir.load(folder / "m.onnx"), folder / ("m.data" if external else "m.onnx")


def write_paddle(folder):
    e = Export()
    y = e.input("x", X, [-1, SIZE])
    for name, w in WEIGHTS.items():
        y = e.op("tanh", e.op("matmul", y, e.weight(name, w)))
    e.fetch(y)
    e.save(folder, "m")
    return lambda: pir.load(folder / "m.json"), folder / "m.pdiparams"


def write_text(folder):
    built().save(folder / "m.pir")
    return lambda: pir.load(folder / "m.pir"), folder / "m.safetensors"


def write_safetensors(folder):
    save_file(WEIGHTS, folder / "m.safetensors")
    return lambda: built(pir.load_weights(folder / "m.safetensors")), folder / "m.safetensors"


WRITERS = {
    "onnx": write_onnx,
    "external": lambda folder: write_onnx(folder, external=True),
    "paddle": write_paddle,
    "text": write_text,
    "load_weights": write_safetensors,
}


@pytest.fixture(params=WRITERS)
def stored(request, tmp_path, monkeypatch):
    """A function that loads the model, and the file that has its weights. That counts as large."""
    monkeypatch.setattr(mapped, "LAZY_BYTES", 1 << 20)
    files = WRITERS[request.param](tmp_path)
    gc.collect()  # an executable of another test would lend its packed weights
    return files


def resident(path):
    """The bytes of a file that are pages of this process."""
    total, is_ours = 0, False
    with open("/proc/self/smaps") as lines:  # read whole, it would add megabytes to the peak that a test measures
        for line in lines:
            if line.endswith(f"{path}\n"):
                is_ours = True
            elif is_ours and line.startswith("Rss:"):
                total, is_ours = total + int(line.split()[1]), False
    return total << 10


def peak_of(action):
    """What it gives, and the most that it has allocated at once. A first call has imported what it needs."""
    action()
    gc.collect()
    tracemalloc.start()
    try:
        return action(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-BYTES // 2, os.SEEK_END)
        file.write(bytes(4096))


def truncate(path):
    os.truncate(path, 1000)


def replace(path):
    path.with_suffix(".new").write_bytes(bytes(path.stat().st_size))
    os.replace(path.with_suffix(".new"), path)


@on_linux
def test_loading_printing_and_differentiating_read_no_weight(stored):
    load, path = stored

    def inspect():
        program = load()
        return program, str(program), pir.grad(program, ["x", "w0"])

    kept, peak = peak_of(inspect)
    assert peak < BYTES / LAYERS and resident(path) < BYTES / LAYERS and kept


@on_linux
def test_compiling_holds_one_copy_and_lets_the_pages_go(stored, monkeypatch):
    (load, path), pack, seen = stored, Panels.pack, []

    def watched(self, whole):
        seen.append(resident(path))
        return pack(self, whole)

    monkeypatch.setattr(Panels, "pack", watched)
    exe, peak = peak_of(lambda: pir.compile(load()))
    assert peak < 1.3 * BYTES and len(seen) == 2 * LAYERS and max(seen) < BYTES / LAYERS
    assert (exe.memory_stats().weight_bytes, exe.memory_stats().mapped_weight_bytes) == (BYTES, 0)
    assert_matches(exe.run({"x": X}), EXPECTED, atol=1e-5)


@pytest.mark.parametrize("change", [overwrite, truncate])
def test_a_write_into_the_file_is_an_error_before_compiling(stored, change, tmp_path):
    load, path = stored
    program = load()
    change(path)
    for action in (pir.compile, lambda p: p.save(tmp_path / "other.pir"), lambda p: p.weights["w3"]):
        with pytest.raises(LoadError, match=f"{path.name}.*overwritten after it was loaded"):
            action(program)
    assert not (tmp_path / "other.safetensors").exists()


@pytest.mark.parametrize("change", [replace, os.remove])
def test_a_file_that_is_replaced_or_deleted_stays_readable(stored, change):
    load, path = stored
    program = load()
    change(path)
    assert_matches(program(x=X), EXPECTED, atol=1e-5)


@pytest.mark.parametrize("opt_level", [0, 2])
def test_once_it_is_compiled_a_program_needs_its_file_no_more(stored, opt_level):
    load, path = stored
    exe = pir.compile(program := load(), opt_level=opt_level)
    truncate(path)
    assert_matches(exe.run({"x": X}), EXPECTED, atol=1e-5)
    assert_matches([program.weights["w3"], exe.weights["w3"]], [WEIGHTS["w3"]] * 2, rtol=0, atol=0)


@on_linux
@pytest.mark.parametrize("wrt", [[], ["w0"], list(WEIGHTS)])
def test_new_weights_from_a_file_are_copied_once_and_checked(wrt, tmp_path):
    save_file(WEIGHTS, path := tmp_path / "new.safetensors")
    program = built({name: w / 2 for name, w in WEIGHTS.items()})
    exe = pir.compile(pir.value_and_grad(program, wrt) if wrt else program)
    new = dict(pir.load_weights(path))
    exe.weights.update(new)
    assert resident(path) < BYTES / LAYERS

    overwrite(path)
    with pytest.raises(LoadError, match="overwritten"):
        exe.weights.update(new)
    assert_matches([exe.weights[name] for name in WEIGHTS], list(WEIGHTS.values()))
    assert np.isclose(exe.run({"x": X})[0].sum(), EXPECTED[0].sum(), atol=1e-3)


@on_linux
def test_a_torch_module_has_its_own_weights_and_lets_the_pages_go(stored):
    pytest.importorskip("torch")
    load, path = stored
    layer = pir.to_torch(program := load())
    assert resident(path) < BYTES / LAYERS and program
    overwrite(path)
    assert_matches([x.detach().numpy() for x in map(layer.get_parameter, WEIGHTS)], list(WEIGHTS.values()))


def test_a_small_file_is_read_at_once(tmp_path):
    load, path = write_onnx(tmp_path)
    program = load()
    truncate(path)
    assert_matches(program(x=X), EXPECTED, atol=1e-5)


def test_loaded_tensors_notice_a_write(tmp_path):
    _, path = write_safetensors(tmp_path)
    tensors = pir.load_weights(path)
    w = tensors["w0"]
    overwrite(path)
    for action in (lambda: tensors["w0"], lambda: pir.quantise(w, "q8_0"), lambda: pir.jit(lambda x: x @ w.T)(X)):
        with pytest.raises(LoadError, match="overwritten after it was loaded"):
            action()


def test_a_compiled_program_is_printed_and_differentiated_packed_and_saved_one_weight_at_a_time(tmp_path):
    exe = pir.compile(program := built())
    assert peak_of(lambda: (str(program), pir.grad(program, ["x"])))[1] < BYTES / LAYERS
    for save in (lambda: program.save(tmp_path / "m.pir"), lambda: exe.weights.save(tmp_path / "m.safetensors")):
        assert peak_of(save)[1] < 2 * BYTES / LAYERS
        saved = load_file(tmp_path / "m.safetensors")
        assert_matches([saved[name] for name in WEIGHTS], [*WEIGHTS.values()], rtol=0, atol=0)


def held_bytes(*executables):
    arrays = {id(x): x.nbytes for exe in executables for x in parts_of(exe)[0].weight_arrays()}
    return sum(arrays.values())


def test_functions_and_gradients_share_the_weights_of_a_model():
    program = built()

    def once(x):
        return program(x=x)[0].sum()

    def twice(x):
        return once(program(x=x)[0])

    # A gradient comes between the two that read panels, and makes the program give its own up.
    functions = [pir.jit(once), pir.jit(pir.grad(once)), pir.jit(twice), pir.jit(pir.grad(twice))]
    first, slopes, second, more_slopes = (pir.compile(f.program(X)) for f in functions)
    assert held_bytes(first, second) < 1.01 * BYTES and held_bytes(slopes, more_slopes) < 1.01 * held_bytes(slopes)
    assert_matches(second.run({"x": X}), [layers(EXPECTED[0], WEIGHTS.values()).sum()], atol=1e-3)


def test_jit_functions_share_the_packed_form_of_a_mapped_weight(tmp_path):
    tensors = pir.load_weights(write_safetensors(tmp_path)[1])
    functions = pir.jit(lambda x: x @ tensors["w0"].T), pir.jit(lambda x: np.tanh(x @ tensors["w0"].T))
    executables = [pir.compile(f.program(X)) for f in functions]
    assert held_bytes(*executables) == BYTES / LAYERS
    assert_matches(executables[0].run({"x": X}), [X @ WEIGHTS["w0"].T], atol=1e-5)


def test_a_weight_that_was_tied_to_its_transpose_can_be_trained():
    w, b = WEIGHTS["w0"][:, :300].copy(), pir.Builder()
    program = b.build((b.input("x", "float32", [3, SIZE]) @ b.weight("a", w) @ b.weight("c", w.T)).sum())
    assert pir.compile(program).memory_stats().weight_bytes < 2.1 * w.nbytes
    exe = pir.compile(pir.value_and_grad(program, ["c"]))
    assert_matches(exe.run({"x": X}), [(X @ w @ w.T).sum(), np.tile((X @ w).sum(0)[:, None], SIZE)], atol=1e-3)
    exe.weights["c"] = np.zeros_like(w.T)
    assert exe.run({"x": X})[0] == 0 and (exe.weights["a"] == w).all()


VIEWS = {
    "reversed": lambda w: w[::-1, 3:400:2],
    "row block": lambda w: w.reshape(4, 128, SIZE)[2].T,
    "reshaped transpose": lambda w: w.T.reshape(SIZE, 4, 128)[:, 1],
    "copying reshape": lambda w: w.T.reshape(256, 1024).T[:SIZE],
}


@pytest.mark.parametrize("view", VIEWS)
def test_folding_finds_a_view_of_a_weight(view, level):
    b, w = pir.Builder(), WEIGHTS["w0"]
    exe = pir.compile(b.build(b.input("x", "float32", [3, SIZE]) @ VIEWS[view](b.weight("w", w))), opt_level=level)
    assert_matches(exe.run({"x": X}), [X @ VIEWS[view](w)], atol=1e-5)
    assert view == "copying reshape" or not sum(x.nbytes for x in parts_of(exe)[0].bundle.made if x.nbytes > 64)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_large_weight_is_packed_in_pieces(transposed, monkeypatch):
    monkeypatch.setattr(paging, "PIECE_BYTES", 10_000)
    b, w = pir.Builder(), RNG.standard_normal((301, 203), np.float32)
    x, weight = X[:, : w.shape[transposed]], b.weight("w", w)
    exe = pir.compile(b.build(b.input("x", "float32", x.shape) @ (weight.T if transposed else weight)))
    assert_matches([*exe.run({"x": x}), exe.weights["w"]], [x @ (w.T if transposed else w), w], atol=1e-4)
