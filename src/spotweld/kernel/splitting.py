"""Divides a region that has too few rows for the threads, or would stride through memory."""

from __future__ import annotations

from spotweld.index.expr import Axis, get_upper_bound, hint
from spotweld.index.shapes import get_free_axes
from spotweld.kernel.blocks import (
    Granularity,
    Phases,
    build_accumulation,
    build_combining_region,
    choose_rows_per_block,
    combine_partials,
    split_into_blocks,
)
from spotweld.kernel.borders import peel_borders
from spotweld.kernel.fission import Fission
from spotweld.kernel.loops import MemoryOrder, is_scan
from spotweld.kernel.regions import (
    Region,
    Sweep,
    Write,
    allocate_temporary,
    estimate_trip_count,
    get_trip_count,
)
from spotweld.kernel.rewriting import Rewriter
from spotweld.kernel.scratch import cache_row_values
from spotweld.kernel.stencils import separate_stencil
from spotweld.kernel.tabulation import precompute_broadcast_operands
from spotweld.kernel.terms import Terms


def split(region: Region, terms: Terms, granularity: Granularity) -> Phases:
    """Divides `region` into phases of regions that suit the target's `granularity`."""
    if any(write.across_rows for write in region.writes):
        return _split_column_reductions(region, terms, granularity)
    if region.serial:
        return [[_split_into_strips(region, terms, granularity) if granularity.strips else region]]
    phases = [[region]]
    if region.has_sort:
        return phases
    if parts := separate_stencil(region, terms, granularity):
        return [phase for part in parts for phase in split(part, terms, granularity)]
    if _needs_splitting(region, granularity):
        if _is_cached(region, granularity) and _is_fastest_axis_inner(region):
            region = cache_row_values(region, terms, is_shared=True)
        phases = Fission(region, terms, granularity).build_phases()
    phases = [
        phase
        for (part,) in phases
        for phase in precompute_broadcast_operands(part, terms, granularity.block // 2)
    ]
    return [[peel_borders(part, terms, granularity) for part in phase] for phase in phases]


def _split_into_strips(region: Region, terms: Terms, granularity: Granularity) -> Region:
    """Divides a scatter of rows into strips of columns, which threads can write independently."""
    (sweep,) = region.sweeps
    if not sweep.axes or estimate_trip_count(region.outer) >= granularity.tasks // 2:
        return region
    split_axis, *inner_axes = sweep.axes
    size = max(64 * (estimate_trip_count((split_axis,)) // (32 * granularity.tasks)), 128)
    strip, column = split_into_blocks(split_axis, size)
    writes = Rewriter(terms, {split_axis: strip * size + column}).rewrite_sweep(sweep).writes
    sweep = Sweep((column, *inner_axes), (), writes)
    return Region(region.outer + get_free_axes((strip,)), region.serial, (sweep,))


def _is_slab_cache_resident(region: Region, columns: Axis, granularity: Granularity) -> bool:
    """Returns whether `region`, which sweeps `columns` several times, should stay unsplit.

    It should if the data of those sweeps fits in a cache, and the other axes have enough
    parallelism.
    """
    loops = [sweep.axes for sweep in region.looping_sweeps]
    slabs = hint(get_trip_count([axis for axis in region.outer if axis is not columns]))
    fits = all(hint(get_trip_count((columns, *axes))) <= granularity.slab for axes in loops)
    return len(loops) > 1 and fits and slabs >= granularity.tasks // 2


def _needs_splitting(region: Region, granularity: Granularity) -> bool:
    longest = max(region.sweeps, key=lambda sweep: estimate_trip_count(sweep.axes))
    rows, length = estimate_trip_count(region.outer), estimate_trip_count(longest.axes)
    if not longest.axes or any(map(is_scan, region.collect_terms())):
        return False
    if rows * length <= granularity.block:
        return False
    order = MemoryOrder.from_region(region).sort(region.outer + longest.axes)
    if order[-1] in region.outer:
        return length > granularity.column and not _is_slab_cache_resident(
            region, order[-1], granularity
        )
    is_interleaved = not set(order[-len(longest.axes) :]).isdisjoint(region.outer)
    if is_interleaved and not any(
        sweep.folds for sweep in region.sweeps if sweep.axes == longest.axes
    ):
        return True
    return rows < _get_min_unsplit_rows(region, granularity) and length >= 4 * granularity.block


def _get_min_unsplit_rows(region: Region, granularity: Granularity) -> int:
    """Returns the minimum row count at which long rows are not split.

    An unsplit row stays in cache between its sweeps. Split rows are reloaded for each sweep, from
    the last-level cache or, at a higher cost, from memory. A single sweep has no such cost.
    """
    is_swept_once = len(region.looping_sweeps) == 1
    loss = 1 if is_swept_once else 2 if _is_cached(region, granularity) else 4
    return max(granularity.tasks // 2, granularity.threads // loss)


def _is_cached(region: Region, granularity: Granularity) -> bool:
    return all(
        get_upper_bound(get_trip_count(region.outer + sweep.axes)) <= granularity.cached
        for sweep in region.sweeps
    )


def _is_fastest_axis_inner(region: Region) -> bool:
    return MemoryOrder.from_region(region).sort(region.axes)[-1] not in region.outer


def _split_column_reductions(region: Region, terms: Terms, granularity: Granularity) -> Phases:
    """Accumulates column reductions per block of rows, while those rows are in cache."""
    split_axis = max(region.outer, key=lambda axis: estimate_trip_count((axis,)))
    others = tuple(axis for axis in region.outer if axis is not split_axis)
    size = choose_rows_per_block(
        estimate_trip_count((split_axis,)), estimate_trip_count(others), granularity
    )
    block, row = split_into_blocks(split_axis, size)
    blocks = others + get_free_axes((block,))
    rewriter = Rewriter(terms, {split_axis: block * size + row})
    sweeps, finishing = [], []
    for sweep in map(rewriter.rewrite_sweep, region.sweeps):
        writes = [write for write in sweep.writes if not write.across_rows]
        for target, value, mask, name in (write for write in sweep.writes if write.across_rows):
            access = allocate_temporary(blocks + sweep.axes, value.dtype)
            writes.append(build_accumulation(name, value, access, (row,), terms))
            result = combine_partials(name, [terms.load(access)], blocks, value.dtype, terms)
            finishing.append(
                build_combining_region(sweep.axes, blocks, [Write(target, result, mask)], terms)
            )
        sweeps.append(Sweep(sweep.axes, sweep.folds, tuple(writes)))
    return [[Region(blocks, (row,), tuple(sweeps))], finishing]
