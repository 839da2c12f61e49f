"""Allocation and streams, without the cost that the public functions add to every call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

_guards: Any = torch._C._dynamo.guards

empty_cpu = _guards._empty_strided_cpu
# Takes a tensor, a shape, strides and an offset. Autograd does not track the result as a view.
reinterpret = _guards._reinterpret_tensor
# The attribute of torch.autograd.profiler that says whether it is recording.
PROFILER_FLAG = "_is_profiler_enabled"


def empty_cuda(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, index: int) -> Any:
    """Allocates on device `index`. The fast allocator can use only the current device."""
    if torch._C._cuda_getDevice() == index:
        return _guards._empty_strided_cuda(shape, strides, dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=torch.device("cuda", index))


def get_current_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)
