"""From an export to a module."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from pir.base.ports import Port
from pir.dialects.program import Module
from pir.errors import LoadError, Place, UnsupportedError
from pir.formats.torch import (  # noqa: F401  (each enters its rules)
    ops_activation,
    ops_create,
    ops_fourier,
    ops_index,
    ops_layers,
    ops_linalg,
    ops_loss,
    ops_math,
    ops_numbers,
    ops_quantised,
    ops_random,
    ops_reduce,
    ops_shape,
    ops_view,
    ops_window,
)
from pir.formats.torch.archive import opened
from pir.formats.torch.control import CONTROL
from pir.formats.torch.document import Document, Name, Node, parsing, walk
from pir.formats.torch.draft import Draft
from pir.formats.torch.importer import Importer
from pir.formats.torch.modes import shows_evaluation
from pir.formats.torch.places import Stored
from pir.formats.torch.rules import ON_COMPLEX, RULES, rule_for
from pir.formats.torch.signature import Signature, port
from pir.weights.origins import Saved


def supported_ops() -> dict[str, list[str]]:
    """By family. Names without a dot are ATen's, and stand for their in-place twins too."""
    families: dict[str, set[str]] = {"control": set(CONTROL), "complex": set(ON_COMPLEX)}
    for name, rule in RULES.items():
        family = rule.convert.__module__.rpartition("ops_")[2]
        families.setdefault(family, set()).add(_listed(name, family))
    return {family: sorted(names) for family, names in sorted(families.items())}


def _listed(name: str, family: str) -> str:
    """Without its overload. An op of another library than ATen keeps that library's name."""
    return name if family == "numbers" else name.rsplit(".", 1)[0]


def load_pt2(path: str | os.PathLike[str]) -> Module:
    place = Place(str(path))
    with opened(Path(path)) as archive:
        listing, document = archive.listing(), archive.document()
        refuse_missing_ops(document, place)
        try:
            tensors = archive.tensors(listing)
        except LoadError as error:
            raise error.at(place) from None
    module = build(document, tensors, place)
    module.identities = {name: Saved() for name in module.weights}
    return module


def build(document: Document, tensors: dict[str, Stored], place: Place) -> Module:
    """It empties `tensors`: the draft lives on until it is collected, and must not keep the weights."""
    module, changed = _draft(document, tensors, place, set())
    if changed:  # only the import shows which tensors the graph writes to, through any view
        module, _ = _draft(document, tensors, place, changed)
    tensors.clear()
    return module


def _draft(document: Document, tensors: dict[str, Stored], place: Place, state: set[int]) -> tuple[Module, set[int]]:
    draft = Draft(shows_evaluation(document.graph))
    signature = Signature(draft, document, tensors, state)
    with parsing("the graph's signature", place), draft.b.located(place):
        module = draft.b.finish(signature.outputs(Importer(draft).convert(document.graph, signature.inputs())))
    draft.b.weights.clear()
    return module, signature.changed_constants()


def _lack(node: Node) -> str:
    """How to name what is missing for this node, or "" if nothing is."""
    if node.op in CONTROL:
        return ""
    name = f"aten.{node.op}" if node.overload else node.op
    if (rule := rule_for(node)) is None:
        return f"{name} on complex tensors" if node.is_complex else name
    return f"{name} with {' and '.join(unknown)}" if (unknown := rule.unknown(node)) else ""


def refuse_missing_ops(document: Document, place: Place) -> None:
    if missing := set(filter(None, map(_lack, walk(document.graph)))):
        names = ", ".join(name if name.isprintable() else repr(name) for name in sorted(missing))
        advice = "; run_decompositions() rewrites many as core ones" if "aten." in names else ""
        ports: tuple[list[Port], list[Port]] = [], []
        sides = (document.inputs, document.graph.inputs), (document.outputs, document.graph.outputs)
        for found, (specs, items) in zip(ports, sides, strict=True):
            for spec, x in zip(specs, items, strict=True):
                if spec.kind.startswith("user_") and isinstance(x, Name):
                    with suppress(LoadError, KeyError):  # a port cannot describe a dtype that pir lacks
                        found.append(port(spec, x))
        raise UnsupportedError(f"the model has ops that are not supported: {names}{advice}", place, *ports)
