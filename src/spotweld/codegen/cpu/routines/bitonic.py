"""Batcher's bitonic sort of an array of any length, a vector at a time and with no branch on data.

Each merge starts by comparing mirror images, so every comparison puts the lesser element first.
Vectors past the end can then be left out, as if they held the greatest element.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from spotweld.codegen.cpu.vectors import reverse
from spotweld.codegen.llvm import Register

# A vector from each array. Lanes compare by the first, and then by the second if there is one.
Elements = list[Register]


class Columns(NamedTuple):
    """One array, or two that are sorted together."""

    arrays: Sequence[Register]
    element: str
    lanes: int

    def _emit_addresses(self, vector: Register) -> list[Register]:
        return [
            vector.code.compute_address(array, self.element, vector * self.lanes)
            for array in self.arrays
        ]

    def load(self, vector: Register) -> Elements:
        return [
            vector.code.load(address, self.element, self.lanes)
            for address in self._emit_addresses(vector)
        ]

    def store(self, vector: Register, values: Elements) -> None:
        for address, value in zip(self._emit_addresses(vector), values, strict=True):
            vector.code.store(address, value)


def sort_columns(columns: Columns, length: Register) -> None:
    """Sorts `length` elements of `columns`. The last vector must be padded with the maximum."""
    code, lanes = length.code, columns.lanes
    vectors = length.ceiling_divide(lanes)
    sizes = [2 << power for power in range(lanes.bit_length() - 1)]
    _compare_within_vectors(
        columns,
        vectors,
        [flip for size in sizes for flip in (size - 1, *_list_halvings(size // 4))],
    )
    with code.emit_loop(0, _emit_bit_length(vectors - 1)) as merges:
        half = code.make_constant(1) << merges.counter
        _compare_between_vectors(columns, vectors, half, is_mirrored=True)
        with code.emit_loop(0, merges.counter) as steps:
            _compare_between_vectors(columns, vectors, half >> steps.counter + 1, is_mirrored=False)
        _compare_within_vectors(columns, vectors, _list_halvings(lanes // 2))


def _list_halvings(first: int) -> list[int]:
    return [first >> power for power in range(first.bit_length())]


def _emit_bit_length(value: Register) -> Register:
    return 64 - value.code.call("llvm.ctlz.i64", [value, value.code.make_constant(0, "i1")], "i64")


def _compare_and_swap(first: Elements, second: Elements) -> tuple[Elements, Elements]:
    if len(first) == 1:
        (left,), (right,) = first, second
        if left.is_float:
            return [(left < right).select(left, right)], [(left > right).select(left, right)]
        return [left.call_intrinsic("smin", right)], [left.call_intrinsic("smax", right)]
    is_less = (first[0] < second[0]) | (first[0].eq(second[0]) & (first[1] < second[1]))
    pairs = list(zip(first, second, strict=True))
    return [is_less.select(a, b) for a, b in pairs], [is_less.select(b, a) for a, b in pairs]


def _compare_within_vectors(columns: Columns, vectors: Register, flips: Sequence[int]) -> None:
    """For each of `flips`, compares and swaps `lane` with `lane ^ flip` in every vector."""
    lanes = range(columns.lanes)
    with vectors.code.emit_loop(0, vectors) as loop:
        values = columns.load(loop.counter)
        for flip in flips:
            partners = [value.shuffle([lane ^ flip for lane in lanes]) for value in values]
            indices = [lane + columns.lanes * (lane ^ flip < lane) for lane in lanes]
            pairs = zip(*_compare_and_swap(values, partners), strict=True)
            values = [lesser.shuffle(indices, greater) for lesser, greater in pairs]
        columns.store(loop.counter, values)


def _compare_between_vectors(
    columns: Columns, vectors: Register, bit: Register, is_mirrored: bool
) -> None:
    """Compares and swaps each vector whose index has `bit` set with an earlier one.

    A mirrored vector is not reversed again: the steps that follow sort it in either direction.
    """
    code, flip = vectors.code, 2 * bit - 1 if is_mirrored else bit

    with code.do_while([code.make_constant(0)]) as loop:
        (count,) = loop.carried
        later = count | bit
        earlier, values = later ^ flip, columns.load(later)
        if is_mirrored:
            values = [reverse(value) for value in values]
        lesser, greater = _compare_and_swap(columns.load(earlier), values)
        columns.store(earlier, lesser)
        columns.store(later, greater)
        loop.condition, loop.carried = (later + 1 | bit) < vectors, [later + 1]
