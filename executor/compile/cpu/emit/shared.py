"""What the native functions of one program have in common."""

from __future__ import annotations

from collections.abc import Collection, Hashable

from xdsl.ir import SSAValue

from pir.dialects.program import Module
from pir.dialects.types import ArrayType, DType, type_of
from pir.executor.abi import descriptor_words
from pir.executor.artifact import ErrorSite, InFrame, Literal, SendSite
from pir.executor.compile.cpu.emit.tensor import Order
from pir.executor.compile.cpu.llvm.code import Unit
from pir.executor.compile.literals import Literals
from pir.executor.compile.slots import Slots
from pir.passes.analysis.symbolic import Shapes


class Shared:
    """The inputs that are `lent` may be written, if the run finds that they have a count of 1."""

    def __init__(
        self, module: Module, literals: Literals, slots: Slots, poison: bool, lent: Collection[SSAValue]
    ) -> None:
        self.shapes, self.literals, self.slots, self.poison = Shapes(module.op), literals, slots, poison
        self.borrowed_inputs = set(module.body.args).difference(lent)
        self.returned: set[SSAValue] = set()
        """The values that may become outputs. They are made row-major, which the caller gets without a copy."""
        self.strided: set[SSAValue] = set()
        """The values that may lie in a caller's array, with any strides."""
        self.kernels: dict[str, Unit] = {}
        self.kernel_names: dict[Hashable, str] = {}
        self.routines: dict[str, str] = {}
        """The LLVM IR for each kind of product, by name. It is the same in every program."""
        self.sites: dict[ErrorSite, int] = {}
        """The number of each, from 1."""
        self.sends: list[SendSite] = []
        self.table: dict[Literal, int] = {}
        """The number of each array that the code may read."""
        self.read_literals: set[int] = set()
        """The numbers of those that it does read. A weight that it reads only in packed form is not among them."""
        self.orders: dict[SSAValue, Order | None] = {}
        """How the values that enter native functions are laid out, where that is known."""
        self.parallel = False
        self.blas_functions: set[str] = set()
        self.frame_words = 1
        """The first word stays free, so that 0 is no place in the frame."""
        self._in_frame: dict[SSAValue, InFrame] = {}

    def site_number(self, site: ErrorSite) -> int:
        return self.sites.setdefault(site, len(self.sites) + 1)

    def reserve(self, words: int) -> int:
        """Makes room in the frame, and gives where."""
        self.frame_words += words
        return self.frame_words - words

    def new_descriptor(self, dtype: DType, rank: int | None) -> InFrame:
        return InFrame(self.reserve(descriptor_words(rank)), dtype, rank)

    def in_frame(self, value: SSAValue) -> InFrame:
        """Where one function leaves a value, and the next finds it."""
        if value not in self._in_frame:
            self._in_frame[value] = self.new_descriptor(*dtype_and_rank(value))
        return self._in_frame[value]


def dtype_and_rank(value: SSAValue) -> tuple[DType, int | None]:
    type_ = type_of(value)
    return type_.dtype, None if isinstance(type_, ArrayType) else len(type_.shape)
