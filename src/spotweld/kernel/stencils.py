"""Gives a stencil a phase before that of its reduction, as for a depthwise layer and its mean.

Only a pointwise region can compute several rows at once, which then share their loads.
"""

from __future__ import annotations

from collections import Counter

from spotweld.graph.identities import get_constant_value
from spotweld.index.expr import Index, get_constant_part, is_size
from spotweld.kernel.blocks import Granularity
from spotweld.kernel.loops import MemoryOrder, canonicalize_loops, is_scan
from spotweld.kernel.regions import Region, Sweep, estimate_trip_count
from spotweld.kernel.rewriting import Rewriter
from spotweld.kernel.terms import Buffer, Fold, Load, Terms


def separate_stencil(
    region: Region, terms: Terms, granularity: Granularity
) -> tuple[Region, Region] | None:
    """Splits `region` into the stencil's writes and a remainder that reads them, if it applies."""
    first, *others = region.sweeps
    is_reduced = first.folds and first.writes and len(first.axes) > 1
    if not is_reduced or _count_taps(first) < granularity.separated_taps:
        return None
    if not (
        _can_hoist_writes(region, first) and _is_cached_and_in_memory_order(region, granularity)
    ):
        return None
    stored = {
        write.value: write.target for write in first.writes if write.value.axes == write.target.axes
    }
    rewriter = Rewriter(terms, replaced=stored)
    sweeps = tuple(map(rewriter.rewrite_sweep, (Sweep(first.axes, first.folds), *others)))
    if max(map(_count_taps, sweeps)) >= granularity.separated_taps:
        return None
    stencil = Region(region.outer + first.axes, (), (Sweep((), (), first.writes),))
    return canonicalize_loops(stencil, terms), canonicalize_loops(
        Region(region.outer, (), sweeps), terms
    )


def _count_taps(sweep: Sweep) -> int:
    """Returns the maximum number of loads at constant distances that vary along all sweep axes."""
    accesses = (
        term.op
        for term in sweep.iterate_terms()
        if isinstance(term.op, Load) and term.axes >= {*sweep.axes}
    )
    counts = Counter[tuple[Buffer, Index]](
        (access.buffer, access.offset - get_constant_part(access.offset)) for access in accesses
    )
    return max(counts.values(), default=0) if sweep.axes else 0


def _can_hoist_writes(region: Region, first: Sweep) -> bool:
    """Returns whether `first` writes every element, and changes nothing that `region` reads."""
    reads = [term for sweep in region.sweeps for term in sweep.iterate_terms()]
    written = {write.target.access.buffer for write in first.writes}
    if any(isinstance(term.op, Load) and term.op.buffer in written for term in reads):
        return False
    if any(isinstance(term.op, Fold) for term in first.iterate_terms()) or any(
        map(is_scan, region.collect_terms())
    ):
        return False
    is_unmasked = all(get_constant_value(write.mask) for write in first.writes)
    return is_unmasked and all(is_size(axis.extent) for axis in region.axes)


def _is_cached_and_in_memory_order(region: Region, granularity: Granularity) -> bool:
    axes = region.outer + region.sweeps[0].axes
    return (
        estimate_trip_count(axes) <= granularity.cached
        and MemoryOrder.from_region(region).sort(axes) == axes
    )
