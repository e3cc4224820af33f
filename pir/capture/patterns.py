"""The patterns of a `match` statement."""

from __future__ import annotations

import ast
import functools
import operator
from collections import abc
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from pir.capture import containers, members, operators
from pir.capture.flow import Truth
from pir.capture.guards import ABSENT
from pir.capture.objects import DEAD, Cell, Dict, Refusal, class_of
from pir.capture.operators import as_object, as_truth
from pir.capture.scopes import captured_name

if TYPE_CHECKING:
    from pir.capture.expressions import Expressions

Test = Callable[[], Truth]
_MATCH_THEMSELVES = (bool, bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)
"""As in `case int(n)`."""


class Matcher:
    """Tries one case. `captures` has what its names are to be bound to, on the paths where it matches."""

    def __init__(self, t: Expressions, pattern: ast.pattern) -> None:
        self.t = t
        self.captures = {name: Cell(DEAD) for name in map(captured_name, ast.walk(pattern)) if name}

    def matches(self, pattern: ast.pattern, x: Any) -> Truth:
        if isinstance(pattern, ast.MatchAs):
            if pattern.name:
                self.t.set(self.captures[pattern.name], x)
            return pattern.pattern is None or self.matches(pattern.pattern, x)
        if isinstance(pattern, ast.MatchOr):
            return self._any([functools.partial(self.matches, option, x) for option in pattern.patterns])
        rule = getattr(self, f"_{type(pattern).__name__.removeprefix('Match').lower()}")
        return as_truth(self.t.each(lambda x: as_object(rule(pattern, x)), x))

    def _all(self, tests: Sequence[Test]) -> Truth:
        if not tests:
            return True
        return as_truth(self.t.branch(tests[0](), lambda: as_object(self._all(tests[1:])), lambda: False))

    def _any(self, tests: Sequence[Test]) -> Truth:
        if not tests:
            return False
        return as_truth(self.t.branch(tests[0](), lambda: True, lambda: as_object(self._any(tests[1:]))))

    def _part(self, pattern: ast.pattern, read: Callable[..., Any], *operands: Any) -> Test:
        return lambda: self.matches(pattern, read(self.t, *operands))

    def _value(self, pattern: ast.MatchValue, x: Any) -> Truth:
        return operators.truth(self.t, self.t.binary(operator.eq, x, self.t.visit(pattern.value)))

    def _singleton(self, pattern: ast.MatchSingleton, x: Any) -> Truth:
        return as_truth(operators.identical(self.t, x, pattern.value))

    def _sequence(self, pattern: ast.MatchSequence, x: Any) -> Truth:
        t, parts = self.t, pattern.patterns
        if not issubclass(class_of(x), abc.Sequence) or issubclass(class_of(x), str | bytes | bytearray):
            return False
        star = next((i for i, part in enumerate(parts) if isinstance(part, ast.MatchStar)), len(parts))
        size = containers.index(t, t.call(len, x))
        tests: list[Test] = [lambda: size == len(parts) if star == len(parts) else size >= len(parts) - 1]
        for i, part in enumerate(parts):
            if i != star:
                tests.append(self._part(part, operators.load, x, i if i < star else i - len(parts)))
            elif name := captured_name(part):
                tests.append(functools.partial(self._rest, name, x, slice(star, star + 1 - len(parts) or None)))
        return self._all(tests)

    def _rest(self, name: str, x: Any, part: slice) -> bool:
        self.t.set(self.captures[name], operators.load(self.t, self.t.call(list, x), part))
        return True

    def _mapping(self, pattern: ast.MatchMapping, x: Any) -> Truth:
        t = self.t
        if not issubclass(class_of(x), abc.Mapping):
            return False
        if not isinstance(x, Dict) or pattern.rest:
            raise Refusal("in a jit function, a mapping pattern takes a dict, and has no `**`")
        tests: list[Test] = []
        for key, part in zip(map(t.visit, pattern.keys), pattern.patterns, strict=True):
            tests += [functools.partial(self._has, x, key), self._part(part, operators.load, x, key)]
        return self._all(tests)

    def _has(self, x: Dict, key: Any) -> Truth:
        return as_truth(self.t._contains(key, x))

    def _class(self, pattern: ast.MatchClass, x: Any) -> Truth:
        t, cls = self.t, self.t.visit(pattern.cls)
        if not t.call(isinstance, x, cls):
            return False
        names = t.outside.member(cls, "__match_args__")
        if names is ABSENT and issubclass(cls, _MATCH_THEMSELVES) and len(pattern.patterns) == 1:
            tests: list[Test] = [functools.partial(self.matches, pattern.patterns[0], x)]
        elif len(pattern.patterns) > len(names := () if names is ABSENT else names):
            raise TypeError(f"{cls.__name__}() accepts {len(names)} positional sub-patterns")
        else:
            tests = [self._part(p, members.attribute, x, n) for p, n in zip(pattern.patterns, names, strict=False)]
        for part, name in zip(pattern.kwd_patterns, pattern.kwd_attrs, strict=True):
            tests.append(self._part(part, members.attribute, x, name))
        return self._all(tests)
