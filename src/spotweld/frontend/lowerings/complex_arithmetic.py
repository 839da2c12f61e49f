"""Arithmetic and elementary functions of complex numbers.

Branch cuts, infinities and NaN follow Annex G of the C standard, as eager's library does.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from spotweld.frontend.lowerings.arithmetic import hypot
from spotweld.frontend.lowerings.pairs import Complex
from spotweld.frontend.lowerings.reductions import vector_norm
from spotweld.frontend.lowerings.registry import Function, Site, lowers_complex, promote_dtypes
from spotweld.frontend.lowerings.values import NotLoweredError, Value
from spotweld.graph.dtypes import DType, float32

INF, NAN = math.inf, math.nan


def _convert_operand(site: Site, operand: Any, dtype: DType | None = None) -> Complex:
    return Complex.from_operand(site.builder, operand).map_parts(
        lambda part: site.convert_operand(part, dtype)
    )


def register_formula(names: str) -> Callable[[Function], Function]:
    """Registers a function whose arguments are converted to `Complex` in the result's precision."""

    def register(function: Function) -> Function:
        def lower(site: Site, *args: Any, **kwargs: Any) -> Any:
            keywords = {
                name: _convert_operand(site, argument)
                for name, argument in kwargs.items()
                if argument is not None
            }
            return function(*(_convert_operand(site, argument) for argument in args), **keywords)

        lowers_complex(names, is_cheap=True)(lower)
        return function

    return register


@register_formula("add")
def add(x: Complex, y: Complex, alpha: Complex | None = None) -> Complex:
    """Eager multiplies `y` even by an `alpha` of 1, so an infinite part makes the other NaN."""
    return x + (alpha or x.create_like(1)) * y


@register_formula("sub")
def sub(x: Complex, y: Complex, alpha: Complex | None = None) -> Complex:
    return add(x, y, alpha.map_parts(Value.__neg__) if alpha else x.create_like(-1))


register_formula("rsub")(lambda x, y, alpha=None: sub(y, x, alpha))
register_formula("mul")(Complex.__mul__)
register_formula("div.Tensor div.Scalar")(Complex.__truediv__)
register_formula("addcmul")(lambda x, y, z, value=None: x + (value or x.create_like(1)) * y * z)
register_formula("addcdiv")(lambda x, y, z, value=None: x + (value or x.create_like(1)) * y / z)
register_formula("sigmoid_backward")(
    lambda grad, y: grad * ((y.create_like(1) - y) * y).conjugate()
)
register_formula("angle")(lambda z: z.imag.apply("atan2", z.real))
lowers_complex("isnan", is_cheap=True)(lambda site, z: z.real.is_nan() | z.imag.is_nan())


@lowers_complex("complex", is_cheap=True)
def from_parts(site: Site, real: Value, imag: Value) -> Complex:
    return Complex(real.broadcast(site.shape), imag.broadcast(site.shape))


@lowers_complex("polar", is_cheap=True)
def polar(site: Site, size: Value, angle: Value) -> Complex:
    return Complex(size * angle.apply("cos"), size * angle.apply("sin"))


@lowers_complex("eq", is_cheap=True)
def equal(site: Site, left: Any, right: Any) -> Value:
    x, y = (Complex.from_operand(site.builder, operand) for operand in (left, right))
    dtype = promote_dtypes(site, x.real, y.real).computed_as
    x, y = _convert_operand(site, x, dtype), _convert_operand(site, y, dtype)
    return x.real.eq(y.real) & x.imag.eq(y.imag)


lowers_complex("ne", is_cheap=True)(lambda site, left, right: ~equal(site, left, right))


@register_formula("abs")
def magnitude(z: Complex) -> Value:
    return hypot(z.real, z.imag).cast(z.real.dtype)


@lowers_complex("linalg_vector_norm")
def norm(site: Site, z: Complex | Value, *args: Any, **kwargs: Any) -> Value:
    return vector_norm(site, magnitude(_convert_operand(site, z)), *args, **kwargs)


@register_formula("reciprocal")
def reciprocal(z: Complex) -> Complex:
    return z.create_like(1) / z


@register_formula("sgn")
def sgn(z: Complex) -> Complex:
    size = magnitude(z)
    return z.map_parts(lambda part: size.eq(0).where(0, part / size))


def _halve_if_large(x: Value) -> tuple[Value, Value]:
    """Returns whether exp(x) may overflow though the result does not, and x / 2 if so, else `x`."""
    is_large = x > (80 if x.dtype is float32 else 700)
    return is_large, is_large.where(x * 0.5, x)


@register_formula("exp")
def exp(z: Complex) -> Complex:
    x, y = z.real, z.imag
    is_large, exponent = _halve_if_large(x)
    size = exponent.exp()
    phase = Complex(y.apply("cos"), y.apply("sin"))
    result = phase.map_parts(lambda part: part * size * is_large.where(size, 1))
    result = result.replace_where(x.is_infinite() & ~y.is_finite(), size, (x < 0).where(size, NAN))
    return Complex(result.real, y.eq(0).where(y, result.imag))


@register_formula("log")
def log(z: Complex) -> Complex:
    x, y = abs(z.real), abs(z.imag)
    larger, smaller = x.maximum(y), x.minimum(y)
    # Near the unit circle, the two terms of the usual formula would cancel.
    is_near, ratio = (larger > 0.5) & (larger < 2), smaller / larger
    excess = is_near.where(smaller.fma(smaller, (larger - 1) * (larger + 1)), ratio * ratio)
    size = excess.apply("log1p").fma(0.5, is_near.where(1, larger).log())
    size = (x.eq(INF) | y.eq(INF)).where(INF, larger.eq(0).where(-INF, size))
    return Complex(size, z.imag.apply("atan2", z.real))


register_formula("log2")(lambda z: log(z).map_parts(lambda part: part / math.log(2)))
register_formula("log10")(lambda z: log(z).map_parts(lambda part: part / math.log(10)))


@register_formula("sqrt")
def sqrt(z: Complex) -> Complex:
    x, y, shift = z.real, z.imag, 2.0**z.real.dtype.digits
    # Scaling by a square keeps the sum from overflowing, and subnormals from losing digits.
    is_large = (abs(x) > 1) | (abs(y) > 1)
    scale, root = (
        is_large.where(x.create_like(0.25), shift * shift),
        is_large.where(x.create_like(2), 1 / shift),
    )
    scaled = z.map_parts(lambda part: part * scale)
    major = ((abs(scaled.real) + magnitude(scaled)) * 0.5).sqrt() * root
    minor = major.eq(0).where(0, abs(y) / (major + major))
    result = Complex(major, minor).replace_where(x < 0, minor, major)
    result = result.replace_where(y.is_infinite(), INF, INF)
    return Complex(result.real, result.imag.apply("copysign", y))


register_formula("rsqrt")(lambda z: reciprocal(sqrt(z)))
register_formula("sigmoid")(
    lambda z: reciprocal(z.create_like(1) + exp(z.map_parts(Value.__neg__)))
)


def _compute_hyperbolic(z: Complex, first: str, second: str) -> Complex:
    """Returns first(x) cos(y) + i second(x) sin(y). Zero times infinity or NaN gives zero."""
    x, y = z.real, z.imag
    is_large, reduced = _halve_if_large(abs(x))
    reduced, extra_factor = reduced.apply("copysign", x), is_large.where(reduced.exp(), 1)
    parts = []
    for name, trig_factor in ((first, y.apply("cos")), (second, y.apply("sin"))):
        size = reduced.apply(name)
        is_zero = size.eq(0) | trig_factor.eq(0)
        part = size * trig_factor * extra_factor
        parts.append((is_zero & part.is_nan()).where(0, part))
    real, imag = parts
    return Complex((x.is_infinite() & ~y.is_finite()).where(INF, real), imag)


@register_formula("sinh")
def sinh(z: Complex) -> Complex:
    return _compute_hyperbolic(z, "sinh", "cosh")


@register_formula("cosh")
def cosh(z: Complex) -> Complex:
    return _compute_hyperbolic(z, "cosh", "sinh")


register_formula("cos")(lambda z: cosh(z.multiply_by_i()))
register_formula("sin")(lambda z: _swap_parts(sinh(_swap_parts(z))))


def _swap_parts(z: Complex) -> Complex:
    return Complex(z.imag, z.real)


# Eager has the same special cases.
_POWERS: dict[complex, Callable[[Complex], Complex]] = {
    0: lambda z: z.create_like(1),
    1: lambda z: z,
    2: lambda z: z * z,
    3: lambda z: z * z * z,
    -1: reciprocal,
    -2: lambda z: reciprocal(z * z),
    0.5: sqrt,
    -0.5: lambda z: reciprocal(sqrt(z)),
}


@lowers_complex("pow", is_cheap=True)
def power(site: Site, base: Any, exponent: Any) -> Complex:
    z = _convert_operand(site, base)
    if isinstance(exponent, int | float | complex) and exponent in _POWERS:
        return _POWERS[exponent](z).map_parts(lambda part: part.broadcast(site.shape))
    if site.has_library:
        raise NotLoweredError("only ATen gives eager's infinities for a general complex exponent")
    return exp(_convert_operand(site, exponent) * log(z))
