"""The functions that generated programs call, besides kernels and fallback ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from spotweld.binaries import CompiledFunction
from spotweld.errors import OverlappingInputsError
from spotweld.graph.dtypes import DTYPES
from spotweld.runtime.arenas import ALIGNMENT, borrow_arena, return_arena
from spotweld.runtime.failures import fail
from spotweld.runtime.platform import request_huge_pages
from spotweld.torch_internals.devices import empty_cpu, empty_cuda, reinterpret


def conform(
    tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, op: str
) -> torch.Tensor:
    """Returns `tensor`, a result of `op`, with the traced `strides` that kernels use."""
    if (tuple(tensor.shape), tensor.dtype) != (tuple(shape), dtype):
        raise RuntimeError(
            f"{op} returned {tensor.dtype} {list(tensor.shape)}, but its fake implementation "
            f"promised {dtype} {list(shape)}"
        )
    layout = zip(shape, strides, tensor.stride(), strict=True)
    if 0 in shape or all(size == 1 or expected == actual for size, expected, actual in layout):
        return tensor
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy = torch.empty_strided(shape, strides, dtype=dtype, device=tensor.device)
    copy[distinct] = tensor[distinct]
    return copy


def get_real_view(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a real view of the complex `tensor`, with a last dimension for the two parts."""
    return tensor.unsqueeze(-1).view(tensor.dtype.to_real())


def check_overlap(addresses: Sequence[int], sizes: Sequence[int], written: int) -> None:
    """Raises if one of the first `written` byte ranges shares a byte with any other."""
    any_end = written_end = 0
    for index in sorted(range(len(sizes)), key=addresses.__getitem__):
        start, is_written = addresses[index], index < written
        if sizes[index] > 0:
            if start < (any_end if is_written else written_end):
                raise OverlappingInputsError("an input that is modified overlaps another input")
            any_end = max(any_end, start + sizes[index])
            written_end = max(written_end, start + sizes[index]) if is_written else written_end


def as_function(run: CompiledFunction) -> Callable[..., tuple[Any, ...]]:
    return lambda *arguments: tuple(run(list(arguments)))


def _allocate_torch_arena(size: int) -> tuple[torch.Tensor, int]:
    arena = empty_cpu((size + ALIGNMENT,), (1,), torch.uint8)
    request_huge_pages(arena.data_ptr(), size)
    return arena, arena.data_ptr() + -arena.data_ptr() % ALIGNMENT


PRELUDE: dict[str, Any] = {
    "borrow_arena": borrow_arena,
    "return_arena": return_arena,
    "empty_cpu": empty_cpu,
    "empty_cuda": empty_cuda,
    "reinterpret": reinterpret,
    "request_huge_pages": request_huge_pages,
    "conform": conform,
    "pairs_of": get_real_view,
    "check_overlap": check_overlap,
    "fail": fail,
    **{name: getattr(torch, name) for name in DTYPES},
}
# The profiler counts only PyTorch's allocations, so while it records, each arena is one of those.
PROFILED_ARENAS = {"borrow_arena": _allocate_torch_arena, "return_arena": lambda *_: None}
