"""Sorting and selection along a dimension. Equal elements keep their order, and NaN is greatest."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator

from torch import Tensor

from spotweld.frontend.lowerings.arithmetic import as_integer, bitcast
from spotweld.frontend.lowerings.indexing import ensure_1d
from spotweld.frontend.lowerings.patching import patch_if, pin_result
from spotweld.frontend.lowerings.registry import Site, lowers, promote_dtypes
from spotweld.frontend.lowerings.values import (
    NotLoweredError,
    Operand,
    Position,
    Value,
    concatenate,
)
from spotweld.graph.dtypes import DType, float32, float64, int32, int64
from spotweld.graph.nodes import Failure, Sort
from spotweld.index.algebra import floor_divide
from spotweld.index.expr import Index, get_lower_bound, get_upper_bound, hint
from spotweld.index.shapes import get_axes
from spotweld.kernel.sorting import POSITION_BITS

# One element of a row up to this length is selected by a sorting network of pointwise ops.
_MAX_NETWORK_LENGTH = 32
# ATen sorts most of a longer row in fewer steps than the bitonic sort takes.
_MAX_SORTED_LENGTH = 1 << 16
# Eager uses insertion sort, which is stable, for rows up to this length.
_MAX_EAGER_STABLE_LENGTH = 16
# `isin` compares each element with up to this many members, and sorts any more.
_MAX_COMPARED_MEMBERS = 256
_TOO_LONG = Failure(RuntimeError, f"a sorted row must have under 2**{POSITION_BITS} elements")


class _Rows:
    """A tensor with the dimension that is sorted moved last."""

    def __init__(self, site: Site, x: Value, dim: int):
        x = ensure_1d(x)
        self._site, self._dimension = site, x.normalize_dim(dim)
        order = [dimension for dimension in range(x.rank) if dimension != self._dimension]
        self.values, self.length = x.permute([*order, self._dimension]), x.shape[self._dimension]

    def restore_layout(self, *results: Value) -> list[Value]:
        last = self.values.rank - 1
        order = [*range(self._dimension), last, *range(self._dimension, last)]
        return [result.permute(order) for result in results]

    def take_sorted(
        self, count: Index, descending: bool = False, skipped: Index = 0
    ) -> tuple[Value, Value]:
        """Returns the first `count` sorted elements after `skipped`, and their indices."""
        site, keys = self._site, _encode_keys(self.values)
        if self.length == 1:
            return self.values, keys.create_like(0)
        if not site.on_cpu:
            raise NotLoweredError
        if site.has_library and hint(self.length) > _MAX_SORTED_LENGTH < 8 * hint(count):
            raise NotLoweredError(f"ATen is faster at sorting a row of {self.length} elements")
        if get_upper_bound(self.length) >= 1 << POSITION_BITS:
            fits = keys.guard((1 << POSITION_BITS) - 1 - self.length, ())
            keys = fits.require(keys, 0, _TOO_LONG)
        keys, shape = ~keys if descending else keys, (*keys.shape[:-1], count)
        ops = (
            Sort(gives_positions, self.values.dtype.is_float, skipped)
            for gives_positions in (False, True)
        )
        sorted_keys, positions = (
            keys.wrap(site.builder.add(op, [keys.node], shape, keys.dtype)) for op in ops
        )
        return _decode_keys(
            ~sorted_keys if descending else sorted_keys, self.values.dtype
        ), positions

    def select_rank(self, rank: Index) -> tuple[Value, Value]:
        """Returns the element at index `rank` in sorted order, and its original index."""
        if self.can_use_network and isinstance(rank, int):
            key = _select_by_network(_encode_keys(self.values), rank)
            return _decode_keys(key, self.values.dtype), key
        return self.take_sorted(1, skipped=rank)

    @property
    def can_use_network(self) -> bool:
        is_short = isinstance(self.length, int) and self.length <= _MAX_NETWORK_LENGTH
        return is_short and not self._site.is_used(1)


def _encode_keys(x: Value) -> Value:
    """Returns integer keys with the same order as `x`. NaN is the greatest, and -0.0 is -1."""
    if not x.dtype.is_float:
        return x.cast(int64 if x.dtype is int64 else int32)
    wide = x.widen()
    bits = as_integer(wide)
    return wide.is_nan().where(bits.dtype.highest, _flip_if_negative(bits))


def _decode_keys(keys: Value, dtype: DType) -> Value:
    return bitcast(_flip_if_negative(keys), dtype.computed_as) if dtype.is_float else keys


def _flip_if_negative(bits: Value) -> Value:
    return bits ^ (bits.apply("shift_right", bits.dtype.digits) & bits.dtype.highest)


def _generate_comparisons(length: int) -> Iterator[tuple[int, int]]:
    """Yields the index pairs of Batcher's odd-even merge sort that are below `length`."""
    for merged in (1 << power for power in range((length - 1).bit_length())):
        for distance in (merged >> power for power in range(merged.bit_length())):
            for first in range(distance % merged, length - distance):
                is_lower = (first - distance % merged) // distance % 2 == 0
                if is_lower and first // (2 * merged) == (first + distance) // (2 * merged):
                    yield first, first + distance


def _split_columns(rows: Value) -> list[Value]:
    return [rows.narrow(rows.rank - 1, index, 1) for index in range(hint(rows.shape[-1]))]


def _select_by_network(rows: Value, rank: int) -> Value:
    """Returns sorted element `rank` of `rows`. Comparisons that do not affect it are dead code."""
    wires = _split_columns(rows)
    for first, second in _generate_comparisons(len(wires)):
        left, right = wires[first], wires[second]
        wires[first], wires[second] = (
            left.apply(op_name, right) for op_name in ("quick_minimum", "quick_maximum")
        )
    return wires[rank]


def _reject_likely_ties(site: Site, x: Value) -> None:
    """Falls back if `x` is likely to have ties, among which eager's order is unspecified."""
    if site.has_library and site.is_used(1) and x.dtype not in (float32, float64):
        raise NotLoweredError(f"ties are common in {x.dtype}, and the library picks among them")


@lowers("sort.default sort.stable")
def sort(
    site: Site, x: Value, dim: int = -1, descending: bool = False, stable: bool = False
) -> list[Value]:
    rows = _Rows(site, x, dim)
    if not stable and get_upper_bound(rows.length) > _MAX_EAGER_STABLE_LENGTH:
        _reject_likely_ties(site, x)
    return rows.restore_layout(*rows.take_sorted(rows.length, descending))


@lowers("topk.default")
def topk(
    site: Site, x: Value, k: Index, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    rows = _Rows(site, x, dim)
    _reject_likely_ties(site, x)
    if site.has_library and not sorted:
        raise NotLoweredError("with sorted=False, only ATen gives eager's order")
    return rows.restore_layout(*rows.take_sorted(k, largest))


@lowers("kthvalue.default")
def kthvalue(site: Site, x: Value, k: Index, dim: int = -1, keepdim: bool = False) -> list[Value]:
    rows = _Rows(site, x, dim)
    _reject_likely_ties(site, x)
    if get_lower_bound(k) < 1 or get_lower_bound(rows.length - k) < 0:
        raise NotLoweredError("k may be out of range")
    return rows.restore_layout(*rows.select_rank(k - 1))


def _find_median_rank(site: Site, x: Value, dim: int | None) -> tuple[_Rows, Index]:
    rows = _Rows(site, x.flatten() if dim is None else x, dim or 0)
    if get_lower_bound(rows.length) < 1:
        raise NotLoweredError("a dimension may be empty")
    return rows, floor_divide(rows.length - 1, 2)


def _get_empty_median(site: Site) -> Value:
    """Eager converts NaN to the dtype, which on x86 gives these integers."""
    dtype = site.dtype
    return site.full(math.nan if dtype.is_float else int(dtype.lowest) * (dtype.bytes >= 4))


@lowers("median.default median.dim")
def median(site: Site, x: Value, dim: int | None = None, keepdim: bool = False) -> list[Value]:
    """A row that contains NaN gives its first NaN."""
    if dim is None and 0 in x.shape:
        return [_get_empty_median(site)]
    (rows, rank), wide = _find_median_rank(site, x, dim), x.dtype.computed_as
    values, last = rows.values.cast(wide), [rows.values.rank - 1]
    if rows.can_use_network and x.dtype.is_float:
        value = position = _select_by_network(values, hint(rank))
        has_nan = functools.reduce(operator.or_, map(Value.is_nan, _split_columns(values)))
    else:
        (value, position), is_nan = rows.select_rank(rank), values.is_nan()
        indices = values.iota(get_axes(values.shape)[-1], values.shape).cast(position.dtype)
        first = is_nan.where(indices, rows.length).reduce("minimum", last)
        has_nan = first < rows.length
        position = has_nan.where(first, position)
    value = has_nan.where(math.nan, value) if x.dtype.is_float else value
    return rows.restore_layout(value, position)[: len(site.results)]


@lowers("nanmedian.default nanmedian.dim")
def nanmedian(site: Site, x: Value, dim: int | None = None, keepdim: bool = False) -> list[Value]:
    if dim is None and 0 in x.shape:
        return [_get_empty_median(site)]
    rows, max_rank = _find_median_rank(site, x, dim)
    non_nan_count = (~rows.values.widen().is_nan()).cast(int64).sum([rows.values.rank - 1])
    # Eager takes the middle element of a row that is all NaN.
    rank = non_nan_count.eq(0).where(max_rank, (non_nan_count - 1).apply("shift_right", 1))
    results = (_gather_last_dimension(result, rank) for result in rows.take_sorted(max_rank + 1))
    return rows.restore_layout(*results)[: len(site.results)]


@lowers("mode.default")
def mode(site: Site, x: Value, dim: int = -1, keepdim: bool = False) -> list[Value]:
    """Returns the smallest of the most frequent elements, and its last index."""
    rows, _ = _find_median_rank(site, x, dim)
    if (
        site.has_library
        and site.is_used(1)
        and get_upper_bound(rows.length) > _MAX_EAGER_STABLE_LENGTH
    ):
        raise NotLoweredError("only ATen gives eager's index among equal elements")
    values, positions = rows.take_sorted(rows.length)
    if (
        x.dtype.is_float
        and not site.has_library
        and get_lower_bound(rows.length) <= _MAX_EAGER_STABLE_LENGTH
    ):
        values, positions = _order_by_insertion(site, rows.values.widen(), values, positions)
    *others, axis = get_axes(values.shape)
    indices, last = values.iota(axis, values.shape), values.rank - 1
    starts = values.ne(values.read_at_or(values.shape, [*others, axis - 1], 0)).where(indices, 0)
    end = (indices - starts.scan("maximum", last)).reduce("argmax", [last])
    results = rows.restore_layout(
        _gather_last_dimension(values, end), _gather_last_dimension(positions, end)
    )
    if not (x.dtype.is_float and site.has_library and site.on_cpu):
        return results
    # Eager sorts with `<`, so the final position of a NaN depends on its sorting algorithm.
    has_nan = values.narrow(last, rows.length - 1, 1).is_nan()
    pinned = [*map(pin_result, results, site.results)]
    return patch_if(has_nan, patch_mode, pinned, [x], (dim, keepdim))


def patch_mode(
    flags: Tensor, results: list[Tensor], operands: list[Tensor], dim: int, keepdim: bool
) -> None:
    for result, expected in zip(results, operands[0].detach().mode(dim, keepdim), strict=True):
        result.copy_(expected)


def _order_by_insertion(
    site: Site, rows: Value, values: Value, positions: Value
) -> tuple[Value, Value]:
    """Reorders the sorted `values` and `positions` of `rows` as eager's insertion sort would.

    No element moves past a NaN, except that one less than the row's first goes to the front.
    """
    (*others, axis), last = get_axes(rows.shape), rows.rank - 1
    is_nan = rows.is_nan()
    minima = is_nan.where(math.inf, rows).scan("minimum", last)
    is_new_minimum = rows < minima.read_at_or(rows.shape, [*others, axis - 1], math.inf)
    earlier_nans = is_nan.cast(int32).scan("add", last) - is_nan.cast(int32)
    segments = (is_new_minimum & ~is_nan.take_first([last])).where(0, earlier_nans)
    sorted_segments = _gather_last_dimension(segments, positions.cast(int64))
    _, order = _Rows(site, sorted_segments, last).take_sorted(rows.shape[-1])
    return _gather_last_dimension(values, order.cast(int64)), _gather_last_dimension(
        positions, order.cast(int64)
    )


@lowers("isin")
def isin(site: Site, x: Operand, members: Operand, **options: bool) -> Value:
    dtype = promote_dtypes(site, x, members)
    x, members = site.convert_operand(x, dtype), site.convert_operand(members, dtype).flatten()
    if get_upper_bound(members.shape[0]) <= _MAX_COMPARED_MEMBERS:
        is_member = x.expand_rank(0, x.rank + 1).eq(members).reduce("or", [x.rank])
    elif site.has_library:
        raise NotLoweredError(f"ATen sorts more than {_MAX_COMPARED_MEMBERS} test elements")
    else:
        is_member = _search_members(site, x, members)
    return ~is_member if options.get("invert") else is_member


def _search_members(site: Site, x: Value, members: Value) -> Value:
    """Whether each element of `x` is among the 1-d `members`, by sorting and bisection."""
    (count,) = members.shape
    # Repeating a member keeps index 0 in range when `count` is 0.
    padded = concatenate([members, members.take_first([0])], 0)
    table = _Rows(site, padded, 0).take_sorted(count + 1)[0].cast(x.dtype)
    index = x.cast(int64).create_like(0)
    for bit in reversed(
        range(int(min(get_upper_bound(count), (1 << POSITION_BITS) - 1)).bit_length())
    ):
        candidate = (index + (1 << bit)).minimum(count)
        index = (table.read_at(x.shape, [candidate]) <= x).where(candidate, index)
    return table.read_at(x.shape, [index]).eq(x) & x.guard(count - 1, ())


def _gather_last_dimension(rows: Value, rank: Value) -> Value:
    position: Position = rank if rows.shape[-1] != 1 else 0
    return rows.read_at(rank.shape, [*get_axes(rank.shape)[:-1], position])
