"""Runs assignments, and `del`."""

from __future__ import annotations

import ast
import functools
from types import ModuleType
from typing import Any

from pir.capture import (
    arrays,
    assigned,
    blends,
    containers,
    destinations,
    members,
    operators,
    records,
)
from pir.capture.expressions import OPERATORS
from pir.capture.instances import Record
from pir.capture.loops import Loops
from pir.capture.objects import (
    UNBOUND,
    Array,
    Cell,
    Container,
    Effect,
    Elements,
    List,
    Refusal,
    View,
    class_of,
    is_tuple,
)


def _is_at(owner: Container, key: Any, x: Array) -> bool:
    """Whether a list or a dict from outside has `x` there already, as after `weights["w"] += step`."""
    return owner.unread is not None and type(key) in (int, str) and owner.unread.item(key) is x


class Assignments(Loops):
    def _bind(self, name: str, x: Any) -> None:
        if name in self.frame.globals:
            return assigned.store(self, self.frame.home.function.__globals__, name, x)
        if (variable := self.frame.find(name)) is None:
            if isinstance(x, Array) and self.outside.name(self.frame.home.function, name) is x:
                return  # `weights += step` has changed the array itself
            raise Effect(f"a jit function cannot assign to {name!r}, which is outside it; return the new value")
        self.write(variable, x)

    def assign(self, target: ast.expr, x: Any) -> None:
        if isinstance(target, ast.Name):
            self._bind(target.id, x)
        elif isinstance(target, ast.Subscript):
            owner, key = self.visit(target.value), self.visit(target.slice)
            self.subscripted(lambda owner, key: self._store(owner, key, x), owner, key)
        elif isinstance(target, ast.Tuple | ast.List):
            self._unpack_into(target.elts, x)
        else:
            assert isinstance(target, ast.Attribute)
            self.each(lambda owner: self._set_attribute(owner, target.attr, x), self.visit(target.value))

    def _store(self, owner: Any, key: Any, x: Any) -> None:
        if (method := members.special(self, owner, "__setitem__")) is not None:
            self.call(method, owner, key, x)
        elif not (isinstance(owner, Container) and isinstance(x, Array) and _is_at(owner, key, x)):
            operators.store(self, owner, key, blends.beside(x, owner))

    def _set_attribute(self, owner: Any, name: str, x: Any) -> None:
        if isinstance(owner, Array):
            destinations.assign_attribute(self, owner, name, x)
        elif type(owner) is ModuleType:
            assigned.store(self, vars(owner), name, x)
        elif not (isinstance(owner, type) and isinstance(x, Array) and members.attribute(self, owner, name) is x):
            records.assign(self, owner, name, x)

    def _unpack_into(self, targets: list[ast.expr], x: Any) -> None:
        star = next((i for i, target in enumerate(targets) if isinstance(target, ast.Starred)), None)

        def fitted(x: Any) -> tuple[Any, ...]:
            if star is not None:
                return self._around_star(x, star, len(targets) - star - 1)
            items = containers.unpacked(self, self.drained(x), len(targets))
            if len(items) != len(targets):
                raise ValueError(f"{len(items)} values cannot be unpacked into {len(targets)} names")
            return tuple(items)

        for target, item in zip(targets, fitted(x) if type(x) is tuple else self.each(fitted, x), strict=True):
            self.assign(target.value if isinstance(target, ast.Starred) else target, item)

    def _around_star(self, x: Any, before: int, after: int) -> tuple[Any, ...]:
        """So many first items, a list of those in between, and so many last ones."""
        items = List(Elements(x)) if is_tuple(x) else x if type(x) is List else self.call(list, x)
        message = f"ValueError: expected at least {before + after} values to unpack"
        self.require(containers.length(self, items) >= before + after, message)
        keys = [*range(before), slice(before, -after or None), *range(-after, 0)]
        return tuple(operators.load(self, items, key) for key in keys)

    def on_Assign(self, node: ast.Assign) -> None:
        x = self.visit(node.value)
        for target in node.targets:
            self.assign(target, x)
        if all(self._is_unread(target, node) for target in node.targets):
            arrays.insist(self, x)

    def _is_unread(self, target: ast.expr, statement: ast.stmt) -> bool:
        if isinstance(target, ast.Starred):
            return self._is_unread(target.value, statement)
        if isinstance(target, ast.Tuple | ast.List):
            return all(self._is_unread(part, statement) for part in target.elts)
        frame = self.frame
        if not isinstance(target, ast.Name) or target.id not in frame.variables:
            return False
        return target.id not in frame.live[statement] and target.id not in frame.shared

    def on_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self.assign(node.target, x := self.visit(node.value))
            if self._is_unread(node.target, node):
                arrays.insist(self, x)

    def on_AugAssign(self, node: ast.AugAssign) -> None:
        op, target = OPERATORS[type(node.op)], node.target

        def updated(x: Any, other: Any) -> Any:
            if (method := members.special(self, x, members.name_of(op, "i"))) is not None:
                result = self.call(method, x, other)
                return self.each(lambda new: self.binary(op, x, other) if new is NotImplemented else new, result)
            if isinstance(x, Array):
                arrays.operate_in_place(self, op, x, other)
            elif isinstance(x, Container):
                return operators.update(self, op, x, other)
            elif isinstance(x, Cell) and not isinstance(x, Record):
                raise Refusal(f"this operator cannot change a {class_of(x).__name__} in a jit function")
            else:
                return self.binary(op, x, other)
            return x

        def with_value(x: Any) -> Any:
            other = self.visit(node.value)
            return blends.combined(op, x, other) or self.each(updated, *blends.operands_of(op, x, other))

        def in_item(owner: Any, key: Any) -> None:
            x = with_value(old := operators.load(self, owner, key))
            if not (x is old and isinstance(x, View) and x.base is owner):
                self._store(owner, key, x)

        def in_attribute(owner: Any, name: str) -> None:
            self._set_attribute(owner, name, with_value(members.attribute(self, owner, name)))

        if isinstance(target, ast.Subscript):
            self.subscripted(in_item, self.visit(target.value), self.visit(target.slice))
        elif isinstance(target, ast.Attribute):
            self.each(in_attribute, self.visit(target.value), target.attr)
        else:
            self.assign(target, with_value(self.visit(target)))

    def on_Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if isinstance(target, ast.Name):
                self.visit(target)
                self._bind(target.id, UNBOUND)
            elif isinstance(target, ast.Tuple | ast.List):
                self.on_Delete(ast.Delete(target.elts))
            elif isinstance(target, ast.Subscript):
                owner, key = self.visit(target.value), self.visit(target.slice)
                self.subscripted(functools.partial(containers.delete, self), owner, key)
            else:
                assert isinstance(target, ast.Attribute)
                self.call(delattr, self.visit(target.value), target.attr)
