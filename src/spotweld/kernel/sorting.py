"""A sorted row as terms: a fold that fills a thread's scratch, and loads that depend on it.

The scratch has equal parts: the row, its sorted keys, their indices, and two work areas.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from spotweld.graph.dtypes import int64
from spotweld.graph.nodes import Sort
from spotweld.index.algebra import floor_divide
from spotweld.index.expr import Axis, Index
from spotweld.index.shapes import get_free_axes
from spotweld.kernel.terms import Buffer, Fold, Load, Term, Terms

PARTS = 5
# A part is a multiple of this many elements, with one block of padding for vector overruns.
BLOCK = 32
POSITION_BITS = 30


class SortOperands(NamedTuple):
    destination: Term  # A load, used here only to identify where the key is stored.
    length: Term
    first: Term  # The first rank in the result.
    end: Term  # The end of those ranks.
    negative_zero_key: Term  # The key that is equal to zero in the order, which may be zero itself.
    needs_positions: Term
    key: Term


class SortedRow(NamedTuple):
    """The keys of a row in order, or their positions."""

    fold: Term
    start: Index

    def get_access(self, rank: Index) -> Load:
        return SortOperands(*self.fold.operands).destination.access._replace(
            offset=self.start + rank
        )


class Sorter:
    """Builds the sorts of one region. A row's sorted keys and indices come from the same sort."""

    def __init__(self, terms: Terms, rows: Sequence[Axis]):
        self._terms, self._rows = terms, tuple(rows)
        self._buffers: dict[object, Buffer] = {}

    def sort(
        self,
        op: Sort,
        key: Term,
        position: Index,
        sizes: tuple[Index, Index],
        tracks_positions: bool,
    ) -> SortedRow:
        """`sizes` are the row and result lengths. `tracks_positions` is set if indices are read."""
        terms, part = self._terms, BLOCK * (floor_divide(sizes[0], BLOCK) + 2)
        scratch = Buffer(key.dtype, count=PARTS * part, is_scratch=True)
        scratch = self._buffers.setdefault(
            (key, position, sizes, op[1:], tracks_positions), scratch
        )
        operands = SortOperands(
            terms.load(Load(scratch, position, during=self._rows)),
            terms.make_iota(sizes[0], int64),
            terms.make_iota(op.skipped, int64),
            terms.make_iota(op.skipped + sizes[1], int64),
            terms.make_constant(-op.has_signed_zero, key.dtype),
            terms.make_constant(tracks_positions, int64),
            key,
        )
        fold = terms.fold(Fold("sort", frozenset(get_free_axes((position,)))), operands, self._rows)
        return SortedRow(fold, part * (1 + op.gives_positions) + op.skipped)
