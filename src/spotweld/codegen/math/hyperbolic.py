"""The hyperbolic functions and their inverses."""

from __future__ import annotations

import math

from spotweld.codegen.llvm import Register
from spotweld.codegen.math import avx512, constants
from spotweld.codegen.math.arithmetic import (
    absolute,
    add_exactly,
    compute_in_double,
    copysign,
    evaluate_odd_series,
    fma,
    sqrt,
)
from spotweld.codegen.math.exponential import exp, one_plus_exp
from spotweld.codegen.math.logarithm import log1p

# Beyond this, adding one changes no double, and squaring might overflow.
_HUGE = 2.0**60


@compute_in_double
def sinh(x: Register) -> Register:
    size = absolute(x)
    half = exp(size, doublings=-1)
    near = evaluate_odd_series(size, constants.SINH[x.element])
    return copysign((size < constants.SINH_SMALL).select(near, half - 0.25 / half), x)


def cosh(x: Register) -> Register:
    half = exp(absolute(x), doublings=-1)
    return half + 0.25 / half


def tanh(x: Register) -> Register:
    if avx512.has_tables(x):
        return constants.TANH_PIECES.evaluate(x)
    size = absolute(x)
    near = evaluate_odd_series(size, constants.TANH[x.element])
    far = 1 - 2 / one_plus_exp(size + size)
    return copysign((size < constants.TANH_SMALL).select(near, far), x)


@compute_in_double
def asinh(x: Register) -> Register:
    size = absolute(x)
    excess = fma(size, size / (1 + sqrt(fma(size, size, 1))), size)
    return copysign(_log1p_or_log_of_twice(excess, size), x)


@compute_in_double
def acosh(x: Register) -> Register:
    above = x - 1
    excess = above + sqrt(fma(above, above, above + above))
    return (x < 1).select(math.nan, _log1p_or_log_of_twice(excess, x))


def atanh(x: Register) -> Register:
    size = absolute(x)
    gap, gap_low = add_exactly(x.make_constant(1), -size)
    excess = (size + size) / gap
    excess_low = fma(-excess, gap_low, fma(-excess, gap, size + size)) / gap
    return copysign(0.5 * log1p(excess, excess_low), x)


def _log1p_or_log_of_twice(excess: Register, size: Register) -> Register:
    """log(1 + excess), where the excess tends to twice the size and may have overflowed."""
    huge = size > _HUGE
    logarithm = log1p(huge.select(size, excess))
    return huge.select(logarithm + math.log(2), logarithm)
