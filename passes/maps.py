"""Gives each `pir.map` the fastest form that it can have. No later pass meets one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.calls import calls_under, functions_in
from pir.dialects.control import FunctionOp, walk
from pir.dialects.linking import gather_functions
from pir.dialects.maps import MapNote, MapOp, maps_under
from pir.dialects.program import Module
from pir.dialects.types import type_of
from pir.passes import batching
from pir.passes.base import ProgramPass
from pir.passes.expand import unfuse
from pir.passes.map_loops import into_a_loop
from pir.passes.rewrite import replace

Form = Callable[[Builder, MapOp, str, int | None], Sequence[Value] | str]
"""Builds values that can stand for a map's results, on the device with this name and under this memory limit. Or it
changes nothing, and says why it is not for this map. The builder is just before the map."""

FORMS: dict[str, Form] = {"batch": batching.in_step, "live lanes": batching.gathering}
"""Those that are tried first, in this order, by what a profile calls them."""


@dataclass(frozen=True)
class LowerMapsPass(ProgramPass):
    """Replaces each map by one of `FORMS` if `rewrites` allows, and else by a loop that threads may later share."""

    name = "pir-lower-maps"
    device: str = "cpu"
    rewrites: bool = False
    limit: int | None = None

    def run(self, module: Module) -> None:
        self.lower(module, lambda op: True)

    def lower(self, module: Module, takes: Callable[[MapOp], bool]) -> None:
        """Leaves the maps that `takes` does not."""
        while maps := [*filter(takes, maps_under(module.body))]:  # each round uncovers those that were inside
            for op in maps:
                if (reasons := self._reasons(module, op)) is not None:
                    b = Builder(module)
                    with b.ahead_of(op):
                        into_a_loop(b, module, op, reasons)
            _tidy(module)

    def rewrite(self, module: Module, op: MapOp) -> None:
        """Leaves the map if none of `FORMS` takes it."""
        if self._reasons(module, op) is None:
            _tidy(module)

    def _reasons(self, module: Module, op: MapOp) -> list[str] | None:
        """Why each form has declined, or None if one has replaced the map."""
        b, reasons = Builder(module), []
        _rename_functions(module, op)
        if op.settled:
            return [op.settled]
        for name, form in FORMS.items() if self.rewrites else ():
            with b.ahead_of(op):
                found = form(b, op, self.device, self.limit)
                if not isinstance(found, str):
                    module.map_notes.append(MapNote("vmap", op.place, name))
                    replace(op, [b.narrowed(x, type_of(y)).ssa for x, y in zip(found, op.results, strict=True)])
                    return None
            reasons.append(f"{name}: {found}")
        return reasons


def _tidy(module: Module) -> None:
    """What a map held is now the program's."""
    gather_functions(module.body)
    unfuse(module)


def _rename_functions(module: Module, op: MapOp) -> None:
    """Those of a map are its own, until its ops come out."""
    own = functions_in(op.body)
    if not own:
        return
    taken = {*own, *(other.key for other in walk(module.body) if isinstance(other, FunctionOp))}
    for key, function in own.items():
        while function.key in taken:
            function.key += "_"
        taken.add(function.key)
        for call in calls_under(op.body):
            if call.callee == key:
                call.callee = function.key
