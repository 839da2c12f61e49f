"""asin, acos, atan and atan2."""

from __future__ import annotations

from spotweld.codegen.llvm import Register
from spotweld.codegen.math import constants
from spotweld.codegen.math.arithmetic import (
    absolute,
    add_exactly,
    copysign,
    evaluate_odd_series,
    evaluate_polynomial,
    fma,
    sqrt,
    to_bits,
)


def asin(x: Register) -> Register:
    far, head, tail = _compute_arcsine_terms(x)
    pi, pi_low = constants.PI_NEAREST[x.element]
    reflected, error = add_exactly(x.make_constant(pi / 2), head * -2)
    reflected += fma(tail, -2, error + pi_low / 2)
    return copysign(far.select(reflected, head + tail), x)


def acos(x: Register) -> Register:
    far, head, tail = _compute_arcsine_terms(x)
    angle = head + tail
    doubled = angle + angle
    outer = (x < 0).select(_subtract_from_pi(1, doubled), doubled)
    return far.select(outer, _subtract_from_pi(0.5, copysign(angle, x)))


def atan(x: Register) -> Register:
    size = absolute(x)
    steep = size > 1
    angle = evaluate_odd_series(steep.select(1 / size, size), constants.ATAN[x.element])
    return copysign(steep.select(_subtract_from_pi(0.5, angle), angle), x)


def atan2(y: Register, x: Register) -> Register:
    rise, run = absolute(y), absolute(x)
    steep = rise > run
    slope = steep.select(run, rise) / steep.select(rise, run)
    # Two zeros lie along the axis, and two infinities along the diagonal.
    slope = rise.eq(run).select(rise.eq(0).select(rise, 1), slope)
    angle = evaluate_odd_series(slope, constants.ATAN[x.element])
    angle = steep.select(_subtract_from_pi(0.5, angle), angle)
    return copysign((to_bits(x) < 0).select(_subtract_from_pi(1, angle), angle), y)


def _compute_arcsine_terms(x: Register) -> tuple[Register, Register, Register]:
    """Whether |x| > 1/2, and two terms that sum to acos(|x|) / 2 if so, or else to asin(|x|)."""
    size = absolute(x)
    far = size > 0.5
    square = far.select(fma(size, -0.5, 0.5), size * size)
    head = far.select(sqrt(square), size)
    return far, head, head * square * evaluate_polynomial(square, constants.ASIN[x.element])


def _subtract_from_pi(multiple: float, angle: Register) -> Register:
    pi, pi_low = constants.PI_NEAREST[angle.element]
    return multiple * pi - (angle - multiple * pi_low)
