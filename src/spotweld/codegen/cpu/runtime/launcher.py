"""The native function that launches every group of CPU kernels: a builtin driven by a table.

It reads its arguments into a frame, and computes each phase's work at this call's sizes. A launch
with little work stays on the calling thread. Any other becomes a list of jobs for the thread pool.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from spotweld.binaries import TableHeader
from spotweld.codegen.cpu.runtime.tables import (
    FAILURE_WORDS,
    FIRST_ARGUMENT,
    STATUS_WORD,
    free_scratch,
    get_first_phase,
    get_next_phase,
    get_word_address,
    is_spread,
    read_header,
    read_region_work,
    read_word,
    visit_regions,
    write_word,
)
from spotweld.codegen.cpu.runtime.workers import (
    JOB_WORDS,
    Job,
    ParallelFor,
    RunState,
    define_workers,
    run_on_pool,
)
from spotweld.codegen.cpu.tuning import Tuning, get_tuning
from spotweld.codegen.llvm import Function, Module, Register
from spotweld.codegen.machine import Machine


@functools.cache
def compile_launcher(machine: Machine) -> bytes:
    module = Module()
    define_workers(module, machine)
    _define_launch(module, get_tuning(machine))
    return machine.compile_to_object(str(module))


class Run(NamedTuple):
    first_phase: Register
    phases: Register
    frame: Register
    frame_words: Register


class Pool(NamedTuple):
    """Emits the uses of a pool of threads."""

    thread_count: Callable[[], Register]
    parallel_for: ParallelFor
    waits: Register  # As in a RunState.


class _Totals(NamedTuple):
    jobs: Register
    work: Register
    divisible_work: Register  # In the phases that are large enough for two threads.
    max_phase_work: Register  # Of any phase.


def _define_launch(module: Module, tuning: Tuning) -> None:
    """A METH_FASTCALL function. Its `self` is a tuple, led by the table and an address reader.

    If the table has no phases, it only returns the arguments' words as bytes.
    """
    code = Function(module, "launch", ("ptr", "ptr", "i64"))
    owner, arguments, count = code.parameters
    table = code.call("PyBytes_AsString", [_get_tuple_item(owner, 0)], "ptr")
    frame_words, tensors = count + FIRST_ARGUMENT, read_header(table, "tensors")
    frame = code.assign(f"alloca i64, {frame_words}", "ptr")
    code.store(frame, code.make_constant(0, "i64", FIRST_ARGUMENT))
    with code.emit_loop(0, tensors) as loop:
        destination = get_word_address(frame, loop.counter + FIRST_ARGUMENT)
        _read_address(owner, table, read_word(arguments, loop.counter, "ptr"), destination)
    with code.emit_loop(tensors, count) as loop:
        integer = _as_integer(read_word(arguments, loop.counter, "ptr"))
        write_word(frame, loop.counter + FIRST_ARGUMENT, integer)
    phases = read_header(table, "phases")
    with code.emit_if(phases.eq(0)):
        words = [get_word_address(frame, FIRST_ARGUMENT), count * 8]
        code.emit(f"ret {code.call('PyBytes_FromStringAndSize', words, 'ptr')}")
    run = Run(get_first_phase(table), phases, frame, frame_words)
    run_phases(run, _wrap_pytorch_pool(table), tuning, functools.partial(_release_gil, tuning))
    code.finish(_build_return_value(frame))


def run_phases(
    run: Run, pool: Pool, tuning: Tuning, around: Callable[[Register], AbstractContextManager[Any]]
) -> None:
    """Emits the phases of `run`, within the context that `around` returns for their total work."""
    code, frame = run.frame.code, run.frame
    jobs = code.assign(f"alloca i64, {run.phases * JOB_WORDS}", "ptr")
    totals = _list_jobs(run, jobs, tuning)
    workers = _choose_worker_count(pool, totals, tuning)
    with around(totals.work):
        with code.emit_if(workers <= 1):
            code.call("run_alone", [frame, run.first_phase, run.phases])
            free_scratch(frame)
        with code.emit_if(workers > 1):
            state = RunState(pool.waits, frame, run.frame_words, jobs, totals.jobs, workers)
            run_on_pool(state, pool.parallel_for)


@contextmanager
def _release_gil(tuning: Tuning, work: Register) -> Iterator[None]:
    code, is_long = work.code, work > tuning.long_work
    null = Register(code, "null", "ptr")
    state = code.emit_if_value(is_long, lambda: code.call("PyEval_SaveThread", [], "ptr"), null)
    yield
    with code.emit_if(is_long):
        code.call("PyEval_RestoreThread", [state])


def _wrap_pytorch_pool(table: Register) -> Pool:
    code = table.code

    def read_thread_count() -> Register:
        result = code.allocate_stack("i32", 1)
        code.call(read_header(table, "thread_count", "ptr"), [result])
        return code.load(result, "i32").convert("zext", "i64")

    def call_parallel_for(workers: Register, work: Register, shared: Register) -> None:
        arguments = [code.make_constant(0), workers, code.make_constant(1), work, shared]
        code.call(read_header(table, "parallel_for", "ptr"), arguments)

    waits = get_word_address(table, TableHeader._fields.index("yield_thread"))
    return Pool(read_thread_count, call_parallel_for, waits)


def _build_return_value(frame: Register) -> Register:
    """Returns Python's 0 if every check passed, and otherwise `frame`'s failure words as bytes."""
    code, status = frame.code, read_word(frame, STATUS_WORD)
    words = [get_word_address(frame, STATUS_WORD), code.make_constant(8 * FAILURE_WORDS)]
    return code.emit_if_else_value(
        status.eq(0),
        lambda: code.call("PyLong_FromLongLong", [status], "ptr"),
        lambda: code.call("PyBytes_FromStringAndSize", words, "ptr"),
    )


def _get_tuple_item(owner: Register, index: int) -> Register:
    return owner.code.call("PyTuple_GetItem", [owner, owner.code.make_constant(index)], "ptr")


def _as_integer(python_int: Register) -> Register:
    return python_int.code.call("PyLong_AsLongLong", [python_int], "i64")


def _read_address(
    owner: Register, table: Register, tensor: Register, destination: Register
) -> None:
    """Stores the data pointer of `tensor` at `destination`.

    The two known types are read natively. Any other goes through Python, which may raise.
    """
    code = table.code
    kind = code.load(code.compute_address(tensor, "i8", read_header(table, "type_offset")), "i64")
    is_known = kind.eq(read_header(table, "tensor_type"))
    is_known |= kind.eq(read_header(table, "parameter_type"))

    def read_natively() -> Register:
        handle = code.compute_address(tensor, "i8", read_header(table, "handle_offset"))
        return code.call(read_header(table, "read_address", "ptr"), [handle, destination], "i32")

    with code.emit_if(
        code.emit_if_value(is_known, read_natively, code.make_constant(1, "i32")).ne(0), rare=True
    ):
        address = code.call("PyObject_CallOneArg", [_get_tuple_item(owner, 1), tensor], "ptr")
        with code.emit_if(address.convert("ptrtoint", "i64").eq(0)):
            code.emit(f"ret {address}")
        code.store(destination, _as_integer(address))
        code.call("Py_DecRef", [address])


def _list_jobs(run: Run, jobs: Register, tuning: Tuning) -> _Totals:
    """Fills `jobs`: one per large phase, and a single-threaded one per sequence of small phases."""
    code, frame, zero = jobs.code, run.frame, jobs.code.make_constant(0)

    def accumulate_work(region: Register, sums: list[Register]) -> list[Register]:
        work = read_region_work(frame, region)
        return [sums[0] + work, sums[1] + is_spread(region).select(0, work)]

    initial = [run.first_phase, run.first_phase, zero, zero, zero, zero, zero]
    with code.emit_loop(0, run.phases, 1, initial) as loop:
        # `first_small_phase` starts the last `small_phases` phases, which were all small.
        phase, first_small_phase, small_phases, count, total, divisible, max_work = loop.carried
        work, queued = visit_regions(phase, accumulate_work, [zero, zero])
        is_small = work < 2 * tuning.share_work
        continues = is_small & (small_phases > 0)
        count, first_small_phase = (
            continues.select(count, count + 1),
            continues.select(first_small_phase, phase),
        )
        small_phases = is_small.select(small_phases + 1, 0)
        work_to_divide = is_small.select(0, work)
        for index, value in enumerate(Job(first_small_phase, small_phases, work_to_divide, queued)):
            write_word(jobs, (count - 1) * JOB_WORDS + index, value)
        sums = total + work, divisible + work_to_divide, max_work.call_intrinsic("smax", work)
        loop.carried = [get_next_phase(phase), first_small_phase, small_phases, count, *sums]
    return _Totals(*loop.carried[3:])


def _choose_worker_count(pool: Pool, totals: _Totals, tuning: Tuning) -> Register:
    code, grain = totals.work.code, tuning.thread_work

    def compute_worker_limit() -> Register:
        threads = pool.thread_count()
        max_woken = totals.divisible_work.ceiling_divide(grain)
        max_shares = totals.max_phase_work.emit_binary("udiv", tuning.share_work)
        return threads.call_intrinsic("smin", max_woken).call_intrinsic("smin", max_shares)

    return code.emit_if_value(
        totals.divisible_work > 2 * grain, compute_worker_limit, code.make_constant(1)
    )
