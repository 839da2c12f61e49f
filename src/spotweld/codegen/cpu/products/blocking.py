"""Chooses which operand of a region's matmuls is vectorized, and the block sizes."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from spotweld.codegen.cpu.products.cuts import (
    Sizes,
    balance_block_sizes,
    count_padded_positions,
    create_block,
    cut,
    cut_into_tiles,
    estimate_block_count,
    estimate_position_count,
)
from spotweld.codegen.cpu.products.microkernel import STORED_GROUP, TILE_ROWS, TileShape
from spotweld.codegen.cpu.products.steps import Block
from spotweld.codegen.cpu.products.stored import (
    GROUP_PANELS,
    find_prepacked_weights,
    strip_widening_cast,
)
from spotweld.codegen.cpu.products.windows import find_window
from spotweld.codegen.cpu.schedule import estimate_term_cost
from spotweld.codegen.cpu.tuning import Tuning
from spotweld.codegen.cpu.vectors import LINE_BYTES
from spotweld.codegen.elements import get_register_type
from spotweld.graph.dtypes import DType, float32, int8, int16
from spotweld.index.algebra import divide_exactly, get_stride
from spotweld.index.expr import Axis, Index, get_lower_bound, get_upper_bound, hint
from spotweld.kernel.loops import MemoryOrder
from spotweld.kernel.regions import (
    Region,
    estimate_trip_count,
    get_same_sweep_operands,
    get_trip_count,
)
from spotweld.kernel.terms import Fold, Load, Term, walk

# The first symbol id for blocks, above those of sizes.
_FIRST_SYMBOL = 1 << 20
_ROW_FOLD_CYCLES = 60
# With fewer blocks, even two threads would often wait for each other.
_MIN_BLOCKS = 8
# A copy is memory-bound, so vectors wider than this make it no faster.
_COPIED_BYTES = 32
# The bfloat16 dot instruction flushes subnormals. Eager uses it above this many multiplications.
_MAX_UNFLUSHED_MULTIPLICATIONS = 16**3


class Method(enum.Enum):
    TILES = "register tiles"
    DOTS = "dot products"
    WINOGRAD = "Winograd tiles"


class Form(NamedTuple):
    """`held` is the index, 0 or 1, of the operand that stays in cache while the other streams.

    In register tiles it is packed into panels. In dot products it is the few rows.
    """

    method: Method
    held: int


class Blocking:
    def __init__(self, region: Region, tuning: Tuning, form: Form | None = None):
        """If `form` is None, the cheapest form is chosen."""
        self._region, self._tuning, self._products = region, tuning, region.products
        # The outer axes that only the first operands have, only the second, and both.
        left, right = (
            [axis for axis in region.outer if not self._has_operand_axis(1 - side, axis)]
            for side in (0, 1)
        )
        self._sides = left, [axis for axis in right if axis not in left]
        self.batch = [axis for axis in region.outer if axis not in left + right]
        self._accesses = [term for term in region.collect_terms() if isinstance(term.op, Load)]
        self._targets = [write.target for write in region.writes]
        candidates = ((product, find_window(product, left)) for product in self._products)
        self.windows = {product: window for product, window in candidates if window}
        if len({window.pixels for window in self.windows.values()}) != 1:
            self.windows = {}
        self.stored = find_prepacked_weights(self._products, self.get_operand_axes, self._sides[1])
        self.form = form or self._choose_form()
        is_copied = self.form == Form(Method.TILES, 1) and not self.stored
        self.is_streamed = is_copied and self._is_streaming_applicable()

    def _has_operand_axis(self, side: int, axis: Axis) -> bool:
        return any(axis in product.operands[side].axes for product in self._products)

    def get_tile_shape(self, dtype: DType) -> TileShape:
        width = self._tuning.vector_bits // (8 * dtype.bytes)
        return TileShape(get_register_type(dtype), width, self._tuning.vector_registers // 8)

    def get_narrow_dtype(self, product: Term) -> DType | None:
        """Returns the narrow dtype of `product` that tiles read several k per lane, if any."""
        fold, available = product.fold, self._tuning.dot_dtypes
        if not product.dtype.is_float:
            return int8 if int8 in available else int16
        is_even = divide_exactly(get_trip_count(tuple(fold.over)), 2) is not None
        min_multiplications = math.prod(
            max(get_lower_bound(axis.extent), 1) for axis in product.axes | fold.over
        )
        is_large = min_multiplications > _MAX_UNFLUSHED_MULTIPLICATIONS
        return fold.narrow if fold.narrow in available and is_even and is_large else None

    def is_widened(self, product: Term) -> bool:
        """Returns whether the weight of `product` is a 16-bit float that must be widened first."""
        weight = product.operands[1]
        return strip_widening_cast(weight) is not weight and not self.get_narrow_dtype(product)

    def get_operand_axes(self, product: Term, side: int) -> tuple[Axis, ...]:
        """Returns the result axes of `product` that only operand `side` has."""
        operand_axes = product.axes & product.operands[side].axes
        return tuple(
            axis for axis in self._region.axes if axis in operand_axes and axis not in self.batch
        )

    def split_result_axes(
        self, product: Term, first: int
    ) -> tuple[tuple[Axis, ...], tuple[Axis, ...]]:
        """Returns the result axes of operand `first`, and those of the other operand."""
        return self.get_operand_axes(product, first), self.get_operand_axes(product, 1 - first)

    def get_reduction_axes(self, product: Term) -> tuple[Axis, ...]:
        if product in self.stored:
            return self.stored[product].depth
        summed = [axis for axis in self._region.axes if axis in product.fold.over]
        return MemoryOrder(walk(product.operands, below=get_same_sweep_operands)).sort(summed)

    def should_transpose_result(
        self, product: Term, fast: Sequence[Axis], slow: Sequence[Axis]
    ) -> bool:
        """Returns whether accesses with the result's axes are contiguous in `slow`, not `fast`."""
        accesses = [
            [
                term
                for term in terms
                if not (term.axes.isdisjoint(fast) or term.axes.isdisjoint(slow))
            ]
            for terms in (self._accesses, self._targets)
        ]
        if not (fast and slow):
            return bool(slow)
        return MemoryOrder(*accesses).sort((slow[-1], fast[-1]))[-1] in slow

    def is_cheaper_along(
        self, operand: Term, first_axes: Sequence[Axis], second_axes: Sequence[Axis]
    ) -> bool:
        """Returns whether the loads of `operand` cost no more to vectorize along `first_axes[-1]`
        than along `second_axes[-1]`."""
        if not (first_axes and second_axes):
            return bool(first_axes)
        width = self.get_tile_shape(operand.dtype).width

        def estimate_cost(axis: Axis) -> float:
            terms = (
                term
                for term in walk((operand,), below=get_same_sweep_operands)
                if isinstance(term.op, Load)
            )
            vector_cost = 2 + sum(
                estimate_term_cost(term, axis, width, self._tuning)
                for term in terms
                if axis in term.axes
            )
            length = max(estimate_trip_count((axis,)), 1)
            return vector_cost * math.ceil(length / width) / length

        return estimate_cost(first_axes[-1]) <= estimate_cost(second_axes[-1])

    def has_pairs(self, product: Term, depth: Index) -> bool:
        """Returns whether `product` can sum two k per lane, and `depth` is long enough to gain."""
        is_even = product.dtype is float32 and isinstance(depth, int) and depth % 2 == 0
        return is_even and hint(depth) >= 16 * self.get_tile_shape(product.dtype).width

    def _choose_form(self) -> Form:
        if self.windows:
            return Form(Method.WINOGRAD, 1)
        if self.stored:
            return Form(Method.TILES, 1)
        forms = [Form(Method.TILES, held) for held in (1, 0)]
        for held in (0, 1):
            rows = max(
                get_upper_bound(get_trip_count(self.get_operand_axes(product, held)))
                for product in self._products
            )
            is_applicable = all(self._can_use_dots(product, held) for product in self._products)
            if is_applicable and rows <= self._tuning.max_dot_rows:
                forms.append(Form(Method.DOTS, held))
        return min(forms, key=self._estimate_form_cost)

    def _is_streaming_applicable(self) -> bool:
        """Returns whether each matmul has few rows, and an in-memory second operand that is
        contiguous along the lanes and has a large row stride."""
        tuning = self._tuning
        for product in self._products:
            (lanes, rows), depth = (
                self.split_result_axes(product, 1),
                self.get_reduction_axes(product),
            )
            load = strip_widening_cast(product.operands[1])
            is_plain = isinstance(load.op, Load) and not (load.operands or load.op.margins)
            if not (is_plain and len(lanes) == len(depth) == 1) or self.get_narrow_dtype(product):
                return False
            along, down = (get_stride(load.access.offset, axis) for axis in (*lanes, *depth))
            is_far = down is not None and hint(down) > tuning.max_unpacked_stride
            has_long_reduction = estimate_position_count(depth) >= tuning.streamed_k_block
            has_few_rows = estimate_position_count(rows) <= tuning.max_streaming_rows
            is_chained = not product.axes <= set(self._region.outer)
            if not (along == 1 and is_far and has_long_reduction and has_few_rows) or is_chained:
                return False
        return True

    @property
    def rows(self) -> Index:
        """The row count of the first operands, per batch element."""
        return get_trip_count(self._sides[0])

    def _can_use_dots(self, product: Term, held: int) -> bool:
        is_last = set(self.get_operand_axes(product, 1 - held)) <= set(self._region.outer)
        return is_last and product.dtype.is_float and bool(product.fold.over)

    def choose_few_rows_form(self) -> Form | None:
        """Returns the dot-product form if the row count is dynamic and may be small (decoding)."""
        rows = self.rows
        if self.form.method is not Method.TILES or isinstance(rows, int) or self.stored:
            return None
        for product in self._products:
            depth, columns = self.get_reduction_axes(product), self.get_operand_axes(product, 1)
            is_contiguous = self.is_cheaper_along(product.operands[1], depth, columns)
            is_counted = set(self.get_operand_axes(product, 0)) <= set(self._sides[0])
            if not (self._can_use_dots(product, 0) and is_contiguous and is_counted):
                return None
        return Form(Method.DOTS, 0) if get_lower_bound(rows) <= self._tuning.max_dot_rows else None

    def _estimate_form_cost(self, form: Form) -> float:
        """Estimates the cycles of `form` per batch element."""
        if form.method is Method.DOTS:
            return sum(self._estimate_dots_cost(product, form.held) for product in self._products)
        sizes = self._choose_tile_blocks(self._sides[form.held], self._sides[1 - form.held])
        cost = sum(
            self._estimate_tiles_cost(product, form.held, sizes[0] | sizes[1])
            for product in self._products
        )
        # With the lanes along a row, each of its reductions waits for them to be combined.
        folds = sum(len(sweep.folds) for sweep in self._region.sweeps) - len(self._products)
        is_along_rows = not self._sides[form.held]
        return (
            cost
            + is_along_rows
            * folds
            * estimate_position_count(self._sides[1 - form.held])
            * _ROW_FOLD_CYCLES
        )

    def _estimate_dots_cost(self, product: Term, held: int) -> float:
        rows, columns = self.split_result_axes(product, held)
        depth, width = self.get_reduction_axes(product), self.get_tile_shape(product.dtype).width
        count = estimate_position_count(rows)
        vectors = estimate_position_count(depth[:-1]) * math.ceil(
            estimate_position_count(depth[-1:]) / width
        )
        is_gathered = not self.is_cheaper_along(product.operands[1 - held], depth, columns)
        vector_cost = 0.6 * count + 0.4 + is_gathered * self._tuning.gather_cost * width
        return estimate_position_count(columns) * (
            vectors * vector_cost + count * self._tuning.horizontal_fold_cost / 2
        )

    def _estimate_tiles_cost(self, product: Term, held: int, sizes: Sizes) -> float:
        lanes, rows = self.split_result_axes(product, held)
        packed, broadcast = product.operands[held], product.operands[1 - held]
        depth, width = self.get_reduction_axes(product), self.get_tile_shape(product.dtype).width
        is_transposed = not self.is_cheaper_along(packed, lanes, depth)
        is_paired = is_transposed and self.has_pairs(product, get_trip_count(depth))
        vectors = max(count_padded_positions(lanes, sizes, width >> is_paired) / width, 1.6)
        cost = (
            vectors
            * count_padded_positions(rows, sizes, TILE_ROWS)
            * estimate_position_count(depth)
            / 2
        )
        copy = transposition = 3 / min(width, _COPIED_BYTES // product.dtype.bytes)
        # An operand that is computed into scratch is written in the required layout at no cost.
        if not has_fold(packed):
            repeats = 2 if estimate_block_count(lanes, sizes) == 1 and len(self.batch) == 0 else 1
            cost += (
                estimate_position_count(lanes + depth)
                * repeats
                * (copy + is_transposed * transposition)
            )
        # Blocks of rows are short, so copying along them fetches parts of cache lines.
        is_fragmented = not self.is_cheaper_along(broadcast, depth, rows)
        read = strip_widening_cast(broadcast) if self.get_narrow_dtype(product) else broadcast
        is_in_place = isinstance(read.op, Load) and not is_fragmented
        if not (has_fold(broadcast) or is_in_place):
            repeats = (
                estimate_block_count(lanes, sizes) if estimate_block_count(rows, sizes) > 1 else 1
            )
            cost += estimate_position_count(rows + depth) * copy * (1 + is_fragmented) * repeats
        is_result_transposed = self.should_transpose_result(product, lanes, rows)
        return cost + is_result_transposed * estimate_position_count(
            lanes + rows
        ) * transposition * self._get_transpose_cost_factor(product)

    def _get_transpose_cost_factor(self, product: Term) -> int:
        """Returns the multiplier on the cost of transposing the result of `product`.

        It is 3 if a later matmul of the chain must transpose it back, and otherwise 1.
        """
        return 1 if product is self._products[-1] or product.axes <= set(self._region.outer) else 3

    def create_blocks(self) -> tuple[list[Block], list[Block]]:
        """Returns the outer blocks, and the inner ones, across which the held operand is reused."""
        symbols = itertools.count(_FIRST_SYMBOL)
        held, streamed = self._sides[self.form.held], self._sides[1 - self.form.held]
        sizes: list[Sizes]
        if self.form.method is Method.DOTS:
            sizes = [{}, dict.fromkeys(streamed[:-1], 1) | self._choose_dot_blocks(streamed[-1:])]
        elif self.form.method is Method.WINOGRAD:
            sizes = self._choose_winograd_blocks(streamed, held)
        elif self.stored:
            sizes = [*map(balance_block_sizes, self._choose_prepacked_blocks(streamed, held))]
        elif self.is_streamed:
            lanes, rows = self._tuning.streamed_lanes, self._tuning.max_streaming_rows
            sizes = [cut(held, lanes, lanes), cut(streamed, rows, self._tuning.rows_unit)]
        else:
            sizes = self._choose_tile_blocks(held, streamed)
        batch: Sizes = dict.fromkeys(self.batch, 1)
        groups = [
            [create_block(axis, size, next(symbols), next(symbols)) for axis, size in group.items()]
            for group in [batch, *sizes]
        ]
        inner = groups.pop(2 if groups[2] else 1)
        return [block for group in groups for block in group], inner

    def _estimate_reduction_bytes(self) -> int:
        return (
            max(
                estimate_position_count(self.get_reduction_axes(product)) * product.dtype.bytes
                for product in self._products
            )
            or 1
        )

    def _choose_dot_blocks(self, columns: Sequence[Axis]) -> Sizes:
        unit = self._tuning.rows_unit
        target_size = self._tuning.caches.l2 // 8 // self._estimate_reduction_bytes()
        return cut(columns, min(max(target_size, unit), 16 * unit), unit)

    def _choose_prepacked_blocks(self, rows: list[Axis], columns: list[Axis]) -> list[Sizes]:
        """Returns block sizes for `rows`, which stay in L2, and for `columns`, in panel groups.

        Each row block reloads the weights, so small blocks are chosen only to occupy more threads.
        """
        tuning, stored = self._tuning, self.stored[self._products[0]]
        panels = {axis: size for axis, size in stored.groups.items() if axis in columns}
        min_rows, max_rows = tuning.min_prepacked_rows, tuning.max_prepacked_rows
        if self.is_widened(self._products[0]):
            # Each row block would also widen the weights again, so threads get half groups if tiles
            # are that narrow.
            if 2 * self.get_tile_shape(float32).lanes <= STORED_GROUP:
                panels |= {
                    axis: GROUP_PANELS // 2 for axis in panels if panels[axis] == GROUP_PANELS
                }
            return [cut(rows, max(self._count_resident_rows(), max_rows), 1), panels]
        preferred_rows, target_count = (
            min(max(self._count_resident_rows(), min_rows), max_rows),
            self._get_target_block_count(),
        )
        medium_block = min(2 * min_rows, preferred_rows), 4 * _MIN_BLOCKS
        for count, sufficient_count in (
            (preferred_rows, target_count),
            medium_block,
            (min_rows, _MIN_BLOCKS),
        ):
            sizes = [cut(rows, count, 1), panels]
            if self._estimate_block_count(sizes) >= min(target_count, sufficient_count):
                return sizes
        return [cut(rows, min_rows // 2, 1), panels] if isinstance(self.rows, int) else sizes

    def _count_resident_rows(self) -> int:
        """Returns how many rows fit in half of L2, as operands or as a chain's intermediates."""
        inner = (tuple(product.axes.difference(self._region.outer)) for product in self._products)
        chained = sum(map(estimate_position_count, inner)) * self._products[0].dtype.bytes
        return self._tuning.resident_bytes // max(self._estimate_reduction_bytes(), 2 * chained)

    def _choose_winograd_blocks(self, pixels: list[Axis], outputs: list[Axis]) -> list[Sizes]:
        """Returns block sizes for `pixels`, in full tiles, and for the channels `outputs`.

        A block's transformed weights take up to half of L2. To make more blocks for threads, the
        channels per block are reduced first, and only then the pixels.
        """
        (product, window), tuning = next(iter(self.windows.items())), self._tuning
        unit, max_pixels = self.get_tile_shape(product.dtype).lanes, tuning.winograd_pixels
        panels = tuning.resident_bytes // (self._estimate_reduction_bytes() * 16 // 9) // unit
        if self.stored:
            unit, panels = STORED_GROUP, 1
        choices = [
            (max_pixels, min(max(panels, 1), 4) * unit),
            *((max_pixels * n // 8, unit) for n in (8, 4, 3)),
        ]
        if estimate_position_count(outputs) <= unit:
            # A thread then transforms the weights only once, however small the blocks are.
            choices.append((max_pixels // 9, unit))
        for count, lanes in choices:
            channels = self.stored[product].groups if self.stored else cut(outputs, lanes, unit)
            sizes = [cut_into_tiles(pixels, window, count), channels]
            if self._estimate_block_count(sizes) >= self._get_target_block_count() // 2:
                return sizes
        return [cut_into_tiles(pixels, window, max_pixels // 2), sizes[1]]

    def _estimate_block_count(self, sizes: list[Sizes]) -> int:
        counts = (
            math.ceil(estimate_trip_count((axis,)) / hint(size))
            for group in sizes
            for axis, size in group.items()
        )
        return estimate_position_count(self.batch) * math.prod(counts)

    def _get_target_block_count(self) -> int:
        tuning = self._tuning
        return min(
            tuning.target_partition_count, hint(self._region.estimate_work()) // tuning.thread_work
        )

    def _choose_tile_blocks(self, held: list[Axis], streamed: list[Axis]) -> list[Sizes]:
        """Returns the largest block sizes that fit in cache and give threads enough blocks."""
        tuning, shape = self._tuning, self.get_tile_shape(self._products[0].dtype)
        unit, outer = tuning.rows_unit, self._region.outer
        is_chain = any(not product.axes <= set(outer) for product in self._products)
        line = LINE_BYTES // shape.bytes
        min_lanes = (2 if is_chain else 4) * line
        resident_rows = self._count_resident_rows()
        lanes = max(min(resident_rows, 16 * line), min_lanes)
        rows = max(min(resident_rows // unit, 4), 1) * unit
        while True:
            sizes = [cut(held, lanes, shape.width), cut(streamed, rows, unit)]
            count, target_count = self._estimate_block_count(sizes), self._get_target_block_count()
            if count < target_count and rows > unit and streamed:
                rows = max(rows // (2 * unit), 1) * unit
            elif count < target_count // 2 and lanes > min_lanes and held:
                lanes = max(lanes // 2, min_lanes)
            else:
                return sizes


def has_fold(term: Term) -> bool:
    return any(
        isinstance(subterm.op, Fold) for subterm in walk((term,), below=get_same_sweep_operands)
    )
