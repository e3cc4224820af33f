"""From a program's source to the files of its library."""

from __future__ import annotations

import functools
import re
from contextlib import nullcontext, suppress
from pathlib import Path

from pir.base import forks
from pir.base.files import Writer, check_writable, text_writer, write_files
from pir.errors import InputError, Place, WriteError
from pir.executor.artifact import Fit
from pir.executor.compile.backend import Backend
from pir.executor.compile.compiler import Compilation, Lowered, finish
from pir.executor.compile.cpu.hosts import c_library
from pir.executor.compile.cpu.hosts.c_records import WEIGHTS_MAGIC, WEIGHTS_SUFFIX
from pir.executor.compile.cpu.target import compiling_for
from pir.executor.export import linking, refusals
from pir.executor.export.description import description
from pir.executor.export.header import BANNER, header
from pir.executor.export.platforms import platform_for
from pir.executor.export.signature import Signature
from pir.executor.export.weights import WeightsImage
from pir.executor.options import Options
from pir.executor.source import Source

MARK_BYTES = 4096
"""How far into a file its mark may be: a project may have put its licence above it."""


class _LibraryBackend(Backend):
    def keeps_journal(self) -> bool:
        """The first values of the state are mapped read-only, and runners share them."""
        return False


def export(
    source: Source,
    options: Options,
    fit: Fit,
    path: Path,
    target: str | None = None,
    cpu: str | None = None,
    prefix: str | None = None,
) -> None:
    """Writes the library at `path`, its header, and its weights if they are large: all of them, or none."""
    platform, prefix = platform_for(path, target, cpu), _checked_prefix(prefix)
    refusals.check_options(options)
    if source.recipe:
        source.recipe.require_program("make a library of")
    check_writable(path)
    header_path, weights_path = path.with_suffix(".h"), path.with_suffix(WEIGHTS_SUFFIX)
    _check_own(header_path, BANNER.encode(), "header")
    linker = linking.linker_for(platform, path)
    with forks.GATE, source.file or nullcontext(), compiling_for(platform.target):
        c_library.check_prefix(prefix, platform.target)
        compilation = _compile(source, Options(**options.public()), fit)
        artifact, code = compilation.artifact, compilation.artifact.code
        assert code and code.main
        literals = [*filter(None, code.literals), *(artifact.literals[slot] for slot, _ in code.main.weights)]
        weights = WeightsImage(literals, source.weights, compilation.made, source.attachments)
        if not weights.is_embedded:
            _check_own(weights_path, WEIGHTS_MAGIC, "weights")
        signature = Signature.of(artifact, source.attachments.sizes())
        tables = description(artifact, signature, options, weights, weights_path.name)
        host = c_library.object_files(
            platform.target, prefix, tables, weights.contents() if weights.is_embedded else b""
        )
    linked = linking.link(linker, platform.target.system, [*host, *code.routines, *code.objects], path)

    def save_weights(draft: Path) -> None:
        with source.file or nullcontext():
            weights.save(draft)

    files: dict[Path, Writer] = {file: functools.partial(_save_bytes, content) for file, content in linked.items()}
    files[header_path] = text_writer(header(signature, platform.target, prefix))
    if not weights.is_embedded:
        files[weights_path] = save_weights
    write_files(files)


def _check_own(path: Path, mark: bytes, what: str) -> None:
    """The user has not named this file, so only an earlier library's may be replaced."""
    start = b""
    with suppress(OSError):  # writing it reports what matters
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(MARK_BYTES)
    if start and mark not in start:
        problem = f"the library's {what} would replace this file, which pir has not written"
        raise WriteError(f"{problem}: remove it, or give the library another name", Place(str(path)))


def _save_bytes(content: bytes, draft: Path) -> None:
    draft.write_bytes(content)


def _checked_prefix(prefix: str | None) -> str:
    """The underscore that follows it may be given or not."""
    if prefix is None:
        return "pir"
    if not isinstance(prefix, str) or not re.fullmatch(r"[A-Za-z]\w*", prefix, re.ASCII):
        raise InputError(f"the prefix must be a letter, and then letters, digits and underscores, not {prefix!r}")
    return prefix.removesuffix("_")


def _compile(source: Source, options: Options, fit: Fit) -> Compilation:
    lowered = Lowered(source.op(), source.weights, _LibraryBackend(options), fit)
    refusals.check_program(lowered)
    return finish(lowered, for_linker=True)
