"""Moves slices up through matmuls, so that unused rows and columns are not computed.

A classifier reads one token of its last layer. A backward pass over the graph finds, for each
dimension of each value, the one slice that all of its users stay within, and the values are then
rebuilt with those slices alone.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from spotweld.graph.analysis import map_to_source_index
from spotweld.graph.builder import Builder
from spotweld.graph.nodes import Graph, Map, Node, Product, Reduce, Reindex
from spotweld.index.algebra import get_stride
from spotweld.index.expr import Index, Indices, hint, is_size
from spotweld.index.shapes import get_axes, get_free_axes
from spotweld.passes.rewrite import rewrite


class Slice(NamedTuple):
    start: Index
    step: Index
    length: Index


# The part of a value that is needed: for each dimension a slice, or None for all of it.
Part: TypeAlias = "tuple[Slice | None, ...]"


def narrow_products(graph: Graph) -> Graph:
    if not any(isinstance(node.op, Product) for node in graph.nodes):
        return graph
    parts = _find_required_parts(graph)
    if not any(isinstance(node.op, Product) for node in parts):
        return graph

    def narrow(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if node not in parts and parts.keys().isdisjoint(node.operands):
            return None
        return _rebuild_narrowed(builder, node, operands, parts)

    return rewrite(graph, narrow)


def _find_required_parts(graph: Graph) -> dict[Node, Part]:
    """Returns the required part of each node that is partly used and can be computed in part."""
    required: dict[Node, Part] = {}
    parts: dict[Node, Part] = {}
    for node in reversed(graph.nodes):
        if isinstance(node.op, Map | Reindex | Reduce | Product) and any(required.get(node, ())):
            parts[node] = required[node]
        for operand, part in zip(node.operands, _get_operand_parts(node, parts), strict=True):
            pairs = zip(part, required.get(operand, part), strict=True)
            required[operand] = tuple(
                current if current == previous else None for current, previous in pairs
            )
    return parts


def _get_operand_parts(node: Node, parts: dict[Node, Part]) -> list[Part]:
    op, part = node.op, parts.get(node, (None,) * len(node.shape))
    if isinstance(op, Reindex):
        source, *lookups = node.operands
        index = () if op.guarded else _get_source_index(node, part)
        slices = tuple(map(_find_slice, index, source.shape)) or (None,) * len(source.shape)
        return [slices, *[part] * len(lookups)]
    if isinstance(op, Reduce | Product):
        result_slices, rank = iter(part), len(node.operands[0].shape)
        part = tuple(
            None if dimension in op.dimensions else next(result_slices) for dimension in range(rank)
        )
    if isinstance(op, Map | Reduce | Product):
        return [part] * len(node.operands)
    return [(None,) * len(operand.shape) for operand in node.operands]


def _find_slice(position: Index, size: Index) -> Slice | None:
    """Returns the slice that `position` reads, if it is a slice with a length below `size`."""
    axes = get_free_axes((position,))
    step = get_stride(position, axes[0]) if len(axes) == 1 else None if axes else 1
    if step is None or not is_size(start := position - step * sum(axes)):
        return None
    count = axes[0].extent if axes else 1
    return Slice(start, step, count) if hint(count) < hint(size) else None


def _get_part_shape(shape: Indices, part: Part) -> Indices:
    return tuple(span.length if span else size for span, size in zip(part, shape, strict=True))


def _get_part_index(shape: Indices, part: Part) -> Indices:
    """Returns the index in `shape` of each element of `part`."""
    pairs = zip(part, get_axes(_get_part_shape(shape, part)), strict=True)
    return tuple(span.start + span.step * axis if span else axis for span, axis in pairs)


def _get_source_index(node: Node, part: Part) -> Indices:
    return map_to_source_index(node, _get_part_index(node.shape, part))


def _rebuild_narrowed(
    builder: Builder, node: Node, operands: list[Node], parts: dict[Node, Part]
) -> Node:
    op, part = node.op, parts.get(node, (None,) * len(node.shape))
    shape, sliced = _get_part_shape(node.shape, part), []
    for old, new, required in zip(
        node.operands, operands, _get_operand_parts(node, parts), strict=True
    ):
        applied = parts.get(old, (None,) * len(required))
        remaining = tuple(
            None if applied_slice else span
            for span, applied_slice in zip(required, applied, strict=True)
        )
        sliced.append(
            builder.reindex(
                new, _get_part_shape(new.shape, remaining), _get_part_index(new.shape, remaining)
            )
        )
    if isinstance(op, Map):
        return builder.map(op.name, *sliced, dtype=node.dtype, failure=op.failure)
    if not isinstance(op, Reindex):
        return builder.add(op, sliced, shape, node.dtype, node.device)
    # Along a narrowed dimension, this view was the slice, so its axis now indexes the source.
    index = _get_source_index(node, part)
    pairs = zip(index, parts.get(node.operands[0], (None,) * len(index)), strict=True)
    index = tuple(
        sum(get_free_axes((component,))) if applied_slice else component
        for component, applied_slice in pairs
    )
    return builder.reindex(operands[0], shape, index, op.guarded, sliced[1:])
