"""Turns reductions over a few elements, such as xyz or RGB, into pointwise ops."""

from __future__ import annotations

import itertools

from spotweld.graph.analysis import find_users
from spotweld.graph.builder import Builder
from spotweld.graph.folds import FOLDS
from spotweld.graph.nodes import Graph, Map, Node, Reduce, Reindex
from spotweld.index.expr import multiply_indices
from spotweld.index.shapes import estimate_volume
from spotweld.passes.rewrite import rewrite

# The longest reduction that is unrolled, which is enough for a 3x3 pooling window.
_MAX_ELEMENTS = 9


def unroll_reductions(graph: Graph) -> Graph:
    small_reductions = list(filter(_is_small_reduction, graph.nodes))
    users = find_users(graph) if small_reductions else {}
    selected = {node for node in small_reductions if not _has_fusible_row_work(node, users)}
    if not selected:
        return graph

    def unroll(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if node in selected and isinstance(node.op, Reduce):
            return builder.unroll_reduction(node.op.name, operands[0], node.op.dimensions)
        return None

    return rewrite(graph, unroll)


def _has_fusible_row_work(node: Node, users: dict[Node, list[Node]]) -> bool:
    """Returns whether other work has the input shape of `node`, and would fuse only with a loop.

    The target can still unroll that loop afterwards.
    """
    (source,) = node.operands
    if isinstance(source.op, Map) and not all(
        isinstance(user.op, Reduce) for user in users[source]
    ):
        return True
    reached = [node]
    for descendant in itertools.islice(reached, 16):
        if estimate_volume(descendant.shape) == estimate_volume(source.shape):
            return True
        if estimate_volume(descendant.shape) == estimate_volume(node.shape):
            reached += [
                user for user in users[descendant][:4] if isinstance(user.op, Map | Reindex)
            ]
    return False


def _is_small_reduction(node: Node) -> bool:
    if not isinstance(node.op, Reduce) or not FOLDS[node.op.name].is_pointwise:
        return False
    count = multiply_indices(node.operands[0].shape[dimension] for dimension in node.op.dimensions)
    return isinstance(count, int) and count <= _MAX_ELEMENTS
