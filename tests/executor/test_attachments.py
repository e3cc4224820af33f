"""The metadata and the files of a compiled file, and of a library."""

import ctypes
import json
import pickle

import numpy as np
import pytest
from commands import COLLATZ, pir_run, start, written
from library_support import LOAD, Caller, failure, needs_cc
from support import ROOT

import pir
from pir.cli.compile import main as pir_compile
from pir.errors import CompileWarning, InputError, LoadError
from pir.executor import attachments

METADATA = {"template": "{{ é }}\0", "stop": [1, 2], "rope": {"base": 1e4, "scaled": None}}
FILES = {"tokenizer.json": b'{"a": 1}', "empty": b"", "données/*/??.bin": bytes(range(256))}


@pytest.fixture(scope="module")
def exe():
    b = pir.Builder()
    return pir.compile(b.build(b.input("x", "int64") * b.weight("w", 2)), threads=1)


def test_they_are_kept_until_they_are_replaced(exe, tmp_path):
    assert (exe.metadata, dict(exe.files)) == ({}, {})
    (source := tmp_path / "tokenizer.json").write_bytes(FILES["tokenizer.json"])
    metadata = METADATA | {"stop": np.array([1, 2])}
    exe.save(tmp_path / "a.pirc", metadata=metadata, files=FILES | {"tokenizer.json": source})
    first = pir.load_executable(tmp_path / "a.pirc")
    first.metadata.clear()
    first.weights["w"] = 3
    first.save(tmp_path / "b.pirc")
    for other in (first, pir.load_executable(tmp_path / "b.pirc"), pickle.loads(pickle.dumps(first))):
        assert (other.metadata, dict(other.files), other.run({"x": 2})) == (METADATA, FILES, [6])
    first.save(tmp_path / "c.pirc", files={})
    last = pir.load_executable(tmp_path / "c.pirc")
    assert (last.metadata, dict(last.files), exe.metadata) == (METADATA, {}, {})


def test_a_file_that_was_overwritten_is_an_error(exe, tmp_path):
    exe.save(path := tmp_path / "a.pirc", files=FILES)
    files = pir.load_executable(path).files
    with path.open("r+b") as file:
        file.write(bytes(100))
    with pytest.raises(LoadError, match="overwritten"):
        files["tokenizer.json"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"metadata": [1]}, "must be a dict"),
        ({"metadata": {"a": {1: 2}}}, "the key 1 is not a string"),
        ({"metadata": {"a": float("nan")}}, "what JSON can hold"),
        ({"metadata": {"a": b"bytes"}}, "what JSON can hold"),
        ({"files": ["a"]}, "go by name"),
        ({"files": {"a": "text"}}, "give its bytes, or a pathlib.Path"),
        ({"files": {"a\0": b""}}, "printable text of 1 to 255 bytes"),
        ({"files": {"": b""}}, "printable text of 1 to 255 bytes"),
        ({"files": {"a": ROOT / "missing"}}, "missing"),
        ({"files": dict.fromkeys(map(str, range(1025)), b"")}, "the limit is 1,024"),
    ],
)
def test_mistakes(exe, tmp_path, given, message):
    with pytest.raises(pir.PirError, match=message):
        exe.save(tmp_path / "a.pirc", **given)
    assert not list(tmp_path.iterdir())


def test_too_much_is_refused_before_it_is_read(exe, tmp_path, monkeypatch):
    with (large := tmp_path / "large").open("wb") as file:
        file.truncate(attachments.MOST_BYTES // 2)
    monkeypatch.delattr(attachments, "read_file")
    with pytest.raises(InputError, match="the limit is 256(.0)? MiB"):
        exe.save(tmp_path / "a.pirc", files={"a": large, "b": large})


def test_the_commands(tmp_path, capsys):
    metadata, first, second = (
        written(tmp_path / "m.json", json.dumps(METADATA)),
        tmp_path / "a.pirc",
        tmp_path / "b.pirc",
    )
    (data := tmp_path / "data.bin").write_bytes(bytes(range(256)))
    assert pir_compile([*map(str, (COLLATZ, "-O0", "-o", first, "--metadata", metadata, "--file", data))]) == 0
    assert pir_compile([*map(str, (first, "-o", second, "--file", f"again={metadata}"))]) == 0
    assert "metadata: template, stop, rope\nfiles:\n  data.bin  256 " in pir_run(second, "--info").out
    assert json.loads(pir_run(second, "--metadata").out) == METADATA
    assert start("run", second, "--file", "data.bin").communicate() == (data.read_bytes(), b"")
    assert "did you mean 'again'" in pir_run(second, "--file", "agan").err
    assert "not a compiled file" in pir_run(COLLATZ, "--metadata").err
    assert pir_compile([*map(str, (COLLATZ, "-o", first, "--metadata", data))]) == 1
    assert pir_compile([*map(str, (COLLATZ, "-o", first, "--file", data, "--file", data))]) == 2
    errors = capsys.readouterr().err
    assert "data.bin: the metadata is not JSON" in errors and "two files one name" in errors


@needs_cc
@pytest.mark.parametrize("size", [10, 100_000], ids=["embedded", "beside"])
def test_from_c(exe, tmp_path, size):
    files = FILES | {"large": b"x" * size}
    exe.save(path := tmp_path / "libmodel.so", metadata=METADATA, files=files)
    with Caller(path) as c:
        c.c.pir_metadata.restype, c.c.pir_file.restype = ctypes.c_char_p, ctypes.c_void_p
        assert json.loads(c.c.pir_metadata(c.model)) == METADATA
        assert c.signature["files"] == {name: len(content) for name, content in files.items()}
        found = ctypes.c_size_t()
        for name, content in files.items():
            address = c.c.pir_file(c.model, name.encode(), ctypes.byref(found))
            assert ctypes.string_at(address, found.value + 1) == content + b"\0"
        assert c.c.pir_file(c.model, b"other", ctypes.byref(found)) is None and found.value == 0
        assert c.c.pir_file(c.model, None, None) is c.c.pir_file(None, b"large", None) is c.c.pir_metadata(None) is None
        assert c.run(2) == [4]
    if size > 10:
        exe.save(other := tmp_path / "libother.so", metadata=METADATA, files=files | {"large": b"y" * size})
        status, message = failure(Caller, path, weights=bytes(other.with_suffix(".weights")))
        assert status == LOAD and "of another build" in message


def test_the_frozen_file_of_version_2_opens():
    with pytest.warns(CompileWarning):
        exe = pir.load_executable(ROOT / "tests" / "data" / "compiled_2.pirc")
    assert (exe.metadata, dict(exe.files)) == (METADATA, FILES)
    x, w = np.ones((1, 64), "f4"), (np.arange(64 * 48) % 7).reshape(64, 48)
    stream = exe.stream()
    assert next(stream) == 0
    np.testing.assert_array_equal(stream.send({"x": x, "scale": 2}), 2 * x @ w)
