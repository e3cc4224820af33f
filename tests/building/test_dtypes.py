"""The compiled kernels against the reference kernels: each op on every dtype that it accepts, at that dtype's edges."""

import functools
import itertools
from dataclasses import replace

import numpy as np
import pytest
from emulated_gpu import COMPILER, EmulatedGpu
from op_samples import SAMPLES
from support import DEVICES, assert_matches, run

import pir
from pir.base.dtypes import finfo, kind_of
from pir.dialects import complex, decomposition
from pir.dialects.base import OPS
from pir.dialects.control import walk
from pir.dialects.conv import ConvolutionOp
from pir.dialects.elementwise import CastOp, DivisionOp, ElementwiseOp, PowOp
from pir.dialects.logic import CompareOp, SelectOp
from pir.dialects.program import Module
from pir.dialects.types import DTYPES, type_of
from pir.errors import VerifyError
from pir.executor.cuda import device as cuda

REAL = [dtype for dtype in DTYPES.values() if dtype.kind != "c"]
"""No kernel sees a complex number."""
ELEMENTWISE = {name: cls for name, cls in OPS.items() if issubclass(cls, ElementwiseOp) and not cls.INTERNAL}
EITHER_ZERO = {"max", "min", "relu", "reduce_max", "reduce_min", "max_pool", "scatter/max", "scatter/min"}
EITHER_ZERO |= {"reduce_sum", "cumsum", "sum_pool", "matmul", "conv", "conv_transpose", "conv_filters"}
"""NumPy too leaves it open which of two zeros is the larger, and whether a sum starts from +0."""


TARGETS = [*(f"{name} -O{level}" for name in DEVICES for level in (1, 2)), "emulated -O2"]


@pytest.fixture(params=TARGETS)
def compiled(request, monkeypatch):
    """Runs a program on generated kernels."""
    device, level = request.param.split(" -O")
    if device == "emulated":
        if COMPILER is None:
            pytest.skip("the emulated GPU needs g++")
        monkeypatch.setattr(cuda, "open_gpu", functools.cache(EmulatedGpu))
    return functools.partial(run, level=int(level), device="cuda" if device == "emulated" else device)


def edges(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if kind_of(dtype) == "f":
        info = finfo(dtype)
        ordinary = [0.1, 0.5, -0.5, 1, -1, 1.5, 2.5, -3, 9, 100.3]
        return np.array(
            [0, -0.0, np.inf, -np.inf, np.nan, info.smallest_subnormal, info.max, info.min, *ordinary], dtype
        )
    info = np.iinfo(dtype)
    extremes = [info.min, info.min + 1, info.max, info.max - 1, info.max // 2 + 1, info.bits - 1, info.bits]
    return np.concatenate([np.array(extremes, dtype), np.array([0, 1, 2, 7, -1, -2, -7]).astype(dtype)])


def assert_as_reference(compiled, b, outputs, inputs):
    """`outputs` pairs each value with the name of what made it. Every name that differs is reported."""
    program, faults = b.build(*(x for _, x in outputs)), []
    for (name, _), actual, expected in zip(outputs, compiled(program, inputs), run(program, inputs, 0), strict=True):
        try:
            assert_matches(actual, expected)
            if not isinstance(expected, list) and EITHER_ZERO.isdisjoint([name, name.split("/")[0]]):
                zero = (expected == 0) & (actual == 0)
                np.testing.assert_array_equal(np.signbit(actual[zero]), np.signbit(expected[zero]), "the sign of 0")
        except AssertionError as error:
            faults.append(f"{name}: {error}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_elementwise_ops_on_every_pair_of_edges(dtype, compiled):
    b, outputs = pir.Builder(), []
    inputs = dict(zip("xy", (grid.ravel() for grid in np.meshgrid(edges(dtype), edges(dtype))), strict=True))
    inputs["always"] = np.ones(inputs["x"].shape, bool)
    x, y, always = (b.input(name, array.dtype, array.shape) for name, array in inputs.items())
    x = b.where(always, x, y)  # x again, but now what follows fuses into few kernels
    for name, cls in ELEMENTWISE.items():
        if cls is CastOp:
            for to in REAL:
                source = x
                if kind_of(dtype) == "f" and to.kind in "iu":  # a float that does not fit gives any integer
                    wide, info = x.astype(np.float64), np.iinfo(to)
                    source = b.where((wide > info.min - 1.0) & (wide < info.max + 1.0), x, 0)
                outputs.append((f"cast/{to}", source.astype(to)))
        elif cls.__module__ == complex.__name__ or cls.SETTINGS:
            continue
        elif kind_of(dtype) in cls.KINDS or issubclass(cls, CompareOp | SelectOp):
            second = y
            if kind_of(dtype) != "f" and issubclass(cls, DivisionOp):
                second = b.where(y == 0, 3, y)
            elif dtype.kind == "i" and cls is PowOp:
                second = b.where(y < 0, ~y, y)
            operands = {1: [x], 2: [x, second], 3: [x < y, x, y]}[len(cls.get_irdl_definition().operands)]
            outputs.append((name.removeprefix("pir."), b.emit(cls, *operands)))
    assert_as_reference(compiled, b, outputs, inputs)


def retyped(sample, dtype):
    """`sample` with data of `dtype`, some of it at the edges; or None if its op does not accept that."""

    def draw(rng, sizes, n, finite=False):
        if kind_of(dtype) == "f":  # eighths, and no huge numbers, so that the order of a sum does not matter
            plain, rare = rng.integers(-12, 13, sizes) / 8, edges(dtype)[: 2 if finite else 5]
        else:
            plain, rare = rng.integers(-3 * (dtype.kind == "i"), 2 if dtype.kind == "b" else 4, sizes), edges(dtype)
        return np.where(rng.random(sizes) < 0.08, rng.choice(rare, sizes), plain.astype(dtype))

    first = sample.inputs[0].dtype
    inputs = [replace(x, draw=draw, dtype=dtype) if x.dtype == first else x for x in sample.inputs]
    if issubclass(OPS[sample.op], ConvolutionOp):  # a kernel may skip the padding, or multiply it by an infinity
        inputs[1] = replace(inputs[1], draw=functools.partial(draw, finite=True))
    if OPS[sample.op].__module__ == decomposition.__name__:  # what LAPACK makes of a NaN depends on the CPU
        inputs[0] = replace(inputs[0], draw=functools.partial(draw, finite=True))
    if sample.op == "pir.dft":  # which sums an infinity or a huge number spoils depends on how the length is factored
        if kind_of(dtype) != "f":
            return None
        inputs[0] = replace(inputs[0], draw=functools.partial(draw, finite=True))
    try:
        program = (sample := replace(sample, inputs=tuple(inputs))).program()
    except VerifyError:
        return None
    ops = [op for op in walk(Module.view(program).body) if op.name == sample.op]
    return sample if any(type_of(x).dtype == dtype for op in ops for x in op.operands) else None


SLOW = [(name, "emulated -O2") for name in ("int16", "int32", "int64", "uint8", "uint16", "uint32")]
"""g++ takes seconds for each, so on the emulated GPU the narrowest and the widest integer stand for these."""


@pytest.mark.parametrize(
    ("dtype", "compiled"),
    [pair for pair in itertools.product(REAL, TARGETS) if pair not in SLOW],
    indirect=["compiled"],
    ids=str,
)
def test_other_ops_with_edges_among_their_elements(dtype, compiled):
    """Sizes are dynamic at -O1, and static at -O2."""
    b, outputs, inputs = pir.Builder(), [], {}
    for name, sample in SAMPLES.items():
        own_kernel = "/" not in name or name.startswith("scatter/")
        if own_kernel and sample.op not in ELEMENTWISE and name != "check" and (sample := retyped(sample, dtype)):
            outputs += zip(
                itertools.repeat(name), sample.outputs(b, compiled.keywords["level"] == 1, 19, prefix=f"{name}.")
            )
            inputs |= sample.data(19, prefix=f"{name}.")
    assert len(outputs) > 30
    assert_as_reference(compiled, b, outputs, inputs)


@pytest.mark.parametrize(("dtype", "narrower"), [("float64", "float32"), ("float32", "float16")])
def test_narrower_arithmetic_is_outside_a_tolerance(dtype, narrower):
    x = np.linspace(1, 9, 50, dtype=dtype)
    with pytest.raises(AssertionError):
        assert_matches(np.exp(x.astype(narrower)).astype(dtype), np.exp(x))
