"""Specializes code on properties of the example sizes, and collects the launch-time guards."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from spotweld.index.algebra import get_coefficients, maximum, modulo, substitute
from spotweld.index.expr import Axis, Index, Operation, Variable, hint
from spotweld.kernel.terms import Buffer, Load

MAX_ACCESS_BYTES = 16
MAX_LANES = 8


class Assumptions:
    """What one body's code may assume about its sizes and alignment, in all of its uses."""

    def __init__(self, examples: Sequence[Mapping[Variable, Index]], starts: Mapping[Buffer, int]):
        """`examples` bind the symbols of each instance. If it is empty, nothing is assumed.

        `starts` gives each buffer's offset, in elements, from an aligned address.
        """
        self._examples, self._starts = examples, starts
        # Expressions that a launch checks: zero if the assumption holds, otherwise positive.
        self.guards: dict[Index, None] = {}

    def _assume(self, guards: Sequence[Index]) -> bool:
        unproven = [guard for guard in guards if guard != 0]
        if unproven and not self._examples:
            return False
        if any(
            hint(substitute(guard, example)) for guard in unproven for example in self._examples
        ):
            return False
        self.guards.update(dict.fromkeys(unproven))
        return True

    def try_assume_range(self, minimum_size: int, size: Index, maximum_size: int) -> bool:
        return self._assume([maximum(minimum_size - size, 0), maximum(size - maximum_size, 0)])

    def try_assume_divisible(self, factor: int, index: Index, along: Axis | None = None) -> bool:
        """Returns whether `index` can be assumed a multiple of `factor`, and assumes it if so.

        `factor` is a power of two. The axis `along` counts as a multiple of it, since it is the
        position of a vector's first lane.
        """
        return self._assume(_collect_remainders(factor, index, along))

    def infer_alignment(self, access: Load, along: Axis, lanes: int) -> int:
        """Returns the alignment in elements of a contiguous `access` at multiples of `lanes`."""
        elements = min(lanes, MAX_ACCESS_BYTES // access.buffer.dtype.bytes)
        while not self.try_assume_divisible(
            elements, access.offset + self._starts[access.buffer], along
        ):
            elements //= 2
        return elements


def _collect_remainders(factor: int, index: Index, along: Axis | None) -> list[Index]:
    """Returns expressions that, if all are zero, make `index` a multiple of `factor`."""
    remainders: list[Index] = []
    for varying, size in get_coefficients(index).items():
        first = varying[0] if varying else None
        if (
            isinstance(first, Operation)
            and first.name != "//"
            and _is_indivisible_constant(size, factor)
        ):
            remainders += _collect_remainders(factor, first.left, along)
            remainders += _collect_remainders(factor, first.right, along)
        elif along not in varying:
            remainders.append(modulo(size, factor))
    return remainders


def _is_indivisible_constant(size: Index, factor: int) -> bool:
    """Returns whether the coefficient `size` is a constant that `factor` does not divide."""
    return isinstance(size, int) and math.gcd(size, factor) < factor
