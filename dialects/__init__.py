"""The `pir` dialect: its types and ops, and the builder that makes them."""

from xdsl.ir import Dialect

from pir.dialects import (  # noqa: F401  (importing a module enters its ops in `OPS`)
    array,
    attention,
    bits,
    calls,
    complex,
    constant,
    control,
    conv,
    decomposition,
    effects,
    elementwise,
    encoded,
    factorisation,
    fourier,
    index,
    internal,
    linalg,
    logic,
    maps,
    math,
    nn,
    overflow,
    overrides,
    pool,
    python,
    quantised,
    reduce,
    scan,
    searching,
    shape,
    slicing,
    sorting,
)
from pir.dialects.base import OPS
from pir.dialects.types import ArrayType

Pir = Dialect("pir", [*OPS.values()], [ArrayType])
