"""Finds an export's two files from what the user names: either file, their folder, or their common prefix."""

from __future__ import annotations

from pathlib import Path

from pir.base.files import reading
from pir.errors import LoadError, Place

_LEGACY = (
    "this is a .pdmodel file, Paddle's format before 3.0, which pir does not read. Export the model again with "
    "paddle.jit.save under Paddle 3.0 or newer (and FLAGS_enable_pir_api not set to 0), which writes a .json file"
)


def sibling(prefix: Path, suffix: str) -> Path:
    """The file named `prefix` and `suffix`, in whichever case the suffix exists."""
    options = [Path(f"{prefix}{each}") for each in (suffix, suffix.upper())]
    return next((path for path in options if path.exists()), options[0])


def weights_path(program: Path) -> Path:
    return sibling(program.with_suffix(""), ".pdiparams")


def program_path(path: Path) -> Path:
    with reading(path):
        suffix = path.suffix.lower()
        if suffix == ".json":
            return path
        prefix = path.with_suffix("") if suffix in (".pdiparams", ".pdmodel") else path
        program, legacy = sibling(prefix, ".json"), sibling(prefix, ".pdmodel")
        if suffix == ".pdmodel" or (legacy.exists() and not program.exists()):
            advice = f"; did you mean {str(program)!r}?" if program.exists() else ""
            raise LoadError(_LEGACY + advice, Place(str(legacy)))
        return program


def export_in(folder: Path) -> Path | None:
    """The program of the Paddle export in `folder`, if it holds one."""
    files = sorted(path for path in folder.iterdir() if path.is_file())
    documents = [path for path in files if path.suffix.lower() == ".json"]
    programs = [path for path in documents if _looks_like_a_program(path)]  # a hub's folder has other JSON too
    if len(programs) > 1:
        names = ", ".join(path.name for path in programs)
        raise LoadError(f"the folder holds several exports; name one of them: {names}", Place(str(folder)))
    programs = programs or [path for path in files if path.suffix.lower() == ".pdmodel"]
    programs = programs or [path for path in documents if weights_path(path).exists()]
    if not programs and files == documents and len(files) == 1 and files[0].name != "config.json":
        programs = documents
    return program_path(programs[0]) if programs else None


def _looks_like_a_program(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"base_code"' in file.read(4096).replace(b"\0", b"")
