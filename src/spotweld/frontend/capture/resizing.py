"""Upsampling in plain ATen ops, one dimension at a time.

PyTorch's own expansions gather every corner of every element at once, so that the gradient of a
bilinear resize is four scatters over the whole result. Here the gradient is a gather too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spotweld.frontend.capture.argument_checks import InvalidArgumentError
from spotweld.frontend.capture.formulas import promote_to_float32
from spotweld.frontend.lowerings.antialiasing import evaluate_cubic_polynomials
from spotweld.torch_internals.autograd import get_native_apply
from spotweld.torch_internals.dispatch import is_in_transform
from spotweld.torch_internals.tensors import get_suggested_format, is_known, use_real_tensors

Operator = Callable[..., Tensor]
# Eager multiplies positions by a rounded reciprocal of the scale, which is exact for these.
_EXACT_SCALES = (1, 2, 4, 8, 16)
# The parameter of eager's cubic convolution kernel.
_SHARPNESS = -0.75


class _DimensionResize(NamedTuple):
    """The `old` and `new` sizes of one spatial dimension."""

    dimension: int
    old: Any
    new: Any
    scale: float | None  # The caller's scale factor, or None if it gave a size.


def _plan_resizes(x: Tensor, sizes: Any, scales: Any) -> list[_DimensionResize]:
    if scales:
        pairs = zip(x.shape[2:], scales, strict=True)
        sizes = [old * int(by) if by == int(by) else torch.sym_int(old * by) for old, by in pairs]
    if any(isinstance(size, int) and size < 1 for size in (*x.shape[2:], *sizes)):
        raise InvalidArgumentError(f"interpolate requires positive sizes, got {list(sizes)}")
    settings = zip(x.shape[2:], sizes, scales or [None] * len(sizes), strict=True)
    return [_DimensionResize(dimension, *setting) for dimension, setting in enumerate(settings, 2)]


def _resize_in_memory_order(
    resize: Callable[[Tensor, list[_DimensionResize]], Tensor],
    x: Tensor,
    stretches: list[_DimensionResize],
) -> Tensor:
    """Apply `resize` to `x` in memory order, so that the result and gradient get eager's layout."""
    if get_suggested_format(x) is torch.contiguous_format:
        return resize(x, stretches).clone(memory_format=torch.contiguous_format)
    moved = [stretch._replace(dimension=stretch.dimension - 1) for stretch in stretches]
    return resize(x.movedim(1, -1), moved).contiguous().movedim(-1, 1).clone()


def _call_aten_op(
    op: Operator, x: Tensor, stretches: list[_DimensionResize], *options: bool
) -> Tensor:
    _, _, sizes, scales = zip(*stretches, strict=True)
    if x.requires_grad and torch.is_grad_enabled():
        # Tracing has no gradient for symbolic sizes, so the graph is specialised to these.
        x, sizes = x.view([int(size) for size in x.shape]), tuple(map(int, sizes))
    return op(x, sizes, *options, *scales)


def _may_ignore_scale(stretch: _DimensionResize) -> bool:
    """Return whether the size is unchanged or doubled, though the scale factor is neither 1 nor 2.

    Some of eager's kernels then use the sizes and others the factor. Which one runs depends on the
    layout, the size and the thread count, so only a fallback matches eager.
    """
    _, old, new, scale = stretch
    return scale is not None and any(k < scale < k + 1 and new == k * old for k in (1, 2))


def upsample_nearest(is_centred: bool, op: Operator, x: Tensor, sizes: Any, scales: Any) -> Tensor:
    """Upsample `x`: by a broadcast, whose gradient is a sum, for exact scales, else by a gather."""
    stretches = _plan_resizes(x, sizes, scales)
    if all(map(_get_exact_factor, stretches)):
        return _resize_in_memory_order(_repeat_elements, x, stretches)
    if not all(_is_nearest_unambiguous(stretch, is_centred, x.dtype) for stretch in stretches):
        return _call_aten_op(op, x, stretches)

    def gather_nearest(y: Tensor, stretches: list[_DimensionResize]) -> Tensor:
        indices = [
            _compute_nearest_indices(stretch, is_centred, y.device).view(
                -1, *[1] * (len(stretches) - position)
            )
            for position, stretch in enumerate(stretches, 1)
        ]
        picked: Tensor = torch.ops.aten.index(y, [None] * stretches[0].dimension + indices)
        return picked

    return _resize_in_memory_order(gather_nearest, x, stretches)


def _compute_nearest_indices(stretch: _DimensionResize, is_centred: bool, device: Any) -> Tensor:
    _, old, new, scale = stretch
    positions = torch.arange(new, dtype=torch.float32, device=device) + is_centred / 2
    return (positions * (1 / scale if scale else old / new)).long().clamp(max=old - 1)


def _is_nearest_unambiguous(
    stretch: _DimensionResize, is_centred: bool, dtype: torch.dtype
) -> bool:
    """Return whether all of eager's kernels select the indices of `_compute_nearest_indices`.

    The rank-generic kernel rounds differently if positions are centred or `dtype` is float64.
    """
    _, old, new, scale = stretch
    if _may_ignore_scale(stretch):
        return False
    if not is_centred and dtype is not torch.float64:
        return True
    if not (isinstance(old, int) and isinstance(new, int) and isinstance(scale, float | None)):
        return False
    op = (
        torch.ops.aten._upsample_nearest_exact1d
        if is_centred
        else torch.ops.aten.upsample_nearest1d
    )
    with use_real_tensors():
        ramp = torch.arange(old, dtype=torch.promote_types(dtype, torch.float32), device="cpu")
        selected: Tensor = op.default(ramp.view(1, 1, -1), [new], scale)
        return selected.flatten().long().equal(_compute_nearest_indices(stretch, is_centred, "cpu"))


def _get_exact_factor(stretch: _DimensionResize) -> int:
    _, old, new, scale = stretch
    fitting = (k for k in _EXACT_SCALES if scale in (None, k) and is_known(new == old * k))
    return next(fitting, 0)


def _repeat_elements(x: Tensor, stretches: list[_DimensionResize]) -> Tensor:
    for stretch in stretches:
        shape, dimension = list(x.shape), stretch.dimension
        shape.insert(dimension + 1, _get_exact_factor(stretch))
        x = x.unsqueeze(dimension + 1).expand(shape).flatten(dimension, dimension + 1)
    return x


def upsample_interpolated(
    taps: int, op: Operator, x: Tensor, sizes: Any, align_corners: bool, scales: Any
) -> Tensor:
    """Interpolate `x` with `taps` taps per dimension: 2 for linear, 4 for cubic."""
    stretches = _plan_resizes(x, sizes, scales)
    # Only eager's own kernel has its fixed-point rounding of integers.
    if not x.is_floating_point() or (not align_corners and any(map(_may_ignore_scale, stretches))):
        return _call_aten_op(op, x, stretches, align_corners)

    resample = get_native_apply(_Resample)

    def resize(y: Tensor, stretches: list[_DimensionResize]) -> Tensor:
        y = promote_to_float32(y)
        # The innermost dimension is first, as in eager; the others then work on whole rows.
        for stretch in reversed(stretches):
            sampling = _Sampling(stretch, taps, align_corners)
            # Inside a kernel, torch.func cannot call an autograd function.
            y = sampling.forward(y) if is_in_transform() else resample(y, sampling)
        return y.to(x.dtype)

    return _resize_in_memory_order(resize, x, stretches)


class _Sampling:
    """The interpolation weights of the input elements for each output, along one dimension."""

    def __init__(self, stretch: _DimensionResize, taps: int, align_corners: bool):
        self.dimension, self._old, self._new, scale = stretch
        self._taps, self._shift = taps, 0 if align_corners else 0.5
        if align_corners:
            self._old_span, self._new_span = self._old - 1, torch.sym_max(self._new - 1, 1)
        else:
            self._old_span, self._new_span = (1, scale) if scale else (self._old, self._new)

    def compute_taps(self, new: Tensor) -> tuple[Tensor, Tensor]:
        """Return the index and weight of each tap of the positions `new`, on a new last axis."""
        exact = (new[..., None] + self._shift) * (self._old_span / self._new_span) - self._shift
        exact = exact.clamp(min=0) if self._taps == 2 else exact
        below = exact.floor()
        steps = torch.arange(1 - self._taps // 2, 1 + self._taps // 2, device=new.device)
        # Where the size stays, both linear taps read the element itself and not its neighbour.
        change = torch.sym_max(self._new - self._old, self._old - self._new)
        spacing = torch.sym_min(change, 1) if self._taps == 2 else 1
        index = (below.long() + steps * spacing).clamp(0, self._old - 1)
        distance = (exact - below - steps).abs()
        return index, 1 - distance if self._taps == 2 else compute_cubic_weight(distance)

    def forward(self, x: Tensor) -> Tensor:
        index, weights = self.compute_taps(torch.arange(self._new, device=x.device).to(x.dtype))
        return self._sum_taps(self._read(x, index) * self._align_dimensions(weights, x))

    def backward(self, grad: Tensor) -> Tensor:
        old = torch.arange(self._old, device=grad.device)[:, None]
        readers = self._compute_reader_indices(old)
        index, weights = self.compute_taps(readers.to(grad.dtype))
        is_read = index == old[..., None]
        terms = self._read(grad, readers) * self._align_dimensions(
            (weights * is_read).sum(-1), grad
        )
        # A zero weight would not mask an infinite gradient.
        return self._sum_taps(terms.where(self._align_dimensions(is_read.any(-1), grad), 0))

    def _compute_reader_indices(self, old: Tensor) -> Tensor:
        """Return an output range that covers the readers of each position in the column `old`."""
        if is_known(self._old == 1):
            return torch.arange(self._new, device=old.device)[None]
        reach = self._taps * self._new_span
        count = torch.sym_min(math.ceil(reach) + self._old_span - 1, self._new * self._old_span)
        count = count // self._old_span
        edge = old.double() + self._shift - self._taps // 2
        first = (edge * self._new_span / self._old_span - self._shift).floor().long() + 1
        start: Tensor = first.clamp(0, self._new - count)
        return start + torch.arange(count, device=old.device)

    def _read(self, x: Tensor, index: Tensor) -> Tensor:
        read: Tensor = torch.ops.aten.index(x, [None] * self.dimension + [index])
        return read

    def _align_dimensions(self, table: Tensor, like: Tensor) -> Tensor:
        trailing: Sequence[int] = [1] * (like.dim() - self.dimension - 1)
        return table.view(*table.shape, *trailing)

    def _sum_taps(self, terms: Tensor) -> Tensor:
        return terms.sum(self.dimension + 1)


def compute_cubic_weight(distance: Tensor) -> Tensor:
    """Return the bicubic interpolation weight of an element at `distance`."""
    return torch.where(distance <= 1, *evaluate_cubic_polynomials(distance, _SHARPNESS))


class _Resample(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, sampling: _Sampling) -> Tensor:
        context.sampling = sampling
        return sampling.forward(x)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.sampling.backward(*gradients), None

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> Any:
        return context.sampling.forward(tangents[0])
