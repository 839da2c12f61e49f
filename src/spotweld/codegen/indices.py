"""Emits index expressions, for one element or for the lanes of a vector."""

from __future__ import annotations

import math
from collections.abc import Mapping

from spotweld.codegen.llvm import Function, Register
from spotweld.index.algebra import get_operations, is_nonnegative, memoize
from spotweld.index.expr import (
    Atom,
    Index,
    Operation,
    Variable,
    get_lower_bound,
    get_terms,
    get_upper_bound,
)


@memoize
def can_compute_in_32_bits(index: Index) -> bool:
    """Returns whether `index` can be computed in 32 bits.

    An intermediate sum or product may wrap if the result fits, but a division's operands may not.
    """
    inner = [part for atom in get_operations(index) for part in (atom.left, atom.right)]
    return (
        get_lower_bound(index) > -(2**30)
        and get_upper_bound(index) < 2**30
        and all(map(can_compute_in_32_bits, inner))
    )


def as_integer(value: Register, element: str) -> Register:
    return value.convert("sext" if element == "i64" else "trunc", element)


class IndexEmitter:
    """Evaluates expressions in one integer type. A variable's value may be a vector."""

    def __init__(self, code: Function, element: str, values: Mapping[Variable, Register]):
        self._code, self._element, self._values = code, element, values
        self._atom_values: dict[Atom, Register] = {}

    def emit(self, index: Index) -> Register:
        summands = []
        for monomial, factor in get_terms(index).items():
            factors = sorted(map(self._emit_atom, monomial), key=lambda value: value.lanes)
            if factor != 1 or not factors:
                factors.insert(0, self._code.make_constant(factor, self._element))
            summands.append(math.prod(factors[1:], start=factors[0]))
        # Scalars first, so that only their sum is broadcast to a vector.
        summands.sort(key=lambda value: value.lanes)
        return sum(summands[1:], summands[0])

    def _emit_atom(self, atom: Atom) -> Register:
        if atom not in self._atom_values:
            if isinstance(atom, Operation):
                self._atom_values[atom] = self._emit_operation(atom)
            else:
                assert isinstance(atom, Variable)
                self._atom_values[atom] = as_integer(self._values[atom], self._element)
        return self._atom_values[atom]

    def _emit_operation(self, atom: Operation) -> Register:
        left, right = self.emit(atom.left), self.emit(atom.right)
        if atom.name in ("min", "max"):
            return left.call_intrinsic(f"s{atom.name}", right)
        if get_lower_bound(atom.right) < 1:
            right = right.call_intrinsic("smax", 1)
        if atom.name == "%" and is_nonnegative(atom.left):
            if is_nonnegative(2 * atom.right - 1 - atom.left):
                return left.call_intrinsic("umin", left - right)
            return left.emit_binary("urem", right)
        if is_nonnegative(atom.left):
            return left.emit_binary("udiv", right)
        # For a negative x, floor(x / d) is ~(~x / d).
        sign = left >> int(self._element[1:]) - 1
        quotient = (left ^ sign).emit_binary("udiv", right) ^ sign
        return quotient if atom.name == "//" else left - quotient * right
