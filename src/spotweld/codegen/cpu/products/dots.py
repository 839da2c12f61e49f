"""Emits a few rows times a matrix as dot products, which read and convert each element once."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from spotweld.codegen.cpu.memory import HostScope
from spotweld.codegen.cpu.products.staging import find_largest_load
from spotweld.codegen.cpu.products.steps import DotProducts
from spotweld.codegen.cpu.sweeps import Span, emit_chained_loops
from spotweld.codegen.cpu.vectors import prefetch
from spotweld.codegen.elements import get_memory_type
from spotweld.codegen.folds import split_state
from spotweld.codegen.llvm import Register
from spotweld.index.algebra import ceiling_divide, get_stride, maximum, minimum
from spotweld.index.expr import Axis, Index, Variable, get_lower_bound, get_upper_bound, hint
from spotweld.index.shapes import iterate_positions, make_fresh_axis
from spotweld.kernel.regions import get_trip_count
from spotweld.kernel.rewriting import Rewriter
from spotweld.kernel.terms import Term, Terms

# The maximum number of rows whose sums fit in the registers together.
PASS_ROWS = 6
# The maximum number of columns in a group, which shares the loads of the rows.
_MAX_COLUMNS = 4
# The sums that a group keeps in registers. Over a short depth, spills outweigh the gain.
_MAX_SUMS, _MAX_SHORT_SUMS, _SHORT_DEPTH = 12, 10, 256
# A last depth axis up to this long, such as a group of quantised weights, is unrolled fully.
_MAX_UNROLLED_EXTENT = 128
# The prefetch distance, summed over the columns of a group.
_PREFETCH_BYTES = 8192


def emit_dots(scope: HostScope, step: DotProducts) -> None:
    """Emits `step`, with separate loops for each possible row count of a pass."""
    code, count = scope.code, step.first_row.extent
    counts = range(
        int(max(get_lower_bound(count), 1)),
        int(min(get_upper_bound(count), scope.tuning.max_dot_rows)) + 1,
    )
    # All passes have the same row count, except the last, which takes the remainder.
    heights = {hint(_compute_pass_height(n)) for n in counts} | {
        (n - 1) % hint(_compute_pass_height(n)) + 1 for n in counts
    }
    stop, max_height = (
        scope.emit_scalar_index(count),
        scope.emit_scalar_index(_compute_pass_height(count)),
    )
    with code.emit_loop(0, stop, max_height) as loop:
        pass_height = (stop - loop.counter).call_intrinsic("smin", max_height)
        for height in sorted(heights):
            with code.emit_if(pass_height.eq(height)):
                inner = scope.enter(step.first_row, loop.counter)
                _DotEmitter(step._replace(rows=step.rows[:height])).emit(inner)


def _compute_pass_height(rows: Index) -> Index:
    """Returns the rows per pass that divide `rows` evenly among the minimum number of passes."""
    return ceiling_divide(rows, maximum(ceiling_divide(rows, PASS_ROWS), 1))


class _PrefetchSwitch(NamedTuple):
    """The k at which prefetching jumps to the next range, and its distance before and after."""

    position: Register
    lead_before: Register
    lead_after: Register


class _DotEmitter:
    def __init__(self, step: DotProducts):
        self._step, self._terms, column = step, Terms(), step.column
        self._count = 1 if column is None else _count_group_columns(step)
        is_grouped = _is_grouped(step.depth, step.shape.width)
        is_doubled = self._count * len(step.rows) <= 4 and not is_grouped
        self._lanes = step.shape.width * (2 if is_doubled else 1)
        self._group = make_fresh_axis(
            ceiling_divide(1 if column is None else column.extent, self._count)
        )
        self._depth, pieces = (
            self._unroll_last_axis(step.depth) if is_grouped else (step.depth, [{}])
        )
        # For each piece of the unrolled axis: the rows' terms, and the columns'.
        self._pieces = [
            (
                [Rewriter(self._terms, piece).rewrite_term(row) for row in step.rows],
                [self._build_column_term(index, piece) for index in range(self._count)],
            )
            for piece in pieces
        ]
        self._needs = [term for rows, columns in self._pieces for term in rows + columns]

    def _unroll_last_axis(
        self, depth: Sequence[Axis]
    ) -> tuple[Sequence[Axis], list[dict[Variable, Index]]]:
        """Unrolls `depth[-1]`, so that a select between halves of a packed byte constant-folds."""
        *slower, last = depth
        lane, starts = make_fresh_axis(self._lanes), range(0, hint(last.extent), self._lanes)
        return (*slower, lane), [{last: start + lane} for start in starts]

    def _get_column_position(self, index: int) -> Index:
        """Returns the position of a group's column `index`.

        A group's columns are far apart, so that each of them reads memory sequentially.
        """
        return self._group + index * self._group.extent

    def _build_column_term(self, index: int, piece: dict[Variable, Index]) -> Term:
        """Returns the term of column `index` in `piece`. Columns past the end repeat the last."""
        if (column := self._step.column) is not None:
            piece = piece | {column: minimum(self._get_column_position(index), column.extent - 1)}
        return Rewriter(self._terms, piece).rewrite_term(self._step.matrix)

    def emit(self, scope: HostScope) -> None:
        """Emits the dot products. Long rows are split into K blocks that stay in L1."""
        shape, (*slower, last) = self._step.shape, self._depth
        piece = scope.tuning.caches.l1 // 2 // (len(self._step.rows) * shape.bytes) // 64 * 64
        if slower or hint(last.extent) <= 3 * piece // 2:
            return self._emit_groups(scope, None)
        extent = scope.emit_scalar_index(last.extent)
        with scope.code.emit_loop(0, extent.call_intrinsic("smax", 1), piece) as loop:
            span = loop.counter, (loop.counter + piece).call_intrinsic("smin", extent)
            self._emit_groups(scope.bind_symbols({}), span)

    def _emit_groups(self, scope: HostScope, span: Span | None) -> None:
        code, element, result = scope.code, self._step.shape.element, self._step.result
        count = self._count * len(self._step.rows)
        scope.prepare_loop(self._needs, ())
        with code.emit_loop(0, scope.emit_scalar_index(self._group.extent)) as loop:
            inner = scope.enter(self._group, loop.counter)
            starts = [code.make_constant(0, element, self._lanes)] * count
            for index, total in enumerate(self._emit_loops(inner, self._depth, span, starts)):
                column, row = divmod(index, len(self._step.rows))
                offset = (self._step.first_row + row) * result.stride
                offset += self._get_column_position(column) * self._step.column_stride
                address = inner.emit_pointer(result.buffer, result.offset + offset)
                total = _sum_lanes(total)
                if span:
                    total += span[0].eq(0).select(0, code.load(address, element))
                code.store(address, total)

    def _emit_loops(
        self, scope: HostScope, axes: Sequence[Axis], span: Span | None, sums: list[Register]
    ) -> list[Register]:
        scope.prepare_loop(self._needs, ())
        if len(axes) == 1:
            step = functools.partial(self._accumulate, self._emit_prefetch_switch(scope, span))
            return emit_chained_loops(scope, axes[0], span, self._lanes, step, sums)
        with scope.code.emit_loop(0, scope.emit_scalar_index(axes[0].extent), 1, sums) as loop:
            inner = scope.enter(axes[0], loop.counter)
            loop.carried = self._emit_loops(inner, axes[1:], span, loop.carried)
        return loop.carried

    def _accumulate(
        self, switch: _PrefetchSwitch | None, scope: HostScope, sums: list[Register]
    ) -> list[Register]:
        if not scope.mask and self._step.column is not None:
            self._prefetch(scope, switch)
        sums, height = list(sums), len(self._step.rows)
        for piece, column, row in self._order():
            rows, columns = self._pieces[piece]
            factors = (
                _emit_masked_value(scope, columns[column]),
                _emit_masked_value(scope, rows[row]),
            )
            index = column * height + row
            sums[index] = factors[0].call_intrinsic("fma", factors[1], sums[index])
        return sums

    def _order(self) -> list[tuple[int, ...]]:
        """Returns each multiply-add's piece, column and row, ordered for low register pressure.

        The operand with fewer vectors stays in registers, and the other is loaded one vector at a
        time.
        """
        sizes = pieces, columns, rows = len(self._pieces), self._count, len(self._step.rows)
        # A column's pieces share its scale and its packed bytes.
        slowest_first = (1, 0, 2) if pieces > 1 or rows <= columns else (2, 1, 0)
        return sorted(iterate_positions(sizes), key=operator.itemgetter(*slowest_first))

    def _get_prefetch_distance(self, load: Term) -> int:
        return _PREFETCH_BYTES // (self._count * load.dtype.bytes)

    def _emit_prefetch_switch(self, scope: HostScope, span: Span | None) -> _PrefetchSwitch | None:
        """Returns where prefetching jumps after `span`: to the next group, K block or block."""
        (*slower, last), column = self._depth, self._step.column
        if slower or column is None or (load := find_largest_load(self._step.matrix)) is None:
            return None
        stride = get_stride(load.access.offset, column)
        if stride is None or get_stride(load.access.offset, last) != 1:
            return None
        depth, groups = scope.emit_scalar_index(last.extent), self._group.extent
        start, stop = span or (depth.make_constant(0), depth)
        to_piece = scope.emit_scalar_index((1 - groups) * stride)
        to_block = scope.emit_scalar_index((1 - groups + column.extent) * stride) - stop
        is_last = scope.positions[self._group].eq(scope.emit_scalar_index(groups - 1))
        jump = is_last.select(
            stop.eq(depth).select(to_block, to_piece),
            scope.emit_scalar_index(stride) - (stop - start),
        )
        lead = (stop - start).call_intrinsic("smin", self._get_prefetch_distance(load))
        return _PrefetchSwitch(stop - lead, lead, lead + jump)

    def _prefetch(self, scope: HostScope, switch: _PrefetchSwitch | None) -> None:
        """Prefetches the columns, since hardware prefetching stops at each page boundary."""
        for load in filter(None, map(find_largest_load, self._pieces[0][1])):
            lead = scope.code.make_constant(self._get_prefetch_distance(load))
            if switch:
                is_before = scope.positions[self._depth[-1]] < switch.position
                lead = is_before.select(switch.lead_before, switch.lead_after)
            address = scope.emit_pointer(load.access.buffer, load.access.offset)
            prefetch_address = scope.code.compute_address(
                address, get_memory_type(load.dtype), lead
            )
            prefetch(prefetch_address, self._lanes * len(self._pieces) * load.dtype.bytes)


def _count_group_columns(step: DotProducts) -> int:
    is_short = hint(get_trip_count(step.depth)) < _SHORT_DEPTH
    max_columns = (_MAX_SHORT_SUMS if is_short else _MAX_SUMS) // len(step.rows)
    return min(max(max_columns, 2), _MAX_COLUMNS)


def _is_grouped(depth: Sequence[Axis], width: int) -> bool:
    """Returns whether `depth` is in groups of a few full vectors, as for quantised weights."""
    group = depth[-1].extent
    is_short = isinstance(group, int) and group <= _MAX_UNROLLED_EXTENT and group % width == 0
    return len(depth) > 1 and is_short


def _emit_masked_value(scope: HostScope, term: Term) -> Register:
    """Returns the value of `term`, with zero in the masked-off lanes."""
    value = scope.evaluate_term(term).splat(scope.lanes)
    return scope.mask.select(value, 0) if scope.mask else value


def _sum_lanes(total: Register) -> Register:
    while total.lanes > 1:
        (low_half,), (high_half,) = split_state([total])
        total = low_half + high_half
    return total
