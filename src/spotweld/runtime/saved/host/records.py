"""The layouts of the 64-bit words that Python shares with the host's native code."""

from __future__ import annotations

from enum import IntEnum

# Increment it after any change to the generated code or to these layouts. The loader then ignores
# the host code in older files.
REVISION = 1

# A semaphore is a count, a pthread_mutex_t and a pthread_cond_t, of up to 64 bytes each.
SEMAPHORE_COUNT, SEMAPHORE_MUTEX, SEMAPHORE_CONDITION, SEMAPHORE_WORDS = 0, 1, 9, 17


class ThreadField(IntEnum):
    """A thread runs `FUNCTION(ARGUMENT, INDEX)`, which returns after `STOP(ARGUMENT, thread)`."""

    FUNCTION = 0
    STOP = 1
    ARGUMENT = 2
    INDEX = 3
    HANDLE = 4
    PROCESS_ID = 5  # Zero until the thread has started.
    SEMAPHORE = 6


THREAD_WORDS = ThreadField.SEMAPHORE + SEMAPHORE_WORDS
# Linux's SIGURG. Unlike SIGIO, it is ignored by default, so it is harmless to any other thread.
LEASE_SIGNAL = 23


class LeaseField(IntEnum):
    """A file's mapping, and the descriptor whose read lease keeps writers waiting."""

    DESCRIPTOR = 0
    ADDRESS = 1
    SIZE = 2
    STATE = 3
    IS_STOPPING = 4


class LeaseState(IntEnum):
    SHARED = 0  # The pages are the file's.
    PRIVATE = 1  # They have been replaced with a copy.
    LOST = 2  # The copy failed, or the kernel revoked the lease before it was complete.
