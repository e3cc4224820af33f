"""Finds the kind of a file, and hands it to its reader."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

from pir.base.files import check_readable, reading
from pir.dialects.program import Module
from pir.dialects.stored.saving import TEXT_SUFFIXES
from pir.errors import InputError, LoadError, Place
from pir.formats import folders
from pir.formats.text.encoding import decode
from pir.formats.text.parser import parse

PADDLE_SUFFIXES = (".json", ".pdmodel")
TORCH_SUFFIXES = (".pt2", ".pt", ".pth")
"""The last two are mostly pickles, which the reader explains."""
COMPILED_SUFFIX, COMPILED_MARK = ".pirc", b"\x89PIRC"

_GENERIC = re.compile(r"""(?:[\s\ufeff\u200b]+|//[^\n]*)*+(?:["#!]|%[^=\n]*=\s*"|module\b|(?!pir\.)[a-z]\w*\.[a-z])""")
"""How a text in MLIR's syntax starts: with an op in quotes, an alias, a module, or an op of another dialect."""


def load_module(source: str | os.PathLike[str]) -> Module:
    path = _path(source)
    if path is not None and os.path.isdir(path):
        path = _model_in(path)
    if path is not None and os.path.isfile(path):
        with reading(path), path.open("rb") as file:
            head = file.read(len(COMPILED_MARK))
        _refuse_compiled(head, path)
        _refuse_weights(head, path)
    if path is None or is_text(path):
        return parse_text(read_text(path), path)
    if _is_paddle(path):
        from pir.formats.paddle import load_paddle

        return load_paddle(path)
    if path.suffix.lower() in TORCH_SUFFIXES:
        from pir.formats.torch import load_pt2

        return load_pt2(path)
    if path.suffix.lower() != ".onnx":
        raise LoadError(_unknown_kind(path), Place(str(path)))
    from pir.formats.onnx import load_onnx

    return load_onnx(path)


def _model_in(folder: Path) -> Path:
    from pir.formats.paddle.paths import export_in

    with reading(folder):
        found = export_in(folder) or folders.onnx_model_in(folder)
        if found is None:
            raise folders.refusal(folder)
    return found


def _refuse_weights(head: bytes, path: Path) -> None:
    name = path.name.lower().removesuffix(".index.json")
    if head.startswith(b"GGUF") or name.endswith(folders.MAPPED_SUFFIXES):
        problem = "this file holds weights alone: give the program that goes with it, or"
        raise LoadError(f"{problem} {folders.USE_LOAD_WEIGHTS}", Place(str(path)))


def _refuse_compiled(head: bytes, path: Path | None) -> None:
    if head.startswith(COMPILED_MARK) or (path is not None and path.suffix.lower() == COMPILED_SUFFIX):
        problem = "this is a compiled file, which holds machine code: if you trust it, use pir.load_executable"
        raise LoadError(f"{problem}, or pir-run FILE{COMPILED_SUFFIX}", Place(str(path or "<stdin>")))


def _path(source: str | os.PathLike[str]) -> Path | None:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"load takes the path of a file, not a {type(source).__name__}")
    if source == "-":
        return None
    name = os.fsdecode(source)
    if not name or "\0" in name or "\n" in name and not os.path.exists(name):
        raise InputError(f"{name[:40]!r} is not the path of a file")
    return Path(os.path.expanduser(name))


def is_text(path: Path) -> bool:
    """A pipe, as the shell's `<(...)` makes, has no suffix: it is taken for text."""
    if os.path.isdir(path):
        return False
    return path.suffix.lower() in TEXT_SUFFIXES or (not path.suffix and path.parts[:2] == ("/", "dev"))


def _is_paddle(path: Path) -> bool:
    """Whether `path` is an export's program or its prefix. Fails if it is no file that can be read."""
    with reading(path):
        if not path.exists() and any(os.path.isfile(f"{path}{suffix}") for suffix in PADDLE_SUFFIXES):
            return True
    check_readable(path)
    return path.suffix.lower() in PADDLE_SUFFIXES


def _unknown_kind(path: Path) -> str:
    if path.suffix.lower() == ".pdiparams":
        return "this file holds weights alone: give the program that goes with it"
    found = f"unknown suffix {path.suffix!r}" if path.suffix else "the file has no suffix"
    kinds = "text IR (.pir, .mlir), ONNX models (.onnx), PyTorch exports (.pt2) and Paddle exports (.json)"
    return f"{found}: pir reads {kinds}"


def read_text(path: Path | None) -> str:
    """The text of a file, or for None, of standard input."""
    if path is None:
        data = sys.stdin.buffer.read() if sys.stdin else b""
    else:
        with reading(path):
            data = path.read_bytes()
    _refuse_compiled(data, path)
    return decode(data, str(path or "<stdin>"))


def parse_text(text: str, path: Path | None, first_line: int = 1) -> Module:
    """Parses text IR or the generic form. Weights that are not in it come from the .safetensors file beside `path`."""
    if not _GENERIC.match(text):
        return parse(text, path, first_line)
    from pir.formats.generic.parser import parse_generic  # xDSL's parser is slow to import

    return parse_generic(text, path, first_line)
