"""Materializes a computed value at its definition, as eager does, not at its first use.

A later copy would keep the value's sources alive, and could not share its neighbours' kernel.
"""

from __future__ import annotations

from spotweld.graph.nodes import Bind, Constant, Graph, InMemory, Iota, Materialize, Node


def hoist_copies(graph: Graph) -> Graph:
    sort_keys: dict[Node, tuple[int, int]] = {}
    copied: set[Node] = set()
    last_bind = -1
    for index, node in enumerate(graph.nodes):
        sort_keys[node] = index, 0
        if isinstance(node.op, Bind):
            last_bind = index
        elif isinstance(node.op, Materialize):
            (value,) = node.operands
            if value not in copied and not isinstance(value.op, InMemory | Constant | Iota):
                # Its strides may need any symbol that was bound before it.
                sort_keys[node] = max(sort_keys[value][0], last_bind), 1
                copied.add(value)
    nodes = sorted(graph.nodes, key=sort_keys.__getitem__)
    return Graph(graph.inputs, nodes, graph.outputs) if copied else graph
