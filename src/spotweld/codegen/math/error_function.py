"""erf, erfc and the normal distribution."""

from __future__ import annotations

import math

from spotweld.codegen.llvm import Register
from spotweld.codegen.math import avx512, constants
from spotweld.codegen.math.arithmetic import (
    absolute,
    add_exactly,
    clamp_max,
    compute_in_double,
    copysign,
    evaluate_polynomial,
    fma,
    multiply_exactly,
)
from spotweld.codegen.math.binade import power_of_two
from spotweld.codegen.math.exponential import clamp_exponent, exp2_factors, exp_of_sum, flushed_exp2


def erf(x: Register) -> Register:
    if avx512.has_tables(x):
        return constants.ERF_PIECES.evaluate(x)
    size = clamp_max(absolute(x), constants.ERF_SATURATED[x.element])
    logarithm = evaluate_polynomial(size - constants.ERF_SMALL, constants.ERF_FAR[x.element])
    exponent, near_one = exp2_factors(logarithm)
    far = copysign(fma(-near_one, power_of_two(exponent), 1), x)
    return (size < constants.ERF_SMALL).select(_erf_near_zero(x), far)


def normal_cdf(x: Register) -> Register:
    """Its error is small against one, as that of (1 + erf(x / sqrt(2))) / 2 is."""
    if x.element != "float" or avx512.has_tables(x):
        return fma(erf(x * math.sqrt(0.5)), 0.5, 0.5)
    tail = flushed_exp2(evaluate_polynomial(absolute(x), (-1, *constants.NORMAL_TAIL)))
    return (x < 0).select(tail, 1 - tail)


@compute_in_double
def erfc(x: Register) -> Register:
    size = clamp_max(absolute(x), constants.ERFC_VANISHED)
    head, tail = multiply_exactly(size, -size)
    far = _scaled_erfc(size) * exp_of_sum(clamp_exponent(head), tail)
    return (x < constants.ERFC_SMALL).select(
        (x > -constants.ERFC_SMALL).select(1 - _erf_near_zero(x), 2 - far), far
    )


def _erf_near_zero(x: Register) -> Register:
    return fma(x, evaluate_polynomial(x * x, constants.ERF_NEAR[x.element]), x)


def _scaled_erfc(x: Register) -> Register:
    """erfc(x) * exp(x^2) from ERFC_SMALL up, as a correction to 1 / (1 + 2x)."""
    ratio = (x - constants.ERFC_PIVOT) / (x + constants.ERFC_PIVOT)
    excess = evaluate_polynomial(ratio, constants.ERFC_FAR[x.element])
    divisor, divisor_low = add_exactly(x + x, x.make_constant(1))
    inverse = 1 / divisor
    residual = fma(-divisor_low, inverse, fma(-divisor, inverse, 1))
    return fma(inverse, excess + fma(residual, excess, residual), inverse)
