"""Peels the borders of a stencil's rows, so the interior has no bounds tests or wraparound."""

from __future__ import annotations

import itertools

from spotweld.graph.dtypes import bool_
from spotweld.graph.nodes import Iota
from spotweld.index.algebra import get_operations, has_known_sign, substitute
from spotweld.index.expr import Axis, Index, get_lower_bound, get_variables
from spotweld.index.shapes import get_free_axes, make_fresh_axis
from spotweld.kernel.blocks import Granularity
from spotweld.kernel.regions import Region, Sweep, estimate_trip_count
from spotweld.kernel.rewriting import Rewriter
from spotweld.kernel.terms import Load, Terms

_MAX_BORDER_WIDTH = 2


def peel_borders(region: Region, terms: Terms, granularity: Granularity) -> Region:
    """Splits each row of a pointwise `region` into an interior sweep and a border sweep."""
    if (
        region.serial
        or not region.outer
        or len(region.sweeps) > 1
        or region.sweeps[0].axes
        or region.sweeps[0].folds
    ):
        return region
    *rows, along = region.outer
    if (
        get_lower_bound(along.extent) < granularity.peeled_row
        or estimate_trip_count(rows) < granularity.threads
    ):
        return region
    tests, indices = _collect_bounds_tests(region, along), region.collect_indices()
    for before, after in itertools.product(range(_MAX_BORDER_WIDTH + 1), repeat=2):
        inside = before + make_fresh_axis(along.extent - before - after)
        if _is_free_of_bounds_logic(tests, indices, along, inside):
            edges = [*range(before), *(along.extent - 1 - distance for distance in range(after))]
            middle, *ends = (
                tuple(map(Rewriter(terms, {along: position}).rewrite_write, region.writes))
                for position in (inside, *edges)
            )
            sweeps = Sweep(get_free_axes((inside,)), (), middle), Sweep((), (), sum(ends, ()))
            return Region(tuple(rows), (), sweeps) if edges else region
    return region


def _collect_bounds_tests(region: Region, along: Axis) -> list[Index]:
    tests: list[Index] = []
    for term in region.collect_terms():
        if isinstance(term.op, Load):
            tests += term.op.margins
        elif isinstance(term.op, Iota) and term.dtype is bool_:
            tests.append(term.op.expression)
    return [test for test in tests if along in get_variables(test)]


def _is_free_of_bounds_logic(
    tests: list[Index], indices: list[Index], along: Axis, inside: Index
) -> bool:
    wrapped = (
        operation
        for index in indices
        for operation in get_operations(index)
        if along in operation.variables
    )
    is_decided = all(has_known_sign(substitute(test, {along: inside})) for test in tests)
    return is_decided and not any(
        get_operations(substitute(operation, {along: inside})) for operation in wrapped
    )
