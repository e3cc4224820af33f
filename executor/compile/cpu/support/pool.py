"""The pool of the host's memory: every tensor byte of a run on the CPU comes from here, whoever asks for it.

It hands out blocks by size class, and keeps freed ones for reuse. Idle blocks never add much to the footprint: before
the pool grows past `ownership.most_reserved`, it frees some. So it stays bounded however shapes change.
"""

from __future__ import annotations

from collections.abc import Callable
from ctypes import sizeof

from pir.base.ownership import ALIGNMENT, in_steps, most_reserved, size_class
from pir.dialects.types import I32, I64
from pir.executor.abi import (
    FOREVER,
    FREE_LISTS,
    HEADER_BYTES,
    LARGEST_BLOCK,
    POISON,
    Context,
    Fault,
    Header,
    Host,
)
from pir.executor.compile.cpu.llvm import atomics
from pir.executor.compile.cpu.llvm.code import PTR, Fields, Function, Int, Val
from pir.executor.compile.cpu.llvm.routine import routine
from pir.executor.compile.cpu.support import libc, system

EXTRA_BYTES = HEADER_BYTES + ALIGNMENT
"""What a block takes beside its size."""
FREE_RECORDS = 1024
"""The extra bytes of this many blocks are not counted."""
HUGE_PAGE_BYTES = 4 << 20
UNTRIMMED_BYTES = 32 << 20
LARGEST_HINT = 31 << 20


def allocate(f: Function, context: Val, nbytes: Int) -> Val:
    """Memory from the host, outside the pool; or null."""
    return f.call_address(context.record(Context).host.record(Host).allocate, PTR, nbytes)


def free(f: Function, context: Val, memory: Val) -> None:
    f.call_address(context.record(Context).host.record(Host).free, None, memory)


def fail(f: Function, context: Val, fault: Fault, *details: Int) -> None:
    """Notes why the run fails, and returns 0."""
    pool = context.record(Context)
    pool.fault = fault
    for index, number in enumerate(details):
        pool.details[index] = number
    f.leave(0)


def _list_number(f: Function, size: Int) -> Int:
    """The size classes in their order: 64 up to 4 KiB, and then 32 to each doubling. Absurd sizes share the last."""
    shift = f.max((size - 1).bit_length() - 6, 6)
    return f.min((shift - 6) * 32 + (size >> shift), FREE_LISTS - 1)


def _add_live(f: Function, pool: Fields, nbytes: Int) -> None:
    pool.live = live = pool.live + nbytes
    pool.peak = f.max(pool.peak, live)


def each_block(f: Function, context: Val, action: Callable[[Val], object]) -> None:
    """`action` may free the block."""
    ring = context.record(Context).ring

    def visit(block: Val) -> Val:
        following = block.record(Header).after
        action(block)
        return following

    f.repeat(ring.record(Header).after, lambda block: block != ring, visit)


@routine(PTR, returns=PTR)
def create(f: Function, host: Val) -> Val:
    """A context with an empty pool and no limit; or null."""
    context = f.call_address(host.record(Host).allocate, PTR, sizeof(Context))
    f.leave_if(context == 0, 0)
    libc.memset(f, context, 0, sizeof(Context))
    pool = context.record(Context)
    pool.host, pool.limit, pool.threads = host, FOREVER, 1
    pool.borrowed.record(Header).count = FOREVER
    ring = pool.ring.record(Header)
    ring.after = ring.before = pool.ring
    return context


@routine(PTR)
def destroy(f: Function, context: Val) -> None:
    clear(f, context)
    with f.when(context.record(Context).frame != 0):
        free(f, context, context.record(Context).frame)
    free(f, context, context)


@routine(PTR, I64, I64, returns=PTR)
def take(f: Function, context: Val, nbytes: Val, origin: Val) -> Val:
    """The header of a block with one reference; or null, after noting why."""
    pool, size = context.record(Context), size_class(nbytes, f.max)
    head = pool.free_lists.at(_list_number(f, size))
    idle = head.pointer(0)

    def reuse() -> Val:
        head[0] = idle.record(Header).next_free
        return idle

    block = f.branch(idle != 0, reuse, lambda: _grow(f, context, size))
    f.leave_if(block == 0, 0, rare=True)
    header = block.record(Header)
    header.count, header.origin = 1, origin
    _add_live(f, pool, size)
    with f.when(pool.is_checked != 0, rare=True):
        _check(f, context, block)
    return block


@routine(PTR, PTR)
def release(f: Function, context: Val, block: Val) -> None:
    header = block.record(Header)
    header.count = count = header.count - 1
    with f.when(count <= 0):
        give(f, context, block)


@routine(PTR, PTR)
def give(f: Function, context: Val, block: Val) -> None:
    """Takes back a block whose last reference has gone."""
    pool, header = context.record(Context), block.record(Header)
    with f.when(header.count < 0, rare=True):
        pool.fault = Fault.RELEASED_TWICE
        f.leave()
    f.leave_if(header.allocation == 0, rare=True)  # the caller's array, which was lent to be written in place
    pool.live -= header.size
    _make_idle(f, pool, block)
    with f.when(pool.is_checked != 0, rare=True):
        _check(f, context, block)


def _make_idle(f: Function, pool: Fields, block: Val) -> None:
    header = block.record(Header)
    head = pool.free_lists.at(_list_number(f, header.size))
    header.next_free, head[0] = head.pointer(0), block


@routine(PTR, PTR)
def _check(f: Function, context: Val, block: Val) -> None:
    """Poisons a block that has just been taken or freed, so that a wrong lifetime shows."""
    header, watch = block.record(Header), context.record(Context).host.record(Host).watch
    libc.memset(f, header.data, POISON, header.size)
    with f.when(watch != 0):
        f.call_address(watch, None, block)


@routine(PTR, I64, returns=PTR)
def _grow(f: Function, context: Val, size: Val) -> Val:
    """A new block from the host. If that refuses, the pool gives its idle blocks back and asks once more."""
    pool = context.record(Context)
    f.leave_if(make_room(f, context, size) == 0, 0)

    def again() -> Val:
        evict(f, context, FOREVER)
        _trim(f, context)
        return allocate(f, context, size + EXTRA_BYTES)

    null = f.constant(0, PTR)
    memory = f.branch(size <= LARGEST_BLOCK, lambda: allocate(f, context, size + EXTRA_BYTES), lambda: null)
    memory = f.branch((memory == 0) & (size <= LARGEST_BLOCK), again, lambda: memory)
    with f.when(memory == 0):
        fail(f, context, Fault.NO_MEMORY, size, pool.live + records(f, context))
    block = memory.at(-f.coerced(memory, I64) & (ALIGNMENT - 1), 1)
    header, ring = block.record(Header), pool.ring.record(Header)
    header.count, header.size, header.data, header.allocation = 0, size, block.at(HEADER_BYTES, 1), memory
    header.before, header.after = pool.ring, ring.after
    header.after.record(Header).before = block
    atomics.write(ring.address_of("after"), block)  # a child that is forked at any moment can follow `after`
    pool.reserved += size
    pool.blocks += 1
    pool.last_list = f.max(pool.last_list, _list_number(f, size))
    with f.when(size >= HUGE_PAGE_BYTES):
        system.expect_much_use(f, header.data, size)
    return block


@routine(PTR, returns=I64)
def records(f: Function, context: Val) -> Int:
    """The bytes that keep track of many blocks, as a long tensor array needs. They count toward the limit."""
    pool = context.record(Context)
    return f.max(pool.blocks - FREE_RECORDS, 0) * EXTRA_BYTES + pool.outside_records


@routine(PTR, I64, returns=I64)
def excess(f: Function, context: Val, size: Val) -> Int:
    """By how much the pool would hold too much, with `size` more bytes live."""
    pool = context.record(Context)
    highest = f.max(f.max(pool.highest, pool.peak), pool.live + size)
    bound = f.min(most_reserved(highest, f.max), pool.limit - records(f, context))
    return pool.reserved + pool.outside + pool.charged + size - bound


@routine(PTR, I64, returns=I64)
def make_room(f: Function, context: Val, size: Val) -> Int:
    """Frees idle blocks so that `size` more bytes may be live. Gives 0 if the limit forbids them."""
    pool = context.record(Context)
    with f.when((pool.live + records(f, context) + size > pool.limit) & (pool.blocks > FREE_RECORDS)):
        evict(f, context, FOREVER)
    held = pool.live + records(f, context)
    with f.when(held + size > pool.limit):
        fail(f, context, Fault.LIMIT, size, held)
    evict(f, context, excess(f, context, size))
    return 1


@routine(PTR, I64, returns=I64)
def charge(f: Function, context: Val, nbytes: Val) -> Int:
    """Counts memory that is in no block as live, until the host takes it off `live` and `charged`. Gives 0 on failure."""
    pool = context.record(Context)
    f.leave_if(make_room(f, context, nbytes) == 0, 0)
    pool.charged += nbytes
    _add_live(f, pool, nbytes)
    return 1


@routine(PTR, I64)
def evict(f: Function, context: Val, amount: Val) -> None:
    """Frees at least `amount` idle bytes, if there are as many: the smallest block that is enough, or else the largest."""
    pool = context.record(Context)
    f.leave_if(amount <= 0)
    lists, last = pool.free_lists, pool.last_list

    def free_one(rest: Val, largest: Int) -> tuple[Val, Int]:
        enough = f.min(_list_number(f, size_class(f.min(rest, LARGEST_BLOCK), f.max)), largest)
        number = f.repeat(enough, lambda n: lists[n] == 0, lambda n: n + 1)
        block = lists.pointer(number)
        header = block.record(Header)
        lists[number], size = header.next_free, header.size
        pool.untrimmed += size
        free(f, context, _unlinked(f, pool, block))
        return rest - size, last_in_use(largest)

    def last_in_use(start: Int) -> Int:
        return f.repeat(start, lambda n: (n > 0) & (lists[n] == 0), lambda n: n - 1)

    f.repeat((amount, last_in_use(last)), lambda s: (s[0] > 0) & (s[1] > 0), lambda s: free_one(*s))
    # Freed blocks stay resident as holes in the C heap. Under a limit, that would defeat its purpose.
    with f.when(pool.untrimmed > f.max(UNTRIMMED_BYTES, pool.limit >> 4)):
        _trim(f, context)


def _unlinked(f: Function, pool: Fields, block: Val) -> Val:
    """Takes a block off the pool's books, and gives its allocation."""
    header = block.record(Header)
    header.before.record(Header).after, header.after.record(Header).before = header.after, header.before
    pool.reserved -= header.size
    pool.blocks -= 1
    return header.allocation


@routine(PTR)
def _trim(f: Function, context: Val) -> None:
    pool = context.record(Context)
    pool.untrimmed, trim = 0, pool.host.record(Host).trim
    with f.when(trim != 0):
        f.call_address(trim, I32, 0)


@routine(PTR, PTR, returns=PTR)
def detach(f: Function, context: Val, block: Val) -> Val:
    """Lets a block with one reference leave the pool. Gives what its new owner must pass to the host's `free`."""
    pool = context.record(Context)
    pool.live -= block.record(Header).size
    return _unlinked(f, pool, block)


@routine(PTR, I64)
def expect_to_lose(f: Function, context: Val, nbytes: Val) -> None:
    """Tells the allocator that many blocks, of this size in all, leave with each run and are soon freed.

    glibc would give their pages back each time, and fault them in again. It keeps twice as much as the largest
    block that it has seen freed, up to `LARGEST_HINT`, so freeing an untouched one is all that it takes.
    """
    pool = context.record(Context)
    with f.when((nbytes > pool.most_lost) & (pool.limit == FOREVER)):
        pool.most_lost = nbytes
        free(f, context, allocate(f, context, f.min(nbytes, LARGEST_HINT)))


@routine(PTR, I64, returns=PTR)
def scratch(f: Function, context: Val, nbytes: Val) -> Val:
    """The header of the products' block, of at least `nbytes`; or null. With 0 it releases the block.

    The block is kept until the function's last product, so that products of many shapes do not each need a size of their own.
    """
    pool = context.record(Context)
    old = pool.scratch
    with f.when(old != 0):
        f.leave_if((nbytes > 0) & (nbytes <= old.record(Header).size), old)
        release(f, context, old)
    pool.scratch = 0
    f.leave_if(nbytes == 0, 0)
    pool.scratch = new = take(f, context, in_steps(nbytes, 2, ALIGNMENT, f.max), 0)
    return new


def _forget_the_run(f: Function, pool: Fields) -> None:
    libc.memset(f, pool.free_lists, 0, Context.free_lists.size)
    pool.live = pool.charged = pool.scratch = pool.pause = pool.step = pool.is_closing = 0


@routine(PTR)
def reclaim(f: Function, context: Val) -> None:
    """Takes every block back. After an error, counts may be halfway through a change, so none is trusted."""
    pool = context.record(Context)
    _forget_the_run(f, pool)

    def take_back(block: Val) -> None:
        block.record(Header).count = 0
        _make_idle(f, pool, block)

    each_block(f, context, take_back)


@routine(PTR)
def clear(f: Function, context: Val) -> None:
    """Frees every block. It works in a forked child too, whatever the pool's thread was doing."""
    pool = context.record(Context)
    each_block(f, context, lambda block: free(f, context, block.record(Header).allocation))
    ring = pool.ring.record(Header)
    ring.after = ring.before = pool.ring
    pool.reserved = pool.blocks = 0
    _forget_the_run(f, pool)


@routine(PTR, returns=I64)
def shrink(f: Function, context: Val) -> Int:
    """Frees every idle block, and gives their size. The caller then has the host trim, once for all its pools."""
    pool = context.record(Context)
    before = pool.reserved + records(f, context)
    evict(f, context, FOREVER)
    pool.highest = pool.peak = pool.live
    return before - pool.reserved - records(f, context)
