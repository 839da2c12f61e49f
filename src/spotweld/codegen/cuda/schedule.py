"""Chooses, by formula, how a region's loops are divided among blocks, threads and lanes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from spotweld.codegen.cuda.assumptions import MAX_ACCESS_BYTES, MAX_LANES, Assumptions
from spotweld.codegen.cuda.device import WARP, Device
from spotweld.index.algebra import ceiling_divide, floor_divide, get_stride
from spotweld.index.expr import Axis, Index, get_upper_bound, is_size, multiply_indices
from spotweld.index.shapes import estimate_stride, get_extents, make_fresh_axis
from spotweld.kernel.loops import (
    MemoryOrder,
    find_transposed_accesses,
    find_vectorizable_axes,
    is_scan,
)
from spotweld.kernel.regions import (
    Region,
    Sweep,
    Write,
    estimate_trip_count,
    get_same_sweep_operands,
    get_trip_count,
)
from spotweld.kernel.terms import Load, Term, walk

THREADS, _MAX_THREADS = 256, 1024
TILE = 32
# This many neighbouring threads, each with a 128-bit access, cover a cache line.
_LINE_THREADS = 8
# Half of a multiprocessor's registers may hold rows.
_ROW_REGISTERS = 32768
_MAX_UNROLLED_ELEMENTS = 32
# The maximum instruction count of an unrolled loop. Compile time is superlinear in code size.
_MAX_UNROLLED_INSTRUCTIONS = 4000

Axes = tuple[Axis, ...]


class ThreadTiling(NamedTuple):
    """A thread's work per step: an unrolled sequence of vectors of `lanes` adjacent elements."""

    lanes: int = 1
    unroll_factor: int = 1
    # Whether the loop is fully unrolled, so that values stay in registers for later sweeps.
    is_unrolled: bool = False


@dataclass(frozen=True)
class Schedule:
    """The mapping of a region to threads. A group of threads shares each row.

    In a "rows" schedule a group's members are adjacent threads. In a "columns" schedule adjacent
    threads are in different groups. In both, adjacent threads access adjacent memory.
    """

    region: Region
    kind: Literal["pointwise", "rows", "columns", "transposed tiles", "scatter"]
    outer: ThreadTiling = field(default_factory=ThreadTiling)
    inner: dict[Axes, ThreadTiling] = field(default_factory=dict)
    group_size: int = 1
    transposed: tuple[Term, ...] = ()
    # For a scatter, an added outer axis that divides the destinations among threads.
    owner: Axis | None = None

    @property
    def threads(self) -> int:
        return max(self.group_size, THREADS)

    @property
    def counts(self) -> list[Index]:
        """The number of vectors, or tiles, along each outer axis."""
        if not self.transposed:
            return count_vectors(self.region.outer, self.outer.lanes)
        sizes = get_extents(self.region.outer)
        return [*sizes[:-2], *(ceiling_divide(size, TILE) for size in sizes[-2:])]

    @property
    def blocks(self) -> Index:
        count_per_block = (
            1 if self.transposed else self.threads // self.group_size * self.outer.unroll_factor
        )
        return ceiling_divide(multiply_indices(self.counts), count_per_block)

    def describe(self) -> str:
        tilings = list(self.inner.values())
        lanes = max(tiling.lanes for tiling in (self.outer, *tilings))
        text = f"{self.kind}, {lanes} lanes"
        if tilings:
            is_in_registers = all(tiling.is_unrolled for tiling in tilings)
            text += f", {self.group_size} threads each{', in registers' * is_in_registers}"
        return text


def count_vectors(axes: Sequence[Axis], lanes: int) -> list[Index]:
    return [*get_extents(axes[:-1]), *(floor_divide(axis.extent, lanes) for axis in axes[-1:])]


def find_partial_writes(region: Region) -> list[tuple[Sweep, Write]]:
    """Returns the writes of `region` that accumulate column reductions during a pass over rows."""
    has_rows = any(sweep.folds for sweep in region.sweeps)
    writes = [(sweep, write) for sweep in region.sweeps for write in sweep.writes]
    return [(sweep, write) for sweep, write in writes if has_rows and write.target.access.during]


def schedule_region(region: Region, device: Device, assumptions: Assumptions) -> Schedule:
    first = region.sweeps[0]
    if len(region.sweeps) == 1 and not first.folds and all(map(is_size, get_extents(first.axes))):
        flat = Region(region.outer + first.axes, region.serial, (Sweep((), (), first.writes),))
        chooser = _Scheduler(flat, device, assumptions)
        return chooser.schedule_scatter() if region.serial else chooser.schedule_pointwise()
    chooser = _Scheduler(region, device, assumptions)
    longest_axes = max(region.sweeps, key=lambda sweep: estimate_trip_count(sweep.axes)).axes
    order = MemoryOrder.from_region(region).sort(region.outer + longest_axes)
    # A scan down columns has only one thread for each column, so it needs many columns.
    is_narrow_scan = chooser.has_scan and estimate_trip_count(region.outer) < THREADS
    if order and order[-1] in find_vectorizable_axes(region) and not is_narrow_scan:
        outer = (*(axis for axis in region.outer if axis is not order[-1]), order[-1])
        region = Region(outer, region.serial, region.sweeps)
        return _Scheduler(region, device, assumptions).schedule_columns(longest_axes)
    return chooser.schedule_rows(longest_axes)


def _round_up_to_power_of_two(minimum: float) -> int:
    return 1 << max(math.ceil(minimum) - 1, 0).bit_length()


class _Scheduler:
    def __init__(self, region: Region, device: Device, assumptions: Assumptions):
        self._region, self._device, self._assumptions = region, device, assumptions
        self._terms = region.collect_terms()
        self._accesses = [term for term in self._terms if isinstance(term.op, Load)]
        self._nests = list(dict.fromkeys(sweep.axes for sweep in region.sweeps if sweep.axes))
        self.has_scan = any(map(is_scan, self._terms))

    def schedule_pointwise(self) -> Schedule:
        region = self._region
        across, transposed = find_transposed_accesses(region, max_stride=4, min_extent=TILE // 2)
        if across is not None:
            return self._schedule_tiles(across, transposed)
        lanes = self._choose_lanes(region.outer)
        written = {write.target for write in region.writes}
        reads = [term for term in self._find_streams(region.outer) if term not in written]
        # Saturating memory bandwidth takes about 32 bytes in flight per thread.
        target_copies = _round_up_to_power_of_two(
            32 / max(lanes * sum(term.dtype.bytes for term in reads), 8)
        )
        waves = estimate_trip_count(region.outer) // lanes // self._device.threads
        copies = max(
            min(
                target_copies,
                _round_up_to_power_of_two(waves),
                self._get_max_unrolled_elements(region.outer) // lanes,
            ),
            1,
        )
        return Schedule(region, "pointwise", ThreadTiling(lanes, copies))

    def _schedule_tiles(self, across: Axis, transposed: tuple[Term, ...]) -> Schedule:
        *others, along = (axis for axis in self._region.outer if axis is not across)
        lanes = TILE * TILE // THREADS
        while not all(
            self._assumptions.try_assume_divisible(lanes, axis.extent) for axis in (across, along)
        ):
            lanes //= 2
        region = Region((*others, across, along), (), self._region.sweeps)
        tiling = ThreadTiling(lanes, TILE * TILE // THREADS // lanes)
        return Schedule(region, "transposed tiles", tiling, transposed=transposed)

    def schedule_scatter(self) -> Schedule:
        region = self._region
        lookups = [operand for write in region.writes for operand in write.target.operands]
        is_by_element = any(not lookup.axes.isdisjoint(region.outer[-1:]) for lookup in lookups)
        lanes = 1 if is_by_element else self._choose_lanes(region.outer)
        # Every owner reads all the indices, so more owners than the GPU runs at once only add work.
        spare = (
            self._device.multiprocessors
            * THREADS
            * lanes
            / max(estimate_trip_count(region.outer), 1)
        )
        owners = _round_up_to_power_of_two(min(spare, estimate_trip_count(region.serial)) / 2)
        if not lookups or len(region.writes) > 1 or owners == 1:
            return Schedule(region, "scatter", ThreadTiling(lanes))
        owner = make_fresh_axis(owners)
        region = Region((owner, *region.outer), region.serial, region.sweeps)
        return Schedule(region, "scatter", ThreadTiling(lanes), owner=owner)

    def schedule_rows(self, longest_axes: Axes) -> Schedule:
        lanes = {nest: self._choose_lanes(nest) for nest in self._nests}
        length, rows = estimate_trip_count(longest_axes), estimate_trip_count(self._region.outer)
        vectors = _round_up_to_power_of_two(length / lanes.get(longest_axes, 1))
        elements = min(
            16 if self._count_live_registers(longest_axes) <= 2 else 8,
            self._get_max_unrolled_elements(longest_axes),
        )
        saturating_size = _round_up_to_power_of_two(self._device.threads / 4 / max(rows, 1))
        team = max(_round_up_to_power_of_two(length / elements), _LINE_THREADS, saturating_size)
        team = min(team, vectors, THREADS)
        if not self.has_scan:
            team = max(
                team, min(_round_up_to_power_of_two(length / _MAX_UNROLLED_ELEMENTS), _MAX_THREADS)
            )
        inner = {
            nest: self._choose_tiling(nest, team, lanes[nest], lanes[nest]) for nest in self._nests
        }
        return Schedule(self._region, "rows", inner=inner, group_size=team)

    def schedule_columns(self, longest_axes: Axes) -> Schedule:
        outer = self._region.outer
        lanes = self._choose_lanes(outer)
        neighbours = min(
            _round_up_to_power_of_two(estimate_trip_count(outer[-1:]) / lanes), _LINE_THREADS
        )
        team = min(
            THREADS // neighbours, _round_up_to_power_of_two(estimate_trip_count(longest_axes) / 4)
        )
        if not self._count_live_registers(longest_axes):
            team = min(
                team,
                _round_up_to_power_of_two(
                    self._device.threads * lanes / max(estimate_trip_count(outer), 1)
                ),
            )
        team = 1 if self.has_scan else team
        inner = {nest: self._choose_tiling(nest, team, 1, lanes) for nest in self._nests}
        return Schedule(self._region, "columns", ThreadTiling(lanes), inner, team)

    def _choose_tiling(self, nest: Axes, team: int, lanes: int, width: int) -> ThreadTiling:
        """Chooses how `team` threads tile `nest`: fully unrolled if the row fits in registers.

        `lanes` is the vector width along the sweep, and `width` includes the outer axis's lanes.
        """
        live_registers, length = self._count_live_registers(nest), get_trip_count(nest)
        max_elements = min(
            _MAX_UNROLLED_ELEMENTS if live_registers else 16, self._get_max_unrolled_elements(nest)
        )
        max_elements = min(
            max_elements, _ROW_REGISTERS // max(team, THREADS) // max(live_registers, 1)
        )
        copies = max(math.ceil(estimate_trip_count(nest) / (team * lanes)), 1)
        if copies * width <= max_elements and (
            live_registers or get_upper_bound(length) <= copies * team * lanes
        ):
            # Round a dynamic size up, so that larger sizes can reuse the code.
            copies = copies if isinstance(length, int) else _round_up_to_power_of_two(copies)
            if self._assumptions.try_assume_range(1, length, copies * team * lanes):
                return ThreadTiling(lanes, copies, is_unrolled=True)
        return ThreadTiling(
            lanes, max(min(4, copies, min(16, self._get_max_unrolled_elements(nest)) // width), 1)
        )

    def _find_streams(self, axes: Axes) -> list[Term]:
        """Returns the accesses along `axes[-1]` that cover the most elements."""
        along = [term for term in self._accesses if not term.axes.isdisjoint(axes[-1:])]
        largest = max((estimate_trip_count(tuple(term.axes)) for term in along), default=0)
        return [term for term in along if estimate_trip_count(tuple(term.axes)) == largest]

    def _choose_lanes(self, axes: Axes) -> int:
        """Returns the lane count at which the widest aligned contiguous access is 128 bits."""
        streams = [
            term
            for term in self._find_streams(axes)
            if get_stride(term.access.offset, axes[-1]) == 1
            and not any(axes[-1] in lookup.axes for lookup in term.operands)
        ]
        widest = max((term.dtype.bytes for term in streams), default=MAX_ACCESS_BYTES)
        lanes = min(MAX_ACCESS_BYTES // widest, MAX_LANES)
        while lanes > 1 and not self._is_vectorization_profitable(lanes, axes[-1], streams):
            lanes //= 2
        return lanes

    def _is_vectorization_profitable(self, lanes: int, along: Axis, streams: list[Term]) -> bool:
        # More lanes spread a warp's strided accesses over more cache lines, and the cache serves
        # one line per cycle. In that time memory delivers about an eighth of a line.
        lines, half_width_lines = (
            self._count_strided_lines(along, lane_count) for lane_count in (lanes, lanes // 2)
        )
        if lines > max(
            half_width_lines, 2 * sum(term.dtype.bytes for term in self._find_streams((along,)))
        ):
            return False
        return self._assumptions.try_assume_divisible(lanes, along.extent) and any(
            self._assumptions.infer_alignment(term.access, along, lanes) == lanes
            for term in streams
        )

    def _count_strided_lines(self, along: Axis, lanes: int) -> float:
        """Returns the number of cache lines that a warp touches for one lane's strided accesses."""
        strides = [
            (estimate_stride(term.access.offset, along), term.dtype) for term in self._accesses
        ]
        spans = (WARP * lanes * stride * dtype.bytes for stride, dtype in strides if stride > 1)
        return sum(min(span / (_LINE_THREADS * MAX_ACCESS_BYTES), WARP) for span in spans)

    def _get_max_unrolled_elements(self, axes: Axes) -> int:
        """Returns how many elements along `axes` can be unrolled within the code size limit."""
        cost = sum(term.cost for term in self._terms if not term.axes.isdisjoint(axes))
        return max(_MAX_UNROLLED_INSTRUCTIONS // max(cost, 1), 1)

    def _count_live_registers(self, nest: Axes) -> int:
        """Returns the registers per element that are live between sweeps of an unrolled `nest`."""
        computed: set[Term] = set()
        max_live = 0
        for sweep in (sweep for sweep in self._region.sweeps if sweep.axes == nest):
            reached = list(
                walk(
                    sweep.needs,
                    below=lambda term: () if term in computed else get_same_sweep_operands(term),
                )
            )
            varying = [term for term in reached if not term.axes.isdisjoint(nest)]
            max_live = max(
                max_live, sum(_count_registers(term) for term in varying if term in computed)
            )
            computed.update(varying)
        carried = [
            write.target for sweep, write in find_partial_writes(self._region) if sweep.axes == nest
        ]
        return max_live + sum(map(_count_registers, carried))


def _count_registers(term: Term) -> int:
    return 2 if term.dtype.bytes == 8 else 1
