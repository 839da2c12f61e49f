"""Grouped matmuls, in which each segment of rows is multiplied by a different matrix.

A mixture of experts sorts its tokens into such segments. Their lengths depend on data, so each is
padded to whole row tiles of equal height, and the tiles form one batched matmul.
"""

from __future__ import annotations

from typing import NamedTuple

from spotweld.frontend.lowerings.products import lower_matmul
from spotweld.frontend.lowerings.registry import Site, lowers
from spotweld.frontend.lowerings.values import NotLoweredError, Value
from spotweld.graph.dtypes import int64
from spotweld.graph.nodes import Failure
from spotweld.index.algebra import ceiling_divide, floor_divide, maximum, minimum
from spotweld.index.expr import Index, Indices, get_lower_bound
from spotweld.index.shapes import get_axes

# The tile height is the mean segment length, up to this limit, which amortizes loading the matrix.
_MAX_TILE_ROWS = 48
_UNORDERED = Failure(RuntimeError, "the offsets of a grouped product must rise from 0")


class _Segments(NamedTuple):
    ends: Value
    padded_ends: Value
    shifts: Value  # The row offset that the padding of earlier segments adds to each segment.


@lowers("_grouped_mm transformers::grouped_mm_fallback", is_product=True)
def grouped_mm(
    site: Site,
    x: Value,
    matrices: Value,
    offs: Value | None = None,
    *others: object,
    **options: object,
) -> Value:
    """Output rows after the last offset in `offs` are zeros."""
    is_supported = site.on_cpu and all(option is None for option in (*others, *options.values()))
    if offs is None or (x.rank, matrices.rank) != (2, 3) or not is_supported:
        raise NotLoweredError("only runs of rows times a matrix for each are generated, on the CPU")
    (rows, depth), (groups, _, columns) = x.shape, matrices.shape
    if get_lower_bound(groups) < 1 or offs.shape != (groups,):
        raise NotLoweredError(
            f"offs must have shape ({groups},) and not be empty, got {offs.shape}"
        )
    height = maximum(minimum(ceiling_divide(rows, groups), _MAX_TILE_ROWS), 1)
    tile_count = minimum(floor_divide(rows + groups * (height - 1), height), rows)
    segments = _compute_segments(offs.cast(int64), rows, height)
    tile_segments = _find_segment_indices(segments.padded_ends, tile_count, height)
    left = _gather_row_tiles(x, segments.shifts.read_at((tile_count,), [tile_segments]), height)
    right = _gather_clamped(matrices, tile_segments, (tile_count, depth, columns))
    return _remove_padding(lower_matmul(site, left, right), segments, rows)


def _compute_segments(offsets: Value, rows: Index, height: Index) -> _Segments:
    """Returns the segments that end at `offsets`, truncated at `rows` as in eager."""
    before = offsets.read_at_or(offsets.shape, [get_axes(offsets.shape)[0] - 1], 0)
    lengths = offsets.minimum(rows) - before.minimum(rows)
    lengths = (offsets >= before).require(lengths, 0, _UNORDERED)
    padded = (lengths + (height - 1)).apply("quotient", height) * height
    ends, padded_ends = lengths.scan("add", 0), padded.scan("add", 0)
    return _Segments(ends, padded_ends, (padded_ends - padded) - (ends - lengths))


def _find_segment_indices(ends: Value, count: Index, step: Index) -> Value:
    """Returns the segment index of `count` rows, `step` apart, clamped to the last segment."""
    shape = count, ends.shape[0]
    is_past = ends.expand_rank(1, 2) <= ends.iota(get_axes(shape)[0] * step, shape)
    return is_past.cast(int64).sum([1]).reshape((count,)).minimum(ends.shape[0] - 1)


def _gather_clamped(source: Value, positions: Value, shape: Indices) -> Value:
    """Gathers `source` along dimension 0. `positions` are clamped, as padding may exceed it."""
    clamped = positions.minimum(source.shape[0] - 1).maximum(0).expand_rank(0, len(shape))
    return source.read_at(shape, [clamped, *get_axes(shape)[positions.rank :]])


def _gather_row_tiles(x: Value, shifts: Value, height: Index) -> Value:
    shape = shifts.shape[0], height
    tile, tile_row = get_axes(shape)
    sources = x.iota(tile * height + tile_row, shape) - shifts.expand_rank(0, 2)
    return _gather_clamped(x, sources, (*shape, x.shape[1]))


def _remove_padding(tiles: Value, segments: _Segments, rows: Index) -> Value:
    row, (count, height, columns) = tiles.iota(get_axes((rows,))[0], (rows,)), tiles.shape
    padded_rows = row + segments.shifts.read_at(
        (rows,), [_find_segment_indices(segments.ends, rows, 1)]
    )
    gathered = _gather_clamped(
        tiles.reshape((count * height, columns)), padded_rows, (rows, columns)
    )
    is_in_segment = row < segments.ends.select(0, segments.ends.shape[0] - 1)
    return is_in_segment.expand_rank(0, 2).where(gathered, 0)
