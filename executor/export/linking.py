"""Links object files into a shared library, with the system's `cc` or with the ziglang package."""

from __future__ import annotations

import importlib.util
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pir.errors import Place, WriteError
from pir.executor.export.platforms import Platform
from pir.executor.runtime.cpu.host import host

OLDEST_GLIBC = "2.28"
_ADVICE = "pip install 'pir-compiler[link]'"


def linker_for(platform: Platform, path: Path) -> list[str]:
    """The start of its command. A named target prefers zig, whose libraries also run on systems older than this one."""
    target = platform.target
    choices = []
    is_this_system = target.baseline == host().baseline and target.system != "windows" and not platform.glibc
    if is_this_system and (cc := shutil.which("cc")):
        choices.append([cc, "-static-libgcc"] if target.system == "linux" else [cc])
    if importlib.util.find_spec("ziglang"):
        ending = {"linux": f"-gnu.{platform.glibc or OLDEST_GLIBC}", "windows": "-gnu", "macos": ".11.0"}[target.system]
        choices.append([sys.executable, "-m", "ziglang", "cc", "-target", f"{target.machine}-{target.system}{ending}"])
    if not choices:
        needed = "a C compiler named cc, or the ziglang package" if is_this_system else "the ziglang package"
        raise WriteError(f"linking for {target.machine}-{target.system} needs {needed}: {_ADVICE}", Place(str(path)))
    return choices[-1] if platform.is_named else choices[0]


def link(linker: Sequence[str], system: str, objects: Sequence[bytes], path: Path) -> dict[Path, bytes]:
    """The contents of the library, and for Windows those of its import library."""
    made = [path]
    if system == "linux":
        flags = ["-s", "-Wl,-z,defs,-z,noexecstack,-z,relro,-z,now,--as-needed", "-lm", "-ldl", "-lpthread"]
    elif system == "macos":
        flags = ["-Wl,-x", "-install_name", f"@rpath/{path.name}"]
    else:
        made.append(path.with_suffix(".lib"))
        flags = ["-s", "-Wl,--out-implib,imports.lib"]
    with tempfile.TemporaryDirectory(prefix="pir-link-") as name:
        folder, names = Path(name), [f"{number}.o" for number in range(len(objects))]
        for file, content in zip(names, objects, strict=True):
            (folder / file).write_bytes(content)
        command = [*linker, "-shared", "-O2", "-o", f"./{path.name}", *names, *flags]
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, stdin=subprocess.DEVNULL)
        except OSError as error:
            raise WriteError(f"cannot start the linker, {linker[0]}: {error.strerror}", Place(str(path))) from None
        if done.returncode or not (folder / path.name).exists():
            report = "\n".join(done.stderr.decode(errors="replace").strip().splitlines()[-12:])
            raise WriteError(f"the linker has failed:\n{report}", Place(str(path)))
        return {file: (folder / own).read_bytes() for file, own in zip(made, (path.name, "imports.lib"), strict=False)}
