"""Lets generated code serve a Python call from start to end: it finds the inputs, checks them, and runs an executable."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from pir.executor.executable import Executable, parts_of
from pir.executor.runtime.addresses import function_address
from pir.executor.runtime.cpu import python_records as records
from pir.executor.runtime.cpu.native import runtime
from pir.executor.runtime.cpu.python_records import MOST_FOUND, Check, Expect, Get
from pir.executor.runtime.cpu.python_records import Form as Form

ABSENT = object()
"""What a read finds where there is nothing."""
_FUNCTION_GETTERS = {
    "__closure__": "PyFunction_GetClosure",
    "__code__": "PyFunction_GetCode",
    "__defaults__": "PyFunction_GetDefaults",
    "__globals__": "PyFunction_GetGlobals",
    "__kwdefaults__": "PyFunction_GetKwDefaults",
}


class Found(NamedTuple):
    """The object that an earlier check has found."""

    number: int


KEYWORDS = Found(0)
"""The tuple of a call's keywords, if it has any. Its arguments come next."""


class Checks:
    """What a call must pass, in order. A method that tests an object does so as part of the check that has found it, if it can."""

    def __init__(self, positions: int, keywords: int) -> None:
        self.positions, self.keywords, self.given = positions, keywords, 1 + positions + keywords
        self.rows: list[Check] = []
        self.kept: list[object] = []

    def _id(self, x: object) -> int:
        self.kept.append(x)
        return id(x)

    def get(self, how: Get, owner: object, key: object = None) -> Found:
        row = Check(get=how, key=self._id(key), input=-1)
        if type(owner) is Found:
            row.found_owner = owner.number
        else:
            row.owner = self._id(owner)
        self.rows.append(row)
        return self._last

    def attribute(self, owner: object, name: str) -> Found:
        """Those of a function are read by every call, and `getattr` takes several times as long for them."""
        if type(owner) is not FunctionType or name not in _FUNCTION_GETTERS:
            return self.get(Get.ATTRIBUTE, owner, name)
        found = self.get(Get.GETTER, owner)
        self.rows[-1].key = function_address(ctypes.pythonapi, _FUNCTION_GETTERS[name])
        return found

    @property
    def _last(self) -> Found:
        return Found(self.given + len(self.rows) - 1)

    def _expect(self, x: Found, expect: Expect, expected: object = None, number: int = 0) -> Check:
        if x != self._last or not self.rows or self.rows[-1].expect != Expect.ANYTHING:
            self.get(Get.ITSELF, x)
        row = self.rows[-1]
        row.expect, row.expected, row.number = expect, self._id(expected), number
        return row

    def same(self, x: Found, item: object, or_else: Callable[[Any], bool] | None = None) -> None:
        if type(item) is Found:
            self._expect(x, Expect.SAME_AS_FOUND, number=item.number)
        else:
            self._expect(x, Expect.SAME, item).test = self._id(or_else) if or_else else None

    def passes(self, x: Found, test: Callable[[Any], bool]) -> None:
        self.same(x, object(), test)

    def has_type(self, x: Found, cls: type) -> None:
        self._expect(x, Expect.TYPE, cls)

    def has_length(self, x: Found, cls: type, length: int) -> None:
        self._expect(x, Expect.LENGTH, cls, length)

    def has_flags(self, x: Found, flags: int) -> None:
        """For what an earlier check has found to be one of NumPy's arrays."""
        self._expect(x, Expect.FLAGS, number=flags)

    def fed(self, number: int) -> Found:
        """What has been made this input."""
        return Found(self.given + [row.input for row in self.rows].index(number))

    def feed(self, x: Found, number: int) -> None:
        """Makes it an input, which the run checks against its port."""
        is_last = self.rows and (
            x == self._last or (self.rows[-1].get, self.rows[-1].found_owner) == (Get.ITSELF, x.number)
        )
        if not is_last or self.rows[-1].input >= 0:
            self.get(Get.ITSELF, x)
        self.rows[-1].input = number


class Shortcut(NamedTuple):
    record: records.Shortcut
    kept: object


def shortcut(
    executable: Executable, checks: Checks, forms: Sequence[int], finish: Callable[[list[Any]], Any] | None
) -> Shortcut | None:
    """None if a run of the executable takes more than its generated code. `checks` must feed each of its inputs.

    Each output takes its `Form`, and `finish` makes the result of their list. Without it, the result is the only output.
    A call in which a written input may overlap another is not served.
    """
    compiled, pools = parts_of(executable)
    whole, artifact = compiled.runner.whole, compiled.artifact
    if not whole or artifact.streams or artifact.fitted or compiled.assigns or compiled.recipe:
        return None
    if compiled.runner.draws:  # Python takes the generators' locks
        return None
    checks.same(checks.attribute(executable, "_compiled"), compiled)  # replacing a weight may compile again
    if whole.weight_slots:
        literals = checks.attribute(compiled.runner, "arrays")
        for number, slot in enumerate(whole.weight_slots, len(compiled.ports)):
            checks.feed(checks.get(Get.ITEM, literals, slot), number)
    if checks.given + len(checks.rows) > MOST_FOUND:
        return None
    assert sorted(row.input for row in checks.rows if row.input >= 0) == list(range(whole.program.program.inputs))
    rows, claim, put_back = (Check * len(checks.rows))(*checks.rows), pools.idle.pop, pools.idle.append
    words = (ctypes.c_int64 * len(forms))(*forms)
    record = records.Shortcut(
        positions=checks.positions,
        keywords=checks.keywords,
        checks=ctypes.addressof(rows),
        check_count=len(rows),
        absent=id(ABSENT),
        binding=ctypes.addressof(whole.program.binding),
        claim=id(claim),
        put_back=id(put_back),
        last_peak=ctypes.addressof(pools.last_peak),
        forms=ctypes.addressof(words),
        finish=id(finish) if finish else None,
    )
    return Shortcut(record, (rows, words, checks.kept, claim, put_back, finish))


def caller(shortcuts: Sequence[Shortcut], otherwise: Callable[..., Any]) -> Callable[..., Any]:
    """A function that gives the result of the first shortcut that serves a call, or else passes the call on."""
    if not shortcuts:
        return otherwise
    rows = (records.Shortcut * len(shortcuts))(*(item.record for item in shortcuts))
    record = records.Shortcuts(ctypes.addressof(rows), len(rows), id(otherwise))
    flags = records.METH_FASTCALL | records.METH_KEYWORDS
    return runtime().builtin("shortcuts_call", record, (rows, list(shortcuts), otherwise), flags)
