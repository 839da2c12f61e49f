"""Splits a float into significand and exponent, and scales by powers of two."""

from __future__ import annotations

import math

from spotweld.codegen.llvm import Register
from spotweld.codegen.math import avx512
from spotweld.codegen.math.arithmetic import FORMATS, from_bits, to_bits


def power_of_two(exponent: Register) -> Register:
    """2^exponent for an integer `exponent` in the normal range."""
    form = FORMATS[exponent.element]
    return from_bits(to_bits(exponent + (form.rounding_constant + form.bias)) << form.fraction_bits)


def scale(x: Register, exponent: Register) -> Register:
    """x * 2^exponent, for x near 1 and an integer exponent within nearly twice the normal range."""
    if avx512.is_available(x):
        return avx512.scale(x, exponent)
    # Two normal factors reach subnormal and infinite results, and only the second one rounds.
    form = FORMATS[x.element]
    both = to_bits(exponent + (form.rounding_constant + 2 * form.bias))
    first = both.emit_binary("lshr", 1)
    second = both - first
    return x * from_bits(first << form.fraction_bits) * from_bits(second << form.fraction_bits)


def split(x: Register) -> tuple[Register, Register]:
    """x as a significand between sqrt(1/2) and sqrt(2), and a power of two.

    For zero, infinity, NaN or a negative x, the exponent is log(x) itself: infinite or NaN. A
    logarithm that adds the exponent therefore needs no special cases.
    """
    if avx512.is_available(x):
        significand, exponent = avx512.significand(x), avx512.exponent(x)
        high = significand > math.sqrt(2)
        return high.select(significand * 0.5, significand), high.select(exponent + 1, exponent)
    significand, exponent = _split_positive(x)
    exponent = (x < math.inf).select(exponent, x)
    return significand, x.eq(0).select(-math.inf, (x < 0).select(math.nan, exponent))


def _split_positive(x: Register) -> tuple[Register, Register]:
    form = FORMATS[x.element]
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = to_bits(subnormal.select(x * 2.0**form.fraction_bits, x))
    binades = (bits - to_bits(x.make_constant(math.sqrt(0.5)))) >> form.fraction_bits
    significand = from_bits(bits - (binades << form.fraction_bits))
    # AVX2 converts only 32-bit integers.
    exponent = binades.convert("trunc", "i32").convert("sitofp", x.element)
    return significand, subnormal.select(exponent - form.fraction_bits, exponent)
