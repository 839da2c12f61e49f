"""Removes copies of data that is already in memory in the required layout."""

from __future__ import annotations

from spotweld.graph.analysis import (
    find_memory_owners,
    find_overwritten_nodes,
    get_output_nodes,
    get_strides,
)
from spotweld.graph.builder import Builder
from spotweld.graph.nodes import Call, Graph, InMemory, Materialize, Node, Reindex, Update, View
from spotweld.index.expr import Index, is_size
from spotweld.index.shapes import compute_offset, get_axes
from spotweld.passes.rewrite import rewrite


def elide_copies(graph: Graph) -> Graph:
    shifts = {node: shift for node in graph.nodes if (shift := _find_view_offset(node)) is not None}
    if not shifts:
        return graph
    owners, mutated = find_memory_owners(graph), find_overwritten_nodes(graph)
    returned = {owner for output in get_output_nodes(graph) for owner in owners[output]}

    # A call may take these pairs as complex numbers, which must be aligned as such.
    calls = (node for node in graph.nodes if isinstance(node.op, Call) and node.op.aliases)
    paired = {owner for call in calls for owner in owners[call] if owner.shape[-1:] == (2,)}

    def elide(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if node not in shifts or node in mutated or node in paired:
            return None
        source = _get_source(node.operands[0])
        is_last_update = isinstance(source.op, Update) and source not in mutated
        if not (is_last_update or owners[source].isdisjoint(mutated)):
            return None
        if node in returned:
            # The caller must get memory that nothing else shares.
            (owner, *_) = owners[source]
            is_private = is_last_update and isinstance(owner.op, Materialize)
            is_private |= isinstance(source.op, Call) and source.op.is_new
            if not is_private or owner in returned or source is not node.operands[0]:
                return None
            returned.add(owner)
        view = View(get_strides(node), shifts[node])
        new_source = _get_source(operands[0])
        if (new_source.shape, View(get_strides(new_source), 0)) == (node.shape, view):
            return new_source
        return builder.add(view, [new_source], node.shape, node.dtype)

    return rewrite(graph, elide)


def _get_source(value: Node) -> Node:
    return value.operands[0] if isinstance(value.op, Reindex) else value


def _find_view_offset(node: Node) -> Index | None:
    """Returns the offset at which the source of the copy `node` has the same layout, or None."""
    if not isinstance(node.op, Materialize) or node.op.is_pinned:
        return None
    value, axes = node.operands[0], get_axes(node.shape)
    source = _get_source(value)
    if not isinstance(source.op, InMemory) or source.device != node.device:
        return None
    if isinstance(value.op, Reindex) and value.op.guarded:
        return None
    index = value.op.source_index if isinstance(value.op, Reindex) else axes
    shift = compute_offset(index, source.op.strides) - compute_offset(axes, node.op.strides)
    return shift if is_size(shift) else None
