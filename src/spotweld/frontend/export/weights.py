"""Lays a program's weights out in the data of its file."""

from __future__ import annotations

import torch
from torch import Tensor

from spotweld.runtime.arenas import ALIGNMENT
from spotweld.runtime.saved.signature import Array


def get_memory_key(value: Tensor) -> object:
    """Returns a key that two live tensors share only if they are the same view of one memory."""
    layout = value.dtype, value.shape, value.stride()
    return value.data_ptr(), layout, value.is_conj(), value.is_neg()


class WeightLayout:
    def __init__(self) -> None:
        self.chunks: list[tuple[int, Array]] = []
        self._end = 0
        # Weights that are tied are stored once. Each is kept, so that its address stays its own.
        self._offsets: dict[object, tuple[int, Tensor]] = {}

    def add(self, value: Tensor, strides: tuple[int, ...]) -> int:
        """Adds `value` with `strides`, unless it is already stored, and returns its byte offset."""
        key = get_memory_key(value), strides
        if key not in self._offsets:
            self._offsets[key] = self._end, value
            self.chunks.append((self._end, _get_storage_bytes(value, strides)))
            self._end += len(self.chunks[-1][1]) + ALIGNMENT
            self._end -= self._end % ALIGNMENT
        return self._offsets[key][0]


def _get_storage_bytes(value: Tensor, strides: tuple[int, ...]) -> Array:
    last = sum((size - 1) * stride for size, stride in zip(value.shape, strides, strict=True))
    count = last + 1 if value.numel() else 0
    if value.stride() != strides or value.is_neg() or value.is_conj():
        # Any gaps go into the file too, and must not hold what the memory did before.
        value = torch.zeros(count, dtype=value.dtype).as_strided(value.shape, strides).copy_(value)
    return value.as_strided([count], [1]).view(torch.uint8).numpy()
