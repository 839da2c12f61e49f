"""Rewrites a write through a view, as in `cache[layer][:, position] = new`, to one scatter."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from spotweld.graph import views
from spotweld.graph.analysis import is_plain_view
from spotweld.graph.builder import Builder
from spotweld.graph.identities import get_constant_value
from spotweld.graph.nodes import Graph, Input, Node, Reindex, Scatter, Store
from spotweld.index.expr import Indices, multiply_indices
from spotweld.index.shapes import bind_axes, get_axes, substitute_all
from spotweld.passes.rewrite import rewrite


def compose_scatters(graph: Graph) -> Graph:
    if not any(isinstance(node.op, Scatter) for node in graph.nodes):
        return graph
    stored = _find_stored_values(graph)

    def compose(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if not isinstance(node.op, Scatter):
            return None
        result = _compose_assignment(builder, builder.rebuild(node, operands), _compose_slice)
        if node in stored:
            result = _compose_assignment(builder, result, _compose_reshape)
            result = _hoist_above_view(builder, result)
        return result

    return rewrite(graph, compose)


def _find_stored_values(graph: Graph) -> set[Node]:
    """Returns the values stored into inputs, and the scatters and views that lead to them."""
    stored: set[Node] = set()
    for node in reversed(graph.nodes):
        if isinstance(node.op, Store):
            stored.add(node.operands[1])
        elif node in stored and isinstance(node.op, Scatter | Reindex):
            stored.add(node.operands[0])
    return stored


def is_plain_assignment(scatter: Scatter, operands: Sequence[Node]) -> bool:
    """Returns whether `scatter` overwrites a slice: no lookups, no mask and no accumulation."""
    return (
        len(operands) == 3 and scatter.combine is None and get_constant_value(operands[2]) is True
    )


def _compose_assignment(
    builder: Builder, node: Node, compose: Callable[[Builder, Node, Node, Indices], Node | None]
) -> Node:
    if not (isinstance(node.op, Scatter) and is_plain_assignment(node.op, node.operands)):
        return node
    return compose(builder, node.operands[0], node.operands[1], node.op.target_index) or node


def _compose_slice(builder: Builder, base: Node, updates: Node, index: Indices) -> Node | None:
    """For `base[index] = updates`, where `updates` is a scatter into `base[index]`."""
    if not isinstance(updates.op, Scatter):
        return None
    if updates.operands[0] is not builder.reindex(base, updates.shape, index):
        return None
    return _redirect_scatter(builder, updates, base, index)


def _compose_reshape(builder: Builder, base: Node, updates: Node, index: Indices) -> Node | None:
    """For `base[index] = updates`, where `updates` undoes a reshape or transpose of `base[index]`
    that a scatter has written to."""
    if not (isinstance(updates.op, Reindex) and is_plain_view(updates)):
        return None
    (scatter,) = updates.operands
    if not isinstance(scatter.op, Scatter) or multiply_indices(scatter.shape) != multiply_indices(
        updates.shape
    ):
        return None
    view = scatter.operands[0]
    if not (isinstance(view.op, Reindex) and is_plain_view(view) and view.operands[0] is base):
        return None
    restored = builder.reindex(view, updates.shape, updates.op.source_index)
    if restored is not builder.reindex(base, updates.shape, index):
        return None
    return _redirect_scatter(builder, scatter, base, view.op.source_index)


def _hoist_above_view(builder: Builder, scatter: Node) -> Node:
    """Rewrites scatter(view(base)) to view(scatter(base)), for a reshape or transpose view."""
    view = scatter.operands[0] if isinstance(scatter.op, Scatter) else scatter
    if view is scatter or not (isinstance(view.op, Reindex) and is_plain_view(view)):
        return scatter
    (base,), index = view.operands, view.op.source_index
    if not isinstance(base.op, Input | Scatter) or multiply_indices(base.shape) != multiply_indices(
        view.shape
    ):
        return scatter
    is_transpose = set(index) - {0} == set(get_axes(view.shape)) - {0}
    if not (is_transpose or view is views.reshape(builder, base, view.shape)):
        return scatter
    return builder.reindex(_redirect_scatter(builder, scatter, base, index), view.shape, index)


def _redirect_scatter(builder: Builder, scatter: Node, base: Node, view_index: Indices) -> Node:
    """`scatter` writes to the view of `base` at `view_index`. The result writes to `base`."""
    assert isinstance(scatter.op, Scatter)
    view, updates, mask, *lookups = scatter.operands
    index = substitute_all(view_index, bind_axes(view.shape, scatter.op.target_index))
    builder.origin = scatter.origin
    return builder.scatter(base, updates, index, lookups, scatter.op.combine, mask)
