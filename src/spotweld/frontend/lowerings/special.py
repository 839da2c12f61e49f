"""Special functions for float32 and narrower dtypes, from series evaluated in float64."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import statistics
from collections.abc import Callable, Sequence

import numpy

from spotweld.frontend.lowerings.arithmetic import compute_integer_power
from spotweld.frontend.lowerings.registry import Site, lowers, pointwise
from spotweld.frontend.lowerings.values import NotLoweredError, Value
from spotweld.graph.dtypes import float32, float64

Formula = Callable[[Value], Value]

# B2, B4, ... B14, which give the asymptotic series of the gamma functions.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
# The recurrence shifts an argument up by this many steps, to where those series have converged.
_STEPS = 8
# The argument at which the Bessel functions switch from the power series to the asymptotic one.
_BESSEL_THRESHOLD = 12
# The same threshold for K, whose power series has more cancellation.
_BESSEL_K_THRESHOLD = 9
_MAX_POLYGAMMA_ORDER = 8
# Half the range of the variable in which the normal quantile is fitted, enough for any float32.
_QUANTILE_SPAN = 2.0


def _widen_to_float64(x: Value) -> Value:
    if x.dtype is float64:
        raise NotLoweredError("its series is not accurate enough for float64")
    return x.cast(float64)


def _register_in_float64(names: str) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        pointwise(names)(lambda x: formula(_widen_to_float64(x)))
        return formula

    return register


def _evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluates the polynomial at `x`. `coefficients` starts with the constant term."""
    *lower, leading = coefficients
    return functools.reduce(
        lambda total, coefficient: total.fma(x, coefficient), lower[::-1], x.create_like(leading)
    )


def _reflect_argument(x: Value) -> tuple[Value, Value]:
    """Returns 1 - x if `x` is negative, else `x`, and pi * (x - round(x))."""
    return (x < 0).where(1 - x, x), (x - x.apply("round")) * math.pi


@_register_in_float64("lgamma")
def lgamma(x: Value) -> Value:
    positive, angle = _reflect_argument(x)
    shifted = positive + _STEPS
    # Dividing each factor by `shifted` keeps their product from overflowing.
    inverse = 1 / shifted
    rising = functools.reduce(operator.mul, ((positive + k) * inverse for k in range(_STEPS)))
    terms = [bernoulli / (2 * k * (2 * k - 1)) for k, bernoulli in enumerate(_BERNOULLI, 1)]
    tail = _evaluate_polynomial(inverse * inverse, terms).fma(inverse, math.log(2 * math.pi) / 2)
    direct = (positive - 0.5).fma(shifted.log(), tail - shifted) - rising.log()
    mirrored = (math.pi / abs(angle.apply("sin"))).log() - direct
    result = (x.eq(1) | x.eq(2)).where(0, (x < 0).where(mirrored, direct))
    return x.is_infinite().where(math.inf, result)


@_register_in_float64("digamma")
def digamma(x: Value) -> Value:
    positive, angle = _reflect_argument(x)
    inverse = 1 / (positive + _STEPS)
    terms = [0, *(bernoulli / (2 * k) for k, bernoulli in enumerate(_BERNOULLI, 1))]
    recurrence_sum = functools.reduce(operator.add, (1 / (positive + k) for k in range(1, _STEPS)))
    tail = inverse.fma(0.5, _evaluate_polynomial(inverse * inverse, terms))
    direct = -inverse.log() - tail - recurrence_sum - 1 / positive
    mirrored = angle.eq(0).where(math.nan, direct - math.pi / angle.apply("tan"))
    return (x < 0).where(mirrored, direct)


@lowers("polygamma", is_cheap=True)
def polygamma(site: Site, order: int, x: Value) -> Value:
    if not isinstance(order, int) or not 0 <= order <= _MAX_POLYGAMMA_ORDER:
        raise NotLoweredError("its order is too high, or is not known until run time")
    x = _widen_to_float64(site.convert_operand(x))
    if order == 0:
        return digamma(x)
    (positive, angle), sign, steps = _reflect_argument(x), (-1) ** (order + 1), _STEPS + order
    # The sum of (positive + k) ** -(order + 1): its first terms, and the Euler-Maclaurin tail.
    inverse = 1 / (positive + steps)
    tail_coefficients = [
        bernoulli * math.perm(order + 2 * k - 1, 2 * k - 1) / math.factorial(2 * k)
        for k, bernoulli in enumerate(_BERNOULLI, 1)
    ]
    total = inverse.fma(
        0.5, _evaluate_polynomial(inverse * inverse, [1 / order, *tail_coefficients])
    )
    total *= compute_integer_power(inverse, order)
    total = sum((compute_integer_power(1 / (positive + k), order + 1) for k in range(steps)), total)
    direct = total * float(sign * math.factorial(order))
    # Eager's first derivative does not reduce its angle, and so is finite at the poles.
    cotangent = 1 / (x * math.pi if order == 1 else angle).apply("tan")
    mirrored = direct * -sign
    mirrored -= _evaluate_polynomial(cotangent, _compute_cotangent_derivative(order)) * math.pi ** (
        order + 1
    )
    is_pole = x.eq(0) if order == 1 else (x <= 0) & x.eq(x.apply("floor"))
    return is_pole.where(sign * math.inf, (x < 0).where(mirrored, direct))


def _compute_cotangent_derivative(order: int) -> list[float]:
    """Returns derivative `order` of cot as a polynomial in cot, from cot' = -1 - cot ** 2."""
    series = numpy.polynomial.Polynomial([0, 1])
    for _ in range(order):
        series = series.deriv() * numpy.polynomial.Polynomial([-1, 0, -1])
    return [*map(float, series.coef)]


@functools.cache
def _fit_quantile_series() -> list[float]:
    """Fits erfinv(x) / x as a polynomial in log(2 - log(1 - x ** 2)), scaled to [-1, 1]."""

    def compute_ratio(position: float) -> float:
        product = math.exp(2 - 2 * math.exp((position + 1) * _QUANTILE_SPAN))
        x = math.sqrt(1 - product)
        return -statistics.NormalDist().inv_cdf(product / (1 + x) / 2) / (x * math.sqrt(2))

    series = numpy.polynomial.chebyshev.chebinterpolate(numpy.vectorize(compute_ratio), 20)
    return [*map(float, numpy.polynomial.chebyshev.cheb2poly(series))]


def _compute_erfinv(x: Value, one_minus_square: Value) -> Value:
    logarithm = (1 - one_minus_square.cast(float32).log() * 0.5).log()
    position = logarithm.cast(float64) / _QUANTILE_SPAN - 1
    return x * one_minus_square.eq(0).where(
        math.inf, _evaluate_polynomial(position, _fit_quantile_series())
    )


_register_in_float64("erfinv")(lambda x: _compute_erfinv(x, (1 - x) * (1 + x)))
_register_in_float64("special_ndtri")(
    lambda p: _compute_erfinv(2 * p - 1, 4 * p * (1 - p)) * math.sqrt(2)
)


def _compute_asymptotic_erfcx(x: Value) -> Value:
    """Returns exp(x**2) * erfc(x) for an `x` so large that the factors leave float64's range."""
    return _evaluate_polynomial(1 / (x * x), [1, -1 / 2, 3 / 4, -15 / 8]) / (x * math.sqrt(math.pi))


@_register_in_float64("special_erfcx")
def erfcx(x: Value) -> Value:
    return (x > 25).where(_compute_asymptotic_erfcx(x), (x * x).exp() * x.apply("erfc"))


@_register_in_float64("special_log_ndtr")
def log_ndtr(x: Value) -> Value:
    t = abs(x) * math.sqrt(0.5)
    tail = t.apply("erfc") * 0.5
    below = (t > 25).where(_compute_asymptotic_erfcx(t) * 0.5, tail).log() - (t > 25).where(
        t * t, 0
    )
    return (x < 0).where(below, (-tail).apply("log1p"))


def _compute_power_series(order: int) -> list[float]:
    return [1 / (4**k * math.factorial(k) * math.factorial(k + order)) for k in range(28)]


def _compute_asymptotic_series(order: int) -> list[float]:
    ratios = (((2 * k - 1) ** 2 - 4 * order) / (8 * k) for k in range(1, 16))
    return list(itertools.accumulate(ratios, operator.mul, initial=1.0))


def _evaluate_logarithmic_series(order: int, x: Value, square: Value) -> Value:
    """Evaluates the series common to Bessel Y and K. `square` is x ** 2 or its negative."""
    digammas = list(itertools.accumulate((1 / k for k in range(1, 30)), initial=-numpy.euler_gamma))
    coefficients = _compute_power_series(order)
    weighted = [
        coefficient * (digammas[k] + digammas[k + order]) / 2
        for k, coefficient in enumerate(coefficients)
    ]
    series = _evaluate_polynomial(square, coefficients) * (x * 0.5).log() - _evaluate_polynomial(
        square, weighted
    )
    return series * (x * 0.5) if order else series


def _compute_bessel(order: int, is_first_kind: bool, x: Value) -> Value:
    size = abs(x) if is_first_kind else x
    if is_first_kind:
        series_value = _evaluate_polynomial(-x * x, _compute_power_series(order)) * (
            size * 0.5 if order else 1
        )
    else:
        series_value = (
            _evaluate_logarithmic_series(order, x, -x * x) - (1 / x if order else 0)
        ) * (2 / math.pi)
    even, odd = (
        _evaluate_polynomial(-1 / (x * x), _compute_asymptotic_series(order)[n::2]) for n in (0, 1)
    )
    phase = size - (2 * order + (1 if is_first_kind else 3)) * math.pi / 4
    wave = even * phase.apply("cos") + odd / size * phase.apply("sin")
    asymptotic_value = wave / (size * (math.pi / 2)).sqrt()
    result = (size <= _BESSEL_THRESHOLD).where(series_value, asymptotic_value)
    if is_first_kind:
        return (x < 0).where(-result, result) if order else result
    return x.eq(0).where(-math.inf, result)


def _compute_bessel_k(order: int, is_scaled: bool, x: Value) -> Value:
    """The modified Bessel function K of `order`, times exp(x) if `is_scaled`."""
    series_value = _evaluate_logarithmic_series(order, x, x * x)
    series_value = series_value + 1 / x if order else -series_value
    asymptotic_value = (
        _evaluate_polynomial(-1 / x, _compute_asymptotic_series(order)) / (x * (2 / math.pi)).sqrt()
    )
    series_value, asymptotic_value = (
        (series_value * x.exp(), asymptotic_value)
        if is_scaled
        else (series_value, asymptotic_value * (-x).exp())
    )
    return x.eq(0).where(math.inf, (x <= _BESSEL_K_THRESHOLD).where(series_value, asymptotic_value))


def _compute_bessel_i(order: int, is_scaled: bool, x: Value) -> Value:
    """The modified Bessel function I of `order` 0 or 1, times exp(-|x|) if `is_scaled`."""
    size = abs(x)
    series_value = _evaluate_polynomial(x * x, _compute_power_series(order)) * (
        size * 0.5 if order else 1
    )
    asymptotic_value = (
        _evaluate_polynomial(1 / size, _compute_asymptotic_series(order))
        / (size * (2 * math.pi)).sqrt()
    )
    series_value, asymptotic_value = (
        (series_value * (-size).exp(), asymptotic_value)
        if is_scaled
        else (series_value, asymptotic_value * size.exp())
    )
    result = (size <= _BESSEL_THRESHOLD).where(series_value, asymptotic_value)
    return result.apply("copysign", x) if order else result


for _order, _name in enumerate(("i0", "special_i1")):
    _names = f"{_name} special_modified_bessel_i{_order}"
    _register_in_float64(_names)(functools.partial(_compute_bessel_i, _order, False))
    _register_in_float64(f"special_i{_order}e")(functools.partial(_compute_bessel_i, _order, True))
    _register_in_float64(f"special_bessel_j{_order}")(
        functools.partial(_compute_bessel, _order, True)
    )
    _register_in_float64(f"special_bessel_y{_order}")(
        functools.partial(_compute_bessel, _order, False)
    )
    for _prefix in ("", "scaled_"):
        _formula = functools.partial(_compute_bessel_k, _order, bool(_prefix))
        _register_in_float64(f"special_{_prefix}modified_bessel_k{_order}")(_formula)


@pointwise("special_spherical_bessel_j0")
def spherical_bessel_j0(x: Value) -> Value:
    return x.eq(0).where(1, x.is_infinite().where(0, x.apply("sin") / x))
