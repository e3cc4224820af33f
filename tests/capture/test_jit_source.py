"""The source that is compiled is that of the code which Python runs, wherever Python keeps it."""

import importlib
import linecache
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from jit_support import agree

import pir

X = np.array([3.0, -1.0, 2.0])


@pytest.fixture
def imported(tmp_path, monkeypatch):
    def load(text, folder=tmp_path):
        (tmp_path / "job.py").write_text(text)
        monkeypatch.syspath_prepend(folder)
        return importlib.import_module("job").f

    yield load
    sys.modules.pop("job", None)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return -x * 2", "return x * 2"),
        ("return x * 2", "return x * 3"),
        ("return x * 2", "return x * 2.0"),
        ("return (x, x)", "return [x, x]"),
        ("return x[1:]", "return x[:1]"),
        ("return x[0] and x[1]", "return x[0] or x[1]"),
        ("return x.sum(axis=0)", "return x.sum(keepdims=0)"),
        ("return [-n for n in x]", "return [+n for n in x]"),
        (
            "for n in x:\n        x = x + n\n        x = x * 2\n    return x",
            "for n in x:\n        x = x + n\n    x = x * 2\n    return x",
        ),
    ],
)
def test_an_edit_after_the_import_is_refused(imported, tmp_path, old, new):
    f = imported(f"def f(x):\n    {old}\n")
    (tmp_path / "job.py").write_text(f"def f(x):\n    {new}\n")
    with pytest.raises(pir.PirError, match="has the file changed"):
        pir.jit(f)(X)


def test_an_edit_that_only_moves_the_function_does_no_harm(imported, tmp_path):
    f = imported(text := "import numpy as np\ndef f(x):\n    return np.sum(x)\n")
    (tmp_path / "job.py").write_text("LATER = 1\n\n" + text)
    agree(f, X)


def test_lambdas_on_one_line():
    for f in (lambda x: x, lambda x: -x, lambda x: (lambda x: +x)(x) * 2):
        agree(f, X)


def test_the_source_may_be_in_a_zip(imported, tmp_path):
    with zipfile.ZipFile(tmp_path / "job.zip", "w") as archive:
        archive.writestr("job.py", "def f(x):\n    return x * 2\n")
    agree(imported("", tmp_path / "job.zip"), X)


def test_a_function_whose_asserts_pytest_has_rewritten(monkeypatch):
    def f(x):
        assert x.sum() > 0 and len(x) == 3
        return x * 2

    def edited(x):
        assert x.sum() > 0
        return x * 41

    with pytest.raises(pir.PirError, match="AssertionError"):
        agree(f, X)(-X)
    lines = [line.replace("x * 4" + "1", "x * 42") for line in linecache.getlines(__file__)]
    monkeypatch.setitem(linecache.cache, __file__, (0, None, lines, __file__))
    with pytest.raises(pir.PirError, match="has the file changed"):
        pir.jit(edited)(X)


def test_a_timed_cell_as_ipython_keeps_it(monkeypatch):
    text, scope = "def f(x):\n    return x * 2\n", {}
    cell = f"get_ipython().run_cell_magic('time', '', {text!r})\n"
    monkeypatch.setitem(linecache.cache, "<cell-1>", (len(cell), None, [cell], "<cell-1>"))
    exec(compile(text, "<timed exec>", "exec"), scope)
    agree(scope["f"], X)


@pytest.mark.skipif(sys.version_info < (3, 13), reason="the prompt keeps its source from Python 3.13 on")
def test_the_prompt():
    typed = "import pir\ndef f(n):\n    return n if n > 0 else -n\n\nprint(pir.jit(f, opt_level=0)(-3))\n"
    done = subprocess.run([sys.executable, "-i", "-q"], input=typed, capture_output=True, text=True)
    assert done.stdout == "3\n", done.stderr


@pytest.mark.skipif(sys.version_info < (3, 12), reason="type parameters came with Python 3.12")
def test_type_parameters(imported):
    agree(imported("def f[T](x: T) -> T:\n    def g[U](y: U) -> U:\n        return y * 2\n    return g(x)\n"), X)
