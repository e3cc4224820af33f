"""An xDSL context for pir's programs."""

from __future__ import annotations

from xdsl.context import Context
from xdsl.dialects import get_all_dialects
from xdsl.ir import Dialect

from pir.dialects import Pir
from pir.dialects.base import OPS


def new_context() -> Context:
    """It has the ops that a plugin has added to the dialect too. xDSL's own dialects load on first use."""
    ctx = Context()
    for name, factory in get_all_dialects().items():
        ctx.register_dialect(name, factory)
    ctx.load_dialect(Dialect(Pir.name, [*OPS.values()], [*Pir.attributes]))
    return ctx
