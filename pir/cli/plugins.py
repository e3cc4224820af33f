"""Users' passes, from the Python files that `--plugin` names."""

from __future__ import annotations

import sys
import traceback
import types
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from xdsl.passes import ModulePass

from pir.base.files import reading
from pir.errors import LoadError, PirError, Place
from pir.passes.pipeline import PASSES


def load_plugins(paths: Sequence[Path]) -> dict[str, type[ModulePass]]:
    """pir's passes, and each `ModulePass` with a name that the files define."""
    passes: dict[str, type[ModulePass]] = dict(PASSES)
    for number, path in enumerate({path.resolve(): path for path in paths}.values()):
        plugin = _run(path, f"pir_plugin_{number}")
        classes = [item for item in vars(plugin).values() if isinstance(item, type) and issubclass(item, ModulePass)]
        for cls in classes:
            if cls.__module__ == plugin.__name__ and isinstance(vars(cls).get("name"), str):
                if passes.setdefault(cls.name, cls) is not cls:
                    raise LoadError(f"there is already a pass named {cls.name!r}", Place(str(path)))
    return passes


def _run(path: Path, name: str) -> types.ModuleType:
    with reading(path):
        source = path.read_bytes()
    plugin = sys.modules[name] = types.ModuleType(name)  # dataclasses look their module up
    plugin.__file__ = str(path)
    sys.path.append(str(path.resolve().parent))  # for the modules beside it
    with blamed([path]):
        exec(compile(source, path, "exec", dont_inherit=True), vars(plugin))
    return plugin


@contextmanager
def blamed(paths: Sequence[Path]) -> Iterator[None]:
    """Turns an exception that passed through a plugin into an error at the plugin's line."""
    try:
        yield
    except Exception as error:
        files = set(map(str, paths))
        lines = [(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__) if f.filename in files]
        if isinstance(error, SyntaxError) and error.filename in files:
            raise LoadError(
                f"the plugin is not valid Python: {error.msg}", Place(str(error.filename), error.lineno or 0)
            ) from None
        if not lines:
            raise
        problem = error.message if isinstance(error, PirError) else f"{type(error).__name__}: {error}"
        raise PirError(f"the plugin failed: {problem}", Place(lines[-1][0], lines[-1][1] or 0)) from error
