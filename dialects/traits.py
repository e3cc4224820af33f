"""The traits that xDSL does not have ready made."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import (
    ConditionallySpeculatable,
    EffectInstance,
    HasCanonicalizationPatternsTrait,
    MemoryEffect,
    MemoryEffectKind,
    OpTrait,
)
from xdsl.utils.exceptions import VerifyException

if TYPE_CHECKING:
    from xdsl.pattern_rewriter import RewritePattern


class SpeculatableUnlessItCanFail(ConditionallySpeculatable):
    """A shape that is checked in the run, or an index that may be out of range, keeps an op inside its branch."""

    @classmethod
    def is_speculatable(cls, op: Operation) -> bool:
        return not cast(Any, op).can_fail()


class FreshResult(MemoryEffect):
    """The op may be dropped, but never merged with its twin."""

    @classmethod
    def get_effects(cls, op: Operation) -> set[EffectInstance]:
        return {EffectInstance(MemoryEffectKind.ALLOC, op.results[0])}


class Simplifies(HasCanonicalizationPatternsTrait):
    """Offers folding, and the op's own `simplify`, to xDSL's `canonicalize`."""

    @classmethod
    def get_canonicalization_patterns(cls) -> tuple[RewritePattern, ...]:
        from pir.dialects.patterns import Simplify  # it builds ops, so it comes after all of them

        return (Simplify(),)


class DefinedBeforeUse(OpTrait):
    """Each value under the op is defined before its uses, in their region or one around it. xDSL does not check this."""

    def verify(self, op: Operation) -> None:
        if found := undefined_use(op):
            raise VerifyException(f"{found[0].name}: {found[1]}")


def undefined_use(op: Operation) -> tuple[Operation, str] | None:
    """The first op under `op` that breaks the rule of `DefinedBeforeUse`, and how."""
    visible: set[SSAValue] = set()

    def search(block: Block) -> tuple[Operation, str] | None:
        defined: list[SSAValue] = list(block.args)
        visible.update(defined)
        for user in block.ops:
            if not visible.issuperset(user.operands):
                index, value = next(item for item in enumerate(user.operands) if item[1] not in visible)
                home = value.owner if isinstance(value.owner, Block) else value.owner.parent
                early = home is not None and home.is_ancestor(user)
                problem = "before its definition" if early else "outside the region that defines it"
                return user, f"operand {index} is used {problem}"
            if user.regions and (found := under(user)):
                return found
            defined += user.results
            visible.update(user.results)
        visible.difference_update(defined)
        return None

    def under(owner: Operation) -> tuple[Operation, str] | None:
        return next(filter(None, (search(block) for region in owner.regions for block in region.blocks)), None)

    return under(op)
