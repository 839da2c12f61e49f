"""Precomputes small operands as tables, so that a short innermost loop can be coalesced.

In a channels-last group norm, say, the statistics vary by group and the weights by channel. With
both in tables by channel, one loop runs over all channels instead of the few in a group.
"""

from __future__ import annotations

from collections.abc import Sequence

from spotweld.graph.dtypes import bool_
from spotweld.index.expr import Axis, hint, is_size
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
from spotweld.kernel.terms import Fold, Term, Terms, walk

# An innermost loop with fewer iterations than this wastes lanes, so it is coalesced with the next.
_SHORT_LOOP = 32
# A table is profitable only if each entry is read at least this many times.
_MIN_REUSE = 16


def precompute_broadcast_operands(
    region: Region, terms: Terms, min_work: int
) -> list[list[Region]]:
    """Returns phases for `region`: one that fills its tables, if profitable, then the region."""
    axes = region.axes
    if len(axes) < 3 or estimate_trip_count(axes) < min_work or len(region.looping_sweeps) > 1:
        return [[region]]
    order = MemoryOrder.from_region(region).sort(axes)
    pair = order[-2:]
    if hint(get_trip_count(pair[1:])) >= _SHORT_LOOP or not set(pair) <= set(region.outer):
        return [[region]]
    tables, regions = {}, []
    for term in _find_small_terms(region, pair):
        table_axes = tuple(axis for axis in order if axis in term.axes or axis in pair)
        tables[term] = terms.load(allocate_temporary(table_axes, term.dtype))
        write = Write(tables[term], term, terms.make_constant(True, bool_))
        regions.append(
            canonicalize_loops(Region(table_axes, (), (Sweep((), (), (write,)),)), terms)
        )
    joined = (
        canonicalize_loops(Rewriter(terms, replaced=tables).rewrite_region(region), terms)
        if tables
        else region
    )
    return [regions, [joined]] if len(joined.axes) < len(axes) else [[region]]


def _find_small_terms(region: Region, pair: Sequence[Axis]) -> list[Term]:
    """Returns the maximal terms that vary along the axes in `pair` but have few distinct values."""
    max_entries = estimate_trip_count(region.axes) // _MIN_REUSE
    reduced: set[Term] = set()
    for term in region.collect_terms():
        if isinstance(term.op, Fold) or not reduced.isdisjoint(term.operands):
            reduced.add(term)

    def is_small(term: Term) -> bool:
        is_fixed = all(is_size(axis.extent) for axis in term.axes)
        return (
            term not in reduced
            and is_fixed
            and estimate_trip_count((*term.axes.union(pair),)) <= max_entries
        )

    needs = [term for sweep in region.sweeps for term in sweep.needs]
    reached = walk(
        needs, below=lambda term: () if is_small(term) else get_same_sweep_operands(term)
    )
    return [term for term in reached if is_small(term) and not term.axes.isdisjoint(pair)]
