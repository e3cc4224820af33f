"""Spells what `Compilations` checks before a run as native checks, so that a warm call needs no Python.

They pass only if the outline of the arguments and the guards would. Where they do not, Python's own path decides.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from pir.base.callbacks import handle_of
from pir.building.tracing import current_builder
from pir.capture import guards, results, users
from pir.capture.given import Layout, Writes, layout_of, short_size
from pir.capture.guards import Guard, Read
from pir.capture.leaves import is_array, is_scalar
from pir.capture.objects import COLLECTIONS, identity, is_tuple, retuple, taken_apart
from pir.capture.vectors import columns_of, vectors_of
from pir.capture.weights import SameWeight, is_weight
from pir.capture.windows import memory_of
from pir.executor.runtime.cpu.python_records import ROW_MAJOR, WRITABLE, Get
from pir.executor.shortcuts import KEYWORDS, Checks, Form, Found


def can_check(guarded: Sequence[Guard], writes: Writes) -> bool:
    """Generated code knows only that a written array lies apart from all other inputs."""
    has_constants = any(type(guard.expected) is guards.Content for guard in guarded)
    return not writes.twins and not writes.containers and not (writes.arrays and has_constants)


def checks_for(
    signature: inspect.Signature,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    guarded: Sequence[Guard],
    writes: Writes,
) -> Checks:
    """For the calls that are written as this one is, and whose arguments have its outline."""
    spelling = _Spelling(c := Checks(len(args), len(kwargs)))
    for index, keyword in enumerate(kwargs):
        c.same(c.get(Get.ITEM, KEYWORDS, index), keyword, keyword.__eq__)
    c.same(c.get(Get.VARIABLE, current_builder), None)
    spells = [functools.partial(spelling.argument, Found(1 + i), x) for i, x in enumerate([*args, *kwargs.values()])]
    positional, named = spells[: len(args)], dict(zip(kwargs, spells[len(args) :], strict=True))
    for part in signature.bind(*positional, **named).arguments.values():  # the inputs are in the parameters' order
        for spell in part.values() if isinstance(part, dict) else part if isinstance(part, tuple) else [part]:
            spell()
    for guard in guarded:
        spelling.guard(guard)
    for number, layout in writes.layouts.items():
        if layout == Layout(row_major=True):
            c.has_flags(c.fed(number), ROW_MAJOR | WRITABLE)
        else:
            c.passes(c.fed(number), functools.partial(_has_layout, layout))
    for number, axis, size in sorted(writes.sizes):
        found = c.get(Get.ITEM, c.attribute(c.fed(number), "shape"), axis)
        c.same(found, size, functools.partial(_has_short_size, size))
    return c


def _has_short_size(wanted: int, size: int) -> bool:
    return short_size(size) == wanted


def _has_layout(layout: Layout, x: Any) -> bool:
    return layout_of(x) == layout


def forms_for(result: results.Result, outputs: int, writes: Writes) -> list[int]:
    """What generated code is to make of each output."""
    is_simple = type(result) is results.Output or type(result) is results.Constant
    forms: list[int] = [Form.NONE if is_simple else Form.ARRAY] * outputs
    for part in results.parts_of(result):
        if type(part) is results.Output:
            forms[part.number] = part.form
    for x in writes.arrays:
        if forms[x.output] == Form.ARRAY:
            forms[x.output] = Form.INPUT + x.input
    return forms


def finisher(result: results.Result, outputs: int) -> Callable[[Sequence[Any]], Any] | None:
    """What makes the result of so many outputs, which have their forms; None if it is the only one."""
    if type(result) is results.Output:
        return None if outputs == 1 else operator.itemgetter(result.number)
    if type(result) is results.Constant and result.item is None:
        return None if outputs == 1 else operator.itemgetter(0)
    if type(result) is results.Parts and [getattr(x, "number", None) for x in result.parts] == list(range(outputs)):
        return list if result.cls is list else functools.partial(tuple.__new__, result.cls)
    return _maker(result)


def _maker(result: results.Result) -> Callable[[Sequence[Any]], Any]:
    """Does what `results.built` does, with its choices made beforehand."""
    if type(result) is results.Output:
        return operator.itemgetter(result.number)
    if type(result) is not results.Parts and type(result) is not results.Entries:
        return functools.partial(results.built, result)
    parts = _parts_maker(result.parts)
    if type(result) is results.Entries:
        keys = result.keys
        return lambda outputs: dict(zip(keys, parts(outputs)))  # noqa: B905
    assert type(result) is results.Parts
    cls = result.cls
    if cls is tuple:
        return parts
    return lambda outputs: retuple(cls, parts(outputs))


def _parts_maker(parts: Sequence[results.Result]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    numbers = [part.number for part in parts if type(part) is results.Output]
    if len(numbers) == len(parts) > 1:
        return operator.itemgetter(*numbers)
    makers = [*map(_maker, parts)]
    return lambda outputs: tuple(map(operator.call, makers, itertools.repeat(outputs)))


class _Spelling:
    def __init__(self, checks: Checks) -> None:
        self.checks = checks
        self._inputs = itertools.count()
        self._objects: list[Found] = []
        self._found: list[Found] = []
        """For each guard so far."""

    def keys(self, found: Found, keys: Iterable[Any]) -> None:
        c, keys = self.checks, tuple(keys)
        c.has_length(found, dict, len(keys))
        if keys:
            listed = c.get(Get.CALL, found, tuple)
            for index, key in enumerate(keys):
                c.same(c.get(Get.ITEM, listed, index), key, functools.partial(_has_identity, identity(key)))

    def argument(self, found: Found, x: Any) -> None:
        """Follows `boundary.outline`."""
        c, cls = self.checks, type(x)
        if is_weight(x):
            c.has_type(found, cls)
            self._objects.append(found)
        elif is_array(x) or is_scalar(x):
            c.has_type(found, np.ndarray if is_array(x) else cls)
            c.feed(found, next(self._inputs))
        elif (vectors := vectors_of(x)) is not None:
            self.vectors(found, vectors.layout, [next(self._inputs) for _ in vectors.columns])
        elif cls is list or is_tuple(x):
            c.has_length(found, cls, len(x))
            for index, item in enumerate(x):
                self.argument(c.get(Get.ITEM, found, index), item)
        elif cls is dict:
            self.keys(found, x)
            for name, item in x.items():
                self.argument(c.get(Get.ITEM, found, name), item)
        elif cls in COLLECTIONS:
            c.has_type(found, cls)
            self.argument(c.get(Get.CALL, found, taken_apart), taken_apart(x))
        elif users.is_known_by_parts(x):
            c.has_type(found, cls)
            self._objects.append(found)
        else:
            c.same(found, x, lambda other: type(other) is cls and identity(other) == identity(x))

    def vectors(self, found: Found, layout: Any, inputs: Iterable[int]) -> None:
        c = self.checks
        columns = c.get(Get.CALL, found, functools.partial(columns_of, layout))
        c.has_type(columns, tuple)
        for index, number in enumerate(inputs):
            c.feed(c.get(Get.ITEM, columns, index), number)

    def _named(self, x: Any) -> Any:
        return self._found[x.guard] if type(x) is guards.Found else x

    def _read(self, guard: Guard) -> Found:
        """Follows `guards.fetch`."""
        c, owner, key = self.checks, self._named(guard.owner), guard.key
        if guard.read is Read.GIVEN:
            return self._objects[key]
        if guard.read is Read.ITSELF:
            return c.get(Get.ITSELF, owner)
        if guard.read is Read.ATTRIBUTE:
            return c.attribute(owner, key)
        if guard.read is Read.OWN:
            return c.get(Get.IN_DICT, c.attribute(owner, "__dict__"), key)
        if guard.read is Read.MEMBER and isinstance(owner, type):
            return c.get(Get.MEMBER, owner, key)
        if guard.read is Read.CELL:
            cell = c.get(Get.ITEM, c.attribute(owner, "__closure__"), key)
            return c.attribute(cell, "cell_contents")
        if guard.read is Read.ITEM and (type(owner) is dict or type(owner) is Found):
            in_dict = type(owner) is dict or (
                type(guard.expected) is guards.Same and guard.expected.item is guards.ABSENT
            )
            return c.get(Get.IN_DICT if in_dict else Get.ITEM, owner, key)
        return c.get(Get.CALL, owner, lambda owner: guards.fetch(guard.read, owner, key))

    def guard(self, guard: Guard) -> None:
        c, expected = self.checks, guard.expected
        self._found.append(found := self._read(guard))
        if type(expected) is guards.Same:
            c.same(found, self._named(expected.item))
        elif type(expected) is guards.Equal:
            c.same(found, expected.item, functools.partial(_has_identity, expected.identity))
        elif type(expected) is guards.Instance:
            c.has_type(found, expected.cls)
        elif type(expected) is guards.Length:
            c.has_length(found, expected.cls, expected.length)
        elif type(expected) is guards.Keys:
            self.keys(found, expected.keys)
        elif type(expected) is guards.ArrayInput or type(expected) is guards.NumberInput:
            c.has_type(found, expected.cls if type(expected) is guards.NumberInput else np.ndarray)
            c.feed(found, expected.input)
        elif type(expected) is guards.VectorInputs:
            self.vectors(found, expected.layout, expected.inputs)
        elif type(expected) is SameWeight:
            c.passes(found, expected.is_met_by)
        elif type(expected) is guards.ObjectInput:
            c.feed(c.get(Get.CALL, found, handle_of), expected.input)
        else:
            c.passes(found, lambda x: bool(guards.meets(x, expected, [])))
            if type(expected) is guards.WindowInput:
                c.feed(c.get(Get.CALL, found, memory_of), expected.input)


def _has_identity(wanted: Any, x: Any) -> bool:
    return bool(identity(x) == wanted)
