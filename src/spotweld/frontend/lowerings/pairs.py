"""A complex array as a pair of real ones, with the arithmetic that eager does on it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from spotweld.frontend.lowerings.values import Operand, Value, concatenate
from spotweld.graph.builder import Builder


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value

    @classmethod
    def from_operand(cls, builder: Builder, operand: Complex | complex | Operand) -> Complex:
        if isinstance(operand, Complex):
            return operand
        if isinstance(operand, complex):
            return cls(
                Value.from_operand(builder, operand.real), Value.from_operand(builder, operand.imag)
            )
        real = Value.from_operand(builder, operand)
        return cls(real, Value(builder, real.create_like(0).node, real.is_number))

    @classmethod
    def from_pairs(cls, pairs: Value) -> Complex:
        return cls(pairs.select(pairs.rank - 1, 0), pairs.select(pairs.rank - 1, 1))

    @property
    def pairs(self) -> Value:
        """The parts interleaved in a last dimension of size 2, as they are in memory."""
        parts = [part.expand_rank(0, part.rank + 1) for part in (self.real, self.imag)]
        return concatenate(parts, self.real.rank)

    def map_parts(self, function: Callable[[Value], Value]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def create_like(self, number: complex) -> Complex:
        return Complex(
            self.real.create_like(number.real, ()), self.real.create_like(number.imag, ())
        )

    def replace_where(self, condition: Value, real: Operand, imag: Operand) -> Complex:
        return Complex(condition.where(real, self.real), condition.where(imag, self.imag))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def multiply_by_i(self) -> Complex:
        return Complex(-self.imag, self.real)

    def divide_by_i(self) -> Complex:
        return Complex(self.imag, -self.real)

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex) -> Complex:
        return Complex(
            self.real * other.real - self.imag * other.imag,
            self.real * other.imag + self.imag * other.real,
        )

    def __truediv__(self, other: Complex) -> Complex:
        """Smith's method, which squares nothing and so does not overflow early."""
        is_real_dominant = abs(other.real) >= abs(other.imag)
        divisor = other.divide_by_i().replace_where(is_real_dominant, other.real, other.imag)
        dividend = self.divide_by_i().replace_where(is_real_dominant, self.real, self.imag)
        ratio = divisor.imag / divisor.real
        scale = 1 / (divisor.real + divisor.imag * ratio)
        quotient = Complex(
            (dividend.real + dividend.imag * ratio) * scale,
            (dividend.imag - dividend.real * ratio) * scale,
        )
        is_zero = other.real.eq(0) & other.imag.eq(0)
        infinity = float("inf")
        return quotient.replace_where(is_zero, self.real * infinity, self.imag * infinity)
