"""Removes the nodes that no output or effect depends on."""

from __future__ import annotations

from spotweld.graph.analysis import get_output_nodes, is_pinned
from spotweld.graph.nodes import Bind, Call, Graph, Input, Store, Update


def remove_dead_code(graph: Graph) -> Graph:
    live = set(get_output_nodes(graph))
    for node in reversed(graph.nodes):
        op = node.op
        has_effect = isinstance(op, Input | Store | Update | Bind) or is_pinned(node)
        if has_effect or node in live or (isinstance(op, Call) and op.has_effects):
            live.add(node)
            live.update(node.operands)
    return Graph(graph.inputs, [node for node in graph.nodes if node in live], graph.outputs)
