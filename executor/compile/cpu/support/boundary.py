"""Where a host's tensors enter a program that is native from end to end, and where its outputs and items leave.

A run is `start`, `admit` for each input, `lend`, and then `proceed` until that has finished or failed.
"""

from __future__ import annotations

from collections.abc import Callable
from ctypes import sizeof

from pir.base.ownership import MOST_BYTES, about_fills
from pir.dialects.types import I64
from pir.executor.abi import (
    ANY_SIZE,
    WORD,
    Context,
    Descriptor,
    Fault,
    Header,
    Outcome,
    Place,
    PortRow,
    Program,
    SendRow,
)
from pir.executor.compile.cpu.llvm.code import PTR, Function, Int, Val
from pir.executor.compile.cpu.llvm.routine import routine
from pir.executor.compile.cpu.support import libc, pool, run

MOST_RANK = 64
_STRIP, _FAR_BYTES = 16, 512
"""A transposed matrix is copied in strips of this many columns, if its columns are further apart than this."""
_FILL_BYTES = 8 << 10
"""A repeated value is copied from at most this much of what is filled, which stays in the first cache."""


def program_of(context: Val) -> Val:
    return context.record(Context).program


def port_at(context: Val, number: Int) -> Val:
    return program_of(context).record(Program).ports.at(number * sizeof(PortRow), 1)


def descriptor_of(context: Val, port: Val) -> Val:
    return context.record(Context).frame.at(port.record(PortRow).descriptor)


def _place_of(context: Val, port: Val) -> Val:
    return context.record(Context).frame.at(port.record(PortRow).place)


def _strides(descriptor: Val, rank: Val) -> Val:
    return descriptor.record(Descriptor).sizes.at(rank)


def _each_written(f: Function, context: Val, first: Int, count: Val, action: Callable[[Val, Val], object]) -> None:
    def visit(number: Val) -> None:
        port = port_at(context, number)
        with f.when(port.record(PortRow).place != 0):
            action(number, port)

    f.loop(first, first + count, visit)


@routine(PTR, PTR, returns=I64)
def bytes_of(f: Function, port: Val, descriptor: Val) -> Int:
    row, sizes = port.record(PortRow), descriptor.record(Descriptor).sizes
    return f.loop(0, row.rank, lambda axis, total: total * sizes[axis], row.itemsize)


@routine(PTR, PTR, returns=I64)
def _is_dense(f: Function, port: Val, descriptor: Val) -> Int:
    """Whether the tensor is row-major and aligned, or is empty."""
    row, tensor = port.record(PortRow), descriptor.record(Descriptor)
    rank, strides = row.rank, _strides(descriptor, row.rank)

    def step(index: Val, state: tuple[Int, Val]) -> tuple[Int, Val]:
        (holds, stride), axis = state, rank - 1 - index
        size = tensor.sizes[axis]
        return holds & ((size == 1) | (strides[axis] == stride)), stride * size

    is_aligned = (f.coerced(tensor.data, I64) & (row.itemsize - 1)) == 0
    holds, nbytes = f.loop(0, rank, step, (is_aligned, row.itemsize))
    return holds | (nbytes == 0)


@routine(PTR, PTR, returns=I64)
def _is_aligned(f: Function, port: Val, descriptor: Val) -> Int:
    """Whether each of the tensor's elements is."""
    row = port.record(PortRow)
    strides, first = _strides(descriptor, row.rank), f.coerced(descriptor.record(Descriptor).data, I64)
    return (f.loop(0, row.rank, lambda axis, bits: bits | strides[axis], first) & (row.itemsize - 1)) == 0


def extent(f: Function, data: Val, rank: Val, sizes: Val, strides: Val, itemsize: Val) -> tuple[Int, Int]:
    """The lowest address of a tensor's elements, and the one past the highest."""

    def widen(axis: Val, ends: tuple[Int, Int]) -> tuple[Int, Int]:
        reach = f.max(sizes[axis] - 1, 0) * strides[axis]
        return ends[0] + f.min(reach, 0), ends[1] + f.max(reach, 0)

    first: tuple[Int, Int] = f.coerced(data, I64), f.coerced(data, I64) + itemsize
    return f.loop(0, rank, widen, first)


@routine(PTR, PTR)
def _set_dense_strides(f: Function, port: Val, descriptor: Val) -> None:
    row, sizes = port.record(PortRow), descriptor.record(Descriptor).sizes
    rank, strides = row.rank, _strides(descriptor, row.rank)

    def step(index: Val, stride: Val) -> Val:
        strides[rank - 1 - index] = stride
        return stride * sizes[rank - 1 - index]

    f.loop(0, rank, step, row.itemsize)


@routine(I64, I64, PTR, PTR, PTR, PTR, PTR)
def _copy(
    f: Function,
    itemsize: Val,
    rank: Val,
    sizes: Val,
    target: Val,
    target_strides: Val,
    source: Val,
    source_strides: Val,
) -> None:
    """Between two tensors of one shape, with any strides and any alignment."""
    with f.when(rank == 0):
        libc.memcpy(f, target, source, itemsize)
        f.leave()
    size, step, source_step = sizes[0], target_strides[0], source_strides[0]

    def part(index: Val) -> None:
        into, out_of = target.at(index * step, 1), source.at(index * source_step, 1)
        _copy(f, itemsize, rank - 1, sizes.at(1), into, target_strides.at(1), out_of, source_strides.at(1))

    def strip(first: Val) -> None:
        """A few columns at a time, so that both sides use the whole of each cache line."""
        narrow[0], narrow[1] = size, f.min(_STRIP, sizes[1] - first)
        into, out_of = target.at(first * target_strides[1], 1), source.at(first * source_strides[1], 1)
        _copy(f, itemsize, 2, narrow, into, target_strides, out_of, source_strides)

    narrow = f.alloca(2 * WORD)
    with f.when(rank == 2), f.when((sizes[1] > _STRIP) & (source_step == itemsize) & (source_strides[1] > _FAR_BYTES)):
        f.loop(0, sizes[1], strip, step=_STRIP)
        f.leave()
    with f.when(rank > 1):
        f.loop(0, size, part)
        f.leave()
    with f.when((step == itemsize) & (source_step == itemsize)):
        libc.memcpy(f, target, source, size * itemsize)
        f.leave()
    with f.when((step == itemsize) & (source_step == 0) & (size > 16)):  # one value, so what is done can be copied on
        libc.memcpy(f, target, source, itemsize)

        def double(done: Val) -> Val:
            more = f.min(f.min(done, _FILL_BYTES), size * itemsize - done)
            libc.memcpy(f, target.at(done, 1), target, more)
            return done + more

        f.repeat(itemsize, lambda done: done < size * itemsize, double)
        f.leave()
    for width in (1, 2, 4, 8, 16):

        def element(index: Val, type_: str = f"i{8 * width}") -> None:
            loaded = f.raw(f"load {type_}, {source.at(index * source_step, 1)}, align 1")
            f.lines.append(f"store {type_} {loaded}, {target.at(index * step, 1)}, align 1")

        with f.when(itemsize == width):
            f.loop(0, size, element)


@routine(PTR, PTR, returns=I64)
def _move_into_the_pool(f: Function, context: Val, port: Val) -> Int:
    """Trades the port's tensor for a row-major copy. Gives 0 on failure."""
    row, descriptor = port.record(PortRow), descriptor_of(context, port)
    tensor, rank, nbytes = descriptor.record(Descriptor), row.rank, bytes_of(f, port, descriptor)
    block = pool.take(f, context, nbytes, row.origin)
    f.leave_if(block == 0, 0)
    data, was_dense, old_strides = block.record(Header).data, _is_dense(f, port, descriptor), f.alloca(MOST_RANK * WORD)
    libc.memcpy(f, old_strides, _strides(descriptor, rank), rank * WORD)
    _set_dense_strides(f, port, descriptor)
    with f.when(nbytes > 0):
        with f.when(was_dense != 0):
            libc.memcpy(f, data, tensor.data, nbytes)
        with f.when(was_dense == 0):
            _copy(f, row.itemsize, rank, tensor.sizes, data, _strides(descriptor, rank), tensor.data, old_strides)
    pool.release(f, context, tensor.header)
    tensor.header, tensor.data = block, data
    return 1


@routine(PTR, PTR, returns=I64)
def start(f: Function, context: Val, program: Val) -> Int:
    """Gives 0 on failure."""
    f.leave_if(run.begin(f, context, program) == 0, 0)
    names = context.record(Context).frame.at(program.record(Program).names)
    f.loop(0, program.record(Program).name_count, lambda index: names.__setitem__(index, ANY_SIZE))
    return 1


@routine(PTR, I64, PTR, I64, PTR, PTR, I64, I64, returns=I64)
def admit(
    f: Function, context: Val, number: Val, data: Val, rank: Val, sizes: Val, strides: Val, unit: Val, copies: Val
) -> Int:
    """Checks the shape of an input, whose dtype the host has checked. Gives 0 on failure.

    `strides` count `unit` bytes, and null means row-major. The input is borrowed if its layout allows, unless `copies`.
    """
    port = port_at(context, number)
    row, descriptor = port.record(PortRow), descriptor_of(context, port)
    tensor, wanted_sizes = descriptor.record(Descriptor), port.at(row.sizes)
    names = context.record(Context).frame.at(program_of(context).record(Program).names)
    with f.when(rank != row.rank, rare=True):
        pool.fail(f, context, Fault.RANK, number, rank)

    def check(axis: Val, nbytes: Val) -> Val:
        size, wanted = sizes[axis], wanted_sizes[axis]

        def named() -> Val:
            name = names.at(ANY_SIZE - 1 - wanted)
            name[0] = f.select(name[0] == ANY_SIZE, size, name[0])
            return name[0]

        wanted = f.branch(wanted < ANY_SIZE, named, lambda: wanted)
        with f.when((size < 0) | ((wanted != ANY_SIZE) & (wanted != size)), rare=True):
            pool.fail(f, context, Fault.SIZE, number, axis, size, wanted)
        tensor.sizes[axis] = size
        return f.product_or(nbytes, f.max(size, 1), MOST_BYTES + 1)

    with f.when(f.loop(0, rank, check, row.itemsize) > MOST_BYTES, rare=True):
        pool.fail(f, context, Fault.NO_MEMORY, MOST_BYTES, context.record(Context).live)
    tensor.header, tensor.data = context.record(Context).borrowed, data
    own_strides = _strides(descriptor, rank)
    with f.when(strides == 0):
        _set_dense_strides(f, port, descriptor)
    with f.when(strides != 0):
        f.loop(0, rank, lambda axis: own_strides.__setitem__(axis, strides[axis] * unit))
    with f.when(row.place != 0, rare=True):
        libc.memcpy(f, _place_of(context, port).record(Place).given, descriptor, sizeof(Descriptor) + 2 * WORD * rank)
    f.leave_if((copies == 0) & (_is_dense(f, port, descriptor) != 0), 1)
    f.leave_if((copies == 0) & (row.any_strides != 0) & (_is_aligned(f, port, descriptor) != 0), 1)
    return _move_into_the_pool(f, context, port)


@routine(PTR)
def lend(f: Function, context: Val) -> None:
    """Lets the program write into the inputs that are marked so, by giving each a header with a count of 1.

    One that overlaps another input stays borrowed: the program then copies it, as it would any other.
    """
    program, borrowed = program_of(context).record(Program), context.record(Context).borrowed
    f.leave_if(program.writes_in_place == 0)

    def extent_of(port: Val) -> tuple[Int, Int]:
        row, descriptor = port.record(PortRow), descriptor_of(context, port)
        tensor = descriptor.record(Descriptor)
        return extent(f, tensor.data, row.rank, tensor.sizes, _strides(descriptor, row.rank), row.itemsize)

    def lend_one(number: Val, port: Val) -> None:
        descriptor, (first, end) = descriptor_of(context, port), extent_of(port)
        tensor = descriptor.record(Descriptor)

        def count_overlap(other: Val, count: Int) -> Int:
            other_first, other_end = extent_of(port_at(context, other))
            return count + f.select((other != number) & (first < other_end) & (other_first < end), 1, 0)

        with f.when((tensor.header == borrowed) & (f.loop(0, program.inputs, count_overlap, 0) == 0)):
            tensor.header = block = _place_of(context, port).record(Place).header
            header = block.record(Header)
            header.count, header.size, header.allocation = 1, bytes_of(f, port, descriptor), 0
            # Nothing may grow into the gaps of a strided one, so its block seems to begin elsewhere.
            header.data = f.select(_is_dense(f, port, descriptor) != 0, tensor.data, f.constant(0, PTR))

    _each_written(f, context, 0, program.inputs, lend_one)


def _is_in_its_place(f: Function, context: Val, port: Val) -> Int:
    descriptor, given = descriptor_of(context, port), _place_of(context, port).record(Place).given
    tensor, rank = descriptor.record(Descriptor), port.record(PortRow).rank

    def agrees(axis: Val, holds: Int) -> Int:
        return holds & ((tensor.sizes[axis] <= 1) | (_strides(descriptor, rank)[axis] == _strides(given, rank)[axis]))

    return f.loop(0, rank, agrees, tensor.data == given.record(Descriptor).data)


@routine(PTR, I64, I64, returns=I64)
def _make_own(f: Function, context: Val, first: Val, count: Val) -> Int:
    """Gives each of these ports a block to itself, which it about fills in row-major order. Gives 0 on failure.

    So a host may let the block leave the pool. An output that is written in place may also be where it belongs.
    """

    def own(number: Val) -> None:
        port = port_at(context, number)
        descriptor = descriptor_of(context, port)
        header = descriptor.record(Descriptor).header.record(Header)
        is_own = (header.count == 1) & (header.allocation != 0) & (_is_dense(f, port, descriptor) != 0)
        is_own = is_own & about_fills(header.size, bytes_of(f, port, descriptor))
        stays = f.branch(port.record(PortRow).place != 0, lambda: _is_in_its_place(f, context, port), lambda: False)
        with f.when((is_own | stays) == 0):
            f.leave_if(_move_into_the_pool(f, context, port) == 0, 0)

    f.loop(first, first + count, own)
    return 1


@routine(PTR, returns=I64)
def _write_back(f: Function, context: Val) -> Int:
    """Brings the outputs that are written in place into the caller's arrays, and releases them. Gives 0 on failure."""
    program = program_of(context).record(Program)

    def check(number: Val, port: Val) -> None:
        sizes = descriptor_of(context, port).record(Descriptor).sizes
        wanted = _place_of(context, port).record(Place).given.record(Descriptor).sizes

        def check_axis(axis: Val) -> None:
            with f.when(sizes[axis] != wanted[axis]):
                pool.fail(f, context, Fault.SIZE, number, axis, sizes[axis], wanted[axis])

        f.loop(0, port.record(PortRow).rank, check_axis)

    def write(number: Val, port: Val) -> None:
        row, descriptor = port.record(PortRow), descriptor_of(context, port)
        given, tensor, rank = _place_of(context, port).record(Place).given, descriptor.record(Descriptor), row.rank
        with f.when((_is_in_its_place(f, context, port) == 0) & (bytes_of(f, port, descriptor) > 0)):
            target = given.record(Descriptor).data, _strides(given, rank)
            _copy(f, row.itemsize, rank, tensor.sizes, *target, tensor.data, _strides(descriptor, rank))
        pool.release(f, context, tensor.header)
        libc.memcpy(f, descriptor, given, sizeof(Descriptor) + 2 * WORD * rank)

    _each_written(f, context, program.inputs, program.outputs, check)
    _each_written(f, context, program.inputs, program.outputs, write)
    return 1


def leaving_ports(f: Function, context: Val, outcome: Val) -> tuple[Val, Val]:
    """The first and the number of the ports that `proceed` has filled: an item's, or the outputs."""
    program = program_of(context).record(Program)

    def of_item() -> tuple[Val, Val]:
        send = send_of(context).record(SendRow)
        return send.first_port, send.ports

    return f.branch(outcome == Outcome.PAUSED, of_item, lambda: (program.inputs, program.outputs))


def send_of(context: Val) -> Val:
    return program_of(context).record(Program).sends.at(context.record(Context).send * sizeof(SendRow), 1)


@routine(PTR, returns=I64)
def proceed(f: Function, context: Val) -> Int:
    """Runs to the next item or to the end, and gives the `Outcome`. The host then has a reference to each of `leaving_ports`."""
    program = program_of(context).record(Program)
    outcome = run.call(f, context, program.main)
    f.leave_if(outcome == Outcome.FAILED, outcome, rare=True)
    with f.when(_make_own(f, context, *leaving_ports(f, context, outcome)) == 0, rare=True):
        with f.when(outcome == Outcome.PAUSED):
            context.record(Context).site = send_of(context).record(SendRow).site
        f.leave(Outcome.FAILED)
    with f.when((outcome == Outcome.FINISHED) & (program.writes_in_place != 0), rare=True):
        f.leave_if(_write_back(f, context) == 0, Outcome.FAILED)
    return outcome
