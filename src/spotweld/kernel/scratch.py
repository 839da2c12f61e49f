"""Keeps costly values of a row in cache from one sweep to the next, instead of recomputing them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from spotweld.graph.dtypes import bool_
from spotweld.index.expr import Axis, hint
from spotweld.kernel.loops import is_scan
from spotweld.kernel.regions import (
    Region,
    Sweep,
    Write,
    allocate_temporary,
    get_same_sweep_operands,
    get_trip_count,
)
from spotweld.kernel.rewriting import Rewriter
from spotweld.kernel.terms import Load, Term, Terms, walk

# A value of fewer instructions than this is faster to recompute than to store and load.
_MIN_CACHED_COST = 5
# The range of row lengths that are cached. A shorter row is unrolled and stays in registers, and a
# longer one does not fit in cache.
_MIN_ROW_LENGTH, _MAX_ROW_LENGTH = 5, 1 << 18


def cache_row_values(region: Region, terms: Terms, is_shared: bool = False) -> Region:
    """Rewrites `region` to store each expensive value that a later sweep reuses in scratch.

    If `is_shared`, values go to a buffer for all rows instead, which other threads can read.
    """
    if len(region.looping_sweeps) < 2:
        return region
    producer_indices: dict[Term, int] = {}
    cached_loads: dict[Term, Term] = {}
    max_length = math.inf if is_shared else _MAX_ROW_LENGTH

    def cache_or_get_operands(term: Term) -> Sequence[Term]:
        if term in producer_indices and _is_caching_profitable(
            term, region.sweeps[producer_indices[term]], max_length
        ):
            axes = region.sweeps[producer_indices[term]].axes
            access = (
                allocate_temporary(region.outer + axes, term.dtype)
                if is_shared
                else _allocate_scratch(term, axes, region)
            )
            cached_loads[term] = terms.load(access)
            return ()
        return get_same_sweep_operands(term)

    for sweep_index, sweep in enumerate(region.sweeps):
        for term in list(walk([*sweep.needs, *sweep.folds], cached_loads, cache_or_get_operands)):
            if sweep.axes and term.axes.issuperset(sweep.axes):
                producer_indices.setdefault(term, sweep_index)
    return (
        _insert_scratch_accesses(region, cached_loads, producer_indices, terms)
        if cached_loads
        else region
    )


def _is_caching_profitable(term: Term, sweep: Sweep, max_length: float) -> bool:
    cost, fits = 0, _MIN_ROW_LENGTH <= hint(get_trip_count(sweep.axes)) <= max_length
    for part in walk((term,), below=get_same_sweep_operands):
        if is_scan(part):
            return True
        cost += 0 if part.axes.isdisjoint(sweep.axes) else part.cost
        if cost >= _MIN_CACHED_COST and fits:
            return True
    return False


def _allocate_scratch(term: Term, axes: tuple[Axis, ...], region: Region) -> Load:
    access = allocate_temporary(axes, term.dtype)._replace(during=region.outer + region.serial)
    access.buffer.is_scratch = True
    return access


def _insert_scratch_accesses(
    region: Region, cached_loads: dict[Term, Term], producer_indices: dict[Term, int], terms: Terms
) -> Region:
    sweeps: list[Sweep] = []
    always = terms.make_constant(True, bool_)
    replaced: dict[Term, Term] = {}
    for sweep_index, sweep in enumerate(region.sweeps):
        saved = [term for term in cached_loads if producer_indices[term] == sweep_index]
        writes = (*sweep.writes, *(Write(cached_loads[term], term, always) for term in saved))
        rewriter = Rewriter(terms, replaced=replaced)
        sweeps.append(rewriter.rewrite_sweep(Sweep(sweep.axes, sweep.folds, writes)))
        replaced |= {fold: rewriter.rewrite_term(fold) for fold in sweep.folds}
        replaced |= {term: cached_loads[term] for term in saved}
    return Region(region.outer, region.serial, tuple(sweeps))
