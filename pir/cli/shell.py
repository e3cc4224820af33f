"""What the commands do for the shell: exit statuses, and short messages in place of tracebacks."""

from __future__ import annotations

import argparse
import io
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from pir.base.version import VERSION
from pir.errors import LeakError, PirError, suggestion

FAILED, USAGE, LEAKED, INTERRUPTED = 1, 2, 3, 130

PROGRAM_HELP = (
    "text IR (.pir, .mlir, or - for standard input), or a model from ONNX (.onnx), PyTorch (.pt2) or Paddle (.json)"
)


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str) -> None:
        super().__init__(prog, f"{prog} PROGRAM [options]", description, allow_abbrev=False)
        self.add_argument(
            "--version", action="version", version=f"%(prog)s {VERSION}", help="show the version, and exit"
        )

    def parse(self, argv: Sequence[str] | None) -> argparse.Namespace:
        args, extra = self.parse_known_args(argv)
        if extra:
            self.error(f"unknown argument {extra[0]!r}{suggestion(extra[0], self._option_string_actions)}")
        return args

    def error(self, message: str) -> NoReturn:
        self.exit(USAGE, f"{self.format_usage()}error: {message}\n'{self.prog} --help' lists the options.\n")

    def check_distinct(self, written: Sequence[Path | None], read: Sequence[Path | None] = ()) -> None:
        """Refuses to write one file twice, or over a file that is read."""
        seen = {os.path.realpath(path) for path in read if path}
        for path in filter(None, written):
            if (real := os.path.realpath(path)) in seen and (os.path.isfile(real) or not os.path.exists(real)):
                self.error(f"{path} is given twice, and would be overwritten")
            seen.add(real)


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that a name from a model cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def say(text: str) -> None:
    """Writes a line to standard error."""
    with suppress(OSError):
        print(printable(text), file=sys.stderr, flush=True)


def guarded(command: Callable[[], int]) -> int:
    """Runs a command, and gives its exit status. With PIR_TRACEBACK=1, a fault in pir itself shows its traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            status = command()
        if sys.stdout:
            sys.stdout.flush()
        return status
    except SystemExit as stop:
        return int(stop.code or 0)
    except PirError as error:
        say(f"error: {error}")
        return LEAKED if isinstance(error, LeakError) else FAILED
    except KeyboardInterrupt:
        say("interrupted")
        return INTERRUPTED
    except MemoryError:
        say("error: out of memory")
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # a reader such as `head` has had enough
            say(f"error: {error}")
        _drop_output()
    except Exception as error:
        if os.environ.get("PIR_TRACEBACK") == "1":
            raise
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(frame.filename).name}:{frame.lineno}"
        say(f"error: internal fault at {where}: {error!r}\nThis is a bug in pir. PIR_TRACEBACK=1 shows more.")
    return FAILED


def _drop_output() -> None:
    """Python flushes standard output as it exits, and would complain again of what cannot be written."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
