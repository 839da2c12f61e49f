"""Cuts axes into blocks of about a target size, with little padding."""

from __future__ import annotations

import math
from collections.abc import Sequence

from spotweld.codegen.cpu.products.steps import Block
from spotweld.codegen.cpu.products.windows import Window
from spotweld.index.algebra import ceiling_divide, floor_divide, maximum, minimum
from spotweld.index.expr import Axis, Index, get_upper_bound, hint, make_symbol
from spotweld.kernel.regions import get_trip_count

# The size of a block along each axis that is cut.
Sizes = dict[Axis, Index]


def estimate_position_count(axes: Sequence[Axis]) -> int:
    return hint(get_trip_count(axes))


def estimate_block_count(axes: Sequence[Axis], sizes: Sizes) -> int:
    return math.prod(
        math.ceil(hint(axis.extent) / hint(sizes[axis])) for axis in axes if axis in sizes
    )


def count_padded_positions(axes: Sequence[Axis], sizes: Sizes, unit: int) -> int:
    """Returns the position count of `axes`, with each block padded to a multiple of `unit`."""
    divided = [axis for axis in axes if hint(sizes.get(axis, axis.extent)) < hint(axis.extent)]
    inner_count = estimate_position_count([axis for axis in axes if axis not in divided])
    if not divided:
        return unit * math.ceil(inner_count / unit)
    *singles, last = divided
    return estimate_position_count(singles) * _count_padded_axis(
        hint(last.extent), hint(sizes[last]), inner_count, unit
    )


def _count_padded_axis(extent: int, size: int, inner_count: int, unit: int) -> int:
    full_blocks, remainder = divmod(extent, size)
    return unit * (
        full_blocks * math.ceil(size * inner_count / unit)
        + math.ceil(remainder * inner_count / unit)
    )


def cut(axes: Sequence[Axis], target: int, unit: int) -> Sizes:
    """Returns sizes for blocks of about `target` positions. The fastest `axes` are not cut."""
    inner_count: Index = 1
    sizes: Sizes = {}
    for index, axis in reversed(list(enumerate(axes))):
        if not isinstance(inner_count, int):
            # The block size along `axis` depends on sizes that are known only at run time.
            sizes[axis] = maximum(floor_divide(target, maximum(inner_count, 1)), 1)
        elif inner_count * get_upper_bound(axis.extent) > 1.25 * target:
            sizes[axis] = _choose_block_size(axis, inner_count, max(target // inner_count, 1), unit)
            if isinstance(axis.extent, int):
                sizes |= dict.fromkeys(axes[:index], 1)
                break
        inner_count *= minimum(sizes.get(axis, axis.extent), axis.extent)
    return {axis: sizes[axis] for axis in axes if axis in sizes}


def balance_block_sizes(sizes: Sizes) -> Sizes:
    """Returns `sizes` with the same block count, but no short last block on a dynamic axis."""
    result = dict(sizes)
    for axis, size in sizes.items():
        if not isinstance(axis.extent, int) and size != 1:
            count = maximum(ceiling_divide(axis.extent, size), 1)
            result[axis] = minimum(maximum(ceiling_divide(axis.extent, count), 1), size)
    return result


def cut_into_tiles(pixels: list[Axis], window: Window, target: int) -> Sizes:
    """Returns sizes for blocks of about `target` pixels, in 2 by 2 tiles.

    Rows are halved if that makes the blocks much more uniform, which balances the threads' load.
    """
    height, width = window.pixels

    def choose_sizes(target_width: int) -> Sizes:
        sizes = _choose_even_block_size(width, target_width)
        return sizes | _choose_even_block_size(
            height, target // max(hint(sizes.get(width, width.extent)), 1)
        )

    def count_padded_pixels(sizes: Sizes) -> int:
        return math.prod(
            count_padded_positions([axis], sizes, hint(sizes.get(axis, 1)))
            for axis in window.pixels
        )

    sizes = choose_sizes(target // 4)
    if isinstance(width.extent, int) and width not in sizes:
        halved = choose_sizes(math.ceil(width.extent / 2))
        sizes = halved if count_padded_pixels(halved) < 0.9 * count_padded_pixels(sizes) else sizes
    others = [axis for axis in pixels if axis not in window.pixels]
    images = 1 if sizes else max(target // estimate_position_count(window.pixels), 1)
    sizes |= cut(others, images, 1)
    return {axis: sizes[axis] for axis in pixels if axis in sizes}


def _choose_even_block_size(axis: Axis, target_size: int) -> Sizes:
    """Returns an even block size near `target_size`, unless `axis` is about that short."""
    if get_upper_bound(axis.extent) <= 1.25 * target_size:
        return {}
    extent = axis.extent if isinstance(axis.extent, int) else target_size
    return {axis: 2 * math.ceil(extent / math.ceil(extent / max(target_size, 2)) / 2)}


def _choose_block_size(axis: Axis, inner_count: int, target_size: int, unit: int) -> int:
    """Returns the size near `target_size` with the least padding and the most uniform blocks."""
    extent = axis.extent if isinstance(axis.extent, int) else 64 * target_size + target_size // 2

    def compute_padding_cost(size: int) -> tuple[int, int]:
        return _count_padded_axis(extent, size, inner_count, unit), math.ceil(extent / size) * (
            extent + size
        )

    sizes = range(max(target_size * 2 // 3, 1), target_size * 5 // 4 + 1)
    if inner_count == 1:
        sizes = range(unit * max(sizes.start // unit, 1), max(sizes.stop, unit + 1), unit)
    return min(sizes, key=compute_padding_cost)


def create_block(axis: Axis, size: Index, start_symbol_id: int, length_symbol_id: int) -> Block:
    start = make_symbol(start_symbol_id, 0, max(get_upper_bound(axis.extent) - 1, 0), 0)
    extent = axis.extent
    min_length = (extent - 1) % size + 1 if isinstance(extent, int) and isinstance(size, int) else 1
    length = (
        size
        if min_length == size
        else make_symbol(length_symbol_id, min_length, get_upper_bound(size), hint(size))
    )
    return Block(axis, size, start, length)
