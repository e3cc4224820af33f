"""The compilations of one jit function: it traces the function for each kind of call, and finds the one that serves."""

from __future__ import annotations

import functools
import inspect
import math
from collections import abc
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pir import api
from pir.base import forks
from pir.base.units import parse_bytes
from pir.building.builder import Builder
from pir.building.tracing import builder_of
from pir.calls.state import Tie, run_tied
from pir.capture import assigned, boundary, fixing, guards, quick, ragged, results, states, writes
from pir.capture.allowance import Limits
from pir.capture.attempts import best_tracing, first_tracing
from pir.capture.flow import MOST_NUMBERS, PastLimit, Raised, Unreachable
from pir.capture.given import Needs, Retrace, Writes
from pir.capture.interpreter import Interpreter
from pir.capture.objects import Generator, Refusal
from pir.capture.outside import Route
from pir.capture.reply_types import Site
from pir.capture.streams import UNLABELLED, JitStream, Served, Types, streamed
from pir.capture.weights import SameWeight
from pir.capture.yields import Caller
from pir.dialects.building.value import Value
from pir.dialects.program import Program
from pir.errors import NOWHERE, InputError, PirError, Place
from pir.executor.executable import Executable, parts_of
from pir.executor.shortcuts import Shortcut, caller, shortcut

MOST_COMPILATIONS = 32
"""How many a function keeps. Past that, the oldest goes."""
_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)
T = TypeVar("T")


def _as_needed(
    attempt: Callable[[Callable[[Interpreter], T], Needs], T],
    run: Callable[[Interpreter], T],
    needs: Needs,
) -> T:
    """Has `attempt` trace `run`, and again whenever the function turns out to need more. Needs only grow."""
    has_encoded = False

    def prepared(t: Interpreter) -> T:
        nonlocal has_encoded
        t.needs = needs
        try:
            return run(t)
        finally:
            has_encoded |= t.has_encoded

    while True:
        try:
            return attempt(prepared, needs)
        except Retrace as retrace:
            needs = retrace.needs
        except Refusal:
            if needs.decodes or not has_encoded:
                raise
            needs = needs._replace(decodes=True)


def trace(builder: Builder, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Adds a call of a plain or a jit function to `builder`. It takes values and gives values, in any containers."""

    def run(t: Interpreter) -> Any:
        try:
            result = t.on_values(function, args, kwargs)
        except Unreachable:
            raise Raised("this function raises an error on every path") from None
        if outermost and t.outside.states:
            raise Refusal(
                "in a builder, a jit function cannot use a State or a program that assigns; use Builder.state"
            )
        return result

    outermost = builder.interpreter is None
    if outermost:
        return _as_needed(lambda run, _: first_tracing(builder, run), run, Needs())
    return run(builder.interpreter)


@dataclass(frozen=True, eq=False)
class Compilation:
    """An executable, and what a call needs besides."""

    key: Hashable
    """The outline of the arguments that it serves."""
    executable: Executable
    names: list[str]
    """Those of its inputs: first the arguments' arrays and numbers, and then what the guards feed."""
    guards: list[guards.Guard]
    ties: list[Tie]
    writes: Writes
    rows: dict[str, results.Result]
    """The new rows of the packed arguments that it changes."""
    reached: assigned.Reached
    lengths: dict[int, int]
    """For the inputs that stand for long lists whose length it takes for granted."""
    fixed: dict[int, int]
    """The values of the inputs that it takes for granted."""
    result: results.Result
    yields: dict[str, tuple[results.Result, Place | None]] | None
    """For a generator: how an item is made, and the place that takes its reply, by the label that its arrays come with."""
    sites: dict[Place, Site]
    routes: list[Route]
    changing: frozenset[Route]
    held: list[Any]
    """What the key knows by address."""


class _Call(NamedTuple):
    arguments: dict[str, Any]
    key: Hashable
    inputs: list[Any]
    objects: list[Any]
    containers: list[Any]

    @property
    def packed(self) -> list[ragged.Ragged]:
        return [x for x in self.arguments.values() if type(x) is ragged.Ragged]

    @property
    def can_unpack(self) -> bool:
        """Whether it has lists of lists whose numbers could each be an input."""
        return 0 < sum(len(column) for x in self.packed for column in x.data.columns) <= MOST_NUMBERS

    @property
    def lists(self) -> list[Any]:
        """The containers, and the rows of those that are packed."""
        return [*self.containers, *(part for x in self.packed for part in x.rows)]


class Compilations:
    """`publish` is told what a call of the function should call from now on."""

    def __init__(
        self, function: Callable[..., Any], options: dict[str, Any], publish: Callable[[Callable[..., Any]], object]
    ) -> None:
        self._function, self.options, self._publish = function, options, publish
        self._compilations: list[Compilation] = []
        self._by_key: dict[Hashable, list[Compilation]] = {}
        """Newest first."""
        self._shortcuts: dict[tuple[Compilation, int, tuple[str, ...]], Shortcut | None] = {}
        """For each compilation and each way to write its call: with so many positions, and these keywords."""
        self._new_weights = 0
        """How many compilations were made because a call had other weights. Past the most that are kept, none is."""
        self._unpacked: set[Hashable] = set()
        """The keys of the calls whose lists of lists must be taken number by number."""
        code = getattr(inspect.unwrap(getattr(function, "__pir_source__", function)), "__code__", None)
        self._place = NOWHERE if code is None else Place(code.co_filename, code.co_firstlineno)
        try:
            self._signature = inspect.signature(function, follow_wrapped=not inspect.isfunction(function))
        except ValueError:
            self._signature = _ANY_ARGUMENTS
        self._positional = [p.name for p in self._signature.parameters.values() if p.kind < p.VAR_POSITIONAL]

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Python's own path, for the calls that no shortcut serves."""
        call = self._outlined(args, kwargs, packs=True)
        if (builder := builder_of(*(() if call.key in self._by_key else (args, kwargs)))) is not None:
            return trace(builder, self._function, *args, **kwargs)
        call, compiled, feed = self._served(call, args, kwargs)
        if compiled.yields is not None:
            return self._generator(args, kwargs, Served(compiled, feed, len(call.inputs), self._limits().on_host))
        if (compiled, len(args), tuple(kwargs)) not in self._shortcuts and not call.packed:
            self._add_shortcut(compiled, args, kwargs)
        reached = compiled.reached.fetch(call.objects)
        compiled.reached.refuse_overlap(reached, call.lists)
        outputs = run_tied(compiled.executable, compiled.ties, feed)
        if compiled.writes.containers or compiled.rows or compiled.reached.is_needed:
            writes.refill(compiled.writes, outputs, call.inputs, [*call.containers, *reached])
        for name, rows in compiled.rows.items():
            ragged.refill(call.arguments[name], results.built(rows, outputs))
        return results.built(compiled.result, outputs)

    def _generator(self, args: tuple[Any, ...], kwargs: dict[str, Any], served: Served) -> abc.Generator[Any, Any, Any]:
        """Python runs none of a generator function's code until its first item is asked for."""
        early = [] if inspect.isgeneratorfunction(self._function) else [served]
        on_host, device = served.on_host, parts_of(served.compiled.executable)[0].device

        def serve(replies: Types | None) -> Served:
            if early:
                return early.pop()
            call, compiled, feed = self._served(self._outlined(args, kwargs, packs=True), args, kwargs, replies)
            return Served(compiled, feed, len(call.inputs), on_host)

        def started_late() -> abc.Generator[Any, Any, Any]:
            early.append(serve(None))
            if early[0].compiled.sites:  # what it reads from outside has changed since the call
                return (yield from JitStream(serve, self._forget, device))
            return (yield from streamed(early.pop()))

        return JitStream(serve, self._forget, device) if served.compiled.sites else started_late()

    def _served(
        self, call: _Call, args: tuple[Any, ...], kwargs: dict[str, Any], replies: Types | None = None
    ) -> tuple[_Call, Compilation, dict[str, Any]]:
        """The compilation for a call, and its inputs. Lists of lists stay packed if the function can do with that."""
        if not (call.key in self._unpacked and call.can_unpack):
            if (served := _serving(self._by_key.get(call.key, ()), call, replies)) is not None:
                return call, *served
            try:
                return call, *self._compile(call, replies)
            except PirError as error:
                if isinstance(error, InputError) or not call.can_unpack:
                    raise
            self._unpacked = {call.key, *list(self._unpacked)[:MOST_COMPILATIONS]}
        return self._served(self._outlined(args, kwargs), args, kwargs, replies)

    def _add_shortcut(self, compiled: Compilation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        made = None
        needs_python = compiled.ties or compiled.reached.is_needed or compiled.lengths or compiled.fixed
        if not needs_python and quick.can_check(compiled.guards, compiled.writes):
            checks = quick.checks_for(self._signature, args, kwargs, compiled.guards, compiled.writes)
            forms = quick.forms_for(compiled.result, len(compiled.executable.outputs), compiled.writes)
            made = shortcut(compiled.executable, checks, forms, quick.finisher(compiled.result, len(forms)))
        with forks.GATE:
            self._keep_shortcuts({(compiled, len(args), tuple(kwargs)): made})

    def _keep_shortcuts(self, new: dict[tuple[Compilation, int, tuple[str, ...]], Shortcut | None]) -> None:
        current = [(key, made) for key, made in (self._shortcuts | new).items() if key[0] in self._compilations]
        self._shortcuts = dict(current[-2 * MOST_COMPILATIONS :])
        self._publish(caller([made for made in reversed(self._shortcuts.values()) if made], self.call))

    def program(self, /, *args: Any, **kwargs: Any) -> Program:
        call = self._outlined(args, kwargs)
        arguments, latest = call.arguments, self._by_key.get(call.key, [])[:1]
        learnt = {place: site.options for x in latest for place, site in x.sites.items() if not site.is_tagged}
        wishes: set[int] = set()

        def run(t: Interpreter) -> Program:
            t.minds_obstacles, t.wishes = False, wishes
            result, streams = self._result(
                t, arguments, Caller(t, lambda item, _: boundary.to_values(t, item), splits=True)
            )
            for site in t.sites.values():
                if site.is_tagged:
                    raise Refusal("a program's reply has one type, with a number or an array in it", site.place)
            assigned.refuse_all(t, "a program")
            outputs = boundary.named_outputs(boundary.to_values(t, result))
            for name, value in writes.new_values(t, t.outside.names, streams).items():
                while name in outputs:
                    name += "_"
                outputs[name] = value if outputs else boundary.checked(t, value)
            ties = [tie for x in t.outside.states for tie in states.closed(t, x, list(outputs.values()))]
            if not (outputs or streams or any(tie.assigned for tie in ties)):
                raise Refusal(
                    "a program needs an output, and this function returns no array and no number, and writes none"
                )
            return t.b.build(**outputs) if outputs else t.b.build(*_verdict(t))

        def traced(needs: Needs) -> Program:
            return _as_needed(lambda run, _: best_tracing(self._place, run, [None], self._limits()), run, needs)

        return fixing.with_fewest_sizes(traced, Needs(replies=learnt), wishes, call.inputs)

    @property
    def executables(self) -> list[Executable]:
        return [compiled.executable for compiled in self._compilations]

    def _limits(self) -> Limits:
        limit = self.options.get("memory_limit")
        return Limits(math.inf if limit is None else parse_bytes(limit), self.options.get("device", "cpu") == "cpu")

    def _outlined(self, args: tuple[Any, ...], kwargs: dict[str, Any], packs: bool = False) -> _Call:
        inputs: list[Any] = []
        objects: list[Any] = []
        containers: list[Any] = []
        try:
            if kwargs or len(args) != len(self._positional):
                arguments = self._signature.bind(*args, **kwargs).arguments
            else:
                arguments = dict(zip(self._positional, args, strict=True))
            if packs:
                arguments = {name: ragged.packed(x) for name, x in arguments.items()}
            key = (*arguments, *[boundary.outline(x, inputs, objects, containers) for x in arguments.values()])
            return _Call(arguments, key, inputs, objects, containers)
        except TypeError as error:
            raise InputError(f"the arguments do not fit: {error}", Builder().place) from None
        except RecursionError:
            raise InputError("an argument contains itself", Builder().place) from None
        except InputError as error:
            raise error.at(Builder().place) from None

    def _result(self, t: Interpreter, arguments: dict[str, Any], caller: Caller) -> tuple[Any, bool]:
        """What the function returns, and whether it is a generator. `caller` takes what that yields."""
        given = {name: t.outside.argument(x, name) for name, x in arguments.items()}
        for name, parameter in self._signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD and name in given:
                given[name] = given[name].content
        bound, streams = inspect.BoundArguments(self._signature, given), False
        try:
            result = t.call(t.outside.pinned(self._function), *bound.args, **bound.kwargs)
            if streams := isinstance(result, Generator):
                t.outside.copies = True
                result = result.run(caller)
        except Unreachable:
            result = False  # no run gets this far
        except Exception as error:
            if isinstance(error, Retrace) or not t.unknown:
                raise
        if t.unknown:  # this tracing has only gathered evidence, as far as it got
            guesses = {place: (evidence.guess(),) for place, evidence in t.unknown.items()}
            raise Retrace(t.needs._replace(replies={**t.needs.replies, **guesses}))
        t.place = t.returned_at or self._place
        return result, streams

    def _compile(self, call: _Call, replies: Types | None) -> tuple[Compilation, dict[str, Any]]:
        def run(t: Interpreter) -> Callable[[], Compilation]:
            yields: dict[str, tuple[results.Result, Place | None]] = {}

            def pack(item: Any, place: Place | None) -> Any:
                values: list[Value] = []
                kind = boundary.add_outputs(t, item, values)
                fresh = str(len(yields)) if yields or not values else UNLABELLED
                label = next((label for label, other in yields.items() if other == (kind, place)), fresh)
                yields[label] = kind, place
                if label == UNLABELLED:
                    return values[0] if type(kind) is results.Output else tuple(values)
                return [label, *values]

            returned, streams = self._result(t, call.arguments, Caller(t, pack, splits=False))
            ragged.refuse_kept(t)
            if t.refused and call.can_unpack:
                raise PastLimit("some paths of this function need the lengths of the lists in its arguments")
            outputs: list[Value] = []
            changes = writes.add_outputs(t, outputs, streams, len(call.inputs))
            rows = ragged.add_outputs(t, outputs, streams, len(call.inputs))
            result, outside, reached = boundary.add_outputs(t, returned, outputs), t.outside, assigned.Reached()
            if streams:
                assigned.refuse_all(t, "a generator")
            else:
                result, reached = assigned.add_outputs(t, result, outputs, len(call.inputs))
            for item in (
                item
                for part in (result, *(kind for kind, _ in yields.values()), *(x.content for x in changes.containers))
                for item in results.constants_in(part)
            ):
                outside.pinned(item)
            ties = [tie for x in outside.states for tie in states.closed(t, x, outputs)]
            program = t.b.build(*[*outputs, *_verdict(t)] or [t.value(True)])
            written = {outside.names[x.input]: program.outputs[x.output].name for x in changes.arrays}
            strided = [outside.names[x.input] for x in changes.arrays if not changes.layouts[x.input].row_major]
            return lambda: Compilation(
                call.key,
                api.build(program, replace(api.options_of(self.options | {"written": written}), strided=strided)),
                outside.names,
                outside.guards,
                ties,
                changes,
                rows,
                reached,
                t.lengths,
                {number: call.inputs[number].item() for number in t.needs.fixed},
                result,
                yields if streams else None,
                t.sites,
                outside.routes,
                outside.changing or frozenset(),
                outside.held,
            )

        def attempt(changed: frozenset[Route], run: Callable[[Interpreter], T], needs: Needs) -> T:
            choices = dict.fromkeys(
                [changed | needs.inputs, needs.inputs]
            )  # what has changed may have to be a constant
            wishes: set[int] = set()

            def wishing(t: Interpreter) -> T:
                t.wishes = wishes
                return run(t)

            try:
                return best_tracing(self._place, wishing, list(choices), self._limits())
            except PirError:
                if (more := fixing.granted(needs, wishes, call.inputs)) == needs:
                    raise
                raise Retrace(more) from None

        with forks.GATE:
            candidates = self._by_key.get(call.key, [])
            if (served := _serving(candidates, call, replies)) is not None:
                return served  # another thread has made it
            changed = _changed(candidates[0], call) if candidates else frozenset()
            if candidates and _has_other_weights(candidates[0], call):
                self._new_weights += 1
            needs = Needs(weights_vary=self._new_weights >= MOST_COMPILATIONS, replies=replies or {})
            fresh = _as_needed(functools.partial(attempt, changed), run, needs)()
            superseded = [] if call.objects else [x for x in candidates if _fed(x, call) is None]
            self._keep(fresh, [*superseded, *filter(_has_lost_weights, self._compilations)])
        if (served := _serving([fresh], call)) is None:
            raise Refusal("something that this function reads from outside differs at each reading", self._place)
        return served

    def _keep(self, fresh: Compilation, superseded: list[Compilation]) -> None:
        self._keep_only(
            [*(other for other in self._compilations if other not in superseded), fresh][-MOST_COMPILATIONS:]
        )

    def _forget(self, compiled: Compilation) -> None:
        with forks.GATE:
            self._keep_only([other for other in self._compilations if other is not compiled])

    def _keep_only(self, kept: list[Compilation]) -> None:
        by_key: dict[Hashable, list[Compilation]] = {}
        for compiled in reversed(kept):
            by_key.setdefault(compiled.key, []).append(compiled)
        self._compilations, self._by_key = kept, by_key
        self._keep_shortcuts({})


def _serving(
    candidates: Sequence[Compilation], call: _Call, replies: Types | None = None
) -> tuple[Compilation, dict[str, Any]] | None:
    """The first compilation whose guards hold, and its inputs."""
    for compiled in candidates:
        if replies and any(replies.get(place, site.options) != site.options for place, site in compiled.sites.items()):
            continue
        if any(len(call.inputs[number]) != length for number, length in compiled.lengths.items()):
            continue
        if any(call.inputs[number].item() != value for number, value in compiled.fixed.items()):
            continue
        inputs = _fed(compiled, call)
        if inputs is not None and compiled.writes.fits(inputs) and compiled.reached.fits(call.objects):
            compiled.writes.refuse_overlap(inputs, compiled.names, call.lists)
            for name in compiled.rows:
                ragged.refuse_overlap(name, call.arguments[name], [*call.lists, *inputs.values()])
            for number in compiled.writes.twins:  # the run would see an overlap, and work on a copy
                inputs[number] = np.broadcast_to(np.zeros((), inputs[number].dtype), _least_shape(compiled, number))
            return compiled, {name: inputs[i] for i, name in enumerate(compiled.names)}
    return None


def _least_shape(compiled: Compilation, number: int) -> list[int]:
    return [size if isinstance(size, int) else 0 for size in compiled.executable.inputs[number].shape or ()]


def _fed(compiled: Compilation, call: _Call) -> dict[int, Any] | None:
    """The inputs by their numbers, if the guards hold."""
    inputs = dict(enumerate(call.inputs))
    return inputs if next(guards.failures(compiled.guards, call.objects, inputs), None) is None else None


def _changed(stale: Compilation, call: _Call) -> frozenset[Route]:
    """The routes of the numbers and arrays that have changed, now or before."""
    failed = guards.failures(stale.guards, call.objects, {})
    varying = (guards.Equal, guards.ArrayInput, guards.WindowInput, guards.Content, guards.Same)
    return stale.changing | {stale.routes[i] for i in failed if isinstance(stale.guards[i].expected, varying)}


def _has_other_weights(stale: Compilation, call: _Call) -> bool:
    return any(type(stale.guards[i].expected) is SameWeight for i in guards.failures(stale.guards, call.objects, {}))


def _has_lost_weights(compiled: Compilation) -> bool:
    """Whether the caller has let go of a weight that it holds a copy of."""
    return any(type(guard.expected) is SameWeight and guard.expected.item() is None for guard in compiled.guards)


def _verdict(t: Interpreter) -> list[Value]:
    """An output that keeps the function's checks in the program, if it has any."""
    return [] if t.checks.content is True else [t.value(t.checks.content)]
