"""`grid_sample` in plain ATen ops, which autograd can also differentiate, and to any order."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from spotweld.frontend.capture.formulas import promote_to_float32
from spotweld.frontend.capture.resizing import compute_cubic_weight

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Any:
    """Sample `x` at `grid`. An out-of-bounds pixel is 0, and is still multiplied by its weight."""
    is_valid = x.is_floating_point() and grid.dtype is x.dtype
    if not (x.is_cpu and is_valid) or (mode == _NEAREST and _needs_eagers_rounding(x)):
        return NotImplemented
    image, sizes = promote_to_float32(x).flatten(2), x.shape[2:]
    coordinates = promote_to_float32(grid).flatten(1, -2)[:, None].unbind(-1)[::-1]
    taps = (
        _compute_taps(*pair, mode, padding, align_corners)
        for pair in zip(coordinates, sizes, strict=True)
    )
    corners = (_compute_corner(combination, sizes) for combination in itertools.product(*taps))
    offsets, are_inside, weights = (torch.stack(field, 2) for field in zip(*corners, strict=True))
    # With all the corners in one gather, the gradient is one scatter.
    pixels = image.gather(2, offsets.flatten(2).expand(-1, x.size(1), -1)).unflatten(
        2, offsets.shape[2:]
    )
    samples = (pixels.where(are_inside, 0) * weights).sum(2)
    return samples.to(x.dtype).unflatten(2, grid.shape[1:-1]).contiguous()


def _needs_eagers_rounding(x: Tensor) -> bool:
    """Return whether nearest sampling of `x` must fall back to match eager's rounding.

    For volumes and 16-bit dtypes, eager rounds coordinates differently and selects other pixels.
    Its 16-bit kernel also stores positions and offsets in 16 bits, and reads out of bounds if they
    overflow.
    """
    if x.dim() > 4 or x.element_size() > 2:
        return x.dim() > 4
    (height, width), (down, across) = x.shape[2:], x.stride()[2:]
    max_size = int(2 / torch.finfo(x.dtype).eps)
    is_addressable = (height - 1) * down + (width - 1) * across <= torch.iinfo(torch.int16).max
    return is_addressable and height <= max_size and width <= max_size


def _compute_corner(
    taps: Sequence[tuple[Tensor, Tensor]], sizes: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a pixel's offset in the flattened image, whether it is in bounds, and its weight."""
    offset: Any = 0
    is_inside: Any = True
    for (position, _), size in zip(taps, sizes, strict=True):
        is_inside = (position >= 0) & (position < size) & is_inside
        offset = offset * size + position.where(is_inside, 0).int().long()
    return offset, is_inside, functools.reduce(operator.mul, (weight for _, weight in taps))


def _compute_taps(
    coordinate: Tensor, size: int, mode: int, padding: int, align_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """Return the position and weight of each pixel read for `coordinate`, along one dimension."""
    # Eager's kernel rounds this once, which decides ties between two nearest pixels.
    start = torch.full_like(coordinate, 0 if align_corners else -0.5)
    exact = start.addcmul((coordinate + 1) / 2, torch.full_like(start, size - int(align_corners)))
    fold = functools.partial(
        _apply_padding, size=size, padding=padding, align_corners=align_corners
    )
    if mode == _NEAREST:
        return [(fold(exact).round(), torch.ones_like(exact))]
    exact = fold(exact) if mode == _BILINEAR else exact
    below = exact.floor()
    fraction = exact - below
    if mode == _BILINEAR:
        return [(below, 1 - fraction), (below + 1, fraction)]
    return [
        (fold(below + step), compute_cubic_weight((fraction - step).abs())) for step in range(-1, 3)
    ]


def _apply_padding(position: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    """Map `position` into the image, unless `padding` is zeros. NaN maps to 0."""
    if padding == _ZEROS:
        return position
    if padding == _REFLECTION:
        edge, period = (0.0, 2 * size - 2) if align_corners else (-0.5, 2 * size)
        distance = (position - edge).abs()
        remainder = distance.add((distance / period).trunc(), alpha=-period)
        position = remainder.minimum(period - remainder) + edge
    # Eager's gradient is zero on the edge itself.
    inside = position.where(position > 0, 0)
    return inside.where(inside < size - 1, size - 1)
