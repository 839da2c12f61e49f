"""The floating-point steps that the elementary functions are made of."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps

from spotweld.codegen.llvm import Operand, Register


@dataclass(frozen=True)
class Format:
    """The bit layout of a floating-point type."""

    width: int
    fraction_bits: int
    bias: int

    @property
    def rounding_constant(self) -> float:
        """Adding this rounds a small number to an integer, and leaves it in the sum's low bits."""
        return 1.5 * 2.0**self.fraction_bits

    @property
    def binades(self) -> int:
        """An exponent n so large that 2^-n rounds to zero, with a safety margin."""
        return self.bias + self.fraction_bits + 2


FORMATS = {"float": Format(32, 23, 127), "double": Format(64, 52, 1023)}


def to_bits(x: Register) -> Register:
    return x.convert("bitcast", f"i{FORMATS[x.element].width}")


def from_bits(bits: Register) -> Register:
    return bits.convert("bitcast", "float" if bits.element == "i32" else "double")


def fma(x: Register, factor: Operand, addend: Operand) -> Register:
    return x.call_intrinsic("fma", factor, addend)


def absolute(x: Register) -> Register:
    return x.call_intrinsic("fabs")


def copysign(magnitude: Register, sign: Register) -> Register:
    return magnitude.call_intrinsic("copysign", sign)


def sqrt(x: Register) -> Register:
    return x.call_intrinsic("sqrt")


def clamp_max(x: Register, limit: Operand) -> Register:
    """Returns min(x, limit), or NaN if `x` is NaN. It is a single instruction on x86."""
    return (x > limit).select(limit, x)


def clamp_min(x: Register, limit: Operand) -> Register:
    """Returns max(x, limit), or NaN if `x` is NaN. It is a single instruction on x86."""
    return (x < limit).select(limit, x)


def evaluate_polynomial(x: Register, coefficients: Sequence[Operand]) -> Register:
    """Evaluates a polynomial in `x` by Horner's rule. `coefficients[0]` is the constant term."""
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total


def evaluate_odd_series(x: Register, coefficients: Sequence[float]) -> Register:
    """x + x^3 P(x^2)."""
    square = x * x
    return fma(square * x, evaluate_polynomial(square, coefficients), x)


def add_exactly(larger: Register, smaller: Register) -> tuple[Register, Register]:
    """Returns the rounded sum and its error. `larger` has the greater magnitude, or is zero."""
    total = larger + smaller
    return total, (larger - total) + smaller


def multiply_exactly(x: Register, factor: Operand) -> tuple[Register, Register]:
    """Returns the rounded product of `x` and `factor`, and its rounding error."""
    product = x * factor
    return product, fma(x, factor, -product)


def compute_in_double(function: Callable[..., Register]) -> Callable[..., Register]:
    """Computes a float result in double, for a formula that loses more than 2 ULP."""

    @wraps(function)
    def compute_widened(*operands: Register) -> Register:
        result = function(*(operand.convert("fpext", "double") for operand in operands))
        return result.convert("fptrunc", operands[0].element)

    return compute_widened
