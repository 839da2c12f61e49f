"""Emits the loops of a region, as a function that runs any fraction of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from spotweld.codegen.cpu.memory import HostScope
from spotweld.codegen.cpu.schedule import Schedule
from spotweld.codegen.cpu.sweeps import Span, SweepEmitter, emit_vector_loops
from spotweld.codegen.cpu.tiling import RowTile
from spotweld.codegen.cpu.transposes import Transpose
from spotweld.codegen.llvm import Register
from spotweld.index.expr import Axis, get_lower_bound, get_upper_bound
from spotweld.kernel.regions import get_trip_count

# The bounds of a thread's share of a region are in units of 2 ** -SHARE_BITS.
SHARE_BITS = 20


class LoopEmitter:
    def __init__(self, schedule: Schedule):
        self._schedule, self._region = schedule, schedule.region
        self._needs = [term for sweep in self._region.sweeps for term in sweep.needs]
        self._transposes: list[Transpose] = []

    def emit(self, scope: HostScope, begin: Register, end: Register) -> None:
        """Runs the share of the outer iterations from `begin` to `end`."""
        code, outer = scope.code, self._region.outer
        if not outer:
            with code.emit_if(begin.eq(0) & (end > 0)):
                self._emit_serial_loops(scope, self._region.serial)
            return
        divided = outer[: self._count_divided_loops()]
        counts = {
            axis: scope.emit_scalar_index(axis.extent).ceiling_divide(self._get_unit_size(axis))
            for axis in divided
        }
        *leading, width = counts.values()
        unit_count = math.prod(leading, start=width)
        first, stop = ((unit_count * share) >> SHARE_BITS for share in (begin, end))
        with code.emit_if(first < stop):
            scope.prepare_loop(self._needs, self._region.writes)
            if not leading:
                return self._emit_outer_loops(
                    scope, 0, self._compute_span(scope, divided[0], first, stop)
                )
            lines = first.emit_binary("udiv", width), (stop + width - 1).emit_binary("udiv", width)
            with code.emit_loop(*lines) as loop:
                line_start = loop.counter * width
                part = (first - line_start).call_intrinsic("smax", 0), stop - line_start
                self._emit_line(scope, counts, loop.counter, part)

    def emit_all_iterations(self, scope: HostScope) -> None:
        if self._schedule.tile_rows:
            return self.emit(
                scope, scope.code.make_constant(0), scope.code.make_constant(1 << SHARE_BITS)
            )
        self._emit_outer_loops(scope, 0)

    def _emit_line(
        self, scope: HostScope, counts: dict[Axis, Register], line_index: Register, part: Span
    ) -> None:
        """Emits `part` of the innermost divided loop, in outer iteration `line_index`."""
        *leading, last = counts
        positions = {}
        for axis in reversed(leading):
            unit_index = (
                line_index if axis is leading[0] else line_index.emit_binary("urem", counts[axis])
            )
            positions[axis], line_index = (
                unit_index * self._get_unit_size(axis),
                line_index.emit_binary("udiv", counts[axis]),
            )
        top = positions.pop(leading[-1]) if self._schedule.tile_rows else None
        for axis, position in positions.items():
            scope = scope.enter(axis, position)
        span = self._compute_span(scope, last, *part)
        if top is None:
            self._emit_outer_loops(scope, len(leading), span)
        else:
            self._emit_vector_loops(scope, span, RowTile(scope, self._schedule, top).emit)

    def _count_divided_loops(self) -> int:
        """Returns how many outer loops are flattened into the range that threads divide."""
        outer, tuning = self._region.outer, self._schedule.tuning
        for count in () if self._schedule.tile_rows else range(1, len(outer)):
            is_last_short = (
                count == len(outer) - 1
                and get_upper_bound(get_trip_count(outer[count:]))
                <= tuning.max_undivided_iterations
            )
            if (
                is_last_short
                or get_lower_bound(get_trip_count(outer[:count])) >= tuning.target_partition_count
            ):
                return count
        return len(outer)

    def _get_unit_size(self, axis: Axis) -> int:
        """Returns how many iterations of `axis` are never split among threads: a tile or vector.

        Results then do not depend on the number of threads.
        """
        outer = self._region.outer
        if self._schedule.tile_rows and axis is outer[-2]:
            return self._schedule.tile_rows
        is_vector = self._schedule.lanes_are_rows and axis is outer[-1]
        return max(self._schedule.choose_lane_counts(axis, self._region.sweeps)) if is_vector else 1

    def _compute_span(self, scope: HostScope, axis: Axis, first: Register, stop: Register) -> Span:
        unit = self._get_unit_size(axis)
        return first * unit, (stop * unit).call_intrinsic(
            "smin", scope.emit_scalar_index(axis.extent)
        )

    def _emit_outer_loops(self, scope: HostScope, depth: int, span: Span | None = None) -> None:
        outer, schedule = self._region.outer, self._schedule
        if depth == len(outer):
            return self._emit_serial_loops(scope, self._region.serial)
        axis = outer[depth]
        scope.prepare_loop(self._needs, self._region.writes)
        if schedule.lanes_are_rows and depth == len(outer) - 1:
            return self._emit_vector_loops(scope, span, self._emit_rows)
        with scope.code.emit_loop(*(span or (0, scope.emit_scalar_index(axis.extent)))) as loop:
            self._emit_outer_loops(scope.enter(axis, loop.counter), depth + 1)

    def _emit_vector_loops(
        self, scope: HostScope, span: Span | None, emit: Callable[[HostScope], None]
    ) -> None:
        def step(inner: HostScope, carried: list[Register]) -> list[Register]:
            emit(inner)
            return carried

        axis = self._region.outer[-1]
        lanes = self._schedule.choose_lane_counts(axis, self._region.sweeps)
        emit_vector_loops(scope, axis, span, lanes, step, [[], []], self._schedule.may_repeat)

    def _emit_rows(self, scope: HostScope) -> None:
        """Runs the sweeps with a row in each lane, between the transposes of reads and writes."""
        written = {write.target for write in self._region.writes}
        transposes = []
        for term in self._schedule.transposed:
            (across,) = term.axes.difference(self._region.outer)
            tiles = math.ceil(get_upper_bound(across.extent) / scope.lanes)
            transposes.append(Transpose(scope, term, across, scope.lanes, term in written, tiles))
        _copy_rows(scope, [transpose for transpose in transposes if not transpose.is_written])
        self._transposes = transposes
        self._emit_serial_loops(scope, self._region.serial)
        _copy_rows(scope, [transpose for transpose in transposes if transpose.is_written])

    def _emit_serial_loops(self, scope: HostScope, axes: Sequence[Axis]) -> None:
        if not axes:
            for sweep in self._region.sweeps:
                SweepEmitter(sweep, self._schedule, scope, self._transposes).emit()
            return
        scope.prepare_loop(self._needs, self._region.writes)
        with scope.code.emit_loop(0, scope.emit_scalar_index(axes[0].extent)) as loop:
            self._emit_serial_loops(scope.enter(axes[0], loop.counter), axes[1:])


def _copy_rows(scope: HostScope, transposes: Sequence[Transpose]) -> None:
    for transpose in transposes:
        with scope.code.emit_loop(
            0, scope.emit_scalar_index(transpose.across.extent), scope.lanes
        ) as loop:
            corner = scope.enter(transpose.across, loop.counter)
            # A shorter row is one masked access, which prefetches for itself.
            if get_upper_bound(transpose.across.extent) >= scope.lanes:
                transpose.prefetch(corner, tiles=2, shift=0, size=1)
            transpose.copy(corner, loop.counter)
