"""Where each value dies: the one analysis behind releases, in-place updates and arenas.

A block owns its arguments and its ops' results. A use inside a region counts as a use by the If or While.

- An If hands the values that die at it to the branch taken, which releases at once those that it does not use.
- A While only borrows its captures, since the next trip needs them: they die when the loop has ended.
- A function owns its parameters, so a call hands it the arguments that die there.
- Constants and weights belong to the program, and never die.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Block, SSAValue

from pir.dialects.base import Op, ops_of
from pir.dialects.constant import is_literal
from pir.dialects.control import FunctionOp, IfOp, WhileOp, block_of, is_control


class Liveness:
    def __init__(self, root: Block) -> None:
        self.on_entry: dict[Block, list[SSAValue]] = {}
        """What a block owns and never uses."""
        self.after: dict[Op, list[SSAValue]] = {}
        """What is released when an op has run: what it used last, and its unused results."""
        self.moved: dict[Op, list[SSAValue]] = {}
        """The operands of a While that die as soon as its body has taken them over."""
        self.captures: dict[Block, list[SSAValue]] = {}
        self._find_captures(root)
        self._visit(root, [])

    def reads(self, op: Op) -> list[SSAValue]:
        """The values that `op` needs, each once, without the literals."""
        inner = [value for block in op.blocks for value in self.captures[block]] if is_control(op) else []
        return [value for value in dict.fromkeys([*op.operands, *inner]) if not is_literal(value)]

    def _find_captures(self, block: Block) -> None:
        outer: dict[SSAValue, None] = {}
        for op in ops_of(block):
            for inner in op.blocks if is_control(op) else ():
                self._find_captures(inner)
            outer.update((value, None) for value in self.reads(op) if block_of(value) is not block)
        self.captures[block] = list(outer)

    def _visit(self, block: Block, handed: Sequence[SSAValue]) -> None:
        needed = set(self.captures[block]).difference(handed)  # borrowed values outlive the block
        for op in reversed(ops_of(block)):
            dying = [value for value in self.reads(op) if value not in needed]
            unused = [value for value in op.results if value not in needed and not is_literal(value)]
            needed.update(dying)
            if isinstance(op, IfOp):
                for branch in op.blocks:
                    self._visit(branch, dying)
                dying = []
            elif isinstance(op, FunctionOp):
                self._visit(op.body, [])
            elif isinstance(op, WhileOp):
                self._visit(op.body, [])
                captured = set(self.captures[op.body])
                self.moved[op] = [value for value in dying if value not in captured]
                dying = [value for value in dying if value in captured]
            self.after[op] = [*dying, *unused]
        self.on_entry[block] = [value for value in (*handed, *block.args) if value not in needed]
