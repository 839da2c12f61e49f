"""Distances between all pairs of points."""

from __future__ import annotations

import math

from spotweld.frontend.lowerings.arithmetic import sign
from spotweld.frontend.lowerings.products import MAX_UNTILED_SIZE, lower_matmul
from spotweld.frontend.lowerings.reductions import vector_norm
from spotweld.frontend.lowerings.registry import Site, lowers
from spotweld.frontend.lowerings.values import NotLoweredError, Value
from spotweld.graph.dtypes import float64, int64
from spotweld.index.expr import hint
from spotweld.index.shapes import get_axes


def _compute_differences(x: Value, y: Value) -> Value:
    rows = x.widen().reshape((*x.shape[:-1], 1, x.shape[-1]))
    return rows - y.reshape((*y.shape[:-2], 1, *y.shape[-2:]))


@lowers("_cdist_forward")
def cdist(site: Site, x: Value, y: Value, p: float, compute_mode: int | None) -> Value:
    if p == 2 and compute_mode != 2 and max(hint(x.shape[-2]), hint(y.shape[-2])) > 25:
        return euclidean(site, x, y)
    return vector_norm(site, _compute_differences(x, y), p, -1)


@lowers("_euclidean_dist", is_product=True)
def euclidean(site: Site, x: Value, y: Value) -> Value:
    """Uses a matmul as eager does, unless the points in `x` have few coordinates."""
    if hint(x.shape[-1]) <= MAX_UNTILED_SIZE:
        return vector_norm(site, _compute_differences(x, y), 2, -1)
    x, y = (operand.broadcast((*site.shape[:-2], *operand.shape[-2:])) for operand in (x, y))
    y = y.transpose()
    first, second = (
        (operand.widen() * operand.widen()).sum([operand.rank - offset])
        for operand, offset in ((x, 1), (y, 2))
    )
    return lower_matmul(site, x, y).fma(-2, first + second).maximum(0).sqrt()


@lowers("_cdist_backward")
def cdist_backward(site: Site, grad: Value, x: Value, y: Value, p: float, distance: Value) -> Value:
    if p not in (1, 2, math.inf):
        raise NotLoweredError(f"its norm is of order {p}")
    differences = _compute_differences(x, y)
    grad, distance = (
        operand.widen().expand_rank(0, operand.rank + 1) for operand in (grad, distance)
    )
    signs = sign(differences)
    if p == 2:
        terms = distance.eq(0).where(0, differences * (grad / distance))
    else:
        terms = grad * (signs if p == 1 else abs(differences).eq(distance).where(signs, 0))
    return terms.sum([terms.rank - 2])


@lowers("_pdist_forward")
def pdist(site: Site, x: Value, p: float = 2) -> Value:
    """Enumerated in reverse, the pairs of rows of `x` fill a triangle in row-major order."""
    (points, width), (pairs,) = x.shape, site.shape
    if site.has_library and hint(width) > MAX_UNTILED_SIZE:
        raise NotLoweredError(f"ATen is faster for points with {width} coordinates")
    reverse_index = x.iota(pairs - 1 - get_axes(site.shape)[0], site.shape)
    row = (((reverse_index.cast(float64) * 8 + 1).sqrt() - 1) * 0.5).cast(int64)
    column = reverse_index - (row * (row + 1)).apply("shift_right", 1)
    shape = (pairs, width)
    first, second = (
        x.widen().read_at(shape, [point_index.expand_rank(0, 2), get_axes(shape)[1]])
        for point_index in (-row + (points - 2), -column + (points - 1))
    )
    return vector_norm(site, first - second, p, 1)
