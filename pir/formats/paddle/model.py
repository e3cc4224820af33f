"""From an export's files to a module."""

from __future__ import annotations

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

from pir.dialects.program import Module, Port
from pir.errors import LoadError, Place, UnsupportedError
from pir.formats.paddle import (  # noqa: F401  (each enters its rules)
    ops_activation,
    ops_array,
    ops_boxes,
    ops_create,
    ops_detection,
    ops_index,
    ops_labels,
    ops_layers,
    ops_linalg,
    ops_math,
    ops_order,
    ops_program,
    ops_random,
    ops_reduce,
    ops_resize,
    ops_shape,
    ops_window,
)
from pir.formats.paddle.document import Document, read_document, walk
from pir.formats.paddle.draft import Draft
from pir.formats.paddle.importer import CONTROL, Importer
from pir.formats.paddle.parameters import read_parameters, stored_types
from pir.formats.paddle.paths import program_path, weights_path
from pir.formats.paddle.rules import RULES, rule_for


def supported_ops() -> list[str]:
    """Names without a dialect are from pd_op. An op's in-place twin, with a trailing underscore, is read too."""
    return sorted([*RULES, *CONTROL])


def load_paddle(path: str | os.PathLike[str]) -> Module:
    """Reads an export, given its .json or .pdiparams file, their folder, or their common prefix."""
    program = program_path(Path(path))
    document, place = read_document(program), Place(str(program))
    _refuse_missing_ops(document, place)
    draft = Draft(document, parameters := read_parameters(weights_path(program), stored_types(document)))
    with draft.b.located(place):
        Importer(draft).convert(document.body.ops)
        if not draft.outputs:
            raise LoadError("the program has no outputs: it has no fetch op")
        outputs = [(name, draft.variables.read(number)) for _, name, number in sorted(draft.outputs)]
        module = draft.b.finish(outputs)
    parameters.clear()  # the draft lives on until it is collected, and must not keep the weights
    draft.b.weights.clear()
    return module


def _refuse_missing_ops(document: Document, place: Place) -> None:
    missing = Counter(op.name for op in walk(document.body) if op.name not in CONTROL and rule_for(op.name) is None)
    if missing:
        names = ", ".join(name if name.isprintable() else repr(name) for name in sorted(missing))
        message = f"the model has ops that are not supported: {names}"
        raise UnsupportedError(message, place, _ports(document, "data", "feed"), _ports(document, "fetch"))


def _ports(document: Document, *names: str) -> list[Port]:
    ports = []
    for op in document.body.ops:
        if op.name in names and op.results and (declared := document.types.get(op.results[0])):
            with suppress(LoadError):  # a port cannot describe a dtype that pir lacks
                ports.append(Port(str(op.attributes.get("name")), declared.shape, declared.dtype, declared.is_array))
    return ports
