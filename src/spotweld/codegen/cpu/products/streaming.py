"""Packs a matrix whose rows lie along the lanes, a few rows at a time, while it is multiplied.

With few rows on the other side, fetching the matrix takes as long as multiplying by it, so the two
must overlap. A whole block cannot be prefetched, since rows that are a multiple of a page apart
share a few sets of the cache.
"""

from __future__ import annotations

from spotweld.codegen.cpu import vectors
from spotweld.codegen.cpu.products.prefetching import Prefetcher
from spotweld.codegen.cpu.vectors import LINE_BYTES
from spotweld.codegen.elements import from_memory, get_memory_type
from spotweld.codegen.llvm import Register
from spotweld.graph.dtypes import DType


class Streamer(Prefetcher):
    def __init__(
        self,
        dtype: DType,
        matrix: Register,
        stride: Register,
        lanes: Register,
        row_count: Register,
        tile_count: Register,
    ):
        """`stride` is in bytes, and `lanes` is the length of a row.

        `tile_count` register tiles each prefetch an equal fraction of the next K block, which has
        `row_count` rows.
        """
        self._dtype, self._matrix, self._stride, self._lanes = dtype, matrix, stride, lanes
        self._code, self._row_bytes = matrix.code, lanes * dtype.bytes
        self._lines = self._row_bytes.ceiling_divide(LINE_BYTES)
        self._share = (row_count * self._lines).ceiling_divide(tile_count.call_intrinsic("smax", 1))
        # The row that is being prefetched, and the next of its lines.
        self._row, self._line = (
            self._code.allocate_stack("ptr", 1),
            self._code.allocate_stack("i64", 1),
        )

    def pack(self, panels: Register, start: Register, rows: Register, width: int) -> None:
        """Converts `rows` rows into panels of `width` lanes, with zeros past their end."""
        code, element, size = (
            self._code,
            get_memory_type(self._dtype),
            self._dtype.computed_as.bytes,
        )
        main_loop_end = self._lanes & -width
        with code.emit_loop(0, rows) as row:
            source = code.compute_address(self._matrix, "i8", (start + row.counter) * self._stride)
            target = code.compute_address(panels, "i8", row.counter * (width * size))

            def copy(lane: Register, mask: Register | None) -> None:
                raw = vectors.load(
                    code.compute_address(source, element, lane), element, width, mask
                )
                address = code.compute_address(target, "i8", lane * (rows * size))
                code.store(address, from_memory(raw, self._dtype))

            with code.emit_loop(0, main_loop_end, width) as panel:
                copy(panel.counter, None)
            with code.emit_if(main_loop_end < self._lanes):
                remainder = (self._lanes - main_loop_end).convert("trunc", "i32")
                copy(main_loop_end, code.make_vector(range(width), "i32") < remainder)

    def set_prefetch_start(self, next_row: Register, depth: Register) -> None:
        """Starts prefetching at `next_row` or, past `depth`, at the next block of lanes."""
        offset = (next_row < depth).select(next_row * self._stride, self._row_bytes)
        self._code.store(self._row, self._code.compute_address(self._matrix, "i8", offset))
        self._code.store(self._line, self._code.make_constant(0))

    def begin_tile(self) -> Register:
        code = self._code
        position = [code.load(self._row, "ptr"), code.load(self._line, "i64")]
        with code.emit_loop(0, self._share, 1, position) as loop:
            row, line = loop.carried
            vectors.prefetch(code.compute_address(row, "i8", line * LINE_BYTES))
            is_last = (line + 1).eq(self._lines)
            row = code.compute_address(row, "i8", is_last.select(self._stride, 0))
            loop.carried = [row, is_last.select(0, line + 1)]
        code.store(self._row, loop.carried[0])
        code.store(self._line, loop.carried[1])
        return loop.carried[0]
