"""Evaluates expressions."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from pir.capture import (
    arrays,
    assigned,
    blends,
    calls,
    containers,
    mappings,
    members,
    methods,
    operators,
    prelude,
    users,
)
from pir.capture.effects import errors, rules, texts
from pir.capture.effects.objects import Text
from pir.capture.flow import Truth
from pir.capture.frames import Frame, Function
from pir.capture.objects import (
    UNBOUND,
    Array,
    Consumer,
    Dict,
    Either,
    Elements,
    Generator,
    List,
    Lost,
    Refusal,
    is_plain,
)
from pir.capture.operators import as_object, as_truth, negated
from pir.capture.source import Definition
from pir.capture.tracer import Tracer
from pir.errors import PirError

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.MatMult: operator.matmul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_SPELLED = {"ClassDef": "`class`"}


class Expressions(Tracer):
    frame: Frame

    def locate(self, node: ast.stmt | ast.expr) -> None:
        if not users.is_prelude(self.frame.home.function):
            self.place = self.frame.home.place(node)

    def visit(self, node: ast.stmt | ast.expr) -> Any:
        """Runs a statement or evaluates an expression. An error leaves `place` where it was raised."""
        outer, kind = self.place, type(node).__name__
        self.locate(node)
        if (method := getattr(self, f"on_{kind}", None)) is None:
            raise Refusal(f"a jit function cannot have {_SPELLED.get(kind, f'this syntax ({kind})')}")
        if isinstance(result := method(node), Lost):
            raise Refusal(f"`{ast.unparse(node)}` cannot be read: {result.reason}")
        self.place = outer
        return result

    def test(self, node: ast.expr) -> Truth:
        """The truth of an expression whose value is not needed."""
        if isinstance(node, ast.BoolOp):
            return as_truth(self._chain(node.op, node.values, lambda part: as_object(self.test(part))))
        return operators.truth(self, self.visit(node))

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        def call(function: Any) -> Any:
            rule = rules.rule_for(self, function, args, kwargs) or methods.rule_for(function)
            return calls.call(self, function, args, kwargs) if rule is None else rule(self, *args, **kwargs)

        return self.each(call, function)

    def binary(self, op: Callable[..., Any], x: Any, y: Any) -> Any:
        text = texts.operated(self, op, x, y)
        if text is not None:
            return text
        if (blend := blends.combined(op, x, y)) is not None:
            return blend
        return self.each(lambda x, y: operators.binary(self, op, x, y), *blends.operands_of(op, x, y))

    def unary(self, op: Callable[..., Any], x: Any) -> Any:
        return self.each(lambda x: operators.unary(self, op, x), x)

    def attribute(self, x: Any, name: str) -> Any:
        return rules.attribute(self, x, name)

    def define(self, node: Definition) -> Function:
        args = node.args
        defaults = [self.visit(default) for default in args.defaults]
        named = {arg.arg: self.visit(x) for arg, x in zip(args.kwonlyargs, args.kw_defaults, strict=True) if x}
        return Function(self.on_values, node, self.frame.home, self.frame, defaults, named)

    on_Lambda = define

    def on_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def on_Name(self, node: ast.Name) -> Any:
        if (variable := self.frame.find(node.id)) is None:
            return assigned.variable(self, self.frame.home.function, node.id)
        x, message = variable.content, f"UnboundLocalError: {node.id!r} has no value on this path"
        self.require(x is not UNBOUND, message)
        for flag, option in x.options if isinstance(x, Either) else ():
            if option is UNBOUND:
                self.require(~flag, message)
                x = x.where(lambda option: option is not UNBOUND)
        return self.without_none(x) if isinstance(x, Either) else x

    def on_NamedExpr(self, node: ast.NamedExpr) -> Any:
        self.assign(node.target, x := self.visit(node.value))
        return x

    def on_Attribute(self, node: ast.Attribute) -> Any:
        return self.each(lambda x: self.attribute(x, node.attr), self.visit(node.value))

    def on_Subscript(self, node: ast.Subscript) -> Any:
        owner, key = self.visit(node.value), self.visit(node.slice)
        return self.subscripted(lambda x, key: operators.load(self, x, key), owner, key)

    def on_Slice(self, node: ast.Slice) -> slice:
        return slice(*(bound and self.visit(bound) for bound in (node.lower, node.upper, node.step)))

    def on_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return as_object(negated(self.test(node.operand)))
        return self.unary(OPERATORS[type(node.op)], self.visit(node.operand))

    def on_BinOp(self, node: ast.BinOp) -> Any:
        return self.binary(OPERATORS[type(node.op)], self.visit(node.left), self.visit(node.right))

    def on_BoolOp(self, node: ast.BoolOp) -> Any:
        return self._chain(node.op, node.values, self.visit)

    def _chain(self, op: ast.boolop, parts: Sequence[Any], evaluate: Callable[[Any], Any]) -> Any:
        first = evaluate(parts[0])
        if len(parts) == 1:
            return first
        paths = [lambda: self._chain(op, parts[1:], evaluate), lambda: first]
        then, otherwise = paths if isinstance(op, ast.And) else paths[::-1]
        return self.branch(operators.truth(self, first), then, otherwise)

    def on_IfExp(self, node: ast.IfExp) -> Any:
        return self.branch(self.test(node.test), lambda: self.visit(node.body), lambda: self.visit(node.orelse))

    def on_Compare(self, node: ast.Compare) -> Any:
        operands = [self.visit(node.left)]

        def link(i: int) -> Any:
            op, right = node.ops[i], node.comparators[i]
            literal = isinstance(op, ast.In | ast.NotIn) and isinstance(right, ast.Set)
            operands.append(tuple(self._items(cast(ast.Set, right).elts)) if literal else self.visit(right))
            x, y = operands[i : i + 2]
            if type(op) in OPERATORS:
                return self.binary(OPERATORS[type(op)], x, y)
            member = isinstance(op, ast.In | ast.NotIn)
            holds = self.each(self._contains if member else lambda x, y: operators.identical(self, x, y), x, y)
            return holds if isinstance(op, ast.In | ast.Is) else as_object(negated(as_truth(holds)))

        return self._chain(ast.And(), range(len(node.ops)), link)

    def _contains(self, x: Any, items: Any) -> Any:
        if (method := members.special(self, items, "__contains__")) is not None:
            return as_object(operators.truth(self, self.call(method, items, x)))
        if (keyed := mappings.keyed(items)) is not None:
            return mappings.has(self, keyed, x)
        if is_plain(x) and is_plain(items):
            members.refuse_overrides(self, (x, items), ["__eq__", "__iter__"])
            return x in items
        if isinstance(items, Array):
            equal = self.binary(operator.eq, items, x)
            return as_object(operators.truth(self, arrays.call(self, np.any, (equal,), {})))
        if isinstance(x, Array) and x.ndim:
            raise Refusal("`in` asks whether this array is one of those, which a program cannot tell")
        return self.call(prelude.contains, tuple(items) if isinstance(items, frozenset) else items, x)

    def _items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += self.unpacked(self.visit(node.value))
            else:
                items.append(self.visit(node))
        return items

    def drained(self, x: Any) -> Any:
        """A list in the place of a generator, for what uses up an iterable at once."""
        return self.call(list, x) if isinstance(x, Generator) else x

    def unpacked(self, x: Any, count: int | None = None) -> list[Any]:
        items = self.each(lambda x: tuple(containers.unpacked(self, self.drained(x), count)), x)
        if isinstance(items, Either):
            raise Refusal("the number of these items depends on the data")
        return list(items)

    def on_Tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return tuple(self._items(node.elts))

    def on_List(self, node: ast.List) -> List:
        if not any(isinstance(part, ast.Starred) for part in node.elts):
            return List(Elements(self._items(node.elts)))
        result = List(Elements())
        for part in node.elts:
            if isinstance(part, ast.Starred):
                self.call(list.extend, result, self.visit(part.value))
            else:
                containers.append(self, result, self.visit(part))
        return result

    def _entries(self, node: ast.expr) -> dict[Any, Any]:
        if not isinstance(x := self.visit(node), Dict):
            raise Refusal("`**` takes a plain dict in a jit function")
        return mappings.known_entries(self, x)

    def on_Dict(self, node: ast.Dict) -> Dict:
        result = Dict({})
        for key, x in zip(node.keys, node.values, strict=True):
            if key is None:
                self.call(dict.update, result, self.visit(x))
            else:
                containers.store(self, result, self.visit(key), self.visit(x))
        return result

    def on_Set(self, node: ast.Set) -> Any:
        return mappings.displayed(self, node, self._items(node.elts))

    def on_JoinedStr(self, node: ast.JoinedStr) -> str | Text:
        return texts.applied(self, "joined", *map(self.visit, node.values))

    def on_FormattedValue(self, node: ast.FormattedValue) -> str | Text:
        x = self.visit(node.value)
        if node.conversion > 0:
            x = texts.applied(self, {"r": "repr", "s": "str", "a": "ascii"}[chr(node.conversion)], x)
        return texts.applied(self, "format", x, self.visit(node.format_spec) if node.format_spec else "")

    def exception(self, node: ast.expr) -> Any:
        """What a `raise` names."""
        if not isinstance(node, ast.Call) or any(isinstance(x, ast.Starred) for x in node.args):
            return self.visit(node)
        if not isinstance(node.func, ast.Name | ast.Attribute) or not all(keyword.arg for keyword in node.keywords):
            return self.visit(node)
        function = self.visit(node.func)
        evaluate = self.message if errors.is_error_class(function) else self.visit
        return self.call(function, *map(evaluate, node.args), **{str(x.arg): evaluate(x.value) for x in node.keywords})

    def message(self, node: ast.expr) -> Any:
        """An argument of an error, or else its source: a run that never fails must not be refused for it."""
        place = self.place
        with self.tentatively() as trial:
            try:
                return self.visit(node)
            except PirError:
                trial.is_kept, self.place = False, place
        return ast.unparse(node)

    def on_Call(self, node: ast.Call) -> Any:
        if isinstance(method := node.func, ast.Attribute):
            owner = self.visit(method.value)
            if method.attr == "join" and texts.is_text(owner) and len(node.args) == 1:
                node = _with_generator(node)
            if isinstance(owner, Either):  # a method cannot leave the branch that has looked it up
                args, kwargs = self._arguments(node)
                return self.each(lambda x: self.call(self.attribute(x, method.attr), *args, **kwargs), owner)
            function = self.attribute(owner, method.attr)
        else:
            function = self.visit(node.func)
        args, kwargs = self._arguments(node)
        return self.call(function, *args, **kwargs)

    def _arguments(self, node: ast.Call) -> tuple[list[Any], dict[str, Any]]:
        args = self._items(node.args)
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            more = {keyword.arg: self.visit(keyword.value)} if keyword.arg else self._entries(keyword.value)
            if twice := kwargs.keys() & more.keys():
                raise TypeError(f"the argument {min(twice)!r} is given twice")
            kwargs |= more
        return args, kwargs

    def on_GeneratorExp(self, node: ast.GeneratorExp) -> Generator:
        return Generator(self._comprehension(node.generators, lambda: self.hand_over(self.visit(node.elt))))

    def on_ListComp(self, node: ast.ListComp) -> List:
        result = List(Elements())
        self._comprehension(node.generators, lambda: containers.append(self, result, self.visit(node.elt)), result)(
            None
        )
        return result

    def on_SetComp(self, node: ast.SetComp) -> Any:
        result = self.call(set)
        self._comprehension(node.generators, lambda: self.call(set.add, result, self.visit(node.elt)), result)(None)
        return result

    def on_DictComp(self, node: ast.DictComp) -> Dict:
        def add() -> None:
            containers.store(self, result, self.visit(node.key), self.visit(node.value))

        result = Dict({})
        self._comprehension(node.generators, add, result)(None)
        return result

    def _comprehension(
        self, clauses: Sequence[ast.comprehension], add: Callable[[], None], filled: List | Dict | None = None
    ) -> Callable[[Consumer | None], None]:
        """Evaluates the first iterable, and gives what runs the rest."""
        outer, first = self.frame, self.visit(clauses[0].iter)
        names = frozenset(n.id for clause in clauses for n in ast.walk(clause.target) if isinstance(n, ast.Name))

        def nest(level: int, items: Any) -> None:
            clause, last = clauses[level], level + 1 == len(clauses)

            def trip(item: Any) -> None:
                self.assign(clause.target, item)
                keeps = self.test(ast.BoolOp(ast.And(), clause.ifs)) if clause.ifs else True
                inner = add if last else lambda: nest(level + 1, self.visit(clauses[level + 1].iter))
                self.branch(keeps, inner, lambda: None)

            self.iterate(clause, items, trip)

        def run(consumer: Consumer | None) -> None:
            frame = Frame(outer.home, outer, names)
            frame.shared, frame.consumer, frame.filled = names, consumer, filled
            with self.entered(frame):
                nest(0, first)

        return run


def _with_generator(call: ast.Call) -> ast.Call:
    """`join([x for ...])` as `join(x for ...)`, which needs no list of strings."""
    (items,) = call.args
    if not isinstance(items, ast.ListComp):
        return call
    return ast.Call(call.func, [ast.copy_location(ast.GeneratorExp(items.elt, items.generators), items)], call.keywords)
