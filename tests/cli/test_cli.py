"""pir-run: its flags, its exit statuses, and its files."""

import json
import os
import random
import signal
import stat
import time

import numpy as np
import pytest
from commands import COLLATZ, ENDLESS, NEWTON, contents, pir_run, start, written

import pir
from pir.executor.runtime.pool import Pool

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, links and terminals")

ECHO = """pir.program version 1 (%x: {type} as {name}) {{
  pir.return %x
}}"""


def echo(folder, type_, name="x"):
    return written(folder / "echo.pir", ECHO.format(type=type_, name=json.dumps(name)))


def saved(folder, *args):
    result = pir_run(*args, "--output", folder / "out.npz")
    assert result.status == 0, result.err
    with np.load(folder / "out.npz") as file:
        return dict(file)


def test_prints_the_outputs(level, device):
    result = pir_run(COLLATZ, "--input", "n=27", f"-O{level}", "--device", device, "--check-leaks", "--repeat", 4)
    assert result == (0, "steps: int64 [] = 111\nhighest: int64 [] = 9232\n", "")


def test_files_in_and_out(tmp_path):
    x = np.float32([2, 9, -16])
    np.savez(tmp_path / "in.npz", x=x)
    flags = ["--stats", tmp_path / "s.json", "--repeat", 3, "--threads", 1, "--no-inplace", "--memory-limit", "1MiB"]
    outputs = saved(tmp_path, NEWTON, "--inputs", tmp_path / "in.npz", *flags)
    assert list(outputs) == ["out0", "out1"]
    np.testing.assert_allclose(outputs["out0"], np.sqrt(abs(x)), rtol=1e-6)
    stats = json.loads((tmp_path / "s.json").read_text())
    assert stats["live_bytes"] == 0 < stats["peak_bytes"] and stats["compile_seconds"] > 0
    assert len(stats["run_seconds"]) == 3
    assert stats["arena_bytes"] >= stats["arena_lower_bound_bytes"] >= 0 and "reserved_bytes" in stats

    np.save(tmp_path / "a=b c.npy", np.float32([4]))
    outputs = saved(tmp_path, NEWTON, "-O0", "--inputs", tmp_path / "in.npz", "--input", f"x={tmp_path}/a=b c.npy")
    assert outputs["out0"] == [2]


@pytest.mark.parametrize(
    ("type_", "text", "expected"),
    [
        ("tensor<f16>", "3", np.float16(3)),
        ("tensor<i1>", "True", np.True_),
        ("tensor<1xi32>", "-5", np.int32([-5])),
        ("tensor<i64>", "1e3", np.int64(1000)),
        ("tensor<ui64>", "18446744073709551615", np.uint64(2**64 - 1)),
        ("tensor<?xf64>", "0.1, -0.0,inf,NaN", np.float64([0.1, -0.0, np.inf, np.nan])),
        ("tensor<?x2xi8>", "[[1,2],[3,4]]", np.int8([[1, 2], [3, 4]])),
        ("tensor<?xf32>", "[]", np.float32([])),
    ],
)
def test_a_value_takes_the_type_of_its_input(type_, text, expected, tmp_path):
    found = saved(tmp_path, echo(tmp_path, type_), "-O0", "--input", f"x={text}")["out0"]
    assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


@pytest.mark.parametrize("name", ["a=b", "onnx::Gemm_0", "/in/x.1", "größe 入力", "file", "allow_pickle", ""])
def test_odd_names(name, tmp_path):
    assert saved(tmp_path, echo(tmp_path, "tensor<i64>", name), "-O0", "--input", f"{name}=7")["out0"] == 7


def test_names_cannot_steer_the_terminal(tmp_path):
    program = echo(tmp_path, "tensor<i64>", "\x1b[2J")
    assert "\\x1b[2J" in pir_run(program, "--info").out
    assert "\x1b" not in "".join(pir_run(program, "--random-inputs", "-O0")[1:])


def test_sequences(tmp_path):
    program = echo(tmp_path, "array<tensor<?xi32>>")
    outputs = saved(tmp_path, program, "--input", "x=[[1,2],[3]]")
    assert {key: array.tolist() for key, array in outputs.items()} == {"out0.0": [1, 2], "out0.1": [3]}
    np.savez(tmp_path / "in.npz", **{key.replace("out0", "x"): array for key, array in outputs.items()})
    assert "out0[1]: int32 [1] = [3]" in pir_run(program, "-O0", "--inputs", tmp_path / "in.npz").out
    np.savez(tmp_path / "in.npz", x=saved(tmp_path, program, "-O0", "--input", "x=[]")["out0"])
    assert pir_run(program, "-O0", "--inputs", tmp_path / "in.npz").out == "out0: sequence of 0\n"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "input 'n' (int64 []) is missing"),
        (["--input", "N=3"], "did you mean 'n'?"),
        (["--input", "n=2.5"], "cannot hold"),
        (["--input", "n=99999999999999999999"], "input 'n'"),
        (["--input", "n=abc"], "which is not a number"),
        (["--input", "n="], "which is not a number"),
        (["--input", "n=1,2"], "has shape [2]"),
        (["--input", "n=[1,[2]]"], "input 'n'"),
        (["--input", "n=1", "--input", "n=2"], "given twice"),
        (["--input", "n=absent.npy"], "absent.npy: no such file"),
        (["--input", "n=3", "--memory-limit", "1"], "memory limit"),
        (["--input", "n=3", "--output", "absent/out.npz"], "there is no folder"),
        (["--input", "n=3", "--stats", "."], "it is a folder"),
    ],
)
def test_failures(args, message):
    result = pir_run(COLLATZ, "-O0", *args)
    assert (result.status, result.out) == (1, "") and message in result.err


@pytest.mark.parametrize(
    "args",
    ["-O3", "--repeat 0", "--threads x", "--timeout -1", "--timeout nan", "--memory-limit lots", "--device tpu"]
    + ["--input n", "--shape n=1", "--check-leak", "extra", "--output same --stats same"],
)
def test_wrong_usage(args):
    result = pir_run(COLLATZ, *args.split())
    assert result.status == 2 and "error: " in result.err


def test_the_version_is_that_of_the_package():
    result = pir_run("--version")
    assert (result.status, result.out) == (0, f"pir-run {pir.__version__}\n")


def test_the_program_is_never_overwritten(tmp_path):
    program = echo(tmp_path, "tensor<i64>")
    assert pir_run(program, "--random-inputs", "--output", program).status == 2


def test_bad_array_files(tmp_path):
    def error(flag, name):
        result = pir_run(NEWTON, "-O0", flag, "x=" * (flag == "--input") + str(tmp_path / name))
        assert result.status == 1
        return result.err

    np.save(tmp_path / "pickled.npy", np.array([{}], object))
    np.savez(tmp_path / "pickled.npz", x=np.array([{}], object))
    np.savez(tmp_path / "double.npz", x=np.ones(3))
    np.savez(tmp_path / "extra.npz", x=np.ones(3, "f"), y=1)
    written(tmp_path / "text.npz", "x,y\n")
    assert "never loaded" in error("--input", "pickled.npy") and "never loaded" in error("--inputs", "pickled.npz")
    assert "has dtype float64" in error("--inputs", "double.npz")
    assert "no input 'y'" in error("--inputs", "extra.npz")
    assert "not a NumPy" in error("--inputs", "text.npz")
    assert "give it with --inputs" in error("--input", "double.npz")

    rng = random.Random(0)
    np.savez_compressed(tmp_path / "good.npz", x=np.ones(3, "f"))
    for _ in range(60):
        data = bytearray((tmp_path / "good.npz").read_bytes())
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        (tmp_path / "bad.npz").write_bytes(data[: rng.choice([len(data), rng.randrange(len(data))])])
        assert pir_run(NEWTON, "-O0", "--inputs", tmp_path / "bad.npz").status in (0, 1)


def test_random_inputs_agree_on_named_dimensions(tmp_path):
    text = """pir.program version 1 (%a: tensor<?x3xf16> dims ["n", ""], %b: tensor<?xi1> dims ["n"], %c: tensor<?xi8>) {
      pir.return %a, %b, %c
    }"""
    args = [written(tmp_path / "p.pir", text), "-O0", "--random-inputs", "--input", "b=1,0", "--shape", "c=7"]
    first, second = saved(tmp_path, *args), saved(tmp_path, *args)
    assert [array.shape for array in first.values()] == [(2, 3), (2,), (7,)]
    assert first["out0"].std() > 0 and (first["out0"] == second["out0"]).all()


def test_info():
    out = pir_run(NEWTON, "--info").out
    assert "inputs:\n  x  float32 [?]\n" in out and "  trips  int64 []" in out and "unsupported ops: none" in out


def test_info_on_a_model_with_unsupported_ops(tmp_path):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 8, opset_import: ["" : 17, "acme" : 1]>
    g (float[n, 2] pixels) => (float[n] scores) { t = acme.Frob(pixels) scores = acme.Twiddle(t) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    result = pir_run(tmp_path / "m.onnx", "--info")
    assert result.status == 0
    assert all(word in result.out for word in ("pixels  float32 [n, 2]", "scores", "Frob", "Twiddle"))


def test_a_buffer_that_outlives_the_run_is_status_3(monkeypatch, tmp_path):
    take = Pool.take

    def take_and_keep(pool, form, origin):
        buffer = take(pool, form, origin)
        buffer.count += origin > 0 and pool.origins[origin].name == "first"
        return buffer

    monkeypatch.setattr(Pool, "take", take_and_keep)
    result = pir_run(NEWTON, "-O0", "--input", "x=4", "--check-leaks", "--output", tmp_path / "out.npz")
    assert result.status == 3 and not contents(tmp_path)
    assert "%first" in result.err and "pir.max at" in result.err and "newton.pir:14" in result.err


def test_growth_from_repeat_to_repeat_is_status_3(monkeypatch):
    args = [NEWTON, "-O0", "--input", "x=4", "--repeat", 20]
    assert pir_run(*args, "--check-leaks").status == 0

    def give_and_forget(pool, buffer):
        pool.context.live -= buffer.size

    monkeypatch.setattr(Pool, "give", give_and_forget)
    assert pir_run(*args).status == 0
    result = pir_run(*args, "--check-leaks")
    assert result.status == 3 and "still grows" in result.err and "made by pir." in result.err


def test_a_failed_run_leaves_files_as_they_were(tmp_path):
    program = written(tmp_path / "p.pir", ENDLESS)
    written(tmp_path / "out.npz", "precious")
    before = contents(tmp_path)
    files = ["--output", tmp_path / "out.npz", "--stats", tmp_path / "s.json", "--report", tmp_path / "r.html"]
    result = pir_run(program, "--input", "x=1", "--input", "stop=-1", "--timeout", 0.05, *files)
    assert result.status == 1 and "timed out" in result.err and contents(tmp_path) == before


@posix
def test_a_replaced_file_keeps_its_link_and_its_mode(tmp_path):
    written(tmp_path / "real", "old").chmod(0o640)
    (tmp_path / "out.npz").symlink_to("real")
    assert saved(tmp_path, COLLATZ, "-O0", "--input", "n=27", "--stats", os.devnull)["out0"] == 111
    assert (tmp_path / "out.npz").is_symlink() and stat.S_IMODE((tmp_path / "real").stat().st_mode) == 0o640


def test_cuda_without_cupy_says_what_to_install():
    process = start("run", COLLATZ, "--input", "n=3", "--device", "cuda", before="sys.modules['cupy'] = None")
    err = process.communicate(timeout=120)[1].decode()
    assert process.returncode == 1 and "pip install" in err and "cuda12" in err and "Traceback" not in err


def test_standard_input_and_nothing_heavy_imported():
    report = "import atexit; atexit.register(lambda: print({'onnx', 'scipy', 'tqdm', 'safetensors'} & {*sys.modules}))"
    with COLLATZ.open("rb") as text:
        out, err = start("run", "-", "--input", "n=6", before=report, stdin=text).communicate(timeout=120)
    assert (out.decode().splitlines(), err) == (["steps: int64 [] = 8", "highest: int64 [] = 16", "set()"], b"")


@posix
def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    process = start("run", COLLATZ, "-O0", "--input", "n=6", stdout=writer)
    os.close(writer)
    assert process.communicate(timeout=120)[1] == b"" and process.returncode == 1


@posix
def test_progress_on_a_terminal_and_then_ctrl_c(tmp_path):
    import fcntl
    import select
    import termios

    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, bytes([24, 0, 80, 0, 0, 0, 0, 0]))
    default = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    args = [COLLATZ, "-O0", "--input", "n=27", "--repeat", 10**9, "--output", tmp_path / "out.npz"]
    process, shown, deadline = start("run", *args, before=default, stderr=terminal), b"", time.monotonic() + 120
    try:
        while b"/1000000000" not in shown and time.monotonic() < deadline and process.poll() is None:
            shown += os.read(screen, 4096) if select.select([screen], [], [], 1)[0] else b""
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=60)
        shown += os.read(screen, 65536)
    finally:
        process.kill()
        os.close(screen)
        os.close(terminal)
    assert b"/1000000000" in shown and b"interrupted" in shown and b"Traceback" not in shown
    assert process.returncode == 130 and not contents(tmp_path)
