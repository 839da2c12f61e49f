"""Loop fission: gives each sweep of a region a phase of its own.

A long reduction with few rows, or one down columns, can then be reordered and divided among
threads.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from spotweld.graph.dtypes import bool_, float32, float64
from spotweld.graph.nodes import Map
from spotweld.index.algebra import floor_divide, substitute
from spotweld.index.expr import Axis, Index, Variable, get_upper_bound
from spotweld.index.shapes import get_free_axes, make_fresh_axis
from spotweld.kernel.blocks import (
    MAX_SUM_LENGTH,
    Granularity,
    Phases,
    build_accumulation,
    build_combining_region,
    choose_rows_per_block,
    combine_partials,
    split_into_blocks,
)
from spotweld.kernel.loops import MemoryOrder, canonicalize_loops
from spotweld.kernel.regions import (
    Region,
    Sweep,
    Write,
    allocate_temporary,
    estimate_trip_count,
    get_same_sweep_operands,
    get_trip_count,
)
from spotweld.kernel.rewriting import Rewriter
from spotweld.kernel.terms import Fold, Load, Term, Terms, walk

_JAMMED_ROWS, _MAX_JAMMED_COST = 4, 20


class Fission:
    """Builds the phases of one region.

    Between the sweeps' phases are small row phases, which combine partial results and compute row-
    invariant values.
    """

    def __init__(self, region: Region, terms: Terms, granularity: Granularity):
        self._region, self._terms, self._granularity = region, terms, granularity
        self._order = MemoryOrder.from_region(region)
        self._rows = frozenset(region.outer)
        self._always = terms.make_constant(True, bool_)
        self._phases: Phases = []
        self._in_memory: dict[Term, Term] = {}
        # The next row phase's work: the reductions to combine, their blocks' axes, and writes.
        self._combinations: dict[Term, Term] = {}
        self._block_axes: list[Axis] = []
        self._row_writes: list[Write] = []

    def build_phases(self) -> Phases:
        for sweep in self._region.sweeps:
            if not sweep.axes:
                self._row_writes += sweep.writes
                continue
            self._add_row_phase(self._find_row_invariants(sweep))
            self._phases.append([canonicalize_loops(self._build_main_region(sweep), self._terms)])
        self._add_row_phase([], is_last=True)
        return self._phases

    def _find_row_invariants(self, sweep: Sweep) -> list[Term]:
        """Returns the row-invariant terms of `sweep`, which an earlier phase computes."""

        def get_varying_operands(term: Term) -> Sequence[Term]:
            return () if term.axes <= self._rows else get_same_sweep_operands(term)

        reached = walk(sweep.needs, self._in_memory, get_varying_operands)
        return [term for term in reached if term.axes == self._rows and isinstance(term.op, Map)]

    def _add_row_phase(self, values: list[Term], is_last: bool = False) -> None:
        saved = [] if is_last else [*self._combinations, *values]
        loads = {
            term: self._terms.load(allocate_temporary(self._region.outer, term.dtype))
            for term in saved
        }
        writes = self._row_writes + [Write(loads[term], term, self._always) for term in saved]
        rewriter = Rewriter(self._terms, replaced=self._in_memory | self._combinations)
        if writes:
            writes = list(map(rewriter.rewrite_write, writes))
            self._phases.append(
                [build_combining_region(self._region.outer, self._block_axes, writes, self._terms)]
            )
        self._in_memory |= loads
        self._combinations, self._block_axes, self._row_writes = {}, [], []

    def _build_main_region(self, sweep: Sweep) -> Region:
        """Builds the region that runs `sweep`, with its reductions divided into blocks."""
        outer = self._region.outer
        if not sweep.folds:
            rewriter = Rewriter(self._terms, replaced=self._in_memory)
            return Region(
                outer + sweep.axes, (), (rewriter.rewrite_sweep(Sweep((), (), sweep.writes)),)
            )
        fastest = self._order.sort(outer + sweep.axes)[-1]
        split_axis, inner_axes = sweep.axes[0], sweep.axes[1:]
        if fastest not in outer:
            size = max(self._granularity.block // estimate_trip_count(inner_axes), 1)
            size = max(
                size,
                1
                << (
                    estimate_trip_count((split_axis,)) // (16 * self._granularity.tasks)
                ).bit_length(),
            )
            return self._reduce_in_registers(sweep, size)
        carries_several = any(fold.fold.row.companions for fold in sweep.folds)
        if carries_several or estimate_trip_count((fastest,)) < self._granularity.streaming_width:
            return self._reduce_in_registers(
                sweep, max(MAX_SUM_LENGTH // estimate_trip_count(inner_axes), 1)
            )
        return self._reduce_in_memory(sweep, fastest)

    def _substitute_axes(
        self, sweep: Sweep, values: dict[Variable, Index]
    ) -> tuple[list[list[Term]], tuple[Write, ...]]:
        """Returns the reduction operands and the writes of `sweep`, with `values` substituted."""
        rewriter = Rewriter(self._terms, values, self._rewrite_saved_loads(values))
        operands = [list(map(rewriter.rewrite_term, fold.operands)) for fold in sweep.folds]
        return operands, tuple(map(rewriter.rewrite_write, sweep.writes))

    def _rewrite_saved_loads(self, values: dict[Variable, Index]) -> dict[Term, Term]:
        rewriter = Rewriter(self._terms, values)
        return {term: rewriter.rewrite_term(load) for term, load in self._in_memory.items()}

    def _combine(self, fold: Term, accesses: list[Load], blocks: tuple[Axis, ...]) -> None:
        partials = [self._terms.load(access) for access in accesses]
        self._combinations[fold] = combine_partials(
            fold.fold.name, partials, blocks, fold.dtype, self._terms
        )
        self._block_axes += [axis for axis in blocks if axis not in self._block_axes]

    def _reduce_in_registers(self, sweep: Sweep, size: int) -> Region:
        """Reduces each block of `size` iterations in registers, and writes its partial result."""
        terms, outer = self._terms, self._region.outer
        block, position = split_into_blocks(sweep.axes[0], size)
        blocks, inner = get_free_axes((block,)), (position, *sweep.axes[1:])
        all_operands, writes = self._substitute_axes(
            sweep, {sweep.axes[0]: block * size + position}
        )
        results: list[Write] = []
        for fold, operands in zip(sweep.folds, all_operands, strict=True):
            parts = [
                terms.fold(Fold(name, frozenset(inner)), operands[:count], outer + blocks)
                for count, name in enumerate(fold.fold.row.carried, 1)
            ]
            accesses = [allocate_temporary(blocks + outer, part.dtype) for part in parts]
            results += [
                Write(terms.load(access), part, self._always)
                for access, part in zip(accesses, parts, strict=True)
            ]
            self._combine(fold, accesses, blocks)
        folds = tuple(dict.fromkeys(write.value for write in results))
        return Region(
            blocks + outer, (), (Sweep(inner, folds, writes), Sweep((), (), tuple(results)))
        )

    def _reduce_in_memory(self, sweep: Sweep, fastest: Axis) -> Region:
        """Reads a block's rows in memory order, and keeps a row of partial results in memory."""
        terms, outer, split_axis = self._terms, self._region.outer, sweep.axes[0]
        others = tuple(axis for axis in outer if axis is not fastest)
        tile_size = self._granularity.block // 4
        tile, column = split_into_blocks(fastest, tile_size)
        others += get_free_axes((tile,))
        size = choose_rows_per_block(
            estimate_trip_count(sweep.axes), estimate_trip_count(others), self._granularity
        )
        size = max(size // estimate_trip_count(sweep.axes[1:]), 1)
        block, row = split_into_blocks(split_axis, size)
        jam_factor = _choose_jam_factor(sweep, row)
        row = make_fresh_axis(floor_divide(row.extent, jam_factor))
        blocks, serial = get_free_axes((block,)), (row, *sweep.axes[1:])
        values: dict[Variable, Index] = {fastest: tile * tile_size + column}
        # The jammed rows are far apart, so that each one reads memory sequentially.
        positions = (
            block * size + copy_index * row.extent + row for copy_index in range(jam_factor)
        )
        rows = [
            self._substitute_axes(sweep, values | {split_axis: position}) for position in positions
        ]
        writes = tuple(write for _, row_writes in rows for write in row_writes)
        for fold_index, fold in enumerate(sweep.folds):
            combine = functools.partial(terms.map, fold.fold.name)
            value = functools.reduce(combine, (operands[fold_index][0] for operands, _ in rows))
            is_long_sum = (
                fold.fold.row.is_sum and get_upper_bound(get_trip_count(serial)) > MAX_SUM_LENGTH
            )
            access = allocate_temporary(
                blocks + outer, float64 if is_long_sum and fold.dtype is float32 else fold.dtype
            )
            self._combine(fold, [access], blocks)
            tiled = access._replace(offset=substitute(access.offset, values))
            writes += (build_accumulation(fold.fold.name, value, tiled, serial, terms),)
        return Region(blocks + others, serial, (Sweep((column,), (), writes),))


def _choose_jam_factor(sweep: Sweep, row: Axis) -> int:
    """Returns how many rows to reduce in registers per load and store of the partial results."""
    is_cheap = sum(term.cost for term in sweep.iterate_terms()) <= _MAX_JAMMED_COST
    is_divisible = isinstance(row.extent, int) and row.extent % _JAMMED_ROWS == 0
    return _JAMMED_ROWS if is_cheap and is_divisible and row.extent != _JAMMED_ROWS else 1
