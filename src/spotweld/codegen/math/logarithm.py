"""Logarithms: the exponent, plus a polynomial in the significand."""

from __future__ import annotations

import math
from collections.abc import Sequence

from spotweld.codegen.llvm import Register
from spotweld.codegen.math import avx512, constants
from spotweld.codegen.math.arithmetic import (
    FORMATS,
    absolute,
    add_exactly,
    copysign,
    evaluate_polynomial,
    fma,
    multiply_exactly,
    to_bits,
)
from spotweld.codegen.math.binade import split
from spotweld.codegen.math.exponential import exp


def log(x: Register) -> Register:
    if avx512.has_tables(x):
        return _tabled_log(x)
    exponent, head, tail = _compute_log_terms(x)
    return fma(exponent, constants.LN2[x.element][0], head + tail)


def log2(x: Register) -> Register:
    exponent, head, tail = _compute_log_terms(x)
    factor = constants.LOG2_E[x.element]
    return exponent + fma(head, factor[0], _compute_low_product(head, tail, factor))


def log10(x: Register) -> Register:
    exponent, head, tail = _compute_log_terms(x)
    factor, (unit, unit_low) = constants.LOG10_E[x.element], constants.LOG10_2[x.element]
    low = fma(exponent, unit_low, _compute_low_product(head, tail, factor))
    return fma(exponent, unit, fma(head, factor[0], low))


def log1p(x: Register, x_low: Register | None = None) -> Register:
    """log(1 + x + x_low), where `x_low` is the rounding error of `x`."""
    total = x + 1
    exponent, head, tail = _compute_log_terms(total)
    error = x - (total - 1)
    if x_low is not None:
        error += x_low
    tail += (absolute(exponent) < math.inf).select(error / total, 0)
    return copysign(fma(exponent, constants.LN2[x.element][0], head + tail), x)


def logaddexp(x: Register, y: Register) -> Register:
    # Equal infinities have no difference.
    gap = x.eq(y).select(0, -absolute(x - y))
    return (x < y).select(y, x) + log1p(exp(gap))


def extended_log(x: Register) -> tuple[Register, Register]:
    """log(x) as a head and a tail, with about twelve more bits than x's type has.

    If the logarithm is infinite or NaN, so is the head.
    """
    significand, exponent = split(x)
    half, half_low = _half_log_near_one(significand)
    ln2, ln2_low = constants.LN2[x.element]
    exponent_term, exponent_term_low = multiply_exactly(exponent, ln2)
    head, error = add_exactly(exponent_term, half + half)
    return head, fma(half_low, 2, fma(exponent, ln2_low, exponent_term_low) + error)


def _half_log_near_one(x: Register) -> tuple[Register, Register]:
    """The series of atanh((x - 1) / (x + 1)), with its first two terms in doubled precision."""
    above, inverse = x - 1, 1 / (x + 1)
    ratio = above * inverse
    ratio_low = fma(-ratio, above, fma(ratio, -2, above)) * inverse
    square, square_low = multiply_exactly(ratio, ratio)
    cube, cube_low = multiply_exactly(square, ratio)
    third, third_low = constants.THIRD[x.element]
    term, term_low = multiply_exactly(cube, third)
    term_low = fma(fma(square_low, ratio, cube_low), third, term_low)
    higher_terms = fma(
        cube, evaluate_polynomial(square, (third_low, *constants.ATANH[x.element])), term_low
    )
    head, error = add_exactly(ratio, term)
    return add_exactly(head, higher_terms + (error + fma(ratio_low, square, ratio_low)))


def _compute_log_terms(x: Register) -> tuple[Register, Register, Register]:
    """log(x) as exponent * log(2) + head + tail, where the head is exact."""
    significand, exponent = split(x)
    head = significand - 1
    return exponent, head, head * head * evaluate_polynomial(head, constants.LOG[x.element])


def _compute_low_product(head: Register, tail: Register, factor: Sequence[float]) -> Register:
    """(head + tail) * sum(factor), without its leading term."""
    return fma(tail, factor[0], head * factor[1])


def _tabled_log(x: Register) -> Register:
    """Divides the significand by a nearby number whose logarithm is in a table."""
    significand = avx512.significand(x)
    index = to_bits(significand) >> (FORMATS["float"].fraction_bits - 4)
    inverse, logarithm = (avx512.look_up(column, index) for column in constants.LOG_TABLE)
    base = fma(avx512.exponent(x), constants.LN2["float"][0], logarithm)
    return evaluate_polynomial(
        fma(significand, inverse, -1), (base, 1, *constants.LOG_TABLED["float"])
    )
