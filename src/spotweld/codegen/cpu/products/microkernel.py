"""The register tiles, in which two matrices are multiplied.

One operand is packed into panels, and its rows run along the lanes of vectors. The other has
contiguous rows, whose elements are broadcast.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from spotweld.codegen.cpu.products.prefetching import Prefetcher
from spotweld.codegen.cpu.vectors import hide_address, load, prefetch
from spotweld.codegen.llvm import Register, get_bit_width
from spotweld.graph.dtypes import DType, int8, int16

# The rows of the broadcast operand in a tile. Their addresses each need a general register.
TILE_ROWS = 6
# A tile that is one vector wider has this many rows, so that it fits in the same registers.
_WIDE_TILE_ROWS = 4
# The number of rows that stay in L1 while they are multiplied by all panels.
STRIP = math.lcm(TILE_ROWS, _WIDE_TILE_ROWS)
# A saved weight has panels of one cache line of floats, in groups as wide as the widest tile.
STORED_LANES, STORED_GROUP = 16, 64
# Steps along the summed axis in one iteration of a tile's loop.
_UNROLL = 4
# With fewer independent sums than this, each multiply-add would wait for the one before it.
_MIN_SUMS = 6


class TileShape(NamedTuple):
    element: str  # Of the sums.
    width: int  # Lanes in one register.
    vectors: int  # Registers across a whole tile.
    # Whether each lane is two floats, for an even k and the next. Half as many lanes then fill a
    # register, so fewer are wasted.
    is_paired: bool = False
    # The dtype of operands packed several to a 32-bit word, for adjacent k. Bytes in the panels are
    # unsigned, with a bias of 128.
    narrow: DType | None = None
    # The dtype of a matrix that is passed instead of the panels, and packed one K block at a time.
    streamed: DType | None = None
    # Whether the panels are laid out as a saved weight's, in whole groups.
    is_stored: bool = False
    # Whether the panels are finite, so that a term may be left out where the source is zero.
    may_skip_zeros: bool = False

    def to_paired(self) -> TileShape:
        return self._replace(width=self.width // 2, is_paired=True)

    @property
    def word(self) -> str:
        """The LLVM type of an operand's data for one lane and one step."""
        return "double" if self.is_paired else "i32" if self.narrow else self.element

    @property
    def terms(self) -> int:
        """How many terms of the sum a word holds."""
        return 4 // self.narrow.bytes if self.narrow else 1 + self.is_paired

    @property
    def lanes(self) -> int:
        """The lane count of a full tile."""
        return self.width * self.vectors

    @property
    def panel_lanes(self) -> int:
        return STORED_LANES if self.is_stored else self.lanes

    @property
    def bytes(self) -> int:
        """The size of `word` in bytes."""
        return get_bit_width(self.word) // 8

    @property
    def prefetch_period(self) -> int:
        """The steps from one prefetch to the next, in which a tile reads at most a cache line."""
        return 8 // self.bytes


class Arguments(NamedTuple):
    """Sets `result[row][lane]` to the sum over k of `panels[lane, k] * source[row, k]`.

    The result is padded to full strips of full vectors, and the panels to full vectors.
    """

    result: Register
    panels: Register
    source: Register
    prefetch_start: Register  # Memory that the next call will read, and that this one prefetches.
    # Space for the panels of one K block if they are streamed, or for a second result if zeros may
    # be skipped.
    scratch: Register
    # Pairs of an address and a row stride: matrices like the result, which the epilogue will touch.
    # Each tile prefetches its own part of them.
    epilogue: Register
    result_stride: Register
    panel_stride: Register  # From one panel to the next.
    panel_step: Register  # From one k to the next within a panel.
    row_stride: Register
    lanes: Register
    rows: Register
    depth: Register
    # The sizes of a cache block, whose panels stay in cache.
    block_lanes: Register
    block_rows: Register
    block_depth: Register
    prefetch_bytes: Register
    epilogue_count: Register


def count_tiles(shape: TileShape, arguments: Arguments) -> Register:
    vectors, max_vectors = arguments.lanes.ceiling_divide(shape.width), shape.vectors
    is_wide = (vectors > max_vectors) & vectors.emit_binary("urem", max_vectors).eq(1)
    usual = (vectors - is_wide.select(max_vectors + 1, vectors.make_constant(0))).ceiling_divide(
        max_vectors
    )
    wide = is_wide.select(arguments.rows.ceiling_divide(_WIDE_TILE_ROWS), 0)
    return usual * arguments.rows.ceiling_divide(TILE_ROWS) + wide


class Tiles:
    """Emits the register tiles of one K block."""

    def __init__(
        self, shape: TileShape, arguments: Arguments, start: Register, prefetcher: Prefetcher
    ):
        """`arguments.panels` points to the panels' data for k = `start`."""
        self._shape, self._arguments, self._code = shape, arguments, start.code
        self._start, self._prefetcher = start, prefetcher
        self._depth = (arguments.depth - start).call_intrinsic("smin", arguments.block_depth)
        self._source = self._add_byte_offset(arguments.source, start * shape.bytes)

    @staticmethod
    def count_prefetch_advances(shape: TileShape, arguments: Arguments) -> Register:
        """Returns how many times a call with `arguments` advances its prefetcher."""
        return (count_tiles(shape, arguments) * arguments.depth).emit_binary(
            "udiv", shape.prefetch_period
        )

    def _emit_row_addresses(self, top: Register, height: int) -> list[Register]:
        """Returns the addresses of `height` rows from `top`, clamped to the last row."""
        rows = [
            (top + row).call_intrinsic("smin", self._arguments.rows - 1) for row in range(height)
        ]
        return [
            self._add_byte_offset(self._source, row * self._arguments.row_stride) for row in rows
        ]

    def _emit_panel_address(self, lane: Register) -> Register:
        panel_index = lane.emit_binary("udiv", self._shape.panel_lanes)
        return self._add_byte_offset(
            self._arguments.panels, panel_index * self._arguments.panel_stride
        )

    def _add_byte_offset(self, base: Register, offset: Register | int) -> Register:
        return self._code.compute_address(base, "i8", offset)

    def emit_column(self, lane: Register) -> None:
        """Covers all the rows with tiles whose heights differ by at most one."""
        code, rows = self._code, self._arguments.rows
        with code.emit_loop(0, rows, None) as top:
            remaining = rows - top.counter
            tile_height = remaining.ceiling_divide(remaining.ceiling_divide(TILE_ROWS))
            top.step = tile_height
            for height in range(1, TILE_ROWS + 1):
                with code.emit_if(tile_height.eq(height)):
                    self._emit(lane, self._shape.vectors, top.counter, height)

    def emit_strip(self, strip: Register, first: Register, stop: Register) -> None:
        """Covers the lanes with whole tiles and a last, narrower one.

        A tile of one vector is bound by its loads, so a lone last vector joins the tile before it.
        """
        code, width, max_vectors = self._code, self._shape.width, self._shape.vectors
        bottom = (strip + STRIP).call_intrinsic("smin", self._arguments.rows)
        with code.emit_loop(first, stop, None) as loop:
            remaining = (stop - loop.counter).ceiling_divide(width)
            vector_count = remaining.eq(max_vectors + 1).select(
                remaining, remaining.call_intrinsic("smin", max_vectors)
            )
            loop.step = vector_count * width
            for vectors in range(1, max_vectors + 2):
                height = TILE_ROWS if vectors <= max_vectors else _WIDE_TILE_ROWS
                with (
                    code.emit_if(vector_count.eq(vectors)),
                    code.emit_loop(strip, bottom, height) as top,
                ):
                    self._emit(loop.counter, vectors, top.counter, height)

    def _emit(self, lane: Register, vectors: int, top: Register, height: int) -> None:
        code, shape, arguments = self._code, self._shape, self._arguments
        panel, rows = self._emit_panel_address(lane), self._emit_row_addresses(top, height)
        self._prefetch_epilogue(lane, vectors, top, height)
        count = vectors * height
        copies = math.ceil(_MIN_SUMS / count)
        sums = [code.make_constant(0, shape.element, shape.width << shape.is_paired)] * (
            count * copies
        )
        if shape.narrow is int8:
            sums[:count] = [
                correction
                for correction in map(self._emit_bias_correction, rows)
                for _ in range(vectors)
            ]
        main_loop_end = self._depth & -_UNROLL
        with code.emit_loop(
            0, main_loop_end, _UNROLL, [panel, self._prefetcher.begin_tile(), *sums]
        ) as loop:
            panel, prefetch_address, *sums = loop.carried
            for step in range(_UNROLL):
                sum_slice = slice(step % copies * count, (step % copies + 1) * count)
                sums[sum_slice] = self._step(panel, rows, loop.counter + step, sums[sum_slice])
                panel = hide_address(self._add_byte_offset(panel, arguments.panel_step))
                prefetch_address = (
                    prefetch_address
                    if step % shape.prefetch_period
                    else self._prefetcher.advance(prefetch_address)
                )
            loop.carried = [panel, prefetch_address, *sums]
        panel, prefetch_address, *sums = loop.carried
        self._prefetcher.end_tile(prefetch_address)
        sums = [sum(sums[index + count :: count], sums[index]) for index in range(count)]
        with code.emit_loop(main_loop_end, self._depth, 1, [panel, *sums]) as loop:
            panel, *sums = loop.carried
            sums = self._step(panel, rows, loop.counter, sums)
            loop.carried = [self._add_byte_offset(panel, arguments.panel_step), *sums]
        self._store(lane, top, vectors, loop.carried[1:])

    def _emit_bias_correction(self, row: Register) -> Register:
        """Returns the initial sum for `row` that cancels the bias of 128 in the panels' bytes."""
        code, width = self._code, self._shape.width
        added = code.make_constant(0x80808080, "i32", width)
        with code.emit_loop(0, self._depth, width, [added.make_constant(0)]) as loop:
            remaining = (self._depth - loop.counter).convert("trunc", "i32")
            mask = code.make_vector(range(width), "i32") < remaining
            words = load(code.compute_address(row, "i32", loop.counter), "i32", width, mask)
            loop.carried = [_multiply_add(self._shape, added, words, loop.carried[0])]
        total = code.call(f"llvm.vector.reduce.add.v{width}i32", loop.carried, "i32")
        return (total.make_constant(0) - total).splat(width)

    def _prefetch_epilogue(self, lane: Register, vectors: int, top: Register, height: int) -> None:
        code, shape, arguments = self._code, self._shape, self._arguments
        size = get_bit_width(shape.element) // 8
        with code.emit_loop(0, arguments.epilogue_count) as loop:
            pair = code.compute_address(arguments.epilogue, "i64", 2 * loop.counter)
            start, stride = (
                code.load(pair, "ptr"),
                code.load(code.compute_address(pair, "i64", 1), "i64"),
            )
            row = self._add_byte_offset(start, top * stride + lane * size)
            for _ in range(height):
                prefetch(row, vectors * shape.width * size)
                row = self._add_byte_offset(row, stride)

    def _step(
        self, panel: Register, rows: list[Register], k: Register, sums: list[Register]
    ) -> list[Register]:
        code, (element, width, *_), word = self._code, self._shape, self._shape.word
        packed = []
        for lane in range(0, len(sums) // len(rows) * width, width):
            panel_index, panel_lane = divmod(lane, self._shape.panel_lanes)
            address = code.compute_address(
                self._add_byte_offset(panel, self._arguments.panel_stride * panel_index),
                word,
                panel_lane,
            )
            packed.append(code.load(address, element, sums[0].lanes))
        offset, remaining, next_sums = k * self._shape.bytes, iter(sums), []
        for row in rows:
            factor = code.load(self._add_byte_offset(row, offset), word, alignment=1).splat(width)
            factor = _as_lanes_of(factor, element)
            next_sums += [
                _multiply_add(self._shape, vector, factor, next(remaining)) for vector in packed
            ]
        return next_sums

    def _store(self, lane: Register, top: Register, vectors: int, sums: list[Register]) -> None:
        code, (element, width, _, is_paired, *_) = self._code, self._shape
        sums = list(map(_add_halves, sums)) if is_paired else sums
        addresses, row = (
            [],
            self._add_byte_offset(self._arguments.result, top * self._arguments.result_stride),
        )
        row = code.compute_address(row, element, lane)
        for _ in range(len(sums) // vectors):
            addresses += [
                code.compute_address(row, element, index * width) for index in range(vectors)
            ]
            row = self._add_byte_offset(row, self._arguments.result_stride)
        with code.emit_if(self._start.eq(0)):
            for address, value in zip(addresses, sums, strict=True):
                code.store(address, value)
        with code.emit_if(self._start.ne(0)):
            for address, value in zip(addresses, sums, strict=True):
                code.store(address, value + code.load(address, element, width))


def _multiply_add(
    shape: TileShape, packed: Register, factor: Register, addend: Register
) -> Register:
    if shape.narrow is None:
        return packed.call_intrinsic("fma", factor, addend)
    if shape.narrow is not int16:
        return emit_dot_instruction(addend, packed, factor)
    left, right = (
        _as_lanes_of(operand, "i16").convert("sext", "i32") for operand in (packed, factor)
    )
    terms = left * right
    even, odd = (terms.shuffle(range(first, terms.lanes, 2)) for first in (0, 1))
    return addend + (even + odd)


def emit_dot_instruction(addend: Register, *words: Register) -> Register:
    """Adds the products of two bfloat16 pairs, or of four unsigned and four signed bytes."""
    name = "avx512bf16.dpbf16ps" if addend.is_float else "avx512.vpdpbusd"
    operands = [_as_lanes_of(word, "bfloat") if addend.is_float else word for word in words]
    name = f"llvm.x86.{name}.{32 * addend.lanes}"
    return addend.code.call(name, [addend, *operands], addend.element, addend.lanes)


def _as_lanes_of(value: Register, element: str) -> Register:
    lanes = value.lanes * get_bit_width(value.element) // get_bit_width(element)
    return value.code.assign(f"bitcast {value} to <{lanes} x {element}>", element, lanes)


def _add_halves(pairs: Register) -> Register:
    """Adds the two floats of each of `pairs`, using shifts.

    LLVM turns shuffles into a horizontal add, whose encoding confines every sum to 16 registers.
    """
    words = _as_lanes_of(pairs, "i64")
    low, high = (half.convert("trunc", "i32") for half in (words, words.emit_binary("lshr", 32)))
    return low.convert("bitcast", "float") + high.convert("bitcast", "float")
