"""What PyTorch's own compiler does around a capture, which `torch.cuda.graph` leaves out."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def use_private_blas_workspace() -> Iterator[None]:
    """Makes a capture allocate cuBLAS's workspace in its own pool, and share it with no other.

    Graphs captured on one stream would otherwise all point to one workspace, which is freed when
    any of them is dropped.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def release_pool_of_failed_capture(device: torch.device, pool: Any) -> None:
    """Releases `pool`, unless this PyTorch may do so itself, as later and ROCm versions may."""
    if torch.__version__ < "2.13.1" and not torch.version.hip:
        with contextlib.suppress(RuntimeError):  # Some versions have stopped allocating from it.
            torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)
