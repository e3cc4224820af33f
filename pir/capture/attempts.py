"""Traces a function again, knowing more each time, for as long as it needs something before the run that it lacks."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from pir.building.builder import Builder
from pir.building.tracing import tracing
from pir.capture.allowance import Allowance, Limits
from pir.capture.flow import PYTHON_ERRORS, Raised, TooLong, message_of
from pir.capture.interpreter import Interpreter
from pir.capture.objects import Refusal
from pir.capture.outside import Route
from pir.errors import PirError, Place

T = TypeVar("T")
Changing = frozenset[Route] | None


def _unrolling(
    builder: Callable[[], Builder],
    place: Place,
    run: Callable[[Interpreter], T],
    allowance: Allowance,
    changing: Changing,
) -> tuple[int, T]:
    """`run`, with one more loop unrolled for as long as it fails, since it may need that loop's counter.

    The number counts the refusals that it has left to the run.
    """
    unrolled: frozenset[ast.AST] = frozenset()
    failure = None
    while True:
        t = Interpreter(b := builder(), unrolled, allowance, changing)
        t.place, b.interpreter = place, t
        try:
            with tracing(b, sys._getframe()):
                result = run(t)
            return len(t.refused), result
        except TooLong as error:
            raise failure or Refusal(message_of(error), t.place) from None
        except RecursionError:
            raise Refusal("the calls, the branches or the containers here nest too deep", t.place) from None
        except (Raised, *PYTHON_ERRORS) as error:
            raise PirError(message_of(error), t.place) from error
        except PirError as error:
            failure = error.at(t.place)
        finally:
            b.interpreter = None
        if not t.rolled:
            raise failure
        unrolled |= {min(t.rolled, key=t.rolled.__getitem__)}


def _tracings(
    builder: Callable[[], Builder],
    place: Place,
    run: Callable[[Interpreter], T],
    choices: Sequence[Changing],
    limits: Limits,
) -> Iterator[tuple[int, T]]:
    """Those that succeed, from the one that leaves most to the run. If none does, the last one's error is raised."""
    failure, succeeded = None, False
    for changing in choices:
        allowance: Allowance | None = Allowance(limits)
        while allowance is not None:
            try:
                traced = _unrolling(builder, place, run, allowance, changing)
            except PirError as error:
                failure = error
            else:
                succeeded = True
                yield traced
            allowance = allowance.wider()
    if failure is not None and not succeeded:
        raise failure


def first_tracing(builder: Builder, run: Callable[[Interpreter], T]) -> T:
    """In a builder of the user's."""
    return next(_tracings(lambda: builder, builder.place, run, [None], Limits()))[1]


def best_tracing(place: Place, run: Callable[[Interpreter], T], choices: Sequence[Changing], limits: Limits) -> T:
    """The first of those that leave the fewest refusals to the run. `choices` are what `Outside` takes as changing."""
    found = []
    for refusals, result in _tracings(Builder, place, run, choices, limits):
        if not refusals:
            return result
        found.append((refusals, result))
    return min(found, key=lambda traced: traced[0])[1]
