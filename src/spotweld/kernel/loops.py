"""Sorts a region's loops into memory order, and simplifies and coalesces them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from functools import cmp_to_key

from spotweld.index.algebra import get_stride, substitute
from spotweld.index.expr import Axis, Index, Variable, get_variables, is_size, sum_indices
from spotweld.index.shapes import (
    estimate_stride,
    find_simplifying_split,
    get_lookups,
    make_fresh_axis,
)
from spotweld.kernel.regions import Region, Sweep, estimate_trip_count
from spotweld.kernel.rewriting import Rewriter
from spotweld.kernel.terms import Fold, Load, Term, Terms

# A scattered write costs more than a scattered read.
_WRITE_WEIGHT = 3


class MemoryOrder:
    """Ranks axes by the strides of accesses, weighting each access by its size in bytes."""

    def __init__(self, reads: Iterable[Term], writes: Iterable[Term] = ()):
        weighted = [(term, 1) for term in reads] + [(term, _WRITE_WEIGHT) for term in writes]
        self._votes = [
            (
                _approximate_offset(term),
                weight * term.dtype.bytes * estimate_trip_count(tuple(term.axes)),
            )
            for term, weight in weighted
            if isinstance(term.op, Load) and len(term.axes) > 1
        ]

    @classmethod
    def from_region(cls, region: Region) -> MemoryOrder:
        return cls(region.collect_terms(), [write.target for write in region.writes])

    def sort(self, axes: Sequence[Axis]) -> tuple[Axis, ...]:
        """Sorts `axes` slowest first. Axes that no access distinguishes keep their order."""
        return tuple(sorted(axes, key=cmp_to_key(self._compare)))

    def _compare(self, first: Axis, second: Axis) -> int:
        balance = 0
        for offset, weight in self._votes:
            if first in get_variables(offset) and second in get_variables(offset):
                difference = estimate_stride(offset, second) - estimate_stride(offset, first)
                balance += weight * ((difference > 0) - (difference < 0))
        return balance


def _approximate_offset(load: Term) -> Index:
    """Returns the offset of `load`, with each lookup replaced by the sum of its axes."""
    offset = load.access.offset
    return substitute(
        offset,
        {
            lookup: sum_indices(load.operands[lookup.number].axes)
            for lookup in get_lookups((offset,))
        },
    )


def canonicalize_loops(region: Region, terms: Terms) -> Region:
    """Splits axes to remove divisions, sorts the loops, and joins those that are contiguous."""
    indices = region.collect_indices()
    while split := next(filter(None, (_find_axis_split(index, region) for index in indices)), None):
        region = Rewriter(terms, split).rewrite_region(region)
        indices = region.collect_indices()
    if len(region.axes) < 2:
        return region
    order = MemoryOrder.from_region(region)
    sweeps = [Sweep(order.sort(sweep.axes), sweep.folds, sweep.writes) for sweep in region.sweeps]
    region = Region(order.sort(region.outer), region.serial, tuple(sweeps))
    joins = _find_coalescible_axes(region, indices)
    return Rewriter(terms, joins).rewrite_region(region) if joins else region


def _find_axis_split(index: Index, region: Region) -> dict[Variable, Index]:
    split = find_simplifying_split(index)
    # A scan has one axis, and a ragged block must keep the axis that its extent depends on.
    scanned = (term.fold.over for term in region.collect_terms() if split and is_scan(term))
    return {} if split.keys() & _collect_extent_variables(region).union(*scanned) else split


def _collect_extent_variables(region: Region) -> set[Variable]:
    return {variable for axis in region.axes for variable in get_variables(axis.extent)}


def is_scan(term: Term) -> bool:
    return isinstance(term.op, Fold) and term.op.is_running


def _find_coalescible_axes(region: Region, indices: list[Index]) -> dict[Variable, Index]:
    """Returns a substitution that coalesces each pair of axes contiguous in all `indices`."""
    nests = [region.outer, region.serial, *(sweep.axes for sweep in region.sweeps)]
    folded = [term.op.over for term in region.collect_terms() if isinstance(term.op, Fold)]

    def can_coalesce(slow: Axis, fast: Axis) -> bool:
        if any((slow in nest) != (fast in nest) for nest in (*nests, *folded)):
            return False
        steps = ((get_stride(index, slow), get_stride(index, fast)) for index in indices)
        return is_size(slow.extent * fast.extent) and all(
            step is not None and stride == step * fast.extent for stride, step in steps
        )

    values: dict[Variable, Index] = {}
    for nest in dict.fromkeys(nests):
        for slow, fast in itertools.pairwise(nest):
            # The slow axis may already be coalesced with others, in this nest or another.
            joined = values.get(slow, slow)
            if isinstance(joined, Axis) and fast not in values and can_coalesce(slow, fast):
                values[slow], values[fast] = 0, make_fresh_axis(joined.extent * fast.extent)
    return values


def find_strided_accesses(region: Region, along: Axis, max_stride: int) -> list[Term]:
    """Returns the unmasked affine accesses whose stride on `along` exceeds `max_stride`."""
    masked = {write.target for write in region.writes if write.mask.axes or write.mask.operands}
    written = {write.target for write in region.writes}
    read = {term for sweep in region.sweeps for term in sweep.iterate_terms()}
    special = masked | (written & read)
    return [
        term
        for term in region.collect_terms()
        if isinstance(term.op, Load) and not (term.operands or term.op.margins or term in special)
        if get_stride(term.op.offset, along) is not None
        if estimate_stride(term.op.offset, along) > max_stride
    ]


def find_transposed_accesses(
    region: Region, max_stride: int, min_extent: int
) -> tuple[Axis | None, tuple[Term, ...]]:
    """Finds accesses that are strided on the last outer axis but contiguous on another one.

    Returns that axis, whose estimated extent is at least `min_extent`, and up to four accesses.
    """
    if len(region.outer) < 2 or estimate_trip_count(region.outer[-1:]) < 8:
        return None, ()
    *others, along = region.outer
    scattered = find_strided_accesses(region, along, max_stride)
    for across in reversed(others):
        contiguous = tuple(
            term for term in scattered if get_stride(term.access.offset, across) == 1
        )
        if contiguous and estimate_trip_count((across,)) >= min_extent:
            return across, contiguous[:4]
    return None, ()


def find_vectorizable_axes(region: Region) -> list[Axis]:
    """Returns the outer axes whose lanes would all have the same inner trip count."""
    pinned = _collect_extent_variables(region)
    return [axis for axis in region.outer if axis not in pinned]
