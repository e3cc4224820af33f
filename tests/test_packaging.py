"""What an install holds is what the checkout holds."""

import fnmatch
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from support import ROOT

SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]
slow = pytest.mark.skipif(os.environ.get("PIR_TEST_MODELS") != "1", reason="it downloads: set PIR_TEST_MODELS=1")


def sources():
    """The path in an install of each file of the package."""
    return {
        Path(*package.split("."), path.relative_to(ROOT / folder))
        for package, folder in SETUPTOOLS["package-dir"].items()
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith(".")
    }


def test_every_package_is_listed():
    assert {".".join(path.parent.parts) for path in sources() if path.suffix == ".py"} == set(SETUPTOOLS["packages"])


def test_every_data_file_is_listed():
    def is_listed(path):
        return any(
            fnmatch.fnmatch(path.as_posix(), f"{package.replace('.', '/')}/{pattern}")
            for package, patterns in SETUPTOOLS["package-data"].items()
            for pattern in patterns
        )

    data = [path for path in sources() if path.suffix != ".py"]
    assert Path("pir/py.typed") in data and [path for path in data if not is_listed(path)] == []


def call(*command, cwd):
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    result = subprocess.run([*map(str, command)], cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_outside_the_checkout(source, tmp_path):
    copy, scripts = tmp_path / "copy", tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin")
    for folder in SETUPTOOLS["package-dir"].values():
        shutil.copytree(ROOT / folder, copy / folder)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    call(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    if source == "wheel":
        call(scripts / "pip", "wheel", "--no-deps", copy, cwd=tmp_path)
        (target,) = tmp_path.glob("*.whl")
        with zipfile.ZipFile(target) as wheel:
            assert {Path(name) for name in wheel.namelist() if ".dist-info/" not in name} == sources()
    else:
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
            call("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *command, cwd=copy)
        target = f"git+{copy.as_uri()}"
    call(scripts / "pip", "install", "--no-compile", target, cwd=tmp_path)
    copy.rename(tmp_path / "gone")

    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    call(scripts / "pir-opt", "examples/collatz.pir", "-p", "cse", "-o", "c.pir", cwd=tmp_path)
    assert "111" in call(scripts / "pir-run", "c.pir", "--input", "n=27", "--report", "r.html", cwd=tmp_path)
    assert "[3., 4.]" in call(scripts / "pir-run", "examples/newton.pir", "--input", "x=9,-16", cwd=tmp_path)
    assert "tensor" in call(scripts / "python", "examples/builder_decoder.py", cwd=tmp_path)
    names = "from importlib.util import find_spec; print(*map(find_spec, ['dialects', 'passes', 'executor']))"
    assert call(scripts / "python", "-c", names, cwd=tmp_path).split() == ["None"] * 3
