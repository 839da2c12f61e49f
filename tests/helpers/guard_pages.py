"""Tensors next to unreadable memory, where a stray access ends the process."""

import ctypes
import mmap

import torch


def copy_next_to_guard_page(tensor, at_the_end):
    """Copies `tensor` to just before an unreadable page if `at_the_end`, else just after one."""
    size, page = tensor.untyped_storage().nbytes(), mmap.PAGESIZE
    pages = -(-size // page)
    memory = mmap.mmap(-1, (pages + 2) * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for guard in (start, start + (pages + 1) * page):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), page, 0) == 0
    offset = page + (pages * page - size if at_the_end else 0)
    flat = torch.frombuffer(
        memory, dtype=tensor.dtype, count=size // tensor.itemsize, offset=offset
    )
    return flat.as_strided(tensor.shape, tensor.stride()).copy_(tensor)
