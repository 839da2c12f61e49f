"""Cuts a region that contains matmuls into the steps that a thread runs for each block.

Each matmul's operands are evaluated into scratch by ordinary regions, unless they can be read in
place, and its result goes to scratch for the ordinary regions that follow. So prologues, epilogues
and the ops between the matmuls of a chain all come from the usual emitter.
"""

from __future__ import annotations

from collections.abc import Callable

from spotweld.codegen.cpu.products.blocking import Form, Method, has_fold
from spotweld.codegen.cpu.products.dots import PASS_ROWS
from spotweld.codegen.cpu.products.microkernel import STRIP, TileShape
from spotweld.codegen.cpu.products.staging import Axes, Staging
from spotweld.codegen.cpu.products.steps import (
    BlockedRegion,
    DotProducts,
    Matrix,
    Multiplication,
    Panels,
    Stream,
    Transposition,
)
from spotweld.codegen.cpu.products.stored import strip_widening_cast
from spotweld.codegen.cpu.products.winograd import add_winograd
from spotweld.codegen.cpu.tuning import Tuning
from spotweld.graph.dtypes import DType, int8, int32, int64
from spotweld.graph.nodes import Map
from spotweld.index.algebra import ceiling_divide, divide_exactly, floor_divide
from spotweld.index.expr import Index, Variable, get_lower_bound, get_upper_bound, hint
from spotweld.index.shapes import get_extents, make_fresh_axis, unflatten
from spotweld.kernel.regions import Region, get_trip_count
from spotweld.kernel.rewriting import Rewriter
from spotweld.kernel.terms import Buffer, Load, Term

_MAX_PREFETCHED = 3


def plan_blocks(region: Region, tuning: Tuning, form: Form | None = None) -> BlockedRegion:
    planner = _Planner(region, tuning, form)
    planner.steps += planner.plan_batch_prefetches()
    for product in region.products:
        planner.add_product(product)
    planner.steps, rewriter = planner.plan.steps, planner.create_rewriter()
    planner.add_loops([rewriter.rewrite_write(write) for write in region.writes])
    return planner.plan


class _Planner(Staging):
    def __init__(self, region: Region, tuning: Tuning, form: Form | None):
        super().__init__(region, tuning, form)
        self._method, self._held = self.blocking.form
        self._panels: dict[tuple[Term, Axes, Axes], Panels] = {}
        self._matrices: dict[tuple[Term, Axes, Axes], Matrix] = {}

    def add_product(self, term: Term) -> None:
        if self._method is Method.DOTS:
            self._add_dots(term)
        elif window := self.blocking.windows.get(term):
            result = add_winograd(self, term, window)
            self._record_result(term, result, *self.blocking.split_result_axes(term, 0))
        elif self.blocking.stored:
            self._add_stored(term)
        else:
            self._add_tiles(term)

    def _add_stored(self, term: Term) -> None:
        blocking, weight = self.blocking, term.operands[1]
        (rows, lanes), depth = (
            blocking.split_result_axes(term, 0),
            blocking.get_reduction_axes(term),
        )
        shape = blocking.get_tile_shape(term.dtype)
        shape = shape._replace(is_stored=True, narrow=blocking.get_narrow_dtype(term))
        panels, prefetch_range = self.locate_prepacked_panels(term), None
        if blocking.is_widened(term):
            self.select_steps(weight)
            (panels, destination), prefetch_range = (
                self.allocate_panels(depth, lanes),
                self.locate_next_group(term),
            )
            self.write([destination], [self.create_rewriter().rewrite_term(weight)])
        source = self._prepare_once(
            self.broadcast, self._convert_operands(term, shape.narrow)[1], rows, depth
        )
        result = self.allocate_matrix(self.get_capacity(rows), self.get_capacity(lanes), term.dtype)
        counts = self.count(lanes), self.count(rows), _count_words(shape, self.count(depth))
        prefetches = prefetch_range, self._find_epilogue_matrices(term, rows, lanes)
        scratch = self.allocate_sparse_scratch(term, rows, depth)
        self.steps.append(
            Multiplication(shape, result, panels, source, *counts, *prefetches, scratch)
        )
        self._record_result(term, result, rows, lanes)

    def _prepare_once(
        self, prepare: Callable[[Term, Axes, Axes], Matrix], operand: Term, rows: Axes, depth: Axes
    ) -> Matrix:
        """Memoizes `prepare(operand, rows, depth)`, so that sibling matmuls share the result."""
        if (operand, rows, depth) not in self._matrices:
            self.select_steps(operand)
            self._matrices[operand, rows, depth] = prepare(operand, rows, depth)
        self.steps = self.plan.steps
        return self._matrices[operand, rows, depth]

    def _choose_tile_shape(self, term: Term, lanes: Axes, rows: Axes, depth: Axes) -> TileShape:
        """Returns the tile shape of `term`.

        It is paired if the operand is transposed anyway and its last vector may be half empty.
        """
        packed, shape = term.operands[self._held], self.blocking.get_tile_shape(term.dtype)
        if narrow := self.blocking.get_narrow_dtype(term):
            return shape._replace(narrow=narrow)
        count, has_pairs = get_trip_count(lanes), self.blocking.has_pairs(term, self.count(depth))
        if (
            not has_pairs
            or self.blocking.is_streamed
            or self.is_cheaper_along(packed, lanes, depth)
        ):
            return shape
        if not isinstance(count, int):
            return shape.to_paired()
        is_wasteful = count < 32 * shape.width and 0 < 2 * (count % shape.width) <= shape.width
        # A tile of one vector is bound by its loads, of which pairs need half as many.
        is_wasteful |= count <= shape.width
        if is_wasteful and not self._count_remainder_columns(term, lanes, rows, depth):
            return shape.to_paired()
        return shape

    def _convert_operands(self, term: Term, narrow: DType | None) -> tuple[Term, Term]:
        """Returns the packed and the broadcast operand of `term`, in the tiles' dtype."""
        packed, broadcast = (
            self._cast_operand(operand, narrow or operand.dtype) for operand in term.operands
        )
        if self._held:
            packed, broadcast = broadcast, packed
        if narrow is int8:
            packed = self.terms.map("xor", packed, self.terms.make_constant(-128, int8))
        return packed, broadcast

    def _cast_operand(self, operand: Term, dtype: DType) -> Term:
        is_cast = operand.op == Map("cast") and operand.operands[0].dtype is dtype
        return operand.operands[0] if is_cast else self.terms.map("cast", operand, dtype=dtype)

    def _pack(
        self, operand: Term, shape: TileShape, lanes: Axes, depth: Axes, rows: Axes
    ) -> Panels:
        if self.is_cheaper_along(operand, lanes, depth):
            matrix = self.find_in_place_matrix(operand, depth, lanes)
            if shape.narrow:
                matrix, _ = self.interleave_rows(
                    self.as_matrix(operand, depth, lanes), depth, lanes
                )
            elif not (matrix and self._can_skip_packing(matrix, lanes, rows, shape.width)):
                matrix = self.evaluate(operand, depth, lanes)
                self.clear_padding(matrix, depth, lanes, shape.width)
            return Panels(matrix.buffer, matrix.offset, shape.lanes, matrix.stride)
        source, words = (
            self.as_matrix(operand, lanes, depth),
            _count_words(shape, self.count(depth)),
        )
        # One extra line keeps adjacent panels, which one tile may read, in different cache sets.
        padded_depth = _count_words(shape, self.get_capacity(depth)) + shape.width + 1
        count = ceiling_divide(self.get_capacity(lanes), shape.lanes) * padded_depth * shape.lanes
        self.plan.scratch.append(Buffer(int64 if shape.bytes == 8 else int32, count=count))
        panels = Panels(self.plan.scratch[-1], 0, padded_depth * shape.lanes, shape.lanes)
        self.steps.append(Transposition(shape, panels, source, self.count(lanes), words))
        return panels

    def _can_skip_packing(self, matrix: Matrix, lanes: Axes, rows: Axes, width: int) -> bool:
        """Returns whether `matrix` has full vectors, a small stride and too few reads to copy."""
        has_full_vectors = divide_exactly(self.count(lanes), width) is not None
        is_close = abs(hint(matrix.stride)) <= self.tuning.max_unpacked_stride
        return has_full_vectors and is_close and hint(get_trip_count(rows)) <= self.tuning.rows_unit

    def _add_tiles(self, term: Term) -> None:
        blocking, held = self.blocking, self._held
        lanes, rows = blocking.split_result_axes(term, held)
        depth = blocking.get_reduction_axes(term)
        shape = self._choose_tile_shape(term, lanes, rows, depth)
        packed, broadcast = self._convert_operands(term, shape.narrow)
        scratch, source = None, strip_widening_cast(packed)
        if blocking.is_streamed and (matrix := self.find_in_place_matrix(source, depth, lanes)):
            self._panels[packed, lanes, depth] = Panels(*matrix[:2], 0, matrix.stride)
            shape, padded_lanes = (
                shape._replace(streamed=source.dtype),
                self.get_capacity(lanes) + shape.lanes,
            )
            scratch = Buffer(term.dtype, count=self.tuning.streamed_k_block * padded_lanes)
            self.plan.scratch.append(scratch)
        if (packed, lanes, depth) not in self._panels:
            self.select_steps(packed)
            self._panels[packed, lanes, depth] = self._pack(packed, shape, lanes, depth, rows)
        operands = (
            self._panels[packed, lanes, depth],
            self._prepare_once(self.broadcast, broadcast, rows, depth),
        )
        result = self.allocate_matrix(self.get_capacity(rows), self.get_capacity(lanes), term.dtype)
        remainder_columns = (
            0 if scratch else self._count_remainder_columns(term, lanes, rows, depth)
        )
        counts = (
            self.count(lanes) - remainder_columns,
            self.count(rows),
            _count_words(shape, self.count(depth)),
        )
        is_by_strips = self._should_run_by_strips(term, operands[1], lanes, rows, depth)
        prefetch_range = self.find_prefetch_range(broadcast, depth, STRIP if is_by_strips else None)
        if (panels := operands[0]).buffer not in self.plan.scratch:
            # Tiles read it column-wise, which defeats hardware prefetching. The next matrix of a
            # batch most likely follows it in memory.
            size = panels.step * self.count(depth)
            prefetch_range = Stream(panels.buffer, panels.offset + size, size)
        prefetches = prefetch_range, self._find_epilogue_matrices(term, rows, lanes)
        self.steps.append(
            Multiplication(shape, result, *operands, *counts, *prefetches, scratch, is_by_strips)
        )
        if remainder_columns:
            self._add_remainder_columns(term, remainder_columns, operands[1], result)
        self._record_result(term, result, rows, lanes)

    def _should_run_by_strips(
        self, term: Term, source: Matrix, lanes: Axes, rows: Axes, depth: Axes
    ) -> bool:
        """Returns whether `source` can be read sequentially, because all panels stay in cache.

        Each strip then prefetches the next, so a thread waits for its first strip only.
        """
        size = hint(self.get_capacity(lanes) * self.get_capacity(depth)) * term.dtype.bytes
        is_in_place = source.buffer not in self.plan.scratch and len(rows) == 1
        return is_in_place and size <= self.tuning.resident_bytes

    def _count_remainder_columns(self, term: Term, lanes: Axes, rows: Axes, depth: Axes) -> int:
        """Returns how many trailing `lanes` fill so little of a vector that dots are faster."""
        count, width = self.count(lanes), self.blocking.get_tile_shape(term.dtype).width
        is_plain = not (self.blocking.get_narrow_dtype(term) or has_fold(term.operands[self._held]))
        is_long = get_lower_bound(self.count(depth)) >= 16 * width and bool(rows)
        if not (isinstance(count, int) and is_plain and is_long and 2 * width < count < 16 * width):
            return 0
        return count % width if 4 * (count % width) <= width else 0

    def _add_remainder_columns(
        self, term: Term, count: int, broadcast: Matrix, result: Matrix
    ) -> None:
        held, blocking = self._held, self.blocking
        lanes, rows = blocking.split_result_axes(term, held)
        depth, packed, local = (
            blocking.get_reduction_axes(term),
            term.operands[held],
            self.localize_axes(lanes),
        )
        along, column = make_fresh_axis(self.count(depth)), make_fresh_axis(self.count(rows))
        first, loads = hint(self.count(lanes)) - count, []
        self.select_steps(packed)
        for lane in range(first, first + count):
            position = dict[Variable, Index](
                zip(local, unflatten(lane, get_extents(local)), strict=True)
            )
            row = Rewriter(self.terms, position).rewrite_term(
                self.create_rewriter().rewrite_term(packed)
            )
            loads.append(self.load_element(self.as_matrix(row, (), depth), (), (along,)))
        self.steps, matrix = self.plan.steps, self.load_element(broadcast, (column,), (along,))
        target, shape = Matrix(result.buffer, first, 1), blocking.get_tile_shape(term.dtype)
        self.steps.append(
            DotProducts(
                shape,
                target,
                result.stride,
                loads,
                make_fresh_axis(count),
                matrix,
                column,
                (along,),
            )
        )

    def _record_result(self, term: Term, result: Matrix, rows: Axes, lanes: Axes) -> None:
        """Records `result` as the value of `term`, transposed if later steps need that layout."""
        if self.blocking.should_transpose_result(term, lanes, rows):
            width = self.blocking.get_tile_shape(term.dtype).width
            padded_lanes = width * ceiling_divide(self.count(lanes), width)
            result, lanes, rows = (
                self.transpose_matrix(result, rows, lanes, padded_lanes),
                rows,
                lanes,
            )
        self.in_scratch[term] = self.load_element(result, rows, lanes)

    def _find_epilogue_matrices(self, term: Term, rows: Axes, lanes: Axes) -> list[Matrix]:
        """Returns the in-memory matrices that the region accesses along `rows` and `lanes`."""
        accesses = (
            access
            for access in self.region.collect_terms()
            if isinstance(access.op, Load) and rows and lanes
        )
        matching = (
            access
            for access in accesses
            if access.axes >= {*rows, *lanes} and access.dtype is term.dtype
        )
        matrices = (self.find_in_place_matrix(access, rows, lanes) for access in matching)
        return [matrix for matrix in matrices if matrix][:_MAX_PREFETCHED]

    def _add_dots(self, term: Term) -> None:
        blocking, held = self.blocking, self._held
        rows, columns = blocking.split_result_axes(term, held)
        row_operand, depth = term.operands[held], blocking.get_reduction_axes(term)
        source = self._prepare_once(self.as_matrix, row_operand, rows, depth)
        first, matrix = make_fresh_axis(self.count(rows)), term.operands[1 - held]
        height = int(min(get_upper_bound(first.extent), PASS_ROWS))
        starts = (source.offset + (first + row) * source.stride for row in range(height))
        loads = [self.load_element(source._replace(offset=start), (), depth) for start in starts]
        (column,) = self.localize_axes(columns) or (None,)
        if has_fold(matrix):
            matrix = self.load_element(self.as_matrix(matrix, columns, depth), columns, depth)
        else:
            matrix = self.create_rewriter().rewrite_term(matrix)
        result = self.allocate_matrix(
            self.get_capacity(rows), self.get_capacity(columns) + STRIP, term.dtype
        )
        shape = blocking.get_tile_shape(term.dtype)
        self.steps.append(DotProducts(shape, result, 1, loads, first, matrix, column, depth))
        self.in_scratch[term] = self.load_element(result, rows, columns)


def _count_words(shape: TileShape, depth: Index) -> Index:
    return floor_divide(depth, shape.terms)
