"""Generates the functions that start, stop and wake POSIX threads."""

from __future__ import annotations

import signal
import sys

from llvmlite import ir

from spotweld.runtime.saved.host.builder import WORD, FunctionBuilder, Value
from spotweld.runtime.saved.host.records import (
    SEMAPHORE_CONDITION,
    SEMAPHORE_COUNT,
    SEMAPHORE_MUTEX,
    ThreadField,
)

SIGNAL_SET_WORDS = 16


def define_threads(module: ir.Module) -> None:
    _define_semaphore(module)
    _define_start_thread(module)
    _define_join_thread(module)


def _get_primitives(code: FunctionBuilder, semaphore: Value) -> tuple[Value, Value]:
    mutex = code.get_address(semaphore, SEMAPHORE_MUTEX)
    return mutex, code.get_address(semaphore, SEMAPHORE_CONDITION)


def _define_semaphore(module: ir.Module) -> None:
    """Unlike `sem_t`, a condition variable exists on macOS, and is never interrupted."""
    code = FunctionBuilder(module, "spotweld_wait", 1)
    (semaphore,) = code.parameters
    mutex, condition = _get_primitives(code, semaphore)
    code.call_int("pthread_mutex_lock", mutex)
    with code.emit_loop():
        count = code.load_word(semaphore, SEMAPHORE_COUNT)
        with code.emit_if(count, ">", 0):
            code.store_word(semaphore, SEMAPHORE_COUNT, code.sub(count, WORD(1)))
            code.call_int("pthread_mutex_unlock", mutex)
            code.return_word()
        code.call_int("pthread_cond_wait", condition, mutex)

    code = FunctionBuilder(module, "spotweld_wake", 1)
    (semaphore,) = code.parameters
    mutex, condition = _get_primitives(code, semaphore)
    code.call_int("pthread_mutex_lock", mutex)
    count = code.load_word(semaphore, SEMAPHORE_COUNT)
    code.store_word(semaphore, SEMAPHORE_COUNT, code.add(count, WORD(1)))
    code.call_int("pthread_mutex_unlock", mutex)
    code.call_int("pthread_cond_signal", condition)
    code.return_word()


def _define_start_thread(module: ir.Module) -> None:
    """`spotweld_start_thread(thread, name)` returns the error number of `pthread_create`.

    The new thread inherits a mask of all signals, so that they reach the application's threads.
    """
    entry = FunctionBuilder(module, "run_thread", 1)
    fields = ThreadField.FUNCTION, ThreadField.ARGUMENT, ThreadField.INDEX
    entry.call_void(*(entry.load_word(entry.parameters[0], field) for field in fields))
    entry.return_word()

    code = FunctionBuilder(module, "spotweld_start_thread", 2)
    thread, name = code.parameters
    all_signals, old_mask = (code.allocate_words(SIGNAL_SET_WORDS) for _ in range(2))
    mutex, condition = _get_primitives(code, code.get_address(thread, ThreadField.SEMAPHORE))
    code.call_int("pthread_mutex_init", mutex, 0)
    code.call_int("pthread_cond_init", condition, 0)
    code.call_int("sigfillset", all_signals)
    code.call_int("pthread_sigmask", signal.SIG_SETMASK, all_signals, old_mask)
    handle = code.get_address(thread, ThreadField.HANDLE)
    error = code.call_int("pthread_create", handle, 0, code.ptrtoint(entry.function, WORD), thread)
    code.call_int("pthread_sigmask", signal.SIG_SETMASK, old_mask, 0)
    with code.emit_if(error, "==", 0):
        code.store_word(thread, ThreadField.PROCESS_ID, code.call_int("getpid"))
        if sys.platform == "linux":
            code.call_int("pthread_setname_np", code.load_word(handle), name)
    code.return_word(error)


def _define_join_thread(module: ir.Module) -> None:
    """`spotweld_join_thread` ignores a thread that never started or belongs to a parent process."""
    code = FunctionBuilder(module, "spotweld_join_thread", 1)
    (thread,) = code.parameters
    process_id = code.load_word(thread, ThreadField.PROCESS_ID)
    with code.emit_if(process_id, "==", code.call_int("getpid")):
        stop = code.load_word(thread, ThreadField.STOP)
        code.call_void(stop, code.load_word(thread, ThreadField.ARGUMENT), thread)
        code.call_int("pthread_join", code.load_word(thread, ThreadField.HANDLE), 0)
    code.return_word()
