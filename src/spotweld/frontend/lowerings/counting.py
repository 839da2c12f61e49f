"""Ops that count elements, and ops whose result length is such a count."""

from __future__ import annotations

import math

from spotweld.frontend.lowerings.registry import Site, lowers, lowers_without_library
from spotweld.frontend.lowerings.values import NotLoweredError, Operand, Value, concatenate
from spotweld.graph.dtypes import bool_, int64
from spotweld.graph.nodes import Failure
from spotweld.index.expr import Index, get_lower_bound, multiply_indices
from spotweld.index.shapes import get_axes, unflatten


def _count_bins(x: Value, weights: Value | None = None, minlength: Index = 0) -> Value:
    if get_lower_bound(multiply_indices(x.shape)) < 1:
        raise NotLoweredError(f"the input of shape {x.shape} may be empty")
    return (x.cast(int64).reduce("maximum", [0]).maximum(0) + 1).maximum(minlength)


@lowers("bincount", length=_count_bins)
def bincount(site: Site, x: Value, weights: Value | None = None, minlength: Index = 0) -> Value:
    failure = Failure(RuntimeError, "bincount only supports 1-d non-negative integral inputs.")
    bin_indices = (x >= 0).require(x.cast(int64), 0, failure)
    increments = site.convert_fill_value(1) if weights is None else weights
    return site.full(0).scatter(increments.broadcast(x.shape), [bin_indices], "add", x >= 0)


@lowers("histc.default")
def histc(site: Site, x: Value, bins: Index = 100, min: Operand = 0, max: Operand = 0) -> Value:
    """Counts in int64, since a float count would stop increasing at its precision limit."""
    if not (site.on_cpu and x.dtype.is_float and x.dtype is x.dtype.computed_as):
        raise NotLoweredError
    edges = [x.dtype.round(bound) for bound in (min, max) if isinstance(bound, int | float)]
    if len(edges) < 2 or not 0 < x.dtype.round(edges[1] - edges[0]) < math.inf:
        raise NotLoweredError("min and max must be constants with a finite, positive difference")
    lower_bound, upper_bound = map(x.create_like, edges)
    is_within = (x >= lower_bound) & (x <= upper_bound)
    bin_indices = (
        is_within.where((x - lower_bound) * bins / (upper_bound - lower_bound), 0)
        .minimum(bins)
        .cast(int64)
    )
    counts = bin_indices.create_like(0, site.shape)
    return counts.scatter(
        bin_indices.create_like(1), [bin_indices.minimum(bins - 1)], "add", is_within
    )


@lowers("nonzero_static")
def nonzero_static(site: Site, x: Value, size: Index, fill_value: int = -1) -> Value:
    is_nonzero = x.cast(bool_).flatten()
    output_rows = (is_nonzero.cast(int64).scan("add", 0) - 1).expand_rank(0, 2)
    positions = unflatten(get_axes(output_rows.shape)[0], x.shape)
    coordinates = concatenate([x.iota(position, output_rows.shape) for position in positions], 1)
    is_written = is_nonzero.expand_rank(0, 2) & (output_rows < size)
    column = get_axes(coordinates.shape)[1]
    return site.full(fill_value).scatter(
        coordinates, [is_written.where(output_rows, 0), column], mask=is_written
    )


@lowers_without_library(
    "nonzero.default", length=lambda x: x.cast(bool_).cast(int64).flatten().sum([0])
)
def nonzero(site: Site, x: Value) -> Value:
    return nonzero_static(site, x, site.shape[0])


def _sum_repeats(repeats: Value, output_size: Index | None = None) -> Value:
    return _require_nonnegative(repeats).sum([0])


def _require_nonnegative(repeats: Value) -> Value:
    failure = Failure(RuntimeError, "repeats can not be negative")
    return (repeats >= 0).require(repeats.cast(int64), 0, failure)


@lowers_without_library("repeat_interleave.Tensor", length=_sum_repeats)
def repeat_interleave(site: Site, repeats: Value, output_size: Index | None = None) -> Value:
    """Repeats index i `repeats[i]` times. Each output is the number of runs that end before it."""
    ends, length = _require_nonnegative(repeats).scan("add", 0), site.shape[0]
    is_within = ends < length
    end_counts = site.full(0).scatter(
        is_within.cast(site.dtype), [is_within.where(ends, 0)], "add", is_within
    )
    failure = Failure(RuntimeError, "allocated size does not match required size")
    return _sum_repeats(repeats).eq(length).require(end_counts.scan("add", 0), 0, failure)
