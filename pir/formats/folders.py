"""Finds the model in a folder, such as a copy of a repository of the Hugging Face Hub."""

from __future__ import annotations

import itertools
import os
from pathlib import Path

from pir.dialects.stored.saving import TEXT_SUFFIXES
from pir.errors import LoadError, Place

USUAL_MODELS = ("model.onnx", "onnx/model.onnx")
"""A repository has its main model under one of these names, and beside it variants such as `model_q4.onnx`."""
PROGRAM_SUFFIXES = (*TEXT_SUFFIXES, ".onnx", ".pt2")
MAPPED_SUFFIXES = (".safetensors", ".gguf")
"""Those of the files that `pir.load_weights` reads."""
USE_LOAD_WEIGHTS = "read them with pir.load_weights, and write the model as a pir.jit function"
MOST_FOLDERS = 200
"""The search ends there, since the folder may be the root of a whole disk."""
MOST_NAMES = 20


def onnx_model_in(folder: Path) -> Path | None:
    """The main ONNX model, or the only program if that is an ONNX model."""
    for name in USUAL_MODELS:
        if os.path.lexists(folder / name) and not (folder / name).is_dir():
            return folder / name
    programs = _files(folder, PROGRAM_SUFFIXES)
    if len(programs) == 1 and programs[0].suffix.lower() == ".onnx":
        if programs[0].parent in (folder, folder / "onnx"):
            return programs[0]
    return None


def refusal(folder: Path) -> LoadError:
    """Says what a folder holds, if that is not one model."""
    programs = _files(folder, PROGRAM_SUFFIXES)
    if len(programs) == 1:
        problem = f"this is a folder; did you mean {str(programs[0])!r}?"
    elif programs:
        problem = f"the folder holds several models; name one of them: {_listed(folder, programs)}"
    elif weights := _files(folder, MAPPED_SUFFIXES):
        problem = f"the folder holds weights ({_listed(folder, weights)}) and no program: {USE_LOAD_WEIGHTS}"
    else:
        problem = "this is a folder with no program in it: no ONNX model, no PyTorch or Paddle export, and no text IR"
    return LoadError(problem, Place(str(folder)))


def _files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    found = []
    for parent, children, names in itertools.islice(os.walk(folder), MOST_FOLDERS):
        children[:] = sorted(name for name in children if not name.startswith("."))
        visible = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        found += [path for path in visible if path.suffix.lower() in suffixes]
    return found


def _listed(folder: Path, paths: list[Path]) -> str:
    names = ", ".join(repr(path.relative_to(folder).as_posix()) for path in paths[:MOST_NAMES])
    return names if len(paths) <= MOST_NAMES else f"{names} and {len(paths) - MOST_NAMES} more"
