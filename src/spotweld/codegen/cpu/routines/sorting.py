"""The native routine that sorts a row of integer keys, or finds its smallest keys.

It is compiled once in a process for each type of key. kernel/sorting.py has its scratch's layout.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from spotweld.codegen.cpu.routines.bitonic import Columns, sort_columns
from spotweld.codegen.llvm import Function, Module, Register, get_bit_width
from spotweld.kernel.sorting import BLOCK, PARTS, POSITION_BITS

# The smallest `count` keys are found by filtering if the row is at least this many times as long.
_MIN_FILTER_RATIO = 8
# The filter's bound is the `count`th smallest among the minima of this many times `count` groups.
# About a fifth more than `count` keys then pass it.
_GROUPS_PER_KEY = 3
# One rank of a row at least this long is found by bisection, without sorting.
_MIN_BISECTED_LENGTH = 96
# Added to a packed key and position, this makes their bits those of a normal float64.
_MIN_NORMAL_BITS = 1 << 52


def sort_row(row: Register, element: str, scalars: Sequence[Register], vector_bits: int) -> None:
    """Sorts `row`. `scalars` are the values of SortOperands, except the first and the last."""
    code = row.code
    code.module.linked[_generate_source(code.module.features, element, vector_bits)] = None
    code.call(f"sort_{element}", [row, *scalars])


@functools.cache
def _generate_source(features: frozenset[str], element: str, vector_bits: int) -> str:
    module = Module(features)
    code = Function(module, f"sort_{element}", ("ptr", "i64", "i64", "i64", element, "i64"))
    _Routine(code, element, vector_bits).emit()
    code.finish()
    return str(module)


def _pack_mask_bits(mask: Register) -> Register:
    packed = mask.code.assign(f"bitcast {mask} to i{mask.lanes}", f"i{mask.lanes}")
    return packed.convert("zext", "i64")


class _Routine:
    def __init__(self, code: Function, element: str, vector_bits: int):
        self._code, self._element, self._vector_bits = code, element, vector_bits
        self._lanes = vector_bits // get_bit_width(element)
        self._highest = 2 ** (get_bit_width(element) - 1) - 1
        start, self._length, self._first, self._count, *traits = code.parameters
        self._negative_zero_key, self._needs_positions = traits
        parts = (
            self._emit_address(start, ((self._length & -BLOCK) + 2 * BLOCK) * index)
            for index in range(PARTS - 1)
        )
        self._row, self._keys, self._positions, self._packed = parts

    def emit(self) -> None:
        code, length, count = self._code, self._length, self._count
        is_few = (count * _MIN_FILTER_RATIO <= length) & (length >= 8 * self._lanes)
        is_single = (count - self._first).eq(1) & ~is_few & (length >= _MIN_BISECTED_LENGTH)
        with code.emit_if(is_single):
            self._select()
        with code.emit_if(~is_single & (count > 0)):
            key_count = code.emit_if_else_value(is_few, self._filter_candidates, self._take_all)
            # Keys alone cannot keep the order of equal keys that differ.
            is_tracked = code.emit_if_else_value(
                self._needs_positions.ne(0),
                lambda: code.make_constant(1, "i1"),
                lambda: self._has_both_zeros(key_count),
            )
            with code.emit_if(~is_tracked):
                self._sort([self._keys], self._element, key_count)
            with code.emit_if(is_tracked):
                self._sort_with_positions(key_count)

    def _emit_address(self, array: Register, position: Register | int) -> Register:
        return self._code.compute_address(array, self._element, position)

    def _load(self, array: Register, position: Register, lanes: int = 0) -> Register:
        return self._code.load(
            self._emit_address(array, position), self._element, lanes or self._lanes
        )

    def _pad(self, array: Register, end: Register, filler: int) -> None:
        self._code.store(
            self._emit_address(array, end), self._code.make_constant(filler, self._element, BLOCK)
        )

    def _sort(self, arrays: Sequence[Register], element: str, length: Register) -> None:
        """Sorts `arrays`, in vectors of four registers (fewer passes) if `length` is large."""
        lanes = self._vector_bits // get_bit_width(element)
        is_short, wide = length <= 2 * lanes, min(4 * lanes, BLOCK)
        if arrays[1:]:
            return sort_columns(Columns(arrays, element, lanes), length)
        for condition, width in ((is_short, lanes), (~is_short, wide)):
            with self._code.emit_if(condition):
                sort_columns(Columns(arrays, element, width), length)

    def _count_below(self, limit: Register) -> Register:
        code, wide = self._code, min(4 * self._lanes, BLOCK)
        with code.emit_loop(
            0, self._length, wide, [code.make_constant(0, self._element, wide)]
        ) as loop:
            is_below = self._load(self._row, loop.counter, wide) < limit
            loop.carried = [loop.carried[0] - is_below.convert("sext", self._element)]
        (counts,) = loop.carried
        total = code.call(f"llvm.vector.reduce.add.{counts.mangled}", [counts], self._element)
        return total.convert("zext", "i64")

    def _select(self) -> None:
        """Finds the greatest key that has at most `first` keys below it, a bit at a time."""
        code, bits = self._code, get_bit_width(self._element)
        self._pad(self._row, self._length, self._highest)
        lowest = code.make_constant(-self._highest - 1, self._element)
        with code.emit_loop(0, bits, 1, [lowest, lowest]) as loop:
            key, bit = loop.carried
            fits = self._count_below(key + bit) <= self._first
            loop.carried = [fits.select(key + bit, key), bit.emit_binary("lshr", 1)]
        key = self._normalize_negative_zero(loop.carried[0])
        earlier = self._first - self._count_below(key.eq(0).select(self._negative_zero_key, key))
        position = self._find_position(key, earlier)
        code.store(self._emit_address(self._keys, self._first), self._load(self._row, position, 1))
        code.store(
            self._emit_address(self._positions, self._first),
            position.convert("trunc", self._element),
        )

    def _find_position(self, key: Register, earlier: Register) -> Register:
        """Returns the position of the occurrence of `key` that has `earlier` others before it."""
        code, position = self._code, self._code.make_constant(0)
        for lanes in (self._lanes, 1):
            # First the vector in which it lies, and then its lane.
            end = self._length if lanes > 1 else position + self._lanes
            with code.emit_loop(position, end, lanes, [position, earlier, earlier]) as loop:
                position, earlier, remaining = loop.carried
                equal = _pack_mask_bits(
                    self._normalize_negative_zero(self._load(self._row, loop.counter, lanes)).eq(
                        key
                    )
                )
                is_ahead = remaining >= 0
                match = is_ahead.select(loop.counter, position), is_ahead.select(remaining, earlier)
                loop.carried = [*match, remaining - equal.call_intrinsic("ctpop")]
            position, earlier, _ = loop.carried
        return position

    def _normalize_negative_zero(self, keys: Register) -> Register:
        return keys.eq(self._negative_zero_key).select(0, keys)

    def _take_all(self) -> Register:
        code, lane_indices = self._code, self._code.make_vector(range(self._lanes), self._element)
        with code.emit_loop(0, (self._length + (BLOCK - 1)) & -BLOCK, self._lanes) as loop:
            positions = lane_indices + loop.counter.convert("trunc", self._element)
            exists = positions < self._length.convert("trunc", self._element)
            keys = exists.select(self._load(self._row, loop.counter), self._highest)
            code.store(self._emit_address(self._keys, loop.counter), keys)
            code.store(self._emit_address(self._positions, loop.counter), positions)
        return self._length

    def _compute_bound(self) -> Register:
        """Returns a key that at least `count` keys do not exceed.

        The groups interleave, so that a nearly sorted row gives a tight bound too.
        """
        code, wide = self._code, 4 * self._lanes
        groups = (self._count * _GROUPS_PER_KEY + (wide - 1)) & -wide
        with code.emit_loop(0, groups, wide) as outer:
            first = self._load(self._row, outer.counter, wide)
            with code.emit_loop(outer.counter, self._length - (wide - 1), groups, [first]) as loop:
                keys = self._load(self._row, loop.counter, wide)
                loop.carried = [keys.call_intrinsic("smin", loop.carried[0])]
            code.store(self._emit_address(self._keys, outer.counter), loop.carried[0])
        self._sort([self._keys], self._element, groups)
        return self._normalize_negative_zero(self._load(self._keys, self._count - 1, 1))

    def _filter_candidates(self) -> Register:
        """Copies the candidates for the smallest keys, in order, and returns their count."""
        code, wide, bound = self._code, 4 * self._lanes, self._compute_bound()
        # Once there are enough, a later key that only equals the bound cannot be needed.
        below = bound.eq(0).select(self._negative_zero_key, bound).call_intrinsic("ssub.sat", 1)
        with code.emit_loop(0, self._length, wide, [code.make_constant(0), bound]) as loop:
            (key_count, limit), keys = loop.carried, self._load(self._row, loop.counter, wide)
            quarters = [
                keys.shuffle(range(n, n + self._lanes)) for n in range(0, wide, self._lanes)
            ]
            minima = functools.reduce(
                lambda left, right: left.call_intrinsic("smin", right), quarters
            )
            append = functools.partial(self._append, keys, limit, loop.counter, key_count)
            key_count = code.emit_if_value((minima <= limit).any(), append, key_count, rare=True)
            loop.carried = [key_count, (key_count < self._count).select(bound, below)]
        self._pad(self._keys, loop.carried[0], self._highest)
        self._pad(self._positions, loop.carried[0], (1 << POSITION_BITS) - 1)
        return loop.carried[0]

    def _append(
        self, keys: Register, limit: Register, first: Register, key_count: Register
    ) -> Register:
        code, width = self._code, keys.lanes
        existing = (self._length - first).call_intrinsic("smin", width)
        bits = _pack_mask_bits(keys <= limit) & code.make_constant(-1).emit_binary(
            "lshr", 64 - existing
        )
        end = key_count + bits.call_intrinsic("ctpop")
        with code.emit_loop(key_count, end, 1, [bits]) as loop:
            (remaining_bits,) = loop.carried
            position = first + code.call(
                "llvm.cttz.i64", [remaining_bits, code.make_constant(1, "i1")], "i64"
            )
            code.store(
                self._emit_address(self._keys, loop.counter), self._load(self._row, position, 1)
            )
            code.store(
                self._emit_address(self._positions, loop.counter),
                position.convert("trunc", self._element),
            )
            loop.carried = [remaining_bits & (remaining_bits - 1)]
        return end

    def _has_both_zeros(self, key_count: Register) -> Register:
        none = self._code.make_constant(0, self._element, self._lanes)
        with self._code.emit_loop(0, key_count, self._lanes, [none, none]) as loop:
            keys = self._load(self._keys, loop.counter)
            pairs = zip(loop.carried, (keys.eq(self._negative_zero_key), keys.eq(0)), strict=True)
            loop.carried = [seen | now.convert("sext", self._element) for seen, now in pairs]
        has_negative_zero, has_zero = (flags.ne(0).any() for flags in loop.carried)
        return has_negative_zero & has_zero & self._negative_zero_key.ne(0)

    def _sort_with_positions(self, key_count: Register) -> None:
        code = self._code
        (self._sort_packed if self._element == "i32" else self._sort_pairs)(key_count)
        with code.emit_loop(0, self._count) as loop:
            position = self._load(self._positions, loop.counter, 1).convert("zext", "i64")
            code.store(
                self._emit_address(self._keys, loop.counter), self._load(self._row, position, 1)
            )

    def _sort_pairs(self, key_count: Register) -> None:
        with self._code.emit_loop(0, key_count, self._lanes) as loop:
            keys = self._normalize_negative_zero(self._load(self._keys, loop.counter))
            self._code.store(self._emit_address(self._keys, loop.counter), keys)
        self._sort([self._keys, self._positions], self._element, key_count)

    def _sort_packed(self, key_count: Register) -> None:
        """Sorts each key and its position as one float64, whose minimum is one instruction on every
        target."""
        code, lanes = self._code, self._lanes
        with code.emit_loop(0, (key_count + (2 * lanes - 1)) & -2 * lanes, lanes) as loop:
            key = self._normalize_negative_zero(self._load(self._keys, loop.counter)) ^ (1 << 31)
            position = self._load(self._positions, loop.counter).convert("zext", "i64")
            packed = (key.convert("zext", "i64") << POSITION_BITS | position) + _MIN_NORMAL_BITS
            code.store(code.compute_address(self._packed, "i64", loop.counter), packed)
        self._sort([self._packed], "double", key_count)
        with code.emit_loop(0, self._count, lanes) as loop:
            packed = code.load(
                code.compute_address(self._packed, "i64", loop.counter), "i64", lanes
            )
            positions = packed.convert("trunc", "i32") & (1 << POSITION_BITS) - 1
            code.store(self._emit_address(self._positions, loop.counter), positions)
