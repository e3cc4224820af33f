"""The methods of NumPy's and Python's generators that give numbers, as tables."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pir.dialects.building.value import Value
from pir.dialects.types import I64

REQUIRED: Any = object()


class Distribution(NamedTuple):
    """A method that takes `parameters`, which broadcast, then `size`, and then `options`."""

    parameters: dict[str, Any]
    """With their defaults."""
    gives: type = float
    routine: str = ""
    """The C function for one draw of a Generator."""
    accepts: Callable[..., Any] = lambda *parameters: True
    """Holds only for parameters that NumPy takes. Any others go to NumPy itself, which draws or says what is wrong."""
    legacy: str = ""
    """That of a RandomState."""
    options: tuple[str, ...] = ()
    arguments: Callable[..., tuple[Any, ...]] = lambda *parameters: parameters
    """Those of the C function."""
    standard: str = ""
    """A method without parameters, if this one only shifts and scales its draws. `arguments` end in the scale."""


def _not_negative(x: Value) -> Value:
    """NumPy takes neither -0.0 nor NaN."""
    return (x > 0) | (1 / x == np.inf)


def _required(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, REQUIRED)


def _positive(name: str, *parameters: str, legacy: str = "") -> Distribution:
    def accepts(first: Value, second: Any = 1) -> Value:
        return (first > 0) & (second > 0)

    return Distribution(_required(*parameters), float, f"random_{name}", accepts, legacy)


def _shifted(name: str, legacy: str = "", place: str = "loc", width: str = "scale") -> Distribution:
    routine = f"random_{name}"
    return Distribution({place: 0.0, width: 1.0}, float, routine, lambda _, x: _not_negative(x), legacy or routine)


_UNIT = Distribution({}, float, "random_standard_uniform", legacy="random_standard_uniform", options=("dtype", "out"))
DISTRIBUTIONS = {
    "random": _UNIT,
    "random_sample": _UNIT,
    "uniform": Distribution(
        {"low": 0.0, "high": 1.0},
        float,
        "random_uniform",
        lambda low, high: _not_negative(high - low) & (high - low < np.inf),
        "random_uniform",
        arguments=lambda low, high: (low, high - low),
        standard="random",
    ),
    "standard_normal": Distribution(
        {}, float, "random_standard_normal", legacy="legacy_normal", options=("dtype", "out")
    ),
    "normal": _shifted("normal", "legacy_normal")._replace(standard="standard_normal"),
    "lognormal": _shifted("lognormal", "legacy_lognormal", "mean", "sigma"),
    "laplace": _shifted("laplace"),
    "gumbel": _shifted("gumbel"),
    "logistic": _shifted("logistic"),
    "standard_exponential": Distribution(
        {}, float, "random_standard_exponential", legacy="legacy_exponential", options=("dtype", "method", "out")
    ),
    "exponential": Distribution(
        {"scale": 1.0},
        float,
        "random_exponential",
        _not_negative,
        "legacy_exponential",
        standard="standard_exponential",
    ),
    "rayleigh": Distribution({"scale": 1.0}, float, "random_rayleigh", _not_negative),
    "standard_gamma": _positive("standard_gamma", "shape")._replace(options=("dtype", "out")),
    "gamma": _positive("gamma")._replace(parameters={"shape": REQUIRED, "scale": 1.0}),
    "beta": _positive("beta", "a", "b"),
    "chisquare": _positive("chisquare", "df"),
    "f": _positive("f", "dfnum", "dfden"),
    "pareto": _positive("pareto", "a"),
    "power": _positive("power", "a"),
    "standard_t": _positive("standard_t", "df"),
    "wald": _positive("wald", "mean", "scale"),
    "weibull": _positive("weibull", "a"),
    "standard_cauchy": Distribution({}, float, "random_standard_cauchy"),
    "vonmises": Distribution(_required("mu", "kappa"), float, "random_vonmises", lambda mu, kappa: kappa > 0),
    "triangular": Distribution(
        _required("left", "mode", "right"),
        float,
        "random_triangular",
        lambda left, mode, right: (left <= mode) & (mode <= right) & (left < right),
        "random_triangular",
    ),
    "noncentral_chisquare": Distribution(_required("df", "nonc")),
    "noncentral_f": Distribution(_required("dfnum", "dfden", "nonc")),
    "poisson": Distribution(
        {"lam": 1.0}, int, "random_poisson", lambda lam: (lam >= 0) & (lam < 2e9), "random_poisson"
    ),
    "binomial": Distribution(
        _required("n", "p"),
        int,
        "random_binomial",
        lambda n, p: (n >= 0) & (n < 2.0**53) & (p >= 0) & (p <= 1),
        arguments=lambda n, p: (p, n.astype(I64)),
    ),
    "geometric": Distribution(_required("p"), int, "random_geometric", lambda p: (p > 0) & (p <= 1)),
    "negative_binomial": Distribution(
        _required("n", "p"), int, "random_negative_binomial", lambda n, p: (n > 0) & (n < 1e9) & (p > 1e-6) & (p <= 1)
    ),
    "hypergeometric": Distribution(_required("ngood", "nbad", "nsample"), int),
    "logseries": Distribution(_required("p"), int),
    "zipf": Distribution(_required("a"), int),
}
STANDARD = {"legacy_normal": (0.0, 1.0), "legacy_exponential": (1.0,)}
"""The arguments of these routines, for a method that has no parameters."""

OF_PYTHON = {
    **dict.fromkeys(
        "betavariate expovariate gammavariate gauss lognormvariate normalvariate paretovariate random triangular "
        "uniform vonmisesvariate weibullvariate".split(),
        float,
    ),
    **dict.fromkeys(("binomialvariate", "getrandbits", "randint", "randrange"), int),
}
"""What the methods of `random.Random` give."""
