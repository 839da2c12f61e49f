"""Unifies the axes of two loop nests so that they access the same elements."""

from __future__ import annotations

from collections.abc import Container

from spotweld.index.algebra import get_coefficients, substitute
from spotweld.index.expr import Axis, Index, Variable, hint
from spotweld.index.shapes import find_simplifying_split, split_axis


class Alignment:
    """A substitution of axes, grown one equation at a time.

    Offsets are matched stride by stride, splitting axes to a common factorisation. That covers
    size-1 dimensions, transposes and reshapes alike.
    """

    def __init__(self, settled: Container[Axis]):
        """Where there is a choice, the `settled` axes are kept and the others replaced."""
        self._settled = settled
        self.values: dict[Variable, Index] = {}

    def equate(self, left: Index, right: Index) -> bool:
        """Unifies the offsets `left` and `right`. On failure `values` is left partly updated."""
        while True:
            left, right = substitute(left, self.values), substitute(right, self.values)
            if left == right:
                return True
            step = (
                find_simplifying_split(left)
                or find_simplifying_split(right)
                or self._match(left, right)
            )
            if not step:
                return False
            self.values = {old: substitute(new, step) for old, new in self.values.items()} | step

    def _match(self, left: Index, right: Index) -> dict[Variable, Index]:
        """Unifies or splits the smallest-stride axes in which `left` and `right` differ."""
        first, second = _find_finest_difference(left, right), _find_finest_difference(right, left)
        if first is None or second is None or first[1] != second[1]:
            return {}
        shorter, longer = sorted((first[0], second[0]), key=lambda axis: hint(axis.extent))
        if shorter.extent == longer.extent:
            return {longer: shorter} if shorter in self._settled else {shorter: longer}
        split_index = split_axis(longer, shorter.extent)
        return {} if split_index is None else {longer: split_index}


def _find_finest_difference(index: Index, other: Index) -> tuple[Axis, Index] | None:
    other_strides = get_coefficients(other)
    candidates = []
    for varying, stride in get_coefficients(index).items():
        if other_strides.get(varying) != stride:
            if len(varying) != 1 or not isinstance(varying[0], Axis):
                return None
            candidates.append((varying[0], stride))
    return min(candidates, key=lambda candidate: abs(hint(candidate[1])), default=None)
