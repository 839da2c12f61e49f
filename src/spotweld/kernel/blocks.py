"""Blocks of a loop, and the partial results that are accumulated in each and then combined.

The blocks depend on shapes alone, so results are the same for any number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from spotweld.graph.dtypes import DType, bool_, float32, float64
from spotweld.graph.folds import FOLDS, get_identity
from spotweld.index.algebra import ceiling_divide, divide_exactly, minimum
from spotweld.index.expr import Axis, Index, get_upper_bound, sum_indices
from spotweld.index.shapes import make_fresh_axis
from spotweld.kernel.loops import canonicalize_loops
from spotweld.kernel.regions import Region, Write
from spotweld.kernel.sweeps import build_loop_nest
from spotweld.kernel.terms import Fold, Load, Term, Terms

# Summing more float32 values than this sequentially loses too much accuracy.
MAX_SUM_LENGTH = 128

Phases = list[list[Region]]


class Granularity(NamedTuple):
    """A target's heuristics for dividing work."""

    tasks: int  # The number of independent work items that saturates the target.
    block: int  # The minimum number of elements in a work item.
    # Column reductions at least this wide read whole rows in turn, and accumulate in memory.
    streaming_width: int
    column: int = 32  # Column reductions up to this long are not split.
    slab: int = 0  # How many elements stay in a cache between two sweeps down the same columns.
    strips: bool = True  # Whether a scatter of rows is divided by the columns of its destination.
    min_block_rows: int = 32  # The minimum rows in a block that accumulates column reductions.
    keeps_rows: bool = True  # Whether costly values of a row go to scratch between sweeps.
    threads: int = 0  # Long rows are split for up to this many threads, where that costs little.
    peeled_row: float = math.inf  # A stencil's rows have their borders peeled if this long.
    separated_taps: float = math.inf  # A stencil this large runs apart from its reduction.
    cached: int = 0  # How many elements stay in the last cache from one phase to the next.


def split_into_blocks(axis: Axis, size: int) -> tuple[Index, Axis]:
    """Splits `axis` into a block index and an offset below `size`. The last block may be short."""
    if get_upper_bound(axis.extent) <= size:
        return 0, axis
    block = make_fresh_axis(ceiling_divide(axis.extent, size))
    if divide_exactly(axis.extent, size) is not None:
        return block, make_fresh_axis(size)
    return block, make_fresh_axis(minimum(size, axis.extent - block * size))


def build_accumulation(
    name: str, value: Term, access: Load, serial: Sequence[Axis], terms: Terms
) -> Write:
    """Returns a write that reduces `value` into `access`, reset at the first `serial` iteration."""
    target = terms.load(access._replace(during=tuple(serial)))
    start = terms.make_constant(get_identity(name, target.dtype), target.dtype)
    previous = terms.map("where", terms.make_iota(sum_indices(serial) - 1, bool_), target, start)
    updated = terms.map(name, terms.map("cast", value, dtype=target.dtype), previous)
    return Write(target, updated, terms.make_constant(True, bool_))


def combine_partials(
    name: str, partials: Sequence[Term], blocks: Sequence[Axis], dtype: DType, terms: Terms
) -> Term:
    """Returns the reduction `name` of `partials` over the axes `blocks`."""
    if FOLDS[name].is_sum and dtype is float32:
        partials = [terms.map("cast", partials[0], dtype=float64)]
    result_axes = partials[0].axes.difference(blocks)
    combined = (
        terms.fold(Fold(name, frozenset(blocks)), partials, result_axes) if blocks else partials[-1]
    )
    return terms.map("cast", combined, dtype=dtype)


def choose_rows_per_block(rows: int, other_tasks: int, granularity: Granularity) -> int:
    """Returns a power of two that saturates the target at `other_tasks` work items per block."""
    target_rows = rows * other_tasks // granularity.tasks
    return min(max(1 << target_rows.bit_length() >> 1, granularity.min_block_rows), MAX_SUM_LENGTH)


def build_combining_region(
    outer: Sequence[Axis], blocks: Sequence[Axis], writes: list[Write], terms: Terms
) -> Region:
    """Returns a small region that combines partial results over `blocks` and performs `writes`."""
    return canonicalize_loops(build_loop_nest([*outer, *blocks], frozenset(outer), writes), terms)
