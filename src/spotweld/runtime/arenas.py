"""Allocates and caches the arena for the intermediates of consecutive CPU kernels.

The page faults of a few fresh megabytes cost more than the kernels that fill them, so the last
arena is kept for the next call of any program. A call that finds none allocates a new one.
"""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy

# A larger arena is freed after use.
MAX_RETAINED_BYTES = 64 << 20
ALIGNMENT = 128

# Taking from a deque is atomic, so two threads never get the same arena.
_idle: deque[tuple[Any, int]] = deque(maxlen=1)


def borrow_arena(size: int) -> tuple[Any, int]:
    """Returns an array, and an aligned address in it that at least `size` bytes follow."""
    try:
        idle_arena = _idle.pop()
        if len(idle_arena[0]) >= size + ALIGNMENT:
            return idle_arena
        del idle_arena
    except IndexError:
        pass
    return allocate_aligned_block(size)


def allocate_aligned_block(size: int) -> tuple[Any, int]:
    # NumPy requests huge pages for large allocations.
    block = numpy.empty(size + ALIGNMENT, numpy.uint8)
    address = block.ctypes.data
    return block, address + -address % ALIGNMENT


def return_arena(arena: Any, address: int) -> None:
    if len(arena) <= MAX_RETAINED_BYTES:
        _idle.append((arena, address))
