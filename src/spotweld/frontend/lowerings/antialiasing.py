"""Antialiased resizing for saved programs: a filter as wide as the stride, along each dimension."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from spotweld.frontend.lowerings.registry import Site, lowers_without_library
from spotweld.frontend.lowerings.values import NotLoweredError, Value
from spotweld.graph.builder import replace_dimension
from spotweld.graph.dtypes import int64
from spotweld.index.algebra import ceiling_divide, maximum
from spotweld.index.expr import Index, Indices
from spotweld.index.shapes import get_axes, get_contiguous_strides

# The cubic filter's coefficient, which differs from that of bicubic resizing without antialiasing.
_CUBIC_COEFFICIENT = -0.5


def resize(
    radius: int, site: Site, x: Value, sizes: Indices, align_corners: bool, *scales: float | None
) -> Value:
    """`radius` is the filter's, in strides. As in eager, an unchanged dimension is not filtered."""
    is_fixed = all(isinstance(scale, float | None) for scale in scales)
    if align_corners or not (x.dtype.is_float and is_fixed):
        raise NotLoweredError(
            f"needs a float input, fixed scales and align_corners=False, got {x.dtype}, "
            f"align_corners={align_corners}"
        )
    x = x.widen()
    for dimension, scale in reversed(list(enumerate((*scales, None, None)[:2], 2))):
        if (input_size := x.shape[dimension]) != (output_size := site.shape[dimension]):
            x = _apply_taps(x, dimension, _compute_taps(x, input_size, output_size, scale, radius))
    return x


class _Taps(NamedTuple):
    """The filter's taps. Each field has one row per output position."""

    sources: Value
    weights: Value
    is_valid: Value


def _compute_taps(
    x: Value, input_size: Index, output_size: Index, scale: float | None, radius: int
) -> _Taps:
    is_unchanged = x.iota(input_size - output_size, ()).eq(0)
    stride = is_unchanged.where(
        1, x.create_like(1 / scale, ()) if scale else x.create_like(input_size, ()) / output_size
    )
    max_half_width = (
        math.ceil(radius / scale) if scale else ceiling_divide(radius * input_size, output_size)
    )
    shape = output_size, 2 * maximum(max_half_width, radius) + 1
    position, tap = (x.iota(axis, shape) for axis in get_axes(shape))
    centre, width = stride * (position.cast(x.dtype) + 0.5), stride.maximum(1)
    first, stop = ((centre + width * bound + 0.5).cast(int64) for bound in (-radius, radius))
    sources = first.maximum(0) + tap
    is_valid = is_unchanged.where(sources.eq(position), sources < stop.minimum(input_size))
    distances = abs(sources.cast(x.dtype) - centre + 0.5) * (1 / width)
    weights = is_valid.where(_evaluate_filter(distances, radius), 0)
    table = x.builder.materialize((weights / weights.sum([1])).node, get_contiguous_strides(shape))
    return _Taps(sources.minimum(input_size - 1), x.wrap(table), is_valid)


def _apply_taps(x: Value, dimension: int, taps: _Taps) -> Value:
    window = (*x.shape[:dimension], *taps.weights.shape, *x.shape[dimension + 1 :])
    sources, weights, is_valid = (field.expand_rank(dimension, len(window)) for field in taps)
    axes = get_axes(window)
    samples = x.read_at(window, [*axes[:dimension], sources, *axes[dimension + 2 :]])
    # Mask instead of relying on a zero weight, since 0 * inf is NaN.
    total = is_valid.where(samples * weights, 0).sum([dimension + 1])
    return total.reshape(replace_dimension(x.shape, dimension, window[dimension]))


def _evaluate_filter(distance: Value, radius: int) -> Value:
    if radius == 1:
        return (1 - distance).maximum(0)
    inner, outer = evaluate_cubic_polynomials(distance, _CUBIC_COEFFICIENT)
    return (distance < 1).where(inner, (distance < 2).where(outer, 0))


def evaluate_cubic_polynomials(distance: Any, coefficient: float) -> tuple[Any, Any]:
    """Evaluates the cubic filter's two polynomials, for `distance` in [0, 1] and in [1, 2]."""
    inner = ((coefficient + 2) * distance - (coefficient + 3)) * distance * distance + 1
    return inner, (((distance - 5) * distance + 8) * distance - 4) * coefficient


for _radius, _name in enumerate(("bilinear", "bicubic"), 1):
    lowers_without_library(f"_upsample_{_name}2d_aa.default")(functools.partial(resize, _radius))
