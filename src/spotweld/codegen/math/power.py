"""pow, with C's special cases."""

from __future__ import annotations

import math

from spotweld.codegen.llvm import Register
from spotweld.codegen.math.arithmetic import absolute, copysign, fma, multiply_exactly
from spotweld.codegen.math.exponential import clamp_exponent, exp_of_sum
from spotweld.codegen.math.logarithm import extended_log


def power(x: Register, y: Register) -> Register:
    size = absolute(x)
    result = (size.eq(1) & absolute(y).eq(math.inf)).select(1, _positive_power(size, y))
    is_integer = _is_integer(y)
    result = (is_integer & ~_is_integer(y * 0.5)).select(copysign(result, x), result)
    result = ((x < 0) & (x > -math.inf) & ~is_integer).select(math.nan, result)
    return (x.eq(1) | y.eq(0)).select(1, result)


def _positive_power(x: Register, y: Register) -> Register:
    # An error in the logarithm is multiplied by y, so both are carried in extended precision.
    logarithm, logarithm_low = extended_log(x)
    head, tail = multiply_exactly(logarithm, y)
    bounded = clamp_exponent(head)
    return exp_of_sum(bounded, bounded.eq(head).select(fma(logarithm_low, y, tail), 0))


def _is_integer(x: Register) -> Register:
    return x.call_intrinsic("trunc").eq(x)
