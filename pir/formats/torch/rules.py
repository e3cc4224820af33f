"""How an ATen op is declared: one function for all of its overloads, and for its in-place twin.

    @rule("cumsum")
    def cumsum(n: Call, x: Value, /, dim: int) -> Value: ...

The parameters before the slash take the first arguments, and the others those of their names in ATen's schema. An export
leaves out what has its default. Each result is cast to the dtype that the export declares, so a rule may compute in a
wider one, and need not read `dtype`.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from pir.base.dtypes import is_half, kind_of
from pir.compose import fourier
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.reduce import wide_dtype
from pir.dialects.types import C64, F32, DType
from pir.errors import LoadError
from pir.formats.torch.aliases import Tensor
from pir.formats.torch.document import Declared, Node
from pir.numpy.table import RULES as NUMPY_RULES

if TYPE_CHECKING:
    from pir.formats.torch.draft import Draft

F = TypeVar("F", bound=Callable[..., Any])
Scalar = Any
"""A Python number, or a value."""
Ints = Sequence[int]
Dims = int | Ints | None
Shares = Callable[[Declared, Declared], bool]

_IDLE = frozenset(
    "dtype out_dtype layout device pin_memory memory_format non_blocking out out_int32 implicit sparse_grad "
    "cudnn_enable cudnn_enabled half_to_float".split()
)
"""Arguments that change no element, or whose effect is the declared dtype."""
_KINDS = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}


class Number(Value):
    """A Python number of the model's that only the run knows, such as a size."""

    __slots__ = ()
    weak = True


class Absent(NamedTuple):
    """A result that pir does not compute: a stride that depends on data, or what only PyTorch's backward pass reads."""

    op: str

    def refusal(self) -> LoadError:
        return LoadError(f"it needs a result of {self.op} that pir does not compute")


class Call:
    """What a rule knows of the node that it converts, apart from its arguments."""

    def __init__(self, draft: Draft, node: Node, arguments: dict[str, Any]) -> None:
        self.draft, self.node, self.b = draft, node, draft.b
        self.arguments = arguments
        """By name, with a `Tensor` for each tensor."""
        self.base: Tensor | None = None
        """What the result is a view of, if that is not the first argument."""
        self.copies = False
        """Whether the result of a rule that is declared as a view is none this time."""

    @property
    def first(self) -> Tensor:
        return next(iter(self.arguments.values()))

    @property
    def declared(self) -> Declared:
        """The first result."""
        found = next((result.declared for result in self.node.results if result and result.declared), None)
        if found is None:
            raise LoadError("its result must be a tensor")
        return found

    @property
    def dtype(self) -> DType:
        """What to compute the first result in."""
        dtype = self.declared.dtype
        return F32 if is_half(dtype) else dtype

    def cast(self, x: Scalar, dtype: DType | None = None) -> Value:
        return converted(self.b.value(x), self.dtype if dtype is None else dtype)

    def common(self, *operands: Scalar) -> list[Value]:
        """The operands in PyTorch's common dtype: a scalar tensor or a number counts only if it is of a higher kind."""
        values = [self.b.value(x) for x in operands]
        weak = [not isinstance(x, Value) or x.weak for x in operands]
        levels = [
            (_KINDS[kind_of(x.dtype)], 0 if number else 1 + bool(x.rank))
            for x, number in zip(values, weak, strict=True)
        ]
        dtypes = {x.dtype for x, level in zip(values, levels, strict=True) if level == max(levels)}
        if max(levels) == (_KINDS["f"], 0):
            dtypes = {F32}
        if max(levels) == (_KINDS["c"], 0):
            dtypes = {C64}
        if max(levels)[0] == _KINDS["c"]:
            dtypes |= {
                x.dtype for x, number in zip(values, weak, strict=True) if not number and kind_of(x.dtype) == "f"
            }
        dtype = dtypes.pop() if len(dtypes) == 1 else np.result_type(*(F32 if is_half(d) else d for d in dtypes))
        return [x.astype(dtype) for x in values]

    def numpy(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return NUMPY_RULES[f"numpy.{name}"](self.b, *args, **kwargs)

    def axes(self, x: Value, dim: Dims) -> tuple[int, ...]:
        """None and the empty list stand for all axes. A scalar has none, though PyTorch lets its axis 0 be named."""
        return self.b.axes(None if dim is None or dim == [] or not x.rank else dim, x.rank)


@dataclasses.dataclass(frozen=True)
class Rule:
    convert: Callable[..., Any]
    wide: bool
    """Floats of 16 bits arrive as float32, so that only the results are rounded, as in PyTorch's kernels."""
    shares: Shares | None
    """For a view: whether a result shares the elements of the first argument."""

    @functools.cached_property
    def _parameters(self) -> tuple[int, set[str]]:
        parameters = list(inspect.signature(self.convert).parameters.values())[1:]
        count = sum(parameter.kind is parameter.POSITIONAL_ONLY for parameter in parameters)
        return count, {parameter.name for parameter in parameters[count:]}

    def unknown(self, node: Node) -> list[str]:
        """The node's arguments that the rule would overlook."""
        count, names = self._parameters
        given = [name for name, x in node.arguments[count:] if x is not None]
        return [name for name in given if not {name, f"{name}_"} & names and name not in _IDLE]

    def apply(self, n: Call, values: Sequence[Any]) -> list[Any]:
        count, names = self._parameters
        values = [_widened(x) for x in values] if self.wide else values
        keys = [name if name in names else f"{name}_" for name, _ in n.node.arguments]
        keywords = {key: x for key, x in zip(keys[count:], values[count:], strict=True) if key in names}
        results = self.convert(n, *values[:count], **keywords)
        return list(results) if isinstance(results, tuple | list) else [results]


def _widened(x: Any) -> Any:
    if isinstance(x, list):
        return [_widened(item) for item in x]
    return x.astype(wide_dtype(x.dtype)) if isinstance(x, Value) and is_half(x.dtype) else x


RULES: dict[str, Rule] = {}
"""By an op's name, or by "name.overload" for an overload that differs from the others."""
ON_COMPLEX = frozenset(
    """
    alias detach contiguous resolve_conj resolve_neg view _unsafe_view reshape view_as reshape_as flatten ravel unflatten squeeze
    unsqueeze expand expand_as permute t numpy_T mT transpose movedim select slice narrow split split_with_sizes chunk unbind
    diagonal cat concat stack repeat flip roll triu tril index index_select gather slice_scatter select_scatter constant_pad_nd
    pad clone lift_fresh_copy to _to_copy type_as copy zeros ones empty full zeros_like ones_like scalar_tensor eye where
    _assert_tensor_metadata sym_size sym_numel
    view_as_real view_as_complex real imag complex polar conj _conj conj_physical _conj_physical abs angle
    neg add sub mul div reciprocal square sqrt rsqrt exp log sin cos tan sinh cosh tanh eq ne
    sum mean prod cumsum matmul mm bmm mv dot outer einsum
    _fft_r2c _fft_c2c _fft_c2r stft hann_window hamming_window fft_fftshift fft_ifftshift
    """.split()
) | {f"fft_{name}{axes}" for name in fourier.KINDS for axes in ("", "2", "n")}
"""The ops whose rules are right for complex tensors too."""


def rule(names: str, wide: bool = True) -> Callable[[F], F]:
    """Enters a rule under each of the words in `names`."""

    def enter(convert: F) -> F:
        RULES.update(dict.fromkeys(names.split(), Rule(convert, wide, None)))
        return convert

    return enter


def view(names: str, shares: Shares = lambda x, y: True) -> Callable[[F], F]:
    """Enters the rule of a view, which also serves the op of that name and "_copy".

    Its ops must lead from the first argument to each result through their first operands, so that `aliases` can undo them.
    """

    def enter(convert: F) -> F:
        RULES.update(dict.fromkeys(names.split(), Rule(convert, False, shares)))
        return convert

    return enter


def in_place(op: str) -> bool:
    return op.endswith("_") and (not op.startswith("__") or op.startswith("__i"))


def out_of_place(op: str) -> str:
    if not in_place(op):
        return op
    return f"__{op[3:]}" if op.startswith("__") else op[:-1]


def rule_for(node: Node) -> Rule | None:
    op = node.op if node.op in RULES else out_of_place(node.op)
    if f"{op}.{node.overload}" in RULES:
        op = f"{op}.{node.overload}"
    is_copy = op not in RULES
    op = op.removesuffix("_copy") if is_copy else op
    found = RULES.get(op)
    if found is None or (node.is_complex and op not in ON_COMPLEX) or (is_copy and not found.shares):
        return None
    return dataclasses.replace(found, shares=None) if is_copy else found


def one_of(table: dict[Any, Any], key: Any, what: str) -> Any:
    if key not in table:
        raise LoadError(f"{what} is {key!r}, which is not one of {', '.join(map(repr, table))}")
    return table[key]


def spread(numbers: Any, rank: int) -> list[Any]:
    """A number for each of `rank` axes, where one may stand for all."""
    numbers = list(numbers) if isinstance(numbers, Sequence) else [numbers]
    return numbers * rank if len(numbers) == 1 else numbers


def converted(x: Value, dtype: DType) -> Value:
    """As in PyTorch, a complex number that becomes a real one loses its imaginary part."""
    return (x if dtype.kind in "bc" else x.real).astype(dtype)


def scaled(x: Value, factor: Scalar) -> Value:
    b: Builder = x.builder
    return x if not isinstance(factor, Value) and factor == 1 else x * b.value(factor).astype(x.dtype)
