"""C's fmod, which is exact."""

from __future__ import annotations

from spotweld.codegen.llvm import Register
from spotweld.codegen.math.arithmetic import (
    FORMATS,
    absolute,
    clamp_min,
    copysign,
    fma,
    from_bits,
    to_bits,
)
from spotweld.codegen.math.binade import split


def fmod(x: Register, y: Register) -> Register:
    dividend, divisor = absolute(x), absolute(y)
    digit_bits = FORMATS[x.element].fraction_bits - 3
    far = dividend > divisor * 2.0**digit_bits
    dividend = x.code.emit_if_value(
        far.any(),
        lambda: _reduce_by_long_division(dividend, divisor, digit_bits),
        dividend,
        rare=True,
    )
    return copysign(_compute_short_remainder(dividend, divisor), x)


def _compute_short_remainder(dividend: Register, divisor: Register) -> Register:
    """Returns dividend % divisor, exact if the quotient is one bit shorter than a significand."""
    quotient = (dividend / divisor).call_intrinsic("trunc")
    remainder = fma(-quotient, divisor, dividend)
    # The division may have rounded up to the next integer.
    remainder = (remainder < 0).select(remainder + divisor, remainder)
    return (dividend < divisor).select(dividend, remainder)


def _reduce_by_long_division(dividend: Register, divisor: Register, digit_bits: int) -> Register:
    """Subtracts multiples of the divisor, a digit of the quotient at a time."""
    form = FORMATS[dividend.element]
    unit = split(divisor)[0] * 2.0**-digit_bits
    digits = (form.bias + form.binades) // (digit_bits - 1) + 1
    with dividend.code.emit_loop(0, digits, carried=[dividend]) as loop:
        (remainder,) = loop.carried
        binade = from_bits(to_bits(remainder) & -(1 << form.fraction_bits))
        loop.carried = [_compute_short_remainder(remainder, clamp_min(unit * binade, divisor))]
    return loop.carried[0]
