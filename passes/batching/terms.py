"""Runs shape rules on values of the program, so that what they require can be tested before an op runs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.sizes import UNKNOWN, Size, Sizes, Unknown, is_, known

_ON_EQUALS = {operator.eq: True, operator.le: True, operator.ge: True}
_ON_EQUALS |= {operator.ne: False, operator.lt: False, operator.gt: False}
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)


def _operator(function: Callable[[Any, Any], Any], swapped: bool = False) -> Any:
    def apply(self: Term, other: Size) -> Size:
        return self.terms.combined(function, *((other, self) if swapped else (self, other)))

    return apply


class Term(Unknown):
    """A number or a condition that a value holds. `is_computed` tells a sum or a product from a size that was given."""

    def __init__(self, terms: Terms, value: Value, is_computed: bool = False) -> None:
        self.terms, self.value, self.is_computed = terms, value, is_computed

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv), _operator(operator.floordiv, True)
    __mod__, __rmod__ = _operator(operator.mod), _operator(operator.mod, True)
    __and__ = __rand__ = _operator(operator.and_)
    __or__ = __ror__ = _operator(operator.or_)
    __lt__, __le__, __eq__ = _operator(operator.lt), _operator(operator.le), _operator(operator.eq)
    __gt__, __ge__, __ne__ = _operator(operator.gt), _operator(operator.ge), _operator(operator.ne)
    __hash__ = object.__hash__

    def __neg__(self) -> Size:
        return 0 - self


def identity(size: Size) -> Hashable:
    return size if known(size) else (id(size),)


def held(size: Size) -> Any:
    """The value of a term, or the number itself."""
    return size.value if isinstance(size, Term) else size


class Terms(Sizes[Size]):
    """Equal expressions are one `Term`. Arithmetic with `UNKNOWN` is `UNKNOWN`, and leaves a check `undecided`."""

    def __init__(self, b: Builder) -> None:
        super().__init__()
        self.b = b
        self.required: dict[Hashable, Term] = {}
        self._made: dict[Hashable, Term] = {}

    def term(self, x: Value | int) -> Size:
        if not isinstance(x, Value):
            return x
        if x.const is not None and not x.rank:
            return x.const.item()
        return self._made.setdefault(x.ssa, Term(self, x))

    def combined(self, function: Callable[[Any, Any], Any], x: Size, y: Size) -> Size:
        if function in (operator.and_, operator.or_) and (known(x) or known(y)):
            number, other = (x, y) if known(x) else (y, x)
            return other if bool(number) == (function is operator.and_) else bool(number)
        if x is UNKNOWN or y is UNKNOWN:
            return UNKNOWN
        if x is y and function in _ON_EQUALS:
            return _ON_EQUALS[function]
        for number, other in ((x, y), (y, x)):
            if (function is operator.add and is_(number, 0)) or (function is operator.mul and is_(number, 1)):
                return other
            if function is operator.mul and is_(number, 0):
                return 0
        if function in (operator.floordiv, operator.mod):
            y = self.select(y == 0, 1, y)
        key = function, identity(x), identity(y)
        if key not in self._made:
            self._made[key] = Term(self, function(held(x), held(y)), function in _ARITHMETIC)
        return self._made[key]

    def choose(self, condition: Size, a: Size, b: Size) -> Size:
        if a is b:
            return a
        if any(x is UNKNOWN for x in (condition, a, b)):
            return UNKNOWN
        key = tuple(map(identity, (condition, a, b)))
        if key not in self._made:
            is_computed = any(isinstance(x, Term) and x.is_computed for x in (a, b))
            self._made[key] = Term(self, self.b.where(condition.value, held(a), held(b)), is_computed)
        return self._made[key]

    def defer(self, condition: Size, message: str, details: Sequence[object]) -> None:
        if isinstance(condition, Term):
            self.required[identity(condition)] = condition
        else:
            self.undecided = True

    def all_hold(self) -> Value | None:
        """One bool for all that was required, or None if nothing was."""
        result = None
        for condition in self.required.values():
            holds = condition.value.all() if condition.value.rank else condition.value
            result = holds if result is None else result & holds
        return result
