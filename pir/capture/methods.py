"""Calls of the methods of Python's containers, of the functions that work on them, and of what those are made of."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any

from pir.capture import columns, containers, hashed, keys, lists, mappings, members, operators, sorting, users
from pir.capture.library import definition_for, primitives
from pir.capture.objects import (
    Container,
    Counter,
    DefaultDict,
    Deque,
    Dict,
    Either,
    Elements,
    Generator,
    List,
    Method,
    Refusal,
    Set,
    Stateful,
    is_plain,
)
from pir.capture.tracer import Tracer
from pir.capture.weights import Loaded

_HOMES = ("builtins", "collections", "heapq", "_heapq", "_bisect", "itertools", "operator", "")


def rule_for(function: Any) -> Callable[..., Any] | None:
    """What takes the tracer and the arguments of a call, if the call is one of this module's."""
    if isinstance(function, Method):
        return functools.partial(_method, function) if isinstance(function.owner, Container) else None
    if isinstance(function, tuple | slice) or not isinstance(function, Hashable):
        return None
    if function in RULES:
        return functools.partial(_applied, RULES[function])
    if (definition := definition_for(function)) is not None and users.module_of(function) in _HOMES:
        return lambda t, /, *args, **kwargs: t.call(definition, *args, **kwargs)
    return None


def _applied(rule: Callable[..., Any], t: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    """The rules take an element that is one of several things, but not such a container."""
    if args and isinstance(args[0], Either) and all(isinstance(x, Container) for _, x in args[0].options):
        return t.each(lambda x: rule(t, x, *args[1:], **kwargs), args[0])
    return rule(t, *args, **kwargs)


def _method(method: Method, t: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    x, name = method.owner, method.name
    function = getattr(dict if isinstance(x, Stateful | Loaded) else x.cls, name)
    if isinstance(x, List) and name in ("index", "count") and is_plain(args) and is_plain(content := t.read(x)):
        members.refuse_overrides(t, (x, args), members.COMPARISONS)
        return getattr(content, name)(*args, **kwargs)
    if (rule := rule_for(function)) is None:
        raise Refusal(f"a jit function cannot call {x.cls.__name__}.{name}")
    return rule(t, *args, **kwargs) if name == "fromkeys" else rule(t, x, *args, **kwargs)


def _made(t: Tracer, cls: type, setting: Any) -> Container:
    if cls is set:
        return Set(hashed.empty(t))
    result = Deque(Elements()) if cls is collections.deque else (Counter if cls is Counter.cls else DefaultDict)({})
    result.setting = setting
    return result


def _copy(t: Tracer, x: Container, /) -> Container:
    if type(x) is List or not isinstance(x, Deque | Dict):
        return lists.copy(t, x)  # type: ignore[arg-type]
    result = (Dict if isinstance(x, Stateful | Loaded) else type(x))(columns.forked(t, t.read(x)))
    result.setting = x.setting
    return result


def _resumable(t: Tracer, generator: Generator) -> Generator:
    generator.unused = None
    return generator


def _less(t: Tracer, x: Any, y: Any) -> Any:
    quick = None if is_plain((x, y)) else keys.compared(t, operator.lt, x, y)
    return operators.as_object(operators.truth(t, t.binary(operator.lt, x, y)) if quick is None else quick)


def _placed(t: Tracer, slots: List, own: List, entries: Any, least: Any) -> None:
    hashed.placed(t, slots, own, *containers.positions(t, entries), least)


def _pop(t: Tracer, x: List, at: Any = -1, /) -> Any:
    return lists.pop(t, x, containers.index(t, at))


def _keep(t: Tracer, x: List, positions: Any) -> None:
    t.each(lambda positions: lists.keep(t, x, *containers.positions(t, positions)), positions)


def _insert(t: Tracer, x: List, at: Any, item: Any, /) -> None:
    lists.insert(t, x, containers.index(t, at), item)


RULES: dict[Any, Callable[..., Any]] = {
    list.append: lists.append,
    list.insert: _insert,
    list.pop: _pop,
    list.clear: lists.clear,
    collections.deque.clear: lists.clear,
    dict.clear: lambda t, x, /: t.write(x, {}),
    dict.popitem: mappings.popitem,
    **{cls.copy: _copy for cls in (list, dict, collections.deque, collections.defaultdict, collections.Counter)},
    **{getattr(dict, name): functools.partial(containers.entries, method=name) for name in ("keys", "values", "items")},
    primitives.as_items: columns.as_items,
    primitives.as_table: hashed.table_of,
    primitives.as_list: lists.copy,
    primitives.changed: hashed.changed,
    primitives.in_columns: lists.in_columns,
    primitives.is_at_home: hashed.is_at_home,
    primitives.keep: _keep,
    primitives.less: _less,
    primitives.made: _made,
    primitives.matches: lambda t, x, y: operators.as_object(operators.matches(t, x, y)),
    primitives.other_than: lambda t, x, constant: x.where(lambda n: n is not constant) if isinstance(x, Either) else x,
    primitives.placed: _placed,
    primitives.probe: hashed.probe,
    primitives.require: lambda t, condition, message: t.require(operators.truth(t, condition), message),
    primitives.resumable: _resumable,
    primitives.rolled: lists.rolled,
    primitives.sorting: sorting.order_of,
    primitives.table: hashed.table,
    primitives.unordered: mappings.unordered,
    primitives.value_for: containers.value_for,
}
