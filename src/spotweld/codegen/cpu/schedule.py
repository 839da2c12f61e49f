"""Chooses which loop of a region runs over vector lanes, and how wide."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from spotweld.codegen.cpu.memory import is_resampling
from spotweld.codegen.cpu.tuning import Tuning
from spotweld.codegen.cpu.unrolling import Order, jam_rows, unroll_tiny_axes
from spotweld.codegen.math import BRANCHING
from spotweld.graph.dtypes import bool_
from spotweld.graph.nodes import Map
from spotweld.graph.pointwise import POINTWISE
from spotweld.index.algebra import get_operations, get_stride
from spotweld.index.expr import (
    Axis,
    Index,
    get_constant_part,
    get_lower_bound,
    get_upper_bound,
    hint,
    is_size,
)
from spotweld.index.shapes import estimate_stride, get_free_axes
from spotweld.kernel.loops import (
    MemoryOrder,
    find_strided_accesses,
    find_transposed_accesses,
    find_vectorizable_axes,
    is_scan,
)
from spotweld.kernel.regions import Region, Sweep, estimate_trip_count, get_trip_count
from spotweld.kernel.terms import Buffer, Load, Term


@dataclass(frozen=True)
class Schedule:
    region: Region
    # If true, the lanes run along the last outer axis, so each is a different row. Otherwise they
    # run along the last axis of each sweep.
    lanes_are_rows: bool
    width: int  # Lanes in one register.
    tuning: Tuning
    is_small: bool
    # Accesses that are contiguous along a sweep, or down a tile, while the lanes are not.
    transposed: tuple[Term, ...] = ()
    # If not 0, a pointwise region runs in tiles of this many rows, each one vector wide.
    tile_rows: int = 0
    # Whether the last vector overlaps rows that are already computed, to avoid a masked access.
    may_repeat: bool = False
    # The terms of a pointwise region, if they are best evaluated in this order.
    order: Order = ()

    def choose_lane_counts(self, axis: Axis, sweeps: Sequence[Sweep]) -> tuple[int, int]:
        """Returns the lane counts along `axis` of the main loop (0 for none) and the masked loop.

        Unrolling is a vector wider than a register, which LLVM splits and interleaves.
        """
        max_extent, tuning = get_upper_bound(axis.extent), self.tuning
        if self.transposed and (max_extent < self.width or not self.tile_rows):
            return 0, self.width
        if self.may_repeat and 2 < get_lower_bound(axis.extent) == max_extent < self.width:
            return 0, 1 << int(max_extent).bit_length() - 1
        if max_extent < self.width:
            return 0, max(1 << (int(max_extent) - 1).bit_length(), 2)
        terms = [term for sweep in sweeps for term in sweep.iterate_terms() if axis in term.axes]
        cost = sum(estimate_term_cost(term, axis, self.width, tuning) for term in terms)
        # A scan carries its state from each vector to the next, so it has just one loop.
        scans = any(
            is_scan(fold) and axis in fold.fold.over for sweep in sweeps for fold in sweep.folds
        )
        resamples = any(is_resampling(term, axis) for term in terms)
        prefers_one_loop = self.is_small or resamples or cost > tuning.cost_in_two_loops
        if scans or (tuning.has_cheap_masks and prefers_one_loop):
            return 0, self.width
        if self.tile_rows and not self.transposed:
            return self.width, self.width
        doublings = (cost <= tuning.cost_unrolled_twice) + (cost <= tuning.cost_unrolled_four_times)
        doublings = min(doublings, self._get_max_doublings(sweeps))
        lanes = min(self.width << doublings, tuning.max_lanes)
        example = hint(get_trip_count((axis,)))
        # Matmul blocks are often three vectors long, which is slow as a main and a masked loop.
        is_triple = doublings and example % (3 * self.width) == 0 and example % lanes
        if self.may_repeat and is_triple and _is_one_block(sweeps, terms, axis):
            return 3 * self.width, self.width
        # A few columns go in one masked vector. Each step of a fold waits for the one before, so
        # separate loops would each be bound by that latency.
        is_columns = self.lanes_are_rows and any(sweep.folds for sweep in sweeps)
        if is_columns and tuning.has_cheap_masks and example < lanes and example.bit_count() > 1:
            return 0, max(1 << example.bit_length(), self.width)
        while lanes > max(min(max_extent, example), self.width):
            lanes //= 2
        return lanes, self.width

    def _get_max_doublings(self, sweeps: Sequence[Sweep]) -> int:
        """Returns how many times the lane count can double before `sweeps` spill registers."""
        registers, bits = self.tuning.vector_registers, self.tuning.vector_bits
        if self.order:
            return registers // 32  # Jammed rows are unrolled already.
        carried = max(map(_count_carried_bits, sweeps), default=0) * self.width
        # A quarter of the registers is left for the elements.
        return sum(carried << doublings <= bits * registers * 3 // 4 for doublings in (1, 2))

    def compute_scratch_bytes(self) -> dict[Buffer, Index]:
        """Returns the bytes of each scratch buffer. If `lanes_are_rows`, each lane has a copy."""
        region = self.region
        lanes = (
            max(self.choose_lane_counts(region.outer[-1], region.sweeps))
            if self.lanes_are_rows
            else 1
        )
        buffers = (buffer for buffer in region.collect_buffers() if buffer.is_scratch)
        return {buffer: buffer.count * lanes * buffer.dtype.bytes for buffer in buffers}

    def describe(self) -> str:
        has_rows = any(sweep.axes for sweep in self.region.sweeps)
        kind = "columns" if self.lanes_are_rows else "rows"
        kind = kind if has_rows else "tiles" if self.tile_rows else "pointwise"
        kind = f"transposed {kind}" if self.transposed else kind
        return f"{kind}, {self.width} lanes"


def _count_carried_bits(sweep: Sweep) -> int:
    """Returns the bits per lane in the accumulators of `sweep`."""
    return sum(
        8 * operand.dtype.computed_as.bytes for fold in sweep.folds for operand in fold.operands
    )


def _is_one_block(sweeps: Sequence[Sweep], terms: Sequence[Term], axis: Axis) -> bool:
    """Returns whether `terms`, which vary along `axis`, need no loop and no branch.

    Between basic blocks, LLVM passes a vector lane by lane unless its length is a power of 2.
    """

    def has_branch(term: Term) -> bool:
        if isinstance(term.op, Map):
            return term.op.failure is not None or term.op.name in BRANCHING
        if not isinstance(term.op, Load):
            return False
        return bool(term.op.margins) or not isinstance(get_stride(term.op.offset, axis), int)

    return not (any(sweep.axes for sweep in sweeps) or any(map(has_branch, terms)))


def schedule_region(region: Region, tuning: Tuning) -> Schedule:
    schedule, may_repeat = _schedule(region, tuning), _has_disjoint_reads_and_writes(region)
    if not schedule.is_small and (flat := _as_pointwise(region)):
        base = schedule if flat is region else _schedule(flat, tuning)
        jammed, order = jam_rows(base.region, tuning, may_repeat)
        if order and not base.transposed:
            schedule = replace(base, region=jammed, order=order, tile_rows=0)
    return _allow_repeats(schedule) if may_repeat else schedule


def _as_pointwise(region: Region) -> Region | None:
    """Returns `region` with no inner loop, or None if more than a per-image value requires one.

    A batch norm's scale gives the stencil before it such a loop. The scale is then recomputed for
    each row.
    """
    if region.serial:
        return None
    if not region.looping_sweeps:
        return region
    sweep, *others = region.sweeps
    is_ragged = not all(is_size(axis.extent) for axis in region.axes)
    if others or sweep.folds or len(sweep.axes) < 2 or is_ragged:
        return None
    if MemoryOrder.from_region(region).sort(region.axes) != region.axes:
        return None
    return Region(region.axes, (), (replace(sweep, axes=()),))


def schedule_step(region: Region, tuning: Tuning) -> Schedule:
    """Schedules a `region` that one thread runs in full, on a block that is in its cache."""
    schedule = _allow_repeats(_schedule(region, tuning))
    if not schedule.may_repeat:
        return schedule
    resamples = any(
        is_resampling(term, schedule.region.outer[-1]) for term in region.collect_terms()
    )
    return replace(schedule, tile_rows=schedule.tile_rows * resamples)


def _schedule(region: Region, tuning: Tuning) -> Schedule:
    width = tuning.vector_bits // (8 * _choose_lane_bytes(region.collect_terms()))
    is_small = get_upper_bound(region.estimate_work()) <= tuning.small_work
    base = Schedule(unroll_tiny_axes(region, tuning), False, width, tuning, is_small)
    if base.region.serial or any(sweep.axes for sweep in base.region.sweeps):
        return _schedule_sweeps(base)
    return _schedule_pointwise(base) if base.region.outer else base


def _allow_repeats(schedule: Schedule) -> Schedule:
    has_slow_masks = not (schedule.tuning.has_cheap_masks or schedule.transposed)
    return replace(schedule, may_repeat=schedule.lanes_are_rows and has_slow_masks)


def _has_disjoint_reads_and_writes(region: Region) -> bool:
    """Also compares offsets, since a result may reuse an operand read at the same offsets."""
    loads = [
        term.op
        for sweep in region.sweeps
        for term in sweep.iterate_terms()
        if isinstance(term.op, Load)
    ]
    read, written = (
        {
            (access.buffer.dtype, access.offset - get_constant_part(access.offset))
            for access in accesses
        }
        | {access.buffer for access in accesses}
        for accesses in (loads, [write.target.access for write in region.writes])
    )
    return not region.serial and read.isdisjoint(written)


def _vectorize_across_rows(
    base: Schedule, *last: Axis, transposed: tuple[Term, ...] = ()
) -> Schedule:
    """Returns `base` with `last` as the innermost outer axes, and lanes along `last[-1]`."""
    region, width = base.region, base.width
    outer = (*(axis for axis in region.outer if axis not in last), *last)
    if transposed:
        widest = max(term.dtype.bytes for term in transposed)
        width = max(min(width, base.tuning.max_transpose_tile // (2 if widest > 4 else 1)), 4)
    region = replace(region, outer=outer)
    return replace(base, region=region, lanes_are_rows=True, width=width, transposed=transposed)


def _schedule_sweeps(base: Schedule) -> Schedule:
    """Returns the cheapest variant of `base`: lanes along rows, across them, or transposed."""
    choices = [base]
    for rows in () if base.region.has_sort else find_vectorizable_axes(base.region):
        choices.append(_vectorize_across_rows(base, rows))
        if not base.is_small and (
            accesses := _find_transposable_accesses(base.region, rows, base.tuning)
        ):
            choices.append(_vectorize_across_rows(base, rows, transposed=accesses))
    return min(choices, key=_estimate_schedule_cost)


def _find_transposable_accesses(region: Region, rows: Axis, tuning: Tuning) -> tuple[Term, ...]:
    """Returns the accesses that are strided along `rows`, and contiguous within a short row."""
    short = {
        sweep.axes[0]
        for sweep in region.sweeps
        if len(sweep.axes) == 1
        and get_upper_bound(sweep.axes[0].extent) <= tuning.max_transposed_row_length
    }
    accesses = [
        term
        for term in find_strided_accesses(region, rows, tuning.max_shuffled_stride)
        if len(inner := term.axes.difference(region.outer)) == 1 and inner <= short
        if get_stride(term.access.offset, *inner) == 1 and not term.access.during
    ]
    return () if region.serial else tuple(accesses[: tuning.max_transposes])


def _schedule_pointwise(base: Schedule) -> Schedule:
    region, along, tuning = base.region, base.region.outer[-1], base.tuning
    if base.is_small or len(region.outer) < 2 or len(region.sweeps) > 1:
        return _vectorize_across_rows(base, along)
    across, accesses = find_transposed_accesses(
        region, tuning.max_shuffled_stride, min(base.width // 2, 8)
    )
    if across is not None:
        schedule = _vectorize_across_rows(base, across, along, transposed=accesses)
        return replace(schedule, tile_rows=schedule.width)
    tile_rows = (
        tuning.tile_rows if _is_tiling_profitable(region, tuning.max_tiled_row_length) else 0
    )
    return replace(_vectorize_across_rows(base, along), tile_rows=tile_rows)


def _is_tiling_profitable(region: Region, max_row_length: int) -> bool:
    """Whether rows are short, and each would repeat the same costly masks or lane offsets."""
    across, along = region.outer[-2:]
    if estimate_trip_count((along,)) > max_row_length or estimate_trip_count((across,)) < 4:
        return False
    loads = [term for term in region.collect_terms() if isinstance(term.op, Load)]
    guarded = get_free_axes(
        index
        for term in loads
        for index in (*term.access.margins, *get_operations(term.access.offset))
    )
    is_ragged = (
        not isinstance(along.extent, int) and 2 * estimate_trip_count((along,)) <= max_row_length
    )
    # A tile would repeat a row's bounds checks and divisions for each of its vectors.
    if is_ragged and (along in guarded or across not in guarded):
        return True
    return any(is_resampling(term, along) for term in loads)


def has_lanes(sweep: Sweep) -> bool:
    """Returns whether the last loop of `sweep` can be vectorized.

    A floating-point cumulative product cannot: reassociated, it could overflow where eager's does
    not.
    """
    products = (fold for fold in sweep.folds if is_scan(fold) and fold.fold.row.overflows_by_order)
    return bool(sweep.axes) and not any(fold.dtype.is_float for fold in products)


def _choose_lane_bytes(terms: Iterable[Term]) -> int:
    """Returns the element size of `terms` that determines the lanes per register.

    It is 4 if any term has that size, so that wide indices and accumulators do not halve the lanes.
    """
    sizes = {
        term.dtype.computed_as.bytes for term in terms if term.axes and term.dtype is not bool_
    }
    return 4 if 4 in sizes else max(sizes, default=1)


def _estimate_schedule_cost(schedule: Schedule) -> float:
    """Estimates the instructions per row of `schedule`."""
    region, width, transposed = schedule.region, schedule.width, schedule.transposed
    tuning = schedule.tuning
    rows = region.outer[-1] if schedule.lanes_are_rows else None
    lengths = (
        estimate_trip_count(tuple(term.axes.difference(region.outer))) for term in transposed
    )
    total = float(
        tuning.transpose_cost * width * sum(math.ceil(length / width) for length in lengths)
    )
    last = [None, *(sweep for sweep in region.sweeps if sweep.axes)][-1]
    for sweep in region.sweeps:
        along, trips = rows, float(estimate_trip_count(sweep.axes))
        if rows is None and has_lanes(sweep):
            along, length = sweep.axes[-1], estimate_trip_count(sweep.axes[-1:])
            trips *= math.ceil(length / width) / length
            # A later sweep has to wait for the lanes to be combined.
            folds = (1 if sweep is last else 2) * sum(
                len(fold.operands) ** 2 for fold in sweep.folds
            )
            scans = [POINTWISE[fold.fold.name].cost for fold in sweep.folds if is_scan(fold)]
            steps = sum(
                max(cost * width.bit_length(), tuning.horizontal_fold_cost) for cost in scans
            )
            total += tuning.horizontal_fold_cost * folds + trips * steps
        targets = [write.target for write in sweep.writes]
        # A scattered write costs about twice what a gather does.
        for term in (*sweep.iterate_terms(), *sweep.folds, *targets, *targets):
            repeats = term in sweep.folds or not term.axes.isdisjoint(sweep.axes)
            total += (trips if repeats else 1) * (
                1 if term in transposed else estimate_term_cost(term, along, width, tuning)
            )
    count = 1 if rows is None else estimate_trip_count((rows,))
    return total if rows is None else total * math.ceil(count / width) / max(count, 1)


def estimate_term_cost(term: Term, along: Axis | None, width: int, tuning: Tuning) -> int:
    """Estimates the instructions per vector of `term`, with `width` lanes on axis `along`."""
    if not isinstance(term.op, Load) or along not in term.axes or term.op.buffer.is_scratch:
        return term.cost
    assert along is not None
    gathers = any(along in lookup.axes for lookup in term.operands)
    stride = math.inf if gathers else estimate_stride(term.op.offset, along)
    if stride > tuning.max_shuffled_stride:
        return tuning.gather_cost * width
    return 1 if stride <= 1 else tuning.shuffled_access_cost
