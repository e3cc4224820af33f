"""The inputs of a run, from the command line's files and values, or made up."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pir.base.dtypes import kind_of
from pir.base.ports import Port, show_shape
from pir.base.variants import Variant
from pir.cli.arrays import read_npy, read_npz
from pir.cli.shell import say
from pir.errors import InputError, LoadError, suggestion
from pir.executor.runtime.boundary import as_array, check_names
from pir.executor.runtime.device import Device
from pir.executor.source import Source
from pir.formats.text.scanner import Scanner

Shape = tuple[int, ...]


def gather_inputs(args: argparse.Namespace, ports: Sequence[Port], source: Callable[[], Source]) -> dict[str, Any]:
    """--input overrides --inputs, and --random-inputs fills in what neither gives."""
    inputs = read_npz(args.inputs, ports) if args.inputs else {}
    if strangers := {*inputs, *(text.rpartition("=")[0] for text in args.input)} - {port.name for port in ports}:
        ports = [*ports, *_with_defaults(source(), strangers)]
    for port, text in _by_port(args.input, ports).items():
        is_file = text.lower().endswith((".npy", ".npz")) or text.startswith("/dev/")
        inputs[port.name] = read_npy(Path(text).expanduser()) if is_file else _typed(text, port)
    for port in ports:
        if port.is_array and isinstance(array := inputs.get(port.name), np.ndarray) and array.ndim:
            inputs[port.name] = [array[i, ...] for i in range(len(array))]
    if args.random_inputs:
        shapes = {port.name: _shape(text, port) for port, text in _by_port(args.shape, ports).items()}
        inputs |= _made_up(ports, inputs, shapes)
    try:
        check_names(inputs, ports)
    except InputError as error:
        missing = any(port.name not in inputs for port in ports)
        advice = "\nGive inputs with --input NAME=VALUE or --inputs FILE.npz, or try --random-inputs."
        raise InputError(error.message + advice * missing) from None
    return inputs


def _with_defaults(source: Source, names: set[str]) -> list[Port]:
    """Those of `names` that are inputs which may be left out."""
    given = tuple(name for name in source.recipe.optional if name in names) if source.recipe else ()
    return source.variant(Variant(given)).inputs[-len(given) :] if given else []


def _by_port(assignments: Sequence[str], ports: Sequence[Port]) -> dict[Port, str]:
    """Splits each NAME=TEXT. A name may itself hold an `=`, so the longest one that fits wins."""
    texts: dict[Port, str] = {}
    for assignment in assignments:
        if not (fitting := [port for port in ports if assignment.startswith(f"{port.name}=")]):
            name, names = assignment.partition("=")[0], [port.name for port in ports]
            raise InputError(f"there is no input {name!r}{suggestion(name, names) or f'; the program takes {names}'}")
        port = max(fitting, key=lambda port: len(port.name))
        if port in texts:
            raise InputError(f"input {port.name!r} is given twice")
        texts[port] = assignment[len(port.name) + 1 :]
    return texts


def _typed(text: str, port: Port) -> Any:
    """A number, or lists of them, in the dtype of `port`. The outermost brackets may be left out."""
    scanner = Scanner(f"{text.lower().replace('infinity', 'inf')}]", "")
    try:
        items = scanner.items("]", scanner.literal)
        if not scanner.done or not items:
            raise scanner.expected("a value")
    except LoadError:
        wanted = "a number, true, false, a list such as [1,2,3], or a FILE.npy"
        raise InputError(f"input {port.name!r} is given as {text[:60]!r}, which is not {wanted}") from None
    literal = items[0] if len(items) == 1 else items
    if port.is_array and isinstance(literal, list):
        return [_tensor(item, port) for item in literal]
    return _tensor(literal, port)


def _tensor(literal: Any, port: Port) -> np.ndarray:
    array = as_array(literal, port, Device())
    if not array.ndim and port.shape and not any(isinstance(size, int) and size != 1 for size in port.shape):
        return array.reshape([1] * len(port.shape))
    return array


def _shape(text: str, port: Port) -> Shape:
    sizes = text.strip("[]()").replace(",", " ").replace("x", " ").split()
    if not all(size.isdecimal() for size in sizes):
        raise InputError(f"the shape of input {port.name!r} is given as {text!r}; write it like 1x3x224x224")
    return tuple(map(int, sizes))


def _made_up(ports: Sequence[Port], given: Mapping[str, Any], shapes: Mapping[str, Shape]) -> dict[str, Any]:
    """Seeded values for the inputs that are not `given`. Named dimensions agree with those that are."""
    named: dict[str | int | None, int] = {}
    for port in ports:
        shape = shapes.get(port.name, getattr(given.get(port.name), "shape", ()))
        named |= {name: n for name, n in zip(port.shape or (), shape, strict=False) if isinstance(name, str)}

    def size(wanted: int | str | None, axis: int, rank: int) -> int:
        if isinstance(wanted, int):
            return wanted
        usual = 64 if rank >= 4 and axis >= 2 else 4  # an image must survive a few poolings
        return usual if wanted is None else named.setdefault(wanted, usual)

    rng, inputs = np.random.default_rng(0), {}
    for port in ports:
        if port.name in given:
            continue
        wanted = (None,) if port.shape is None else port.shape
        shape = shapes.get(port.name, tuple(size(n, axis, len(wanted)) for axis, n in enumerate(wanted)))
        try:
            items = [_random(rng, shape, port.dtype) for _ in range(3 if port.is_array else 1)]
        except (MemoryError, ValueError):
            raise InputError(f"input {port.name!r} of shape {show_shape(shape)} does not fit in memory") from None
        inputs[port.name] = items if port.is_array else items[0]
        say(f"random input {port.name}: {'3 of ' * port.is_array}{port.dtype} {show_shape(shape)}")
    return inputs


def _random(rng: np.random.Generator, shape: Shape, dtype: np.dtype[Any]) -> np.ndarray:
    """Integers are mostly indices, masks and trip counts, so they are kept small."""
    if kind_of(dtype) == "c":
        return np.asarray(rng.random(shape) + 1j * rng.random(shape), dtype)
    if kind_of(dtype) == "f":
        return np.asarray(rng.random(shape, np.float32), dtype)
    if math.prod(shape) == 1:
        return np.full(shape, 3, dtype)
    return rng.integers(0, 2, shape, dtype)
