"""Composes views of tensors in memory, and makes a reshaped result a view rather than a copy."""

from __future__ import annotations

from spotweld.graph.analysis import (
    find_overwritten_nodes,
    get_output_nodes,
    get_strides,
    is_plain_view,
)
from spotweld.graph.builder import Builder
from spotweld.graph.dtypes import opaque
from spotweld.graph.nodes import (
    Concat,
    Graph,
    Materialize,
    Node,
    Product,
    Reduce,
    Reindex,
    Scan,
    Sort,
    View,
)
from spotweld.index.expr import multiply_indices
from spotweld.index.shapes import compute_offset, get_axes, get_contiguous_strides
from spotweld.passes.rewrite import rewrite


def simplify_views(graph: Graph) -> Graph:
    mutated, returned = find_overwritten_nodes(graph), set(get_output_nodes(graph))

    def simplify(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if isinstance(node.op, View):
            return _compose(builder, node, node.op, operands[0], node in returned)
        if _is_reshaped_result(node) and node not in mutated:
            (result,) = operands[0].operands
            base = builder.materialize(result, get_contiguous_strides(result.shape), node.device)
            return builder.add(View(get_strides(node), 0), [base], node.shape, node.dtype)
        return None

    is_needed = any(isinstance(node.op, View) or _is_reshaped_result(node) for node in graph.nodes)
    return rewrite(graph, simplify) if is_needed else graph


def _compose(builder: Builder, node: Node, view: View, source: Node, is_returned: bool) -> Node:
    if source.dtype is opaque:
        return builder.rebuild(node, [source])
    if isinstance(source.op, View) and source.operands[0].dtype is not opaque:
        view, (source,) = View(view.strides, view.offset + source.op.offset), source.operands
    # A view that changes nothing is dropped, unless it is returned: the caller could tell its
    # source from a view of it.
    if (node.shape, view) == (source.shape, View(get_strides(source), 0)) and not is_returned:
        return source
    return builder.add(view, [source], node.shape, node.dtype)


def _is_reshaped_result(node: Node) -> bool:
    """Returns whether `node` copies a result without reordering it, as for a keepdim sum."""
    if not isinstance(node.op, Materialize) or node.op.is_pinned:
        return False
    (value,) = node.operands
    if not (isinstance(value.op, Reindex) and is_plain_view(value)):
        return False
    (result,) = value.operands
    is_as_large = multiply_indices(result.shape) == multiply_indices(node.shape)
    if not (is_as_large and isinstance(result.op, Reduce | Product | Scan | Sort | Concat)):
        return False
    source_offset = compute_offset(value.op.source_index, get_contiguous_strides(result.shape))
    return source_offset == compute_offset(get_axes(node.shape), node.op.strides)
