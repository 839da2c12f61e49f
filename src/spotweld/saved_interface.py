"""The C interface of a saved program's code. It is part of the format, in docs/format.md."""

from __future__ import annotations

from typing import NamedTuple

# void (ptr host, ptr arguments, ptr results, ptr status)
RUN = "spotweld_run"
# void (ptr pool, i64 count, void (*work)(i64 begin, i64 end, ptr shared), ptr shared)
PARALLEL_FOR = "spotweld_parallel_for"
# void (ptr pool, i64 thread_index), the worker loop that each thread of the pool runs
SERVE = "spotweld_serve"
# void (ptr pool)
STOP = "spotweld_stop"
EXPORTS = (RUN, PARALLEL_FOR, SERVE, STOP)


class Host(NamedTuple):
    """The words that the loader passes to each call."""

    weights: int
    threads: int
    parallel_for: int
    pool: int
    yield_thread: int  # void ()
    sleep: int  # void (u32 time), which is given 1 for the shortest sleep.
    # void (ptr context, i64 bytes, i64 is_arena, ptr *block), which leaves null if it has no memory
    allocate: int
    release: int  # void (ptr context, ptr block)
    context: int


class PoolHeader(NamedTuple):
    """The first words of a pool, which is otherwise zeros but for each thread's semaphore."""

    threads: int
    wait: int  # void (ptr semaphore, i32 1)
    wake: int  # void (ptr semaphore)
    yield_thread: int


# Thread n has the line of words n + 1 of its pool, whose first word is its semaphore.
POOL_LINE_WORDS = 16
