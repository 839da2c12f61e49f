"""Shapes, and the indices that address them."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import TypeVar

from spotweld.index.algebra import (
    divide_exactly,
    floor_divide,
    get_coefficients,
    get_operations,
    get_stride,
    is_in_range,
    is_nonnegative,
    maximum,
    memoize,
    minimum,
    modulo,
    simplify_divmod,
    substitute,
)
from spotweld.index.expr import (
    Axis,
    Index,
    Indices,
    Lookup,
    Symbol,
    Variable,
    get_variables,
    hint,
    make_axis,
    make_lookup,
    multiply_indices,
    sum_indices,
)

Item = TypeVar("Item")

# IDs for fresh axes. IDs below 1000 are reserved for shape dimensions and renumbered loops.
_fresh_axis_ids = itertools.count(1000)


@memoize
def get_axes(shape: Indices) -> Indices:
    """Returns the index of an element of `shape`: an axis for each dimension, or 0 for size 1."""
    return tuple(
        0 if size == 1 else make_axis(dimension, size) for dimension, size in enumerate(shape)
    )


def drop_dimensions(items: Iterable[Item], dimensions: Container[int]) -> tuple[Item, ...]:
    """Returns `items`, a shape or an index, without the entries at `dimensions`."""
    return tuple([item for dimension, item in enumerate(items) if dimension not in dimensions])


def get_free_axes(index: Iterable[Index]) -> tuple[Axis, ...]:
    """Returns the axes that `index` depends on, in order of appearance."""
    free_variables = (
        variable
        for component in index
        for variable in sorted(get_variables(component), key=lambda variable: variable.number)
    )
    return tuple(
        dict.fromkeys(variable for variable in free_variables if isinstance(variable, Axis))
    )


def get_lookups(index: Indices) -> list[Lookup]:
    lookups = {
        variable
        for component in index
        for variable in get_variables(component)
        if isinstance(variable, Lookup)
    }
    return sorted(lookups, key=lambda variable: variable.number)


def renumber_lookups(index: Indices, new_ids: Sequence[int] | Mapping[int, int]) -> Indices:
    lookups = get_lookups(index)
    return substitute_all(
        index,
        {variable: make_lookup(new_ids[variable.number], variable.extent) for variable in lookups},
    )


def bind_axes(shape: Indices, index: Indices) -> dict[Variable, Index]:
    """Maps each axis of `shape` to the corresponding component of `index`."""
    pairs = zip(get_axes(shape), index, strict=True)
    return {shape_axis: value for shape_axis, value in pairs if isinstance(shape_axis, Axis)}


def substitute_all(index: Indices, values: Mapping[Variable, Index]) -> Indices:
    return tuple([substitute(component, values) for component in index])


@memoize
def get_contiguous_strides(shape: Indices) -> Indices:
    return tuple(multiply_indices(shape[dimension + 1 :]) for dimension in range(len(shape)))


def get_dense_strides(shape: Indices, slowest_first: Sequence[int]) -> Indices:
    strides = get_contiguous_strides(tuple(shape[dimension] for dimension in slowest_first))
    return tuple(strides[slowest_first.index(dimension)] for dimension in range(len(shape)))


@memoize
def compute_offset(index: Indices, strides: Indices) -> Index:
    return simplify_divmod(
        sum_indices(component * stride for component, stride in zip(index, strides, strict=True))
    )


def compute_row_major_offset(axes: Sequence[Axis]) -> Index:
    """Returns the linear offset over `axes`, of which the last varies fastest."""
    return compute_offset(tuple(axes), get_contiguous_strides(get_extents(axes)))


def compute_span(shape: Indices, strides: Indices) -> Index:
    """Returns the element count of the memory range that `shape` and `strides` address."""
    return (
        0
        if 0 in shape
        else 1
        + sum_indices((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    )


def unflatten(position: Index, shape: Indices) -> Indices:
    """Returns the index in `shape` of the element at the row-major offset `position`."""
    quotients = [floor_divide(position, stride) for stride in get_contiguous_strides(shape)]
    return (*quotients[:1], *map(modulo, quotients[1:], shape[1:]))


@memoize
def is_in_bounds(index: Indices, shape: Indices) -> bool:
    return all(map(is_in_range, index, shape))


@memoize
def get_unproven_margins(index: Indices, shape: Indices) -> Indices:
    """Returns the margins of `index` in `shape` that neither a proof nor a guard keeps >= 0."""
    pairs = zip(index, shape, strict=True)
    margins = (get_margins((part,), (size,)) for part, size in pairs if _is_unguarded(part, size))
    return tuple(margin for pair in margins for margin in pair if not is_nonnegative(margin))


def _is_unguarded(index: Index, size: Index) -> bool:
    parts = index, size, *get_extents(get_free_axes((index,)))
    symbols = (item for part in parts for item in get_variables(part) if isinstance(item, Symbol))
    return not isinstance(index, Lookup) and any(symbol.is_unguarded for symbol in symbols)


def wrap_index(index: Index, size: Index) -> Index:
    """Resolves an `index` that counts from the end of `size` if it is negative."""
    return index + size * minimum(maximum(-index, 0), 1)


def get_margins(index: Indices, shape: Indices) -> Indices:
    """Returns expressions that are all >= 0 exactly where `index` is in the bounds of `shape`."""
    return *index, *(size - 1 - component for component, size in zip(index, shape, strict=True))


@memoize
def get_nesting_depth(index: Indices) -> int:
    """Returns the nesting depth of divisions, remainders, minima and maxima in `index`."""
    return max(
        (
            1 + get_nesting_depth((atom.left,))
            for component in index
            for atom in get_operations(component)
        ),
        default=0,
    )


@memoize
def estimate_volume(shape: Indices) -> int:
    """Returns the element count of `shape` for the example inputs."""
    return hint(multiply_indices(shape))


def get_extents(axes: Iterable[Axis]) -> Indices:
    return tuple([loop_axis.extent for loop_axis in axes])


def make_fresh_axis(extent: Index) -> Axis:
    """Returns an axis with `extent` that is distinct from every existing axis."""
    return make_axis(next(_fresh_axis_ids), extent)


def make_fresh_position(size: Index) -> Index:
    """Returns a fresh axis with extent `size`, or 0 if `size` is 1."""
    return 0 if size == 1 else make_fresh_axis(size)


def split_axis(loop_axis: Axis, inner_extent: Index) -> Index | None:
    """Returns `loop_axis` in terms of two fresh axes, if `inner_extent` is a proper divisor."""
    outer_extent = divide_exactly(loop_axis.extent, inner_extent)
    if outer_extent is None or 1 in (outer_extent, inner_extent):
        return None
    return make_fresh_axis(outer_extent) * inner_extent + make_fresh_axis(inner_extent)


def find_simplifying_split(index: Index) -> dict[Variable, Index]:
    """Returns an axis split that removes a division or remainder from `index`, or else {}."""
    for atom in get_operations(index):
        if atom.is_size:
            continue
        for loop_axis in get_free_axes((atom.left,)) if atom.name in ("//", "%") else ():
            step = get_stride(atom.left, loop_axis)
            period = None if step is None else divide_exactly(atom.right, step)
            split_index = (
                split_axis(loop_axis, period) if period is not None and hint(period) > 0 else None
            )
            if split_index is None:
                continue
            if _count_operations(substitute(atom, {loop_axis: split_index})) < _count_operations(
                atom
            ):
                return {loop_axis: split_index}
        if split := find_simplifying_split(atom.left):
            return split
    return {}


def _count_operations(index: Index) -> int:
    return sum(
        1 + _count_operations(atom.left) for atom in get_operations(index) if not atom.is_size
    )


@memoize
def estimate_stride(element_offset: Index, loop_axis: Axis) -> float:
    """Returns the approximate absolute stride of `element_offset` along `loop_axis`."""
    step = get_stride(element_offset, loop_axis)
    if step is not None:
        return abs(hint(step))
    # The axis is inside an operation, as in a roll, a reflection or a division. Such an operation
    # mostly moves by 1, so take the stride that multiplies it.
    sizes = [
        size
        for atoms, size in get_coefficients(element_offset).items()
        if any(loop_axis in atom.variables for atom in atoms)
    ]
    return min(abs(hint(size)) for size in sizes)


def iterate_positions(shape: Sequence[Index]) -> Iterable[tuple[int, ...]]:
    """Iterates over the indices of the static `shape` in row-major order."""
    return itertools.product(*(range(hint(size)) for size in shape))
