"""The Box-Muller transform, rounded at each step as eager's AVX2 kernel rounds it.

The logarithm and sine of codegen/math round differently from eager. Its kernel uses the
single-precision polynomials of Stephen Moshier's Cephes library, whose coefficients these are.
"""

from __future__ import annotations

import math

from spotweld.codegen.llvm import Register
from spotweld.codegen.math.arithmetic import evaluate_polynomial, fma, from_bits, to_bits

# Each polynomial has its constant term first.
_LOGARITHM = (
    3.3333331174e-1, -2.4999993993e-1, 2.0000714765e-1, -1.6668057665e-1, 1.4249322787e-1,
    -1.2420140846e-1, 1.1676998740e-1, -1.1514610310e-1, 7.0376836292e-2,
)  # fmt: skip
_SINE = -1.6666654611e-1, 8.3321608736e-3, -1.9515295891e-4
_COSINE = 4.166664568298827e-2, -1.388731625493765e-3, 2.443315711809948e-5
# These two constants are sums of parts, the largest first.
_LN2 = 0.693359375, -2.12194440e-4
_EIGHTH_TURN = 0.78515625, 2.4187564849853515625e-4, 3.77489497744594108e-8


def compute_normal_pair(first: Register, second: Register) -> tuple[Register, Register]:
    """Returns two standard normal samples per lane, from the uniform `first` and `second`."""
    radius = (_compute_logarithm(1 - first) * -2).call_intrinsic("sqrt")
    cosine, sine = _compute_cosine_and_sine(second * math.tau)
    return radius * cosine, radius * sine


def _compute_logarithm(x: Register) -> Register:
    # Subtracting the bits of sqrt(1/2) leaves a significand between sqrt(1/2) and sqrt(2).
    exponent = (to_bits(x) - 0x3F3504F3) >> 23
    excess = from_bits(to_bits(x) - (exponent << 23)) - 1
    power = exponent.convert("sitofp", "float")
    square = excess * excess
    tail = fma(evaluate_polynomial(excess, _LOGARITHM) * excess, square, power * _LN2[1])
    return fma(power, _LN2[0], excess + fma(square, -0.5, tail))


def _compute_cosine_and_sine(angle: Register) -> tuple[Register, Register]:
    eighths = ((angle * (4 / math.pi)).convert("fptosi", "i32") + 1) & -2
    for part in _EIGHTH_TURN:
        angle = fma(eighths.convert("sitofp", "float"), -part, angle)
    square = angle * angle
    even = fma(evaluate_polynomial(square, _COSINE) * square, square, square * -0.5) + 1
    odd = fma(evaluate_polynomial(square, _SINE) * square, angle, angle)
    is_swapped = (eighths & 2).ne(0)
    cosine, sine = is_swapped.select(odd, even), is_swapped.select(even, odd)
    return _negate_if(cosine, (eighths + 2) & 4), _negate_if(sine, eighths & 4)


def _negate_if(x: Register, sign_flag: Register) -> Register:
    return from_bits(to_bits(x) ^ (sign_flag << 29))
