"""Runs pir-run and pir-opt: in this process, which is quick, or in one of their own."""

import contextlib
import io
import subprocess
import sys
from typing import NamedTuple

from support import ROOT

from pir.cli import opt, run

COLLATZ, NEWTON = ROOT / "examples" / "collatz.pir", ROOT / "examples" / "newton.pir"

ENDLESS = """pir.program version 1 (%x: tensor<?xf32>, %stop: tensor<i64>) {
  %y, %trips = pir.while true (%v = %x, %i = 0) {
    %w = pir.add %v, 1.0
    %j = pir.add %i, 1
    %again = pir.ne %j, %stop
    pir.yield %again, %w, %j
  }
  pir.return %y, %trips
}
"""
"""Adds 1 to x, `stop` times; for ever if that is negative."""


class Result(NamedTuple):
    status: int
    out: str
    err: str


def _call(main, args):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(arg) for arg in args])
    assert "internal fault" not in err.getvalue()
    return Result(status, out.getvalue(), err.getvalue())


def pir_run(*args):
    return _call(run.main, args)


def pir_opt(*args):
    return _call(opt.main, args)


def start(command, *args, before="", **streams):
    """`command` is "run" or "opt". `before` is Python that runs first."""
    code = f"import sys\nfrom pir.cli.{command} import main\n{before}\nsys.exit(main())"
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.Popen([sys.executable, "-c", code, *map(str, args)], **streams)


def written(path, text):
    path.write_text(text, encoding="utf-8")
    return path


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}
