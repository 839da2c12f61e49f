"""Convolution in any number of dimensions, as a matmul over a sliding window of the input."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from spotweld.codegen.cpu.products.microkernel import STORED_GROUP, STORED_LANES
from spotweld.frontend.lowerings.patching import patch_if, pin_result
from spotweld.frontend.lowerings.products import contract, require_generated
from spotweld.frontend.lowerings.registry import Layout, Site, lowers
from spotweld.frontend.lowerings.values import NotLoweredError, Value, concatenate
from spotweld.graph.analysis import estimate_dimension_stride
from spotweld.graph.builder import replace_dimension
from spotweld.graph.dtypes import int64
from spotweld.graph.nodes import Input, Role
from spotweld.graph.views import Margins, strip_zero_padding
from spotweld.index.algebra import floor_divide, modulo
from spotweld.index.expr import Index, Indices, hint, multiply_indices
from spotweld.index.shapes import (
    estimate_volume,
    get_axes,
    get_contiguous_strides,
    get_dense_strides,
    iterate_positions,
)

# With fewer output channels per group than this, most of a register tile would be unused.
_MIN_TILED_CHANNELS = 3
# Such a convolution is unrolled into multiply-adds if it has at most this many taps.
_MAX_UNROLLED_TAPS = 49
_MAX_CHAIN_LENGTH = 9
# From this pixel count on, copying its weights to channels-last order is profitable.
_MIN_REORDERING_PIXELS = 256
# The maximum factor by which padding may multiply the work of a transposed convolution.
_MAX_PADDING_OVERHEAD = 1.2
# With fewer channels or pixels, Winograd's transforms would cost more than they save.
_MIN_WINOGRAD_CHANNELS, _MIN_WINOGRAD_PIXELS = 32, 64


@lowers("convolution.default", is_product=True)
def convolution(
    site: Site,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Indices,
    padding: Indices,
    dilation: Indices,
    transposed: bool,
    output_padding: Indices,
    groups: Index,
) -> Value:
    dtypes = {operand.dtype for operand in (x, weight, bias) if operand is not None}
    is_supported = x.dtype.is_float or (x.dtype is int64 and not site.has_library)
    if len(dtypes) > 1 or not is_supported or x.rank != weight.rank:
        raise NotLoweredError
    is_depthwise = groups == x.shape[1] and not transposed
    # The generated tiles use matrix instructions more efficiently than ATen only for a window of
    # one pixel.
    depth = weight.shape[1] if multiply_indices(weight.shape[2:]) == 1 and not transposed else 1
    require_generated(site, x.dtype, depth, is_depthwise)
    stride, padding, dilation = (
        tuple(setting) * ((x.rank - 2) // len(setting)) for setting in (stride, padding, dilation)
    )
    if transposed:
        result = _lower_transposed(site, x, weight, groups, stride, padding, dilation)
    else:
        if not site.has_library:
            site = _choose_layout(site, x, weight, groups, stride, dilation)
        result = _convolve(site, x, weight, groups, stride, padding, dilation)
    return result if bias is None else result + bias.expand_rank(1, x.rank)


def _choose_layout(site: Site, x: Value, weight: Value, groups: Index, *steps: Indices) -> Site:
    """Returns `site` with a channels-last result if that is profitable in a saved program.

    A saved program has no fallback that needs eager's layout. With the channels last, vectors need
    no masks at the ends of short rows, and are contiguous in the weight's panels. Winograd's method
    transposes its result anyway, so it benefits only through the panels.
    """
    unit = STORED_GROUP if _is_winograd_eligible(site, weight, groups, *steps) else STORED_LANES
    channels = hint(site.shape[1])
    is_inherited = estimate_dimension_stride(x.node, 1) == 1 and channels >= STORED_LANES
    if not (is_inherited or (groups == 1 and channels % unit == 0)):
        return site
    strides = _compute_channels_last_strides(site.shape)
    return replace(site, results=[site.result._replace(strides=strides)])


def _convolve(site: Site, x: Value, weight: Value, groups: Index, *settings: Indices) -> Value:
    """Returns the convolution of `x` with `weight`, not rounded to the result dtype."""
    stride, padding, dilation = settings
    has_windows = _is_winograd_eligible(site, weight, groups, stride, dilation)
    x, margins = _merge_padding(x, padding)
    if has_windows:
        x = _pad_with_guards(_materialize_input(x, is_channels_last=True), margins)
    elif any(pair != (0, 0) for pair in margins):
        # Materializing the padding avoids a mask on each of the many reads of an element.
        x = _materialize_input(_pad_with_concat(x, margins), _is_channels_last(site))
    taps, outputs = multiply_indices(weight.shape[1:]), floor_divide(weight.shape[0], groups)
    has_few_channels = hint(outputs) < _MIN_TILED_CHANNELS
    if has_few_channels and not isinstance(taps, int) and site.has_library:
        raise NotLoweredError(
            f"each group has only {outputs} output channels, and the kernel size is dynamic"
        )
    if has_few_channels and isinstance(taps, int) and 0 < taps <= _MAX_UNROLLED_TAPS:
        return _lower_unrolled(site, x, weight, outputs, stride, dilation)
    return _lower_as_matmul(site, x, weight, groups, has_windows, stride, dilation)


def _lower_transposed(
    site: Site, x: Value, weight: Value, groups: Index, *settings: Indices
) -> Value:
    """Lowers a transposed convolution as an ordinary one with an output channel per phase.

    A *phase* is the set of output positions with the same remainder modulo the stride, which use
    the same taps. The phases are then interleaved.
    """
    stride, padding, dilation = settings
    is_fixed = all(isinstance(size, int) for size in (*weight.shape, *stride, *dilation))
    has_phases = is_fixed and all(1 in pair for pair in zip(stride, dilation, strict=True))
    if site.has_library and not (has_phases and _is_polyphase_profitable(site, x, weight, stride)):
        raise NotLoweredError
    # A phase multiplies the zero padding by weights, which gives NaN for an infinite weight.
    is_exact = has_phases and (
        _is_known_finite(weight)
        or all(hint(k) <= hint(n) for k, n in zip(weight.shape[2:], stride, strict=True))
    )
    if not (site.has_library or is_exact):
        return _lower_as_overlap_add(site, x, weight, groups, *settings)
    image, channel, *pixel = get_axes(site.shape)
    positions = [axis + margin for axis, margin in zip(pixel, padding, strict=True)]
    result = x.widen().create_like(0, site.shape)
    for phase_ranges in itertools.product(*map(_list_phase_ranges, weight.shape[2:], stride)):
        part = _convolve_phases(site, x, weight, groups, phase_ranges, stride, dilation)
        phases = [
            modulo(position, n) - phase_range.first
            for position, n, phase_range in zip(positions, stride, phase_ranges, strict=True)
        ]
        index = image, channel, *phases, *map(floor_divide, positions, stride)
        result = part.read_at_or(site.shape, index, result)
    return result


def _is_known_finite(weight: Value) -> bool:
    op = weight.node.op
    return not weight.dtype.is_float or (isinstance(op, Input) and op.is_finite)


def _lower_as_overlap_add(
    site: Site, x: Value, weight: Value, groups: Index, *settings: Indices
) -> Value:
    """Lowers any transposed convolution: adds each pixel of `x` times `weight` to its window."""
    stride, padding, dilation = settings
    (batch, channels, *space), (_, outputs, *window) = x.shape, weight.shape
    inputs, rank = floor_divide(channels, groups), len(space)
    pixels, taps = multiply_indices(space), multiply_indices(window)
    operands = (
        weight.reshape((1, groups, inputs, outputs * taps, 1)).permute([0, 1, 3, 4, 2]),
        x.reshape((batch, groups, inputs, 1, pixels)).permute([0, 1, 3, 4, 2]),
    )
    roles = [Role.COLUMN, Role.BATCH, Role.ROW, Role.COLUMN, Role.DEPTH]
    terms = contract(site, *operands, roles).reshape((batch, groups * outputs, *window, *space))
    image, channel, *axes = get_axes(terms.shape)
    positions = _compute_input_positions(axes[rank:], axes[:rank], stride, dilation)
    padded_sizes = [size + 2 * margin for size, margin in zip(site.shape[2:], padding, strict=True)]
    total = terms.create_like(0, (*site.shape[:2], *padded_sizes))
    total = total.scatter(terms, [image, channel, *positions], "add")
    return _remove_padding(total, padding)


def _remove_padding(x: Value, margins: Indices) -> Value:
    for dimension, margin in enumerate(margins, 2):
        x = x.narrow(dimension, margin, x.shape[dimension] - 2 * margin)
    return x


def _is_polyphase_profitable(site: Site, x: Value, weight: Value, stride: Indices) -> bool:
    """Whether all phases have the same tap count, and few taps fall outside `x`."""
    phase_ranges = list(map(_list_phase_ranges, weight.shape[2:], stride))
    if _is_channels_last(site) or any(len(ranges) != 1 for ranges in phase_ranges):
        return False
    padded_sizes = [
        size + phase_range.taps - 1
        for size, (phase_range,) in zip(x.shape[2:], phase_ranges, strict=True)
    ]
    return hint(multiply_indices(padded_sizes)) <= _MAX_PADDING_OVERHEAD * hint(
        multiply_indices(x.shape[2:])
    )


class _PhaseRange(NamedTuple):
    """Consecutive phases along one dimension that have the same tap count."""

    first: int
    length: int
    taps: int


def _list_phase_ranges(window: Index, stride: Index) -> list[_PhaseRange]:
    taps, remainder = divmod(hint(window), hint(stride))
    phase_ranges = (
        _PhaseRange(0, remainder, taps + 1),
        _PhaseRange(remainder, hint(stride) - remainder, taps),
    )
    return [phase_range for phase_range in phase_ranges if phase_range.length and phase_range.taps]


def _convolve_phases(
    site: Site,
    x: Value,
    weight: Value,
    groups: Index,
    phase_ranges: Sequence[_PhaseRange],
    *steps: Indices,
) -> Value:
    """Returns the outputs of `phase_ranges`, with shape [batch, channel, *phases, *pixels]."""
    (stride, dilation), rank, outputs = steps, len(phase_ranges), weight.shape[1]
    inputs, lengths = (
        floor_divide(weight.shape[0], groups),
        [phase_range.length for phase_range in phase_ranges],
    )
    shape = (groups, outputs, *lengths, inputs, *(phase_range.taps for phase_range in phase_ranges))
    group, output, *other_axes = get_axes(shape)
    parts = zip(phase_ranges, other_axes[:rank], other_axes[rank + 1 :], stride, strict=True)
    taps = [
        phase_range.first + phase + (phase_range.taps - 1 - tap) * step
        for phase_range, phase, tap, step in parts
    ]
    filters = weight.read_at(shape, (group * inputs + other_axes[rank], output, *taps))
    filters = filters.reshape((multiply_indices(shape[: rank + 2]), *shape[rank + 2 :]))
    margins = tuple(
        (phase_range.taps - 1) * spacing
        for phase_range, spacing in zip(phase_ranges, dilation, strict=True)
    )
    padded_sizes = [size + margin for size, margin in zip(x.shape[2:], margins, strict=True)]
    output_shape = (x.shape[0], filters.shape[0], *padded_sizes)
    layout = site.result._replace(shape=output_shape, strides=get_contiguous_strides(output_shape))
    part_site, ones = replace(site, results=[layout]), (1,) * rank
    part = _convolve(part_site, x, filters, groups, ones, margins, dilation)
    part = part.reshape((x.shape[0], groups * outputs, *lengths, *padded_sizes))
    if not (site.has_library and any(margins)):
        return part
    # The patch reads the copy of the input that the convolution makes.
    if _is_winograd_eligible(part_site, filters, groups, ones, dilation):
        source, margins = _materialize_input(x, is_channels_last=True), (0,) * rank
    else:
        source = _materialize_input(
            _pad_with_concat(*_merge_padding(x, margins)), is_channels_last=False
        )
    part = pin_result(
        part, Layout(part.shape, get_contiguous_strides(part.shape), part.dtype, "cpu")
    )
    # Every weight is a factor of some phase's first pixel.
    flags = ~part.take_first(range(rank + 2, part.rank)).is_finite()
    settings = margins, stride, dilation, groups
    return patch_if(flags, patch_phases, [part], [source, weight], settings)[0]


def patch_phases(
    flags: Tensor,
    results: list[Tensor],
    operands: list[Tensor],
    margins: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> None:
    """Overwrites the result of `_convolve_phases` with ATen's, which multiplies no padding."""
    (part,), rank = results, len(stride)
    x, weight = (operand.detach().to(part.dtype) for operand in operands)
    for dimension, margin in enumerate(margins, 2):
        x = x.narrow(dimension, margin, x.size(dimension) - 2 * margin)
    zeros = [0] * rank
    with torch.autocast("cpu", enabled=False):
        expected = torch.convolution(x, weight, None, stride, zeros, dilation, True, zeros, groups)
    for phase in itertools.product(*map(range, part.shape[2 : rank + 2])):
        slices = (slice(start, None, step) for start, step in zip(phase, stride, strict=True))
        part.movedim((0, 1), (rank, rank + 1))[phase] = expected[(slice(None),) * 2 + (*slices,)]


def _is_channels_last(site: Site) -> bool:
    strides, shape = site.result.strides, site.shape
    return strides[1] == 1 and shape[1] != 1 and any(size != 1 for size in shape[2:])


def _compute_input_positions(
    pixel: Sequence[Index], tap: Sequence[Index], *steps: Indices
) -> list[Index]:
    """Returns the padded input position that `tap` reads for `pixel`. `steps`: stride, dilation."""
    parts = zip(pixel, tap, *steps, strict=True)
    return [
        position * stride + tap_index * dilation for position, tap_index, stride, dilation in parts
    ]


def _is_winograd_eligible(site: Site, weight: Value, groups: Index, *steps: Indices) -> bool:
    is_dense = weight.shape[2:][-2:] == (3, 3) and all(step[-2:] == (1, 1) for step in steps)
    channels = min(hint(weight.shape[1]), hint(weight.shape[0]) // hint(groups))
    pixels = estimate_volume(site.shape) // hint(weight.shape[0])
    is_dense &= weight.dtype.is_float
    return is_dense and channels >= _MIN_WINOGRAD_CHANNELS and pixels >= _MIN_WINOGRAD_PIXELS


def _lower_as_matmul(
    site: Site, x: Value, weight: Value, groups: Index, has_windows: bool, *steps: Indices
) -> Value:
    """The matmul's result keeps the memory order in `site`, which later layers inherit."""
    (batch, channels, *space), (_, inputs, *window) = site.shape, weight.shape
    outputs, rank = floor_divide(channels, groups), len(space)
    shape = (batch, groups, outputs, *space, inputs, *window)
    roles = [Role.ROW, Role.BATCH, Role.COLUMN, *[Role.ROW] * rank, *[Role.DEPTH] * (rank + 1)]
    taps_shape = (batch, groups, 1, *shape[3:])
    image, group, _, *other_axes = get_axes(taps_shape)
    pixel, channel, tap = other_axes[:rank], other_axes[rank], other_axes[rank + 1 :]
    index = (image, group * inputs + channel, *_compute_input_positions(pixel, tap, *steps))
    taps = x.read_at(taps_shape, index)
    weights = weight.reshape((1, groups, outputs, *[1] * rank, inputs, *window))
    order = list(range(len(shape)))
    if _is_channels_last(site):
        order[1 : rank + 3] = [*range(3, rank + 3), 1, 2]
    operands = taps.permute(order), weights.permute(order)
    total = contract(site, *operands, [roles[n] for n in order], has_windows=has_windows)
    return total.permute([order.index(n) for n in range(rank + 3)]).reshape(site.shape)


def _lower_unrolled(site: Site, x: Value, weight: Value, outputs: Index, *steps: Indices) -> Value:
    """Lowers a depthwise convolution to multiply-adds, in several short chains for accuracy."""
    x, weight = x.widen(), weight.widen()
    is_copy_profitable = estimate_volume(site.shape) >= _MIN_REORDERING_PIXELS * hint(site.shape[1])
    if (
        _is_channels_last(site)
        and is_copy_profitable
        and estimate_dimension_stride(weight.node, 0) > 1
    ):
        # The channels are vectorized, so without this copy each tap's weights would need a gather.
        strides = get_dense_strides(weight.shape, [*range(1, weight.rank), 0])
        weight = weight.wrap(site.builder.materialize(weight.node, strides))
    image, channel, *pixel = get_axes(site.shape)
    first = floor_divide(channel, outputs) * weight.shape[1]
    # Adjacent outputs along the second-fastest dimension are computed together. If the taps advance
    # along it first, those outputs share each load while it is still in a register.
    taps = list(iterate_positions(weight.shape[1:]))
    if not _is_channels_last(site):
        taps.sort(key=lambda tap_position: tap_position[::-1])
    totals = [x.create_like(0, site.shape)] * math.ceil(len(taps) / _MAX_CHAIN_LENGTH)
    for tap_index, (input_channel, *tap) in enumerate(taps):
        positions = _compute_input_positions(pixel, tap, *steps)
        factor = weight.read_at(site.shape, (channel, input_channel, *tap))
        chain = tap_index * len(totals) // len(taps)
        totals[chain] = x.read_at(site.shape, (image, first + input_channel, *positions)).fma(
            factor, totals[chain]
        )
    return sum(totals[1:], totals[0])


def _merge_padding(x: Value, padding: Indices) -> tuple[Value, Margins]:
    """Moves any zero padding that `pad` added to `x`, as in a causal layer, into `padding`."""
    source, added = strip_zero_padding(x.builder, x.node)
    pairs = zip(added, (0, 0, *padding), strict=True)
    return x.wrap(source), [(before + extra, after + extra) for (before, after), extra in pairs]


def _pad_with_guards(x: Value, margins: Margins) -> Value:
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, margins, strict=True))
    index = [axis - before for axis, (before, _) in zip(get_axes(shape), margins, strict=True)]
    return x.read_at_or(shape, index, 0)


def _pad_with_concat(x: Value, margins: Margins) -> Value:
    """Pads `x` with a concat, so that the kernel that produces `x` can write it in place."""
    for dimension, pair in reversed(list(enumerate(margins))):
        before, after = (
            x.create_like(0, replace_dimension(x.shape, dimension, width)) for width in pair
        )
        x = concatenate([before, x, after], dimension)
    return x


def _materialize_input(x: Value, is_channels_last: bool) -> Value:
    strides = (
        _compute_channels_last_strides(x.shape)
        if is_channels_last
        else get_contiguous_strides(x.shape)
    )
    return x.wrap(x.builder.materialize(x.node, strides))


def _compute_channels_last_strides(shape: Indices) -> Indices:
    return get_dense_strides(shape, [0, *range(2, len(shape)), 1])
