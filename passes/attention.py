"""Finds attention that is spelled out, as exporters write it.

    %products = pir.matmul %q, %k_transposed
    %scores = pir.add (pir.mul %products, %scale), %mask
    %out = pir.matmul (pir.softmax %scores), %v
becomes
    %out = pir.attention %q, %k, %v, %scale, %zero, %end, %mask {guard = "none"}

The scale may be on the queries, the keys or the products. A softcap, masks by `add` or `select`, a guard against NaN,
and reshapes that merge or split the axes before the last two are all taken in. The softmax may be spelled out too, as
NumPy's users write it. `attention_chains.py` recognises these, and `repeated_heads.py` then takes the repeats out of
grouped heads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from xdsl.ir import Operation

from pir.base.dtypes import is_half
from pir.dialects.attention import AttentionOp
from pir.dialects.base import Op
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.constant import is_literal
from pir.dialects.control import walk
from pir.dialects.elementwise import CastOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.math import ExpOp
from pir.dialects.nn import SoftmaxOp
from pir.dialects.program import Module
from pir.dialects.shape import BroadcastOp, CheckOp, DimOp, ReshapeOp, TransposeOp, UnsqueezeOp
from pir.dialects.sizes import Size, is_, known
from pir.dialects.slicing import END
from pir.dialects.types import F32, I64, TensorType
from pir.errors import VerifyError
from pir.passes.analysis.extents import Extents
from pir.passes.analysis.symbolic import same_shape, same_size
from pir.passes.attention_chains import Chain, Mask, scaled
from pir.passes.attention_rows import unmerge_rows
from pir.passes.base import DevicePass
from pir.passes.dce import DCEPass, read_values
from pir.passes.optional_masks import lift_optional_masks
from pir.passes.repeated_heads import has_repeats, share_repeated_heads
from pir.passes.rewrite import base_of, forward

ABSORBING = -1e30
"""Adding a score to a number below this leaves it as it is, so a `select` of it can join an added mask."""
WIDEST_SCALE = 1e12
"""Scales that come to more, or to less than the inverse, keep the products in range, and must stay where they are."""
FEWEST_QUERIES = 16
"""Keys that are stored transposed suit only the kernel for many queries."""

Shape = Sequence[Size]


class FuseAttentionPass(DevicePass):
    """Turns attention that is spelled out into one op, if the device has a kernel for it."""

    name = "pir-fuse-attention"

    def run(self, module: Module) -> None:
        ops = list(walk(module.body))
        if any(isinstance(op, SoftmaxOp | ExpOp) for op in ops):
            lift_optional_masks(module)
            b = Builder(module, simplify=True)
            products = [op for op in ops if isinstance(op, MatMulOp) and Chain.of(b, op)]
            if products:
                _Fusion(b, module, self.has_kernel or (lambda op: True)).run(products)
        share_repeated_heads(module)


class _Factor(NamedTuple):
    """An operand of a product, as the matrices of `source`, in their order."""

    source: Value
    is_transposed: bool
    lead: Shape
    """The axes before the last two, as the product sees them."""
    joined: Shape
    """What those broadcast to."""


class _Fusion:
    def __init__(self, b: Builder, module: Module, has_kernel: Callable[[Op], bool]) -> None:
        self.b, self.module, self.has_kernel = b, module, has_kernel
        self.extents, self.read = Extents(module.op, nonempty=True), read_values(module)
        self.passed: list[Value] = []
        """What the new ops may have left without readers."""

    def run(self, products: Sequence[MatMulOp]) -> None:
        unmerged = []
        for product in products:
            chain = Chain.of(self.b, product)
            if not (chain and self.is_private(chain, product)):
                continue
            if new := unmerge_rows(self.b, self.extents, chain, product):
                self.passed += chain.values
                unmerged.append(new)
            elif not any(isinstance(x.op, TransposeOp) for x in chain.values):
                (out,) = [chain.quotient] if chain.quotient is not None else self.b.wrap(product.results)
                assert isinstance(out.op, Op)
                with self.b.ahead_of(out.op):
                    self.fuse(chain, product, out)
        self.extents.stop_measuring(self.b, [x.ssa for x in self.passed], read_values(self.module))
        DCEPass().run(self.module)
        if unmerged:
            _Fusion(self.b, self.module, self.has_kernel).run(unmerged)

    def shape(self, x: Value) -> Shape:
        return self.extents[x.ssa]

    def readers(self, x: Value) -> set[Operation]:
        users = {use.operation for use in x.ssa.uses if not isinstance(use.operation, DimOp)}
        return {op for op in users if op.regions or not op.results or not self.read.isdisjoint(op.results)}

    def is_private(self, chain: Chain, product: MatMulOp) -> bool:
        """Whether nothing else needs the scores, as a gradient or an output of the weights does."""
        inner = [*chain.values, *chain.tests]
        members = {product, *(x.op for x in (*inner, chain.quotient) if x is not None)}
        taken = {product.b, *(mask.value.ssa for mask in chain.masks)}
        return product.result in self.read and all(
            x.op is not None
            and x.op.parent is product.parent
            and x.ssa not in taken
            and self.readers(x) <= members
            and self.extents.is_derived(x.ssa)
            for x in inner
        )

    def regroups(self, old: Shape, new: Shape) -> bool:
        """Whether a reshape keeps the matrices whole."""
        return min(len(old), len(new)) >= 2 and same_shape(old[-2:], new[-2:])

    def lacks_query_axis(self, chain: Chain) -> bool:
        """Whether there is one query, whose axis only the products have, as in `einsum("hd,htd->ht", q, k)`."""
        values = chain.values
        if [i for i, x in enumerate(values) if isinstance(x.op, ReshapeOp)] != [0, len(values) - 2]:
            return False
        pairs = ((self.shape(values[i]), self.shape(values[j])) for i, j in ((0, 1), (-1, -2)))
        return all(without and same_shape(whole, [*without[:-1], 1, without[-1]]) for whole, without in pairs)

    def with_query_axis(self, mask: Value) -> Value:
        if mask.rank < 2:
            return mask
        shape, new = self.shape(mask), self.b.unsqueeze(mask, -2)
        self.extents.note(new.ssa, [*shape[:-1], 1, shape[-1]])
        return new

    def leads(self, values: Sequence[Value], out: Value) -> dict[object, Shape] | None:
        """For each value of the chain, the leading axes that its operands are to be broadcast to."""
        shape, steps = self.shape(values[-1]), values[::-1]
        if not any(isinstance(x.op, ReshapeOp) for x in steps):
            return dict.fromkeys([x.ssa for x in (*steps, out)], self.shape(out)[:-2])
        leads: dict[object, Shape] = {}
        for x in steps:
            if isinstance(x.op, ReshapeOp):  # one that keeps the count shows that no mask before it made more scores
                new = self.shape(x)
                if not (self.regroups(shape, new) and same_size(math.prod(shape), math.prod(new))):
                    return None
                shape = new
            elif x.rank != len(shape):
                return None
            leads[x.ssa] = shape[:-2]
        is_whole = same_shape(shape, self.shape(steps[-1])) and same_shape(shape[:-2], self.shape(out)[:-2])
        return leads | {out.ssa: shape[:-2]} if is_whole else None

    def factor(self, x: Value, joined: Shape, factors: list[tuple[Value, bool]] | None, narrow: bool = True) -> _Factor:
        """Looks through transposes and regroupings, through scales, which go to `factors`, and, if it may be `narrow`,
        through a cast from 16 bits."""
        lead, is_transposed = self.shape(x)[:-2], False
        while True:
            self.passed.append(x)
            if factors is not None and (found := scaled(x)) and len(self.readers(x)) == 1:
                x = found[0]
                factors.append(found[1:])
            elif isinstance(x.op, TransposeOp) and x.op.perm == (*range(x.rank - 2), x.rank - 1, x.rank - 2):
                x, is_transposed = x.source(0), not is_transposed
            elif isinstance(x.op, BroadcastOp) and same_shape(self.shape(x.source(0)), self.shape(x)):
                x = x.source(0)
            elif narrow and isinstance(x.op, CastOp) and x.dtype == F32 and is_half(x.source(0).dtype):
                x = x.source(0)
            elif isinstance(x.op, ReshapeOp) and x.source(0).ranked:
                if not (self.regroups(self.shape(x.source(0)), self.shape(x)) and self.extents.is_derived(x.ssa)):
                    break
                x = x.source(0)
            else:
                break
        return _Factor(x, is_transposed, lead, joined)

    def fuse(self, chain: Chain, product: MatMulOp, out: Value) -> None:
        b, first, (values,) = self.b, chain.values[-1], self.b.wrap([product.b])
        queries, keys = self.shape(chain.values[0])[-2:]
        if self.lacks_query_axis(chain):
            masks = [mask._replace(value=self.with_query_axis(mask.value)) for mask in chain.masks]
            leads = self.leads([*chain.values[1:-2], first], out)
        else:
            masks, leads = chain.masks, self.leads(chain.values, out)
        if leads is None or not _can_join(chain.masks):
            return
        if not all(self.can_skip(x, chain) for x in chain.values if isinstance(x.op, BroadcastOp)):
            return
        q, k = (self.factor(first.source(i), leads[first.ssa], chain.factors, i == 1) for i in range(2))
        v = self.factor(values, leads[out.ssa], None)
        stored = k.source.source(0) if isinstance(k.source.op, UnsqueezeOp) else k.source
        is_stored_transposed = not (k.is_transposed or isinstance(stored.op, TransposeOp))
        if is_stored_transposed and not (known(queries) and queries >= FEWEST_QUERIES):
            return
        if any(is_literal(base_of(x.source.ssa)) for x in (k, v)):
            return  # a product packs its weights
        lead = self.batch_and_heads(q, first.source(1))
        try:
            k, v, lead, shared = self.grouped(k._replace(is_transposed=not k.is_transposed), v, lead)
            operands = [self.laid_out(q, lead, queries), self.laid_out(k, shared, keys), self.laid_out(v, shared)]
            if operands[1].dtype != operands[2].dtype or operands[0].dtype != out.dtype:
                operands = [x.astype(out.dtype) for x in operands]
            scale = b.constant(1, out.dtype)
            for factor, divides in chain.factors:
                number = factor.reshape(()).astype(out.dtype)
                scale = scale / number if divides else scale * number
            if scale.const is not None and not 1 / WIDEST_SCALE < abs(scale.const.item()) < WIDEST_SCALE:
                return
            mask, fill = self.one_mask(masks, leads, lead)
            operands += [scale, b.constant(0, I64), b.constant(END, I64), *mask]
            settings = {"softcap": chain.softcap, "guard": chain.guard, "fill": fill}
            if len(chain.masks) > 1 and any(x.fill is not None for x in chain.masks):
                settings["cutoff"] = ABSORBING  # a `select` hides a NaN too
            (result,) = b.insert(op := AttentionOp.make([x.ssa for x in operands], settings, product.place))
        except VerifyError:
            return  # the shapes are proved not to fit: leave the ops to say so, if they ever run
        if self.has_kernel(op):
            self.passed += chain.values + chain.tests
            for check in chain.checks:
                result = b.emit(CheckOp, result, *b.wrap(check.operands[1:]), **check.settings)
            self.stand_in(result, [*lead, queries, self.shape(out)[-1]], out)

    def can_skip(self, broadcast: Value, chain: Chain) -> bool:
        """Whether it changes nothing, or gives masked scores a shape that the op's mask must then fit."""
        source = broadcast.source(0)
        if same_shape(self.shape(source), self.shape(broadcast)):
            return True
        is_masked = any(mask.at.ssa is source.ssa for mask in chain.masks)
        return is_masked and same_shape(self.shape(broadcast), self.shape(chain.values[0]))

    def stand_in(self, result: Value, shape: Shape, out: Value) -> None:
        readers = [*self.readers(out)]
        if (
            len(readers) == 1
            and isinstance(readers[0], ReshapeOp)
            and same_shape(self.extents[readers[0].result], shape)
        ):
            self.passed.append(out)  # the heads are split again, as they already are
            (out,) = self.b.wrap(readers[0].results)
        result = self.b.narrowed(self.reshaped(result, shape, self.shape(out)), out.type)
        self.extents.note(result.ssa, self.shape(out))
        self.read.add(result.ssa)
        forward(out.ssa, result.ssa)

    def batch_and_heads(self, q: _Factor, k: Value) -> Shape:
        """Heads that were merged with the batch are split again, since merging them takes a copy."""
        lead = q.joined
        if len(lead) == 1 and q.source.rank == 4 and same_shape(q.lead, lead):
            return self.shape(q.source)[:2]
        if len(lead) > 1 or (lead and k.rank == 3 and has_repeats(self.b, self.extents, k, 0)):
            return [math.prod(lead[:-1]), lead[-1]]
        return [math.prod(lead), 1]

    def grouped(self, k: _Factor, v: _Factor, lead: Shape) -> tuple[_Factor, _Factor, Shape, Shape]:
        """The keys and values, only once if they broadcast over the heads; the batch and heads; the batch and groups."""
        if all(len(x.joined) > 1 and same_size(x.joined[-1], lead[1]) and is_([1, *x.lead][-1], 1) for x in (k, v)):
            k, v = (x._replace(joined=[*x.joined[:-1], 1]) for x in (k, v))
            if len(k.joined) > 2 and same_shape(k.joined, v.joined):  # [batch, groups, heads of a group]
                batch, groups = math.prod(k.joined[:-2]), k.joined[-2]
                return k, v, [batch, groups * lead[1]], [batch, groups]
            return k, v, lead, [lead[0], 1]
        return k, v, lead, lead

    def sizes(self, shape: Shape) -> list[Size]:
        return [self.extents.build(self.b, size) for size in shape]

    def reshaped(self, x: Value, old: Shape, new: Shape) -> Value:
        return x if same_shape(old, new) else self.b.reshape(x, self.sizes(new))

    def broadcast(self, x: Value, old: Shape, new: Shape) -> Value:
        return x if same_shape(old, new) else self.b.broadcast_to(x, self.sizes(new))

    def laid_out(self, x: _Factor, lead: Shape, rows: Size | None = None) -> Value:
        """With the two leading axes `lead`. A mask may have stretched its rows to `rows`."""
        source, shape = x.source, list(self.shape(x.source))
        if x.is_transposed:
            source, shape = source.mT, [*shape[:-2], shape[-1], shape[-2]]
        matrix, stretched = shape[-2:], [shape[-2] if rows is None else rows, shape[-1]]
        if not same_shape(seen := [*x.lead, *matrix], whole := [*x.joined, *stretched]):
            source, shape = self.broadcast(self.reshaped(source, shape, seen), seen, whole), whole
        source = self.reshaped(source, shape, shape := [*lead, *stretched])
        # A kernel is much the better for knowing the number and the size of the heads.
        sizes = [size if known(size) else own for size, own in zip(shape, source.shape, strict=True)]
        return self.b.narrowed(source, TensorType(source.dtype, sizes))

    def one_mask(self, masks: Sequence[Mask], leads: dict[object, Shape], lead: Shape) -> tuple[list[Value], float]:
        """The op's mask, if it has one, and its fill."""
        b, total = self.b, None
        for mask in reversed(masks):
            x, shape, joined = mask.value, self.shape(mask.value), leads[mask.at.ssa]
            if mask.is_subtracted:
                x = -x
                self.extents.note(x.ssa, shape)
            if all(is_(size, 1) for size in shape[:-2]) and x.rank > 4:
                x = b.squeeze(x, range(x.rank - 2))
            elif not (len(joined) == 2 and same_shape(joined, lead)) and not all(is_(size, 1) for size in shape[:-2]):
                x = self.laid_out(_Factor(x, False, shape[:-2], joined), lead)
            if mask.fill is None:
                total = x if total is None else total + x
            elif len(masks) == 1:
                return [~x if mask.hides else x], mask.fill
            else:
                scores = b.constant(0, mask.at.dtype) if total is None else total
                total = b.where(x, mask.fill, scores) if mask.hides else b.where(x, scores, mask.fill)
        return [] if total is None else [total], -math.inf


def _can_join(masks: Sequence[Mask]) -> bool:
    return len(masks) < 2 or all(mask.fill is None or mask.fill < ABSORBING for mask in masks)
