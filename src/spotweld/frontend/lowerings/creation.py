"""New tensors: constants, ranges, copies and conversions."""

from __future__ import annotations

from typing import Any

from spotweld.frontend.lowerings.registry import Site, lowers
from spotweld.frontend.lowerings.values import NotLoweredError, Operand, Value
from spotweld.graph.dtypes import DType, float64, int64
from spotweld.index.expr import Index
from spotweld.index.shapes import get_axes


def _require_pageable(options: dict[str, Any]) -> None:
    if options.get("pin_memory"):
        raise NotLoweredError("its result is in pinned memory")


def _make_fill_lowering(fill: int | None = None, position: int = 0) -> Any:
    """Returns a lowering that fills with `fill`, or if that is None, with argument `position`."""

    def lower(site: Site, *args: Any, **options: Any) -> Value:
        _require_pageable(options)
        return site.full(args[position] if fill is None else fill)

    return lower


lowers("zeros zeros_like new_zeros zero", is_cheap=True)(_make_fill_lowering(0))
lowers("ones ones_like new_ones", is_cheap=True)(_make_fill_lowering(1))
lowers("scalar_tensor", is_cheap=True)(_make_fill_lowering(position=0))
lowers("full full_like fill", is_cheap=True)(_make_fill_lowering(position=1))
lowers("new_full", is_cheap=True)(_make_fill_lowering(position=2))
_EMPTY = "empty empty_like empty_strided empty_permuted new_empty new_empty_strided"
lowers(_EMPTY, is_cheap=True, keeps_call=True)(_make_fill_lowering(0))


@lowers("clone _to_copy lift_fresh_copy prims::convert_element_type", is_cheap=True)
def convert(site: Site, x: Value, *args: Any, **options: Any) -> Value:
    _require_pageable(options)
    return x


@lowers("copy", is_cheap=True)
def copy(site: Site, destination: Value, source: Operand, non_blocking: bool = False) -> Value:
    return destination.create_like(source)


@lowers("_assert_tensor_metadata")
def assert_tensor_metadata(site: Site, *args: Any, **kwargs: Any) -> None:
    return None


def _create_iota(site: Site, expression: Index) -> Value:
    return Value(site.builder, site.builder.iota(expression, site.shape))


@lowers("arange", is_cheap=True)
def arange(site: Site, *bounds: Any, **options: Any) -> Value:
    _require_pageable(options)
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    (position,) = get_axes(site.shape)
    if not any(isinstance(operand, float | Value) for operand in (start, step)):
        return _create_iota(site, start + step * position)
    return (
        _create_iota(site, position)
        .cast(float64 if site.dtype.is_float else int64)
        .fma(step, start)
    )


@lowers("prims::iota", is_cheap=True)
def iota(site: Site, length: Any, *, start: Any, step: Any, **options: Any) -> Value:
    return arange(site, start, None, step)


def _compute_linspace(site: Site, start: Operand, end: Operand, dtype: DType) -> Value:
    """Steps from the nearer of `start` and `end`, so that both endpoints are exact.

    Eager rounds every intermediate to `dtype`.
    """

    def round_to_dtype(operand: Operand) -> Value:
        return site.convert_operand(operand, dtype)

    first, last = (
        round_to_dtype(site.convert_fill_value(start)),
        round_to_dtype(site.convert_fill_value(end)),
    )
    (steps,), counter = site.shape, _create_iota(site, get_axes(site.shape)[0])
    if steps == 1:
        return first
    step = round_to_dtype(round_to_dtype(last - first) / round_to_dtype(steps - 1))
    is_near_start = counter * 2 + 1 < steps
    count, origin = (
        round_to_dtype(is_near_start.where(counter, counter - (steps - 1))),
        is_near_start.where(first, last),
    )
    return (
        count.fma(step, origin) if count.dtype is dtype else round_to_dtype(count * step) + origin
    )


@lowers("linspace", is_cheap=True)
def linspace(site: Site, start: Operand, end: Operand, steps: Any, **options: Any) -> Value:
    _require_pageable(options)
    return _compute_linspace(site, start, end, site.dtype if site.dtype.is_float else float64)


@lowers("logspace", is_cheap=True)
def logspace(
    site: Site, start: Operand, end: Operand, steps: Any, base: float = 10, **options: Any
) -> Value:
    _require_pageable(options)
    if not site.dtype.is_float:
        raise NotLoweredError(f"truncation to {site.dtype} needs a power bitwise equal to eager's")
    exponents = _compute_linspace(site, start, end, float64)
    return exponents.create_like(base).apply("pow", exponents)


@lowers("eye", is_cheap=True)
def eye(site: Site, *sizes: Any, **options: Any) -> Value:
    _require_pageable(options)
    row, column = get_axes(site.shape)
    return _create_iota(site, row - column).eq(0)


@lowers("_local_scalar_dense", keeps_call=True)
def item(site: Site, x: Value) -> Value:
    """Keeps the scalar in the graph, so a float that only kernels use never reaches Python."""
    return Value(site.builder, x.reshape(()).cast(float64).node, is_number=True)
