"""The disk cache: whole programs, single kernels, and compiling in several processes."""

import os
import sys

import numpy as np
import pytest
from support import assert_matches, through_interpreter

import pir
from pir.errors import CompileWarning
from pir.executor import compiled
from pir.executor.compile.cpu.llvm import objects
from pir.executor.compile.cpu.region import control
from pir.executor.store import cache

X = {"x": np.linspace(0, 1, 50, dtype="float32")}


def program(last="tanh", weight=2.0):
    b = pir.Builder()
    x = b.input("x", "float32", [None])
    scale = b.weight("w", np.full(100, weight, "float32")).sum()
    return b.build(getattr(b, last)(b.exp(x * scale / 200).cumsum(0)), through_interpreter(x))


def check(exe, last=np.tanh, weight=2.0):
    assert_matches(exe.run(X), [last(np.exp(X["x"] * weight / 2).cumsum()), X["x"]])


@pytest.fixture
def translated(tmp_path, monkeypatch):
    """The texts that reach LLVM, with a cache that starts empty."""
    texts, translate = [], objects.translate
    monkeypatch.setenv("PIR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(objects, "translate", lambda job: texts.append(job[0]) or translate(job))
    return texts


def test_a_hit_skips_the_compiler_and_a_changed_weight_misses(translated, monkeypatch):
    programs = [program(weight=weight) for weight in (2.0, 2.0, 1.0)]
    check(pir.compile(programs[0]))
    with monkeypatch.context() as patch:
        patch.setattr(compiled, "_compile", None)
        check(pir.compile(programs[1], threads=1, check_leaks=True))
    check(pir.compile(programs[2]), weight=1.0)


def test_a_changed_program_compiles_only_its_new_kernels(translated):
    pir.compile(program())
    translated.clear()
    check(pir.compile(program("sqrt")), np.sqrt)
    assert sum("define hidden void @kernel" in text for text in translated) == 1


def test_damaged_entries_are_compiled_again(translated, tmp_path, monkeypatch):
    def compilations():
        translated.clear()
        check(pir.compile(program()))
        return sum(not text.startswith(objects.SHARED) for text in translated)

    assert (cold := compilations()) > 0 == compilations()
    for number, entry in enumerate(sorted(tmp_path.iterdir())):
        data = entry.read_bytes()
        entry.write_bytes(data[:100] if number % 2 else data[:-1] + bytes([data[-1] ^ 1]))
    assert (compilations(), compilations()) == (cold, 0)
    monkeypatch.setenv("PIR_CACHE_DIR", str(entry / "not a folder"))
    assert compilations() == cold


def test_a_full_disk_leaves_no_drafts(tmp_path, monkeypatch):
    resource = pytest.importorskip("resource", reason="needs POSIX's limit on a file's size")
    monkeypatch.setenv("PIR_CACHE_DIR", str(tmp_path))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        cache.write(cache.key("entry"), bytes(1000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert os.listdir(tmp_path) == []


def test_the_entries_used_longest_ago_are_dropped(tmp_path, monkeypatch):
    for age, digit in enumerate("abc"):
        (path := tmp_path / f"{digit * 32}.bin").write_bytes(bytes(100))
        os.utime(path, (1000 - age, 1000 - age))
    (tmp_path / "other.o").write_bytes(bytes(1000))
    monkeypatch.setattr(cache, "CACHE_BYTES", 250)
    cache.prune(tmp_path)
    assert sorted(path.name[0] for path in tmp_path.iterdir()) == ["a", "b", "o"]


@pytest.mark.parametrize("starts", [True, False])
def test_much_work_goes_to_other_processes_if_they_start(starts, translated, monkeypatch):
    monkeypatch.setattr(objects, "BYTES_PER_PROCESS", 1)
    monkeypatch.setattr(objects, "usable_cores", lambda: 2)
    if not starts:
        monkeypatch.setattr(sys, "executable", "/nowhere/python")
    check(pir.compile(program()))
    assert bool(translated) != starts


def test_a_loop_that_is_too_large_to_optimise_is_reported_on_every_start(translated, monkeypatch):
    monkeypatch.setattr(control, "OPTIMISED_LINES", 10)
    b = pir.Builder()
    loop = b.build(b.while_(lambda x: x < 100, lambda x: x * 2, b.input("x", "float32")))
    for _ in range(2):
        with pytest.warns(CompileWarning, match=r"test_cache.py:\d+.*not optimised"):
            assert pir.compile(loop).run({"x": 1}) == [128]


@pytest.mark.skipif(os.name != "posix", reason="the modes are POSIX's")
def test_what_others_can_write_is_not_trusted(tmp_path, monkeypatch):
    monkeypatch.setenv("PIR_CACHE_DIR", str(tmp_path))
    cache.write(name := cache.key("entry"), b"code")
    (entry,) = tmp_path.iterdir()
    tmp_path.chmod(0o777)
    with pytest.warns(CompileWarning, match="others can write"):
        assert cache.read(name) is None
        cache.write(cache.key("another"), b"code")
    assert list(tmp_path.iterdir()) == [entry]
    tmp_path.chmod(0o755)
    assert cache.read(name) == b"code"
    entry.chmod(0o666)
    assert cache.read(name) is None
