"""Turns selection by a mask into `nonzero` and a gather, for which a saved program has code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def get_mask_decompositions() -> dict[Any, Callable[..., Any]]:
    return {aten.index.Tensor: _index, aten.masked_select.default: _masked_select}


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """The export has already checked the shape of each mask."""
    positions: list[Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8) and index.dim():
            positions += index.nonzero().unbind(1)
        else:
            positions.append(index)
    if all(position is index for position, index in zip(positions, indices, strict=False)):
        return NotImplemented
    return aten.index.Tensor(x, positions)


def _masked_select(x: Tensor, mask: Tensor) -> Any:
    x, mask = (tensor.flatten() for tensor in torch.broadcast_tensors(x, mask))
    return _index(x, [mask])
