"""Rewrites a short concat that was not sunk to selects on the index, which need no buffer."""

from __future__ import annotations

from spotweld.graph import views
from spotweld.graph.analysis import find_users, is_read_in_overlapping_views
from spotweld.graph.builder import Builder, replace_dimension
from spotweld.graph.nodes import Concat, Graph, Materialize, Node, Product, Reindex
from spotweld.index.expr import Index
from spotweld.index.shapes import estimate_volume, get_axes, get_extents, get_free_axes
from spotweld.passes.rewrite import rewrite

# Every operand is computed for every element, so this is profitable only for a few.
_MAX_OPERANDS = 4


def select_concats(graph: Graph) -> Graph:
    short = [
        node
        for node in graph.nodes
        if isinstance(node.op, Concat) and len(node.operands) <= _MAX_OPERANDS
    ]
    users = find_users(graph) if short else {}
    selected = {
        node for node in short if all(_is_read_once(user, node, users) for user in users[node])
    }
    selected = {node for node in selected if not is_read_in_overlapping_views(node, users[node])}
    if not selected:
        return graph
    return rewrite(
        graph,
        lambda builder, node, pieces: _select(builder, node, pieces) if node in selected else None,
    )


def _is_read_once(user: Node, concat: Node, users: dict[Node, list[Node]]) -> bool:
    """Returns whether `user` reads `concat` at most once. A matmul does despite broadcasting."""
    if isinstance(user.op, Reindex) and all(
        isinstance(consumer.op, Product) for consumer in users[user]
    ):
        return estimate_volume(get_extents(get_free_axes(user.op.source_index))) <= estimate_volume(
            concat.shape
        )
    return not isinstance(user.op, Materialize) and estimate_volume(user.shape) <= estimate_volume(
        concat.shape
    )


def _select(builder: Builder, node: Node, pieces: list[Node]) -> Node:
    assert isinstance(node.op, Concat)
    axes, dimension = get_axes(node.shape), node.op.dimension
    result = builder.reindex(pieces[0], node.shape, axes, guarded=True)
    start: Index = pieces[0].shape[dimension]
    for piece in pieces[1:]:
        index = replace_dimension(axes, dimension, axes[dimension] - start)
        result = views.read_or(builder, piece, index, result)
        start += piece.shape[dimension]
    return result
