"""Skips the terms in which the source is zero, as more than half of them are after a ReLU.

Against finite panels such a term adds nothing. The others are added in the order in which dense
tiles add them, so a result does not depend on which kind of tile ran.
"""

from __future__ import annotations

import functools
import operator

from spotweld.codegen.cpu.products.microkernel import (
    STORED_GROUP,
    TILE_ROWS,
    Arguments,
    Tiles,
    TileShape,
)
from spotweld.codegen.llvm import Register

# The number of k per bit mask. Their panels stay in L1 while all rows are multiplied.
SPAN = 64
# A tile has the minimum row count that gives this many independent sums, since it computes every k
# at which any of its rows is nonzero.
_SUMS = 8
_SAMPLES = 8
# Above this density, dense tiles are as fast. A tile of one row is bound by its loads, and so needs
# more zeros.
_MAX_DENSITY, _MAX_SINGLE_ROW_DENSITY = 0.78, 0.62


def is_sparse(shape: TileShape, arguments: Arguments) -> Register:
    """Returns whether a sample of `arguments.source` is sparse enough for sparse tiles.

    It is false below TILE_ROWS rows, where a dense tile may split its sums, and so add in another
    order.
    """
    code, max_density = (
        arguments.source.code,
        _MAX_DENSITY if _get_tile_height(shape) > 1 else _MAX_SINGLE_ROW_DENSITY,
    )
    max_terms, false = int(max_density * _SAMPLES * SPAN), code.make_constant(0, "i1")
    return code.emit_if_value(
        arguments.rows >= TILE_ROWS,
        lambda: _sample(arguments, _get_tile_height(shape)) < max_terms,
        false,
    )


def _sample(arguments: Arguments, height: int) -> Register:
    """Counts the k that tiles of `height` rows compute in a few spans on the source's diagonal."""
    code, sides = arguments.source.code, (arguments.rows - (height - 1), arguments.depth)
    with code.emit_loop(1, 2 * _SAMPLES, 2, [code.make_constant(0)]) as loop:
        top, k = ((side * loop.counter).emit_binary("udiv", 2 * _SAMPLES) for side in sides)
        offsets = ((top + row) * arguments.row_stride for row in range(height))
        rows = [code.compute_address(arguments.source, "i8", offset) for offset in offsets]
        loop.carried = [
            loop.carried[0] + _emit_nonzero_mask(rows, k & -SPAN).call_intrinsic("ctpop")
        ]
    return loop.carried[0]


def _get_tile_height(shape: TileShape) -> int:
    return max(_SUMS * shape.width // STORED_GROUP, 1)


def _emit_nonzero_mask(rows: list[Register], k: Register) -> Register:
    """Returns a bit mask of the SPAN terms from `k` in which any of `rows` is not +0 or -0."""
    code = k.code
    spans = (
        code.load(code.compute_address(row, "i32", k), "i32", SPAN, alignment=1) for row in rows
    )
    flags = (functools.reduce(operator.or_, spans) & 0x7FFFFFFF).ne(0)
    return code.assign(f"bitcast {flags} to i64", "i64")


class SparseTiles(Tiles):
    """Tiles that are one panel group wide, and keep their partial sums in scratch between spans."""

    @staticmethod
    def count_prefetch_advances(shape: TileShape, arguments: Arguments) -> Register:
        return (arguments.lanes * arguments.depth).emit_binary("udiv", shape.lanes)

    def emit_column(self, lane: Register) -> None:
        with self._code.emit_loop(0, self._depth, SPAN) as span:
            self._emit_span(lane, span.counter)

    def _emit_span(self, lane: Register, k: Register) -> None:
        code, arguments, height = self._code, self._arguments, _get_tile_height(self._shape)
        panel = self._add_byte_offset(self._emit_panel_address(lane), k * arguments.panel_step)
        share = code.make_constant(SPAN).ceiling_divide(arguments.rows.ceiling_divide(height))
        rows = self._emit_row_addresses(code.make_constant(0), height)
        carried = [code.make_constant(SPAN), _emit_nonzero_mask(rows, k), *rows]
        with code.emit_loop(0, arguments.rows, height, carried) as loop:
            top, (unfetched, mask, *rows) = loop.counter, loop.carried
            count, next_rows = (
                unfetched.call_intrinsic("smin", share),
                self._emit_row_addresses(top + height, height),
            )
            # The next mask is computed early, so a tile can start once the last one's end is known.
            loop.carried = [unfetched - count, _emit_nonzero_mask(next_rows, k), *next_rows]
            self._prefetcher.advance_by(count)
            with code.emit_if(k.eq(0)):
                self._prefetch_epilogue(lane, self._shape.vectors, top, height)
            addresses, rows = (
                self._emit_partial_sum_addresses(top),
                [code.compute_address(row, "i32", k) for row in rows],
            )
            sums = self._add_terms(panel, rows, mask, self._resume(addresses, k))
            with code.emit_if(k + SPAN >= self._depth):
                self._store(lane, top, self._shape.vectors, sums)
            with code.emit_if(k + SPAN < self._depth):
                for address, value in zip(addresses, sums, strict=True):
                    code.store(address, value)

    def _emit_partial_sum_addresses(self, top: Register) -> list[Register]:
        code, shape = self._code, self._shape
        first = code.compute_address(self._arguments.scratch, shape.element, top * shape.lanes)
        lanes = range(0, _get_tile_height(shape) * shape.lanes, shape.width)
        return [code.compute_address(first, shape.element, lane) for lane in lanes]

    def _resume(self, addresses: list[Register], k: Register) -> list[Register]:
        """Returns the partial sums at `addresses` from the previous span, or zeros if `k` is 0."""
        code, (element, width, *_) = self._code, self._shape
        zeros = [code.make_constant(0, element, width)] * len(addresses)
        return code.emit_if_else(
            k > 0,
            lambda: [code.load(address, element, width) for address in addresses],
            lambda: zeros,
        )

    def _add_terms(
        self, panel: Register, rows: list[Register], mask: Register, sums: list[Register]
    ) -> list[Register]:
        code = self._code
        with code.emit_loop(0, mask.call_intrinsic("ctpop"), 1, [mask, *sums]) as loop:
            mask, *sums = loop.carried
            k = code.call("llvm.cttz.i64", [mask, code.make_constant(1, "i1")], "i64")
            sums = self._step(
                self._add_byte_offset(panel, k * self._arguments.panel_step), rows, k, sums
            )
            loop.carried = [mask & (mask - 1), *sums]
        return loop.carried[1:]
