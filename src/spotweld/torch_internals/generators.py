"""PyTorch's CPU generators: the addresses of the mutex and the Mersenne Twister state."""

from __future__ import annotations

import ctypes
import functools
import platform
import sys

import torch

# The size of a pthread_mutex_t, which is all that a std::mutex holds on Linux.
_MUTEX_BYTES = {"x86_64": 40, "aarch64": 48}.get(platform.machine(), 0)


class _GeneratorImpl(ctypes.Structure):
    """The start of at::CPUGeneratorImpl, as far as the first field of its at::mt19937."""

    _fields_ = (
        ("virtual_table", ctypes.c_void_p),
        ("reference_counts", ctypes.c_uint64),
        ("mutex", ctypes.c_uint8 * _MUTEX_BYTES),
        ("device", ctypes.c_int8 * 2),
        ("dispatch_keys", ctypes.c_uint64),
        ("python_object", ctypes.c_void_p),
        ("seed", ctypes.c_uint64),
    )


@functools.cache
def has_known_layout() -> bool:
    """Returns whether `_GeneratorImpl` matches this build, by reading a new generator."""
    if sys.platform != "linux" or not _MUTEX_BYTES:
        return False
    seed = 0x0123_4567_89AB_CDEF
    generator = torch.Generator().manual_seed(seed)
    if not hasattr(generator, "_cdata"):
        return False
    fields = _GeneratorImpl.from_address(generator._cdata)
    is_unlocked, is_on_cpu = not any(fields.mutex), fields.device[:] == [0, -1]
    return is_unlocked and is_on_cpu and bool(fields.seed == seed)


def get_mutex_and_state_addresses(generator: torch.Generator) -> tuple[int, int]:
    """Returns the addresses of the mutex of `generator`, and of the state that it protects.

    PyTorch holds that mutex whenever it generates random numbers.
    """
    start = generator._cdata  # type: ignore[attr-defined]
    return start + _GeneratorImpl.mutex.offset, start + _GeneratorImpl.seed.offset
