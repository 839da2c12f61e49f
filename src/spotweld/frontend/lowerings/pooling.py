"""Pooling in any number of dimensions, and its gradients: a reduction over a window of taps."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from spotweld.frontend.lowerings.indexing import check_indices
from spotweld.frontend.lowerings.registry import Site, lowers
from spotweld.frontend.lowerings.values import Operand, Value
from spotweld.graph.dtypes import int32, int64
from spotweld.index.algebra import (
    ceiling_divide,
    divide_exactly,
    floor_divide,
    maximum,
    minimum,
    modulo,
)
from spotweld.index.expr import Index, Indices, get_upper_bound, hint, multiply_indices
from spotweld.index.shapes import compute_offset, get_axes, get_contiguous_strides

# Max pooling's gradient is a gather if at most this many windows contain an element, and otherwise
# a scatter.
_MAX_GATHERED_WINDOWS = 9
# Max pooling is unrolled for windows of at most this many taps.
_MAX_UNROLLED_TAPS = 9


class Window(NamedTuple):
    """The input positions that each output reads along one dimension."""

    taps: Index
    # Maps an output position and a tap to the input position, and a bound that is negative if the
    # read is masked.
    locate: Callable[[Index, Index], tuple[Index, Index]]


def _make_sliding_window(
    length: Index, size: Index, stride: Index, padding: Index, dilation: Index = 1
) -> Window:
    """With `ceil_mode`, `size` may far exceed the input's `length`, which then limits the taps."""
    max_taps = ceiling_divide(length + padding, dilation)
    taps = minimum(size, max_taps) if hint(max_taps) < hint(size) else size
    return Window(taps, lambda position, tap: (position * stride - padding + tap * dilation, 0))


def _make_sliding_windows(x: Value, geometry: Sequence[Indices]) -> list[Window]:
    lengths = x.shape[-len(geometry) :]
    return [
        _make_sliding_window(length, *settings)
        for length, settings in zip(lengths, geometry, strict=True)
    ]


def _make_gradient_window(size: Index, stride: Index, padding: Index) -> Window:
    """Returns a window whose taps are the sliding windows that contain an input element."""

    def locate(position: Index, tap: Index) -> tuple[Index, Index]:
        window_offset = modulo(position + padding, stride) + tap * stride
        return floor_divide(position + padding, stride) - tap, size - 1 - window_offset

    return Window(ceiling_divide(size, stride), locate)


def _compute_adaptive_span(position: Index, source: Index, result: Index) -> tuple[Index, Index]:
    start = floor_divide(position * source, result)
    return start, ceiling_divide((position + 1) * source, result) - start


def _make_adaptive_window(source: Index, result: Index) -> Window:
    """Returns adaptive pooling's window. With `source` and `result` swapped, its gradient's."""

    def locate(position: Index, tap: Index) -> tuple[Index, Index]:
        start, length = _compute_adaptive_span(position, source, result)
        return start + tap, length - 1 - tap

    exact_ratio = divide_exactly(source, result)
    return Window(
        ceiling_divide(source, result) + 1 if exact_ratio is None else exact_ratio, locate
    )


def _read_taps(x: Value, shape: Indices, windows: Sequence[Window], fill: Operand) -> Value:
    """Reads `x` for each element of `shape`, with one extra dimension for each of `windows`."""
    full_shape = (*shape, *(window.taps for window in windows))
    axes, first = get_axes(full_shape), len(shape) - len(windows)
    locations = [
        window.locate(axes[first + n], axes[len(shape) + n]) for n, window in enumerate(windows)
    ]
    index = (*axes[:first], *(position for position, _ in locations))
    return x.read_at_or(full_shape, index, fill, [margin for _, margin in locations])


def _sum_windows(x: Value, shape: Indices, windows: Sequence[Window]) -> Value:
    taps = _read_taps(x, shape, windows, 0)
    return taps.sum(range(len(shape), taps.rank)).reshape(shape)


def _compute_flat_indices(x: Value, rank: int) -> Value:
    """Returns each element's flat index in the last `rank` dimensions, as in max pooling."""
    return x.iota(
        compute_offset(get_axes(x.shape)[-rank:], get_contiguous_strides(x.shape[-rank:])), x.shape
    )


def _compute_window_max(site: Site, x: Value, windows: Sequence[Window]) -> tuple[Value, Value]:
    x = x.widen()
    count = multiply_indices(window.taps for window in windows)
    if isinstance(count, int) and count <= _MAX_UNROLLED_TAPS:
        return _compute_unrolled_max(x, site.shape, windows)
    taps = _read_taps(x, site.shape, windows, x.dtype.lowest)
    dimensions = range(x.rank, taps.rank)
    best = taps.reduce("maximum", dimensions)
    # Eager selects the first of equal maxima, but the last NaN. Padding is never selected.
    positions = _read_taps(
        _compute_flat_indices(x, len(windows)), site.shape, windows, int64.highest
    )
    priority = taps.is_nan().where(positions, taps.eq(best).where(-positions, int64.lowest))
    return best, abs(priority.reduce("maximum", dimensions))


def _compute_unrolled_max(
    x: Value, shape: Indices, windows: Sequence[Window]
) -> tuple[Value, Value]:
    """Eager's loop over the taps, unrolled. The index starts at the first non-padding tap."""
    axes, rank = get_axes(shape), len(windows)
    index_dtype = int32 if get_upper_bound(multiply_indices(x.shape[-rank:])) < 2**30 else int64

    def locate_tap(taps: Sequence[Index]) -> tuple[Indices, Indices, Value]:
        locations = [
            window.locate(*arguments)
            for window, *arguments in zip(windows, axes[-rank:], taps, strict=True)
        ]
        positions, margins = zip(*locations, strict=True)
        flat_index = x.iota(
            compute_offset(positions, get_contiguous_strides(x.shape[-rank:])), shape
        )
        return (*axes[:-rank], *positions), margins, flat_index.cast(index_dtype)

    def read_tap(taps: Sequence[Index]) -> tuple[Value, Value]:
        index, margins, flat_index = locate_tap(taps)
        return x.read_at_or(shape, index, x.dtype.lowest, margins), flat_index

    (best, _), *others = map(read_tap, itertools.product(*(range(hint(w.taps)) for w in windows)))
    *_, best_index = locate_tap(list(map(_find_first_valid_tap, windows, axes[-rank:])))
    for tap, flat_index in others:
        best_index = ((tap > best) | tap.is_nan()).where(flat_index, best_index)
        best = best.maximum(tap)
    return best, best_index


def _find_first_valid_tap(window: Window, position: Index) -> Index:
    (start, _), (second, _) = window.locate(position, 0), window.locate(position, 1)
    return ceiling_divide(maximum(-start, 0), second - start)


def _expand_geometry(rank: int, size: Any, stride: Any, *others: Any) -> list[tuple[Index, ...]]:
    """Returns the settings per dimension. One value applies to all; `stride` defaults to `size`."""
    settings = (size, stride or size, *others)
    return list(zip(*(list(setting) * (rank // len(setting)) for setting in settings), strict=True))


def max_pool(
    rank: int,
    site: Site,
    x: Value,
    size: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil_mode: bool = False,
) -> tuple[Value, Value]:
    geometry = _expand_geometry(rank, size, stride, padding, dilation)
    return _compute_window_max(site, x, _make_sliding_windows(x, geometry))


def max_pool_backward(rank: int, site: Site, grad: Value, x: Value, *args: Any) -> Value:
    """Sums `grad` over the windows whose maximum an element was, or scatters if many overlap."""
    size, stride, padding, dilation, _, indices = args
    windows = [
        _make_gradient_window(*settings)
        for settings in _expand_geometry(rank, size, stride, padding)
    ]
    # Along the vectorized dimension, each overlapping window would need a gather.
    is_along_lanes = site.on_cpu and site.result.strides[-1] == 1
    max_windows = 1 if is_along_lanes else _MAX_GATHERED_WINDOWS
    if (
        set(dilation) != {1}
        or hint(multiply_indices(window.taps for window in windows)) > max_windows
    ):
        return scatter_to_maxima(rank, site, grad, x, indices)
    full_rank = x.rank + rank
    is_argmax = _read_taps(indices, x.shape, windows, -1).eq(
        _compute_flat_indices(x, rank).expand_rank(0, full_rank)
    )
    return is_argmax.where(_read_taps(grad.widen(), x.shape, windows, 0), 0).sum(
        range(x.rank, full_rank)
    )


def scatter_to_maxima(rank: int, site: Site, grad: Value, x: Value, indices: Value) -> Value:
    leading, area = site.shape[:-rank], multiply_indices(site.shape[-rank:])
    position, valid = check_indices(indices, area)
    zeros = grad.create_like(0, (*leading, area))
    positions = (*get_axes(grad.shape)[:-rank], position)
    return zeros.scatter(grad, positions, "add", valid).reshape(site.shape)


def _compute_average_geometry(
    rank: int,
    x: Value,
    shape: Indices,
    size: Any,
    stride: Any = (),
    padding: Any = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Index | None = None,
) -> tuple[list[tuple[Index, ...]], Operand]:
    """Returns the window geometry and the divisor of each sum."""
    geometry, space = _expand_geometry(rank, size, stride, padding), shape[-rank:]
    lengths = []
    for position, extent, (taps, step, pad) in zip(
        get_axes(space), x.shape[-rank:], geometry, strict=True
    ):
        start, counted_padding = position * step - pad, pad if count_include_pad else 0
        lengths.append(
            minimum(start + taps, extent + counted_padding) - maximum(start, -counted_padding)
        )
    counts = x.iota(multiply_indices(lengths), space)
    return geometry, counts if divisor_override is None else divisor_override


def average_pool(rank: int, site: Site, x: Value, *settings: Any) -> Value:
    geometry, divisor = _compute_average_geometry(rank, x, site.shape, *settings)
    total = _sum_windows(x.widen(), site.shape, _make_sliding_windows(x, geometry))
    return total / divisor if x.dtype.is_float else total.apply("quotient", divisor)


def average_pool_backward(rank: int, site: Site, grad: Value, x: Value, *settings: Any) -> Value:
    geometry, divisor = _compute_average_geometry(rank, x, grad.shape, *settings)
    return _sum_windows(
        grad.widen() / divisor, x.shape, [_make_gradient_window(*entry) for entry in geometry]
    )


def _count_adaptive_taps(rank: int, x: Value, shape: Indices) -> Value:
    space = shape[-rank:]
    spans = map(_compute_adaptive_span, get_axes(space), x.shape[-rank:], space)
    return x.iota(multiply_indices(length for _, length in spans), space)


def adaptive_average_pool(rank: int, site: Site, x: Value, size: Any) -> Value:
    windows = list(map(_make_adaptive_window, x.shape[-rank:], site.shape[-rank:]))
    return _sum_windows(x.widen(), site.shape, windows) / _count_adaptive_taps(rank, x, site.shape)


def adaptive_average_pool_backward(rank: int, site: Site, grad: Value, x: Value) -> Value:
    windows = list(map(_make_adaptive_window, grad.shape[-rank:], x.shape[-rank:]))
    return _sum_windows(grad.widen() / _count_adaptive_taps(rank, x, grad.shape), x.shape, windows)


def adaptive_max_pool(rank: int, site: Site, x: Value, size: Any) -> tuple[Value, Value]:
    return _compute_window_max(
        site, x, list(map(_make_adaptive_window, x.shape[-rank:], site.shape[-rank:]))
    )


_LOWERINGS: dict[str, Callable[..., Any]] = {
    "max_pool{}d_with_indices": max_pool,
    "max_pool{}d_with_indices_backward": max_pool_backward,
    "avg_pool{}d": average_pool,
    "avg_pool{}d_backward": average_pool_backward,
    "_adaptive_avg_pool{}d": adaptive_average_pool,
    "_adaptive_avg_pool{}d_backward": adaptive_average_pool_backward,
    "adaptive_max_pool{}d": adaptive_max_pool,
    "adaptive_max_pool{}d_backward": scatter_to_maxima,
}
for _pattern, _lowering in _LOWERINGS.items():
    for _rank in (2, 3):
        lowers(_pattern.format(_rank))(functools.partial(_lowering, _rank))
