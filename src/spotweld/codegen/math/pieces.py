"""Saturating odd functions, as sixteen polynomials whose coefficients fit AVX-512 registers."""

from __future__ import annotations

from dataclasses import dataclass

from spotweld.codegen.llvm import Register
from spotweld.codegen.math import avx512
from spotweld.codegen.math.arithmetic import (
    absolute,
    clamp_max,
    copysign,
    evaluate_polynomial,
    fma,
    to_bits,
)


@dataclass(frozen=True)
class Pieces:
    """An odd function as one polynomial for each of sixteen intervals of |x|, up to `limit`.

    The bits of `start + stretch * |x|`, shifted right by `shift`, index the interval. `columns`
    has the intervals' centres, and then each coefficient in turn. `lean` is the part of the slope
    at zero that a float cannot hold. It is too small to change any other interval.
    """

    limit: float
    stretch: float
    start: float
    columns: tuple[tuple[float, ...], ...]
    shift: int = 0
    lean: float = 0.0

    def evaluate(self, x: Register) -> Register:
        size = clamp_max(absolute(x), self.limit)
        index = to_bits(fma(size, self.stretch, self.start))
        if self.shift:
            index >>= self.shift
        centre, value, *slope = (avx512.look_up(column, index) for column in self.columns)
        offset = size - centre
        if self.lean:
            value = fma(offset, self.lean, value)
        return copysign(evaluate_polynomial(offset, [value, *slope]), x)
