"""Links object files into a shared library, with the system's `cc` or with the ziglang package."""

from __future__ import annotations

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
_ZIG = [sys.executable, "-m", "ziglang"]
_MATH = "ceil cos exp exp2 floor fma fmax fmin fmod log log2 pow rint round sin sqrt tan trunc".split()
_FROM_WINDOWS = ["memcmp", "memcpy", "memmove", "memset", "strcmp", "strlen", *_MATH, *(f"{name}f" for name in _MATH)]
"""zig would put its own versions of these into the library. The system's are the ones that an executable calls."""
_ADVICE = "pip install ziglang"


def _has_zig() -> bool:
    try:
        import ziglang  # noqa: F401
    except ImportError:
        return False
    return True


def linker_for(platform: Platform, path: Path) -> list[str]:
    """The start of its command. A named target prefers zig, whose libraries also run on systems older than this one."""
    target = platform.target
    choices = []
    is_this_system = target.baseline == host().baseline and target.system != "windows" and not platform.glibc
    if is_this_system and (cc := shutil.which("cc")):
        choices.append([cc, "-static-libgcc", "-Wl,-z,noseparate-code"] if target.system == "linux" else [cc])
    if _has_zig():
        ending = {"linux": f"-gnu.{platform.glibc or OLDEST_GLIBC}", "windows": "-gnu", "macos": ".11.0"}[target.system]
        choices.append([*_ZIG, "cc", "-target", f"{target.machine}-{target.system}{ending}"])
    if not choices:
        needed = "a C compiler named cc, or the ziglang package" if is_this_system else "the ziglang package"
        raise WriteError(f"linking for {target.machine}-{target.system} needs {needed}: {_ADVICE}", Place(str(path)))
    return choices[-1] if platform.is_named else choices[0]


def link(linker: Sequence[str], system: str, objects: Sequence[bytes], path: Path) -> dict[Path, bytes]:
    """The contents of the library, and for Windows those of its import library."""
    with tempfile.TemporaryDirectory(prefix="pir-link-") as name:
        folder, names = Path(name), [f"{number}.o" for number in range(len(objects))]
        for file, content in zip(names, objects, strict=True):
            (folder / file).write_bytes(content)
        made = {path: path.name}
        if system == "linux":
            flags = ["-s", "-Wl,-z,defs,-z,noexecstack,-z,relro,-z,now,--as-needed", "-lm", "-ldl", "-lpthread"]
        elif system == "macos":
            flags = ["-Wl,-x", "-install_name", f"@rpath/{path.name}"]
        else:
            (folder / "system.def").write_text("\n".join(["LIBRARY ucrtbase.dll", "EXPORTS", *_FROM_WINDOWS, ""]))
            _run([*_ZIG, "dlltool", "-m", "i386:x86-64", "-d", "system.def", "-l", "system.lib"], folder, path)
            made[path.with_suffix(".lib")] = "imports.lib"
            flags = ["system.lib", "-s", "-Wl,--out-implib,imports.lib"]
        _run([*linker, "-shared", "-O2", "-o", f"./{path.name}", *names, *flags], folder, path)
        return {file: (folder / own).read_bytes() for file, own in made.items()}


def _run(command: Sequence[str], folder: Path, path: Path) -> None:
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, stdin=subprocess.DEVNULL)
    except OSError as error:
        raise WriteError(f"cannot start the linker, {command[0]}: {error.strerror}", Place(str(path))) from None
    if done.returncode:
        report = "\n".join(done.stderr.decode(errors="replace").strip().splitlines()[-12:])
        raise WriteError(f"the linker has failed:\n{report}", Place(str(path)))
