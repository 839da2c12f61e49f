"""sin, cos and tan, all from the sine of an angle between -pi/2 and pi/2."""

from __future__ import annotations

import math

from spotweld.codegen.llvm import Register
from spotweld.codegen.math import constants
from spotweld.codegen.math.arithmetic import (
    FORMATS,
    absolute,
    clamp_max,
    clamp_min,
    compute_in_double,
    evaluate_polynomial,
    fma,
    from_bits,
    to_bits,
)
from spotweld.codegen.math.huge_angles import reduce_huge


def sin(x: Register) -> Register:
    rounder = FORMATS[x.element].rounding_constant
    shifted = fma(x, 1 / math.pi, rounder)
    angle = _negate_if_odd(_subtract_half_turns(x, shifted - rounder), shifted)
    return _sine_near_zero(_reduce_large_angles(angle, x, absolute(x), quarter_turns=0))


def cos(x: Register) -> Register:
    size, rounder = absolute(x), FORMATS[x.element].rounding_constant
    shifted = fma(size, 1 / math.pi, 0.5) + rounder
    angle = _negate_if_odd(_subtract_half_turns(size, (shifted - rounder) - 0.5), shifted)
    return _sine_near_zero(_reduce_large_angles(angle, x, size, quarter_turns=1))


@compute_in_double
def tan(x: Register) -> Register:
    return sin(x) / cos(x)


def _subtract_half_turns(x: Register, half_turns: Register) -> Register:
    for part in constants.PI[x.element]:
        x = fma(half_turns, -part, x)
    return x


def _negate_if_odd(x: Register, shifted: Register) -> Register:
    return from_bits(to_bits(x) ^ (to_bits(shifted) << (FORMATS[x.element].width - 1)))


def _reduce_large_angles(
    angle: Register, x: Register, size: Register, quarter_turns: int
) -> Register:
    huge = size > constants.SINE_LIMIT[x.element]
    return x.code.emit_if_value(
        huge.any(), lambda: reduce_huge(huge.select(x, angle), quarter_turns), angle, rare=True
    )


def _sine_near_zero(x: Register) -> Register:
    square = x * x
    # Adding zero makes a zero cube positive, so that the last step keeps the sign of -0.
    cube = fma(square, x, 0)
    sine = fma(cube, evaluate_polynomial(square, constants.SINE[x.element]), x)
    # Rounding can carry a peak past 1, which would turn acos(cos(x)) into NaN.
    return clamp_min(clamp_max(sine, 1), -1)
