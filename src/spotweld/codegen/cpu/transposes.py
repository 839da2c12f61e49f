"""Transposes, in registers, an access that is contiguous across the lanes instead of along them.

Square tiles of it are copied to or from an array on the stack. That holds one vector for each
position along the contiguous axis, `across`, and the loop body uses it in place of the access.
"""

from __future__ import annotations

from spotweld.codegen.cpu import vectors
from spotweld.codegen.cpu.memory import HostScope
from spotweld.codegen.elements import get_memory_type
from spotweld.codegen.llvm import Register
from spotweld.index.algebra import get_stride
from spotweld.index.expr import Axis, get_upper_bound
from spotweld.kernel.terms import Term


class Transpose:
    def __init__(
        self,
        scope: HostScope,
        term: Term,
        across: Axis,
        side: int,
        is_written: bool,
        tiles: int = 1,
    ):
        """The array holds `tiles * side` vectors, each with as many lanes as the scope's."""
        self.term, self.across, self.is_written = term, across, is_written
        self._element, self._side, self._lanes = get_memory_type(term.dtype), side, scope.lanes
        self._start = scope.code.allocate_stack(self._element, tiles * side * scope.lanes)

    def emit_vector_address(self, index: Register, lane: Register | int = 0) -> Register:
        """Returns the address of `lane` in vector `index` of the array."""
        return index.code.compute_address(self._start, self._element, index * self._lanes + lane)

    def copy(self, corner: HostScope, first: Register, lane: Register | int = 0) -> None:
        """Copies the tile at `corner` to or from the array, starting at vector `first`."""
        code, extent, side = corner.code, self.across.extent, self._side
        columns, height = (
            self._emit_column_addresses(corner),
            corner.emit_scalar_index(extent - self.across),
        )
        rows = [
            self.emit_vector_address(first + row, lane)
            for row in range(int(min(side, get_upper_bound(extent))))
        ]
        if isinstance(extent, int) and extent % side == 0:
            return self._copy(columns, rows, None)
        if corner.mask or get_upper_bound(extent) < side:
            return self._copy(columns, rows, corner.emit_prefix_mask(height))
        with code.emit_if(height >= side):
            self._copy(columns, rows, None)
        with code.emit_if(height < side):
            self._copy(columns, rows, corner.emit_prefix_mask(height))

    def prefetch(self, corner: HostScope, tiles: int, shift: int, size: int) -> None:
        """Prefetches for the tile that is `tiles` further along the lanes.

        For each of its lanes, that is `size` bytes, from `shift` bytes past the start of the lane's
        data.
        """
        code = corner.code
        for lane in range(tiles * self._side, (tiles + 1) * self._side):
            start = code.compute_address(
                self._emit_column_address(corner, code.make_constant(lane)), "i8", shift
            )
            vectors.prefetch(start, size)

    def _emit_column_address(self, corner: HostScope, lane: Register) -> Register:
        """Returns the address at which the contiguous elements of `lane` start."""
        access = self.term.access
        assert corner.vector_axis is not None
        step = get_stride(access.offset, corner.vector_axis)
        assert step is not None
        start = corner.emit_pointer(access.buffer, access.offset)
        return corner.code.compute_address(
            start, self._element, lane * corner.emit_scalar_index(step)
        )

    def _emit_column_addresses(self, corner: HostScope) -> list[Register]:
        lanes = [corner.code.make_constant(lane) for lane in range(self._side)]
        if corner.mask and corner.vector_axis is not None:
            # Lanes past the end use the last real lane's address. Stores go in reverse order, so
            # the real lane's values are written last.
            last = corner.emit_scalar_index(corner.vector_axis.extent - 1 - corner.vector_axis)
            lanes = [lane.call_intrinsic("smin", last) for lane in lanes]
        return [self._emit_column_address(corner, lane) for lane in lanes]

    def _copy(self, columns: list[Register], rows: list[Register], mask: Register | None) -> None:
        code, element, side = self._start.code, self._element, self._side
        if self.is_written:
            values = [code.load(row, element, side) for row in rows]
            values += [Register(code, "undef", element, side)] * (side - len(rows))
            for column, value in reversed(
                list(zip(columns, vectors.transpose(values), strict=True))
            ):
                vectors.store(column, value, mask)
        else:
            loaded = [vectors.load(column, element, side, mask) for column in columns]
            for row, value in zip(rows, vectors.transpose(loaded), strict=False):
                code.store(row, value)
