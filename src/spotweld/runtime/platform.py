"""Functions that depend on the operating system."""

from __future__ import annotations

import ctypes
import mmap
import sys
from functools import cache

# From this size on, the page faults of a fresh buffer cost more than a kernel's work on it.
HUGE_BUFFER_BYTES = 4 << 20


@cache
def load_c_library() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)


def get_symbol_address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def get_heap_functions() -> dict[str, int]:
    return {name: get_symbol_address(load_c_library(), name) for name in ("malloc", "free")}


def get_wait_functions() -> tuple[int, int]:
    """Returns the addresses of the C functions that yield the processor and that sleep."""
    if sys.platform == "win32":
        kernel = ctypes.CDLL("kernel32")
        return get_symbol_address(kernel, "SwitchToThread"), get_symbol_address(kernel, "Sleep")
    return get_symbol_address(load_c_library(), "sched_yield"), get_symbol_address(
        load_c_library(), "usleep"
    )


def request_huge_pages(address: int, size: int) -> None:
    """Advises huge pages for `size` bytes at `address`. The system may ignore the advice."""
    if sys.platform == "linux" and size >= HUGE_BUFFER_BYTES:
        start = address + -address % mmap.PAGESIZE
        length = ctypes.c_size_t(address + size - start & -mmap.PAGESIZE)
        load_c_library().madvise(ctypes.c_void_p(start), length, mmap.MADV_HUGEPAGE)
