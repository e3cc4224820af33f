"""Writes a program as a text, with its large weights in a file beside it."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from pir.base.callbacks import refuse_storing
from pir.base.files import text_writer, write_files
from pir.dialects.printer import large_weights, print_module
from pir.dialects.program import Module
from pir.dialects.python import callbacks_in
from pir.errors import Place, WriteError
from pir.weights.storage import is_foreign, weights_writer

TEXT_SUFFIXES = (".pir", ".mlir")
OTHER_SUFFIXES = (".onnx", ".json", ".pdmodel", ".pdiparams", ".safetensors", ".pirc")
"""A text under one of these would be taken for another kind of file."""


def weights_file(program: Path) -> Path:
    usual, upper = program.with_suffix(".safetensors"), program.with_suffix(".SAFETENSORS")
    return upper if upper.exists() and not usual.exists() else usual


def save(module: Module, path: Path, text: Callable[..., str] = print_module) -> None:
    """`text(module, whole=...)` prints it. Under a suffix that pir does not read, the text holds all the weights."""
    refuse_storing(callbacks_in(module.body), "save")
    suffix = path.suffix.lower()
    if suffix in OTHER_SUFFIXES:
        advice = "name it FILE.pir, or use pir.compile(program).save" if suffix == ".pirc" else "name it FILE.pir"
        raise WriteError(f"this writes text IR, not a {suffix} file: {advice}", Place(str(path)))
    if suffix not in TEXT_SUFFIXES or not (weights := large_weights(module)):
        write_files({path: text_writer(text(module, whole=True))})
        return
    beside = weights_file(path)
    if not path.exists() and is_foreign(beside):
        problem = "the weights would replace this file, which pir did not write: choose another name"
        raise WriteError(problem, Place(str(beside)))
    write_files({beside: weights_writer(weights), path: text_writer(text(module, whole=False))})
