"""The thread pool of a saved program, which cannot use a framework's.

Each thread has a mailbox. A caller offers its work in each, runs its part, and withdraws the offers
that no thread has taken, so it never waits for a thread to wake. A second caller that finds the
pool busy runs single-threaded.
"""

from __future__ import annotations

from spotweld.codegen.cpu.runtime.atomics import compare_exchange, exchange, load, pause, store
from spotweld.codegen.cpu.runtime.tables import get_word_address, read_word, write_word
from spotweld.codegen.cpu.tuning import get_tuning
from spotweld.codegen.llvm import Function, Module, Register
from spotweld.codegen.machine import Machine
from spotweld.saved_interface import PARALLEL_FOR, POOL_LINE_WORDS, SERVE, STOP, PoolHeader

# The words of the pool's second line.
_IS_BUSY, _WORK, _SHARED = range(POOL_LINE_WORDS, POOL_LINE_WORDS + 3)
# The states of a mailbox, which is the word after its thread's semaphore.
_IDLE, _ASLEEP, _OFFERED, _WORKING, _STOPPED = range(5)


def define_pool(module: Module, machine: Machine) -> None:
    _define_parallel_for(module, machine)
    _define_serve(module, machine)
    code = Function(module, STOP, ("ptr",))
    (pool,) = code.parameters
    with code.emit_loop(1, _read_field(pool, "threads")) as loop:
        _post(pool, loop.counter, _STOPPED)
    code.finish()


def _read_field(pool: Register, name: str, element: str = "i64") -> Register:
    return read_word(pool, PoolHeader._fields.index(name), element)


def _get_thread_line(pool: Register, thread: Register) -> Register:
    return get_word_address(pool, (thread + 1) * POOL_LINE_WORDS)


def _transition_state(line: Register, old: int, new: int) -> Register:
    constant = line.code.make_constant
    return compare_exchange(get_word_address(line, 1), constant(old), constant(new), "acq_rel")


def _post(pool: Register, thread: Register, state: int) -> None:
    code, line = pool.code, _get_thread_line(pool, thread)
    with code.emit_if(exchange(get_word_address(line, 1), code.make_constant(state)).eq(_ASLEEP)):
        code.call(_read_field(pool, "wake", "ptr"), [read_word(line, 0, "ptr")])


def _define_parallel_for(module: Module, machine: Machine) -> None:
    code = Function(module, PARALLEL_FOR, ("ptr", "i64", "ptr", "ptr"))
    pool, count, work, shared = code.parameters
    zero, one = code.make_constant(0), code.make_constant(1)
    is_acquired = compare_exchange(get_word_address(pool, _IS_BUSY), zero, one, "acquire")
    with code.emit_if(is_acquired):
        write_word(pool, _WORK, work)
        write_word(pool, _SHARED, shared)
        with code.emit_loop(1, count) as loop:
            _post(pool, loop.counter, _OFFERED)
    code.call(work, [zero, is_acquired.select(one, count), shared])
    with code.emit_if(is_acquired):
        with code.emit_loop(1, count) as loop:
            _withdraw(pool, _get_thread_line(pool, loop.counter), machine)
        store(pool, _IS_BUSY, zero, "release")
    code.finish()


def _withdraw(pool: Register, line: Register, machine: Machine) -> None:
    """Withdraws the offer in `line`, or else waits until the thread that took it has finished."""
    code = pool.code
    with (
        code.emit_if(~_transition_state(line, _OFFERED, _IDLE)),
        code.do_while([code.make_constant(0)]) as loop,
    ):
        (spin_count,) = loop.carried
        pause(code, machine)
        with code.emit_if(spin_count > get_tuning(machine).spins_before_yielding, rare=True):
            code.call(_read_field(pool, "yield_thread", "ptr"), [])
        loop.condition, loop.carried = load(line, 1, "acquire").eq(_WORKING), [spin_count + 1]


def _define_serve(module: Module, machine: Machine) -> None:
    code = Function(module, SERVE, ("ptr", "i64"))
    pool, thread = code.parameters
    line = _get_thread_line(pool, thread)

    with code.do_while([code.make_constant(0)]) as loop:
        (idle_spin_count,) = loop.carried
        state, false = load(line, 1, "acquire"), code.make_constant(0, "i1")
        has_work = code.emit_if_value(
            state.eq(_OFFERED), lambda: _transition_state(line, _OFFERED, _WORKING), false
        )
        with code.emit_if(has_work):
            shared = read_word(pool, _SHARED, "ptr")
            code.call(read_word(pool, _WORK, "ptr"), [thread, thread + 1, shared])
            store(line, 1, code.make_constant(_IDLE), "release")
        should_sleep = ~has_work & (idle_spin_count > get_tuning(machine).idle_spins)
        with code.emit_if(
            code.emit_if_value(should_sleep, lambda: _transition_state(line, _IDLE, _ASLEEP), false)
        ):
            semaphore = read_word(line, 0, "ptr")
            code.call(_read_field(pool, "wait", "ptr"), [semaphore, code.make_constant(1, "i32")])
        pause(code, machine)
        loop.condition, loop.carried = (
            state.ne(_STOPPED),
            [(has_work | should_sleep).select(0, idle_spin_count + 1)],
        )
    code.finish()
