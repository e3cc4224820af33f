"""The instruction list: a program in the order that it runs, with the point where each value is released."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from xdsl.ir import SSAValue

from pir.dialects.base import Op
from pir.dialects.control import FunctionOp
from pir.dialects.names import Names

Values = Sequence[SSAValue]


@dataclass(eq=False)
class Instruction:
    op: Op
    inputs: Values
    outputs: Values
    releases: Values
    """The values that are let go when the instruction has run."""

    @property
    def regions(self) -> Sequence[InstructionList]:
        return ()


@dataclass(eq=False)
class InstructionList:
    on_entry: Values
    """The values that are let go before the first instruction."""
    instructions: list[Instruction]

    def walk(self) -> Iterator[Instruction]:
        for instruction in self.instructions:
            yield instruction
            for region in instruction.regions:
                yield from region.walk()


@dataclass(eq=False)
class OpInstruction(Instruction):
    """Runs one op that is not control flow."""

    reuses: Sequence[Values] = ()
    """For each output, the inputs whose memory it takes if the run finds one with no other owner and the same shape."""
    grows: bool = False
    """Whether a concat appends to its first input where that has room, and otherwise leaves room for the next."""
    overwrites: bool = False
    """Whether it updates a weight where that lies, after telling the journal."""


@dataclass(eq=False)
class CallInstruction(OpInstruction):
    """Runs a function, which takes over the inputs that are among its `releases`."""

    function: FunctionPlan = field(kw_only=True)


@dataclass(eq=False)
class YieldInstruction(Instruction):
    """Copies the handles of its inputs to its outputs: the parent's results, or the next trip's arguments.

    It reads and retains all inputs, then releases, and only then writes. So swaps, a value yielded twice and a
    yielded capture need no special case, and no bytes move.
    """


@dataclass(eq=False)
class SendInstruction(Instruction):
    """Hands copies of its inputs to the caller, and waits there. Its outputs are those of the reply, if it takes one."""

    form: str
    reply_form: str


@dataclass(eq=False)
class IfInstruction(Instruction):
    branches: Sequence[InstructionList] = field(kw_only=True)

    @property
    def regions(self) -> Sequence[InstructionList]:
        return self.branches


@dataclass(eq=False)
class WhileInstruction(Instruction):
    """`enter` and the body's Yield both write the condition and the loop values. The condition is released when read."""

    enter: YieldInstruction = field(kw_only=True)
    body: InstructionList = field(kw_only=True)

    @property
    def condition(self) -> SSAValue:
        return self.enter.outputs[0]

    @property
    def carried(self) -> Values:
        """The loop values. When the loop ends, their handles move to the outputs."""
        return self.enter.outputs[1:]

    @property
    def regions(self) -> Sequence[InstructionList]:
        return (self.body,)


@dataclass(eq=False)
class NativeInstruction(Instruction):
    """Instructions that run as one compiled function. Its inputs and outputs are the values that cross its edge."""

    code: InstructionList = field(kw_only=True)

    @property
    def regions(self) -> Sequence[InstructionList]:
        return (self.code,)


@dataclass(eq=False)
class FunctionPlan:
    """A function. It owns its parameters, and its last instruction yields to its results."""

    op: FunctionOp
    symbol: str
    """The name of its machine code."""
    body: InstructionList = field(init=False)
    is_native: bool = False
    """Whether it is one compiled function. All its calls are then in native code."""
    repeats: bool = False
    """Whether a loop or a function calls it."""
    strided: Collection[SSAValue] = ()
    """The parameters and the results that native code passes with their strides."""

    @property
    def parameters(self) -> Values:
        return self.op.body.args

    @property
    def results(self) -> Values:
        return self.op.results


@dataclass(eq=False)
class Plan:
    """A whole program. Its last instruction yields to `outputs`."""

    inputs: Values
    outputs: Values
    body: InstructionList
    functions: Sequence[FunctionPlan]

    def interpreted(self) -> list[InstructionList]:
        """The lists that the interpreter starts on: the program's, and those of the functions that are not native."""
        return [self.body, *(function.body for function in self.functions if not function.is_native)]

    def walk(self) -> Iterator[Instruction]:
        for region in (self.body, *(function.body for function in self.functions)):
            yield from region.walk()


def describe(plan: Plan) -> str:
    """The plan as text, one instruction to a line."""
    name = Names()

    def names(values: Values) -> str:
        return ", ".join(map(name, values))

    def notes(instruction: Instruction) -> str:
        text = ""
        if isinstance(instruction, OpInstruction):
            reused = list(dict.fromkeys(value for values in instruction.reuses for value in values))
            text = f" reuse({names(reused)})" * bool(reused) + " grow" * instruction.grows
            text += " overwrite" * instruction.overwrites
        return text + f" release({names(instruction.releases)})" * bool(instruction.releases)

    def transfer(word: str, move: YieldInstruction) -> str:
        return f"{word} ({names(move.inputs)}) -> ({names(move.outputs)}){notes(move)}"

    def lines(region: InstructionList, indent: str) -> Iterator[str]:
        if region.on_entry:
            yield f"{indent}release({names(region.on_entry)})"
        for instruction in region.instructions:
            if isinstance(instruction, YieldInstruction):
                yield indent + transfer("yield", instruction)
                continue
            head = indent + f"{names(instruction.outputs)} = " * bool(instruction.outputs)
            if isinstance(instruction, WhileInstruction):
                head += transfer("while", instruction.enter)
            else:
                word = (
                    "native" if isinstance(instruction, NativeInstruction) else instruction.op.name.removeprefix("pir.")
                )
                if isinstance(instruction, CallInstruction):
                    word += f" {instruction.function.op.key}"
                head += f"{word} {names(instruction.inputs)}".rstrip()
            for index, inner in enumerate(instruction.regions):
                yield f"{indent}}} else {{" if index else f"{head} {{"
                yield from lines(inner, indent + "  ")
            yield (f"{indent}}}" if instruction.regions else head) + notes(instruction)

    text = [f"plan ({names(plan.inputs)}) {{", *lines(plan.body, "  "), "}"]
    for function in plan.functions:
        word = "native function" if function.is_native else "function"
        text += [f"{word} {function.op.key} ({names(function.parameters)}) {{", *lines(function.body, "  "), "}"]
    return "\n".join([*text, ""])
