"""Runs a pointwise region in tiles that are one vector wide and several rows high.

Index arithmetic that depends only on the column is then done once for each tile, and an access that
is contiguous down the columns can be transposed in registers.
"""

from __future__ import annotations

from collections.abc import Sequence

from spotweld.codegen.cpu.memory import HostScope
from spotweld.codegen.cpu.schedule import Schedule
from spotweld.codegen.cpu.transposes import Transpose
from spotweld.codegen.cpu.vectors import LINE_BYTES, prefetch
from spotweld.codegen.llvm import Register
from spotweld.index.algebra import get_stride
from spotweld.index.expr import Index
from spotweld.kernel.regions import estimate_trip_count
from spotweld.kernel.terms import Load


class RowTile:
    def __init__(self, scope: HostScope, schedule: Schedule, top: Register):
        """`scope` is outside both of the tile's loops, and `top` is the tile's first row."""
        self._outside, self._schedule, self._top = scope, schedule, top
        (self._sweep,), region = schedule.region.sweeps, schedule.region
        self._across, self._along = region.outer[-2:]
        self._height = (scope.emit_scalar_index(self._across.extent) - top).call_intrinsic(
            "smin", schedule.tile_rows
        )
        # Prefetches go further along a long row, but down to the next tile if rows are short.
        self._has_short_rows = (
            estimate_trip_count((self._along,)) <= schedule.tuning.max_tiled_row_length
        )
        self._written = {write.target for write in region.writes}
        # The accesses that run along the rows. A transposing tile touches more rows at once than
        # the hardware's prefetcher can follow, so these are prefetched explicitly.
        self._streams = [
            term
            for term in (region.collect_terms() if schedule.transposed else ())
            if isinstance(term.op, Load) and not term.operands and term.axes >= {*region.outer[-2:]}
            if get_stride(term.op.offset, self._along) == 1
        ]

    def emit(self, vector: HostScope) -> None:
        """Emits one tile. The scope `vector` binds the tile's columns, but not its row."""
        transposes = [
            Transpose(vector, term, self._across, self._schedule.width, term in self._written)
            for term in self._schedule.transposed
        ]
        self._copy(vector, [transpose for transpose in transposes if not transpose.is_written])
        vector.prepare_loop(self._sweep.needs, self._sweep.writes)
        with vector.code.emit_loop(0, self._height) as loop:
            row = vector.enter(self._across, self._top + loop.counter)
            row.transposed = {
                transpose.term: transpose.emit_vector_address(loop.counter)
                for transpose in transposes
            }
            row.write_all(self._sweep.writes)
            self._prefetch_row(row)
        self._copy(vector, [transpose for transpose in transposes if transpose.is_written])

    def _copy(self, vector: HostScope, transposes: Sequence[Transpose]) -> None:
        code, side = vector.code, self._schedule.width
        for transpose in transposes:
            with code.emit_loop(0, vector.lanes, side) as loop:
                left = vector.positions[self._along] + loop.counter
                corner = self._outside.enter(self._along, left, side, vector.mask)
                corner = corner.enter(self._across, self._top)
                if self._has_short_rows:
                    transpose.prefetch(corner, tiles=0, shift=2 * LINE_BYTES, size=1)
                else:
                    transpose.prefetch(corner, tiles=4, shift=0, size=2 * LINE_BYTES)
                transpose.copy(corner, code.make_constant(0), loop.counter)

    def _prefetch_row(self, row: HostScope) -> None:
        for term in self._streams:
            access, row_stride = term.access, get_stride(term.access.offset, self._across)
            distance: Index = 4 * LINE_BYTES // term.dtype.bytes
            if self._has_short_rows and row_stride is not None:
                distance = self._schedule.tile_rows * row_stride
            start = row.emit_pointer(access.buffer, access.offset + distance)
            prefetch(start, row.lanes * term.dtype.bytes)
