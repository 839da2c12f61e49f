"""Generates the thread that replaces a file's mapping with a copy before the file is written.

Linux suspends a process that opens or truncates a leased file for writing, and signals the lease's
holder. The handler cannot be Python's, because the writer may be a thread that holds the GIL.
"""

from __future__ import annotations

import fcntl
import mmap

from llvmlite import ir

from spotweld.runtime.saved.host.builder import WORD, FunctionBuilder, to_word
from spotweld.runtime.saved.host.pthreads import SIGNAL_SET_WORDS
from spotweld.runtime.saved.host.records import LEASE_SIGNAL, LeaseField, LeaseState, ThreadField

# From Linux's headers. Python does not export these.
_F_SETOWN_EX, _F_OWNER_TID = 15, 0
_MREMAP_MAYMOVE, _MREMAP_FIXED = 1, 2
_SYS_GETTID = {"x86_64": 186, "aarch64": 178}


def define_leases(module: ir.Module, architecture: str) -> None:
    _define_read_file(module)
    _define_copy_mapping(module)
    _define_detach(module)
    _define_watch_lease(module, architecture)

    code = FunctionBuilder(module, "spotweld_stop_watching", 2)
    lease, thread = code.parameters
    code.store_word(lease, LeaseField.IS_STOPPING, 1)
    code.call_int("pthread_kill", code.load_word(thread, ThreadField.HANDLE), LEASE_SIGNAL)
    code.return_word()

    code = FunctionBuilder(module, "spotweld_close_lease", 1)
    code.call_int("close", code.load_word(code.parameters[0], LeaseField.DESCRIPTOR))
    code.return_word()


def _define_read_file(module: ir.Module) -> None:
    """Returns 1 if it has read `size` bytes. Unlike `memcpy`, it survives a truncated file."""
    code = FunctionBuilder(module, "read_file", 3)
    descriptor, destination, size = code.parameters
    position = code.allocate_words(1)
    code.store_word(position, 0, 0)
    with code.emit_loop():
        offset = code.load_word(position)
        with code.emit_if(offset, "==", size):
            code.return_word(1)
        remainder = code.add(destination, offset), code.sub(size, offset)
        byte_count = code.call_word("pread", descriptor, *remainder, offset)
        with code.emit_if(byte_count, "<=", 0):
            code.return_word(0)
        code.store_word(position, 0, code.add(offset, byte_count))


def _define_copy_mapping(module: ir.Module) -> None:
    """Returns 1 on success. `mremap` swaps the pages atomically, so calls may be running."""
    code = FunctionBuilder(module, "copy_mapping", 1)
    fields = LeaseField.DESCRIPTOR, LeaseField.ADDRESS, LeaseField.SIZE
    descriptor, address, size = (code.load_word(code.parameters[0], field) for field in fields)
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    copy = code.call_word("mmap", 0, size, protection, flags, -1, 0)
    with code.emit_if(copy, "==", -1):
        code.return_word(0)
    code.call_word("request_huge_pages", copy, size)
    with code.emit_if(code.call_word("read_file", descriptor, copy, size), "!=", 0):
        moved = code.call_word("mremap", copy, size, size, _MREMAP_MAYMOVE | _MREMAP_FIXED, address)
        with code.emit_if(moved, "==", address):
            code.return_word(1)
    code.call_int("munmap", copy, size)
    code.return_word(0)


def _define_detach(module: ir.Module) -> None:
    """`spotweld_detach` copies the mapping, admits writers, and records the outcome."""
    code = FunctionBuilder(module, "spotweld_detach", 1)
    (lease,) = code.parameters
    is_copied = code.compare(code.call_word("copy_mapping", lease), "!=", 0)
    # Unlocking fails if the kernel has revoked the lease, and so has already admitted the writer.
    descriptor = code.load_word(lease, LeaseField.DESCRIPTOR)
    status = code.call_int("fcntl", descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    is_intact = code.and_(is_copied, code.compare(status, "==", 0))
    state = code.select(is_intact, to_word(LeaseState.PRIVATE), to_word(LeaseState.LOST))
    code.store_word(lease, LeaseField.STATE, state)
    code.return_word()


def _define_watch_lease(module: ir.Module, architecture: str) -> None:
    """`spotweld_watch_lease` directs the lease's signal to its own thread, and waits for it.

    It queries the lease before each wait, so a writer that came earlier is not missed.
    """
    code = FunctionBuilder(module, "spotweld_watch_lease", 2)
    lease, _ = code.parameters
    signals, owner = code.allocate_words(SIGNAL_SET_WORDS), code.allocate_words(1)
    descriptor = code.load_word(lease, LeaseField.DESCRIPTOR)
    # A `struct f_owner_ex` is two `int`s. Before 2.30, glibc has no `gettid`.
    thread_id = code.call_word("syscall", _SYS_GETTID[architecture])
    code.store_word(owner, 0, code.or_(code.shl(thread_id, WORD(32)), WORD(_F_OWNER_TID)))
    code.call_int("fcntl", descriptor, _F_SETOWN_EX, owner)
    code.call_int("sigemptyset", signals)
    code.call_int("sigaddset", signals, LEASE_SIGNAL)
    with code.emit_loop():
        with code.emit_if(code.load_word(lease, LeaseField.IS_STOPPING), "!=", 0):
            code.return_word()
        lease_type = code.call_int("fcntl", descriptor, fcntl.F_GETLEASE)
        with code.emit_if(lease_type, "!=", fcntl.F_RDLCK):
            code.return_word(code.call_word("spotweld_detach", lease))
        code.call_int("sigwaitinfo", signals, 0)
