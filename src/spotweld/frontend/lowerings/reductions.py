"""Reductions and scans."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from spotweld.frontend.lowerings.registry import Site, lowers
from spotweld.frontend.lowerings.values import NotLoweredError, Operand, Value
from spotweld.graph.dtypes import bool_, float32, float64, uint8
from spotweld.graph.nodes import Failure
from spotweld.index.shapes import get_axes

Dims: TypeAlias = "int | Sequence[int] | None"
_EMPTY_TENSOR = Failure(RuntimeError, "an empty tensor has no largest or smallest element")
_EMPTY_DIMENSION = Failure(IndexError, "an empty dimension has no largest or smallest element")


def normalize_dims(x: Value, dim: Dims) -> list[int]:
    """Returns the sorted dimensions of `x` that `dim` selects: all, for None or an empty list."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return sorted(map(x.normalize_dim, dims)) if x.shape else []


def _reduce_extremum(x: Value, name: str, dim: Dims) -> Value:
    """Reduces `x` to a max, min or its index. An empty reduction raises at run time."""
    dimensions, failure = (
        normalize_dims(x, dim),
        _EMPTY_TENSOR if dim in (None, []) else _EMPTY_DIMENSION,
    )
    if x.count(dimensions) == 0:
        raise NotLoweredError("a dimension is empty")
    result = x.reduce(name, dimensions)
    return x.guard(x.count(dimensions) - 1, ()).require(result, 0, failure)


@lowers("sum", is_cheap=True)
def sum_(site: Site, x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return site.convert_operand(x).sum(normalize_dims(x, dim))


@lowers("nansum")
def nansum(site: Site, x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return sum_(site, x.is_nan().where(0, x), dim)


@lowers("mean", is_cheap=True)
def mean(site: Site, x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return x.cast(site.dtype.computed_as).mean(normalize_dims(x, dim))


@lowers("prod")
def prod(site: Site, x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return site.convert_operand(x).reduce("mul", normalize_dims(x, dim))


@lowers("count_nonzero")
def count_nonzero(site: Site, x: Value, dim: Dims = None) -> Value:
    return sum_(site, x.cast(bool_), dim)


def _register_logical(name: str, fold: str) -> None:
    def lower(site: Site, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        # Only for `any` and `all` does an empty list select no dimension.
        return x.cast(bool_).reduce(fold, [] if dim == [] else normalize_dims(x, dim))

    lowers(name)(lower)


_register_logical("any", "or")
_register_logical("all", "and")


def _register_extreme(name: str, fold: str) -> None:
    def lower_value(site: Site, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        return _reduce_extremum(x.widen(), fold, dim)

    def lower_index(site: Site, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        ordered = x.cast(uint8) if x.dtype is bool_ else x.widen()
        return _reduce_extremum(ordered, f"arg{name}", dim)

    def lower_value_and_index(
        site: Site, x: Value, dim: int, keepdim: bool = False
    ) -> tuple[Value, Value]:
        return lower_value(site, x, dim), lower_index(site, x, dim)

    def lower_cumulative(site: Site, x: Value, dim: int) -> tuple[Value, Value]:
        x, dim = x.widen(), x.normalize_dim(dim)
        best = x.scan(fold, dim)
        steps = x.iota(get_axes(x.shape)[dim] if x.shape else 0, x.shape)
        return best, (x.eq(best) | x.is_nan()).where(steps, 0).scan("maximum", dim)

    lowers(f"a{name} {name}.default")(lower_value)
    lowers(f"arg{name}")(lower_index)
    lowers(f"{name}.dim")(lower_value_and_index)
    lowers(f"cum{name}")(lower_cumulative)


_register_extreme("max", "maximum")
_register_extreme("min", "minimum")


@lowers("aminmax")
def aminmax(site: Site, x: Value, dim: Dims = None, keepdim: bool = False) -> list[Value]:
    return [_reduce_extremum(x.widen(), fold, dim) for fold in ("minimum", "maximum")]


@lowers("logsumexp")
def logsumexp(site: Site, x: Value, dim: Dims, keepdim: bool = False) -> Value:
    x, dimensions = site.convert_operand(x), normalize_dims(x, dim)
    max_value = x.reduce("maximum", dimensions)
    shift = max_value.is_infinite().where(0, max_value)
    return (x - shift).exp().sum(dimensions).log() + shift


def _compute_moments(x: Value, dim: Dims, correction: Operand | None) -> tuple[Value, Value]:
    """Returns the variance and the mean of `x` over `dim`, in float64."""
    dimensions, wide = normalize_dims(x, dim), x.widen().cast(float64)
    count = x.count(dimensions)
    if x.dtype is float64:
        origin = x.mean(dimensions)
    else:
        # Float64's extra precision allows one pass, with deviations from any element of the data.
        origin = x.take_first(dimensions).widen().cast(float64)
    deviations = wide - origin
    total = deviations.sum(dimensions)
    mean_offset = total / count
    squared_deviations = (
        (-mean_offset).fma(total, (deviations * deviations).sum(dimensions)).maximum(0)
    )
    degrees_of_freedom = (
        origin.create_like(count, ()) - (1 if correction is None else correction)
    ).maximum(0)
    return squared_deviations / degrees_of_freedom, origin + mean_offset


def _register_variance(name: str, is_root: bool) -> None:
    def lower_with_mean(
        site: Site, x: Value, dim: Dims = None, correction: Any = None, keepdim: bool = False
    ) -> tuple[Value, Value]:
        variance, mean_value = _compute_moments(x, dim, correction)
        return variance.sqrt() if is_root else variance, mean_value

    lowers(f"{name}_mean.correction")(lower_with_mean)
    lowers(f"{name}.correction")(lambda *args, **kwargs: lower_with_mean(*args, **kwargs)[0])


_register_variance("var", is_root=False)
_register_variance("std", is_root=True)


@lowers("linalg_vector_norm norm.Scalar norm.ScalarOpt_dim")
def vector_norm(
    site: Site, x: Value, ord: Any = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    if not isinstance(ord, int | float | None):
        raise NotLoweredError("the norm's order is not known until run time")
    x, dimensions = site.convert_operand(x), normalize_dims(x, dim)
    if ord == 0:
        return x.ne(0).cast(x.dtype).sum(dimensions)
    if ord == 1 or x.count(dimensions) == 1:
        return abs(x).sum(dimensions)
    if ord is None or ord == 2:
        return (x * x).sum(dimensions).sqrt()
    if math.isinf(ord):
        return _reduce_extremum(abs(x), "maximum" if ord > 0 else "minimum", dim)
    return abs(x).apply("pow", ord).sum(dimensions).apply("pow", 1 / ord)


@lowers("dist")
def dist(site: Site, x: Value, y: Value, p: float = 2) -> Value:
    return vector_norm(site, site.convert_operand(x) - site.convert_operand(y), p)


def _register_cumulative(name: str, fold: str) -> None:
    def lower(site: Site, x: Value, dim: int, dtype: Any = None) -> Value:
        x = site.convert_operand(x)
        x = x.cast(float64) if site.dtype is float32 else x
        # A running sum starts from +0.0, which clears the sign of a leading -0.0.
        return (x + 0 if fold == "add" else x).scan(fold, x.normalize_dim(dim))

    lowers(name)(lower)


_register_cumulative("cumsum", "add")
_register_cumulative("cumprod", "mul")


@lowers("logcumsumexp _logcumsumexp")
def logcumsumexp(site: Site, x: Value, dim: int) -> Value:
    return x.widen().cast(float64).scan("logaddexp", x.normalize_dim(dim))
