"""Ops that rearrange elements: concatenation, padding, flip, roll, repeat, tril and triu."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from spotweld.frontend.lowerings.registry import Site, lowers
from spotweld.frontend.lowerings.values import Operand, Value, concatenate
from spotweld.graph.builder import replace_dimension
from spotweld.index.algebra import maximum, minimum, modulo
from spotweld.index.expr import Index, Indices, hint
from spotweld.index.shapes import get_axes

# Maps a position that may lie outside range(size) to the one that supplies its value.
Fold = Callable[[Index, Index], Index]
# A roll along a dimension with at least this stride indexes with a modulo, whose cost is amortized
# over that many adjacent elements. Along other dimensions it is a concat of two slices.
_MIN_MODULO_STRIDE = 16


@lowers("cat")
def cat(site: Site, tensors: Sequence[Value], dim: int = 0) -> Value:
    # A tensor of shape [0] is ignored, whatever the rank of the others.
    operands = [operand.cast(site.dtype) for operand in tensors if operand.shape != (0,)]
    return concatenate(operands, operands[0].normalize_dim(dim))


@lowers("stack")
def stack(site: Site, tensors: Sequence[Value], dim: int = 0) -> Value:
    dim %= len(site.shape)
    return cat(site, [x.reshape((*x.shape[:dim], 1, *x.shape[dim:])) for x in tensors], dim)


def _compute_source_index(padded: Indices, padding: Sequence[Index]) -> list[Index]:
    """Returns each `padded` element's input index. `padding` starts at the last dimension."""
    index = list(get_axes(padded))
    for reverse_dim, before in enumerate(padding[::2], 1):
        index[-reverse_dim] -= before
    return index


@lowers("constant_pad_nd", is_cheap=True)
def constant_pad(site: Site, x: Value, padding: Sequence[Index], value: Operand = 0) -> Value:
    return x.read_at_or(
        site.shape, _compute_source_index(site.shape, padding), site.convert_fill_value(value)
    )


def _reflect_index(position: Index, size: Index) -> Index:
    distance = maximum(position, -position)
    return minimum(distance, 2 * (size - 1) - distance)


def _clamp_index(position: Index, size: Index) -> Index:
    return minimum(maximum(position, 0), size - 1)


def _map_padded_index(
    map_index: Fold, padded: Indices, x: Value, padding: Sequence[Index]
) -> list[Index]:
    return list(map(map_index, _compute_source_index(padded, padding), x.shape))


def pad_by_index_map(map_index: Fold, site: Site, x: Value, padding: Sequence[Index]) -> Value:
    return x.read_at(site.shape, _map_padded_index(map_index, site.shape, x, padding))


def replication_backward(site: Site, grad: Value, x: Value, padding: Sequence[Index]) -> Value:
    return site.full(0).scatter(
        grad, _map_padded_index(_clamp_index, grad.shape, x, padding), "add"
    )


def reflection_backward(site: Site, grad: Value, x: Value, padding: Sequence[Index]) -> Value:
    """Along each dimension, adds an element's gradient to those of its two mirror images."""
    grad = grad.widen()
    for dimension, before in zip(reversed(range(x.rank)), padding[::2], strict=False):
        shape, last = (
            replace_dimension(grad.shape, dimension, x.shape[dimension]),
            x.shape[dimension] - 1,
        )
        axes = get_axes(shape)
        axis = axes[dimension]
        direct, first, second = (
            grad.read_at_or(
                shape, replace_dimension(axes, dimension, before + position), 0, [margin]
            )
            for position, margin in (
                (axis, 0),
                (-axis, axis - 1),
                (2 * last - axis, last - 1 - axis),
            )
        )
        grad = first + direct + second
    return grad


for _rank in (1, 2, 3):
    lowers(f"reflection_pad{_rank}d", is_cheap=True)(
        functools.partial(pad_by_index_map, _reflect_index)
    )
    lowers(f"replication_pad{_rank}d", is_cheap=True)(
        functools.partial(pad_by_index_map, _clamp_index)
    )
    lowers(f"reflection_pad{_rank}d_backward")(reflection_backward)
    lowers(f"replication_pad{_rank}d_backward")(replication_backward)


@lowers("flip", is_cheap=True)
def flip(site: Site, x: Value, dims: Sequence[int]) -> Value:
    flipped = {x.normalize_dim(dim) for dim in dims}
    pairs = enumerate(zip(get_axes(x.shape), x.shape, strict=True))
    return x.read_at(
        x.shape, [size - 1 - axis if n in flipped else axis for n, (axis, size) in pairs]
    )


@lowers("roll", is_cheap=True)
def roll(site: Site, x: Value, shifts: Sequence[Index], dims: Sequence[int] = ()) -> Value:
    if not dims:
        return roll(site, x.flatten(), shifts, [0]).reshape(x.shape)
    for shift, dimension in zip(shifts, map(x.normalize_dim, dims), strict=True):
        size = x.shape[dimension]
        wrapped_shift, axes = modulo(shift, size), get_axes(x.shape)
        if hint(site.result.strides[dimension]) >= _MIN_MODULO_STRIDE and x.shape == site.shape:
            x = x.read_at(
                x.shape, replace_dimension(axes, dimension, modulo(axes[dimension] - shift, size))
            )
            continue
        slices = (
            x.narrow(dimension, size - wrapped_shift, wrapped_shift),
            x.narrow(dimension, 0, size - wrapped_shift),
        )
        x = concatenate(slices, dimension)
    return x


@lowers("repeat", is_cheap=True)
def repeat(site: Site, x: Value, repeats: Any) -> Value:
    axes = get_axes(site.shape)[len(site.shape) - x.rank :]
    return x.read_at(site.shape, list(map(modulo, axes, x.shape)))


@lowers("tril", is_cheap=True)
def tril(site: Site, x: Value, diagonal: Index = 0) -> Value:
    row, column = get_axes(x.shape)[-2:]
    return x.guard(row - column + diagonal, x.shape).where(x, 0)


@lowers("triu", is_cheap=True)
def triu(site: Site, x: Value, diagonal: Index = 0) -> Value:
    row, column = get_axes(x.shape)[-2:]
    return x.guard(column - row - diagonal, x.shape).where(x, 0)
