"""The base classes of ops. An op is one subclass, which holds all that is known about it."""

from __future__ import annotations

import functools
from abc import ABCMeta
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, cast

from xdsl.ir import Block, OpResult, Region, SSAValue, SSAValues
from xdsl.irdl import IRDLOperation, OperandDef, OptionalDef, VariadicDef, result_def, traits_def
from xdsl.traits import NoMemoryEffect, Pure
from xdsl.utils.exceptions import VerifyException

from pir.base.dtypes import kind_of
from pir.dialects.kernel import Array, Kernel
from pir.dialects.locations import location_of, place_of
from pir.dialects.settings import REQUIRED, ResultType
from pir.dialects.settings import Ints as Ints
from pir.dialects.settings import Setting as Setting
from pir.dialects.sizes import UNKNOWN, Size, Sizes, Spec
from pir.dialects.traits import Simplifies, SpeculatableUnlessItCanFail
from pir.dialects.types import F32, SIZE, AnyTensor, DType, TensorType, Type, accepts, tensor_type, type_of
from pir.errors import NOWHERE, Place, VerifyError, suggestion

if TYPE_CHECKING:
    from pir.dialects.building.builder import Builder
    from pir.dialects.building.value import Value
    from pir.dialects.gradient import Gradients
    from pir.dialects.gradient_builder import GradientBuilder

OPS: dict[str, type[Op]] = {}
"""Every op by name. Declaring a class with a `name` enters it."""


class Arity(NamedTuple):
    """How many operands an op takes."""

    fewest: int
    most: int | None
    before_sizes: int | None
    """How many come before the first size or position, if the op takes any."""


@functools.cache
def arity(cls: type[Op]) -> Arity:
    declared = cls.get_irdl_definition()
    assert declared is not None and declared.name == cls.name, f"{cls.__name__} needs @irdl_op_definition"
    definitions = [definition for _, definition in declared.operands]
    variadic = [d for d in definitions if isinstance(d, VariadicDef)]
    most = len(definitions) if all(isinstance(d, OptionalDef) for d in variadic) else None
    sizes = [i for i, d in enumerate(definitions) if _accepts(d, SIZE) and not _accepts(d, TensorType(F32, ()))]
    return Arity(len(definitions) - len(variadic), most, min(sizes, default=None))


def _accepts(operand: OperandDef, type_: Type) -> bool:
    return operand.constr.verifies([type_.attribute])


class _OpClass(ABCMeta):
    __instancecheck__ = type.__instancecheck__  # passes ask this all the time, and ABCMeta's is much slower


class Op(IRDLOperation, metaclass=_OpClass):
    """Any op of the dialect. Operands, results, regions and traits are declared in IRDL, and properties by `Setting`."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # by identity, as xDSL has it, with no call into Python

    SETTINGS: ClassVar[dict[str, Setting[Any]]] = {}
    INTERNAL: ClassVar[bool] = False
    """Made by the compiler for itself: it is no part of the stable text format."""
    BARRIER: ClassVar[bool] = False
    """Passes must not merge it with its twin, fold it, or move it out of a loop."""
    EFFECT: ClassVar[bool] = False
    """It is there for what it does, and not for a result. Passes must neither drop it, nor move it."""
    FLAT: ClassVar[bool] = False
    """Its gradient is zero wherever it has one, as that of `floor` is."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.SETTINGS = cls.SETTINGS | {key: value for key, value in vars(cls).items() if isinstance(value, Setting)}
        for key in filter(str.isupper, [*vars(cls)]):  # IRDL wants a constant annotated again wherever it is overridden
            cls.__annotations__.setdefault(key, "ClassVar")
        if "name" in vars(cls):
            OPS[cls.name] = cls

    @classmethod
    def make(
        cls,
        operands: Sequence[SSAValue],
        settings: Mapping[str, Any] | None = None,
        at: Place = NOWHERE,
        blocks: Sequence[Block] = (),
        types: Sequence[Type] | None = None,
    ) -> Self:
        """Creates the op, checks it, and infers its result types. With `types`, checking is left to the caller."""
        settings = settings or {}
        properties, declared = {}, []
        try:
            for key in settings.keys() - cls.SETTINGS.keys() if settings else ():
                raise VerifyError(f"there is no attribute {key!r}{suggestion(key, cls.SETTINGS)}")
            for key, setting in cls.SETTINGS.items():
                if (value := settings.get(key, setting.default)) is REQUIRED:
                    raise VerifyError(f"attribute {key!r} is missing")
                if isinstance(setting, ResultType):
                    declared.append(setting.check(value))
                else:
                    properties[setting.name] = setting.encode(setting.check(value), settings)
        except VerifyError as error:
            raise VerifyError(f"{cls.name}: {error.message}", at) from None
        op = cls.create(
            operands=operands,
            result_types=[type_.attribute for type_ in types or declared],
            properties=properties,
            location=location_of(at),
            regions=[*map(Region, blocks)],
        )
        if types is None:
            try:
                op.results = SSAValues([OpResult(t.attribute, op, i) for i, t in enumerate(op.inferred_types())])
            except VerifyError:
                op.drop_all_references()
                raise
        return op

    @property
    def place(self) -> Place:
        return place_of(self.location)

    @property
    def settings(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self.SETTINGS}

    @property
    def result(self) -> OpResult:
        return self.results[0]

    @property
    def blocks(self) -> list[Block]:
        return [region.block for region in self.regions]

    def inferred_types(self) -> Sequence[Type]:
        """Checks the op against its operands' types, and gives the narrowest types of its results."""
        fewest, most, _ = arity(type(self))
        count = len(self.operands)
        try:
            if count < fewest or (most is not None and count > most):
                wanted = (
                    f"{fewest}" if fewest == most else f"at least {fewest}" if count < fewest else f"at most {most}"
                )
                raise VerifyError(f"has {count} operands, but takes {wanted}")
            return self.types()
        except VerifyError as error:
            raise VerifyError(f"{self.name}: {error.message}", error.place or self.place) from None

    def types(self) -> Sequence[Type]:
        raise NotImplementedError

    def check(self) -> None:
        """Raises a `VerifyError` unless the op's rules hold, and its results' types cover what it gives."""
        found, stated = self.inferred_types(), [*map(type_of, self.results)]
        if found != stated and (len(found) != len(stated) or not all(map(accepts, stated, found))):
            gives, said = (", ".join(map(str, types)) for types in (found, stated))
            raise VerifyError(f"{self.name}: gives ({gives}), not ({said})", self.place)

    def verify_(self) -> None:
        try:
            _ = self.settings
            self.check()
        except VerifyError as error:
            raise VerifyException(str(error)) from None

    def can_fail(self) -> bool:
        """Whether some run could stop here, other than for want of memory."""
        return not self.has_trait(Pure)

    def simplify(self, b: Builder, *operands: Any, **_: Any) -> Value | None:
        """A simpler value that equals the result, built with `b`; or None. It gets each operand as a `Value`."""
        return None

    def vjp(self, b: GradientBuilder, *values: Any, **_: Any) -> Gradients:
        """The gradients of the operands. It gets the gradients of the results, the results, and the operands.

        It may use any of these, and build gradients that nobody wants: only what is read in the end is kept for it.
        """
        raise VerifyError(f"{self.name} has no gradient, but the loss depends on `wrt` through it", self.place)


class TensorOp(Op):
    """An op from tensors, followed by sizes, to tensors. Its results depend on nothing but its operands.

    A size operand is a `tensor<i64>`. `infer` and `compute` receive it as a number.
    """

    res = result_def(AnyTensor)
    traits = traits_def(NoMemoryEffect(), SpeculatableUnlessItCanFail(), Simplifies())

    CHECKS_DATA: ClassVar[bool] = False
    """Whether the kernel can fail on the values of its operands, as an index out of range does."""
    SIZED_BY_DATA: ClassVar[bool] = False
    """Whether shapes need the operands' values. Such an op defines `types` and `run_specs`, and not `infer`."""
    ON_HOST: ClassVar[bool] = False
    """Whether the reference kernel takes only NumPy's arrays, so that a GPU hands it copies."""
    REUSES: ClassVar[slice] = slice(0)
    """The operands whose memory the kernel may be given as `out`."""

    @property
    def tensor_count(self) -> int:
        count = arity(type(self)).before_sizes
        return len(self.operands) if count is None else count

    def infer(self, s: Sizes, *operands: Any, **_: Any) -> Spec | list[Spec]:
        """The shape and dtype of each result, given a `Spec` for each tensor operand and a number for each size."""
        raise NotImplementedError

    def compute(self, k: Kernel, *arrays: Any, **_: Any) -> None:
        """The reference kernel. It gets the results, row-major and to be filled, and then the operands."""
        raise NotImplementedError

    def specs(self, s: Sizes, operands: Sequence[Any]) -> list[Spec]:
        specs = self.infer(s, *operands)
        return specs if isinstance(specs, list) else [specs]

    def run_specs(self, k: Kernel, *arguments: Any, **_: Any) -> list[Spec]:
        """The results' shapes for the arrays and sizes of one run."""
        count = self.tensor_count
        return self.specs(Sizes(), [*(Spec(x.shape, x.dtype) for x in arguments[:count]), *arguments[count:]])

    def static_operands(self) -> list[Any]:
        """What `infer` can be told of the operands before a run."""
        count = self.tensor_count
        return [Spec.of(tensor_type(v)) if i < count else static_size(v) for i, v in enumerate(self.operands)]

    def types(self) -> Sequence[Type]:
        return [spec.type() for spec in self.specs(Sizes(), self.static_operands())]

    def can_fail(self) -> bool:
        if self.CHECKS_DATA or self.SIZED_BY_DATA or not all(tensor_type(value).ranked for value in self.operands):
            return True
        s = Sizes[Size]()
        self.infer(s, *self.static_operands())
        return s.undecided

    def operations(self, out: Spec, *operands: Any, **_: Any) -> Size:
        """For a profile: the multiplications and additions of a product. `operands` are those that `infer` gets."""
        return 0

    def foldable(self, *operands: Any, **_: Any) -> bool:
        """Whether the op may be computed at compile time on these arrays: false where its precondition fails."""
        return True

    def precondition(self, b: Builder, *operands: Any, **_: Any) -> tuple[int, Value, str] | None:
        """An operand's number, what must hold for all its elements, and the message if it does not; or None."""
        return None


class ViewOp(TensorOp):
    """An op whose result shares the storage of its first operand."""

    NARROWS: ClassVar[bool] = False
    """Whether the result may cover only a part of the operand."""

    def view(self, k: Kernel, shape: Ints, x: Array, *sizes: Any, **_: Any) -> Array | None:
        """The result, of `shape`, on the storage of `x`. None if it has to be a copy of `x` in row-major order."""
        raise NotImplementedError

    def fill(self, xp: Any, out: Array, x: Array) -> None:
        """Makes that copy."""
        xp.copyto(out.reshape(x.shape), x)

    def restride(
        self, s: Sizes, x: Spec, strides: Sequence[Size], out: Spec, *sizes: Any, **_: Any
    ) -> tuple[Size, Sequence[Size]] | None:
        """The same view for generated code: its offset and its strides, in elements. None if they are not known."""
        raise NotImplementedError


class CompositeOp(TensorOp):
    """An op that is defined by other ops. It stays whole until compilation, so that it can have its own gradient."""

    def expand(self, b: Builder, *operands: Any, **_: Any) -> Value | Sequence[Value]:
        raise NotImplementedError


class LiteralOp(Op):
    """An op with no operands, whose result is there before a run starts."""

    res = result_def(AnyTensor)
    traits = traits_def(Pure())

    def number(self) -> Size:
        """The value as a size, or `UNKNOWN`."""
        return UNKNOWN


def static_size(value: SSAValue) -> Size:
    if type_of(value) != SIZE:
        raise VerifyError(f"a size or position must be a {SIZE}, found {value.type}")
    return value.owner.number() if isinstance(value.owner, LiteralOp) else UNKNOWN


def ops_of(block: Block) -> list[Op]:
    """A block's ops, in a list that stays as it is while the block changes."""
    ops, op = [], block.first_op
    while op is not None:  # `list(block.ops)` would go through them twice, with two calls for each
        ops.append(op)
        op = op.next_op
    return cast("list[Op]", ops)


def check_axis(axis: int, rank: int) -> int:
    if not 0 <= axis < rank:
        raise VerifyError(f"axis {axis} is out of range for rank {rank}")
    return axis


def check_axes(axes: Ints, rank: int) -> Ints:
    if list(axes) != sorted({check_axis(axis, rank) for axis in axes}):
        raise VerifyError(f"axes {list(axes)} must be in rising order, each once")
    return axes


_KIND_NAMES = {"b": "bool", "i": "integer", "u": "integer", "f": "floating-point", "c": "complex"}


def common_dtype(kinds: str, *specs: Spec) -> DType:
    """The one dtype of `specs`, which must be of one of NumPy's `kinds`."""
    dtype = specs[0].dtype
    for spec in specs:
        if spec.dtype != dtype:
            raise VerifyError(f"operands have dtypes {dtype} and {spec.dtype}; cast one of them")
    if kind_of(dtype) not in kinds:
        names = dict.fromkeys(_KIND_NAMES[kind] for kind in kinds.replace("c", "") or kinds)
        raise VerifyError(f"needs {' or '.join(names)} operands, found {dtype}")
    return dtype
