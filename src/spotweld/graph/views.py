"""The usual views, each as one reindex."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from spotweld.graph.builder import Builder, replace_dimension
from spotweld.graph.dtypes import bool_
from spotweld.graph.nodes import Map, Node, Reindex
from spotweld.index.expr import Index, Indices, get_lower_bound, hint, is_size, multiply_indices
from spotweld.index.shapes import (
    compute_offset,
    get_axes,
    get_contiguous_strides,
    get_margins,
    unflatten,
)

# For each dimension, how many elements are added before it and after it.
Margins = list[tuple[Index, Index]]


def broadcast(builder: Builder, node: Node, shape: Indices) -> Node:
    if node.shape == shape:
        return node
    trailing = get_axes(shape)[len(shape) - len(node.shape) :]
    index = tuple(0 if size == 1 else axis for size, axis in zip(node.shape, trailing, strict=True))
    return builder.reindex(node, shape, index)


def permute(builder: Builder, node: Node, order: Sequence[int]) -> Node:
    shape = tuple(node.shape[dimension] for dimension in order)
    axes = dict(zip(order, get_axes(shape), strict=True))
    return builder.reindex(node, shape, tuple(axes[dimension] for dimension in range(len(order))))


def narrow(
    builder: Builder, node: Node, dimension: int, start: Index, length: Index, step: Index = 1
) -> Node:
    shape = replace_dimension(node.shape, dimension, length)
    axes = get_axes(shape)
    return builder.reindex(
        node, shape, replace_dimension(axes, dimension, start + axes[dimension] * step)
    )


def select(builder: Builder, node: Node, dimension: int, position: Index) -> Node:
    shape = node.shape[:dimension] + node.shape[dimension + 1 :]
    axes = get_axes(shape)
    return builder.reindex(node, shape, (*axes[:dimension], position, *axes[dimension:]))


def reshape(builder: Builder, node: Node, shape: Indices) -> Node:
    if 0 in shape or 0 in node.shape:
        return builder.constant(0, node.dtype, shape)
    axes, index = get_axes(shape), list[Index]()
    for old, new in _match_dimension_groups(node.shape, shape):
        index += unflatten(
            compute_offset(axes[new], get_contiguous_strides(shape[new])), node.shape[old]
        )
    pairs = zip(index, node.shape, strict=True)
    return builder.reindex(
        node, shape, tuple(0 if size == 1 else component for component, size in pairs)
    )


def _match_dimension_groups(old: Indices, new: Indices) -> Iterator[tuple[slice, slice]]:
    """Yields the shortest dimension ranges of `old` and `new` with provably equal volumes."""
    old_start = new_start = 0
    old_end = new_end = 1
    while old_end <= len(old) and new_end <= len(new):
        old_count, new_count = (
            multiply_indices(old[old_start:old_end]),
            multiply_indices(new[new_start:new_end]),
        )
        if old_count == new_count:
            yield slice(old_start, old_end), slice(new_start, new_end)
            old_start, new_start, old_end, new_end = old_end, new_end, old_end + 1, new_end + 1
        elif hint(old_count) < hint(new_count):
            old_end += 1
        else:
            new_end += 1
    yield slice(old_start, None), slice(new_start, None)


def read_or(
    builder: Builder, node: Node, index: Indices, otherwise: Node, also: Sequence[Index] = ()
) -> Node:
    """Reads `node` at `index`, or gives `otherwise` where `index` is out of bounds.

    `index` is in terms of the axes of `otherwise`. The result is `otherwise` too where any
    expression in `also` is negative.
    """
    shape = otherwise.shape
    if 0 in node.shape:
        return otherwise
    inside = builder.constant(True, bool_, shape)
    for margin in (*get_margins(index, node.shape), *also):
        inside = builder.map("and", inside, builder.guard(margin, shape))
    return builder.map("where", inside, builder.reindex(node, shape, index, True), otherwise)


def strip_zero_padding(builder: Builder, node: Node) -> tuple[Node, Margins]:
    """Returns the source that `read_or` zero-padded into `node`, or `node`, and the padding."""
    unpadded: tuple[Node, Margins] = node, [(0, 0)] * len(node.shape)
    if node.op != Map("where") or not isinstance(read := node.operands[1].op, Reindex):
        return unpadded
    source, index = node.operands[1].operands[0], read.source_index
    if len(source.shape) != len(node.shape):
        return unpadded
    sides = zip(get_axes(node.shape), index, node.shape, source.shape, strict=True)
    margins = [
        (axis - position, size - source_size - (axis - position))
        for axis, position, size, source_size in sides
    ]
    if not all(
        is_size(width) and get_lower_bound(width) >= 0 for pair in margins for width in pair
    ):
        return unpadded
    # Equal nodes are interned, so rebuilding the padding proves that it has the same condition.
    zeros = builder.constant(0, node.dtype, node.shape)
    return (source, margins) if read_or(builder, source, index, zeros) is node else unpadded
