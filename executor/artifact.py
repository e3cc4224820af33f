"""What the compiler hands to the runtime. It is data: numbers, text and bytes, with no IR in it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pir.base.dtypes import DType
from pir.base.ports import Port
from pir.errors import Place
from pir.executor.targets import CpuTarget
from pir.weights.layout import Excerpt, Layout

SlotNumbers = tuple[int, ...]


class Label(NamedTuple):
    """An op of the user's program, for messages."""

    op: str
    place: Place


@dataclass(eq=False)
class Origin:
    """The value for which a buffer is taken, for messages. Without a `maker` it is an input or an output.

    All else knows it by its number in `Artifact.origins`.
    """

    name: str
    type: str
    maker: Label | None


# Instructions


@dataclass(eq=False)
class Body:
    on_entry: SlotNumbers
    """The slots that are released before the first instruction."""
    instructions: list[Record]


@dataclass(eq=False)
class Record:
    """An instruction, with slots in place of values."""

    label: Label
    inputs: SlotNumbers
    outputs: SlotNumbers
    releases: SlotNumbers


@dataclass(eq=False)
class Move(Record):
    """A yield."""


class Reply(NamedTuple):
    """What the caller may send back for an item: a tensor for each port, nested as `form` says."""

    form: str
    ports: tuple[Port, ...]
    origins: tuple[int, ...]
    place: Place


@dataclass(eq=False)
class Send(Record):
    form: str
    """How its inputs are nested in the item: see `pir.base.items`."""
    reply: Reply | None
    """With one, the outputs are whether it was sent, and its tensors."""


@dataclass(eq=False)
class Pause(Record):
    """Hands its inputs to the caller, who gives their gradients. `origins` are for the inputs, and `ports` for the outputs."""

    origins: tuple[int, ...]
    ports: tuple[Port, ...]


@dataclass(eq=False)
class Branch(Record):
    then: Body
    otherwise: Body


@dataclass(eq=False)
class Loop(Record):
    """`enter` and the body's last instruction both write the condition, and then the loop values."""

    enter: Move
    body: Body
    shortcut: Callable[[Any], bool] | None = None
    """A device's own way to run the whole loop, which says whether it did. Like `Bound`, it cannot be stored."""


@dataclass(eq=False)
class Procedure:
    """A function that the interpreter runs. `slots` are those of all its values."""

    parameters: SlotNumbers
    results: SlotNumbers
    slots: SlotNumbers
    body: Body


@dataclass(eq=False)
class Invoke(Record):
    """Runs the `Procedure` with this number. The inputs that are `handed` to it are released as it starts."""

    procedure: int
    handed: SlotNumbers


TOO_DEEP = "RecursionError: the calls nest too deep; end the recursion sooner, or write it as a loop"


class InFrame(NamedTuple):
    """A value that crosses the edge of a native function."""

    descriptor: int
    """The word of the frame at which it is described."""
    dtype: DType
    rank: int | None
    """A tensor array has none."""


@dataclass(eq=False)
class Call(Record):
    """Calls a function of the machine code, which takes over the inputs in `releases`."""

    function: str
    arguments: tuple[InFrame, ...]
    results: tuple[InFrame, ...]
    sends: bool
    """Whether the function may stop half way, with an item for the caller."""


@dataclass(eq=False)
class Reference(Record):
    """Runs the reference kernel of the op with the number `op`."""

    op: int
    origins: tuple[int, ...]
    reuses: tuple[SlotNumbers, ...]
    """For each output, the inputs whose memory it may take."""
    grows: bool


@dataclass(eq=False)
class Bound(Record):
    """A step that a device made while compiling. An artifact that has one cannot be stored."""

    step: Callable[[Any], None]


# Weights


class Literal(NamedTuple):
    """Where a constant tensor comes from: a weight by name, or by number one of those that the compiler made."""

    source: str | int
    layout: Excerpt | Layout

    @property
    def form(self) -> Layout | None:
        """The one among the weight's forms that it lies in."""
        return self.layout if isinstance(self.layout, Layout) else None


# Machine code


@dataclass(frozen=True)
class Hole:
    """Stands where a number is known only in the run."""

    dtype: str


def filled(detail: Any, numbers: Iterator[Any]) -> Any:
    """The details of an `ErrorSite`, with the numbers of a run in their holes."""
    if isinstance(detail, tuple):
        return [filled(item, numbers) for item in detail]
    return next(numbers, None) if isinstance(detail, Hole) else detail


class PythonSite(NamedTuple):
    """What machine code asks of Python: to call the callback with the key `function`, or else to raise `error`."""

    function: str
    error: str
    operands: tuple[InFrame, ...]
    results: tuple[InFrame, ...]
    origins: tuple[int, ...]


def is_in_place(result: InFrame) -> bool:
    """Whether Python leaves a result where its descriptor would be, as it does a real number."""
    return result.rank == 0 and result.dtype.kind != "c"


class ErrorSite(NamedTuple):
    """A point where machine code can fail. Without a message, the context's `fault` says why."""

    label: Label
    message: str = ""
    details: tuple[object, ...] = ()
    out_of_memory: bool = False
    python: PythonSite | None = None


class SendSite(NamedTuple):
    """A point where machine code shows tensors to its host: an item, or what it is about to overwrite."""

    form: str
    parts: tuple[InFrame, ...]
    origins: tuple[int, ...]
    site: int
    """The number of an `ErrorSite` there."""
    reply: Reply | None = None
    reply_parts: tuple[InFrame, ...] = ()
    """Where the host leaves the reply's tensors, each row-major in a block of its own."""


class Main(NamedTuple):
    """Where the function `MAIN` finds and leaves its values. A program has it if it is native from end to end."""

    inputs: tuple[InFrame, ...]
    weights: tuple[tuple[int, InFrame], ...]
    """Those that may change, each with its slot. They enter as inputs do."""
    outputs: tuple[InFrame, ...]
    strided: tuple[int, ...] = ()
    """The numbers of the inputs that it takes with any strides."""


MAIN = "pir_main"


@dataclass
class MachineCode:
    target: CpuTarget
    routines: list[bytes]
    """Object files that many programs share."""
    objects: list[bytes]
    literals: list[Literal | None]
    """The table of arrays that the code reads."""
    sites: list[ErrorSite]
    sends: list[SendSite]
    frame_words: int
    main: Main | None
    is_parallel: bool
    blas_functions: frozenset[str]
    """Those that it calls if the host has them, without the letter for the dtype."""
    arena_bytes: int
    """The size of the largest arena."""
    arena_lower_bound: int
    """The most bytes that are live in that arena at once."""


# Fitting a memory limit


class Fit(NamedTuple):
    """How much a gradient program recomputes."""

    spacing: str | None
    """How loops are checkpointed: "growing" or "halving"."""
    share: float | None
    """The part of the limit that straight-line code is planned for: 0 for as little as can be, None for no plan."""
    shapes: tuple[tuple[int, ...] | None, ...] = ()


@dataclass(frozen=True)
class Fitted:
    """What a `Fit` made of a program. Two are equal if they are the same program."""

    spacing: str | None
    untouched: bool
    order: tuple[int, ...]
    peak: int = field(compare=False)
    met: Fit = field(compare=False)
    """The fit that this comes to: one whose share is too small gets the leanest order."""


@dataclass
class Artifact:
    inputs: list[tuple[Port, int, int]]
    outputs: list[tuple[Port, int, int]]
    """Each with its slot and its origin."""
    origins: list[Origin | None]
    written: dict[int, int]
    """For the number of each input that is written in place, that of the output which is its new value."""
    assigned: list[str]
    """The weights that a run assigns. The last outputs are their new values, which the caller does not get."""
    overwritten: list[str]
    """The others that it assigns, and writes where they lie."""
    body: Body
    streams: bool
    takes_replies: bool
    slots: int
    on_device: frozenset[int]
    """The slots whose tensors are in the device's memory, and not the host's."""
    literals: dict[int, Literal]
    """What the slots of constants and weights hold when a run starts."""
    code: MachineCode | None
    calls_blas: bool
    """Whether a product runs on its reference kernel."""
    fitted: Fitted | None
    notes: list[str]
    """What the user should be told, such as that a loop was too large to optimise."""
    procedures: list[Procedure] = field(default_factory=list)
