"""Traces a function again, knowing more each time, for as long as it needs something before the run that it lacks."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from pir.base.raising import classified
from pir.building.builder import Builder
from pir.building.tracing import tracing
from pir.capture.allowance import Allowance, Limits
from pir.capture.flow import MOST_STEPS, PYTHON_ERRORS, PastLimit, Raised, TooLong, message_of
from pir.capture.interpreter import Interpreter
from pir.capture.objects import Refusal
from pir.capture.outside import Route
from pir.capture.unrolling import Loop
from pir.errors import PirError, Place

T = TypeVar("T")
Changing = frozenset[Route] | None
_MOST_WASTED_STEPS = 20_000
"""Of the tracings that end in the same refusal as the one before, and of one that unrolls a loop on a guess."""


def _unrolling(
    builder: Callable[[], Builder],
    place: Place,
    run: Callable[[Interpreter], T],
    allowance: Allowance,
    changing: Changing,
) -> tuple[int, T]:
    """`run`, with other loops unrolled for as long as it fails, since it may need a loop's counter.

    Each loop around the failure is tried alone. If none of them helps, ever more loops are unrolled together.
    The number counts the refusals that it has left to the run.
    """
    forced: frozenset[Loop] = frozenset()
    alone: frozenset[Loop] = frozenset()
    around: list[Loop] = []
    suspects: list[Loop] = []
    failure: PirError | None = None
    cheapest, is_guess, budget, wasted = None, False, MOST_STEPS, 0
    while True:
        t = Interpreter(b := builder(), forced | alone, allowance, changing)
        t.place, t.steps_left, b.interpreter = place, budget, t
        try:
            with tracing(b, sys._getframe()):
                result = run(t)
            return len(t.refused), result
        except TooLong as error:
            if failure is None:
                raise PastLimit(str(error), t.place) from None
            raise PastLimit(f"{failure.message}; so {error}" if around else failure.message, failure.place) from None
        except RecursionError:
            raise Refusal("the calls, the branches or the containers here nest too deep", t.place) from None
        except (Raised, *PYTHON_ERRORS) as error:
            raise classified(message_of(error), message_of(error), t.place, PirError) from error
        except PastLimit as error:
            raise error.at(t.place) from None
        except PirError as error:
            around = t.unrolling.suspects(error)
            earlier, failure = failure, error.at(t.place)
        finally:
            b.interpreter = None
        spent = budget - t.steps_left
        if earlier is None or (earlier.message, earlier.place) != (failure.message, failure.place):
            forced, suspects = forced | alone, around
        else:
            wasted += spent
        if wasted > _MOST_WASTED_STEPS:
            raise failure
        if alone <= forced:  # no loop was on trial, or it has helped
            cheapest = t.unrolling.cheapest()
            is_guess = not around and cheapest not in t.unrolling.large
        budget = min(MOST_STEPS, spent + _MOST_WASTED_STEPS) if is_guess else MOST_STEPS
        alone = frozenset(suspects[:1])
        if suspects:
            suspects = suspects[1:]
        elif cheapest is None:
            raise failure
        else:
            forced |= {cheapest}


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
                if isinstance(error, PastLimit):
                    break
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
