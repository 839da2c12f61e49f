"""Writes the values of one block to a thread's scratch, in the layouts that matmuls take."""

from __future__ import annotations

from collections.abc import Sequence

from spotweld.codegen.cpu.products.blocking import Blocking, Form, Method, has_fold
from spotweld.codegen.cpu.products.lookups import fix_lookups
from spotweld.codegen.cpu.products.microkernel import STORED_GROUP, STORED_LANES, STRIP
from spotweld.codegen.cpu.products.skipping import compute_unmasked_ranges
from spotweld.codegen.cpu.products.sparse import SPAN
from spotweld.codegen.cpu.products.steps import (
    BlockedRegion,
    Matrix,
    Panels,
    PrefetchRanges,
    Stream,
    Transposition,
)
from spotweld.codegen.cpu.products.stored import strip_widening_cast
from spotweld.codegen.cpu.schedule import schedule_step
from spotweld.codegen.cpu.tuning import Tuning
from spotweld.codegen.cpu.vectors import LINE_BYTES
from spotweld.graph.dtypes import DType, bool_, float32, int8, int16, int32
from spotweld.index.algebra import (
    ceiling_divide,
    divide_exactly,
    floor_divide,
    get_stride,
    maximum,
    minimum,
    modulo,
    substitute,
)
from spotweld.index.expr import Axis, Index, Symbol, Variable, hint, multiply_indices
from spotweld.index.shapes import (
    compute_row_major_offset,
    estimate_stride,
    get_free_axes,
    make_fresh_axis,
)
from spotweld.kernel.loops import MemoryOrder, canonicalize_loops
from spotweld.kernel.regions import Region, Write, get_same_sweep_operands, get_trip_count
from spotweld.kernel.rewriting import Rewriter
from spotweld.kernel.scratch import cache_row_values
from spotweld.kernel.sweeps import build_loop_nest
from spotweld.kernel.terms import Buffer, Fold, Load, Term, Terms, is_product, walk

Axes = tuple[Axis, ...]


class Staging:
    """Axes and terms refer to the full region until they are localized or rewritten to a block."""

    def __init__(self, region: Region, tuning: Tuning, form: Form | None):
        self.region, self.tuning, self.terms = region, tuning, Terms()
        self.blocking = Blocking(region, tuning, form)
        self.plan = BlockedRegion(
            *self.blocking.create_blocks(), [], [], [], self.blocking.form.method.value
        )
        self.blocks = {block.axis: block for block in (*self.plan.outer, *self.plan.inner)}
        self._within: dict[Axis, Index] = {
            axis: 0 if block.size == 1 else make_fresh_axis(block.length)
            for axis, block in self.blocks.items()
        }
        self._positions: dict[Variable, Index] = {
            axis: block.start + self._within[axis] for axis, block in self.blocks.items()
        }
        # Dot products run over whole axes, and would read the scratch that a shorter step left out.
        is_dots = self.blocking.form.method is Method.DOTS
        ranges = {} if is_dots else compute_unmasked_ranges(region, self.blocks)
        self._needed = {
            axis: maximum(end - start, 0) if start != 0 else end
            for axis, (start, end) in ranges.items()
        }
        # If the start of a range depends on the block, blocks cannot share prepared operands.
        self._shifted = {axis: start + axis for axis, (start, _) in ranges.items() if start != 0}
        self._positions.update(self._shifted.items())
        # The loads that stand for terms which an earlier step has evaluated, or has located.
        self.in_scratch: dict[Term, Term] = {}
        self._fixed = fix_lookups(region.products, self.blocking.batch, self.terms)
        local = self.create_rewriter().rewrite_term
        self.plan.lookups = {symbol: local(term) for symbol, term in self._fixed.values.items()}
        self.in_scratch |= {gather: local(load) for gather, load in self._fixed.loads.items()}
        self.steps = self.plan.steps  # The list that is being added to.

    def create_rewriter(self) -> Rewriter:
        return Rewriter(self.terms, self._positions, self.in_scratch)

    def localize_axes(self, axes: Sequence[Axis]) -> Axes:
        return get_free_axes([self._within.get(axis, axis) for axis in axes])

    @property
    def _shortened(self) -> dict[Axis, Index]:
        """The lengths of the axes that a mask shortens. None in the setup, which blocks share."""
        return self._needed if self.steps is self.plan.steps else {}

    def count(self, axes: Axes) -> Index:
        """Returns the position count of the current step along `axes`."""
        return multiply_indices(
            self._shortened.get(axis, axis.extent) for axis in self.localize_axes(axes)
        )

    def get_capacity(self, axes: Axes) -> Index:
        """Returns the maximum position count of any block along `axes`."""
        sizes = {axis: minimum(block.size, axis.extent) for axis, block in self.blocks.items()}
        lengths = ((block.length, sizes[axis]) for axis, block in self.blocks.items())
        varying: dict[Variable, Index] = {
            length: size for length, size in lengths if isinstance(length, Symbol)
        }
        return multiply_indices(sizes.get(axis, substitute(axis.extent, varying)) for axis in axes)

    def flatten_axes(self, axes: Axes) -> Index:
        return compute_row_major_offset(self.localize_axes(axes))

    def allocate_matrix(self, rows: Index, columns: Index, dtype: DType) -> Matrix:
        """Allocates scratch for `rows` by `columns`, padded to full strips and cache lines.

        A stride of many lines would put the same column of every row into a few cache sets.
        """
        line = LINE_BYTES // dtype.bytes
        lines = ceiling_divide(columns, line)
        lines = (
            lines + (lines % 8 == 0) if isinstance(lines, int) else 2 * floor_divide(lines, 2) + 1
        )
        self.plan.scratch.append(Buffer(dtype, count=(rows + max(line, STRIP)) * lines * line))
        return Matrix(self.plan.scratch[-1], 0, lines * line)

    def load_element(self, matrix: Matrix, rows: Axes, columns: Axes) -> Term:
        offset = self.flatten_axes(rows) * matrix.stride + self.flatten_axes(columns)
        return self.terms.load(Load(matrix.buffer, matrix.offset + offset))

    def add_loops(self, writes: Sequence[Write], outer: Axes | None = None) -> None:
        """Adds ordinary regions that perform `writes`, whose terms are already local.

        `outer` are the axes that their reductions keep, by default the region's.
        """
        outer = self.localize_axes(self.region.outer) if outer is None else outer
        operand_axes = [
            axis for write in writes for term in walk(write.needs) for axis in term.axes
        ]
        known = (
            *outer,
            *self.region.axes,
            *operand_axes,
            *(axis for write in writes for axis in write.target.axes),
        )
        folding = [write for write in writes if has_fold(write.value)]
        nests = {frozenset(outer): folding} if folding else {}
        for write in (write for write in writes if write not in folding):
            nests.setdefault(write.target.axes, []).append(write)
        for parallel, nest_writes in nests.items():
            region = canonicalize_loops(
                build_loop_nest(tuple(dict.fromkeys(known)), parallel, nest_writes), self.terms
            )
            values: dict[Variable, Index] = {
                axis: make_fresh_axis(length) for axis, length in self._shortened.items()
            }
            region = Rewriter(self.terms, values).rewrite_region(
                cache_row_values(region, self.terms)
            )
            self.steps.append(schedule_step(region, self.tuning))

    def write(
        self, targets: Sequence[Term], values: Sequence[Term], outer: Axes | None = None
    ) -> None:
        always = self.terms.make_constant(True, bool_)
        self.add_loops([Write(*pair, always) for pair in zip(targets, values, strict=True)], outer)

    def evaluate(self, operand: Term, rows: Axes, columns: Axes) -> Matrix:
        """Adds loops that write `operand` to scratch, with the reductions that later steps need."""
        matrix = self.allocate_matrix(
            self.get_capacity(rows), self.get_capacity(columns), operand.dtype
        )
        targets = {operand: self.load_element(matrix, rows, columns)}
        outer = self.region.outer
        for fold in self._find_live_folds(operand):
            fold_matrix = self.allocate_matrix(1, self.get_capacity(outer), fold.dtype)
            targets[fold] = self.load_element(fold_matrix, (), outer)
        self.write([*targets.values()], [*map(self.create_rewriter().rewrite_term, targets)])
        if has_fold(operand):
            self.in_scratch |= targets
        return matrix

    def _find_live_folds(self, operand: Term) -> list[Term]:
        """Returns the reductions within or over `operand` that later steps need.

        An example is attention's sum of weights.
        """
        if not has_fold(operand):
            return []
        roots = [term for write in self.region.writes for term in write.needs]
        later = set(walk(roots, {*self.in_scratch, operand}))
        available = set(walk((operand,), self.in_scratch))
        folds = (term for term in self.region.collect_terms() if isinstance(term.op, Fold))
        return [
            term
            for term in folds
            if term in later and not is_product(term)
            if term in available or (term.operands[0] in available and len(term.operands) == 1)
        ]

    def find_in_place_matrix(self, operand: Term, rows: Axes, columns: Axes) -> Matrix | None:
        """Returns `operand` as a matrix that can be read in place, or None."""
        term = self.create_rewriter().rewrite_term(operand)
        if not isinstance(term.op, Load) or term.operands or term.op.margins:
            return None
        offset, local = term.op.offset, self.localize_axes(rows)
        stride = get_stride(offset, local[-1]) if local else 0
        if stride is None:
            return None
        start = offset - self.flatten_axes(rows) * stride - self.flatten_axes(columns)
        return None if get_free_axes((start,)) else Matrix(term.op.buffer, start, stride)

    def locate_prepacked_panels(self, term: Term) -> Panels:
        """Returns the block's panels in the prepacked weight of `term`."""
        weight = self.create_rewriter().rewrite_term(strip_widening_cast(term.operands[1]))
        start = substitute(weight.access.offset, dict.fromkeys(weight.axes, 0))
        return Panels(weight.access.buffer, start, self.blocking.stored[term].stride, STORED_LANES)

    def locate_next_group(self, term: Term) -> Stream:
        """Returns the equally long range of `term`'s prepacked panels after the block's."""
        buffer, start, stride, _ = self.locate_prepacked_panels(term)
        size = stride * floor_divide(
            self.get_capacity(self.blocking.get_operand_axes(term, 1)), STORED_LANES
        )
        return Stream(buffer, start + size, size)

    def allocate_panels(self, depth: Axes, lanes: Axes) -> tuple[Panels, Term]:
        """Allocates scratch in the prepacked layout. Returns it and the load of an element."""
        stride, lane = STORED_LANES * (self.get_capacity(depth) + 1), self.flatten_axes(lanes)
        buffer = Buffer(
            float32, count=stride * floor_divide(self.get_capacity(lanes), STORED_LANES)
        )
        self.plan.scratch.append(buffer)
        offset = floor_divide(lane, STORED_LANES) * stride + modulo(lane, STORED_LANES)
        element = self.terms.load(Load(buffer, offset + self.flatten_axes(depth) * STORED_LANES))
        return Panels(buffer, 0, stride, STORED_LANES), element

    def allocate_sparse_scratch(self, term: Term, rows: Axes, depth: Axes) -> Buffer | None:
        """Allocates the scratch of sparse tiles, or returns None if `term` cannot use them."""
        weight = term.operands[1]
        is_finite = (
            self.blocking.stored and isinstance(weight.op, Load) and weight.op.buffer.is_finite
        )
        if not is_finite or divide_exactly(self.count(depth), SPAN) is None:
            return None
        return self.allocate_matrix(self.get_capacity(rows), STORED_GROUP, float32).buffer

    def select_steps(self, operand: Term) -> None:
        """Directs the steps that prepare `operand` to the setup, if inner blocks can share it."""
        varying = [*(block.axis for block in self.plan.inner), *self._shifted]
        varies = has_fold(operand) or not operand.axes.isdisjoint(varying)
        self.steps = self.plan.steps if varies or not self.plan.inner else self.plan.setup

    def is_cheaper_along(self, operand: Term, first_axes: Axes, second_axes: Axes) -> bool:
        term = self.create_rewriter().rewrite_term(operand)
        return self.blocking.is_cheaper_along(
            term, self.localize_axes(first_axes), self.localize_axes(second_axes)
        )

    def as_matrix(self, operand: Term, rows: Axes, columns: Axes) -> Matrix:
        return self.find_in_place_matrix(operand, rows, columns) or self.evaluate(
            operand, rows, columns
        )

    def clear_padding(self, matrix: Matrix, depth: Axes, lanes: Axes, width: int) -> None:
        """Zeroes `matrix` past the last lane, where stale values could be subnormal and slow."""
        count = self.count(lanes)
        padding = width * ceiling_divide(count, width) - count
        if padding != 0:
            row, lane = make_fresh_axis(self.count(depth)), make_fresh_axis(padding)
            target = self.terms.load(Load(matrix.buffer, row * matrix.stride + count + lane))
            self.write([target], [self.terms.make_constant(0, target.dtype)])

    def broadcast(self, operand: Term, rows: Axes, depth: Axes) -> Matrix:
        if self.is_cheaper_along(operand, depth, rows):
            return self.as_matrix(operand, rows, depth)
        source = self.as_matrix(operand, depth, rows)
        if operand.dtype.bytes < 4:
            source, depth = self.interleave_rows(source, depth, rows)
        return self.transpose_matrix(source, depth, rows, self.count(rows))

    def interleave_rows(self, source: Matrix, depth: Axes, columns: Axes) -> tuple[Matrix, Axes]:
        """Packs adjacent rows of `source` into rows of 32-bit words. Also returns their axis."""
        terms, size = self.terms, source.buffer.dtype.bytes
        count, row = 4 // size, make_fresh_axis(floor_divide(self.count(depth), 4 // size))
        word = terms.make_constant(0, int32)
        for index in range(count):
            rows = Matrix(
                source.buffer, source.offset + index * source.stride, count * source.stride
            )
            bits = self.load_element(rows, (row,), columns)
            bits = terms.map("bitcast", bits, dtype=int16 if size == 2 else int8)
            bits = terms.map("cast", bits, dtype=int32)
            bits = terms.map("and", bits, terms.make_constant(256**size - 1, int32))
            bits = terms.map("shift_left", bits, terms.make_constant(8 * size * index, int32))
            word = terms.map("or", word, bits)
        result = self.allocate_matrix(row.extent, self.get_capacity(columns), int32)
        self.write([self.load_element(result, (row,), columns)], [word])
        return result, (row,)

    def transpose_matrix(self, source: Matrix, rows: Axes, columns: Axes, length: Index) -> Matrix:
        """Adds a step that transposes `source`, reading `length` elements of each row."""
        dtype = source.buffer.dtype
        shape = self.blocking.get_tile_shape(dtype)
        result = self.allocate_matrix(self.get_capacity(columns), self.get_capacity(rows), dtype)
        target = Panels(result.buffer, 0, shape.lanes, result.stride)
        self.steps.append(Transposition(shape, target, source, self.count(rows), length))
        return result

    def plan_batch_prefetches(self) -> list[PrefetchRanges]:
        """Returns the short, widely strided ranges that the next block accesses (a head's rows).

        This applies only if each block is one small, complete batch element.
        """
        if not self.plan.outer or not self.blocks.keys() <= set(self.blocking.batch):
            return []
        axis, size, start, _ = self.plan.outer[-1]
        accesses = (
            term
            for term in self.region.collect_terms()
            if isinstance(term.op, Load) and not term.operands
        )
        ranges = []
        for term in (
            self.create_rewriter().rewrite_term(access)
            for access in accesses
            if axis in access.axes
        ):
            offset = substitute(term.access.offset, {start: start + size})
            if len(axes := get_free_axes((offset,))) < 2:
                continue
            *rows, along = MemoryOrder([term]).sort(axes)
            is_small = hint(get_trip_count(axes)) * term.dtype.bytes <= self.tuning.caches.l1
            is_far = estimate_stride(offset, rows[-1]) > 2 * hint(along.extent)
            if is_small and is_far and get_stride(offset, along) == 1:
                first = substitute(offset, {along: 0})
                ranges.append(PrefetchRanges(term.access.buffer, first, along.extent))
        return ranges

    def find_prefetch_range(
        self, operand: Term, depth: Axes, lead: int | None = None
    ) -> Stream | None:
        """Returns the range of `operand`'s largest load for the next block, or `lead` rows on."""
        load = find_largest_load(
            Rewriter(self.terms, replaced=self._fixed.loads).rewrite_term(operand)
        )
        if not self.plan.inner or load is None:
            return None
        axis, size, start, _ = self.plan.inner[-1]
        stride = get_stride(load.access.offset, axis)
        if stride is None or not 0 < hint(stride) <= 2 * hint(get_trip_count(depth)):
            return None
        if any(
            estimate_stride(load.access.offset, depth_axis) > hint(stride) for depth_axis in depth
        ):
            return None
        corner: dict[Variable, Index] = dict.fromkeys(load.axes, 0)
        corner |= {block_axis: block.start for block_axis, block in self.blocks.items()}
        corner[axis] = start + (lead or size)
        return Stream(load.access.buffer, substitute(load.access.offset, corner), size * stride)


def find_largest_load(operand: Term) -> Term | None:
    """Returns the direct load in `operand` that covers the most bytes, if any."""
    terms = walk((operand,), below=get_same_sweep_operands)
    loads = [term for term in terms if isinstance(term.op, Load) and not term.operands]
    return max(
        loads,
        key=lambda load: hint(get_trip_count(tuple(load.axes))) * load.dtype.bytes,
        default=None,
    )
