"""The part of the builder that places ops: constants, regions, source places, and simplifying on the way."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeGuard, cast

import numpy as np
from xdsl.ir import Block, SSAValue

from pir.base.items import flattened, nester
from pir.dialects.base import CompositeOp, Ints, Op, TensorOp
from pir.dialects.building.encoded import EncodedValue
from pir.dialects.building.value import Axes, Value
from pir.dialects.calls import CallOp
from pir.dialects.constant import ANONYMOUS_PREFIX, ConstantOp, WeightOp, constant_of
from pir.dialects.control import FunctionOp, IfOp, ProgramOp, ReturnOp, WhileOp, YieldOp, has_effects, is_control
from pir.dialects.effects import AssignOp, CurrentOp, SendOp
from pir.dialects.evaluate import evaluate
from pir.dialects.linking import gather_functions, simplify_calls
from pir.dialects.names import set_hint as set_hint
from pir.dialects.program import Module
from pir.dialects.shape import RefineOp
from pir.dialects.state import gather_assigns
from pir.dialects.types import DTYPE_NAMES, I64, TensorType, Type, accepts, as_dtype, join, tensor_type, type_of
from pir.dialects.verify import check_count, check_depth, verify
from pir.errors import NOWHERE, PirError, Place, VerifyError
from pir.weights.encoded import EncodedArray
from pir.weights.held import Held, HeldWeights, WeightView
from pir.weights.mapped import is_mapped, place_in_owner
from pir.weights.paging import check_file

if TYPE_CHECKING:
    from pir.dialects.building.builder import Builder

INLINE_ELEMENTS = 64
"""A larger constant is kept as a weight, out of the program's text."""


class Graph:
    """Appends ops to a block. With `simplify`, each op is first folded or simplified if it can be."""

    def __init__(self, module: Module | None = None, simplify: bool = False) -> None:
        self.root = Block() if module is None else module.body
        self.weights = HeldWeights() if module is None else module.weights
        self.simplify = simplify
        self.block = self.root
        self.before: Op | None = None
        self._place = NOWHERE
        self._inputs: list[tuple[str, tuple[str, ...]]] = []
        self._constants: dict[tuple[TensorType, bytes], ConstantOp] = {}
        self._anonymous: dict[str, WeightOp] = {}
        self._fixed: dict[Hashable, tuple[np.ndarray, Value]] = {}
        self._function_keys: set[str] = set()
        self.kept_functions: dict[Hashable, FunctionOp] | None = {}
        """Those that any later call may use, by what they compute. None while calls are to be inlined."""
        self._count = 0
        self._has_state = False
        self.scopes = [self.root]
        """The blocks that are being built, from the outermost in."""

    # Where ops go, and where they come from

    @property
    def place(self) -> Place:
        return self._place

    @contextmanager
    def located(self, place: Place) -> Iterator[None]:
        """Stamps `place` on the ops made, and on the errors raised, inside."""
        outer, self._place = self._place, place
        try:
            yield
        except PirError as error:
            raise error.at(place) from None
        finally:
            self._place = outer

    @contextmanager
    def inside(self, block: Block, before: Op | None = None) -> Iterator[None]:
        outer = self.block, self.before
        self.block, self.before = block, before
        self.scopes.append(block)
        try:
            check_depth(len(self.scopes) - 1 - (before is not None), self.place)
            yield
        finally:
            self.scopes.pop()
            self.block, self.before = outer

    @contextmanager
    def ahead_of(self, op: Op) -> Iterator[None]:
        """Puts new ops just before `op`, with its place."""
        assert op.parent is not None
        with self.located(op.place), self.inside(op.parent, op):
            yield

    def error(self, message: str) -> VerifyError:
        return VerifyError(message, self.place)

    def insert(self, op: Op) -> list[Value]:
        self._count += 1
        check_count(self._count, op.place)
        if self.before is None:
            self.block.add_op(op)
        else:
            self.block.insert_op_before(op, self.before)
        return self.wrap(op.results)

    def wrap(self, values: Sequence[SSAValue]) -> list[Value]:
        return [Value(cast("Builder", self), value) for value in values]

    # Ops

    def emit_all(self, cls: type[Op], *operands: Any, **settings: Any) -> list[Value]:
        """Adds an op. An operand that is not a `Value` becomes a constant."""
        op = cls.make([self.value(x).ssa for x in operands], settings, self.place)
        if self.simplify and (results := self.simplified(op)) is not None:
            op.drop_all_references()
            return results
        return self.insert(op)

    def emit(self, cls: type[Op], *operands: Any, **settings: Any) -> Value:
        (result,) = self.emit_all(cls, *operands, **settings)
        return result

    def simplified(self, op: Op) -> list[Value] | None:
        """Values that can stand for the results of `op`: small constants, or what the op's own rule gives."""
        if (folded := self.folded(op, [constant_of(v) for v in op.operands], INLINE_ELEMENTS)) is not None:
            return [self.constant(array) for array in folded]
        simpler = op.simplify(cast("Builder", self), *self.wrap(op.operands))
        return None if simpler is None else [self.narrowed(simpler, type_of(op.result))]

    def folded(self, op: Op, operands: Sequence[np.ndarray | None], limit: int) -> list[np.ndarray] | None:
        """The results of `op`, if all operands are known and each result has at most `limit` elements."""
        arrays = [x for x in operands if x is not None]
        if not may_fold(op, limit) or len(arrays) < len(operands) or not op.foldable(*arrays):
            return None
        try:
            return evaluate(op, arrays)
        except PirError:
            return None  # the op may sit in a branch that never runs

    def narrowed(self, x: Value, type_: Type) -> Value:
        """`x` as a value of `type_`, checked in the run if its own type does not prove that."""
        return x if accepts(type_, x.type) else self.emit(RefineOp, x, type=type_)

    # Constants

    def value(self, x: Any, dtype: Any = None) -> Value:
        return x if isinstance(x, Value) else self.constant(x, dtype)

    def constant(self, value: Any, dtype: Any = None) -> Value:
        """A constant tensor. Python's numbers become int64, float64 and bool unless `dtype` says otherwise."""
        if isinstance(value, EncodedArray):
            weights = EncodedValue.of(cast("Builder", self), value).decoded()
            return weights if dtype is None else weights.astype(dtype)
        if type(value) is np.ndarray and dtype is None and value.size > INLINE_ELEMENTS and is_mapped(value):
            return self.fixed(value)
        array = self.as_array(value, dtype)
        if array.size > INLINE_ELEMENTS:
            return self.anonymous_weight(array)
        identity = TensorType(array.dtype, array.shape), array.tobytes()
        op = self._constants.get(identity)
        if op is None or op.parent is None:
            settings = {"type": identity[0], "data": identity[1]}
            op = self._constants[identity] = self._hoisted(ConstantOp.make([], settings, self.place))
        return self.wrap(op.results)[0]

    def fixed(self, array: np.ndarray) -> Value:
        """A constant of an array that never changes. It is not copied, and is one weight however often it is used."""
        if array.size <= INLINE_ELEMENTS:
            return self.constant(array)
        place = place_in_owner(array)
        if place not in self._fixed:
            view = Graph.as_array(self, array, None).view()  # so that the program does not keep the caller's object
            self._fixed[place] = view, self.anonymous_weight(view)
        return self._fixed[place][1]

    def weight(self, name: str, value: Any) -> Value:
        """A named tensor, stored beside the program. The array is kept, not copied."""
        entry, entries = value if isinstance(value, WeightView) else self.as_array(value, None), self.weights.entries
        if (holder := self._anonymous.pop(name, None)) is not None and name in entries:  # it gives up its key
            holder.key = self._free_key()
            self._anonymous[holder.key], entries[holder.key] = holder, entries.pop(name)
        if entries.setdefault(name, entry) is not entry:  # a loop body that is built twice names its weights twice
            old, new = self.weights[name], entry.array() if isinstance(entry, WeightView) else entry
            if not (old.dtype == new.dtype and np.array_equal(old, new, equal_nan=True)):
                raise self.error(f"there is already another weight named {name!r}")
        return self._weight_op(name, anonymous=False)

    def anonymous_weight(self, entry: Held) -> Value:
        self.weights.entries[key := self._free_key()] = entry
        x = self._weight_op(key, anonymous=True)
        self._anonymous[key] = cast(WeightOp, x.op)
        return x

    def held_as_weight(self, array: np.ndarray) -> dict[str, Any]:
        """Adds an anonymous weight, and gives the settings of an op for it."""
        self.weights[key := self._free_key()] = array
        return {"type": TensorType(array.dtype, array.shape), "key": key, "anonymous": True}

    def _free_key(self) -> str:
        number = len(self.weights)
        while (key := f"{ANONYMOUS_PREFIX}{number}") in self.weights:
            number += 1
        return key

    def _weight_op(self, key: str, anonymous: bool) -> Value:
        array = self.weights.entries[key]
        settings = {"type": TensorType(array.dtype, array.shape), "key": key, "anonymous": anonymous}
        return self.wrap(self._hoisted(WeightOp.make([], settings, self.place)).results)[0]

    def as_array(self, value: Any, dtype: Any) -> np.ndarray:
        if isinstance(value, np.ndarray):
            check_file(value)
        try:
            with np.errstate(all="ignore"):
                array = np.asarray(value, None if dtype is None else as_dtype(dtype))
            return array.astype(as_dtype(array.dtype), copy=False)
        except VerifyError as error:
            raise self.error(f"cannot make a tensor of this {type(value).__name__}: {error.message}") from None
        except (TypeError, ValueError, OverflowError) as error:
            raise self.error(f"cannot make a tensor of this {type(value).__name__}: {error}") from None

    def known(self, x: Value) -> np.ndarray | None:
        """The elements of a constant, or of a weight that is not trainable."""
        return self.weights.get(x.op.key) if isinstance(x.op, WeightOp) and not x.op.trainable else x.const

    def _hoisted(self, op: Any) -> Any:
        """Puts `op` first in the program, where every region can see it."""
        if self.root.first_op is None:
            self.root.add_op(op)
        else:
            self.root.insert_op_before(op, self.root.first_op)
        return op

    # Effects

    def send(self, item: Any, reply: Any = None) -> Any:
        """Hands `item` to the caller of `stream`, as Python's `yield` does: a tensor, or tuples, lists and dicts of them.

        `reply` is an example of what the caller may send back, for its nesting, dtypes and ranks. With one, this gives
        whether a reply was sent, and the reply. Where none was, its numbers are 0 and its arrays are empty.
        """
        with self.located(self.place):
            tensors, form = flattened(item)
            if reply is None:
                self.emit_all(SendOp, *tensors, form=form)
                return None
            leaves, nesting = flattened(reply)
            if not leaves:
                raise VerifyError("an example of a reply needs at least one number or array")
            examples = [leaf if isinstance(leaf, Value) else self.as_array(leaf, None) for leaf in leaves]
            dtypes, ranks = tuple(DTYPE_NAMES[x.dtype] for x in examples), tuple(x.ndim for x in examples)
            is_sent, *values = self.emit_all(SendOp, *tensors, form=form, reply=nesting, dtypes=dtypes, ranks=ranks)
            return is_sent, nester(nesting, len(values))(values)

    def state(self, name: str, value: Any) -> Value:
        """A weight that is meant to be assigned, and so is never folded. It is the value with which the run starts."""
        self._named_weight(weight := self.weight(name, value)).trainable = True
        return weight

    def assign(self, weight: Value, x: Any) -> None:
        """Gives a weight a new value, which `current` reads from here on, and which it keeps if the run succeeds."""
        op = self._named_weight(weight)
        x = self.value(x, np.result_type(weight.dtype, x) if type(x) in (bool, int, float) else None)
        if not isinstance(x.type, TensorType) or x.dtype != weight.dtype:
            raise self.error(f"the weight is a {op.type}, but is given a {x.type}; cast it")
        sizes = zip(x.shape, weight.shape, strict=False) if x.ranked else ()
        if (x.ranked and x.rank != weight.rank) or any(size not in (None, wanted) for size, wanted in sizes):
            raise self.error(f"the weight is a {op.type}, but is given a {x.type}; its shape cannot change")
        op.trainable = self._has_state = True
        self.emit_all(AssignOp, weight, self.narrowed(x, op.type))

    def current(self, weight: Value) -> Value:
        """What the run has last assigned to a weight; until then, the weight."""
        self._named_weight(weight)
        self._has_state = True
        return self.emit(CurrentOp, weight)

    def _named_weight(self, weight: Any) -> WeightOp:
        op = self.value(weight).op if isinstance(weight, Value) else None
        if not isinstance(op, WeightOp) or op.anonymous:
            raise self.error("expected a weight, as Builder.state gives it, and not a value that is computed from one")
        return op

    # Arguments

    def size_value(self, size: Any) -> Value:
        """An int, or an integer value of one element, as a `tensor<i64>`."""
        if not isinstance(size, Value):
            return self.constant(self.integer(size), I64)
        if size.dtype.kind not in "iu":
            raise self.error(f"a size or position must be an integer, found {size.type}")
        return self.signed(size.reshape(()) if size.rank else size)

    def signed(self, x: Value) -> Value:
        """Indices or sizes as int64. One that is too large for that becomes the largest, and never a negative one."""
        return (cast("Builder", self).minimum(x, 2**63 - 1) if x.dtype == np.uint64 else x).astype(I64)

    def integer(self, number: Any) -> int:
        try:
            return operator.index(number)
        except TypeError:
            advice = "; Builder.dim gives a size that is not static" if number is None else ""
            raise self.error(f"expected an integer, found {number!r}{advice}") from None

    def axis(self, axis: int, rank: int) -> int:
        if not -rank <= self.integer(axis) < rank:
            raise self.error(f"axis {axis} is out of range for rank {rank}")
        return int(axis) % rank

    def axes(self, axes: Axes, rank: int) -> Ints:
        """Axes in rising order, from an int, a sequence, or None for all."""
        listed = range(rank) if axes is None else axes if isinstance(axes, Sequence | np.ndarray) else [axes]
        return tuple(sorted(self.axis(axis, rank) for axis in listed))

    # Regions

    def region(self, types: Sequence[Type], build: Callable[..., Sequence[Any]]) -> Block:
        """A block with arguments of `types`, that yields what `build` gives for them."""
        block = Block(arg_types=[type_.attribute for type_ in types])
        try:
            with self.inside(block):
                self.emit_all(YieldOp, *build(*self.wrap(block.args)))
        except BaseException:
            block.drop_all_references()
            raise
        return block

    def branch(
        self, condition: Value, then: Callable[[], Sequence[Any]], otherwise: Callable[[], Sequence[Any]]
    ) -> list[Value]:
        """Adds an If. When simplifying, a constant condition builds only the branch that it takes."""
        if self.simplify and condition.const is not None and condition.const.size == 1:
            return [self.value(x) for x in (then if condition.const.item() else otherwise)()]
        blocks = [self.region([], then), self.region([], otherwise)]
        return self.insert(IfOp.make([condition.ssa], at=self.place, blocks=blocks))

    def loop(
        self, condition: Value, initial: Sequence[Value], body: Callable[..., Sequence[Any]], types: Sequence[Type] = ()
    ) -> list[Value]:
        """Adds a While. `body` takes the loop values, and gives the next condition and the next values.

        The loop values start with `types`, by default those of `initial`. If the body yields other shapes, the
        types are widened and the body is built again.
        """
        types = list(types) or [x.type for x in initial]
        while True:  # each round makes a size or a rank dynamic, or is the last
            block = self.region(types, body)
            yielded = self.wrap(cast(Op, block.last_op).operands[1:])
            wider = [join(t, x.type) or t for t, x in zip(types, yielded, strict=False)]
            if wider == types or len(yielded) != len(types):
                return self.insert(WhileOp.make([x.ssa for x in (condition, *initial)], at=self.place, blocks=[block]))
            block.drop_all_references()
            types = wider

    # Functions

    def function_key(self, name: str) -> str:
        """A key like `name` that no function has yet."""
        key, number = name, 0
        while key in self._function_keys:
            number += 1
            key = f"{name}_{number}"
        self._function_keys.add(key)
        return key

    @contextmanager
    def inlining(self) -> Iterator[None]:
        """For a region that is to be taken out, and so can call no function from outside it."""
        outer, self.kept_functions = self.kept_functions, None
        try:
            yield
        finally:
            self.kept_functions = outer

    def call(self, key: str, arguments: Sequence[Value], types: Sequence[Type]) -> list[Value]:
        """Adds a call of the function `key`, which may be defined later, and gives results of `types`."""
        return self.insert(CallOp.make([x.ssa for x in arguments], {"callee": key}, self.place, types=types))

    # The program

    def add_input(self, name: str, type_: Type, dims: Sequence[str] = ()) -> Value:
        if any(name == other for other, _ in self._inputs):
            raise self.error(f"there is already an input named {name!r}")
        self._inputs.append((name, tuple(dims) if any(dims) else ()))
        argument = self.root.insert_arg(type_.attribute, len(self.root.args))
        set_hint(argument, name)
        return self.wrap([argument])[0]

    def finish(self, outputs: Sequence[tuple[str, Any]]) -> Module:
        """Ends the program with these outputs, drops the ops and weights that nothing uses, and verifies it."""
        self.emit_all(ReturnOp, *(x for _, x in outputs), names=tuple(name for name, _ in outputs))
        if self._has_state:
            gather_assigns(self.root)
        settings = {"names": tuple(name for name, _ in self._inputs), "dims": tuple(dims for _, dims in self._inputs)}
        op = ProgramOp.make([], settings, self.place, [self.root])
        if self._function_keys:
            gather_functions(self.root)
        verify(op, fresh=True)
        sweep(self.root)
        if self._function_keys:
            simplify_calls(self.root)
            sweep(self.root)
        used = {item.key for item in op.walk() if isinstance(item, WeightOp)}
        return Module(op, self.weights.only(used))


def may_fold(op: Op, limit: int) -> TypeGuard[TensorOp]:
    """What can be told without the elements of its operands."""
    if not isinstance(op, TensorOp) or isinstance(op, CompositeOp) or op.INTERNAL:
        return False
    return all((size := tensor_type(result).size) is not None and size <= limit for result in op.results)


def sweep(block: Block) -> None:
    """Erases the ops that have no effect, and whose results nothing uses. Functions and named weights stay."""
    op = cast(Op, block.last_op).prev_op
    while op is not None:
        previous = op.prev_op
        named = isinstance(op, FunctionOp) or (isinstance(op, WeightOp) and not op.anonymous)
        if not named and not any(result.uses for result in op.results) and not has_effects(cast(Op, op)):
            block.erase_op(op)
        elif is_control(op):
            for region in op.regions:
                sweep(region.block)
        op = previous
