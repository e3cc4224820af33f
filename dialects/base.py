"""The base classes of ops. An op is one subclass, which holds all that is known about it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, cast, overload

from xdsl.ir import Block, Operation, OpResult, OpTraits, Region, SSAValue, SSAValues

from pir.dialects.kernel import Array, Kernel
from pir.dialects.sizes import UNKNOWN, Size, Sizes, Spec
from pir.dialects.types import SIZE, DType, Payload, Type, tensor_type
from pir.errors import NOWHERE, Place, VerifyError, suggestion

if TYPE_CHECKING:
    from pir.dialects.builder import Builder
    from pir.dialects.gradient import Gradients
    from pir.dialects.value import Value
    from pir.passes.autodiff.backward import Backward

T = TypeVar("T")
Ints = tuple[int, ...]
REQUIRED: Any = object()

OPS: dict[str, type[Op]] = {}
"""Every op by name. Declaring a class with a `name` enters it."""


class Setting(Generic[T]):
    """Declares a compile-time attribute of an op: an int, bool, float, str, dtype or tuple of ints."""

    def __init__(self, kind: type[T] | Any, default: T = REQUIRED) -> None:
        self.kind, self.default = kind, default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, op: None, owner: type) -> Self: ...
    @overload
    def __get__(self, op: Op, owner: type) -> T: ...
    def __get__(self, op: Op | None, owner: type) -> Any:
        if op is None:
            return self
        # Later reads find the value on the instance, and skip this call.
        value = op.__dict__[self.name] = cast(Payload[T], op.properties[self.name]).data
        return value

    def check(self, value: Any) -> Any:
        if self.kind is Ints:
            if isinstance(value, tuple | list) and all(type(n) is int for n in value):
                return tuple(value)
        elif self.kind is float and type(value) is int:
            return float(value)
        elif isinstance(value, self.kind) and (self.kind is not int or type(value) is int):
            return value
        wanted = "a list of integers" if self.kind is Ints else f"of kind {getattr(self.kind, '__name__', self.kind)}"
        raise VerifyError(f"attribute {self.name!r} must be {wanted}, not {value!r}")


class Op(Operation):
    """Any op of the dialect."""

    traits = OpTraits(lambda: ())
    SETTINGS: ClassVar[dict[str, Setting[Any]]] = {}
    OPERANDS: ClassVar[tuple[int, int | None]] = (1, 1)
    """The fewest and the most operands."""
    INTERNAL: ClassVar[bool] = False
    """Made by the compiler for itself: it is no part of the stable text format."""
    BARRIER: ClassVar[bool] = False
    """Passes must not merge it with its twin, fold it, or move it out of a loop."""
    FLAT: ClassVar[bool] = False
    """Its gradient is zero wherever it has one, as that of `floor` is."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.SETTINGS = cls.SETTINGS | {key: value for key, value in vars(cls).items() if isinstance(value, Setting)}
        if "name" in vars(cls):
            OPS[cls.name] = cls

    @classmethod
    def make(
        cls,
        operands: Sequence[SSAValue],
        settings: Mapping[str, Any] | None = None,
        at: Place = NOWHERE,
        blocks: Sequence[Block] = (),
    ) -> Self:
        """Creates the op, checks it, and infers its result types."""
        settings = settings or {}
        try:
            for key in settings.keys() - cls.SETTINGS.keys():
                raise VerifyError(f"there is no attribute {key!r}{suggestion(key, cls.SETTINGS)}")
            properties = {}
            for key, setting in cls.SETTINGS.items():
                if (value := settings.get(key, setting.default)) is REQUIRED:
                    raise VerifyError(f"attribute {key!r} is missing")
                properties[key] = Payload(setting.check(value))
        except VerifyError as error:
            raise VerifyError(f"{cls.name}: {error.message}", at) from None
        location = cast(Any, Payload(at))
        op = cls.create(operands=operands, properties=properties, location=location, regions=[*map(Region, blocks)])
        try:
            op.results = SSAValues(OpResult(type_, op, i) for i, type_ in enumerate(op.inferred_types()))
        except VerifyError:
            op.drop_all_references()
            raise
        return op

    @property
    def place(self) -> Place:
        return cast(Payload[Place], self.location).data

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
        fewest, most = self.OPERANDS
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

    def can_fail(self) -> bool:
        """Whether some run could stop here, other than for want of memory."""
        return True

    def simplify(self, b: Builder, *operands: Any, **_: Any) -> Value | None:
        """A simpler value that equals the result, built with `b`; or None. It gets each operand as a `Value`."""
        return None

    def vjp(self, b: Backward, *values: Any, **_: Any) -> Gradients:
        """The gradients of the operands. It gets the gradients of the results, the results, and the operands.

        It may use any of these, and build gradients that nobody wants: only what is read in the end is kept for it.
        """
        raise VerifyError(f"{self.name} has no gradient, but the loss depends on `wrt` through it", self.place)


class TensorOp(Op):
    """An op from tensors, followed by sizes, to tensors. Its results depend on nothing but its operands.

    A size operand is a `tensor<i64>`. `infer` and `compute` receive it as a number.
    """

    TENSORS: ClassVar[int | None] = None
    """How many operands are tensors, if some are sizes."""
    CHECKS_DATA: ClassVar[bool] = False
    """Whether the kernel can fail on the values of its operands, as an index out of range does."""
    SIZED_BY_DATA: ClassVar[bool] = False
    """Whether shapes need the operands' values. Such an op defines `types` and `run_specs`, and not `infer`."""
    REUSES: ClassVar[slice] = slice(0)
    """The operands whose memory the kernel may be given as `out`."""

    @property
    def tensor_count(self) -> int:
        return len(self.operands) if self.TENSORS is None else self.TENSORS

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
        tensors, sizes = self.operands[: self.tensor_count], self.operands[self.tensor_count :]
        return [*(Spec.of(tensor_type(value)) for value in tensors), *map(static_size, sizes)]

    def types(self) -> Sequence[Type]:
        return [spec.type() for spec in self.specs(Sizes(), self.static_operands())]

    def can_fail(self) -> bool:
        if self.CHECKS_DATA or self.SIZED_BY_DATA or not all(tensor_type(value).ranked for value in self.operands):
            return True
        s = Sizes()
        self.infer(s, *self.static_operands())
        return s.undecided

    def foldable(self, *operands: Any, **_: Any) -> bool:
        """Whether the op may be computed at compile time on these arrays: false where its precondition fails."""
        return True

    def precondition(self, b: Builder, *operands: Any, **_: Any) -> tuple[int, Value, str] | None:
        """An operand's number, what must hold for all its elements, and the message if it does not; or None."""
        return None


class ViewOp(TensorOp):
    """An op whose result shares the storage of its first operand."""

    TENSORS = 1
    NARROWS: ClassVar[bool] = False
    """Whether the result may cover only a part of the operand."""

    def view(self, k: Kernel, shape: Ints, x: Array, *sizes: Any, **_: Any) -> Array | None:
        """The result, of `shape`, on the storage of `x`. None if it has to be a copy of `x` in row-major order."""
        raise NotImplementedError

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

    OPERANDS = (0, 0)

    def can_fail(self) -> bool:
        return False

    def number(self) -> Size:
        """The value as a size, or `UNKNOWN`."""
        return UNKNOWN


def static_size(value: SSAValue) -> Size:
    if value.type != SIZE:
        raise VerifyError(f"a size or position must be a {SIZE}, found {value.type}")
    return value.owner.number() if isinstance(value.owner, LiteralOp) else UNKNOWN


def ops_of(block: Block) -> list[Op]:
    """A block's ops, in a list that stays as it is while the block changes."""
    return cast(list[Op], list(block.ops))


def check_axis(axis: int, rank: int) -> int:
    if not 0 <= axis < rank:
        raise VerifyError(f"axis {axis} is out of range for rank {rank}")
    return axis


def check_axes(axes: Ints, rank: int) -> Ints:
    if list(axes) != sorted({check_axis(axis, rank) for axis in axes}):
        raise VerifyError(f"axes {list(axes)} must be in rising order, each once")
    return axes


_KIND_NAMES = {"b": "bool", "i": "integer", "u": "integer", "f": "floating-point"}


def common_dtype(kinds: str, *specs: Spec) -> DType:
    """The one dtype of `specs`, which must be of one of NumPy's `kinds`."""
    dtype = specs[0].dtype
    for spec in specs:
        if spec.dtype != dtype:
            raise VerifyError(f"operands have dtypes {dtype} and {spec.dtype}; cast one of them")
    if dtype.kind not in kinds:
        raise VerifyError(f"needs {' or '.join(dict.fromkeys(_KIND_NAMES[k] for k in kinds))} operands, found {dtype}")
    return dtype
