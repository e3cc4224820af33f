"""What pir-compile writes for C, and what programs in C make of it."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import _call, contents
from library_support import LOAD, Caller, assert_same_bits, failure, growing, layers, made, needs_cc, output_of
from support import ROOT, through_interpreter

import pir
from pir.cli.compile import main
from pir.errors import UnsupportedError, WriteError
from pir.executor.compile.cpu.hosts.c_library import EXPORTS
from pir.executor.runtime.cpu.host import host

pytestmark = needs_cc
HERE, NEWTON = Path(__file__).parent, ROOT / "examples" / "newton.pir"
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
X = (np.arange(300 * 128) % 7).reshape(300, 128).astype(np.float32)
slow = pytest.mark.skipif(
    os.environ.get("PIR_TEST_TARGETS") != "1" or not importlib.util.find_spec("ziglang"),
    reason="zig first builds each system's libraries: install ziglang, and set PIR_TEST_TARGETS=1",
)


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"it needs {program}")


def pir_compile(*arguments):
    return _call(main, arguments)


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    return made(layers(), tmp_path_factory.mktemp("net"))


def save_two(folder, suffix=".so", **options):
    pir.compile(layers()).save(folder / f"libnet{suffix}", prefix="net", **options)
    pir.compile(growing()).save(folder / f"libgrow{suffix}", prefix="grow_", **options)
    return [HERE / "two_libraries.c", f"-I{folder}", f"-L{folder}", "-lnet", "-lgrow"]


def check_two(printed):
    *items, error = printed.splitlines()
    last = pir.compile(layers()).run({"x": X})[0][-1, -1]
    np.testing.assert_allclose(np.loadtxt(items), [[length, last] for length in (256, 384, 512)], atol=1e-3)
    assert error == "input 'x' has shape [128], but the program takes [rows, 128]"


@pytest.mark.parametrize(
    "compiler", [["cc", "-std=c99"], pytest.param(["c++", "-x", "c++"], marks=needs("c++"))], ids=["c99", "c++"]
)
def test_two_libraries_share_one_file(compiler, tmp_path):
    output_of(*compiler, *STRICT, *save_two(tmp_path), "-o", tmp_path / "two")
    check_two(output_of(tmp_path / "two", env={"LD_LIBRARY_PATH": str(tmp_path)}))


@needs("qemu-x86_64")
@pytest.mark.skipif(not host().is_x86, reason="it needs an x86 machine")
def test_the_cpu_is_checked_before_it_is_used(tmp_path):
    output_of("cc", *save_two(tmp_path, cpu="x86-64-v3"), "-o", tmp_path / "two", f"-Wl,-rpath,{tmp_path}")
    assert output_of("qemu-x86_64", "-cpu", "Nehalem", tmp_path / "two").startswith(
        "this CPU lacks avx, avx2, bmi, bmi2, f16c, fma, lzcnt:"
    )
    assert "sse4.2" in output_of("qemu-x86_64", "-cpu", "qemu64", tmp_path / "two")
    save_two(tmp_path, cpu="x86-64-v2")
    check_two(output_of("qemu-x86_64", "-cpu", "Nehalem", tmp_path / "two"))


@pytest.mark.skipif("avx2" not in host().features, reason="it needs an x86 machine with AVX2")
def test_a_feature_of_a_subleaf_is_checked(tmp_path):
    output_of("cc", *save_two(tmp_path, cpu="x86-64-v3+avxvnni"), "-o", tmp_path / "two", f"-Wl,-rpath,{tmp_path}")
    if "avxvnni" in host().features:
        check_two(output_of(tmp_path / "two"))
    else:
        assert output_of(tmp_path / "two").startswith("this CPU lacks avxvnni:")


def test_a_soak_leaves_nothing_behind(net, tmp_path):
    _, stream = made(growing(), tmp_path)
    build = ["cc", "-g", "-fsanitize=address", HERE / "soak.c", f"-I{tmp_path}", "-ldl", "-o", tmp_path / "soak"]
    probe = ["cc", "-fsanitize=address", "-x", "c", "-", "-o", tmp_path / "probe"]
    if subprocess.run(probe, input=b"int main(void) { return 0; }", capture_output=True).returncode:
        pytest.skip("this cc has no LeakSanitizer")
    output_of(*build)
    assert int(output_of(tmp_path / "soak", net[1], stream, os.environ.get("PIR_SOAK_ROUNDS", 5))) > 50


@needs("readelf")
def test_it_needs_only_the_c_library_and_exports_only_its_functions(net):
    facts = output_of("readelf", "-dlW", "--dyn-syms", net[1])
    needed = set(re.findall(r"NEEDED.*\[lib(\w+)", facts))
    assert needed <= {"c", "m"} or (needed <= {"c", "m", "dl", "pthread"} and "GLIBC_2.34" not in facts)
    assert "TEXTREL" not in facts and re.search(r"GNU_STACK.* RW ", facts)
    defined = re.findall(r"(?:GLOBAL|WEAK) +DEFAULT +(?:\d+|ABS) (\S+)", facts)
    assert sorted(defined) == sorted(f"pir_{export.name}" for export in EXPORTS)


def test_a_users_names_stay_text_in_the_header(tmp_path):
    b = pir.Builder()
    name = '*/ #error "no" /* pir_x ??/\n\\'
    _, path = made(b.build(b.input(name, "float32", [name]) + 1), tmp_path)
    (tmp_path / "first.c").write_text('#include "libmodel.h"\n#include "libmodel.h"\n')
    output_of("cc", "-std=c99", *STRICT, "-fsyntax-only", tmp_path / "first.c")
    with Caller(path) as c:
        assert c.signature["inputs"] == [{"name": name, "dtype": "float32", "shape": [name]}]


def test_the_weights_are_found_and_checked(net, tmp_path, monkeypatch):
    exe, built = net
    sound, path = built.with_suffix(".weights").read_bytes(), Path(shutil.copy(built, tmp_path / "libmodel.so"))
    other = pir.compile(layers())
    other.weights["u"] = np.ones((128, 128), np.float32)
    other.save(tmp_path / "libother.so")
    weights = path.with_suffix(".weights")
    assert failure(Caller, path)[1].startswith(f"{weights}: cannot read the weights: No such file")
    assert "directory" in failure(Caller, path, weights=bytes(tmp_path))[1]
    for content, words in [
        (sound[:-1], "cut short"),
        (sound[:10], "cut short"),
        (b"", "cut short"),
        (sound + b"0", "too long"),
        (b"version https://git-lfs", "not a file of"),
        ((tmp_path / "libother.weights").read_bytes(), "another build"),
    ]:
        weights.write_bytes(content)
        status, message = failure(Caller, path)
        assert status == LOAD and message.startswith(str(weights)) and words in message

    def check(library, **options):
        with Caller(library, **options) as c:
            assert_same_bits(c.run(X), exe.run({"x": X}))

    check(path, weights=bytes(built.with_suffix(".weights")))
    weights.write_bytes(sound)
    check(shutil.copy(built, tmp_path / "libmodel.so.1"))
    (tmp_path / "renamed.weights").write_bytes(sound)
    weights.unlink()
    shutil.copy(built, tmp_path / "renamed.so")
    monkeypatch.chdir(tmp_path)
    check("./renamed.so")
    monkeypatch.chdir("/")
    check(tmp_path / "renamed.so")  # it is still loaded, by its relative path


def test_from_a_model_and_from_a_compiled_file(tmp_path):
    assert pir_compile(NEWTON, "-o", tmp_path / "n.pirc", "--written", "x=root", "--memory-limit", "4KiB").status == 0
    assert pir_compile(tmp_path / "n.pirc", "-o", tmp_path / "liba.so").status == 0
    assert pir_compile(NEWTON, "-o", tmp_path / "libb.so", "--written", "x=root", "--memory-limit", "4KiB").status == 0
    for name in ("liba.so", "libb.so"):
        with Caller(tmp_path / name) as c:
            c.run(x := np.float32([4, 9]))
            assert list(x) == [2, 3] and "limit of 4.0 KiB" in failure(c.run, X.ravel().copy())[1]


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["-O1"], "at level 1"),
        (["--device", "cuda"], "runs on the CPU"),
        (["--target", "x86_64-linux-musl"], "unknown target"),
        (["--target", "x86_64-windows-gnu"], "is named libn.dll"),
        (["--target", "aarch64-linux", "--cpu", "x86-64-v2"], "unknown CPU"),
        (["--cpu", "native+magic"], "unknown feature"),
        (["--prefix", "a-b"], "the prefix must be"),
        (["--prefix", "pir_pool"], "is taken"),
        (["--written", "x=rot"], "did you mean 'root'"),
    ],
)
def test_wrong_options_write_nothing(arguments, words, tmp_path):
    result = pir_compile(NEWTON, "-o", tmp_path / "libn.so", *arguments)
    assert result.status == 1 and words in result.err and not contents(tmp_path)


def test_what_needs_python_is_refused_at_its_line(tmp_path):
    b = pir.Builder()
    interpreted = b.build(through_interpreter(b.input("x", "float32", [4, 4])))
    with pytest.raises(UnsupportedError, match=r"\.py:\d+.*cannot make a library: pir\.\w+ has"):
        made(interpreted, tmp_path)
    for type_, words in (
        ("tensor<*xf32>", "rank of input 'x' is unknown"),
        ("array<tensor<2xf32>>", "a sequence"),
    ):
        (source := tmp_path / "p.pir").write_text(f"pir.program version 1 (%x: {type_}) {{\n  pir.return %x\n}}\n")
        result = pir_compile(source, "-o", tmp_path / "libn.so")
        assert result.status == 1 and words in result.err and "p.pir:1" in result.err
    assert os.listdir(tmp_path) == ["p.pir"]


@pytest.mark.parametrize("suffix", [".h", ".weights"])
def test_a_users_own_file_beside_it_is_never_replaced(net, suffix, tmp_path):
    own, path = tmp_path / f"model{suffix}", tmp_path / "model.so"
    own.write_text("mine")
    with pytest.raises(WriteError, match=f"model{suffix}: .* which pir has not written"):
        net[0].save(path)
    assert os.listdir(tmp_path) == [own.name] and own.read_text() == "mine"
    own.unlink()
    net[0].save(path)
    net[0].save(path)


def test_a_small_network_is_small_and_names_its_file_once(net):
    content = net[1].read_bytes()
    assert len(content) < 100_000 and content.count(b"library_support.py") == 1


def test_a_small_stack_is_refused(tmp_path):
    b = pir.Builder()
    x = b.input("x", "float32", [None])
    made(b.build(b.concat([x[i:] for i in range(200)], axis=0).sum()), tmp_path)
    output_of("cc", HERE / "small_stack.c", f"-I{tmp_path}", tmp_path / "libmodel.so", "-pthread", "-o", tmp_path / "a")
    small, large = output_of(tmp_path / "a").splitlines()
    if small == "no such thread":
        pytest.skip("this system's threads have larger stacks")
    assert re.fullmatch(r"4: this code needs [\d.]+ KiB of stack, but the thread has [\d.]+ KiB", small)
    assert large == "0: "


def test_a_failure_leaves_the_old_files(net, tmp_path, monkeypatch):
    pir.compile(pir.load(NEWTON)).save(path := tmp_path / "libmodel.so")
    before = path.read_bytes(), path.with_suffix(".h").read_bytes()
    path.with_suffix(".weights").mkdir()
    with pytest.raises(WriteError, match="it is a folder"):
        net[0].save(path)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(WriteError, match="needs a C compiler named cc, or the ziglang package"):
        net[0].save(path)
    assert before == (path.read_bytes(), path.with_suffix(".h").read_bytes())


def test_the_program_in_the_docs(tmp_path):
    page = (ROOT / "docs" / "c-library.md").read_text(encoding="utf-8")
    (tmp_path / "main.c").write_text(re.search(r"(?s)```c\n(.*?)```", page)[1])
    assert pir_compile(NEWTON, "-o", tmp_path / "libnewton.so").status == 0
    output_of("cc", "-std=c99", *STRICT, "main.c", "-L.", "-lnewton", "-Wl,-rpath,$ORIGIN", cwd=tmp_path)
    assert output_of(tmp_path / "a.out") == "4\n"


@needs("rustc")
def test_the_example_in_rust(tmp_path):
    assert pir_compile(NEWTON, "-o", tmp_path / "libnewton.so").status == 0
    source = ROOT / "examples" / "library" / "roots.rs"
    output_of("rustc", "--edition", 2021, source, "-L.", "-Clink-arg=-Wl,-rpath,$ORIGIN", cwd=tmp_path)
    assert output_of(tmp_path / "roots", 4, 9, -16).startswith("[2.0, 3.0, 4.0] after")


@slow
@pytest.mark.parametrize(
    "target, suffix, start",
    [
        ("x86_64-linux-gnu", ".so", b"\x7fELF"),
        ("aarch64-linux", ".so", b"\x7fELF"),
        ("x86_64-windows", ".dll", b"MZ"),
        ("aarch64-macos", ".dylib", b"\xcf\xfa\xed\xfe"),
        ("x86_64-macos", ".dylib", b"\xcf\xfa\xed\xfe"),
    ],
)
def test_other_targets_link(target, suffix, start, tmp_path):
    assert pir_compile(NEWTON, "-o", path := tmp_path / f"libn{suffix}", "--target", target).status == 0
    assert path.read_bytes().startswith(start) and path.stat().st_size < 100_000
