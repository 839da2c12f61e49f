"""exp and related functions: an integer power of two times a polynomial in the remainder."""

from __future__ import annotations

import math

from spotweld.codegen.llvm import Register
from spotweld.codegen.math import avx512, constants
from spotweld.codegen.math.arithmetic import (
    FORMATS,
    clamp_max,
    clamp_min,
    copysign,
    evaluate_polynomial,
    fma,
    from_bits,
    to_bits,
)
from spotweld.codegen.math.binade import power_of_two, scale


def exp(x: Register, doublings: int = 0) -> Register:
    """exp(x) * 2^doublings, which may be finite where exp(x) is not."""
    if avx512.has_tables(x):
        return _tabled_exp(x, doublings)
    exponent, remainder = _reduce(clamp_exponent(x))
    return scale(_exp_near_zero(remainder), exponent + doublings if doublings else exponent)


def exp_of_sum(head: Register, tail: Register) -> Register:
    """exp(head + tail), for a small tail and a head within the range of `clamp_exponent`."""
    exponent, remainder = _reduce(head)
    return scale(_exp_near_zero(remainder + tail), exponent)


def clamp_exponent(x: Register) -> Register:
    """x clamped to a little beyond where exp(x) becomes zero or infinite, even if halved."""
    limit = FORMATS[x.element].binades * math.log(2) + 1
    return clamp_min(clamp_max(x, limit), -limit)


def exp2(x: Register) -> Register:
    limit = FORMATS[x.element].binades
    exponent, near_one = exp2_factors(clamp_min(clamp_max(x, limit), -limit))
    return scale(near_one, exponent)


def exp2_factors(x: Register) -> tuple[Register, Register]:
    """Returns the integer n nearest to `x`, and 2^(x - n)."""
    rounder = FORMATS[x.element].rounding_constant
    exponent = (x + rounder) - rounder
    return exponent, evaluate_polynomial(x - exponent, (1, *constants.EXP2[x.element]))


def flushed_exp2(x: Register) -> Register:
    """2^x for an x that is not positive, or zero where that is subnormal, in fewer steps."""
    form = FORMATS[x.element]
    bounded = clamp_min(x, -form.bias)
    shifted = bounded + (form.rounding_constant + form.bias)
    remainder = bounded - (shifted - (form.rounding_constant + form.bias))
    power = from_bits(to_bits(shifted) << form.fraction_bits)
    return evaluate_polynomial(remainder, (1, *constants.EXP2[x.element])) * power


def softmax_weight(x: Register) -> Register:
    """exp(x) for an x that is not positive, with an error that is small against exp(0)."""
    return flushed_exp2(x * math.log2(math.e))


def expm1(x: Register) -> Register:
    # Beyond this many binades, the smaller of exp(x) and 1 does not affect their difference.
    max_exponent = FORMATS[x.element].fraction_bits + 4
    bounded = clamp_min(clamp_exponent(x), -max_exponent * math.log(2))
    exponent = _compute_nearest_exponent(bounded)
    ln2, ln2_low = constants.LN2[x.element]
    head, tail = fma(exponent, -ln2, bounded), exponent * -ln2_low
    remainder = head + tail
    tail = fma(
        remainder * remainder, evaluate_polynomial(remainder, constants.EXPM1[x.element]), tail
    )
    # The terms that cancel are exact, and are added first.
    head = (1 - power_of_two(-clamp_max(exponent, max_exponent))) + head
    return copysign(scale(head + tail, exponent), x)


def sigmoid(x: Register) -> Register:
    # Both terms are scaled down, so that exp(-x) does not overflow while the result is above zero.
    doublings = -FORMATS[x.element].fraction_bits - 2
    one = 2.0**doublings
    if avx512.has_tables(x):
        return one / (exp(-x, doublings) + one)
    return one / fma(*_exp_factors(-x, doublings, doublings), one)


def one_plus_exp(x: Register) -> Register:
    return exp(x) + 1 if avx512.has_tables(x) else fma(*_exp_factors(x, -2), 1)


def nonpositive_exp(x: Register) -> Register:
    if avx512.has_tables(x):
        return exp(x)
    significand, power = _exp_factors(x, FORMATS[x.element].fraction_bits + 1, has_limit=True)
    return significand * power


def _exp_factors(
    x: Register, exponent_offset: int, doublings: int = 0, has_limit: bool = False
) -> tuple[Register, Register]:
    """Returns two factors of exp(x) * 2^doublings, for uses that need only one end of its range.

    The second is a power of two, `exponent_offset` binades above exp(x). An `x` that would take it
    out of the normal range is clamped, so that it is zero at the lower end. `has_limit` guarantees
    that `x` does not reach the upper end.
    """
    form = FORMATS[x.element]
    bias = form.bias + exponent_offset
    x = clamp_min(x, -bias * math.log(2))
    x = x if has_limit else clamp_max(x, (2 * form.bias - bias) * math.log(2))
    shifted = fma(x, constants.LOG2_E[x.element][0], form.rounding_constant + bias)
    remainder = _compute_remainder(x, shifted - (form.rounding_constant + bias))
    coefficients = [
        math.ldexp(coefficient, doublings - exponent_offset)
        for coefficient in (1, 1, *constants.EXP[x.element])
    ]
    return evaluate_polynomial(remainder, coefficients), from_bits(
        to_bits(shifted) << form.fraction_bits
    )


def _compute_nearest_exponent(x: Register) -> Register:
    rounder = FORMATS[x.element].rounding_constant
    return fma(x, constants.LOG2_E[x.element][0], rounder) - rounder


def _compute_remainder(x: Register, exponent: Register) -> Register:
    ln2, ln2_low = constants.LN2[x.element]
    return fma(exponent, -ln2_low, fma(exponent, -ln2, x))


def _reduce(x: Register) -> tuple[Register, Register]:
    exponent = _compute_nearest_exponent(x)
    return exponent, _compute_remainder(x, exponent)


def _exp_near_zero(x: Register) -> Register:
    return evaluate_polynomial(x, (1, 1, *constants.EXP[x.element]))


def _tabled_exp(x: Register, doublings: int) -> Register:
    """Rounds the exponent to sixteenths, whose powers come from a table."""
    rounder = FORMATS["float"].rounding_constant / len(constants.EXP_TABLE)
    shifted = fma(x, constants.LOG2_E["float"][0], rounder)
    exponent = shifted - rounder
    # A huge or infinite x leaves a meaningless remainder. While that keeps the polynomial positive
    # and finite, the exponent determines the result, so one clamp here replaces two on x.
    remainder = avx512.clamp_magnitude(_compute_remainder(x, exponent), 0.5)
    table = [math.ldexp(entry, doublings) for entry in constants.EXP_TABLE]
    base = avx512.look_up(table, to_bits(shifted))
    slope = evaluate_polynomial(remainder, (1, *constants.EXP_TABLED["float"]))
    return avx512.scale(fma(base * remainder, slope, base), exponent)
