"""What pir-run and pir-compile share: the options for compiling."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

from pir.api import DEVICES
from pir.base.units import parse_bytes
from pir.errors import InputError


def checked(convert: Callable[[str], Any], holds: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if holds(value := convert(text)):
                return value
        except (ValueError, InputError):
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return parse


count = checked(int, lambda n: n >= 1, "a positive integer")


def add_options(parser: argparse.ArgumentParser) -> None:
    """One that is not given is None, so that a compiled file can keep its own."""
    size = checked(parse_bytes, lambda _: True, "a size such as 4096 or 512MiB")
    add = parser.add_argument_group("compiling").add_argument
    add("--device", choices=DEVICES, help="default: cpu")
    add("-O", dest="opt_level", type=int, choices=(0, 1, 2), help="-O0, -O1, or the default, -O2")
    add("--threads", type=count, metavar="N", help="default: the cores that the process may use")
    add("--no-inplace", dest="inplace", action="store_const", const=False, help="never write over a dead operand")
    add("--memory-limit", type=size, metavar="SIZE", help="fail a run that needs more, such as 512MiB")
    add("--check-leaks", action="store_const", const=True, help="fail if a buffer outlives a run, or memory grows")


def given_options(args: argparse.Namespace) -> dict[str, Any]:
    names = "device", "opt_level", "threads", "inplace", "memory_limit", "check_leaks"
    return {name: value for name in names if (value := getattr(args, name)) is not None}
