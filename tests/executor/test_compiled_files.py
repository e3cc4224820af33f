"""Compiled files: what they keep, what opening them needs, and what becomes of old and damaged ones."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import time
import warnings

import numpy as np
import pytest
from commands import ENDLESS
from random_programs import generate
from support import ROOT, assert_matches, parse, through_interpreter

import pir
from pir.cli import compile as compile_command
from pir.cli import run as run_command
from pir.errors import CompileWarning, InputError, LoadError, MemoryLimitError, RunError, RunTimeoutError, WriteError
from pir.executor import pirc
from pir.executor.runtime.cpu.host import host
from pir.executor.store import frozen

DATA = ROOT / "tests" / "data"
W, V = (np.random.default_rng(0).standard_normal(shape, np.float32) / 8 for shape in [(64, 200), (200, 64)])
INPUTS = {"x": np.linspace(-1, 1, 5 * 64, dtype="float32").reshape(5, 64), "n": 3, "row": 2}
pytestmark = pytest.mark.filterwarnings("error::pir.errors.CompileWarning")


def network(interprets=False):
    b = pir.Builder()
    x, n, row = b.input("x", "float32", ["rows", 64]), b.input("n", "int64"), b.input("row", "int64")
    w, v = b.weight("w", W), b.weight("v", V)
    _, y = b.while_(lambda i, y: i < n, lambda i, y: (i + 1, b.tanh(y @ w) @ v), (0, x))
    return b.build(y=y[row], **({"first": through_interpreter(x[0])[::-1]} if interprets else {}))


def expected(w=W):
    y = INPUTS["x"]
    for _ in range(3):
        y = np.tanh(y @ w) @ V
    return y[2]


@pytest.fixture
def path(tmp_path):
    pir.compile(network()).save(tmp_path / "model.pirc")
    return tmp_path / "model.pirc"


def in_new_process(code, *arguments, **environment):
    command = [sys.executable, "-c", f"import sys, numpy as np, pir\n{code}", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done


RUN = "print(exe.run({'x': np.linspace(-1, 1, 320, dtype='f').reshape(5, 64), 'n': 3, 'row': 2})[0].tolist())"


def test_a_file_runs_at_every_level_without_compiling(tmp_path, level, monkeypatch):
    (exe := pir.compile(network(interprets=True), opt_level=level, check_leaks=True)).save(tmp_path / "a.pirc")
    monkeypatch.setattr("pir.executor.compiled._compile", None)
    loaded = pir.load_executable(tmp_path / "a.pirc")
    assert (loaded.inputs, loaded.outputs) == (exe.inputs, exe.outputs)
    assert_matches(loaded.run(INPUTS), [expected(), INPUTS["x"][0, ::-1]])
    loaded.save(tmp_path / "b.pirc")
    assert_matches(pir.load_executable(tmp_path / "b.pirc", threads=1).run(INPUTS), exe.run(INPUTS), rtol=0, atol=0)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let an open file be replaced")
def test_an_executable_is_saved_over_its_own_file(path):
    loaded = pir.load_executable(path)
    loaded.weights["w"] = 2 * W
    loaded.save(path)
    for exe in (loaded, pir.load_executable(path)):
        assert_matches(exe.run(INPUTS), [expected(2 * W)])


@pytest.mark.skipif(sys.platform != "win32", reason="other systems let an open file be replaced")
def test_windows_replaces_a_file_once_its_executables_are_dropped(path):
    loaded, other = pir.load_executable(path), pir.compile(network(interprets=True))
    for exe in (loaded, other):
        with pytest.raises(WriteError, match=f"{path.name}: .*it is open.*Drop each executable"):
            exe.save(path)
    assert_matches(loaded.run(INPUTS), [expected()])
    del loaded
    other.save(path)
    assert os.listdir(path.parent) == [path.name] and len(pir.load_executable(path).run(INPUTS)) == 2


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_survive_the_file(seed, tmp_path):
    case = generate(seed)
    (exe := pir.compile(case.program(), opt_level=seed % 3, check_leaks=True)).save(tmp_path / "a.pirc")
    inputs = case.inputs(0)
    assert_matches(pir.load_executable(tmp_path / "a.pirc").run(inputs), exe.run(inputs), rtol=0, atol=0)


@pytest.mark.parametrize("interprets", [False, True])
def test_opening_imports_no_compiler(tmp_path, interprets):
    pir.compile(network(interprets)).save(tmp_path / "a.pirc")
    done = in_new_process(f"exe = pir.load_executable(sys.argv[1])\n{RUN}\nprint(*sys.modules)", tmp_path / "a.pirc")
    result, modules = done.stdout.splitlines()
    assert_matches(np.float32(json.loads(result)), expected())
    assert not {"llvmlite", "pir.passes", "pir.executor.compile"} & {*modules.split()}
    assert ("xdsl" in modules.split()) == interprets


def test_the_commands_need_no_compiler_either(tmp_path):
    assert compile_command.main([str(ROOT / "examples/newton.pir"), "-o", str(tmp_path / "a.pirc")]) == 0
    code = "from pir.cli.run import main\nmain([sys.argv[1], '--input', 'x=4,9', '--check-leaks'])\nprint(*sys.modules)"
    output = in_new_process(code, tmp_path / "a.pirc").stdout
    assert "[2., 3.]" in output and not {"xdsl", "llvmlite"} & {*output.split()}


def test_pir_run_describes_profiles_and_recompiles_a_file(path, capsys):
    words = [str(path), "--random-inputs"]
    assert run_command.main([str(path), "--info"]) == run_command.main([*words, "--profile"]) == 0
    output = capsys.readouterr().out
    assert "float32 [rows, 64]" in output and "KiB mapped" in output
    with warnings.catch_warnings():
        warnings.simplefilter("default")
        assert run_command.main([*words, "-O0"]) == 0
    assert capsys.readouterr().err.count("warning: ") == 1


def test_errors_limits_and_timeouts_keep_their_places(path, tmp_path):
    with pytest.raises(RunError, match="index 7 is out of range") as caught:
        pir.load_executable(path).run(INPUTS | {"row": 7})
    assert caught.value.place.file == __file__
    with pytest.raises(InputError, match="'x' has shape"):
        pir.load_executable(path).run(INPUTS | {"x": np.ones((2, 3), "float32")})
    pir.compile(parse(ENDLESS), memory_limit="64KiB").save(tmp_path / "b.pirc")
    exe = pir.load_executable(tmp_path / "b.pirc")
    with pytest.raises(RunTimeoutError):
        exe.run({"x": [1], "stop": -1}, timeout=0.02)
    with pytest.raises(MemoryLimitError, match="limit of 64"):
        exe.run({"x": np.ones(10**5, "float32"), "stop": 2})
    assert exe.memory_stats().live_bytes == 0


def test_weights_are_mapped_read_replaced_and_pickled(path):
    exe, before = pir.load_executable(path), path.read_bytes()
    stats = exe.memory_stats()
    assert W.nbytes + V.nbytes <= stats.weight_bytes == stats.mapped_weight_bytes < 1.1 * (W.nbytes + V.nbytes)
    assert_matches([exe.weights["w"], exe.weights["v"]], [W, V], rtol=0, atol=0)
    exe.weights["w"] = 2 * W
    assert 0 < exe.memory_stats().mapped_weight_bytes < stats.mapped_weight_bytes and path.read_bytes() == before
    assert_matches(exe.run(INPUTS), [expected(2 * W)])
    pickled = pickle.dumps(exe)
    del exe
    path.unlink()
    assert_matches(pickle.loads(pickled).run(INPUTS), [expected(2 * W)])


def test_a_gradient_program_trains_and_is_fitted_from_a_file(tmp_path):
    step = pir.value_and_grad(network(), ["w"])
    exe, inputs = pir.compile(step, memory_limit="600KiB"), INPUTS | {"n": 2000}
    exe.weights["w"] = W / 2
    exe.save(tmp_path / "a.pirc")
    loaded = pir.load_executable(tmp_path / "a.pirc")
    assert_matches(loaded.run(INPUTS), exe.run(INPUTS), rtol=0, atol=0)
    loaded.weights["w"] = W
    assert_matches(loaded.run(inputs), pir.compile(step).run(inputs))
    assert loaded.memory_stats().peak_bytes <= 600 << 10


def test_a_later_release_compiles_again_and_says_so_once(path, monkeypatch):
    monkeypatch.setattr(frozen, "build_id", lambda: "another")
    monkeypatch.setattr(frozen, "loads", None)
    monkeypatch.setenv("PIR_CACHE_DIR", "")
    with pytest.warns(CompileWarning, match="another release") as caught:
        assert_matches(pir.load_executable(path).run(INPUTS), [expected()])
    assert len(caught) == 1


@pytest.mark.skipif("avx" not in host().features, reason="needs an x86 CPU with AVX, to turn it off")
def test_a_lesser_cpu_compiles_again_and_a_greater_one_need_not(path):
    code = f"exe = pir.load_executable(sys.argv[1])\n{RUN}\nexe.save(sys.argv[2])"
    done = in_new_process(code, path, lesser := path.with_name("lesser.pirc"), PIR_CPU_FEATURES="-avx")
    assert done.stderr.count("this CPU lacks avx") == 1
    assert_matches(np.float32(json.loads(done.stdout)), expected())
    assert_matches(pir.load_executable(lesser).run(INPUTS), [expected()])


def test_the_frozen_file_of_version_1_opens():
    with pytest.warns(CompileWarning):
        exe = pir.load_executable(DATA / "compiled_1.pirc")
    assert_matches(exe.run(INPUTS), [expected(), np.arange(64)[::-1]])
    assert_matches(exe.weights["w"], W, rtol=0, atol=0)


def test_the_frozen_file_with_narrow_weights_state_and_items_opens():
    with pytest.warns(CompileWarning):
        exe = pir.load_executable(DATA / "compiled_1_narrow.pirc")
    x, codes = np.arange(70, dtype="uint8")[None], (np.arange(37 * 48) % 253).reshape(37, 3, 16)
    blocks = (np.stack([codes & 15, codes >> 4], -1).reshape(37, 3, 32) - 8) * (np.arange(111) % 5 + 1).reshape(
        37, 3, 1
    )
    whole, blocked = exe.stream({"x": x})
    np.testing.assert_array_equal(whole, x @ (np.arange(70 * 37) % 251 - 125).reshape(70, 37))
    np.testing.assert_array_equal(blocked, x @ blocks.reshape(37, 96)[:, :70].T)
    assert exe.weights["runs"] == 6


@pytest.mark.parametrize("name", ["executable", "fitted"])
def test_the_frozen_pickles_of_the_first_layout_open(name):
    exe = pickle.loads((DATA / f"{name}_266d435.pickle").read_bytes())
    assert_matches(exe.run({"x": [1, 2]})[0], np.float32(300))
    assert (exe.weights["w"] == 1).all() and isinstance(exe, pir.Executable)
    with pytest.raises(MemoryLimitError):
        exe.run({"x": np.ones(10**6, "float32")[::2]})


def test_the_frozen_pickle_of_the_second_layout_opens():
    assert_matches(pickle.loads((DATA / "executable_2.pickle").read_bytes()).run({"x": [1, 2]})[0], np.float32(300))


def test_any_damage_is_named(path):
    whole = path.read_bytes()

    def refused(data, message):
        path.write_bytes(data)
        with pytest.raises(LoadError, match=message) as caught:
            pir.load_executable(path)
        assert caught.value.place.file == str(path)

    for length in (3, 40, pirc.HEADER.size, len(whole) // 2, len(whole) - 1):
        refused(whole[:length], "cut short")
    for at in (*range(5, pirc.HEADER.size + 8), *range(100, len(whole), len(whole) // 40), len(whole) - 1):
        refused(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], "damaged")
    refused(whole + b"\n", "too long")
    refused(whole.replace(b"\r\n", b"\n"), "line ends")
    refused(whole[:8] + b"\x07" + whole[9:], "format version 7.*upgrade")
    refused(b"", "empty")
    refused(ENDLESS.encode(), "not a compiled file")


def test_load_refuses_machine_code(path):
    for name in (path, path.with_suffix(".onnx")):
        name.write_bytes(path.read_bytes())
        with pytest.raises(LoadError, match="load_executable"):
            pir.load(name)


def test_a_file_is_written_whole_or_not_at_all(path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    before, exe = path.read_bytes(), pir.compile(network(interprets=True))
    monkeypatch.setattr(pirc._Writer, "finish", full_disk)
    with pytest.raises(WriteError, match="No space"):
        exe.save(path)
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


def test_an_artifact_holds_only_data():
    with pytest.raises(pickle.UnpicklingError, match="not plain data"):
        frozen.loads(pickle.dumps(os.getcwd))


def test_a_file_that_changes_after_it_was_checked_is_checked_again(path, monkeypatch):
    time.sleep(0.15)
    pir.load_executable(path)
    with monkeypatch.context() as patch:
        patch.setattr(pirc, "CHUNK", None)
        pir.load_executable(path)
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(20_000)
        file.write(b"other")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(LoadError, match="damaged"):
        pir.load_executable(path)


def other_weights(path):
    other = path.with_name("other.pirc")
    exe = pir.load_executable(path)
    exe.weights["w"] = 2 * W
    exe.save(other)
    return other


def patch_one_byte(path):
    time.sleep(0.02)  # the file system's clock has ticks
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(status.st_size // 2)
        byte = file.read(1)
        file.seek(status.st_size // 2)
        file.write(bytes([byte[0] ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


OVERWRITES = {
    "copied over": lambda path: shutil.copyfile(other_weights(path), path),
    "cut short": lambda path: os.truncate(path, 10),
    "patched, with its old time": patch_one_byte,
}


@pytest.mark.skipif(os.name != "posix", reason="Windows does not let a mapped file be cut")
@pytest.mark.parametrize("overwrite", OVERWRITES.values(), ids=OVERWRITES)
def test_a_file_that_is_overwritten_in_place_is_not_used(path, overwrite):
    exe = pir.load_executable(path)
    read_before = exe.weights["w"]
    overwrite(path)
    uses = [
        lambda: exe.run(INPUTS),
        lambda: exe.profile(INPUTS),
        lambda: exe.weights["w"],
        lambda: exe.weights.update({"v": V}),
        lambda: exe.weights.save(path.with_name("w.safetensors")),
        lambda: exe.save(path.with_name("copy.pirc")),
        lambda: pickle.dumps(exe),
    ]
    for use in uses:
        with pytest.raises(LoadError, match=f"{path.name}: the file was overwritten"):
            use()
    assert np.array_equal(read_before, W)


@pytest.mark.skipif(os.name != "posix", reason="Windows does not let an open file be replaced")
def test_a_file_that_is_touched_replaced_by_renaming_or_removed_still_serves(path):
    exe = pir.load_executable(path)
    before = exe.run(INPUTS)
    changes = [
        lambda: os.utime(path),
        lambda: path.chmod(0o600),
        lambda: other_weights(path).replace(path),
        path.unlink,
    ]
    for change in changes:
        change()
        assert_matches(exe.run(INPUTS), before, rtol=0, atol=0)
    assert_matches(pickle.loads(pickle.dumps(exe)).run(INPUTS), before, rtol=0, atol=0)


@pytest.mark.parametrize("missing", ["xdsl", "llvmlite"])
def test_a_stale_file_names_the_missing_compiler(path, missing):
    code = f"""
import sys
sys.modules[{missing!r}] = None
import pir
from pir.executor.store import frozen
frozen.build_id = lambda: "a later release"
try:
    pir.load_executable(sys.argv[1])
except pir.errors.LoadError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, check=True)
    assert f"{path}: the package {missing} is needed to compile this file again, because another release" in done.stdout
