"""Runs a list of jobs on a pool of threads, which are woken once for all of them.

A job is divided into equal *shares*, and each share into *chunks*: a half, a quarter and so on.
A worker first takes the chunks of the share with its index, so it processes the same rows from
job to job. It then steals what others have not begun, and waits until the job is finished. It
never waits for a thread, since a pool can be nested, busy or smaller than was asked for.

A share has the same part of every spread region of its phase. The other regions form one queue, of
which it has that part.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from spotweld.codegen.cpu.loops import SHARE_BITS
from spotweld.codegen.cpu.runtime.atomics import compare_exchange, load, pause, store
from spotweld.codegen.cpu.runtime.tables import (
    FAILURE_WORDS,
    STATUS_WORD,
    call_region,
    free_scratch,
    get_next_phase,
    get_word_address,
    is_spread,
    read_region_work,
    read_word,
    visit_regions,
    write_word,
)
from spotweld.codegen.cpu.tuning import get_tuning
from spotweld.codegen.llvm import Function, Module, Register
from spotweld.codegen.machine import Machine

_FULL_SHARE = 1 << SHARE_BITS
_MAX_CHUNKS = 8
# Words that different threads write are two cache lines apart, as processors fetch lines in pairs.
_LINE_WORDS = 16
# After a RunState's own words come the counts of finished chunks and of finished jobs, and then for
# each share the ticket of its next chunk. All only ever grow, so nothing is reset between jobs.
_FINISHED_CHUNKS, _FINISHED_JOBS, _TICKETS = (_LINE_WORDS * line for line in (1, 2, 3))
# Up to this many workers keep both counts in one cache line, which saves a miss for each job. More
# would slow the increments by polling that line.
_MAX_SHARED_LINE_WORKERS = 8
# The addresses of the functions that a waiting thread calls. They are read in place, so `sleep`
# must come straight after `yield_thread` in a TableHeader and in a saved program's Host.
_YIELD, _SLEEP = range(2)


class Job(NamedTuple):
    """One large phase, or several small ones in a row."""

    phase: Register
    small_phases: Register  # 0 for a large phase.
    work: Register  # 0 for small phases.
    queued_work: Register  # Of the regions that are not spread.


class RunState(NamedTuple):
    """The state that the workers share."""

    waits: Register  # Points to the words _YIELD and _SLEEP.
    frame: Register
    frame_words: Register
    jobs: Register
    job_count: Register
    workers: Register


# Emits the call of a pool. Takes the worker count, the worker function and the shared state.
ParallelFor = Callable[[Register, Register, Register], object]
JOB_WORDS = len(Job._fields)
_JOB_TYPES, _STATE_TYPES = ("ptr", "i64", "i64", "i64"), ("ptr", "ptr", "i64", "ptr", "i64", "i64")


def define_workers(module: Module, machine: Machine) -> None:
    _define_run_alone(module)
    code = Function(module, "work", ("i64", "i64", "ptr"), "internal")
    _Worker(code, machine).emit()
    code.finish()


def run_on_pool(state: RunState, parallel_for: ParallelFor) -> None:
    """Returns when all jobs are finished, or one has failed and left its status in the frame."""
    code = state.frame.code
    words = state.workers * _LINE_WORDS + _TICKETS
    shared = code.assign(f"alloca i64, {words}, align {8 * _LINE_WORDS}", "ptr")
    with code.emit_loop(_FINISHED_CHUNKS, words, _LINE_WORDS) as loop:
        code.store(get_word_address(shared, loop.counter), code.make_constant(0, "i64", 2))
    for index, value in enumerate(state):
        write_word(shared, index, value)
    parallel_for(state.workers, Register(code, "@work", "ptr"), shared)


def _define_run_alone(module: Module) -> None:
    """Defines `run_alone(frame, first, count)`, which runs `count` phases unless one fails."""
    code = Function(module, "run_alone", ("ptr", "ptr", "i64"), "internal")
    frame, first, count = code.parameters

    def run(region: Register, _: list[Register]) -> list[Register]:
        call_region(frame, region, code.make_constant(0), code.make_constant(_FULL_SHARE))
        return []

    with code.emit_loop(0, count, 1, [first]) as loop:
        with code.emit_if(read_word(frame, STATUS_WORD).eq(0)):
            visit_regions(loop.carried[0], run)
        loop.carried = [get_next_phase(loop.carried[0])]
    code.finish()


class _Division(NamedTuple):
    """The division of a job into shares and chunks. Every worker computes the same one."""

    job_index: Register
    job: Job
    shares: Register
    chunks: Register  # In each share.
    chunks_so_far: Register  # In all the shares of this job and of those before it.


class _Worker:
    """Emits `work(begin, end, shared)`, which acts as the workers from `begin` to `end`."""

    def __init__(self, code: Function, machine: Machine):
        self._code, self._machine = code, machine
        self._tuning = get_tuning(machine)
        self._begin, self._end, self._shared = code.parameters
        self._state = RunState(
            *(read_word(self._shared, *field) for field in enumerate(_STATE_TYPES))
        )
        self._frame = code.assign(f"alloca i64, {self._state.frame_words}", "ptr")
        is_few = self._state.workers <= _MAX_SHARED_LINE_WORKERS
        self._finished_jobs = is_few.select(
            _FINISHED_CHUNKS + 1, code.make_constant(_FINISHED_JOBS)
        )

    def emit(self) -> None:
        code, state = self._code, self._state
        with code.emit_loop(0, state.frame_words) as loop:
            write_word(self._frame, loop.counter, load(state.frame, loop.counter, "unordered"))
        write_word(self._frame, STATUS_WORD, code.make_constant(0))
        with code.emit_loop(0, state.job_count, 1, [code.make_constant(0)]) as loop:
            division = self._divide(loop.counter, loop.carried[0])
            self._run_job(division)
            loop.carried = [division.chunks_so_far]
        free_scratch(self._frame)

    def _divide(self, job_index: Register, chunks_before: Register) -> _Division:
        words, tuning = get_word_address(self._state.jobs, job_index * JOB_WORDS), self._tuning
        job = Job(*(read_word(words, *field) for field in enumerate(_JOB_TYPES)))
        shares = job.work.emit_binary("udiv", tuning.share_work).call_intrinsic("smax", 1)
        shares = shares.call_intrinsic("smin", self._state.workers)
        # With n chunks, the smallest is 2 ** (1 - n) of its share.
        chunks = self._code.make_constant(1)
        for halvings in range(1, _MAX_CHUNKS):
            chunks += (job.work >= shares * (tuning.chunk_work << halvings)).convert("zext", "i64")
        return _Division(job_index, job, shares, chunks, chunks_before + shares * chunks)

    def _run_job(self, division: _Division) -> None:
        """Works on `division` until its job is finished.

        The worker runs its assigned shares, spins briefly, steals from the other shares, and then
        waits. The brief spin lets an owner that is slightly behind keep its share, and its cache
        locality.
        """
        code, tuning, owned = self._code, self._tuning, self._end - self._begin
        steal_start = owned + tuning.spins_before_stealing
        steal_end = steal_start + division.shares
        # After the last job, it is the pool that waits for the other threads.
        is_last = division.job_index.eq(self._state.job_count - 1)

        with code.do_while([code.make_constant(0)]) as loop:
            (iteration,) = loop.carried
            is_unfinished = load(self._shared, self._finished_jobs, "acquire") <= division.job_index
            should_continue = is_unfinished & ~(is_last & (iteration >= steal_end))
            with code.emit_if(should_continue):
                is_assigned = iteration < owned
                share = code.emit_if_else_value(
                    is_assigned,
                    lambda: self._begin + iteration,
                    lambda: (self._end + iteration - steal_start).emit_binary(
                        "urem", division.shares
                    ),
                )
                is_stealing = (iteration >= steal_start) & (iteration < steal_end)
                has_share = (is_assigned | is_stealing) & (share < division.shares)
                with code.emit_if(has_share):
                    self._drain(division, share)
                with code.emit_if(~has_share):
                    self._wait(iteration - steal_end)
            loop.condition, loop.carried = should_continue, [iteration + 1]

    def _wait(self, spin_count: Register) -> None:
        """Spins, yields and then sleeps as `spin_count` grows, as in a long serial loop."""
        code, waits = self._code, self._state.waits
        pause(code, self._machine)
        is_long = spin_count > self._tuning.spins_before_sleeping
        with code.emit_if(spin_count > self._tuning.spins_before_yielding, rare=True):
            with code.emit_if(is_long):
                code.call(read_word(waits, _SLEEP, "ptr"), [code.make_constant(1, "i32")])
            with code.emit_if(~is_long):
                code.call(read_word(waits, _YIELD, "ptr"), [])

    def _drain(self, division: _Division, share: Register) -> None:
        """Claims and runs the remaining chunks of `share`."""
        code, word = self._code, share * _LINE_WORDS + _TICKETS
        first_ticket = division.job_index * _MAX_CHUNKS

        with code.do_while([code.make_constant(0)]) as loop:
            (count,) = loop.carried
            seen = load(self._shared, word, "monotonic")
            chunk = (seen - first_ticket).call_intrinsic("smax", 0)
            has_chunk, ticket = chunk < division.chunks, get_word_address(self._shared, word)
            next_ticket, false = first_ticket + chunk + 1, code.make_constant(0, "i1")
            is_claimed = code.emit_if_value(
                has_chunk, lambda: compare_exchange(ticket, seen, next_ticket), false
            )
            with code.emit_if(is_claimed):
                self._run_chunk(division, share, chunk)
            loop.condition, loop.carried = has_chunk, [count + is_claimed.convert("zext", "i64")]
        (count,) = loop.carried
        with code.emit_if(count > 0):
            self._report(division, count)

    def _report(self, division: _Division, count: Register) -> None:
        """Adds `count` finished chunks.

        After a job's last chunk, all workers continue, or stop if one has failed.
        """
        code, state, status = self._code, self._state, read_word(self._frame, STATUS_WORD)
        with code.emit_if(status.ne(0), rare=True):
            # Only the first worker to fail reports, so that the words all describe one failure.
            is_first = compare_exchange(
                get_word_address(state.frame, STATUS_WORD), code.make_constant(0), status
            )
            with code.emit_if(is_first):
                for word in range(STATUS_WORD + 1, STATUS_WORD + FAILURE_WORDS):
                    store(state.frame, word, read_word(self._frame, word), "monotonic")
        counter = get_word_address(self._shared, _FINISHED_CHUNKS)
        before = code.assign(f"atomicrmw add {counter}, {count} acq_rel", "i64")
        with code.emit_if((before + count).eq(division.chunks_so_far)):
            has_failed = load(state.frame, STATUS_WORD, "monotonic").ne(0)
            finished = has_failed.select(state.job_count, division.job_index + 1)
            store(self._shared, self._finished_jobs, finished, "release")

    def _run_chunk(self, division: _Division, share: Register, chunk: Register) -> None:
        code, job = self._code, division.job
        with code.emit_if(job.small_phases > 0):
            code.call("run_alone", [self._frame, job.phase, job.small_phases])
        with code.emit_if(job.small_phases.eq(0)):
            # Rounded up, since a body rounds down: three shares of three rows get one each.
            share_span = [
                (share_index * _FULL_SHARE + division.shares - 1).emit_binary(
                    "udiv", division.shares
                )
                for share_index in (share, share + 1)
            ]
            chunk_span = [
                (chunk_index < division.chunks).select(
                    _FULL_SHARE - (code.make_constant(_FULL_SHARE) >> chunk_index), _FULL_SHARE
                )
                for chunk_index in (chunk, chunk + 1)
            ]
            _run_part(self._frame, job, share_span, chunk_span)


def _run_part(frame: Register, job: Job, share: list[Register], chunk: list[Register]) -> None:
    """Runs `chunk` of `share` of a large phase. Each is two points from 0 to _FULL_SHARE.

    A chunk takes its share's parts of the spread regions in sequence, rather than a small part of
    each: every call of a body restarts hardware prefetching.
    """
    code, spread_work = frame.code, job.work - job.queued_work

    def map_into_share(point: Register) -> Register:
        return share[0] + ((share[1] - share[0]) * point >> SHARE_BITS)

    def run(region: Register, before: list[Register]) -> list[Register]:
        work, spread = read_region_work(frame, region), is_spread(region)
        total, start = spread.select(spread_work, job.queued_work), spread.select(*before)
        ends = []
        for point in chunk:
            scaled_work = (
                spread.select(point, map_into_share(point)).as_double() * total.as_double()
            )
            part = (scaled_work - start.as_double() * _FULL_SHARE) / work.as_double()
            part = (part < 0).select(0, (part > _FULL_SHARE).select(_FULL_SHARE, part))
            part = part.convert("fptosi", "i64")
            ends.append(spread.select(map_into_share(part), part))
        with code.emit_if(ends[0] < ends[1]):
            call_region(frame, region, *ends)
        return [before[0] + spread.select(work, 0), before[1] + spread.select(0, work)]

    # What is carried is the work in the spread regions so far, and in the queued ones.
    visit_regions(job.phase, run, [code.make_constant(0)] * 2)
