"""Graph analyses that several stages use."""

from __future__ import annotations

from collections.abc import Sequence

from spotweld.graph.dtypes import bool_
from spotweld.graph.nodes import (
    Call,
    Constant,
    Graph,
    InMemory,
    Input,
    Iota,
    Map,
    Materialize,
    Node,
    Reindex,
    Store,
    Update,
    View,
)
from spotweld.index.expr import Axis, Indices, multiply_indices
from spotweld.index.shapes import (
    bind_axes,
    compute_offset,
    compute_span,
    estimate_stride,
    estimate_volume,
    get_axes,
    get_contiguous_strides,
    substitute_all,
)

_MAX_SEARCH_DEPTH = 16


def find_users(graph: Graph) -> dict[Node, list[Node]]:
    """Maps each node of `graph` to its users in program order, with one entry per use."""
    users: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
    for node in graph.nodes:
        for operand in node.operands:
            users[operand].append(node)
    return users


def is_plain_view(node: Node) -> bool:
    """Returns whether `node` is a reindex with neither a guard nor lookups."""
    return isinstance(node.op, Reindex) and not node.op.guarded and len(node.operands) == 1


def map_to_source_index(view: Node, index: Indices) -> Indices:
    """Returns the index in the source of `view` that its element at `index` reads."""
    assert isinstance(view.op, Reindex)
    return substitute_all(view.op.source_index, bind_axes(view.shape, index))


def is_read_in_overlapping_views(node: Node, users: Sequence[Node]) -> bool:
    """Returns whether `users` read `node` through overlapping views, as a stencil does."""
    size, views = (
        estimate_volume(node.shape),
        (user for user in users if isinstance(user.op, Reindex)),
    )
    return (
        sum(view_size for view in views if (view_size := estimate_volume(view.shape)) <= size)
        > 2 * size
    )


def get_strides(node: Node) -> Indices:
    assert isinstance(node.op, InMemory), f"{node} is not in memory"
    return node.op.strides


def is_dense(node: Node) -> bool:
    """Returns whether the in-memory `node` spans exactly as many elements as it has."""
    return compute_span(node.shape, get_strides(node)) == multiply_indices(node.shape)


def estimate_dimension_stride(node: Node, dimension: int) -> float:
    """Returns the approximate memory stride of the data of `node` along `dimension`.

    The search follows the largest operand of each op, and assumes computed values are row-major.
    """
    index = get_axes(node.shape)
    loop_axis = index[dimension]
    for _ in range(_MAX_SEARCH_DEPTH):
        if isinstance(node.op, Reindex):
            index = map_to_source_index(node, index)
            node = node.operands[0]
        elif isinstance(node.op, Map):
            node = max(node.operands, key=_estimate_stored_volume)
    strides = (
        node.op.strides if isinstance(node.op, InMemory) else get_contiguous_strides(node.shape)
    )
    return (
        estimate_stride(compute_offset(index, strides), loop_axis)
        if isinstance(loop_axis, Axis)
        else 0
    )


def _estimate_stored_volume(node: Node) -> int:
    if isinstance(node.op, Constant | Iota) or node.dtype is bool_:
        return 0
    return estimate_volume((node.operands[0] if isinstance(node.op, Reindex) else node).shape)


def find_memory_owners(graph: Graph) -> dict[Node, frozenset[Node]]:
    """Maps each in-memory node of `graph` to the nodes that may have allocated its memory."""
    owners: dict[Node, frozenset[Node]] = {}
    for node in graph.nodes:
        op = node.op
        if isinstance(op, View | Update):
            owners[node] = owners[node.operands[0]]
        elif isinstance(op, Call) and op.aliases:
            owners[node] = frozenset((node,)).union(*(owners[operand] for operand in node.operands))
        elif isinstance(op, InMemory):
            owners[node] = frozenset((node,))
    return owners


def is_pinned(node: Node) -> bool:
    return isinstance(node.op, Materialize) and node.op.is_pinned


def find_overwritten_nodes(graph: Graph) -> set[Node]:
    """Returns the nodes of `graph` whose memory a Store or an Update overwrites."""
    return {node.operands[0] for node in graph.nodes if isinstance(node.op, Store | Update)}


def find_input_updates(graph: Graph) -> set[Node]:
    """Returns the scatters of `graph` that run in place on an input."""
    updates: set[Node] = set()
    for node in graph.nodes:
        if isinstance(node.op, Update):
            base = node.operands[0]
            if isinstance(base.op, Input) or base in updates:
                updates.add(node)
    return updates


def get_output_nodes(graph: Graph) -> list[Node]:
    return [output for output in graph.outputs if isinstance(output, Node)]


def find_nested_graphs(graph: Graph) -> list[Graph]:
    """Returns the control-flow subgraphs of `graph`, at any depth."""
    arguments = (
        argument for node in graph.nodes if isinstance(node.op, Call) for argument in node.op.args
    )
    subgraphs = (argument for argument in arguments if isinstance(argument, Graph))
    return [
        descendant
        for subgraph in subgraphs
        for descendant in (subgraph, *find_nested_graphs(subgraph))
    ]
